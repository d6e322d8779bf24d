"""Training heads: that they learn, resume, scale, and lose nothing."""

import errno
import itertools
import json
import os
import random
import re
import socket
import string
import subprocess
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from parity import stock
from tiny import tiny_inputs, tiny_model
from trained import QUICK, SHAPES, head_config, prompts, train, trained_head
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import hf_specprefill as sp
from hf_specprefill import hub
from hf_specprefill.drafters.heads.card import describe_gain
from hf_specprefill.drafters.heads.dlite import DLiteHead
from hf_specprefill.drafters.heads.owl import OwlHead
from hf_specprefill.drafters.weights import Weights
from hf_specprefill.training import answers, collect, losses, stages, trainer
from hf_specprefill.training.examples import Examples, History
from hf_specprefill.training.progress import Progress
from hf_specprefill.training.settings import read_settings
from hf_specprefill.training.store import StateStore
from hf_specprefill.training.teacher import Teacher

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


def test_joint_spec_training_moves_the_whole_head(model, tmp_path):
    short, long = (train(model, "owl", tmp_path / str(n), spec_steps=n, spec_joint_rate=0.1).head for n in (1, 4))
    assert not any(map(torch.equal, short.parameters(), long.parameters()))


def test_a_teacher_sees_three_layers_of_a_window_that_reaches_into_the_prompt(tmp_path):
    model = tiny_model(num_hidden_layers=6)
    train(model, "dlite", tmp_path / "head", count=9, temperature=0, answer_batch_size=4, max_steps=1, **TWO_STAGES)
    examples = Examples(StateStore(tmp_path / "head-work", {}, [0, 3, 5]), 0.3)
    places = torch.cat([examples.places(4)[[5, 1]], examples.places(7)[:1], examples.places(2)[[20]]])
    histories = examples.histories(places, [0, 3, 5], 4)
    assert [one.members.tolist() for one in histories] == [[3], [0, 1], [2]]
    for history, row, offsets in zip(histories, (2, 4, 7), ([20], [5, 1], [0]), strict=True):
        _, prompt, answer = examples.answers[row]
        hidden = model(torch.tensor([prompt + answer]), output_hidden_states=True).hidden_states
        first, own = max(0, len(prompt) - 1 + min(offsets) - 4), [len(prompt) - 1 + offset for offset in offsets]
        expected = torch.stack([hidden[1], hidden[4], hidden[6]], 2)[0, first : max(own)]
        torch.testing.assert_close(history.states.float(), expected, atol=0.05, rtol=0.01)
        assert (history.positions + first).tolist() == own


@pytest.mark.parametrize("borrow", [True, False])
def test_a_teacher_is_its_student_with_a_window_of_history(model, borrow):
    settings = {**trained_head("dlite").config.settings(), "borrow": borrow, "width": 48, "num_hidden_layers": 2}
    student, weights = DLiteHead(sp.DLiteConfig(**settings)), Weights(model)
    teacher, history = Teacher(student, 3, torch.randn(20, 3, 48)), torch.randn(9, 3, 48)
    states, tokens = torch.randn(3, 2, 48), torch.tensor([[4, 5], [6, 7], [8, 9]])

    def queries(rows, history, positions):
        seen = [History(torch.arange(len(rows)), history, torch.tensor(positions))]
        return teacher.unroll(states[rows], tokens[rows], weights, seen)

    together = queries([0, 1, 2], history, [9, 0, 5])
    close = partial(torch.testing.assert_close, atol=1e-4, rtol=1e-4)
    close(together[0], queries([0], history[6:], [3])[0])
    close(together[1], student.unroll(states, tokens, weights)[1])
    close(together[2], queries([2], history[2:5], [3])[0])
    assert not together[2].allclose(queries([2], history[3:5], [2])[0], atol=1e-3)
    assert not together[2].allclose(queries([2], history[[3, 2, 4]], [3])[0], atol=1e-3)


