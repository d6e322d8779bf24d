// Grouped-query attention of packed chains and trees over an in-place cache.
//
// A tree node gets the bits that it would get alone at the end of its own path: its scores are moved into path
// order for the softmax, and the nodes that it does not see add exact zeros to its output.
#pragma once

#include "matmul.h"

namespace {

constexpr Index QUERY_ROWS = 24;  // query heads times tokens that share one read of the keys
// Keys that several tiles of rows share in L1. One tile waits for memory, and longer blocks make longer streams.
constexpr Index KEY_BLOCK = 96, LONG_BLOCK = 384;

// One token of a pass: its cache row, the slot it is written to, its place on its own path, and its parent token.
struct Token {
    int32_t row, slot, place, parent;
};

template <class T> struct Attention {
    T *keys, *values;  // [rows, kv_heads, capacity, size]
    const Token* tokens;
    const float* sinks;
    Index heads, kv_heads, capacity, size, window;
    float scale, softcap;

    Index group() const { return heads / kv_heads; }
    Index tile() const { return std::max<Index>(1, QUERY_ROWS / group()); }
    Index offset(Index row, Index head, Index slot) const { return ((row * kv_heads + head) * capacity + slot) * size; }
    Index oldest(const Token& token) const { return window ? std::max<Index>(0, token.place + 1 - window) : 0; }
    Index score_stride() const { return round_up(capacity, 32) + 48; }
    Index scratch() const { return (tile() * group() + 1) * (2 * round_up(size, STEP) + score_stride() + 1); }
};

// Replace scores by unnormalised weights and return their sum. Overwrites up to LANES values past `count`.
inline float softmax(float* scores, Index count, float scale, float softcap, const float* sink) {
    if (softcap) {
        store(scores + count, Vec{});
        for (Index j = 0; j < count; j += LANES)
            store(scores + j, hyperbolic_tangent(load(scores + j) * (scale / softcap)));
        scale = softcap;
    }
    store(scores + count, splat(-INFINITY));
    Vec peaks = splat(-INFINITY), total = {};
    for (Index j = 0; j < count; j += LANES) peaks = larger(peaks, load(scores + j));
    float peak = sink ? *sink : -INFINITY;
    for (int i = 0; i < LANES; i++) peak = std::max(peak, peaks[i] * scale);
    for (Index j = 0; j < count; j += LANES) {
        Vec weights = exponential(fused(load(scores + j), splat(scale), splat(-peak)));
        store(scores + j, weights);
        total += weights;
    }
    return sum(total) + (sink ? std::exp(*sink - peak) : 0.0f);
}

// Turn one query's scores over slots [from, to) into weights, zero where it may not look. Returns their sum.
template <class T>
float weigh(const Attention<T>& a, const Token* token, Index head, float* scores, Index from, Index to, float* spare) {
    const Index end = token->place + 1, start = a.oldest(*token);
    Index moved = end;
    for (const Token* t = token; t->slot != t->place; t = a.tokens + t->parent) spare[moved = t->place] = scores[t->slot];
    std::copy(spare + moved, spare + end, scores + moved);
    const float total = softmax(scores + start, end - start, a.scale, a.softcap, a.sinks ? a.sinks + head : nullptr);
    std::fill(scores + from, scores + start, 0.0f);
    std::copy(scores + moved, scores + end, spare + moved);
    std::fill(scores + moved, scores + to, 0.0f);
    for (const Token* t = token; t->slot != t->place && t->place >= start; t = a.tokens + t->parent)
        scores[t->slot] = spare[t->place];
    return total;
}

// out[row] += sum over keys of weights[row][key] * values[key], for STEPS steps of the head's width.
template <class T, int ROWS, int STEPS>
__attribute__((noinline)) void mix_tile(const T* values, Index value_stride, Index count, const float* weights,
                                        Index weight_stride, float* out, Index out_stride, Lookahead& ahead) {
    const char* next = ahead.next;
    const Index apart = ahead.apart, pace = ahead.pace;
    Vec total[ROWS][2 * STEPS];
    UNROLL for (int r = 0; r < ROWS; r++)
        UNROLL for (int v = 0; v < 2 * STEPS; v++) total[r][v] = load(out + r * out_stride + v * LANES);
    for (Index j = 0; j < count; j++, values += value_stride, next += pace) {
        __builtin_prefetch(next + (j & 3) * apart, 0, 2);
        Vec weight[ROWS];
        UNROLL for (int r = 0; r < ROWS; r++) weight[r] = splat(weights[r * weight_stride + j]);
        UNROLL for (int v = 0; v < 2 * STEPS; v++) {
            Vec value = load_half_at<ROWS == TILE>(values, v / 2 * STEP, v % 2);
            UNROLL for (int r = 0; r < ROWS; r++) accumulate(total[r][v], weight[r], value);
        }
    }
    UNROLL for (int r = 0; r < ROWS; r++)
        UNROLL for (int v = 0; v < 2 * STEPS; v++) store(out + r * out_stride + v * LANES, total[r][v]);
    ahead.next = next;
}

template <class T>
void mix_rows(const T* values, Index size, Index count, const float* weights, Index weight_stride, Index rows, float* out) {
    const Index width = round_up(size, STEP), whole = size / STEP * STEP;
    const Index sweeps = (rows + TILE - 1) / TILE * ((size + 2 * STEP - 1) / (2 * STEP));
    auto ahead = Lookahead::over(values + count * size, count * size * sizeof(T), sweeps * count);
    T padded[LONG_BLOCK * STEP];
    if (whole < size) {
        std::memset(padded, 0, count * STEP * sizeof(T));
        for (Index j = 0; j < count; j++) std::copy(values + j * size + whole, values + (j + 1) * size, padded + j * STEP);
        publish(padded);
    }
    for (Index row = 0; row < rows; row += TILE)
        with_constant<TILE>(rows - row, [&](auto constant) {
            constexpr int ROWS = decltype(constant)::value;
            const float* w = weights + row * weight_stride;
            float* to = out + row * width;
            Index d = 0;
            for (; d + 2 * STEP <= whole; d += 2 * STEP)
                mix_tile<T, ROWS, 2>(values + d, size, count, w, weight_stride, to + d, width, ahead);
            for (; d < size; d += STEP)
                mix_tile<T, ROWS, 1>(d < whole ? values + d : padded, d < whole ? size : STEP, count, w, weight_stride,
                                     to + d, width, ahead);
        });
}

// The heads of one group for `count` tokens of one cache row. `query` and `out` are [count, heads, size].
template <class T>
void attend_tile(const Attention<T>& a, const Token* tokens, Index count, Index kv_head, const T* query, T* out,
                 float* scratch) {
    const Index group = a.group(), rows = count * group, width = round_up(a.size, STEP), stride = a.score_stride();
    float *queries = scratch, *mixed = queries + rows * width, *scores = mixed + rows * width;
    float *spare = scores + rows * stride, *totals = spare + stride;
    auto head = [&](Index r) { return kv_head * group + r % group; };
    auto place = [&](Index r) { return (r / group * a.heads + head(r)) * a.size; };

    const Index to = tokens[count - 1].slot + 1;
    Index from = to;
    for (Index t = 0; t < count; t++) from = std::min(from, a.oldest(tokens[t]));
    const T *keys = a.keys + a.offset(tokens->row, kv_head, 0), *values = a.values + a.offset(tokens->row, kv_head, 0);

    const Tiles tiles(queries, rows, a.size, [&](Index r) { return query + place(r); });
    const Index block = tiles.count > 1 ? KEY_BLOCK : LONG_BLOCK;
    for (Index j = from; j < to; j += block) {
        const Index size = std::min(block, to - j);
        const T* next = j + block < to ? keys + (j + block) * a.size : values + from * a.size;
        auto ahead = Lookahead::over(next, size * a.size * sizeof(T), tiles.steps(size));
        tiles.multiply(Fours<T>::adjacent(keys + j * a.size, a.size, size), 0, a.size, scores + j, stride, ahead);
    }
    for (Index r = 0; r < rows; r++) totals[r] = weigh(a, tokens + r / group, head(r), scores + r * stride, from, to, spare);
    std::fill(mixed, mixed + rows * width, 0.0f);
    for (Index j = from; j < to; j += block)
        mix_rows(values + j * a.size, a.size, std::min(block, to - j), scores + j, stride, rows, mixed);
    for (Index r = 0; r < rows; r++)
        for (Index d = 0; d < a.size; d += STEP) {
            const float* at = mixed + r * width + d;
            T narrow[STEP];
            store_halves(narrow, load(at) / totals[r], load(at + LANES) / totals[r]);
            std::copy(narrow, narrow + std::min<Index>(STEP, a.size - d), out + place(r) + d);
        }
}

// Copy one token's keys and values, each [kv_heads, size], to its slot.
template <class T> void append(const Attention<T>& a, const Token& token, const T* key, const T* value) {
    for (Index h = 0; h < a.kv_heads; h++) {
        std::copy_n(key + h * a.size, a.size, a.keys + a.offset(token.row, h, token.slot));
        std::copy_n(value + h * a.size, a.size, a.values + a.offset(token.row, h, token.slot));
    }
}

// This member's share of the attention of `count` tokens from `first` on, whose keys are already in the cache.
template <class T>
void attend(const Member& member, const Attention<T>& a, Index first, Index count, const T* query, T* out) {
    const Token* tokens = a.tokens + first;
    for (Index start = 0, item = 0; start < count;) {
        Index run = 1;
        while (start + run < count && tokens[start + run].row == tokens[start].row) run++;
        // Equal tiles, as many as give every member the same share where the heads alone would not.
        Index tiles = (run + a.tile() - 1) / a.tile();
        while (tiles < run && tiles < member.size && tiles * a.kv_heads % member.size) tiles++;
        for (Index h = 0; h < a.kv_heads; h++)
            for (Index tile = 0; tile < tiles; tile++) {
                if ((item + tile * a.kv_heads + h) % member.size != member.rank) continue;
                const Index begin = start + run * tile / tiles, end = start + run * (tile + 1) / tiles;
                const Index at = begin * a.heads * a.size;
                attend_tile(a, tokens + begin, end - begin, h, query + at, out + at, member.scratch);
            }
        item += tiles * a.kv_heads;
        start += run;
    }
}

}  // namespace
