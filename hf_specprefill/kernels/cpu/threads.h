// Threads and their scratch memory.
//
// The threads are those of the OpenMP runtime that torch has loaded, because a second pool would fight torch's for the
// cores. The kernels call that runtime through addresses that openmp.py looks up. So they link to none, and they are
// also threaded where the compiler has no OpenMP (Apple's) or another one than torch's (clang on Linux, MinGW).
#pragma once

#include <atomic>
#include <memory>

#include "simd.h"

namespace {

// Scratch memory up to this size stays with the calling thread, so that a short pass causes no page faults.
constexpr Index MAX_KEPT_SCRATCH_BYTES = 16 << 20;

// The functions that a compiler calls for `omp parallel` and `omp barrier`. A runtime has GCC's, LLVM's or both; those
// that are not used are null. Without any runtime, the calling thread does all the work.
struct OpenMP {
    int (*omp_get_thread_num)();
    int (*omp_get_num_threads)();

    void (*GOMP_parallel)(void (*task)(void*), void* data, unsigned n_threads, unsigned flags);
    void (*GOMP_barrier)();

    // LLVM's functions take a place in the source, which only debuggers and profilers read.
    struct Place {
        int32_t numbers[4] = {0, 2, 0, 0};
        const char* text = ";unknown;unknown;0;0;;";
    } place;
    int32_t (*kmpc_global_thread_num)(Place*);
    void (*kmpc_push_num_threads)(Place*, int32_t thread, int32_t n_threads);
    void (*kmpc_fork_call)(Place*, int32_t n_arguments, void (*task)(int32_t*, int32_t*, void*), ...);
    void (*kmpc_barrier)(Place*, int32_t thread);

    // Call `task(rank, n_threads)` on up to `n_threads` threads, and wait for them.
    template <class Task>
    void parallel(int n_threads, Task task);

    void barrier() {
        if (GOMP_barrier) GOMP_barrier();
        if (kmpc_barrier) kmpc_barrier(&place, kmpc_global_thread_num(&place));
    }
} openmp;

template <class Task>
void OpenMP::parallel(int n_threads, Task task) {
    static constexpr auto run = [](void* data) {
        (*(Task*)data)(openmp.omp_get_thread_num(), openmp.omp_get_num_threads());
    };
    if (GOMP_parallel) return GOMP_parallel(run, &task, n_threads, 0);
    if (!kmpc_fork_call) return task(0, 1);
    auto run_for_llvm = [](int32_t*, int32_t*, void* data) { run(data); };
    kmpc_push_num_threads(&place, kmpc_global_thread_num(&place), n_threads);
    kmpc_fork_call(&place, 1, run_for_llvm, (void*)&task);
}

// One thread's place in the loops whose items are handed out on demand. The items of all such loops in a kernel are
// numbered in one sequence, so a thread can go on to the next loop while others are still busy with the last one.
struct Queue {
    std::atomic<Index>& n_taken;  // by all threads
    Index n_passed;               // the items of the loops that this thread has entered
};

// One of the threads that run a kernel together.
struct Thread {
    int rank, n_threads;
    float* scratch;
    Queue* queue;

    // This thread's contiguous share of `items` is [begin, end).
    Index begin(Index items) const { return items * rank / n_threads; }
    Index end(Index items) const { return items * (rank + 1) / n_threads; }
    void barrier() const { openmp.barrier(); }

    // Enter a loop over `items`, and return a function that gives the next item that no thread has taken, or -1.
    // Every thread must enter the same loops in the same order, and stay in each until it gets -1.
    auto on_demand(Index items) const {
        const Index first = queue->n_passed, last = queue->n_passed += items;
        return [&n_taken = queue->n_taken, first, last]() -> Index {
            for (Index item = n_taken.load(); item < last;)
                if (n_taken.compare_exchange_weak(item, item + 1)) return item - first;
            return -1;
        };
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
    alignas(64) std::atomic<Index> n_taken{0};
    openmp.parallel(n_threads, [&](int rank, int n_started) __attribute__((noinline)) {
        Queue queue{n_taken, 0};
        body(Thread{rank, n_started, aligned + rank * floats, &queue});
    });
}

}  // namespace
