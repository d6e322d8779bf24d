// The Python functions that run one operation of a model, or of what follows a pass.
#pragma once

#include "boundary.h"
#include "quantise.h"
#include "sublayer.h"
#include "top.h"

namespace {

inline int read_threads(Value arguments) { return arguments["n_threads"].integer(1, 4096); }

// The tokens of a pass, from a (past, count, parents or None, n_certain) for each segment.
struct Layout {
    std::vector<Token> tokens;
    std::vector<Index> lengths;  // of each segment's sequence, with the new tokens
    std::vector<Segment> segments;
    PassSizes sizes{};

    explicit Layout(Value given) {
        require(given.size() > 0, given.name, "is empty");
        for (int32_t segment = 0; segment < given.size(); segment++) {
            const Value fields = given.at(segment), parents = fields.at(2);
            const int32_t past = fields.at(0).integer(0, 1 << 29), count = fields.at(1).integer(1, 1 << 29);
            const int32_t first = tokens.size();
            tokens.push_back({segment, past, past, -1});
            for (int32_t node = 1; node < count; node++) {
                const int32_t parent = first + (parents.is_none() ? node - 1 : parents.at(node).integer(0, node - 1));
                tokens.push_back({segment, past + node, tokens[parent].path_index + 1, parent});
            }
            lengths.push_back(past + count);
            const Index n_certain = fields.at(3).integer(1, parents.is_none() ? count : 1);
            segments.push_back({first, count, n_certain});
            sizes.length = std::max<Index>(sizes.length, past + count);
            sizes.count = std::max<Index>(sizes.count, count);
            sizes.n_uncertain = std::max(sizes.n_uncertain, count - n_certain);
        }
    }

    Chunk whole() const { return {tokens.data(), segments.data(), 0, Index(tokens.size())}; }

    bool is_certain(Index token) const {
        const Segment& segment = segments[tokens[token].segment];
        return token < segment.first + segment.n_certain;
    }

    // One layer's caches, from a (keys, values) for each segment. Bytes are a quantised cache.
    std::vector<Cache> read_caches(Value buffers, Format format, const AttentionRule& rule) const {
        std::vector<Cache> caches;
        for (size_t segment = 0; segment < lengths.size(); segment++) {
            const Tensor keys(buffers.at(segment).at(0)), values(buffers.at(segment).at(1));
            const bool is_quantised = keys.format == Format::BYTES;
            const Index size = is_quantised ? CacheBlock::count(rule.head_dim) * sizeof(CacheBlock) : rule.head_dim;
            keys.expect(is_quantised ? Format::BYTES : format, {rule.n_kv_heads, ANY, size});
            values.expect(keys.format, {rule.n_kv_heads, keys.shape[1], size});
            require(lengths[segment] <= keys.shape[1], buffers.name, "has no room for the new tokens");
            caches.push_back({keys.data, values.data, keys.shape[1], is_quantised});
        }
        return caches;
    }

    // The memories of one convolution or recurrence, from a (committed, next, record or None) for each segment.
    std::vector<Memory> read_memories(Value given, Format format, std::initializer_list<Index> shape,
                                      Index record_size) const {
        std::vector<Memory> memories;
        for (size_t s = 0; s < segments.size(); s++) {
            const Value fields = given.at(s);
            const Index n_uncertain = segments[s].count - segments[s].n_certain;
            memories.push_back(
                {Tensor(fields.at(0)).expect(format, shape), Tensor(fields.at(1)).expect(format, shape),
                 n_uncertain ? Tensor(fields.at(2)).expect(format, {n_uncertain, record_size}) : nullptr});
        }
        return memories;
    }
    std::vector<Memory> read_memories(Value given, Format format, const Convolution& convolution) const {
        return read_memories(given, format, {convolution.width, convolution.channels}, convolution.channels);
    }
    std::vector<Memory> read_memories(Value given, const Recurrence& shape) const {
        return read_memories(given, Format::F32, {shape.n_heads, shape.key_dim, shape.value_dim}, shape.record_size());
    }
};

inline AttentionRule read_rule(Value settings, Index n_heads, Index n_kv_heads, Index head_dim) {
    require(n_heads % n_kv_heads == 0, "the query heads", "do not form a group for each key head");
    const Value window = settings["window"], softcap = settings["softcap"];
    return {n_heads,
            n_kv_heads,
            head_dim,
            window.is_none() ? 0 : window.integer(1, INT32_MAX),
            !window.is_none() && settings["is_chunked"].integer(),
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
        run_threads(n_threads, matmul_scratch(x.shape[0], matrix.columns),
                    [&](Thread thread) { linear(thread, matrix, input, x.shape[0], output); });
    });
    return none();
}

