// Dot products of four 16- or 32-bit rows with a tile of tokens. This is the inner loop of row_matmul.h.
//
// A tile is up to TILE tokens, widened to fp32 once and stored step by step, where a step is STEP = 2 * LANES values:
//
//     tile:     | token 0, step 0 | token 1, step 0 | token 2, step 0 | token 0, step 1 | token 1, step 1 | ...
//
//                            token 0   token 1   token 2
//     row 0  -->  widen  -->  total     total     total       Each total is one vector register. A step loads and
//     row 1  -->  widen  -->  total     total     total       widens each row once, and multiplies it with every
//     row 2  -->  widen  -->  total     total     total       token. The rows are read where they lie, and the tile
//     row 3  -->  widen  -->  total     total     total       is read as one stream.
//
// The lanes of a total are added up only at the end, and always in the same order. A tile therefore only decides which
// products are computed together, and a token's bits never depend on the other tokens.
//
// With AVX2 a tile has three tokens, so four would make two tiles whose eight totals cannot keep the processor busy.
// Streamed rows then use a turned tile, of four tokens and three rows.
//
// Where the CPU multiplies pairs of bf16 values (pairs.h), neither the rows nor the tokens are widened.
#pragma once

#include "pairs.h"
#include "product.h"

namespace {

constexpr int TURNED_TILE = TILE == 3 ? 4 : 0;  // its tokens, where there is one

// The memory that the inner loop prefetches. It does so at an even pace, so that reading and arithmetic overlap. There
// are four streams, `apart` bytes from each other, and each moves on by `pace` bytes a step. When there is much
// arithmetic one stream is enough, and `apart` is 0.
struct Prefetcher {
    const char* next;
    Index apart, pace;
    bool near;  // whether the data is needed so soon that it should go to the L1 cache

    // For a block of memory that is to arrive within so many steps.
    static Prefetcher over(const void* block, Index bytes, Index steps) {
        const Index streams = bytes > 32 * steps ? 4 : 1, share = bytes / streams;
        return {(const char*)block, streams > 1 ? share : 0, (share + steps - 1) / steps, false};
    }

    // The same for a short block that is needed next. The streams are parts of one, which goes to the L1 cache.
    static Prefetcher just_ahead(const void* block, Index bytes, Index steps) {
        const Index pace = (bytes + steps - 1) / steps;
        return {(const char*)block, pace > 64 ? pace / 4 : 0, pace, true};
    }
};

// `count` rows in groups of four. `first` points at the rows of the first group, and each group lies `advance` values
// after the one before it.
template <class T>
struct RowGroups {
    const T* first[4];
    Index advance, count;

