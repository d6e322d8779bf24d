// The two products of attention, for a tile of a few query rows: queries times keys, and weights times values.
//
// Both are sums of outer products. A step takes something of each row, and multiplies it with a few vectors:
//
//     mix:            the weight of one key  x  LANES of that key's values
//     scores across:  a word of the query    x  that word of LANES keys, which have to be transposed
//     scores along:   LANES of the query     x  those LANES of one key. The lanes are added up at the end.
//
// A word is an fp32 value, or with PAIRS two bf16 values (pairs.h). A build takes its scores in only one of the two
// ways, and every sum takes its terms in ascending order. Its bits therefore depend neither on the shape of a tile nor
// on where the vectors come from. Many rows take them from panels that were packed once. A few rows take them straight
// from the cache.
#pragma once

#include <utility>

#include "kv_cache.h"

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
// Adding up 16 lanes costs as much as a score's products. With fewer lanes, transposing costs a lone token more.
constexpr bool TURNS_KEYS = LANES == 16;
constexpr Index MIN_KEYS = TURNS_KEYS ? LANES : 4;  // that are scored at once
// Narrow vectors make short steps, so several of them share the cost of a loop and of its prefetches.
constexpr int UNROLLED = LANES == 16 ? 1 : 32 / LANES;

// Alternate the words of `a` and `b`, from the low or the high half of every four.
template <int HALF, size_t... LANE>
INLINE Bits zip(Bits a, Bits b, std::index_sequence<LANE...>) {
#if defined(__clang__)
    return __builtin_shufflevector(a, b, (LANE % 2 * LANES + LANE / 4 * 4 + LANE % 4 / 2 + 2 * HALF)...);
#else
    return __builtin_shuffle(a, b, Bits{(LANE % 2 * LANES + LANE / 4 * 4 + LANE % 4 / 2 + 2 * HALF)...});
#endif
}

// In each word, the low or the high half of that word in `a`, and above it the same half of `b`.
INLINE Bits join_halves(Bits a, Bits b, bool high) {
#if defined(SP_AVX512)
    const __m512i swap = _mm512_set4_epi32(0x0D0C0F0E, 0x09080B0A, 0x05040706, 0x01000302);
    return (Bits)(high ? _mm512_mask_shuffle_epi8((__m512i)b, 0x3333333333333333, (__m512i)a, swap)
                       : _mm512_mask_shuffle_epi8((__m512i)a, 0xCCCCCCCCCCCCCCCC, (__m512i)b, swap));
#else
    return high ? a >> 16 | (b & 0xFFFF0000u) : (a & 0xFFFFu) | b << 16;
#endif
}

constexpr int TURNED = 8;  // the words of a row that are transposed at once

// Four words each of LANES / 4 rows that lie `stride` bytes apart, side by side. `more` gets their next four.
INLINE void gather_words(const char* row, Index stride, Bits& words, Bits& more) {
#if defined(SP_AVX512)
    auto two = [&](const char* from) {
        return _mm512_insertf32x8(_mm512_castps256_ps512(read<__m256>(from)), read<__m256>(from + stride), 1);
    };
    const __m512 a = two(row), b = two(row + 2 * stride);
    words = (Bits)_mm512_shuffle_f32x4(a, b, 0x88);
    more = (Bits)_mm512_shuffle_f32x4(a, b, 0xDD);
#else
    for (int i = 0; i < LANES / 4; i++) {
        std::memcpy((char*)&more + 16 * i, row + i * stride + 16, 16);
        std::memcpy((char*)&words + 16 * i, row + i * stride, 16);
    }
#endif
}

// The same for rows of f16, of which each value is widened to a word.
INLINE void gather_halves(const char* row, Index stride, Bits& words, Bits& more) {
#if defined(SP_AVX512)
    auto two = [&](const char* from) {
        return _mm256_inserti128_si256(_mm256_castsi128_si256(read<__m128i>(from)), read<__m128i>(from + 2 * stride),
                                       1);
    };
    const __m256i a = two(row), b = two(row + stride);
    words = (Bits)_mm512_cvtph_ps(_mm256_unpacklo_epi64(a, b));
    more = (Bits)_mm512_cvtph_ps(_mm256_unpackhi_epi64(a, b));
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
            gather_halves((const char*)row, 4 * width * sizeof(T), words[i], words[i + 4]);
        else
            gather_words((const char*)row, 4 * width * sizeof(T), words[i], words[i + 4]);
    }
    constexpr auto lanes = std::make_index_sequence<LANES>{};
    UNROLL for (int w = 0; w < TURNED; w += 4) UNROLL for (int round = 0; round < 2; round++) {
        const Bits a = words[w], b = words[w + 1], c = words[w + 2], d = words[w + 3];
        words[w] = zip<0>(a, c, lanes), words[w + 1] = zip<1>(a, c, lanes);
        words[w + 2] = zip<0>(b, d, lanes), words[w + 3] = zip<1>(b, d, lanes);
    }
}

