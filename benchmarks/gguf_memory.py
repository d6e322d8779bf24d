"""The peak memory of `load_gguf` and an answer, against what cannot be avoided. It needs Linux.

Usage: gguf_memory.py FILE.gguf TEXT [PROMPT_TOKENS]
"""

import re
import sys
from pathlib import Path

from transformers import LlamaForCausalLM  # noqa: F401  (most of the imports' memory is loaded with the first model)

import hf_specprefill as sp
from hf_specprefill.textfiles import read_text

NEW_TOKENS = 32


def peak():
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def main(path, text, length="512"):
    enable, load_gguf = sp.enable, sp.load_gguf
    imports = peak()
    model, tokenizer = load_gguf(path)
    loaded = peak()
    ids = tokenizer(read_text(text)[: 8 * int(length)], return_tensors="pt")["input_ids"][:, : int(length)]
    total = enable(model).generate(ids, max_new_tokens=NEW_TOKENS, min_new_tokens=NEW_TOKENS).shape[1]
    config, file = model.config, Path(path).stat().st_size
    cache = total * 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * 2
    sizes = {"file": file, "cache": cache, "imports": imports, "peak after loading": loaded, "peak": peak()}
    print(", ".join(f"{name} {size / 1e6:,.0f} MB" for name, size in sizes.items()))
    print(f"The peak is {peak() / (file + cache + imports):.3f} times the file, the cache and the imports.")


if __name__ == "__main__":
    main(*sys.argv[1:])
