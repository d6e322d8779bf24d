// x @ weight, for a matrix that has a row for each input, as transformers stores gpt-oss's experts.
//
// Every output adds up its products in the order of the rows, so its bits depend on neither other tokens nor threads.
#pragma once

#include "matrix.h"
#include "threads.h"

namespace {

constexpr Index TRANSPOSED_TOKENS = 32;             // that share one read of the weights
constexpr int TRANSPOSED_ROWS = TILE >= 5 ? 8 : 4;  // of which a step of columns stays in registers

inline Index transposed_scratch(Index n_inputs, Index n_outputs) { return TRANSPOSED_TOKENS * (n_inputs + n_outputs); }

// This thread's share of the columns. Both sides of the matrix are multiples of STEP, and `bias` has one value for each
// column. `finish(token, column, sums)` receives STEP results at a time.
template <class T, class Finish>
void transposed_matmul(const Thread& thread, const Matrix& matrix, const T* bias, const T* x, Index n_tokens,
                       Finish&& finish) {
    const Index n_inputs = matrix.rows, stride = matrix.columns;
    const Index begin = thread.begin(stride / STEP) * STEP, width = thread.end(stride / STEP) * STEP - begin;
    float *sums = thread.scratch, *inputs = sums + TRANSPOSED_TOKENS * width;
    for (Index first = 0; first < n_tokens; first += TRANSPOSED_TOKENS) {
        const Index count = std::min(TRANSPOSED_TOKENS, n_tokens - first);
        convert(x + first * n_inputs, count * n_inputs, inputs);
        for (Index t = 0; t < count; t++) convert(bias + begin, width, sums + t * width);
        for (Index row = 0; row < n_inputs; row += TRANSPOSED_ROWS)
            for (Index j = 0; j < width; j += STEP) {
                Vec weights[TRANSPOSED_ROWS][2];
                UNROLL for (int r = 0; r < TRANSPOSED_ROWS; r++) {
                    const T* at = (const T*)matrix.data + (row + r) * stride + begin + j;
                    __builtin_prefetch(at + TRANSPOSED_ROWS * stride, 0, 2);
                    weights[r][0] = load(at), weights[r][1] = load(at + LANES);
                }
                for (Index t = 0; t < count; t++) {
                    float* at = sums + t * width + j;
                    Vec low = load(at), high = load(at + LANES);
                    UNROLL for (int r = 0; r < TRANSPOSED_ROWS; r++) {
                        const Vec input = splat(inputs[t * n_inputs + row + r]);
                        accumulate(low, input, weights[r][0]), accumulate(high, input, weights[r][1]);
                    }
                    store(at, low), store(at + LANES, high);
                }
            }
        for (Index t = 0; t < count; t++)
            for (Index j = 0; j < width; j += STEP) finish(first + t, begin + j, sums + t * width + j);
    }
}

}  // namespace
