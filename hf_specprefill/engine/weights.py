"""Proving that a model's weights are what they were, by a checksum of every byte."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..compat.quantisers import all_stored_tensors, moved_weights, storage_settings, stored_tensors
from ..kernels.digest import digest
from ..kernels.operands import has_memory
from ..models.families import follows_length, rotary_sources
from .cache.prefixes import WeightsVersion
from .structure import steady_attributes, steady_modules


class _Reading(NamedTuple):
    version: WeightsVersion
    counters: list[int]
    number: int
    """How many readings had begun when this one did, itself included."""


class WeightsWatch:
    """Follows the tensors of a model without holding the storage of its parameters and buffers.

    An edit through `.data`, such as PEFT's merge, leaves no mark but the bytes, so all of them are read. The tensors'
    version counters are compared too, since they also show an edit that was made during a call and has been undone.
    """

    def __init__(self, model: PreTrainedModel) -> None:
        modules = steady_modules(model)
        self._containers = [held.values() for one in modules for held in (one._parameters, one._buffers) if held]
        # The same attributes are there for as long as the model's `Structure` holds.
        self._attributes = [tensor for one in modules for tensor in _tensors_in(steady_attributes(one).values())]
        self._rotaries = [module for module in model.modules() if follows_length(module)]
        self._moved = [held for one in modules if (held := moved_weights(one)) is not None]
        self._layout = self._current_layout()
        self._lock, self._n_readings = threading.Lock(), 0
        self.is_frozen = False
        """Set by a program that owns the model and never edits it, for which one reading is enough."""
        self._latest: _Reading | None = None
        self._latest_lock = threading.Lock()  # so that `forget` need not wait for a reading

    def forget(self) -> None:
        """Start a new version."""
        with self._latest_lock:
            self._latest = None

    def have_moved(self) -> bool:
        """Whether any parameter or buffer has another address, dtype or shape than it had at first."""
        return self._current_layout() != self._layout

    def _current_layout(self) -> list[tuple[Any, ...]]:
        return [
            (one.data_ptr(), one.dtype, one.shape, one.stride()) if _is_plain(one) else (type(one), one.shape)
            for one in all_stored_tensors(self._containers)
        ]

    def version(self) -> WeightsVersion:
        """The same object for as long as no weight is written to. If one cannot be read, it is a new one every time.

        Threads that wait for the same reading share it. None gets a reading that began before it asked.
        """
        n_earlier = self._n_readings
        with self._lock:
            if (latest := self._latest) is not None and (self.is_frozen or latest.number > n_earlier):
                return latest.version
            self._n_readings += 1
            weights = self._weights()
            parts = [part for weight in weights for part in stored_tensors(weight)]
            if not all(map(_is_readable, parts)) or None in (settings := [*map(storage_settings, weights)]):
                self.forget()
                return WeightsVersion()
            counters = _counters(weights)
            version = WeightsVersion(digest(parts, settings))
            with self._latest_lock:
                if (latest := self._latest) and (latest.version.digest, latest.counters) == (version.digest, counters):
                    version = latest.version
                self._latest = _Reading(version, counters, self._n_readings)
            return version

    def is_current(self, version: WeightsVersion | None) -> bool:
        """Whether nothing shows a change since this version was read. No byte is read for that."""
        if (latest := self._latest) is None or latest.version is not version:
            return False
        return self.is_frozen or latest.counters == _counters(self._weights())

    def _weights(self) -> list[Tensor]:
        containers = *self._containers, self._attributes, *map(rotary_sources, self._rotaries), *self._moved
        return [one for container in containers for one in [*container] if isinstance(one, Tensor)]


def _counters(weights: list[Tensor]) -> list[int]:
    return [one._version for weight in weights for one in (weight, *stored_tensors(weight)) if not one.is_inference()]


def _tensors_in(values: Iterable[Any]) -> Iterator[Tensor]:
    """Tensors that are neither parameters nor buffers, such as the scales that HQQ keeps in a dictionary."""
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, dict | list | tuple):
            items = value.values() if isinstance(value, dict) else value
            yield from (item for item in items if isinstance(item, Tensor))
        elif type(value).__name__ == "Tensor":  # the class of another library, in which MXFP4 keeps its experts
            yield torch.empty(1, device="meta")


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided


def _is_readable(tensor: Tensor) -> bool:
    is_dense = _is_plain(tensor) and not (tensor.is_quantized or tensor.is_nested or tensor.is_neg())
    return is_dense and not tensor.is_conj() and (not tensor.numel() or has_memory(tensor))