// A row of a product has words to multiply with, and totals.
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

// total + a * b. The total is passed by value, since GCC leaves an array in memory if assembly writes to it.
template <bool PAIRS>
INLINE Vec add_product(Vec total, Vec a, Vec b) {
    PAIRS ? accumulate_pairs(total, (Bits)a, (Bits)b) : accumulate(total, a, b);
    return total;
}

// totals[r][v] += of_row(r) * of_column(v). The shorter side stays in registers while the other passes by.
template <bool PAIRS, int ROWS, int VECTORS, class OfRow, class OfColumn>
INLINE void add_outer_product(Vec (&totals)[ROWS][VECTORS], OfRow&& of_row, OfColumn&& of_column) {
    constexpr bool HOLDS_ROWS = ROWS < VECTORS;
    constexpr int N_HELD = HOLDS_ROWS ? ROWS : VECTORS, N_PASSING = HOLDS_ROWS ? VECTORS : ROWS;
    Vec held[N_HELD];
    UNROLL for (int i = 0; i < N_HELD; i++) held[i] = HOLDS_ROWS ? of_row(i) : of_column(i);
    UNROLL for (int j = 0; j < N_PASSING; j++) {
        const Vec passing = HOLDS_ROWS ? of_column(j) : of_row(j);
        UNROLL for (int i = 0; i < N_HELD; i++) {
            Vec& total = HOLDS_ROWS ? totals[i][j] : totals[j][i];
            total = add_product<PAIRS>(total, held[i], passing);
        }
    }
}

template <bool PAIRS>
INLINE Vec broadcast_word(const float* word) {
    return PAIRS ? (Vec)(Bits{} + read<uint32_t>(word)) : splat(*word);
}

// The vectors of a tile of so many rows. Few rows need more of them to hide the latency of a product.
constexpr int vectors_for(int rows) { return rows <= TILE_ROWS / 2 ? 4 : TILE_VECTORS; }

