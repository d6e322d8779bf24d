// A pre-norm decoder layer: RMS norms, rotary attention and a SiLU-gated MLP.
//
// Results are rounded to the model's dtype wherever the torch modules would store one.
#pragma once

#include "attention.h"

namespace {

constexpr Index CHUNK = 288;  // tokens that go through a layer together, which bounds the workspace

struct Norm {
    const void* weight;
    float epsilon;
};

struct DecoderLayer {
    Norm attention_norm, query_norm, key_norm, mlp_norm;
    Matrix query, key, value, output, gate, up, down;
    AttentionRule rule;
    float residual_scale;

    Index workspace(Index n_tokens) const {
        return std::min(n_tokens, CHUNK) * (query.columns + 3 * query.rows + 2 * key.rows + gate.rows);
    }
    Index scratch() const { return matmul_scratch(std::max({query.columns, query.rows, gate.rows})); }
};

// The tokens of a pass on their way through the layers.
template <class T>
struct Activations {
    Index n_tokens;
    T* hidden;           // [n_tokens, hidden size], updated in place
    const T *cos, *sin;  // [n_tokens, head_dim]
    T* workspace;
};

template <class T>
void rms_norm(T* out, const T* x, const Norm& norm, Index size) {
    const T* weight = (const T*)norm.weight;
    Vec squares = {};
    for (Index i = 0; i < size; i += LANES) squares = fused(load(x + i, size - i), load(x + i, size - i), squares);
    const float factor = 1.0f / std::sqrt(sum(squares) / size + norm.epsilon);
    for (Index i = 0; i < size; i += LANES)
        store(out + i, load(weight + i, size - i) * rounded<T>(load(x + i, size - i) * factor), size - i);
}

// Normalise (if `norm` has a weight) and rotate each head in place. A dimension is paired with the one half a head
// away.
template <class T>
void rotate(T* x, Index n_heads, Index head_dim, const T* cos, const T* sin, const Norm& norm) {
    const Index half = head_dim / 2;
    for (Index h = 0; h < n_heads; h++, x += head_dim) {
        if (norm.weight) rms_norm(x, x, norm, head_dim);
        for (Index i = 0; i < half; i += LANES) {
            const Index left = half - i, j = half + i;
            const Vec a = load(x + i, left), b = load(x + j, left);
            store(x + i, rounded<T>(a * load(cos + i, left)) - rounded<T>(b * load(sin + i, left)), left);
            store(x + j, rounded<T>(b * load(cos + j, left)) + rounded<T>(a * load(sin + j, left)), left);
        }
    }
}

// Run one layer. Attention works in the type `C` of the cache, which is no wider than that of the activations.
// The first `n_without_output` tokens only leave their keys and values in the cache.
// Unless `observed` is null, it receives the rotated queries of all tokens.
template <class T, class C>
void run_layer(const Thread& thread, const DecoderLayer& layer, const Attention& attention, const Activations<T>& pass,
               Index n_without_output, T* observed) {
    const Index hidden_size = layer.query.columns, query_size = layer.query.rows, key_size = layer.key.rows;
    const Index chunk = std::min(pass.n_tokens, CHUNK), head_dim = attention.head_dim;
    T* normed = pass.workspace;
    T* unobserved = normed + chunk * hidden_size;
    T* attended = unobserved + chunk * query_size;
    T* keys = attended + chunk * query_size;
    T* values = keys + chunk * key_size;
    T* gated = values + chunk * key_size;
    constexpr bool NARROWS = !std::is_same_v<T, C>;
    C* narrow_queries = (C*)(gated + chunk * layer.gate.rows);
    C* narrow_attended = NARROWS ? narrow_queries + chunk * query_size : (C*)attended;

    for (Index first = 0, count; first < pass.n_tokens; first += count) {
        const bool has_output = first >= n_without_output, has_queries = has_output || observed;
        count = std::min(CHUNK, (has_output ? pass.n_tokens : n_without_output) - first);
        T* hidden = pass.hidden + first * hidden_size;
        T* queries = observed ? observed + first * query_size : unobserved;
        auto normalise = [&](const Norm& norm) {
            for (Index t = thread.begin(count); t < thread.end(count); t++)
                rms_norm(normed + t * hidden_size, hidden + t * hidden_size, norm, hidden_size);
            thread.barrier();
        };
        auto add_to_hidden = [&](const Matrix& matrix, const T* input) {
            matmul(thread, matrix, input, count, [&](Index t, Index i, Vec product, Index left) {
                T* at = hidden + t * hidden_size + i;
                store(at, load(at, left) + rounded<T>(rounded<T>(product) * layer.residual_scale), left);
            });
            thread.barrier();
        };

        normalise(layer.attention_norm);
        if (has_queries) linear(thread, layer.query, normed, count, queries);
        linear(thread, layer.key, normed, count, keys);
        linear(thread, layer.value, normed, count, values);
        thread.barrier();
        for (Index t = thread.begin(count); t < thread.end(count); t++) {
            const T *cos = pass.cos + (first + t) * head_dim, *sin = pass.sin + (first + t) * head_dim;
            if (has_queries) rotate(queries + t * query_size, attention.n_heads, head_dim, cos, sin, layer.query_norm);
            rotate(keys + t * key_size, attention.n_kv_heads, head_dim, cos, sin, layer.key_norm);
            if (NARROWS && has_queries) convert(queries + t * query_size, query_size, narrow_queries + t * query_size);
            append<C>(attention, attention.tokens[first + t], keys + t * key_size, values + t * key_size);
        }
        thread.barrier();
        if (!has_output) continue;
        attend(thread, attention, first, count, NARROWS ? narrow_queries : (C*)queries, narrow_attended);
        thread.barrier();
        if constexpr (NARROWS) {
            const Index begin = thread.begin(count * query_size), end = thread.end(count * query_size);
            convert(narrow_attended + begin, end - begin, attended + begin);
            thread.barrier();
        }
        add_to_hidden(layer.output, attended);

        normalise(layer.mlp_norm);
        linear(thread, layer.gate, normed, count, gated);
        if (count > BLOCK) thread.barrier();  // otherwise each thread meets only the gate values that it wrote itself
        matmul(thread, layer.up, normed, count, [&](Index t, Index i, Vec up, Index left) {
            T* at = gated + t * layer.gate.rows + i;
            const Vec gate = load(at, left);
            store(at, rounded<T>(gate / (1.0f + exponential(-gate))) * rounded<T>(up), left);
        });
        thread.barrier();
        add_to_hidden(layer.down, gated);
    }
}

}  // namespace
