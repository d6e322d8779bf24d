"""Noticing, at the start of a call and in a few milliseconds, that a model is no longer what it was."""

from __future__ import annotations

import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from functools import cache
from itertools import chain
from operator import is_, methodcaller
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from ..compat.quantisers import all_stored_tensors
from ..models.families import follows_length
from .cache.prefixes import WeightsVersion
from .runners.view import forward_attributes, has_global_hooks

Sampler = Callable[[Tensor], Tensor]

_SAMPLES, _SAMPLES_PER_EXPERT = 8, 4  # values that are compared of each matrix
_SMALL_TENSOR = 16_384  # a vector of up to this many values, such as a norm's weight, is compared in full
_PLAIN = (Tensor, nn.Parameter)
# Of the containers that every module has, only these three bear on a pass. Tensors are followed by `WeightsWatch`.
_IGNORED = frozenset(vars(nn.Module())) - {"_modules", "_forward_hooks", "_forward_pre_hooks"}
_NOTE = "rope_deltas"  # which `generate` sets in every call of a model with several position axes, and no pass reads


def _steady_modules(model: Any) -> list[nn.Module]:
    return [module for module in model.modules() if not follows_length(module)]


class Structure:
    """Which objects a model consists of: its modules and their attributes, hooks and code, and its config.

    The objects are held, so that no new one can be mistaken for an old one. The model itself is not.
    """

    def __init__(self, model: Any) -> None:
        modules = _steady_modules(model)
        self._modules = modules[1:]
        self._hooks = [hooks for one in modules for hooks in (one._forward_hooks, one._forward_pre_hooks)]
        self._n_hooks = self._count_hooks()
        self._classes = list({type(module) for module in modules})
        self._empty: list[Collection[Any]] = []
        self._noting = [module for module in modules[1:] if _NOTE in vars(module)]
        self._filled: list[Collection[Any]] = [vars(one).values() for one in modules[1:] if _NOTE not in vars(one)]
        self._watch_containers(forward_attributes(model), seen := set[int]())
        for module in modules[1:]:
            self._watch_containers(vars(module), seen)
        for name in {cls.__module__ for cls in self._classes if cls.__module__.startswith("transformers.models.")}:
            self._filled.append(vars(sys.modules[name]).values())  # such as `apply_rotary_pos_emb`, which gets patched
        self._objects = self._current(model)

    def _watch_containers(self, attributes: dict[str, Any], seen: set[int]) -> None:
        for name, value in attributes.items():
            if name in _IGNORED or not isinstance(value, dict | list | set | PreTrainedConfig) or id(value) in seen:
                continue
            seen.add(id(value))
            if isinstance(value, PreTrainedConfig):
                self._filled.append(vars(value).values())
                self._watch_containers(vars(value), seen)
            elif not value:
                self._empty.append(value)
            else:
                self._filled.append(value.values() if isinstance(value, dict) else value)

    def _current(self, model: Any) -> list[Any]:
        code = (cls.forward for cls in self._classes)
        holders = forward_attributes(model), *map(vars, self._noting)
        attributes = (value for held in holders for name, value in held.items() if name != _NOTE)
        return [
            *map(type, [model, *self._modules]),
            has_global_hooks(),
            *attributes,
            *code,
            *chain.from_iterable(self._filled),
        ]

    def _count_hooks(self) -> int:
        return sum(map(len, self._hooks)) + has_global_hooks()

    def has_new_hooks(self) -> bool:
        """This is quick enough to ask before every pass, since a logits processor may switch a hook on."""
        return self._count_hooks() > self._n_hooks

    def describes(self, model: Any) -> bool:
        current = self._current(model)
        return len(current) == len(self._objects) and all(map(is_, current, self._objects)) and not any(self._empty)


