// Threads and their scratch memory. The OpenMP runtime is the one that torch has already loaded.
#pragma once

#include <memory>

#include "simd.h"

#ifdef _OPENMP
#include <omp.h>
#endif

namespace {

// One thread's place among those that run a kernel.
struct Member {
    int rank, size;
    float* scratch;

    Index begin(Index items) const { return items * rank / size; }
    Index end(Index items) const { return items * (rank + 1) / size; }
    void wait() const {
#pragma omp barrier
    }
};

// Run `body` on `threads` threads with `floats` of scratch each. Only the calling thread allocates, and so may throw.
template <class Body> void run_team(int threads, Index floats, Body&& body) {
    static thread_local std::unique_ptr<float[]> memory;
    static thread_local Index capacity = 0;
    floats = round_up(floats, 16);
    if (capacity < floats * threads) {
        memory.reset(new float[2 * floats * threads + 16]);
        capacity = 2 * floats * threads;
    }
    float* aligned = (float*)round_up((Index)memory.get(), 64);
#ifdef _OPENMP
#pragma omp parallel num_threads(threads)
    body(Member{omp_get_thread_num(), omp_get_num_threads(), aligned + omp_get_thread_num() * floats});
#else
    body(Member{0, 1, aligned});
#endif
}

}  // namespace
