// x @ weight.T, accumulated in fp32, and how its work is shared among threads.
//
// An output is a sum over fixed spans of the columns, so that its bits do not depend on the other tokens.
#pragma once

#include <optional>
#include <utility>

#include "block_matmul.h"
#include "codes.h"
#include "dot.h"
#include "matrix.h"
#include "threads.h"

namespace {

// The most columns of one dot product, so that a tile of tokens stays in the L1 cache.
constexpr Index SPAN = TURNED_TILE ? 1280 : 1024;
constexpr Index BLOCK = 72 / TILE * TILE;  // the most tokens that share one read of the weights
constexpr Index FEW = 12;                  // the most tokens for which rows are streamed
constexpr Index PANEL = PANEL_ROWS;        // weight rows that stay in cache while many tokens pass over them

constexpr Index matmul_scratch(Index columns) {
    return std::max((BLOCK + PANEL) * round_up(columns, STEP), RoundedTokens<float>::scratch(BLOCK, columns));
}

// The length of the equal spans into which a row of `columns` values is cut.
template <class T>
Index span_length(Index columns) {
    const Index longest = is_in_pairs<T>() ? 2 * SPAN : SPAN, spans = (columns + longest - 1) / longest;
    return round_up((columns + spans - 1) / spans, 32);
}

template <size_t... LANE>
INLINE Vec every_fourth(const float* from, std::index_sequence<LANE...>) {
    return Vec{from[4 * LANE]...};
}

// Outputs [begin, end) for FEW tokens or fewer, where the matmul is limited by memory bandwidth. The rows are split
// into four contiguous ranges (three for turned tiles) that are read side by side, which is up to a quarter faster than
// reading them in order.
template <class T, class Finish>
void stream_rows(const Matrix& matrix, const Tiles& tiles, Index begin, Index end, Finish&& finish) {
    constexpr Index RUN = 16, BYTES = sizeof(T);
    const Index columns = matrix.columns, span = span_length<T>(columns), streams = tiles.are_turned() ? 3 : 4;
    const Index length = (end - begin + streams - 1) / streams;
    auto start = [&](int stream) { return std::min(begin + stream * length, end - length); };  // the last may overlap
    // The first tile reads a whole span in its share of the time, so the prefetches lead by the rest of it.
    const Index lead = LEAD + span * BYTES * (tiles.count - 1) / tiles.count;
    const Index pace = (STEP * BYTES + tiles.count - 1) / tiles.count;
    float sums[FEW + 1][RUN][4];  // a vector that is gathered at the end of a run reaches into the next token's
    std::memset(sums, 0, (tiles.tokens + 1) * sizeof sums[0]);
    for (Index done = 0; done < length; done += RUN) {
        const Index run = std::min(RUN, length - done);
        for (Index r = 0; r < run; r++) {
            auto row = [&](int stream) { return (const T*)matrix.data + (start(stream) + done + r) * columns; };
            const RowGroups<T> rows{{row(0), row(1), row(2), row(3)}, 0, streams};
            Prefetcher prefetcher{(const char*)row(0) + lead, length * columns * BYTES, pace, STREAMS_TO_L1};
            for (Index k = 0; k < columns; k += span)
                tiles.multiply(rows, k, std::min(span, columns - k), sums[0][r], 4 * RUN, prefetcher);
        }
        for (int stream = 0; stream < streams; stream++) {
            const Index first = start(stream) + done;
            for (Index r = std::max<Index>(0, begin + stream * length - first); r < run; r += LANES) {
                const Vec bias = matrix.bias_at<T>(first + r, run - r);
                for (Index t = 0; t < tiles.tokens; t++) {
                    const float* from = (const float*)sums + (t * RUN + r) * 4 + stream;
                    finish(t, first + r, every_fourth(from, std::make_index_sequence<LANES>()) + bias, run - r);
                }
            }
        }
    }
}

// Hand over the outputs [first, first + count) of each token.
template <class T, class Finish>
void finish_panel(const Matrix& matrix, const float (*sums)[PANEL], Index n_tokens, Index first, Index count,
                  Finish&& finish) {
    for (Index r = 0; r < count; r += LANES) {
        const Vec bias = matrix.bias_at<T>(first + r, count - r);
        for (Index t = 0; t < n_tokens; t++) finish(t, first + r, load(sums[t] + r) + bias, count - r);
    }
}

// Outputs [begin, end) for more tokens, where the matmul is limited by arithmetic. A panel of rows stays in cache and
// is applied to every token, while the next panel is prefetched.
template <class T, class Finish>
void panel_rows(const Matrix& matrix, const Tiles& tiles, Index begin, Index end, Finish&& finish) {
    const Index columns = matrix.columns, span = span_length<T>(columns);
    float sums[BLOCK][PANEL];
    std::fill_n(sums[0], tiles.tokens * PANEL, 0.0f);
    for (Index first = begin; first < end; first += PANEL) {
        const auto rows =
            RowGroups<T>::adjacent((const T*)matrix.data + first * columns, columns, std::min(PANEL, end - first));
        auto prefetcher =
            Prefetcher::over(rows.first[0] + PANEL * columns, PANEL * columns * sizeof(T), tiles.steps(PANEL));
        for (Index k = 0; k < columns; k += span)
            tiles.multiply(rows, k, std::min(span, columns - k), sums[0], PANEL, prefetcher);
        finish_panel<T>(matrix, sums, tiles.tokens, first, rows.count, finish);
    }
}

// Some tokens, tiled for a matrix of their own type, in a thread's scratch memory. It is used like `RoundedTokens`.
template <class T>
struct TiledTokens {
    const Matrix& matrix;
    Tiles tiles;

