// Block-quantised weights times activations that are rounded to int8.
//
// Each token is rounded alone, in blocks of 32 with a scale each, and its groups are added up in order of their
// columns. Its bits therefore depend neither on the other tokens nor on the number of threads.
#pragma once

#include "blocks.h"

namespace {

// The panels that a thread reads side by side, which keeps more requests for memory in flight. A panel's block of
// 256 columns is already several thousand bytes long, and with those, two streams are the fastest on Zen 3.
constexpr int STREAMS = STREAMS_TO_L1 ? 4 : 3, STREAMS_OF_LONG_BLOCKS = 2;

// The most tokens whose totals fit in the registers beside their operands.
#if defined(SP_AVX512) || defined(SP_LANES)
constexpr int BLOCK_TILE = 8;
#elif defined(SP_AVX2)
constexpr int BLOCK_TILE = 5;
#elif defined(SP_NEON)
constexpr int BLOCK_TILE = 4;
#else
constexpr int BLOCK_TILE = 2;
#endif

// 32 activations of one token.
struct InputBlock {
    int8_t values[32];
    float scale, sum;
    uint32_t starts[2];  // for each group, the totals that take the products with the codes' centre out of its result
};

// What a format's kernel needs in `InputBlock::starts`.
struct Centring {
    int centre, groups;
    bool dot;
};

template <class Blocks, bool DOT>
constexpr Centring centring_of() {
    const bool is_shifted = Blocks::CENTRE == 0 && DOT && !DOT_TAKES_SIGNED_WEIGHTS;
    return {is_shifted ? 128 : Blocks::CENTRE, 8 / Blocks::VECTORS, DOT};
}

INLINE void write_starts(InputBlock& block, Centring centring) {
    typedef int16_t Pairs __attribute__((vector_size(16)));
    typedef uint16_t UnsignedPairs __attribute__((vector_size(16)));
    int sums[2][2];  // for each 16 values, of the first two and of the last two of every four
    for (int half = 0; half < 2; half++) {
        const UnsignedPairs bytes = read<UnsignedPairs>(block.values + 16 * half);
        const Pairs pairs = ((Pairs)(bytes << 8) >> 8) + ((Pairs)bytes >> 8);
        for (int i = 0; i < 2; i++) sums[half][i] = pairs[i] + pairs[i + 2] + pairs[i + 4] + pairs[i + 6];
    }
    block.sum = block.scale * (sums[0][0] + sums[0][1] + sums[1][0] + sums[1][1]);
    for (int group = 0; group < centring.groups; group++) {
        auto start = [&](int i) -> uint32_t {
            return -centring.centre * (sums[group][i] + (centring.groups == 1 ? sums[1][i] : 0));
        };
        block.starts[group] = centring.dot ? start(0) + start(1) : (start(0) & 0xFFFF) | start(1) << 16;
    }
}

// Round `n_tokens` rows of `x` into `blocks` [columns / 32, n_tokens]. A value that is not finite makes its scale NaN.
template <class T>
void round_inputs(const T* x, Index n_tokens, Index columns, Centring centring, InputBlock* blocks) {
    typedef int8_t Bytes __attribute__((vector_size(LANES)));
    for (Index t = 0; t < n_tokens; t++)
        for (Index first = 0; first < columns; first += 32) {
            InputBlock& block = blocks[first / 32 * n_tokens + t];
            Vec values[32 / LANES];
            Ints magnitudes = {};  // as integers, which are ordered like the floats and put NaN above all
            UNROLL for (int v = 0; v < 32 / LANES; v++) {
                values[v] = load(x + t * columns + first + v * LANES);
                const Ints magnitude = (Ints)values[v] & INT32_MAX;
                magnitudes = magnitude > magnitudes ? magnitude : magnitudes;
            }
            int32_t largest_bits = 0;
            for (int i = 0; i < LANES; i++) largest_bits = std::max(largest_bits, magnitudes[i]);
            const float largest = read<float>(&largest_bits), inverse = largest > 1e-30f ? 127 / largest : 0;
            block.scale = largest / 127 + (largest - largest);
            // Adding 1.5 * 2^23 leaves the nearest integer in the low bits.
            UNROLL for (int v = 0; v < 32 / LANES; v++) write(
                block.values + v * LANES, __builtin_convertvector((Ints)(values[v] * inverse + 0x1.8p23f), Bytes));
            write_starts(block, centring);
        }
}

// Add one group of a panel times TOKENS tokens to `sums` [TOKENS, PANEL_ROWS]. `codes(r, v)` gives the group's codes.
//
// The integer totals of all 16 rows and all tokens stay in registers, so that a vector of codes serves every token and
// a broadcast of four activations serves every row.
template <class Kind, bool DOT, int TOKENS, class Codes>
INLINE void multiply_tile(Codes&& codes, const GroupScales& scales, const InputBlock* x, int half, float* sums) {
    constexpr bool IS_SIGNED = Kind::CENTRE == 0 && !DOT;
    constexpr uint32_t FLIP = centring_of<Kind, DOT>().centre == 128 ? 0x80808080 : 0;
    Bits totals[TOKENS][ROW_VECTORS];
    UNROLL for (int t = 0; t < TOKENS; t++) UNROLL for (int r = 0; r < ROW_VECTORS; r++) totals[t][r] =
        IS_SIGNED ? Bits{} : broadcast(x[t].starts + half);
    UNROLL for (int step = 0; step < Kind::VECTORS; step++) {
        const int v = step / 2 + step % 2 * Kind::VECTORS / 2;  // the two nibbles of a byte follow each other
        Bits weights[ROW_VECTORS];
        UNROLL for (int r = 0; r < ROW_VECTORS; r++) weights[r] = codes(r, v) ^ FLIP;
        UNROLL for (int t = 0; t < TOKENS; t++) {
            const int8_t* values = x[t].values + 16 * half + 4 * v;
            UNROLL for (int r = 0; r < ROW_VECTORS; r++) totals[t][r] =
                IS_SIGNED ? add_signed_products(totals[t][r], weights[r], broadcast(values))
                          : add_products_with<DOT>(totals[t][r], weights[r], values);
        }
    }
    UNROLL for (int t = 0; t < TOKENS; t++) {
        const Vec token_scale = splat(x[t].scale), token_sum = splat(x[t].sum);
        UNROLL for (int r = 0; r < ROW_VECTORS; r++) {
            float* at = sums + t * PANEL_ROWS + r * LANES;
            const Vec product = to_float(DOT || IS_SIGNED ? (Ints)totals[t][r] : add_halves(totals[t][r]));
            const Vec total = fused(product, scales.scale[r] * token_scale, load(at));
            store(at, Kind::HAS_SHIFT ? fused(scales.shift[r], token_sum, total) : total);
        }
    }
}

// `multiply_tile` for any number of tokens, on codes that have been decoded into memory.
template <class Kind, bool DOT>
__attribute__((noinline)) void multiply_tiles(const Bits (*decoded)[ROW_VECTORS], const GroupScales& scales,
                                              const InputBlock* x, Index n_tokens, int half, float* sums) {
    for (Index t = 0; t < n_tokens; t += BLOCK_TILE)
        with_constant<BLOCK_TILE>(n_tokens - t, [&](auto tokens) __attribute__((always_inline)) {
            multiply_tile<Kind, DOT, decltype(tokens)::value>([&](int r, int v) { return decoded[v][r]; }, scales,
                                                              x + t, half, sums + t * PANEL_ROWS);
        });
}

// The same where one vector holds all rows of a panel. A group's codes and scales then stay in the registers.
template <class Kind, bool DOT>
INLINE void multiply_tiles_in_registers(const Bits (*decoded)[ROW_VECTORS], const GroupScales scales,
                                        const InputBlock* x, Index n_tokens, int half, float* sums) {
    auto codes = [&](int r, int v) { return decoded[v][r]; };
    Index t = 0;
    for (; t + 4 <= n_tokens; t += 4) multiply_tile<Kind, DOT, 4>(codes, scales, x + t, half, sums + t * PANEL_ROWS);
    for (; t < n_tokens; t++) multiply_tile<Kind, DOT, 1>(codes, scales, x + t, half, sums + t * PANEL_ROWS);
}

// sums [n_panels, n_tokens, PANEL_ROWS] = the products of some panels with the tokens. TOKENS is their number if they
// fit into one tile, whose codes then go straight into registers, and otherwise 0.
template <class Blocks, bool DOT, int TOKENS>
__attribute__((noinline)) void multiply_panels(const char* const* panels, int n_panels, Index columns,
                                               const InputBlock* x, Index n_tokens, float* sums) {
    using Kind = typename Blocks::Kind;
    constexpr int GROUPS = Blocks::COLUMNS / (4 * Kind::VECTORS), PER_INPUT = 8 / Kind::VECTORS;
    constexpr Index BLOCK_BYTES = PANEL_ROWS * Blocks::BYTES, GROUP_BYTES = BLOCK_BYTES / GROUPS;
    constexpr Index AHEAD = BLOCK_BYTES + (STREAMS_TO_L1 || Blocks::COLUMNS > 32 ? LEAD : 2 * LEAD);
    if (TOKENS) n_tokens = TOKENS;
    std::fill_n(sums, n_panels * PANEL_ROWS * n_tokens, 0.0f);
    for (Index b = 0; b < columns / Blocks::COLUMNS; b++, x += Blocks::COLUMNS / 32 * n_tokens)
        for (int p = 0; p < n_panels; p++) {
            const char* block = panels[p] + b * BLOCK_BYTES;
            GroupScales scales[GROUPS];
            UNROLL for (int r = 0; r < ROW_VECTORS; r++) Blocks::decode_scales({block, r * LANES}, r, scales);
            auto multiply_group = [&](int group) __attribute__((always_inline)) {
                UNROLL for (Index line = 0; line < GROUP_BYTES; line += 64)
                    __builtin_prefetch(block + group * GROUP_BYTES + AHEAD + line, 0, STREAMS_TO_L1 ? 3 : 2);
                auto codes = [&](int r, int v) { return Blocks::codes({block, r * LANES}, group, v); };
                const InputBlock* inputs = x + group / PER_INPUT * n_tokens;
                float* totals = sums + p * n_tokens * PANEL_ROWS;
                if constexpr (TOKENS) {
                    multiply_tile<Kind, DOT, TOKENS>(codes, scales[group], inputs, group % PER_INPUT, totals);
                } else {
                    Bits decoded[Kind::VECTORS][ROW_VECTORS];
                    UNROLL for (int v = 0; v < Kind::VECTORS; v++) UNROLL for (int r = 0; r < ROW_VECTORS; r++)
                        decoded[v][r] = codes(r, v);
                    const int half = group % PER_INPUT;
                    if constexpr (ROW_VECTORS == 1)
                        multiply_tiles_in_registers<Kind, DOT>(decoded, scales[group], inputs, n_tokens, half, totals);
                    else
                        multiply_tiles<Kind, DOT>(decoded, scales[group], inputs, n_tokens, half, totals);
                }
            };
            // A constant group makes constant shifts, which matters where decoding is most of the work.
            constexpr int UNROLLED = std::min(GROUPS, TOKENS == 1 ? 8 : 2);
            for (unsigned first = 0; first < GROUPS / UNROLLED; first++)
                UNROLL for (int i = 0; i < UNROLLED; i++) multiply_group(first * UNROLLED + i);
        }
}

// The code that multiplies one format on this CPU.
struct BlockKernel {
    decltype(&multiply_panels<Q4_0, false, 0>) multiply;
    Centring centring;
    Index panel_bytes, streams;

