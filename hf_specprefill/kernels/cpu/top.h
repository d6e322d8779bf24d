// The largest few values of a row of logits.
#pragma once

#include "simd.h"

namespace {

// Write the indices of the `k` largest values in descending order, and a softmax over them. Equal values go by index.
// The probabilities are all zero if the largest value is not finite.
template <class T>
void top(const T* row, Index size, Index k, float* best, int64_t* indices) {
    std::fill(best, best + k, -INFINITY);
    std::fill(indices, indices + k, 0);
    Vec threshold = splat(-INFINITY);
    for (Index i = 0; i < size; i += LANES) {
        // Most stretches hold nothing above the k-th best value so far, and one comparison skips such a stretch.
        for (; i + 5 * STEP <= size; i += 4 * STEP) {
            Vec largest = threshold;
            UNROLL for (int v = 0; v < 8; v++) largest = larger(load_half(row + i + v / 2 * STEP, v % 2), largest);
            if (any(largest > threshold)) break;
        }
        const Vec values = load(row + i, size - i);
        if (!any(values > threshold)) continue;
        for (Index lane = 0; lane < std::min<Index>(LANES, size - i); lane++) {
            Index at = k - 1;
            if (!(values[lane] > best[at])) continue;
            for (; at > 0 && values[lane] > best[at - 1]; at--) {
                best[at] = best[at - 1];
                indices[at] = indices[at - 1];
            }
            best[at] = values[lane];
            indices[at] = i + lane;
        }
        threshold = splat(best[k - 1]);
    }
    float peak = best[0], total = 0;
    for (Index i = 0; i < k; i++) {
        best[i] = std::isfinite(peak) ? std::exp(best[i] - peak) : 0;
        total += best[i];
    }
    for (Index i = 0; i < k && total; i++) best[i] /= total;
}

}  // namespace
