"""Training heads: that they learn, resume, scale, and lose nothing."""

import errno
import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from parity import stock
from tiny import tiny_inputs, tiny_model
from trained import QUICK, SHAPES, prompts, train
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import hf_specprefill as sp
from hf_specprefill import hub
from hf_specprefill.training import collect, stages
from hf_specprefill.training.examples import Examples
from hf_specprefill.training.settings import read_settings
from hf_specprefill.training.store import StateStore

TWO_STAGES = {"teacher_epochs": 1, "distil_epochs": 1, "blend_epochs": 0.5, "l1_weight": 1.0, "teacher_window": 3}


def acceptance(head):
    return head.config.training["acceptance"]["head"]


def assert_same_weights(first, second, tolerance=0.0):
    torch.testing.assert_close(first.head.state_dict(), second.head.state_dict(), atol=tolerance, rtol=0)


@pytest.mark.parametrize("kind", SHAPES)
def test_acceptance_rises(kind, tmp_path):
    model = tiny_model(initializer_range=0.04)  # the usual tiny model is too chaotic for its text to be learned
    options = {"count": 120, "temperature": 0.05, "label_temperature": 0, "spec_steps": 0, "work": tmp_path / "work"}
    before, after = (acceptance(train(model, kind, tmp_path / str(n), epochs=n, **options).head) for n in (0, 3))
    assert after["tokens_per_pass"] > 1.2 * before["tokens_per_pass"]
    assert all(late > early + 0.1 for early, late in zip(before["by_depth"], after["by_depth"], strict=True))
    assert len(after["by_depth"]) == 3


@pytest.mark.parametrize("kind", SHAPES)
def test_the_papers_form_trains_with_tables_of_its_own(model, kind, tmp_path):
    recipe = {**TWO_STAGES, "label_temperature": 0, "sampled_tokens": 0}
    drafter = train(model, kind, tmp_path / "head", shape={"borrow": False}, **recipe)
    options = {**tiny_inputs(6), "max_new_tokens": 30}
    assert (
        sp.enable(model, type(drafter).from_pretrained(tmp_path / "head"))
        .generate(**options, tree_size=60)
        .equal(stock(model, **options))
    )
    assert sp.last_stats(model).accepted > 0


def test_each_stage_trains_only_its_own_parameters(model, tmp_path, monkeypatch):
    moved, run = {}, stages.Stage.forward

    def watch(stage, *arguments):
        now = {name: parameter.detach().clone() for name, parameter in stage.named_parameters()}
        first, _ = moved.setdefault(stage.name, (now, set()))
        moved[stage.name] = first, {".".join(name.split(".")[:2]) for name in now if not now[name].equal(first[name])}
        return run(stage, *arguments)

    monkeypatch.setattr(stages.Stage, "forward", watch)
    train(model, "dlite", tmp_path / "head", **TWO_STAGES)
    teaching, distilling, last = (moved[name] for name in ("teacher", "distillation", "end to end"))
    assert {name.partition(".")[0] for name in teaching[1]} == {"teacher"}
    assert "head.layers" in distilling[1]
    assert last[1] == distilling[1] | {"head.sequential_head"} != distilling[1]
    name = "sequential_head.state_proj.weight"
    assert distilling[0][f"head.{name}"].equal(distilling[0][f"teacher.{name}"])
    assert not distilling[0][f"head.{name}"].equal(teaching[0][f"head.{name}"])


def test_spec_training_moves_its_token_and_leaves_the_rest(model, tmp_path):
    short, long = (train(model, "owl", tmp_path / str(n), spec_steps=n).head.state_dict() for n in (1, 4))
    assert {name for name in short if not short[name].equal(long[name])} == {n for n in short if n.startswith("spec.")}


