// x @ weight.T, accumulated in fp32, and how its work is shared among threads.
//
// Each kind of matrix has a class of tokens in the form that its kernel reads. Such a class has:
//
//     tiles                                       how the tokens are cut into tiles
//     grain()                                     the pieces in which the kernel likes its work
//     prepare(x, tokens, scratch)                 brings some of the tokens into that form
//     multiply(product, panels, tiles, scratch)   delivers some rows of a product for some of the tiles
#pragma once

#include <initializer_list>

#include "block_matmul.h"
#include "row_matmul.h"
#include "threads.h"

namespace {

constexpr Index MOST_REPEATED = 4;  // tokens that each thread prepares for itself, which costs less than a barrier
constexpr Index MOST_ALONE = 72;    // tokens that `Thread::alone` can multiply

// A thread's scratch has room for prepared tokens, and after that for a kernel's sums and decoded weights.
inline Index own_input_floats(Index n_tokens, Index columns) {
    return std::min(n_tokens, MOST_ALONE) * token_floats(columns);
}

// For any products with up to so many tokens and columns.
inline Scratch matmul_scratch(Index n_tokens, Index columns) {
    const Index tokens = std::min(n_tokens, MOST_TOKENS), weights = std::max(PANEL_ROWS * columns, DECODED_FLOATS);
    return {own_input_floats(tokens, columns) + tokens * MOST_PANELS * PANEL_ROWS + weights,
            tokens > MOST_REPEATED ? tokens * token_floats(columns) : 0};
}

// A product cut into items, each of which is some panels for some of the tiles. There are several for each thread, so
// that a fast core can relieve a slow one, but none so small that starting it would count.
struct Division {
    static constexpr Index LEAST_WEIGHTS = 1 << 19;  // of an item with few tokens
    static constexpr Index MOST_EACH = 32, LEAST_EACH = 4, LEAST_TOKENS = 24;
    Index n_panels, n_tiles, grain, n_grains, n_parts, n_pieces;

    Division(const Matrix& matrix, const Tiling& tiles, Grain wanted, Index n_threads)
        : n_panels((matrix.rows + PANEL_ROWS - 1) / PANEL_ROWS),
          n_tiles(tiles.count),
          grain(wanted.panels),
          n_grains((n_panels + grain - 1) / grain) {
        // The tokens are divided only as far as the rows are too few, since each part reads the weights again.
        const Index for_threads = n_threads > 1 ? (LEAST_EACH * n_threads + n_grains - 1) / n_grains : 1;
        n_parts = std::max((tiles.tokens + wanted.most_tokens - 1) / wanted.most_tokens,
                           std::min(for_threads, tiles.tokens / LEAST_TOKENS));
        const Index work = matrix.rows * matrix.columns / n_threads * (1 + tiles.tokens / 8);
        const Index each = n_threads > 1 ? std::clamp<Index>(work / LEAST_WEIGHTS, 1, MOST_EACH) : 1;
        n_pieces = std::min(n_grains, (each + n_parts - 1) / n_parts * n_threads);
    }

    Index n_items() const { return n_parts * n_pieces; }
    Range tiles(Index item) const {
        const Index part = item / n_pieces;
        return {n_tiles * part / n_parts, n_tiles * (part + 1) / n_parts};
    }
    Range panels(Index item) const {
        auto start = [&](Index piece) { return std::min(n_panels, n_grains * piece / n_pieces * grain); };
        return {start(item % n_pieces), start(item % n_pieces + 1)};
    }
};

// Multiply MOST_TOKENS tokens or fewer. Inputs cannot change between two barriers, so what a thread has prepared serves
// again if the next product has the same inputs and format, as those of the queries, keys and values have.
template <class Tokens, class T>
void multiply_tokens(const Thread& thread, const Product* products, int n_products, const T* x, Index n_tokens,
                     Index first_token) {
    const Matrix& matrix = products->matrix;
    Progress& progress = *thread.progress;
    const bool is_own = n_tokens <= (thread.n_threads > 1 ? MOST_REPEATED : MOST_ALONE);
    const Tokens tokens(is_own ? thread.scratch : thread.team->scratch, matrix, n_tokens);
    float* scratch = thread.scratch + (is_own ? own_input_floats(n_tokens, matrix.columns) : 0);
    const Index form = matrix.columns * N_FORMATS + Index(matrix.format);
    if (progress.inputs != x || progress.n_inputs != n_tokens || progress.form != form) {
        if (is_own) {
            tokens.prepare(x, {0, n_tokens}, scratch);
        } else {
            if (progress.reads_team_scratch) thread.barrier();
            tokens.prepare(x, {thread.begin(n_tokens), thread.end(n_tokens)}, scratch);
            thread.barrier();
            progress.reads_team_scratch = true;
        }
        progress.inputs = x, progress.n_inputs = n_tokens, progress.form = form;
    }
    const Division division(matrix, tokens.tiles, tokens.grain(), thread.n_threads);
    thread.share_out(division.n_items(), [&](Index item) {
        for (int i = 0; i < n_products; i++) {
            Product product = products[i];
            product.first_token = first_token;
            tokens.multiply(product, division.panels(item), division.tiles(item), scratch);
        }
    });
}

template <class T>
__attribute__((noinline)) void multiply_alike(const Thread& thread, const Product* products, int n_products, const T* x,
                                              Index n_tokens) {
    const Matrix& matrix = products->matrix;
    const auto multiply = matrix.has_blocks()                    ? multiply_tokens<RoundedTokens, T>
                          : matrix.format == Format::TABLE_CODES ? multiply_tokens<TokensForCodes<TableCodes<T>, T>, T>
                          : matrix.format == Format::BYTE_CODES  ? multiply_tokens<TokensForCodes<ByteCodes<T>, T>, T>
                                                                 : multiply_tokens<TiledTokens<T>, T>;
    Tiling::of(n_tokens, MOST_TOKENS).each([&](Index first, Index count) {
        multiply(thread, products, n_products, x + first * matrix.columns, count, first);
    });
}

// This thread's share of a linear layer, whose results are complete after the next barrier. All threads must call it,
// and `x` must be complete. See `product_of` for `finish`.
template <class T, class Finish>
void matmul(const Thread& thread, const Matrix& matrix, const T* x, Index n_tokens, const Finish& finish) {
    const Product product = product_of<T>(matrix, finish);
    multiply_alike(thread, &product, 1, x, n_tokens);
}

// The same for two matrices of one shape. Each result of the second is finished after the same one of the first.
template <class T>
void matmul_both(const Thread& thread, const Product& first, const Product& second, const T* x, Index n_tokens) {
    const Product products[] = {first, second};
    if (first.matrix.format == second.matrix.format) return multiply_alike(thread, products, 2, x, n_tokens);
    multiply_alike(thread, &first, 1, x, n_tokens);
    thread.barrier();
    multiply_alike(thread, &second, 1, x, n_tokens);
}

// Finishes results by writing them to `out` [tokens, width].
template <class T>
struct StoreTo {
    T* out;
    Index width;

    void operator()(Index t, Index row, Vec values, Index count) const { store(out + t * width + row, values, count); }
};

template <class T>
void linear(const Thread& thread, const Matrix& matrix, const T* x, Index n_tokens, T* out) {
    matmul(thread, matrix, x, n_tokens, StoreTo<T>{out, matrix.rows});
}

}  // namespace
