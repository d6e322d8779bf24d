"""On a CPU with AVX512-BF16, bitsandbytes repacks a layer in its first forward. Here it does so on any CPU."""

import sys

import bitsandbytes as bnb
import pytest
import torch
from other_quantisers import loaded
from parity import stock
from tiny import tiny_inputs
from trained import train
from transformers import BitsAndBytesConfig

import hf_specprefill as sp
from hf_specprefill.compat.quantisers import dequantised, is_repacked
from hf_specprefill.engine.cache.state import SequenceState
from hf_specprefill.engine.engine import Engine
from hf_specprefill.training.spec_tokens import SpecTokenReader

OPTIONS = {**tiny_inputs(20), "max_new_tokens": 10}


def fused_product(x, weight, out=None, state=None):
    """Stands in for the kernel that needs those instructions. Like it, it has no gradients."""
    return x.detach() @ dequantised(weight).to(x.dtype).T


@pytest.fixture(params=[False, True], ids=["plain scales", "nested scales"])
def load(request, tmp_path, monkeypatch):
    monkeypatch.setattr(bnb.nn.modules, "has_avx512bf16", lambda: True)
    monkeypatch.setattr(bnb.functional, "gemv_4bit", fused_product)
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_use_double_quant=request.param)
    return lambda family="llama": loaded(tmp_path / "model", config, family, intermediate_size=128)


def repacked(model):
    """Whether each quantised layer is repacked, as a set."""
    return {is_repacked(one.weight.quant_state) for one in model.modules() if isinstance(one, bnb.nn.Linear4bit)}


@torch.no_grad()
def repack(model):
    model(**tiny_inputs(2))
    assert repacked(model) == {True}


def test_repacked_weights_are_dequantised_as_before(load):
    weight = (model := load()).model.layers[0].mlp.up_proj.weight
    before = dequantised(weight)
    repack(model)
    torch.testing.assert_close(dequantised(weight), before, rtol=2**-8, atol=0)  # the scales are now in bf16


@pytest.mark.filterwarnings("ignore:hf_specprefill is using stock")
def test_a_repack_by_a_fallback_between_two_calls(load):
    (model := sp.enable(load())).generate(**OPTIONS)
    assert repacked(model) == {False}
    model.generate(**OPTIONS, num_beams=2)
    assert repacked(model) == {True}
    assert model.generate(**OPTIONS).equal(stock(model, **OPTIONS))
    assert (sp.last_stats(model).fallback, sp.last_stats(model).reused_tokens) == (None, 0)


@pytest.mark.parametrize("family", ["llama", "olmo2"], ids=["one native call", "the model's own forward"])
def test_a_repack_by_a_logits_processor_leaves_the_call_as_it_was(load, family):
    options = {**OPTIONS, "return_dict_in_generate": True, "output_logits": True}
    expected = (model := sp.enable(load(family), None)).generate(**options)
    output = model.generate(
        **options, logits_processor=[lambda ids, scores: (ids.shape[1] == 23 and repack(model)) or scores]
    )
    assert (sp.last_stats(model).fallback, repacked(model)) == (None, {True})
    torch.testing.assert_close(output.logits, expected.logits, atol=2e-4, rtol=1e-4)
    assert model.generate(**OPTIONS).equal(stock(model, **OPTIONS))
    assert sp.last_stats(model).reused_tokens == 0


def test_a_pass_is_right_at_every_line_of_a_repack_by_another_thread(load):
    engine, logits = Engine(model := load()), []
    expected, layer = engine.extend(SequenceState(), [5, 6]).logits, model.model.layers[0].mlp.up_proj

    def interrupt(frame, event, argument):
        if frame.f_code is bnb.functional._convert_weight_packed_for_cpu.__code__:
            logits.append(engine.extend(SequenceState(), [5, 6]).logits)
            return interrupt
        return None

    tracer = sys.gettrace()
    sys.settrace(interrupt)
    try:
        layer(torch.ones(1, layer.in_features))
    finally:
        sys.settrace(tracer)
    assert engine.is_exact
    assert len(logits) > 20
    torch.testing.assert_close(logits, [expected] * len(logits), atol=2e-4, rtol=1e-4)


def test_training_repacks_nothing(load, tmp_path):
    drafter = train(model := load(), "owl", tmp_path / "head")
    assert repacked(model) == {False}
    expected = stock(model, **OPTIONS)
    assert sp.enable(model, drafter).generate(**OPTIONS, tree_size=8).equal(expected)
    assert sp.last_stats(model).drafted > 0


def test_gradients_pass_through_repacked_layers(load):
    def gradient():
        embedding = torch.linspace(-1, 1, 64).requires_grad_()
        SpecTokenReader(model).states([1, 2, 3, 4], 2, embedding).sin().sum().backward()
        return embedding.grad

    model = load()
    expected = gradient()
    repack(model)
    assert (gradient() - expected).norm() < 0.1 * expected.norm()
