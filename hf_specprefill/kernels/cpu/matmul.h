// x @ weight.T on the model's own row-major weights, accumulated in fp32.
//
// An output is a sum over fixed spans of the inner dimension, each a dot product in fixed lanes. The number of
// tokens only decides how outputs are grouped, so a token's bits never depend on the other tokens.
#pragma once

#include "team.h"

namespace {

constexpr Index PANEL = 16;   // weight rows that stay in cache while every token passes over them
constexpr Index SPAN = 1024;  // the most inner elements of one dot product, so that a tile of tokens stays in L1
constexpr Index BLOCK = 72 / TILE * TILE;  // the most tokens that share one read of the weights

// The next block of weights, requested evenly over the steps that this one takes, so that memory and arithmetic overlap.
struct Lookahead {
    const char* next;
    Index apart, stride;  // `apart` is 0 for one stream; a few tokens outrun one stream and get four

    template <class T> static Lookahead after(const T* block, Index elements, Index tokens) {
        const Index tiles = (tokens + TILE - 1) / TILE, bytes = elements * sizeof(T), step = STEP * sizeof(T);
        if (4 * step < 64 * tiles) return {(const char*)block + bytes, 0, (4 * step + tiles - 1) / tiles};
        return {(const char*)block + bytes, bytes / 4, (step + tiles - 1) / tiles};
    }
};

template <class T> __attribute__((noinline)) void pad_ends(T (&to)[4][STEP], const T* const (&from)[4], Index count) {
    std::memset(to, 0, sizeof to);
    for (int r = 0; r < 4; r++) std::copy_n(from[r], count, to[r]);
}

// One step of the dot products of four weight rows with TOKENS widened rows of `x`.
template <class T, int TOKENS>
INLINE void dot_step(const T* w0, const T* w1, const T* w2, const T* w3, const float* x, Index x_stride, Index k,
                     Vec (&total)[TOKENS][4]) {
    const T* const rows[4] = {w0, w1, w2, w3};
    UNROLL for (int half = 0; half < 2; half++) {
        Vec tokens[TOKENS];
        UNROLL for (int t = 0; t < TOKENS; t++) tokens[t] = load(x + t * x_stride + k + half * LANES);
        UNROLL for (int r = 0; r < 4; r++) {
            const Vec w = load_half_at<TOKENS == TILE>(rows[r], k, half);
            UNROLL for (int t = 0; t < TOKENS; t++) accumulate(total[t][r], w, tokens[t]);
        }
    }
}

// out[token][row] (+)= x[token] . weight[row] for a tile of tokens. Up to three values past `rows` are overwritten.
template <class T, int TOKENS, int STREAMS>
__attribute__((noinline)) void dot_tile(const T* weight, Index weight_stride, Index rows, const float* x, Index x_stride,
                                        Index count, float* out, Index out_stride, bool add, Lookahead& ahead) {
    const char* next = ahead.next;
    const Index apart = ahead.apart, stride = ahead.stride, whole = count / STEP * STEP;
    for (Index row = 0; row < rows; row += 4) {
        const T *w0 = weight + row * weight_stride, *w1 = row + 1 < rows ? w0 + weight_stride : w0;
        const T *w2 = row + 2 < rows ? w1 + weight_stride : w0, *w3 = row + 3 < rows ? w2 + weight_stride : w0;
        Vec total[TOKENS][4];
        UNROLL for (int t = 0; t < TOKENS; t++) UNROLL for (int r = 0; r < 4; r++) total[t][r] = Vec{};
        if (__builtin_expect(whole < count, 0)) {
            T padded[4][STEP];
            pad_ends(padded, {w0 + whole, w1 + whole, w2 + whole, w3 + whole}, count - whole);
            publish(padded);
            dot_step(padded[0], padded[1], padded[2], padded[3], x + whole, x_stride, 0, total);
        }
        for (Index k = 0; k < whole; k += STEP, next += stride) {
            UNROLL for (int s = 0; s < STREAMS; s++) __builtin_prefetch(next + s * apart, 0, 2);
            dot_step(w0, w1, w2, w3, x, x_stride, k, total);
        }
        UNROLL for (int t = 0; t < TOKENS; t++) {
            float* to = out + t * out_stride + row;
            const Quad sums = sum4(total[t][0], total[t][1], total[t][2], total[t][3]);
            write(to, add ? read<Quad>(to) + sums : sums);
        }
    }
    ahead.next = next;
}

template <class T>
void dot_rows(const T* weight, Index weight_stride, Index rows, const float* x, Index x_stride, Index tokens,
              Index count, float* out, Index out_stride, bool add, Lookahead& ahead) {
    for (Index first = 0, tiles = (tokens + TILE - 1) / TILE; tiles > 0; tiles--) {
        const Index size = (tokens - first + tiles - 1) / tiles;  // even tiles: a lone token wastes most of a tile
        with_constant<TILE>(size, [&](auto constant) {
            constexpr int TOKENS = decltype(constant)::value;
            (ahead.apart ? dot_tile<T, TOKENS, 4> : dot_tile<T, TOKENS, 1>)(
                weight, weight_stride, rows, x + first * x_stride, x_stride, count, out + first * out_stride,
                out_stride, add, ahead);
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
// Up to BLOCK tokens, layers of one shape are shared out in the same way.
template <class T, class Finish>
void matmul(const Member& member, const Linear<T>& layer, const T* x, Index tokens, Finish&& finish) {
    const Index inner = layer.inner, stride = widened_stride(inner);
    const Index blocks = (tokens + BLOCK - 1) / BLOCK, panels = (layer.outputs + PANEL - 1) / PANEL;
    const Index block = round_up((tokens + blocks - 1) / blocks, TILE);
    const Index spans = (inner + SPAN - 1) / SPAN, span = round_up((inner + spans - 1) / spans, 32);
    float sums[BLOCK * PANEL] = {};
    Index held = -1;
    auto compute = [&](Index item) {
        const Index first = item / panels * block, size = std::min(block, tokens - first);
        const Index output = item % panels * PANEL, rows = std::min(PANEL, layer.outputs - output);
        if (size <= 0) return;
        if (held != first) {
            for (Index t = 0; t < size; t++) widen(member.scratch + t * stride, x + (first + t) * inner, inner);
            held = first;
        }
        const T* panel = layer.weight + output * inner;
        Lookahead ahead = Lookahead::after(panel, PANEL * inner, size);
        for (Index k = 0; k < inner; k += span)
            dot_rows(panel + k, inner, rows, member.scratch + k, stride, size, std::min(span, inner - k), sums, PANEL,
                     k > 0, ahead);
        for (Index r = 0; r < rows; r += LANES) {
            const Vec bias = layer.bias ? load(layer.bias + output + r, rows - r) : Vec{};
            for (Index t = 0; t < size; t++) finish(first + t, output + r, load(sums + t * PANEL + r) + bias, rows - r);
        }
    };
    if (blocks == 1) {
        for (Index item = member.begin(panels); item < member.end(panels); item++) compute(item);
        return;
    }
    // A prefill takes long enough for one core to fall behind another.
    const Index share = std::clamp<Index>(blocks * panels / (12 * member.size), 1, panels);
#pragma omp for schedule(dynamic, share) nowait
    for (Index item = 0; item < blocks * panels; item++) compute(item);
}

template <class T> void linear(const Member& member, const Linear<T>& layer, const T* x, Index tokens, T* out) {
    matmul(member, layer, x, tokens, [&](Index token, Index output, Vec values, Index count) {
        store(out + token * layer.outputs + output, values, count);
    });
}

}  // namespace
