// GGUF's block formats, as they lie in memory after blocks.py has interleaved each 16 rows into a panel.
//
// A panel holds its rows' first blocks, then their second blocks, and so on. The fields keep their order within a
// block, but each 4-byte word, or shorter scale, is followed by the same word of the other 15 rows:
//
//     | d of rows 0..15 | bytes 0..3 of row 0 | bytes 0..3 of row 1 | ... row 15 | bytes 4..7 of row 0 | ...
//
// One vector then holds four consecutive weights of each of LANES rows. A lane stays with its row from the first
// product to the result, so no sum across lanes is ever needed.
#pragma once

#include "integers.h"
#include "matrix.h"

namespace {

constexpr uint32_t NIBBLES = 0x0F0F0F0F, FIFTH_BITS = 0x10101010, HIGH_PAIRS = 0x30303030;

// One block of LANES rows of a panel. Offsets are those of a single block in a GGUF file.
struct BlockRows {
    const char* block;
    int first_row;

    Bits word(int offset) const { return read<Bits>(block + PANEL_ROWS * offset + 4 * first_row); }
    Vec half(int offset) const { return load((const F16*)(block + PANEL_ROWS * offset) + first_row); }
    Bits byte(int offset) const { return (Bits)load_bytes(block + PANEL_ROWS * offset + first_row) & 0xFF; }
    Bits two_bytes(int offset) const {
        return (Bits)load((const BF16*)(block + PANEL_ROWS * offset) + first_row) >> 16;
    }

    // Codes 4 * v to 4 * v + 3 of 32 that lie in 16 bytes, with the first 16 in the low nibbles.
    Bits nibbles(int offset, int v) const { return word(offset + 4 * (v % 4)) >> (v / 4 * 4) & NIBBLES; }
};

constexpr int ROW_VECTORS = PANEL_ROWS / LANES;

// A group is 16 or 32 consecutive weights of a row that share these. A weight is scale * code + shift in a
// format that has shifts, and otherwise scale * (code - CENTRE).
struct GroupScales {
    Vec scale[ROW_VECTORS], shift[ROW_VECTORS];
};

// How a format's groups are multiplied. A group has 4 * VECTORS weights, and a CENTRE of 0 means signed codes.
template <int VECTORS_, int CENTRE_, bool HAS_SHIFT_>
struct GroupKind {
    static constexpr int VECTORS = VECTORS_, CENTRE = CENTRE_;
    static constexpr bool HAS_SHIFT = HAS_SHIFT_;
    static constexpr bool IS_COMMON = true;  // the others get code for fewer sizes of a pass, to shorten the build
};

INLINE Vec to_float(Ints v) { return __builtin_convertvector(v, Vec); }

// Each format says how many columns and bytes a block has. `codes` gives the codes 4 * v to 4 * v + 3 of a group, and
// `decode_scales` fills in row vector `r` of the scales of all the block's groups.

template <int BYTES_>
struct SmallBlock {
    static constexpr int COLUMNS = 32, BYTES = BYTES_;

    static INLINE void decode_scales(BlockRows rows, int r, GroupScales* groups) { groups->scale[r] = rows.half(0); }
};

struct Q8_0 : SmallBlock<34>, GroupKind<8, 0, false> {
    static INLINE Bits codes(BlockRows rows, int, int v) { return rows.word(2 + 4 * v); }
};

struct Q4_0 : SmallBlock<18>, GroupKind<8, 8, false> {
    static INLINE Bits codes(BlockRows rows, int, int v) { return rows.nibbles(2, v); }
};

// A word of fifth bits precedes the nibbles. It is transposed, so that bit v of its byte k belongs to weight 4 * v + k.
INLINE Bits five_bits(BlockRows rows, int offset, int v) {
    const Bits fifth = v < 4 ? rows.word(offset) << (4 - v) : rows.word(offset) >> (v - 4);
    return rows.nibbles(offset + 4, v) | (fifth & FIFTH_BITS);
}

struct Q5_0 : SmallBlock<22>, GroupKind<8, 16, false> {
    static INLINE Bits codes(BlockRows rows, int, int v) { return five_bits(rows, 2, v); }
};

// In Q4_1 and Q5_1, a weight is scale * code + minimum.
template <int BYTES_, int CENTRE>
struct SmallBlockWithMinimum : GroupKind<8, CENTRE, true> {
    static constexpr int COLUMNS = 32, BYTES = BYTES_;
    static constexpr bool IS_COMMON = false;

