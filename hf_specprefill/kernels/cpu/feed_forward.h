// The sublayers that treat each token alone: an MLP, and a mixture of experts.
#pragma once

#include "sublayer.h"

namespace {

// down(activation(gate x) * up x). Without `up` the factor is the pass's input for this layer, or there is none.
struct Mlp {
    Matrix gate, up, down;
    Activation activation;

    Index workspace() const { return gate.rows; }
    Index scratch(const PassSizes&) const { return matmul_scratch(std::max(gate.columns, gate.rows)); }

    // `gated` holds the products of `gate`. Up to BLOCK tokens, a thread meets only those that it wrote itself.
    template <class T>
    __attribute__((noinline)) void multiply_by_up(const Thread& thread, const T* x, Index count, T* gated) const {
        matmul(thread, up, x, count, [&](Index t, Index i, Vec product, Index left) {
            T* at = gated + t * gate.rows + i;
            store(at, rounded<T>(activate(activation, load(at, left))) * rounded<T>(product), left);
        });
    }

    // The inputs of `down`, which are complete when this returns.
    template <class T>
    T* expand(Work<T>& work) const {
        T* gated = work.take(gate.rows);
        work.project(gate, gated);
        if (!up.data || work.chunk.count > BLOCK) work.thread.barrier();
        if (up.data) {
            multiply_by_up(work.thread, work.normed, work.chunk.count, gated);
            work.thread.barrier();
            return gated;
        }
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
    Matrix router;
    bool has_sigmoid, normalises;  // scores come from a sigmoid or else a softmax, and the chosen ones may sum to 1
    float epsilon, weight_scale;
    Values choice_biases;  // which count for the choice and not for the weights
    Index top_k;
    Matrix gate_up, down;  // the rows of all experts, one expert after the other
    Activation activation;
    Mlp shared;
    Matrix shared_gate;

    Index n_experts() const { return router.rows; }
    Index workspace() const {
        return 3 * n_experts() + 2 + top_k * (3 + router.columns + down.columns) + shared.gate.rows + router.columns;
    }
    Index scratch(const PassSizes&) const {
        return matmul_scratch(std::max({router.columns, down.columns, shared.gate.rows}));
    }

    Mlp expert(Index index) const {
        const Index size = down.columns;
        return {gate_up.part(2 * index * size, size), gate_up.part((2 * index + 1) * size, size),
                down.part(index * router.columns, router.columns), activation};
    }

    // Choose one token's experts. Among equal scores the first expert wins.
    template <class T>
    void route(const T* logits, float* scores, int32_t* chosen, float* weights) const {
        const Index count = n_experts();
        convert(logits, count, scores);
        const float peak = *std::max_element(scores, scores + count);
        combine(scores, scores, scores, count,
                [&](Vec x, Vec) { return has_sigmoid ? rounded<T>(sigmoid(x)) : exponential(x - peak); });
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
        for (Index k = 0; k < top_k; k++) weights[k] = rounded<T>(weights[k] / divisor * weight_scale);
    }

    template <class T>
    void run(Work<T>& work) const {
        const Thread& thread = work.thread;
        const Index size = work.hidden_size, n_choices = work.chunk.count * top_k;
        T *logits = work.take(n_experts()), *shared_logits = work.take(1), *shared_results = work.take(size);
        float *scores = work.template take<float>(n_experts()), *weights = work.template take<float>(top_k);
        int32_t *chosen = work.template take<int32_t>(top_k), *places = work.template take<int32_t>(top_k);
        int32_t* starts = work.template take<int32_t>(n_experts() + 1);  // of each expert's rows in `sorted`
        T *sorted = work.take(top_k * size), *gated = work.take(top_k * down.columns);

        work.project(router, logits);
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
            std::copy_n(work.normed + i / top_k * size, size, sorted + places[i] * size);
        thread.barrier();

        auto for_each_expert = [&](auto&& body) {
            for (Index e = 0; e < n_experts(); e++)
                if (const Index count = starts[e + 1] - starts[e])
                    body(expert(e), count, sorted + starts[e] * size, gated + starts[e] * down.columns);
            thread.barrier();
        };
        for_each_expert([&](const Mlp& mlp, Index count, T* x, T* inner) {
            linear(thread, mlp.gate, x, count, inner);
            if (count > BLOCK) thread.barrier();
            mlp.multiply_by_up(thread, x, count, inner);
        });
        for_each_expert(
            [&](const Mlp& mlp, Index count, T* x, T* inner) { linear(thread, mlp.down, inner, count, x); });

        work.for_each_token([&](Index t) {
            const Vec share = shared_gate.data ? rounded<T>(sigmoid(splat(as_float(shared_logits + t)))) : splat(1);
            T* result = work.normed + t * size;
            for (Index i = 0; i < size; i += LANES) {
                Vec total = {};
                for (Index k = t * top_k; k < (t + 1) * top_k; k++)
                    total += rounded<T>(load(sorted + places[k] * size + i, size - i) * weights[k]);
                if (shared.gate.data)
                    total = rounded<T>(total) + rounded<T>(share * load(shared_results + t * size + i, size - i));
                store(result + i, total, size - i);
            }
            work.add_result(t, result);
        });
    }
};

}  // namespace
