"""Gemma 4's assistants, against transformers' own generator."""

import json

import pytest
import torch
import transformers
from outside_heads import acceptance, answers, assert_guess, fit, watch
from parity import ours, stock
from shrunk import shrunk_model
from tiny import tiny_inputs, tiny_model
from transformers.generation import candidate_generator

import hf_specprefill as sp
from hf_specprefill.compat.versions import CAN_PATCH_RECURRENCES

pytestmark = pytest.mark.skipif(not CAN_PATCH_RECURRENCES, reason="needs transformers 5.27")


def assistant_for(model, **options):
    kept = "head_dim num_attention_heads num_key_value_heads sliding_window vocab_size rope_parameters pad_token_id"
    text = model.config.get_text_config()
    stored = text.to_dict()
    text_config = {name: stored[name] for name in kept.split()} | {
        "model_type": text.model_type,
        "global_head_dim": text.per_layer_config[1].head_dim,
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"],
        "hidden_size_per_layer_input": 0,
        "vocab_size_per_layer_input": 0,
    }
    kind = text.model_type.replace("text", "assistant")
    config = transformers.AutoConfig.for_model(kind, text_config=text_config, backbone_hidden_size=64, **options)
    torch.manual_seed(2)
    assistant = transformers.AutoModelForCausalLM.from_config(config).eval()
    with torch.no_grad():
        for parameter in assistant.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.2)
        if assistant.masked_embedding is not None:
            assistant.masked_embedding.token_ordering.copy_(torch.randperm(text.vocab_size))
    return assistant


@torch.no_grad()
def their_chain(model, assistant, text, depth):
    """The tokens and logits that transformers drafts after a text."""
    tokens = torch.tensor([text])
    outputs = model(tokens[:, :-1], output_hidden_states=True, return_shared_kv_states=True, use_cache=False)
    assistant.generation_config.num_assistant_tokens = depth
    generator = candidate_generator.SinglePositionMultiTokenCandidateGenerator(
        assistant, model.get_input_embeddings(), transformers.GenerationConfig(max_length=999)
    )
    drafts, logits = generator.get_candidates(tokens, {}, outputs, False, 0)
    return drafts[0, len(text) :].tolist(), logits[0]


@pytest.mark.parametrize(
    ("family", "settings", "options", "kernels"),
    [
        ("gemma4_text", {}, {}, True),
        ("gemma4_text", {"num_kv_shared_layers": 0}, {}, False),
        (
            "gemma4_text",
            {},
            {"use_ordered_embeddings": True, "num_centroids": 20, "centroid_intermediate_top_k": 3},
            True,
        ),
        ("gemma4_unified_text", {"layer_types": ["sliding_attention", "full_attention"] * 2}, {}, True),
    ],
)
def test_drafts_equal_those_of_transformers(family, settings, options, kernels, tmp_path, monkeypatch):
    model, seen = shrunk_model(family, **settings), watch(monkeypatch)
    (assistant := assistant_for(model, **options)).save_pretrained(tmp_path)
    call = {**tiny_inputs(12, 4), "max_new_tokens": 7}
    sp.enable(model, sp.Gemma4Drafter.from_pretrained(tmp_path), kernels=kernels)
    assert model.generate(**call, tree_size=60).equal(stock(model, **call))
    depths = set()
    for text in {text for text, _ in seen}:
        drafts, logits = their_chain(model, assistant, text, 3)
        if options:  # transformers gives the tokens outside the clusters a logit just below the others
            logits = logits.masked_fill(logits == logits.amin(-1, keepdim=True), -torch.inf)
        for depth in range(3):
            if guess := seen.get((text, tuple(drafts[:depth]))):
                assert_guess(guess, logits[depth])
                depths.add(depth)
    assert depths == {0, 1, 2}


@pytest.mark.parametrize(
    ("dtype", "kv_format"), [(torch.float32, None), (torch.bfloat16, None), (torch.bfloat16, "q8_0")]
)
def test_the_targets_cache_is_left_as_it_was(dtype, kv_format):
    model = shrunk_model("gemma4_text", dtype=dtype)
    options = {**tiny_inputs(9, 4), "max_new_tokens": 20, "return_dict_in_generate": True, "output_logits": True}
    plain = ours(sp.enable(model, None, kv_format=kv_format), **options)
    drafter = sp.load_drafter(model, sp.Gemma4Drafter(assistant_for(model)))
    drafted = ours(sp.enable(model, drafter, kv_format=kv_format), **options, tree_size=9)
    assert sp.last_stats(model).by_drafter["gemma4"].drafted > 0
    assert torch.stack(drafted.logits).equal(torch.stack(plain.logits))


def test_an_assistant_trained_in_the_outside_convention_is_accepted():
    assistant = assistant_for(model := shrunk_model("gemma4_text", vocab_size=16))
    texts = answers(model, count=12, length=8)
    with torch.no_grad():
        options = {"output_hidden_states": True, "return_shared_kv_states": True, "use_cache": False}
        read = {end: model(texts[:, :end], **options) for end in range(4, texts.shape[1] - 1)}
        embeddings = model.get_input_embeddings()(texts)

    def logits_at(end, outputs):
        inputs = torch.cat([embeddings[:, end], outputs.hidden_states[-1][:, -1]], -1)[:, None]
        shared, position = dict(outputs.shared_kv_states), torch.tensor([[end]])
        return assistant(inputs_embeds=inputs, position_ids=position, shared_kv_states=shared).logits

    fit(assistant.parameters(), lambda: torch.cat([logits_at(*one) for one in read.items()], 1), texts[:, 5:], steps=50)
    drafter = sp.Gemma4Drafter(assistant)
    assert acceptance(model, drafter, texts) > 0.95
    with torch.no_grad():
        assistant.pre_projection.weight[:, 64:] = 0  # without the target's state
    assert acceptance(model, sp.Gemma4Drafter(assistant), texts) < 0.8


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (tiny_model, "families are gemma4_text and llama"),
        (lambda: shrunk_model("gemma4_text", hidden_size=32), "hidden sizes are 64 and 32"),
        (lambda: shrunk_model("gemma4_text", num_key_value_heads=1), "shapes of the keys"),
    ],
)
def test_another_target_is_refused_by_name(make, reason):
    with pytest.raises(ValueError, match=f"trained for a gemma4_text model of width 64 .*{reason}"):
        sp.enable(make(), sp.Gemma4Drafter(assistant_for(shrunk_model("gemma4_text"))))
    with pytest.raises(ValueError, match="takes a Gemma 4 assistant"):
        sp.Gemma4Drafter(make())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"centroid_intermediate_top_k": 21}, "centroid_intermediate_top_k must be"),
        ({"backbone_hidden_size": 10**9}, "post_projection.weight is"),
        ({"num_centroids": "many"}, "num_centroids"),
    ],
)
def test_a_damaged_config_is_refused(change, message, tmp_path):
    clusters = {"use_ordered_embeddings": True, "num_centroids": 20, "centroid_intermediate_top_k": 3}
    assistant_for(shrunk_model("gemma4_text"), **clusters).save_pretrained(tmp_path)
    (path := tmp_path / "config.json").write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(ValueError, match=f"cannot be loaded.*{message}"):
        sp.Gemma4Drafter.from_pretrained(tmp_path)
