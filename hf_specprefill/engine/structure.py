"""Noticing, at the start of a call, that a model consists of other objects than it did."""

from __future__ import annotations

import hashlib
import sys
from collections.abc import Collection
from functools import cached_property
from itertools import chain
from operator import is_
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from ..models.families import follows_length
from .runners.view import forward_attributes, has_global_hooks

# Of the containers that every module has, only these three bear on a pass. Tensors are followed by `WeightsWatch`.
_IGNORED = frozenset(vars(nn.Module())) - {"_modules", "_forward_hooks", "_forward_pre_hooks"}
_NOTE = "rope_deltas"  # which `generate` sets in every call of a model with several position axes, and no pass reads


def steady_modules(model: PreTrainedModel) -> list[nn.Module]:
    return [module for module in model.modules() if not follows_length(module)]


def steady_attributes(module: nn.Module) -> dict[str, Any]:
    """The attributes that bear on a pass, apart from parameters and buffers."""
    return {name: one for name, one in forward_attributes(module).items() if name not in _IGNORED and name != _NOTE}


def _plain(value: Any) -> Any:
    """A value without the objects that are named by their address."""
    if isinstance(value, dict):
        return {repr(_plain(key)): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        items = [repr(_plain(item)) for item in value]
        return items if isinstance(value, list | tuple) else sorted(items)
    return value if isinstance(value, int | float | str | torch.dtype | None) else type(value).__qualname__


class Structure:
    """Which objects a model consists of: its modules and their attributes, hooks and code, and its config.

    The objects are held, so that no new one can be mistaken for an old one. The model itself is not.
    """

    def __init__(self, model: PreTrainedModel) -> None:
        modules = steady_modules(model)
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

    def _current(self, model: PreTrainedModel) -> list[Any]:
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

    @cached_property
    def description(self) -> str:
        """The modules' classes and plain attributes, such as an adapter's scale, as any process would write them."""
        described = [(type(one).__qualname__, _plain(steady_attributes(one))) for one in self._modules]
        return hashlib.sha256(repr(described).encode()).hexdigest()

    def has_new_hooks(self) -> bool:
        """This is quick enough to ask before every pass, since a logits processor may switch a hook on."""
        return self._count_hooks() > self._n_hooks

    def describes(self, model: PreTrainedModel) -> bool:
        current = self._current(model)
        return len(current) == len(self._objects) and all(map(is_, current, self._objects)) and not any(self._empty)
