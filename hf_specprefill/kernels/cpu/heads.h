// The steps of the heads that borrow their target's tables. drafters/heads/ holds the reference in torch.
#pragma once

#include "rows.h"
#include "top.h"

namespace {

struct Standardiser {
    Parameter mean, scale, basis;

    Rows operator()(Rows x) const {  // the rows take the kinds in turn
        const Index rank = basis.rows / mean.rows;
        std::vector<float> parts(rank);
        for (Index r = 0; r < x.count; r++) {
            const Index kind = r % mean.rows;
            for (Index i = 0; i < x.size; i++) x[r][i] = (x[r][i] - mean[kind][i]) * scale[kind][i];
            for (Index j = 0; j < rank; j++) parts[j] = dot(x[r], basis[kind * rank + j], x.size);
            for (Index j = 0; j < rank; j++) add_scaled(x[r], basis[kind * rank + j], x.size, -parts[j]);
        }
        return x;
    }
};

struct Shared {
    Standardiser states, tokens;
    Projection up, down, out;
    Parameter norm, state_shares;
    Index n_bonuses;

    Index query_size() const { return state_shares.columns + n_bonuses; }
};

// One step's inputs and results. The first step fills in `states`, where later ones read them.
struct Step {
    int n_threads;
    Index count;
    const float *embeddings, *raw_states, *raw_spec_tokens, *memory;
    float *states, *new_memory, *query;
};

inline Rows make_query(const Shared& h, const Step& s, Rows latent, const Rows& token) {
    const Index width = latent.size, layers = h.state_shares.rows, hidden = h.state_shares.columns;
    const Rows both = h.up(normalised(latent), s.n_threads);
    latent = latent + h.down(mapped(both.columns(0, width), silu) * both.columns(width, width), s.n_threads);
    const Rows out = h.out(normalised(latent, h.norm), s.n_threads);
    Rows query(s.count, h.query_size());
    for (Index r = 0; r < s.count; r++) {
        const float* shares = out[r] + hidden;
        add_scaled(query[r], out[r], hidden, 2);
        for (Index l = 0; l < layers; l++)
            for (Index i = 0; i < hidden; i++)
                query[r][i] += (shares[l] + 4 * h.state_shares[l][i]) * s.states[(r * layers + l) * hidden + i];
        add_scaled(query[r], token[r], hidden, shares[layers]);
        std::copy_n(shares + layers + 1, h.n_bonuses, query[r] + hidden);
    }
    return query;
}

inline Rows prepare_states(const Shared& h, const float* raw, Index count) {
    return h.states(normalised(Rows(raw, count * h.states.mean.rows, h.states.mean.columns)));
}

struct Owl {
    Shared shared;
    Projection first, later, embedding, spec_down, spec_up;
    Parameter cell_norm, cell_shift, state_norm, state_shift, spec_share, spec_kept;

    Index memory_size() const { return 2 * cell_norm.columns; }
};

inline void run_step(const Owl& h, const Step& s) {
    const Index width = h.cell_norm.columns, hidden = h.first.columns;
    const Rows token = h.shared.tokens(Rows(s.embeddings, s.count, hidden)), embedded = h.embedding(token, s.n_threads);
    Rows gates(0, 0), spec_token(0, 0), cell(s.count, width);
    if (s.raw_states) {
        const Rows states = prepare_states(h.shared, s.raw_states, s.count);
        states.copy_to(s.states);
        gates = h.first(states, s.n_threads);
        if (s.raw_spec_tokens) {
            spec_token = prepare_states(h.shared, s.raw_spec_tokens, s.count);
            gates = gates + h.spec_up(h.spec_down(spec_token, s.n_threads), s.n_threads);
        }
    } else {
        const Rows memory(s.memory, s.count, 2 * width);
        gates = h.later(memory.columns(0, width), s.n_threads);
        cell = memory.columns(width, width);
    }
    auto gate = [&](Index g) {
        return gates.columns(g * width, width) + embedded.columns(g * width % embedded.size, width);
    };
    auto activated = [&](const Rows& x, const Parameter& weight, const Parameter& shift) {
        Rows y = normalised(x, weight);
        for (Index r = 0; r < y.count; r++) add_scaled(y[r], shift[0], width);
        return mapped(y, gelu);
    };
    cell = mapped(gate(0), sigmoid) * cell + mapped(gate(1), sigmoid) * activated(gate(3), h.cell_norm, h.cell_shift);
    const Rows state = mapped(gate(2), sigmoid) * activated(cell, h.state_norm, h.state_shift);
    beside(state, cell).copy_to(s.new_memory);
    Rows query = make_query(h.shared, s, state, token);
    for (Index r = 0; r < spec_token.count; r++)
        for (Index i = 0; i < query.size; i++)
            query[r][i] = h.spec_kept[0][0] * query[r][i] + (i < hidden ? h.spec_share[0][i] * spec_token[r][i] : 0);
    query.copy_to(s.query);
}

struct DLiteLayer {
    Projection query, key, value, output, gate, up, down;
    Parameter input_norm, query_norm, key_norm, mlp_norm;
};

struct DLite {
    Shared shared;
    Projection anchor, previous, recurrence, latent;
    Parameter masks, depths, context_norm, norm, cos, sin;
    float epsilon;
    std::vector<Projection> contexts;
    std::vector<DLiteLayer> layers;

