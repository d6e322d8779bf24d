// The Python functions that run a draft head. A head is built from named tensors, and every shape is checked then.
#pragma once

#include <variant>

#include "bind_model.h"
#include "heads.h"

namespace {

inline Parameter read_parameter(Value operand, Index rows, Index columns) {
    const Tensor tensor(operand);
    const float* data = tensor.as<float>({rows, columns});
    return {data, tensor.shape[0], tensor.shape[1]};
}

inline Projection read_projection(Value operand, Index rows, Index columns) {
    return {read_matrix(operand, Format::BF16, rows, columns)};
}

inline Standardiser read_standardiser(Value parts, Index kinds, Index size) {
    const Parameter mean = read_parameter(parts["mean"], kinds, size),
                    basis = read_parameter(parts["basis"], ANY, mean.columns);
    require(basis.rows % mean.rows == 0, "basis", "has the wrong shape");
    return {mean, read_parameter(parts["scale"], mean.rows, mean.columns), basis};
}

// `width` is that of the latent from which the query is made.
inline Shared read_shared(Value parts, Index n_states, Index width) {
    Shared shared{};
    shared.states = read_standardiser(parts["standardise_states"], n_states, ANY);
    const Index hidden_size = shared.states.mean.columns;
    shared.tokens = read_standardiser(parts["standardise_tokens"], 1, hidden_size);
    shared.up = read_projection(parts["output_up"], 2 * width, width);
    shared.down = read_projection(parts["output_down"], width, width);
    shared.n_bonuses = parts["n_bonuses"].integer(1, 64);
    shared.out = read_projection(parts["output"], hidden_size + n_states + 1 + shared.n_bonuses, width);
    shared.norm = read_parameter(parts["output_norm"], 1, width);
    shared.state_shares = read_parameter(parts["state_shares"], n_states, hidden_size);
    return shared;
}

inline Owl read_owl(Value parts) {
    Owl owl{};
    owl.cell_norm = read_parameter(parts["cell_norm"], 1, ANY);
    const Index width = owl.cell_norm.columns;
    owl.cell_shift = read_parameter(parts["cell_shift"], 1, width);
    owl.state_norm = read_parameter(parts["state_norm"], 1, width);
    owl.state_shift = read_parameter(parts["state_shift"], 1, width);
    owl.shared = read_shared(parts, 1, width);
    const Index hidden_size = owl.shared.states.mean.columns;
    owl.first = read_projection(parts["first"], 4 * width, hidden_size);
    owl.later = read_projection(parts["later"], 4 * width, width);
    owl.embedding = read_projection(parts["embedding"], ANY, hidden_size);
    require(owl.embedding.rows == width || owl.embedding.rows == 4 * width, "embedding", "has the wrong shape");
    if (parts["spec_down"].is_none()) return owl;
    owl.spec_down = read_projection(parts["spec_down"], ANY, hidden_size);
    owl.spec_up = read_projection(parts["spec_up"], 4 * width, owl.spec_down.rows);
    owl.spec_share = read_parameter(parts["spec_share"], 1, hidden_size);
    owl.spec_kept = read_parameter(parts["spec_kept"], 1, 1);
    return owl;
}

inline DLiteLayer read_dlite_layer(Value parts, Index width, Index head_dim) {
    DLiteLayer layer{};
    layer.query = read_projection(parts["query"], ANY, width);
    layer.key = read_projection(parts["key"], ANY, width);
    require(layer.key.rows % head_dim == 0 && layer.query.rows % layer.key.rows == 0, "key", "has the wrong shape");
    layer.value = read_projection(parts["value"], layer.key.rows, width);
    layer.output = read_projection(parts["output"], width, layer.query.rows);
    layer.gate = read_projection(parts["gate"], ANY, width);
    layer.up = read_projection(parts["up"], layer.gate.rows, width);
    layer.down = read_projection(parts["down"], width, layer.gate.rows);
    layer.input_norm = read_parameter(parts["input_norm"], 1, width);
    layer.query_norm = read_parameter(parts["query_norm"], 1, head_dim);
    layer.key_norm = read_parameter(parts["key_norm"], 1, head_dim);
    layer.mlp_norm = read_parameter(parts["mlp_norm"], 1, width);
    return layer;
}

inline DLite read_dlite(Value parts) {
    DLite dlite{};
    dlite.masks = read_parameter(parts["masks"], ANY, ANY);
    const Index width = dlite.masks.columns;
    dlite.depths = read_parameter(parts["depths"], ANY, width);
    dlite.latent = read_projection(parts["latent"], ANY, ANY);
    const Index n_states = dlite.depths.rows, rank = dlite.latent.rows;
    require(dlite.latent.columns == rank + width, "latent", "has the wrong shape");
    dlite.shared = read_shared(parts, n_states, rank);
    const Index hidden_size = dlite.shared.states.mean.columns;
    dlite.anchor = read_projection(parts["anchor"], width, hidden_size);
    if (!parts["previous"].is_none()) {
        dlite.previous = read_projection(parts["previous"], rank, hidden_size);
        dlite.recurrence = read_projection(parts["recurrence"], 2 * rank, 2 * rank);
    }
    dlite.context_norm = read_parameter(parts["context_norm"], 1, width);
    dlite.norm = read_parameter(parts["norm"], 1, width);
    dlite.cos = read_parameter(parts["cos"], n_states + 1 + dlite.masks.rows, ANY);
    dlite.sin = read_parameter(parts["sin"], dlite.cos.rows, dlite.cos.columns);
    dlite.epsilon = parts["epsilon"].number();
    for (Index i = 0; i < n_states; i++)
        dlite.contexts.push_back(read_projection(parts["contexts"].at(i), width, hidden_size));
    const Value layers = parts["layers"];
    require(layers.size() > 0, "layers", "is empty");
    for (Index i = 0; i < layers.size(); i++)
        dlite.layers.push_back(read_dlite_layer(layers.at(i), width, dlite.cos.columns));
    return dlite;
}

struct Head {
    static constexpr const char* NAME = "hf_specprefill.Head";

