// Short convolutions and linear recurrences over packed chains and trees.
//
// Every token takes one step from its parent's state, with the arithmetic of plain decoding, so its bits do not depend
// on the rest of the pass. kernels/recurrence.py has the equations. A `Memory` is its `RecurrentBuffers`.
#pragma once

#include "attention.h"
#include "elementwise.h"

namespace {

// The tokens of one sequence among those of a pass. The first `n_certain` form a chain that will be committed.
struct Segment {
    Index first, count, n_certain;
};

// One sequence's tensors for one convolution or recurrence. `record` is null if all its tokens are certain.
struct Memory {
    const void* committed;
    void *next, *record;
};

// The part of a segment that lies in a chunk: certain tokens from `begin` to `certain_end`, and others up to `end`.
struct Piece {
    Index begin, certain_end, end;
    Memory memory;
};

// Consecutive tokens of a pass that go through a layer together. A chunk starts with a certain token, so a tree is
// never divided. Activations are indexed from the start of the chunk.
struct Chunk {
    const Token* tokens;  // of the whole pass
    const Segment* segments;
    Index first, count;

    Index parent(Index t) const { return tokens[first + t].parent - first; }

    template <class Body>
    void for_each_piece(const Memory* memories, Body&& body) const {
        for (Index s = tokens[first].segment; s <= tokens[first + count - 1].segment; s++) {
            const Index start = segments[s].first - first, end = std::min(count, start + segments[s].count);
            Memory memory = memories[s];
            if (start < 0) memory.committed = memory.next;  // which the previous chunk has left there
            body(Piece{std::max<Index>(start, 0), std::min(end, start + segments[s].n_certain), end, memory});
        }
    }
};

// ---- Convolution

// A depthwise causal convolution with weights [channels, width].
struct Convolution {
    static constexpr Index MAX_WIDTH = 16;

    const void *weight, *bias;
    Index channels, width;
    bool has_silu;

    Index scratch() const { return width * round_up(channels, 32); }
};

// This thread's channels of `out` [tokens, channels]. The rows of `x` lie `stride` values apart.
template <class T>
void convolve(const Thread& thread, const Convolution& conv, const Chunk& chunk, const Memory* memories, const T* x,
              Index stride, T* out) {
    const Index channels = conv.channels, width = conv.width, shares = (channels + 31) / 32;
    const Index first = thread.begin(shares) * 32, size = std::min(channels, thread.end(shares) * 32) - first;
    if (size <= 0) return;
    float* weights = thread.scratch;  // [width, size]
    for (Index i = 0; i < size * width; i += LANES) {
        const Index left = std::min<Index>(LANES, size * width - i);
        const Vec values = load((const T*)conv.weight + first * width + i, left);
        for (Index lane = 0, channel = i / width, tap = i % width; lane < left; lane++) {
            weights[tap * size + channel] = values[lane];
            if (++tap == width) tap = 0, channel++;
        }
    }
    chunk.for_each_piece(memories, [&](const Piece& piece) {
        const T* taps[Convolution::MAX_WIDTH];  // the inputs of a token and its ancestors, oldest first
        auto find_taps = [&](Index t) {
            Index tap = width - 1, row = width - 1;
            for (; tap >= 0 && t >= piece.begin; t = chunk.parent(t)) taps[tap--] = x + t * stride + first;
            while (tap >= 0) taps[tap--] = (const T*)piece.memory.committed + row-- * channels + first;
        };
        for (Index t = piece.begin; t < piece.end; t++) {
            find_taps(t);
            for (Index i = 0; i < size; i += LANES) {
                Vec total = conv.bias ? load((const T*)conv.bias + first + i, size - i) : Vec{};
                for (Index tap = 0; tap < width; tap++)
                    total = fused(load(weights + tap * size + i, size - i), load(taps[tap] + i, size - i), total);
                store(out + t * channels + first + i, conv.has_silu ? silu(rounded<T>(total)) : total, size - i);
            }
            if (t >= piece.certain_end)
                std::copy_n(taps[width - 1], size,
                            (T*)piece.memory.record + (t - piece.certain_end) * channels + first);
        }
        find_taps(piece.certain_end - 1);  // where this works in place, each row comes from a later one
        for (Index tap = 0; tap < width; tap++)
            std::copy_n(taps[tap], size, (T*)piece.memory.next + tap * channels + first);
    });
}

// ---- Recurrence
//
// The columns of a head's state [key_dim, value_dim] never meet, so the state is cut into strips of STRIP columns. A
// strip stays in the L1 cache while all the tokens pass over it, and a tree keeps one strip for each node.

constexpr Index STRIP_VECTORS = 4, STRIP = STRIP_VECTORS * LANES;

struct Recurrence {
    Index n_heads, n_key_heads, key_dim, value_dim;
    bool is_delta;

