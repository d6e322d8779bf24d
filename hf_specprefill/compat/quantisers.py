"""What we know of the weights that bitsandbytes, torchao and compressed-tensors make. None has to be installed."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn

# For each of torchao's tensor classes, the attributes that are None unless it quantises its activations too.
_ACTIVATION_SETTINGS = {
    "Float8Tensor": ("act_quant_kwargs",),
    "Int4Tensor": (),
    "Int4TilePackedTo4dTensor": (),
    "Int8Tensor": ("act_quant_kwargs",),
    "IntxUnpackedToInt8Tensor": ("activation_quantization",),
}


def is_foreign(weight: Tensor) -> bool:
    return type(weight).__module__.startswith(("bitsandbytes.", "torchao."))


def is_distributed(weight: Tensor) -> bool:
    return type(weight).__name__ == "DTensor"


def may_quantise_activations(weight: Tensor) -> bool:
    """Whether this is a weight of torchao's, and not one that is known to leave the activations as they are."""
    if not type(weight).__module__.startswith("torchao."):
        return False
    settings = _ACTIVATION_SETTINGS.get(type(weight).__name__)
    is_cast = getattr(weight, "activation_dtype", torch.bfloat16) != torch.bfloat16
    return is_cast or settings is None or any(getattr(weight, name, True) is not None for name in settings)


def scheme_mixes_tokens(module: nn.Module) -> bool:
    """Whether compressed-tensors scales this module's activations by all tokens of a pass, or quantises its keys."""
    if (scheme := vars(module).get("quantization_scheme")) is None:
        return False
    activations = filter(None, (scheme.input_activations, scheme.output_activations))
    is_by_pass = any(one.dynamic and one.strategy not in ("token", "group", "tensor_group") for one in activations)
    return is_by_pass or not isinstance(module, nn.Linear | nn.Embedding)


def is_quantising_forward(module: nn.Module) -> bool:
    """Whether a module runs the `forward` of compressed-tensors, which does what the module's scheme says."""
    forward = vars(module).get("_old_forward", module.forward)  # inside accelerate's hook
    is_outermost = "_old_forward" not in vars(module) or isinstance(module.forward, partial)
    return is_outermost and getattr(forward, "__globals__", {}).get("__name__", "").startswith("compressed_tensors.")


def finish_loading(model: nn.Module) -> None:
    """compressed-tensors unpacks its weights in a hook before the first pass, which must not happen to a mere view."""
    for hook in list(model._forward_pre_hooks.values()):
        if getattr(hook, "__name__", None) == "ct_decompress_hook":
            hook(model, ())


def quant_state(weight: Any) -> Any:
    """A copy of the state of one of bitsandbytes' 4-bit weights, which stays as it is if another thread repacks them.

    On a CPU with AVX512-BF16, a layer's first `forward` rewrites its codes and scales for a fused kernel, step by step.
    """
    if (state := getattr(weight, "quant_state", None)) is None:
        return None
    clone = object.__new__(type(state))
    vars(clone).update(vars(state))
    return clone


def is_4_bit(module: nn.Module) -> bool:
    """Whether this is a quantised `Linear4bit`, or a subclass that computes the same."""
    owner = next(cls for cls in type(module).__mro__ if "forward" in vars(cls))
    is_known = (owner.__module__, owner.__name__) == ("bitsandbytes.nn.modules", "Linear4bit")
    return is_known and getattr(module._parameters.get("weight"), "quant_state", None) is not None


def may_repack(module: nn.Module) -> bool:
    return bool(vars(module).get("support_avx512bf16_for_cpu"))


def is_repacked(state: Any) -> bool:
    return getattr(state, "packing_format_for_cpu", False)


def has_been_rewritten(weight: Any) -> bool:
    """Whether bitsandbytes has ever begun to repack this weight."""
    return hasattr(getattr(weight, "quant_state", None), "original_qshape")


def stored_tensors(weight: Any) -> list[Tensor]:
    """The tensors in which a parameter or buffer keeps its values: itself, or its codes and scales."""
    if type(weight) in (Tensor, nn.Parameter):
        return [weight]
    if hasattr(weight, "__tensor_flatten__"):
        parts = (getattr(weight, name) for name in weight.__tensor_flatten__()[0])
        return [one for part in parts if isinstance(part, Tensor) for one in stored_tensors(part)]
    tensors = [weight.data, getattr(weight, "SCB", None)]  # LLM.int8's scales
    if (state := quant_state(weight)) is not None:
        tensors += [state.absmax, state.code]
        if state.nested:
            tensors += [state.state2.code, state.state2.absmax, state.offset]
    return [tensor for tensor in tensors if isinstance(tensor, Tensor)]


def storage_settings(weight: Any) -> str | None:
    """What decides a weight's values beside its `stored_tensors`, or None for a class that may hide more."""
    if type(weight) in (Tensor, nn.Parameter):
        return ""
    if hasattr(weight, "__tensor_flatten__"):
        names, settings = weight.__tensor_flatten__()
        inner = [storage_settings(part) for name in names if isinstance(part := getattr(weight, name), Tensor)]
        return None if None in inner else f"{type(weight).__name__} {settings} {inner}"
    if not is_foreign(weight) or type(weight).__name__ not in ("Params4bit", "Int8Params"):
        return None
    state = getattr(weight, "quant_state", None)
    return repr([getattr(state, name, None) for name in ("quant_type", "blocksize", "shape", "dtype")])


def moved_weights(module: nn.Module) -> Iterable[Any] | None:
    """A live view of the place to which a layer of LLM.int8 moves its codes and scales in its first `forward`."""
    state = vars(module).get("state")
    return vars(state).values() if type(state).__name__ == "MatmulLtState" else None


def all_stored_tensors(containers: Iterable[Iterable[Tensor | None]]) -> list[Tensor]:
    tensors = [tensor for container in containers for tensor in container if tensor is not None]
    if set(map(type, tensors)) <= {Tensor, nn.Parameter}:  # this is asked before every pass
        return tensors
    return [one for tensor in tensors for one in stored_tensors(tensor)]


def dequantised(weight: Any) -> Tensor:
    """A weight of bitsandbytes or torchao, as that library dequantises it."""
    if (state := quant_state(weight)) is None:
        return weight.dequantize()
    functions, codes = import_module("bitsandbytes.functional"), weight.data
    if is_repacked(state):  # the library's inverse would round nested scales again, and leave plain ones transposed
        state.absmax, state.original_nested = state.absmax.T.flatten().float(), False
        codes, state = functions._convert_weight_packed_for_cpu_inverse(codes, state)
    return functions.dequantize_4bit(codes, state)