    static INLINE void decode_scales(BlockRows rows, int r, GroupScales* groups) {
        groups->scale[r] = rows.half(0);
        groups->shift[r] = rows.half(2);
    }
};

struct Q4_1 : SmallBlockWithMinimum<20, 8> {
    static INLINE Bits codes(BlockRows rows, int, int v) { return rows.nibbles(4, v); }
};

struct Q5_1 : SmallBlockWithMinimum<24, 16> {
    static INLINE Bits codes(BlockRows rows, int, int v) { return five_bits(rows, 4, v); }
};

// The nibbles are floats with two bits of exponent, and the scale is a power of two. Doubled, the floats are integers.
struct MXFP4 : GroupKind<8, 12, false> {
    static constexpr int COLUMNS = 32, BYTES = 17;
    static constexpr bool IS_COMMON = false;
    static constexpr int8_t CODES[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

    static INLINE Bits codes(BlockRows rows, int, int v) { return look_up_bytes(CODES, rows.nibbles(1, v)); }
    static INLINE void decode_scales(BlockRows rows, int r, GroupScales* groups) {
        groups->scale[r] = (Vec)(rows.byte(0) << 23) * 0.5f;
    }
};

// What the nibbles of IQ4_NL and IQ4_XS stand for.
constexpr int8_t IQ4_CODES[16] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};

struct IQ4_NL : SmallBlock<18>, GroupKind<8, 0, false> {
    static constexpr bool IS_COMMON = false;

    static INLINE Bits codes(BlockRows rows, int, int v) { return look_up_bytes(IQ4_CODES, rows.nibbles(2, v)); }
};

// Each group has a 6-bit scale around 32. Its high bits are in the two bytes at 2, and its low ones in the word at 4.
struct IQ4_XS : GroupKind<8, 0, false> {
    static constexpr int COLUMNS = 256, BYTES = 136;
    static constexpr bool IS_COMMON = false;

    static INLINE Bits codes(BlockRows rows, int group, int v) {
        return look_up_bytes(IQ4_CODES, rows.nibbles(8 + 16 * group, v));
    }

    static INLINE void decode_scales(BlockRows rows, int r, GroupScales* groups) {
        const Vec unit = rows.half(0);
        const Bits high = rows.two_bytes(2) << 4, low = rows.word(4);
        UNROLL for (int group = 0; group < 8; group++) groups[group].scale[r] =
            unit * to_float((Ints)((low >> 4 * group & 15) | (high >> 2 * group & 48)) - 32);
    }
};

// Q4_K and Q5_K give each group of 32 weights a 6-bit scale and a 6-bit minimum, packed into three words.
template <int BYTES_, int CENTRE>
struct BlockWithMinimums : GroupKind<8, CENTRE, true> {
    static constexpr int COLUMNS = 256, BYTES = BYTES_;

