// Block-quantised weights times activations that are rounded to int8.
//
// Each token is rounded alone, in blocks of 32 with a scale each, and its groups are added up in order of their
// columns. Its bits therefore depend neither on the other tokens nor on the number of threads.
#pragma once

#include "blocks.h"
#include "product.h"

namespace {

// Up to STREAMED_TOKENS tokens, the product is limited by memory, and the codes go straight into the registers. With
// more, a span of the columns is decoded into the L1 cache once, and multiplied in tiles of TILE_PANELS panels and
// BLOCK_TILE tokens. These are the most whose totals fit in the registers beside their operands.
#if defined(SP_AVX512) || defined(SP_LANES)
constexpr int STREAMED_TOKENS = 8, TILE_PANELS = 2, BLOCK_TILE = 6;
#elif defined(SP_AVX2)
constexpr int STREAMED_TOKENS = 5, TILE_PANELS = 1, BLOCK_TILE = 5;
#elif defined(SP_NEON)
constexpr int STREAMED_TOKENS = 4, TILE_PANELS = 1, BLOCK_TILE = 4;
#else
constexpr int STREAMED_TOKENS = 2, TILE_PANELS = 1, BLOCK_TILE = 2;
#endif
constexpr int SPAN_INPUTS = 16;  // the blocks of 32 columns in a span

// The panels that a thread reads side by side, which keeps more requests for memory in flight. A panel's block of
// 256 columns is already several thousand bytes long, and with those, two streams are the fastest on Zen 3. A tile of
// two panels is two streams as well, which are the fastest on Zen 5.
constexpr int STREAMS = 4, STREAMS_OF_LONG_BLOCKS = 2;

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
    typedef uint16_t Pairs __attribute__((vector_size(16)));
    typedef uint64_t Words __attribute__((vector_size(16)));
    int sums[2][2];  // for each 16 values, of the first two and of the last two of every four
    for (int half = 0; half < 2; half++) {
        // With 128 added to each value, several sums can share a word without borrowing from each other.
        const Pairs bytes = read<Pairs>(block.values + 16 * half) ^ 0x8080;
        const Words pairs = (Words)((bytes & 0xFF) + (bytes >> 8));
        const uint64_t four = pairs[0] + pairs[1], two = four + (four >> 32);
        for (int i = 0; i < 2; i++) sums[half][i] = int(two >> 16 * i & 0xFFFF) - 8 * 128;
    }
    block.sum = block.scale * (sums[0][0] + sums[0][1] + sums[1][0] + sums[1][1]);
    for (int group = 0; group < centring.groups; group++) {
        auto start = [&](int i) -> uint32_t {
            return -centring.centre * (sums[group][i] + (centring.groups == 1 ? sums[1][i] : 0));
        };
        block.starts[group] = centring.dot ? start(0) + start(1) : (start(0) & 0xFFFF) | start(1) << 16;
    }
}

// The inputs of a product lie as [span, token, SPAN_INPUTS], so that the tiles of a span read them in order.
constexpr Index input_index(size_t block, Index token, Index n_tokens) {
    return (block / SPAN_INPUTS * n_tokens + token) * SPAN_INPUTS + block % SPAN_INPUTS;
}

// Round some of the `n_tokens` rows of `x`. A value that is not finite makes its scale NaN.
template <class T>
void round_inputs(const T* x, Range tokens, Index n_tokens, Index columns, Centring centring, InputBlock* blocks) {
    for (Index t = tokens.begin; t < tokens.end; t++)
        for (Index first = 0; first < columns; first += 32) {
            InputBlock& block = blocks[input_index(first / 32, t, n_tokens)];
            Vec values[32 / LANES];
            Ints magnitudes = {};  // as integers, which are ordered like the floats and put NaN above all
            UNROLL for (int v = 0; v < 32 / LANES; v++) {
                values[v] = load(x + t * columns + first + v * LANES);
                const Ints magnitude = (Ints)values[v] & INT32_MAX;
                magnitudes = magnitude > magnitudes ? magnitude : magnitudes;
            }
            const int32_t largest_bits = largest_lane(magnitudes);
            const float largest = read<float>(&largest_bits), inverse = largest > 1e-30f ? 127 / largest : 0;
            block.scale = largest / 127 + (largest - largest);
            // Adding 1.5 * 2^23 leaves the nearest integer in the low bits.
            Ints nearest[32 / LANES];
            UNROLL for (int v = 0; v < 32 / LANES; v++) nearest[v] = (Ints)(values[v] * inverse + 0x1.8p23f);
            UNROLL for (int i = 0; i < 32; i += 16) store_bytes(block.values + i, nearest + i / LANES);
            write_starts(block, centring);
        }
}

