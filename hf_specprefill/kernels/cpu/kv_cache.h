// How attention reads and writes the cached keys and values.
#pragma once

#include "simd.h"

namespace {

// Copy `count` values, and pad them with zeros to whole steps.
template <class T>
INLINE void copy_padded(const T* from, Index count, T* to) {
    Index i = 0;
    for (; i + STEP <= count; i += STEP) std::memcpy(to + i, from + i, STEP * sizeof(T));
    if (i == count) return;
    std::memset(to + i, 0, STEP * sizeof(T));
    std::memcpy(to + i, from + i, (count - i) * sizeof(T));
}

// The keys or the values of one head, a row for each token. Attention takes them as `T`, padded to whole steps.
template <class T>
struct CachedRows {
    char* data;
    Index head_dim;

    Index width() const { return round_up(head_dim, STEP); }
    Index row_bytes() const { return head_dim * sizeof(T); }
    char* address(Index row) const { return data + row * row_bytes(); }

    template <class From>
    void write(Index row, const From* from) const {
        convert(from, head_dim, (T*)address(row));
    }

    void copy(Index row, T* to) const { copy_padded((const T*)address(row), head_dim, to); }
    void clear(T* to) const { std::memset(to, 0, width() * sizeof(T)); }

    // `count` rows from `first` on, with zeros for all but [begin, end) of them. They are read where they lie if that
    // is possible, and else copied to `staged`.
    const T* read(Index first, Index count, Index begin, Index end, T* staged) const {
        if (begin <= 0 && count <= end && head_dim == width()) return (const T*)address(first);
        begin = std::clamp<Index>(begin, 0, count), end = std::clamp(end, begin, count);
        std::memset(staged, 0, begin * width() * sizeof(T));
        for (Index row = begin; row < end; row++) copy(first + row, staged + row * width());
        std::memset(staged + end * width(), 0, (count - end) * width() * sizeof(T));
        return staged;
    }
};

// One sequence's keys and values in one layer, each [n_kv_heads, capacity, head_dim].
struct Cache {
    char *keys, *values;
    Index capacity;

    template <class T>
    CachedRows<T> keys_of(Index head, Index head_dim) const {
        return {CachedRows<T>{keys, head_dim}.address(head * capacity), head_dim};
    }
    template <class T>
    CachedRows<T> values_of(Index head, Index head_dim) const {
        return {CachedRows<T>{values, head_dim}.address(head * capacity), head_dim};
    }
};

}  // namespace
