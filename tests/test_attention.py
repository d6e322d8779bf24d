"""The native attention against the torch reference, and the independence of a token from the rest of its pass."""

import math
from contextlib import contextmanager
from dataclasses import replace

import gguf
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from test_kernels import (  # noqa: F401
    DTYPES,
    assert_close,
    backend,
    multiplies_bf16_pairs,
    odd_number_of_threads,
    path_to,
    randn,
    trees,
)

from hf_specprefill.kernels.buffers import Buffers, QuantisedBuffers, quantised_size
from hf_specprefill.kernels.cpu import backend as native
from hf_specprefill.kernels.layout import Layout, Segment
from hf_specprefill.kernels.reference import AttentionRule, TorchBackend

# ruff: noqa: F811

HEAD_COUNTS = st.sampled_from([(1, 1), (4, 4), (6, 2), (26, 1)])
HEAD_DIMS = st.sampled_from([2, 12, 64, 80, 128])
# The kernels cut the keys at the multiples of 256 and of 1,024.
NEAR_A_CUT = st.builds(int.__sub__, st.sampled_from([256, 1024, 2048]), st.integers(-2, 12))


def segments_of(rows):
    return [
        Segment(past, shape) if isinstance(shape, int) else Segment(past, len(shape), shape) for past, shape in rows
    ]


def random_inputs(segments, head_counts, size, dtype):
    """The queries, keys and values of a pass, and the cached keys and values of all its segments."""
    (heads, kv_heads), count = head_counts, sum(segment.count for segment in segments)
    inputs = [randn(count, n, size, dtype=dtype, seed=seed) for seed, n in enumerate((heads, kv_heads, kv_heads))]
    capacity = max(segment.past + segment.count for segment in segments)
    return inputs, [randn(len(segments), kv_heads, capacity, size, dtype=dtype, seed=seed) for seed in (3, 4)]


def attend(backend, inputs, cache, segments, rule):
    return backend.attend(*inputs, [*map(Buffers, *cache)][: len(segments)], Layout(segments), rule)


def exactly(inputs, cache, segments, rule):
    return attend(TorchBackend(), [x.double() for x in inputs], [x.double() for x in cache], segments, rule)


def rounds_weights(backend, dtype):
    return dtype == torch.bfloat16 and (multiplies_bf16_pairs(backend) or backend.name == "cpu-wide")


def assert_attends(out, inputs, cache, segments, rule, rounds_weights):
    expected = exactly(inputs, cache, segments, rule)
    if not rounds_weights:
        return assert_close(out, expected)
    # Rounding moves each weight by at most 2^-8 of itself, and the output by that share of the values' mean size.
    # Another test holds these kernels to the bound of the others, with weights that need no rounding.
    sizes = exactly([*inputs[:2], inputs[2].abs()], [cache[0], cache[1].abs()], segments, rule)
    assert ((out - expected).abs() <= 2**-8 * (sizes + 2 * expected.abs())).all()


@contextmanager
def threads(count):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(native, "n_threads", lambda: count)
        yield


@given(
    DTYPES,
    HEAD_COUNTS,
    HEAD_DIMS,
    st.lists(
        st.tuples(st.integers(0, 210) | st.integers(380, 810) | NEAR_A_CUT, trees() | st.integers(1, 40)),
        min_size=1,
        max_size=3,
    ),
    st.none() | st.integers(1, 120),
    st.sampled_from([None, 2.0]),
    st.booleans(),
)
def test_attention(backend, dtype, head_counts, size, rows, window, softcap, sinks):
    segments = segments_of(rows)
    rule = AttentionRule(size**-0.5, window, softcap, randn(head_counts[0], dtype=dtype) if sinks else None)
    inputs, cache = random_inputs(segments, head_counts, size, dtype)
    ours, theirs = [x.clone() for x in cache], [x.double() for x in cache]

    out = attend(backend, inputs, ours, segments, rule)
    exactly(inputs, theirs, segments, rule)
    assert all(torch.equal(a.double(), b) for a, b in zip(ours, theirs, strict=True))
    assert_attends(out, inputs, cache, segments, rule, rounds_weights(backend, dtype))

    first = segments[0]
    path = path_to(first.parents or range(-1, first.count), first.count - 1)
    assert attend(backend, [x[path] for x in inputs], cache, [Segment(first.past, len(path))], rule).equal(out[path])


@given(
    HEAD_COUNTS,
    HEAD_DIMS,
    st.lists(st.tuples(st.integers(0, 810) | NEAR_A_CUT, trees() | st.integers(1, 40)), min_size=1, max_size=3),
    st.none() | st.integers(1, 120),
    st.booleans(),
)
def test_bf16_attention_with_weights_that_are_powers_of_two(backend, head_counts, size, rows, window, sinks):
    segments = segments_of(rows)
    rule = AttentionRule(math.log(2), window, None, randn(head_counts[0], dtype=torch.float32) if sinks else None)
    inputs, cache = random_inputs(segments, head_counts, size, torch.bfloat16)
    for x in (*inputs[:2], cache[0]):
        x.mul_(0.6).round_()
    assert_close(attend(backend, inputs, cache, segments, rule), exactly(inputs, cache, segments, rule))