// How a format's groups are multiplied on this CPU. Formats that agree in this share the code for decoded spans.
template <int VECTORS_, bool HAS_SHIFT_, bool IS_SIGNED_, bool DOT_>
struct Method {
    static constexpr int VECTORS = VECTORS_, PER_INPUT = 8 / VECTORS;
    static constexpr bool HAS_SHIFT = HAS_SHIFT_, IS_SIGNED = IS_SIGNED_, DOT = DOT_;
};

template <class Blocks, bool DOT>
using MethodOf = Method<Blocks::VECTORS, Blocks::HAS_SHIFT, Blocks::CENTRE == 0 && !DOT, DOT>;

// A format's codes as the instructions take them.
template <class Blocks, bool DOT>
INLINE Bits codes_of(BlockRows rows, int group, int v) {
    return Blocks::codes(rows, group, v) ^ (centring_of<Blocks, DOT>().centre == 128 ? 0x80808080 : 0);
}

// Add one group of PANELS panels times TOKENS tokens to `sums` [TOKENS, PANELS * PANEL_ROWS]. `codes(r, v)` gives the
// group's codes in row vector `r`, and `scales(panel)` its scales.
//
// The integer totals of all rows and all tokens stay in registers, so that a vector of codes serves every token and
// a broadcast of four activations serves every row.
template <class How, int PANELS, int TOKENS, class Codes, class Scales>
INLINE void multiply_group(Codes&& codes, Scales&& scales, const InputBlock* x, int half, float* sums) {
    constexpr int ROWS = PANELS * ROW_VECTORS;
    asm volatile("" : "+r"(x));  // or the compiler works out every address ahead of the loop, and spills them
    Bits totals[TOKENS][ROWS];
    UNROLL for (int t = 0; t < TOKENS; t++) UNROLL for (int r = 0; r < ROWS; r++) totals[t][r] =
        How::IS_SIGNED ? Bits{} : broadcast(x[t * SPAN_INPUTS].starts + half);
    UNROLL for (int step = 0; step < How::VECTORS; step++) {
        const int v = step / 2 + step % 2 * How::VECTORS / 2;  // the two nibbles of a byte follow each other
        Bits weights[ROWS];
        UNROLL for (int r = 0; r < ROWS; r++) weights[r] = PANELS > 1 ? in_order(codes(r, v)) : codes(r, v);
        UNROLL for (int t = 0; t < TOKENS; t++) {
            const int8_t* values = x[t * SPAN_INPUTS].values + 16 * half + 4 * v;
            UNROLL for (int r = 0; r < ROWS; r++) totals[t][r] =
                How::IS_SIGNED ? add_signed_products(totals[t][r], weights[r], broadcast(values))
                : ROWS > 1     ? add_products<How::DOT>(totals[t][r], weights[r], broadcast(values))
                               : add_products_with<How::DOT>(totals[t][r], weights[r], values);
        }
    }
    UNROLL for (int t = 0; t < TOKENS; t++) {
        const Vec token_scale = splat(x[t * SPAN_INPUTS].scale), token_sum = splat(x[t * SPAN_INPUTS].sum);
        UNROLL for (int r = 0; r < ROWS; r++) {
            const GroupScales& group = scales(r / ROW_VECTORS);
            float* at = sums + (t * ROWS + r) * LANES;
            const Vec product = to_float(How::DOT || How::IS_SIGNED ? (Ints)totals[t][r] : add_halves(totals[t][r]));
            Vec total = load(at);
            accumulate(total, product, group.scale[r % ROW_VECTORS] * token_scale);
            if constexpr (How::HAS_SHIFT) accumulate(total, group.shift[r % ROW_VECTORS], token_sum);
            store(at, total);
        }
    }
}