def test_a_run_with_the_first_releases_teacher_goes_on(tmp_path, monkeypatch):
    """Its work folder has neither the first layer nor the prompts' states, and its teacher has no fused history."""
    model, work = tiny_model(num_hidden_layers=6), tmp_path / "work"
    options = {"work": work, "shape": {"followers": False}, "checkpoint_seconds": 0, **TWO_STAGES}
    train(model, "dlite", tmp_path / "first", work=work, max_steps=1)
    write, paths = hub.write_tensors, []

    def write_as_released(path, header, tensors):
        if header.get("position", {}).get("stage") == 1 and header["position"]["step"] == 2:
            write(path, {**header, "format_version": 1}, {n: x for n, x in tensors.items() if ".history_" not in n})
            raise KeyboardInterrupt
        paths.append(path)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(hub, "write_tensors", write_as_released)
        train(model, "dlite", tmp_path / "head", **options)
    stored = hub.read_tensors(paths[0])[1]
    train(model, "dlite", tmp_path / "head", **options)
    header, ended = hub.read_tensors(paths[0])
    assert header["position"]["stage"] == 3
    assert all(ended[name].equal(tensor) for name, tensor in stored.items() if name.startswith("teacher."))


def test_the_students_stages_share_one_schedule(model, tmp_path, monkeypatch):
    rates, rate = {}, trainer.Trainer._learning_rate
    record = lambda self, stage, progress: rates.setdefault(stage.name, []).append(rate(self, stage, progress)) or 0.0  # noqa: E731
    monkeypatch.setattr(trainer.Trainer, "_learning_rate", record)
    train(model, "dlite", tmp_path / "head", **TWO_STAGES)
    student = rates["distillation"] + rates["end to end"]
    assert student == sorted(student, reverse=True)
    assert (
        rates["teacher"][-1] < 0.2 * QUICK["learning_rate"] < 0.7 * QUICK["learning_rate"] < rates["distillation"][-1]
    )


@pytest.mark.parametrize(("kind", "recipe"), [("owl", {"spec_batch_size": 3}), ("dlite", TWO_STAGES)])
def test_accumulated_parts_train_what_a_whole_batch_does(model, kind, recipe, tmp_path):
    options = {"dropout": 0, "learning_rate": 1e-3, "depth_share": 0.6, "soft_weight": 1, **recipe}
    whole, parts = (train(model, kind, tmp_path / str(n), accumulation_steps=n, **options) for n in (1, 3))
    assert_same_weights(whole, parts, 1e-3)


@pytest.mark.parametrize("divisor", [1, 8])
def test_soft_labels_are_the_targets_whole_distribution(divisor, tmp_path, monkeypatch):
    model = tiny_model("granite", logits_scaling=divisor)
    labelled, soft = [], losses.against_soft_labels

    def watch(stage, guesses, batch, columns):
        labelled.append((batch.top_tokens[batch.valid], batch.top_probabilities[batch.valid]))
        return against_target(stage, guesses, batch, columns)

    def check(guesses, columns, final_states, weights):
        logits = model.lm_head(final_states.float())
        torch.testing.assert_close(logits.gather(1, labelled[-1][0]).softmax(-1), labelled[-1][1], atol=0.02, rtol=0)
        exact, flat = (soft((scale * logits).log_softmax(-1), columns, final_states, weights) for scale in (1, 0.8))
        assert (exact < flat).all()
        labelled.append(None)
        return soft(guesses, columns, final_states, weights)

    against_target = stages.Stage.against_target
    monkeypatch.setattr(stages.Stage, "against_target", watch)
    monkeypatch.setattr(losses, "against_soft_labels", check)
    train(model, "dlite", tmp_path / "head", soft_weight=1, sampled_tokens=0, max_steps=1, depth_share=0.5)
    assert labelled[-1] is None
    assert 64 < len(labelled[0][0]) <= 64 + 32 + 16


def test_a_head_with_followers_learns_to_copy(model, tokenizer, tmp_path, monkeypatch):
    def agree(row, state, tokens, probabilities, *others):
        """The tiny target cannot copy, so it is made to be sure of the given answer."""
        append(row, state, [row.given[len(row.tokens)], *tokens[1:]], [1.0] + [0.0] * 15, *others)

    append = answers._append
    monkeypatch.setattr(answers, "_append", agree)
    generator = random.Random(0)
    texts = ["".join(generator.sample(string.ascii_uppercase, 14)) for _ in range(100)]
    chats = [[{"role": "user", "content": text}, {"role": "assistant", "content": text}] for text in texts]
    options = {"recipe": sp.Recipe(**QUICK, use_answers=True), "tokenizer": tokenizer, "work": tmp_path / "work"}
    blind, told = (
        sp.train(model, head_config("dlite", followers=flag), chats, tmp_path / str(flag), **options).head
        for flag in (False, True)
    )
    assert max(acceptance(blind)["by_depth"]) < 0.3
    assert min(acceptance(told)["by_depth"]) > 0.9