def test_bf16_attention_is_as_accurate_as_that_of_torch(backend):
    segments, rule = [Segment(1100, 8)], AttentionRule(0.25)
    inputs, cache = random_inputs(segments, (8, 2), 64, torch.bfloat16)
    ours, stock = (attend(one, inputs, cache, segments, rule) for one in (backend, TorchBackend()))
    expected = exactly(inputs, cache, segments, rule)
    assert (ours - expected).norm() <= 1.05 * (stock - expected).norm()


@given(
    DTYPES,
    HEAD_COUNTS,
    st.sampled_from([12, 64]),
    NEAR_A_CUT,
    trees(most=40),
    st.sampled_from([(None, False), (3, False), (300, False), (1024, True), (5, True)]),
    st.sampled_from([1, 2, 5]),
)
def test_every_node_has_the_bits_of_a_lone_token_on_one_thread(
    backend, dtype, head_counts, size, past, parents, window, n_threads
):
    rule = AttentionRule(size**-0.5, window[0], None, randn(head_counts[0], dtype=dtype), window[1])
    segments = segments_of([(past, parents)])
    inputs, cache = random_inputs(segments, head_counts, size, dtype)
    with threads(n_threads):
        out = attend(backend, inputs, cache, segments, rule)
    for node in range(len(parents)):
        path = path_to(parents, node)
        for buffer, new in zip(cache, inputs[1:], strict=True):
            buffer[0, :, past : past + len(path)] = new[path].transpose(0, 1)
        with threads(1):
            alone = attend(backend, [x[[node]] for x in inputs], cache, [Segment(past + len(path) - 1, 1)], rule)
        assert alone[0].equal(out[node])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("window", [None, 333])
def test_a_prefill_has_the_same_bits_in_any_chunks(backend, dtype, window):
    rule, whole = AttentionRule(0.2, window), [Segment(0, 1200)]
    inputs, cache = random_inputs(whole, (3, 1), 32, dtype)
    expected, past = attend(backend, inputs, cache, whole, rule), 0
    for buffer in cache:
        buffer.fill_(torch.nan)
    for count, n_threads in zip((1, 254, 2, 9, 700, 57, 1, 1, 30, 145), (1, 2, 3, 4, 5) * 2, strict=True):
        with threads(n_threads):
            out = attend(backend, [x[past : past + count] for x in inputs], cache, [Segment(past, count)], rule)
        assert out.equal(expected[past : past + count])
        past += count
        for buffer in cache if window else ():  # as in a cache that came from transformers
            buffer[:, :, : max(0, past + 1 - window)] = torch.nan


def in_8_bits(keys, values):
    """Buffers that torch has filled with these keys and values [kv_heads, tokens, head_dim]."""
    size = keys.shape[-1]
    empty = (torch.empty(*keys.shape[:2], quantised_size(size), dtype=torch.uint8) for _ in range(2))
    buffers = QuantisedBuffers(*empty, size, size, keys.dtype)
    buffers.write(0, keys, values)
    return buffers


def test_the_8_bit_format_is_q8_0_of_gguf():
    keys = randn(2, 5, 64, dtype=torch.float32)
    keys[0, 0] = 0
    buffers = in_8_bits(keys, keys)
    expected = gguf.quantize(keys.numpy(), gguf.GGMLQuantizationType.Q8_0)
    assert (buffers.keys.numpy() == expected).all()
    assert (buffers.read(0, 5)[0].numpy() == gguf.dequantize(expected, gguf.GGMLQuantizationType.Q8_0)).all()


@given(DTYPES, HEAD_COUNTS, HEAD_DIMS, st.integers(0, 210) | NEAR_A_CUT, trees(), st.none() | st.integers(1, 120))
def test_attention_over_8_bits(backend, dtype, head_counts, size, past, parents, window):
    """The first segment is quantised, and the second is not."""
    segments, rule = segments_of([(past, parents), (3, 2)]), AttentionRule(size**-0.5, window)
    inputs, (keys, values) = random_inputs(segments, head_counts, size, dtype)
    ours, theirs, lone = ([in_8_bits(keys[0], values[0]), Buffers(keys[1], values[1])] for _ in range(3))

    out = backend.attend(*inputs, ours, Layout(segments), rule)
    TorchBackend().attend(*inputs, theirs, Layout(segments), rule)
    assert ours[0].keys.equal(theirs[0].keys)
    assert ours[0].values.equal(theirs[0].values)
    assert out[-2:].equal(attend(backend, [x[-2:] for x in inputs], [keys[1:], values[1:]], segments[1:], rule))

    # The kernels that multiply pairs round what they read to bf16, and the others keep it in fp32.
    rounds = rounds_weights(backend, dtype)
    held = replace(theirs[0], dtype=dtype if rounds else torch.float32).read(0, past + len(parents))
    own = [inputs[0][:-2], *(x[:, past:].transpose(0, 1) for x in held)]
    assert_attends(out[:-2], own, [x[None] for x in held], segments[:1], rule, rounds)

    path = path_to(parents, len(parents) - 1)
    with threads(1):
        alone = backend.attend(*(x[path] for x in inputs), lone[:1], Layout([Segment(past, len(path))]), rule)
    assert alone.equal(out[path])
    backend.move(ours[:1], [(past + node, past + depth) for depth, node in enumerate(path) if node != depth])
    assert ours[0].keys[:, : past + len(path)].equal(lone[0].keys[:, : past + len(path)])
