// The Python functions that find this machine's limits, by only reading or only multiplying.
#pragma once

#include "bind_model.h"

namespace {

// Read `buffer` and do nothing with it, each thread in `streams` places at once. No one-token pass can be faster.
PyObject* py_scan(Value arguments) {
    const Tensor buffer(arguments["buffer"]);
    const char* start = buffer.expect(Format::F32, {ANY});
    const Index lines = buffer.shape[0] * sizeof(float) / 64, streams = arguments["streams"].integer(1, 8);
    const int n_threads = read_threads(arguments);
    {
        WithoutGil unlocked;
        run_threads(n_threads, LANES, [&](Thread thread) {
            const Index length = lines / thread.n_threads / streams * 64;
            const char* first = start + thread.rank * streams * length;
            Bits seen = {};
            with_constant<8>(streams, [&](auto count) {
                constexpr int COUNT = decltype(count)::value;
                for (const char* at = first; at < first + length; at += 64) {
                    UNROLL for (int s = 0; s < COUNT; s++) {
                        __builtin_prefetch(at + s * length + LEAD, 0, 3);
                        seen |= read<Bits>(at + s * length);
                    }
                }
            });
            write(thread.scratch, seen);
        });
    }
    return none();
}

constexpr int CHAINS = 12;  // independent totals, enough to hide the latency of any of the instructions

// Apply `step` to each of CHAINS totals, `rounds` times. A step's product must depend on its total, or be written as
// assembly, so that the compiler cannot leave it out.
template <class Step>
__attribute__((noinline)) void repeat(Index rounds, float* out, Step step) {
    Vec totals[CHAINS];
    _Pragma("GCC unroll 12") for (int i = 0; i < CHAINS; i++) totals[i] = splat(rounds + i);
    for (Index round = 0; round < rounds; round++) {
        _Pragma("GCC unroll 12") for (int i = 0; i < CHAINS; i++) step(totals[i]);
    }
    _Pragma("GCC unroll 12") for (int i = 0; i < CHAINS; i++) store(out + i * LANES, totals[i]);
}

// On each thread, run the instructions that multiply weights of this `format`, and nothing else. The result is the
// number of multiplications and additions. No prefill can do as many faster.
PyObject* py_multiply_only(Value arguments) {
    Matrix matrix{};
    matrix.format = Format(arguments["format"].integer(0, N_FORMATS - 1));
    const Index rounds = arguments["rounds"].integer(1, INT32_MAX);
    const int n_threads = read_threads(arguments);
    const bool in_pairs = matrix.format == Format::BF16 && has_fast_pairs();
    std::atomic<Index> n_operations{0};
    {
        WithoutGil unlocked;
        run_threads(n_threads, CHAINS * LANES, [&](Thread thread) {
            const Vec factor = splat(1.0f / (1 + rounds));
            auto bytes = [&](auto dot) {
                repeat(rounds, thread.scratch, [factor](Vec& total) {
                    total = (Vec)add_products<decltype(dot)::value>((Bits)total, (Bits)total, (Bits)factor);
                });
            };
            if (matrix.has_blocks())
                has_dot_instructions() ? bytes(std::bool_constant<MAY_HAVE_DOT>{}) : bytes(std::false_type{});
            else if (in_pairs)
                repeat(rounds, thread.scratch,
                       [pair = (Bits)factor](Vec& total) { accumulate_pairs(total, pair, pair); });
            else
                repeat(rounds, thread.scratch, [factor](Vec& total) { total = fused(total, factor, factor); });
            n_operations += rounds * CHAINS * LANES * (matrix.has_blocks() ? 8 : in_pairs ? 4 : 2);
        });
    }
    return PyLong_FromLongLong(n_operations);
}

}  // namespace
