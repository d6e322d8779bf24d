"""Models and caches that are not as they were loaded, or that change during a call."""

import copy
import pickle

import pytest
import torch
from parity import Scripted, assert_drafts_like_stock, ours, stock
from tiny import tiny_inputs, tiny_model
from torch import nn
from transformers import DynamicCache

import hf_specprefill as sp
from hf_specprefill.compat.versions import CACHE
from hf_specprefill.engine.engine import Engine
from hf_specprefill.engine.runners.view import View
from hf_specprefill.training.spec_tokens import SpecTokenReader

pytestmark = pytest.mark.filterwarnings("ignore:hf_specprefill is using stock")

OPTIONS = {**tiny_inputs(20), "max_new_tokens": 10}
LOGITS = {"return_dict_in_generate": True, "output_logits": True}


def outcome(generate):
    try:
        return generate().tolist()
    except (RuntimeError, ValueError, IndexError) as error:
        return type(error)


@pytest.mark.parametrize(
    ("dtype", "other"),
    [
        (torch.float32, {"dtype": torch.bfloat16}),
        (torch.bfloat16, {"dtype": torch.float32}),
        (torch.bfloat16, {"dtype": torch.float16}),
        (torch.float32, {"num_key_value_heads": 1}),
        (torch.float32, {"head_dim": 8}),
        (torch.float32, {"num_hidden_layers": 1}),
        (torch.float32, {"num_hidden_layers": 3}),
        (torch.float32, {"model_type": "mistral", "sliding_window": 5}),
    ],
    ids=str,
)
@pytest.mark.parametrize("kernels", [True, False])
def test_another_models_cache_is_left_to_stock(dtype, other, kernels):
    model, owner = tiny_model(dtype=dtype), tiny_model(**other)
    with torch.no_grad():
        cache = owner(OPTIONS["input_ids"][:, :-4], **{CACHE: DynamicCache(config=owner.config)})[CACHE]
    expected = outcome(lambda: stock(model, **OPTIONS, **{CACHE: copy.deepcopy(cache)}))
    assert outcome(lambda: sp.enable(model, kernels=kernels).generate(**OPTIONS, **{CACHE: cache})) == expected
    assert "cache" in sp.last_stats(model).fallback


def replace_data(model):
    for parameter in model.parameters():
        parameter.data = parameter.data * 0.95


def replace_parameters(model):
    for module in model.modules():
        if type(module) is nn.Linear:
            module.weight = nn.Parameter(module.weight * 0.95)


@pytest.mark.parametrize("move", [nn.Module.share_memory, replace_data, replace_parameters])
@pytest.mark.parametrize("family", ["llama", "olmo"], ids=["one native call", "native linear layers"])
def test_weights_that_move_between_two_passes(family, move):
    def generate(function, model):
        # The matrices are large enough that their memory goes back to the system when it is freed.
        return function(model, **OPTIONS, **LOGITS, logits_processor=[lambda ids, scores: (move(model), scores)[1]])

    model = tiny_model(family, intermediate_size=4000, initializer_range=0.05)
    expected = generate(stock, copy.deepcopy(model))
    torch.testing.assert_close(generate(ours, sp.enable(model, None)).logits, expected.logits, atol=1e-4, rtol=1e-4)
    assert sp.last_stats(model).backend.startswith("cpu-")


@pytest.mark.parametrize("use", ["generate", "scorer", "training"])
def test_a_wrapped_forward_keeps_its_gradients(model, tokenizer, use):
    mlp = model.model.layers[0].mlp
    inner = mlp.forward
    mlp.forward = lambda x: inner(x)
    if use == "generate":
        assert_drafts_like_stock(model, tiny_inputs(9), **LOGITS)
    elif use == "scorer":
        sp.load_compressor(tokenizer, scorer=model, method="specprefill", keep=0.5).compress(
            "A fox. A dog. " * 9, "Who?"
        )
    else:
        SpecTokenReader(model).states([1, 2, 3], 2, torch.ones(48))
    assert [name for name, module in model.named_modules() if "forward" in vars(module)] == ["model.layers.0.mlp"]
    model(OPTIONS["input_ids"], labels=OPTIONS["input_ids"]).loss.backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


def test_a_view_refuses_to_change_a_module_of_the_model(model):
    with pytest.raises(ValueError, match="belongs to the model"):
        View(model, None).replace_forward(model.model.norm, print)


def set_in_last_layer(path, value):
    owner, _, name = path.rpartition(".")
    return lambda model: setattr(model.model.layers[-1].get_submodule(owner), name, value)


