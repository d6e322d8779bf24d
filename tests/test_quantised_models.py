"""`quantize`, `save_gguf` and `load_gguf`, and the rest of the package on the models that they give."""

import copy
import gc
import json
import weakref
from pathlib import Path

import gguf
import peft
import pytest
import torch
from parity import Scripted, stock
from test_families import SETTINGS
from tiny import TEXT, VOCAB, tiny_inputs, tiny_model
from trained import train
from transformers import AutoModelForCausalLM, pipeline

import hf_specprefill as sp
from hf_specprefill.drafters.target import Target
from hf_specprefill.engine.engine import Engine
from hf_specprefill.kernels.block_layers import Packed, QuantizedLinear
from hf_specprefill.models.families import MODEL_TYPES

SHAPE = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 16, "initializer_range": 0.1}
IDS = tiny_inputs(24)["input_ids"]


def dense(family="llama", **options):
    return tiny_model(family, **SHAPE | options)


def dequantised(model, **options):
    """A plain model with the weights that a quantised one stands for."""
    plain = AutoModelForCausalLM.from_config(copy.deepcopy(model.config), **options).eval()
    weights = model.state_dict()
    for name, module in model.named_modules():
        if isinstance(module, Packed):
            weights[f"{name}.weight"] = module.rows(torch.arange(module.matrix_shape[0]))
    plain.load_state_dict(weights)
    return plain


@torch.no_grad()
def error(model, reference):
    expected = reference(IDS).logits.float()
    return float((model(IDS).logits.float() - expected).norm() / expected.norm())


def assert_drafting_and_reuse_change_no_bit(model):
    options = {"input_ids": IDS, "max_new_tokens": 12, "return_dict_in_generate": True, "output_logits": True}
    plain = sp.enable(model, None, prefix_cache=0).generate(**options)
    sp.enable(model, Scripted(plain.sequences, 24))
    for reused in (0, 23):
        drafted, stats = model.generate(**options, tree_size=8), sp.last_stats(model)
        assert (stats.fallback, stats.reused_tokens, stats.backend[:4]) == (None, reused, "cpu-")
        assert stats.accepted > 0
        assert all(map(torch.equal, drafted.logits, plain.logits))
    return plain


def rounded_like_llama_cpp(model, name):
    """A plain model whose matrices went through the gguf package's quantiser."""
    model, kind = copy.deepcopy(model), gguf.GGMLQuantizationType[name.upper()]
    for weight in model.parameters():
        if weight.ndim == 2:
            weight.data.copy_(torch.tensor(gguf.dequantize(gguf.quantize(weight.data.float().numpy(), kind), kind)))
    return model


@pytest.mark.parametrize("name", ["q4_0", "q8_0"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "granite"])
def test_a_quantised_model_runs_as_one_native_call(family, dtype, name):
    original = dense(family, dtype=dtype, tie_word_embeddings=family == "qwen2")
    model = copy.deepcopy(original)
    assert sp.quantize(model, name) is model
    assert (model.model.layers[1].mlp.up_proj.format_name, model.lm_head.format_name, model.dtype) == (
        name,
        "q8_0",
        dtype,
    )
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == (family == "qwen2")
    assert error(model, dequantised(model)) < 0.04
    assert error(dequantised(model), original) < 1.2 * error(rounded_like_llama_cpp(original, name), original)
    assert Engine(model).is_exact
    ours, theirs = assert_drafting_and_reuse_change_no_bit(model).logits[0], model(IDS).logits[:, -1].float()
    assert (ours - theirs).norm() < 0.04 * theirs.norm()


def test_other_families_get_quantised_linear_layers():
    with pytest.warns(UserWarning, match="left .* MB of weights as they were"):
        model = sp.quantize(dense("gpt_oss"))  # its experts are stored transposed
    assert type(model.model.layers[0].self_attn.q_proj) is QuantizedLinear
    assert sp.enable(model).generate(IDS, max_new_tokens=8).equal(stock(model, input_ids=IDS, max_new_tokens=8))
    assert sp.last_stats(model).fallback is None


def test_the_original_weights_are_freed_one_by_one_even_on_an_enabled_model(monkeypatch):
    from hf_specprefill.quantisation import quantize

    model, alive, round_matrix = sp.enable(dense()), [], quantize.round_matrix
    before = model.generate(IDS, max_new_tokens=4, output_logits=True, return_dict_in_generate=True)
    storages = [weakref.ref(weight.untyped_storage()) for weight in model.parameters() if weight.ndim == 2]
    monkeypatch.setattr(
        quantize,
        "round_matrix",
        lambda *args: alive.append(sum(one() is not None for one in storages)) or round_matrix(*args),
    )
    gc.disable()
    try:
        sp.quantize(model)
    finally:
        gc.enable()
    assert alive == list(range(len(storages), 0, -1))
    after = model.generate(IDS, max_new_tokens=4, output_logits=True, return_dict_in_generate=True)
    assert sp.last_stats(model).reused_tokens == 0
    assert not after.logits[0].equal(before.logits[0])


