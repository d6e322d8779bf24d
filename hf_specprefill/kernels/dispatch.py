"""The choice of backend for a model."""

from __future__ import annotations

import functools
import importlib.util
import os
import sys
import time
import warnings
from typing import TYPE_CHECKING

import torch

from ..compat.training import runs_under_autocast
from .cpu.backend import NativeBackend
from .cpu.self_check import agrees_with_reference
from .device_check import CheckedTorchBackend
from .matrix import has_block_layers
from .reference import TorchBackend

if TYPE_CHECKING:
    from transformers import PreTrainedModel

VARIANTS = ("avx512", "avx2", "portable")
LONG_PREFILL = 128  # the tokens from which `prefills_on_torch` applies

_TORCH, _CHECKED_TORCH = TorchBackend(), CheckedTorchBackend()
_OLDEST_GPU = (8, 0)  # the compute capability that Triton supports; before it, compiling takes minutes
_WIDE_MODEL = 1024  # the hidden size from which torch's matrix hardware saves a noticeable time in a prefill


def choose_backend(model: PreTrainedModel, kernels: bool = True) -> TorchBackend:
    """The native kernels on a CPU, Triton's on a GPU, else torch. `HF_SPECPREFILL_KERNELS` forces one of them."""
    forced = _forced()
    if kernels and (
        forced == "triton" or (not forced and model.device.type == "cuda" and all(map(_is_recent, _gpus(model))))
    ):
        return _triton_backend()
    if model.device.type not in ("cpu", "meta", "cuda"):
        return _CHECKED_TORCH
    if not kernels or forced == "torch" or model.device.type == "cuda" or runs_under_autocast(model, "cpu"):
        return _TORCH
    backend = cpu_backend()
    return _TORCH if not forced and _is_outrun(backend, model.dtype) and not has_block_layers(model) else backend


def cpu_backend() -> TorchBackend:
    """The best native kernels that work here, or those that are forced. Without any, it is torch."""
    if not (forced := _forced()):
        return _best_backend()
    if forced not in VARIANTS:
        return _TORCH
    if forced not in runnable_variants():
        raise ValueError(f"HF_SPECPREFILL_KERNELS={forced}: that variant was not built, or this CPU cannot run it")
    return _verified(forced) or _TORCH


def checksum_backend() -> TorchBackend:
    """Every backend gives the same checksums, so the native kernels compute them even where no pass may use them."""
    return cpu_backend() if runnable_variants() else _TORCH


def _forced() -> str | None:
    forced = os.environ.get("HF_SPECPREFILL_KERNELS")
    if forced and forced not in (*VARIANTS, "triton", "torch"):
        raise ValueError(f"HF_SPECPREFILL_KERNELS must be {', '.join(VARIANTS)}, triton or torch, not {forced!r}")
    return forced


def prefills_on_torch(model: PreTrainedModel, backend: TorchBackend) -> bool:
    """Whether torch reads this model's long prompts several times faster than the native kernels do.

    That depends on the hardware alone and not on a timing, so that every process gives the same answers.
    """
    if not isinstance(backend, NativeBackend) or _forced():
        return False
    if getattr(model.config.get_text_config(decoder=True), "hidden_size", 0) < _WIDE_MODEL or has_block_layers(model):
        return False
    if model.dtype == torch.float32:
        return backend.name == "cpu-portable"
    probe = "_is_amx_tile_supported" if model.dtype == torch.bfloat16 else "_is_amx_fp16_supported"
    return getattr(torch.cpu, probe, bool)()


def _module_name(variant: str) -> str:
    return f"{__package__}.cpu._{variant}"


def supported_variants() -> tuple[str, ...]:
    """The native variants that this CPU can run, fastest first. Importing another one could crash the process."""
    best = torch.backends.cpu.get_cpu_capability().lower()
    return VARIANTS[VARIANTS.index(best if best in VARIANTS else "portable") :]


def runnable_variants() -> list[str]:
    """Those of the supported variants that were built and can be loaded."""
    return [variant for variant in supported_variants() if _loads(variant)]


def _is_built(variant: str) -> bool:
    return importlib.util.find_spec(_module_name(variant)) is not None


@functools.cache
def _loads(variant: str) -> bool:
    try:
        return _is_built(variant) and bool(importlib.import_module(_module_name(variant)))
    except ImportError as error:
        warnings.warn(f"hf_specprefill: the {variant} kernels were built, but cannot be loaded: {error}", stacklevel=2)
        return False


@functools.cache
def native_backend(variant: str) -> NativeBackend:
    return NativeBackend(variant, importlib.import_module(_module_name(variant)))


def _gpus(model: PreTrainedModel) -> set[torch.device]:
    places = set(getattr(model, "hf_device_map", {}).values()) - {"cpu", "disk"}
    return {model.device, *(torch.device(f"cuda:{one}" if isinstance(one, int) else one) for one in places)}


@functools.cache
def _is_recent(device: torch.device) -> bool:
    if torch.cuda.get_device_capability(device) >= _OLDEST_GPU:
        return True
    warnings.warn("hf_specprefill runs on torch, since Triton needs a GPU of compute capability 8.0", stacklevel=2)
    return False


@functools.cache
def _triton_backend() -> TorchBackend:
    try:
        from .triton.backend import TritonBackend
    except ImportError as error:
        warnings.warn(f"hf_specprefill runs on torch, since Triton cannot be imported: {error}", stacklevel=2)
        return _TORCH
    return TritonBackend()


@functools.cache
def _verified(variant: str) -> NativeBackend | None:
    if agrees_with_reference(backend := native_backend(variant)):
        return backend
    warnings.warn(f"hf_specprefill: the {variant} kernels disagree with torch here and are not used", stacklevel=2)
    return None


@functools.cache
def _is_outrun(backend: TorchBackend, dtype: torch.dtype) -> bool:
    """Whether these are kernels that found no OpenMP runtime, and torch with its own threads is clearly faster."""
    if not isinstance(backend, NativeBackend) or backend.module.threaded():
        return False
    x, weight = (torch.ones(rows, 1024, dtype=dtype, device="cpu") for rows in (4, 1024))
    seconds = dict.fromkeys((backend, _TORCH), torch.inf)
    for contender in [*seconds] * 3:
        start = time.perf_counter()
        contender.linear(x, weight)
        seconds[contender] = min(seconds[contender], time.perf_counter() - start)
    return seconds[backend] > 1.25 * seconds[_TORCH]


@functools.cache
def _best_backend() -> TorchBackend:
    variants = runnable_variants()
    for variant in variants:
        if backend := _verified(variant):
            return backend
    if not variants:
        warnings.warn(f"hf_specprefill runs on torch, which is slower. {_why_no_kernels()}", stacklevel=2)
    return _TORCH


def _why_no_kernels() -> str:
    if any(map(_is_built, supported_variants())):
        return "Its native CPU kernels cannot be loaded, for the reason in the warning before this one."
    if any(map(_is_built, VARIANTS)):
        return "Its native kernels were built for another CPU. To get them, reinstall it on this machine."
    compilers = {"win32": "MinGW-w64's g++ on the PATH", "darwin": "Apple's compiler (xcode-select --install)"}
    compiler = compilers.get(sys.platform, "g++ or clang++, and Python's headers")
    return f"It was installed without its native CPU kernels. To get them, reinstall it with {compiler}."
