"""`enable`, `disable`, `load_drafter` and `last_stats`, as the design describes them."""

import copy
import gc
import inspect
import pickle
import subprocess
import sys
import weakref

import pytest
import torch
from parity import Scripted, assert_drafts_like_stock, ours, snapshot, stock
from tiny import TEXT, tiny_inputs, tiny_model
from transformers import AutoModelForCausalLM, pipeline

import hf_specprefill as sp

INPUTS = {**tiny_inputs(8), "max_new_tokens": 16}


def test_importing_loads_nothing_heavy():
    code = (
        "import sys, hf_specprefill, hf_specprefill.cli.main; assert not {'torch', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_every_public_name_exists():
    assert all(getattr(sp, name) for name in sp.__all__)
    assert not hasattr(sp, "missing")


def test_enable_changes_one_instance(model):
    other = tiny_model()
    assert sp.enable(model) is model
    assert sp.last_stats(model) is None
    other.generate(**INPUTS)
    assert sp.last_stats(other) is None
    assert "assistant_model" in inspect.signature(model.generate).parameters


@pytest.mark.parametrize("error", [None, RuntimeError, KeyboardInterrupt])
def test_the_model_is_left_as_it_was(model, error):
    expected, before = stock(model, **INPUTS), snapshot(model)

    def interrupt(module, *_):
        if error and countdown.pop() == 0:
            raise error

    countdown = [0, 1, 2]
    hook = model.model.layers[1].mlp.register_forward_hook(interrupt)
    sp.enable(model)
    if error:
        with pytest.raises(error):
            model.generate(**INPUTS)
    hook.remove()
    assert stock(model, **INPUTS).equal(expected)
    assert model.generate(**INPUTS).equal(expected)
    assert sp.last_stats(model).fallback is None
    sp.disable(sp.disable(model))
    assert snapshot(model) == before
    assert sp.last_stats(model) is None


def test_load_drafter_changes_no_default(model):
    expected = stock(model, **INPUTS)
    drafter = sp.load_drafter(model, Scripted(expected, 8))
    assert model.generate(**INPUTS).equal(expected)
    assert sp.last_stats(model).backend == "stock"
    assert model.generate(**INPUTS, assistant_model=drafter, tree_size=8).equal(expected)
    assert sp.last_stats(model).accepted > 0
    assert sp.last_stats(model).backend.startswith("cpu")


def test_per_call_arguments_beat_the_defaults(model):
    expected = stock(model, **INPUTS)
    sp.enable(model, Scripted(expected, 8, right=1))
    for given, accepted in ((None, 12), (False, 0), (Scripted(expected, 8, right=0), 0)):
        assert model.generate(**INPUTS, assistant_model=given, tree_size=5).equal(expected)
        assert (sp.last_stats(model).accepted, sp.last_stats(model).fallback) == (accepted, None)
    sp.enable(model, None, kernels=False).generate(**INPUTS)
    assert (sp.last_stats(model).drafted, sp.last_stats(model).backend) == (0, "torch")


def test_statistics_add_up(model):
    assert_drafts_like_stock(model, tiny_inputs(8), max_new_tokens=30)
    stats = sp.last_stats(model)
    assert (stats.prompt_tokens, stats.prefilled_tokens, stats.new_tokens) == (8, 8, 30)
    assert stats.target_passes + stats.accepted == 30
    assert stats.by_drafter == {"scripted": sp.DraftCounts(stats.drafted, stats.accepted)}
    assert set(stats.seconds) == {"prefill", "draft", "verify", "choose", "total"}
    assert stats.compression is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tree_size": 0}, "tree_size must be an integer from 1"),
        ({"tree_size": 2.5}, "tree_size must be an integer"),
        ({"tree_size": 10**6}, "tree_size must be an integer from 1 to 1,024"),
        ({"assistant_model": "auto"}, "must be a drafter, a model or False, not str"),
        ({"assistant_model": True}, "must be a drafter, a model or False, not bool"),
        ({"assistant_model": tiny_model(), "tree_size": 4}, "wrap the assistant in ModelDrafter"),
        ({"draft_text": 3}, "draft_text must be a string"),
        ({"draft_text": "there is no tokenizer"}, "draft_text needs the tokenizer"),
        ({"draft_text": "x" * 9_000_000}, "at most 1,000,000 tokens"),
        ({"question": "Why?"}, "needs a prompt compressor"),
        ({"prompt_compressor": "yes"}, "must come from load_compressor"),
        ({"no_such_option": 1}, "not used by the model.*no_such_option"),
    ],
    ids=lambda value: "+".join(value) if isinstance(value, dict) else "",
)
def test_bad_arguments(model, options, message):
    with pytest.raises(ValueError, match=message):
        sp.enable(model).generate(**INPUTS, **options)


