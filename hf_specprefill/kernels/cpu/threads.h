// Threads and their scratch memory. The OpenMP runtime is the one that torch has already loaded.
#pragma once

#include <memory>

#include "simd.h"

#ifdef _OPENMP
#include <omp.h>
#endif

namespace {

// Scratch memory up to this size stays with the calling thread, so that a short pass causes no page faults.
constexpr Index MAX_KEPT_SCRATCH_BYTES = 16 << 20;

// One of the threads that run a kernel together.
struct Thread {
    int rank, n_threads;
    float* scratch;

    // This thread's contiguous share of `items` is [begin, end).
    Index begin(Index items) const { return items * rank / n_threads; }
    Index end(Index items) const { return items * (rank + 1) / n_threads; }
    void barrier() const {
#ifdef _OPENMP
#pragma omp barrier
#endif
    }
};

// Run `body` on `n_threads` threads with `floats` of scratch each. Only the calling thread allocates, and so only it
// may throw.
template <class Body>
void run_threads(int n_threads, Index floats, Body&& body) {
    static thread_local std::unique_ptr<float[]> kept;
    static thread_local Index kept_floats = 0;
    floats = round_up(floats, 16);
    const Index total = floats * n_threads + 16;
    std::unique_ptr<float[]> temporary;
    if (total * Index(sizeof(float)) > MAX_KEPT_SCRATCH_BYTES) {
        temporary.reset(new float[total]);
    } else if (total > kept_floats) {
        kept.reset(new float[total]);
        kept_floats = total;
    }
    float* aligned = (float*)round_up((Index)(temporary ? temporary : kept).get(), 64);
#ifdef _OPENMP
#pragma omp parallel num_threads(n_threads)
    body(Thread{omp_get_thread_num(), omp_get_num_threads(), aligned + omp_get_thread_num() * floats});
#else
    body(Thread{0, 1, aligned});
#endif
}

}  // namespace
