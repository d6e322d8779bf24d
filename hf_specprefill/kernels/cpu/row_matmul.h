// Matrices that lie row after row, times activations that are not rounded.
//
// An output is a sum over fixed spans of the columns, so that its bits do not depend on the other tokens.
#pragma once

#include <utility>

#include "codes.h"
#include "dot.h"

namespace {

// The most columns of one dot product, so that a tile of tokens stays in the L1 cache.
constexpr Index SPAN = TURNED_TILE ? 1280 : 1024;
constexpr Index FEW = 12;                        // the most tokens for which rows are streamed
constexpr Index CACHED_TOKEN_BYTES = 384 << 10;  // that stay in the L2 cache while weights pass through it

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
template <class T>
void stream_rows(const Product& product, const Tiles& tiles, Range tokens, Index begin, Index end) {
    const Matrix& matrix = product.matrix;
    constexpr Index RUN = 16, BYTES = sizeof(T);
    const Index columns = matrix.columns, span = span_length<T>(columns), streams = tiles.are_turned() ? 3 : 4;
    const Index length = (end - begin + streams - 1) / streams;
    auto start = [&](int stream) { return std::min(begin + stream * length, end - length); };  // the last may overlap
    // The first tile reads a whole span in its share of the time, so the prefetches lead by the rest of it.
    const Index lead = LEAD + span * BYTES * (tiles.count - 1) / tiles.count;
    const Index pace = (STEP * BYTES + tiles.count - 1) / tiles.count;
    float sums[FEW][RUN][4], gathered[FEW + 1][RUN];  // a run whose start is left out is read past its end
    std::memset(sums, 0, tiles.tokens * sizeof sums[0]);
    std::memset(gathered[tiles.tokens], 0, sizeof gathered[0]);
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
            const Index first = start(stream) + done, overlap = std::max<Index>(0, begin + stream * length - first);
            if (overlap >= run) continue;
            for (Index t = 0; t < tiles.tokens; t++)
                for (Index r = 0; r < RUN; r += LANES)
                    store(gathered[t] + r, every_fourth(sums[t][r] + stream, std::make_index_sequence<LANES>()));
            product.deliver((const float*)gathered + overlap, RUN, tokens, first + overlap, run - overlap);
        }
    }
}

// Outputs [begin, end) for more tokens, where the matmul is limited by arithmetic. A span of `height` rows stays in a
// cache while every tile of tokens passes over it, and meanwhile the next rows are prefetched.
template <class T>
void cache_rows(const Product& product, const Tiles& tiles, Range tokens, Index begin, Index end, Index height,
                float* sums) {
    const Index columns = product.matrix.columns, span = span_length<T>(columns);
    const Index together = std::max<Index>(height, PANEL_ROWS);  // rows whose results are delivered together
    auto prefetcher = (height < PANEL_ROWS ? Prefetcher::just_ahead : Prefetcher::over)(
        nullptr, height * columns * sizeof(T), tiles.steps(height));
    for (Index first = begin; first < end; first += together) {
        const Index count = std::min(together, end - first);
        if (count < together) std::fill_n(sums, tiles.tokens * together, 0.0f);
        for (Index r = 0; r < count; r += height) {
            const T* weights = (const T*)product.matrix.data + (first + r) * columns;
            const auto rows = RowGroups<T>::adjacent(weights, columns, std::min(height, count - r));
            prefetcher.next = (const char*)(weights + height * columns);
            for (Index k = 0; k < columns; k += span)
                tiles.multiply(rows, k, std::min(span, columns - k), sums + r, together, prefetcher);
        }
        product.deliver(sums, together, tokens, first, count);
    }
}

// Tokens, tiled for a matrix of their own type. See matmul.h for the members.
template <class T>
struct TiledTokens {
    Tiles tiles;
    Index columns;

    TiledTokens(float* memory, const Matrix& matrix, Index n_tokens)
        : tiles(memory, Tiling::of(n_tokens, tile_for(n_tokens, matrix.columns)), matrix.columns),
          columns(matrix.columns) {}

