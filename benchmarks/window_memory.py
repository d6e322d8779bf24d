"""The memory of a long text's state with Gemma-3-1B's layers, key heads and windows. The rest of the model is tiny.

python benchmarks/window_memory.py [LENGTH]
"""

import ctypes
import sys

import psutil
import torch
from transformers import AutoModelForCausalLM, Gemma3TextConfig

import hf_specprefill as sp
from hf_specprefill.integration.install import attachment_of

STATE = {"num_hidden_layers": 26, "num_key_value_heads": 1, "head_dim": 256, "sliding_window": 512}
TINY = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 1}


def resident_bytes() -> int:
    ctypes.CDLL(None).malloc_trim(0)
    return psutil.Process().memory_info().rss


length = int(sys.argv[1]) if len(sys.argv) > 1 else 32_768
model = sp.enable(
    AutoModelForCausalLM.from_config(Gemma3TextConfig(**STATE, **TINY), dtype=torch.bfloat16).eval(), None
)
model.generate(torch.randint(3, 256, (1, 600)), max_new_tokens=2)
sp.clear_cache(model)
before = resident_bytes()
model.generate(torch.randint(3, 256, (1, length)), max_new_tokens=2)
held, whole = attachment_of(model).prefixes.nbytes, length * 26 * 2 * 256 * 2
print(f"The process grew by {(resident_bytes() - before) / 1e6:.0f} MB, and the cache counts {held / 1e6:.0f} MB.")
print(f"All keys and values would take {whole / 1e6:.0f} MB.")
