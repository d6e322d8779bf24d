"""The prefills and passes of `bench sweep`, against ik_llama.cpp on the same GGUF file.

Usage: ik_llama.py FILE.gguf [REPEATS]

It needs ik-llama-cpp-python 0.1.5. That library has the same symbols as llama.cpp's, so it gets a process of its own.
"""

import ctypes
import sys

import numpy as np
import torch
from ik_llama_cpp import _ctypes_api as api
from ik_llama_cpp._lib_loader import load_shared_library

import hf_specprefill as sp
from hf_specprefill.evaluation.sweep import render, sweep

CONTEXTS, SIZES, BATCH = (256, 2048), (1, 4), 512


class IkLlama:
    def __init__(self, path, *, repack):
        placement, options = api.llama_model_default_params(), api.llama_context_default_params()
        placement.n_gpu_layers, placement.repack_tensors, placement.use_mmap = 0, repack, not repack
        options.n_ctx, options.n_batch = max(CONTEXTS) + BATCH, BATCH
        options.n_threads = options.n_threads_batch = torch.get_num_threads()
        self.context = api.llama_init_from_model(api.llama_model_load_from_file(path.encode(), placement), options)
        self.batch, self.length = api.llama_batch_init(BATCH, 0, 1), 0
        self.remove = load_shared_library().llama_kv_cache_seq_rm
        self.remove.argtypes = [ctypes.c_void_p, *3 * [ctypes.c_int32]]

    def feed(self, tokens, n_logits):
        batch = self.batch
        batch.n_tokens = len(tokens)
        for i, token in enumerate(tokens):
            batch.token[i], batch.pos[i], batch.n_seq_id[i], batch.seq_id[i][0] = token, self.length + i, 1, 0
            batch.logits[i] = i >= len(tokens) - n_logits
        if code := api.llama_decode(self.context, batch):
            raise RuntimeError(f"llama_decode failed with code {code}")

    def prefill(self, tokens):
        api.llama_kv_cache_clear(self.context)
        self.length = 0
        while part := tokens[self.length : self.length + BATCH]:
            self.feed(part, 1)
            self.length += len(part)

    def step(self, tokens):
        self.feed(tokens, len(tokens))
        self.remove(self.context, 0, self.length, -1)

    def check(self, model):
        self.prefill(tokens := list(range(100, 108)))
        expected = model(torch.tensor([tokens])).logits[0, -1].detach()
        pointer = ctypes.cast(api.llama_get_logits_ith(self.context, -1), ctypes.POINTER(ctypes.c_float))
        logits = torch.tensor(np.ctypeslib.as_array(pointer, expected.shape))
        if not torch.dist(logits, expected) < 0.2 * expected.norm():
            raise ValueError("ik_llama.cpp computes other logits than this model, so its times would mean nothing")


def main(path, repeats="3"):
    api.llama_backend_init()
    model, _ = sp.load_gguf(path)
    peers = {"ik_llama.cpp": IkLlama(path, repack=False), "ik_llama.cpp, repacked": IkLlama(path, repack=True)}
    for peer in peers.values():
        peer.check(model)
    *_, report = sweep(model, [], CONTEXTS, SIZES, int(repeats), peers)
    print(render(report))


if __name__ == "__main__":
    main(*sys.argv[1:])
