"""The kernels read torchao's weight-only codes in place, and its quantised activations fall back.

Once torchao is installed, every import of transformers' models loads it. So it is no part of the test extra, and
`.ci/run` installs it for this file alone.
"""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from other_quantisers import (
    SHAPE,
    TOKENS,
    assert_changed_scales_are_read_afresh,
    assert_runs_on_the_kernels,
    linear,
    loaded,
)
from parity import assert_falls_back, stock
from test_kernels import DTYPES, backend, odd_number_of_threads, randn  # noqa: F401
from tiny import tiny_inputs, tiny_model
from transformers import TorchAoConfig

import hf_specprefill as sp
from hf_specprefill.kernels.matrix import Matrix

# ruff: noqa: F811

ao = pytest.importorskip("torchao.quantization")

WEIGHT_ONLY = {
    "int8 by row": ao.Int8WeightOnlyConfig(set_inductor_config=False),
    "int8 by tensor": ao.Int8WeightOnlyConfig(granularity=ao.PerTensor(), set_inductor_config=False),
    "int4 by group": ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32), ao.MappingType.ASYMMETRIC),
    "int6 by row": ao.IntxWeightOnlyConfig(torch.int6, ao.PerAxis(0)),
}


@pytest.mark.parametrize("name", WEIGHT_ONLY)
@settings(max_examples=5)
@given(DTYPES, TOKENS, st.integers(1, 70), st.integers(1, 40))
def test_byte_codes_give_the_product_of_the_dequantised_matrix(backend, name, dtype, tokens, rows, runs):
    layer, x = linear(rows, 32 * runs, dtype), randn(tokens, 32 * runs, dtype=dtype)
    ao.quantize_(layer, WEIGHT_ONLY[name])
    out = backend.multiply(x, matrix := Matrix.of(layer))
    expected = x.double() @ layer.weight.dequantize().double().T + layer.bias.double()
    assert (out - expected).norm() <= max(2 * torch.finfo(dtype).eps, 1e-5) * expected.norm()
    assert backend.multiply(x[-1:], matrix).equal(out[-1:])


def test_too_few_scales_are_refused(backend):
    ao.quantize_(layer := linear(8, 64, torch.float32), WEIGHT_ONLY["int8 by row"])
    layer.weight.scale, layer.weight.zero_point = layer.weight.scale[:4], None
    with pytest.raises(ValueError, match="scales has the wrong shape"):
        backend.multiply(torch.ones(1, 64), Matrix.of(layer))


@pytest.mark.parametrize("family", ["llama", "gemma2", "olmo2"])
def test_a_loaded_model_runs_on_the_kernels(tmp_path, monkeypatch, family):
    config = TorchAoConfig(copy.deepcopy(WEIGHT_ONLY["int8 by row"]))
    assert_runs_on_the_kernels(loaded(tmp_path, config, family), monkeypatch)


def test_a_quantised_embedding_is_accepted():
    model, options = tiny_model(**SHAPE), {**tiny_inputs(8), "max_new_tokens": 6}
    layers = torch.nn.Linear, torch.nn.Embedding
    ao.quantize_(model, WEIGHT_ONLY["int4 by group"], filter_fn=lambda module, _: isinstance(module, layers))
    assert sp.enable(model).generate(**options).equal(stock(model, **options))
    assert sp.last_stats(model).fallback is None


def test_changed_scales_are_read_afresh(tmp_path):
    model = loaded(tmp_path, TorchAoConfig(WEIGHT_ONLY["int8 by row"]))
    assert_changed_scales_are_read_afresh(model, lambda weight: weight.scale)


@pytest.mark.parametrize("how", ["quantize_", "from_pretrained"])
def test_quantised_activations_fall_back_however_the_model_was_made(tmp_path, how):
    config = ao.Int8DynamicActivationInt8WeightConfig(granularity=ao.PerTensor(), set_inductor_config=False)
    if how == "quantize_":
        ao.quantize_(model := tiny_model(**SHAPE), config)
    else:
        model = loaded(tmp_path, TorchAoConfig(config))
    assert_falls_back(model, "torchao", **tiny_inputs(8))
