// The two products of attention, for a tile of a few query rows: queries times keys, and weights times values.
//
// Both are sums of outer products. A step broadcasts one word of each row, and multiplies it with a few vectors:
//
//     scores:  a word of the query    x  that word of LANES keys     Keys lie along the lanes, so they are transposed.
//     mix:     the weight of one key  x  LANES of that key's values
//
// A word is an fp32 value, or with PAIRS two bf16 values (pairs.h). No sum crosses the lanes, and each takes its terms
// in ascending order. Its bits therefore depend neither on the shape of a tile nor on where the vectors come from. Many
// rows take them from panels that were packed once. A few rows take them straight from the cache.
#pragma once

#include <utility>

#include "pairs.h"

namespace {

// A full tile has TILE_ROWS x TILE_VECTORS totals, which fill the registers that its operands leave.
#if defined(SP_AVX512) || defined(SP_LANES) || defined(SP_NEON)
constexpr int TILE_ROWS = 6, TILE_VECTORS = 4;
#elif defined(SP_AVX2)
constexpr int TILE_ROWS = 6, TILE_VECTORS = 2;
#else
constexpr int TILE_ROWS = 4, TILE_VECTORS = 2;
#endif
constexpr Index TILE_COLUMNS = TILE_VECTORS * LANES;
constexpr Index KEY_STRIP = 64;  // keys that are read from the cache together
// Narrow vectors make short steps, so several of them share the cost of a loop and of its prefetches.
constexpr int UNROLLED = LANES == 16 ? 1 : 32 / LANES;

// Two streams of memory that are needed next. They are prefetched at an even pace, so that reading and arithmetic
// overlap.
struct Lookahead {
    const char *first, *second;
    size_t pace;  // the bytes of each that a step covers

    // For `bytes` of each stream, which are to arrive within so many steps.
    static Lookahead over(const char* first, const char* second, Index bytes, Index steps) {
        return {first, second, size_t(std::min<Index>(64, (bytes + steps) / (steps + 1)))};
    }
    static Lookahead over(const char* memory, Index bytes, Index steps) {
        return over(memory, memory + bytes / 2, bytes / 2, steps);
    }
    static Lookahead idle(const void* cached) { return {(const char*)cached, (const char*)cached, 0}; }

