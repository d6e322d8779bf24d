// The attention of some tokens at one key head, on one thread.
//
// A *row* is one query head of one token. All rows take a block of keys while it is in the CPU's cache. The nodes of a
// tree share all their scores, and then move them into the order of their own paths.
#pragma once

#include "attention_pass.h"

namespace {

// Row r is head r % group of token r / group. Keys and values are taken as `T`.
template <class T, bool PAIRS>
class HeadAttention {
public:
    // `query` is [tokens, n_heads, head_dim], from the first of the queries on.
    template <class Query>
    HeadAttention(const Attention& a, const Queries& queries, Index kv_head, const Query* query, float* scratch)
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
            } else if constexpr (!TURNS_KEYS && std::is_same_v<T, Query>) {
                widen(query_of(r), STEP, query + offset(r), a.head_dim);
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
                attend_block({start, std::min(start + KEY_BLOCK, to)},
                             {start + KEY_BLOCK, std::min(start + 2 * KEY_BLOCK, to)}, partials(span));
            done();
        }
    }

    // Attend to all spans. `out` is laid out like the query.
    template <class Out>
    void attend(Out* out) const {
        float *partials = scratch + parts.partials, *totals = scratch + parts.totals;
        const Index size = softmax.size();
        for (Index r = 0; r < n_rows; r++) a.start_total(kv_head * group + r % group, totals + r * size);
        auto fold = [&] {
            for (Index r = 0; r < n_rows; r++) softmax.fold(totals + r * size, partials + r * size);
        };
        attend_spans(
            queries.first_span(), queries.first_span() + queries.n_spans(), [&](Index) { return partials; }, fold);
        for (Index r = 0; r < n_rows; r++) softmax.template finish<T>(totals + r * size, out + offset(r), a.head_dim);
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

    // Positions [begin, end), which may be none.
    struct Range {
        Index begin, end;

        Index size() const { return std::max<Index>(end - begin, 0); }
    };

    // The keys of one block. All but `start` and `next` count from the start.
    struct Block {
        Index start;
        Index from, to;  // the positions that any row sees
        Index fork;      // as in `Queries`
        Index n_keys;    // the cache entries that hold those positions
        Range next;      // the block that this thread takes after it
        bool is_packed;
    };

    // Rows that go through a block together, in ascending order.
    struct Batch {
        int count;
        Index rows[MAX_BATCH];
        const Token* tokens[MAX_BATCH];
    };

    Index offset(Index r) const { return (r / group * a.n_heads + kv_head * group + r % group) * a.head_dim; }
    float* query_of(Index r) const { return scratch + parts.queries + r * products.words(); }
    T* staged() const { return (T*)(scratch + parts.staged); }
    float* key_panel(Index key) const { return scratch + parts.keys + key * products.words(); }
    float* value_panel(Index d, Index key) const {
        return scratch + parts.values + (d * KEY_BLOCK + key * TILE_COLUMNS) / PER_WORD;
    }

    // `size` rows from `first` on. What lies outside [block.from, end) may be unwritten, and reads as zero.
    const T* strip(const CachedRows<T>& rows, const Block& block, Index first, Index end, Lookahead& ahead,
                   Index size = KEY_STRIP) const {
        return rows.template get<PAIRS>(block.start + first, size, block.from - first, end - first, staged(), ahead);
    }

    // Call `body` with such a strip, which may stay in 8 bits if `as_blocks`.
    template <class Body>
    INLINE void with_strip(const CachedRows<T>& rows, const Block& block, Index first, Index end, Lookahead& ahead,
                           Index size, bool as_blocks, Body&& body) const {
        rows.template visit<PAIRS>(block.start + first, size, block.from - first, end - first, as_blocks, staged(),
                                   ahead, body);
    }

    // Whether `n` rows multiply blocks of 8 bits where they lie. Several tiles had better share the dequantising.
    static bool takes_blocks(int n) { return !PAIRS && n <= TILE_ROWS; }

    // The steps that the lookahead takes while `n` rows meet `count` keys or values that are not packed.
    Index direct_steps(int n, Index count, bool as_blocks) const {
        if (keys.is_quantised && as_blocks) return products.template cache_steps<CacheBlock>(n, count);
        return products.template cache_steps<T>(n, count) + keys.read_steps(count);
    }

    // The scores of the cache entries [begin, end) of a block that is not packed.
    void score(const Block& block, const Row* rows, int n, Index begin, Index end) const {
        const bool packs = TURNS_KEYS && n > TILE_ROWS, as_blocks = !TURNS_KEYS && takes_blocks(n);
        const Index steps = packs ? products.panel_steps(n, end - begin) + keys.read_steps(end - begin)
                                  : direct_steps(n, end - begin, as_blocks);
        Lookahead ahead =
            Lookahead::over(values.address(block.start + begin), (end - begin) * values.row_bytes(), steps);
        for (Index key = begin, size; key < end; key += size) {
            if (packs && end - key > TILE_COLUMNS * 3 / 4) {
                size = TILE_COLUMNS;
                products.pack_keys(strip(keys, block, key, end, ahead, size), key_panel(0), ahead);
                products.score_panels(rows, n, key_panel(0), 0, size, key, ahead);
            } else {
                size = end - key < KEY_STRIP + MIN_KEYS ? std::max(end - key, MIN_KEYS) : KEY_STRIP;
                with_strip(keys, block, key, end, ahead, size, as_blocks,
                           [&](auto* from) { products.score(rows, n, from, key, size, ahead); });
            }
        }
    }

    // Add the values at the positions [begin, end) of a block that is not packed.
    void mix(const Block& block, const Row* rows, int n, Index begin, Index end) const {
        const bool packs = values.is_quantised && !takes_blocks(n);
        const Index steps = packs ? products.panel_steps(n, end - begin) : direct_steps(n, end - begin, true);
        Lookahead ahead = block.next.size() ? Lookahead::over(keys.address(block.next.begin),
                                                              block.next.size() * keys.row_bytes(), steps)
                                            : Lookahead::idle(scratch);
        for (Index key = begin / PER_WORD * PER_WORD, size; key < end; key += size) {
            // A key without a partner has to be copied, so it goes alone.
            size = key < begin || key + PER_WORD > end ? PER_WORD : (end - key) / PER_WORD * PER_WORD;
            with_strip(values, block, key, end, ahead, size, true, [&](auto* from) {
                if constexpr (!PAIRS || std::is_same_v<decltype(from), const T*>) {
                    if (!packs) return products.mix(rows, n, from, key, size, ahead);
                }
                for (Index d = 0; d < products.width; d += TILE_COLUMNS) {
                    products.pack_values(from, size, d, value_panel(0, 0), ahead);
                    products.mix_panel(rows, n, value_panel(0, 0), key, size, d, ahead);
                }
            });
        }
    }

    // Add the keys of one block to the partials.
    void attend_block(Range range, Range next, float* partials) const {
        const Index start = range.begin, to = range.size(), fork = std::clamp<Index>(queries.fork - start, 0, to);
        const Index n_keys = fork < to ? queries.tokens[queries.count - 1].index + 1 - start : to;
        const Block block{start, std::max<Index>(queries.from - start, 0), to, fork, n_keys, next, n_rows > MAX_BATCH};
        Lookahead ahead = Lookahead::idle(scratch);
        if (block.is_packed && next.size())
            ahead =
                Lookahead::over(keys.address(next.begin), values.address(next.begin), next.size() * keys.row_bytes(),
                                2 * (products.panel_steps(n_rows, to) + keys.read_steps(to)));
        if (block.is_packed) pack(block, ahead);
        const Index size = block.is_packed ? TILE_ROWS : n_rows;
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
            const T* from = strip(keys, block, first, block.n_keys, ahead);
            for (Index key = 0; key < KEY_STRIP; key += TILE_COLUMNS)
                products.pack_keys(from + key * products.width, key_panel(first + key), ahead);
            if (first >= block.fork) continue;
            from = strip(values, block, first, block.fork, ahead);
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
            begins[r] = std::clamp<Index>(a.oldest(*batch.tokens[r]) - block.start, 0, block.to);
            ends[r] = std::clamp<Index>(batch.tokens[r]->path_index + 1 - block.start, 0, block.to);
            if (begins[r] < ends[r]) begin = std::min(begin, begins[r]), end = std::max(end, ends[r]);
        }
        if (begin >= end) return;
        const bool is_forked = block.fork < end;
        const Index n_keys = is_forked ? batch.tokens[n - 1]->index + 1 - block.start : end;
        const Index first = begin / STEP * STEP, count = round_up(end, STEP) - first;

        if (block.is_packed) {
            products.score_panels(scoring, n, key_panel(0), begin, n_keys, 0, ahead);
        } else {
            score(block, scoring, n, begin, n_keys);
        }

        const Softmax own = softmax;  // a copy that the compiler can keep in registers
        int32_t path[KEY_BLOCK];
        for (Index r = 0; r < n; r++) {
            float* scores = scoring[r].totals;
            if (is_forked) {
                const Index from = std::max(block.fork, begins[r]);
                trace(*batch.tokens[r], block, from, path);
                for (Index j = from; j < ends[r]; j++) scores[j] = scores[path[j]];
            }
            for (Index j = first; a.softcap && j < first + count; j += LANES)
                store(scores + j, a.capped(load(scores + j)));
            if (begins[r] > first) hide(scores, first, std::min(begins[r], first + count));
            if (ends[r] < first + count) hide(scores, std::max(ends[r], first), first + count);
            own.raise_peak(mixing[r].totals, scores + first, count);
        }
        for (Index r = 0; r < n; r++)
            own.weigh<PAIRS>(mixing[r].totals, scoring[r].totals + first, count, scoring[r].totals + first / PER_WORD);

        const Index shared_end = std::min(end, block.fork);
        if (block.is_packed) {
            for (Index d = 0; first < shared_end && d < products.width; d += TILE_COLUMNS)
                products.mix_panel(mixing, n, value_panel(d, first), first, shared_end - first, d, ahead);
        } else if (begin < shared_end) {
            mix(block, mixing, n, begin, shared_end);
        }
        for (Index r = 0, next = 0; is_forked && r < n; r = next) {
            while (next < n && batch.tokens[next] == batch.tokens[r]) next++;
            const Index from = std::max(block.fork, begins[r]);
            if (from < ends[r]) mix_path(mixing + r, next - r, *batch.tokens[r], block, from, ends[r]);
        }
    }

    // For a token's positions in a block from `from` on, the cache entries that hold them.
    __attribute__((noinline)) void trace(const Token& token, const Block& block, Index from, int32_t* path) const {
        const Token* t = &token;
        for (; t->is_displaced() && t->path_index >= block.start + from; t = a.tokens + t->parent)
            if (t->path_index < block.start + KEY_BLOCK) path[t->path_index - block.start] = t->index - block.start;
        for (Index j = from; j < std::min(t->path_index + 1 - block.start, KEY_BLOCK); j++) path[j] = j;
    }

    // Add the values at the positions [from, to) of one token's path, in the pairs that they would form in a chain.
    void mix_path(const Row* rows, int n, const Token& token, const Block& block, Index from, Index to) const {
        int32_t path[KEY_BLOCK];
        trace(token, block, from, path);
        const Index first = from / PER_WORD * PER_WORD, width = products.width;
        Lookahead none = Lookahead::idle(scratch);
        for (Index j = first; j < round_up(to, PER_WORD); j++) {
            T* row = staged() + (j - first) * width;
            if (j < from || j >= to)
                std::memset(row, 0, width * sizeof(T));
            else
                values.template copy<PAIRS>(block.start + path[j], 1, row, none);
        }
        products.mix(rows, n, staged(), first, to - first, none);
    }
};

}  // namespace
