"""The backend on Triton. Each form of a kernel is compared with torch on this GPU before it is trusted."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from typing import TypeVar

import torch
from torch import Tensor

from ..layout import Layout, Segment
from ..operands import Buffers
from ..reference import AttentionRule, Scoring, TorchBackend
from .attention import row_block, tree_attention
from .common import HEAD_DIMS, INTERPRETED
from .compaction import move_tokens
from .scoring import attention_scores

T = TypeVar("T")

_LONGEST_CHAIN = 128  # a longer one is a prefill, for which torch has FlashAttention
_REFERENCE = TorchBackend()


class TritonBackend(TorchBackend):
    name = "triton"
    description = f"tree attention, scoring and cache compaction in Triton, for head sizes {HEAD_DIMS}"

    def __init__(self) -> None:
        self.checked: set[Hashable] = set()
        self.failed: set[str] = set()

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, caches: Sequence[Buffers], layout: Layout, rule: AttentionRule
    ) -> Tensor:
        arguments = (query, key, value, caches, layout, rule)
        prefill = any(segment.parents is None and segment.count > _LONGEST_CHAIN for segment in layout.segments)
        if prefill or rule.is_chunked or not _fit(query, key, value, *_tensors(caches)):
            return super().attend(*arguments)
        widest = max(segment.count for segment in layout.segments)
        form = (*_form(query, key, rule), row_block(widest, query.shape[1] // key.shape[1], query.shape[2]))
        return self._guarded(
            "tree attention",
            form,
            query.device,
            lambda: _attention_agrees(query, key, widest, rule),
            lambda: tree_attention(*arguments),
            lambda: _REFERENCE.attend(*arguments),
        )

    def score(self, queries: Tensor, keys: Tensor, rule: AttentionRule, scoring: Scoring) -> Tensor:
        if not _fit(queries, keys):
            return super().score(queries, keys, rule, scoring)
        return self._guarded(
            "attention scoring",
            (*_form(queries.transpose(0, 1), keys.transpose(0, 1), rule), scoring.across),
            keys.device,
            lambda: _scoring_agrees(queries, keys, rule, scoring),
            lambda: attention_scores(queries, keys, rule, scoring),
            lambda: _REFERENCE.score(queries, keys, rule, scoring),
        )

    def move(self, layers: Sequence[Buffers], pairs: Sequence[tuple[int, int]]) -> None:
        buffers = _tensors(layers)
        like = buffers[0]
        if not _fit(*buffers) or any(buffer.shape != like.shape for buffer in buffers):
            return super().move(layers, pairs)
        self._guarded(
            "cache compaction",
            (like.dtype, like.shape[-1]),
            like.device,
            lambda: _moving_agrees(like),
            lambda: move_tokens(buffers, pairs),
            lambda: _REFERENCE.move(layers, pairs),
        )

    def _guarded(
        self,
        kernel: str,
        form: Hashable,
        device: torch.device,
        agrees: Callable[[], bool],
        fast: Callable[[], T],
        reference: Callable[[], T],
    ) -> T:
        if kernel not in self.failed:
            try:
                with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
                    if (kernel, form, device) not in self.checked:
                        if not agrees():
                            raise ArithmeticError("its result differs from torch's")
                        self.checked.add((kernel, form, device))
                    return fast()
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # compilers and drivers raise all kinds
                self.failed.add(kernel)
                warnings.warn(
                    f"hf_specprefill uses torch for {kernel}: Triton's kernel failed ({error!r})", stacklevel=2
                )
        return reference()


def _tensors(caches: Sequence[Buffers]) -> list[Tensor]:
    return [tensor for buffers in caches for tensor in (buffers.keys, buffers.values)]


def _fit(*tensors: Tensor) -> bool:
    like = tensors[0]
    return (
        (like.is_cuda or INTERPRETED)
        and like.dtype in (torch.float16, torch.bfloat16, torch.float32)
        and like.shape[-1] in HEAD_DIMS
        and all((x.device, x.dtype, x.shape[-1]) == (like.device, like.dtype, like.shape[-1]) for x in tensors)
    )


def _form(query: Tensor, key: Tensor, rule: AttentionRule) -> tuple[Hashable, ...]:
    """What selects the compiled code, for [tokens, heads, head_dim]."""
    return query.dtype, *query.shape[1:], key.shape[1], rule.softcap is None, rule.sinks is None, rule.window is None


def _random(like: Tensor, *shapes: tuple[int, ...]) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(*shape, like.shape[-1], generator=generator, device="cpu").to(like) for shape in shapes]


def _for_check(rule: AttentionRule, head_dim: int) -> AttentionRule:
    """The same form of rule, with a window and a cap that matter on a short random cache."""
    return dataclasses.replace(rule, scale=head_dim**-0.5, window=rule.window and 270, softcap=rule.softcap and 2.0)


def _attention_agrees(query: Tensor, key: Tensor, nodes: int, rule: AttentionRule) -> bool:
    heads, kv_heads, rule = query.shape[1], key.shape[1], _for_check(rule, query.shape[2])
    layout = Layout([Segment(301, nodes, [(node - 1) // 2 for node in range(nodes)]), Segment(2, 1)])
    shapes = [(nodes + 1, heads), *[(nodes + 1, kv_heads)] * 2, *[(2, kv_heads, 301 + nodes)] * 2]
    q, k, v, *cache = narrow = _random(query, *shapes)
    wide_q, wide_k, wide_v, *wide_cache = [x.to(torch.float32, copy=True) for x in narrow]
    ours = [tree_attention(q, k, v, [*map(Buffers, *cache)], layout, rule), *cache]
    expected = [_REFERENCE.attend(wide_q, wide_k, wide_v, [*map(Buffers, *wide_cache)], layout, rule), *wide_cache]
    return all(torch.allclose(a.float(), b.float(), rtol=0.02, atol=0.02) for a, b in zip(ours, expected, strict=True))


def _scoring_agrees(queries: Tensor, keys: Tensor, rule: AttentionRule, scoring: Scoring) -> bool:
    queries, keys = _random(keys, (len(queries), 19), (len(keys), 1100))
    rule, scoring = (
        _for_check(rule, keys.shape[-1]),
        Scoring([0, len(queries) - 1], 1090, slice(3, None), 4, scoring.across),
    )
    expected = _REFERENCE.score(queries, keys, rule, scoring).float()
    return torch.allclose(attention_scores(queries, keys, rule, scoring), expected, rtol=0.03, atol=1e-6)


def _moving_agrees(like: Tensor) -> bool:
    ours, pairs = _random(like, (3, 9), (3, 9)), [(3, 2), (4, 3), (8, 4)]
    expected = [buffer.clone() for buffer in ours]
    move_tokens(ours, pairs)
    _REFERENCE.move([Buffers(*expected)], pairs)
    return all(map(torch.equal, ours, expected))
