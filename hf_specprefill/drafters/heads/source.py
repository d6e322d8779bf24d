"""What all heads share: a proposer that is made on first use, and a row's candidates and steps so far."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor, nn

from ...engine.runners.view import View
from ..neural import NeuralSource, Path, Proposer
from ..stored import Arrays, StoredDrafter
from ..target import Target
from ..weights import Weights
from .candidates import Candidates, Vocabulary

M = TypeVar("M", bound=nn.Module)

_TAIL = 8192  # tokens at the end of a prompt in which recent tokens are looked for


class HeadProposer(Proposer):
    vocabulary: Vocabulary

    def __init__(self, weights: Weights) -> None:
        self.device = weights.device
        self.width = 4 if self.device.type == "cpu" else 16


class HeadSource(NeuralSource):
    proposer: HeadProposer
    candidates: Candidates

    def __init__(self, drafter: NeuralDrafter, prompt: Sequence[int], depth: int, vocab_size: int) -> None:
        super().__init__(drafter.drafter_type, drafter.proposer_for, depth, vocab_size)
        self._unseen = list(prompt[-_TAIL:])
        self.memories: dict[Path, Tensor] = {}
        """What the step at each node of the current tree has left for the steps at its children."""

    def extend(self, tokens: Sequence[int]) -> None:
        super().extend(tokens)
        self._unseen += tokens
        self.memories = {}

    @torch.no_grad()
    def prepare(self, max_depth: int) -> None:
        super().prepare(max_depth)
        if self.is_ready:
            if not hasattr(self, "candidates"):
                self.candidates = Candidates(self.proposer.vocabulary)
            self.candidates.add(self._unseen, self.states.weights)
            self._unseen = []


class NeuralDrafter(StoredDrafter):
    """A drafter with a head. It keeps one proposer, for the device, dtype and kernels of the latest call."""

    _ready: tuple[tuple[Any, ...], Any] | None = None

    def make_proposer(self, weights: Weights) -> HeadProposer | None:
        """The proposer must not keep `weights`, which would keep the model alive."""
        raise NotImplementedError

    def proposer_for(self, weights: Weights) -> Any:
        key, ready = (weights.device, weights.model.dtype, weights.backend.name, weights.vocab_size), self._ready
        if ready is None or ready[0] != key:
            with torch.no_grad():
                ready = self._ready = key, self.make_proposer(weights)
        return ready[1]

    def bind(self, target: Target) -> None:
        self._ready = None
        super().bind(target)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_ready"}

    def state(self) -> tuple[dict[str, Any], Arrays]:
        raise ValueError(f"a {type(self).__name__} cannot be saved: load it from its own checkpoint again")


def converted(module: M, convert: Callable[[nn.Module, Tensor], Tensor], device: torch.device) -> M:
    """A copy of a module on a device, in eval mode, whose parameters have gone through `convert`."""
    memo: dict[int, object] = {}
    for inner in module.modules():
        if "config" in vars(inner):
            memo[id(inner.config)] = inner.config
        for parameter in inner.parameters(recurse=False):
            moved = parameter.detach().to(device)
            moved = convert(inner, moved) if moved.is_floating_point() else moved  # packed weights stay as they are
            memo[id(parameter)] = nn.Parameter(moved.contiguous(), False)
        for buffer in inner.buffers(recurse=False):
            memo[id(buffer)] = buffer.to(device, copy=True)
    return copy.deepcopy(module, memo).eval()


def give_kernels(view: View, weights: Weights, *, but: nn.Module | None = None) -> None:
    """Run the linear layers of a head's view on the call's kernels, apart from the one that shares `but`'s weight."""
    for module in view.copies:
        if type(module) is nn.Linear and module.weight is not getattr(but, "weight", None):
            view.replace_forward(module, weights.linear(module.weight, module.bias))


def require_equal(head: str, target: Target, pairs: Mapping[str, tuple[Any, Any]]) -> None:
    """Refuse a target at the first of these pairs of the head's value and its own that differ."""
    for name, (ours, theirs) in pairs.items():
        if ours != theirs:
            refuse(head, target, f"{name} are {ours} and {theirs}")


def refuse(head: str, target: Target, reason: str) -> NoReturn:
    raise ValueError(f"this head was trained for {head or 'another model'} and does not fit {target.name}: {reason}")
