// The weights of a linear layer, as the kernels see them.
#pragma once

#include "simd.h"

namespace {

// How values are stored. The numbers are those of `FORMATS` in operands.py.
enum class Format { F32, BF16, F16 };
constexpr int N_FORMATS = 3;

template <class T>
constexpr Format format_of() {
    return std::is_same_v<T, float> ? Format::F32 : std::is_same_v<T, BF16> ? Format::BF16 : Format::F16;
}

// `rows` outputs of `columns` inputs each. The bias has the type of the activations, and may be null.
struct Matrix {
    const void *data, *bias;
    Format format;
    Index rows, columns;

    template <class T>
    Vec bias_at(Index row, Index count) const {
        return bias ? load((const T*)bias + row, count) : Vec{};
    }
};

}  // namespace