// Take `steps` steps from the rows' word `first` on, for their totals from `column` on. These start at zero unless it
// `ADDS`. `from` gives the vectors of one step after the other.
template <bool PAIRS, bool ADDS, int ROWS, int VECTORS, class Source>
__attribute__((noinline)) void multiply_tile(const Row* rows, Index first, Index steps, Index column, Source from,
                                             Lookahead& lookahead) {
    if (steps <= 0) __builtin_unreachable();  // or GCC passes the totals through the stack
    publish(rows);
    Lookahead ahead = lookahead;
    Vec totals[ROWS][VECTORS];
    const float* words[ROWS];
    UNROLL for (int r = 0; r < ROWS; r++) {
        words[r] = rows[r].words + first;
        UNROLL for (int v = 0; v < VECTORS; v++) totals[r][v] =
            ADDS ? load(rows[r].totals + column + v * LANES) : Vec{};
    }
    auto take = [&](Index step) __attribute__((always_inline)) {
        add_outer_product<PAIRS>(
            totals, [&](int r) { return broadcast_word<PAIRS>(words[r] + step); },
            [&](int v) { return from.template vector<ROWS == 3>(v); });
        from.advance();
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

    template <bool>
    INLINE Vec vector(int v) const {
        return load(at + v * LANES);
    }
    INLINE void advance() { at += TILE_COLUMNS; }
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
    template <class Stored>
    Index cache_steps(Index n_rows, Index n_keys) const {
        return n_tiles(n_rows) * n_keys * width * PACED_BYTES<Stored> / 128;
    }
    Index panel_steps(Index n_rows, Index n_keys) const {
        return (n_tiles(n_rows) + 1) * n_keys * words() / TILE_COLUMNS / UNROLLED;
    }

    // Widen or transpose TILE_COLUMNS keys into a panel.
    __attribute__((noinline)) void pack_keys(const T* keys, float* panel, Lookahead& lookahead) const {
        const Products self = *this;
        Lookahead ahead = lookahead;
        if constexpr (TURNS_KEYS) {
            for (Index v = 0; v < TILE_VECTORS; v++, keys += LANES * self.width) {
                float* to = panel + v * LANES;
                for (Index d = 0; d < self.width; d += SLICE, to += SLICE / PER_WORD * TILE_COLUMNS) {
                    ahead.step<SLICE / PER_WORD / TILE_VECTORS>();
                    self.transpose(keys + d, [&](int word, Vec column) { store(to + word * TILE_COLUMNS, column); });
                }
            }
        } else {
            for (Index i = 0; i < TILE_COLUMNS * self.width; i += STEP)
                UNROLL for (int v = 0; v < 2; v++) store(panel + i + v * LANES, load_half(keys + i, v));
        }
        lookahead = ahead;
    }

    // Copy the columns from `d` on of `count` values into a panel.
    template <class Stored>
    __attribute__((noinline)) void pack_values(const Stored* values, Index count, Index d, float* panel,
                                               Lookahead& lookahead) const {
        with_vectors<TILE_VECTORS>(d, [&](auto constant) {
            Lookahead ahead = lookahead;
            constexpr int VECTORS = decltype(constant)::value;
            FromCache<Stored> from{values, d, width};
            for (Index key = 0; key < count; key += PER_WORD, panel += TILE_COLUMNS) {
                Vec vectors[VECTORS];
                if (key % UNROLLED == 0) ahead.step();
                UNROLL for (int v = 0; v < VECTORS; v++) vectors[v] = from.template vector<false>(v);
                UNROLL for (int v = 0; v < VECTORS; v++) store(panel + v * LANES, vectors[v]);
                from.advance();
            }
            lookahead = ahead;
        });
    }

    // Score the keys [begin, end) of these panels, and perhaps their neighbours. Key 0 goes to the totals at `first`.
    void score_panels(const Row* rows, int n_rows, const float* panels, Index begin, Index end, Index first,
                      Lookahead& ahead) const {
        if constexpr (TURNS_KEYS) {
            for (Index key = begin / TILE_COLUMNS * TILE_COLUMNS; key < end; key += TILE_COLUMNS)
                for_each_tile(rows, n_rows, [&](const Row* tile, auto size) {
                    multiply_tile<PAIRS, false, decltype(size)::value, TILE_VECTORS>(
                        tile, 0, words(), first + key, FromPanel{panels + key * words()}, ahead);
                });
        } else {
            begin = begin / MIN_KEYS * MIN_KEYS;
            Products<float, false>{width}.score(rows, n_rows, panels + begin * width, first + begin,
                                                round_up(end, MIN_KEYS) - begin, ahead);
        }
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

    // The same for `count` keys that are not packed, which are at least MIN_KEYS. Blocks cannot be transposed.
    template <class Stored>
    void score(const Row* rows, int n_rows, const Stored* keys, Index first, Index count, Lookahead& ahead) const {
        for_each_tile(rows, n_rows, [&](const Row* tile, auto size) {
            if constexpr (!TURNS_KEYS)
                score_along<decltype(size)::value>(tile, keys, first, count, ahead);
            else if constexpr (std::is_same_v<Stored, T>)
                score_across<decltype(size)::value>(tile, keys, first, count, ahead);
        });
    }

    // `mix_panel` for all columns of values that are not packed.
    template <class Stored>
    void mix(const Row* rows, int n_rows, const Stored* values, Index first, Index count, Lookahead& ahead) const {
        for_each_tile(rows, n_rows, [&](const Row* tile, auto size) {
            constexpr int ROWS = decltype(size)::value;
            for (Index d = 0; d < width;)
                with_vectors<vectors_for(ROWS)>(d, [&](auto vectors) {
                    multiply_tile<PAIRS, true, ROWS, decltype(vectors)::value>(
                        tile, first / PER_WORD, (count + PER_WORD - 1) / PER_WORD, d,
                        FromCache<Stored>{values, d, width}, ahead);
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
    template <class Stored>
    struct FromCache {
        const Stored* row;
        Index d, width;

        static constexpr int lookahead_steps(int vectors) {
            return std::max<int>(1, UNROLLED * vectors * LANES * PER_WORD * PACED_BYTES<Stored> / 128);
        }

        INLINE Index stride() const { return size_t(width) / N_VALUES<Stored>; }
        INLINE void advance() { row += PER_WORD * stride(); }

        template <bool FULL_TILE>
        INLINE Vec vector(int v) const {
            if constexpr (PAIRS) {
                const Bits first = pairs_of(row, d, v / 2 * 2), second = pairs_of(row + stride(), d, v / 2 * 2);
                return (Vec)join_halves(first, second, v % 2);
            } else {
                return vector_of<FULL_TILE>(row, d, v);
            }
        }
    };

    // In both of these, the last keys that are taken together may overlap those before them.
    template <int ROWS, class Stored>
    __attribute__((noinline)) void score_along(const Row* rows, const Stored* keys, Index first, Index count,
                                               Lookahead& lookahead) const {
        constexpr int KEYS = vectors_for(ROWS), COLUMNS = std::max<int>(STEP, N_VALUES<Stored>);
        constexpr int BYTES = KEYS * COLUMNS * PACED_BYTES<Stored>;
        const size_t size = width, stride = size / N_VALUES<Stored>;
        Lookahead ahead = lookahead;
        publish(keys);
        Row own[ROWS];
        UNROLL for (int r = 0; r < ROWS; r++) own[r] = rows[r];
        for (Index next = 0; next < count; next += KEYS) {
            const Index key = std::min(next, count - KEYS);
            Vec totals[ROWS][KEYS];
            UNROLL for (int r = 0; r < ROWS; r++) UNROLL for (int k = 0; k < KEYS; k++) totals[r][k] = Vec{};
            for (size_t d = 0; d < size; d += COLUMNS) {
                if (d / COLUMNS * BYTES % 128 == 0) ahead.step<(BYTES + 127) / 128>();
                UNROLL for (int v = 0; v < COLUMNS / LANES; v++) {
                    auto of_query = [&](int r) { return load(own[r].words + d + v * LANES); };
                    auto of_key = [&](int k) {
                        return vector_of<ROWS == 3>(keys + (key + k) * stride, d / COLUMNS * COLUMNS, v);
                    };
                    add_outer_product<false>(totals, of_query, of_key);
                }
            }
            UNROLL for (int r = 0; r < ROWS; r += 4 / KEYS) {  // four keys of one row, or two each of two
                const int other = r + (KEYS == 2 && r + 1 < ROWS);
                const Quad scores = sum4(totals[r][0], totals[r][1], totals[other][KEYS - 2], totals[other][KEYS - 1]);
                std::memcpy(own[r].totals + first + key, &scores, 4 * KEYS);
                if (other > r) std::memcpy(own[other].totals + first + key, (const float*)&scores + 2, 4 * KEYS);
            }
        }
        lookahead = ahead;
    }

    template <int ROWS>
    __attribute__((noinline)) void score_across(const Row* rows, const T* keys, Index first, Index count,
                                                Lookahead& lookahead) const {
        constexpr int GROUPS = ROWS <= 2 ? 4 : 2;  // enough totals to hide the latency of a product
        const Products self = *this;
        Lookahead ahead = lookahead;
        for (Index key = 0; key < count; key += GROUPS * LANES) {
            auto start = [&](int g) { return std::min(key + g * LANES, count - LANES); };
            Vec totals[GROUPS][ROWS] = {};
            for (Index d = 0, at = 0; d < self.width; d += SLICE, at += SLICE / PER_WORD) {
                UNROLL for (int g = 0; g < GROUPS; g++) {
                    if (key + g * LANES >= count) continue;
                    ahead.step<SLICE * LANES * sizeof(T) / 128>();
                    publish(rows);  // or the compiler keeps the broadcast words for the next group, and spills
                    auto add = [&](int word, Vec column) __attribute__((always_inline)) {
                        UNROLL for (int r = 0; r < ROWS; r++) totals[g][r] =
                            add_product<PAIRS>(totals[g][r], broadcast_word<PAIRS>(rows[r].words + at + word), column);
                    };
                    self.transpose(keys + start(g) * self.width + d, add);
                }
            }
            UNROLL for (int g = 0; g < GROUPS; g++) UNROLL for (int r = 0; r < ROWS; r++) if (key + g * LANES < count)
                store(rows[r].totals + first + start(g), totals[g][r]);
        }
        lookahead = ahead;
    }
};

}  // namespace
