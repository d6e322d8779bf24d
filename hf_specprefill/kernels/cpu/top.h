// The largest few values of a row of logits.
#pragma once

#include "simd.h"

namespace {

// Write the `k` largest values in descending order, and their indices; equal values go by index.
template <class T> void top(const T* row, Index size, Index k, float* best, int64_t* where) {
    std::fill(best, best + k, -INFINITY);
    std::fill(where, where + k, 0);
    Vec bar = splat(-INFINITY);
    for (Index i = 0; i < size; i += LANES) {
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
}

}  // namespace
