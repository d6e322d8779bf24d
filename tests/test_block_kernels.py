"""Each block format on each native variant, against the gguf package's dequantiser."""

import gguf
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from test_kernels import DTYPES, assert_shared_out_without_a_trace, backend, odd_number_of_threads, randn  # noqa: F401

from hf_specprefill.kernels.blocks import BLOCK_FORMATS
from hf_specprefill.kernels.matrix import Matrix
from hf_specprefill.kernels.operands import operand
from hf_specprefill.kernels.rounding import round_matrix

# ruff: noqa: F811

# The size of a random block's weights, in units of its scale.
TYPICAL_CODES = {"q8_0": 70, "q4_0": 5, "q5_0": 9, "q4_k": 300, "q5_k": 600, "q6_k": 1300}
TYPICAL_CODES |= {"q4_1": 9, "q5_1": 18, "iq4_nl": 70, "iq4_xs": 1300, "mxfp4": 6, "q3_k": 45}


def random_blocks(block_format, rows, columns, spread=1.0):
    """Rows of random bytes as a file has them, with scales that give about this spread, and their values."""
    kind, generator = gguf.GGMLQuantizationType[block_format.name.upper()], np.random.default_rng(rows + columns)
    assert gguf.GGML_QUANT_SIZES[kind] == (block_format.columns, block_format.bytes)
    blocks = generator.integers(256, size=(rows * columns // block_format.columns, block_format.bytes), dtype=np.uint8)
    typical = TYPICAL_CODES[block_format.name]
    scales = generator.normal(0, spread / typical, (len(blocks), len(block_format.scales))).astype("f2")
    blocks[:, [start + byte for start in block_format.scales for byte in (0, 1)]] = scales.view("u1")
    if block_format.name == "mxfp4":
        blocks[:, 0] = round(127 + np.log2(spread / typical)) + blocks[:, 0] % 3
    stored = blocks.reshape(rows, -1)
    return stored, torch.from_numpy(gguf.dequantize(stored, kind))


def packed(block_format, stored, columns, bias=None):
    panels = np.empty(block_format.panel_shape(len(stored), columns), np.uint8)
    block_format.pack(stored, panels)
    assert np.array_equal(block_format.unpack(panels, np.arange(len(stored))), stored)
    return Matrix(torch.from_numpy(panels), block_format.code, len(stored), columns, bias)


def rounded_to_int8(x):
    blocks = x.float().unflatten(-1, (-1, 32))
    largest = blocks.abs().amax(-1, keepdim=True)
    return ((blocks * (torch.tensor(127.0) / largest)).round().double() * largest / 127).flatten(-2)


@pytest.mark.parametrize("name", BLOCK_FORMATS)
@settings(max_examples=12)
@given(DTYPES, st.integers(1, 13) | st.integers(70, 160), st.integers(1, 200), st.integers(1, 5), st.booleans())
def test_a_product_is_that_of_the_dequantised_weights_and_rounded_activations(
    backend, name, dtype, tokens, rows, blocks, biased
):
    block_format = BLOCK_FORMATS[name]
    columns, bias = blocks * block_format.columns, randn(rows, dtype=dtype) if biased else None
    stored, weight = random_blocks(block_format, rows, columns)
    x, matrix = randn(tokens, columns, dtype=dtype), packed(block_format, stored, columns, bias)
    out = backend.multiply(x, matrix)
    exact = rounded_to_int8(x) @ weight.double().T + (bias.double() if biased else 0)
    torch.testing.assert_close(out.double(), exact, rtol=torch.finfo(dtype).eps, atol=1e-5 * exact.abs().max() + 1e-6)
    for part in (slice(0, 1), slice(tokens // 2, tokens)):
        assert torch.equal(backend.multiply(x[part], matrix), out[part])


@pytest.mark.parametrize("name", BLOCK_FORMATS)
@pytest.mark.parametrize("fill", [0x00, 0x77, 0x80, 0x7F, 0xFF])
def test_the_largest_codes_and_activations_overflow_no_integer(backend, name, fill):
    block_format = BLOCK_FORMATS[name]
    stored = np.full((1, 256 // block_format.columns, block_format.bytes), fill, np.uint8)
    for start in block_format.scales:
        stored[..., start : start + 2] = np.float16([0.25]).view("u1")
    if name == "q6_k":
        stored[..., 192:208] = 3
    if name == "mxfp4":
        stored[..., 0] = 126
    stored = stored.reshape(1, -1)
    weight = torch.from_numpy(gguf.dequantize(stored, gguf.GGMLQuantizationType[name.upper()]))
    x = torch.tensor([[127.0], [-127.0]]).expand(2, 256).contiguous()
    torch.testing.assert_close(backend.multiply(x, packed(block_format, stored, 256)), x @ weight.T)


@pytest.mark.parametrize("name", BLOCK_FORMATS)
def test_rows_are_dequantised_exactly(backend, name):
    stored, weight = random_blocks(BLOCK_FORMATS[name], 37, 512)
    matrix, rows = packed(BLOCK_FORMATS[name], stored, 512), [36, 0, 15, 16, 9, 9, 27]
    assert torch.equal(backend.dequantise(matrix, rows), weight[rows])
    with pytest.raises(ValueError, match="out of range"):
        backend.dequantise(matrix, [37])


@pytest.mark.parametrize("name", ["q4_0", "q6_k"])
def test_no_bit_depends_on_how_a_product_is_shared_out(backend, name):
    stored, _ = random_blocks(BLOCK_FORMATS[name], 203, 1280)
    assert_shared_out_without_a_trace(backend, packed(BLOCK_FORMATS[name], stored, 1280))


def test_a_token_that_is_not_finite_or_is_zero_affects_only_itself(backend):
    stored, _ = random_blocks(BLOCK_FORMATS["q4_0"], 20, 64)
    x, matrix = randn(4, 64, dtype=torch.float32), packed(BLOCK_FORMATS["q4_0"], stored, 64)
    x[0, 5], x[1, 40], x[2] = torch.nan, -torch.inf, 0
    out = backend.multiply(x, matrix)
    assert out[:2].isnan().all()
    assert not out[2].any()
    assert out[3].equal(backend.multiply(x[3:], matrix)[0])


@pytest.mark.parametrize("name", ["q4_0", "q8_0"])
@settings(max_examples=8)
@given(DTYPES, st.integers(1, 70), st.integers(4, 9))
def test_rounding_is_no_worse_than_llama_cpps(backend, name, dtype, rows, blocks):
    block_format, kind = BLOCK_FORMATS[name], gguf.GGMLQuantizationType[name.upper()]
    weight = randn(rows, 32 * blocks, dtype=dtype)
    weight[0, :32] = 0
    panels = round_matrix(weight, block_format, backend).numpy()
    values = weight.float().numpy()
    ours, theirs = (
        gguf.dequantize(stored, kind)
        for stored in (block_format.unpack(panels, np.arange(rows)), gguf.quantize(values, kind))
    )
    errors = [(np.abs(values) * (rounded - values) ** 2).sum() for rounded in (ours, theirs)]
    assert errors[0] <= errors[1] * (1.05 if name == "q8_0" else 1)
    assert not ours[0, :32].any()


def test_panels_of_another_size_are_refused(backend):
    x, out = operand(torch.ones(1, 64)), operand(torch.ones(1, 17))
    panels = torch.zeros(BLOCK_FORMATS["q4_0"].panel_shape(17, 64), dtype=torch.uint8)
    for name, data, message in (
        ("q8_0", panels, "wrong shape"),
        ("q4_0", panels[:1], "wrong shape"),
        ("q4_k", panels, "inside a block"),
    ):
        with pytest.raises(ValueError, match=message):
            backend.module.linear(
                x=x, out=out, matrix=Matrix(data, BLOCK_FORMATS[name].code, 17, 64).operand(), n_threads=1
            )
