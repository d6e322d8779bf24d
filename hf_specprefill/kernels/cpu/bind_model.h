// The Python functions that run a model: a linear layer, attention, the whole stack of layers, and what follows a pass.
#pragma once

#include "boundary.h"
#include "decoder.h"
#include "quantise.h"
#include "top.h"

namespace {

inline int read_threads(Value arguments) { return arguments["n_threads"].integer(1, 4096); }

// The tokens of a pass, from a (past, count, parents or None) for each segment.
struct Layout {
    std::vector<Token> tokens;
    std::vector<Index> lengths;  // of each segment's sequence, with the new tokens
    Index max_count = 0;

    explicit Layout(Value segments) {
        require(segments.size() > 0, segments.name, "is empty");
        for (int32_t segment = 0; segment < segments.size(); segment++) {
            const Value fields = segments.at(segment), parents = fields.at(2);
            const int32_t past = fields.at(0).integer(0, 1 << 29), count = fields.at(1).integer(1, 1 << 29);
            const int32_t first = tokens.size();
            tokens.push_back({segment, past, past, -1});
            for (int32_t node = 1; node < count; node++) {
                const int32_t parent = first + (parents.is_none() ? node - 1 : parents.at(node).integer(0, node - 1));
                tokens.push_back({segment, past + node, tokens[parent].path_index + 1, parent});
            }
            lengths.push_back(past + count);
            max_count = std::max<Index>(max_count, count);
        }
    }

    // One layer's caches, from a (keys, values) for each segment.
    std::vector<Cache> read_caches(Value buffers, Format format, const AttentionRule& rule) const {
        std::vector<Cache> caches;
        for (size_t segment = 0; segment < lengths.size(); segment++) {
            const Tensor keys(buffers.at(segment).at(0)), values(buffers.at(segment).at(1));
            keys.expect(format, {rule.n_kv_heads, ANY, rule.head_dim});
            values.expect(format, {rule.n_kv_heads, keys.shape[1], rule.head_dim});
            require(lengths[segment] <= keys.shape[1], buffers.name, "has no room for the new tokens");
            caches.push_back({keys.data, values.data, keys.shape[1]});
        }
        return caches;
    }

