// Grouped-query attention of packed chains and trees over an in-place cache.
//
// A token's bits depend on its own text alone, because its keys are always cut at the same positions of its path:
//
//     | span                          | span                          | span
//     | block | block | block | block | block | block | block | block | block | bl
//
// Within a span the softmax runs from block to block. Each span starts afresh, and the spans are folded in ascending
// order, so any thread can take any of them. Keys that a token does not see add exact zeros.
//
// A *row* is one query head of one token. All rows that share a key head take a block while it is in the CPU's cache.
#pragma once

#include "attention_products.h"
#include "kv_cache.h"
#include "softmax.h"
#include "threads.h"

namespace {

constexpr Index KEY_BLOCK = 256, KEY_SPAN = 1024;
constexpr Index MAX_ROWS = 288;  // that share one read of the keys. Their partials should stay in the L2 cache.
// Up to so many rows form one batch, which takes each panel as it is packed. For more, a block is packed first.
constexpr Index MAX_BATCH = 36;
// Threads share out the spans of at most so many tokens, and only while their partials fit into so many floats.
constexpr Index MAX_SPLIT_TOKENS = 64, MAX_SPLIT_FLOATS = 8 << 20;
constexpr Index ITEMS_PER_THREAD = 8;  // enough for a fast thread to make up for a slow one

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
                take(KEY_BLOCK * width()),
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
    Index end_span() const { return (to - 1) / KEY_SPAN + 1; }
};

// The rows of some queries at one key head, on one thread. Row r is head r % group of token r / group.
template <class T, bool PAIRS>
class HeadAttention {
public:
    // `query` is [tokens, n_heads, head_dim], from the first of the queries on.
    HeadAttention(const Attention& a, const Queries& queries, Index kv_head, const T* query, float* scratch)
        : a(a),
          queries(queries),
          kv_head(kv_head),
          group(a.group()),
          n_rows(queries.count * group),
          softmax(a.softmax()),
          products{a.width()},
          scratch(scratch),
          parts(a.scratch()),
          keys(a.caches[queries.tokens->segment].template keys_of<T>(kv_head, a.head_dim)),
          values(a.caches[queries.tokens->segment].template values_of<T>(kv_head, a.head_dim)) {
        for (Index r = 0; r < n_rows; r++) {
            if constexpr (PAIRS) {
                copy_padded(query + offset(r), a.head_dim, (T*)query_of(r));
            } else {
                for (Index d = 0; d < products.width; d += LANES)
                    store(query_of(r) + d, d < a.head_dim ? load(query + offset(r) + d, a.head_dim - d) : Vec{});
            }
        }
    }

    // Write the rows' partials of each span in [begin, end) to `partials(span)`, and then call `done()`.
    template <class Partials, class Done>
    void attend_spans(Index begin, Index end, Partials&& partials, Done&& done) const {
        const Index from = std::max(begin * KEY_SPAN, queries.from), to = std::min(end * KEY_SPAN, queries.to);
        Index start = from / KEY_BLOCK * KEY_BLOCK;
        // Every later block is prefetched during the one before it.
        for (const char* at = keys.address(from); at < keys.address(std::min(start + KEY_BLOCK, to)); at += 64)
            __builtin_prefetch(at);
        for (Index span = begin; span < end; span++) {
            for (Index r = 0; r < n_rows; r++) softmax.clear(partials(span) + r * softmax.size());
            for (; start < std::min((span + 1) * KEY_SPAN, to); start += KEY_BLOCK)
                attend_block(start, to, partials(span));
            done();
        }
    }

    // Attend to all spans. `out` is laid out like the query.
    void attend(T* out) const {
        float *partials = scratch + parts.partials, *totals = scratch + parts.totals;
        const Index size = softmax.size();
        for (Index r = 0; r < n_rows; r++) start_total(a, kv_head * group + r % group, totals + r * size);
        auto fold = [&] {
            for (Index r = 0; r < n_rows; r++) softmax.fold(totals + r * size, partials + r * size);
        };
        attend_spans(queries.first_span(), queries.end_span(), [&](Index) { return partials; }, fold);
        for (Index r = 0; r < n_rows; r++) softmax.finish(totals + r * size, out + offset(r), a.head_dim);
    }

    static void start_total(const Attention& a, Index head, float* total) {
        a.softmax().clear(total);
        if (a.sinks) a.softmax().start_with_sink(total, a.sinks[head]);
    }

private:
    static constexpr int PER_WORD = Products<T, PAIRS>::PER_WORD;

