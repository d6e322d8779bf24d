// x @ weight.T on the model's own row-major weights, accumulated in fp32.
//
// An output is a sum over fixed spans of the columns, so that its bits do not depend on the other tokens.
#pragma once

#include <optional>

#include "dot.h"
#include "matrix.h"
#include "threads.h"

namespace {

constexpr Index SPAN = 1024;               // the most columns of one dot product, so that a tile of tokens stays in L1
constexpr Index BLOCK = 72 / TILE * TILE;  // the most tokens that share one read of the weights
constexpr Index FEW = 12;                  // the most tokens for which rows are streamed
constexpr Index LEAD = 768;                // bytes by which a stream is prefetched before its use
constexpr Index PANEL = 16;                // weight rows that stay in cache while many tokens pass over them

constexpr Index matmul_scratch(Index columns) { return BLOCK * round_up(columns, STEP); }

// The length of the equal spans into which a row of `columns` values is cut.
inline Index span_length(Index columns) {
    const Index spans = (columns + SPAN - 1) / SPAN;
    return round_up((columns + spans - 1) / spans, 32);
}

// Outputs [begin, end) for FEW tokens or fewer, where the matmul is limited by memory bandwidth. The rows are split
// into four contiguous ranges that are read side by side, which is up to a quarter faster than reading them in order.
template <class T, class Finish>
void stream_rows(const Matrix& matrix, const Tiles& tiles, Index begin, Index end, Finish&& finish) {
    constexpr Index RUN = 16, BYTES = sizeof(T);
    const Index columns = matrix.columns, span = span_length(columns), quarter = (end - begin + 3) / 4;
    auto start = [&](int stream) { return std::min(begin + stream * quarter, end - quarter); };  // the last may overlap
    // The first tile reads a whole span in its share of the time, so the prefetches lead by the rest of it.
    const Index lead = LEAD + span * BYTES * (tiles.count - 1) / tiles.count;
    const Index pace = (STEP * BYTES + tiles.count - 1) / tiles.count;
    float sums[FEW][RUN][4];
    for (Index done = 0; done < quarter; done += RUN) {
        const Index run = std::min(RUN, quarter - done);
        for (Index r = 0; r < run; r++) {
            auto row = [&](int stream) { return (const T*)matrix.data + (start(stream) + done + r) * columns; };
            const RowGroups<T> rows{{row(0), row(1), row(2), row(3)}, 0, 4};
            Prefetcher prefetcher{(const char*)row(0) + lead, quarter * columns * BYTES, pace, true};
            for (Index k = 0; k < columns; k += span)
                tiles.multiply(rows, k, std::min(span, columns - k), sums[0][r], 4 * RUN, prefetcher);
        }
        for (int stream = 0; stream < 4; stream++) {
            const Index first = start(stream) + done;
            for (Index r = std::max<Index>(0, begin + stream * quarter - first); r < run; r += LANES) {
                const Vec bias = matrix.bias_at<T>(first + r, run - r);
                for (Index t = 0; t < tiles.tokens; t++) {
                    float values[LANES] = {};
                    for (Index i = 0; i < std::min<Index>(LANES, run - r); i++) values[i] = sums[t][r + i][stream];
                    finish(t, first + r, load(values) + bias, run - r);
                }
            }
        }
    }
}

// Outputs [begin, end) for more tokens, where the matmul is limited by arithmetic. A panel of rows stays in cache and
// is applied to every token, while the next panel is prefetched.
template <class T, class Finish>
void panel_rows(const Matrix& matrix, const Tiles& tiles, Index begin, Index end, Finish&& finish) {
    const Index columns = matrix.columns, span = span_length(columns);
    float sums[BLOCK][PANEL];
    std::fill_n(sums[0], tiles.tokens * PANEL, 0.0f);
    for (Index first = begin; first < end; first += PANEL) {
        const auto rows =
            RowGroups<T>::adjacent((const T*)matrix.data + first * columns, columns, std::min(PANEL, end - first));
        auto prefetcher =
            Prefetcher::over(rows.first[0] + PANEL * columns, PANEL * columns * sizeof(T), tiles.steps(PANEL));
        for (Index k = 0; k < columns; k += span)
            tiles.multiply(rows, k, std::min(span, columns - k), sums[0], PANEL, prefetcher);
        for (Index r = 0; r < rows.count; r += LANES) {
            const Vec bias = matrix.bias_at<T>(first + r, rows.count - r);
            for (Index t = 0; t < tiles.tokens; t++) finish(t, first + r, load(sums[t] + r) + bias, rows.count - r);
        }
    }
}

// This thread's share of a linear layer. `finish(token, output, values, count)` receives each vector of results.
// With BLOCK tokens or fewer, a thread gets the same rows of any two matrices that have the same shape.
template <class T, class Finish>
void matmul(const Thread& thread, const Matrix& matrix, const T* x, Index tokens, Finish&& finish) {
    auto widened = [&](Index first, Index count) {
        return Tiles(thread.scratch, count, matrix.columns, [&](Index t) { return x + (first + t) * matrix.columns; });
    };
    if (tokens <= BLOCK) {
        const Index groups = (matrix.rows + 3) / 4;
        const Index begin = 4 * thread.begin(groups), end = std::min(4 * thread.end(groups), matrix.rows);
        const Tiles tiles = widened(0, tokens);
        return tokens <= FEW ? stream_rows<T>(matrix, tiles, begin, end, finish)
                             : panel_rows<T>(matrix, tiles, begin, end, finish);
    }
    // A prefill takes long enough for one core to fall behind another, so its work is handed out as threads ask for it.
    const Index blocks = (tokens + BLOCK - 1) / BLOCK, block = round_up((tokens + blocks - 1) / blocks, TILE);
    const Index panels = (matrix.rows + PANEL - 1) / PANEL;
    [[maybe_unused]] const Index share = std::clamp<Index>(blocks * panels / (12 * thread.n_threads), 1, panels);
    std::optional<Tiles> tiles;
    Index widened_from = -1;
#ifdef _OPENMP
#pragma omp for schedule(dynamic, share) nowait
#endif
    for (Index item = 0; item < blocks * panels; item++) {
        const Index first = item / panels * block, output = item % panels * PANEL;
        if (first >= tokens) continue;
        if (widened_from != first) tiles = widened(first, std::min(block, tokens - first));
        widened_from = first;
        panel_rows<T>(matrix, *tiles, output, std::min(output + PANEL, matrix.rows),
                      [&](Index t, Index i, Vec values, Index count) { finish(first + t, i, values, count); });
    }
}

template <class T>
void linear(const Thread& thread, const Matrix& matrix, const T* x, Index tokens, T* out) {
    matmul(thread, matrix, x, tokens, [&](Index token, Index output, Vec values, Index count) {
        store(out + token * matrix.rows + output, values, count);
    });
}

}  // namespace