// The same for a matrix that holds one expert after the other. `groups` has an (expert, count) for each run of tokens.
PyObject* py_grouped_linear(Value arguments) {
    const Tensor x(arguments["x"]), out(arguments["out"]);
    const Matrix matrix = read_matrix(arguments["matrix"], x.format, ANY, ANY);
    out.expect(x.format, {ANY, ANY});
    const Index rows = out.shape[1];
    require(matrix.has_parts_of(rows), "the experts", "cannot be read one by one");
    std::vector<std::pair<Index, Index>> groups;
    Index n_tokens = 0;
    for (Index i = 0; i < arguments["groups"].size(); i++) {
        const Value group = arguments["groups"].at(i);
        groups.emplace_back(group.at(0).integer(0, matrix.rows / rows - 1), group.at(1).integer(1, INT32_MAX));
        n_tokens += groups.back().second;
    }
    const int n_threads = read_threads(arguments);
    with_element_type(x.format, [&](auto element) {
        using T = decltype(element);
        const T* input = x.as<T>({n_tokens, matrix.columns});
        T* output = out.as<T>({n_tokens, rows});
        WithoutGil unlocked;
        run_threads(n_threads, matmul_scratch(n_tokens, matrix.columns), [&](Thread thread) {
            Index first = 0;
            for (const auto& [expert, count] : groups) {
                linear(thread, matrix.part(expert * rows, rows), input + first * matrix.columns, count,
                       output + first * rows);
                first += count;
            }
        });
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

// out [len(rows), columns] = these `rows` of a matrix in a block format.
PyObject* py_dequantise(Value arguments) {
    const Matrix matrix = read_matrix(arguments["matrix"], Format::F32, ANY, ANY);
    require(matrix.has_blocks(), "matrix", "is not in a block format");
    const Value given = arguments["rows"];
    std::vector<Index> rows(given.size());
    for (size_t i = 0; i < rows.size(); i++) rows[i] = given.at(i).integer(0, matrix.rows - 1);
    float* out = Tensor(arguments["out"]).as<float>({Index(rows.size()), matrix.columns});
    with_block_format(matrix.format, [&](auto format) {
        WithoutGil unlocked;
        for (size_t i = 0; i < rows.size(); i++)
            dequantise_row<decltype(format)>(matrix, rows[i], out + i * matrix.columns);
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
    const Attention attention = {rule, layout.sizes, layout.tokens.data(), caches.data()};
    const std::unique_ptr<float[]> shared(new float[attention.shared(n_tokens)]);
    const int n_threads = read_threads(arguments);
    with_element_type(query.format, [&](auto element) {
        using T = decltype(element);
        const Index key_size = rule.n_kv_heads * rule.head_dim;
        WithoutGil unlocked;
        run_threads(n_threads, attention.scratch().size, [&](Thread thread) {
            for (Index t = thread.begin(n_tokens); t < thread.end(n_tokens); t++)
                append<T>(attention, layout.tokens[t], (const T*)key.data + t * key_size,
                          (const T*)value.data + t * key_size);
            thread.barrier();
            attend(thread, attention, 0, n_tokens, (const T*)query.data, (T*)out.data, shared.get());
        });
    });
    return none();
}

// The parts "convolution" [channels, 1, width] and "convolution_bias", and the setting "has_silu".
inline Convolution read_convolution(Value parts, Format format, Index channels) {
    const Tensor weight(parts["convolution"]);
    weight.expect(format, {channels, 1, ANY});
    require(weight.shape[2] <= Convolution::MAX_WIDTH, weight.name, "is too wide");
    const char* bias = optional_tensor(parts["convolution_bias"], format, {weight.shape[0]});
    return {weight.data, bias, weight.shape[0], weight.shape[2], bool(parts["has_silu"].integer())};
}

// out = the convolution of x, both [tokens, channels].
PyObject* py_convolve(Value arguments) {
    const Layout layout(arguments["segments"]);
    const Tensor x(arguments["x"]), out(arguments["out"]);
    const Convolution convolution = read_convolution(arguments, x.format, ANY);
    const std::vector<Memory> memories = layout.read_memories(arguments["memories"], x.format, convolution);
    const Index n_tokens = layout.tokens.size(), channels = convolution.channels;
    const int n_threads = read_threads(arguments);
    with_element_type(x.format, [&](auto element) {
        using T = decltype(element);
        T *input = x.as<T>({n_tokens, channels}), *output = out.as<T>({n_tokens, channels});
        WithoutGil unlocked;
        run_threads(n_threads, convolution.scratch(), [&](Thread thread) {
            convolve<T>(thread, convolution, layout.whole(), memories.data(), input, channels, output);
        });
    });
    return none();
}

// For each (state, record) of `convolutions`, let these `rows` of the record follow the inputs that the state holds.
PyObject* py_shift(Value arguments) {
    const Value convolutions = arguments["convolutions"], rows = arguments["rows"];
    for (Index i = 0; i < convolutions.size(); i++) {
        const Tensor state(convolutions.at(i).at(0)), record(convolutions.at(i).at(1));
        with_element_type(state.format, [&](auto element) {
            auto* held = state.as<decltype(element)>({ANY, ANY});
            const Index width = state.shape[0], channels = state.shape[1];
            const auto* added = record.as<decltype(element)>({ANY, channels});
            for (Index to = 0, from = rows.size(); to < width; to++, from++) {
                const auto* source = from < width
                                         ? held + from * channels
                                         : added + rows.at(from - width).integer(0, record.shape[0] - 1) * channels;
                std::copy_n(source, channels, held + to * channels);
            }
        });
    }
    return none();
}

inline Recurrence recurrence(Index n_heads, Index n_key_heads, Index key_dim, Index value_dim, bool is_delta) {
    require(n_heads % n_key_heads == 0, "the heads", "do not form a group for each key head");
    return {n_heads, n_key_heads, key_dim, value_dim, is_delta};
}

// The arguments are the fields of `Steps`, and `out` has the shape of the values.
PyObject* py_recur(Value arguments) {
    const Layout layout(arguments["segments"]);
    const Index n_tokens = layout.tokens.size();
    const Tensor keys(arguments["keys"]), values(arguments["values"]);
    Steps steps{};
    steps.keys = keys.as<float>({n_tokens, ANY, ANY});
    steps.values = values.as<float>({n_tokens, ANY, ANY});
    const Recurrence shape =
        recurrence(values.shape[1], keys.shape[1], keys.shape[2], values.shape[2], arguments["is_delta"].integer());
    steps.queries = Tensor(arguments["queries"]).as<float>({n_tokens, shape.n_key_heads, shape.key_dim});
    steps.log_decays = Tensor(arguments["log_decays"]).as<float>({n_tokens, shape.n_heads});
    steps.rates = Tensor(arguments["rates"]).as<float>({n_tokens, shape.n_heads});
    float* out = Tensor(arguments["out"]).as<float>({n_tokens, shape.n_heads, shape.value_dim});
    const std::vector<Memory> memories = layout.read_memories(arguments["memories"], shape);
    const int n_threads = read_threads(arguments);
    {
        WithoutGil unlocked;
        run_threads(n_threads, shape.scratch(layout.sizes.n_uncertain),
                    [&](Thread thread) { recur(thread, shape, layout.whole(), memories.data(), steps, out); });
    }
    return none();
}

// Take the steps in these `rows` of `record` on `state` [heads, key_dim, value_dim], in place.
PyObject* py_replay(Value arguments) {
    const Tensor state(arguments["state"]), record(arguments["record"]);
    float* data = state.as<float>({ANY, ANY, ANY});
    const float* steps = record.as<float>({ANY, ANY});
    const Index n_key_heads = (record.shape[1] - state.shape[0] * (state.shape[2] + 1)) / state.shape[1];
    const Recurrence shape =
        recurrence(state.shape[0], std::max<Index>(1, n_key_heads), state.shape[1], state.shape[2], false);
    record.expect(Format::F32, {ANY, shape.record_size()});
    std::vector<Index> rows;
    for (Index i = 0; i < arguments["rows"].size(); i++)
        rows.push_back(arguments["rows"].at(i).integer(0, record.shape[0] - 1));
    const int n_threads = read_threads(arguments);
    {
        WithoutGil unlocked;
        run_threads(n_threads, 0, [&](Thread thread) { replay(thread, shape, steps, rows.data(), rows.size(), data); });
    }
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
        require(buffer.format <= Format::BYTES, buffer.name, "has the wrong dtype");
        char* data = buffer.expect(buffer.format, {ANY, ANY, ANY});
        const Index item_bytes = buffer.format == Format::BYTES ? 1 : buffer.format == Format::F32 ? 4 : 2;
        const Index capacity = buffer.shape[1], bytes = buffer.shape[2] * item_bytes;
        for (Index j = 0; j < pairs.size(); j++) {
            const Index source = pairs.at(j).at(0).integer(1, capacity - 1),
                        target = pairs.at(j).at(1).integer(0, source - 1);
            for (Index head = 0; head < buffer.shape[0]; head++)
                std::copy_n(data + (head * capacity + source) * bytes, bytes,
                            data + (head * capacity + target) * bytes);
        }
    }
    return none();
}

}  // namespace
