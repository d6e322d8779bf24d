"""The choice of backend for a model."""

from __future__ import annotations

import functools
import importlib
import os
import warnings
from typing import Any

import torch

from .cpu.backend import NativeBackend
from .reference import TorchBackend

VARIANTS = ("avx512", "avx2", "portable")


def choose_backend(model: Any, kernels: bool = True) -> TorchBackend:
    """The native kernels on a CPU, Triton's on a GPU, else torch. `HF_SPECPREFILL_KERNELS` forces one of them."""
    forced = os.environ.get("HF_SPECPREFILL_KERNELS")
    if forced and forced not in (*VARIANTS, "triton", "torch"):
        raise ValueError(f"HF_SPECPREFILL_KERNELS must be {', '.join(VARIANTS)}, triton or torch, not {forced!r}")
    if not kernels or forced == "torch":
        return TorchBackend()
    if forced == "triton" or (not forced and model.device.type == "cuda"):
        return _triton_backend()
    if model.device.type not in ("cpu", "meta") or torch.is_autocast_enabled("cpu"):
        return TorchBackend()
    if not forced:
        return _best_backend()
    if forced not in runnable_variants():
        raise ValueError(f"HF_SPECPREFILL_KERNELS={forced}: that variant was not built, or this CPU cannot run it")
    return native_backend(forced)


def _load(variant: str) -> Any:
    try:
        return importlib.import_module(f"{__package__}.cpu._{variant}")
    except ImportError:
        return None


def runnable_variants() -> list[str]:
    """The native variants that were built and that this CPU can run, fastest first."""
    portable = _load("portable")
    return [variant for variant in portable.runnable() if _load(variant)] if portable else []


@functools.cache
def native_backend(variant: str) -> NativeBackend:
    return NativeBackend(variant, _load(variant))


@functools.cache
def _triton_backend() -> TorchBackend:
    try:
        from .triton.backend import TritonBackend
    except ImportError as error:
        warnings.warn(f"hf_specprefill runs on torch, since Triton cannot be imported: {error}", stacklevel=2)
        return TorchBackend()
    return TritonBackend()


@functools.cache
def _best_backend() -> TorchBackend:
    variants = runnable_variants()
    for variant in variants:
        if native_backend(variant).agrees_with_reference():
            return native_backend(variant)
        warnings.warn(f"hf_specprefill: the {variant} kernels disagree with torch here and are not used", stacklevel=2)
    if not variants:
        warnings.warn(
            "hf_specprefill was installed without its native CPU kernels and runs on torch, which is slower. "
            "To get them, reinstall with a C++17 compiler (g++ or clang++) on the PATH.",
            stacklevel=2,
        )
    return TorchBackend()
