"""A check of a few milliseconds that a build of the native kernels computes correctly on this CPU.

The stack of layers and the draft heads are compared with torch where they are built, on the real weights.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from ..layout import Layout, Segment
from ..operands import FORMATS, Buffers
from ..reference import AttentionRule, TorchBackend
from .backend import NativeBackend

# These token counts reach the matmul's three paths: streamed rows, one block of tokens, and a prefill's several blocks.
_LINEAR_SHAPES = [(1, 21, 83), (7, 21, 1100), (20, 37, 83), (80, 37, 83)]
_LAYOUT = Layout([Segment(9, 7, [-1, 0, 1, 0, 3, 3, 1]), Segment(100, 15)])


def agrees_with_reference(backend: NativeBackend) -> bool:
    for dtype in FORMATS:
        results = zip(_results(backend, dtype, dtype), _results(TorchBackend(), dtype, torch.float32), strict=True)
        if not all(torch.allclose(ours.float(), expected, rtol=0.02, atol=0.02) for ours, expected in results):
            return False
    return True


def _results(backend: TorchBackend, rounding: torch.dtype, dtype: torch.dtype) -> Iterator[Tensor]:
    """What each kernel gives in `dtype`, for random inputs that `rounding` can hold exactly."""
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(rounding).to(dtype)

    for tokens, rows, columns in _LINEAR_SHAPES:
        yield backend.linear(random(tokens, columns), random(rows, columns), random(rows))
    query, key, value = (random(_LAYOUT.count, heads, 40) for heads in (4, 2, 2))
    caches = [Buffers(random(2, 115, 40), random(2, 115, 40)) for _ in _LAYOUT.segments]
    for rule in (AttentionRule(0.1), AttentionRule(0.1, window=5, softcap=2.0, sinks=random(4))):
        yield backend.attend(query, key, value, caches, _LAYOUT, rule)
    backend.move(caches, [(12, 10), (14, 11)])
    yield torch.cat([caches[0].keys, caches[0].values])

    logits = random(3, 1001)
    logits[:, [997, 5, 512]] = logits.new_tensor([9, 8, 7])
    best, probabilities = backend.top(logits, 3)
    yield logits.new_tensor(
        [
            [[token == expected for token, expected in zip(row, (997, 5, 512), strict=True)] for row in best],
            probabilities,
        ]
    )
