"""Gemma 4's assistants: small decoders that have no keys and values of their own, and attend to the target's.

Every drafted token is given the position of the newest real one, and sees only what the target has committed. The
nodes of a tree are therefore independent, but for the state that each gets from its parent.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import transformers
from torch import Tensor

from ...checks import check_count
from ...engine.runners.view import View
from ...kernels.layout import Layout, Segment, upload
from ...kernels.reference import AttentionRule, Top, TorchBackend
from ...models.layers import describe_layers, text_config
from ..base import Needs, Source
from ..converters import Config, ReadWeights, assign_tensors, register
from ..neural import Node
from ..target import Target
from ..weights import Weights
from .candidates import likeliest
from .source import HeadProposer, HeadSource, NeuralDrafter, converted, give_kernels, require_equal
from .trimmed import DRAFT_VOCAB_SIZE, TrimmedOutput

_TYPES = ("gemma4_assistant", "gemma4_unified_assistant")


class Gemma4Drafter(NeuralDrafter):
    """Drafts up to `depth` tokens with a loaded Gemma 4 assistant. `from_pretrained` loads one by name.

    Unless the assistant has clusters of tokens, it scores the first `draft_vocab_size` and the text's recent ones.
    """

    drafter_type = "gemma4"

    def __init__(self, assistant: Any, *, depth: int = 6, draft_vocab_size: int | None = DRAFT_VOCAB_SIZE) -> None:
        if getattr(getattr(assistant, "config", None), "model_type", None) not in _TYPES:
            raise ValueError(f"Gemma4Drafter takes a Gemma 4 assistant, not a {type(assistant).__name__}")
        if (clusters := assistant.masked_embedding) is not None:
            check_count("centroid_intermediate_top_k", clusters.centroid_intermediate_top_k, 1, clusters.num_centroids)
            ordering = clusters.token_ordering
            if len(ordering) % clusters.num_centroids or not 0 <= ordering.min() <= ordering.max() < len(ordering):
                raise ValueError("the assistant's token_ordering does not divide its vocabulary into clusters")
        self.assistant, self.depth = assistant, check_count("depth", depth, 1, 64)
        self.draft_vocab_size = draft_vocab_size and check_count("draft_vocab_size", draft_vocab_size, 1)

    def bind(self, target: Target) -> None:
        own, text = text_config(self.assistant.config), text_config(target.config)
        name = f"a {own.model_type} model of width {self.assistant.config.backbone_hidden_size}"
        require_equal(name, target, {"the families": (own.model_type, text.model_type)})
        shapes = _key_shapes(own)
        pairs = {
            "the hidden sizes": (self.assistant.config.backbone_hidden_size, text.hidden_size),
            "the vocabulary sizes": (own.vocab_size, min(own.vocab_size, text.vocab_size)),
            "the shapes of the keys": (shapes, {kind: _key_shapes(text).get(kind) for kind in shapes}),
        }
        require_equal(name, target, pairs)
        super().bind(target)

    @property
    def needs(self) -> Needs:
        assert self.target is not None
        return Needs(frozenset({text_config(self.target.config).num_hidden_layers - 1}))

    def make_proposer(self, weights: Weights) -> Gemma4Proposer:
        return Gemma4Proposer(self, weights)

    def start(self, prompt: Sequence[int], target: Target) -> list[Source]:
        return [HeadSource(self, prompt, self.depth, target.vocab_size)]


def _key_shapes(text: Any) -> dict[str, tuple[int, int]]:
    layers = zip(
        text.layer_types, (text.per_layer_config[index] for index in range(len(text.layer_types))), strict=True
    )
    return {kind: (layer.num_key_value_heads, layer.head_dim) for kind, layer in layers}


class Gemma4Proposer(HeadProposer):
    def __init__(self, drafter: Gemma4Drafter, weights: Weights) -> None:
        super().__init__(weights)
        self.device = weights.output_device  # which also has the last layers' keys and values, as a rule
        self._dtype, self._backend = weights.model.dtype, weights.backend
        assistant = converted(drafter.assistant, lambda _, parameter: parameter.to(self._dtype), self.device)
        view = View(assistant, _attend)
        give_kernels(view, weights, but=assistant.lm_head)
        self._assistant, layers = view.root, describe_layers(weights.model)
        self._last_layer = len(layers) - 1
        # The last layer of each kind has the keys and values that are shared, or shares them itself.
        kinds = text_config(weights.model.config).layer_types
        self._sources = {kind: layer.source for kind, layer in zip(kinds, layers, strict=True)}
        # With clusters no other rows are scored, and one stands in for them.
        table = assistant.lm_head.weight[: None if assistant.masked_embedding is None else 1]
        self.output = TrimmedOutput(weights, drafter.draft_vocab_size, table)
        self.vocabulary = self.output.vocabulary

    @torch.no_grad()
    def top(self, nodes: Sequence[Node]) -> Top:
        weights = nodes[0].source.states.weights
        outputs = self.outputs(nodes, weights)
        if self._assistant.masked_embedding is None:
            return self.output.top(outputs, [source.candidates for source, _ in nodes], weights)
        tokens, logits = self.clustered(outputs)
        places, probabilities = likeliest(logits)
        return tokens.gather(1, upload(places, self.device)).tolist(), probabilities

    def outputs(self, nodes: Sequence[Node], weights: Weights) -> Tensor:
        """The vectors [nodes, size] for the output layer."""
        spans = [source.states.span for source, _ in nodes]
        tokens = [path[-1] if path else source.newest for source, path in nodes]
        inputs = upload([tokens, [span.next_positions[-1] for span in spans]], self.device)
        states = [
            source.memories[path[:-1]] if path else source.states.layers[self._last_layer].to(self.device)
            for source, path in nodes
        ]
        joined = torch.cat([weights.embed(inputs[0]), torch.stack(states)], -1).to(self._dtype)
        # The layers hand these pairs to `_attend` in place of keys and values.
        sequences = [span.sequence for span in spans]
        shared = {kind: ((sequences, index), self._backend) for kind, index in self._sources.items()}
        outputs = self._assistant.model(
            inputs_embeds=self._assistant.pre_projection(joined)[None],
            position_ids=inputs[1:],
            attention_mask=dict.fromkeys(shared),
            shared_kv_states=shared,
            use_cache=False,
        ).last_hidden_state[0]
        for (source, path), memory in zip(nodes, self._assistant.post_projection(outputs), strict=True):
            source.memories[path] = memory
        return outputs

    def clustered(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """The tokens [nodes, count] of each node's likeliest clusters, and their logits."""
        clusters = self._assistant.masked_embedding
        chosen = clusters.centroids(outputs).topk(clusters.centroid_intermediate_top_k).indices
        tokens = clusters.token_ordering.view(clusters.num_centroids, -1)[chosen].flatten(1).long()
        table = self._assistant.lm_head.weight
        return tokens, torch.cat(
            [self._backend.linear(x[None], table[own]) for x, own in zip(outputs, tokens, strict=True)]
        )