    std::variant<Owl, DLite> network;
};

PyObject* py_make_owl(Value parts) { return make_handle(Head{read_owl(parts)}); }
PyObject* py_make_dlite(Value parts) { return make_handle(Head{read_dlite(parts)}); }

// The arguments are `head` and the fields of `Step`.
PyObject* py_head_step(Value arguments) {
    const Head& head = read_handle<Head>(arguments["head"]);
    const Owl* owl = std::get_if<Owl>(&head.network);
    const bool has_spec = owl && owl->spec_down.data;
    auto run = [&](const auto& network) {
        const Index n_states = network.shared.states.mean.rows, hidden_size = network.shared.states.mean.columns;
        const Tensor embeddings(arguments["embeddings"]);
        Step step{};
        step.n_threads = read_threads(arguments);
        step.embeddings = embeddings.as<float>({ANY, hidden_size});
        step.count = embeddings.shape[0];
        if (arguments["memory"].is_none()) {
            step.raw_states = Tensor(arguments["raw_states"]).as<float>({step.count, n_states, hidden_size});
            if (has_spec)
                step.raw_spec_tokens =
                    (float*)optional_tensor(arguments["raw_spec_tokens"], Format::F32, {step.count, 1, hidden_size});
        } else {
            step.memory = Tensor(arguments["memory"]).as<float>({step.count, network.memory_size()});
        }
        step.states = Tensor(arguments["states"]).as<float>({step.count, n_states, hidden_size});
        step.new_memory = Tensor(arguments["new_memory"]).as<float>({step.count, network.memory_size()});
        step.query = Tensor(arguments["query"]).as<float>({step.count, network.shared.query_size()});
        WithoutGil unlocked;
        run_step(network, step);
    };
    std::visit(run, head.network);
    return none();
}

// `parts` holds the fields of `Run` in their order.
inline Run read_run(Value parts, const Projection& common) {
    Run run{};
    run.count = parts.at(0).integer(1, INT32_MAX);
    if (!parts.at(3).is_none()) {
        run.rare = read_projection(parts.at(1), ANY, common.columns);
        run.seen = read_parameter(parts.at(3), 1, common.rows + run.rare.rows);
    }
    run.bias = read_parameter(parts.at(2), 1, common.rows + run.rare.rows);
    return run;
}

// The arguments are `query`, `k` and the fields of `Scoring`. `followers` has a list for each query, or is None.
PyObject* py_head_top(Value arguments) {
    const Parameter query = read_parameter(arguments["query"], ANY, ANY);
    Scoring scoring{};
    scoring.common = read_projection(arguments["common"], ANY, ANY);
    scoring.forgiven = read_parameter(arguments["forgiven"], 1, 1);
    scoring.crowding = read_parameter(arguments["crowding"], 1, 1);
    const Index n_followers = query.columns - scoring.common.columns - 1;
    require(n_followers >= 0, "query", "has the wrong shape");
    Index n_queries = 0;
    for (Index i = 0; i < arguments["runs"].size(); i++) {
        const Run& run = scoring.runs.emplace_back(read_run(arguments["runs"].at(i), scoring.common));
        require(n_queries + run.count <= query.rows, "runs", "have more queries than there are");
        for (Index end = n_queries + run.count; n_queries < end; n_queries++)
            for (Index j = 0; j < n_followers; j++)
                scoring.followers.push_back(
                    arguments["followers"].at(n_queries).at(j).integer(-1, run.bias.columns - 1));
    }
    require(n_queries == query.rows, "runs", "leave out some queries");
    TopTable best(query.rows, arguments["k"].integer(1, scoring.common.rows));
    const int n_threads = read_threads(arguments);
    {
        WithoutGil unlocked;
        best_candidates(scoring, Rows(query.data, query.rows, query.columns), n_threads, best.k,
                        best.probabilities.data(), best.indices.data());
    }
    return best.to_python();
}

}  // namespace
