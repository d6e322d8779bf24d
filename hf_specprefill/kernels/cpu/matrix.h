// The weights of a linear layer, as the kernels see them.
#pragma once

#include "simd.h"

namespace {

// How values are stored. The numbers are those of operands.py, blocks.py and foreign.py, in that order.
// clang-format off
enum class Format {
    F32, BF16, F16, BYTES,
    Q8_0, Q4_0, Q5_0, Q4_K, Q5_K, Q6_K, Q4_1, Q5_1, IQ4_NL, IQ4_XS, MXFP4, Q3_K,
    TABLE_CODES, BYTE_CODES
};
// clang-format on
constexpr int N_FORMATS = int(Format::BYTE_CODES) + 1;

constexpr int PANEL_ROWS = 16;  // rows that a block format stores interleaved

template <class T>
constexpr Format format_of() {
    return std::is_same_v<T, float> ? Format::F32 : std::is_same_v<T, BF16> ? Format::BF16 : Format::F16;
}

// The scales of a matrix of codes (codes.h), one for each `group` consecutive weights.
struct Scales {
    static constexpr Index NESTED_GROUP = 256;

    Index group;
    const void* values;
    Format format;  // F32, the type of the activations, or BYTES where the scales are themselves codes
    const int8_t* zero_points;
    const float *table, *nested_table, *nested_scales, *nested_offset;

    template <class T>
    float at(Index index) const {
        if (format == Format::F32) return ((const float*)values)[index];
        if (format != Format::BYTES) return load((const T*)values + index, 1)[0];
        return nested_table[((const uint8_t*)values)[index]] * nested_scales[index / NESTED_GROUP] + *nested_offset;
    }
};

// `rows` outputs of `columns` inputs each. The bias has the type of the activations, and may be null.
struct Matrix {
    const void *data, *bias;
    Format format;
    Index rows, columns;
    Scales scales;
    Index row_bytes;  // 0 for a matrix of codes

    bool has_codes() const { return format >= Format::TABLE_CODES; }
    bool has_blocks() const { return format > Format::BYTES && !has_codes(); }

    // Whether `part` can give each of the ranges of `count` rows.
    bool has_parts_of(Index count) const { return row_bytes && !bias && (!has_blocks() || count % PANEL_ROWS == 0); }
    Matrix part(Index first, Index count) const {
        return {(const char*)data + first * row_bytes, nullptr, format, count, columns, scales, row_bytes};
    }

    template <class T>
    Vec bias_at(Index row, Index count) const {
        return bias ? load((const T*)bias + row, count) : Vec{};
    }
};

}  // namespace