def _attend(
    module: Any, query: Tensor, place: Any, backend: TorchBackend, mask: None, *, scaling: float, **others: Any
) -> tuple[Tensor, None]:
    """Each query [1, heads, nodes, head_dim] attends to one layer of its own sequence.

    The kernels attend for tokens that they add to a cache. So each query stands in for its sequence's last token, whose
    key and value are written again unchanged.
    """
    sequences, index = place
    caches = [sequence.layers[index].buffers for sequence in sequences]
    segments = [Segment(sequence.length - 1, 1) for sequence in sequences]
    keys = torch.stack([cache.keys[:, one.past] for cache, one in zip(caches, segments, strict=True)])
    values = torch.stack([cache.values[:, one.past] for cache, one in zip(caches, segments, strict=True)])
    # The assistant's mask reaches a whole window back from the last key.
    rule = AttentionRule(scaling, others["sliding_window"] and others["sliding_window"] + 1)
    queries = query[0].transpose(0, 1).to(keys.device, sequences[0].layers[index].form.dtype)
    out = backend.attend(queries, keys, values, caches, Layout(segments), rule)
    return out[None].to(query), None


@register(lambda config: config.get("model_type") in _TYPES)
def _assistant(config: Config, read_weights: ReadWeights) -> Gemma4Drafter:
    settings = transformers.AutoConfig.for_model(**config)
    cls = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(settings)]
    tensors = read_weights()
    if settings.tie_word_embeddings:
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"]
    with torch.device("meta"):  # so that a damaged config cannot ask for memory
        skeleton = cls(settings)
    assign_tensors(skeleton, {name: tensors[name] for name in skeleton.state_dict()})
    with torch.random.fork_rng(devices=[]):
        return Gemma4Drafter(cls.from_pretrained(None, config=settings, state_dict=tensors))
