"""The contract that every recent family keeps: hybrids, multimodal wrappers, and the variants of attention."""

import copy
import inspect
from functools import partial

import peft
import pytest
import torch
from accelerate import cpu_offload
from parity import Scripted, assert_drafts_like_stock, assert_falls_back, stock
from shrunk import GEMMA_4_EXPERTS, IMAGE, shrunk_model
from test_prefix_reuse import ask, kept, reused, text
from tiny import tiny_inputs, tiny_model
from trained import train
from transformers import DynamicCache

import hf_specprefill as sp
from hf_specprefill.compat.versions import CACHE, CAN_PATCH_RECURRENCES
from hf_specprefill.engine.cache import recurrent
from hf_specprefill.engine.engine import Engine
from hf_specprefill.integration.install import attachment_of
from hf_specprefill.kernels.cpu.backend import NativeBackend
from hf_specprefill.kernels.layout import Layout
from hf_specprefill.models.families import RECENT_MODEL_TYPES

pytestmark = pytest.mark.filterwarnings("ignore:hf_specprefill (is using stock|left)")
recent = pytest.mark.skipif(not CAN_PATCH_RECURRENCES, reason="these families need transformers 5.27")

LOGITS = {"return_dict_in_generate": True, "output_logits": True}
ONLY_IN_A_WRAPPER = {"qwen3_vl_text", "qwen3_vl_moe_text"}
FAMILIES = [*sorted(RECENT_MODEL_TYPES - ONLY_IN_A_WRAPPER), "granitemoehybrid"]
HYBRIDS = ["granitemoehybrid", "lfm2", "qwen3_5_text"]  # one for each kind of layer
ON_A_VIEW = {"deepseek_v3", "llama4", "llama4_text", "qwen3_next"}
VARIANTS = {
    "Gemma 4 with experts": ("gemma4_text", GEMMA_4_EXPERTS),
    "gpt-oss": ("gpt_oss", {"swiglu_limit": 1.0}),
    "SmolLM3": ("smollm3", {"no_rope_layers": [1, 0, 1, 0]}),
    "Gemma 4 with keys for values": ("gemma4_text", {"attention_k_eq_v": True, "num_global_key_value_heads": 1}),
    "dense Nemotron-H": ("nemotron_h", {"layers_block_type": ["mamba", "mlp", "attention", "mamba"]}),
    "LFM3 with sandwich norms": ("lfm3", {"use_sandwich_norm": True}),
    "dense Granite-H": ("granitemoehybrid", {"num_local_experts": 0, "residual_multiplier": 0.6}),
    "Gemma 2": ("gemma2", {"attention": "eager", "attn_logit_softcapping": 1.5}),
    "Phi-3": ("phi3", {"partial_rotary_factor": 0.5}),
    "Qwen2 with experts": ("qwen2_moe", {}),
}


def family(model_type, **options):
    return shrunk_model(model_type, wrapper=model_type in ("llama4", "qwen3_5", "qwen3_5_moe"), **options)


def test_an_older_transformers_says_what_hybrids_need(monkeypatch):
    monkeypatch.setattr("hf_specprefill.models.families.CAN_PATCH_RECURRENCES", False)
    assert_falls_back(tiny_model("lfm2", layer_types=["conv", "full_attention"]), "5.27", **tiny_inputs(6))


@recent
@pytest.mark.usefixtures("models_stay_as_they_were")
@pytest.mark.parametrize("kernels", [True, False])
@pytest.mark.parametrize("model_type", FAMILIES)
def test_contract(model_type, kernels):
    model = family(model_type)
    assert_drafts_like_stock(model, tiny_inputs(11, 4), kernels=kernels, max_new_tokens=12, **LOGITS)
    stats = sp.last_stats(model)
    assert 0 < stats.accepted < stats.drafted
    engine = attachment_of(model).engine.get(model, kernels)
    assert ("one native call" in engine.description) == (kernels and model_type not in ON_A_VIEW)

    first, _ = ask(model, text(40), assistant_model=False)
    assert reused(model, first + text(5, 1), assistant_model=False) == len(first) - 2
    assert attachment_of(model).engine.get(model, kernels) is engine
    assert_drafts_like_stock(model, tiny_inputs(3, 9), kernels=kernels, max_new_tokens=12, do_sample=True, seed=3)


