"""A model type that nobody has listed is probed, and whatever falls back says so and gets the native linear layers."""

import warnings

import pytest
import torch
from parity import assert_drafts_like_stock, assert_falls_back, snapshot, stock
from tiny import VOCAB, tiny_inputs, tiny_model
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM, MistralConfig, MistralForCausalLM

import hf_specprefill as sp
from hf_specprefill.compat.versions import CACHE
from hf_specprefill.engine import engine
from hf_specprefill.kernels.cpu.backend import NativeBackend

pytestmark = pytest.mark.filterwarnings("ignore:hf_specprefill is using stock")

LOGITS = {"return_dict_in_generate": True, "output_logits": True}
SHAPE = {"hidden_size": 48, "intermediate_size": 72, "num_hidden_layers": 2, "num_attention_heads": 4}


def future(classes=(LlamaConfig, LlamaForCausalLM), dtype=torch.float32, **settings):
    config = type("FutureConfig", (classes[0],), {"model_type": "future"})
    torch.manual_seed(0)
    settings = {"num_key_value_heads": 2, "initializer_range": 0.15, "eos_token_id": None, **SHAPE, **settings}
    return classes[1](config(vocab_size=VOCAB, **settings)).to(dtype).eval()


class Mixing(nn.Module):
    """An MLP that is also given a little of the tokens that are packed before each token."""

    def __init__(self, mlp, share):
        super().__init__()
        self.mlp, self.share = mlp, share

    def forward(self, x):
        return self.mlp(x + self.share * (x.cumsum(1) - x))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_known_parts_are_probed_once_and_accelerated(monkeypatch, dtype):
    model, probes, probe = future(dtype=dtype), [], engine.probe
    monkeypatch.setattr(engine, "probe", lambda *given: probes.append(1) or probe(*given))
    calls = []
    model.model.layers[0].register_forward_hook(lambda *_: calls.append(1))
    before, generator = snapshot(model), torch.get_rng_state()
    sp.enable(model)
    assert (snapshot(model)[1:], calls) == (before[1:], [])
    assert torch.equal(torch.get_rng_state(), generator)
    for _ in range(2):
        model.generate(**tiny_inputs(9, 4), max_new_tokens=4)
        assert (sp.last_stats(model).fallback, len(probes)) == (None, 1)


def test_an_unlisted_type_gives_stocks_tokens():
    assert_drafts_like_stock(future(), tiny_inputs(9, 4), **LOGITS)


@pytest.mark.parametrize(("dtype", "share"), [(torch.float32, 1e-4), (torch.bfloat16, 0.01)])
def test_a_small_leak_between_tokens_is_found_once(monkeypatch, dtype, share):
    model, probes, probe = future(dtype=dtype), [], engine.probe
    monkeypatch.setattr(engine, "probe", lambda *given: probes.append(1) or probe(*given))
    model.model.layers[1].mlp = Mixing(model.model.layers[1].mlp, share)
    assert_falls_back(model, "tokens meet outside", **tiny_inputs(9), max_new_tokens=2)
    assert len(probes) == 1
    model.model.layers[1].mlp = model.model.layers[1].mlp.mlp
    model.generate(**tiny_inputs(9), max_new_tokens=2)
    assert sp.last_stats(model).fallback is None


def test_a_long_window_is_crossed():
    model = future((MistralConfig, MistralForCausalLM), sliding_window=40)
    assert_drafts_like_stock(model, tiny_inputs(50), **LOGITS)
    # Llama's cache drops what lies outside a window that its mask knows nothing of. A short text would not show that.
    assert_falls_back(future(sliding_window=4096), "stock's logits", **tiny_inputs(9))


def test_a_rotary_threshold_is_crossed():
    class Switching(nn.Module):
        def __init__(self, rotary):
            super().__init__()
            self.rotary = rotary

        def forward(self, x, position_ids):
            return self.rotary(x, position_ids * (1 + (position_ids.max() >= 512)))

    rotary = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512, "rope_theta": 1e4}
    model = future(rope_parameters=rotary)
    assert_drafts_like_stock(model, tiny_inputs(9), **LOGITS)
    model.model.rotary_emb = Switching(model.model.rotary_emb)
    assert_falls_back(model, "stock's logits", **tiny_inputs(9))


def test_a_layer_that_goes_by_the_length_of_the_cache_falls_back():
    model = future()

    class Counting(type(model.model.layers[0])):
        def forward(self, x, *args, **kwargs):
            is_late = kwargs.get(CACHE) is not None and kwargs[CACHE].get_seq_length() > 1000
            return super().forward(x * (1 + is_late), *args, **kwargs)

    model.model.layers[1].__class__ = Counting
    assert_falls_back(model, "length of the cache", **tiny_inputs(9))


@pytest.mark.parametrize("setting", [{"local_span": 512}, {"horizon": 4096}, {"layer_windows": [0, 64]}])
def test_a_setting_that_may_be_a_length_falls_back(setting):
    assert_falls_back(future(**setting), f"{next(iter(setting))} is not understood", **tiny_inputs(9))


def test_enable_warns_at_once_and_once():
    model = tiny_model("bloom")
    with pytest.warns(UserWarning, match=r"using stock generate: the model type 'bloom' [^\n]*$"):
        sp.enable(model)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "hf_specprefill")
        model.generate(**tiny_inputs(5), max_new_tokens=2)
        sp.enable(tiny_model())


def test_an_option_that_the_model_brings_is_not_blamed_on_the_caller(model):
    model.generation_config.num_beams = 2
    with pytest.warns(UserWarning, match="num_beams=2 in the model's generation config"):
        sp.enable(model)


@pytest.mark.parametrize(("dtype", "kernels"), [(torch.bfloat16, True), (torch.bfloat16, False), (torch.float32, True)])
def test_a_fallback_in_16_bits_gets_the_native_linear_layers(monkeypatch, dtype, kernels):
    model, options = tiny_model("bloom", dtype=dtype), {**tiny_inputs(9), "max_new_tokens": 1, **LOGITS}
    sp.enable(model, kernels=kernels)
    calls, multiply = [], NativeBackend.multiply
    monkeypatch.setattr(NativeBackend, "multiply", lambda *given: calls.append(1) or multiply(*given))
    logits = model.generate(**options).logits
    assert len(calls) == (9 if kernels and dtype != torch.float32 else 0)  # four in a layer, and the output layer
    torch.testing.assert_close(logits, stock(model, **options).logits, atol=0.15, rtol=0)
    assert len(calls) in (0, 9)  # stock generation is left alone afterwards
