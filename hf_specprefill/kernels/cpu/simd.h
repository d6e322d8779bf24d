// Vectors, 16-bit conversions and elementary functions for one instruction set, chosen by the compiler's flags.
//
// The build turns floating-point contraction off. Every rounding is then written in the source, so that
// two instantiations of one template give a token the same bits.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>

#if defined(SP_AVX512) || defined(SP_AVX2)
// GCC 12 mistakes the deliberately undefined vectors in its own intrinsics for uninitialised ones.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 8")

namespace {

// TILE is the number of tokens whose four accumulators each fit in the registers beside their operands.
#if defined(SP_AVX512)
constexpr int LANES = 16, TILE = 6;
#elif defined(SP_AVX2)
constexpr int LANES = 8, TILE = 3;
#elif defined(SP_LANES)  // AVX-512's shapes on any CPU, for the tests
constexpr int LANES = SP_LANES, TILE = 6;
#elif defined(__aarch64__)
#define SP_NEON
constexpr int LANES = 4, TILE = 5;
#else
constexpr int LANES = 4, TILE = 2;
#endif
constexpr int STEP = 2 * LANES;

using Index = int64_t;

// Weights that are read once are prefetched LEAD bytes before their use. Rows go to the L1 cache if STREAMS_TO_L1 and
// else to L2. The choices are the fastest on Zen 4 for AVX-512, and on Zen 3 for AVX2.
#if defined(SP_AVX512)
constexpr Index LEAD = 2048;
constexpr bool STREAMS_TO_L1 = false;
#else
constexpr Index LEAD = 768;
constexpr bool STREAMS_TO_L1 = true;
#endif

typedef float Vec __attribute__((vector_size(4 * LANES)));
typedef uint32_t Bits __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint16_t Halves __attribute__((vector_size(2 * LANES)));
typedef float Quad __attribute__((vector_size(16)));

struct BF16 {
    uint16_t bits;
};
struct F16 {
    uint16_t bits;
};

constexpr Index round_up(Index n, Index unit) { return (n + unit - 1) / unit * unit; }

template <class V>
INLINE V read(const void* from) {
    V v;
    std::memcpy(&v, from, sizeof v);
    return v;
}
template <class V>
INLINE void write(void* to, V v) {
    std::memcpy(to, &v, sizeof v);
}
INLINE Vec splat(float x) { return x - Vec{}; }
INLINE Bits select(Ints mask, Bits yes, Bits no) { return (yes & (Bits)mask) | (no & ~(Bits)mask); }
INLINE Vec select(Ints mask, Vec yes, Vec no) { return (Vec)select(mask, (Bits)yes, (Bits)no); }
INLINE Vec larger(Vec a, Vec b) { return a > b ? a : b; }

INLINE Vec fused(Vec a, Vec b, Vec c) {
#if defined(SP_AVX512)
    return _mm512_fmadd_ps(a, b, c);
#elif defined(SP_AVX2)
    return _mm256_fmadd_ps(a, b, c);
#elif defined(SP_NEON)
    return vfmaq_f32(c, a, b);
#else
    return a * b + c;
#endif
}

// total += a * b, with all three in registers. Left alone, the compiler rereads operands and shuffles accumulators.
INLINE void accumulate(Vec& total, Vec a, Vec b) {
#if defined(SP_AVX512) || defined(SP_AVX2)
    asm volatile("vfmadd231ps %2, %1, %0" : "+v"(total) : "v"(a), "v"(b));
#else
    total = fused(a, b, total);
#endif
}

INLINE bool any(Ints mask) {
#if defined(SP_AVX512)
    return _mm512_test_epi32_mask((__m512i)mask, (__m512i)mask);
#elif defined(SP_AVX2)
    return _mm256_movemask_ps((__m256)mask);
#else
    int32_t combined = 0;
    for (int i = 0; i < LANES; i++) combined |= mask[i];
    return combined;
#endif
}

INLINE float sum(Vec v) {
    float total = 0;
    for (int i = 0; i < LANES; i++) total += v[i];
    return total;
}

// The sums of four vectors, each added up in the same order.
INLINE Quad sum4(Vec a, Vec b, Vec c, Vec d) {
#if defined(SP_AVX512) || defined(SP_AVX2)
#if defined(SP_AVX512)
    auto fold = [](__m512 v) { return _mm512_castps512_ps256(v) + _mm512_extractf32x8_ps(v, 1); };
#else
    auto fold = [](__m256 v) { return v; };
#endif
    auto pair = [](__m256 x, __m256 y) { return _mm256_unpacklo_ps(x, y) + _mm256_unpackhi_ps(x, y); };
    __m256 ab = pair(fold(a), fold(b)), cd = pair(fold(c), fold(d));
    __m256 all = _mm256_shuffle_ps(ab, cd, 0x44) + _mm256_shuffle_ps(ab, cd, 0xEE);
    return _mm256_castps256_ps128(all) + _mm256_extractf128_ps(all, 1);
#elif defined(SP_NEON)
    return vpaddq_f32(vpaddq_f32(a, b), vpaddq_f32(c, d));
#else
    return Quad{sum(a), sum(b), sum(c), sum(d)};
#endif
}

// ---- LANES values in memory order

INLINE Vec load(const float* from) { return read<Vec>(from); }
INLINE void store(float* to, Vec v) { write(to, v); }

INLINE Bits round_to_bf16(Vec v) {
    Bits bits = (Bits)v;
    return select(v != v, Bits{} + 0x7FC00000u, (bits + 0x7FFFu + ((bits >> 16) & 1u)) & 0xFFFF0000u);
}

// GCC turns the generic conversions between lanes of different widths into many instructions.
INLINE Vec load(const BF16* from) {
#if defined(SP_AVX512)
    return (Vec)((Bits)_mm512_cvtepu16_epi32(read<__m256i>(from)) << 16);
#elif defined(SP_AVX2)
    return (Vec)((Bits)_mm256_cvtepu16_epi32(read<__m128i>(from)) << 16);
#else
    return (Vec)(__builtin_convertvector(read<Halves>(from), Bits) << 16);
#endif
}

INLINE void store(BF16* to, Vec v) {
    const Bits halves = round_to_bf16(v) >> 16;
#if defined(SP_AVX512)
    write(to, _mm512_cvtepi32_epi16((__m512i)halves));
#elif defined(SP_AVX2)
    write(to, _mm_packus_epi32(_mm256_castsi256_si128((__m256i)halves), _mm256_extracti128_si256((__m256i)halves, 1)));
#else
    write(to, __builtin_convertvector(halves, Halves));
#endif
}

INLINE Vec load(const F16* from) {
#if defined(SP_AVX512)
    return _mm512_cvtph_ps(read<__m256i>(from));
#elif defined(SP_AVX2)
    return _mm256_cvtph_ps(read<__m128i>(from));
#elif defined(SP_NEON)
    return vcvt_f32_f16(read<float16x4_t>(from));
#else
    Bits half = __builtin_convertvector(read<Halves>(from), Bits), size = half & 0x7FFFu;
    Bits normal = (size << 13) + select(size >= 0x7C00u, Bits{} + (224u << 23), Bits{} + (112u << 23));
    Bits subnormal = (Bits)(__builtin_convertvector((Ints)size, Vec) * 0x1p-24f);
    return (Vec)(select(size < 0x400u, subnormal, normal) | ((half & 0x8000u) << 16));
#endif
}

INLINE void store(F16* to, Vec v) {
#if defined(SP_AVX512)
    write(to, _mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
#elif defined(SP_AVX2)
    write(to, _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
#elif defined(SP_NEON)
    write(to, vcvt_f16_f32(v));
#else
    Bits size = (Bits)v & 0x7FFFFFFFu;
    Bits normal = (size - (112u << 23) + 0xFFFu + ((size >> 13) & 1u)) >> 13;
    Bits subnormal = (Bits)((Vec)size + 0.5f) - (126u << 23);  // floats near 0.5 are spaced like subnormal halves
    Bits half = select(size < (113u << 23), subnormal, normal);
    half = select(size >= (143u << 23), select(v != v, Bits{} + 0x7E00u, Bits{} + 0x7C00u), half);
    write(to, __builtin_convertvector(half | (((Bits)v >> 16) & 0x8000u), Halves));
#endif
}

// The same for the end of a row, where only `count` values exist. Missing lanes read as zero.
template <class T>
INLINE Vec load(const T* from, Index count) {
    if (count >= LANES) return load(from);
    T padded[LANES] = {};
    std::memcpy(padded, from, count * sizeof(T));
    return load(padded);
}

template <class T>
INLINE void store(T* to, Vec v, Index count) {
    if (count >= LANES) return store(to, v);
    T padded[LANES];
    store(padded, v);
    std::memcpy(to, padded, count * sizeof(T));
}

template <class From, class To>
inline void convert(const From* from, Index count, To* to) {
    if constexpr (std::is_same_v<From, To>) {
        std::copy_n(from, count, to);
    } else {
        for (Index i = 0; i < count; i += LANES) store(to + i, load(from + i, count - i), count - i);
    }
}

// What torch would hold after storing an intermediate result as T.
template <class T>
INLINE Vec rounded(Vec v) {
    if constexpr (std::is_same_v<T, BF16>) return (Vec)round_to_bf16(v);
    T narrow[LANES];
    store(narrow, v);
    return load(narrow);
}

// ---- STEP values as two vectors, in whatever order is cheapest: bf16 splits into even and odd with one operation each

template <class T>
INLINE Vec load_half(const T* from, int half) {
    if constexpr (std::is_same_v<T, BF16>) {
        Bits pairs = read<Bits>(from);
        return (Vec)(half ? pairs & 0xFFFF0000u : pairs << 16);
    } else {
        return load(from + half * LANES);
    }
}

// `load_half(row + offset)` for the inner loops, where a full tile leaves AVX2 one free register. Left alone, the
// compiler keeps the mask and the words in registers, and spills. It does not see this read: call `publish` after
// writing a row.
template <bool FULL_TILE, class T>
INLINE Vec load_half_at(const T* row, Index offset, int half) {
#if defined(SP_AVX2)
    if constexpr (FULL_TILE && std::is_same_v<T, BF16>) {
        static const Bits odd = Bits{} + 0xFFFF0000u;
        Vec v;
        if (half)
            asm volatile("vmovdqu (%1,%2,2), %0\n\tvpand %3, %0, %0" : "=&x"(v) : "r"(row), "r"(offset), "m"(odd));
        else
            asm volatile("vmovdqu (%1,%2,2), %0\n\tvpslld $16, %0, %0" : "=x"(v) : "r"(row), "r"(offset));
        return v;
    }
#endif
    return load_half(row + offset, half);
}

INLINE void publish(const void* written) { asm volatile("" : : "r"(written) : "memory"); }

template <class T>
INLINE void store_halves(T* to, Vec first, Vec second) {
    if constexpr (std::is_same_v<T, BF16>) {
        write(to, (round_to_bf16(first) >> 16) | round_to_bf16(second));
    } else {
        store(to, first);
        store(to + LANES, second);
    }
}

// Widen a row to floats in `load_half` order, padded with zeros to a whole number of steps, which lie `stride` floats
// apart.
template <class T>
inline void widen(float* to, Index stride, const T* from, Index count) {
    for (Index i = 0; i < count; i += STEP, to += stride) {
        const T* source = from + i;
        T padded[STEP];
        if (count - i < STEP) {
            std::memset(padded, 0, sizeof padded);
            std::memcpy(padded, source, (count - i) * sizeof(T));
            source = padded;
        }
        store(to, load_half(source, 0));
        store(to + LANES, load_half(source, 1));
    }
}

// ---- Functions

// e^x as 2^n times a Taylor series of the remainder. Zero below -80, so that no subnormal slows a later product.
INLINE Vec exponential(Vec x) {
    Ints vanishes = x < -80.0f;
    x = select(x > 88.0f, splat(88.0f), x);
    Vec shifted = fused(x, splat(1.44269504f), splat(0x1.8p23f)), n = shifted - 0x1.8p23f;
    Vec r = fused(n, splat(-0x1.7f7d1cp-20f), fused(n, splat(-0x1.62e4p-1f), x));  // ln 2 in two parts
    Vec series = splat(1.0f / 720);
    for (float term : {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) series = fused(series, r, splat(term));
    return select(vanishes, Vec{}, series * (Vec)(((Bits)shifted + 127u) << 23));
}

INLINE Vec hyperbolic_tangent(Vec x) { return 1.0f - 2.0f / (exponential(x + x) + 1.0f); }

// Call `body` with `count`, from 1 to MAX, as a compile-time constant.
template <int MAX, class Body>
INLINE void with_constant(Index count, Body&& body) {
    if constexpr (MAX > 1) {
        if (count < MAX) return with_constant<MAX - 1>(count, body);
    }
    body(std::integral_constant<int, MAX>{});
}

}  // namespace
