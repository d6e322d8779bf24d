// x @ weight.T on the model's own row-major weights, accumulated in fp32.
//
// An output is a sum over fixed spans of the inner dimension, so that its bits do not depend on the other tokens.
#pragma once

#include <optional>

#include "dot.h"
#include "team.h"

namespace {

constexpr Index SPAN = 1024;  // the most inner elements of one dot product, so that a tile of tokens stays in L1
constexpr Index BLOCK = 72 / TILE * TILE;  // the most tokens that share one read of the weights
constexpr Index FEW = 12;    // the most tokens for which rows are streamed
constexpr Index LEAD = 768;  // bytes by which the requests of a stream are ahead of its use
constexpr Index PANEL = 16;  // weight rows that stay in cache while many tokens pass over them

constexpr Index matmul_scratch(Index inner) { return BLOCK * round_up(inner, STEP); }

template <class T> struct Linear {
    const T *weight, *bias;
    Index outputs, inner;

    Index span() const {
        const Index spans = (inner + SPAN - 1) / SPAN;
        return round_up((inner + spans - 1) / spans, 32);
    }
    Vec bias_at(Index output, Index count) const { return bias ? load(bias + output, count) : Vec{}; }
};

// Outputs [begin, end) for a few tokens, which wait for memory. Each quarter of the rows is read as one long stream,
// which brings in up to a quarter more than reading them in order.
template <class T, class Finish>
void stream_rows(const Linear<T>& layer, const Tiles& tiles, Index begin, Index end, Finish&& finish) {
    constexpr Index RUN = 16, BYTES = sizeof(T);
    const Index inner = layer.inner, span = layer.span(), quarter = (end - begin + 3) / 4;
    auto start = [&](int stream) { return std::min(begin + stream * quarter, end - quarter); };  // the last may overlap
    // The first tile reads a whole span in its share of the time, so the requests are ahead by the rest of it.
    const Index lead = LEAD + span * BYTES * (tiles.count - 1) / tiles.count;
    const Index pace = (STEP * BYTES + tiles.count - 1) / tiles.count;
    float sums[FEW][RUN][4];
    for (Index done = 0; done < quarter; done += RUN) {
        const Index run = std::min(RUN, quarter - done);
        for (Index r = 0; r < run; r++) {
            auto row = [&](int stream) { return layer.weight + (start(stream) + done + r) * inner; };
            const Fours<T> rows{{row(0), row(1), row(2), row(3)}, 0, 4};
            Lookahead ahead{(const char*)row(0) + lead, quarter * inner * BYTES, pace, true};
            for (Index k = 0; k < inner; k += span)
                tiles.multiply(rows, k, std::min(span, inner - k), sums[0][r], 4 * RUN, ahead);
        }
        for (int stream = 0; stream < 4; stream++) {
            const Index first = start(stream) + done;
            for (Index r = std::max<Index>(0, begin + stream * quarter - first); r < run; r += LANES) {
                const Vec bias = layer.bias_at(first + r, run - r);
                for (Index t = 0; t < tiles.tokens; t++) {
                    float values[LANES] = {};
                    for (Index i = 0; i < std::min<Index>(LANES, run - r); i++) values[i] = sums[t][r + i][stream];
                    finish(t, first + r, load(values) + bias, run - r);
                }
            }
        }
    }
}

// Outputs [begin, end) for many tokens, which wait for arithmetic: all pass over one panel of rows while the next arrives.
template <class T, class Finish>
void panel_rows(const Linear<T>& layer, const Tiles& tiles, Index begin, Index end, Finish&& finish) {
    const Index inner = layer.inner, span = layer.span();
    float sums[BLOCK][PANEL];
    std::fill_n(sums[0], tiles.tokens * PANEL, 0.0f);
    for (Index first = begin; first < end; first += PANEL) {
        const auto rows = Fours<T>::adjacent(layer.weight + first * inner, inner, std::min(PANEL, end - first));
        auto ahead = Lookahead::over(rows.first[0] + PANEL * inner, PANEL * inner * sizeof(T), tiles.steps(PANEL));
        for (Index k = 0; k < inner; k += span) tiles.multiply(rows, k, std::min(span, inner - k), sums[0], PANEL, ahead);
        for (Index r = 0; r < rows.count; r += LANES) {
            const Vec bias = layer.bias_at(first + r, rows.count - r);
            for (Index t = 0; t < tiles.tokens; t++) finish(t, first + r, load(sums[t] + r) + bias, rows.count - r);
        }
    }
}

// This member's share of a linear layer. `finish(token, output, values, count)` receives each vector of results.
// Up to BLOCK tokens, layers of one shape are shared out in the same way.
template <class T, class Finish>
void matmul(const Member& member, const Linear<T>& layer, const T* x, Index tokens, Finish&& finish) {
    auto widened = [&](Index first, Index count) {
        return Tiles(member.scratch, count, layer.inner, [&](Index t) { return x + (first + t) * layer.inner; });
    };
    if (tokens <= BLOCK) {
        const Index fours = (layer.outputs + 3) / 4;
        const Index begin = 4 * member.begin(fours), end = std::min(4 * member.end(fours), layer.outputs);
        const Tiles tiles = widened(0, tokens);
        return tokens <= FEW ? stream_rows(layer, tiles, begin, end, finish) : panel_rows(layer, tiles, begin, end, finish);
    }
    // A prefill takes long enough for one core to fall behind another.
    const Index blocks = (tokens + BLOCK - 1) / BLOCK, block = round_up((tokens + blocks - 1) / blocks, TILE);
    const Index panels = (layer.outputs + PANEL - 1) / PANEL;
    const Index share = std::clamp<Index>(blocks * panels / (12 * member.size), 1, panels);
    std::optional<Tiles> tiles;
    Index held = -1;
#pragma omp for schedule(dynamic, share) nowait
    for (Index item = 0; item < blocks * panels; item++) {
        const Index first = item / panels * block, output = item % panels * PANEL;
        if (first >= tokens) continue;
        if (held != first) tiles = widened(held = first, std::min(block, tokens - first));
        panel_rows(layer, *tiles, output, std::min(output + PANEL, layer.outputs),
                   [&](Index t, Index i, Vec values, Index count) { finish(first + t, i, values, count); });
    }
}

template <class T> void linear(const Member& member, const Linear<T>& layer, const T* x, Index tokens, T* out) {
    matmul(member, layer, x, tokens, [&](Index token, Index output, Vec values, Index count) {
        store(out + token * layer.outputs + output, values, count);
    });
}

}  // namespace
