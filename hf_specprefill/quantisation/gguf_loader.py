"""Loading a GGUF file as a transformers model whose weights stay packed."""

from __future__ import annotations

import json
import os
import re
import warnings
from collections.abc import Iterable
from typing import Any

import torch
from accelerate import init_empty_weights
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    GenerationConfig,
    PreTrainedModel,
)

from .. import hub
from ..compat.gguf_files import GgufFile, StoredTensor, errors_of, open_gguf
from ..compat.gguf_hub import find_gguf
from ..compat.gguf_tokenizers import Vocabulary
from ..compat.heap import trim_heap
from ..compat.loading import gguf_tokenizer, keep_tokenizer, load_tokenizer
from ..drafters.heads.cached import CachedHead
from ..drafters.heads.mtp import count_of_modules, empty_head, keep_head
from ..kernels.blocks import BLOCK_FORMATS
from ..kernels.matrix import has_block_layers
from ..models.layers import text_config
from .gguf_config import foreign_config
from .gguf_generation import generation_config
from .gguf_names import FORMAT, HEADER_KEY, ROTARY_FACTORS, VERSION
from .gguf_tensors import PLAIN_TYPES, Sources, read_values
from .gguf_weights import WeightReader
from .guards import guard_methods

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def load_gguf(
    source: hub.StrPath,
    gguf_file: str | None = None,
    *,
    dtype: torch.dtype | str | None = None,
    tokenizer: Any = None,
    **hub_options: Any,
) -> tuple[Any, Any]:
    """A model on the CPU and its tokenizer, from a file, `org/repo:Q4_K_M`, or `gguf_file` in a folder or repository.

    `dtype` is that of the activations. By default a quantised file of llama.cpp's is run as llama.cpp runs it: in fp32,
    and after `enable` with keys and values in fp16. `tokenizer` is a tokenizer or its name, to use in place of the
    file's. `hub_options` are those of `load_drafter`.
    """
    wanted = _DTYPES.get(dtype) if isinstance(dtype, str) else dtype
    if dtype not in (None, "auto") and wanted not in _DTYPES.values():
        raise ValueError(f"dtype must be float32, bfloat16 or float16, not {dtype!r}")
    if unknown := set(hub_options) - hub.OPTIONS:
        raise ValueError(f"load_gguf cannot use the option {', '.join(sorted(unknown))}")
    path = find_gguf(source, gguf_file, **hub_options)
    with errors_of(path):
        model = _empty_model(file := open_gguf(path), wanted)
        weights, head = _plan(file, model)
    # The tokenizer comes before the weights, so that its temporary objects do not add to the peak.
    if tokenizer is None:
        tokenizer = gguf_tokenizer(file)
    else:
        if isinstance(tokenizer, str | os.PathLike):
            options = {name: value for name, value in hub_options.items() if name not in ("revision", "subfolder")}
            tokenizer = load_tokenizer(tokenizer, **options)
        with errors_of(path):
            Vocabulary(file).check_tokenizer(tokenizer)
    keep_tokenizer(model.config, tokenizer)
    trim_heap()
    with errors_of(path):
        weights.read()
    trim_heap()
    if head is not None:
        keep_head(model, head)
    if has_block_layers(model) or ROTARY_FACTORS in file.tensors:  # the config does not hold these factors
        guard_methods(model)
    if weights.rounded:
        warnings.warn(
            f"hf_specprefill rounded some {', '.join(sorted(weights.rounded))} tensors of {path.name} to Q8_0, which "
            f"is larger and slower. It has kernels for {', '.join(map(str.upper, BLOCK_FORMATS))}.",
            stacklevel=2,
        )
    return model.eval(), tokenizer


