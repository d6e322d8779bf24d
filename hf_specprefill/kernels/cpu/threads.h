// Threads and their scratch memory.
//
// The threads are those of the OpenMP runtime that torch has loaded, because a second pool would fight torch's for the
// cores. The kernels call that runtime through addresses that openmp.py looks up. So they link to none, and they are
// also threaded where the compiler has no OpenMP (Apple's) or another one than torch's (clang on Linux, MinGW).
#pragma once

#include <atomic>
#include <memory>
#include <thread>

#include "simd.h"

namespace {

// Scratch memory up to this size stays with the calling thread, so that a short pass causes no page faults.
constexpr Index MAX_KEPT_SCRATCH_BYTES = 16 << 20;
constexpr int SPINS = 1000;  // some tens of microseconds

// The functions that a compiler calls for `omp parallel`. A runtime has GCC's, LLVM's or both; those that are not used
// are null. Without any runtime, the calling thread does all the work.
struct OpenMP {
    int (*omp_get_thread_num)();
    int (*omp_get_num_threads)();

    void (*GOMP_parallel)(void (*task)(void*), void* data, unsigned n_threads, unsigned flags);

    // LLVM's functions take a place in the source, which only debuggers and profilers read.
    struct Place {
        int32_t numbers[4] = {0, 2, 0, 0};
        const char* text = ";unknown;unknown;0;0;;";
    } place;
    int32_t (*kmpc_global_thread_num)(Place*);
    void (*kmpc_push_num_threads)(Place*, int32_t thread, int32_t n_threads);
    void (*kmpc_fork_call)(Place*, int32_t n_arguments, void (*task)(int32_t*, int32_t*, void*), ...);

    // Call `task(rank, n_threads)` on up to `n_threads` threads, and wait for them.
    template <class Task>
    void parallel(int n_threads, Task task);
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

// A number that several threads change, on a cache line of its own.
struct alignas(64) Counter : std::atomic<Index> {
    Counter() : std::atomic<Index>(0) {}
};

// What the threads that run a kernel have in common.
struct Team {
    Counter n_arrivals, n_barriers, n_taken;
    Counter* cursors;  // for each thread, the next item of its share
    float* scratch;
};

// What one thread remembers between the calls of a kernel. The items of all loops of a kind are numbered in one
// sequence, so a thread can go on to the next loop while others are still busy with the last one.
struct Progress {
    Index n_barriers, n_on_demand, n_shared_out;

    // The inputs that the matmul has prepared since the last barrier, and whether any lie in the team's scratch.
    const void* inputs;
    Index n_inputs, form;
    bool reads_team_scratch;
};

// Spin at first, since most waits are shorter than a system call. Then let others run, in case the thread that is
// awaited has no core.
inline void wait_for(const Counter& counter, Index value) {
    for (int n_tries = 0; counter.load(std::memory_order_acquire) < value;) {
        if (n_tries == SPINS) {
            std::this_thread::yield();
            continue;
        }
        n_tries++;
#if defined(__x86_64__)
        asm volatile("pause");
#elif defined(__aarch64__)
        asm volatile("isb");
#endif
    }
}

// One of the threads that run a kernel together.
struct Thread {
    int rank, n_threads;
    float* scratch;
    Team* team;
    Progress* progress;

    // This thread's contiguous share of `items` is [begin, end).
    Index begin(Index items) const { return items * rank / n_threads; }
    Index end(Index items) const { return items * (rank + 1) / n_threads; }

    // This is not OpenMP's barrier, because GCC's runtime sleeps in that as soon as the teams of all callers together
    // have more threads than there are cores, even while only one team runs.
    void barrier() const {
        progress->inputs = nullptr, progress->reads_team_scratch = false;
        if (n_threads == 1) return;
        const Index number = ++progress->n_barriers;
        if (++team->n_arrivals < number * n_threads) return wait_for(team->n_barriers, number);
        team->n_barriers.store(number, std::memory_order_release);
    }

    // Enter a loop over `items`, and return a function that gives the next item that no thread has taken, or -1.
    // Every thread must enter the same loops in the same order, and stay in each until it gets -1.
    auto on_demand(Index items) const {
        const Index first = progress->n_on_demand, last = progress->n_on_demand += items;
        return [&n_taken = team->n_taken, first, last]() -> Index {
            for (Index item = n_taken.load(); item < last;)
                if (n_taken.compare_exchange_weak(item, item + 1)) return item - first;
            return -1;
        };
    }

    // Call `body` for each of `items` on some thread, where neighbouring items had better run on the same one. A thread
    // goes through its own share, and then helps those whose ranks follow its own by 1, 2, 4 and so on. Until then it
    // touches no other thread's cache line. Every thread must enter the same loops in the same order.
    template <class Body>
    void share_out(Index items, Body&& body) const {
        // One number is left out, so that the end of a loop cannot be taken for the start of the next.
        const Index first = progress->n_shared_out + 1;
        progress->n_shared_out = first + items;
        team->cursors[rank].store(first + begin(items), std::memory_order_relaxed);
        for (int distance = 0; distance < n_threads; distance = std::max(1, 2 * distance)) {
            const int owner = (rank + distance) % n_threads;
            const Index last = first + items * (owner + 1) / n_threads;
            Counter& cursor = team->cursors[owner];
            for (Index item = cursor.load(); first <= item && item < last; item = cursor.load())
                if (cursor.compare_exchange_weak(item, item + 1)) body(item - first);
        }
    }

    // Call `body` with this thread as a team of one, which has no scratch but the thread's own.
    template <class Body>
    void alone(Body&& body) const {
        Counter cursor;
        Team own_team{{}, {}, {}, &cursor, nullptr};
        Progress own_progress{};
        progress->inputs = nullptr;
        body(Thread{0, 1, scratch, &own_team, &own_progress});
    }
};

// The floats of scratch memory that a kernel needs for each thread, and for the team.
struct Scratch {
    Index each, team;

    Scratch(Index each, Index team = 0) : each(each), team(team) {}
};

// Run `body` on `n_threads` threads. Only the calling thread allocates, and so only it may throw.
template <class Body>
void run_threads(int n_threads, Scratch floats, Body&& body) {
    static thread_local std::unique_ptr<float[]> kept;
    static thread_local Index kept_floats = 0;
    constexpr Index LINE = sizeof(Counter) / sizeof(float);
    const Index each = round_up(floats.each, LINE), total = (LINE + each) * n_threads + floats.team + LINE;
    std::unique_ptr<float[]> temporary;
    if (total * Index(sizeof(float)) > MAX_KEPT_SCRATCH_BYTES) {
        temporary.reset(new float[total]);
    } else if (total > kept_floats) {
        kept.reset(new float[total]);
        kept_floats = total;
    }
    Counter* cursors = (Counter*)round_up((Index)(temporary ? temporary : kept).get(), sizeof(Counter));
    std::uninitialized_default_construct_n(cursors, n_threads);
    float* scratch = (float*)(cursors + n_threads);
    Team team{{}, {}, {}, cursors, scratch + each * n_threads};
    openmp.parallel(n_threads, [&](int rank, int n_started) __attribute__((noinline)) {
        Progress progress{};
        body(Thread{rank, n_started, scratch + rank * each, &team, &progress});
    });
}

}  // namespace
