// A few short rows of floats and the operations of a small network on them, where torch's overhead would dominate.
#pragma once

#include <vector>

#include "elementwise.h"
#include "matmul.h"

namespace {

// An fp32 parameter of a head. `data` is null for one that is absent.
struct Parameter {
    const float* data;
    Index rows, columns;

    const float* operator[](Index row) const { return data + row * columns; }
};

struct Rows {
    Index count, size;
    std::vector<float> values;

    Rows(Index count, Index size) : count(count), size(size), values(count * size) {}
    Rows(const float* from, Index count, Index size) : count(count), size(size), values(from, from + count * size) {}
    float* operator[](Index row) { return values.data() + row * size; }
    const float* operator[](Index row) const { return values.data() + row * size; }

    Rows columns(Index first, Index width) const {
        Rows part(count, width);
        for (Index r = 0; r < count; r++) std::copy_n((*this)[r] + first, width, part[r]);
        return part;
    }
    Rows reshaped(Index rows) const { return Rows(values.data(), rows, count * size / rows); }
    // The last few rows of each of `n_groups` equal groups.
    Rows last_of_each(Index n_groups, Index rows) const {
        return reshaped(n_groups).columns((count / n_groups - rows) * size, rows * size).reshaped(n_groups * rows);
    }
    void copy_to(float* to) const { std::copy(values.begin(), values.end(), to); }
};

inline Rows beside(const Rows& left, const Rows& right) {
    Rows both(left.count, left.size + right.size);
    for (Index r = 0; r < left.count; r++) std::copy_n(right[r], right.size, std::copy_n(left[r], left.size, both[r]));
    return both;
}

inline float dot(const float* a, const float* b, Index size) {
    Vec total = {};
    for (Index i = 0; i < size; i += LANES) total = fused(load(a + i, size - i), load(b + i, size - i), total);
    return sum(total);
}

inline void add_scaled(float* to, const float* from, Index size, float factor = 1) {
    for (Index i = 0; i < size; i++) to[i] += factor * from[i];
}

inline Rows operator+(Rows a, const Rows& b) {
    add_scaled(a[0], b[0], a.count * a.size);
    return a;
}

inline Rows operator*(Rows a, const Rows& b) {
    for (size_t i = 0; i < a.values.size(); i++) a.values[i] *= b.values[i];
    return a;
}

template <class Function>
Rows mapped(Rows x, Function&& function) {
    for (Index i = 0, size = x.values.size(); i < size; i += LANES)
        store(x[0] + i, function(load(x[0] + i, size - i)), size - i);
    return x;
}

// Normalise each stretch as long as `weight`, or each row if there is no weight.
inline Rows normalised(Rows x, const Parameter& weight = {}, float epsilon = 1e-6f) {
    const Index size = weight.data ? weight.columns : x.size;
    for (float* at = x[0]; at < x[x.count]; at += size) {
        const float factor = 1 / std::sqrt(dot(at, at, size) / size + epsilon);
        for (Index i = 0; i < size; i++) at[i] *= weight.data ? factor * weight[0][i] : factor;
    }
    return x;
}

// A linear layer that takes its inputs in bf16. `data` is null for one that is absent.
struct Projection : Matrix {
    Rows operator()(const Rows& x, int n_threads) const {
        const Index size = x.values.size();
        std::vector<BF16> narrow(size);
        for (Index i = 0; i < size; i += LANES) store(narrow.data() + i, load(x[0] + i, size - i), size - i);
        Rows out(x.count, rows);
        run_threads(n_threads, matmul_scratch(x.count, columns), [&](Thread thread) {
            matmul(thread, *this, narrow.data(), x.count,
                   [&](Index r, Index i, Vec v, Index left) { store(out[r] + i, v, left); });
        });
        return out;
    }
};

}  // namespace