// The scales of a panel's block. The products take the centre out of the codes, so the shifts must put it back.
template <class Blocks>
INLINE void decode_scales(const char* block, GroupScales* groups) {
    UNROLL for (int r = 0; r < ROW_VECTORS; r++) {
        Blocks::decode_scales({block, r * LANES}, r, groups);
        if constexpr (Blocks::HAS_SHIFT)
            UNROLL for (int g = 0; g < GROUPS_OF<Blocks>; g++) groups[g].shift[r] =
                fused(groups[g].scale[r], splat(Blocks::CENTRE), groups[g].shift[r]);
    }
}

// Call `body` with each group of a block. A constant group makes constant shifts, which matters where decoding is most
// of the work, so the loop is unrolled up to UNROLLED times.
template <class Blocks, int UNROLLED, class Body>
INLINE void for_each_group(Body&& body) {
    constexpr int AT_ONCE = std::min(GROUPS_OF<Blocks>, UNROLLED);
    _Pragma("GCC unroll 1") for (unsigned first = 0; first < GROUPS_OF<Blocks> / AT_ONCE; first++)
        UNROLL for (int i = 0; i < AT_ONCE; i++) body(first * AT_ONCE + i);
}

// The sums of a tile, held in registers for as long as this lives if HELD, and otherwise left where they are.
template <int VECTORS, bool HELD>
struct TileSums {
    float* memory;
    Vec held[VECTORS];

    INLINE explicit TileSums(float* memory) : memory(memory) {
        if constexpr (HELD)
            _Pragma("GCC unroll 16") for (int i = 0; i < VECTORS; i++) held[i] = load(memory + i * LANES);
    }
    INLINE ~TileSums() {
        if constexpr (HELD)
            _Pragma("GCC unroll 16") for (int i = 0; i < VECTORS; i++) store(memory + i * LANES, held[i]);
    }
    INLINE float* data() { return HELD ? (float*)held : memory; }
};

// The streams that are multiplied as one tile. With long blocks, the scales would not leave room in the registers.
template <class Blocks>
constexpr int STREAMS_IN_TILE = Blocks::COLUMNS == 32 ? TILE_PANELS : 1;

// The products of some panels, which lie `apart` bytes from each other. The sums are [tile, TOKENS, rows of a tile].
template <class Blocks, bool DOT, int TOKENS>
__attribute__((noinline)) void stream_panels(const char* first, Index apart, int n_panels, Index columns,
                                             const InputBlock* inputs, float* sums) {
    using How = MethodOf<Blocks, DOT>;
    constexpr int PANELS = STREAMS_IN_TILE<Blocks>;
    constexpr Index BLOCK_BYTES = PANEL_ROWS * Blocks::BYTES, GROUP_BYTES = BLOCK_BYTES / GROUPS_OF<Blocks>;
    constexpr Index AHEAD = BLOCK_BYTES + (STREAMS_TO_L1 || Blocks::COLUMNS > 32 ? LEAD : 2 * LEAD);
    if (PANELS > n_panels) apart = 0;  // the first panel stands in for a missing one
    if (PANELS > 1) n_panels = PANELS;
    std::fill_n(sums, n_panels * PANEL_ROWS * TOKENS, 0.0f);
    TileSums<TOKENS * PANELS * ROW_VECTORS, (PANELS > 1 && TOKENS <= BLOCK_TILE)> tile(sums);
    for (Index b = 0; b < columns / Blocks::COLUMNS; b++) {
        const InputBlock* x = inputs + input_index(b * (Blocks::COLUMNS / 32), 0, TOKENS);
        for (int p = 0; p < n_panels; p += PANELS) {
            const char* blocks[PANELS];
            GroupScales scales[PANELS][GROUPS_OF<Blocks>];
            UNROLL for (int i = 0; i < PANELS; i++) {
                blocks[i] = first + (p + i) * apart + b * BLOCK_BYTES;
                decode_scales<Blocks>(blocks[i], scales[i]);
            }
            for_each_group<Blocks, TOKENS == 1 ? 8 : 2>([&](int group) __attribute__((always_inline)) {
                UNROLL for (int i = 0; i < PANELS; i++) UNROLL for (Index line = 0; line < GROUP_BYTES; line += 64)
                    __builtin_prefetch(blocks[i] + group * GROUP_BYTES + AHEAD + line, 0, 3);
                auto codes = [&](int r, int v) {
                    return codes_of<Blocks, DOT>({blocks[r / ROW_VECTORS], r % ROW_VECTORS * LANES}, group, v);
                };
                multiply_group<How, PANELS, TOKENS>(
                    codes, [&](int i) -> auto& { return scales[i][group]; }, x + group / How::PER_INPUT,
                    group % How::PER_INPUT, tile.data() + p * TOKENS * PANEL_ROWS);
            });
        }
    }
}

