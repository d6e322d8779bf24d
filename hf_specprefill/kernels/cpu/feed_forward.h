// The sublayers that treat each token alone: an MLP, and a mixture of experts.
#pragma once

#include "sublayer.h"
#include "transposed.h"

namespace {

// What gpt-oss has in place of activation(gate) * up. In other models `limit` is 0.
struct Clamp {
    float limit, slope;

    template <class T>
    Vec apply(Vec gate, Vec up) const {
        gate = -larger(-gate, splat(-limit));
        up = larger(-larger(-up, splat(-limit)), splat(-limit));
        return rounded<T>(up + 1.0f) * rounded<T>(gate * rounded<T>(sigmoid(rounded<T>(gate * slope))));
    }
};

// down(activation(gate x) * up x). Without `up` the factor is the pass's input for this layer, or there is none.
struct Mlp {
    Matrix gate, up, down;
    Activation activation;
    Clamp clamp = {};

    Index workspace() const { return gate.rows; }
    Index scratch(const PassSizes&) const { return 0; }

    // gated = activation(gate x) * up x, after the next barrier.
    template <class T>
    void multiply_gated(const Thread& thread, const T* x, Index count, T* gated) const {
        const StoreTo<T> keep{gated, gate.rows};
        auto apply = [keep, activation = activation, clamp = clamp](Index t, Index i, Vec product, Index left) {
            const Vec first = load(keep.out + t * keep.width + i, left), second = rounded<T>(product);
            keep(t, i, clamp.limit ? clamp.apply<T>(first, second) : rounded<T>(activate(activation, first)) * second,
                 left);
        };
        matmul_both(thread, product_of<T>(gate, keep), product_of<T>(up, apply), x, count);
    }

    // The inputs of `down`, which are complete when this returns.
    template <class T>
    T* expand(Work<T>& work) const {
        T* gated = work.take(gate.rows);
        up.data ? multiply_gated(work.thread, work.normed, work.chunk.count, gated) : work.project(gate, gated);
        work.thread.barrier();
        if (up.data) return gated;
        const T* factors = (const T*)work.inputs.layer_input;
        work.for_each_token([&](Index t) {
            T* at = gated + t * gate.rows;
            combine(
                at, at, factors ? factors + (work.chunk.first + t) * gate.rows : at, gate.rows,
                [&](Vec x, Vec factor) { return rounded<T>(activate(activation, x)) * (factors ? factor : splat(1)); });
        });
        return gated;
    }

    template <class T>
    void run(Work<T>& work) const {
        work.finish(down, expand(work));
    }
};

// Each token goes through the `top_k` experts that its router likes best, and through the shared one if there is one.
// The tokens are sorted by expert, so an expert's weights are read once in a chunk, and only if a token needs them.
struct MoE {
    Matrix router;                 // it may be in fp32 beside narrower activations
    bool has_sigmoid, normalises;  // scores come from a sigmoid or else a softmax, and the chosen ones may sum to 1
    bool rounds_scores;
    float epsilon, weight_scale;
    Values choice_biases;  // which count for the choice and not for the weights
    Values expert_scales;  // which count for the weights and not for the choice
    Index top_k;
    Matrix gate_up, down;  // the rows of all experts, one expert after the other
    Index inner_size;
    bool has_up;
    bool is_transposed;  // a row is then for an input, and the columns of gate and up alternate
    const void *gate_up_biases, *down_biases;
    Activation activation;
    Clamp clamp;
    Mlp shared;
    Matrix shared_gate;
    // In Gemma 4, the router and the experts normalise the hidden states for themselves, and both results have norms.
    Norm router_norm, experts_norm, experts_output_norm, shared_output_norm;
    float router_scale;

    Index n_experts() const { return router.rows; }
    Index workspace() const {
        return 3 * n_experts() + 2 + top_k * (3 + router.columns + inner_size) + shared.gate.rows + 2 * router.columns;
    }
    Index scratch(const PassSizes&) const {
        return is_transposed ? transposed_scratch(router.columns, 2 * inner_size) : 0;
    }

