"""DLite (SJTU-DAI-Sys, 2026): a block of queries over several layers' states at one position, and a sequential head.

Parameters have the authors' names. With `borrow` the block is narrower than the target, so its inputs are projected,
and every query starts from their sum.
"""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, scaled_dot_product_attention, silu

from ...configs import DLiteConfig
from ..weights import Weights
from .base import Head, Step
from .tables import BorrowedOutput, Output, make_output


def rotation_at(positions: Tensor, head_dim: int, base: float) -> tuple[Tensor, Tensor]:
    """The cosines and signed sines [positions, 1, head_dim]."""
    rates = base ** (-torch.arange(0, head_dim, 2, dtype=torch.float32, device=positions.device) / head_dim)
    angles = positions[:, None, None] * rates
    return angles.cos().repeat(1, 1, 2), torch.cat([-angles.sin(), angles.sin()], -1)


@lru_cache(maxsize=16)
def _rotation(positions: tuple[int, ...], head_dim: int, base: float, device: torch.device) -> tuple[Tensor, Tensor]:
    with torch.inference_mode(False):  # a later training run may use what a call has cached
        return rotation_at(torch.tensor(positions, device=device), head_dim, base)


class Attention(nn.Module):
    """Bidirectional. The context gives keys and values only."""

    def __init__(self, config: DLiteConfig) -> None:
        super().__init__()
        self.head_dim, width, bias = config.head_dim, config.width, config.attention_bias
        queries, keys = config.num_attention_heads * self.head_dim, config.num_key_value_heads * self.head_dim
        self.q_proj, self.o_proj = nn.Linear(width, queries, bias), nn.Linear(queries, width, bias)
        self.k_proj, self.v_proj = nn.Linear(width, keys, bias), nn.Linear(width, keys, bias)
        self.q_norm, self.k_norm = (nn.RMSNorm(self.head_dim, config.rms_norm_eps) for _ in range(2))

    def forward(self, inputs: Tensor, n_queries: int, rotation: tuple[Tensor, Tensor], mask: Tensor | None) -> Tensor:
        """What the last `n_queries` of `inputs` [rows, tokens, width] gather from all of them."""

        def split_heads(x: Tensor) -> Tensor:
            return x.unflatten(-1, (-1, self.head_dim))

        def rotate(x: Tensor) -> Tensor:
            cos, sin = (part[-x.shape[1] :] for part in rotation)
            return torch.addcmul(x * cos, x.roll(self.head_dim // 2, -1), sin).transpose(1, 2)

        query = rotate(self.q_norm(split_heads(self.q_proj(inputs[:, -n_queries:]))))
        key = rotate(self.k_norm(split_heads(self.k_proj(inputs))))
        value = split_heads(self.v_proj(inputs)).transpose(1, 2)
        mixed = scaled_dot_product_attention(query, key, value, mask, enable_gqa=True)
        return self.o_proj(mixed.transpose(1, 2).flatten(2))


class MLP(nn.Module):
    def __init__(self, width: int, ffn_dim: int) -> None:
        super().__init__()
        self.gate_proj, self.up_proj = nn.Linear(width, ffn_dim, bias=False), nn.Linear(width, ffn_dim, bias=False)
        self.down_proj = nn.Linear(ffn_dim, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(silu(self.gate_proj(x)) * self.up_proj(x))


class Layer(nn.Module):
    def __init__(self, config: DLiteConfig) -> None:
        super().__init__()
        self.self_attn, self.mlp = Attention(config), MLP(config.width, config.intermediate_size)
        self.input_layernorm = nn.RMSNorm(config.width, config.rms_norm_eps)
        self.post_attention_layernorm = nn.RMSNorm(config.width, config.rms_norm_eps)

    def forward(
        self, context: Tensor, block: Tensor, n_queries: int, rotation: tuple[Tensor, Tensor], mask: Tensor | None
    ) -> Tensor:
        inputs = torch.cat([context, self.input_layernorm(block)], 1)
        block = block[:, -n_queries:] + self.self_attn(inputs, n_queries, rotation, mask)
        return block + self.mlp(self.post_attention_layernorm(block))


class SequentialHead(nn.Module):
    """A gated recurrence over the drafted tokens, which the block could not see."""

    def __init__(self, config: DLiteConfig, n_layers: int) -> None:
        super().__init__()
        rank = config.sequential_rank
        self.prev_token_embedding: nn.Module | None = None
        if config.sequential_head:
            self.prev_token_embedding = (
                nn.Linear(config.target_hidden_size, rank, bias=False)
                if config.borrow
                else nn.Embedding(config.vocab_size, rank)
            )
            self.state_proj = nn.Linear(2 * rank, 2 * rank)
        self.state_hidden_mlp = nn.Linear(rank + config.width, rank)
        self.output_proj = make_output(rank, config, n_layers)

    def forward(self, state: Tensor, hidden: Tensor, states: Tensor, token: Tensor) -> tuple[Tensor, Tensor]:
        if self.prev_token_embedding is None:
            token = torch.zeros_like(token)
        else:
            gate, update = self.state_proj(torch.cat([state, self.prev_token_embedding(token)], -1)).chunk(2, -1)
            state = torch.lerp(update.tanh().to(state), state, gate.sigmoid().to(state))
        return self.output_proj.query(self.state_hidden_mlp(torch.cat([state, hidden], -1)), states, token), state


class DLiteHead(Head):
    def __init__(self, config: DLiteConfig) -> None:
        if config.target_layer_ids is None or not config.num_target_layers:
            raise ValueError("the config does not say which layers of the target the head reads")
        super().__init__(config, config.target_layer_ids)
        width, hidden, n_layers = config.width, config.target_hidden_size, len(config.target_layer_ids)
        self.trained_depth = self.depth = config.block_size - 1
        if config.borrow:
            self.context_projs = nn.ModuleList(nn.Linear(hidden, width, bias=False) for _ in range(n_layers))
            self.anchor_proj = nn.Linear(hidden, width, bias=False)
        elif width != hidden:
            raise ValueError(f"without borrow, DLite's width must be the target's hidden size, {hidden}")
        if config.borrow or config.mask_token_id is None:
            self.mask_embedding = nn.Parameter(torch.randn(self.depth, width) * (0.5 if config.borrow else 0.02))
        self.layer_depth_embedding = nn.Embedding(config.num_target_layers, width)
        nn.init.normal_(self.layer_depth_embedding.weight, std=0.02)
        self.context_norm, self.norm = (nn.RMSNorm(width, config.rms_norm_eps) for _ in range(2))
        self.layers = nn.ModuleList(Layer(config) for _ in range(config.num_hidden_layers))
        self.sequential_head = SequentialHead(config, n_layers)

    @property
    def output(self) -> Output | BorrowedOutput:
        return self.sequential_head.output_proj

    def first(self, states: Tensor, tokens: Tensor, weights: Weights, extra: Any = None) -> Step:
        config, states = self.config, self.prepare_states(states)
        token, context, block = self._inputs(states, tokens, weights)
        context = self.context_norm(context + self.layer_depth_embedding.weight[config.target_layer_ids])
        masks = self.norm(self.run_layers(context, block, extra))
        return self._step(pad(masks.flatten(1), (config.sequential_rank, 0)), states, token)

    def run_layers(self, context: Tensor, block: Tensor, extra: Any) -> Tensor:
        """The outputs [rows, depth, width] of the block's masks."""
        rotation = self.rotation(block.device)
        for layer in self.layers:  # the last has no use for the anchor's output
            block = layer(context, block, self.config.block_size - (layer is self.layers[-1]), rotation, None)
        return block

    def next(self, memory: Tensor, states: Tensor, tokens: Tensor, weights: Weights) -> Step:
        return self._step(memory, states, self.prepare_tokens(tokens, weights) if self.config.borrow else tokens)

    def rotation(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """The cosines and signed sines of the context and the block."""
        config = self.config
        block = range(config.first_position, config.first_position + config.block_size)
        return _rotation((*(0 for _ in self.target_layers), *block), config.head_dim, config.rope_base, device)

    def _inputs(self, states: Tensor, tokens: Tensor, weights: Weights) -> tuple[Tensor, Tensor, Tensor]:
        """The anchor as the sequential head takes it, the context, and the block."""
        config = self.config
        if config.borrow:
            token, inputs = self.prepare_tokens(tokens, weights), self.dropout(states).unbind(1)
            context = torch.stack([project(x) for project, x in zip(self.context_projs, inputs, strict=True)], 1)
            start = self.anchor_proj(token).add(context.sum(1), alpha=len(inputs) ** -0.5)
            return token, context, start[:, None] + pad(self.mask_embedding, (0, 0, 1, 0))
        if config.mask_token_id is None:
            masks = self.mask_embedding.expand(len(tokens), -1, -1)
        else:
            masks = weights.embed(tokens.new_full((len(tokens), self.depth), config.mask_token_id))
        return tokens, self.dropout(states), torch.cat([weights.embed(tokens)[:, None], masks], 1)

    def _step(self, memory: Tensor, states: Tensor, token: Tensor) -> Step:
        """`memory` is the recurrent state and then the block's outputs, which move up by one at every step."""
        rank, width = self.config.sequential_rank, self.config.width
        state, hidden, later = memory.split([rank, width, memory.shape[1] - rank - width], -1)
        query, state = self.sequential_head(state, hidden, states, token)
        return Step(query, torch.cat([state, later, hidden], -1), states)
