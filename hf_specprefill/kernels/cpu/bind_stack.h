// The Python functions that describe a model's decoder layers to the kernels, and run them.
#pragma once

#include "bind_model.h"
#include "decoder.h"

namespace {

// A model's decoder layers and its final norm. It points into weights that the caller keeps in place while it runs.
struct Stack {
    static constexpr const char* NAME = "hf_specprefill.Stack";

    Format format, cache_format;
    Index hidden_size, most_columns;  // of any matrix
    std::vector<DecoderLayer> layers;
    Norm final_norm;
};

// Reads one sublayer from a dictionary with the names that models/sublayers.py gives to its parts and settings.
struct SublayerReader {
    Stack& stack;
    Value parts;

    Index count(const char* name) const { return parts[name].integer(1, INT32_MAX); }
    Activation activation() const { return Activation(parts["activation"].integer(0, int(Activation::SQUARED_RELU))); }

    Matrix matrix(const char* name, Index rows, Index columns) const {
        const Matrix one = read_matrix(parts[name], stack.format, rows, columns);
        stack.most_columns = std::max(stack.most_columns, one.columns);
        return one;
    }
    Matrix optional_matrix(const char* name, Index rows, Index columns) const {
        return parts[name].is_none() ? Matrix{} : matrix(name, rows, columns);
    }

    // A (style, weight, epsilon), or None.
    Norm norm(const char* name, Index size) const {
        const Value fields = parts[name];
        if (fields.is_none()) return {};
        const auto style = Norm::Style(fields.at(0).integer(Norm::ROUNDS_FIRST, Norm::UNWEIGHTED));
        const void* weight = style == Norm::UNWEIGHTED ? nullptr : Tensor(fields.at(1)).expect(stack.format, {size});
        return {style, weight, fields.at(2).number()};
    }
    Norm required_norm(const char* name, Index size) const {
        require(!parts[name].is_none(), name, "is missing");
        return norm(name, size);
    }

    Values values(const char* name, Index size) const {
        const Tensor tensor(parts[name]);
        require(tensor.format <= Format::F16, name, "has the wrong dtype");
        return {tensor.expect(tensor.format, {size}), tensor.format};
    }
    Values optional_values(const char* name, Index size) const {
        return parts[name].is_none() ? Values{} : values(name, size);
    }

    SelfAttention attention() const {
        SelfAttention one{};
        const Index head_dim = count("head_dim"), key_size = count("n_kv_heads") * head_dim;
        one.has_gate = parts["has_gate"].integer();
        one.output = matrix("output", stack.hidden_size, ANY);
        require(one.output.columns % head_dim == 0, "a projection", "ends inside a head");
        one.query = matrix("query", (1 + one.has_gate) * one.output.columns, stack.hidden_size);
        one.key = optional_matrix("key", key_size, stack.hidden_size);
        one.value = optional_matrix("value", key_size, stack.hidden_size);
        one.head_gate = optional_matrix("head_gate", one.output.columns / head_dim, stack.hidden_size);
        one.query_norm = norm("query_norm", head_dim);
        one.key_norm = norm("key_norm", head_dim);
        one.value_norm = norm("value_norm", head_dim);
        one.rule = read_rule(parts, one.output.columns / head_dim, count("n_kv_heads"), head_dim);
        one.sink_logits = optional_values("sink_logits", one.rule.n_heads);
        one.cache_format = stack.cache_format;
        return one;
    }

    GatedConvolution gated_convolution() const {
        const Convolution convolution = read_convolution(parts, stack.format, ANY);
        const Index size = convolution.channels;
        return {matrix("input", 3 * size, stack.hidden_size), matrix("output", stack.hidden_size, size), convolution};
    }

    RecurrentMixer recurrent_mixer() const {
        RecurrentMixer one{};
        const Recurrence shape = one.shape = recurrence(count("n_heads"), count("n_key_heads"), count("key_dim"),
                                                        count("value_dim"), parts["is_delta"].integer());
        one.input = matrix("input", 2 * shape.key_size() + shape.value_size(), stack.hidden_size);
        one.gate = matrix("gate", shape.value_size(), stack.hidden_size);
        one.step = matrix("step", shape.n_heads, stack.hidden_size);
        one.output = matrix("output", stack.hidden_size, shape.value_size());
        one.convolution = read_convolution(parts, stack.format, one.input.rows);
        one.log_speeds = values("log_speeds", shape.n_heads);
        one.step_biases = values("step_biases", shape.n_heads);
        if (shape.is_delta) one.rate = matrix("rate", shape.n_heads, stack.hidden_size);
        if (shape.is_delta) one.is_tiled = parts["is_tiled"].integer();
        if (!shape.is_delta) one.skips = values("skips", shape.n_heads);
        one.norm_size = shape.is_delta ? shape.value_dim : count("norm_size");
        require(shape.value_size() % one.norm_size == 0, "norm_size", "does not divide the values");
        one.norm = required_norm("gated_norm", shape.is_delta ? shape.value_dim : shape.value_size());
        return one;
    }