    const Attention& a;
    const Queries& queries;
    const Index kv_head, group, n_rows;
    const Softmax softmax;
    const Products<T, PAIRS> products;
    float* const scratch;
    const Attention::Scratch parts;
    const CachedRows<T> keys, values;

    // The keys of one block. All but `start` count from the start.
    struct Block {
        Index start;
        Index from, to;  // the positions that any row sees
        Index fork;      // as in `Queries`
        Index n_keys;    // the cache entries that hold those positions
        Index n_next;    // the keys of the next block, as far as this thread takes them
    };

    // Rows that go through a block together, in ascending order.
    struct Batch {
        int count;
        Index rows[MAX_BATCH];
        const Token* tokens[MAX_BATCH];
    };

    Index offset(Index r) const { return (r / group * a.n_heads + kv_head * group + r % group) * a.head_dim; }
    float* query_of(Index r) const { return scratch + parts.queries + r * products.words(); }
    bool packs() const { return n_rows > MAX_BATCH; }
    float* key_panel(Index key) const { return scratch + parts.keys + key * products.words(); }
    float* value_panel(Index d, Index key) const {
        return scratch + parts.values + (d * KEY_BLOCK + key * TILE_COLUMNS) / PER_WORD;
    }

    // The strip from `first` on. What lies outside [block.from, end) may be unwritten, and reads as zero.
    const T* strip(const CachedRows<T>& rows, const Block& block, Index first, Index end,
                   Index size = KEY_STRIP) const {
        return rows.read(block.start + first, size, block.from - first, end - first, (T*)(scratch + parts.staged));
    }

    void attend_block(Index start, Index to, float* partials) const {
        Block block{start,
                    std::max<Index>(queries.from - start, 0),
                    std::min(to - start, KEY_BLOCK),
                    0,
                    0,
                    std::clamp<Index>(to - start - KEY_BLOCK, 0, KEY_BLOCK)};
        block.fork = std::clamp<Index>(queries.fork - start, 0, block.to);
        block.n_keys = block.fork < block.to ? queries.tokens[queries.count - 1].index + 1 - start : block.to;
        Lookahead ahead = Lookahead::idle(scratch);
        if (packs() && block.n_next)
            ahead = Lookahead::over(keys.address(start + KEY_BLOCK), values.address(start + KEY_BLOCK),
                                    block.n_next * keys.row_bytes(), 2 * products.panel_steps(n_rows, KEY_BLOCK));
        if (packs()) pack(block, ahead);
        const Index size = packs() ? TILE_ROWS : n_rows;
        const Token* token = queries.tokens;
        Batch batch;
        for (Index row = 0, head = 0; row < n_rows;) {
            for (batch.count = 0; batch.count < size && row < n_rows; batch.count++) {
                batch.rows[batch.count] = row++, batch.tokens[batch.count] = token;
                if (++head == group) head = 0, token++;
            }
            attend_batch(block, batch, partials, ahead);
        }
    }

    void pack(const Block& block, Lookahead& ahead) const {
        for (Index first = block.from / KEY_STRIP * KEY_STRIP; first < block.n_keys; first += KEY_STRIP) {
            const T* from = strip(keys, block, first, block.n_keys);
            for (Index key = 0; key < KEY_STRIP; key += TILE_COLUMNS)
                products.pack_keys(from + key * products.width, key_panel(first + key), ahead);
            if (first >= block.fork) continue;
            from = strip(values, block, first, block.fork);
            for (Index d = 0; d < products.width; d += TILE_COLUMNS)
                products.pack_values(from, KEY_STRIP, d, value_panel(d, first), ahead);
        }
    }

