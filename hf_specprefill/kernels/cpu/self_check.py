"""A check of a few milliseconds that a build of the native kernels computes correctly on this CPU.

The stack of layers and the draft heads are compared with torch where they are built, on the real weights.
"""

from __future__ import annotations

from collections.abc import Iterator

import gguf
import numpy as np
import torch
from torch import Tensor

from ..blocks import BLOCK_FORMATS, BlockFormat
from ..buffers import Buffers
from ..layout import Layout, Segment
from ..matrix import Matrix
from ..operands import FORMATS
from ..recurrence import RecurrentBuffers, Steps, record_size
from ..reference import AttentionRule, TorchBackend
from .backend import NativeBackend

# These shapes reach the matmul's three paths: streamed rows, tokens that stay in the cache, and those that do not.
_LINEAR_SHAPES = [(1, 21, 83), (7, 21, 1100), (20, 37, 83), (180, 21, 1100)]
_LAYOUT = Layout([Segment(9, 7, [-1, 0, 1, 0, 3, 3, 1]), Segment(100, 15)])


def agrees_with_reference(backend: NativeBackend) -> bool:
    for dtype in FORMATS:
        results = zip(_results(backend, dtype, dtype), _results(TorchBackend(), dtype, torch.float32), strict=True)
        if not all(torch.allclose(ours.float(), expected, rtol=0.02, atol=0.02) for ours, expected in results):
            return False
    data = [torch.arange(size, dtype=torch.int16, device="cpu") for size in (5, 20_001)]
    if backend.checksums(data) != TorchBackend().checksums(data):
        return False
    return all(_block_format_agrees(backend, block_format) for block_format in BLOCK_FORMATS.values())


def _block_format_agrees(backend: NativeBackend, block_format: BlockFormat) -> bool:
    """Random bytes are valid blocks once their scales are finite. The activations here need no rounding."""
    generator, rows, columns = np.random.default_rng(0), 21, 256
    stored = generator.integers(256, size=(rows, columns // block_format.columns * block_format.bytes), dtype=np.uint8)
    blocks = stored.reshape(-1, block_format.bytes)
    blocks[:, [start + 1 for start in block_format.scales]] = 0x20
    if not block_format.scales:  # a block starts with the exponent of its scale
        blocks[:, 0] = 120 + blocks[:, 0] % 4
    panels = np.empty(block_format.panel_shape(rows, columns), np.uint8)
    block_format.pack(stored, panels)
    x = generator.integers(-127, 128, size=(11, columns)).astype(np.float32)  # too many for the streamed kernels
    x[:, ::32] = 127
    weight = gguf.dequantize(stored, gguf.GGMLQuantizationType[block_format.name.upper()])
    matrix = Matrix(torch.from_numpy(panels), block_format.code, rows, columns)
    expected = x @ weight.T
    errors = [backend.multiply(torch.from_numpy(x[:count]), matrix).numpy() - expected[:count] for count in (3, len(x))]
    is_close = all(np.abs(error).max() <= 1e-4 * np.abs(expected).max() for error in errors)
    return is_close and np.array_equal(backend.dequantise(matrix, [*range(rows)]).numpy(), weight)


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

    def memories(shape: tuple[int, ...], size: int) -> list[RecurrentBuffers]:
        return [RecurrentBuffers(random(*shape), random(*shape), record) for record in (random(6, size), None)]

    held = memories((4, 40), 40)
    yield backend.convolve(random(_LAYOUT.count, 40), random(40, 1, 4), random(40), held, _LAYOUT)
    yield held[1].next
    if rounding == torch.float32:  # a recurrence knows no other type
        gates = random(2, _LAYOUT.count, 4).sigmoid()
        steps = Steps(key / 6, value / 6, query, gates[0].log(), gates[1])
        held = memories((4, 40, 40), size := record_size(4, 2, 40, 40))
        yield backend.recur(steps, True, held, _LAYOUT)
        backend.replay(held[0].next, random(6, size).sigmoid() - 1, [2, 4])
        yield held[0].next

    logits = random(3, 1001)
    logits[:, [997, 5, 512]] = logits.new_tensor([9, 8, 7])
    best, probabilities = backend.top(logits, 3)
    yield logits.new_tensor(
        [
            [[token == expected for token, expected in zip(row, (997, 5, 512), strict=True)] for row in best],
            probabilities,
        ]
    )
