// Sums of byte products, in which every 32-bit lane of a vector multiplies four weights by the same four activations.
//
// With DOT, one instruction adds the four products to a 32-bit total: VNNI on x86, and the dot product on Arm. Without
// it, a lane holds two 16-bit totals of two products each, which are widened once at the end. Integer sums are exact,
// so both ways give the same bits. The instructions are written as assembly, so that one build can hold both ways.
#pragma once

#include "simd.h"

#if defined(SP_AVX512) || defined(SP_AVX2)
#include <cpuid.h>
#elif defined(SP_NEON) && defined(__linux__)
#include <sys/auxv.h>
#elif defined(__SSE2__)
#include <emmintrin.h>
#endif

// Toolchains from before 2021 cannot assemble VNNI for AVX2.
#if defined(SP_AVX2) && __has_include(<avxvnniintrin.h>)
#define SP_AVX_VNNI
#endif

namespace {

typedef int16_t Shorts __attribute__((vector_size(4 * LANES)));
typedef uint16_t UnsignedShorts __attribute__((vector_size(4 * LANES)));

#if defined(SP_NEON)
constexpr bool DOT_TAKES_SIGNED_WEIGHTS = true;
#else
constexpr bool DOT_TAKES_SIGNED_WEIGHTS = false;
#endif

#if defined(SP_AVX512) || defined(SP_AVX_VNNI) || defined(SP_NEON) || defined(SP_LANES)
constexpr bool MAY_HAVE_DOT = true;
#else
constexpr bool MAY_HAVE_DOT = false;
#endif

// Whether this CPU can run the code with DOT.
inline bool has_dot_instructions() {
#if defined(SP_AVX512) || defined(SP_AVX_VNNI)
    static const bool has_vnni = [] {
        unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
        __get_cpuid_count(7, LANES == 16 ? 0 : 1, &eax, &ebx, &ecx, &edx);
        return LANES == 16 ? ecx >> 11 & 1 : eax >> 4 & 1;  // AVX512-VNNI, and AVX-VNNI
    }();
    return has_vnni;
#elif defined(SP_NEON) && defined(__ARM_FEATURE_DOTPROD)
    return true;
#elif defined(SP_NEON) && defined(__linux__)
    return getauxval(AT_HWCAP) >> 20 & 1;  // HWCAP_ASIMDDP
#elif defined(SP_LANES)
    return true;  // the tests run DOT through the portable code
#else
    return false;
#endif
}

// The same four bytes in every lane.
INLINE Bits broadcast(const void* from) {
#if defined(SP_AVX2)
    return (Bits)_mm256_broadcast_ss((const float*)from);  // unlike the integer form, this needs only the load unit
#else
    return Bits{} + read<uint32_t>(from);
#endif
}

INLINE int32_t largest_lane(Ints v) {
#if defined(SP_AVX512)
    return _mm512_reduce_max_epi32((__m512i)v);
#elif defined(SP_AVX2)
    __m128i four = _mm_max_epi32(_mm256_castsi256_si128((__m256i)v), _mm256_extracti128_si256((__m256i)v, 1));
    four = _mm_max_epi32(four, _mm_shuffle_epi32(four, 0x4E));
    return _mm_cvtsi128_si32(_mm_max_epi32(four, _mm_shuffle_epi32(four, 0xB1)));
#else
    int32_t largest = v[0];
    for (int i = 1; i < LANES; i++) largest = std::max(largest, v[i]);
    return largest;
#endif
}

// LANES signed bytes.
INLINE Ints load_bytes(const void* from) {
#if defined(SP_AVX512)
    return (Ints)_mm512_cvtepi8_epi32(read<__m128i>(from));
#elif defined(SP_AVX2)
    return (Ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i*)from));
#elif defined(SP_NEON)
    return (Ints)vmovl_s16(vget_low_s16(vmovl_s8((int8x8_t)vdup_n_u32(read<uint32_t>(from)))));
#elif defined(__SSE2__) && !defined(SP_LANES)
    const __m128i bytes = _mm_cvtsi32_si128(read<int32_t>(from)), doubled = _mm_unpacklo_epi8(bytes, bytes);
    return (Ints)_mm_unpacklo_epi16(doubled, doubled) >> 24;
#else
    typedef int8_t Bytes __attribute__((vector_size(LANES)));
    return __builtin_convertvector(read<Bytes>(from), Ints);
#endif
}

// Replace each byte, which is below 16, by that entry of the table.
INLINE Bits look_up_bytes(const int8_t (&table)[16], Bits indices) {
#if defined(SP_AVX512)
    return (Bits)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(read<__m128i>(table)), (__m512i)indices);
#elif defined(SP_AVX2)
    return (Bits)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(read<__m128i>(table)), (__m256i)indices);
#elif defined(SP_NEON)
    return (Bits)vqtbl1q_s8(vld1q_s8(table), (uint8x16_t)indices);
#else
    int8_t bytes[sizeof indices];
    write(bytes, indices);
    _Pragma("GCC unroll 4") for (int8_t& byte : bytes) byte = table[byte];
    return read<Bits>(bytes);
#endif
}

