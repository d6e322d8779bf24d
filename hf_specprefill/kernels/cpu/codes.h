// Weights that bitsandbytes or torchao has quantised, read where that library keeps them.
//
// The codes lie row after row, and each `Scales::group` consecutive ones share a scale. A few rows at a time are
// dequantised into the cache and multiplied like any others, so the activations are not rounded.
#pragma once

#include "integers.h"
#include "matrix.h"

namespace {

#if defined(SP_AVX512) || defined(SP_AVX2) || defined(SP_NEON)
#define SP_BYTE_SHUFFLES
typedef uint8_t Bytes16 __attribute__((vector_size(16)));

// An index of 255 gives 0.
INLINE Bytes16 look_up(Bytes16 table, Bytes16 indices) {
#if defined(SP_NEON)
    return vqtbl1q_u8(table, indices);
#else
    return (Bytes16)_mm_shuffle_epi8((__m128i)table, (__m128i)indices);
#endif
}

// The bytes of the first or the second half of `a` and `b`, taken in turn.
INLINE Bytes16 interleave(Bytes16 a, Bytes16 b, int half) {
#if defined(SP_NEON)
    return half ? vzip2q_u8(a, b) : vzip1q_u8(a, b);
#else
    return (Bytes16)(half ? _mm_unpackhi_epi8((__m128i)a, (__m128i)b) : _mm_unpacklo_epi8((__m128i)a, (__m128i)b));
#endif
}

// Byte 0 or byte 1 of each of sixteen 16-bit values.
INLINE Bytes16 byte_plane(const void* values, uint8_t byte) {
    constexpr Bytes16 FIRST = {0, 2, 4, 6, 8, 10, 12, 14, 255, 255, 255, 255, 255, 255, 255, 255};
    constexpr Bytes16 SECOND = {255, 255, 255, 255, 255, 255, 255, 255, 0, 2, 4, 6, 8, 10, 12, 14};
    return look_up(read<Bytes16>(values), FIRST | byte) |
           look_up(read<Bytes16>((const char*)values + 16), SECOND | byte);
}
#endif

// NF4 and FP4: two codes to a byte, the high nibble first. A weight is table[code] * scale, rounded to T.
template <class T>
struct TableCodes {
    using Weight = T;
    static constexpr int PER_BYTE = 2;

    static INLINE void decode(const uint8_t* codes, Index count, const Scales& scales, Index group, T* out) {
        T table[16];
        const float scale = scales.at<T>(group);
        UNROLL for (int i = 0; i < 16; i += LANES) store(table + i, load(scales.table + i) * scale);
#ifdef SP_BYTE_SHUFFLES
        if constexpr (sizeof(T) == 2) {
            const Bytes16 low = byte_plane(table, 0), high = byte_plane(table, 1);
            for (Index i = 0; i < count; i += 32) {
                const Bytes16 pairs = read<Bytes16>(codes + i / 2);
                UNROLL for (int half = 0; half < 2; half++) {
                    const Bytes16 indices = interleave(pairs >> 4, pairs & 15, half);
                    const Bytes16 lows = look_up(low, indices), highs = look_up(high, indices);
                    write(out + i + 16 * half, interleave(lows, highs, 0));
                    write(out + i + 16 * half + 8, interleave(lows, highs, 1));
                }
            }
            return;
        }
#endif
        for (Index i = 0; i < count / 2; i++) out[2 * i] = table[codes[i] >> 4], out[2 * i + 1] = table[codes[i] & 15];
    }
};

// One signed code to a byte. A weight is (code - zero point) * scale.
template <class T>
struct ByteCodes {
    using Weight = float;
    static constexpr int PER_BYTE = 1;

    static INLINE void decode(const uint8_t* codes, Index count, const Scales& scales, Index group, float* out) {
        const float scale = scales.at<T>(group);
        const int32_t zero_point = scales.zero_points ? scales.zero_points[group] : 0;
        UNROLL for (Index i = 0; i < count; i += LANES)
            store(out + i, __builtin_convertvector(load_bytes(codes + i) - zero_point, Vec) * scale);
    }
};

// Dequantise the rows [first, first + count). A group may go on from one row into the next.
template <class Codes>
void dequantise_rows(const Matrix& matrix, Index first, Index count, typename Codes::Weight* out) {
    const Scales scales = matrix.scales;
    const Index begin = first * matrix.columns, end = begin + count * matrix.columns;
    for (Index at = begin, group = begin / scales.group; at < end; group++) {
        const Index stop = std::min(end, (group + 1) * scales.group);
        Codes::decode((const uint8_t*)matrix.data + at / Codes::PER_BYTE, stop - at, scales, group, out + (at - begin));
        at = stop;
    }
    publish(out);
}

}  // namespace
