// Grouped-query attention of packed chains and trees over an in-place cache.
//
// A token's bits depend on its own text alone, because its keys are always cut at the same positions of its path:
//
//     | span                          | span                          | span
//     | block | block | block | block | block | block | block | block | block | bl
//
// Within a span the softmax runs from block to block. Each span starts afresh, and the spans are folded in ascending
// order, so any thread can take any of them. Keys that a token does not see add exact zeros.
#pragma once

#include "attention_head.h"
#include "threads.h"

namespace {

constexpr Index ITEMS_PER_THREAD = 8;  // enough for a fast thread to make up for a slow one

// Copy one token's keys and values, each [n_kv_heads, head_dim], into a cache of type `C`.
template <class C, class T>
void append(const Attention& a, const Token& token, const T* key, const T* value) {
    const Cache& cache = a.caches[token.segment];
    for (Index h = 0; h < a.n_kv_heads; h++) {
        cache.keys_of<C>(h, a.head_dim).put(token.index, key + h * a.head_dim);
        cache.values_of<C>(h, a.head_dim).put(token.index, value + h * a.head_dim);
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

// Call `body` with a value of the type in which attention takes a cache of `T`, and with whether it takes pairs.
template <class T, class Body>
void with_operands(const Cache& cache, Body&& body) {
    if constexpr (MAY_HAVE_PAIRS && std::is_same_v<T, BF16>) {
        if (has_fast_pairs()) return body(T{}, std::true_type{});
    }
    cache.is_quantised ? body(float{}, std::false_type{}) : body(T{}, std::false_type{});
}

// This thread's share of the attention of `count` tokens from `first` on, whose keys are already in the cache. `query`
// and `out` are [count, n_heads, head_dim]. All threads must call it, with the same `shared` memory.
template <class T>
void attend(const Thread& thread, const Attention& a, Index first, Index count, const T* query, T* out, float* shared) {
    const Token* tokens = a.tokens + first;
    const Softmax softmax = a.softmax();
    const Index token_size = a.n_heads * a.head_dim, group = a.group();
    // Threads take the spans of a few tokens. Otherwise they take heads, and where those are too few, tokens.
    const bool splits = thread.n_threads > 1 && count <= a.max_split_tokens();
    const Index n_heads = a.n_kv_heads * (tokens[count - 1].segment - tokens[0].segment + 1);
    const Index enough = ITEMS_PER_THREAD * thread.n_threads;
    Index min_parts = 1;
    while (!splits && min_parts * n_heads % thread.n_threads && min_parts * n_heads < enough) min_parts++;
    auto n_pieces = [&](const Queries& queries) {
        return splits ? std::min(queries.n_spans(), (enough - 1) / a.n_kv_heads + 1) : 1;
    };
    auto partial = [&](Index span, Index kv_head, Index t) {
        return (float*)round_up((Index)shared, 64) +
               ((span * a.n_kv_heads + kv_head) * count + t) * group * softmax.size();
    };
    auto run = [&](Index t, const Queries& queries, Index kv_head, Index piece) {
        with_operands<T>(a.caches[tokens[t].segment], [&](auto operand, auto pairs) {
            const HeadAttention<decltype(operand), decltype(pairs)::value> head(a, queries, kv_head,
                                                                                query + t * token_size, thread.scratch);
            if (!splits) return head.attend(out + t * token_size);
            auto span_at = [&](Index i) { return queries.first_span() + queries.n_spans() * i / n_pieces(queries); };
            head.attend_spans(
                span_at(piece), span_at(piece + 1), [&](Index span) { return partial(span, kv_head, t); }, [] {});
        });
    };

    Index n_items = 0;
    for_each_queries(a, tokens, count, min_parts,
                     [&](Index, const Queries& queries) { n_items += a.n_kv_heads * n_pieces(queries); });
    const auto take = thread.on_demand(n_items);
    Index item = take(), n_passed = 0;
    for_each_queries(a, tokens, count, min_parts, [&](Index t, const Queries& queries) {
        const Index pieces = n_pieces(queries), own = std::exchange(n_passed, n_passed + a.n_kv_heads * pieces);
        for (; item >= 0 && item < n_passed; item = take())
            run(t, queries, (item - own) / pieces, (item - own) % pieces);
    });
    if (!splits) return;

    thread.barrier();
    for (Index row = thread.begin(count * a.n_heads); row < thread.end(count * a.n_heads); row++) {
        const Index t = row / a.n_heads, head = row % a.n_heads;
        a.start_total(head, thread.scratch);
        for (Index span = a.oldest(tokens[t]) / KEY_SPAN; span <= tokens[t].path_index / KEY_SPAN; span++)
            softmax.fold(thread.scratch, partial(span, head / group, t) + head % group * softmax.size());
        with_operands<T>(a.caches[tokens[t].segment], [&](auto operand, auto) {
            softmax.finish<decltype(operand)>(thread.scratch, out + row * a.head_dim, a.head_dim);
        });
    }
}

}  // namespace
