"""The native kernels for the linear layers of code that we otherwise leave as it is, such as stock generation."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .cpu.backend import NativeBackend
from .dispatch import LONG_PREFILL, prefills_on_torch
from .matrix import Matrix
from .operands import is_readable
from .reference import TorchBackend

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def native_linears(model: PreTrainedModel, backend: TorchBackend) -> AbstractContextManager[Any]:
    """Within this context and thread, the kernels compute `torch.nn.functional.linear` wherever they can.

    No module is changed. In fp32 torch is about as fast, so those models are left alone, as are compiled ones.
    """
    is_compiled = any(
        module._compiled_call_impl is not None or hasattr(vars(module).get("forward"), "_torchdynamo_orig_callable")
        for module in model.modules()
    )
    if not isinstance(backend, NativeBackend) or model.dtype == torch.float32 or is_compiled:
        return nullcontext()
    return _NativeLinears(backend, LONG_PREFILL if prefills_on_torch(model, backend) else torch.inf)


class _NativeLinears(TorchFunctionMode):
    def __init__(self, backend: NativeBackend, too_many_tokens: float) -> None:
        super().__init__()
        self._backend, self._too_many_tokens = backend, too_many_tokens

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.nn.functional.linear and not kwargs and (product := self._linear(*args)) is not None:
            return product
        return func(*args, **kwargs or {})

    def _linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
        if torch.is_grad_enabled() or torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu"):
            return None
        if type(x) is not Tensor or x.layout != torch.strided or not x.ndim or x.dtype == torch.float32:
            return None
        matrix, x = Matrix.dense(weight, bias), x.contiguous()
        is_taken = matrix and is_readable(x) and matrix.takes(x) and x.numel() < self._too_many_tokens * x.shape[-1]
        return self._backend.multiply(x, matrix) if matrix and is_taken else None
