// Rounding a matrix to Q4_0 or Q8_0, straight into the panels of blocks.h, where each lane works on a row of its own.
// And reading a row of any format back.
#pragma once

#include "blocks.h"

namespace {

INLINE Vec absolute(Vec x) { return (Vec)((Bits)x & 0x7FFFFFFFu); }
INLINE Vec reciprocal_or_zero(Vec x) { return select(x == 0.0f, Vec{}, 1.0f / x); }

INLINE Vec nearest_code(Vec x, float lowest, float highest) {
    x = larger(x, splat(lowest));
    return (x < highest ? x : splat(highest)) + 0x1.8p23f - 0x1.8p23f;
}

// The scale for 32 weights with codes from -8 to 7. The usual one maps the largest weight to -8. Scales near that are
// tried too, each is refitted to the codes that it gives, and the one with the least error wins. Large weights count
// for more in that error, since they tend to matter more to the model.
INLINE Vec search_scale(const Vec (&weights)[32], Vec largest) {
    Vec best_scale = {}, best_fit = {};
    for (float target : {-8.0f, -8.8f, -8.4f, -7.6f, -7.2f, -6.8f, 6.6f, 7.0f, 7.4f}) {
        const Vec inverse = target * reciprocal_or_zero(largest);
        Vec along = {}, norm = {};
        for (const Vec& weight : weights) {
            const Vec code = nearest_code(weight * inverse, -8, 7), weighted = code * absolute(weight);
            along += weighted * weight;
            norm += weighted * code;
        }
        const Vec scale = along * reciprocal_or_zero(norm), fit = scale * along;
        best_scale = select(fit > best_fit, scale, best_scale);
        best_fit = larger(fit, best_fit);
    }
    return best_scale;
}

// Write one block of LANES rows.
template <class Blocks, class T>
void quantise_block(const T* first, Index stride, Index n_rows, char* block, int first_row) {
    constexpr bool IS_Q4 = std::is_same_v<Blocks, Q4_0>;
    float transposed[32][LANES] = {};
    for (Index row = 0; row < std::min<Index>(LANES, n_rows); row++)
        for (int column = 0; column < 32; column += LANES) {
            const Vec values = load(first + row * stride + column);
            for (int i = 0; i < LANES; i++) transposed[column + i][row] = values[i];
        }
    Vec weights[32], largest = {};
    for (int i = 0; i < 32; i++) {
        weights[i] = load(transposed[i]);
        largest = select(absolute(weights[i]) > absolute(largest), weights[i], largest);
    }
    const Vec scale = rounded<F16>(IS_Q4 ? search_scale(weights, largest) : absolute(largest) / 127.0f);
    store((F16*)block + first_row, scale);
    const Vec inverse = reciprocal_or_zero(scale);
    Bits words[8] = {};
    for (int i = 0; i < 32; i++) {
        const Vec code =
            IS_Q4 ? nearest_code(weights[i] * inverse, -8, 7) + 8.0f : nearest_code(weights[i] * inverse, -127, 127);
        const Bits byte = (Bits) __builtin_convertvector(code, Ints) & 0xFF;
        words[IS_Q4 ? i % 16 / 4 : i / 4] |= byte << (i % 4 * 8 + (IS_Q4 ? i / 16 * 4 : 0));
    }
    for (int i = 0; i < (Blocks::BYTES - 2) / 4; i++) write(block + PANEL_ROWS * (2 + 4 * i) + 4 * first_row, words[i]);
}

template <class Blocks, class T>
void quantise_panel(const T* weight, Index rows, Index columns, Index panel, char* out) {
    for (Index column = 0; column < columns; column += 32)
        for (int first_row = 0; first_row < PANEL_ROWS; first_row += LANES) {
            const Index row = panel * PANEL_ROWS + first_row;
            char* block = out + (panel * columns + column) / 32 * PANEL_ROWS * Blocks::BYTES;
            quantise_block<Blocks>(weight + std::min(row, rows - 1) * columns + column, columns, rows - row, block,
                                   first_row);
        }
}

template <class Blocks>
__attribute__((noinline)) void dequantise_row(const Matrix& matrix, Index row, float* out) {
    const char* block = (const char*)matrix.data + row / PANEL_ROWS * PANEL_ROWS * matrix.row_bytes;
    const int lane = row % LANES;
    for (const float* end = out + matrix.columns; out < end; block += PANEL_ROWS * Blocks::BYTES) {
        const BlockRows rows{block, int(row % PANEL_ROWS) - lane};
        GroupScales groups[GROUPS_OF<Blocks>];
        Blocks::decode_scales(rows, 0, groups);
        _Pragma("GCC unroll 1") for (int group = 0; group < GROUPS_OF<Blocks>; group++) {
            int8_t codes[4 * Blocks::VECTORS];
            _Pragma("GCC unroll 1") for (int v = 0; v < Blocks::VECTORS; v++)
                write<uint32_t>(codes + 4 * v, Blocks::codes(rows, group, v)[lane]);
            const float scale = groups[group].scale[0][lane];
            for (int i = 0; i < 4 * Blocks::VECTORS; i += LANES, out += LANES) {
                if constexpr (Blocks::HAS_SHIFT)
                    store(out, scale * to_float(load_bytes(codes + i)) + groups[group].shift[0][lane]);
                else
                    store(out, scale * to_float(load_bytes(codes + i) - Blocks::CENTRE));
            }
        }
    }
}

}  // namespace
