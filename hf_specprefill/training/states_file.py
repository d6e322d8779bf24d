"""Reading single rows of a shard's hidden states, since the states of all shards may be far larger than memory.

safetensors can either map a tensor or read the whole of it. A mapped file that is overwritten kills the process, so
the rows are read here, at the offset that the file's header gives.
"""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import BinaryIO

import numpy as np
import torch
from torch import Tensor


class StatesFile:
    """A bf16 tensor [tokens, layers, hidden size] of a file that safetensors has found valid."""

    def __init__(self, path: Path, name: str = "states") -> None:
        self._path = path
        with path.open("rb") as file:
            self._stamp = _stamp(file)
            header_bytes = int.from_bytes(file.read(8), "little")
            entry = json.loads(file.read(header_bytes))[name]
        if entry["dtype"] != "BF16" or len(entry["shape"]) != 3:
            raise ValueError("its states are not a bf16 tensor of three dimensions")
        self.shape: tuple[int, ...] = tuple(entry["shape"])
        self._offset = 8 + header_bytes + entry["data_offsets"][0]

    def read(self, rows: Tensor) -> Tensor:
        """[rows, layers, hidden size]. Consecutive rows are read together, and a repeated row once."""
        if not len(rows):
            return torch.empty(0, *self.shape[1:], dtype=torch.bfloat16)
        distinct, order = np.unique(rows.numpy(), return_inverse=True)
        states = torch.empty(len(distinct), *self.shape[1:], dtype=torch.bfloat16)
        destination = states.view(torch.uint8).flatten(1).numpy()
        run_starts = np.flatnonzero(np.diff(distinct, prepend=-2) != 1).tolist()
        with self._path.open("rb") as file:
            for start, end in zip(run_starts, [*run_starts[1:], len(distinct)], strict=True):
                file.seek(self._offset + int(distinct[start]) * destination.shape[1])
                file.readinto(destination[start:end].data)
            if _stamp(file) != self._stamp:
                raise ValueError(f"{self._path} has changed during training: run it again to resume")
        return states[torch.from_numpy(order)]


def _stamp(file: BinaryIO) -> tuple[int, int]:
    status = os.fstat(file.fileno())
    return status.st_size, status.st_mtime_ns
