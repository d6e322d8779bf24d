// A whole pre-norm decoder layer in one call: RMS norm, rotary attention and a SiLU-gated MLP.
//
// Results are rounded to the model's dtype wherever the torch modules would store one.
#pragma once

#include "attention.h"

namespace {

constexpr Index CHUNK = 288;  // tokens that go through the layer together, which bounds the workspace

template <class T> struct Decoder {
    const T *attention_norm, *query_norm, *key_norm, *mlp_norm;
    Linear<T> query, key, value, output, gate, up, down;
    float epsilon, residual_scale;

    Index workspace(Index tokens) const {
        return std::min(tokens, CHUNK) * (query.inner + 2 * query.outputs + 2 * key.outputs + gate.outputs);
    }
};

template <class T> void rms_norm(T* out, const T* x, const T* weight, Index size, float epsilon) {
    Vec squares = {};
    for (Index i = 0; i < size; i += LANES) squares = fused(load(x + i, size - i), load(x + i, size - i), squares);
    const float factor = 1.0f / std::sqrt(sum(squares) / size + epsilon);
    for (Index i = 0; i < size; i += LANES)
        store(out + i, load(weight + i, size - i) * rounded<T>(load(x + i, size - i) * factor), size - i);
}

// Normalise (if `norm` is given) and rotate each head in place. A dimension is paired with the one half a head away.
template <class T>
void rotate(T* x, Index heads, Index size, const T* cos, const T* sin, const T* norm, float epsilon) {
    const Index half = size / 2;
    for (Index h = 0; h < heads; h++, x += size) {
        if (norm) rms_norm(x, x, norm, size, epsilon);
        for (Index i = 0; i < half; i += LANES) {
            const Index left = half - i, j = half + i;
            const Vec a = load(x + i, left), b = load(x + j, left);
            store(x + i, rounded<T>(a * load(cos + i, left)) - rounded<T>(b * load(sin + i, left)), left);
            store(x + j, rounded<T>(b * load(cos + j, left)) + rounded<T>(a * load(sin + j, left)), left);
        }
    }
}

// `x` and `out` are [tokens, hidden]; `cos` and `sin` are [tokens, head size].
// The first `unread` tokens only leave their keys and values, and their output is their input.
template <class T>
void decode(const Member& member, const Decoder<T>& d, const Attention<T>& a, const T* x, const T* cos, const T* sin,
            Index tokens, Index unread, T* workspace, T* out) {
    const Index hidden = d.query.inner, most = std::min(tokens, CHUNK);
    T *normed = workspace, *queries = normed + most * hidden, *attended = queries + most * d.query.outputs;
    T *keys = attended + most * d.query.outputs, *values = keys + most * d.key.outputs;
    T* gated = values + most * d.key.outputs;

    for (Index first = 0, count; first < tokens; first += count, x += count * hidden, out += count * hidden) {
        const bool whole = first >= unread;
        count = std::min(CHUNK, (whole ? tokens : unread) - first);
        auto normalise = [&](const T* from, const T* weight) {
            for (Index t = member.begin(count); t < member.end(count); t++)
                rms_norm(normed + t * hidden, from + t * hidden, weight, hidden, d.epsilon);
            member.wait();
        };
        auto add_to = [&](const T* residual, const Linear<T>& layer, const T* from) {
            matmul(member, layer, from, count, [&](Index t, Index i, Vec v, Index left) {
                const Vec update = rounded<T>(rounded<T>(v) * d.residual_scale);
                store(out + t * hidden + i, load(residual + t * hidden + i, left) + update, left);
            });
            member.wait();
        };

        normalise(x, d.attention_norm);
        if (whole) linear(member, d.query, normed, count, queries);
        linear(member, d.key, normed, count, keys);
        linear(member, d.value, normed, count, values);
        member.wait();
        for (Index t = member.begin(count); t < member.end(count); t++) {
            const T *c = cos + (first + t) * a.size, *s = sin + (first + t) * a.size;
            if (whole) rotate(queries + t * d.query.outputs, a.heads, a.size, c, s, d.query_norm, d.epsilon);
            else std::copy_n(x + t * hidden, hidden, out + t * hidden);
            rotate(keys + t * d.key.outputs, a.kv_heads, a.size, c, s, d.key_norm, d.epsilon);
            append(a, a.tokens[first + t], keys + t * d.key.outputs, values + t * d.key.outputs);
        }
        member.wait();
        if (!whole) continue;
        attend(member, a, first, count, queries, attended);
        member.wait();
        add_to(x, d.output, attended);

        normalise(out, d.mlp_norm);
        linear(member, d.gate, normed, count, gated);
        if (count > BLOCK) member.wait();  // otherwise each member meets only the gate values that it wrote itself
        matmul(member, d.up, normed, count, [&](Index t, Index i, Vec up, Index left) {
            T* at = gated + t * d.gate.outputs + i;
            const Vec gate = load(at, left);
            store(at, rounded<T>(gate / (1.0f + exponential(-gate))) * rounded<T>(up), left);
        });
        member.wait();
        add_to(out, d.down, gated);
    }
}

}  // namespace