    Attention attention(const AttentionRule& rule, const std::vector<Cache>& caches) const {
        return {rule, tokens.data(), caches.data(), *std::max_element(lengths.begin(), lengths.end()), max_count};
    }
};

inline AttentionRule read_rule(Value settings, Index n_heads, Index n_kv_heads, Index head_dim) {
    require(n_heads % n_kv_heads == 0, "the query heads", "do not form a group for each key head");
    const Value window = settings["window"], softcap = settings["softcap"];
    return {n_heads,
            n_kv_heads,
            head_dim,
            window.is_none() ? 0 : window.integer(1, INT32_MAX),
            settings["scale"].number(),
            softcap.is_none() ? 0 : softcap.number(),
            (const float*)optional_tensor(settings["sinks"], Format::F32, {n_heads})};
}

// out [tokens, rows] = x [tokens, columns] times the matrix.
PyObject* py_linear(Value arguments) {
    const Tensor x(arguments["x"]), out(arguments["out"]);
    const Matrix matrix = read_matrix(arguments["matrix"], x.format, ANY, ANY);
    const int n_threads = read_threads(arguments);
    with_element_type(x.format, [&](auto element) {
        using T = decltype(element);
        const T* input = x.as<T>({ANY, matrix.columns});
        T* output = out.as<T>({x.shape[0], matrix.rows});
        WithoutGil unlocked;
        run_threads(n_threads, matmul_scratch(matrix.columns),
                    [&](Thread thread) { linear(thread, matrix, input, x.shape[0], output); });
    });
    return none();
}

// Round `weight` into the panels `out` of `format`, which is Q4_0 or Q8_0.
PyObject* py_quantise(Value arguments) {
    const Tensor weight(arguments["weight"]);
    weight.expect(weight.format, {ANY, ANY});
    const Format format = Format(arguments["format"].integer(int(Format::Q8_0), int(Format::Q4_0)));
    const Index rows = weight.shape[0], columns = weight.shape[1], panels = (rows + PANEL_ROWS - 1) / PANEL_ROWS;
    char* out = read_panels(arguments["out"], format, rows, columns);
    const int n_threads = read_threads(arguments);
    with_element_type(weight.format, [&](auto element) {
        using T = decltype(element);
        const auto quantise = format == Format::Q4_0 ? quantise_panel<Q4_0, T> : quantise_panel<Q8_0, T>;
        WithoutGil unlocked;
        run_threads(n_threads, 0, [&](Thread thread) {
            for (Index panel = thread.begin(panels); panel < thread.end(panels); panel++)
                quantise((const T*)weight.data, rows, columns, panel, out);
        });
    });
    return none();
}

// Append `key` and `value` to the caches, and attend. All four tensors are [tokens, heads, head_dim].
PyObject* py_attend(Value arguments) {
    const Layout layout(arguments["segments"]);
    const Index n_tokens = layout.tokens.size();
    const Tensor query(arguments["query"]), key(arguments["key"]), value(arguments["value"]), out(arguments["out"]);
    query.expect(query.format, {n_tokens, ANY, ANY});
    key.expect(query.format, {n_tokens, ANY, query.shape[2]});
    value.expect(query.format, {n_tokens, key.shape[1], query.shape[2]});
    out.expect(query.format, {n_tokens, query.shape[1], query.shape[2]});
    const AttentionRule rule = read_rule(arguments, query.shape[1], key.shape[1], query.shape[2]);
    const std::vector<Cache> caches = layout.read_caches(arguments["caches"], query.format, rule);
    const Attention attention = layout.attention(rule, caches);
    const int n_threads = read_threads(arguments);
    with_element_type(query.format, [&](auto element) {
        using T = decltype(element);
        const Index key_size = rule.n_kv_heads * rule.head_dim;
        WithoutGil unlocked;
        run_threads(n_threads, attention.scratch(), [&](Thread thread) {
            for (Index t = thread.begin(n_tokens); t < thread.end(n_tokens); t++)
                append<T>(attention, layout.tokens[t], (const T*)key.data + t * key_size,
                          (const T*)value.data + t * key_size);
            thread.barrier();
            attend(thread, attention, 0, n_tokens, (const T*)query.data, (T*)out.data);
        });
    });
    return none();
}

// A model's decoder layers and its final norm. It points into weights that the caller keeps in place while it runs.
struct Stack {
    static constexpr const char* NAME = "hf_specprefill.Stack";

