// Dot products of four 16- or 32-bit rows with a tile of widened tokens.
//
// Each product has one accumulator, whose lanes are added up in one order. A tile only decides which products are
// computed together, so a token's bits never depend on the other tokens.
#pragma once

#include "simd.h"

namespace {

// Where memory is requested, at an even pace so that reading and arithmetic overlap: in four streams that lie `apart`,
// each moving on by `pace` bytes a step. With much arithmetic, one stream is enough, and `apart` is 0.
struct Lookahead {
    const char* next;
    Index apart, pace;
    bool near;  // so little ahead that L1 can hold it

    // For a block of memory that is to arrive within so many steps.
    static Lookahead over(const void* block, Index bytes, Index steps) {
        const Index streams = bytes > 32 * steps ? 4 : 1, own = bytes / streams;
        return {(const char*)block, streams > 1 ? own : 0, (own + steps - 1) / steps, false};
    }
};

// Rows in fours: `count` in all, the first four at `first`, and each later one `advance` past its like in the four before.
template <class T> struct Fours {
    const T* first[4];
    Index advance, count;

    static Fours adjacent(const T* row, Index size, Index count) {
        return {{row, row + size, row + 2 * size, row + 3 * size}, 4 * size, count};
    }
};

template <class T> __attribute__((noinline)) void pad_ends(T (&to)[4][STEP], const T* const (&from)[4], Index count) {
    std::memset(to, 0, sizeof to);
    for (int r = 0; r < 4; r++) std::copy_n(from[r], count, to[r]);
}

template <class T, int TOKENS>
INLINE void dot_step(const T* w0, const T* w1, const T* w2, const T* w3, Index k, const float* x, Vec (&total)[TOKENS][4]) {
    const T* const rows[4] = {w0, w1, w2, w3};
    UNROLL for (int half = 0; half < 2; half++) {
        Vec tokens[TOKENS];
        UNROLL for (int t = 0; t < TOKENS; t++) tokens[t] = load(x + t * STEP + half * LANES);
        UNROLL for (int r = 0; r < 4; r++) {
            const Vec w = load_half_at<TOKENS == TILE>(rows[r], k, half);
            UNROLL for (int t = 0; t < TOKENS; t++) accumulate(total[t][r], w, tokens[t]);
        }
    }
}

// out[token][row] = the products over `count` values from `start` on, added to `out` unless `start` is 0.
// Up to three values past the last row are overwritten.
template <class T, int TOKENS, int STREAMS, bool NEAR>
__attribute__((noinline)) void dot_tile(const Fours<T>& rows, const float* x, Index start, Index count, float* out,
                                        Index out_stride, Lookahead& ahead) {
    const char* next = ahead.next;
    const Index apart = ahead.apart, pace = ahead.pace, whole = count / STEP * STEP;
    for (Index row = 0, at = start; row < rows.count; row += 4, at += rows.advance) {
        auto own = [&](int r) { return rows.first[row + r < rows.count ? r : 0] + at; };
        const T *w0 = own(0), *w1 = own(1), *w2 = own(2), *w3 = own(3);
        const float* tokens = x + start * TOKENS;
        Vec total[TOKENS][4];
        UNROLL for (int t = 0; t < TOKENS; t++) UNROLL for (int r = 0; r < 4; r++) total[t][r] = Vec{};
        if (__builtin_expect(whole < count, 0)) {
            T padded[4][STEP];
            pad_ends(padded, {w0 + whole, w1 + whole, w2 + whole, w3 + whole}, count - whole);
            publish(padded);
            dot_step(padded[0], padded[1], padded[2], padded[3], 0, tokens + whole * TOKENS, total);
        }
        for (Index k = 0; k < whole; k += STEP, tokens += TOKENS * STEP, next += pace) {
            UNROLL for (int s = 0; s < STREAMS; s++) __builtin_prefetch(next + s * apart, 0, NEAR ? 3 : 2);
            dot_step(w0, w1, w2, w3, k, tokens, total);
        }
        UNROLL for (int t = 0; t < TOKENS; t++) {
            float* to = out + t * out_stride + row;
            const Quad sums = sum4(total[t][0], total[t][1], total[t][2], total[t][3]);
            write(to, start ? read<Quad>(to) + sums : sums);
        }
    }
    ahead.next = next;
}

// Widened tokens in even tiles, since a lone token would waste most of a tile.
struct Tiles {
    Index tokens, width, count, least;
    float* values;  // each tile as [step][token][STEP]

    // `source(token)` addresses a token's `size` values. `memory` has room for `size` rounded up to a step.
    template <class Source>
    Tiles(float* memory, Index tokens, Index size, Source&& source)
        : tokens(tokens), width(round_up(size, STEP)), count((tokens + TILE - 1) / TILE), least(tokens / count), values(memory) {
        each([&](Index first, Index own) {
            for (Index t = 0; t < own; t++) widen(values + first * width + t * STEP, own * STEP, source(first + t), size);
        });
    }

    Index steps(Index rows) const { return count * ((rows + 3) / 4) * (width / STEP); }

    template <class Body> INLINE void each(Body&& body) const {
        const Index larger = tokens - least * count;
        for (Index tile = 0; tile < count; tile++) body(tile * least + std::min(tile, larger), least + (tile < larger));
    }

    // `dot_tile` for every tile.
    template <class T>
    void multiply(const Fours<T>& rows, Index start, Index size, float* out, Index out_stride, Lookahead& ahead) const {
        each([&](Index first, Index own) {
            with_constant<TILE>(own, [&](auto constant) {
                constexpr int TOKENS = decltype(constant)::value;
                const auto far = ahead.apart ? dot_tile<T, TOKENS, 4, false> : dot_tile<T, TOKENS, 1, false>;
                (ahead.near ? dot_tile<T, TOKENS, 4, true> : far)(
                    rows, values + first * width, start, size, out + first * out_stride, out_stride, ahead);
            });
        });
    }
};

}  // namespace
