"""GGUF's block formats, and the panels of 16 interleaved rows in which the kernels read them (see `cpu/blocks.h`).

A panel holds exactly the bytes that a file has for its rows, in another order, and is the same on every CPU.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

PANEL_ROWS = 16


@dataclass(frozen=True)
class BlockFormat:
    name: str
    code: int
    """The number that the native kernels know it by."""
    columns: int
    fields: tuple[tuple[int, int], ...]
    """The parts of a block in order, each as a number of words and the bytes of one word."""
    scales: tuple[int, ...] = (0,)
    """Where a block has its scales in fp16."""
    fifth_bits: int | None = None
    """Where a block has a word with one bit for each weight, which a panel holds transposed."""

    @property
    def bytes(self) -> int:
        return sum(count * width for count, width in self.fields)

    def panel_shape(self, rows: int, columns: int) -> tuple[int, int]:
        return -(-rows // PANEL_ROWS), columns // self.columns * self.bytes * PANEL_ROWS

    def pack(self, rows: np.ndarray, panels: np.ndarray) -> None:
        """Fill `panels` [panels, bytes] from `rows` [rows, bytes] as a file has them. Missing rows are zero."""
        rows = np.pad(rows, ((0, -len(rows) % PANEL_ROWS), (0, 0)))
        blocks = rows.reshape(len(panels), PANEL_ROWS, -1, self.bytes)
        self._transpose_fifth_bits(blocks, 8, 4)
        for part, words in self._words(panels):
            words[:] = np.ascontiguousarray(blocks[..., part]).view(words.dtype).transpose(0, 2, 3, 1)

    def unpack(self, panels: np.ndarray, indices: np.ndarray) -> np.ndarray:
        """The rows [indices, bytes] as a file has them."""
        parts = [words[indices // PANEL_ROWS, :, :, indices % PANEL_ROWS] for _, words in self._words(panels)]
        blocks = np.concatenate([np.ascontiguousarray(part).view(np.uint8) for part in parts], -1)
        self._transpose_fifth_bits(blocks, 4, 8)
        return blocks.reshape(len(indices), panels.shape[1] // PANEL_ROWS)

    def _words(self, panels: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
        """For each field, where a file's block has it, and a view [panels, blocks, words, rows] of it in the panels."""
        blocks, start = panels.reshape(len(panels), -1, PANEL_ROWS * self.bytes), 0
        for count, width in self.fields:
            stop = start + count * width
            words = blocks[..., PANEL_ROWS * start : PANEL_ROWS * stop].view(f"u{width}")
            yield slice(start, stop), words.reshape(*blocks.shape[:2], count, PANEL_ROWS)
            start = stop

    def _transpose_fifth_bits(self, blocks: np.ndarray, rows: int, columns: int) -> None:
        if self.fifth_bits is not None:
            words = blocks[..., self.fifth_bits : self.fifth_bits + 4]
            bits = np.unpackbits(words, axis=-1, bitorder="little").reshape(*words.shape[:-1], rows, columns)
            words[:] = np.packbits(bits.swapaxes(-1, -2).reshape(*words.shape[:-1], 32), axis=-1, bitorder="little")


BLOCK_FORMATS = {
    one.name: one
    for one in (
        BlockFormat("q8_0", 4, 32, ((1, 2), (8, 4))),
        BlockFormat("q4_0", 5, 32, ((1, 2), (4, 4))),
        BlockFormat("q5_0", 6, 32, ((1, 2), (5, 4)), fifth_bits=2),
        BlockFormat("q4_k", 7, 256, ((2, 2), (35, 4)), scales=(0, 2)),
        BlockFormat("q5_k", 8, 256, ((2, 2), (43, 4)), scales=(0, 2)),
        BlockFormat("q6_k", 9, 256, ((52, 4), (1, 2)), scales=(208,)),
        BlockFormat("q4_1", 10, 32, ((2, 2), (4, 4)), scales=(0, 2)),
        BlockFormat("q5_1", 11, 32, ((2, 2), (5, 4)), scales=(0, 2), fifth_bits=4),
        BlockFormat("iq4_nl", 12, 32, ((1, 2), (4, 4))),
        BlockFormat("iq4_xs", 13, 256, ((2, 2), (33, 4))),
        BlockFormat("mxfp4", 14, 32, ((1, 1), (4, 4)), scales=()),
        BlockFormat("q3_k", 15, 256, ((27, 4), (1, 2)), scales=(108,)),
    )
}