    BlockKernel(const Matrix& matrix, Index n_tokens) {
        with_block_format(matrix.format, [&](auto format) {
            using Blocks = decltype(format);
            const bool dot = has_dot_instructions();
            with_constant<BLOCK_TILE + 1>(n_tokens, [&](auto constant) {
                constexpr int TOKENS = decltype(constant)::value % (BLOCK_TILE + 1);
                multiply = dot ? multiply_panels<Blocks, MAY_HAVE_DOT, TOKENS> : multiply_panels<Blocks, false, TOKENS>;
            });
            centring = dot ? centring_of<Blocks, true>() : centring_of<Blocks, false>();
            panel_bytes = matrix.columns / Blocks::COLUMNS * Blocks::BYTES * PANEL_ROWS;
            streams = Blocks::COLUMNS > 32 ? STREAMS_OF_LONG_BLOCKS : STREAMS;
        });
    }
};

// Some tokens, rounded for one matrix, in a thread's scratch memory.
template <class T>
struct RoundedTokens {
    const Matrix& matrix;
    BlockKernel kernel;
    Index n_tokens;
    float* sums;
    InputBlock* blocks;

    static constexpr Index scratch(Index n_tokens, Index columns) {
        return n_tokens * (STREAMS * PANEL_ROWS + columns / 32 * sizeof(InputBlock) / sizeof(float));
    }

