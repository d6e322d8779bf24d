"""Every allowed family against stock generation, and what happens to the others."""

import pytest
import torch
from parity import assert_drafts_like_stock, assert_falls_back
from tiny import VOCAB, tiny_inputs, tiny_model
from transformers import LlamaForCausalLM, T5Config, T5ForConditionalGeneration

import hf_specprefill as sp
from hf_specprefill.engine.engine import Engine
from hf_specprefill.models.families import MODEL_TYPES

pytestmark = [
    pytest.mark.filterwarnings("ignore:hf_specprefill is using stock"),
    pytest.mark.usefixtures("models_stay_as_they_were"),
]

LOGITS = {"return_dict_in_generate": True, "output_logits": True}
MIXED = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
QWEN_WINDOW = {**MIXED, "use_sliding_window": True}
SETTINGS = {
    "cohere2": MIXED,
    "exaone4": MIXED,
    "gemma2": {**MIXED, "attn_logit_softcapping": 1.5, "query_pre_attn_scalar": 12},
    "gemma3_text": {**MIXED, "query_pre_attn_scalar": 12},
    "glm": {"head_dim": 16},
    "glm4": {"head_dim": 16},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "gpt_neox": {"rotary_pct": 0.5},
    "gpt_oss": MIXED,
    "granite": {"residual_multiplier": 0.6, "attention_multiplier": 0.4, "logits_scaling": 2.0},
    "granitemoehybrid": {
        "layer_types": ["attention", "attention"],
        "position_embedding_type": "rope",
        "num_local_experts": 0,
        "residual_multiplier": 0.6,
        "mamba_n_heads": 4,
    },
    "ministral": MIXED,
    "mistral": {"sliding_window": 6},
    "mixtral": {"sliding_window": 6},
    "olmo": {"clip_qkv": 1.0},
    "olmo3": MIXED,
    "phi3": {"sliding_window": 6},
    "qwen2": QWEN_WINDOW,
    "qwen3": QWEN_WINDOW,
    "qwen3_moe": {"sliding_window": 6, "use_sliding_window": True},
    "smollm3": {**QWEN_WINDOW, "no_rope_layers": [1, 0]},
    "stablelm": {"partial_rotary_factor": 0.5},
    "starcoder2": {"sliding_window": 6},
}
LONGROPE = {
    "original_max_position_embeddings": 16,
    "rope_parameters": {
        "rope_type": "longrope",
        "short_factor": [1.0] * 6,
        "long_factor": [5.0] * 6,
        "rope_theta": 1e4,
    },
}
DYNAMIC = {"max_position_embeddings": 16, "rope_parameters": {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}}


def family(model_type, **options):
    return tiny_model(model_type, **SETTINGS.get(model_type, {}), **options)


@pytest.mark.parametrize("model_type", sorted(MODEL_TYPES))
@pytest.mark.parametrize(("attention", "kernels"), [(None, True), ("eager", False)])
def test_family_matches_stock(model_type, attention, kernels):
    model = family(model_type, attention=attention)
    assert_drafts_like_stock(model, tiny_inputs(11, 4), kernels=kernels, max_new_tokens=14, **LOGITS)


@pytest.mark.parametrize("model_type", ["gemma2", "gpt_oss"])
def test_soft_capping_and_sinks_on_the_native_kernels(model_type):
    assert_drafts_like_stock(family(model_type, attention="eager"), tiny_inputs(11), **LOGITS)


