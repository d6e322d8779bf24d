// What attention knows of a pass: its tokens, its rule, how its keys are cut, and the memory that it needs.
#pragma once

#include "softmax.h"

namespace {

constexpr Index KEY_BLOCK = 256, KEY_SPAN = 1024;
constexpr Index MAX_ROWS = 288;  // that share one read of the keys. Their partials should stay in the L2 cache.
// Up to so many rows form one batch, which takes each panel as it is packed. For more, a block is packed first.
constexpr Index MAX_BATCH = 36;
// Threads share out the spans of at most so many tokens, and only while their partials fit into so many floats.
constexpr Index MAX_SPLIT_TOKENS = 64, MAX_SPLIT_FLOATS = 8 << 20;

// One token of a pass. It is written to `index` in the cache of its segment. `path_index` is where it would be written
// if the nodes that are not its ancestors were absent, and `parent` counts among the tokens of the pass.
struct Token {
    int32_t segment, index, path_index, parent;

    bool is_displaced() const { return index != path_index; }
};

// How one layer attends. `window` and `softcap` are 0 where the layer has none, and `sinks` may be null.
struct AttentionRule {
    Index n_heads, n_kv_heads, head_dim, window;
    bool is_chunked;  // the window does not slide, but starts anew at each multiple of its length
    float scale, softcap;
    const float* sinks;

    Index group() const { return n_heads / n_kv_heads; }
    Index width() const { return round_up(head_dim, STEP); }
    Softmax softmax() const { return {width(), softcap ? softcap : scale}; }
    Vec capped(Vec scores) const { return softcap ? hyperbolic_tangent(scores * (scale / softcap)) : scores; }
    void start_total(Index head, float* total) const {
        softmax().clear(total);
        if (sinks) softmax().start_with_sink(total, sinks[head]);
    }
    Index oldest(const Token& token) const {
        if (is_chunked) return token.path_index / window * window;
        return window ? std::max<Index>(0, token.path_index + 1 - window) : 0;
    }
};

// The sizes of a pass on which scratch memory depends. Each is the largest of any segment.
struct PassSizes {
    Index length, count, n_uncertain;
};

// One layer's attention in one pass.
struct Attention : AttentionRule {
    PassSizes sizes;
    const Token* tokens = nullptr;
    const Cache* caches = nullptr;  // one for each segment

    Index max_tokens() const { return std::clamp<Index>(MAX_ROWS / group(), 1, sizes.count); }
    // The nodes at a block's positions may lie anywhere in their tree.
    Index max_keys() const { return KEY_BLOCK + round_up(sizes.n_uncertain, KEY_STRIP); }
    Index score_stride() const { return max_keys() + 16; }

    // The parts of a thread's scratch memory, as offsets in floats.
    struct Scratch {
        Index queries, partials, totals, scores, keys, values, staged, size;
    };
    Scratch scratch() const {
        const Index rows = max_tokens() * group(), partials = rows * softmax().size();
        Index size = 0;
        auto take = [&](Index floats) { return std::exchange(size, size + round_up(floats, 16)); };
        return {take(rows * width()),
                take(partials),
                take(partials),
                take(MAX_BATCH * score_stride()),
                take(max_keys() * width()),
                take(KEY_BLOCK * round_up(width(), TILE_COLUMNS)),
                take(KEY_BLOCK * width() + CacheBlock::SIZE),
                size};
    }

    Index split_floats() const { return (sizes.length + KEY_SPAN - 1) / KEY_SPAN * n_heads * softmax().size(); }
    Index max_split_tokens() const {
        return sizes.length > KEY_SPAN ? std::clamp<Index>(MAX_SPLIT_FLOATS / split_floats(), 1, MAX_SPLIT_TOKENS) : 0;
    }
    // The floats that all threads share in a pass of `n_tokens`, with room to align them.
    Index shared(Index n_tokens) const { return std::min(n_tokens, max_split_tokens()) * split_floats() + 16; }
};

// Consecutive tokens of one segment, and the keys that they see.
struct Queries {
    const Token* tokens;
    Index count;
    Index from, to;          // the positions that any of them sees
    Index fork = INT32_MAX;  // before this even position, every path is the cache as it lies

    Queries(const Attention& a, const Token* tokens, Index count)
        : tokens(tokens), count(count), from(INT32_MAX), to(0) {
        for (const Token* token = tokens; token < tokens + count; token++) {
            from = std::min(from, a.oldest(*token));
            to = std::max<Index>(to, token->path_index + 1);
            for (const Token* t = token; t->is_displaced(); t = a.tokens + t->parent)
                fork = std::min<Index>(fork, t->path_index / 2 * 2);
        }
    }

    Index first_span() const { return from / KEY_SPAN; }
    Index n_spans() const { return (to - 1) / KEY_SPAN + 1 - first_span(); }
};

}  // namespace
