"""Reading the metadata of a GGUF file, and the rows of its tensors.

The gguf package's own reader makes a numpy view of every token and merge, which takes seconds and hundreds of
megabytes. Only its tables of types are used here.
"""

from __future__ import annotations

import math
import mmap
import os
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFReader, GGUFValueType

TAGGED_NAME = re.compile(r"([\w.-]+/[\w.-]+):([\w./-]+)")
"""A repository and a type, as in `org/repo:Q4_K_M`."""
_PART_NAME = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf")
"""How llama.cpp names the parts of a split model."""

_DAMAGED = "it is truncated or damaged"
# In a file of many gigabytes, a damaged length can lie inside the file and still exhaust the memory.
_MOST_BYTES, _MOST_ITEMS = 1 << 28, 1 << 23


@dataclass(frozen=True)
class StoredTensor:
    name: str
    kind: GGMLQuantizationType
    shape: tuple[int, ...]
    """In torch's order, so the last is the length of a row."""
    path: Path
    offset: int

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def n_rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def row_bytes(self) -> int:
        columns, n_bytes = GGML_QUANT_SIZES[self.kind]
        return self.shape[-1] // columns * n_bytes

    def read(self, rows: range | None = None) -> np.ndarray:
        """The bytes [rows, bytes] of some rows. They are read and not mapped, so a model does not need its file."""
        rows = range(self.n_rows) if rows is None else rows
        start = self.offset + rows.start * self.row_bytes
        return np.fromfile(self.path, np.uint8, len(rows) * self.row_bytes, offset=start).reshape(len(rows), -1)


@dataclass(frozen=True)
class GgufFile:
    """A model in one file, or in several parts of which `path` is the first."""

    path: Path
    metadata: dict[str, Any]
    tensors: dict[str, StoredTensor]

    def get(self, key: str, default: Any = None) -> Any:
        value = self.metadata.get(key, default)
        return value.decode() if isinstance(value, _Strings) else value


@contextmanager
def errors_of(path: Path, what: str = "") -> Iterator[None]:
    """Turn whatever a damaged file makes the libraries raise into one line that names the file."""
    try:
        yield
    except (OSError, MemoryError):
        raise
    except Exception as error:
        reason = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise ValueError(f"cannot load {what}{path}: {reason}") from error


def is_gguf(name: str | os.PathLike[str]) -> bool:
    """Whether a model's name is that of a GGUF file, and not of a folder or a whole Hub repository."""
    name = os.fspath(name)
    looks_so = name.lower().endswith(".gguf") or TAGGED_NAME.fullmatch(name) is not None
    return os.path.isfile(name) or (looks_so and not os.path.isdir(name))


def part_names(name: str) -> list[str]:
    """The names of all parts of the model that has a file of this name."""
    if not (found := _PART_NAME.fullmatch(name)):
        return [name]
    return [f"{found[1]}-{number:05}-of-{found[3]}.gguf" for number in range(1, int(found[3]) + 1)] or [name]


def open_gguf(path: Path) -> GgufFile:
    """For a split model, `path` may be any of its parts."""
    file = _open_part(path)
    if (n_parts := file.get("split.count", 1)) <= 1:
        return file
    if len(names := part_names(path.name)) != n_parts:
        raise ValueError(f"it is one of {n_parts} parts, whose names must end like -00001-of-{n_parts:05}.gguf")
    parts = []
    for number, name in enumerate(names):
        if not path.with_name(name).is_file():
            raise FileNotFoundError(f"{path} is a part of a split model, and the part {name} is not beside it")
        with errors_of(Path(name), "its part "):
            parts.append(part := _open_part(path.with_name(name)))
        if (part.get("split.no"), part.get("split.count")) != (number, n_parts):
            raise ValueError(f"{name} is not part {number + 1} of {n_parts}")
    tensors = {name: tensor for part in parts for name, tensor in part.tensors.items()}
    if len(tensors) != parts[0].get("split.tensors.count", len(tensors)):
        raise ValueError("its parts do not belong together")
    return GgufFile(parts[0].path, parts[0].metadata, tensors)


