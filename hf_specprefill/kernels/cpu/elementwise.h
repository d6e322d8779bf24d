// Norms, activations and the rotary embedding, each for one token.
//
// Results are rounded to the model's dtype wherever the torch modules would store one.
#pragma once

#include "matrix.h"

namespace {

inline Vec sigmoid(Vec x) { return 1.0f / (1.0f + exponential(-x)); }
inline Vec silu(Vec x) { return x / (1.0f + exponential(-x)); }
// The form with a hyperbolic tangent, which is within 5e-4 of the exact one.
inline Vec gelu(Vec x) { return x * sigmoid(1.5957691f * (x + 0.044715f * x * x * x)); }
inline float softplus(float x) { return x > 20 ? x : std::log1p(std::exp(x)); }

template <class T>
float rounded(float x) {
    return rounded<T>(splat(x))[0];
}

template <class T>
float as_float(const T* from) {
    return load(from, 1)[0];
}

// The numbers are those of `ACTIVATIONS` in models/sublayers.py.
enum class Activation { SILU, GELU, SQUARED_RELU };

INLINE Vec activate(Activation activation, Vec x) {
    if (activation == Activation::SILU) return silu(x);
    return activation == Activation::GELU ? gelu(x) : select(x < 0.0f, Vec{}, x * x);
}

// A few parameters, such as one for each head, in any floating-point type. `data` is null if they are absent.
struct Values {
    const void* data;
    Format format;

    float operator[](Index i) const {
        if (format == Format::F32) return ((const float*)data)[i];
        return format == Format::BF16 ? as_float((const BF16*)data + i) : as_float((const F16*)data + i);
    }
};

// An RMS norm. Families differ in how they apply the weight, and the numbers are those of `NormStyle` in
// models/sublayers.py.
struct Norm {
    enum Style { ABSENT, ROUNDS_FIRST, WEIGHTED, ZERO_CENTRED, UNWEIGHTED };
    Style style;
    const void* weight;
    float epsilon;

    explicit operator bool() const { return style != ABSENT; }
};

template <class X>
float sum_of_squares(const X* x, Index size) {
    Vec squares = {};
    for (Index i = 0; i < size; i += LANES) squares = fused(load(x + i, size - i), load(x + i, size - i), squares);
    return sum(squares);
}

// Normalise `size` values, whose weights start at `first`.
template <class T, class X>
void rms_norm(T* out, const X* x, const Norm& norm, Index size, Index first = 0) {
    const float factor = 1.0f / std::sqrt(sum_of_squares(x, size) / size + norm.epsilon);
    for (Index i = 0; i < size; i += LANES) {
        Vec values = load(x + i, size - i) * factor;
        if (norm.style == Norm::ROUNDS_FIRST) values = rounded<T>(values);
        if (norm.style != Norm::UNWEIGHTED) {
            const Vec weight = load((const T*)norm.weight + first + i, size - i);
            values *= norm.style == Norm::ZERO_CENTRED ? 1.0f + weight : weight;
        }
        store(out + i, values, size - i);
    }
}

// Rotate the first `rotary_dim` values of one head in place. Each is paired with the one half of that width away.
template <class T>
void rotate(T* x, Index rotary_dim, const T* cos, const T* sin) {
    const Index half = rotary_dim / 2;
    for (Index i = 0; i < half; i += LANES) {
        const Index left = half - i, j = half + i;
        const Vec a = load(x + i, left), b = load(x + j, left);
        store(x + i, rounded<T>(a * load(cos + i, left)) - rounded<T>(b * load(sin + i, left)), left);
        store(x + j, rounded<T>(b * load(cos + j, left)) + rounded<T>(a * load(sin + j, left)), left);
    }
}

// out = function(a, b), a vector at a time.
template <class T, class A, class B, class Function>
INLINE void combine(T* out, const A* a, const B* b, Index size, Function&& function) {
    for (Index i = 0; i < size; i += LANES)
        store(out + i, function(load(a + i, size - i), load(b + i, size - i)), size - i);
}

template <class T, class X>
void scale(T* out, const X* x, Index size, float factor) {
    for (Index i = 0; i < size; i += LANES) store(out + i, load(x + i, size - i) * factor, size - i);
}

}  // namespace
