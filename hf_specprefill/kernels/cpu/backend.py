"""The backend on the native CPU kernels. Whatever they cannot take goes to torch."""

from __future__ import annotations

import functools
import time
from array import array
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..attention import PackedAttention
from ..cache import KVCache
from ..layout import Layout, Segment
from ..reference import AttentionRule, Top, TorchBackend
from .arguments import DTYPES, address, attention_arguments, is_plain_linear, is_readable
from .decoder import fuse_decoder_layers

MANY_TOKENS = 128  # from here on a pass is a prefill, for which torch may have matrix hardware that we do not use


class NativeBackend(TorchBackend):
    def __init__(self, variant: str, module: Any) -> None:
        self.name = f"cpu-{variant}"
        self.module = module
        self._torch_wins: dict[tuple[torch.dtype, int], bool] = {}

    def install(self, view: Any, attention: PackedAttention) -> str:
        plain = [module for module in view.modules() if is_plain_linear(module)]
        if not plain or self._token_limit(plain[0].weight.dtype) == 0:
            return "the model's own layers, which are not plain nn.Linear or are faster here"
        limit = self._token_limit(plain[0].weight.dtype)
        for module in plain:
            vars(module)["forward"] = functools.partial(self._linear_forward, limit, module.weight, module.bias)
        fused = fuse_decoder_layers(view, attention, self.module, {id(module) for module in plain}, limit)
        return (
            f"native attention and {len(plain)} linear layers; {fused} of {len(attention.windows)} decoder layers fused"
            + ("" if fused else " (only Llama-style layers without adapters, hooks or quantisation are)")
            + ("; torch is faster here for long prefills" if limit < torch.inf else "")
        )

    def _linear_forward(self, limit: float, weight: Tensor, bias: Tensor | None, input: Tensor) -> Tensor:
        fits = input.dtype == weight.dtype and input.is_cpu and input.shape[-1] == weight.shape[1]
        if fits and 0 < input.numel() < limit * weight.shape[1]:
            return self.linear(input, weight, bias)
        return nn.functional.linear(input, weight, bias)

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        x, (outputs, inner) = x.contiguous(), weight.shape
        out = x.new_empty(*x.shape[:-1], outputs)
        pointers = (x.data_ptr(), weight.data_ptr(), address(bias), out.data_ptr())
        self.module.linear(DTYPES[x.dtype], torch.get_num_threads(), *pointers, x.numel() // inner, outputs, inner)
        return out

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, buffers: Sequence[Tensor], layout: Layout, rule: AttentionRule
    ) -> Tensor:
        inputs = [x.contiguous() for x in (query, key, value)]
        native = all(is_readable(x, query.dtype) and x.shape[-1] == query.shape[-1] for x in (*inputs, *buffers))
        if not native or layout.count >= self._token_limit(query.dtype):
            return super().attend(query, key, value, buffers, layout, rule)
        out = torch.empty_like(inputs[0])
        sinks = None if rule.sinks is None else rule.sinks.float().contiguous()
        arguments = attention_arguments(buffers, layout, query.shape[1], rule, sinks)
        pointers = [x.data_ptr() for x in (*inputs, out)]
        self.module.attend(DTYPES[query.dtype], torch.get_num_threads(), arguments, *pointers, layout.count)
        return out

    def move(self, cache: KVCache, row: int, pairs: Sequence[tuple[int, int]]) -> None:
        buffers = [buffer for layer in cache.layers.values() for buffer in layer]
        if not all(buffer.is_cpu for buffer in buffers):
            return super().move(cache, row, pairs)
        table = array("q")
        for buffer in buffers:
            _, heads, capacity, size = buffer.shape
            table.extend((buffer.data_ptr(), heads, capacity, size * buffer.itemsize))
        slots = array("q", [slot for pair in pairs for slot in pair])
        self.module.move(table.buffer_info()[0], len(buffers), row, slots.buffer_info()[0], len(pairs))

    def top(self, logits: Tensor, k: int) -> Top:
        if not is_readable(logits, logits.dtype):
            return super().top(logits, k)
        return self.module.top(DTYPES[logits.dtype], torch.get_num_threads(), logits.data_ptr(), *logits.shape, k)

    def _token_limit(self, dtype: torch.dtype) -> float:
        """Passes of at least this many tokens go to torch."""
        if not self.module.threaded() and self._loses_race(dtype, 4):
            return 0
        # Without matrix hardware ours is the faster on x86, and a race could only make results depend on its noise.
        if (self.name == "cpu-portable" or _has_matrix_hardware(dtype)) and self._loses_race(dtype, MANY_TOKENS):
            return MANY_TOKENS
        return torch.inf

    def _loses_race(self, dtype: torch.dtype, tokens: int) -> bool:
        if (dtype, tokens) not in self._torch_wins:
            x, weight = (torch.ones(rows, 1024, dtype=dtype, device="cpu") for rows in (tokens, 1024))
            best = {self.linear: torch.inf, nn.functional.linear: torch.inf}
            for function in [*best] * 3:
                start = time.perf_counter()
                function(x, weight)
                best[function] = min(best[function], time.perf_counter() - start)
            self._torch_wins[dtype, tokens] = best[self.linear] > 1.25 * best[nn.functional.linear]
        return self._torch_wins[dtype, tokens]

    def agrees_with_reference(self) -> bool:
        """A check of a few milliseconds that this build computes correctly on this CPU."""
        generator = torch.Generator().manual_seed(0)
        layout, rule = Layout([Segment(0, 9, 7, [-1, 0, 1, 0, 3, 3, 1])]), AttentionRule(0.1)
        shapes = [(7, 83), (21, 83), (7, 4, 72), (7, 2, 72), (7, 2, 72), (1, 2, 16, 72), (1, 2, 16, 72)]
        for dtype in DTYPES:
            narrow = [torch.randn(shape, generator=generator, device="cpu").to(dtype) for shape in shapes]
            wide = [x.to(torch.float32, copy=True) for x in narrow]
            ours = self.linear(*narrow[:2]), self.attend(narrow[2], narrow[3], narrow[4], narrow[5:], layout, rule)
            expected = wide[0] @ wide[1].T, super().attend(wide[2], wide[3], wide[4], wide[5:], layout, rule)
            if not all(torch.allclose(a.float(), b, rtol=0.02, atol=0.02) for a, b in zip(ours, expected, strict=True)):
                return False
        return True


@functools.cache
def _has_matrix_hardware(dtype: torch.dtype) -> bool:
    probes = {torch.bfloat16: ("_is_amx_tile_supported", "_is_avx512_bf16_supported")}
    probes[torch.float16] = ("_is_amx_fp16_supported", "_is_avx512_fp16_supported")
    return any(getattr(torch.cpu, name, bool)() for name in probes.get(dtype, ()))