    template <class T>
    Mlp expert(Index index) const {
        auto part = [](const Matrix& all, const void* biases, Index place, Index rows) {
            Matrix one = all.part(place * rows, rows);
            if (biases) one.bias = (const T*)biases + place * rows;
            return one;
        };
        return {part(gate_up, gate_up_biases, (1 + has_up) * index, inner_size),
                has_up ? part(gate_up, gate_up_biases, 2 * index + 1, inner_size) : Matrix{},
                part(down, down_biases, index, router.columns), activation, clamp};
    }

    // The inputs of one expert's `down` for its tokens `x`.
    template <class T>
    void expand(const Thread& thread, Index index, const T* x, Index count, T* inner) const {
        if (is_transposed) {
            const T* bias = (const T*)gate_up_biases + 2 * index * inner_size;
            const Matrix matrix = gate_up.part(index * router.columns, router.columns);
            return transposed_matmul(thread, matrix, bias, x, count, [&](Index t, Index i, const float* sums) {
                Vec gate = {}, up = {};
                for (int lane = 0; lane < LANES; lane++) gate[lane] = sums[2 * lane], up[lane] = sums[2 * lane + 1];
                store(inner + t * inner_size + i / 2, clamp.apply<T>(rounded<T>(gate), rounded<T>(up)));
            });
        }
        const Mlp mlp = expert<T>(index);
        if (has_up) return mlp.multiply_gated(thread, x, count, inner);
        matmul(thread, mlp.gate, x, count, [&](Index t, Index i, Vec product, Index left) {
            store(inner + t * inner_size + i, activate(activation, rounded<T>(product)), left);
        });
    }

    template <class T>
    void contract(const Thread& thread, Index index, const T* inner, Index count, T* out) const {
        if (!is_transposed) return linear(thread, expert<T>(index).down, inner, count, out);
        const T* bias = (const T*)down_biases + index * router.columns;
        transposed_matmul(
            thread, down.part(index * inner_size, inner_size), bias, inner, count,
            [&](Index t, Index i, const float* sums) { convert(sums, STEP, out + t * router.columns + i); });
    }

    // Start on the router's logits. They go to `wide` if the router is in fp32, and else to `narrow`.
    template <class T>
    void ask_router(Work<T>& work, T* narrow, float* wide) const {
        const Index size = work.hidden_size, count = work.chunk.count;
        float* inputs = work.template take<float>(size);
        const bool is_wide = router.format == Format::F32;
        if (!router_norm && (!is_wide || std::is_same_v<T, float>))
            return work.project(router, is_wide ? (T*)wide : narrow);
        work.for_each_token([&](Index t) {
            T* normed = work.normed + t * size;
            if (!router_norm) return convert(normed, size, inputs + t * size);
            T* own = (T*)inputs + t * size;
            rms_norm(own, work.hidden + t * size, router_norm, size);
            scale(own, own, size, router_scale);
        });
        if (is_wide) return linear(work.thread, router, inputs, count, wide);
        linear(work.thread, router, (const T*)inputs, count, narrow);
    }

    // Choose one token's experts. Among equal scores the first expert wins.
    template <class T>
    void route(const T* logits, float* scores, int32_t* chosen, float* weights) const {
        const Index count = n_experts();
        if (router.format != Format::F32) convert(logits, count, scores);
        const float peak = *std::max_element(scores, scores + count);
        combine(scores, scores, scores, count, [&](Vec x, Vec) {
            return !has_sigmoid ? exponential(x - peak) : rounds_scores ? rounded<T>(sigmoid(x)) : sigmoid(x);
        });
        float total = 0, chosen_total = 0;
        for (Index e = 0; e < count; e++) total += scores[e];
        for (Index k = 0; k < top_k; k++) {
            Index best = -1;
            float best_score = 0;
            for (Index e = 0; e < count; e++) {
                const float score = choice_biases.data ? scores[e] + choice_biases[e] : scores[e];
                if ((best < 0 || score > best_score) && std::find(chosen, chosen + k, e) == chosen + k)
                    best = e, best_score = score;
            }
            chosen[k] = best;
            chosen_total += weights[k] = scores[best];
        }
        const float divisor = normalises ? chosen_total + epsilon : has_sigmoid ? 1 : total;
        for (Index k = 0; k < top_k; k++)
            weights[k] =
                rounded<T>(weights[k] / divisor * (expert_scales.data ? expert_scales[chosen[k]] : weight_scale));
    }