    template <int STEPS = 1>
    INLINE void step() {
        UNROLL for (int i = 0; i < STEPS; i++, first += pace, second += pace) {
            __builtin_prefetch(first);
            __builtin_prefetch(second);
        }
        asm("" : "+r"(first));  // or the compiler moves both pointers into one vector
    }
};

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

// Alternate the words of `a` and `b`, from the low or the high half of every four.
template <int HALF, size_t... LANE>
INLINE Bits zip(Bits a, Bits b, std::index_sequence<LANE...>) {
#if defined(__clang__)
    return __builtin_shufflevector(a, b, (LANE % 2 * LANES + LANE / 4 * 4 + LANE % 4 / 2 + 2 * HALF)...);
#else
    return __builtin_shuffle(a, b, Bits{(LANE % 2 * LANES + LANE / 4 * 4 + LANE % 4 / 2 + 2 * HALF)...});
#endif
}

constexpr int TURNED = LANES == 16 ? 8 : 4;  // the words of a row that are transposed at once

// Four words each of LANES / 4 rows that lie `stride` bytes apart, side by side. `more` gets their next four, if TURNED
// is eight.
INLINE void gather_words(const char* row, Index stride, Bits& words, [[maybe_unused]] Bits& more) {
#if defined(SP_AVX512)
    auto two = [&](const char* from) {
        return _mm512_insertf32x8(_mm512_castps256_ps512(read<__m256>(from)), read<__m256>(from + stride), 1);
    };
    const __m512 a = two(row), b = two(row + 2 * stride);
    words = (Bits)_mm512_shuffle_f32x4(a, b, 0x88);
    more = (Bits)_mm512_shuffle_f32x4(a, b, 0xDD);
#elif defined(SP_AVX2)
    words = (Bits)_mm256_insertf128_ps(_mm256_castps128_ps256(read<__m128>(row)), read<__m128>(row + stride), 1);
#else
    for (int i = 0; i < LANES / 4; i++) {
        if (TURNED == 8) std::memcpy((char*)&more + 16 * i, row + i * stride + 16, 16);
        std::memcpy((char*)&words + 16 * i, row + i * stride, 16);
    }
#endif
}

// The same for rows of f16, of which each value is widened to a word.
INLINE void gather_halves(const char* row, Index stride, Bits& words, [[maybe_unused]] Bits& more) {
#if defined(SP_AVX512)
    auto two = [&](const char* from) {
        return _mm256_inserti128_si256(_mm256_castsi128_si256(read<__m128i>(from)), read<__m128i>(from + 2 * stride),
                                       1);
    };
    const __m256i a = two(row), b = two(row + stride);
    words = (Bits)_mm512_cvtph_ps(_mm256_unpacklo_epi64(a, b));
    more = (Bits)_mm512_cvtph_ps(_mm256_unpackhi_epi64(a, b));
#elif defined(SP_AVX2)
    const __m128 low = (__m128)_mm_loadl_epi64((const __m128i*)row);
    words = (Bits)_mm256_cvtph_ps((__m128i)_mm_loadh_pi(low, (const __m64*)(row + stride)));
#else
    for (int w = 0; w < TURNED; w += 4) {
        F16 halves[LANES];
        for (int i = 0; i < LANES / 4; i++) std::memcpy(halves + 4 * i, row + i * stride + 2 * w, 8);
        (w ? more : words) = (Bits)load(halves);
    }
#endif
}

// The first TURNED words of LANES rows of `width` values, with a row in each lane. Gathering every fourth row leaves
// only squares of four words to transpose.
template <class T>
INLINE void transpose_words(const T* row, Index width, Bits (&words)[TURNED]) {
    UNROLL for (int i = 0; i < 4; i++, row += width) {
        asm("" : "+r"(row));  // or the compiler keeps a pointer for every row, and spills them
        if constexpr (std::is_same_v<T, F16>)
            gather_halves((const char*)row, 4 * width * sizeof(T), words[i], words[TURNED - 4 + i]);
        else
            gather_words((const char*)row, 4 * width * sizeof(T), words[i], words[TURNED - 4 + i]);
    }
    constexpr auto lanes = std::make_index_sequence<LANES>{};
    UNROLL for (int w = 0; w < TURNED; w += 4) UNROLL for (int round = 0; round < 2; round++) {
        const Bits a = words[w], b = words[w + 1], c = words[w + 2], d = words[w + 3];
        words[w] = zip<0>(a, c, lanes), words[w + 1] = zip<1>(a, c, lanes);
        words[w + 2] = zip<0>(b, d, lanes), words[w + 3] = zip<1>(b, d, lanes);
    }
}

// A row of a product has words to broadcast, and totals.
struct Row {
    const float* words;
    float* totals;
};

constexpr Index n_tiles(Index n_rows) { return (n_rows + TILE_ROWS - 1) / TILE_ROWS; }

// Call `body(first row, constant number of rows)` for tiles of nearly equal size, as a lone row would waste most of
// one.
template <class Body>
INLINE void for_each_tile(const Row* rows, int count, Body&& body) {
    for (int left = n_tiles(count); left; left--) {
        const int size = count == left * TILE_ROWS ? TILE_ROWS : count / left;
        with_constant<TILE_ROWS>(size, [&](auto constant) { body(rows, constant); });
        rows += size, count -= size;
    }
}

template <bool PAIRS, int VECTORS>
INLINE void accumulate_row(Vec (&totals)[VECTORS], const float* word, const Vec (&vectors)[VECTORS]) {
    if constexpr (PAIRS) {
        const Bits pair = Bits{} + read<uint32_t>(word);
        UNROLL for (int v = 0; v < VECTORS; v++) accumulate_pairs(totals[v], pair, (Bits)vectors[v]);
    } else {
        const Vec factor = splat(*word);
        UNROLL for (int v = 0; v < VECTORS; v++) accumulate(totals[v], factor, vectors[v]);
    }
}

// Take `steps` steps from the rows' word `first` on, for their totals from `column` on. These start at zero unless it
// `ADDS`. `from` gives the vectors of one step after the other.
template <bool PAIRS, bool ADDS, int ROWS, int VECTORS, class Source>
__attribute__((noinline)) void multiply_tile(const Row* rows, Index first, Index steps, Index column, Source from,
                                             Lookahead& lookahead) {
    Lookahead ahead = lookahead;
    Vec totals[ROWS][VECTORS];
    const float* words[ROWS];
    UNROLL for (int r = 0; r < ROWS; r++) {
        words[r] = rows[r].words + first;
        UNROLL for (int v = 0; v < VECTORS; v++) totals[r][v] =
            ADDS ? load(rows[r].totals + column + v * LANES) : Vec{};
    }
    auto take = [&](Index step) __attribute__((always_inline)) {
        Vec vectors[VECTORS];
        from.take(vectors);
        UNROLL for (int r = 0; r < ROWS; r++) accumulate_row<PAIRS>(totals[r], words[r] + step, vectors);
    };
    Index step = 0;
    for (; step + UNROLLED <= steps; step += UNROLLED) {
        ahead.step<Source::lookahead_steps(VECTORS)>();
        UNROLL for (int i = 0; i < UNROLLED; i++) take(step + i);
    }
    for (; UNROLLED > 1 && step < steps; step++) take(step);
    UNROLL for (int r = 0; r < ROWS; r++) {
        float* to = rows[r].totals + column;
        UNROLL for (int v = 0; v < VECTORS; v++) store(to + v * LANES, totals[r][v]);
    }
    lookahead = ahead;
}

// The vectors of a packed panel, which is [steps, TILE_COLUMNS].
struct FromPanel {
    const float* at;

