// x @ weight.T on the model's own row-major weights, accumulated in fp32.
//
// An output is a sum over fixed spans of the inner dimension, each a dot product in fixed lanes. The number of
// tokens only decides how outputs are grouped, so a token's bits never depend on the other tokens.
#pragma once

#include "team.h"

namespace {

constexpr Index PANEL = 16;   // weight rows that stay in cache while every token passes over them
constexpr Index SPAN = 1024;  // the most inner elements of one dot product, so that a tile of tokens stays in L1
constexpr Index BLOCK = 72;   // the most tokens that share one read of the weights

// Memory to request while computing: four streams, since several reach a higher bandwidth than one.
struct Lookahead {
    const char* next = nullptr;
    Index apart = 0, stride = 0;
};

// Dot products of four rows of `weight` with TOKENS widened rows of `x`.
template <class T, int TOKENS, bool PREFETCH>
INLINE void dot_tile(const T* const (&weight)[4], const float* x, Index x_stride, Index count, Quad (&out)[TOKENS],
                     Lookahead& ahead) {
    Vec total[TOKENS][4] = {};
    auto step = [&](const T* w0, const T* w1, const T* w2, const T* w3, const float* at) __attribute__((always_inline)) {
        const T* rows[4] = {w0, w1, w2, w3};
        UNROLL for (int half = 0; half < 2; half++) {
            Vec tokens[TOKENS];
            UNROLL for (int t = 0; t < TOKENS; t++) tokens[t] = load(at + t * x_stride + half * LANES);
            UNROLL for (int r = 0; r < 4; r++) {
                Vec w = load_half(rows[r], half);
                UNROLL for (int t = 0; t < TOKENS; t++) total[t][r] = fused(w, tokens[t], total[t][r]);
            }
            asm volatile("" ::: "memory");  // reload for the second half: keeping the words would spill accumulators
        }
    };
    Index k = 0;
    const char* next = ahead.next;
    const Index apart = ahead.apart, stride = ahead.stride;
    for (; k + STEP <= count; k += STEP) {
        if constexpr (PREFETCH) {
            UNROLL for (int s = 0; s < 4; s++) __builtin_prefetch(next + s * apart, 0, 2);
            next += stride;
        }
        step(weight[0] + k, weight[1] + k, weight[2] + k, weight[3] + k, x + k);
    }
    ahead.next = next;
    if (__builtin_expect(k < count, 0)) {
        T padded[4][STEP] = {};
        for (int r = 0; r < 4; r++)
            for (Index i = 0; i < count - k; i++) padded[r][i] = weight[r][k + i];
        step(padded[0], padded[1], padded[2], padded[3], x + k);
    }
    UNROLL for (int t = 0; t < TOKENS; t++) out[t] = sum4(total[t][0], total[t][1], total[t][2], total[t][3]);
}

// out[token][row] (+)= x[token] . weight[row]. Up to three values past `rows` are overwritten.
template <class T, bool PREFETCH>
void dot_rows(const T* weight, Index weight_stride, Index rows, const float* x, Index x_stride, Index tokens,
              Index count, float* out, Index out_stride, bool add, Lookahead& ahead) {
    for (Index first = 0, tiles = (tokens + TILE - 1) / TILE; tiles > 0; tiles--) {
        const Index size = (tokens - first + tiles - 1) / tiles;  // even tiles: a lone token wastes most of a tile
        with_constant<TILE>(size, [&](auto constant) {
            constexpr int TOKENS = decltype(constant)::value;
            for (Index row = 0; row < rows; row += 4) {
                auto at = [&](Index r) { return weight + std::min(row + r, rows - 1) * weight_stride; };
                const T* const four[4] = {at(0), at(1), at(2), at(3)};
                Quad sums[TOKENS];
                dot_tile<T, TOKENS, PREFETCH>(four, x + first * x_stride, x_stride, count, sums, ahead);
                UNROLL for (int t = 0; t < TOKENS; t++) {
                    float* to = out + (first + t) * out_stride + row;
                    write(to, add ? read<Quad>(to) + sums[t] : sums[t]);
                }
            }
        });
        first += size;
    }
}

// The odd stride keeps the rows of a tile in different cache sets.
constexpr Index widened_stride(Index inner) { return round_up(inner, STEP) + 16; }
constexpr Index matmul_scratch(Index inner) { return BLOCK * widened_stride(inner); }

template <class T> struct Linear {
    const T *weight, *bias;
    Index outputs, inner;
};

// This member's share of a linear layer. `finish(token, output, values, count)` receives each vector of results.
// Layers of one shape are shared out in the same way.
template <class T, class Finish>
void matmul(const Member& member, const Linear<T>& layer, const T* x, Index tokens, Finish&& finish) {
    const Index inner = layer.inner, stride = widened_stride(inner);
    const Index blocks = (tokens + BLOCK - 1) / BLOCK, panels = (layer.outputs + PANEL - 1) / PANEL;
    const Index block = round_up((tokens + blocks - 1) / blocks, TILE);
    const Index spans = (inner + SPAN - 1) / SPAN, span = round_up((inner + spans - 1) / spans, 32);
    const Index panel_bytes = PANEL * inner * sizeof(T);
    float sums[BLOCK * PANEL] = {};
    for (Index item = member.begin(blocks * panels), held = -1; item < member.end(blocks * panels); item++) {
        const Index first = item / panels * block, size = std::min(block, tokens - first);
        const Index output = item % panels * PANEL, rows = std::min(PANEL, layer.outputs - output);
        if (size <= 0) break;
        if (held != first) {
            for (Index t = 0; t < size; t++) widen(member.scratch + t * stride, x + (first + t) * inner, inner);
            held = first;
        }
        const T* panel = layer.weight + output * inner;
        // The next panel arrives evenly over the steps that this one takes, so that memory and arithmetic overlap.
        const Index tiles = (size + TILE - 1) / TILE;
        Lookahead ahead{(const char*)panel + panel_bytes, panel_bytes / 4, Index(STEP * sizeof(T) + tiles - 1) / tiles};
        for (Index k = 0; k < inner; k += span)
            dot_rows<T, true>(panel + k, inner, rows, member.scratch + k, stride, size, std::min(span, inner - k), sums,
                              PANEL, k > 0, ahead);
        for (Index r = 0; r < rows; r += LANES) {
            const Vec bias = layer.bias ? load(layer.bias + output + r, rows - r) : Vec{};
            for (Index t = 0; t < size; t++) finish(first + t, output + r, load(sums + t * PANEL + r) + bias, rows - r);
        }
    }
}

template <class T> void linear(const Member& member, const Linear<T>& layer, const T* x, Index tokens, T* out) {
    matmul(member, layer, x, tokens, [&](Index token, Index output, Vec values, Index count) {
        store(out + token * layer.outputs + output, values, count);
    });
}

}  // namespace