def test_bad_set_ups(model, tmp_path):
    for attempt in (
        lambda: sp.enable("gpt2"),
        lambda: sp.enable(model, drafter=tiny_model()),
        lambda: sp.enable(model, kernels="yes"),
        lambda: sp.enable(model, compressor=object()),
        lambda: sp.load_drafter(model, memory=-1),
        lambda: sp.load_drafter(model, memroy=1),
        lambda: sp.SuffixDrafter(memory="1"),
        lambda: sp.HybridDrafter(),
        lambda: sp.ModelDrafter("gpt2"),
    ):
        with pytest.raises(ValueError, match=r"\w"):
            attempt()
    with pytest.raises(FileNotFoundError, match="holds no drafter"):
        sp.load_drafter(model, tmp_path)
    assert "generate" not in vars(model)


@pytest.mark.parametrize("bound", [False, True])
def test_a_model_that_is_not_enabled_says_what_to_call(model, bound):
    drafter = sp.load_drafter(tiny_model()) if bound else sp.SuffixDrafter()
    with pytest.raises(ValueError, match=r"call hf_specprefill\.enable\(model\)"):
        model.generate(**INPUTS, assistant_model=drafter)


def test_draft_text_as_a_string(model, tokenizer):
    # Only tokens that survive decoding can come back from text.
    words = tokenizer.encode(TEXT)
    forced = {"prefix_allowed_tokens_fn": lambda row, ids: [words[len(ids) - 8]], "tokenizer": tokenizer}
    output = sp.enable(model, None).generate(**INPUTS, **forced, draft_text=TEXT)
    assert output[0, 8:].tolist() == words[:16]
    assert sp.last_stats(model).by_drafter["draft_text"].accepted >= 8


@pytest.mark.parametrize("how", ["enabled", "argument", "unbound argument"])
def test_pipelines(model_folder, how):
    plain = pipeline("text-generation", model_folder, max_new_tokens=24)
    torch.manual_seed(0)
    expected = plain(TEXT)
    model, options = AutoModelForCausalLM.from_pretrained(model_folder), {}
    if how == "argument":
        options["assistant_model"] = sp.load_drafter(model)
    elif how == "enabled":
        sp.enable(model)
    else:
        sp.enable(model, None)
        options["assistant_model"] = sp.SuffixDrafter()
    fast = pipeline("text-generation", model, tokenizer=plain.tokenizer, max_new_tokens=24, **options)
    for _ in range(2):
        torch.manual_seed(0)
        assert fast(TEXT) == expected
    assert sp.last_stats(model).accepted > 0


@pytest.mark.parametrize("sampled", [False, True])
def test_a_drafter_that_is_loaded_inside_the_first_call_drafts_from_the_second(model, sampled):
    options = {**INPUTS, "do_sample": sampled}
    expected = stock(model, **options)
    with pytest.warns(UserWarning, match="on a line of its own"):
        torch.manual_seed(0)
        assert model.generate(**options, assistant_model=sp.load_drafter(model)).equal(expected)
    assert (sp.last_stats(model).new_tokens, sp.last_stats(model).backend) == (16, "stock")
    assert ours(model, **options, assistant_model=sp.load_drafter(model, Scripted(expected, 8)), tree_size=8).equal(
        expected
    )
    assert sp.last_stats(model).accepted > 0


def test_deleting_the_model_frees_its_weights():
    model = sp.enable(tiny_model())
    drafter = sp.load_drafter(model)
    gc.collect()
    gc.disable()
    try:
        model.generate(**INPUTS, assistant_model=drafter)
        assert sp.last_stats(model).backend.startswith("cpu-")
        weights = [weakref.ref(parameter) for parameter in model.parameters()]
        del model
        assert not any(weight() is not None for weight in weights)
    finally:
        gc.enable()


def test_generate_outlives_the_last_name_of_its_model(model):
    generate = sp.enable(tiny_model()).generate
    for reused in (0, 7):
        assert generate(**INPUTS).equal(stock(model, **INPUTS))
        stats = generate.attachment.last_stats()
        assert (stats.fallback, stats.reused_tokens) == (None, reused)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_enabled_and_independent(model_folder, clone):
    model = sp.enable(AutoModelForCausalLM.from_pretrained(model_folder))
    original = model.generate(**INPUTS)
    other = clone(model)
    other.lm_head.weight.data.neg_()
    assert ours(other, **INPUTS, tree_size=4).equal(stock(other, **INPUTS))
    assert sp.last_stats(other).drafted > 0
    assert model.generate(**INPUTS).equal(original)
    assert not other.generate(**INPUTS).equal(original)


def test_a_generate_that_was_already_set_is_kept(model):
    model.generate = custom = lambda **_: "custom"
    with pytest.warns(UserWarning, match="custom generate"):
        assert sp.enable(model).generate(**INPUTS) == "custom"
    assert sp.disable(model).generate is custom
