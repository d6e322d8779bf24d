"""Accelerators for tests: real GPUs if there are any, and otherwise simulated ones.

A simulated device is a label on the storage of an ordinary CPU tensor. Labels travel through operations as devices
do, mixing them raises as it would on hardware, and every read by the host is counted. Only the thread that has entered
the simulation sees it.
"""

from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

HAS_GPU = torch.cuda.is_available()
CPU = torch.device("cpu")
SIMULATED = torch.device("ipu", 0), torch.device("ipu", 1)  # a type for which no library has code of its own

_READS = {"tolist", "item", "equal", "allclose", "nonzero", "unique", "__bool__", "__int__", "__float__", "__index__"}
_UNCHECKED = {"copy_", "__set__", "_has_compatible_shallow_copy_type", "_parse_to", "backward", "view_as", "expand_as"}


def _device_of(tensor):
    return getattr(tensor.untyped_storage(), "simulated_device", CPU)


def _tensors(*trees):
    return [leaf for leaf in tree_leaves(trees) if isinstance(leaf, torch.Tensor) and not leaf.is_meta]


def _indexed(device):
    device = torch.device(device)
    return SIMULATED[0] if device.type == SIMULATED[0].type and device.index is None else device


def _label(result, device):
    for tensor in _tensors(result):
        tensor.untyped_storage().simulated_device = device
    return result


class Simulation(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.reads = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), function.__name__
        if name == "__get__":
            return self._attribute(function, args[0])
        tensors = _tensors(args, kwargs)
        if name in ("to", "cpu") and tensors and tensors[0] is args[0]:
            return self._move(args[0], CPU) if name == "cpu" else self._to(*args, **kwargs)
        if name in _UNCHECKED:
            return function(*args, **kwargs)
        if kwargs.get("device") is not None:
            return self._create(function, args, kwargs)
        device = self._common_device(name, args, tensors)
        if device != CPU:
            if name in ("numpy", "__array__") or kwargs.get("generator") is not None:
                raise TypeError(f"{name} cannot take a tensor on {device}")
            is_masking = name == "__getitem__" and any(index.dtype == torch.bool for index in tensors[1:])
            self.reads += [name] * (name in _READS or is_masking)
        if name == "histc" and device != CPU:  # only a GPU counts integers
            return _label(function(args[0].float(), *args[1:], **kwargs).to(args[0].dtype), device)
        result = function(*args, **kwargs)
        return result if device == CPU else _label(result, device)

    def _attribute(self, getter, tensor):
        name, value = getter.__self__.__name__, getter(tensor)
        if tensor.is_meta or (device := _device_of(tensor)) == CPU:
            return value
        return {"device": device, "is_cpu": False}.get(name, _label(value, device) if name == "grad" else value)

    def _common_device(self, name, args, tensors):
        if name in ("__getitem__", "__setitem__") and tensors:
            own, indices = _device_of(args[0]), _tensors(args[1])
            if any(_device_of(index) not in (own, CPU) for index in indices):
                raise RuntimeError(f"indices should be either on cpu or on {own}")
            tensors = [args[0], *(_tensors(args[2:]) if indices else ())]  # a slice is assigned by a copy
        devices = {_device_of(tensor) for tensor in tensors if tensor.ndim or _device_of(tensor) != CPU}
        if len(devices) > 1:
            raise RuntimeError(f"{name} expected all tensors to be on the same device, but found {devices}")
        return next(iter(devices), CPU)

    def _create(self, function, args, kwargs):
        device = _indexed(kwargs["device"])
        if device.type == "meta":
            return function(*args, **kwargs)
        if device != CPU and kwargs.get("generator") is not None:
            raise RuntimeError(f"a generator of the CPU cannot draw on {device}")
        result = function(*args, **{**kwargs, "device": CPU})
        if not isinstance(result, torch.Tensor):
            return result
        return self._move(result, device) if function is torch.as_tensor else _label(result, device)

    def _to(self, tensor, *args, copy=False, **kwargs):
        device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs) if args or kwargs else (None, None)
        if args and isinstance(args[0], torch.Tensor):
            device = _device_of(args[0])
        if device is not None and device.type == "meta":
            return tensor.to(device, dtype)
        converted = _label(tensor.to(dtype or tensor.dtype, copy=copy), _device_of(tensor))
        return converted if device is None else self._move(converted, _indexed(device))

    def _move(self, tensor, device):
        if _device_of(tensor) == device:
            return tensor
        self.reads += ["to"] * (device == CPU)
        return _label(tensor.clone(), device)


@contextmanager
def simulation():
    """The simulated devices draw from the CPU's generator."""
    generator = SimpleNamespace(
        get_rng_state=lambda device: torch.get_rng_state(),
        set_rng_state=lambda state, device: torch.set_rng_state(state),
    )
    with pytest.MonkeyPatch.context() as patch, Simulation() as simulated:
        patch.setattr(torch, SIMULATED[0].type, generator, raising=False)
        yield simulated


def on(device, inputs):
    return {name: value.to(device) for name, value in inputs.items()}