    static INLINE void decode_scales(BlockRows rows, int r, GroupScales* groups) {
        const Vec unit = rows.half(0), minimum_unit = -rows.half(2);
        const Bits scales[2] = {rows.word(4), (rows.word(12) & NIBBLES) | (rows.word(4) >> 2 & HIGH_PAIRS)};
        const Bits minimums[2] = {rows.word(8), (rows.word(12) >> 4 & NIBBLES) | (rows.word(8) >> 2 & HIGH_PAIRS)};
        UNROLL for (int group = 0; group < 8; group++) {
            auto field = [&](const Bits* words) { return to_float((Ints)(words[group / 4] >> (group % 4 * 8) & 63)); };
            groups[group].scale[r] = unit * field(scales);
            groups[group].shift[r] = minimum_unit * field(minimums);
        }
    }
};

struct Q4_K : BlockWithMinimums<144, 8> {
    static INLINE Bits codes(BlockRows rows, int group, int v) {
        return rows.word(16 + group / 2 * 32 + 4 * v) >> (group % 2 * 4) & NIBBLES;
    }
};

struct Q5_K : BlockWithMinimums<176, 16> {
    static INLINE Bits codes(BlockRows rows, int group, int v) {
        const Bits low = rows.word(48 + group / 2 * 32 + 4 * v) >> (group % 2 * 4) & NIBBLES;
        return low | (rows.word(16 + 4 * v) >> group << 4 & FIFTH_BITS);
    }
};

struct Q6_K : GroupKind<4, 32, false> {
    static constexpr int COLUMNS = 256, BYTES = 210;

    static INLINE Bits codes(BlockRows rows, int group, int v) {
        const int half = group / 8, quarter = group % 8 / 2, first = group % 2 * 16 + 4 * v;
        const Bits low = rows.word(64 * half + quarter % 2 * 32 + first) >> (quarter / 2 * 4) & NIBBLES;
        const Bits high = rows.word(128 + 32 * half + first);
        return low | ((quarter == 3 ? high >> 2 : high << (4 - 2 * quarter)) & HIGH_PAIRS);
    }

    static INLINE void decode_scales(BlockRows rows, int r, GroupScales* groups) {
        const Vec unit = rows.half(208);
        for (int word = 0; word < 4; word++) {
            const Bits bytes = rows.word(192 + 4 * word);
            UNROLL for (int i = 0; i < 4; i++) groups[4 * word + i].scale[r] =
                unit * to_float((Ints)(bytes << (24 - 8 * i)) >> 24);
        }
    }
};

// The third bits come first, then the low pairs of bits, and then a 6-bit scale around 32 for each group.
struct Q3_K : GroupKind<4, 4, false> {
    static constexpr int COLUMNS = 256, BYTES = 110;
    static constexpr bool IS_COMMON = false;

    static INLINE Bits codes(BlockRows rows, int group, int v) {
        const int eighth = group / 2, first = group % 2 * 16 + 4 * v;
        const Bits low = rows.word(32 + eighth / 4 * 32 + first) >> (eighth % 4 * 2) & 0x03030303;
        return low | (rows.word(first) >> eighth << 2 & 0x04040404);
    }

    static INLINE void decode_scales(BlockRows rows, int r, GroupScales* groups) {
        const Vec unit = rows.half(108);
        UNROLL for (int word = 0; word < 4; word++) {
            const Bits low = rows.word(96 + word % 2 * 4) >> (word / 2 * 4) & NIBBLES;
            const Bits bytes = low | (rows.word(104) >> 2 * word << 4 & HIGH_PAIRS);
            UNROLL for (int i = 0; i < 4; i++) groups[4 * word + i].scale[r] =
                unit * to_float((Ints)(bytes >> 8 * i & 63) - 32);
        }
    }
};

template <class Blocks>
constexpr int GROUPS_OF = Blocks::COLUMNS / (4 * Blocks::VECTORS);

// Call `body` with a value of the struct that describes a block format.
template <class Body>
void with_block_format(Format format, Body&& body) {
    int number = int(Format::Q8_0);
    auto choose = [&](auto... all) { ((number++ == int(format) ? body(all) : void()), ...); };
    choose(Q8_0{}, Q4_0{}, Q5_0{}, Q4_K{}, Q5_K{}, Q6_K{}, Q4_1{}, Q5_1{}, IQ4_NL{}, IQ4_XS{}, MXFP4{}, Q3_K{});
}

}  // namespace
