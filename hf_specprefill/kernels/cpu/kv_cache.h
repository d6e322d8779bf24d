// How attention reads and writes the cached keys and values.
#pragma once

#include "integers.h"
#include "pairs.h"

namespace {

// Two streams of memory that are needed next. They are prefetched at an even pace, so that reading and arithmetic
// overlap.
struct Lookahead {
    const char *first, *second;
    size_t pace;  // the bytes of each that a step covers

    // For `bytes` of each stream, which are to arrive within so many steps.
    static Lookahead over(const char* first, const char* second, Index bytes, Index steps) {
        return {first, second, size_t(std::min<Index>(64, (bytes + steps) / (steps + 1)))};
    }
    static Lookahead over(const char* memory, Index bytes, Index steps) {
        return over(memory, memory + bytes / 2, bytes / 2, steps);
    }
    static Lookahead idle(const void* cached) { return {(const char*)cached, (const char*)cached, 0}; }

    template <int STEPS = 1>
    INLINE void step() {
        UNROLL for (int i = 0; i < STEPS; i++, first += pace, second += pace) {
            __builtin_prefetch(first);
            __builtin_prefetch(second);
        }
        asm("" : "+r"(first));  // or the compiler moves both pointers into one vector
    }
};

// Copy `count` values, and pad them with zeros to whole steps.
template <class T>
INLINE void copy_padded(const T* from, Index count, T* to) {
    Index i = 0;
    for (; i + STEP <= count; i += STEP) std::memcpy(to + i, from + i, STEP * sizeof(T));
    if (i == count) return;
    std::memset(to + i, 0, STEP * sizeof(T));
    std::memcpy(to + i, from + i, (count - i) * sizeof(T));
}

// 32 values of a quantised cache, as GGUF's Q8_0 stores them. The last block of a row is padded with zeros.
struct CacheBlock {
    static constexpr Index SIZE = 32;
    F16 scale;
    int8_t codes[SIZE];

    static Index count(Index head_dim) { return (head_dim + SIZE - 1) / SIZE; }

    template <class From>
    void quantise(const From* from, Index count) {
        float values[SIZE] = {}, peak = 0, poison = 0;
        convert(from, count, values);
        for (float value : values) peak = std::max(peak, std::abs(value)), poison += value - value;
        // A value that is not finite spoils its whole block, so that it does not go unnoticed.
        store(&scale, splat(peak / 127 + poison), 1);
        const float inverse = peak > 1e-30f ? 127 / peak : 0;
        for (Index i = 0; i < SIZE; i++) {
            // The sum has the nearest integer in its lowest bits.
            const float rounded = values[i] * inverse + 0x1.8p23f;
            codes[i] = int8_t(read<int32_t>(&rounded));
        }
    }

    INLINE Vec scales() const {
        F16 copies[LANES];
        write(copies, Halves{} + scale.bits);
        return load(copies);
    }

    INLINE Vec widened(Index first) const { return __builtin_convertvector(load_bytes(codes + first), Vec); }
};

// Vector `v` from column `d` of a row on, as `load_half_at` reads it. In a row of blocks, `d` starts a block unless
// the vector lies in the same one.
template <bool FULL_TILE, class T>
INLINE Vec vector_of(const T* row, size_t d, int v) {
    return load_half_at<FULL_TILE>(row + v / 2 * STEP, d, v % 2);
}
template <bool FULL_TILE = false>
INLINE Vec vector_of(const CacheBlock* row, size_t d, int v) {
    const CacheBlock& block = row[d / CacheBlock::SIZE + v * LANES / CacheBlock::SIZE];
    return block.widened(d % CacheBlock::SIZE + v * LANES % CacheBlock::SIZE) * block.scales();
}

// Vectors `v` and `v + 1` as bf16, in memory order. Only for CPUs that have pairs.
INLINE Bits pairs_of(const BF16* row, size_t d, int v) { return read<Bits>(row + d + v * LANES); }
INLINE Bits pairs_of(const CacheBlock* row, size_t d, int v) {
    row += d / CacheBlock::SIZE;
    return round_to_pairs(vector_of(row, 0, v), vector_of(row, 0, v + 1));
}

// The values in one `Stored`, and the bytes that each counts for in pacing the lookahead.
template <class Stored>
constexpr Index N_VALUES = std::is_same_v<Stored, CacheBlock> ? CacheBlock::SIZE : 1;
template <class Stored>
constexpr Index PACED_BYTES = std::is_same_v<Stored, float> ? 4 : 2;

// The keys or the values of one head, a row for each token. Attention takes them as `T`, padded to whole steps.
template <class T>
struct CachedRows {
    char* data;
    Index head_dim;
    bool is_quantised;