    Mlp mlp() const {
        const Matrix gate = matrix("gate", ANY, stack.hidden_size);
        return {gate, optional_matrix("up", gate.rows, stack.hidden_size), matrix("down", stack.hidden_size, gate.rows),
                activation()};
    }

    void read_router(MoE& one) const {
        one.router_norm = norm("router_norm", stack.hidden_size);
        if (one.router_norm) one.router_scale = parts["router_scale"].number();
        const bool is_wide = !one.router_norm && parts["router"].at(1).integer() == int(Format::F32);
        one.router = read_matrix(parts["router"], is_wide ? Format::F32 : stack.format, ANY, stack.hidden_size);
        one.has_sigmoid = parts["has_sigmoid"].integer();
        one.rounds_scores = parts["rounds_scores"].integer();
        one.normalises = parts["normalises"].integer();
        one.epsilon = parts["epsilon"].number();
        one.weight_scale = parts["weight_scale"].number();
        one.choice_biases = optional_values("choice_biases", one.n_experts());
        one.expert_scales = optional_values("expert_scales", one.n_experts());
        one.top_k = parts["top_k"].integer(1, one.n_experts());
    }

    void read_experts(MoE& one) const {
        const Index n_experts = one.n_experts(), size = stack.hidden_size, inner = one.inner_size = count("inner_size");
        one.has_up = parts["has_up"].integer();
        const Index outputs = (1 + one.has_up) * inner;
        one.gate_up_biases = optional_tensor(parts["gate_up_biases"], stack.format, {n_experts * outputs});
        one.down_biases = optional_tensor(parts["down_biases"], stack.format, {n_experts * size});
        one.activation = activation();
        if (const Value clamp = parts["clamp"]; !clamp.is_none())
            one.clamp = {clamp.at(0).number(), clamp.at(1).number()};
        if ((one.is_transposed = !parts["transposed_down"].is_none())) {
            one.gate_up = matrix("transposed_gate_up", n_experts * size, outputs);
            one.down = matrix("transposed_down", n_experts * inner, size);
            const bool is_plain = one.gate_up.format == stack.format && one.down.format == stack.format;
            const bool is_whole = one.has_up && one.gate_up_biases && one.down_biases && one.clamp.limit;
            require(is_plain && is_whole && size % 32 == 0 && inner % 32 == 0, "the experts", "are not gpt-oss's");
            return;
        }
        one.gate_up = matrix("experts_gate_up", n_experts * outputs, size);
        one.down = matrix("experts_down", n_experts * size, inner);
        require(one.down.has_parts_of(size) && one.gate_up.has_parts_of(inner), "the experts",
                "cannot be read one by one");
    }

    MoE moe() const {
        MoE one{};
        read_router(one);
        read_experts(one);
        if (!parts["gate"].is_none()) one.shared = mlp();
        one.shared_gate = optional_matrix("shared_gate", 1, stack.hidden_size);
        one.experts_norm = norm("experts_norm", stack.hidden_size);
        one.experts_output_norm = norm("experts_output_norm", stack.hidden_size);
        one.shared_output_norm = norm("shared_output_norm", stack.hidden_size);
        return one;
    }

