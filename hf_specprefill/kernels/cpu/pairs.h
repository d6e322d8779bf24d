// The dot product instruction for bf16, in which every lane multiplies two pairs of values and adds both to an fp32
// total. The products are exact, as they are when the values are widened first.
#pragma once

#include <cstdlib>

#include "simd.h"

#if defined(SP_AVX512)
#include <cpuid.h>
#endif

namespace {

#if defined(SP_AVX512) || defined(SP_LANES)
constexpr bool MAY_HAVE_PAIRS = true;
#else
constexpr bool MAY_HAVE_PAIRS = false;
#endif

// Whether this CPU has the instruction, and gains from it. On AMD's processors it does twice the work of a multiply-add
// in the same time. On Intel's it is reported to be slower than widening.
inline bool has_fast_pairs() {
#if defined(SP_AVX512)
    static const bool is_fast = [] {
        unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
        __get_cpuid(0, &eax, &ebx, &ecx, &edx);
        const bool is_amd = ebx == signature_AMD_ebx;
        return is_amd && __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && eax >> 5 & 1;  // AVX512-BF16
    }();
    return is_fast;
#elif defined(SP_LANES)
    return !std::getenv("SP_WITHOUT_PAIRS");  // the tests run both ways through the portable code
#else
    return false;
#endif
}

// total += the products of the high halves of `a` and `b`, and then those of the low halves.
INLINE void accumulate_pairs(Vec& total, Bits a, Bits b) {
#if defined(SP_AVX512)
    asm volatile("vdpbf16ps %2, %1, %0" : "+v"(total) : "v"(a), "v"(b));
#else
    total = fused((Vec)(a << 16), (Vec)(b << 16), fused((Vec)(a & 0xFFFF0000u), (Vec)(b & 0xFFFF0000u), total));
#endif
}

// STEP values rounded to bf16, in memory order. Only for CPUs that have pairs.
INLINE Bits round_to_pairs(Vec first, Vec second) {
#if defined(SP_AVX512)
    Bits pairs;
    asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(pairs) : "v"(first), "v"(second));
    return pairs;
#else
    BF16 narrow[STEP];
    store(narrow, first);
    store(narrow + LANES, second);
    return read<Bits>(narrow);
#endif
}

// Copy a row without widening it, padded with zeros to a whole number of steps, which lie `stride` floats apart.
inline void copy_pairs(float* to, Index stride, const BF16* from, Index count) {
    Index i = 0;
    for (; i + STEP <= count; i += STEP, to += stride) write(to, read<Bits>(from + i));
    if (i == count) return;
    write(to, Bits{});
    std::memcpy(to, from + i, (count - i) * sizeof(BF16));
}

}  // namespace
