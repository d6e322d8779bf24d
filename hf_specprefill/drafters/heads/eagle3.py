"""EAGLE-3 (Li et al., 2025): a decoder layer over three of the target's layers and the next token's embedding.

Parameters have the names that the speculators package gives them. `eagle3_formats.py` reads the published formats.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.llama import modeling_llama as llama
from transformers.models.qwen3 import modeling_qwen3 as qwen3

from ...checks import check_count
from ...engine.passes import BEFORE_FINAL_NORM
from ...models.layers import Layer, text_config
from ..target import Target
from ..weights import Weights
from .cached import CachedDrafter, CachedHead
from .source import refuse, require_equal
from .trimmed import DRAFT_VOCAB_SIZE, TrimmedOutput

_ADDED_TOKENS = 256  # with more, the target is taken to have another tokenizer


@dataclass(frozen=True)
class Eagle3Settings:
    layer: Any
    """The Llama or Qwen3 config of the head's layers."""
    windows: list[int | None]
    target_hidden_size: int
    draft_vocab_size: int
    n_features: int
    feature_ids: list[int] | None
    """The target's layers that the head reads, as its config numbers them. None stands for the usual three."""
    ids_name_outputs: bool
    norm_before_residual: bool
    norm_before_fc: bool
    fc_norm: bool
    norm_output: bool
    has_last_norm: bool
    logit_scale: float
    target_name: str
    target_family: str | None


class Eagle3Layer(nn.Module):
    """The first layer also reads the token's embedding. Any others are ordinary decoder layers."""

    def __init__(self, settings: Eagle3Settings, index: int) -> None:
        super().__init__()
        config, self._window, self._norms_residual = (
            settings.layer,
            settings.windows[index],
            settings.norm_before_residual,
        )
        self.self_attn = (qwen3.Qwen3Attention if config.model_type == "qwen3" else llama.LlamaAttention)(config, index)
        self.self_attn.sliding_window = self._window
        self.mlp = (qwen3.Qwen3MLP if config.model_type == "qwen3" else llama.LlamaMLP)(config)
        self.input_layernorm, self.post_attention_layernorm = _norm(config), _norm(config)
        self.hidden_norm = None if index else _norm(config)
        for name in () if index else ("q_proj", "k_proj", "v_proj"):
            narrow = getattr(self.self_attn, name)
            setattr(self.self_attn, name, nn.Linear(2 * narrow.in_features, narrow.out_features, config.attention_bias))

    def forward(self, states: Tensor, embeddings: Tensor, rotation: tuple[Tensor, Tensor]) -> Tensor:
        if self.hidden_norm is None:
            inputs = self.input_layernorm(states)
        else:
            normalised = self.hidden_norm(states)
            inputs = torch.cat([self.input_layernorm(embeddings), normalised], -1)
            states = normalised if self._norms_residual else states
        # Qwen3's attention passes its window on by itself.
        window = {"sliding_window": self._window} if isinstance(self.self_attn, llama.LlamaAttention) else {}
        states = states + self.self_attn(inputs, rotation, None, **window)[0]
        return states + self.mlp(self.post_attention_layernorm(states))


def _norm(config: Any, size: int | None = None) -> nn.Module:
    return llama.LlamaRMSNorm(size or config.hidden_size, config.rms_norm_eps)


