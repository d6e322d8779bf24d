"""Count the binaries that Triton would compile for passes of many sizes, by its own keys. It needs no GPU."""

import json
from collections import defaultdict

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend
from triton.runtime.jit import create_function_from_signature

from hf_specprefill.kernels.buffers import Buffers
from hf_specprefill.kernels.layout import Layout, Segment
from hf_specprefill.kernels.reference import AttentionRule, Scoring
from hf_specprefill.kernels.triton.attention import tree_attention
from hf_specprefill.kernels.triton.compaction import move_tokens
from hf_specprefill.kernels.triton.scoring import attention_scores

BACKEND, keys = make_backend(GPUTarget("cuda", 90, 32)), defaultdict(set)


def note_instead(kernel, *args, grid, warmup, **kwargs):
    _, specialisation, _ = create_function_from_signature(kernel.signature, kernel.params, BACKEND)(*args, **kwargs)
    keys[kernel.fn.__name__].add(str(specialisation))


triton.JITFunction.run = note_instead
rule = AttentionRule(0.1)
for nodes, capacity in [(1, 256), (2, 301), (7, 1024), (16, 5000), (17, 4096), (33, 777), (64, 9000), (128, 2048)]:
    query, cache = torch.zeros(nodes, 8, 64, dtype=torch.bfloat16), torch.zeros(2, capacity, 64, dtype=torch.bfloat16)
    tree_attention(query, query[:, :2], query[:, :2], [Buffers(cache, cache)], Layout([Segment(9, nodes)]), rule)
    attention_scores(query.transpose(0, 1), cache, rule, Scoring([0, 1], span=slice(nodes, None), pooling=nodes))
    move_tokens([cache, cache], [(node + 2, node + 1) for node in range(nodes)])
print(json.dumps({name: len(found) for name, found in keys.items()}))
