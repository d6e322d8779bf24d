"""The multi-token heads in models' own checkpoints, against speculators and transformers."""

import json
import shutil

import pytest
import torch
from outside_heads import GOLDEN, acceptance, answers, assert_guess, chain_logits, fit, golden, watch
from parity import ours, stock
from safetensors.torch import load_file, save_file
from shrunk import shrunk_model
from tiny import tiny_inputs, tiny_model
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, modeling_layers

import hf_specprefill as sp
from hf_specprefill.compat.versions import CAN_PATCH_RECURRENCES
from hf_specprefill.drafters import Needs
from hf_specprefill.drafters.heads.candidates import Candidates
from hf_specprefill.drafters.heads.mtp import own_heads
from hf_specprefill.drafters.heads.trimmed import TrimmedOutput
from hf_specprefill.drafters.weights import Weights
from hf_specprefill.integration.install import attachment_of

pytestmark = pytest.mark.skipif(not CAN_PATCH_RECURRENCES, reason="needs transformers 5.27")

QWEN = {"layer_types": ["linear_attention", "full_attention"] * 2, "mtp_num_hidden_layers": 1}
MELLUM = {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_mtp_layers": 1}
QWEN_NAMES = {"eh_proj": "fc", "enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden", "post_norm": "norm"}


def add_tensors(folder, tensors):
    path = folder / "model.safetensors"
    save_file(load_file(path) | {name: x.detach().clone() for name, x in tensors.items()}, path, {"format": "pt"})


def outside_head(model):
    """transformers' own modules for a head, with random weights."""
    text = model.config.get_text_config()
    if is_qwen := text.model_type.startswith("qwen"):
        text.num_mtp_layers, text.mtp_layer_types = 1, ["full_attention"]
    torch.manual_seed(1)
    own = [parameter.clone() for parameter in model.parameters()]
    head = modeling_layers.MtpModel(model, 1).eval()
    with torch.no_grad():
        for parameter, value in zip(model.parameters(), own, strict=True):
            parameter.copy_(value)
        for parameter in head.layers.parameters():  # transformers leaves the experts uninitialised
            parameter.copy_(0.15 * torch.randn_like(parameter) + (parameter if parameter.ndim == 1 else 0))
    if is_qwen:
        del text.num_mtp_layers, text.mtp_layer_types
    return head


def save_with_head(model, head, folder, *, stacked=False):
    """Store the head under the names that the family's real checkpoints use, and load the model again."""
    model.save_pretrained(folder)
    tensors, family = {}, model.config.model_type
    for name, tensor in head.layers[0].state_dict().items():
        part, _, rest = name.partition(".")
        if family.startswith(("qwen", "mellum")):
            name = f"mtp.layers.0.{rest}" if part == "mtp_block" else f"mtp.{QWEN_NAMES[part]}.{rest}"
        else:
            inner = {"mtp_block": rest, "post_norm": f"shared_head.norm.{rest}"}.get(part, name)
            name = f"model.layers.{model.config.num_hidden_layers}.{inner}"
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")) and not stacked:
            stem, _, kind = name.rpartition(".")
            kinds = ["gate_proj", "up_proj"] if kind == "gate_up_proj" else [kind]
            for index, expert in enumerate(tensor):
                tensors |= {
                    f"{stem}.{index}.{k}.weight": x for k, x in zip(kinds, expert.chunk(len(kinds)), strict=True)
                }
        else:
            tensors[name] = tensor
    add_tensors(folder, tensors)
    is_wrapper = model.config.get_text_config() is not model.config
    return (AutoModelForImageTextToText if is_wrapper else AutoModelForCausalLM).from_pretrained(folder)


@pytest.fixture
def qwen(tmp_path):
    model = shrunk_model("qwen3_5_text", **QWEN)
    return save_with_head(model, outside_head(model), tmp_path / "qwen")


@pytest.mark.parametrize("kernels", [True, False])
def test_logits_equal_speculators(tmp_path, kernels):
    AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(GOLDEN / "qwen3_5_mtp")).save_pretrained(tmp_path)
    stored = load_file(GOLDEN / "qwen3_5_mtp/model.safetensors")
    add_tensors(tmp_path, {name: tensor for name, tensor in stored.items() if name.startswith("mtp.")})
    model = AutoModelForCausalLM.from_pretrained(tmp_path)
    model.lm_head.weight.data = stored["lm_head.weight"]
    model.model.embed_tokens.weight.data = stored["model.language_model.embed_tokens.weight"]
    (tokens, features, logits), drafter = golden("qwen3_5_mtp"), sp.MtpDrafter(model)
    for position in range(logits.shape[1]):
        actual = chain_logits(drafter, model, tokens, features, position, 3, kernels)
        torch.testing.assert_close(actual, logits[:, position], atol=1e-4, rtol=1e-4)