class Eagle3Head(CachedHead):
    d2t: Tensor | None
    """For each row of `lm_head`, the distance from its index to its token."""

    def __init__(self, settings: Eagle3Settings, *, has_embedding: bool) -> None:
        super().__init__()
        self.settings, config, width = settings, settings.layer, settings.target_hidden_size
        self.attention = [Layer(index, window) for index, window in enumerate(settings.windows)]
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size) if has_embedding else None
        self.input_norm = _norm(config, settings.n_features * width) if settings.norm_before_fc else nn.Identity()
        self.fc_norm = nn.ModuleList(_norm(config, width) for _ in range(settings.n_features * settings.fc_norm))
        self.fc = nn.Linear(settings.n_features * width, config.hidden_size, bias=False)
        self.layers = nn.ModuleList(Eagle3Layer(settings, index) for index in range(len(settings.windows)))
        self.norm = _norm(config) if settings.has_last_norm else nn.Identity()
        self.lm_head = nn.Linear(config.hidden_size, settings.draft_vocab_size, bias=False)
        is_mapped = settings.draft_vocab_size != config.vocab_size
        self.register_buffer("d2t", torch.zeros(settings.draft_vocab_size, dtype=torch.long) if is_mapped else None)
        with torch.device("cpu"):  # the rest may be built without memory, and be given its weights later
            self.rotary = llama.LlamaRotaryEmbedding(config)

    def fuse(self, features: Tensor) -> Tensor:
        if self.fc_norm:
            parts = zip(self.fc_norm, features.chunk(len(self.fc_norm), -1), strict=True)
            features = torch.cat([norm(part) for norm, part in parts], -1)
        return self.fc(self.input_norm(features))

    def embed(self, tokens: Tensor, weights: Weights) -> Tensor:
        return weights.embed(tokens) if self.embed_tokens is None else self.embed_tokens(tokens)

    def forward(self, states: Tensor, embeddings: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        rotation = self.rotary(states, positions)
        for layer in self.layers:
            states = layer(states, embeddings, rotation)
        normalised = self.norm(states)
        return normalised if self.settings.norm_output else states, normalised * self.settings.logit_scale

    @property
    def tokens(self) -> list[int] | None:
        """The token of each row of `lm_head`, unless it has a row for every token."""
        return None if self.d2t is None else [index + offset for index, offset in enumerate(self.d2t.tolist())]

    def output(self, weights: Weights, count: int | None) -> TrimmedOutput:
        return TrimmedOutput(weights, count, self.lm_head.weight, self.tokens)


class Eagle3Drafter(CachedDrafter):
    """An EAGLE-3 head, from `from_pretrained`, which drafts up to `depth` tokens.

    If it has no draft vocabulary of its own, it scores the first `draft_vocab_size` tokens and the text's recent ones.
    `layers` are those of the target whose inputs it reads, in place of those that its config names.
    """

    drafter_type = "eagle3"
    layers: list[int] | None = None

    def __init__(
        self,
        head: Eagle3Head,
        *,
        depth: int = 7,
        draft_vocab_size: int | None = DRAFT_VOCAB_SIZE,
        layers: Sequence[int] | None = None,
    ) -> None:
        if not isinstance(head, Eagle3Head):
            raise ValueError(f"get an Eagle3Drafter from from_pretrained, not from a {type(head).__name__}")
        self.head, self.depth = head, check_count("depth", depth, 1, 64)
        self.draft_vocab_size = draft_vocab_size and check_count("draft_vocab_size", draft_vocab_size, 1)
        if layers is not None:
            if not isinstance(layers, Sequence) or len(layers) != head.settings.n_features:
                raise ValueError(f"layers must be a list of {head.settings.n_features} numbers, not {layers!r}")
            self.layers = [check_count("each of layers", index, 1) for index in layers]

    @property
    def vocab_size(self) -> int:
        return self.head.settings.layer.vocab_size

    def head_for(self, weights: Weights) -> CachedHead:
        return self.head

    def bind(self, target: Target) -> None:
        settings, text = self.head.settings, text_config(target.config)
        count = text.num_hidden_layers
        # These number the layers whose inputs are read. Some heads state them even in the format that numbers outputs.
        usual = [2, count // 2, count - 3]
        ids = self.layers or settings.feature_ids or usual
        names_outputs = settings.ids_name_outputs and not self.layers and ids != usual
        layers = ids if names_outputs else [index - 1 for index in ids]
        embedding_size = settings.layer.hidden_size if self.head.embed_tokens is None else text.hidden_size
        is_fine_tune = 0 <= text.vocab_size - self.vocab_size <= _ADDED_TOKENS
        pairs = {
            "the families": (settings.target_family or text.model_type, text.model_type),
            "the hidden sizes": (settings.target_hidden_size, text.hidden_size),
            "the sizes of the embeddings": (embedding_size, text.hidden_size),
            "the vocabulary sizes": (self.vocab_size, self.vocab_size if is_fine_tune else text.vocab_size),
        }
        require_equal(settings.target_name, target, pairs)
        if not all(0 <= layer < count for layer in layers):
            refuse(settings.target_name, target, f"it reads the layers {ids}, which are not inside the model's {count}")
        self.target_layers = [BEFORE_FINAL_NORM if layer == count - 1 else layer for layer in layers]
        super().bind(target)