    TiledTokens(float* memory, const Matrix& matrix, const T* x, Index n_tokens)
        : matrix(matrix),
          tiles(
              memory, n_tokens, matrix.columns, [&](Index t) { return x + t * matrix.columns; },
              tile_for(n_tokens, matrix.columns)) {}

    // A turned tile reads its tokens more often, which pays only while all their columns stay in the L1 cache.
    static Index tile_for(Index n_tokens, Index columns) {
        const bool is_whole = n_tokens == TURNED_TILE || n_tokens == 2 * TURNED_TILE;
        return is_whole && columns <= SPAN ? TURNED_TILE : TILE;
    }

    // The outputs of the panels [begin, end).
    template <class Finish>
    void multiply(Index begin, Index end, Finish&& finish) const {
        const Index first = begin * PANEL, last = std::min(end * PANEL, matrix.rows);
        if (first >= last) return;
        tiles.tokens <= FEW ? stream_rows<T>(matrix, tiles, first, last, finish)
                            : panel_rows<T>(matrix, tiles, first, last, finish);
    }
};

// Some tokens, widened for a matrix of codes, and room for one panel of its weights. It is used like `RoundedTokens`.
template <class Codes, class T>
struct TokensForCodes {
    using Weight = typename Codes::Weight;
    const Matrix& matrix;
    Weight* weights;
    Tiles tiles;

    // A tile's order depends on the type of the weights, so each token takes that type first.
    TokensForCodes(float* memory, const Matrix& matrix, const T* x, Index n_tokens)
        : matrix(matrix),
          weights((Weight*)memory),
          tiles(memory + PANEL * matrix.columns, n_tokens, matrix.columns, [&](Index t) {
              convert(x + t * matrix.columns, matrix.columns, weights);
              return weights;
          }) {}

    template <class Finish>
    void multiply(Index begin, Index end, Finish&& finish) const {
        const Index columns = matrix.columns, span = span_length<Weight>(columns),
                    row_bytes = columns / Codes::PER_BYTE;
        const Index at_once = tiles.tokens <= FEW ? 4 : PANEL;  // four rows stay in the L1 cache
        float sums[BLOCK][PANEL];
        std::fill_n(sums[0], tiles.tokens * PANEL, 0.0f);
        for (Index first = begin * PANEL; first < std::min(end * PANEL, matrix.rows); first += PANEL) {
            const Index count = std::min(PANEL, matrix.rows - first);
            for (Index r = 0; r < count; r += at_once) {
                const auto rows = RowGroups<Weight>::adjacent(weights, columns, std::min(at_once, count - r));
                dequantise_rows<Codes>(matrix, first + r, rows.count, weights);
                auto prefetcher = Prefetcher::over((const char*)matrix.data + (first + r + at_once) * row_bytes,
                                                   at_once * row_bytes, tiles.steps(at_once));
                for (Index k = 0; k < columns; k += span)
                    tiles.multiply(rows, k, std::min(span, columns - k), sums[0] + r, PANEL, prefetcher);
            }
            finish_panel<T>(matrix, sums, tiles.tokens, first, count, finish);
        }
    }
};

template <class Tokens, class T, class Finish>
void share_out(const Thread& thread, const Matrix& matrix, const T* x, Index n_tokens, Finish&& finish) {
    const Index panels = (matrix.rows + PANEL - 1) / PANEL;
    Index first = 0;
    auto finish_from_first = [&](Index t, Index i, Vec values, Index count) { finish(first + t, i, values, count); };
    if (n_tokens <= BLOCK)
        return Tokens(thread.scratch, matrix, x, n_tokens)
            .multiply(thread.begin(panels), thread.end(panels), finish_from_first);
    // A prefill takes long enough for one core to fall behind another, so its work is handed out as threads ask for it.
    const Index blocks = (n_tokens + BLOCK - 1) / BLOCK, block = round_up((n_tokens + blocks - 1) / blocks, TILE);
    const Index share = round_up(std::clamp<Index>(blocks * panels / (12 * thread.n_threads), 1, panels),
                                 matrix.has_blocks() ? STREAMS : 1);
    const Index shares = (panels + share - 1) / share;
    std::optional<Tokens> tokens;
    auto take = thread.on_demand((n_tokens + block - 1) / block * shares);
    for (Index item; (item = take()) >= 0;) {
        if (!tokens || first != item / shares * block) {
            first = item / shares * block;
            tokens.emplace(thread.scratch, matrix, x + first * matrix.columns, std::min(block, n_tokens - first));
        }
        tokens->multiply(item % shares * share, std::min(panels, (item % shares + 1) * share), finish_from_first);
    }
}

// This thread's share of a linear layer. `finish(token, output, values, count)` receives each vector of results.
// With BLOCK tokens or fewer, a thread gets the same rows of any two matrices that have the same shape.
template <class T, class Finish>
void matmul(const Thread& thread, const Matrix& matrix, const T* x, Index n_tokens, Finish&& finish) {
    if (matrix.has_blocks()) return share_out<RoundedTokens<T>>(thread, matrix, x, n_tokens, finish);
    if (matrix.format == Format::TABLE_CODES)
        return share_out<TokensForCodes<TableCodes<T>, T>>(thread, matrix, x, n_tokens, finish);
    if (matrix.format == Format::BYTE_CODES)
        return share_out<TokensForCodes<ByteCodes<T>, T>>(thread, matrix, x, n_tokens, finish);
    share_out<TiledTokens<T>>(thread, matrix, x, n_tokens, finish);
}

template <class T>
__attribute__((noinline)) void linear(const Thread& thread, const Matrix& matrix, const T* x, Index tokens, T* out) {
    matmul(thread, matrix, x, tokens, [&](Index token, Index output, Vec values, Index count) {
        store(out + token * matrix.rows + output, values, count);
    });
}

}  // namespace