@torch.no_grad()
def outside_logits(model, head, text, path):
    """The head reads the text's hidden states, and then its own for each token of the path."""
    states = model(torch.tensor([text[:-1]]), output_hidden_states=True).hidden_states[-1]
    tokens = torch.tensor([[*text[1:], *path]])
    while True:
        count = states.shape[1]
        outputs = head.forward_layer(0, states, torch.arange(1, count + 1)[None], None, input_ids=tokens[:, :count])
        if count == tokens.shape[1]:
            return model.lm_head(outputs[0, -1])
        states = torch.cat([states, outputs[:, -1:]], 1)


FAMILIES = {
    "qwen3_5_text": QWEN,
    "qwen3_5_moe_text": QWEN,
    "qwen3_5_moe": {"wrapper": True, "text": QWEN},
    "qwen3_5_moe stacked": {"wrapper": True, "text": QWEN},  # as Qwen3.6 stores the head's experts
    "qwen3_next": {"layer_types": QWEN["layer_types"]},  # whose config does not name its head
    "mellum": MELLUM,
    # transformers looks for these families' heads under the number that their real models' last layer has.
    "glm4_moe": {"num_hidden_layers": 46},
    "deepseek_v3": {"num_hidden_layers": 61, "first_k_dense_replace": 60},
}


@pytest.mark.parametrize("family", FAMILIES)
def test_enable_finds_the_head_and_drafts_as_transformers_would(family, tmp_path, monkeypatch):
    head = outside_head(model := shrunk_model(family.split()[0], **FAMILIES[family]))
    model, seen = save_with_head(model, head, tmp_path, stacked="stacked" in family), watch(monkeypatch)
    options = {**tiny_inputs(14), "max_new_tokens": 5}
    first = sp.enable(model).generate(**options, tree_size=150)
    assert first.equal(stock(model, **options))
    assert sp.last_stats(model).by_drafter["mtp"].drafted > 0
    assert max(len(path) for _, path in seen) >= 2
    for (text, path), guess in list(seen.items())[:: 1 + len(seen) // 6]:
        assert_guess(guess, outside_logits(model, head, text, path))


@torch.no_grad()
def test_nemotrons_head_drafts_by_its_equations(tmp_path, monkeypatch):
    model = shrunk_model("nemotron_h", num_nextn_predict_layers=1)
    _, mixture, attention, _ = shrunk_model("nemotron_h").model.layers
    joining, weights = 0.1 * torch.randn(64, 128), 1 + 0.2 * torch.randn(3, 64)
    tensors = {"0.eh_proj.weight": joining}
    tensors |= zip(("0.enorm.weight", "0.hnorm.weight", "1.final_layernorm.weight"), weights, strict=True)
    for index, layer in enumerate((attention, mixture)):
        tensors |= {f"{index}.{name}": x for name, x in layer.state_dict().items() if ".experts." not in name}
    for name, stack in mixture.mixer.experts.named_parameters():
        tensors |= {f"1.mixer.experts.{index}.{name}.weight": x for index, x in enumerate(stack)}
    model.save_pretrained(tmp_path)
    add_tensors(tmp_path, {f"mtp.layers.{name}": x for name, x in tensors.items()})
    model, seen = AutoModelForCausalLM.from_pretrained(tmp_path), watch(monkeypatch)

    class Outside:
        def forward_layer(self, index, states, positions, cache, input_ids):
            def norm(x, index):
                return torch.rms_norm(x, [64], weights[index], model.config.layer_norm_epsilon)

            joined = torch.cat([norm(model.get_input_embeddings()(input_ids), 0), norm(states, 1)], -1)
            return norm(mixture(attention(joined @ joining.T)), 2)

    options = {**tiny_inputs(14), "max_new_tokens": 5}
    assert sp.enable(model).generate(**options, tree_size=150).equal(stock(model, **options))
    assert max(len(path) for _, path in seen) >= 2
    for (text, path), guess in list(seen.items())[:: 1 + len(seen) // 6]:
        assert_guess(guess, outside_logits(model, Outside(), text, path))


def test_the_first_draft_is_that_of_transformers_generator(tmp_path, monkeypatch):
    model = shrunk_model("mellum", **MELLUM)
    model, seen, theirs = save_with_head(model, outside_head(model), tmp_path), watch(monkeypatch), {}
    from transformers.generation.candidate_generator import MTPCandidateGenerator as Generator

    def record(self, input_ids, **options):
        candidates, logits = get_candidates(self, input_ids, **options)
        if logits is not None:
            theirs[tuple(input_ids[0].tolist()), ()] = logits[0, 0]
        return candidates, logits

    get_candidates, options = Generator.get_candidates, {**tiny_inputs(9), "max_new_tokens": 12}
    monkeypatch.setattr(Generator, "get_candidates", record)
    assert sp.enable(model).generate(**options, tree_size=2).equal(stock(model, **options, use_mtp=True))
    shared = theirs.keys() & seen.keys()
    assert len(shared) > 5
    for key in shared:
        assert_guess(seen[key], theirs[key])


def test_a_hybrids_next_turn_keeps_the_heads_state(tmp_path, monkeypatch):
    head = outside_head(model := shrunk_model("qwen3_5_text", **QWEN))
    model = sp.enable(save_with_head(model, head, tmp_path))
    text = torch.cat([model.generate(**tiny_inputs(50), max_new_tokens=6)[:, :47], torch.tensor([[7, 8, 9]])], 1)
    seen = watch(monkeypatch)
    assert model.generate(text, max_new_tokens=4, tree_size=8).equal(stock(model, input_ids=text, max_new_tokens=4))
    assert sp.last_stats(model).reused_tokens == 42
    assert seen
    for (text, path), guess in seen.items():
        assert_guess(guess, outside_logits(model, head, text, path))


def test_a_head_trained_in_the_outside_convention_is_accepted(tmp_path):
    head = outside_head(model := shrunk_model("qwen3_5_text", vocab_size=16, **QWEN))
    texts = answers(model)
    with torch.no_grad():
        hidden = model(texts[:, :-2], output_hidden_states=True).hidden_states[-1]

    def logits():
        positions = torch.arange(hidden.shape[1])[None]
        return model.lm_head(head.forward_layer(0, hidden, positions, None, input_ids=texts[:, 1:-1]))

    fit(head.layers.parameters(), logits, texts[:, 2:], steps=60)
    drafter = sp.MtpDrafter(model := save_with_head(model, head, tmp_path))
    assert acceptance(model, drafter, texts) > 0.95
    drafter.target_layers, drafter._ready = [0], None
    assert acceptance(model, drafter, texts) < 0.8


def test_a_checkpoint_without_its_head_drafts_without_one(qwen, tmp_path, recwarn):
    qwen.save_pretrained(tmp_path / "tuned")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "tuned")
    assert [one.drafter_type for one in sp.load_drafter(model).drafters] == ["suffix", "recycling"]
    assert not recwarn
    with pytest.raises(ValueError, match="tuned does not hold the weights"):
        sp.MtpDrafter(model)
    with pytest.raises(ValueError, match="names no multi-token head"):
        sp.MtpDrafter(tiny_model())
    model.config.name_or_path = "team/cached-elsewhere"
    with pytest.warns(UserWarning, match="without the model's own head.*nor in the Hub's cache"):
        assert not own_heads(model)


@pytest.mark.parametrize("matrix", [torch.zeros(3, 3), torch.zeros(64, 128, dtype=torch.float8_e4m3fn), None])
def test_a_damaged_quantised_or_incomplete_head_is_left_out_with_a_warning(qwen, tmp_path, matrix):
    path = shutil.copytree(tmp_path / "qwen", tmp_path / "damaged") / "model.safetensors"
    tensors = load_file(path) | {"mtp.fc.weight": matrix}
    save_file({name: x.clone() for name, x in tensors.items() if x is not None}, path, {"format": "pt"})
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "damaged")
    with pytest.warns(UserWarning, match="without the model's own head.*damaged cannot be loaded"):
        assert len(sp.load_drafter(model).drafters) == 2