class WeightsWatch:
    """Follows a model's parameters and buffers without holding their storage.

    An edit through `.data`, such as PEFT's merge, bumps no version counter. So a sample of every tensor is compared
    too, and a checksum of the embedding of every token that a kept state has read.
    """

    def __init__(self, model: Any, untraced: Sequence[nn.Module] = ()) -> None:
        """`untraced` layers shape a kept state but no keys or values, so each of their rows is sampled."""
        modules = _steady_modules(model)
        closely = set(map(id, all_stored_tensors(layer.parameters() for layer in untraced)))
        self._containers = [held.values() for one in modules for held in (one._parameters, one._buffers) if held]
        by_token = set(model.get_input_embeddings().modules())  # an adapter may wrap the table
        by_token |= {module for name, module in model.named_modules() if name.endswith("embed_tokens_per_layer")}
        self._tables = [(module, module in by_token) for module in modules if isinstance(module, nn.Embedding)]
        self._layout = self._current_layout()
        tensors = self._tensors()
        readable = [index for index, one in enumerate(tensors) if _is_plain(one) and not one.is_meta]
        self._counted = [index for index in readable if not tensors[index].is_inference()]
        self._sampled: dict[object, list[tuple[int, Sampler]]] = defaultdict(list)
        for index in readable:
            self._sampled[tensors[index].device, tensors[index].dtype].append(
                (index, _sampler(tensors[index], id(tensors[index]) in closely))
            )
        self._lock = threading.Lock()
        self._counters: list[int] = []
        self._samples: list[Tensor] = []
        self.forget()

    def forget(self) -> None:
        """Start a new version."""
        self._current = WeightsVersion()
        self._checksums: dict[nn.Module, np.ndarray] = {}

    def _tensors(self) -> list[Tensor]:
        return all_stored_tensors(self._containers)

    def _current_layout(self) -> list[tuple[Any, ...]]:
        return [
            (one.data_ptr(), one.dtype, one.shape, one.stride()) if _is_plain(one) else (type(one), one.shape)
            for one in self._tensors()
        ]

    def have_moved(self) -> bool:
        """Whether any tensor has another address, dtype or shape than it had at first."""
        return self._current_layout() != self._layout

    @torch.no_grad()
    def version(self, token_keys: np.ndarray) -> WeightsVersion:
        """The current version, for a call that reads the tokens with these `pack_tokens`."""
        tensors = self._tensors()
        counters = [tensors[index]._version for index in self._counted]
        samples = [
            torch.cat([sampler(tensors[index]) for index, sampler in group]).view(torch.uint8)
            for group in self._sampled.values()
        ]
        with self._lock:
            if counters != self._counters or not all(map(torch.equal, samples, self._samples)):
                self._counters, self._samples = counters, samples
                self.forget()
        return self.note_embeddings(token_keys)

    @torch.no_grad()
    def note_embeddings(self, token_keys: np.ndarray) -> WeightsVersion:
        """Remember the embeddings of these tokens and positions, and start a new version if any has changed."""
        current = []
        for table, by_token in self._tables:
            if _is_plain(weight := table.weight) and weight.is_floating_point() and not weight.is_meta:
                rows = np.unique((token_keys & 0xFFFFFFFF if by_token else token_keys >> 32).clip(0, len(weight) - 1))
                current.append((table, rows, _checksums(weight, rows)))
        with self._lock:
            for table, rows, checksums in current:
                known = self._checksums[table][rows] if table in self._checksums else checksums
                if ((known != checksums) & (known != 0)).any():
                    self.forget()
            for table, rows, checksums in current:
                if table not in self._checksums:
                    self._checksums[table] = np.zeros(len(table.weight), np.int64)
                self._checksums[table][rows] = checksums
            return self._current


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) in _PLAIN and tensor.layout is torch.strided


def _sampler(like: Tensor, each_row: bool) -> Sampler:
    """Picks values that are spread evenly over a tensor of this shape, and so over each of a stack of experts."""
    count = max(_SAMPLES, _SAMPLES_PER_EXPERT * len(like)) if like.ndim > 2 else _SAMPLES
    if each_row and like.ndim == 2:
        count = max(count, *like.shape)
    if like.numel() <= (_SMALL_TENSOR if like.ndim == 1 else 4 * count):
        return Tensor.flatten
    step = (like.numel() // count - 2) | 1  # odd, so that the values lie in different columns
    pick = methodcaller("as_strided", (like.numel() // step,), (step,))
    return pick if like.is_contiguous() else lambda tensor: pick(tensor.contiguous())


def _checksums(weight: Tensor, rows: np.ndarray) -> np.ndarray:
    """A number other than 0 for each of these rows of a table, which changes with any bit of the row."""
    selected = weight.index_select(0, torch.from_numpy(rows).to(weight.device)).view(torch.uint8).cpu().numpy()
    words = selected.view(np.uint32) if selected.shape[1] % 4 == 0 else selected
    return np.einsum("ij,j->i", words, _random_factors(words.shape[1]), dtype=np.int64) | 1


@cache
def _random_factors(count: int) -> np.ndarray:
    return np.random.default_rng(0).integers(1 << 62, size=count) | 1