@pytest.mark.parametrize(
    ("change", "is_one_call"),
    [
        (set_in_last_layer("mlp.act_fn", nn.GELU()), False),
        (set_in_last_layer("mlp", nn.Identity()), False),
        (set_in_last_layer("mlp.up_proj", nn.Sequential(nn.Linear(48, 72), nn.Tanh())), False),
        (set_in_last_layer("input_layernorm", nn.LayerNorm(48)), False),
        (set_in_last_layer("post_attention_layernorm", nn.Linear(48, 48)), False),
        (set_in_last_layer("mlp.up_proj", nn.Linear(48, 72)), True),
        (set_in_last_layer("mlp", tiny_model(intermediate_size=20).model.layers[0].mlp), True),
        (set_in_last_layer("self_attn.scaling", 0.05), True),
        (set_in_last_layer("post_attention_layernorm.variance_epsilon", 50.0), True),
        (lambda model: setattr(model.config, "num_hidden_layers", 2), False),
        (lambda model: setattr(model.model.embed_tokens, "max_norm", 1e3), True),
    ],
)
def test_a_layer_that_differs_from_the_others(change, is_one_call):
    change(model := tiny_model(num_hidden_layers=3))
    assert Engine(model).is_exact == is_one_call
    assert_drafts_like_stock(model, tiny_inputs(9), **LOGITS)


def test_a_repeated_layer_falls_back(model):
    model.model.layers[1] = model.model.layers[0]
    assert outcome(lambda: sp.enable(model).generate(**OPTIONS)) == outcome(lambda: stock(model, **OPTIONS))
    assert sp.last_stats(model).fallback is not None


@pytest.mark.parametrize("kernels", [True, False])
@pytest.mark.parametrize("projection", ["k_proj", "v_proj"])
def test_a_rejected_draft_that_overflows_spoils_nothing(kernels, projection):
    model, poison = tiny_model(dtype=torch.float16), 298
    with torch.no_grad():  # only this token, which is never chosen, overflows
        table = model.model.embed_tokens.weight
        table[:, 0], table[poison], table[poison, 0] = 0, 0, 1
        getattr(model.model.layers[0].self_attn, projection).weight[:, 0] = 20000
        model.lm_head.weight[poison] = 0
    plain = sp.enable(model, None, kernels=kernels, prefix_cache=0).generate(**OPTIONS)
    assert poison not in plain
    assert model.generate(**OPTIONS, draft_text=[*plain[0, :23].tolist(), poison], tree_size=8).equal(plain)
    assert sp.last_stats(model).drafted > sp.last_stats(model).accepted


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_generates_for_itself(model, clone):
    expected = stock(model, **OPTIONS)
    sp.enable(model, Scripted(expected, 20))
    assert clone(model).generate(**OPTIONS).equal(expected)  # nothing holds the copy while it generates
    twin = clone(model)
    twin.generation_config = type(model.generation_config)(max_new_tokens=3)
    assert twin.generate(OPTIONS["input_ids"], tree_size=4).equal(expected[:, :23])
    assert sp.last_stats(twin).drafted > 0
    assert sp.last_stats(model) is None
    sp.disable(twin)
    assert model.generate(**OPTIONS, tree_size=4).equal(expected)
    assert sp.last_stats(model).accepted > 0


@pytest.mark.parametrize("family", ["gpt2", "bloom"])
def test_a_draft_model_in_training_mode_draws_nothing(model, family):
    draft = tiny_model(family, hidden_dropout=0.5).train()
    options = {**OPTIONS, "do_sample": True}
    expected = stock(model, **options)
    assert ours(sp.enable(model, sp.ModelDrafter(draft)), **options, tree_size=4).equal(expected)
    assert sp.last_stats(model).by_drafter["model"].drafted > 0
    assert all(module.training for module in draft.modules())


@pytest.mark.parametrize("change", [nn.Module.share_memory, replace_data])
@pytest.mark.parametrize("kernels", ["portable", "torch"])
def test_a_scorer_that_changes_between_two_questions(model, tokenizer, monkeypatch, change, kernels):
    monkeypatch.setenv("HF_SPECPREFILL_KERNELS", kernels)
    first, fresh = (sp.load_compressor(tokenizer, scorer=model, method="specprefill").scorer for _ in range(2))

    def scores(reader):
        with reader.read(list(range(5, 45)), None) as reading:
            assert reading.engine is not None
            return reading.score([7, 8], 1, None)[0]

    with torch.inference_mode():
        before = scores(first)
    read = first.tokens_read
    torch.testing.assert_close(scores(first), before)
    assert first.tokens_read == read
    change(model)
    torch.testing.assert_close(scores(first), scores(fresh))
    assert first.tokens_read == 2 * read
