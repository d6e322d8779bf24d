"""The backend on Triton. Each form of a kernel is compared with torch on this GPU before it is trusted."""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from itertools import groupby
from typing import TypeVar

import torch
from torch import Tensor

from ..buffers import Buffers
from ..device_check import attention_agrees, attention_form, random_like, rule_for_check
from ..layout import Layout
from ..reference import AttentionRule, Scoring, TorchBackend
from .attention import row_block, tree_attention
from .common import HEAD_DIMS, INTERPRETED, SCORING_HEAD_DIMS
from .compaction import move_tokens
from .scoring import attention_scores

T = TypeVar("T")

_REFERENCE = TorchBackend()


class TritonBackend(TorchBackend):
    name = "triton"
    description = f"tree attention, scoring and cache compaction in Triton, for head sizes {HEAD_DIMS}"

    def __init__(self) -> None:
        self.checked: set[Hashable] = set()
        self.failed: set[Hashable] = set()
        """Each kernel that has failed, with the device, dtype and head size for which it is no longer used."""

    def name_for(self, caches: Sequence[Buffers]) -> str:
        return self.name if any(map(self.attends_to, caches)) else TorchBackend.name

    def attends_to(self, buffers: Buffers) -> bool:
        """Whether the kernel takes the decoding passes of a layer with these keys and values."""
        return _use_of("tree attention", buffers.keys) not in self.failed and _fit(buffers.keys, buffers.values)

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, caches: Sequence[Buffers], layout: Layout, rule: AttentionRule
    ) -> Tensor:
        arguments = (query, key, value, caches, layout, rule)
        runs = [] if rule.is_chunked or not _fit(query, key, value, *_tensors(caches)) else _runs(layout)
        if len(runs) > 1:  # prompts are read beside rows that decode
            return torch.cat(
                [
                    self.attend(query[tokens], key[tokens], value[tokens], caches[rows], run, rule)
                    for run, rows, tokens in runs
                ]
            )
        if not runs or layout.segments[0].is_long_chain:
            return super().attend(*arguments)
        widest = max(segment.count for segment in layout.segments)
        form = (*attention_form(query, key, rule), row_block(widest, query.shape[1] // key.shape[1], query.shape[2]))
        return self._guarded(
            "tree attention",
            form,
            query,
            lambda: attention_agrees(tree_attention, query, key, widest, rule),
            lambda: tree_attention(*arguments),
            lambda: _REFERENCE.attend(*arguments),
        )

    def score(self, queries: Tensor, keys: Tensor, rule: AttentionRule, scoring: Scoring) -> Tensor:
        if not _fit(queries, keys) or keys.shape[-1] not in SCORING_HEAD_DIMS:
            return super().score(queries, keys, rule, scoring)
        return self._guarded(
            "attention scoring",
            (*attention_form(queries.transpose(0, 1), keys.transpose(0, 1), rule), scoring.across),
            keys,
            lambda: _scoring_agrees(queries, keys, rule, scoring),
            lambda: attention_scores(queries, keys, rule, scoring),
            lambda: _REFERENCE.score(queries, keys, rule, scoring),
        )

    def move(self, layers: Sequence[Buffers], pairs: Sequence[tuple[int, int]]) -> None:
        alike: dict[Hashable, list[Buffers]] = defaultdict(list)
        for layer in layers:
            alike[layer.keys.device, layer.keys.dtype, layer.keys.shape, layer.values.shape].append(layer)
        for group in alike.values():
            self._move_alike(group, pairs)

    def _move_alike(self, layers: Sequence[Buffers], pairs: Sequence[tuple[int, int]]) -> None:
        buffers, like = _tensors(layers), layers[0].keys
        if not _fit(like, layers[0].values):
            return super().move(layers, pairs)
        self._guarded(
            "cache compaction",
            (like.dtype, like.shape[-1]),
            like,
            lambda: _moving_agrees(like),
            lambda: move_tokens(buffers, pairs),
            lambda: _REFERENCE.move(layers, pairs),
        )

    def _guarded(
        self,
        kernel: str,
        form: Hashable,
        like: Tensor,
        agrees: Callable[[], bool],
        fast: Callable[[], T],
        reference: Callable[[], T],
    ) -> T:
        device, use = like.device, _use_of(kernel, like)
        if use not in self.failed:
            try:
                with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
                    if (kernel, form, device) not in self.checked:
                        self.n_stalls += 1
                        if not agrees():
                            raise ArithmeticError("its result differs from torch's")
                        self.checked.add((kernel, form, device))
                    return fast()
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # compilers and drivers raise all kinds
                self.failed.add(use)
                warnings.warn(
                    f"hf_specprefill uses torch for {kernel} on {device}: Triton's kernel failed ({error!r})",
                    stacklevel=2,
                )
        return reference()


def _use_of(kernel: str, like: Tensor) -> Hashable:
    return kernel, like.device, like.dtype, like.shape[-1]


def _runs(layout: Layout) -> list[tuple[Layout, slice, slice]]:
    """The layout in runs of long chains and runs of other segments, each with its segments' and its tokens' places."""
    if "runs" not in layout.derived:
        layout.derived["runs"], first_segment, first_token = [], 0, 0
        for _, members in groupby(layout.segments, lambda segment: segment.is_long_chain):
            run = Layout(list(members))
            segments, tokens = (
                slice(first_segment, first_segment + len(run.segments)),
                slice(first_token, first_token + run.count),
            )
            layout.derived["runs"].append((run, segments, tokens))
            first_segment, first_token = segments.stop, tokens.stop
    return layout.derived["runs"]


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


def _scoring_agrees(queries: Tensor, keys: Tensor, rule: AttentionRule, scoring: Scoring) -> bool:
    queries, keys = random_like(keys, (len(queries), 19), (len(keys), 1100))
    rule, scoring = (
        rule_for_check(rule, keys.shape[-1]),
        Scoring([0, len(queries) - 1], 1090, slice(3, None), 4, scoring.across),
    )
    expected = _REFERENCE.score(queries, keys, rule, scoring).float()
    return torch.allclose(attention_scores(queries, keys, rule, scoring), expected, rtol=0.03, atol=1e-6)


def _moving_agrees(like: Tensor) -> bool:
    ours, pairs = random_like(like, (3, 9), (3, 9)), [(3, 2), (4, 3), (8, 4)]
    expected = [buffer.clone() for buffer in ours]
    move_tokens(ours, pairs)
    _REFERENCE.move([Buffers(*expected)], pairs)
    return all(map(torch.equal, ours, expected))