    static constexpr int lookahead_steps(int) { return 1; }

    template <int VECTORS>
    INLINE void take(Vec (&vectors)[VECTORS]) {
        UNROLL for (int v = 0; v < VECTORS; v++) vectors[v] = load(at + v * LANES);
        at += TILE_COLUMNS;
    }
};

// The products for keys and values of type `T`, in rows of `width` values, which is a multiple of STEP.
//
// The lookahead takes a step for UNROLLED steps through a panel, in packing it too, and for each 128 bytes that a tile
// reads straight from the cache.
template <class T, bool PAIRS>
struct Products {
    static constexpr int PER_WORD = PAIRS ? 2 : 1;
    Index width;

    Index words() const { return width / PER_WORD; }

    // The steps that the lookahead takes while so many rows are multiplied with so many keys or values.
    Index cache_steps(Index n_rows, Index n_keys) const { return n_tiles(n_rows) * n_keys * width * sizeof(T) / 128; }
    Index panel_steps(Index n_rows, Index n_keys) const {
        return (n_tiles(n_rows) + 1) * n_keys * words() / TILE_COLUMNS / UNROLLED;
    }
    Index score_steps(Index n_rows, Index n_keys) const {
        return n_rows <= TILE_ROWS ? cache_steps(n_rows, n_keys) : panel_steps(n_rows, n_keys);
    }

    // Transpose TILE_COLUMNS keys into a panel.
    __attribute__((noinline)) void pack_keys(const T* keys, float* panel, Lookahead& lookahead) const {
        const Products self = *this;
        Lookahead ahead = lookahead;
        for (Index v = 0; v < TILE_VECTORS; v++, keys += LANES * self.width) {
            float* to = panel + v * LANES;
            for (Index d = 0; d < self.width; d += SLICE, to += SLICE / PER_WORD * TILE_COLUMNS) {
                ahead.step<std::max(1, SLICE / PER_WORD / TILE_VECTORS / UNROLLED)>();
                self.transpose(keys + d, [&](int word, Vec column) { store(to + word * TILE_COLUMNS, column); });
            }
        }
        lookahead = ahead;
    }

    // Copy the columns from `d` on of `count` values into a panel.
    __attribute__((noinline)) void pack_values(const T* values, Index count, Index d, float* panel,
                                               Lookahead& lookahead) const {
        Lookahead ahead = lookahead;
        with_vectors<TILE_VECTORS>(d, [&](auto constant) {
            constexpr int VECTORS = decltype(constant)::value;
            FromCache from{values + d, width};
            for (Index key = 0; key < count; key += PER_WORD, panel += TILE_COLUMNS) {
                Vec vectors[VECTORS];
                if (key % UNROLLED == 0) ahead.step();
                from.take(vectors);
                UNROLL for (int v = 0; v < VECTORS; v++) store(panel + v * LANES, vectors[v]);
            }
        });
        lookahead = ahead;
    }

    // The scores of a panel of keys, which go to the totals from `first` on.
    void score_panel(const Row* rows, int n_rows, const float* panel, Index first, Lookahead& ahead) const {
        for_each_tile(rows, n_rows, [&](const Row* tile, auto size) {
            multiply_tile<PAIRS, false, decltype(size)::value, TILE_VECTORS>(tile, 0, words(), first, FromPanel{panel},
                                                                             ahead);
        });
    }

    // Add a panel of `count` values to the totals from `d` on. Their weights start at `first`, which starts a word.
    void mix_panel(const Row* rows, int n_rows, const float* panel, Index first, Index count, Index d,
                   Lookahead& ahead) const {
        for_each_tile(rows, n_rows, [&](const Row* tile, auto size) {
            with_vectors<TILE_VECTORS>(d, [&](auto vectors) {
                multiply_tile<PAIRS, true, decltype(size)::value, decltype(vectors)::value>(
                    tile, first / PER_WORD, (count + PER_WORD - 1) / PER_WORD, d, FromPanel{panel}, ahead);
            });
        });
    }