    // A turned tile reads its tokens more often, which pays only while all their columns stay in the L1 cache.
    static Index tile_for(Index n_tokens, Index columns) {
        const bool is_whole = n_tokens == TURNED_TILE || n_tokens == 2 * TURNED_TILE;
        return is_whole && columns <= SPAN ? TURNED_TILE : TILE;
    }

    // The rows that `cache_rows` takes at once, or 0 to stream them. Tokens that are too many for the L2 cache come
    // from far away, so they must meet many rows. Pairs need weights twice as fast, which takes the L1 cache.
    Index height() const {
        const bool in_pairs = is_in_pairs<T>();
        if (tiles.tokens <= (in_pairs ? TILE : FEW)) return 0;
        if (tiles.tokens * columns * (in_pairs ? 2 : 4) > CACHED_TOKEN_BYTES) return MOST_PANELS * PANEL_ROWS;
        return in_pairs ? 4 : PANEL_ROWS;
    }

    Grain grain() const { return {std::max<Index>(1, height() / PANEL_ROWS), MOST_TOKENS}; }

    void prepare(const T* x, Range tokens, float*) const {
        tiles.fill(tokens, columns, [&](Index t) { return x + t * columns; });
    }

    void multiply(const Product& product, Range panels, Range some_tiles, float* scratch) const {
        const Index begin = panels.begin * PANEL_ROWS, end = std::min(panels.end * PANEL_ROWS, product.matrix.rows);
        const Range tokens{tiles.first(some_tiles.begin), tiles.first(some_tiles.end)};
        if (!height()) return stream_rows<T>(product, tiles.part(some_tiles), tokens, begin, end);
        cache_rows<T>(product, tiles.part(some_tiles), tokens, begin, end, height(), scratch);
    }
};

// Tokens, tiled for a matrix of codes. Its rows are dequantised into the scratch memory, a few at a time.
template <class Codes, class T>
struct TokensForCodes {
    using Weight = typename Codes::Weight;
    static constexpr Index MOST = 72;
    Tiles tiles;
    Index columns;

    TokensForCodes(float* memory, const Matrix& matrix, Index n_tokens)
        : tiles(memory, Tiling::of(n_tokens, TILE), matrix.columns), columns(matrix.columns) {}

    Grain grain() const { return {1, MOST}; }

    // A tile's order depends on the type of the weights, so each token takes that type first.
    void prepare(const T* x, Range tokens, float* scratch) const {
        tiles.fill(tokens, columns, [&](Index t) {
            convert(x + t * columns, columns, (Weight*)scratch);
            return (const Weight*)scratch;
        });
    }

    void multiply(const Product& product, Range panels, Range some_tiles, float* scratch) const {
        const Matrix& matrix = product.matrix;
        const Tiles part = tiles.part(some_tiles);
        const Range tokens{tiles.first(some_tiles.begin), tiles.first(some_tiles.end)};
        const Index span = span_length<Weight>(columns), row_bytes = columns / Codes::PER_BYTE;
        const Index at_once = part.tokens <= FEW ? 4 : PANEL_ROWS;  // four rows stay in the L1 cache
        float* sums = scratch;
        Weight* weights = (Weight*)(sums + part.tokens * PANEL_ROWS);
        std::fill_n(sums, part.tokens * PANEL_ROWS, 0.0f);
        for (Index first = panels.begin * PANEL_ROWS; first < panels.end * PANEL_ROWS; first += PANEL_ROWS) {
            const Index count = std::min<Index>(PANEL_ROWS, matrix.rows - first);
            for (Index r = 0; r < count; r += at_once) {
                const auto rows = RowGroups<Weight>::adjacent(weights, columns, std::min(at_once, count - r));
                dequantise_rows<Codes>(matrix, first + r, rows.count, weights);
                auto prefetcher = Prefetcher::over((const char*)matrix.data + (first + r + at_once) * row_bytes,
                                                   at_once * row_bytes, part.steps(at_once));
                for (Index k = 0; k < columns; k += span)
                    part.multiply(rows, k, std::min(span, columns - k), sums + r, PANEL_ROWS, prefetcher);
            }
            product.deliver(sums, PANEL_ROWS, tokens, first, count);
        }
    }
};

}  // namespace
