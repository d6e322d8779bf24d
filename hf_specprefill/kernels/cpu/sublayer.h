// What the sublayers of a decoder have in common. A sublayer normalises the hidden states, computes something from
// them, and adds that to them. Results are rounded to the model's dtype wherever the torch modules would store one.
#pragma once

#include <utility>
#include <vector>

#include "matmul.h"
#include "recurrence.h"

namespace {

// How a sublayer's input is normalised, and what happens to its result.
struct Residual {
    Norm norm, output_norm;
    float scale;
    Values sum_scale;  // one factor for the hidden states after the sum
};

// What one sublayer is given for one pass. Which of these it has depends on its kind.
struct SublayerInputs {
    std::vector<Cache> caches;
    std::vector<Memory> convolutions, recurrences;
    const void *cos, *sin, *query_scales, *layer_input;
    Index rotary_dim;
    void* observed;  // receives the rotated queries of all tokens
};

// One thread's view of a chunk on its way through a sublayer. All threads take the same arrays from the workspace.
template <class T>
struct Work {
    const Thread& thread;
    const Chunk& chunk;
    const PassSizes& sizes;
    const Residual& residual;
    const SublayerInputs& inputs;
    bool has_output;  // if not, the tokens only leave their traces in the sequence's state
    Index hidden_size;
    T *hidden, *normed;  // [chunk.count, hidden_size]
    float* workspace;    // what has not been taken yet, and behind it what attention shares among the threads

    // An array with `width` values for each token. A sublayer's `workspace()` is the sum of the widths that it takes.
    template <class Element = T>
    Element* take(Index width) {
        return (Element*)std::exchange(workspace, workspace + chunk.count * width);
    }

    // Call `body` for this thread's tokens, and wait for the other threads.
    template <class Body>
    void for_each_token(Body&& body) const {
        for (Index t = thread.begin(chunk.count); t < thread.end(chunk.count); t++) body(t);
        thread.barrier();
    }

    void normalise() const {
        for_each_token([&](Index t) {
            const Index at = t * hidden_size;
            if (residual.norm) return rms_norm(normed + at, hidden + at, residual.norm, hidden_size);
            std::copy_n(hidden + at, hidden_size, normed + at);
        });
    }

    void project(const Matrix& matrix, T* out) const { linear(thread, matrix, normed, chunk.count, out); }

    // Add one token's result, which may be overwritten, to its hidden state.
    void add_result(Index t, T* result) const {
        T* at = hidden + t * hidden_size;
        if (residual.output_norm) rms_norm(result, result, residual.output_norm, hidden_size);
        combine(at, at, result, hidden_size,
                [&](Vec old, Vec added) { return old + rounded<T>(added * residual.scale); });
        if (residual.sum_scale.data) scale(at, at, hidden_size, residual.sum_scale[0]);
    }

    // End the sublayer with its output projection.
    __attribute__((noinline)) void finish(const Matrix& matrix, const T* input) const {
        if (residual.output_norm || residual.sum_scale.data) {
            linear(thread, matrix, input, chunk.count, normed);
            thread.barrier();
            return for_each_token([&](Index t) { add_result(t, normed + t * hidden_size); });
        }
        auto add = [to = hidden, width = hidden_size, factor = residual.scale](Index t, Index i, Vec product,
                                                                               Index left) {
            T* at = to + t * width + i;
            store(at, load(at, left) + rounded<T>(rounded<T>(product) * factor), left);
        };
        matmul(thread, matrix, input, chunk.count, add);
        thread.barrier();
    }
};

}  // namespace
