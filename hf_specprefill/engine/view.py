"""A per-call view of a model: its own modules and config, the same parameters.

Kernels and attention functions go on the view, so the user's model and other threads never see them.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import MethodType
from typing import Any, TypeVar

import torch
from torch import nn
from transformers import AttentionInterface, PreTrainedConfig

from ..errors import Unsupported

T = TypeVar("T")
Attend = Callable[..., tuple[torch.Tensor, None]]

_ATTENTION = "hf_specprefill"


def _dispatch(module: Any, *args: Any, **kwargs: Any) -> tuple[torch.Tensor, None]:
    return module.config._specprefill_attend(module, *args, **kwargs)


# No mask function is registered under the name, so transformers builds no mask for a view.
AttentionInterface.register(_ATTENTION, _dispatch)


def shallow_copy(original: T, cls: type | None = None) -> T:
    """An instance of `cls` (default: the same class) that holds the same attributes."""
    clone: Any = object.__new__(cls or type(original))
    clone.__dict__.update(original.__dict__)
    return clone


def make_view(model: nn.Module, attend: Attend) -> Any:
    """Copy the module tree so that its attention layers call `attend`, with the signature of `AttentionInterface`.

    `attend` is given no mask: causality, padding and windows are its own job. It must not hold the view,
    or the weights would outlive their last user.
    """
    configs: dict[int, Any] = {}

    def copy_config(config: Any) -> Any:
        if id(config) not in configs:
            configs[id(config)] = shallow_copy(config)
            vars(configs[id(config)]).update(_attn_implementation_internal=_ATTENTION, _specprefill_attend=attend)
        return configs[id(config)]

    def copy_module(module: Any) -> Any:
        # Leaves are shared, since rotary and quantised layers keep state between calls. Linear layers get kernels.
        if module is None or not (module._modules or type(module) is nn.Linear):
            return module
        clone = shallow_copy(module)
        state = vars(clone)
        if "forward" in state and not _rebind_forward(clone):
            if any("Attention" in type(inner).__name__ for inner in module.modules()):
                raise Unsupported(f"the forward method of {type(module).__name__} has been replaced")
            return module
        state.pop("_compiled_call_impl", None)
        state["_modules"] = {name: copy_module(child) for name, child in module._modules.items()}
        if isinstance(state.get("config"), PreTrainedConfig):
            state["config"] = copy_config(state["config"])
        return clone

    return copy_module(model)


def _rebind_forward(clone: nn.Module) -> bool:
    """Point a copied instance `forward` at the copy, if it is one that we know: compiled, or accelerate's."""
    state = vars(clone)
    forward = state["forward"]
    if _is_own_forward(forward, clone):
        del state["forward"]
        return True
    if isinstance(forward, functools.partial) and _is_own_forward(state.get("_old_forward"), clone):
        state["_old_forward"] = MethodType(type(clone).forward, clone)
        state["forward"] = functools.update_wrapper(functools.partial(forward.func, clone), state["_old_forward"])
        return True
    return False


def _is_own_forward(forward: Any, module: nn.Module) -> bool:
    # A bound method hands out its function's attributes, so it has to be recognised first.
    if not isinstance(forward, MethodType):
        forward = getattr(forward, "_torchdynamo_orig_callable", forward)
    return isinstance(forward, MethodType) and forward.__func__ is type(module).forward


def has_hooks(module: nn.Module) -> bool:
    """Whether something watches this module's calls, apart from transformers' idle recorders of outputs."""
    hooks = [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
    return any(getattr(hook, "__module__", None) != "transformers.utils.output_capturing" for hook in hooks)


def has_global_hooks() -> bool:
    return bool(nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks)
