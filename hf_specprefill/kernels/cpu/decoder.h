// A decoder layer, as a sequence of sublayers of which only the first may let tokens meet.
#pragma once

#include <variant>

#include "feed_forward.h"
#include "mixers.h"

namespace {

constexpr Index CHUNK = 288;  // tokens that go through a layer together, which bounds the workspace

struct Sublayer {
    Residual residual;
    std::variant<SelfAttention, GatedConvolution, RecurrentMixer, Mlp, MoE> body;

    bool mixes_tokens() const { return !std::holds_alternative<Mlp>(body) && !std::holds_alternative<MoE>(body); }
    Index workspace() const {
        return std::visit([](const auto& one) { return one.workspace(); }, body);
    }
    // Beside that of its matrix products.
    Index scratch(const PassSizes& sizes) const {
        return std::visit([&](const auto& one) { return one.scratch(sizes); }, body);
    }
};

using DecoderLayer = std::vector<Sublayer>;

// The tokens of a pass on their way through the layers.
template <class T>
struct Activations {
    Chunk all;
    PassSizes sizes;
    Index hidden_size;
    T* hidden;  // [tokens, hidden_size], updated in place
    float* workspace;
};

// The most tokens that a chunk has. It grows past CHUNK rather than divide a tree.
inline Index longest_chunk(Index n_tokens, const PassSizes& sizes) {
    return std::min(n_tokens, CHUNK + sizes.n_uncertain);
}

// Run one layer. The first `n_without_output` tokens only leave their traces in the sequences' states.
template <class T>
void run_layer(const Thread& thread, const DecoderLayer& layer, const SublayerInputs* inputs,
               const Activations<T>& pass, Index n_without_output) {
    const Chunk& all = pass.all;
    for (Index first = 0, end; first < all.count; first = end) {
        const bool has_output = first >= n_without_output;
        end = std::min(first + CHUNK, has_output ? all.count : n_without_output);
        const Segment& last = all.segments[all.tokens[end - 1].segment];
        if (end >= last.first + last.n_certain) end = last.first + last.count;
        const Chunk chunk{all.tokens, all.segments, first, end - first};
        T* hidden = pass.hidden + first * pass.hidden_size;
        for (size_t i = 0; i < layer.size() && (has_output || layer[i].mixes_tokens()); i++) {
            const Residual& residual = layer[i].residual;
            Work<T> work{thread,           chunk,  pass.sizes, residual,      inputs[i], has_output,
                         pass.hidden_size, hidden, hidden,     pass.workspace};
            work.normed = work.take(pass.hidden_size);
            work.normalise();
            std::visit([&](const auto& body) { body.run(work); }, layer[i].body);
        }
    }
}

}  // namespace
