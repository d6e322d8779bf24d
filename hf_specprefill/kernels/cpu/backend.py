"""The backend on the native CPU kernels. Whatever they cannot take goes to torch."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import compress
from operator import not_
from typing import Any

import torch
from torch import Tensor, nn

from ...compat.quantisers import dequantised, has_been_rewritten, may_repack
from ..buffers import Buffers
from ..experts import Groups
from ..layout import Layout
from ..matrix import Matrix
from ..operands import bytes_operand, is_readable, operand, optional_operand
from ..recurrence import RecurrentBuffers, Steps
from ..reference import AttentionRule, Top, TorchBackend
from .threads import n_threads

_WIDEST_CONVOLUTION = 16  # as in recurrence.h


class NativeBackend(TorchBackend):
    description = "native attention and linear layers"

    def __init__(self, variant: str, module: Any) -> None:
        self.name = f"cpu-{variant}"
        self.module = module
        self._verified_codes: dict[tuple[Any, ...], bool] = {}

    def linear_forward(self, module: nn.Module) -> Callable[..., Tensor] | None:
        # The weights are looked up at every call, since they may have been moved or replaced in the meantime.
        if (matrix := Matrix.of(module)) is None:
            return None
        if matrix.codes is None:
            return functools.partial(self._linear_forward, module._parameters)
        is_understood = self._reads_like_its_library(module._parameters["weight"], matrix)
        original = matrix if may_repack(module) else None
        return functools.partial(self._coded_forward, copy.copy(module), original) if is_understood else None

    def _reads_like_its_library(self, weight: Any, matrix: Matrix) -> bool:
        """Another release of the library may store its codes in another way, so one matrix of each kind is tried."""
        codes = matrix.codes
        assert codes is not None
        kind = type(weight), codes.dtype, codes.group, codes.nested is None, codes.zero_points is None
        if kind not in self._verified_codes:
            x = torch.arange(matrix.columns, device="cpu").sin().to(codes.dtype)[None]
            expected = x.float() @ dequantised(weight).float().T
            difference = self.multiply(x, replace(matrix, bias=None)) - expected
            self._verified_codes[kind] = bool(difference.norm() <= 0.02 * expected.norm())
        return self._verified_codes[kind]

    def _coded_forward(self, module: nn.Module, original: Matrix | None, input: Tensor) -> Tensor:
        """A repack leaves the `original` codes intact. A running call goes on with them, as it may be half done."""
        matrix, x = Matrix.of(module), input.contiguous()
        if matrix is None and has_been_rewritten(module.weight):
            matrix = original
        return self.multiply(x, matrix) if matrix and is_readable(x) and matrix.takes(x) else module.forward(x)

    def _linear_forward(self, parameters: dict[str, Any], input: Tensor) -> Tensor:
        return self.linear(input, parameters["weight"], parameters["bias"])

    def checksums(self, tensors: Sequence[Tensor]) -> list[int]:
        is_native = [tensor.is_cpu and tensor.numel() > 0 for tensor in tensors]
        buffers = [bytes_operand(tensor) for tensor in compress(tensors, is_native)]
        ours = iter(memoryview(self.module.checksums(buffers=buffers, n_threads=n_threads())).cast("q"))
        others = iter(super().checksums([*compress(tensors, map(not_, is_native))]))
        return [next(ours if flag else others) for flag in is_native]

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        matrix, x = Matrix.dense(weight, bias), x.contiguous()
        if matrix is None or not (is_readable(x) and matrix.takes(x)):
            return super().linear(x, weight, bias)
        return self.multiply(x, matrix)

    def multiply(self, x: Tensor, matrix: Matrix) -> Tensor:
        """`x` [..., columns] times a matrix that `takes` it."""
        flat = x.reshape(-1, x.shape[-1])
        out = flat.new_empty(len(flat), matrix.rows)
        self.module.linear(x=operand(flat), matrix=matrix.operand(), out=operand(out), n_threads=n_threads())
        return out.view(*x.shape[:-1], matrix.rows)

    def dequantise(self, matrix: Matrix, rows: Sequence[int]) -> Tensor:
        """At least one row [rows, columns] of a matrix in a block format, in fp32."""
        out = torch.empty(len(rows), matrix.columns, dtype=torch.float32, device="cpu")
        self.module.dequantise(matrix=replace(matrix, bias=None).operand(), rows=rows, out=operand(out))
        return out

    def grouped_multiply(self, matrix: Matrix, rows: int, x: Tensor, groups: Groups) -> Tensor:
        """Each group of `x` [tokens, columns] times its expert's `rows` rows of a matrix that holds all the experts."""
        out = x.new_empty(len(x), rows)
        self.module.grouped_linear(
            x=operand(x), matrix=matrix.operand(), groups=groups, out=operand(out), n_threads=n_threads()
        )
        return out

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, caches: Sequence[Buffers], layout: Layout, rule: AttentionRule
    ) -> Tensor:
        query, key, value = query.contiguous(), key.contiguous(), value.contiguous()
        form = query.dtype, query.shape[-1]
        if not all(is_readable(x) and (x.dtype, x.shape[-1]) == form for x in (query, key, value)):
            return super().attend(query, key, value, caches, layout, rule)
        out = torch.empty_like(query)
        self.module.attend(
            query=operand(query),
            key=operand(key),
            value=operand(value),
            out=operand(out),
            caches=[buffers.operands for buffers in caches],
            segments=layout.as_tuples,
            scale=rule.scale,
            window=rule.window,
            is_chunked=rule.is_chunked,
            softcap=rule.softcap,
            sinks=optional_operand(None if rule.sinks is None else rule.sinks.float().contiguous()),
            n_threads=n_threads(),
        )
        return out

    def convolve(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, memories: Sequence[RecurrentBuffers], layout: Layout
    ) -> Tensor:
        x = x.contiguous()
        is_like = all(one is None or (is_readable(one) and one.dtype == x.dtype) for one in (x, weight, bias))
        if not is_like or weight.shape[-1] > _WIDEST_CONVOLUTION:
            return super().convolve(x, weight, bias, memories, layout)
        out = torch.empty_like(x)
        self.module.convolve(
            x=operand(x),
            convolution=operand(weight),
            convolution_bias=optional_operand(bias),
            has_silu=False,
            out=operand(out),
            memories=[memory.operands() for memory in memories],
            segments=layout.as_tuples,
            n_threads=n_threads(),
        )
        return out

    def shift(self, convolutions: Sequence[tuple[Tensor, Tensor]], rows: Sequence[int]) -> None:
        try:
            operands = [(operand(state), operand(record)) for state, record in convolutions]
        except ValueError:  # some layers are on another device, or have a dtype that the kernels lack
            return super().shift(convolutions, rows)
        self.module.shift(convolutions=operands, rows=rows)

    def recur(self, steps: Steps, is_delta: bool, memories: Sequence[RecurrentBuffers], layout: Layout) -> Tensor:
        if not steps.keys.is_cpu:
            return super().recur(steps, is_delta, memories, layout)
        out = steps.values.new_empty(steps.values.shape)
        self.module.recur(
            **{name: operand(tensor.contiguous()) for name, tensor in steps._asdict().items()},
            is_delta=is_delta,
            out=operand(out),
            memories=[memory.operands() for memory in memories],
            segments=layout.as_tuples,
            n_threads=n_threads(),
        )
        return out

    def replay(self, state: Tensor, record: Tensor, rows: Sequence[int]) -> None:
        if not state.is_cpu:
            return super().replay(state, record, rows)
        self.module.replay(state=operand(state), record=operand(record), rows=rows, n_threads=n_threads())

    def move(self, layers: Sequence[Buffers], pairs: Sequence[tuple[int, int]]) -> None:
        try:
            operands = [one for buffers in layers for one in buffers.operands]
        except ValueError:  # some layers are on another device, or have a dtype that the kernels lack
            return super().move(layers, pairs)
        self.module.move(buffers=operands, pairs=pairs)

    def top(self, logits: Tensor, k: int) -> Top:
        if not is_readable(logits):
            return super().top(logits, k)
        return self.module.top(logits=operand(logits), k=k, n_threads=n_threads())
