"""The commands for generation, benchmarks, checks and n-gram tables."""

import json
import re
import shutil

import pytest
import torch
from tiny import TEXT, tiny_model
from trained import dlite, owl
from transformers import AutoModelForCausalLM

import hf_specprefill as sp
from hf_specprefill.cli.main import app
from hf_specprefill.evaluation import pass_cost, workloads
from hf_specprefill.kernels.layout import Segment
from hf_specprefill.kernels.packed import PackedModel


@pytest.mark.parametrize("command", [command.name for command in app.registered_commands])
def test_help_has_an_example(run, command):
    assert f"hf-specprefill {command} " in " ".join(run(command, "--help").out.partition("Example")[2].split())


def test_generate(run, model_folder):
    captured = run("generate", model_folder, TEXT, "--max-new-tokens", 20)
    assert captured.out.strip()
    assert "tokens/s" in captured.err
    assert "tokens per pass (cpu-" in captured.err


def test_bench(run, model_folder, tmp_path):
    prompts = [{"category": group, "prompt": f"{group} {n} {TEXT}"} for n in range(2) for group in ("first", "second")]
    (path := tmp_path / "prompts.jsonl").write_text("".join(json.dumps(prompt) + "\n" for prompt in prompts * 2))
    setups = "stock,lookup,kernels,ours,wrong,suffix+ngram"
    options = ["--prompts", path, "--max-new-tokens", 12, "--setups", setups, "--json", tmp_path / "out.json"]
    table = run("bench", model_folder, *options).out
    assert "geometric mean" in table
    assert "ours: the same tokens as stock in 4 of 4 rows" in table
    report = json.loads((tmp_path / "out.json").read_text())
    assert [own["setup"] for own in report["runs"]] == setups.split(",") * 4
    figures = report["summary"]["first"]
    assert figures["ours"]["speedup"] == figures["ours"]["tokens_per_second"] / figures["stock"]["tokens_per_second"]
    assert figures["kernels"]["tokens_per_pass"] == 1


def test_bench_in_batches_and_16_bits(run, model_folder, tmp_path):
    (path := tmp_path / "prompts.txt").write_text("one\n\ntwo two\nthree\n")
    options = ["--prompts", path, "--batch-size", 3, "--max-new-tokens", 6, "--dtype", "bfloat16", "--json", "-"]
    summary = json.loads(run("bench", model_folder, *options).out)["summary"]
    assert list(summary["batch of 3"]) == ["stock", "stock-fp32", "kernels", "ours"]


def test_prompt_forms(tmp_path):
    chat = [{"role": role, "content": str(n)} for n, role in enumerate(["user", "assistant"] * 3)]
    records = [
        {"category": "writing", "turns": ["first", "second"]},
        {"before": "x = 1", "instruction_descriptive": "Double it."},
        {"messages": chat},
        {"messages": chat[:5]},
        "bare",
    ]
    (path := tmp_path / "mine.json").write_text(json.dumps(records))
    prompts = workloads.read_prompts(path)
    assert [prompt.group for prompt in prompts] == ["mt_bench", "mine", "mine", "mine", "mine"]
    assert "x = 1\n```\n\nDouble it." in prompts[1].messages[0]["content"]
    assert [prompt.messages[-1]["content"] for prompt in prompts[:1] + prompts[2:]] == ["first", "2", "4", "bare"]


def test_check(run, model_folder, monkeypatch):
    lines = run("check", model_folder).out.splitlines()
    assert "2 of 2 decoder layers fused" in lines[1]
    assert all("the same" in line and " 0 drafts" not in line for line in lines[2:5])
    run_pass = PackedModel.run
    monkeypatch.setattr(
        PackedModel, "run", lambda self, tokens, positions, *rest: run_pass(self, tokens, [0] * len(tokens), *rest)
    )
    assert "MISMATCH" in run("check", model_folder, code=1).out


def test_check_says_why_a_model_falls_back(run, tokenizer, tmp_path):
    tiny_model("lfm2", layer_types=["conv", "full_attention"]).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    assert "conv layers" in run("check", tmp_path).out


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
        (["bench", "{model}", "--setups", "fastest"], "fastest"),
        (["bench", "{model}", "--batch-size", "99"], "batch of 99"),
        (["build-ngrams", "{model}", "{folder}/missing", "-o", "{folder}/out"], "missing"),
        (["build-ngrams", "{model}", "-o", "{folder}/out"], "give corpus"),
    ],
)
def test_errors_are_one_line(run, model_folder, tmp_path, arguments, cause):
    captured = run(*(argument.format(model=model_folder, folder=tmp_path) for argument in arguments), code=1)
    (line,) = captured.err.splitlines()
    assert line.startswith("error: ")
    assert cause in line