def test_refusals_change_nothing(tmp_path):
    spoilt = dense()
    spoilt.lm_head.weight.data[3, 3] = torch.nan
    for model, name, message in (
        (dense(), "q4_k", "must be q4_0 or q8_0"),
        (spoilt, "q4_0", "lm_head has a weight that is not finite"),
        (tiny_model(), "q4_0", "multiple of 32"),
        (dense("mamba"), "q8_0", "not been verified for mamba"),
        (dense("olmo"), "q8_0", "nothing but matrices"),
        (peft.get_peft_model(dense(), peft.LoraConfig()), "q4_0", "before adding adapters"),
    ):
        with pytest.raises(ValueError, match=message):
            sp.quantize(model, name)
        assert all(weight.is_floating_point() for weight in model.parameters())
    with pytest.raises(ValueError, match="already quantised"):
        sp.quantize(model := sp.quantize(dense()))
    with pytest.raises(ValueError, match="save_gguf"):
        model.save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())
    with pytest.raises(IndexError):
        model(torch.tensor([[VOCAB]]))
    with pytest.raises(RuntimeError, match="floating-point"):
        model.lm_head(torch.ones(1, 64, dtype=model.lm_head.weight.dtype))
    assert model.resize_token_embeddings(VOCAB) is model.model.embed_tokens
    with pytest.raises(ValueError, match="cannot be resized"):
        model.resize_token_embeddings(VOCAB + 1)


@pytest.mark.parametrize("family", sorted(MODEL_TYPES - {"gpt2", "olmo"}))
@pytest.mark.filterwarnings("ignore:hf_specprefill left")
def test_every_family_is_quantised_saved_and_loaded(tmp_path, tokenizer, family):
    original = dense(family, **SETTINGS.get(family, {}))
    for name, buffer in original.named_buffers():
        if name in original.state_dict():
            buffer *= 2
    model = sp.quantize(copy.deepcopy(original), "q8_0")
    expected = original(IDS).logits  # the median leaves out the few tokens that are routed to other experts
    assert ((model(IDS).logits - expected).norm(dim=-1) / expected.norm(dim=-1)).median() < 0.08
    sp.save_gguf(model, tmp_path / "model.gguf", tokenizer)
    assert error(sp.load_gguf(tmp_path / "model.gguf")[0], model) == 0


def test_a_head_can_recognise_a_quantised_target():
    sketch = Target.of(model := dense()).sketch
    assert Target.of(sp.quantize(model, "q8_0")).sketch == pytest.approx(sketch, abs=0.003)


def test_without_kernels_the_weights_are_dequantised_at_every_call(monkeypatch):
    model = sp.quantize(dense(attention_bias=True))
    monkeypatch.setenv("HF_SPECPREFILL_KERNELS", "torch")
    assert error(model, dequantised(model)) < 1e-5


def test_lora_applies_and_trains():
    model = sp.quantize(dense(), "q8_0")
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    adapted, gradients = [], []
    for base in (dequantised(model), model):
        torch.manual_seed(0)
        adapted.append(peft.get_peft_model(base, copy.deepcopy(config)).eval())
        adapted[-1](IDS, labels=IDS).loss.backward()
        gradients.append(
            torch.cat([weight.grad.flatten() for weight in adapted[-1].parameters() if weight.requires_grad])
        )
    assert error(adapted[1], adapted[0]) < 0.04 < error(adapted[1], dense())
    assert (gradients[1] - gradients[0]).norm() < 0.1 * gradients[0].norm()
    assert_drafting_and_reuse_change_no_bit(model)


def test_lora_applies_to_the_embedding():
    model, adapted = sp.quantize(dense(), "q8_0"), []
    for base in (dequantised(model), model):
        torch.manual_seed(0)
        adapted.append(
            peft.get_peft_model(base, peft.LoraConfig(target_modules=["embed_tokens"], init_lora_weights=False))
        )
    assert error(adapted[1], adapted[0]) < 0.04 < error(adapted[1], dense())


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"attention_bias": True, "dtype": torch.bfloat16}),
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}}),
        ("qwen3", {"tie_word_embeddings": True}),
        ("mistral", {"sliding_window": 6}),
        ("mixtral", {"dtype": torch.bfloat16}),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:hf_specprefill left")
def test_saving_and_loading_changes_no_bit(tmp_path, tokenizer, family, options):
    model = sp.quantize(dense(family, **options))
    model.generation_config.eos_token_id = [0, 5]
    sp.save_gguf(model, tmp_path / "first.gguf", tokenizer)
    loaded, stored_tokenizer = sp.load_gguf(tmp_path, gguf_file="first.gguf")
    (tmp_path / "first.gguf").write_bytes(b"")  # the model does not depend on its file
    sp.save_gguf(loaded, tmp_path / "second.gguf")
    for other in (loaded, sp.load_gguf(tmp_path / "second.gguf")[0]):
        assert type(other) is type(model)
        assert other(IDS).logits.equal(model(IDS).logits)
        assert other.generation_config.eos_token_id == [0, 5]
    assert (stored_tokenizer(TEXT), stored_tokenizer.eos_token) == (tokenizer(TEXT), tokenizer.eos_token)


