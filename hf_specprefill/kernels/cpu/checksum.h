// The checksum of kernels/checksum.py, which defines it, at the speed of memory.
#pragma once

#include <array>
#include <vector>

#include "threads.h"

namespace {

struct Bytes {
    const char* data;
    Index size;
};

namespace checksum {

constexpr Index BLOCK = 4096;  // bytes
constexpr Index TASK = 256;    // the blocks that a thread takes at a time
constexpr int STREAMS = 4;     // the places that it reads side by side, which keeps the prefetcher busy
constexpr uint64_t GOLDEN = 0x9E3779B97F4A7C15;

constexpr uint64_t scramble(uint64_t x) {
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9;
    x = (x ^ x >> 27) * 0x94D049BB133111EB;
    return x ^ x >> 31;
}

alignas(64) constexpr auto KEYS = [] {
    std::array<uint32_t, BLOCK / 4> keys{};
    for (size_t i = 0; i < keys.size(); i++) keys[i] = uint32_t(scramble(GOLDEN * (i + 1)) >> 32);
    return keys;
}();

// A `Products` holds sums of the products of neighbouring words, each of which has had its key added.
#if defined(SP_AVX512) || defined(SP_AVX2)
typedef uint64_t Products __attribute__((vector_size(32)));

INLINE Products products(const char* words, const uint32_t* keys) {
    const __m256i keyed = _mm256_add_epi32(read<__m256i>(words), read<__m256i>(keys));
    return (Products)_mm256_mul_epi32(keyed, _mm256_srli_epi64(keyed, 32));
}
INLINE uint64_t total(Products sums) { return sums[0] + sums[1] + sums[2] + sums[3]; }
#else
using Products = uint64_t;

INLINE Products products(const char* words, const uint32_t* keys) {
    return int64_t(int32_t(read<uint32_t>(words) + keys[0])) * int32_t(read<uint32_t>(words + 4) + keys[1]);
}
INLINE uint64_t total(Products sums) { return sums; }
#endif

// What N blocks add to a checksum. They lie `apart` blocks from each other, and the first has the number `first`.
template <int N>
INLINE uint64_t of_blocks(const char* data, Index first, Index apart) {
    Products sums[N] = {};
    for (Index line = 0; line < BLOCK; line += 64) {
        UNROLL for (int s = 0; s < N; s++) {
            const char* words = data + s * apart * BLOCK + line;
            __builtin_prefetch((const void*)((uintptr_t)words + LEAD), 0, 3);
            UNROLL for (size_t at = 0; at < 64; at += sizeof(Products)) sums[s] +=
                products(words + at, KEYS.data() + (line + at) / 4);
        }
    }
    uint64_t sum = 0;
    for (int s = 0; s < N; s++) sum += scramble(total(sums[s]) + GOLDEN * uint64_t(first + s * apart));
    return sum;
}

// What the blocks from the number `first` on add to the checksum of `bytes`, up to TASK of them.
inline uint64_t of_task(Bytes bytes, Index first) {
    const char* data = bytes.data + first * BLOCK;
    const Index size = std::min(bytes.size - first * BLOCK, TASK * BLOCK), whole = size / BLOCK;
    const Index apart = whole / STREAMS;
    uint64_t sum = 0;
    for (Index i = 0; i < apart; i++) sum += of_blocks<STREAMS>(data + i * BLOCK, first + i, apart);
    for (Index i = apart * STREAMS; i < whole; i++) sum += of_blocks<1>(data + i * BLOCK, first + i, 0);
    if (size % BLOCK) {
        char padded[BLOCK] = {};
        std::memcpy(padded, data + whole * BLOCK, size % BLOCK);
        sum += of_blocks<1>(padded, first + whole, 0);
    }
    return sum;
}

}  // namespace checksum

inline std::vector<uint64_t> checksums(const std::vector<Bytes>& buffers, int n_threads) {
    struct Task {
        size_t buffer;
        Index first;
        uint64_t sum;
    };
    std::vector<Task> tasks;
    for (size_t i = 0; i < buffers.size(); i++)
        for (Index first = 0; first * checksum::BLOCK < buffers[i].size; first += checksum::TASK)
            tasks.push_back({i, first, 0});
    run_threads(n_threads, 0, [&](Thread thread) {
        auto next = thread.on_demand(tasks.size());
        for (Index i; (i = next()) >= 0;) tasks[i].sum = checksum::of_task(buffers[tasks[i].buffer], tasks[i].first);
    });
    std::vector<uint64_t> sums(buffers.size());
    for (const Task& task : tasks) sums[task.buffer] += task.sum;
    return sums;
}

}  // namespace