def test_the_store_holds_the_targets_answers_and_states(model, tokenizer, tmp_path):
    train(model, "dlite", tmp_path / "head", count=9, temperature=0, answer_batch_size=4, max_steps=1)
    examples = Examples(StateStore(tmp_path / "head-work", {}, [0, 1]), 0.3)
    assert not set(examples.validation_rows) & set(examples.training_rows)
    assert sorted(examples.shuffled(1).tolist()) == sorted(examples.training.tolist())
    for row, (index, prompt, answer) in enumerate(examples.answers):
        assert prompt == tokenizer.encode(prompts(9)[index])
        text = stock(model, input_ids=torch.tensor([prompt]), max_new_tokens=24)
        assert text[0].tolist() == prompt + answer
        hidden = torch.stack(model(text, output_hidden_states=True).hidden_states[1:], 2)[0, len(prompt) - 1 : -2]
        torch.testing.assert_close(examples.states(examples.places(row), [0, 1]).float(), hidden, atol=0.02, rtol=0.01)
        batch = examples.batch(examples.places(row)[-2:], 3, 4)
        assert batch.valid.tolist() == [[True, True, False], [True, False, False]]
        assert batch.top_tokens[0, :2, 0].tolist() == answer[-2:]
        assert batch.recent[0].tolist() == answer[-6:-2][::-1]


def test_given_answers_are_read_and_not_generated(model, tokenizer, tmp_path):
    chats = [[{"role": "user", "content": text}, {"role": "assistant", "content": text[::-1]}] for text in prompts(4)]
    recipe = sp.Recipe(use_answers=True, max_steps=1, spec_steps=0)
    sp.train(model, sp.OwlConfig(width=8), chats, tmp_path / "head", recipe=recipe, tokenizer=tokenizer)
    lines = (tmp_path / "head-work/answers.jsonl").read_text().splitlines()
    assert [json.loads(line)["messages"] for line in lines] == chats


@pytest.mark.parametrize(("kind", "fatal_write"), [("owl", 2), ("owl", 8), ("owl", 17), ("dlite", 14)])
def test_a_full_disk_loses_nothing_and_the_run_resumes_exactly(model, kind, fatal_write, tmp_path, monkeypatch):
    monkeypatch.setattr(collect, "_SHARD_TOKENS", 96)
    recipe = {**TWO_STAGES, "checkpoint_seconds": 0, "answer_batch_size": 4}
    written, fsync = [], os.fsync

    def fill(descriptor):
        if len(written) == limit:
            raise OSError(errno.ENOSPC, "No space left on device")
        written.append(fsync(descriptor))

    monkeypatch.setattr(os, "fsync", fill)
    limit = None
    expected = train(model, kind, tmp_path / "whole", **recipe)
    whole, limit = len(written), len(written) + fatal_write
    with pytest.raises(OSError, match=r"broken-work.*No space left"):
        train(model, kind, tmp_path / "broken", **recipe)
    assert not list(tmp_path.rglob("*.tmp"))
    assert all(parameter.requires_grad for parameter in model.parameters())
    limit = None
    assert_same_weights(train(model, kind, tmp_path / "broken", **recipe), expected)
    assert len(written) <= 2 * whole + 2  # nothing that was saved is done again


def test_a_budget_cuts_both_steps_short(model, tmp_path):
    record = train(model, "owl", tmp_path / "head", count=50, minutes=0, epochs=1e6, spec_steps=10**6).head.config
    assert record.training["prompts"] + record.training["validation_prompts"] == 2


@pytest.mark.parametrize("form", ["lora", "4-bit"])
def test_the_target_is_frozen_and_only_the_head_is_saved(form, tmp_path):
    model = tiny_model(hidden_size=64, intermediate_size=128, head_dim=16)
    if form == "lora":
        from peft import LoraConfig, get_peft_model

        model = get_peft_model(model, LoraConfig(init_lora_weights=False, lora_dropout=0.5)).train()
    else:
        model.save_pretrained(tmp_path / "model")
        quantised = BitsAndBytesConfig(load_in_4bit=True)
        model = AutoModelForCausalLM.from_pretrained(
            tmp_path / "model", quantization_config=quantised, device_map="cpu"
        )
    before = [(p.detach().clone(), p.requires_grad) for p in model.parameters()], model.training, torch.get_rng_state()
    drafter = train(model, "owl", tmp_path / "head")
    for parameter, (value, trainable) in zip(model.parameters(), before[0], strict=True):
        assert (parameter.equal(value), parameter.requires_grad, parameter.grad) == (True, trainable, None)
    assert model.training == before[1]
    assert torch.get_rng_state().equal(before[2])
    assert set(hub.read_tensors(tmp_path / "head/drafter.safetensors")[1]) == set(drafter.head.state_dict())
    options = {**tiny_inputs(6), "max_new_tokens": 30}
    expected = model.eval().generate(**options)
    assert sp.enable(model, drafter).generate(**options, tree_size=40).equal(expected)
    assert sp.last_stats(model).accepted > 0


