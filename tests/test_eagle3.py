"""EAGLE-3 heads: their formats, their arithmetic against speculators', and their state in our loop."""

import copy
import itertools
import json
import pickle

import pytest
import torch
from outside_heads import GOLDEN, acceptance, answers, assert_guess, chain_logits, fit, golden, watch
from parity import Scripted, assert_freed_at_once, ours, stock
from safetensors.torch import load_file, save_file
from tiny import tiny_model
from torch import nn
from transformers import LlamaConfig
from transformers.models.llama import modeling_llama as llama

import hf_specprefill as sp
from hf_specprefill.compression import CompressedPrompt
from hf_specprefill.decoding import tree_builder
from hf_specprefill.drafters import Target
from hf_specprefill.drafters.base import LOCK
from hf_specprefill.drafters.heads.cached import CachedProposer
from hf_specprefill.integration.install import attachment_of

HEADS = sorted(path.name for path in GOLDEN.glob("eagle3_*"))


def target(family="llama", **changes):
    sizes = {"hidden_size": 32, "vocab_size": 96, "num_hidden_layers": 8, "head_dim": 8}
    return tiny_model(family, **{**sizes, "pad_token_id": None, **changes})


def plain_head():
    return sp.Eagle3Drafter.from_pretrained(GOLDEN / "eagle3_plain")


def prompt(length, seed=0):
    return torch.randint(1, 96, (1, length), generator=torch.Generator().manual_seed(seed))


def assert_golden(folder, name, model, kernels=True):
    (drafter := sp.Eagle3Drafter.from_pretrained(folder)).bind(Target.of(model))
    tokens, features, logits = golden(name)
    for position in range(logits.shape[1]):
        # speculators holds a window still while it drafts, and we let it slide as its server does.
        depths = max(1, 5 - position) if "sliding" in name and position > 2 else 3
        actual = chain_logits(drafter, model, tokens, features, position, depths, kernels)
        torch.testing.assert_close(actual, logits[:depths, position], atol=1e-4, rtol=1e-4)
    return drafter


@pytest.mark.parametrize("kernels", [True, False])
@pytest.mark.parametrize("name", HEADS)
def test_logits_equal_speculators(name, kernels):
    model = target("qwen3" if "qwen3" in name else "llama", hidden_size=48 if "wide" in name else 32)
    assert assert_golden(GOLDEN / name, name, model, kernels).target_layers == [1, 3, 4]


def write_flat(folder, tensors=None, *, as_pickle=False, **changes):
    """The plain golden head as the original code and SpecForge write it."""
    layer = json.loads((GOLDEN / "eagle3_plain/config.json").read_text())["transformer_layer_config"]
    layer["rope_theta"] = layer.pop("rope_parameters")["rope_theta"]
    config = {**layer, "architectures": ["LlamaForCausalLM"], "draft_vocab_size": 40, "rope_scaling": None, **changes}
    tensors = tensors or load_file(GOLDEN / "eagle3_plain/model.safetensors")
    tensors = {name.replace("layers.0.", "midlayer."): tensor for name, tensor in tensors.items()}
    (folder / "config.json").write_text(json.dumps(config))
    torch.save(tensors, folder / "pytorch_model.bin") if as_pickle else save_file(tensors, folder / "model.safetensors")
    return folder


def test_the_original_format(tmp_path):
    assert_golden(write_flat(tmp_path, as_pickle=True), "eagle3_plain", target())


@pytest.mark.parametrize(
    ("ids", "layers"),
    [(None, [1, 3, 4]), ([0, 2, 5], [0, 2, 5]), ([1, 3, 6], [1, 3, 6]), ([2, 4, 5], [1, 3, 4]), ([2, 3, 7], [1, 2, 6])],
)
def test_specforges_format_borrows_the_embedding_and_numbers_outputs_or_inputs(tmp_path, ids, layers):
    model, tensors = target(), load_file(GOLDEN / "eagle3_plain/model.safetensors")
    model.model.embed_tokens.weight.data = tensors.pop("embed_tokens.weight")
    nested = {"eagle_aux_hidden_state_layer_ids": ids}
    write_flat(tmp_path, tensors, architectures=["LlamaForCausalLMEagle3"], eagle_config=nested)
    assert assert_golden(tmp_path, "eagle3_plain", model).target_layers == layers


def test_the_layers_can_be_overridden():
    head = plain_head().head
    (drafter := sp.Eagle3Drafter(head, layers=[1, 3, 7])).bind(Target.of(target()))
    assert drafter.target_layers == [0, 2, 6]
    with pytest.raises(ValueError, match="layers must be a list of 3"):
        sp.Eagle3Drafter(head, layers=[1, 3])