def _open_part(path: Path) -> GgufFile:
    with path.open("rb") as stream:
        if stream.read(4) != b"GGUF":
            raise ValueError("it is not a GGUF file")
        with mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as data:
            try:
                return _Parser(data, 4).file(path)
            except (struct.error, KeyError, OverflowError, UnicodeDecodeError, TypeError, ZeroDivisionError) as error:
                raise ValueError(_DAMAGED) from error


@dataclass(frozen=True)
class _Strings:
    """A list of strings that is only decoded when it is asked for."""

    data: bytes
    count: int

    def decode(self) -> list[str]:
        parser = _Parser(self.data, 0)
        return [parser.string() for _ in range(self.count)]


@dataclass
class _Parser:
    data: Any
    at: int

    def numbers(self, layout: str) -> tuple[int, ...]:
        numbers = struct.unpack_from(f"<{layout}", self.data, self.at)
        self.at += struct.calcsize(f"<{layout}")
        return numbers

    def take(self, n_bytes: int) -> bytes:
        if n_bytes > min(_MOST_BYTES, len(self.data) - self.at):
            raise ValueError(_DAMAGED)
        self.at += n_bytes
        return self.data[self.at - n_bytes : self.at]

    def string(self) -> str:
        return self.take(*self.numbers("Q")).decode()

    def value(self) -> Any:
        (kind,) = self.numbers("I")
        if kind == GGUFValueType.STRING:
            return self.take(*self.numbers("Q")).decode(errors="replace")
        if kind != GGUFValueType.ARRAY:
            (number,) = self.array(kind, 1)
            # The shortest decimal that gives these bits is the one that the publisher wrote.
            return float(str(number)) if kind == GGUFValueType.FLOAT32 else number.item()
        kind, count = self.numbers("IQ")
        if count > _MOST_ITEMS:
            raise ValueError(_DAMAGED)
        if kind != GGUFValueType.STRING:
            return self.array(kind, count).tolist()
        end = self.at
        for _ in range(count):
            end += 8 + struct.unpack_from("<Q", self.data, end)[0]
        return _Strings(self.take(end - self.at), count)

    def array(self, kind: Any, count: int) -> np.ndarray:
        dtype = np.dtype(GGUFReader.gguf_scalar_to_np[kind])
        return np.frombuffer(self.take(count * dtype.itemsize), dtype)

    def file(self, path: Path) -> GgufFile:
        version, n_tensors, n_values = self.numbers("IQQ")
        if version >> 24 in (2, 3):
            raise ValueError("it was written for a CPU with the other byte order")
        if version not in (2, 3):
            raise ValueError(f"it has version {version} of the GGUF format, and only 2 and 3 are known")
        if max(n_tensors, n_values) > 1 << 20:
            raise ValueError(_DAMAGED)
        metadata = {self.string(): self.value() for _ in range(n_values)}
        entries = [self.entry() for _ in range(n_tensors)]
        start = self.at + -self.at % metadata.get("general.alignment", 32)
        tensors = {name: StoredTensor(name, kind, shape, path, start + at) for name, kind, shape, at in entries}
        ends = [tensor.offset + tensor.n_rows * tensor.row_bytes for tensor in tensors.values()]
        if max(ends, default=0) > len(self.data):
            raise ValueError(f"{_DAMAGED}: it has {len(self.data):,} bytes, and its tensors need {max(ends):,}")
        starts = sorted(tensor.offset for tensor in tensors.values())
        if len(tensors) < n_tensors or any(end > start for end, start in zip(sorted(ends), starts[1:], strict=False)):
            raise ValueError(f"{_DAMAGED}: its tensors overlap")
        return GgufFile(path, metadata, tensors)

    def entry(self) -> tuple[str, GGMLQuantizationType, tuple[int, ...], int]:
        name, (n_dimensions,) = self.string(), self.numbers("I")
        if not 1 <= n_dimensions <= 8:
            raise ValueError(_DAMAGED)
        *shape, kind, offset = self.numbers(f"{n_dimensions}QIQ")
        if kind not in GGML_QUANT_SIZES:
            raise ValueError(f"its tensor {name} has the type {kind}, which the gguf package does not know")
        if shape[0] % GGML_QUANT_SIZES[GGMLQuantizationType(kind)][0]:
            raise ValueError(_DAMAGED)
        return name, GGMLQuantizationType(kind), tuple(reversed(shape)), offset