    Sublayer read() const {
        const Residual residual{norm("norm", stack.hidden_size), norm("output_norm", stack.hidden_size),
                                parts["residual_scale"].number(), optional_values("sum_scale", 1)};
        switch (parts["kind"].integer(0, 4)) {  // the numbers of `Kind` in models/sublayers.py
            case 0:
                return {residual, attention()};
            case 1:
                return {residual, gated_convolution()};
            case 2:
                return {residual, recurrent_mixer()};
            case 3:
                return {residual, mlp()};
            default:
                return {residual, moe()};
        }
    }
};

PyObject* py_make_stack(Value arguments) {
    Stack stack{};
    stack.format = Format(arguments["format"].integer(0, int(Format::F16)));
    stack.cache_format = Format(arguments["cache_format"].integer(0, N_FORMATS - 1));
    const bool narrows = stack.format == Format::F32 && stack.cache_format == Format::F16;
    require(stack.cache_format == stack.format || narrows, "the cache", "has the wrong dtype");
    stack.hidden_size = arguments["hidden_size"].integer(1, INT32_MAX);
    stack.final_norm = SublayerReader{stack, arguments}.required_norm("final_norm", stack.hidden_size);
    const Value layers = arguments["layers"];
    for (Index i = 0; i < layers.size(); i++) {
        DecoderLayer layer;
        for (Index j = 0; j < layers.at(i).size(); j++) {
            layer.push_back(SublayerReader{stack, layers.at(i).at(j)}.read());
            require(j == 0 || !layer.back().mixes_tokens(), "layers", "has a mixer that does not start its layer");
        }
        require(!layer.empty(), "layers", "has an empty layer");
        stack.layers.push_back(std::move(layer));
    }
    return make_handle(std::move(stack));
}

// What a sublayer needs of the dictionary that a pass has for its layer.
inline SublayerInputs read_inputs(const Sublayer& sublayer, Value given, const Layout& layout, Format format) {
    SublayerInputs inputs{};
    const Index n_tokens = layout.tokens.size();
    if (const auto* attention = std::get_if<SelfAttention>(&sublayer.body)) {
        const AttentionRule& rule = attention->rule;
        inputs.caches = layout.read_caches(given["caches"], attention->cache_format, rule);
        inputs.observed = optional_tensor(given["queries"], format, {n_tokens, rule.n_heads, rule.head_dim});
        inputs.query_scales = optional_tensor(given["query_scales"], format, {n_tokens});
        if (const Value rotation = given["rotation"]; !rotation.is_none()) {
            const Tensor cos(rotation.at(0));
            inputs.cos = cos.expect(format, {n_tokens, ANY});
            inputs.rotary_dim = cos.shape[1];
            require(inputs.rotary_dim % 2 == 0 && inputs.rotary_dim <= rule.head_dim, cos.name, "does not fit a head");
            inputs.sin = Tensor(rotation.at(1)).expect(format, {n_tokens, inputs.rotary_dim});
        }
    } else if (const auto* gated = std::get_if<GatedConvolution>(&sublayer.body)) {
        inputs.convolutions = layout.read_memories(given["convolutions"], format, gated->convolution);
    } else if (const auto* mixer = std::get_if<RecurrentMixer>(&sublayer.body)) {
        inputs.convolutions = layout.read_memories(given["convolutions"], format, mixer->convolution);
        inputs.recurrences = layout.read_memories(given["recurrences"], mixer->shape);
    } else if (const auto* mlp = std::get_if<Mlp>(&sublayer.body); mlp && !mlp->up.data) {
        inputs.layer_input = optional_tensor(given["layer_input"], format, {n_tokens, mlp->gate.rows});
    }
    return inputs;
}

// Run `hidden` in place through the layers from `first_layer` on, of which `layers` has a dictionary for each, and then
// through the final norm unless `normalise` is 0. In the last of those layers, the first `n_without_output` tokens only
// leave their traces. A dictionary's "states", if it has them, receive the layer's output for the other tokens.
PyObject* py_run_stack(Value arguments) {
    const Stack& stack = read_handle<Stack>(arguments["stack"]);
    const Layout layout(arguments["segments"]);
    const Index n_tokens = layout.tokens.size(), n_layers = arguments["layers"].size(), width = stack.hidden_size;
    const DecoderLayer* layers =
        stack.layers.data() + arguments["first_layer"].integer(0, Index(stack.layers.size()) - n_layers);
    const Index n_without_output = arguments["n_without_output"].integer(0, n_tokens);
    require(n_without_output == n_tokens || layout.is_certain(n_without_output), "n_without_output", "divides a tree");
    const Index n_outputs = n_tokens - n_without_output;
    const bool normalise = arguments["normalise"].integer();
    const int n_threads = read_threads(arguments);

    std::vector<std::vector<SublayerInputs>> inputs(n_layers);
    std::vector<char*> states;
    Index workspace_width = 0, shared = 0;
    Scratch scratch = matmul_scratch(n_tokens, stack.most_columns);
    for (Index i = 0; i < n_layers; i++) {
        const Value given = arguments["layers"].at(i);
        states.push_back(optional_tensor(given["states"], stack.format, {n_outputs, width}));
        for (const Sublayer& sublayer : layers[i]) {
            inputs[i].push_back(read_inputs(sublayer, given, layout, stack.format));
            workspace_width = std::max(workspace_width, width + sublayer.workspace());
            scratch.each = std::max(scratch.each, sublayer.scratch(layout.sizes));
            if (const auto* attention = std::get_if<SelfAttention>(&sublayer.body))
                shared = std::max(shared, Attention{attention->rule, layout.sizes}.shared(n_tokens));
        }
    }
    const std::unique_ptr<float[]> workspace(
        new float[longest_chunk(n_tokens, layout.sizes) * workspace_width + shared]);
    with_element_type(stack.format, [&](auto element) {
        using T = decltype(element);
        T* hidden = Tensor(arguments["hidden"]).as<T>({n_tokens, width});
        const Activations<T> pass{layout.whole(), layout.sizes, width, hidden, workspace.get()};
        T* outputs = hidden + n_without_output * width;
        WithoutGil unlocked;
        run_threads(n_threads, scratch, [&](Thread thread) {
            const Index begin = thread.begin(n_outputs) * width, end = thread.end(n_outputs) * width;
            for (Index i = 0; i < n_layers; i++) {
                run_layer(thread, layers[i], inputs[i].data(), pass, i + 1 < n_layers ? 0 : n_without_output);
                // The next layer passes a barrier before it changes `hidden`.
                if (states[i]) std::copy(outputs + begin, outputs + end, (T*)states[i] + begin);
            }
            for (Index at = begin; normalise && at < end; at += width)
                rms_norm(outputs + at, outputs + at, stack.final_norm, width);
        });
    });
    return none();
}

}  // namespace
