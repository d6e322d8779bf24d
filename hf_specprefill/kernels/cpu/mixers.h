// The sublayers in which tokens meet: attention, a gated short convolution, Gated DeltaNet and Mamba2.
#pragma once

#include "sublayer.h"

namespace {

struct SelfAttention {
    // Without `key`, the layer attends to what an earlier one has cached. Without `value`, the key projection serves.
    Matrix query, key, value, output;
    Matrix head_gate;  // gives a sigmoid gate for each head's output, if it is there
    Norm query_norm, key_norm, value_norm;
    bool has_gate;  // each head's rows of `query` are followed by as many for a sigmoid gate on its output
    AttentionRule rule;
    Values sink_logits;  // `rule.sinks`, in the model's type
    Format cache_format;

    Index key_size() const { return rule.n_kv_heads * rule.head_dim; }
    Index workspace() const { return query.rows + 4 * output.columns + 2 * key_size() + 2 * rule.n_heads; }
    Index scratch(const PassSizes& sizes) const { return Attention{rule, sizes}.scratch().size; }

    template <class T>
    void run(Work<T>& work) const {
        using Narrow = std::conditional_t<std::is_same_v<T, float>, F16, T>;
        cache_format == format_of<T>() ? run_with_cache<T, T>(work) : run_with_cache<T, Narrow>(work);
    }

    // Attention works in the type `C` of the cache, which is no wider than that of the activations.
    template <class T, class C>
    void run_with_cache(Work<T>& work) const {
        const SublayerInputs& in = work.inputs;
        const Index first = work.chunk.first, head_dim = rule.head_dim, query_size = output.columns;
        Attention attention{rule, work.sizes, work.chunk.tokens, in.caches.data()};
        const bool has_queries = work.has_output || in.observed;
        constexpr bool NARROWS = !std::is_same_v<T, C>;
        T *projected = work.take(query.rows), *attended = work.take(query_size);
        T *keys = work.take(key_size()), *values = work.take(key_size()), *head_gates = work.take(rule.n_heads);
        T* queries = in.observed ? (T*)in.observed + first * query_size : work.take(query_size);
        C* narrow_queries = NARROWS ? work.template take<C>(query_size) : (C*)queries;
        C* narrow_attended = NARROWS ? work.template take<C>(query_size) : (C*)attended;
        if (sink_logits.data) {
            float* sinks = work.template take<float>(rule.n_heads);
            for (Index h = 0; work.thread.rank == 0 && h < rule.n_heads; h++) sinks[h] = sink_logits[h];
            attention.sinks = sinks;
        }

        if (has_queries) work.project(query, has_gate ? projected : queries);
        if (head_gate.data && work.has_output) work.project(head_gate, head_gates);
        if (key.data) work.project(key, keys);
        if (value.data) work.project(value, values);
        work.thread.barrier();
        work.for_each_token([&](Index t) {
            auto place = [&](T* head, const Norm& norm) {
                if (norm) rms_norm(head, head, norm, head_dim);
                const Index at = (first + t) * in.rotary_dim;
                if (in.cos) rotate(head, in.rotary_dim, (const T*)in.cos + at, (const T*)in.sin + at);
            };
            for (Index at = t * query_size; has_queries && at < (t + 1) * query_size; at += head_dim) {
                if (has_gate) std::copy_n(projected + 2 * at, head_dim, queries + at);
                place(queries + at, query_norm);
                if (in.query_scales)
                    scale(queries + at, queries + at, head_dim, as_float((const T*)in.query_scales + first + t));
                if (NARROWS) convert(queries + at, head_dim, narrow_queries + at);
            }
            if (!key.data) return;
            for (Index at = t * key_size(); at < (t + 1) * key_size(); at += head_dim) {
                if (!value.data) std::copy_n(keys + at, head_dim, values + at);
                if (value_norm) rms_norm(values + at, values + at, value_norm, head_dim);
                place(keys + at, key_norm);
            }
            append<C>(attention, attention.tokens[first + t], keys + t * key_size(), values + t * key_size());
        });
        if (!work.has_output) return;
        attend(work.thread, attention, first, work.chunk.count, narrow_queries, narrow_attended, work.workspace);
        work.thread.barrier();
        if (NARROWS || has_gate || head_gate.data)
            work.for_each_token([&](Index t) {
                if (NARROWS) convert(narrow_attended + t * query_size, query_size, attended + t * query_size);
                for (Index at = t * query_size; has_gate && at < (t + 1) * query_size; at += head_dim)
                    combine(attended + at, attended + at, projected + 2 * at + head_dim, head_dim,
                            [](Vec x, Vec gate) { return x * rounded<T>(sigmoid(gate)); });
                for (Index h = t * rule.n_heads; head_gate.data && h < (t + 1) * rule.n_heads; h++)
                    scale(attended + h * head_dim, attended + h * head_dim, head_dim,
                          rounded<T>(sigmoid(load(head_gates + h, 1)))[0]);
            });
        work.finish(output, attended);
    }
};

// LFM's mixer. `input` gives B, C and x, and the result is C * conv(B * x).
struct GatedConvolution {
    Matrix input, output;
    Convolution convolution;

    Index workspace() const { return 4 * convolution.channels; }
    Index scratch(const PassSizes&) const { return convolution.scratch(); }