@pytest.mark.parametrize("model_type", ["llama", "mistral", "qwen2", "qwen3", "granite", "granitemoehybrid"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_llama_style_models_run_as_one_native_call(model_type, dtype):
    assert "all 2 decoder layers in one native call" in Engine(family(model_type, dtype=dtype)).description


def test_a_patched_layer_runs_its_own_code(model, monkeypatch):
    mlp = type(model.model.layers[0].mlp)
    monkeypatch.setattr(mlp, "forward", lambda self, x: self.down_proj(self.up_proj(x)))
    assert "native attention and linear layers" in Engine(model).description
    assert_drafts_like_stock(model, tiny_inputs(9), **LOGITS)


@pytest.mark.parametrize(
    "rotary",
    [
        {"rope_type": "linear", "factor": 2.0},
        {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 16},
        {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 16,
        },
    ],
    ids=lambda rotary: rotary["rope_type"],
)
def test_fixed_rotary_scaling(rotary):
    assert_drafts_like_stock(tiny_model(rope_parameters={**rotary, "rope_theta": 1e4}), tiny_inputs(9), **LOGITS)


@pytest.mark.parametrize(("length", "new"), [(5, 11), (17, 12)], ids=["below", "above"])
def test_longrope_drafts_on_either_side_of_its_threshold(length, new):
    assert_drafts_like_stock(tiny_model("phi3", **LONGROPE), tiny_inputs(length), max_new_tokens=new, **LOGITS)


@pytest.mark.parametrize("lengths", [(12,), (16,), (20, 5)])
def test_longrope_across_its_threshold_is_left_to_stock(lengths):
    assert_falls_back(tiny_model("phi3", **LONGROPE), "longrope", **tiny_inputs(*lengths))


def test_dynamic_rotary_scaling():
    assert_drafts_like_stock(tiny_model(**DYNAMIC), tiny_inputs(5), max_new_tokens=11, **LOGITS)
    assert_falls_back(tiny_model(**DYNAMIC), "dynamic", **tiny_inputs(12))


def test_unknown_rotary_type(model):
    model.config.rope_parameters["rope_type"] = "future"
    assert_falls_back(model, "rotary type 'future'", **tiny_inputs(6))


def encoder_decoder():
    config = T5Config(vocab_size=VOCAB, d_model=16, d_kv=4, d_ff=16, num_layers=1, decoder_start_token_id=0)
    return T5ForConditionalGeneration(config).eval()


def test_encoder_decoder_falls_back():
    assert_falls_back(encoder_decoder(), "encoder-decoder", **tiny_inputs(6))


def test_window_that_only_the_cache_applies(model):
    model.config.sliding_window = 4
    assert_falls_back(model, "sliding window", **tiny_inputs(9))


def test_subclasses(model):
    class Renamed(LlamaForCausalLM):
        pass

    class Changed(LlamaForCausalLM):
        def prepare_inputs_for_generation(self, input_ids, **kwargs):
            return super().prepare_inputs_for_generation(input_ids.flip(1), **kwargs)

    assert_drafts_like_stock(Renamed(model.config).eval(), tiny_inputs(6))
    assert_falls_back(Changed(model.config).eval(), "Changed has its own", **tiny_inputs(6))


def test_drafts_stop_at_the_last_position():
    # The end token comes at the very last position, well before max_new_tokens would.
    model, inputs = tiny_model("gpt2", max_position_embeddings=24), tiny_inputs(10)
    stop = lambda ids, scores: torch.tensor([ids.shape[1] == 25])  # noqa: E731
    output = assert_drafts_like_stock(
        model, inputs, right=1, tree_size=40, max_new_tokens=100, stopping_criteria=[stop]
    )
    assert output.shape[1] == 25


def test_drafts_outside_the_vocabulary_are_dropped(model):
    inputs = tiny_inputs(6)
    expected = model.generate(**inputs, max_new_tokens=6)
    new = expected[0, 6:].tolist()
    sp.enable(model, None)
    draft = [[new[0], VOCAB + 5], [new[0], -1], new]
    assert model.generate(**inputs, max_new_tokens=6, draft_text=draft, tree_size=8).equal(expected)
    assert sp.last_stats(model).accepted == 4


def test_an_output_layer_that_works_only_under_autocast():
    model = tiny_model(dtype=torch.bfloat16)
    model.lm_head.float()
    sp.enable(model)
    with torch.autocast("cpu", torch.bfloat16):
        model.generate(**tiny_inputs(5), max_new_tokens=2)
    assert sp.last_stats(model).fallback is None