@pytest.mark.parametrize(
    "changes",
    [{"model_type": "phi3"}, {"model_type": "qwen3"}, {"rope_scaling": {"type": "mrope", "mrope_section": [2, 1, 1]}}],
    ids=str,
)
def test_settings_that_are_left_over_from_the_target_change_nothing(tmp_path, changes):
    assert_golden(write_flat(tmp_path, architectures=["LlamaForCausalLMEagle3"], **changes), "eagle3_plain", target())


def test_heads_that_do_not_divide_the_width_and_no_last_norm(tmp_path):
    tensors, attention = load_file(GOLDEN / "eagle3_plain/model.safetensors"), "layers.0.self_attn"
    tensors[f"{attention}.q_proj.weight"], tensors[f"{attention}.o_proj.weight"] = torch.eye(48, 64), torch.eye(32, 48)
    write_flat(tmp_path, tensors, num_attention_heads=6, eagle_config={"use_last_layernorm": False})
    model = sp.enable(target(), drafter := sp.Eagle3Drafter.from_pretrained(tmp_path))
    model.generate(prompt(5), max_new_tokens=4, tree_size=4)
    assert (type(drafter.head.norm), sp.last_stats(model).drafted > 0) == (nn.Identity, True)


@pytest.mark.parametrize("kernels", [True, False])
def test_nvidias_ids_reach_the_last_layers_output_before_the_final_norm(tmp_path, monkeypatch, kernels):
    write_flat(tmp_path, eagle_config={"eagle_aux_hidden_state_layer_ids": [4, 6, 8], "parallel_draft_step": 1})
    model, drafter, seen = target(), sp.Eagle3Drafter.from_pretrained(tmp_path), watch(monkeypatch)
    model.model.norm.weight.data = torch.linspace(0.5, 2, 32)
    sp.enable(model, drafter, kernels=kernels).generate(prompt(12), max_new_tokens=5, tree_size=24)
    assert_proposals_follow_from_stock_states(seen, drafter, model, (4, 6, 8))


@pytest.mark.parametrize(
    ("changes", "damage", "message"),
    [
        ({"eagle_config": {"parallel_draft_step": 2}}, {}, "parallel_draft_step is 2"),
        ({"architectures": ["GptOssForCausalLMEagle3"]}, {}, "not GptOssForCausalLMEagle3"),
        ({"speculators_model_type": "dflash"}, {}, "only eagle3 is supported, not dflash"),
        ({"eagle_config": {"use_aux_hidden_state": False}}, {}, "use_aux_hidden_state"),
        ({"intermediate_size": 25}, {}, r"down_proj.weight is \[32, 24\]"),
        ({"num_attention_heads": 0}, {}, "num_attention_heads must be"),
        ({"num_key_value_heads": 3}, {}, "must divide"),
        ({"head_dim": 10**8}, {}, "head_dim must be"),
        ({"rms_norm_eps": "small"}, {}, "rms_norm_eps"),
        ({"hidden_act": "nope"}, {}, "hidden_act 'nope' is unknown"),
        ({}, {"mask_hidden": torch.zeros(3)}, "mask_hidden is unexpected"),
        ({}, {"d2t": torch.full((40,), 60)}, "outside the vocabulary"),
    ],
)
def test_what_cannot_be_read_is_refused_with_its_cause(tmp_path, changes, damage, message):
    write_flat(tmp_path, load_file(GOLDEN / "eagle3_plain/model.safetensors") | damage, **changes)
    with pytest.raises(ValueError, match=f"cannot be loaded.*{message}"):
        sp.Eagle3Drafter.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("other", "reason"),
    [
        ({"family": "qwen3"}, "families are llama and qwen3"),
        ({"hidden_size": 48}, "hidden sizes are 32 and 48"),
        ({"vocab_size": 90}, "vocabulary sizes are 96 and 90"),
        ({"vocab_size": 960}, "vocabulary sizes are 96 and 960"),
        ({"num_hidden_layers": 2}, "not inside the model's 2"),
    ],
)
def test_another_target_is_refused_by_name(other, reason):
    (model := target(**other)).config.name_or_path = "team/other"
    with pytest.raises(ValueError, match=f"does not fit team/other: .*{reason}"):
        sp.enable(model, GOLDEN / "eagle3_plain")