    RoundedTokens(float* memory, const Matrix& matrix, const T* x, Index n_tokens)
        : matrix(matrix),
          kernel(matrix, n_tokens),
          n_tokens(n_tokens),
          sums(memory),
          blocks((InputBlock*)(memory + scratch(n_tokens, 0))) {
        round_inputs(x, n_tokens, matrix.columns, kernel.centring, blocks);
    }

    // The outputs of the panels [begin, end), which are read as one contiguous range for each stream.
    template <class Finish>
    void multiply(Index begin, Index end, Finish&& finish) const {
        const Index length = (end - begin + kernel.streams - 1) / kernel.streams;
        for (Index first = begin; first < begin + length; first++) {
            const char* panels[STREAMS];
            int n_panels = 0;
            for (Index panel = first; panel < end; panel += length)
                panels[n_panels++] = (const char*)matrix.data + panel * kernel.panel_bytes;
            kernel.multiply(panels, n_panels, matrix.columns, blocks, n_tokens, sums);
            for (Index i = 0; i < n_panels * PANEL_ROWS; i += LANES) {
                const Index row = (first + i / PANEL_ROWS * length) * PANEL_ROWS + i % PANEL_ROWS;
                const Index count = std::min<Index>(LANES, matrix.rows - row);
                if (count <= 0) continue;
                const Vec bias = matrix.bias_at<T>(row, count);
                const float* first_token = sums + i / PANEL_ROWS * n_tokens * PANEL_ROWS + i % PANEL_ROWS;
                for (Index t = 0; t < n_tokens; t++) finish(t, row, load(first_token + t * PANEL_ROWS) + bias, count);
            }
        }
    }
};

}  // namespace
