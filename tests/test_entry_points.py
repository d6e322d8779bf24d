"""Other ways into drafting: a `custom_generate` repository, and LangChain's pipeline."""

import functools
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
from langchain_huggingface import HuggingFacePipeline
from parity import Recorder, stock
from tiny import TEXT, tiny_inputs
from trained import dlite
from transformers import AutoModelForCausalLM, pipeline

import hf_specprefill as sp
from hf_specprefill.evaluation.accuracy.baselines import PassageBM25

REPOSITORY = Path(__file__).parents[1] / "model_cards/custom-generate"
CUSTOM = {"custom_generate": str(REPOSITORY), "trust_remote_code": True}
OPTIONS = {**tiny_inputs(7), "max_new_tokens": 40}


def test_custom_generate_drafts_and_streams_on_every_call(model, tmp_path):
    expected, streamer = stock(model, **OPTIONS), Recorder()
    assert model.generate(**OPTIONS, **CUSTOM, streamer=streamer).equal(expected)
    assert streamer.puts[1:] == expected[0, 7:, None].tolist()
    assert sp.last_stats(model).drafted > 0
    dlite().save_pretrained(tmp_path / "head")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "hf_specprefill")
        assert model.generate(**OPTIONS, **CUSTOM).equal(expected)
        assert sp.last_stats(model).accepted > 25  # it remembers the first call
        assert model.generate(**OPTIONS, **CUSTOM, drafter=str(tmp_path / "head"), tree_size=16).equal(expected)
    assert sp.last_stats(model).by_drafter["dlite"].accepted > 0
    assert model.generate(**OPTIONS).equal(expected)
    assert sp.last_stats(model).backend == "stock"


def test_custom_generate_in_a_models_own_repository(model, tmp_path):
    model.save_pretrained(tmp_path / "model")
    shutil.copytree(REPOSITORY / "custom_generate", tmp_path / "model/custom_generate")
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "model", trust_remote_code=True)
    for _ in range(2):
        assert loaded.generate(**OPTIONS).equal(stock(model, **OPTIONS))
    assert sp.last_stats(loaded).accepted > 25


WRAPPER = """
from hf_specprefill.integration.hub_entry import generate as accelerated

def generate(model, *args, **kwargs):
    return accelerated(model, *args, **{**kwargs, "repetition_penalty": 1.5})
"""
WRAPPED = ["a function", "a partial", "wraps", "stock", "the model's repository", "another repository"]


@pytest.mark.parametrize("is_enabled", [False, True])
@pytest.mark.parametrize("wrapped", WRAPPED)
def test_a_wrapper_around_custom_generate_drafts_and_does_not_recurse(model, tokenizer, tmp_path, wrapped, is_enabled):
    model.save_pretrained(folder := tmp_path / "model")
    shutil.copytree(REPOSITORY / "custom_generate", folder / "custom_generate")
    if wrapped.endswith("repository"):
        (folder / "custom_generate/generate.py").write_text(WRAPPER)
    loaded, options = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True), {}
    if wrapped == "stock":
        loaded, options = AutoModelForCausalLM.from_pretrained(folder), CUSTOM
    original = loaded.generate

    def wrapper(*args, **kwargs):
        return original(*args, **kwargs, repetition_penalty=1.5)

    if wrapped in ("a function", "stock"):
        loaded.generate = wrapper
    elif wrapped == "a partial":
        loaded.generate = functools.partial(original, repetition_penalty=1.5)
    elif wrapped == "wraps":
        loaded.generate = functools.wraps(original.func)(wrapper)
    elif wrapped == "another repository":
        loaded, options = model, {"custom_generate": str(folder), "trust_remote_code": True}
    if is_enabled:
        sp.enable(loaded)
    expected = stock(model, **OPTIONS, repetition_penalty=1.5)
    assert not expected.equal(stock(model, **OPTIONS))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "hf_specprefill")
        for _ in range(2):
            assert loaded.generate(**OPTIONS, **options, tree_size=4).equal(expected)
            assert sp.last_stats(loaded).fallback is None
    stats = sp.last_stats(loaded)
    assert stats.accepted > 20
    assert stats.drafted <= 3 * stats.target_passes  # our own argument got through the wrapper
    compressor = sp.load_compressor(tokenizer, scorer=PassageBM25())
    assert loaded.generate(**OPTIONS, **options, prompt_compressor=compressor).equal(expected)
    assert "compress" in sp.last_stats(loaded).seconds


def test_langchains_pipeline_drafts(model, tokenizer):
    llm = HuggingFacePipeline(
        pipeline=pipeline("text-generation", model, tokenizer=tokenizer, max_new_tokens=30, do_sample=False)
    )
    expected = llm.invoke(TEXT)
    sp.enable(model)
    assert llm.batch(["the dog", TEXT])[1] == llm.invoke(TEXT) == expected
    assert sp.last_stats(model).accepted > 15


def test_the_import_and_help_load_nothing_heavy_or_optional():
    code = (
        "import sys, hf_specprefill\n"
        "from hf_specprefill.cli.main import app\n"
        "for arguments in [[], *([command.name] for command in app.registered_commands)]:\n"
        "    app([*arguments, '--help'], standalone_mode=False)\n"
        "print(*{name.partition('.')[0] for name in sys.modules})"
    )
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()[-1].split())
    assert "typer" in loaded
    heavy = "torch transformers triton peft bitsandbytes langchain_core llama_index rouge_score rapidfuzz"
    assert not loaded & set(heavy.split())
