"""Exporting OWL heads as Arctic LSTM speculators."""

import errno
import json
import shlex

import pytest
import torch
from parity import stock
from safetensors.torch import load_file
from test_published_heads import GATES, HIDDEN, arctic, arctic_logits, logits_of
from tiny import VOCAB, tiny_inputs, tiny_model
from trained import prompts

import hf_specprefill as sp
from hf_specprefill.drafters.heads.dlite import DLiteHead
from hf_specprefill.drafters.heads.owl import OwlHead

TARGET = {"target_hidden_size": HIDDEN, "num_target_layers": 2, "vocab_size": VOCAB, "target_model_type": "llama"}


def random_owl(**changes):
    torch.manual_seed(0)
    settings = {**TARGET, "base_model_name_or_path": "team/target", "borrow": False, "width": 20, "spec_rank": 0}
    head = OwlHead(sp.OwlConfig(**settings | changes)).eval().requires_grad_(False)
    for parameter in head.parameters():
        parameter += 0.2 * torch.randn_like(parameter)
    return sp.OwlDrafter(head)


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def assert_same_logits(drafter, folder, model):
    states, back = torch.randn(2, HIDDEN), sp.OwlDrafter.from_pretrained(folder)
    assert logits_of(back, model, states).equal(logits_of(drafter, model, states))


@pytest.mark.parametrize("changes", [{}, {"scale_input": False}, {"n_predict": 1}, {"n_predict": 5, "width": HIDDEN}])
def test_an_export_gives_the_same_logits_through_our_loader_and_through_arctics_equations(model, changes, tmp_path):
    drafter, states = random_owl(**changes), torch.randn(2, HIDDEN)
    assert sp.export_arctic(drafter, tmp_path / "out") == tmp_path / "out"
    assert_same_logits(drafter, tmp_path / "out", model)
    config, tensors = (
        json.loads((tmp_path / "out/config.json").read_text()),
        load_file(tmp_path / "out/model.safetensors"),
    )
    torch.testing.assert_close(logits_of(drafter, model, states), arctic_logits(config, tensors, states[-1]))


def test_the_files_hold_what_arctic_inference_reads(tmp_path):
    sp.export_arctic(random_owl(n_predict=4), tmp_path)
    assert set(files(tmp_path)) == {"config.json", "model.safetensors"}
    config = json.loads((tmp_path / "config.json").read_text())
    expected = {"architectures": ["ArcticLSTMSpeculatorPreTrainedModel"], "base_model_archs": ["LlamaForCausalLM"]}
    expected |= {"model_type": "mlp_speculator", "method": "sum_lstm", "tie_weights": True, "tie_lstm_embs": True}
    expected |= {"input_hidden_dim": HIDDEN, "inner_dim": "20", "proj_dim": "20", "emb_dim": "20", "vocab_size": VOCAB}
    expected |= {"n_predict": 4, "top_k_tokens_per_head": [1, 1, 1, 1], "scale_input": True}
    assert {name: config[name] for name in expected} == expected
    names = {f"{gate}_{part}.weight" for gate in GATES for part in ("emb.0", "proj.0", "proj.1")}
    names |= {f"{norm}_ln.0.{part}" for norm in ("cell", "state") for part in ("weight", "bias")}
    assert set(load_file(tmp_path / "model.safetensors")) == {*names, "head.0.weight"}


def test_the_advised_command_trains_a_head_that_exports(run, model, model_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "prompts.jsonl").write_text("".join(json.dumps({"prompt": text}) + "\n" for text in prompts(8)))
    random_owl(borrow=True, base_model_name_or_path=model_folder).save_pretrained("borrowing")
    error = run("export", "borrowing", "out", code=1).err
    assert "borrows the target's embedding" in error and not (tmp_path / "out").exists()
    advised = shlex.split(error.partition("run: hf-specprefill ")[2])
    run(*advised, "--out", "head", "--set", "max_new_tokens=8", "--set", "max_steps=3")

    result = run("export", "head", "out")
    assert "note:" not in result.err
    settings = json.loads(shlex.split(result.out.splitlines()[-1])[-1])
    trained = sp.OwlDrafter.from_pretrained("head")
    depth = trained.head.config.n_predict
    assert settings == {"method": "arctic", "model": str(tmp_path / "out"), "num_speculative_tokens": depth}
    assert_same_logits(trained, "out", model)
    options = {**tiny_inputs(6), "max_new_tokens": 12}
    assert sp.enable(model, "out").generate(**options, tree_size=8).equal(stock(model, **options))
    with pytest.raises(ValueError, match="the families are llama and qwen3"):
        sp.enable(tiny_model("qwen3"), "out")


