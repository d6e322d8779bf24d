// Grouped-query attention of packed chains and trees over an in-place cache.
//
// A tree node gets the bits that it would get alone at the end of its own path: its scores are moved into path
// order for the softmax, and the nodes that it does not see add exact zeros to its output.
#pragma once

#include "matmul.h"

namespace {

constexpr Index QUERY_ROWS = 24;  // query heads times tokens that share one read of the keys
// Several tiles of queries share a block of keys in the L1 cache. A single tile is limited by memory bandwidth instead,
// and takes longer blocks, which make longer streams.
constexpr Index KEY_BLOCK = 96, LONG_BLOCK = 384;

// One token of a pass. It is written to `index` in the cache of its segment. `path_index` is where it would be written
// if the nodes that are not its ancestors were absent, and `parent` counts among the tokens of the pass.
struct Token {
    int32_t segment, index, path_index, parent;
};

// One sequence's keys and values in one layer, each [n_kv_heads, capacity, head_dim].
struct Cache {
    void *keys, *values;
    Index capacity;
};

// How one layer attends. `window` and `softcap` are 0 where the layer has none, and `sinks` may be null.
struct AttentionRule {
    Index n_heads, n_kv_heads, head_dim, window;
    bool is_chunked;  // the window does not slide, but starts anew at each multiple of its length
    float scale, softcap;
    const float* sinks;
};

// One layer's attention in one pass.
struct Attention : AttentionRule {
    const Token* tokens;
    const Cache* caches;          // one for each segment
    Index max_length, max_count;  // of any segment: its length with the new tokens, and the number of those

