"""llama.cpp as a peer: the same weights, token ids and threads, and otherwise its own defaults.

It is driven through its C interface. The bindings' `Llama` class would slow it down, by keeping the logits of every
prompt token when it drafts.
"""

from __future__ import annotations

import ctypes
import logging
import tempfile
import weakref
from collections.abc import Collection, Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..checks import require
from ..compat.gguf_files import open_gguf
from ..drafters.suffix import common_prefix
from ..kernels.matrix import has_block_layers
from ..models.layers import RECURRENT_TYPES, layer_types
from ..quantisation.gguf_loader import is_quantised
from ..quantisation.gguf_names import HEADER_KEY
from ..quantisation.gguf_writer import llama_cpp_obstacle, write_gguf

LOOKUPS = {"llama.cpp": 0, "llama.cpp-lookup": 10, "llama.cpp-lookup2": 2}
"""Drafted tokens by set-up: the bindings' default is 10, and they recommend 2 for a CPU."""
Q4_LOOKUPS = {name.replace("llama.cpp", "llama.cpp-q4_0"): drafts for name, drafts in LOOKUPS.items()}
"""The same on the weights as llama.cpp's own quantiser rounds them to Q4_0, which is lossy."""
PEERS = LOOKUPS | Q4_LOOKUPS

_BATCH = 512


def is_available(model: Any) -> bool:
    is_recurrent = layer_types(model.config) & RECURRENT_TYPES  # llama.cpp cannot take back such a layer's tokens
    return find_spec("llama_cpp") is not None and obstacle(model) is None and not is_recurrent


def obstacle(model: Any) -> str | None:
    if model.device.type != "cpu" or getattr(model, "is_quantized", False):
        return "the model must be on the CPU, and not quantised by another library"
    is_llama_cpps = (path := _own_file(model)) is not None and HEADER_KEY not in open_gguf(path).metadata
    return None if is_llama_cpps else llama_cpp_obstacle(model)


def _own_file(model: Any) -> Path | None:
    """The GGUF file that a model was loaded from, unless it was a 16-bit one and the model has since been quantised."""
    if not (path := Path(model.config.name_or_path)).is_file():
        return None
    return path if not has_block_layers(model) or is_quantised(open_gguf(path).tensors.values()) else None