// One group of a panel, with a byte for each code. A span lies as [group, panel].
template <int VECTORS>
struct DecodedGroup {
    Bits codes[VECTORS][ROW_VECTORS];
    GroupScales scales;
};

constexpr Index DECODED_FLOATS = 2 * SPAN_INPUTS * TILE_PANELS * sizeof(DecodedGroup<4>) / sizeof(float);

// Decode `columns` columns of one panel of a span.
template <class Blocks, bool DOT>
__attribute__((noinline)) void decode_span(const char* block, Index columns, int panel, void* span) {
    auto* groups = (DecodedGroup<Blocks::VECTORS>*)span + panel;
    for (Index b = 0; b < columns / Blocks::COLUMNS; b++, block += PANEL_ROWS * Blocks::BYTES) {
        GroupScales scales[GROUPS_OF<Blocks>];
        decode_scales<Blocks>(block, scales);
        for_each_group<Blocks, 2>([&](int group) __attribute__((always_inline)) {
            Bits codes[Blocks::VECTORS][ROW_VECTORS];  // all are read first, as a write might change the panel
            UNROLL for (int r = 0; r < ROW_VECTORS; r++) {
                UNROLL for (int v = 0; v < Blocks::VECTORS; v++) codes[v][r] =
                    codes_of<Blocks, DOT>({block, r * LANES}, group, v);
                UNROLL for (int v = 0; v < Blocks::VECTORS; v++) groups->codes[v][r] = codes[v][r];
                groups->scales.scale[r] = scales[group].scale[r];
                if constexpr (Blocks::HAS_SHIFT) groups->scales.shift[r] = scales[group].shift[r];
            }
            groups += TILE_PANELS;
        });
    }
}

// Add a decoded span times TOKENS tokens to `sums` [TOKENS, TILE_PANELS * PANEL_ROWS]. For each 32 columns, `pace`
// bytes from `next` on are prefetched.
template <class How, int TOKENS>
__attribute__((noinline)) void multiply_span(const void* span, Index columns, const InputBlock* x, float* sums,
                                             const char* next, Index pace) {
    const auto* groups = (const DecodedGroup<How::VECTORS>*)span;
    TileSums<TOKENS * TILE_PANELS * ROW_VECTORS, (TILE_PANELS > 1)> tile(sums);
    for (const InputBlock* end = x + columns / 32; x < end; x++, next += pace) {
        for (Index line = 0; line < pace; line += 64) __builtin_prefetch(next + line, 0, 3);
        _Pragma("GCC unroll 1") for (int half = 0; half < How::PER_INPUT; half++, groups += TILE_PANELS)
            multiply_group<How, TILE_PANELS, TOKENS>(
                [&](int r, int v) { return groups[r / ROW_VECTORS].codes[v][r % ROW_VECTORS]; },
                [&](int panel) -> auto& { return groups[panel].scales; }, x, half, tile.data());
    }
}

// Tokens, rounded for a matrix in a block format, and the code that multiplies them on this CPU. See matmul.h for the
// members.
class RoundedTokens {
public:
    Tiling tiles;

    RoundedTokens(float* memory, const Matrix& matrix, Index n_tokens)
        : tiles(Tiling::of(n_tokens, BLOCK_TILE)), inputs((InputBlock*)memory), columns(matrix.columns) {
        with_block_format(matrix.format, [&](auto format) {
            using Blocks = decltype(format);
            has_dot_instructions() ? choose<Blocks, MAY_HAVE_DOT>() : choose<Blocks, false>();
        });
    }

    Grain grain() const { return {stream ? together : TILE_PANELS, TILE_PANELS > 1 ? MOST_TOKENS : 72}; }

    template <class T>
    void prepare(const T* x, Range tokens, float*) const {
        round_inputs(x, tokens, tiles.tokens, columns, centring, inputs);
    }