    template <class T>
    void run(Work<T>& work) const {
        const Index size = convolution.channels;
        T *projected = work.take(3 * size), *convolved = work.take(size);
        auto multiply = [&](T* by, Index stride, Index part) {
            work.thread.barrier();
            work.for_each_token([&](Index t) {
                T* at = by + t * stride;
                combine(at, at, projected + (3 * t + part) * size, size, [](Vec a, Vec b) { return a * b; });
            });
        };
        work.project(input, projected);
        multiply(projected, 3 * size, 2);
        convolve(work.thread, convolution, work.chunk, work.inputs.convolutions.data(), projected, 3 * size, convolved);
        multiply(convolved, size, 1);
        if (work.has_output) work.finish(output, convolved);
    }
};

// Gated DeltaNet or Mamba2: a convolution, a linear recurrence and a gated norm. The convolution gives DeltaNet's
// queries, keys and values, or Mamba2's values, keys and queries (x, B and C).
struct RecurrentMixer {
    Matrix input, gate, step, rate, output;  // only DeltaNet has `rate`
    Convolution convolution;
    Recurrence shape;
    Values log_speeds, step_biases, skips;  // `A_log`, `dt_bias` and Mamba2's `D`, for each head
    Norm norm;
    Index norm_size;
    bool is_tiled;  // `output` takes the first value head of every key head, then the second, and so on

    Index workspace() const { return 3 * input.rows + 3 * shape.value_size() + 4 * shape.n_heads; }
    Index scratch(const PassSizes& sizes) const {
        return std::max(convolution.scratch(), shape.scratch(sizes.n_uncertain));
    }

    template <class T>
    void run(Work<T>& work) const {
        const Index n_heads = shape.n_heads, key_size = shape.key_size(), value_size = shape.value_size();
        T *projected = work.take(input.rows), *convolved = work.take(input.rows);
        T *gates = work.take(value_size), *gated = work.take(value_size);
        T *raw_steps = work.take(n_heads), *raw_rates = work.take(n_heads);
        auto floats = [&](Index width) { return work.template take<float>(width); };
        const Steps steps{floats(key_size), floats(key_size), floats(value_size), floats(n_heads), floats(n_heads)};
        float* recalled = floats(value_size);

        work.project(input, projected);
        if (work.has_output) work.project(gate, gates);
        work.project(step, raw_steps);
        if (shape.is_delta) work.project(rate, raw_rates);
        work.thread.barrier();
        convolve(work.thread, convolution, work.chunk, work.inputs.convolutions.data(), projected, input.rows,
                 convolved);
        work.thread.barrier();
        work.for_each_token([&](Index t) { prepare(t, convolved + t * input.rows, raw_steps, raw_rates, steps); });
        recur(work.thread, shape, work.chunk, work.inputs.recurrences.data(), steps, recalled);
        work.thread.barrier();
        if (!work.has_output) return;
        work.for_each_token([&](Index t) {
            const Index at = t * value_size;
            gate_and_normalise(recalled + at, steps.values + at, gates + at, gated + at);
        });
        work.finish(output, gated);
    }

    template <class T>
    void prepare(Index t, const T* x, const T* raw_steps, const T* raw_rates, const Steps& steps) const {
        const Index key_dim = shape.key_dim, key_size = shape.key_size(), value_size = shape.value_size();
        float *queries = steps.queries + t * key_size, *keys = steps.keys + t * key_size;
        convert(x + (shape.is_delta ? 0 : value_size + key_size), key_size, queries);
        convert(x + (shape.is_delta ? key_size : value_size), key_size, keys);
        convert(x + (shape.is_delta ? 2 * key_size : 0), value_size, steps.values + t * value_size);
        auto set_length = [&](float* head, float length) {
            scale(head, head, key_dim, length / std::sqrt(sum_of_squares(head, key_dim) + 1e-6f));
        };
        for (Index at = 0; shape.is_delta && at < key_size; at += key_dim) {
            set_length(queries + at, 1 / std::sqrt(float(key_dim)));
            set_length(keys + at, 1);
        }
        for (Index head = 0, at = t * shape.n_heads; head < shape.n_heads; head++, at++) {
            const float time = softplus(as_float(raw_steps + at) + step_biases[head]);
            steps.log_decays[at] = -std::exp(log_speeds[head]) * time;
            steps.rates[at] = shape.is_delta ? rounded<T>(sigmoid(load(raw_rates + at, 1)))[0] : time;
        }
    }

    // DeltaNet normalises each head and then applies the gate. Mamba2 adds its input, gates, and normalises groups.
    template <class T>
    void gate_and_normalise(float* recalled, const float* values, const T* gates, T* out) const {
        const Index size = shape.value_size(), value_dim = shape.value_dim;
        auto gated = [](Vec x, Vec gate) { return x * silu(gate); };
        for (Index head = 0, at = 0; at < size; head++, at += value_dim) {
            const float skip = shape.is_delta ? 0 : skips[head];
            combine(recalled + at, recalled + at, values + at, value_dim,
                    [&](Vec y, Vec x) { return rounded<T>(y + x * skip); });
        }
        if (!shape.is_delta) {
            combine(recalled, recalled, gates, size, gated);
            for (Index at = 0; at < size; at += norm_size) rms_norm(out + at, recalled + at, norm, norm_size, at);
            return;
        }
        const Index group = is_tiled ? shape.n_heads / shape.n_key_heads : 1;
        for (Index head = 0, at = 0; at < size; head++, at += value_dim) {
            T* to = out + (head % group * shape.n_key_heads + head / group) * value_dim;
            rms_norm(to, recalled + at, norm, value_dim);
            combine(to, to, gates + at, value_dim, gated);
        }
    }
};

}  // namespace