def test_the_bars_follow_the_clock_under_a_budget(model, tmp_path, monkeypatch):
    shown, clock = {}, itertools.count()
    monkeypatch.setattr(Progress, "show", lambda bar, done, note: shown.setdefault(bar.desc, []).append(done))
    for module in (collect, trainer):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=clock.__next__))
    train(model, "dlite", tmp_path / "head", count=400, minutes=1, epochs=1e6, answer_batch_size=1)
    assert shown.keys() == {"Answering", "Training head"}
    for shares in shown.values():
        assert shares == sorted(shares)
        assert shares[0] < 0.2 < 0.9 < shares[-1]


def test_the_result_stands_beside_the_default_drafters(run, model_folder, tmp_path):
    (tmp_path / "prompts.txt").write_text("\n".join(prompts(12)))
    options = ["--data", tmp_path / "prompts.txt", "--out", tmp_path / "head", "--set", "max_new_tokens=12"]
    printed = run("train", "dlite", model_folder, *options, "--set", "epochs=0").out
    figures = sp.DLiteDrafter.from_pretrained(tmp_path / "head").head.config.training["beside_default"]
    sentence = f"default drafter gives {figures['without']:.2f} tokens a pass, and {figures['with']:.2f} with this head"
    assert sentence in printed
    assert sentence in (tmp_path / "head/README.md").read_text()
    assert describe_gain({"without": 2.0, "with": 2.5}).endswith("25% more.")
    assert describe_gain({"without": 2.0, "with": 2.02}).endswith("unlikely to help.")
    helped = trained_head("dlite").config.training["beside_default"]
    assert helped["with"] > helped["without"] >= 1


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


@pytest.mark.slow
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


@pytest.mark.parametrize(
    ("method", "n_layers", "vocab_size", "n_processes", "gigabytes"),
    [("dlite", 36, 151_936, 32, 80), ("owl", 32, 128_256, 8, 141)],
)
def test_the_papers_recipes_fit_their_hardware(method, n_layers, vocab_size, n_processes, gigabytes):
    """The sum of the large tensors of one process, for a target of 8B parameters and a width of 4,096."""
    config, recipe = read_settings(method, Path(__file__).parents[1] / f"trainers/recipes/{method}-paper.json", [])
    filled = {"width": 4096, "target_hidden_size": 4096, "num_target_layers": n_layers, "vocab_size": vocab_size}
    with torch.device("meta"):
        head = {"dlite": DLiteHead, "owl": OwlHead}[method](type(config)(**{**config.settings(), **filled}))
    size = sum(parameter.numel() for parameter in head.parameters())
    examples = recipe.batch_size // (n_processes * recipe.accumulation_steps)
    target, teacher = 2 * 8.2e9, 4 * size * bool(recipe.teacher_epochs)
    trained = 5 * 4 * size  # the weights, their gradients, the buckets that exchange those, and two moments
    logits = 8 * 4 * examples * head.trained_depth * vocab_size  # with their copies for the loss and its gradient
    if method == "owl":  # [SPEC]'s gradient keeps about 30 vectors of each layer of the target
        spec_tokens = recipe.max_new_tokens * -(-recipe.spec_batch_size // (n_processes * recipe.accumulation_steps))
        logits = max(
            logits, 8 * 4 * spec_tokens * head.trained_depth * vocab_size + 4 * spec_tokens * n_layers * 30 * 4096
        )
    else:  # a part of a batch straddles two answers at most, and attention may hold all its scores in every layer
        assert recipe.examples_per_answer >= examples
        keys = 2 * recipe.max_new_tokens + examples * (len(config.target_layer_ids) + config.block_size)
        logits += 4 * examples * config.block_size * keys * config.num_attention_heads * config.num_hidden_layers
    assert target + teacher + trained + logits < 0.9 * gigabytes * 1e9