    void attend_batch(const Block& block, const Batch& batch, float* partials, Lookahead& ahead) const {
        const int n = batch.count;
        Row scoring[MAX_BATCH], mixing[MAX_BATCH];
        Index begins[MAX_BATCH], ends[MAX_BATCH], begin = KEY_BLOCK, end = 0;
        for (Index r = 0; r < n; r++) {
            float* scores = scratch + parts.scores + r * a.score_stride();
            scoring[r] = {query_of(batch.rows[r]), scores};
            mixing[r] = {scores, partials + batch.rows[r] * softmax.size()};
            begins[r] = std::clamp<Index>(a.oldest(*batch.tokens[r]) - block.start, 0, KEY_BLOCK);
            ends[r] = std::clamp<Index>(batch.tokens[r]->path_index + 1 - block.start, 0, KEY_BLOCK);
            if (begins[r] < ends[r]) begin = std::min(begin, begins[r]), end = std::max(end, ends[r]);
        }
        if (begin >= end) return;
        const bool is_forked = block.fork < end;
        const Index n_keys = is_forked ? batch.tokens[n - 1]->index + 1 - block.start : end;
        const Index first = begin / STEP * STEP, count = round_up(end, STEP) - first;

        if (packs()) {
            for (Index key = begin / TILE_COLUMNS * TILE_COLUMNS; key < n_keys; key += TILE_COLUMNS)
                products.score_panel(scoring, n, key_panel(key), key, ahead);
        } else {
            ahead = Lookahead::over(values.address(block.start + begin), (end - begin) * values.row_bytes(),
                                    products.score_steps(n, round_up(end - begin, KEY_STRIP)));
            for (Index key = begin / KEY_STRIP * KEY_STRIP; key < n_keys; key += KEY_STRIP)
                products.score(scoring, n, strip(keys, block, key, n_keys), key, key_panel(0), ahead);
        }

        int32_t path[KEY_BLOCK];
        for (Index r = 0; r < n; r++) {
            float* scores = scoring[r].totals;
            if (is_forked) {
                const Index from = std::max(block.fork, begins[r]);
                trace(*batch.tokens[r], block, from, path);
                for (Index j = from; j < ends[r]; j++) scores[j] = scores[path[j]];
            }
            for (Index j = first; a.softcap && j < first + count; j += LANES)
                store(scores + j, hyperbolic_tangent(load(scores + j) * (a.scale / a.softcap)));
            hide(scores, first, std::min(begins[r], first + count));
            hide(scores, std::max(ends[r], first), first + count);
            softmax.raise_peak(mixing[r].totals, scores + first, count);
        }
        for (Index r = 0; r < n; r++)
            softmax.template weigh<PAIRS>(mixing[r].totals, scoring[r].totals + first, count,
                                          scoring[r].totals + first / PER_WORD);

        const Index shared_end = std::min(end, block.fork);
        if (packs()) {
            for (Index d = 0; first < shared_end && d < products.width; d += TILE_COLUMNS)
                products.mix_panel(mixing, n, value_panel(d, first), first, shared_end - first, d, ahead);
        } else {
            ahead = block.n_next ? Lookahead::over(keys.address(block.start + KEY_BLOCK),
                                                   block.n_next * keys.row_bytes(), products.cache_steps(n, count))
                                 : Lookahead::idle(scratch);
            for (Index key = first; key < shared_end; key += KEY_STRIP) {
                const Index size = round_up(std::min(KEY_STRIP, shared_end - key), PER_WORD);
                products.mix(mixing, n, strip(values, block, key, shared_end, size), key, size, ahead);
            }
        }
        for (Index r = 0, next = 0; is_forked && r < n; r = next) {
            while (next < n && batch.tokens[next] == batch.tokens[r]) next++;
            const Index from = std::max(block.fork, begins[r]);
            if (from < ends[r]) mix_path(mixing + r, next - r, *batch.tokens[r], block, from, ends[r]);
        }
    }

    // For a token's positions in a block from `from` on, the cache entries that hold them.
    void trace(const Token& token, const Block& block, Index from, int32_t* path) const {
        const Token* t = &token;
        for (; t->is_displaced() && t->path_index >= block.start + from; t = a.tokens + t->parent)
            if (t->path_index < block.start + KEY_BLOCK) path[t->path_index - block.start] = t->index - block.start;
        for (Index j = from; j < std::min(t->path_index + 1 - block.start, KEY_BLOCK); j++) path[j] = j;
    }

    // Add the values at the positions [from, to) of one token's path, in the pairs that they would form in a chain.
    void mix_path(const Row* rows, int n, const Token& token, const Block& block, Index from, Index to) const {
        int32_t path[KEY_BLOCK];
        trace(token, block, from, path);
        T* staged = (T*)(scratch + parts.staged);
        const Index first = from / PER_WORD * PER_WORD, width = products.width;
        for (Index j = first; j < round_up(to, PER_WORD); j++) {
            T* row = staged + (j - first) * width;
            from <= j&& j < to ? values.copy(block.start + path[j], row) : values.clear(row);
        }
        Lookahead none = Lookahead::idle(staged);
        products.mix(rows, n, staged, first, to - first, none);
    }
};

// Copy one token's keys and values, each [n_kv_heads, head_dim], into a cache of type `C`.
template <class C, class T>
void append(const Attention& a, const Token& token, const T* key, const T* value) {
    const Cache& cache = a.caches[token.segment];
    for (Index h = 0; h < a.n_kv_heads; h++) {
        cache.keys_of<C>(h, a.head_dim).write(token.index, key + h * a.head_dim);
        cache.values_of<C>(h, a.head_dim).write(token.index, value + h * a.head_dim);
    }
}