    template <class T>
    void run(Work<T>& work) const {
        const Thread& thread = work.thread;
        const Index size = work.hidden_size, n_choices = work.chunk.count * top_k;
        T *logits = work.take(n_experts()), *shared_logits = work.take(1), *shared_results = work.take(size);
        float *scores = work.template take<float>(n_experts()), *weights = work.template take<float>(top_k);
        int32_t *chosen = work.template take<int32_t>(top_k), *places = work.template take<int32_t>(top_k);
        int32_t* starts = work.template take<int32_t>(n_experts() + 1);  // of each expert's rows in `sorted`
        T *sorted = work.take(top_k * size), *gated = work.take(top_k * inner_size);

        ask_router(work, logits, scores);
        if (shared_gate.data) work.project(shared_gate, shared_logits);
        if (shared.gate.data) linear(thread, shared.down, shared.expand(work), work.chunk.count, shared_results);
        thread.barrier();
        work.for_each_token([&](Index t) {
            route(logits + t * n_experts(), scores + t * n_experts(), chosen + t * top_k, weights + t * top_k);
        });
        if (thread.rank == 0) {  // a counting sort
            std::fill_n(starts, n_experts() + 1, 0);
            for (Index i = 0; i < n_choices; i++) places[i] = starts[chosen[i] + 1]++;
            for (Index e = 0; e < n_experts(); e++) starts[e + 1] += starts[e];
            for (Index i = 0; i < n_choices; i++) places[i] += starts[chosen[i]];
        }
        thread.barrier();
        for (Index i = thread.begin(n_choices); i < thread.end(n_choices); i++)
            if (experts_norm)
                rms_norm(sorted + places[i] * size, work.hidden + i / top_k * size, experts_norm, size);
            else
                std::copy_n(work.normed + i / top_k * size, size, sorted + places[i] * size);
        thread.barrier();

        // An expert with little of the work goes to one thread, which then waits for no other and repeats nothing.
        const Index most_alone = std::min(MOST_ALONE, n_choices / (4 * thread.n_threads));
        auto count = [&](Index e) { return starts[e + 1] - starts[e]; };
        auto first_half = [&](const Thread& by, Index e) {
            expand(by, e, sorted + starts[e] * size, count(e), gated + starts[e] * inner_size);
        };
        auto second_half = [&](const Thread& by, Index e) {
            contract(by, e, gated + starts[e] * inner_size, count(e), sorted + starts[e] * size);
        };
        for (Index e = 0; e < n_experts(); e++)
            if (count(e) > most_alone) first_half(thread, e);
        auto take = thread.on_demand(most_alone ? n_experts() : 0);
        for (Index e; (e = take()) >= 0;)
            if (count(e) && count(e) <= most_alone)
                thread.alone([&](const Thread& one) { first_half(one, e), second_half(one, e); });
        thread.barrier();
        for (Index e = 0; e < n_experts(); e++)
            if (count(e) > most_alone) second_half(thread, e);
        thread.barrier();

        work.for_each_token([&](Index t) {
            const Vec share = shared_gate.data ? rounded<T>(sigmoid(splat(as_float(shared_logits + t)))) : splat(1);
            T *result = work.normed + t * size, *of_shared = shared_results + t * size;
            for (Index i = 0; i < size; i += LANES) {
                Vec total = {};
                for (Index k = t * top_k; k < (t + 1) * top_k; k++)
                    total += rounded<T>(load(sorted + places[k] * size + i, size - i) * weights[k]);
                store(result + i, total, size - i);
            }
            if (experts_output_norm) rms_norm(result, result, experts_output_norm, size);
            if (shared.gate.data) {
                if (shared_output_norm) rms_norm(of_shared, of_shared, shared_output_norm, size);
                combine(result, result, of_shared, size, [&](Vec a, Vec b) { return a + rounded<T>(share * b); });
            }
            work.add_result(t, result);
        });
    }
};

}  // namespace
