"""FP8 and compressed-tensors checkpoints, which are accelerated unless their scheme lets tokens meet."""

from types import MethodType, SimpleNamespace

import pytest
import torch
from parity import assert_drafts_like_stock, assert_falls_back
from test_recent_families import recent
from tiny import tiny_inputs, tiny_model
from torch import nn
from transformers.integrations import finegrained_fp8

import hf_specprefill as sp


def in_fp8(x, dim):
    scale = x.abs().amax(dim, keepdim=True) / 448
    return (x / scale).to(torch.float8_e4m3fn).float() * scale


def linears(model):
    return [(name, module) for name, module in model.named_modules() if name.endswith("_proj")]


def assert_accelerated_with_reuse(model):
    text = assert_drafts_like_stock(model, tiny_inputs(20), max_new_tokens=8)
    model.generate(text, max_new_tokens=2, assistant_model=False)
    assert sp.last_stats(model).reused_tokens > 20


@recent
@pytest.mark.filterwarnings("error:hf_specprefill")
def test_transformers_fp8_layers(monkeypatch):
    """Their product needs a GPU, so torch stands in for it."""
    product = lambda x, weight, scale, *_, **__: in_fp8(x, -1) @ (weight.float() * scale).T  # noqa: E731
    monkeypatch.setattr(finegrained_fp8, "fp8_linear", product)
    model = tiny_model()
    for name, old in linears(model):
        new = finegrained_fp8.FP8Linear(old.in_features, old.out_features)
        new.weight = nn.Parameter((64 * old.weight).to(torch.float8_e4m3fn), requires_grad=False)
        new.weight_scale_inv.data.fill_(1 / 64)
        model.set_submodule(name, new)
    model.quantization_method = "fp8"
    assert_accelerated_with_reuse(model.eval())


def compressed(strategy):
    """A model as compressed-tensors leaves it: with a scheme and a `forward` on each layer, and a hook to unpack."""

    def forward(self, x):
        return nn.Linear.forward(self, x if strategy is None else in_fp8(x, -1 if strategy == "token" else (0, 1, 2)))

    def ct_decompress_hook(root, arguments):
        assert root is model
        for _, module in linears(root):
            module.weight = nn.Parameter(-module.weight)
        handle.remove()

    model = tiny_model()
    forward = type(forward)(
        forward.__code__, {**globals(), "__name__": "compressed_tensors.forward"}, closure=forward.__closure__
    )
    activations = strategy and SimpleNamespace(dynamic=True, strategy=strategy)
    for _, module in linears(model):
        module.quantization_scheme = SimpleNamespace(input_activations=activations, output_activations=None)
        module.forward = MethodType(forward, module)
    model.quantization_method, handle = "compressed-tensors", model.register_forward_pre_hook(ct_decompress_hook)
    return model


@pytest.mark.filterwarnings("error:hf_specprefill")
@pytest.mark.parametrize("strategy", [None, "token"])
def test_compressed_tensors_for_weights_or_single_tokens(strategy):
    model = sp.enable(compressed(strategy))
    assert not model._forward_pre_hooks
    assert_accelerated_with_reuse(model)


def test_compressed_tensors_for_whole_passes_or_for_keys():
    assert_falls_back(compressed("tensor"), "by the others in its pass", **tiny_inputs(8))
    model = compressed(None)
    model.model.layers[0].self_attn.quantization_scheme = model.model.layers[0].mlp.up_proj.quantization_scheme
    assert_falls_back(model, "quantises keys", **tiny_inputs(8))