def test_two_processes_train_what_one_does(model_folder, run, tmp_path):
    (tmp_path / "prompts.txt").write_text("\n".join(prompts(12)))
    settings = {**QUICK, **SHAPES["owl"][1], "dropout": 0, "spec_batch_size": 2, "learning_rate": 1e-3}
    command = ["train", "owl", model_folder, "--data", tmp_path / "prompts.txt", "--device", "cpu"]
    command += [f"--set={name}={value}" for name, value in settings.items()]
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    launch += [f"--master-port={port}", "-m", "hf_specprefill", *command, "--out", tmp_path / "two"]
    done = subprocess.run(launch, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("tokens per pass") == 2  # with and without [SPEC], from one of the processes
    assert len(list(tmp_path.glob("two-work/states-*"))) == 2
    run(*command, "--out", tmp_path / "one")
    one, two = (sp.OwlDrafter.from_pretrained(tmp_path / name) for name in ("one", "two"))
    assert (tmp_path / "one-work/answers.jsonl").read_text() == (tmp_path / "two-work/answers.jsonl").read_text()
    assert_same_weights(one, two, 1e-3)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "holds no prompts"),
        ('{"prompt": "a"}\n{"prompt": ', "data.jsonl:2: not valid JSON"),
        ('{"prompt": "a"}\n{"question": "b"}', "data.jsonl:2: expected a prompt"),
        ('{"messages": [{"content": "a"}]}', "data.jsonl:1: a message needs a role"),
        ('{"messages": [{"role": "assistant", "content": "a"}]}', "data.jsonl:1: expected a prompt"),
        ('{"prompt": "a \\ud800"}', "data.jsonl:1: .* not valid Unicode"),
        ('{"prompt": "a"}\n{"prompt": "a"}', "at least two prompts"),
    ],
)
def test_bad_data_gets_one_line(run, model_folder, content, message, tmp_path):
    (tmp_path / "data.jsonl").write_text(content)
    arguments = ["--data", tmp_path / "data.jsonl", "--out", tmp_path / "head", "--set", "max_new_tokens=4"]
    error = run("train", "dlite", model_folder, *arguments, code=1).err.splitlines()[-1]
    assert re.match(f"error: .*{message}", error)
    assert not (tmp_path / "head").exists()


def test_a_work_folder_is_shared_by_heads_but_not_by_data(model, tmp_path):
    train(model, "dlite", tmp_path / "first", work=tmp_path / "work", max_steps=1)
    files = {path: path.stat().st_mtime_ns for path in tmp_path.glob("work/*.safetensors")}
    train(model, "owl", tmp_path / "second", work=tmp_path / "work", max_steps=1)
    with pytest.raises(ValueError, match="other prompts"):
        train(model, "owl", tmp_path / "third", work=tmp_path / "work", count=5)
    with pytest.raises(ValueError, match="other target"):
        train(tiny_model(seed=1), "owl", tmp_path / "third", work=tmp_path / "work")
    assert files == {path: path.stat().st_mtime_ns for path in files}
    (tmp_path / "answers.jsonl").write_text("Mine.")
    with pytest.raises(ValueError, match="would be replaced"):
        train(model, "owl", tmp_path / "third", work=tmp_path)


@pytest.mark.parametrize(
    "path", sorted(Path(__file__).parents[1].glob("trainers/recipes/*.json")), ids=lambda p: p.stem
)
def test_the_recipes_are_valid(path):
    config, recipe = read_settings(path.stem.partition("-")[0], path, ["seed=3"])
    settings = {**config.settings(), **vars(recipe)}
    assert settings.items() >= {**json.loads(path.read_text())["settings"], "seed": 3}.items()
