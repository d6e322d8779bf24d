"""Opening a GGUF file with the gguf package's reader."""

from __future__ import annotations

import os
import struct
from pathlib import Path
from typing import Any

import gguf


class _Reader(gguf.GGUFReader):
    """It steps over arrays. Making a numpy view of every token and merge takes seconds, and hundreds of megabytes."""

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type != gguf.GGUFValueType.ARRAY or self.byte_order != "I":
            return super()._get_field_parts(orig_offs, raw_type)
        item_type, count = struct.unpack_from("=IQ", data := self.data.data, orig_offs)
        end = orig_offs + 12
        if item_type == gguf.GGUFValueType.STRING:
            for _ in range(count):
                end += 8 + struct.unpack_from("=Q", data, end)[0]
        else:
            end += count * self.gguf_scalar_to_np[item_type]().nbytes
        return end - orig_offs, [], [], []


def is_gguf(name: str | os.PathLike[str]) -> bool:
    """Whether a model's name is that of a GGUF file, and not of a folder or a Hub repository."""
    return os.path.isfile(name) or (os.fspath(name).lower().endswith(".gguf") and not os.path.isdir(name))


def open_gguf(path: Path) -> Any:
    """A reader of the file's tensors and of its metadata, apart from arrays."""
    with path.open("rb") as file:
        if file.read(4) != b"GGUF":
            raise ValueError("it is not a GGUF file")
    try:
        reader = _Reader(path)
    except (ValueError, IndexError, KeyError, OverflowError, struct.error) as error:
        if "GGMLQuantizationType" in str(error) or "version" in str(error):
            raise ValueError(f"the gguf package does not know its format ({error})") from None
        raise ValueError("it is truncated or damaged") from error
    if reader.byte_order != "I":
        raise ValueError("it was written for a CPU with the other byte order")
    if any(tensor.data_offset + tensor.n_bytes > path.stat().st_size for tensor in reader.tensors):
        raise ValueError("it is truncated or damaged")
    return reader


def read_value(reader: Any, key: str, default: Any = None) -> Any:
    if key not in reader.fields:
        return default
    if (value := reader.fields[key].contents()) is None:
        raise ValueError(f"its {key} is a list, which is not supported")
    return value