def test_rounded_frequencies_and_embeddings_that_are_tied_in_name_only_are_saved_as_they_are(tmp_path, tokenizer):
    model = sp.quantize(dense().bfloat16())
    model.config.tie_word_embeddings = True
    sp.save_gguf(model, path := tmp_path / "model.gguf", tokenizer)
    assert sp.load_gguf(path)[0](IDS).logits.equal(model(IDS).logits)
    with pytest.raises(ValueError, match="cannot use the option device_map, torch_dtype"):
        sp.load_gguf(path, torch_dtype=torch.bfloat16, device_map="cuda")


def test_adapters_that_transformers_added_are_saved_alone(tmp_path):
    plain = sp.quantize(dense())
    model = copy.deepcopy(plain)
    model.add_adapter(peft.LoraConfig(init_lora_weights=False))
    model.eval().save_pretrained(tmp_path)
    assert not (tmp_path / "model.safetensors").exists()
    plain.load_adapter(str(tmp_path))
    assert plain(IDS).logits.equal(model(IDS).logits)


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux")
def test_a_mapped_checkpoint_is_released(tmp_path):
    dense().save_pretrained(tmp_path)
    model = sp.quantize(AutoModelForCausalLM.from_pretrained(tmp_path))
    gc.collect()
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()
    assert error(model, sp.quantize(dense())) == 0


def test_a_pipeline_the_scorer_and_training(tmp_path, tokenizer):
    sp.save_gguf(sp.quantize(dense(tie_word_embeddings=True)), tmp_path / "model.gguf", tokenizer)
    model, tokenizer = sp.load_gguf(tmp_path / "model.gguf")
    pipe = sp.enable(pipeline("text-generation", model, tokenizer=tokenizer, max_new_tokens=12, do_sample=False))
    expected = pipe(TEXT)
    assert sp.last_stats(model).fallback is None

    compressor = sp.load_compressor(tokenizer, scorer=model, scorer_tokenizer=tokenizer, method="specprefill", keep=0.5)
    assert 0 < len(compressor.compress(f"{TEXT}. " * 9, "Who watches?").text) < 9 * len(TEXT)

    head = train(model, "owl", tmp_path / "head", count=6, spec_steps=2)
    assert head.head.config.base_model_name_or_path == "model.gguf"
    assert sp.enable(pipe, head)(TEXT, tree_size=4) == expected
    assert sp.last_stats(model).by_drafter["owl"].drafted > 0


def test_the_commands(tmp_path, tokenizer, run):
    (model := dense()).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    quantised = run("check", tmp_path, "--quantize", "q4_0").out
    sp.save_gguf(sp.quantize(model), path := tmp_path / "model.gguf", tokenizer)
    from_file = run("check", path, "--reference", tmp_path).out
    (line,) = (line for line in quantised.splitlines() if "KL divergence" in line)
    assert line in from_file
    assert 0.001 < float(line.partition("KL divergence ")[2].partition(",")[0]) < 0.2
    assert "one native call" in from_file
    dense(vocab_size=64).save_pretrained(other := tmp_path / "other")
    tokenizer.save_pretrained(other)
    assert "another vocabulary" in run("check", path, "--reference", other, code=1).err

    answers = [
        run("generate", *source, TEXT, "--max-new-tokens", 20) for source in ([path], [tmp_path, "--quantize", "q4_0"])
    ]
    assert answers[0].out == answers[1].out != run("generate", tmp_path, TEXT, "--max-new-tokens", 20).out
    assert "tokens per pass (cpu-" in answers[0].err

    (task := tmp_path / "task.jsonl").write_text(json.dumps({"context": TEXT, "input": "Who?", "answers": ["fox"]}))
    evaluate = ["eval", task, "--methods", "full", "--out"]
    run(*evaluate, first := tmp_path / "first.jsonl", "--model", path)
    run(*evaluate, second := tmp_path / "second.jsonl", "--model", tmp_path, "--quantize", "q4_0")
    assert first.read_text().splitlines()[1] == second.read_text().splitlines()[1]
    assert "other settings" in run(*evaluate, second, "--model", tmp_path, code=1).err

    (prompts := tmp_path / "prompts.txt").write_text("the quick fox\n")
    for arguments in ([path], [tmp_path, "--quantize", "q8_0"]):
        report = json.loads(
            run(
                "bench",
                "compare",
                *arguments,
                "--prompts",
                prompts,
                "--max-new-tokens",
                6,
                "--setups",
                "kernels,ours",
                "--json",
                "-",
            ).out
        )
        assert report["runs"][0]["tokens"] == report["runs"][1]["tokens"]
        assert report["quantisation"] == (["q4_0", "q8_0"] if arguments == [path] else ["q8_0"])
