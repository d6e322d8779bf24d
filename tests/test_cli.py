"""The commands for generation, checks and n-gram tables."""

import re
import shutil
from dataclasses import replace

import pytest
import torch
import typer
from tiny import TEXT, tiny_model
from transformers import AutoModelForCausalLM

import hf_specprefill as sp
from hf_specprefill.cli import bench_modes
from hf_specprefill.cli.main import app
from hf_specprefill.engine.engine import Engine
from hf_specprefill.evaluation import parity

COMMANDS = dict(typer.main.get_group(app).commands)
COMMANDS |= {f"bench {name}": mode for name, mode in typer.main.get_group(bench_modes.app).commands.items()}


@pytest.mark.parametrize("name", COMMANDS)
def test_help_is_whole_and_has_an_example_on_one_line(run, name):
    text = run(*name.split(), "--help").out
    example = COMMANDS[name].help.partition("Example: ")[2].strip()
    assert example.startswith(f"hf-specprefill {name} ")
    assert example in text
    assert "<list[" not in text.partition("Options:")[2]
    assert all(parameter.help for parameter in COMMANDS[name].params)
    listing = " ".join(run(*name.split()[:-1], "--help").out.split())
    assert f"{name.split()[-1]} {COMMANDS[name].help.splitlines()[0]}" in listing


def test_generate(run, model_folder):
    captured = run("generate", model_folder, TEXT, "--max-new-tokens", 20)
    assert captured.out.strip()
    assert "tokens/s" in captured.err
    assert "tokens per pass (cpu-" in captured.err


def test_generate_ends_where_the_window_does(run, model_folder):
    error = run("generate", model_folder, "x" * 250, "--max-new-tokens", 20).err
    assert "room for an answer of 6 tokens.\n6 tokens," in error
    assert "window is 256" in run("generate", model_folder, "x" * 256, code=1).err


def test_check(run, model_folder, monkeypatch):
    lines = run("check", model_folder).out.splitlines()
    assert "all 2 decoder layers in one native call" in lines[1]
    assert all("the same" in line and " 0 drafts" not in line for line in lines[2:5])
    assert lines[-1] == "This model is safe to enable: it gave the same tokens as stock generate in all 3 tests."
    run_pass = Engine.run
    monkeypatch.setattr(
        Engine, "run", lambda self, batch: run_pass(self, replace(batch, positions=[0] * len(batch.tokens)))
    )
    output = run("check", model_folder, code=1).out
    assert "MISMATCH" in output
    assert output.splitlines()[-1].startswith("Do not enable this model")


def spoil(monkeypatch, *, tokens=lambda tokens: tokens, logits=lambda logits: logits, kinds=(True, False)):
    """Change the output of our calls in `check`. `kinds` says in which: those that return scores, or the others."""

    def enable(model, *arguments, **options):
        generate = sp.enable(model, *arguments, **options).generate

        def spoiled(**given):
            output, start = generate(**given), given["input_ids"].shape[1]
            if (has_scores := given["output_scores"]) in kinds:
                answers = (output.sequences if has_scores else output)[:, start:]
                with torch.inference_mode():
                    answers.copy_(tokens(answers))
                if has_scores:
                    output.logits = tuple(map(logits, output.logits))
            return output

        model.generate = spoiled

    monkeypatch.setattr(parity, "enable", enable)


