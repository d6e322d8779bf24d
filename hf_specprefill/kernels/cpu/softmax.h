// A softmax that is taken piece by piece, together with the mix of values that it weighs.
#pragma once

#include "attention_products.h"

namespace {

// 2^(x * rate) for x <= 0. It is exactly 1 at 0, and 0 below 2^-100, so that no subnormal slows a later
// product. The relative error is 2e-7, or 1e-4 where the result is to be rounded to bf16 and may be ROUGH.
template <bool ROUGH = false>
INLINE Vec power_of_two(Vec x, float rate) {
    x *= rate;
#if defined(SP_AVX512)
    if constexpr (ROUGH) {  // this goes on below 2^-100, but the bf16 instructions take subnormals for zero
        const Vec fraction = _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF);
        Vec series = splat(0.077067041f);
        for (float term : {0.227644989f, 0.695116786f, 1.0f}) series = fused(series, fraction, splat(term));
        return _mm512_scalef_ps(series, x);
    }
#endif
    // Adding this rounds to an integer, and leaves that in the lowest bits as the exponent of a float.
    constexpr float ROUNDER = 0x1.8p23f + 127;
    const Vec shifted = x + ROUNDER, rest = x - (shifted - ROUNDER);
    Vec series = splat(ROUGH ? 0.0550087441f : 0.00132647352f);
    if constexpr (ROUGH) {
        for (float term : {0.24221113f, 0.693282966f, 1.0f}) series = fused(series, rest, splat(term));
    } else {
        for (float term : {0.00967151754f, 0.0555073377f, 0.24022242f, 0.693146978f, 1.0f})
            series = fused(series, rest, splat(term));
    }
    return x < -100.0f ? Vec{} : series * (Vec)((Bits)shifted << 23);
}

// The largest lane, in every lane.
INLINE Vec peak_of(Vec v) {
#if defined(SP_AVX512)
    return splat(_mm512_reduce_max_ps(v));
#elif defined(SP_AVX2)
    v = larger(v, _mm256_permute2f128_ps(v, v, 1));
    v = larger(v, _mm256_permute_ps(v, 0x4E));
    return larger(v, _mm256_permute_ps(v, 0xB1));
#else
    float peak = v[0];
    for (int i = 1; i < LANES; i++) peak = std::max(peak, v[i]);
    return splat(peak);
#endif
}

// Give the scores [begin, end) no weight. Whole vectors are written, so that the next read need not wait for pieces.
INLINE void hide(float* scores, Index begin, Index end) {
    Ints lanes = {};
    for (int i = 0; i < LANES; i++) lanes[i] = i;
    for (Index j = begin / LANES * LANES; j < end; j += LANES) {
        const Ints at = lanes + int32_t(j);
        store(scores + j, select((at >= int32_t(begin)) & (at < int32_t(end)), splat(-INFINITY), load(scores + j)));
    }
}

// What one query row has gathered from some keys is a *partial*: `width` floats of weighted values, a vector whose
// lanes add up to the sum of the weights, and a vector with the *peak*, the score whose weight is 1.
struct Softmax {
    static constexpr float NO_PEAK = -1e38f;  // finite, since it is subtracted from itself
    Index width;
    float scale;  // turns a score into a logit

    Index size() const { return width + 2 * LANES; }
    float rate() const { return scale * 1.44269504f; }
    float* sums(float* partial) const { return partial + width; }
    float* peak(float* partial) const { return partial + width + LANES; }

    void clear(float* partial) const {
        for (Index i = 0; i <= width; i += LANES) store(partial + i, Vec{});
        store(peak(partial), splat(NO_PEAK));
    }

    // A sink is a logit without values.
    void start_with_sink(float* partial, float logit) const {
        store(peak(partial), splat(logit / scale));
        sums(partial)[0] = 1;
    }

    // Let the peak cover `count` more scores, which are whole steps.
    INLINE void raise_peak(float* partial, const float* scores, Index count) const {
        const Vec old = load(peak(partial));
        Vec even = old, odd = old;
        for (Index j = 0; j < count; j += STEP) {
            even = larger(even, load(scores + j));
            odd = larger(odd, load(scores + j + LANES));
        }
        const Vec raised = peak_of(larger(even, odd)), factor = power_of_two(old - raised, rate());
        store(peak(partial), raised);
        for (Index i = 0; i <= width; i += LANES) store(partial + i, load(partial + i) * factor);
    }

    // Turn these scores into weights, and add them to the sums. With PAIRS the weights are bf16.
    template <bool PAIRS>
    INLINE void weigh(float* partial, const float* scores, Index count, float* weights) const {
        const Vec highest = load(peak(partial));
        const float per_score = rate();
        Vec total = load(sums(partial));
        for (Index j = 0; j < count; j += STEP) {
            const Vec first = power_of_two<PAIRS>(load(scores + j) - highest, per_score);
            const Vec second = power_of_two<PAIRS>(load(scores + j + LANES) - highest, per_score);
            if constexpr (PAIRS) {
                const Bits pairs = round_to_pairs(first, second);
                write(weights + j / 2, pairs);
                accumulate_pairs(total, pairs, Bits{} + 0x3F803F80u);  // two ones
            } else {
                store(weights + j, first);
                store(weights + j + LANES, second);
                total += first + second;
            }
        }
        store(sums(partial), total);
    }

    // Add the partial of later keys. One without any keys changes no bit.
    void fold(float* partial, float* later) const {
        const Vec own = load(peak(partial)), other = load(peak(later)), highest = larger(own, other);
        const Vec kept = power_of_two(own - highest, rate()), added = power_of_two(other - highest, rate());
        for (Index i = 0; i <= width; i += LANES)
            store(partial + i, fused(load(later + i), added, load(partial + i) * kept));
        store(peak(partial), highest);
    }

    // The first `count` values of the result, which a partial holds in the order in which `load_half` reads `Operand`.
    template <class Operand, class T>
    void finish(float* partial, T* out, Index count) const {
        const float total = sum(load(sums(partial)));
        for (Index d = 0; d < count; d += STEP) {
            Operand step[STEP];
            store_halves(step, load(partial + d) / total, load(partial + d + LANES) / total);
            count - d < STEP ? convert(step, count - d, out + d) : convert(step, STEP, out + d);
        }
    }
};

}  // namespace
