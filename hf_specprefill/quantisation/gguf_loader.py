"""Loading a GGUF file as a transformers model whose weights stay packed."""

from __future__ import annotations

import json
import os
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from accelerate import init_empty_weights
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, GenerationConfig

from .. import hub
from ..compat.gguf_files import open_gguf, read_value
from ..compat.loading import keep_tokenizer, load_tokenizer
from ..kernels.blocks import BLOCK_FORMATS, PANEL_ROWS, BlockFormat
from ..kernels.rounding import empty_panels
from ..models.layers import text_config
from .experts import QuantizedExperts, can_be_packed
from .gguf_config import end_tokens, foreign_config
from .gguf_names import FORMAT, HEADER_KEY, ROTARY_FACTORS, VERSION, file_names, file_order
from .layers import guard_methods, is_replaceable, replace_layer

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_PLAIN_TYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
_PANELS_AT_ONCE = 32


def load_gguf(
    source: hub.StrPath, gguf_file: str | None = None, *, dtype: torch.dtype | str | None = None, **hub_options: Any
) -> tuple[Any, Any]:
    """A model on the CPU and its tokenizer, from a file, or from `gguf_file` in a folder or Hub repository.

    `dtype` is that of the activations. By default a quantised file of llama.cpp's is run as llama.cpp runs it: in fp32,
    and after `enable` with keys and values in fp16. `hub_options` are those of `load_drafter`.
    """
    wanted = _DTYPES.get(dtype) if isinstance(dtype, str) else dtype
    if dtype not in (None, "auto") and wanted not in _DTYPES.values():
        raise ValueError(f"dtype must be float32, bfloat16 or float16, not {dtype!r}")
    if unknown := set(hub_options) - hub.OPTIONS:
        raise ValueError(f"load_gguf cannot use the option {', '.join(sorted(unknown))}")
    path = Path(source) if gguf_file is None else hub.find_file(source, gguf_file, **hub_options)
    if path is None or not path.is_file():
        raise FileNotFoundError(
            f"{source} holds no {gguf_file}"
            if gguf_file
            else f"{source} is not a file; for a folder or a Hub repository, pass gguf_file="
        )
    with _errors_of(path):
        model, is_foreign = _empty_model(path, reader := open_gguf(path), wanted)
    tokenizer = load_tokenizer(path)  # before the weights, so that its temporary objects do not add to the peak
    keep_tokenizer(model.config, tokenizer)
    if is_foreign:
        model.generation_config.eos_token_id = end_tokens(reader, tokenizer) or None
    with _errors_of(path):
        _read_weights(path, reader, model)
    return model.eval(), tokenizer


def load_gguf_configs(path: Path) -> tuple[Any, Any]:
    """The config and the generation config of the model in a file, without reading its weights."""
    with _errors_of(path):
        model, is_foreign = _empty_model(path, reader := open_gguf(path), None)
    if is_foreign:
        model.generation_config.eos_token_id = end_tokens(reader, load_tokenizer(path)) or None
    return model.config, model.generation_config