@recent
@pytest.mark.parametrize("model_type", FAMILIES)
def test_a_callers_cache_passes_between_us_and_stock(model_type):
    model, inputs = family(model_type), tiny_inputs(9, 5)
    expected_cache, cache = DynamicCache(config=model.config), DynamicCache(config=model.config)
    for turn in range(3):
        options = {**inputs, "max_new_tokens": 6, **LOGITS}
        expected = stock(model, **options, **{CACHE: expected_cache})
        if turn == 2:
            actual = stock(model, **options, **{CACHE: cache})
        else:
            sp.enable(model, Scripted(expected.sequences, inputs["input_ids"].shape[1]))
            actual = model.generate(**options, **{CACHE: cache}, tree_size=8)
            assert (sp.last_stats(model).fallback, sp.last_stats(model).accepted > 0) == (None, True)
        torch.testing.assert_close(actual.logits, expected.logits, atol=3e-4, rtol=1e-4)
        ids = torch.cat([expected.sequences, tiny_inputs(2, 2, seed=turn)["input_ids"]], 1)
        mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 8), value=1)
        inputs = {"input_ids": ids, "attention_mask": mask}


@recent
@pytest.mark.parametrize("name", VARIANTS)
def test_variants_of_the_native_stack(name):
    model = shrunk_model(VARIANTS[name][0], **VARIANTS[name][1])
    assert "one native call" in Engine(model).description
    assert_drafts_like_stock(model, tiny_inputs(11, 4), **LOGITS)


@recent
def test_experts_that_are_chosen_by_groups_run_on_their_own_layers():
    model = shrunk_model("nemotron_h", n_group=2)
    assert "one native call" not in Engine(model).description
    assert_drafts_like_stock(model, tiny_inputs(11), max_new_tokens=6)


@recent
@pytest.mark.parametrize("model_type", HYBRIDS)
@pytest.mark.parametrize("function", ["convolve", "recur"])
def test_the_contract_fails_if_a_siblings_state_leaks(monkeypatch, model_type, function):
    """Each node is made to follow the one that is packed before it, in one kind of layer alone."""
    model, original = family(model_type), getattr(NativeBackend, function)
    model.register_forward_hook(lambda *_: None)  # which keeps the model off the native stack
    assert_drafts_like_stock(model, tiny_inputs(11))

    def leaking(*arguments, **named):
        given = inspect.signature(original).bind(*arguments, **named).arguments
        chains = [
            one if one.parents is None else type(one)(one.past, one.count, list(range(-1, one.count - 1)))
            for one in given["layout"].segments
        ]
        return original(**given | {"layout": Layout(chains)})

    monkeypatch.setattr(NativeBackend, function, leaking)
    if (model_type, function) == ("lfm2", "recur"):  # it has no recurrence
        assert_drafts_like_stock(model, tiny_inputs(11))
    else:
        with pytest.raises(AssertionError):
            assert_drafts_like_stock(model, tiny_inputs(11))


