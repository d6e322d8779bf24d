"""A view of a model: copies of its modules and config around the same parameters.

Kernels and attention functions go on the view, so the user's model never sees them.
"""

from __future__ import annotations

import functools
import inspect
from collections import ChainMap
from collections.abc import Callable
from itertools import filterfalse
from types import CellType, FunctionType, MethodType
from typing import Any, TypeVar

import torch
from torch import nn
from transformers import AttentionInterface, GenerationMixin, PreTrainedConfig

from ...compat.hub_kernels import is_hub_kernel
from ...compat.quantisers import is_4_bit, is_quantising_forward
from ...compat.training import UnderAutocast, only_asks_for_gradients, without_wrappers
from ...errors import Unsupported
from ...kernels.foreign import codes_of
from ...models.layers import called_functions

T = TypeVar("T")
Attend = Callable[..., tuple[torch.Tensor, None]]

_ATTENTION = "hf_specprefill"
# What `generate` and this package keep on a model. No pass reads these, and some of them lead back to the engine.
_GENERATION_ATTRIBUTES = frozenset(
    {"generate", "generation_config", "_cache", "_get_candidate_generator", "__reduce_ex__"}
)


def _dispatch(module: Any, *args: Any, **kwargs: Any) -> tuple[torch.Tensor, None]:
    return module.config._specprefill_attend(module, *args, **kwargs)


# No mask function is registered under the name, so transformers builds no mask for a view.
AttentionInterface.register(_ATTENTION, _dispatch)


def shallow_copy(original: T, **changes: Any) -> T:
    """An instance of the same class that holds the same attributes, apart from `changes`."""
    clone = object.__new__(type(original))
    vars(clone).update(vars(original), **changes)
    return clone


def forward_attributes(module: nn.Module) -> dict[str, Any]:
    """The attributes of a module on which a pass may depend."""
    return {name: value for name, value in vars(module).items() if name not in _GENERATION_ATTRIBUTES}


def in_eval_mode(module: Any) -> Any:
    """A copy of the module tree in which nothing is training, or the module itself if nothing is."""
    if module is None or not any(inner.training for inner in module.modules()):
        return module
    children = {name: in_eval_mode(child) for name, child in module._modules.items()}
    clone = shallow_copy(module, training=False, _modules=children)
    if "forward" in vars(clone):
        rebind_forward(clone)
    return clone


class View:
    """A copy of a module tree whose attention layers call `attend`, with the signature of `AttentionInterface`.

    `attend` is given no mask: causality, padding and windows are its own job. It must not hold the view, or the
    weights would outlive their last user. Some modules are shared with the model, and those are never changed.
    """

    def __init__(self, model: nn.Module, attend: Attend) -> None:
        self._attend = attend
        self._configs: dict[int, Any] = {}
        self.copies: set[nn.Module] = set()
        """The modules that belong to the view alone."""
        self.root = self._copy(model)

    def _copy(self, module: Any) -> Any:
        # Leaves are shared, since rotary and quantised layers keep state between calls. Linear layers get kernels.
        if module is None or not (module._modules or may_get_kernels(module)):
            return module
        clone = object.__new__(type(module))
        state = vars(clone)
        state.update(forward_attributes(module))
        if "forward" in state and not rebind_forward(clone):
            if any("Attention" in type(inner).__name__ for inner in module.modules()):
                raise Unsupported(f"the forward method of {type(module).__name__} has been replaced")
            return module
        state.pop("_compiled_call_impl", None)
        state["_modules"] = {name: self._copy(child) for name, child in module._modules.items()}
        if isinstance(config := state.get("config"), PreTrainedConfig):
            state["config"] = self._copy_config(config)
        self.copies.add(clone)
        return clone

    def _copy_config(self, config: Any) -> Any:
        """A multimodal model builds its masks from the config of its text model, so the parts are copied too."""
        if id(config) not in self._configs:
            parts = {
                name: self._copy_config(part)
                for name, part in vars(config).items()
                if isinstance(part, PreTrainedConfig)
            }
            self._configs[id(config)] = shallow_copy(
                config, **parts, _attn_implementation_internal=_ATTENTION, _specprefill_attend=self._attend
            )
        return self._configs[id(config)]

    def replace_functions(self, module: Any, functions: dict[str, Callable[..., Any]]) -> None:
        """Let the `forward` of one of the copies find these functions in place of its file's global ones."""
        if functions.keys().isdisjoint(called_functions(module)):
            return
        cls = type(module)
        forward = _with_globals(cls.forward, functions)
        module.__class__ = type(cls.__name__, (cls,), {"forward": forward, "__module__": cls.__module__})
        if "_old_forward" in vars(module):  # accelerate calls this one
            module._old_forward = MethodType(forward, module)

    def replace_forward(self, module: nn.Module, forward: Callable[..., Any]) -> None:
        if module not in self.copies:
            raise ValueError(f"this {type(module).__name__} belongs to the model and not to its view")
        vars(module)["forward"] = forward

    def with_own_hooks(self, module: nn.Module) -> nn.Module:
        """Put a copy in a module's place, to which hooks can be added. It also runs the hooks that the model has."""
        places = [
            (parent, name) for parent in self.copies for name, child in parent._modules.items() if child is module
        ]
        if not places:
            raise Unsupported(f"the module around the model's {type(module).__name__} has been replaced")
        hooks = {name: ChainMap({}, vars(module)[name]) for name in ("_forward_hooks", "_forward_pre_hooks")}
        clone = shallow_copy(module, **hooks)
        for parent, name in places:
            parent._modules[name] = clone
        self.copies.add(clone)
        return clone


