"""Rounding a loaded model's weights to a block format, in place."""

from __future__ import annotations

import warnings
from collections import defaultdict
from typing import Any

import torch
from torch import nn

from ..compat.wrappers import unwrap
from ..integration.api import clear_cache
from ..kernels.block_layers import is_replaceable, replace_layer
from ..kernels.blocks import BLOCK_FORMATS
from ..kernels.cpu.backend import NativeBackend
from ..kernels.dispatch import cpu_backend
from ..kernels.matrix import has_block_layers
from ..kernels.operands import is_readable
from ..kernels.rounding import round_matrix
from .experts import QuantizedExperts, can_be_packed
from .guards import check_family, guard_methods

TARGET_FORMATS = ("q4_0", "q8_0")

_LARGEST_WEIGHT = 2e5  # for which a block's scale fits in fp16
_SMALLEST_MATRIX = 16  # rows; a narrower one, such as the gate of a shared expert, is sensitive and saves nothing


def quantize(model: Any, format: str = "q4_0") -> Any:
    """Round a model's linear layers, experts and embedding to "q4_0" or "q8_0" in place, and return it.

    This changes its answers. The output layer always gets "q8_0". Each matrix is freed as soon as it is rounded.
    The encoders of a multimodal model are left as they are.
    """
    inner, backend = unwrap(model), cpu_backend()
    check_format(format)
    check_family(inner)
    if not isinstance(backend, NativeBackend):
        raise ValueError("quantize needs the native CPU kernels: reinstall hf-specprefill with a C++17 compiler")
    groups = _layers_by_weight(inner)
    output, dtype = inner.get_output_embeddings(), inner.dtype
    output_name = next((name for name, module in inner.named_modules() if module is output), None)
    del output
    clear_cache(inner)  # its engine would keep the old layers alive
    for name in [name for name, module in inner.named_modules() if can_be_packed(module)]:
        inner.set_submodule(name, QuantizedExperts(inner.get_submodule(name)))
    for names in groups:
        block_format = BLOCK_FORMATS["q8_0" if output_name in names else format.lower()]
        panels = round_matrix(inner.get_submodule(names[0]).weight, block_format, backend)
        for name in names:
            replace_layer(inner, name, panels, block_format, dtype)
    guard_methods(inner)
    of_text = {parameter for module in _text_modules(inner) for parameter in module.parameters(recurse=False)}
    packed = sum(parameter.nbytes for parameter in of_text if parameter.dtype == torch.uint8)
    if (left := sum(parameter.nbytes for parameter in of_text) - packed) > packed / 4:
        warnings.warn(
            f"hf_specprefill left {left / 1e6:,.1f} MB of weights as they were, because they are not in plain linear "
            "layers whose rows are a multiple of 32 long",
            stacklevel=2,
        )
    else:  # the few weights that are left would keep the whole of a mapped checkpoint in memory
        for tensor in (*inner.parameters(), *inner.buffers()):
            if tensor.is_floating_point():
                with torch.inference_mode(tensor.is_inference()):
                    tensor.data = tensor.data.clone()
    return model


def can_quantize(model: Any) -> bool:
    """Whether `quantize` would take this model, and round most of its weights."""
    try:
        check_family(model)
        groups = _layers_by_weight(model)
    except ValueError:
        return False
    names = {names[0] for names in groups}  # of layers, or of the parameters of experts
    rounded = sum(one.numel() for name, one in model.named_parameters() if name.removesuffix(".weight") in names)
    return isinstance(cpu_backend(), NativeBackend) and 2 * rounded > model.num_parameters()


def check_format(name: Any) -> None:
    if not isinstance(name, str) or name.lower() not in TARGET_FORMATS:
        raise ValueError(f"the format must be {' or '.join(TARGET_FORMATS)}, not {name!r}")


@torch.no_grad()
def _layers_by_weight(model: Any) -> list[list[str]]:
    """The names of the layers to round, with those that share a weight together. It refuses before any change."""
    if has_block_layers(model) or any(
        type(weight) is not nn.Parameter or not weight.is_floating_point() for weight in model.parameters()
    ):
        raise ValueError("this model is already quantised")
    if not all(weight.is_cpu for weight in model.parameters()):
        raise ValueError("quantize needs the whole model on the CPU")
    if any(type(module).__module__.startswith("peft.") for module in model.modules()):
        raise ValueError("quantise a model before adding adapters to it, or merge them first")
    owners = defaultdict(list)
    for name, module in model.named_modules(remove_duplicate=False):
        for weight in module.parameters(recurse=False):
            owners[weight].append((name, module))
    groups, of_text, embedding = [], _text_modules(model), model.get_input_embeddings()
    for weight, modules in owners.items():
        if can_be_packed(owner := modules[0][1]):
            attribute = next(name for name, one in owner.named_parameters() if one is weight)
            modules = [(f"{modules[0][0]}.{attribute}", owner)]
        elif not all(module in of_text and _is_packed(name, module, weight, embedding) for name, module in modules):
            continue
        lowest, highest = weight.aminmax()
        if not -_LARGEST_WEIGHT < float(lowest) <= float(highest) < _LARGEST_WEIGHT:
            raise ValueError(f"{modules[0][0]} has a weight that is not finite, or too large to quantise")
        groups.append([name for name, _ in modules])
    if not groups:
        raise ValueError("this model has no linear layer whose rows are a multiple of 32 long")
    if len(groups) == len(owners):  # transformers reads a model's dtype from a floating-point parameter
        raise ValueError("this model has nothing but matrices, and transformers needs one parameter that is not packed")
    return groups


def _text_modules(model: Any) -> set[nn.Module]:
    return {*model.get_decoder().modules(), model.get_output_embeddings()}


def _is_packed(name: str, module: nn.Module, weight: torch.Tensor, embedding: nn.Module) -> bool:
    if not is_replaceable(module) or module.weight is not weight or not is_readable(weight.new_empty(1)):
        return False
    if isinstance(module, nn.Embedding) and module is not embedding and not name.endswith("embed_tokens_per_layer"):
        return False
    # Latent attention multiplies by the matrix of `kv_b_proj` from the other side.
    return weight.shape[1] % 32 == 0 and len(weight) >= _SMALLEST_MATRIX and not name.endswith("kv_b_proj")
