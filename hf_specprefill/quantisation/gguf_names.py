"""How a GGUF file names and orders the parameters of the families that llama.cpp and this package both run."""

from __future__ import annotations

from typing import Any

import gguf
import numpy as np
from transformers import PreTrainedModel

ARCHITECTURES = {"llama": "llama", "mistral": "llama", "qwen2": "qwen2", "qwen3": "qwen3"}
"""GGUF's name for each model type that `save_gguf` writes in llama.cpp's form."""
OTHER_ARCHITECTURE = "transformers"
"""Any other model is saved under transformers' own names, which only this package reads back."""

FORMAT, VERSION = "hf_specprefill.gguf", 1
HEADER_KEY = "hf_specprefill.header"
"""The key under which a file that we wrote holds JSON with its format and the model's configs."""
TILED = "_tiled"
"""Under transformers' own names, this follows the name of a matrix whose columns have llama.cpp's order of heads."""
ROTARY_FACTORS = "rope_freqs.weight"
"""The tensor by which llama.cpp divides the rotary frequencies."""

# Here llama.cpp rotates neighbouring dimensions together, and transformers those that are half a head apart.
_PAIRS_NEIGHBOURS = ("arcee", "granite", "granitehybrid", "granitemoe", "llama", "mistral3", "smollm3")


def name_table(architecture: str, n_layers: int) -> gguf.TensorNameMap:
    kind = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    return gguf.TensorNameMap(kind, n_layers)


def file_names(model: PreTrainedModel, architecture: str) -> dict[str, str]:
    """The name in the file of each of the model's parameters. Tied parameters appear once."""
    names = [name for name, _ in model.named_parameters()]
    if architecture == OTHER_ARCHITECTURE:
        return dict(zip(names, names, strict=True))
    known = name_table(architecture, model.config.num_hidden_layers)
    return {name: known.get_name(name, (".weight", ".bias")) or name for name in names}


def file_order(name: str, rows: int, config: Any, architecture: str) -> np.ndarray:
    """Which of a parameter's rows the file has at each place."""
    order = np.arange(rows)
    if architecture not in _PAIRS_NEIGHBOURS or name.split(".")[-2] not in ("q_proj", "k_proj"):
        return order
    return order.reshape(-1, 2, head_dim(config) // 2).swapaxes(1, 2).flatten()


def head_dim(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
