"""Compile the Triton kernels for sm_80 and sm_90 with the arguments that their callers give them. Needs no GPU."""

import inspect

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from hf_specprefill.kernels.buffers import Buffers
from hf_specprefill.kernels.layout import Layout, Segment
from hf_specprefill.kernels.reference import AttentionRule, Scoring
from hf_specprefill.kernels.triton.attention import tree_attention
from hf_specprefill.kernels.triton.common import SCORING_HEAD_DIMS
from hf_specprefill.kernels.triton.compaction import move_tokens
from hf_specprefill.kernels.triton.scoring import attention_scores

SHARED_MEMORY = 99 * 1024  # the least that an sm_80 to sm_90 card gives a program
TYPES = {
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.float32: "*fp32",
    torch.int32: "*i32",
    torch.int64: "*i64",
}


def compile_instead(kernel, *args, grid, warmup, **kwargs):
    given = inspect.signature(kernel.fn).bind(*args, **kwargs).arguments
    constants = {name: value for name, value in given.items() if kernel.params[list(given).index(name)].is_constexpr}
    signature = {
        name: "constexpr"
        if name in constants
        else TYPES[value.dtype]
        if torch.is_tensor(value)
        else {int: "i32", float: "fp32"}[type(value)]
        for name, value in given.items()
    }
    # As at run time, aligned tensors allow wide, pipelined loads, which is what takes shared memory.
    aligned = {(i,): [["tt.divisibility", 16]] for i, value in enumerate(given.values()) if torch.is_tensor(value)}
    for capability in (80, 90):
        compiled = triton.compile(ASTSource(kernel, signature, constants, aligned), GPUTarget("cuda", capability, 32))
        assert compiled.asm["cubin"]
        assert compiled.metadata.shared <= SHARED_MEMORY, (kernel.fn.__name__, constants, compiled.metadata.shared)
        print(kernel.fn.__name__, f"sm_{capability}", compiled.metadata.shared)


triton.JITFunction.run = compile_instead
for dtype, size, nodes, extras in [
    (torch.float16, 64, 1, {}),
    (torch.bfloat16, 96, 8, {}),
    (torch.bfloat16, 128, 32, {}),
    (torch.bfloat16, 512, 32, {}),
    (torch.bfloat16, 256, 64, {"window": 100, "softcap": 30.0, "sinks": torch.zeros(8)}),
]:
    query, cache = torch.zeros(nodes, 8, size, dtype=dtype), torch.zeros(2, 4096, size, dtype=dtype)
    rule = AttentionRule(0.1, **extras)
    tree_attention(query, query[:, :2], query[:, :2], [Buffers(cache, cache)], Layout([Segment(9, nodes)]), rule)
    if size in SCORING_HEAD_DIMS:
        attention_scores(query.transpose(0, 1), cache, rule, Scoring([0, 1], across="max" if extras else "sum"))
    move_tokens([cache, cache], [(2, 1)])