    Format format, cache_format;
    Index hidden_size, head_dim;
    std::vector<DecoderLayer> layers;
    Norm final_norm;
};

// A (weight, epsilon) pair.
inline Norm read_norm(Value norm, Format format, Index size) {
    return {Tensor(norm.at(0)).expect(format, {size}), norm.at(1).number()};
}

inline DecoderLayer read_layer(Value parts, Format format, Index hidden_size, Index head_dim) {
    DecoderLayer layer{};
    layer.attention_norm = read_norm(parts["attention_norm"], format, hidden_size);
    layer.mlp_norm = read_norm(parts["mlp_norm"], format, hidden_size);
    if (!parts["query_norm"].is_none()) layer.query_norm = read_norm(parts["query_norm"], format, head_dim);
    if (!parts["key_norm"].is_none()) layer.key_norm = read_norm(parts["key_norm"], format, head_dim);
    layer.query = read_matrix(parts["query"], format, ANY, hidden_size);
    layer.key = read_matrix(parts["key"], format, ANY, hidden_size);
    layer.value = read_matrix(parts["value"], format, layer.key.rows, hidden_size);
    layer.output = read_matrix(parts["output"], format, hidden_size, layer.query.rows);
    layer.gate = read_matrix(parts["gate"], format, ANY, hidden_size);
    layer.up = read_matrix(parts["up"], format, layer.gate.rows, hidden_size);
    layer.down = read_matrix(parts["down"], format, hidden_size, layer.gate.rows);
    require(layer.query.rows % head_dim == 0 && layer.key.rows % head_dim == 0, "a projection", "ends inside a head");
    layer.rule = read_rule(parts, layer.query.rows / head_dim, layer.key.rows / head_dim, head_dim);
    layer.residual_scale = parts["residual_scale"].number();
    return layer;
}

PyObject* py_make_stack(Value arguments) {
    Stack stack{};
    stack.format = Tensor(arguments["final_norm"].at(0)).format;
    stack.cache_format = Format(arguments["cache_format"].integer(0, N_FORMATS - 1));
    const bool narrows = stack.format == Format::F32 && stack.cache_format == Format::F16;
    require(stack.cache_format == stack.format || narrows, "the cache", "has the wrong dtype");
    stack.hidden_size = arguments["hidden_size"].integer(1, INT32_MAX);
    stack.head_dim = arguments["head_dim"].integer(2, INT32_MAX);
    require(stack.head_dim % 2 == 0, "head_dim", "is odd");
    stack.final_norm = read_norm(arguments["final_norm"], stack.format, stack.hidden_size);
    const Value layers = arguments["layers"];
    for (Index i = 0; i < layers.size(); i++)
        stack.layers.push_back(read_layer(layers.at(i), stack.format, stack.hidden_size, stack.head_dim));
    return make_handle(std::move(stack));
}

// Run `hidden` through as many layers as `caches` has entries, in place, and then through the final norm unless
// `normalise` is 0. In the last of those layers, the first `n_without_output` tokens only leave their keys and values.
// `states` and `queries` have an entry for each layer: None, or where its output for the other tokens, and the rotated
// queries of all tokens, are to go.
PyObject* py_run_stack(Value arguments) {
    const Stack& stack = read_handle<Stack>(arguments["stack"]);
    const Layout layout(arguments["segments"]);
    const Index n_tokens = layout.tokens.size(), n_layers = arguments["caches"].size(), width = stack.hidden_size;
    require(n_layers <= Index(stack.layers.size()), "caches", "has more entries than there are layers");
    const Index n_without_output = arguments["n_without_output"].integer(0, n_tokens);
    const Index n_outputs = n_tokens - n_without_output;
    const bool normalise = arguments["normalise"].integer();
    const int n_threads = read_threads(arguments);

    std::vector<std::vector<Cache>> caches;
    std::vector<char*> states, queries;
    Index workspace_size = 0, scratch = 0;
    for (Index i = 0; i < n_layers; i++) {
        const DecoderLayer& layer = stack.layers[i];
        caches.push_back(layout.read_caches(arguments["caches"].at(i), stack.cache_format, layer.rule));
        states.push_back(optional_tensor(arguments["states"].at(i), stack.format, {n_outputs, width}));
        queries.push_back(
            optional_tensor(arguments["queries"].at(i), stack.format, {n_tokens, layer.rule.n_heads, stack.head_dim}));
        workspace_size = std::max(workspace_size, layer.workspace(n_tokens));
        scratch = std::max({scratch, layer.scratch(), layout.attention(layer.rule, caches[i]).scratch()});
    }
    with_element_type(stack.format, [&](auto element) {
        using T = decltype(element);
        const std::unique_ptr<T[]> workspace(new T[workspace_size]);
        const Activations<T> pass{n_tokens, Tensor(arguments["hidden"]).as<T>({n_tokens, width}),
                                  Tensor(arguments["cos"]).as<T>({n_tokens, stack.head_dim}),
                                  Tensor(arguments["sin"]).as<T>({n_tokens, stack.head_dim}), workspace.get()};
        using Narrow = std::conditional_t<std::is_same_v<T, float>, F16, T>;
        const auto run = stack.cache_format == stack.format ? run_layer<T, T> : run_layer<T, Narrow>;
        T* outputs = pass.hidden + n_without_output * width;
        WithoutGil unlocked;
        run_threads(n_threads, scratch, [&](Thread thread) {
            const Index begin = thread.begin(n_outputs) * width, end = thread.end(n_outputs) * width;
            for (Index i = 0; i < n_layers; i++) {
                const DecoderLayer& layer = stack.layers[i];
                run(thread, layer, layout.attention(layer.rule, caches[i]), pass,
                    i + 1 < n_layers ? 0 : n_without_output, (T*)queries[i]);
                // The next layer passes a barrier before it changes `hidden`.
                if (states[i]) std::copy(outputs + begin, outputs + end, (T*)states[i] + begin);
            }
            for (Index at = begin; normalise && at < end; at += width)
                rms_norm(outputs + at, outputs + at, stack.final_norm, width);
        });
    });
    return none();
}

// A tuple of `count` items, or null if one cannot be made.
template <class Make>
PyObject* tuple_of(Index count, Make&& make) {
    PyObject* tuple = PyTuple_New(count);
    for (Index i = 0; tuple && i < count; i++) {
        PyObject* item = make(i);
        if (!item || PyTuple_SetItem(tuple, i, item)) Py_CLEAR(tuple);
    }
    return tuple;
}

// The `k` best entries of each of `rows` rows.
struct TopTable {
    Index rows, k;
    std::vector<float> probabilities;
    std::vector<int64_t> indices;