def test_the_spec_token_and_the_rest_of_a_hybrid_are_left_out_with_a_note(run, model, tmp_path):
    owl = random_owl(spec_rank=4)
    sp.HybridDrafter(sp.RecyclingDrafter(), sp.HowlDrafter(owl)).save_pretrained(tmp_path / "hybrid")
    notes = run("export", tmp_path / "hybrid", tmp_path / "out").err
    assert "note: Only the OWL head of this HybridDrafter" in notes and "note: The [SPEC] token is left out" in notes
    assert_same_logits(
        sp.HybridDrafter.from_pretrained(tmp_path / "hybrid").drafters[1].drafters[1], tmp_path / "out", model
    )


def with_another_tensor():
    drafter = random_owl()
    drafter.head.register_buffer("unheard_of", torch.ones(1))
    return drafter


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: random_owl(tie_lstm_embs=False), "tie_lstm_embs=false.*train owl team/target "),
        (lambda: sp.DLiteDrafter(DLiteHead(sp.DLiteConfig(**TARGET, target_layer_ids=[1]))), "DLiteDrafter has none"),
        (sp.SuffixDrafter, "SuffixDrafter has none.*train owl MODEL "),
        (lambda: sp.HybridDrafter(random_owl(), random_owl()), "holds 2 OWL heads"),
        (with_another_tensor, "no place for its tensor unheard_of"),
        (lambda: random_owl(target_model_type=None), "--architecture"),
        (lambda: random_owl().head, "head must be a drafter"),
    ],
)
def test_what_cannot_be_exported_is_refused_before_anything_is_written(make, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        sp.export_arctic(make(), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_the_targets_classes_follow_its_family_or_are_given(run, tmp_path):
    def written():
        return json.loads((tmp_path / "out/config.json").read_text())["base_model_archs"]

    sp.export_arctic(random_owl(target_model_type="gemma3_text"), tmp_path / "out")
    assert written() == ["Gemma3ForCausalLM", "Gemma3ForConditionalGeneration"]
    assert sp.OwlDrafter.from_pretrained(tmp_path / "out").head.config.target_model_type == "gemma3_text"
    random_owl().save_pretrained(tmp_path / "head")
    run("export", tmp_path / "head", tmp_path / "out", "--architecture", "OneModel", "--architecture", "OtherModel")
    assert written() == ["OneModel", "OtherModel"]
    with pytest.raises(ValueError, match="a list of class names"):
        sp.export_arctic(random_owl(), tmp_path / "out", architectures="LlamaForCausalLM")


@pytest.mark.parametrize("content", ["the head", "a model", "another speculator", "notes", "a file"])
def test_a_folder_that_holds_something_else_is_left_alone(content, model, tmp_path):
    write = {"the head": random_owl().save_pretrained, "a model": model.save_pretrained, "another speculator": arctic}
    write.get(content, lambda folder: (folder / "notes").write_text("Mine."))(tmp_path)
    before = files(tmp_path)
    with pytest.raises(ValueError, match="holds something else"):
        sp.export_arctic(random_owl(), tmp_path / "notes" if content == "a file" else tmp_path)
    assert files(tmp_path) == before


def test_a_full_disk_leaves_an_earlier_export_as_it_was(tmp_path, monkeypatch):
    def fill_the_disk(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    before = files(sp.export_arctic(random_owl(), tmp_path))
    monkeypatch.setattr("hf_specprefill.drafters.heads.export.save_file", fill_the_disk)
    with pytest.raises(OSError, match="as it was"):
        sp.export_arctic(random_owl(width=24), tmp_path)
    assert files(tmp_path) == before