def _empty_model(file: GgufFile, dtype: torch.dtype | None) -> Any:
    """The model without its parameters."""
    if header := json.loads(file.get(HEADER_KEY, "null")):
        hub.check_format(header, FORMAT, VERSION, "it")
        config, dtype = AutoConfig.for_model(**header["config"]), dtype or _DTYPES[header["dtype"]]
        # A config can name kernels on the Hub, which transformers would download and run.
        config._attn_implementation = "eager" if header.get("has_eager_attention") else None
        config._experts_implementation = None
        generation = GenerationConfig.from_dict(header["generation_config"])
    else:
        config, generation = foreign_config(file), generation_config(file, Vocabulary(file))
        if dtype is None:
            dtype = _default_dtype(file)
            is_narrow = dtype == torch.float32 and is_quantised(file.tensors.values())
            config.native_cache_dtype = "float16" if is_narrow else None
    config.name_or_path = os.fspath(file.path.absolute())
    auto: Any = AutoModelForCausalLM if text_config(config) is config else AutoModelForImageTextToText
    with init_empty_weights(include_buffers=False):
        model = auto.from_config(config, dtype=dtype, trust_remote_code=False)
    model.tie_weights()
    model.generation_config = generation
    for name, values in (header["buffers"] if header else {}).items():
        model.get_buffer(name).copy_(torch.tensor(values))
    if not header and ROTARY_FACTORS in file.tensors and config.model_type != "gemma4_text":  # whose config has them
        model.model.rotary_emb.inv_freq /= read_values(file.tensors[ROTARY_FACTORS]).flatten().float()
    return model


def _plan(file: GgufFile, model: PreTrainedModel) -> tuple[WeightReader, CachedHead | None]:
    """What will read the weights, and the file's multi-token head. Every tensor of the file must have a place."""
    config, head = text_config(model.config), None
    weights = WeightReader(Sources(file, config), model.dtype, has_buffers=HEADER_KEY not in file.metadata)
    weights.plan(model)
    n_layers = config.num_hidden_layers
    if n_modules := file.get(f"{file.get('general.architecture')}.nextn_predict_layers", 0):
        try:
            if not count_of_modules(config):
                raise ValueError(f"that of a {config.model_type} model is not supported")
            with init_empty_weights(include_buffers=False):
                head = empty_head(model)
            weights.plan(head, lambda name: f"model.layers.{n_layers}.{_name_in_layer(name)}")
        except ValueError as error:  # the model can do without
            head = None
            warnings.warn(f"hf_specprefill drafts without the head of {file.path.name}: {error}", stacklevel=3)
    # Gemma 4's checkpoints hold key and value projections for the layers that use another layer's keys.
    sharing = range(n_layers - getattr(config, "num_kv_shared_layers", 0), n_layers)
    spare = [rf"blk\.{index}\.attn_(k|v|k_norm)\.weight" for index in sharing]
    spare += [rf"blk\.{n_layers + index}\..*" for index in range(n_modules)] + [r"rope_(freqs|factors_\w+)\.weight"]
    for name in sorted(file.tensors.keys() - weights.used):
        if not re.fullmatch("|".join(spare), name):
            raise ValueError(f"its tensor {name} has no place in a {model.config.model_type} model")
    return weights, head


def _name_in_layer(name: str) -> str:
    """A file has a multi-token head as one more layer, even Nemotron's, which consists of two."""
    return re.sub(r"^(layer\.(mtp_block\.)?|layers\.\d\.)", "", name.replace("layers.1.norm.", "mixture_norm."))


def is_quantised(tensors: Iterable[StoredTensor]) -> bool:
    return any(tensor.kind.name not in PLAIN_TYPES for tensor in tensors)


def _default_dtype(file: GgufFile) -> torch.dtype:
    """fp32, unless much of the model is in 16 bits and would then take twice the memory."""
    narrow = [tensor for tensor in file.tensors.values() if tensor.kind.name in ("F16", "BF16")]
    if sum(tensor.size for tensor in narrow) < 0.02 * sum(tensor.size for tensor in file.tensors.values()):
        return torch.float32
    if file.get("general.architecture").startswith(("gemma", "glm4", "gpt-oss")):  # their activations overflow fp16
        return torch.bfloat16
    return PLAIN_TYPES[max(narrow, key=lambda tensor: tensor.size).kind.name]
