"""The registry of checkpoint formats that others publish, and the reading of their files.

A converter registers itself when its module is imported, so that loading need not import the drafters that it makes.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub.errors import StrictDataclassError
from torch import Tensor, nn
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from .. import hub
from ..textfiles import read_json
from .base import Drafter

Config = dict[str, Any]
ReadWeights = Callable[[], dict[str, Tensor]]
Converter = Callable[[Config, ReadWeights], Drafter]
"""Makes a drafter of a `config.json`. It checks the config before it asks for the weights, which may be a download."""

_CONVERTERS: list[tuple[Callable[[Config], bool], Converter]] = []


def register(recognises: Callable[[Config], bool]) -> Callable[[Converter], Converter]:
    """Decorate the converter for the checkpoints whose config `recognises` accepts."""

    def add(converter: Converter) -> Converter:
        _CONVERTERS.append((recognises, converter))
        return converter

    return add


def load(source: hub.StrPath, **hub_options: Any) -> Drafter | None:
    """The drafter in a folder or repository, or None if no converter recognises its config."""
    path = hub.find_file(source, "config.json", **hub_options)
    config = _read_json(path) if path else {}
    convert = next((converter for recognises, converter in _CONVERTERS if recognises(config)), None)
    if convert is None:
        return None
    try:
        return convert(config, lambda: _read_weights(source, hub_options))
    except KeyError as error:
        raise ValueError(f"{source} cannot be loaded: {error} is missing") from None
    except (ValueError, TypeError, AttributeError, RuntimeError, ArithmeticError, StrictDataclassError) as error:
        raise ValueError(f"{source} cannot be loaded: {' '.join(str(error).split())}") from None


def assign_tensors(module: nn.Module, tensors: Mapping[str, Tensor]) -> None:
    """Give a module that was built without memory these tensors, or name the first one that does not fit."""
    expected = module.state_dict()
    for name in sorted({*expected, *tensors}):
        wanted, stored = expected.get(name), tensors.get(name)
        if wanted is None or stored is None:
            raise ValueError(f"the tensor {name} is {'missing' if stored is None else 'unexpected'}")
        if stored.shape != wanted.shape or stored.is_floating_point() != wanted.is_floating_point():
            raise ValueError(
                f"the tensor {name} is {[*stored.shape]} {stored.dtype}, not {[*wanted.shape]} {wanted.dtype}"
            )
    module.load_state_dict(tensors, assign=True)
    module.eval().requires_grad_(False)


def family_of_architectures(architectures: Any) -> str | None:
    """The model type of the named classes, if those that transformers knows are all of one family."""
    if not isinstance(architectures, list):
        raise ValueError(f"the target's architectures must be a list of class names, not {architectures!r}")
    known = [name for name in architectures if name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()]
    families = {text_family(getattr(transformers, name).config_class) for name in known}
    return families.pop() if len(families) == 1 else None


def text_family(config_class: Any) -> str | None:
    """The model type of a config's text model, or None for a wrapper that takes any text model."""
    return getattr(config_class.sub_configs.get("text_config", config_class), "model_type", None)


def _read_json(path: Path) -> dict[str, Any]:
    if not isinstance(value := read_json(path), dict):
        raise ValueError(f"{path} does not hold a JSON object")
    return value


def _read_weights(source: hub.StrPath, hub_options: dict[str, Any]) -> dict[str, Tensor]:
    def find(name: str) -> Path | None:
        try:
            return hub.find_file(source, name, **hub_options)
        except FileNotFoundError:  # offline, a file that the repository lacks looks like one that is not cached
            return None

    for name in ("model.safetensors", "pytorch_model.bin"):
        if path := find(name):
            return _read_file(path)
        if index := find(f"{name}.index.json"):
            tensors = {}
            for part in sorted(set(_read_json(index)["weight_map"].values())):
                if Path(part).name != part or (path := find(part)) is None:
                    raise ValueError(f"its part {part} is missing")
                tensors.update(_read_file(path))
            return tensors
    raise ValueError("it holds neither model.safetensors nor pytorch_model.bin")


def _read_file(path: Path) -> dict[str, Tensor]:
    if path.suffix == ".safetensors":
        return hub.read_tensors(path)[1]
    try:
        return torch.load(path, map_location="cpu", weights_only=True, mmap=False)
    except (pickle.UnpicklingError, EOFError, RuntimeError, OSError):
        raise ValueError(f"{path.name} is damaged, or holds more than tensors") from None
