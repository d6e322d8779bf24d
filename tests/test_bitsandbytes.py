"""The kernels read the 4-bit codes of bitsandbytes in place."""

import bitsandbytes as bnb
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from other_quantisers import TOKENS, assert_changed_scales_are_read_afresh, assert_runs_on_the_kernels, linear, loaded
from test_kernels import DTYPES, backend, odd_number_of_threads, randn  # noqa: F401
from transformers import BitsAndBytesConfig

from hf_specprefill.compat.quantisers import dequantised
from hf_specprefill.kernels import dispatch
from hf_specprefill.kernels.matrix import Matrix

# ruff: noqa: F811


@pytest.fixture(autouse=True)
def bitsandbytes_keeps_its_layout(monkeypatch):
    """With AVX512-BF16 it would rewrite its weights for a kernel of its own, and ours would not run."""
    monkeypatch.setattr(bnb.nn.modules, "has_avx512bf16", lambda: False)


@settings(max_examples=20)
@given(DTYPES, TOKENS, st.integers(1, 200), st.integers(1, 40), st.sampled_from(["nf4", "fp4"]), st.booleans())
def test_4_bit_codes_give_the_bits_of_the_dequantised_matrix(backend, dtype, tokens, rows, runs, kind, nested):
    rows += rows * runs % 2  # so that the last group is whole, as bitsandbytes' own CPU code needs
    dense, x = linear(rows, 32 * runs, dtype), randn(tokens, 32 * runs, dtype=dtype)
    layer = bnb.nn.Linear4bit(32 * runs, rows, quant_type=kind, compress_statistics=nested)
    layer.weight = bnb.nn.Params4bit(dense.weight.data, quant_type=kind, compress_statistics=nested).to("cpu")
    layer.bias, state = dense.bias, layer.weight.quant_state
    scales = state.absmax
    if nested:
        scales = state.state2.code[scales.long()] * state.state2.absmax.repeat_interleave(256)[: len(scales)]
        scales = scales + state.offset
    codes = torch.cat([layer.weight.data >> 4, layer.weight.data & 15], 1).long().view(-1, state.blocksize)
    weight = (state.code[codes] * scales[:, None]).view(rows, -1).to(dtype)
    torch.testing.assert_close(weight, dequantised(layer.weight).view(rows, -1), rtol=0.01, atol=1e-4)
    assert backend.multiply(x, Matrix.of(layer)).equal(backend.linear(x, weight, dense.bias))


def nf4(**options):
    return BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", **options)


@pytest.mark.parametrize("family", ["llama", "gemma2", "olmo2"])
@pytest.mark.parametrize("nested", [False, True])
def test_a_loaded_model_runs_on_the_kernels(tmp_path, monkeypatch, family, nested):
    assert_runs_on_the_kernels(loaded(tmp_path, nf4(bnb_4bit_use_double_quant=nested), family), monkeypatch)


def test_changed_scales_are_read_afresh(tmp_path):
    assert_changed_scales_are_read_afresh(loaded(tmp_path, nf4()), lambda weight: weight.quant_state.absmax)


def test_codes_that_the_library_reads_otherwise_stay_with_the_library(tmp_path, monkeypatch):
    model, dequantise = loaded(tmp_path, nf4()), bnb.functional.dequantize_4bit
    monkeypatch.setattr(dispatch.cpu_backend(), "_verified_codes", {})
    monkeypatch.setattr(bnb.functional, "dequantize_4bit", lambda *args, **options: -dequantise(*args, **options))
    assert dispatch.cpu_backend().linear_forward(model.model.layers[0].mlp.up_proj) is None
