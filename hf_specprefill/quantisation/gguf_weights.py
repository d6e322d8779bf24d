"""Filling an empty model with the weights of a GGUF file, of which those in a block format stay packed."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

import gguf
import numpy as np
import torch
from torch import Tensor, nn

from ..compat.gguf_files import StoredTensor
from ..kernels.block_layers import is_replaceable, replace_layer
from ..kernels.blocks import BLOCK_FORMATS, PANEL_ROWS, BlockFormat
from ..kernels.rounding import empty_panels
from .experts import ClampedExperts, packable_experts
from .gguf_tensors import PLAIN_TYPES, Source, Sources, read_values

_PANELS_AT_ONCE = 32


@dataclass
class WeightReader:
    sources: Sources
    dtype: torch.dtype
    has_buffers: bool
    """Whether the file has the persistent buffers among its tensors."""
    used: set[str] = field(default_factory=set)
    """The tensors that have a place."""
    rounded: set[str] = field(default_factory=set)
    """The types of those that will be rounded to Q8_0."""
    _jobs: list[tuple[nn.Module, list[str], Tensor, Source]] = field(default_factory=list)

    def plan(self, root: nn.Module, rename: Callable[[str], str] = str) -> None:
        """Find all tensors of a module and check their shapes, without reading any."""
        for name, module in list(root.named_modules()):
            if (packed := packable_experts(module)) is not None and self._wants_packed(rename(name), packed):
                root.set_submodule(name, packed)
        held = (
            root.state_dict(keep_vars=True) if self.has_buffers else dict(root.named_parameters(remove_duplicate=False))
        )
        aliases = defaultdict(list)
        for name, tensor in held.items():
            aliases[tensor].append(name)
        jobs = [(root, same, one, self.sources.find(rename(same[0]), one.shape)) for one, same in aliases.items()]
        self.used |= {part.name for *_, source in jobs for part in source.parts}
        self._jobs += jobs

    def _wants_packed(self, name: str, packed: nn.Module) -> bool:
        """A file of llama.cpp's has gpt-oss's experts in the form of the packed ones, whatever their type."""
        if self.sources.has_own_names:
            return self.sources.has(f"{name}.down_proj.weight")
        found = [self.sources.find(f"{name}.{key}", weight.shape) for key, weight in packed.named_parameters()]
        return isinstance(packed, ClampedExperts) or any(map(_has_blocks, found))

    def read(self) -> None:
        unfilled = []
        # Biases come first, since a quantised layer takes over the bias of the layer that it replaces.
        for root, names, empty, source in sorted(self._jobs, key=lambda job: job[2].ndim):
            places = [name.rpartition(".") for name in names]
            is_matrix = empty.ndim == 2 and all(is_replaceable(root.get_submodule(owner)) for owner, _, _ in places)
            if is_matrix and _has_blocks(source):
                block_format = self._format_of(source)
                panels = empty_panels(block_format, (empty.shape[0], empty.shape[1]))
                unfilled.append((panels, source, block_format))
                for owner, _, _ in places:
                    replace_layer(root, owner, panels, block_format, self.dtype, source.columns)
                continue
            value = source.values(empty.shape[-1] if empty.ndim > 1 else 1).reshape(empty.shape).to(empty.dtype)
            value = nn.Parameter(value) if isinstance(empty, nn.Parameter) else value
            for owner, _, attribute in places:
                setattr(root.get_submodule(owner), attribute, value)
        # Panels that were allocated between the temporaries of packing would leave holes in the heap.
        for job in unfilled:
            _fill_panels(*job)

    def _format_of(self, source: Source) -> BlockFormat:
        if (stored := _stored_format(source)) is None:
            self.rounded |= {part.kind.name for part in source.parts} - {"Q8_0"}
        return stored or BLOCK_FORMATS["q8_0"]


def _has_blocks(source: Source) -> bool:
    return any(part.kind.name not in PLAIN_TYPES for part in source.parts)


def _stored_format(source: Source) -> BlockFormat | None:
    """The format of a matrix, if its blocks can be used as they are."""
    kinds = {part.kind.name.lower() for part in source.parts}
    return BLOCK_FORMATS.get(kinds.pop()) if len(kinds) == 1 else None


def _fill_panels(panels: Tensor, source: Source, block_format: BlockFormat) -> None:
    for start in range(0, len(panels), _PANELS_AT_ONCE):
        wanted = slice(start * PANEL_ROWS, (start + _PANELS_AT_ONCE) * PANEL_ROWS)
        rows = source.read(wanted, StoredTensor.read if _stored_format(source) else _in_q8_0)
        block_format.pack(rows, panels.detach().numpy()[start : start + _PANELS_AT_ONCE])


def _in_q8_0(tensor: StoredTensor, rows: range) -> np.ndarray:
    return gguf.quantize(read_values(tensor, rows).float().numpy(), gguf.GGMLQuantizationType.Q8_0)
