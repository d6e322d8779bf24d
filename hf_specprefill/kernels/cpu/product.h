// What the kernels for each kind of matrix have in common: how they cut tokens into tiles, and hand over results.
#pragma once

#include "matrix.h"

namespace {

struct Range {
    Index begin, end;

    Index size() const { return end - begin; }
};

// Tokens cut into `count` tiles of nearly equal size, since a lone token would waste most of a tile. The larger tiles
// come first.
struct Tiling {
    Index tokens, count, min_tile_size;

    static Tiling of(Index tokens, Index tile) { return into(tokens, (tokens + tile - 1) / tile); }
    static Tiling into(Index tokens, Index count) { return {tokens, count, tokens / count}; }

    Index first(Index tile) const { return tile * min_tile_size + std::min(tile, tokens - min_tile_size * count); }
    Tiling part(Range tiles) const { return into(first(tiles.end) - first(tiles.begin), tiles.size()); }

    // Call `body` with the first token and the size of each tile.
    template <class Body>
    INLINE void each(Body&& body) const {
        for (Index tile = 0; tile < count; tile++) body(first(tile), first(tile + 1) - first(tile));
    }
};

// Finished sums, without the bias. Each token's lie `stride` floats after those of the one before it, and can be read
// up to the end of a panel.
struct Sums {
    const float* values;
    Index stride;
    Range tokens, rows;
};

// A matrix, and what is to be done with its results. That is behind a pointer, so that the kernels are compiled once.
struct Product {
    const Matrix& matrix;
    const void* context;
    void (*receive)(const Product&, const Sums&);
    Index first_token;

    void deliver(const float* values, Index stride, Range tokens, Index first_row, Index n_rows) const {
        const Range rows{first_row, std::min(first_row + n_rows, matrix.rows)};
        receive(*this, {values, stride, {first_token + tokens.begin, first_token + tokens.end}, rows});
    }
};

// `finish(token, row, values, count)` receives each vector of results, of which the first `count` lanes exist. It must
// outlive the product.
template <class T, class Finish>
Product product_of(const Matrix& matrix, const Finish& finish) {
    auto receive = [](const Product& product, const Sums& given) {
        const Finish finish = *(const Finish*)product.context;
        const Sums sums = given;
        const float* values = sums.values;
        for (Index t = sums.tokens.begin; t < sums.tokens.end; t++, values += sums.stride)
            for (Index row = sums.rows.begin; row < sums.rows.end; row += LANES) {
                const Index count = sums.rows.end - row;
                finish(t, row, load(values + row - sums.rows.begin) + product.matrix.bias_at<T>(row, count), count);
            }
    };
    return {matrix, &finish, receive, 0};
}

// The most floats that one prepared token takes, as whole cache lines.
constexpr Index token_floats(Index columns) { return round_up(columns, 256); }

// The pieces in which a kernel likes its work.
struct Grain {
    Index panels;       // that it multiplies together
    Index most_tokens;  // that share one read of the weights
};

constexpr Index MOST_TOKENS = 288;  // of any grain, and that are prepared together
constexpr Index MOST_PANELS = 4;    // of any grain

}  // namespace
