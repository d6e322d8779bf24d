"""What accelerate, TRL and transformers put on a model for training, as far as we know what it does to generation.

These wrappers copy the name of what they wrap, so each is recognised by its code and the file that defines it.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from types import FunctionType, MethodType
from typing import Any

import torch
from transformers import GenerationMixin, PreTrainedModel

_AUTOCAST = "torch.amp.autocast_mode", "decorate_autocast"
# It widens 16-bit outputs, which `generate` does to the logits anyway.
_TO_FP32 = "accelerate.utils.operations", "forward"
# It passes a call straight on unless it is given `fused_lm_head=True`, which only the trainer's loss does.
_FUSED_HEAD = "trl.trainer.utils", "_fused_forward"
_INPUT_GRADIENTS = "transformers.modeling_utils", "make_inputs_require_grads"


class UnderAutocast:
    """A `forward` inside some contexts of autocast. Unlike with torch's decorator, threads may share it."""

    def __init__(self, forward: Callable[..., Any], autocasts: Sequence[torch.autocast]) -> None:
        self.forward, self.autocasts = forward, autocasts

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            for autocast in self.autocasts:
                stack.enter_context(copy.copy(autocast))
            return self.forward(*args, **kwargs)


def without_wrappers(model: Any) -> tuple[Any, list[torch.autocast]]:
    """What lies inside the known wrappers of a whole model's `forward`, and the autocasts that they turn on."""
    forward, autocasts = vars(model).get("forward"), list[torch.autocast]()
    while isinstance(model, GenerationMixin):
        function, owner = (forward.__func__, forward.__self__) if isinstance(forward, MethodType) else (forward, None)
        origin, held = _origin(function), _closure(function)
        if isinstance(forward, UnderAutocast):
            autocasts += forward.autocasts
            forward = forward.forward
        elif origin == _FUSED_HEAD and "original_forward" in held and _is_off(function, "fused_lm_head"):
            forward = held["original_forward"]
        elif origin == _TO_FP32 and type(converter := held.get("model_forward")).__name__ == "ConvertOutputsToFp32":
            forward = _bound(vars(converter)["model_forward"], owner)
        elif origin == _AUTOCAST and held.keys() == {"autocast_instance", "func"}:
            autocasts.append(held["autocast_instance"])
            forward = _bound(held["func"], owner)
        else:
            break
    return forward, autocasts


def runs_under_autocast(model: PreTrainedModel, device_type: str) -> bool:
    """Whether the caller or a wrapper turns autocast on for this model's `forward`."""
    return torch.is_autocast_enabled(device_type) or bool(without_wrappers(model)[1])


def only_asks_for_gradients(hook: Any) -> bool:
    """Whether this is the hook that gradient checkpointing leaves on the embeddings. It changes no value."""
    return _origin(hook) == _INPUT_GRADIENTS


def _origin(function: Any) -> tuple[str | None, str] | None:
    is_function = isinstance(function, FunctionType)
    return (function.__globals__.get("__name__"), function.__code__.co_name) if is_function else None


def _closure(function: Any) -> dict[str, Any]:
    if _origin(function) not in (_AUTOCAST, _TO_FP32, _FUSED_HEAD):
        return {}
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell.cell_contents for name, cell in cells}


def _is_off(function: Any, option: str) -> bool:
    return (function.__kwdefaults__ or {}).get(option) is False


def _bound(function: Any, owner: Any) -> Any:
    return function if owner is None else MethodType(function, owner)
