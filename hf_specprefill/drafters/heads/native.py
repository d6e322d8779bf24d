"""Running a head's step as one native call. In torch, a small head's step is mostly overhead."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...kernels.cpu.backend import NativeBackend
from ...kernels.cpu.threads import n_threads
from ...kernels.matrix import Matrix
from ...kernels.operands import operand, optional_operand
from ...kernels.reference import Top
from ..weights import Weights
from .base import Head, Step
from .candidates import BRANCHES, Candidates, runs
from .dlite import DLiteHead
from .followers import MATCH_LENGTHS
from .runner import Runner


def make_runner(head: Head, weights: Weights) -> Runner:
    """Larger heads, with tables of their own, stay on torch, since they spend their time in matrix products anyway."""
    if head.config.borrow and isinstance(weights.backend, NativeBackend) and weights.device.type == "cpu":
        if (native := NativeRunner(head, weights)).agrees_with_torch(weights):
            return native
        warnings.warn("hf_specprefill: the native step of this head disagrees with torch and is not used", stacklevel=2)
    return Runner(head, weights)


def _operands(parts: Any, weights: Weights) -> Any:
    """Tensors and linear layers as the kernels take them, within any dictionaries and lists. Tensors become 2-D."""
    if isinstance(parts, dict):
        return {name: _operands(part, weights) for name, part in parts.items()}
    if isinstance(parts, list):
        return [_operands(part, weights) for part in parts]
    if isinstance(parts, nn.Linear):
        return _matrix(parts.weight, parts.bias, weights)
    return operand(torch.atleast_2d(parts).flatten(0, -2).contiguous()) if isinstance(parts, Tensor) else parts


def _matrix(weight: Tensor, bias: Tensor | None, weights: Weights) -> Any:
    matrix = weights.rounded(weight, bias) or Matrix.dense(weight, bias)
    return None if matrix is None else matrix.operand()


def _shared_parts(head: Any) -> dict[str, Any]:
    return {
        "standardise_states": dict(head.standardise_states.named_buffers()),
        "standardise_tokens": dict(head.standardise_tokens.named_buffers()),
        "output_up": head.output.up,
        "output_down": head.output.down,
        "output": head.output.out,
        "output_norm": head.output.norm.weight,
        "state_shares": head.output.state_shares,
        "n_bonuses": head.output.n_bonuses,
    }


def _owl_parts(head: Any) -> dict[str, Any]:
    parts = {"first": head.projs[0], "later": head.projs[1], "embedding": head.embedding}
    parts |= {"cell_norm": head.cell_ln.weight, "cell_shift": head.cell_ln.bias}
    parts |= {"state_norm": head.state_ln.weight, "state_shift": head.state_ln.bias}
    if (spec := head.spec) is not None:
        parts |= {"spec_down": spec.down, "spec_up": spec.up, "spec_share": spec.share, "spec_kept": spec.kept}
    return parts


def _dlite_parts(head: Any) -> dict[str, Any]:
    config, sequential = head.config, head.sequential_head
    cos, sin = head.rotation(head.mask_embedding.device)
    return {
        "anchor": head.anchor_proj,
        "contexts": list(head.context_projs),
        "masks": head.mask_embedding,
        "depths": head.layer_depth_embedding.weight[config.target_layer_ids].float(),
        "context_norm": head.context_norm.weight,
        "layers": [_dlite_layer_parts(layer) for layer in head.layers],
        "norm": head.norm.weight,
        "cos": cos,
        "sin": sin,
        "epsilon": config.rms_norm_eps,
        "previous": sequential.prev_token_embedding,
        "recurrence": getattr(sequential, "state_proj", None),
        "latent": sequential.state_hidden_mlp,
    }


def _dlite_layer_parts(layer: Any) -> dict[str, Any]:
    attention, mlp = layer.self_attn, layer.mlp
    parts = {"query": attention.q_proj, "key": attention.k_proj, "value": attention.v_proj, "output": attention.o_proj}
    parts |= {"gate": mlp.gate_proj, "up": mlp.up_proj, "down": mlp.down_proj}
    parts |= {"input_norm": layer.input_layernorm.weight, "mlp_norm": layer.post_attention_layernorm.weight}
    return parts | {"query_norm": attention.q_norm.weight, "key_norm": attention.k_norm.weight}


class NativeRunner(Runner):
    @torch.no_grad()
    def __init__(self, head: Head, weights: Weights) -> None:
        super().__init__(head, weights)
        assert isinstance(weights.backend, NativeBackend)
        config, self._module, is_dlite = head.config, weights.backend.module, isinstance(head, DLiteHead)
        # The native head points into these, so they are held. They are clones, which nothing outside can move.
        parts = _shared_parts(self.head) | (_dlite_parts if is_dlite else _owl_parts)(self.head)
        self._parts = _operands(parts, weights)
        self._handle = (self._module.make_dlite if is_dlite else self._module.make_owl)(**self._parts)
        output: Any = self.head.output
        self._memory_size = config.sequential_rank + head.depth * config.width if is_dlite else 2 * config.width
        self._query_size = config.target_hidden_size + output.n_bonuses
        self._scoring = {
            "common": _matrix(self.table, None, weights),
            **_operands({"forgiven": output.forgiven, "crowding": output.crowding}, weights),
        }

    def first(self, states: Tensor, tokens: Tensor, weights: Weights, spec_tokens: Tensor | None) -> Step:
        states, spec_tokens = (
            states.float().contiguous(),
            None if spec_tokens is None else spec_tokens.float().contiguous(),
        )
        return self._step(
            tokens,
            weights,
            torch.empty_like(states),
            raw_states=operand(states),
            raw_spec_tokens=optional_operand(spec_tokens),
        )

    def next(self, memory: Tensor, states: Tensor, tokens: Tensor, weights: Weights) -> Step:
        return self._step(tokens, weights, states, memory=operand(memory))

    def _step(self, tokens: Tensor, weights: Weights, states: Tensor, **inputs: Any) -> Step:
        query, memory = (states.new_empty(len(tokens), size) for size in (self._query_size, self._memory_size))
        self._module.head_step(
            head=self._handle,
            embeddings=operand(weights.embed(tokens)),
            states=operand(states),
            query=operand(query),
            new_memory=operand(memory),
            n_threads=n_threads(),
            **inputs,
        )
        return Step(query, memory, states)

    def score(self, queries: Tensor, candidates: Sequence[Candidates], followers: list[list[int]] | None) -> Top:
        return self._module.head_top(
            query=operand(queries),
            runs=[(run.stop - run.start, *own.operands) for own, run in runs(candidates)],
            followers=followers,
            k=min(BRANCHES, len(self.table)),
            n_threads=n_threads(),
            **self._scoring,
        )

    @torch.no_grad()
    def agrees_with_torch(self, weights: Weights) -> bool:
        """Compare two steps on random states with those of the same head in torch."""
        shape = 1, len(self.head.target_layers), self.head.config.target_hidden_size
        states = torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu")
        tokens, candidates, results = torch.tensor([1], device="cpu"), [Candidates(self.vocabulary)], []
        followers = [[0] * len(MATCH_LENGTHS)] if self.head.config.has_followers else None
        for kind in (Runner, NativeRunner):
            first = kind.first(self, states, tokens, weights, None)
            second = kind.next(self, first.memory, first.states, tokens, weights)
            probabilities = states.new_tensor(kind.score(self, second.query, candidates, followers)[1])
            results.append((first.query, second.query, probabilities))
        # The native step has rounded weights, and a quicker GELU.
        return all(torch.dist(ours, expected) <= 0.2 * expected.norm() for expected, ours in zip(*results, strict=True))