class LlamaCpp:
    """On a CPU, its flash attention makes a prefill faster and the passes after it slower."""

    def __init__(self, model: Any, window: int, *, flash: bool = False, in_q4: bool = False) -> None:
        api = self._api = require("llama_cpp", "llama-cpp")
        if reason := obstacle(model):
            raise ValueError(f"llama.cpp cannot be timed on this model: {reason}")
        self._lookup = require("llama_cpp.llama_speculative", "llama-cpp").LlamaPromptLookupDecoding
        logging.getLogger("llama-cpp-python").setLevel(logging.CRITICAL)
        api.llama_backend_init()
        folder = tempfile.TemporaryDirectory()
        if (path := _own_file(model)) is None:
            write_gguf(model, path := Path(folder.name) / "model.gguf", matrices=torch.float16)
        if in_q4:
            path = _in_q4(api, path, Path(folder.name) / "q4_0.gguf")
        placement, options = api.llama_model_default_params(), api.llama_context_default_params()
        placement.n_gpu_layers = 0
        options.n_ctx = window + max(LOOKUPS.values()) + 1
        options.flash_attn_type = int(flash)
        options.n_threads = options.n_threads_batch = torch.get_num_threads()
        loaded = api.llama_model_load_from_file(bytes(path), placement)
        self._context = loaded and api.llama_init_from_model(loaded, options)
        self._batch = api.llama_batch_init(_BATCH, 0, 1)
        weakref.finalize(self, _free, api, self._batch, self._context, loaded, folder)
        if not self._context:
            raise ValueError("llama.cpp could not load the converted model")
        self._vocab_size = model.config.get_text_config().vocab_size
        self.tokens: list[int] = []
        self._check(model, 0.6 if in_q4 else 0.2)

    def _check(self, model: Any, tolerance: float) -> None:
        tokens = [token % self._vocab_size for token in range(100, 108)]
        with torch.no_grad():
            expected = model(torch.tensor([tokens])).logits[0, -1].float()
        self.feed(tokens)
        error = torch.from_numpy(self.logits(-1)) - expected
        self.rewind(0)
        if not error.norm() < tolerance * expected.norm():
            raise ValueError("llama.cpp computes other logits than this model, so its times would mean nothing")

    def feed(self, tokens: Sequence[int], *, every_logit: bool = False) -> None:
        batch = self._batch
        for start in range(0, len(tokens), _BATCH):
            part = tokens[start : start + _BATCH]
            batch.n_tokens = len(part)
            for i, token in enumerate(part):
                batch.token[i], batch.pos[i], batch.n_seq_id[i], batch.seq_id[i][0] = token, len(self.tokens) + i, 1, 0
                batch.logits[i] = every_logit or start + i == len(tokens) - 1
            if code := self._api.llama_decode(self._context, batch):
                raise RuntimeError(f"llama_decode failed with code {code}")
            self.tokens += part

    def logits(self, place: int) -> np.ndarray:
        """llama.cpp's own buffer for a token of the last batch."""
        return np.ctypeslib.as_array(self._api.llama_get_logits_ith(self._context, place), (self._vocab_size,))

    def rewind(self, length: int) -> None:
        if not self._api.llama_memory_seq_rm(self._api.llama_get_memory(self._context), 0, length, -1):
            raise ValueError("llama.cpp cannot take back the tokens of a model with recurrent layers")
        del self.tokens[length:]

    def hold(self, tokens: Sequence[int]) -> None:
        """Make the cache hold these tokens, reading only those that it lacks."""
        self.rewind(common_prefix(self.tokens, tokens))
        self.feed(tokens[len(self.tokens) :])

    def generate(
        self, prompt: Sequence[int], lookup: int, ends: Collection[int], options: dict[str, Any], seed: int
    ) -> Iterator[list[int]]:
        """The new tokens of each pass. The cache holds a start of `prompt`, and `options` are transformers'."""
        api, text, draft = self._api, list(prompt), list[int]()
        shortest, longest = (len(prompt) + options.get(f"{bound}_new_tokens", 0) for bound in ("min", "max"))
        sampler, propose = self._sampler(options, seed), self._lookup(num_pred_tokens=lookup)
        try:
            self.feed(text[len(self.tokens) :])
            while True:
                before = len(text)
                for place, drafted in enumerate([*draft, None], -len(draft) - 1):
                    if len(text) < shortest:
                        self.logits(place)[list(ends)] = -np.inf
                    text.append(api.llama_sampler_sample(sampler, self._context, place))
                    if text[-1] != drafted or text[-1] in ends:
                        break
                yield text[before:]
                if text[-1] in ends or len(text) >= longest:
                    return
                draft = propose(np.array(text, np.intc)).tolist()[: longest - len(text) - 1] if lookup else []
                self.rewind(len(text) - 1)
                self.feed([text[-1], *draft], every_logit=True)
        finally:
            api.llama_sampler_free(sampler)

    def _sampler(self, options: dict[str, Any], seed: int) -> Any:
        api = self._api
        if not options["do_sample"]:
            return api.llama_sampler_init_greedy()
        chain = api.llama_sampler_chain_init(api.llama_sampler_chain_default_params())
        for link in (
            api.llama_sampler_init_top_k(options["top_k"]),
            api.llama_sampler_init_temp(options["temperature"]),
            api.llama_sampler_init_top_p(options["top_p"], 1),
            api.llama_sampler_init_dist(seed),
        ):
            api.llama_sampler_chain_add(chain, link)
        return chain


def _in_q4(api: Any, source: Path, destination: Path) -> Path:
    options = api.llama_model_quantize_default_params()
    options.ftype = api.LLAMA_FTYPE_MOSTLY_Q4_0
    if api.llama_model_quantize(bytes(source), bytes(destination), ctypes.byref(options)):
        raise ValueError("llama.cpp could not round this model to Q4_0; is it already quantised?")
    return destination


def _free(api: Any, batch: Any, context: Any, model: Any, folder: tempfile.TemporaryDirectory[str]) -> None:
    api.llama_batch_free(batch)
    if context:
        api.llama_free(context)
    if model:
        api.llama_model_free(model)
    folder.cleanup()