    TopTable(Index rows, Index k) : rows(rows), k(k), probabilities(rows * k), indices(rows * k) {}

    PyObject* to_python() const {
        auto table = [&](const auto& values, auto convert) {
            return tuple_of(rows,
                            [&](Index r) { return tuple_of(k, [&](Index i) { return convert(values[r * k + i]); }); });
        };
        return Py_BuildValue("(NN)", table(indices, PyLong_FromLongLong), table(probabilities, PyFloat_FromDouble));
    }
};

PyObject* py_top(Value arguments) {
    const Tensor logits(arguments["logits"]);
    logits.expect(logits.format, {ANY, ANY});
    const Index rows = logits.shape[0], size = logits.shape[1], k = arguments["k"].integer(1, size);
    const int n_threads = read_threads(arguments);
    TopTable best(rows, k);
    with_element_type(logits.format, [&](auto element) {
        const auto* values = (const decltype(element)*)logits.data;
        WithoutGil unlocked;
        run_threads(n_threads, 0, [&](Thread thread) {
            for (Index r = thread.begin(rows); r < thread.end(rows); r++)
                top(values + r * size, size, k, &best.probabilities[r * k], &best.indices[r * k]);
        });
    });
    return best.to_python();
}

// In each of `buffers` [heads, capacity, head_dim], copy tokens by the (source, target) `pairs`, in that order.
PyObject* py_move(Value arguments) {
    const Value buffers = arguments["buffers"], pairs = arguments["pairs"];
    for (Index i = 0; i < buffers.size(); i++) {
        const Tensor buffer(buffers.at(i));
        with_element_type(buffer.format, [&](auto element) {
            auto* data = buffer.as<decltype(element)>({ANY, ANY, ANY});
            const Index capacity = buffer.shape[1], head_dim = buffer.shape[2];
            for (Index j = 0; j < pairs.size(); j++) {
                const Index source = pairs.at(j).at(0).integer(1, capacity - 1),
                            target = pairs.at(j).at(1).integer(0, source - 1);
                for (Index head = 0; head < buffer.shape[0]; head++)
                    std::copy_n(data + (head * capacity + source) * head_dim, head_dim,
                                data + (head * capacity + target) * head_dim);
            }
        });
    }
    return none();
}

}  // namespace