@contextmanager
def _errors_of(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a damaged file raises the errors of several libraries
        if isinstance(error, OSError | MemoryError):
            raise
        raise ValueError(
            f"cannot load {path}: {(str(error).strip() or type(error).__name__).splitlines()[0]}"
        ) from error


def _empty_model(path: Path, reader: Any, dtype: torch.dtype | None) -> tuple[Any, bool]:
    """The model without its parameters, and whether the file is llama.cpp's and not ours."""
    tensors = {tensor.name: tensor for tensor in reader.tensors}
    if header := json.loads(read_value(reader, HEADER_KEY, "null")):
        hub.check_format(header, FORMAT, VERSION, "it")
        config = AutoConfig.for_model(**header["config"])
        generation_config, dtype = (
            GenerationConfig.from_dict(header["generation_config"]),
            dtype or _DTYPES[header["dtype"]],
        )
    else:
        config = foreign_config(reader, tensors)
        generation_config = GenerationConfig(bos_token_id=config.bos_token_id)
        if dtype is None:
            dtype = _default_dtype(reader.tensors)
            config.native_cache_dtype = "float16" if dtype == torch.float32 and is_quantised(reader.tensors) else None
    config.name_or_path = os.fspath(path.absolute())
    auto: Any = AutoModelForCausalLM if text_config(config) is config else AutoModelForImageTextToText
    with init_empty_weights(include_buffers=False):
        model = auto.from_config(config, dtype=dtype, trust_remote_code=False)
    for name, module in list(model.named_modules()):
        if f"{name}.down_proj.weight" in tensors and can_be_packed(module):
            model.set_submodule(name, QuantizedExperts(module))
    model.tie_weights()
    model.generation_config = generation_config
    for name, values in (header["buffers"] if header else {}).items():
        model.get_buffer(name).copy_(torch.tensor(values))
    if ROTARY_FACTORS in tensors and not header:
        model.model.rotary_emb.inv_freq /= _dense(path, tensors[ROTARY_FACTORS]).float()
    return model, not header


def _read_weights(path: Path, reader: Any, model: Any) -> None:
    config, dtype, architecture = model.config, model.dtype, read_value(reader, "general.architecture")
    tensors = {tensor.name: tensor for tensor in reader.tensors}
    has_rotary_factors = tensors.pop(ROTARY_FACTORS, None) is not None
    names = file_names(model, architecture)
    if missing := [name for name in names.values() if name not in tensors]:
        raise ValueError(f"it lacks the tensor {missing[0]}")
    if unknown := sorted(set(tensors) - set(names.values())):
        raise ValueError(f"its tensor {unknown[0]} has no place in a {config.model_type} model")
    aliases = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        aliases[parameter].append(name)
    # Biases come first, since a quantised layer takes over the bias of the layer that it replaces.
    dequantised, unfilled = set(), []
    for parameter, same in sorted(aliases.items(), key=lambda item: item[0].ndim):
        tensor = tensors[names[same[0]]]
        if (shape := [*map(int, reversed(tensor.shape))]) != [*parameter.shape]:
            raise ValueError(f"its tensor {tensor.name} is {shape}, where the model has {[*parameter.shape]}")
        order = np.argsort(file_order(same[0], len(parameter), config, architecture))
        places = [name.rpartition(".") for name in same]
        block_format = BLOCK_FORMATS.get(tensor.tensor_type.name.lower())
        if block_format and all(is_replaceable(model.get_submodule(owner)) for owner, _, _ in places):
            panels = empty_panels(block_format, (shape[0], shape[1]))
            unfilled.append((panels, tensor, block_format, order))
            for owner, _, _ in places:
                replace_layer(model, owner, panels, block_format, dtype)
            continue
        dequantised |= {tensor.tensor_type.name} - set(_PLAIN_TYPES)
        value = nn.Parameter(_dense(path, tensor).view(parameter.shape)[order].to(parameter.dtype))
        for owner, _, attribute in places:
            setattr(model.get_submodule(owner), attribute, value)
    # Panels that were allocated between the temporaries of packing would leave holes in the heap.
    for job in unfilled:
        _fill_panels(path, *job)
    if unfilled or has_rotary_factors:  # the config does not hold these factors
        guard_methods(model)
    if dequantised:
        warnings.warn(
            f"hf_specprefill has no kernels for {', '.join(sorted(dequantised))}, so these tensors of {path.name} were "
            f"dequantised, and are larger and slower. {', '.join(map(str.upper, BLOCK_FORMATS))} stay packed.",
            stacklevel=3,
        )


def is_quantised(tensors: list[Any]) -> bool:
    return any(tensor.tensor_type.name not in _PLAIN_TYPES for tensor in tensors)


def _default_dtype(tensors: list[Any]) -> torch.dtype:
    """fp32, unless much of the model would then take twice the memory. A 16-bit file keeps its own type."""
    unpacked = [one for one in tensors if len(one.shape) > 1 and one.tensor_type.name.lower() not in BLOCK_FORMATS]
    if sum(one.n_elements for one in unpacked) < 0.02 * sum(one.n_elements for one in tensors):
        return torch.float32
    return _PLAIN_TYPES.get(max(unpacked, key=lambda one: one.n_elements).tensor_type.name, torch.bfloat16)


def _read_rows(path: Path, tensor: Any, first: int = 0, count: int | None = None) -> np.ndarray:
    """Rows [count, bytes] of a tensor. They are read and not mapped, so the model does not depend on the file."""
    n_rows = tensor.n_elements // int(tensor.shape[0])
    row_bytes, count = tensor.n_bytes // n_rows, n_rows if count is None else count
    values = np.fromfile(path, np.uint8, count * row_bytes, offset=tensor.data_offset + first * row_bytes)
    return values.reshape(count, row_bytes)


def _dense(path: Path, tensor: Any) -> Tensor:
    rows = _read_rows(path, tensor)
    if plain := _PLAIN_TYPES.get(tensor.tensor_type.name):
        return torch.from_numpy(rows).view(plain).flatten()
    return torch.from_numpy(gguf.dequantize(rows, tensor.tensor_type)).flatten()


def _fill_panels(path: Path, panels: Tensor, tensor: Any, block_format: BlockFormat, order: np.ndarray) -> None:
    """`order` says where the file has each of the matrix's rows."""
    for start in range(0, len(panels), _PANELS_AT_ONCE):
        wanted = order[start * PANEL_ROWS : (start + _PANELS_AT_ONCE) * PANEL_ROWS]
        rows = _read_rows(path, tensor, first := int(wanted.min()), int(wanted.max()) + 1 - first)
        block_format.pack(rows[wanted - first], panels.detach().numpy()[start : start + _PANELS_AT_ONCE])