    // `score_panel` for a strip of keys that are not packed. Several tiles share one `panel` after the other.
    void score(const Row* rows, int n_rows, const T* keys, Index first, float* panel, Lookahead& ahead) const {
        if (n_rows <= TILE_ROWS)
            return with_constant<TILE_ROWS>(
                n_rows, [&](auto size) { score_tile<decltype(size)::value>(rows, keys, first, ahead); });
        for (Index key = 0; key < KEY_STRIP; key += TILE_COLUMNS) {
            pack_keys(keys + key * width, panel, ahead);
            score_panel(rows, n_rows, panel, first + key, ahead);
        }
    }

    // `mix_panel` for all columns of values that are not packed.
    void mix(const Row* rows, int n_rows, const T* values, Index first, Index count, Lookahead& ahead) const {
        for_each_tile(rows, n_rows, [&](const Row* tile, auto size) {
            constexpr int ROWS = decltype(size)::value;
            for (Index d = 0; d < width;)
                with_vectors<ROWS <= 2 ? 4 : TILE_VECTORS>(d, [&](auto vectors) {
                    multiply_tile<PAIRS, true, ROWS, decltype(vectors)::value>(tile, first / PER_WORD,
                                                                               (count + PER_WORD - 1) / PER_WORD, d,
                                                                               FromCache{values + d, width}, ahead);
                    d += vectors * LANES;
                });
        });
    }

private:
    static constexpr int SLICE =
        std::is_same_v<T, BF16> ? 2 * TURNED : TURNED;  // the values of a key that are transposed at once

    // Call `body` with the constant number of vectors to take from column `d` on, which is MOST if so many are left.
    template <int MOST, class Body>
    INLINE void with_vectors(Index d, Body&& body) const {
        d + MOST* LANES <= width ? body(std::integral_constant<int, MOST>{}) : body(std::integral_constant<int, 2>{});
    }

    // Call `use(word, vector)` for the words that SLICE values of LANES keys make.
    template <class Use>
    INLINE void transpose(const T* keys, Use&& use) const {
        Bits turned[TURNED];
        transpose_words(keys, width, turned);
        UNROLL for (int i = 0; i < TURNED; i++) {
            if constexpr (SLICE / PER_WORD == TURNED) {
                use(i, (Vec)turned[i]);
            } else {
                use(2 * i, (Vec)(turned[i] << 16));
                use(2 * i + 1, (Vec)(turned[i] & 0xFFFF0000u));
            }
        }
    }

    // The vectors of the values where they lie, in the order of `load_half`. With PAIRS a step takes two keys' values.
    struct FromCache {
        const T* at;
        Index width;

        static constexpr int lookahead_steps(int vectors) {
            return std::max<int>(1, UNROLLED * vectors * LANES * PER_WORD * sizeof(T) / 128);
        }

        template <int VECTORS>
        INLINE void take(Vec (&vectors)[VECTORS]) {
            UNROLL for (int v = 0; v < VECTORS; v += 2) {
                if constexpr (PAIRS) {
                    const Bits first = read<Bits>(at + v * LANES), second = read<Bits>(at + width + v * LANES);
                    vectors[v] = (Vec)((first & 0xFFFFu) | second << 16);
                    vectors[v + 1] = (Vec)(first >> 16 | (second & 0xFFFF0000u));
                } else {
                    UNROLL for (int half = 0; half < 2; half++) vectors[v + half] = load_half(at + v * LANES, half);
                }
            }
            at += PER_WORD * width;
        }
    };

    template <int ROWS>
    __attribute__((noinline)) void score_tile(const Row* rows, const T* keys, Index first, Lookahead& lookahead) const {
        constexpr int GROUPS = ROWS <= 2 ? 4 : 2;  // enough totals to hide the latency of a product
        const Products self = *this;
        Lookahead ahead = lookahead;
        for (Index key = 0; key < KEY_STRIP; key += GROUPS * LANES) {
            Vec totals[GROUPS][ROWS][1] = {};
            for (Index d = 0, at = 0; d < self.width; d += SLICE, at += SLICE / PER_WORD) {
                UNROLL for (int g = 0; g < GROUPS; g++) {
                    constexpr int BYTES = SLICE * LANES * sizeof(T);
                    if (g * BYTES % 128 == 0) ahead.step<(BYTES + 127) / 128>();
                    publish(rows);  // or the compiler keeps the broadcast words for the next group, and spills
                    auto add = [&](int word, Vec column) __attribute__((always_inline)) {
                        UNROLL for (int r = 0; r < ROWS; r++)
                            accumulate_row<PAIRS>(totals[g][r], rows[r].words + at + word, {column});
                    };
                    self.transpose(keys + (key + g * LANES) * self.width + d, add);
                }
            }
            UNROLL for (int g = 0; g < GROUPS; g++) UNROLL for (int r = 0; r < ROWS; r++)
                store(rows[r].totals + first + key + g * LANES, totals[g][r][0]);
        }
        lookahead = ahead;
    }
};

}  // namespace