def test_a_head_that_cannot_run_is_left_out_with_a_warning(tmp_path):
    model = shrunk_model("mellum", num_mtp_layers=1)  # it has no rotary frequencies for its head's sliding layer
    model, options = save_with_head(model, outside_head(model), tmp_path), {**tiny_inputs(5), "max_new_tokens": 4}
    with pytest.warns(UserWarning, match="without the model's own head.*cannot run"):
        assert sp.enable(model).generate(**options).equal(stock(model, **options))


def test_a_sharded_checkpoint_in_the_hubs_cache_is_found_without_the_network(qwen, tmp_path, monkeypatch):
    snapshot = shutil.copytree(tmp_path / "qwen", tmp_path / "hub/models--team--qwen/snapshots/abc")
    tensors = load_file(snapshot / "model.safetensors")
    parts = {name: f"model.safetensors-{1 + name.startswith('mtp')}.safetensors" for name in tensors}
    for part in set(parts.values()):
        save_file({name: tensors[name] for name in parts if parts[name] == part}, snapshot / part)
    (snapshot / "model.safetensors").unlink()
    (snapshot / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": parts}))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    qwen.config.name_or_path = "team/qwen"
    assert sp.MtpDrafter(qwen).head.layer.eh_proj.weight.equal(tensors["mtp.fc.weight"])


def test_another_target_is_refused_by_name(qwen):
    drafter = sp.MtpDrafter(qwen)
    with pytest.raises(ValueError, match=r"trained for .*qwen and does not fit llama"):
        sp.enable(tiny_model(), drafter)
    with pytest.raises(ValueError, match=r"hidden sizes.*64, 4\) and .*32, 4"):
        sp.enable(shrunk_model("qwen3_5_text", hidden_size=32, **QWEN), drafter)


@pytest.mark.parametrize("form", ["saved", "q8_0", "bf16"])
def test_the_head_goes_along_with_its_drafter_and_its_model(qwen, form, tmp_path):
    drafter = sp.load_drafter(sp.quantize(qwen, "q8_0") if form == "q8_0" else qwen)
    if form == "saved":
        drafter.save_pretrained(tmp_path / "drafter")
        drafter = sp.load_drafter(qwen, tmp_path / "drafter")
    model, options = qwen.bfloat16() if form == "bf16" else qwen, {**tiny_inputs(7, 4), "max_new_tokens": 9}
    expected = ours(sp.enable(model, None), **options)
    assert ours(model, **options, assistant_model=drafter, tree_size=12).equal(expected)
    assert sp.last_stats(model).by_drafter["mtp"].drafted > 0


@pytest.mark.parametrize(("recent", "scored"), [([3, 4, 250], {*range(64), 250}), ([3, 200, 250], set(range(300)))])
def test_a_trimmed_output_scores_the_first_and_recent_tokens_unless_the_text_is_mostly_rare(model, recent, scored):
    weights = Weights(model)
    output, hidden = TrimmedOutput(weights, 64), 3 * model.lm_head.weight.detach()[[250, 120]]
    (candidates := Candidates(output.vocabulary)).add(recent, weights)
    logits = model.lm_head(hidden).detach().masked_fill(torch.tensor([t not in scored for t in range(300)]), -torch.inf)
    for *guess, expected in zip(*output.top(hidden, [candidates] * 2, weights), logits, strict=True):
        assert_guess(guess, expected)


def drafted_by_head(model, **options):
    """Require stock's tokens, and count the head's drafts."""
    call = {**tiny_inputs(7), "max_new_tokens": 6}
    assert model.generate(**call, **options, tree_size=12).equal(stock(model, **call))
    assert sp.last_stats(model).fallback is None
    return sp.last_stats(model).by_drafter.get("mtp", sp.DraftCounts()).drafted


def test_the_automatic_head_follows_a_model_that_changes(qwen):
    assert drafted_by_head(sp.enable(qwen))
    qwen.resize_token_embeddings(340, mean_resizing=False)
    qwen.lm_head.weight.data[300:] = 3 * qwen.lm_head.weight.data[:40]
    assert drafted_by_head(qwen)
    assert drafted_by_head(qwen.double())


def test_the_automatic_head_gives_up_where_it_cannot_run(qwen, tmp_path):
    (drafter := sp.load_drafter(qwen)).save_pretrained(tmp_path / "drafter")
    qwen.save_pretrained(tmp_path / "tuned")
    tuned = AutoModelForCausalLM.from_pretrained(tmp_path / "tuned")
    assert not drafted_by_head(sp.enable(tuned, tmp_path / "drafter"))
    assert drafted_by_head(sp.enable(tuned, drafter))  # the head that is already loaded fits a fine-tune
    assert not drafted_by_head(sp.enable(tiny_model(), drafter))
    assert drafted_by_head(sp.enable(qwen, drafter))
    assert not drafted_by_head(qwen, assistant_model=sp.load_drafter(qwen, own_head=False))


def test_the_head_is_found_under_adapters_on_the_tables(qwen):
    from peft import LoraConfig, get_peft_model

    adapted = get_peft_model(qwen, LoraConfig(target_modules=["lm_head", "embed_tokens"], init_lora_weights=False))
    sp.enable(adapted.eval())
    assert drafted_by_head(qwen)


def test_drafters_that_are_loaded_for_each_call_share_the_heads_state(qwen):
    text = tiny_inputs(40)["input_ids"]
    sp.enable(qwen, None)
    for _ in range(3):
        text = qwen.generate(text, max_new_tokens=4, assistant_model=sp.load_drafter(qwen))
    (entry,) = attachment_of(qwen).prefixes._entries
    (head,) = entry.kept.heads.values()
    assert sp.last_stats(qwen).reused_tokens > 0
    assert head.length == entry.kept.length - 1


def test_a_wrapper_that_asks_only_for_layers_gets_no_drafts_from_the_head(qwen):
    class Wrapper(sp.Drafter):
        needs = Needs(frozenset({3}))

        def start(self, prompt, target):
            return inner.start(prompt, target)

    inner = sp.load_drafter(qwen)
    assert not drafted_by_head(sp.enable(qwen, Wrapper()))