    Index memory_size() const { return latent.rows + masks.rows * masks.columns; }
};

// Each of `n_blocks` has the same number of rows in `inputs`. This is what its last `count` gather from all of them.
inline Rows block_attention(const DLite& h, const DLiteLayer& layer, const Rows& inputs, Index n_blocks, Index count,
                            int n_threads) {
    const Index size = layer.query_norm.columns, length = inputs.count / n_blocks;
    auto rotated = [&](const Rows& heads, const Parameter& norm) {
        const Rows x = normalised(heads, norm, h.epsilon);
        Rows y(x.count, x.size);
        for (Index r = 0, each = x.count / n_blocks; r < x.count; r++) {
            const Index position = length - each + r % each;
            for (Index first = 0; first < x.size; first += size)
                for (Index i = 0, other = size / 2; i < size; i++, other = other + 1 < size ? other + 1 : 0)
                    y[r][first + i] = x[r][first + i] * h.cos[position][i] + x[r][first + other] * h.sin[position][i];
        }
        return y;
    };
    const Rows queries = rotated(layer.query(inputs.last_of_each(n_blocks, count), n_threads), layer.query_norm);
    const Rows keys = rotated(layer.key(inputs, n_threads), layer.key_norm), values = layer.value(inputs, n_threads);
    Rows mixed(queries.count, queries.size);
    std::vector<float> scores(length);
    for (Index r = 0; r < queries.count; r++)
        for (Index head = 0, first = r / count * length; head < queries.size / size; head++) {
            const Index query_offset = head * size, key_offset = head / (queries.size / keys.size) * size;
            for (Index j = 0; j < length; j++)
                scores[j] = dot(queries[r] + query_offset, keys[first + j] + key_offset, size) / std::sqrt(size);
            float peak = *std::max_element(scores.begin(), scores.end()), total = 0;
            for (float& score : scores) {
                score = std::exp(score - peak);
                total += score;
            }
            for (Index j = 0; j < length; j++)
                add_scaled(mixed[r] + query_offset, values[first + j] + key_offset, size, scores[j] / total);
        }
    return layer.output(mixed, n_threads);
}

// For each token, the outputs of its block's masks side by side. `states` has a row for each token and tapped layer.
inline Rows dlite_blocks(const DLite& h, const Rows& states, const Rows& token, int n_threads) {
    const Index n_blocks = token.count, n_states = h.depths.rows, width = h.masks.columns, layers = h.layers.size();
    const float epsilon = h.epsilon;
    Rows start = h.anchor(token, n_threads), context(states.count, width);
    for (Index l = 0; l < n_states; l++) {
        const Rows projected =
            h.contexts[l](states.reshaped(n_blocks).columns(l * states.size, states.size), n_threads);
        for (Index b = 0; b < n_blocks; b++) {
            add_scaled(context[b * n_states + l], h.depths[l], width);
            add_scaled(context[b * n_states + l], projected[b], width);
            add_scaled(start[b], projected[b], width, 1 / std::sqrt(n_states));
        }
    }
    context = normalised(context, h.context_norm, epsilon).reshaped(n_blocks);
    const Index block_size = 1 + h.masks.rows;
    Rows block(n_blocks * block_size, width);
    for (Index r = 0; r < block.count; r++) {
        add_scaled(block[r], start[r / block_size], width);
        if (r % block_size) add_scaled(block[r], h.masks[r % block_size - 1], width);
    }
    for (Index l = 0; l < layers; l++) {
        const DLiteLayer& layer = h.layers[l];
        const Index count = block_size - (l == layers - 1);
        const Rows inputs = beside(context, normalised(block, layer.input_norm, epsilon).reshaped(n_blocks))
                                .reshaped(n_blocks * (n_states + block_size));
        block = block.last_of_each(n_blocks, count) + block_attention(h, layer, inputs, n_blocks, count, n_threads);
        const Rows x = normalised(block, layer.mlp_norm, epsilon);
        block = block + layer.down(mapped(layer.gate(x, n_threads), silu) * layer.up(x, n_threads), n_threads);
    }
    return normalised(block, h.norm, epsilon).reshaped(n_blocks);
}

inline void run_step(const DLite& h, const Step& s) {
    const Index width = h.masks.columns, rank = h.latent.rows, size = h.memory_size();
    Rows token = h.shared.tokens(Rows(s.embeddings, s.count, h.anchor.columns)), memory(0, 0);
    if (s.raw_states) {
        const Rows states = prepare_states(h.shared, s.raw_states, s.count);
        states.copy_to(s.states);
        memory = beside(Rows(s.count, rank), dlite_blocks(h, states, token, s.n_threads));
    } else {
        memory = Rows(s.memory, s.count, size);
    }
    Rows state = memory.columns(0, rank);
    const Rows hidden = memory.columns(rank, width);
    if (h.previous.data) {
        const Rows both = h.recurrence(beside(state, h.previous(token, s.n_threads)), s.n_threads);
        const Rows kept = mapped(both.columns(0, rank), sigmoid),
                   update = mapped(both.columns(rank, rank), hyperbolic_tangent);
        state = kept * state + mapped(kept, [](Vec x) { return 1.0f - x; }) * update;
    } else {
        token = Rows(s.count, token.size);
    }
    beside(beside(state, memory.columns(rank + width, size - rank - width)), hidden).copy_to(s.new_memory);
    make_query(h.shared, s, h.latent(beside(state, hidden), s.n_threads), token).copy_to(s.query);
}

// `count` consecutive queries, and the candidates of their sequence beyond the common ones. `seen` may be absent.
struct Run {
    Index count;
    Projection rare;
    Parameter bias, seen;
};

struct Scoring {
    Projection common;
    Parameter forgiven, crowding;
    std::vector<Run> runs;
    std::vector<Index> followers;  // for each query and each bonus after its first, a place or -1
};

// Write the places of a row's `k` largest logits, and their probabilities among all of them.
inline void likeliest(const float* row, Index size, Index k, float* probabilities, int64_t* places) {
    top(row, size, k, probabilities, places);
    const float peak = row[places[0]];
    Vec total = {};
    Index i = 0;
    for (; i + LANES <= size; i += LANES) total += exponential(load(row + i) - peak);
    float all = sum(total);
    for (; i < size; i++) all += std::exp(row[i] - peak);
    for (Index j = 0; j < k; j++) probabilities[j] = probabilities[j] > 0 ? std::exp(row[places[j]] - peak) / all : 0;
}

// For each query, the places of the `k` likeliest candidates and their probabilities.
inline void best_candidates(const Scoring& s, const Rows& query, int n_threads, Index k, float* probabilities,
                            int64_t* places) {
    const Index hidden = s.common.columns, n_followers = s.followers.size() / query.count;
    const Rows vectors = query.columns(0, hidden), common = s.common(vectors, n_threads);
    Index r = 0;
    for (const Run& run : s.runs) {
        Rows logits(common[r], run.count, common.size);
        const float *bias = run.bias[0], *seen = run.seen[0], forgiven = s.forgiven[0][0];
        if (seen) logits = beside(logits, run.rare(Rows(vectors[r], run.count, hidden), n_threads));
        const Index size = logits.size;
        const float crowding = seen ? s.crowding[0][0] * std::log1p(dot(seen, seen, size)) : 0;
        for (float* row = logits[0]; row < logits[run.count]; row += size, r++) {
            const float *bonuses = query[r] + hidden, bonus = bonuses[0] + 2 - crowding;
            add_scaled(row, bias, size);
            if (seen)
                for (Index i = 0; i < size; i++) row[i] += seen[i] * (bonus - forgiven * bias[i]);
            for (Index j = 0; j < n_followers; j++)
                if (const Index place = s.followers[r * n_followers + j]; place >= 0)
                    row[place] += bonuses[1 + j] + 0.5f;
            likeliest(row, size, k, probabilities + r * k, places + r * k);
        }
    }
}

}  // namespace