def _with_globals(function: Any, changes: dict[str, Any]) -> Any:
    """A copy of a function that sees other globals, inside copies of its decorators."""
    namespace, cells = {**function.__globals__, **changes}, function.__closure__
    if (inner := getattr(function, "__wrapped__", None)) is not None:
        namespace, changed = function.__globals__, _with_globals(inner, changes)
        cells = tuple(CellType(changed) if cell.cell_contents is inner else cell for cell in cells)
    copied = FunctionType(function.__code__, namespace, function.__name__, function.__defaults__, cells)
    copied.__kwdefaults__ = function.__kwdefaults__
    return copied


def may_get_kernels(module: nn.Module) -> bool:
    """Whether this is a linear layer whose `forward` a backend may replace in a view."""
    is_coded = isinstance(module, nn.Linear) and (is_4_bit(module) or codes_of(module) is not None)
    return type(module) is nn.Linear or is_coded


def rebind_forward(clone: nn.Module) -> bool:
    """Point a copied instance `forward` at the copy, if we know it: compiled, accelerate's or a trainer's.

    In place of a Hub kernel, the copy runs its class's own code, in which our functions can stand in.
    """
    state, (forward, autocasts) = vars(clone), without_wrappers(clone)
    if _is_own_forward(forward, clone):
        del state["forward"]
    elif isinstance(forward, functools.partial) and _is_own_forward(state.get("_old_forward"), clone):
        state["_old_forward"] = MethodType(type(clone).forward, clone)
        state["forward"] = functools.update_wrapper(functools.partial(forward.func, clone), state["_old_forward"])
    else:
        return False
    if autocasts:
        state["forward"] = UnderAutocast(clone.forward, autocasts)
    return True


def _is_own_forward(forward: Any, module: nn.Module) -> bool:
    # A bound method hands out its function's attributes, so it has to be recognised first.
    if not isinstance(forward, MethodType):
        forward = getattr(forward, "_torchdynamo_orig_callable", forward)
    # After `deepcopy`, a wrapper still calls the original model. Our own copies share the original's parameters.
    if not isinstance(forward, MethodType) or getattr(forward.__self__, "_parameters", None) is not module._parameters:
        return False
    if is_hub_kernel(forward.__func__):
        return True
    own = type(module).forward
    # When accelerate takes its wrappers off a model, it also takes off the decorators that only shape the output.
    return forward.__func__ is own or (isinstance(module, GenerationMixin) and forward.__func__ is inspect.unwrap(own))


def has_hooks(module: nn.Module) -> bool:
    """Whether something watches this module's calls, apart from those hooks of transformers that change nothing."""
    hooks = filterfalse(only_asks_for_gradients, [*module._forward_hooks.values(), *module._forward_pre_hooks.values()])
    return any(getattr(hook, "__module__", None) != "transformers.utils.output_capturing" for hook in hooks)


def has_foreign_forward(module: nn.Module) -> bool:
    """Whether this instance has been given a `forward` that may do anything."""
    if "forward" not in vars(module):
        return False
    is_known = is_quantising_forward(module) or rebind_forward(shallow_copy(module))
    return not is_known or not _only_moves_tensors(vars(module).get("_hf_hook"))


def _only_moves_tensors(hook: Any) -> bool:
    """Whether a module's accelerate hook, if it has one, is one of accelerate's own."""
    is_own = hook is None or type(hook).__module__.startswith("accelerate.")
    return is_own and all(map(_only_moves_tensors, getattr(hook, "hooks", ())))


def watcher_of(model: nn.Module) -> str | None:
    """What runs the user's code inside a model's pass, if anything."""
    for module in model.modules():
        if has_hooks(module):
            return f"a hook on {type(module).__name__}"
        if has_foreign_forward(module):
            return f"the replaced forward of {type(module).__name__}"
    return "a global forward hook" if has_global_hooks() else None


def has_global_hooks() -> bool:
    return bool(nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks)