def assert_proposals_follow_from_stock_states(seen, drafter, model, layers=(2, 4, 5)):
    """Each proposal is what the head gives when it is driven by hand with the states of one stock forward pass."""
    assert max(len(path) for _, path in seen) >= 2
    # Asking for hidden states adds hooks, after which no prefix would be reused.
    (unnormed := copy.deepcopy(model)).model.norm = nn.Identity()
    for (text, path), (tokens, probabilities) in list(seen.items())[:: 1 + len(seen) // 25]:
        with torch.no_grad():
            hidden = unnormed(torch.tensor([text[:-1]]), output_hidden_states=True).hidden_states
        features = torch.cat([hidden[layer] for layer in layers], -1)[0]
        logits = chain_logits(drafter, model, [*text, *path], features, len(text) - 2, len(path) + 1)[-1]
        assert_guess(([drafter.head.tokens.index(token) for token in tokens], probabilities), logits)


@pytest.mark.parametrize("kernels", [True, False])
def test_a_batch_of_trees_after_a_chunked_prefill(monkeypatch, kernels):
    model, drafter, seen = target(), plain_head(), watch(monkeypatch)
    tokens, mask = torch.cat([prompt(30), prompt(30), prompt(30, 1)]), torch.ones(3, 30, dtype=torch.long)
    tokens[1, 24:], mask[2, :9] = 5, 0  # the second row shares a prefix with the first, and the third is padded
    options = {"input_ids": tokens, "attention_mask": mask, "max_new_tokens": 12}
    expected = stock(model, **options)
    sp.enable(model, sp.HybridDrafter(drafter, Scripted(expected, 30, 0.5)), kernels=kernels)
    assert model.generate(**options, tree_size=24, prefill_chunk_size=7).equal(expected)
    assert sp.last_stats(model).reused_tokens == 23
    assert sp.last_stats(model).accepted > 3
    assert_proposals_follow_from_stock_states(seen, drafter, model)


@pytest.mark.parametrize("kept", [40, 37, 12], ids=["next turn", "regenerated end", "short prefix"])
def test_the_heads_state_is_reused_with_the_prefix(monkeypatch, kept):
    model, drafter, options = target(), plain_head(), {"max_new_tokens": 10, "tree_size": 24}
    first = sp.enable(model, drafter).generate(prompt(30), **options)
    for text in (torch.cat([first[:, :kept], prompt(5, 1)], 1), first):  # the second is joined from two branches
        with monkeypatch.context() as patch:
            seen = watch(patch)
            assert model.generate(text, **options).equal(stock(model, input_ids=text, max_new_tokens=10))
        assert sp.last_stats(model).reused_tokens >= min(kept, 39) - 1
        assert_proposals_follow_from_stock_states(seen, drafter, model)


def test_a_text_beyond_the_limit_keeps_as_much_as_fits_with_the_head():
    # A token has 16 floats of keys and as many of values in each of 8 + 1 layers, and a code in both states.
    model, text, limit = target(), prompt(100), 60 * (9 * 32 * 4 + 16)
    sp.enable(model, plain_head(), prefix_cache=limit)
    for _ in range(2):
        model.generate(text, max_new_tokens=2)
    assert sp.last_stats(model).reused_tokens == 59
    assert attachment_of(model).prefixes.nbytes <= limit


def test_a_head_that_has_rested_catches_up(monkeypatch):
    def rest_often(throttle, seconds, tokens):
        throttle.paused = throttle.paused - 1 if throttle.paused else 3

    monkeypatch.setattr(tree_builder.Throttle, "settle", rest_often)
    monkeypatch.setattr(tree_builder.Throttle, "proposal_price", -1.0)
    model, drafter, seen = target(), plain_head(), watch(monkeypatch)
    first = sp.enable(model, drafter).generate(prompt(9), max_new_tokens=19)
    assert 2 < sum(not path for _, path in seen) < 8
    model.generate(first, max_new_tokens=10, tree_size=24)
    assert sp.last_stats(model).reused_tokens == 26
    assert_proposals_follow_from_stock_states(seen, drafter, model)


def test_a_useless_head_is_rested(monkeypatch):
    monkeypatch.setattr(tree_builder, "perf_counter", itertools.count().__next__)  # every proposal takes a second
    monkeypatch.setattr("hf_specprefill.decoding.throttle._NEGLIGIBLE", 0.03)
    model, seen = target(), watch(monkeypatch)
    sp.enable(model, plain_head()).generate(prompt(9), max_new_tokens=100)
    assert 0 < sum(not path for _, path in seen) < 25


def test_a_prefix_that_was_read_without_the_head_is_still_reused():
    model, text = target(), prompt(30)
    sp.enable(model, plain_head()).generate(text, max_new_tokens=4, assistant_model=False)
    assert model.generate(text, max_new_tokens=9, tree_size=8).equal(stock(model, input_ids=text, max_new_tokens=9))
    assert sp.last_stats(model).reused_tokens == 29
    assert sp.last_stats(model).drafted > 20


def test_under_compression_the_head_reads_what_the_target_read(monkeypatch):
    class Halving:
        def compress_ids(self, tokens, *_, **__):
            return CompressedPrompt(list(tokens[::2]), report="halved")

    model, drafter, seen = target(), plain_head(), watch(monkeypatch)
    sp.enable(model, drafter, Halving()).generate(text := prompt(31), max_new_tokens=8, tree_size=24)
    assert {read[:16] for read, _ in seen} == {tuple(text[0, ::2].tolist())}
    assert_proposals_follow_from_stock_states(seen, drafter, model)


def test_all_rows_are_proposed_for_at_once_and_outside_the_lock(monkeypatch):
    batches, top = [], CachedProposer.top

    def record(proposer, nodes):
        batches.append((len({source for source, _ in nodes}), bool(nodes[0].path), LOCK._is_owned()))
        return top(proposer, nodes)

    monkeypatch.setattr(CachedProposer, "top", record)
    model = sp.enable(target(), sp.HybridDrafter(plain_head()))
    model.generate(torch.cat([prompt(6, seed) for seed in range(4)]), max_new_tokens=4, tree_size=24)
    assert batches[:2] == [(4, False, False), (4, True, False)]
    assert not any(is_locked for *_, is_locked in batches)


@pytest.mark.parametrize("form", ["sampled", "bf16", "q4_0"])
def test_a_head_merges_with_the_default_and_changes_no_token(form):
    model = target(dtype=torch.float32 if form == "sampled" else torch.bfloat16, intermediate_size=64)
    model = sp.quantize(model) if form == "q4_0" else model
    options = {"input_ids": prompt(9), "max_new_tokens": 30, "do_sample": form == "sampled"}
    expected = ours(sp.enable(model, None), **options)
    assert ours(sp.enable(model, GOLDEN / "eagle3_plain"), **options, tree_size=40).equal(expected)
    assert sp.last_stats(model).by_drafter["eagle3"].drafted > 30


def test_a_used_head_keeps_no_model_alive_and_can_be_copied_but_not_saved(tmp_path):
    model, drafter, options = target(), plain_head(), {"input_ids": prompt(5), "max_new_tokens": 6, "tree_size": 8}
    expected = sp.enable(model, drafter).generate(**options)
    for clone in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert clone.generate(**options).equal(expected)
        assert sp.last_stats(clone).drafted > 0
    with pytest.raises(ValueError, match="cannot be saved"):
        drafter.save_pretrained(tmp_path)
    holder = [model]
    del model
    assert_freed_at_once(holder)


class Outside(nn.Module):
    """The head as SpecForge names it, written from the paper's equations."""

    def __init__(self, config):
        super().__init__()
        self.fc, self.lm_head = nn.Linear(96, 32, bias=False), nn.Linear(32, config.vocab_size, bias=False)
        self.midlayer, self.norm = llama.LlamaDecoderLayer(config, 0), llama.LlamaRMSNorm(32)
        self.midlayer.hidden_norm, self.rotary = llama.LlamaRMSNorm(32), llama.LlamaRotaryEmbedding(config)
        for name in "qkv":
            setattr(self.midlayer.self_attn, f"{name}_proj", nn.Linear(64, 32, bias=False))

    def forward(self, features, embeddings):
        layer, states = self.midlayer, self.fc(features)
        inputs = torch.cat([layer.input_layernorm(embeddings), layer.hidden_norm(states)], -1)
        states = states + layer.self_attn(inputs, self.rotary(states, torch.arange(states.shape[1])[None]), None)[0]
        return self.lm_head(self.norm(states + layer.mlp(layer.post_attention_layernorm(states))))


def test_a_head_trained_in_the_outside_convention_is_accepted(tmp_path):
    model = target(vocab_size=16)
    texts = answers(model)
    with torch.no_grad():
        hidden = model(texts[:, :-2], output_hidden_states=True).hidden_states
        features, embeddings = (
            torch.cat([hidden[2], hidden[4], hidden[5]], -1),
            model.model.embed_tokens(texts[:, 1:-1]),
        )
    config = LlamaConfig(
        vocab_size=16, hidden_size=32, intermediate_size=64, num_attention_heads=4, num_hidden_layers=1
    )
    config._attn_implementation, config.architectures = "sdpa", ["LlamaForCausalLMEagle3"]
    head = Outside(config)
    fit(head.parameters(), lambda: head(features, embeddings), texts[:, 2:])
    config.save_pretrained(tmp_path)
    save_file(head.state_dict(), tmp_path / "model.safetensors")
    drafter = sp.Eagle3Drafter.from_pretrained(tmp_path)
    assert acceptance(model, drafter, texts) > 0.95
    drafter.target_layers, drafter._ready = [4, 3, 1], None
    assert acceptance(model, drafter, texts) < 0.8


def test_a_dflash_head_is_refused_by_its_kind(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"architectures": ["DFlashDraftModel"], "model_type": "qwen3"}))
    with pytest.raises(ValueError, match="DFlash and DSpark heads are not supported"):
        sp.enable(target(), tmp_path)
