"""What the tests of bitsandbytes and of torchao share."""

import torch
from hypothesis import strategies as st
from parity import assert_drafts_like_stock
from test_kernels import randn
from tiny import tiny_inputs, tiny_model
from transformers import AutoModelForCausalLM

import hf_specprefill as sp
from hf_specprefill.engine.engine import Engine
from hf_specprefill.kernels.cpu.backend import NativeBackend

SHAPE = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 16}
TOKENS = st.integers(1, 14) | st.integers(73, 90)


def linear(rows, columns, dtype):
    layer = torch.nn.Linear(columns, rows, dtype=dtype)
    layer.weight.data, layer.bias.data = randn(rows, columns, dtype=dtype), randn(rows, dtype=dtype)
    return layer


def loaded(folder, config, family="llama", **sizes):
    tiny_model(family, **SHAPE | sizes).save_pretrained(folder)
    return AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, device_map="cpu")


def assert_runs_on_the_kernels(model, monkeypatch):
    formats, multiply = set(), NativeBackend.multiply
    assert Engine(model).is_exact == (model.config.model_type in ("llama", "gemma2"))
    monkeypatch.setattr(
        NativeBackend, "multiply", lambda self, x, matrix: formats.add(bool(matrix.codes)) or multiply(self, x, matrix)
    )
    assert_drafts_like_stock(model, tiny_inputs(8), output_logits=True, return_dict_in_generate=True)
    assert True in formats


def assert_changed_scales_are_read_afresh(model, scales_of):
    reused = []
    for factor in (None, None, 2):
        if factor:
            scales_of(model.model.layers[1].mlp.down_proj.weight).data.mul_(factor)
        (model if reused else sp.enable(model)).generate(**tiny_inputs(40), max_new_tokens=2)
        reused.append(sp.last_stats(model).reused_tokens)
    assert reused == [0, 39, 0]