    Index key_size() const { return n_key_heads * key_dim; }
    Index value_size() const { return n_heads * value_dim; }
    Index key_offset(Index head) const { return head / (n_heads / n_key_heads) * key_dim; }
    // A row of a record has the keys, then the updates, and then the logarithms of the decays.
    Index record_size() const { return key_size() + value_size() + n_heads; }
    Index scratch(Index n_uncertain) const { return key_dim * (round_up(value_dim, STRIP) + n_uncertain * STRIP); }
};

// The inputs of a recurrence, with a row for each token.
struct Steps {
    float *queries, *keys;      // [tokens, n_key_heads, key_dim]
    float* values;              // [tokens, n_heads, value_dim]
    float *log_decays, *rates;  // [tokens, n_heads]
};

inline float decay_of(float log_decay) { return exponential(splat(log_decay))[0]; }

// One token's step from the strip `from` to the strip `to`, which may be the same. `values` becomes the update.
inline void step_strip(const Recurrence& shape, const float* from, float* to, const float* query, const float* key,
                       float decay, float rate, float* values, float* out) {
    Vec recalled[STRIP_VECTORS] = {}, update[STRIP_VECTORS], total[STRIP_VECTORS] = {};
    for (Index i = 0; shape.is_delta && i < shape.key_dim; i++)
        UNROLL for (int v = 0; v < STRIP_VECTORS; v++) recalled[v] =
            fused(splat(key[i]), load(from + i * STRIP + v * LANES), recalled[v]);
    UNROLL for (int v = 0; v < STRIP_VECTORS; v++) update[v] = (load(values + v * LANES) - recalled[v] * decay) * rate;
    for (Index i = 0; i < shape.key_dim; i++) {
        const Vec k = splat(key[i]), q = splat(query[i]);
        UNROLL for (int v = 0; v < STRIP_VECTORS; v++) {
            const Vec state = fused(k, update[v], load(from + i * STRIP + v * LANES) * decay);
            store(to + i * STRIP + v * LANES, state);
            total[v] = fused(q, state, total[v]);
        }
    }
    UNROLL for (int v = 0; v < STRIP_VECTORS; v++) {
        store(values + v * LANES, update[v]);
        store(out + v * LANES, total[v]);
    }
}

inline void recur_head(const Recurrence& shape, const Chunk& chunk, const Piece& piece, Index head, const Steps& steps,
                       float* out, float* scratch) {
    const Index key_dim = shape.key_dim, value_dim = shape.value_dim, strip_size = key_dim * STRIP;
    const Index padded = round_up(value_dim, STRIP), key_offset = shape.key_offset(head);
    float* nodes = scratch + key_dim * padded;
    auto in_strips = [&](Index row, Index column) {
        return scratch + column / STRIP * strip_size + row * STRIP + column % STRIP;
    };
    const float* committed = (const float*)piece.memory.committed + head * key_dim * value_dim;
    for (Index i = 0; i < key_dim; i++)
        for (Index j = 0; j < padded; j += LANES)
            store(in_strips(i, j), j < value_dim ? load(committed + i * value_dim + j, value_dim - j) : Vec{});

    for (Index j = 0; j < value_dim; j += STRIP) {
        const Index size = std::min(STRIP, value_dim - j), column = head * value_dim + j;
        auto state_of = [&](Index t) {
            return t < piece.certain_end ? in_strips(0, j) : nodes + (t - piece.certain_end) * strip_size;
        };
        for (Index t = piece.begin; t < piece.end; t++) {
            const Index key_at = t * shape.key_size() + key_offset, head_at = t * shape.n_heads + head;
            float values[STRIP] = {}, result[STRIP];
            std::copy_n(steps.values + t * shape.value_size() + column, size, values);
            step_strip(shape, state_of(chunk.parent(t)), state_of(t), steps.queries + key_at, steps.keys + key_at,
                       decay_of(steps.log_decays[head_at]), steps.rates[head_at], values, result);
            std::copy_n(result, size, out + t * shape.value_size() + column);
            if (t < piece.certain_end) continue;
            float* record = (float*)piece.memory.record + (t - piece.certain_end) * shape.record_size();
            if (j == 0 && head % (shape.n_heads / shape.n_key_heads) == 0)
                std::copy_n(steps.keys + key_at, key_dim, record + key_offset);
            std::copy_n(values, size, record + shape.key_size() + column);
            record[shape.key_size() + shape.value_size() + head] = steps.log_decays[head_at];
        }
    }
    float* next = (float*)piece.memory.next + head * key_dim * value_dim;
    for (Index i = 0; i < key_dim; i++)
        for (Index j = 0; j < value_dim; j += LANES)
            store(next + i * value_dim + j, load(in_strips(i, j)), value_dim - j);
}

// This thread's heads of `out` [tokens, n_heads, value_dim].
inline void recur(const Thread& thread, const Recurrence& shape, const Chunk& chunk, const Memory* memories,
                  const Steps& steps, float* out) {
    chunk.for_each_piece(memories, [&](const Piece& piece) {
        for (Index head = thread.begin(shape.n_heads); head < thread.end(shape.n_heads); head++)
            recur_head(shape, chunk, piece, head, steps, out, thread.scratch);
    });
}

// Take the recorded steps `rows` in this thread's heads of `state`, with the bits that `step_strip` gave them.
inline void replay(const Thread& thread, const Recurrence& shape, const float* record, const Index* rows, Index n_rows,
                   float* state) {
    const Index value_dim = shape.value_dim;
    for (Index head = thread.begin(shape.n_heads); head < thread.end(shape.n_heads); head++)
        for (Index r = 0; r < n_rows; r++) {
            const float* step = record + rows[r] * shape.record_size();
            const float *key = step + shape.key_offset(head), *update = step + shape.key_size() + head * value_dim;
            const float decay = decay_of(step[shape.key_size() + shape.value_size() + head]);
            for (Index i = 0; i < shape.key_dim; i++) {
                float* row = state + (head * shape.key_dim + i) * value_dim;
                const Vec k = splat(key[i]);
                combine(row, row, update, value_dim, [&](Vec old, Vec added) { return fused(k, added, old * decay); });
            }
        }
}

}  // namespace