@recent
@pytest.mark.parametrize("model_type", [*HYBRIDS, "gemma4", "gpt_oss", "lfm2_moe", "nemotron_h", "qwen3_5_moe_text"])
@pytest.mark.parametrize("form", ["bfloat16", "float16", "q4_0"])
def test_drafts_batches_threads_and_reuse_change_no_bit_on_the_native_stack(request, model_type, form):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    model = family(model_type, dtype=getattr(torch, form, torch.bfloat16))
    model = sp.quantize(model) if form == "q4_0" else model
    assert "one native call" in Engine(model).description
    prompt, options = text(320), {"max_new_tokens": 10, **LOGITS}  # longer than a chunk of the stack
    plain = sp.enable(model, None, prefix_cache=0).generate(torch.tensor([prompt]), **options)
    sp.enable(model, Scripted(plain.sequences, len(prompt)))
    for rows in (1, 3):
        torch.set_num_threads(1 + rows // 2)
        drafted = model.generate(torch.tensor([prompt] * rows), **options, tree_size=110 if rows > 1 else 8)
        stats = sp.last_stats(model)
        assert (stats.fallback, stats.accepted > 0, stats.reused_tokens > 0) == (None, True, rows > 1)
        assert all(torch.equal(ours[-1:], theirs) for ours, theirs in zip(drafted.logits, plain.logits, strict=True))


@recent
@pytest.mark.parametrize("model_type", FAMILIES)
def test_quantised_saved_and_loaded(tmp_path, tokenizer, model_type):
    original, ids = family(model_type), tiny_inputs(24)["input_ids"]
    model = sp.quantize(copy.deepcopy(original), "q8_0")
    left = [name for name, weight in model.get_decoder().named_parameters() if weight.is_floating_point()]
    assert not [name for name in left if "embed_tokens" in name or ("experts." in name and "llama4" not in model_type)]
    with torch.no_grad():
        expected, logits = original(ids).logits, model(ids).logits
        assert ((logits - expected).norm(dim=-1) / expected.norm(dim=-1)).median() < 0.1
        sp.save_gguf(model, tmp_path / "model.gguf", tokenizer)
        assert sp.load_gguf(tmp_path / "model.gguf")[0](ids).logits.equal(logits)
    assert ("one native call" in Engine(model).description) == (model_type not in ON_A_VIEW)
    sp.enable(model).generate(ids, max_new_tokens=4)
    assert sp.last_stats(model).fallback is None


@recent
@pytest.mark.parametrize("model_type", HYBRIDS)
class TestRecurrentLayers:
    def test_reuse_goes_back_to_a_snapshot(self, model_type):
        model = sp.enable(family(model_type))
        first, _ = ask(model, text(100))
        assert reused(model, text(100)) == 92
        assert reused(model, text(97) + text(9, 1)) == 92  # a template has rewritten the prompt's end
        assert reused(model, text(50) + text(9, 2)) == 0
        assert reused(model, text(50) + text(9, 3)) == 49  # the first text to part there has left a snapshot
        assert reused(model, first + text(3, 4)) >= 92

    def test_rows_share_their_start(self, model_type):
        model, rows = sp.enable(family(model_type)), torch.tensor([text(40) + text(20, n + 1) for n in range(3)])
        assert model.generate(rows, max_new_tokens=5).equal(stock(model, input_ids=rows, max_new_tokens=5))
        assert sp.last_stats(model).reused_tokens == 2 * 39

    def test_snapshots_are_bounded_and_counted(self, model_type):
        model, chat = sp.enable(family(model_type)), text(30)
        for turn in range(8):
            chat, _ = ask(model, chat + text(20, turn))
        state = kept(model)._entries[-1].kept
        assert len(state.recurrent.snapshots) == recurrent.MAX_SNAPSHOTS
        sp.enable(model, prefix_cache=state.recurrent_bytes // 2)
        for turn in range(3):
            ask(model, chat[: 100 + 30 * turn])
            assert kept(model).nbytes <= state.recurrent_bytes // 2

    @pytest.mark.parametrize("layer", [0, 2])  # in two of the models, no attention follows the second
    def test_changed_weights_are_noticed(self, model_type, layer):
        model = sp.enable(family(model_type))
        first, _ = ask(model, text(40))
        next(one for name, one in model.named_parameters() if f"layers.{layer}." in name and "in_proj" in name).data[
            3:9
        ] += 1
        assert reused(model, first + text(3, 1)) == 0

    def test_as_a_draft_model(self, model_type):
        model, small = tiny_model(), family(model_type)
        ask(sp.enable(model, sp.ModelDrafter(small)), text(30), max_new_tokens=12)
        ask(sp.enable(small, sp.ModelDrafter(copy.deepcopy(small))), text(30), max_new_tokens=12)
        stats = sp.last_stats(small)
        assert stats.accepted >= 5  # a copy is right as long as its state is

    def test_holes_fall_back(self, model_type):
        inputs = tiny_inputs(9)
        inputs["attention_mask"][0, 4] = 0
        assert_falls_back(family(model_type), "holes", **inputs)

    def test_chunked_prefill(self, model_type):
        assert_falls_back(family(model_type), "padding", **tiny_inputs(9, 4), prefill_chunk_size=1)
        assert_drafts_like_stock(family(model_type), tiny_inputs(80), prefill_chunk_size=7, kernels=False, **LOGITS)
        assert_drafts_like_stock(family(model_type), tiny_inputs(150), kernels=False, **LOGITS)


@recent
def test_padding_that_reaches_a_convolution_falls_back():
    model = family("lfm2", conv_bias=True)
    assert_drafts_like_stock(model, tiny_inputs(9), **LOGITS)
    assert_falls_back(model, "padding", **tiny_inputs(9, 4))


@recent
def test_a_limit_on_mambas_time_step_falls_back():
    assert_falls_back(family("granitemoehybrid", time_step_limit=(0.0, 0.5)), "time step", **tiny_inputs(9))


@recent
@pytest.mark.parametrize(("model_type", "layers"), [("deepseek_v3", ["kv_b_proj"]), ("qwen3_5_text", ["in_proj_qkv"])])
def test_adapters(model_type, layers):
    model = peft.get_peft_model(family(model_type), peft.LoraConfig(target_modules=layers, init_lora_weights=False))
    assert_drafts_like_stock(model.get_base_model(), tiny_inputs(9), **LOGITS)


@recent
def test_an_offloaded_hybrid():
    model = cpu_offload(family("qwen3_5_text"), torch.device("cpu"))
    assert_drafts_like_stock(model, tiny_inputs(9), **LOGITS)


@recent
def test_a_placeholder_in_the_text_is_embedded_as_stock_does():
    inputs = tiny_inputs(9)
    inputs["input_ids"][0, 4] = IMAGE
    assert_drafts_like_stock(family("gemma4"), inputs, **LOGITS)


@recent
@pytest.mark.parametrize(("model_type", "options"), [("deepseek_v3", {}), ("nemotron_h", {"n_group": 2})])
def test_experts_outside_the_stack_run_on_the_kernels(monkeypatch, model_type, options):
    read, original = [], NativeBackend.grouped_multiply
    monkeypatch.setattr(NativeBackend, "grouped_multiply", lambda *given: read.append(given[-1]) or original(*given))
    model = sp.enable(family(model_type, **options), None)
    ask(model, text(9))
    assert len(read[-1]) == model.config.num_experts_per_tok < model.config.n_routed_experts


@recent
def test_llama4_under_autocast():
    model = sp.enable(family("llama4_text"))
    with torch.autocast("cpu", torch.bfloat16):
        model.generate(**tiny_inputs(9), max_new_tokens=3)
    assert sp.last_stats(model).fallback is None


@recent
@pytest.mark.filterwarnings("ignore:OWL is trained without")
@pytest.mark.parametrize(("model_type", "kind"), [("gemma3", "dlite"), ("lfm2", "owl")])
def test_heads_are_trained_for_wrappers_and_hybrids(tmp_path, model_type, kind):
    model = family(model_type)
    options = {**tiny_inputs(20), "max_new_tokens": 6}
    sp.enable(model, train(model, kind, tmp_path / "head", max_steps=1))
    assert model.generate(**options, tree_size=4).equal(stock(model, **options))
    assert sp.last_stats(model).drafted > 0


@recent
def test_the_commands_load_a_model_that_has_no_class_for_text_alone(run, tmp_path, tokenizer):
    family("mistral3").save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    assert "one native call" in run("check", tmp_path).out
    assert "ours" in run("bench", "sweep", tmp_path, "32", "--repeats", "1").out