// Store the lowest byte of each of 16 values.
INLINE void store_bytes(int8_t* to, const Ints* values) {
#if defined(SP_AVX512)
    write(to, _mm512_cvtepi32_epi8((__m512i)values[0]));
#elif defined(SP_AVX2)
    const __m256i mixed = _mm256_packus_epi32((__m256i)(values[0] & 0xFF), (__m256i)(values[1] & 0xFF));
    const __m128i bytes = _mm_packus_epi16(_mm256_castsi256_si128(mixed), _mm256_extracti128_si256(mixed, 1));
    write(to, _mm_shuffle_epi32(bytes, 0xD8));
#else
    typedef int8_t Bytes __attribute__((vector_size(LANES)));
    UNROLL for (int v = 0; v < 16 / LANES; v++) write(to + v * LANES, __builtin_convertvector(values[v], Bytes));
#endif
}

INLINE Shorts low_bytes(Bits v) { return (Shorts)((UnsignedShorts)v << 8) >> 8; }
INLINE Shorts high_bytes(Bits v) { return (Shorts)v >> 8; }

// For each 16-bit half of a lane, the sum of two products of an unsigned weight and a signed activation.
INLINE UnsignedShorts pair_products(Bits weights, Bits x) {
#if defined(SP_AVX512)
    return (UnsignedShorts)_mm512_maddubs_epi16((__m512i)weights, (__m512i)x);
#elif defined(SP_AVX2)
    return (UnsignedShorts)_mm256_maddubs_epi16((__m256i)weights, (__m256i)x);
#else
    const UnsignedShorts pairs = (UnsignedShorts)weights;
    return (pairs & 0xFF) * (UnsignedShorts)low_bytes(x) + (pairs >> 8) * (UnsignedShorts)high_bytes(x);
#endif
}

INLINE Ints add_halves(Bits totals) {
#if defined(SP_AVX512)
    return (Ints)_mm512_madd_epi16((__m512i)totals, _mm512_set1_epi16(1));
#elif defined(SP_AVX2)
    return (Ints)_mm256_madd_epi16((__m256i)totals, _mm256_set1_epi16(1));
#else
    return ((Ints)(totals << 16) >> 16) + ((Ints)totals >> 16);
#endif
}

// Keeps sums in the order in which they are written. Left alone, the compiler adds them as a tree, and spills.
INLINE Bits in_order(Bits totals) {
#if defined(SP_AVX512) || defined(SP_AVX2)
    asm volatile("" : "+v"(totals));
#endif
    return totals;
}

#if defined(SP_NEON) && !defined(__ARM_FEATURE_DOTPROD)
// Clang 14 cannot assemble `sdot` in a build for the base architecture, so it is written as a number.
// These symbols turn the name of a register, such as v6, into its part of that number.
asm(".irp n,0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31\n"
    ".equ .Lsp_v\\n, \\n\n"
    ".endr");
#endif

// Add the products of unsigned `weights` and `x` to `totals`. A 16-bit total may wrap around on the way to its result.
template <bool DOT>
INLINE Bits add_products(Bits totals, Bits weights, Bits x) {
    if constexpr (!DOT) {
        return in_order((Bits)((UnsignedShorts)totals + pair_products(weights, x)));
    }
#if defined(SP_AVX512)
    asm volatile("vpdpbusd %2, %1, %0" : "+v"(totals) : "v"(weights), "v"(x));
    return totals;
#elif defined(SP_AVX_VNNI)
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(totals) : "x"(weights), "x"(x));
#elif defined(SP_NEON) && defined(__ARM_FEATURE_DOTPROD)
    totals = (Bits)vdotq_s32((int32x4_t)totals, (int8x16_t)weights, (int8x16_t)x);
#elif defined(SP_NEON)
    asm(".inst 0x4e809400 | .Lsp_%0 | (.Lsp_%1 << 5) | (.Lsp_%2 << 16)" : "+w"(totals) : "w"(weights), "w"(x));
#else
    for (int shift = 0; shift < 32; shift += 8)
        totals += (weights >> shift & 0xFF) * (Bits)((Ints)(x << (24 - shift)) >> 24);
#endif
    return in_order(totals);
}

// `add_products` with the same four activations in every lane.
template <bool DOT>
INLINE Bits add_products_with(Bits totals, Bits weights, const int8_t* x) {
#if defined(SP_AVX512)
    if constexpr (DOT) {  // the instruction broadcasts them itself
        asm("vpdpbusd %2%{1to16%}, %1, %0" : "+v"(totals) : "v"(weights), "m"(*(const int8_t (*)[4])x));
        return totals;
    }
#endif
    return add_products<DOT>(totals, weights, broadcast(x));
}

// Add the products of signed `weights` and `x` to 32-bit `totals`, without DOT. Two products already fill 16 bits.
INLINE Bits add_signed_products(Bits totals, Bits weights, Bits x) {
#if defined(SP_AVX512)
    const __m512i flipped =
        _mm512_mask_sub_epi8((__m512i)x, _mm512_movepi8_mask((__m512i)weights), __m512i{}, (__m512i)x);
    totals += (Bits)add_halves((Bits)pair_products((Bits)_mm512_abs_epi8((__m512i)weights), (Bits)flipped));
#elif defined(SP_AVX2)
    const __m256i flipped = _mm256_sign_epi8((__m256i)x, (__m256i)weights);
    totals += (Bits)add_halves((Bits)pair_products((Bits)_mm256_abs_epi8((__m256i)weights), (Bits)flipped));
#else
    totals += (Bits)add_halves((Bits)(low_bytes(weights) * low_bytes(x) + high_bytes(weights) * high_bytes(x)));
#endif
    return in_order(totals);
}

}  // namespace