    static RowGroups adjacent(const T* row, Index size, Index count) {
        return {{row, row + size, row + 2 * size, row + 3 * size}, 4 * size, count};
    }
};

template <class T>
__attribute__((noinline)) void pad_ends(T (&to)[4][STEP], const T* const (&from)[4], Index count) {
    std::memset(to, 0, sizeof to);
    for (int r = 0; r < 4; r++) std::copy_n(from[r], count, to[r]);
}

// total[r] += w[r] * token. A turned tile needs all 16 registers, and left alone the compiler spills.
INLINE void accumulate_three(Vec (&total)[4], const Vec (&w)[3], const float* token) {
#if defined(SP_AVX2)
    Vec x;
    asm volatile("vmovups %7, %3\n\tvfmadd231ps %3, %4, %0\n\tvfmadd231ps %3, %5, %1\n\tvfmadd231ps %3, %6, %2"
                 : "+x"(total[0]), "+x"(total[1]), "+x"(total[2]), "=&x"(x)
                 : "x"(w[0]), "x"(w[1]), "x"(w[2]), "m"(*(const float (*)[LANES])token));
#else
    for (int r = 0; r < 3; r++) accumulate(total[r], w[r], load(token));
#endif
}

// The floats that one step of one token takes in a tile.
constexpr Index step_floats(bool in_pairs) { return in_pairs ? LANES : STEP; }

template <bool PAIRS, class T, int TOKENS>
INLINE void dot_step(const T* w0, const T* w1, const T* w2, const T* w3, Index k, const float* x,
                     Vec (&total)[TOKENS][4]) {
    const T* const rows[4] = {w0, w1, w2, w3};
    if constexpr (PAIRS) {
        Bits w[4];
        UNROLL for (int r = 0; r < 4; r++) w[r] = read<Bits>(rows[r] + k);
        UNROLL for (int t = 0; t < TOKENS; t++) {
            const Bits token = read<Bits>(x + t * LANES);
            UNROLL for (int r = 0; r < 4; r++) accumulate_pairs(total[t][r], w[r], token);
        }
        return;
    }
    UNROLL for (int half = 0; half < 2; half++) {
        if constexpr (TOKENS == TURNED_TILE) {
            Vec w[3];
            UNROLL for (int r = 0; r < 3; r++) w[r] = load_half_at<true>(rows[r], k, half);
            UNROLL for (int t = 0; t < TOKENS; t++) accumulate_three(total[t], w, x + t * STEP + half * LANES);
            continue;
        }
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
template <class T, bool PAIRS, int TOKENS, int N_STREAMS, bool NEAR>
__attribute__((noinline)) void dot_tile(const RowGroups<T>& rows, const float* x, Index start, Index count, float* out,
                                        Index out_stride, Prefetcher& prefetcher) {
    constexpr Index STRIDE = TOKENS * step_floats(PAIRS);
    const char* next = prefetcher.next;
    const Index apart = prefetcher.apart, pace = prefetcher.pace, whole = count / STEP * STEP;
    for (Index row = 0, at = start; row < rows.count; row += 4, at += rows.advance) {
        auto row_at = [&](int r) { return rows.first[row + r < rows.count ? r : 0] + at; };
        const T *w0 = row_at(0), *w1 = row_at(1), *w2 = row_at(2), *w3 = row_at(3);
        const float* tokens = x + start / STEP * STRIDE;
        Vec total[TOKENS][4];
        UNROLL for (int t = 0; t < TOKENS; t++) UNROLL for (int r = 0; r < 4; r++) total[t][r] = Vec{};
        if (__builtin_expect(whole < count, 0)) {
            T padded[4][STEP];
            pad_ends(padded, {w0 + whole, w1 + whole, w2 + whole, w3 + whole}, count - whole);
            publish(padded);
            dot_step<PAIRS>(padded[0], padded[1], padded[2], padded[3], 0, tokens + whole / STEP * STRIDE, total);
        }
        for (Index k = 0; k < whole; k += STEP, tokens += STRIDE, next += pace) {
            UNROLL for (int s = 0; s < N_STREAMS; s++) __builtin_prefetch(next + s * apart, 0, NEAR ? 3 : 2);
            dot_step<PAIRS>(w0, w1, w2, w3, k, tokens, total);
        }
        UNROLL for (int t = 0; t < TOKENS; t++) {
            float* to = out + t * out_stride + row;
            const Quad sums = sum4(total[t][0], total[t][1], total[t][2], total[t][3]);
            write(to, start ? read<Quad>(to) + sums : sums);
        }
    }
    prefetcher.next = next;
}

template <class T>
constexpr bool MAY_BE_IN_PAIRS = MAY_HAVE_PAIRS && std::is_same_v<T, BF16>;

template <class T>
bool is_in_pairs() {
    return MAY_BE_IN_PAIRS<T> && has_fast_pairs();
}

// Tokens copied into tiles.
struct Tiles : Tiling {
    Index width;
    float* values;  // each tile as [step][token][STEP]

    // Tiles for tokens of `size` values. For each token, `memory` has room for `size` rounded up to a step.
    Tiles(float* memory, Tiling tiling, Index size) : Tiling(tiling), width(round_up(size, STEP)), values(memory) {}

    // `source(token)` addresses a token's values.
    template <class Source>
    void fill(Range wanted, Index size, Source&& source) const {
        each([&](Index first, Index tile_size) {
            for (Index t = std::max(first, wanted.begin); t < std::min(first + tile_size, wanted.end); t++)
                put(values + first * width, tile_size, t - first, source(t), size);
        });
    }

    Tiles part(Range tiles) const { return {values + first(tiles.begin) * width, Tiling::part(tiles), width}; }

    template <class T>
    static void put(float* tile, Index tile_size, Index t, const T* token, Index size) {
        if constexpr (MAY_BE_IN_PAIRS<T>) {
            if (has_fast_pairs()) return copy_pairs(tile + t * LANES, tile_size * LANES, token, size);
        }
        widen(tile + t * STEP, tile_size * STEP, token, size);
    }

    bool are_turned() const { return min_tile_size == TURNED_TILE; }
    Index steps(Index rows) const { return count * ((rows + 3) / 4) * (width / STEP); }

    // `dot_tile` for every tile.
    template <class T>
    void multiply(const RowGroups<T>& rows, Index start, Index size, float* out, Index out_stride,
                  Prefetcher& prefetcher) const {
        is_in_pairs<T>() ? multiply_as<MAY_BE_IN_PAIRS<T>>(rows, start, size, out, out_stride, prefetcher)
                         : multiply_as<false>(rows, start, size, out, out_stride, prefetcher);
    }

    template <bool PAIRS, class T>
    void multiply_as(const RowGroups<T>& rows, Index start, Index size, float* out, Index out_stride,
                     Prefetcher& prefetcher) const {
        each([&](Index first, Index tile_size) {
            if constexpr (TURNED_TILE > 0) {
                if (are_turned())
                    return dot_tile<T, false, TURNED_TILE, 3, STREAMS_TO_L1>(
                        rows, values + first * width, start, size, out + first * out_stride, out_stride, prefetcher);
            }
            with_constant<TILE>(tile_size, [&](auto constant) {
                constexpr int TOKENS = decltype(constant)::value;
                const auto far =
                    prefetcher.apart ? dot_tile<T, PAIRS, TOKENS, 4, false> : dot_tile<T, PAIRS, TOKENS, 1, false>;
                (prefetcher.near ? dot_tile<T, PAIRS, TOKENS, 4, true> : far)(
                    rows, values + first * width, start, size, out + first * out_stride, out_stride, prefetcher);
            });
        });
    }
};

}  // namespace