    Index width() const { return round_up(head_dim, STEP); }
    Index row_bytes() const {
        return is_quantised ? CacheBlock::count(head_dim) * sizeof(CacheBlock) : head_dim * sizeof(T);
    }
    char* address(Index row) const { return data + row * row_bytes(); }

    template <class From>
    void put(Index row, const From* from) const {
        if (!is_quantised) return convert(from, head_dim, (T*)address(row));
        CacheBlock* block = (CacheBlock*)address(row);
        for (Index d = 0; d < head_dim; d += CacheBlock::SIZE)
            block++->quantise(from + d, std::min(CacheBlock::SIZE, head_dim - d));
    }

    // The steps that the lookahead takes in reading so many rows.
    Index read_steps(Index count) const { return is_quantised ? count * CacheBlock::count(head_dim) / 2 : 0; }

    // `count` rows from `first` on, with zeros for all but [begin, end) of them. They are read where they lie if that
    // is possible, and else copied to `staged`.
    template <bool PAIRS>
    const T* get(Index first, Index count, Index begin, Index end, T* staged, Lookahead& ahead) const {
        if (begin <= 0 && count <= end && head_dim == width() && !is_quantised) return (const T*)address(first);
        begin = std::clamp<Index>(begin, 0, count), end = std::clamp(end, begin, count);
        if (begin) std::memset(staged, 0, begin * width() * sizeof(T));
        copy<PAIRS>(first + begin, end - begin, staged + begin * width(), ahead);
        if (end < count) std::memset(staged + end * width(), 0, (count - end) * width() * sizeof(T));
        return staged;
    }

    // Call `body` with what `get` gives, or with the blocks where they lie if `as_blocks`.
    template <bool PAIRS, class Body>
    INLINE void visit(Index first, Index count, Index begin, Index end, bool as_blocks, T* staged, Lookahead& ahead,
                      Body&& body) const {
        if constexpr (PAIRS || std::is_same_v<T, float>) {
            if (is_quantised && as_blocks && begin <= 0 && count <= end && width() % CacheBlock::SIZE == 0)
                return body((const CacheBlock*)address(first));
        }
        body(get<PAIRS>(first, count, begin, end, staged, ahead));
    }

    // A quantised cache is only ever taken as pairs or as fp32. Its last row may overwrite up to a block past its end.
    template <bool PAIRS>
    __attribute__((noinline)) void copy(Index first, Index count, T* to, Lookahead& ahead) const {
        const Index size = width();
        if constexpr (PAIRS || std::is_same_v<T, float>) {
            if (is_quantised && size % CacheBlock::SIZE == 0) return dequantise(first, count * size, to, ahead);
            for (Index row = 0; is_quantised && row < count; row++)
                dequantise(first + row, size, to + row * size, ahead);
        }
        for (Index row = 0; !is_quantised && row < count; row++)
            copy_padded((const T*)address(first + row), head_dim, to + row * size);
    }

private:
    // `count` values from the start of a row on, and the rest of their last block.
    __attribute__((noinline)) void dequantise(Index row, Index count, T* to, Lookahead& lookahead) const {
        Lookahead ahead = lookahead;
        const CacheBlock* block = (const CacheBlock*)address(row);
        for (Index i = 0; i < count; i += CacheBlock::SIZE, block++) {
            if (i & CacheBlock::SIZE) ahead.step();
            const Vec scales = block->scales();
            UNROLL for (Index d = 0; d < CacheBlock::SIZE; d += STEP) {
                const Vec low = block->widened(d) * scales, high = block->widened(d + LANES) * scales;
                if constexpr (std::is_same_v<T, float>)
                    store_halves(to + i + d, low, high);
                else
                    write(to + i + d, round_to_pairs(low, high));
            }
        }
        lookahead = ahead;
    }
};

// One sequence's keys and values in one layer, each [n_kv_heads, capacity, head_dim].
struct Cache {
    char *keys, *values;
    Index capacity;
    bool is_quantised = false;

    template <class T>
    CachedRows<T> rows(char* buffer, Index head, Index head_dim) const {
        return {CachedRows<T>{buffer, head_dim, is_quantised}.address(head * capacity), head_dim, is_quantised};
    }
    template <class T>
    CachedRows<T> keys_of(Index head, Index head_dim) const {
        return rows<T>(keys, head, head_dim);
    }
    template <class T>
    CachedRows<T> values_of(Index head, Index head_dim) const {
        return rows<T>(values, head, head_dim);
    }
};

}  // namespace
