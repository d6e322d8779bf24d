"""Comparing attention on an accelerator with torch's on the CPU, on a short random cache."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from .buffers import Buffers
from .layout import Layout, Segment
from .reference import AttentionRule, TorchBackend


class CheckedTorchBackend(TorchBackend):
    """For devices such as Apple's, whose fused attention has given wrong results for masks and slices like ours."""

    def __init__(self) -> None:
        self._checked: set[Hashable] = set()

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, caches: Sequence[Buffers], layout: Layout, rule: AttentionRule
    ) -> Tensor:
        if self.may_fuse and (form := (query.device, *attention_form(query, key, rule))) not in self._checked:
            self.n_stalls += 1
            # Kernels for a few queries and for many are apart.
            if not all(attention_agrees(TorchBackend().attend, query, key, n_nodes, rule) for n_nodes in (2, 40)):
                self.may_fuse = False
                warnings.warn(
                    f"hf_specprefill avoids torch's fused attention, which is wrong on {query.device}", stacklevel=2
                )
            self._checked.add(form)
        return super().attend(query, key, value, caches, layout, rule)


def attention_form(query: Tensor, key: Tensor, rule: AttentionRule) -> tuple[Hashable, ...]:
    """What selects a kernel's code, for [tokens, heads, head_dim]."""
    return query.dtype, *query.shape[1:], key.shape[1], rule.softcap is None, rule.sinks is None, rule.window is None


def random_like(like: Tensor, *shapes: tuple[int, ...]) -> list[Tensor]:
    """Tensors whose last dimension, dtype and device are those of `like`. torch's generator is left as it is."""
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(*shape, like.shape[-1], generator=generator, device="cpu").to(like) for shape in shapes]


def rule_for_check(rule: AttentionRule, head_dim: int) -> AttentionRule:
    """The same form of rule, with a window and a cap that matter on a short random cache."""
    return dataclasses.replace(rule, scale=head_dim**-0.5, window=rule.window and 270, softcap=rule.softcap and 2.0)


def attention_agrees(
    attend: Callable[..., Tensor], query: Tensor, key: Tensor, n_nodes: int, rule: AttentionRule
) -> bool:
    """Whether `attend` is right for a tree of `n_nodes` and for one token, in the form of these arguments."""
    heads, kv_heads, rule = query.shape[1], key.shape[1], rule_for_check(rule, query.shape[2])
    segments = [Segment(301, n_nodes, [(node - 1) // 2 for node in range(n_nodes)]), Segment(2, 1)]
    shapes = [(n_nodes + 1, heads), *[(n_nodes + 1, kv_heads)] * 2, *[(2, kv_heads, 309 + n_nodes)] * 2]
    on_device = random_like(query, *shapes)
    on_host = [x.to("cpu", torch.float32, copy=True) for x in on_device]

    def run(function: Callable[..., Tensor], tensors: list[Tensor], own_rule: AttentionRule) -> list[Tensor]:
        out = function(*tensors[:3], [*map(Buffers, *tensors[3:])], Layout(segments), own_rule)
        return [x.to("cpu", torch.float32) for x in (out, *tensors[3:])]

    host_rule = dataclasses.replace(rule, sinks=None if rule.sinks is None else rule.sinks.cpu())
    pairs = zip(run(attend, on_device, rule), run(TorchBackend().attend, on_host, host_rule), strict=True)
    return all(torch.allclose(actual, expected, rtol=0.02, atol=0.02) for actual, expected in pairs)