// Cut tokens into `Queries`, and call `body(first token, queries)` for each. Each segment is cut into at least
// `min_parts`, as far as its tokens go.
template <class Body>
void for_each_queries(const Attention& a, const Token* tokens, Index count, Index min_parts, Body&& body) {
    for (Index start = 0, run; start < count; start += run) {
        for (run = 1; start + run < count && tokens[start + run].segment == tokens[start].segment;) run++;
        const Index parts = std::min(run, round_up((run + a.max_tokens() - 1) / a.max_tokens(), min_parts));
        // The last tokens see the most keys. They come first, so that the threads end together.
        for (Index part = parts; part--;) {
            const Index begin = start + run * part / parts, end = start + run * (part + 1) / parts;
            body(begin, Queries(a, tokens + begin, end - begin));
        }
    }
}

template <class T, bool PAIRS>
void attend_as(const Thread& thread, const Attention& a, const Token* tokens, Index count, const T* query, T* out,
               float* shared) {
    using Head = HeadAttention<T, PAIRS>;
    const Softmax softmax = a.softmax();
    const Index token_size = a.n_heads * a.head_dim, group = a.group();
    // Threads take the spans of a few tokens. Otherwise they take heads, and where those are too few, tokens.
    const bool splits = thread.n_threads > 1 && count <= a.max_split_tokens();
    const Index n_heads = a.n_kv_heads * (tokens[count - 1].segment - tokens[0].segment + 1);
    Index min_parts = 1;
    while (!splits && min_parts * n_heads % thread.n_threads &&
           min_parts * n_heads < ITEMS_PER_THREAD * thread.n_threads)
        min_parts++;
    auto n_pieces = [&](const Queries& queries) {
        return splits ? std::min(queries.end_span() - queries.first_span(),
                                 (ITEMS_PER_THREAD * thread.n_threads - 1) / a.n_kv_heads + 1)
                      : 1;
    };
    auto partial = [&](Index span, Index kv_head, Index t) {
        return shared + ((span * a.n_kv_heads + kv_head) * count + t) * group * softmax.size();
    };

    Index n_items = 0;
    for_each_queries(a, tokens, count, min_parts,
                     [&](Index, const Queries& queries) { n_items += a.n_kv_heads * n_pieces(queries); });
    const auto take = thread.on_demand(n_items);
    Index item = take(), n_passed = 0;
    for_each_queries(a, tokens, count, min_parts, [&](Index t, const Queries& queries) {
        const Index pieces = n_pieces(queries), first = std::exchange(n_passed, n_passed + a.n_kv_heads * pieces);
        auto span_at = [&](Index piece) {
            return queries.first_span() + (queries.end_span() - queries.first_span()) * piece / pieces;
        };
        for (; item >= 0 && item < n_passed; item = take()) {
            const Index kv_head = (item - first) / pieces, piece = (item - first) % pieces;
            const Head head(a, queries, kv_head, query + t * token_size, thread.scratch);
            if (splits)
                head.attend_spans(
                    span_at(piece), span_at(piece + 1), [&](Index span) { return partial(span, kv_head, t); }, [] {});
            else
                head.attend(out + t * token_size);
        }
    });
    if (!splits) return;

    thread.barrier();
    for (Index row = thread.begin(count * a.n_heads); row < thread.end(count * a.n_heads); row++) {
        const Index t = row / a.n_heads, head = row % a.n_heads;
        Head::start_total(a, head, thread.scratch);
        for (Index span = a.oldest(tokens[t]) / KEY_SPAN; span <= tokens[t].path_index / KEY_SPAN; span++)
            softmax.fold(thread.scratch, partial(span, head / group, t) + head % group * softmax.size());
        softmax.finish(thread.scratch, out + row * a.head_dim, a.head_dim);
    }
}

// This thread's share of the attention of `count` tokens from `first` on, whose keys are already in the cache. `query`
// and `out` are [count, n_heads, head_dim]. All threads must call it, with the same `shared` memory.
template <class T>
void attend(const Thread& thread, const Attention& a, Index first, Index count, const T* query, T* out, float* shared) {
    constexpr bool MAY_PAIR = MAY_HAVE_PAIRS && std::is_same_v<T, BF16>;
    const auto run = MAY_PAIR && has_fast_pairs() ? attend_as<T, MAY_PAIR> : attend_as<T, false>;
    run(thread, a, a.tokens + first, count, query, out, (float*)round_up((Index)shared, 64));
}

}  // namespace