    Index group() const { return n_heads / n_kv_heads; }
    Index tile() const { return std::clamp<Index>(QUERY_ROWS / group(), 1, max_count); }
    Index oldest(const Token& token) const {
        if (is_chunked) return token.path_index / window * window;
        return window ? std::max<Index>(0, token.path_index + 1 - window) : 0;
    }
    Index score_stride() const { return round_up(max_length, 32) + 48; }
    Index scratch() const { return (tile() * group() + 1) * (2 * round_up(head_dim, STEP) + score_stride() + 1); }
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

// Turn one query's scores over the cache indices [from, to) into weights, zero where it may not look. Returns their
// sum.
inline float weigh(const Attention& a, const Token* token, Index head, float* scores, Index from, Index to,
                   float* spare) {
    const Index end = token->path_index + 1, start = a.oldest(*token);
    Index moved = end;
    for (const Token* t = token; t->index != t->path_index; t = a.tokens + t->parent) {
        moved = t->path_index;
        spare[moved] = scores[t->index];
    }
    std::copy(spare + moved, spare + end, scores + moved);
    const float total = softmax(scores + start, end - start, a.scale, a.softcap, a.sinks ? a.sinks + head : nullptr);
    std::fill(scores + from, scores + start, 0.0f);
    std::copy(scores + moved, scores + end, spare + moved);
    std::fill(scores + moved, scores + to, 0.0f);
    for (const Token* t = token; t->index != t->path_index && t->path_index >= start; t = a.tokens + t->parent)
        scores[t->index] = spare[t->path_index];
    return total;
}

// out[row] += sum over keys of weights[row][key] * values[key], for STEPS steps of the head's width.
template <class T, int ROWS, int STEPS>
__attribute__((noinline)) void mix_tile(const T* values, Index value_stride, Index count, const float* weights,
                                        Index weight_stride, float* out, Index out_stride, Prefetcher& prefetcher) {
    const char* next = prefetcher.next;
    const Index apart = prefetcher.apart, pace = prefetcher.pace;
    Vec total[ROWS][2 * STEPS];
    UNROLL for (int r = 0; r < ROWS; r++) UNROLL for (int v = 0; v < 2 * STEPS; v++) total[r][v] =
        load(out + r * out_stride + v * LANES);
    for (Index j = 0; j < count; j++, values += value_stride, next += pace) {
        __builtin_prefetch(next + (j & 3) * apart, 0, 2);
        Vec weight[ROWS];
        UNROLL for (int r = 0; r < ROWS; r++) weight[r] = splat(weights[r * weight_stride + j]);
        UNROLL for (int v = 0; v < 2 * STEPS; v++) {
            Vec value = load_half_at<ROWS == TILE>(values, v / 2 * STEP, v % 2);
            UNROLL for (int r = 0; r < ROWS; r++) accumulate(total[r][v], weight[r], value);
        }
    }
    UNROLL for (int r = 0; r < ROWS; r++) UNROLL for (int v = 0; v < 2 * STEPS; v++)
        store(out + r * out_stride + v * LANES, total[r][v]);
    prefetcher.next = next;
}

template <class T>
void mix_rows(const T* values, Index head_dim, Index count, const float* weights, Index weight_stride, Index rows,
              float* out) {
    const Index width = round_up(head_dim, STEP), whole = head_dim / STEP * STEP;
    const Index sweeps = (rows + TILE - 1) / TILE * ((head_dim + 2 * STEP - 1) / (2 * STEP));
    auto prefetcher = Prefetcher::over(values + count * head_dim, count * head_dim * sizeof(T), sweeps * count);
    T padded[LONG_BLOCK * STEP];
    if (whole < head_dim) {
        std::memset(padded, 0, count * STEP * sizeof(T));
        for (Index j = 0; j < count; j++)
            std::copy(values + j * head_dim + whole, values + (j + 1) * head_dim, padded + j * STEP);
        publish(padded);
    }
    for (Index row = 0; row < rows; row += TILE)
        with_constant<TILE>(rows - row, [&](auto constant) {
            constexpr int ROWS = decltype(constant)::value;
            const float* w = weights + row * weight_stride;
            float* to = out + row * width;
            Index d = 0;
            for (; d + 2 * STEP <= whole; d += 2 * STEP)
                mix_tile<T, ROWS, 2>(values + d, head_dim, count, w, weight_stride, to + d, width, prefetcher);
            for (; d < head_dim; d += STEP)
                mix_tile<T, ROWS, 1>(d < whole ? values + d : padded, d < whole ? head_dim : STEP, count, w,
                                     weight_stride, to + d, width, prefetcher);
        });
}

// The heads of one group for `count` tokens of one segment. `query` and `out` are [count, n_heads, head_dim].
template <class T>
void attend_tile(const Attention& a, const Token* tokens, Index count, Index kv_head, const T* query, T* out,
                 float* scratch) {
    const Index group = a.group(), rows = count * group, width = round_up(a.head_dim, STEP), stride = a.score_stride();
    float *queries = scratch, *mixed = queries + rows * width, *scores = mixed + rows * width;
    float *spare = scores + rows * stride, *totals = spare + stride;
    auto head = [&](Index r) { return kv_head * group + r % group; };
    auto offset = [&](Index r) { return (r / group * a.n_heads + head(r)) * a.head_dim; };

    const Index to = tokens[count - 1].index + 1;
    Index from = to;
    for (Index t = 0; t < count; t++) from = std::min(from, a.oldest(tokens[t]));
    const Cache& cache = a.caches[tokens->segment];
    const Index head_offset = kv_head * cache.capacity * a.head_dim;
    const T *keys = (const T*)cache.keys + head_offset, *values = (const T*)cache.values + head_offset;

    const Tiles tiles(queries, rows, a.head_dim, [&](Index r) { return query + offset(r); });
    const Index block = tiles.count > 1 ? KEY_BLOCK : LONG_BLOCK;
    for (Index j = from; j < to; j += block) {
        const Index size = std::min(block, to - j);
        const T* next = j + block < to ? keys + (j + block) * a.head_dim : values + from * a.head_dim;
        auto prefetcher = Prefetcher::over(next, size * a.head_dim * sizeof(T), tiles.steps(size));
        tiles.multiply(RowGroups<T>::adjacent(keys + j * a.head_dim, a.head_dim, size), 0, a.head_dim, scores + j,
                       stride, prefetcher);
    }
    for (Index r = 0; r < rows; r++)
        totals[r] = weigh(a, tokens + r / group, head(r), scores + r * stride, from, to, spare);
    std::fill(mixed, mixed + rows * width, 0.0f);
    for (Index j = from; j < to; j += block)
        mix_rows(values + j * a.head_dim, a.head_dim, std::min(block, to - j), scores + j, stride, rows, mixed);
    for (Index r = 0; r < rows; r++)
        for (Index d = 0; d < a.head_dim; d += STEP) {
            const float* at = mixed + r * width + d;
            T narrow[STEP];
            store_halves(narrow, load(at) / totals[r], load(at + LANES) / totals[r]);
            std::copy(narrow, narrow + std::min<Index>(STEP, a.head_dim - d), out + offset(r) + d);
        }
}

// Copy one token's keys and values, each [n_kv_heads, head_dim], into a cache of type `C`.
template <class C, class T>
void append(const Attention& a, const Token& token, const T* key, const T* value) {
    const Cache& cache = a.caches[token.segment];
    for (Index h = 0; h < a.n_kv_heads; h++) {
        const Index offset = (h * cache.capacity + token.index) * a.head_dim;
        convert(key + h * a.head_dim, a.head_dim, (C*)cache.keys + offset);
        convert(value + h * a.head_dim, a.head_dim, (C*)cache.values + offset);
    }
}

// This thread's share of the attention of `count` tokens from `first` on, whose keys are already in the cache.
template <class T>
void attend(const Thread& thread, const Attention& a, Index first, Index count, const T* query, T* out) {
    const Token* tokens = a.tokens + first;
    for (Index start = 0, item = 0; start < count;) {
        Index run = 1;
        while (start + run < count && tokens[start + run].segment == tokens[start].segment) run++;
        // Where the heads alone cannot be shared evenly among the threads, the tokens are cut into more tiles.
        Index tiles = (run + a.tile() - 1) / a.tile();
        while (tiles < run && tiles < thread.n_threads && tiles * a.n_kv_heads % thread.n_threads) tiles++;
        for (Index h = 0; h < a.n_kv_heads; h++)
            for (Index tile = 0; tile < tiles; tile++) {
                if ((item + tile * a.n_kv_heads + h) % thread.n_threads != thread.rank) continue;
                const Index begin = start + run * tile / tiles, end = start + run * (tile + 1) / tiles;
                const Index at = begin * a.n_heads * a.head_dim;
                attend_tile(a, tokens + begin, end - begin, h, query + at, out + at, thread.scratch);
            }
        item += tiles * a.n_kv_heads;
        start += run;
    }
}

}  // namespace
