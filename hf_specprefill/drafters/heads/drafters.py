"""The drafters for the heads that this package trains."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from ... import hub
from ...configs import DLiteConfig, HeadConfig, OwlConfig
from ..base import Needs, Source
from ..converters import assign_tensors
from ..stored import Arrays
from ..target import Target
from ..weights import Weights
from .base import Head
from .card import write_card
from .dlite import DLiteHead
from .native import make_runner
from .owl import OwlHead
from .runner import Runner, RunnerSource
from .source import NeuralDrafter, refuse, require_equal

H = TypeVar("H", bound="HeadDrafter")

_LARGEST_SPEC_TOKEN = 1e3
_SCALES = ".scales"  # ends the name of the array with the scales of an int8 matrix


class HeadDrafter(NeuralDrafter):
    """`head` is the torch module, and `head.config` its config; `config` is the target's, as for every drafter."""

    head_class: ClassVar[Any]
    config_class: ClassVar[type[HeadConfig]]
    int8 = False
    """Whether a save stores the matrices in int8, which halves the file. They run in fp16 once they are loaded."""

    def __init__(self, head: Head) -> None:
        if not isinstance(head, self.head_class):
            raise ValueError(f"get a {type(self).__name__} from from_pretrained or train, not a {type(head).__name__}")
        self.head = head

    def bind(self, target: Target) -> None:
        _check_fit(self.head.config, target)
        super().bind(target)

    @property
    def needs(self) -> Needs:
        assert self.target is not None
        last = self.target.config.get_text_config().num_hidden_layers - 1
        layers = frozenset(last if layer < 0 else layer for layer in self.head.target_layers)
        return Needs(layers, self.head.spec_token if self._spec_token_gain else None)

    @property
    def _spec_token_gain(self) -> float:
        return 0.0

    def start(self, prompt: Sequence[int], target: Target) -> list[Source]:
        return [RunnerSource(self, self.head, prompt, self._spec_token_gain)]

    def make_proposer(self, weights: Weights) -> Runner:
        return make_runner(self.head, weights)

    def state(self) -> tuple[dict[str, Any], Arrays]:
        modules = self.head.named_modules()
        matrices = {f"{name}.weight" for name, module in modules if isinstance(module, nn.Linear | nn.Embedding)}
        arrays = {}
        for name, tensor in self.head.state_dict().items():
            dtype = torch.float16 if name in matrices else torch.float32 if tensor.is_floating_point() else None
            arrays[name] = tensor.detach().to("cpu", dtype).contiguous().numpy()
            if self.int8 and name in matrices:
                arrays[name], arrays[name + _SCALES] = _to_int8(arrays[name])
        return {"model_type": self.head.config.model_type, **self.head.config.settings()}, arrays

    @classmethod
    def from_state(cls: type[H], config: dict[str, Any], arrays: Arrays) -> H:
        settings = cls.config_class(**{"followers": False, **config})  # format 1 had none
        whole, rounded = dict(arrays), [name for name, array in arrays.items() if array.dtype == np.int8]
        for name in rounded:
            whole[name] = (whole[name] * whole.pop(name + _SCALES)).astype(np.float16)
        drafter = cls.from_tensors(settings, {name: torch.from_numpy(x) for name, x in whole.items()})
        drafter.int8 = bool(rounded)
        return drafter

    @classmethod
    def from_tensors(cls: type[H], config: HeadConfig, tensors: Mapping[str, Tensor]) -> H:
        with torch.device("meta"):  # so that a damaged config cannot ask for memory
            head = cls.head_class(config)
        assign_tensors(head, tensors)
        for name, stored in tensors.items():
            # A spec token's keys and values share a pass with real tokens, and no mask stops a NaN.
            if name == "spec.embedding" and not stored.abs().max() < _LARGEST_SPEC_TOKEN:
                raise ValueError(f"the tensor {name} is not finite, or large enough to overflow")
            if name.endswith(".common") and not 0 <= stored.min() <= stored.max() < config.vocab_size:
                raise ValueError(f"the tensor {name} holds tokens outside the vocabulary")
        return cls(head)

    def save_pretrained(self, folder: hub.StrPath) -> None:
        """Save the head alone, with a model card. The target is never saved."""
        super().save_pretrained(folder)
        write_card(folder, self.head.config, sum(parameter.numel() for parameter in self.head.parameters()))


class OwlDrafter(HeadDrafter):
    """OWL. `spec` says when its [SPEC] token is used: "auto" where the planner expects it to pay, always, or never."""

    drafter_type, head_class, config_class = "owl", OwlHead, OwlConfig

    def __init__(self, head: Head, *, spec: bool | Literal["auto"] = "auto") -> None:
        super().__init__(head)
        if spec != "auto" and not isinstance(spec, bool):
            raise ValueError(f'spec must be "auto", True or False, not {spec!r}')
        if spec is True and head.spec_token is None:
            raise ValueError("this head has no [SPEC] token")
        self.spec = spec

    @property
    def _spec_token_gain(self) -> float:
        if self.head.spec_token is None or self.spec is False:
            return 0.0
        return math.inf if self.spec is True else self.head.config.spec_gain

    def state(self) -> tuple[dict[str, Any], Arrays]:
        config, arrays = super().state()
        return config if self.spec == "auto" else {**config, "_spec": self.spec}, arrays

    @classmethod
    def from_state(cls, config: dict[str, Any], arrays: Arrays) -> OwlDrafter:
        loaded = super().from_state(config, arrays)
        drafter = cls(loaded.head, spec=config.get("_spec", "auto"))
        drafter.int8 = loaded.int8
        return drafter


class DLiteDrafter(HeadDrafter):
    """DLite. Its block does not depend on the branch, so a tree costs only more steps of its sequential head."""

    drafter_type, head_class, config_class = "dlite", DLiteHead, DLiteConfig


def _to_int8(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A matrix as int8 codes, and the fp32 scales [rows, 1] that they are to be multiplied by."""
    scales = np.abs(matrix).max(1, keepdims=True).astype(np.float32) / 127
    return np.rint(matrix / np.where(scales > 0, scales, 1)).astype(np.int8), scales


def _check_fit(config: HeadConfig, target: Target) -> None:
    """Refuse a target that a head cannot serve. A fine-tune passes, also one that has added tokens."""
    text, trained_for = target.config.get_text_config(), config.base_model_name_or_path
    pairs = {
        "the families": (config.target_model_type, text.model_type),
        "the hidden sizes": (config.target_hidden_size, getattr(text, "hidden_size", -1)),
        "the numbers of layers": (config.num_target_layers, getattr(text, "num_hidden_layers", -1)),
        "the vocabulary sizes": (config.vocab_size, min(config.vocab_size, target.vocab_size)),
    }
    require_equal(trained_for, target, {name: pair for name, pair in pairs.items() if pair[0]})  # those that it states
    if config.tokenizer_fingerprint and target.fingerprint not in (None, config.tokenizer_fingerprint):
        refuse(trained_for, target, "their tokenizers differ")
    known, stored = np.array(config.target_sketch or []), np.array(target.sketch or [])
    if known.shape == stored.shape and known @ stored < 0.5 * np.linalg.norm(known) * np.linalg.norm(stored):
        refuse(trained_for, target, "they have the same shape, but unrelated weights")
