// GGUF's block formats, as they lie in memory after blocks.py has interleaved each 16 rows into a panel.
//
// A panel holds its rows' first blocks, then their second blocks, and so on. The fields keep their order within a
// block, but each 4-byte word, or 2-byte scale, is followed by the same word of the other 15 rows:
//
//     | d of rows 0..15 | bytes 0..3 of row 0 | bytes 0..3 of row 1 | ... row 15 | bytes 4..7 of row 0 | ...
//
// One vector then holds four consecutive weights of each of LANES rows. A lane stays with its row from the first
// product to the result, so no sum across lanes is ever needed.
#pragma once

#include "integers.h"
#include "matrix.h"

namespace {

// One block of LANES rows of a panel. Offsets are those of a single block in a GGUF file.
struct BlockRows {
    const char* block;
    int first_row;

    Bits word(int offset) const { return read<Bits>(block + PANEL_ROWS * offset + 4 * first_row); }
    Vec half(int offset) const { return load((const F16*)(block + PANEL_ROWS * offset) + first_row); }
};

constexpr int ROW_VECTORS = PANEL_ROWS / LANES;

// A group is 16 or 32 consecutive weights of a row that share these: weight = scale * (code - CENTRE) + shift.
struct GroupScales {
    Vec scale[ROW_VECTORS], shift[ROW_VECTORS];
};

// How a format's groups are multiplied. A group has 4 * VECTORS weights, and a CENTRE of 0 means signed codes.
template <int VECTORS_, int CENTRE_, bool HAS_SHIFT_>
struct GroupKind {
    static constexpr int VECTORS = VECTORS_, CENTRE = CENTRE_;
    static constexpr bool HAS_SHIFT = HAS_SHIFT_;
};

constexpr uint32_t NIBBLES = 0x0F0F0F0F, FIFTH_BITS = 0x10101010, HIGH_PAIRS = 0x30303030;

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
    static INLINE Bits codes(BlockRows rows, int, int v) { return rows.word(2 + 4 * (v % 4)) >> (v / 4 * 4) & NIBBLES; }
};

// The word of fifth bits is transposed, so that bit v of its byte k belongs to weight 4 * v + k.
struct Q5_0 : SmallBlock<22>, GroupKind<8, 16, false> {
    static INLINE Bits codes(BlockRows rows, int, int v) {
        const Bits fifth = (v < 4 ? rows.word(2) << (4 - v) : rows.word(2) >> (v - 4)) & FIFTH_BITS;
        return (rows.word(6 + 4 * (v % 4)) >> (v / 4 * 4) & NIBBLES) | fifth;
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
            const Vec scale = groups[group].scale[r] = unit * field(scales);
            groups[group].shift[r] = fused(scale, splat(CENTRE), minimum_unit * field(minimums));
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

// Call `body` with a value of the struct that describes a block format.
template <class Body>
void with_block_format(Format format, Body&& body) {
    switch (format) {
        case Format::Q8_0:
            return body(Q8_0{});
        case Format::Q4_0:
            return body(Q4_0{});
        case Format::Q5_0:
            return body(Q5_0{});
        case Format::Q4_K:
            return body(Q4_K{});
        case Format::Q5_K:
            return body(Q5_K{});
        default:
            return body(Q6_K{});
    }
}

}  // namespace