@pytest.mark.parametrize(("dtype", "has_scores"), [("float32", True), ("float32", False), ("bfloat16", False)])
def test_check_refuses_a_token_that_is_no_near_tie_though_the_logits_agree(
    run, model_folder, monkeypatch, dtype, has_scores
):
    spoil(monkeypatch, tokens=lambda tokens: tokens // 2 + 1, kinds=[has_scores])
    lines = run("check", model_folder, "--dtype", dtype, code=1).out.splitlines()
    assert all("MISMATCH: a token changed across a logit gap of" in line for line in lines[2:5])


@pytest.mark.parametrize(
    ("logit", "shift", "start"),
    [(30, 0.2, "This model is safe"), (30, 1.5, "Do not"), (230, 1.5, "This model's logits")],
)
def test_check_tolerates_no_error_near_two(tokenizer, monkeypatch, logit, shift, start):
    model = tiny_model(dtype=torch.bfloat16)

    def with_a_lower_runner_up(logits):
        return logits.scatter_add(1, logits.topk(2).indices[:, 1:], torch.full((len(logits), 1), -shift))

    spoil(monkeypatch, logits=with_a_lower_runner_up)
    step = parity._rounding_step(model, torch.tensor([[logit]]))
    monkeypatch.setattr(parity, "_rounding_step", lambda *_: step)
    assert parity.verdict(list(parity.check(model, tokenizer))).startswith(start)


def test_check_calls_a_choice_between_equal_logits_a_near_tie(tokenizer, monkeypatch):
    model = tiny_model()
    model.lm_head.weight.data[150:] = model.lm_head.weight.data[:150]
    spoil(monkeypatch, tokens=lambda tokens: tokens % 150 + 150)
    greedy, sampled, batch = list(parity.check(model, tokenizer))[2:]
    assert (greedy.outcome.name, batch.outcome.name) == ("NEAR_TIE", "NEAR_TIE")
    assert sampled.failed  # the two tokens were equally likely, but the noise had decided between them
    assert "safe to enable: 2 of 2 tests differed" in parity.verdict([greedy, batch])


def test_check_says_why_a_model_falls_back(run, tokenizer, tmp_path):
    tiny_model("bloom").save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    output = run("check", tmp_path).out
    assert "cannot be told the positions" in output
    assert output.splitlines()[-1].startswith("Enabling this model is harmless but will not speed it up")


def test_build_and_merge_ngrams(run, model_folder, tokenizer, tmp_path):
    (tmp_path / "logs").mkdir()
    (tmp_path / "logs/a.txt").write_text(TEXT)
    run("build-ngrams", model_folder, tmp_path / "logs", "-o", tmp_path / "table")
    run("build-ngrams", model_folder, tmp_path / "logs", "--merge", tmp_path / "table", "-o", tmp_path / "table")
    table = sp.NgramDrafter.from_pretrained(tmp_path / "table")
    assert table.about["corpus_tokens"] == 2 * len(tokenizer.encode(TEXT))
    assert set(table.table.arrays["counts"] % 2) == {0}
    run("build-ngrams", model_folder, "--merge", tmp_path / "table", "--max-mb", 0.001, "-o", tmp_path / "small")
    assert sp.NgramDrafter.from_pretrained(tmp_path / "small").table.nbytes <= 1000


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["generate", "{folder}/no/such/model", "Hi"], "no/such/model"),
        (["generate", "{model}", " "], "empty"),
        (["generate", "{model}", "Hi", "--dtype", "int3"], "--dtype"),
        (["generate", "{model}", "Hi", "--device", "abacus"], "abacus"),
        (["generate", "{model}", "x" * 300], "window"),
        (["bench", "{model}", "--prompts", "{folder}/missing.jsonl"], "missing.jsonl"),
        (["bench", "compare", "{model}", "--setups", "fastest"], "fastest"),
        (["bench", "compare", "{model}", "--batch-size", "99"], "batch of 99"),
        (["build-ngrams", "{model}", "{folder}/missing", "-o", "{folder}/out"], "missing"),
        (["build-ngrams", "{model}", "-o", "{folder}/out"], "give corpus"),
    ],
)
def test_errors_are_one_line(run, model_folder, tmp_path, arguments, cause):
    captured = run(*(argument.format(model=model_folder, folder=tmp_path) for argument in arguments), code=1)
    (line,) = captured.err.splitlines()
    assert line.startswith("error: ")
    assert cause in line


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_generate_on_a_document_longer_than_the_window(run, model_folder, encoding, tmp_path):
    (tmp_path / "long.txt").write_text("".join(f"{n}: {TEXT}.\r\n" for n in range(30)), encoding=encoding)
    arguments = ["generate", model_folder, "Which fox?", "--file", tmp_path / "long.txt", "--max-new-tokens", 40]
    plain = run(*arguments, "--budget", 80, "--scorer", model_folder)
    assert re.search(r"read [78]\d of [\d,]{3,} prompt tokens\.\n40 tokens.* tokens per pass", plain.err)
    assert "window" in run(*arguments, "--keep", 1, code=1).err


def test_generate_colours_drafted_tokens(run, model_folder, tokenizer, tmp_path):
    model = sp.enable(AutoModelForCausalLM.from_pretrained(model_folder), drafter := sp.SuffixDrafter())
    output = model.generate(**(inputs := tokenizer(TEXT, return_tensors="pt")), max_new_tokens=30)
    drafter.save_pretrained(tmp_path)
    captured = run("generate", model_folder, TEXT, "--max-new-tokens", 30, "--drafter", tmp_path, "--color")
    answer = tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    assert re.sub("\x1b\\[\\d+m", "", captured.out) == f"{answer}\n" != captured.out
    assert "suffix" in captured.err
    model.generate(**inputs, max_new_tokens=30)
    stats = sp.last_stats(model)
    assert (len(stats.proposers[0]), stats.proposers[0].count("suffix")) == (stats.new_tokens, stats.accepted)


@pytest.mark.parametrize("damage", ["model.safetensors", "config.json", "tokenizer.json"])
def test_a_damaged_model_gets_one_line(run, model_folder, damage, tmp_path):
    shutil.copytree(model_folder, tmp_path / "model")
    (tmp_path / "model" / damage).write_text("[]")
    assert run("generate", tmp_path / "model", "Hello", code=1).err.startswith("error: cannot load")


def test_exit_codes(run, model_folder, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    run("generate", code=2)
    assert "absent.txt" in run("generate", model_folder, "Hello", "--file", "absent.txt", code=1).err
    monkeypatch.setattr("hf_specprefill.cli.generate.load_model", interrupt)
    run("generate", model_folder, "Hello", code=130)