    void multiply(const Product& product, Range panels, Range some_tiles, float* scratch) const {
        stream ? multiply_streamed(product, panels, scratch) : multiply_decoded(product, panels, some_tiles, scratch);
    }

private:
    InputBlock* inputs;
    Index columns, panel_bytes, streams, together;
    Centring centring;
    decltype(&stream_panels<Q4_0, false, 1>) stream = nullptr;
    decltype(&decode_span<Q4_0, false>) decode;
    decltype(&multiply_span<MethodOf<Q4_0, false>, 1>) multiply_tile[BLOCK_TILE];

    template <class Blocks, bool DOT>
    void choose() {
        panel_bytes = columns / Blocks::COLUMNS * Blocks::BYTES * PANEL_ROWS;
        together = STREAMS_IN_TILE<Blocks>;
        streams = together > 1 ? together : Blocks::COLUMNS > 32 ? STREAMS_OF_LONG_BLOCKS : STREAMS;
        centring = centring_of<Blocks, DOT>();
        decode = decode_span<Blocks, DOT>;
        constexpr int MOST_STREAMED = Blocks::IS_COMMON ? STREAMED_TOKENS : std::min(STREAMED_TOKENS, 4);
        if (tiles.tokens <= MOST_STREAMED)
            with_constant<MOST_STREAMED>(tiles.tokens,
                                         [&](auto n) { stream = stream_panels<Blocks, DOT, decltype(n)::value>; });
        for (int size = 1; size <= BLOCK_TILE; size++)
            with_constant<BLOCK_TILE>(size, [&](auto n) {
                multiply_tile[size - 1] = multiply_span<MethodOf<Blocks, DOT>, decltype(n)::value>;
            });
    }

    // The panels are read as one contiguous range for each stream.
    void multiply_streamed(const Product& product, Range panels, float* sums) const {
        const Index length = (panels.size() + streams - 1) / streams;
        for (Index first = panels.begin; first < panels.begin + length; first++) {
            const int n_panels = (panels.end - first + length - 1) / length;
            const char* data = (const char*)product.matrix.data + first * panel_bytes;
            stream(data, length * panel_bytes, n_panels, columns, inputs, sums);
            for (int p = 0; p < n_panels; p++)
                product.deliver(sums + (together > 1 ? p : p * tiles.tokens) * PANEL_ROWS, together * PANEL_ROWS,
                                {0, tiles.tokens}, (first + p * length) * PANEL_ROWS, PANEL_ROWS);
        }
    }

    // While some panels are multiplied, those after them are prefetched at an even pace.
    void multiply_decoded(const Product& product, Range panels, Range some_tiles, float* scratch) const {
        constexpr Index HEIGHT = TILE_PANELS * PANEL_ROWS;
        const Tiling part = tiles.part(some_tiles);
        const Range tokens{tiles.first(some_tiles.begin), tiles.first(some_tiles.end)};
        const Index n_steps = part.count * columns / 32, pace = (TILE_PANELS * panel_bytes + n_steps - 1) / n_steps;
        const Index span_bytes = panel_bytes * 32 * SPAN_INPUTS / columns;
        float *span = scratch, *sums = scratch + DECODED_FLOATS;
        for (Index first = panels.begin; first < panels.end; first += TILE_PANELS) {
            const Index n_panels = std::min<Index>(TILE_PANELS, panels.end - first);
            const char* data = (const char*)product.matrix.data + first * panel_bytes;
            const char* next = data + TILE_PANELS * panel_bytes;
            std::fill_n(sums, part.tokens * HEIGHT, 0.0f);
            for (Index k = 0; k < columns; k += 32 * SPAN_INPUTS, data += span_bytes) {
                const Index count = std::min<Index>(32 * SPAN_INPUTS, columns - k);
                for (int p = 0; p < TILE_PANELS; p++)  // the last panel stands in for missing ones
                    decode(data + std::min<Index>(p, n_panels - 1) * panel_bytes, count, p, span);
                const InputBlock* x = inputs + input_index(k / 32, tokens.begin, tiles.tokens);
                part.each([&](Index t, Index size) {
                    multiply_tile[size - 1](span, count, x + t * SPAN_INPUTS, sums + t * HEIGHT, next, pace);
                    next += pace * (count / 32);
                });
            }
            product.deliver(sums, HEIGHT, tokens, first * PANEL_ROWS, n_panels * PANEL_ROWS);
        }
    }
};

}  // namespace