def test_bench_pass_cost(run, monkeypatch):
    small = {
        "vocab_size": 99,
        "hidden_size": 64,
        "intermediate_size": 64,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
    }
    monkeypatch.setattr(pass_cost, "SHAPE", small)
    monkeypatch.setattr(pass_cost, "_COPIED_BYTES", 1 << 20)
    options = ["bench", "--pass-cost", "--contexts", "40,300", "--nodes", "1,7", "--layers", 2, "--baselines", "sdpa"]
    rows = json.loads(run(*options, "--json", "-").out)["rows"]
    assert [(row["context"], row["nodes"]) for row in rows] == [(40, 1), (40, 7), (300, 1), (300, 7)]
    assert all(value > 0 for row in rows for value in row.values())
    assert "| share of bandwidth |" in run(*options).out

    # The contenders are timed on the same job.
    meter = pass_cost.PassCost(torch.device("cpu"), 2, ["sdpa"])
    packed = PackedModel(meter._model)
    packed.extend(list(range(20)))
    with torch.no_grad():
        runs = meter._contenders(packed, Segment(0, 20, 4, [-1, 0, 0, 1]))
        torch.testing.assert_close(runs["ours"](), runs["sdpa"]()[0], atol=0.02, rtol=0.02)
        torch.testing.assert_close(runs["attention_ours"](), runs["attention_sdpa"]()[0][0], atol=0.02, rtol=0.02)


def test_bench_of_heads_by_context_length(run, model_folder, tmp_path):
    for name, drafter in {"owl": owl(), "dlite": dlite()}.items():
        drafter.save_pretrained(tmp_path / name)
    turns = [{"role": role, "content": TEXT[n : n + 20]} for n in range(20) for role in ("user", "assistant")]
    (tmp_path / "agent.jsonl").write_text(json.dumps({"messages": turns}))
    (tmp_path / "book.txt").write_text(f"{TEXT} " * 30)
    options = ["--prompts", tmp_path / "agent.jsonl", "--document", tmp_path / "book.txt", "--lengths", "150,230"]
    options += ["--drafter", tmp_path / "owl", "--drafter", tmp_path / "dlite", "--per-group", 2, "--tree-size", 8]
    options += ["--setups", "kernels,owl-spec,howl,suffix+dlite", "--max-new-tokens", 8, "--json", "-"]
    apart, shared = (json.loads(run("bench", model_folder, *options, *more).out) for more in ([], ["--share-prefill"]))
    assert list(shared["summary"]) == ["document, 150", "agent, 150", "document, 230", "agent, 230"]
    for own in shared["runs"]:
        assert 0.75 < own["prompt_tokens"] / int(own["group"].partition(",")[2]) <= 1
        assert not own["differences"]
    assert [own["tokens"] for own in shared["runs"]] == [own["tokens"] for own in apart["runs"]]
    assert shared["summary"]["agent, 230"]["suffix+dlite"]["draft_milliseconds"] > 0
    assert "needs a --drafter" in run("bench", model_folder, "--setups", "owl", code=1).err


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_generate_on_a_document_longer_than_the_window(run, model_folder, encoding, tmp_path):
    (tmp_path / "long.txt").write_text("".join(f"{n}: {TEXT}.\r\n" for n in range(30)), encoding=encoding)
    arguments = ["generate", model_folder, "Which fox?", "--file", tmp_path / "long.txt", "--max-new-tokens", 40]
    plain = run(*arguments, "--budget", 80, "--scorer", model_folder)
    assert re.search(r"read 1\d\d of [\d,]{3,} prompt tokens\.\n40 tokens.* tokens per pass", plain.err)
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
    def interrupt(*_):
        raise KeyboardInterrupt

    run("generate", code=2)
    assert "absent.txt" in run("generate", model_folder, "Hello", "--file", "absent.txt", code=1).err
    monkeypatch.setattr("hf_specprefill.cli.generate.load_model", interrupt)
    run("generate", model_folder, "Hello", code=130)
