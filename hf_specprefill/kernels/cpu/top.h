// The largest few values of a row of logits.
#pragma once

#include "simd.h"

namespace {

// Write the indices of the `k` largest values in descending order, and a softmax over them. Equal values go by index.
template <class T> void top(const T* row, Index size, Index k, float* best, int64_t* where) {
    std::fill(best, best + k, -INFINITY);
    std::fill(where, where + k, 0);
    Vec bar = splat(-INFINITY);
    for (Index i = 0; i < size; i += LANES) {
        // Most stretches hold nothing above the bar, and one test in any lane order skips them.
        for (; i + 5 * STEP <= size; i += 4 * STEP) {
            Vec most = bar;
            UNROLL for (int v = 0; v < 8; v++) most = larger(load_half(row + i + v / 2 * STEP, v % 2), most);
            if (any(most > bar)) break;
        }
        const Vec values = load(row + i, size - i);
        if (!any(values > bar)) continue;
        for (Index lane = 0; lane < std::min<Index>(LANES, size - i); lane++) {
            Index at = k - 1;
            if (!(values[lane] > best[at])) continue;
            for (; at > 0 && values[lane] > best[at - 1]; at--) best[at] = best[at - 1], where[at] = where[at - 1];
            best[at] = values[lane], where[at] = i + lane;
        }
        bar = splat(best[k - 1]);
    }
    float peak = best[0], total = 0;
    for (Index i = 0; i < k; i++) total += best[i] = std::isfinite(peak) ? std::exp(best[i] - peak) : 0;
    for (Index i = 0; i < k && total; i++) best[i] /= total;
}

}  // namespace
