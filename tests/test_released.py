"""The files that earlier releases stored open whole.

tests/released holds those of commit 069d578, and its folder 86fc95a those of that commit. The drafters and work folders
of both are for the one tiny model. They are never regenerated.
"""

import io
import json
import shutil

import pytest
import torch
from gguf import GGUFReader
from parity import stock
from released_files import RELEASED, missing_keys, released_report
from transformers import AutoModelForCausalLM, AutoTokenizer

import hf_specprefill as sp
from hf_specprefill import hub
from hf_specprefill.compression import HeadSet
from hf_specprefill.drafters.stored import FILENAME, VERSION, StoredDrafter
from hf_specprefill.evaluation import machine, memory, pass_cost, speed_report, sweep
from hf_specprefill.training.settings import read_settings

DRAFTING = ["ngram", "suffix", "recycling", "owl", "dlite", "hybrid", "howl"]
RELEASES = pytest.mark.parametrize("release", [".", "86fc95a"], ids=["069d578", "86fc95a"])


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A copy to work in. The files name their model by its relative path."""
    monkeypatch.chdir(shutil.copytree(RELEASED, tmp_path / "released"))
    return tmp_path / "released"


def opened_whole(source):
    """A stored drafter, once saving it again has shown that nothing of it was lost."""
    drafter = StoredDrafter.from_pretrained(source)
    drafter.save_pretrained("again")
    header, tensors = hub.read_tensors(f"{source}/{FILENAME}")
    again, tensors_again = hub.read_tensors(f"again/{FILENAME}")
    assert drafter.drafter_type == (kind := source.rpartition("/")[2])
    assert kind != "hybrid" or (header["costs"] and header["mixtures"].keys() == {"greedy", "sampled"})
    assert header["config"].pop("format_version") == (2 if source.startswith("86fc95a") else 1)
    assert again["config"]["format_version"] == VERSION
    assert not missing_keys(again, header, same_values=True)
    torch.testing.assert_close(tensors_again, tensors, rtol=0, atol=0)
    return drafter


def test_the_drafters_that_store_only_settings_open_whole(folder):
    assert opened_whole("86fc95a/drafters/self").needs.rounded_copy
    assert opened_whole("86fc95a/drafters/mtp").depth == 3


@RELEASES
@pytest.mark.parametrize("kind", DRAFTING)
def test_a_drafter_opens_whole_and_drafts(folder, release, kind):
    drafter = opened_whole(f"{release}/drafters/{kind}")
    model, tokenizer = AutoModelForCausalLM.from_pretrained("model"), AutoTokenizer.from_pretrained("model")
    options = {**tokenizer("the quick brown fox", return_tensors="pt"), "max_new_tokens": 12}
    expected = stock(model, **options)
    assert sp.enable(model, drafter).generate(**options, tree_size=16).equal(expected)
    stats = sp.last_stats(model)
    assert stats.fallback is None
    # The tables have seen this very answer. The heads were trained for six steps, and only have to guess.
    assert stats.drafted > 0 if kind in ("owl", "dlite") else stats.accepted >= 5


@RELEASES
@pytest.mark.parametrize("kind", ["owl", "dlite"])
def test_an_interrupted_training_run_resumes_to_the_released_head(folder, release, kind, monkeypatch):
    """The work folder holds all answers, and a checkpoint with the optimizer's moments after a stage's third step."""
    steps, write = [], hub.write_tensors

    def record(path, header, tensors):
        steps.append(header.get("position", {}).get("step"))
        write(path, header, tensors)

    monkeypatch.setattr(hub, "write_tensors", record)
    config, recipe = read_settings(kind, f"{release}/recipe-{kind}.json", [])
    model = AutoModelForCausalLM.from_pretrained("model")
    sp.train(model, config, "prompts.txt", "head", recipe=recipe, work=f"{release}/work-{kind}")
    assert steps[0] in (3, 4)  # neither a new shard nor an earlier step came first
    resumed, released = (hub.read_tensors(f"{name}/{FILENAME}")[1] for name in ("head", f"{release}/drafters/{kind}"))
    torch.testing.assert_close(resumed, released, rtol=2e-3, atol=2e-3)


def test_a_gguf_file_gives_its_logits_and_is_saved_again_as_it_was(folder):
    model, tokenizer = sp.load_gguf("86fc95a/model.gguf")
    expected = hub.read_tensors("86fc95a/gguf-logits.safetensors")[1]
    chat = [{"role": "user", "content": "the quick brown fox"}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    assert inputs["input_ids"].equal(expected["input_ids"])
    torch.testing.assert_close(model(**inputs).logits[0, -1], expected["logits"], rtol=0, atol=0.05)
    assert model.generation_config.repetition_penalty == 1.25
    sp.save_gguf(model, "again.gguf", tokenizer)
    again, released = (
        {one.name: (one.tensor_type, one.data.tobytes()) for one in GGUFReader(path).tensors}
        for path in ("again.gguf", "86fc95a/model.gguf")
    )
    assert again == released


def test_a_chat_continues(folder, run, monkeypatch):
    released = json.loads((path := folder / "86fc95a/chat.json").read_bytes())["messages"]
    monkeypatch.setattr("sys.stdin", io.StringIO("Why?\n"))
    run("chat", "86fc95a/model.gguf", "--history", path, "--max-new-tokens", 2)
    *kept, question, _ = json.loads(path.read_bytes())["messages"]
    assert (kept, len(kept), question["content"]) == (released, 5, "Why?")


def test_a_replay_resumes(folder, run):
    """A replay is tied to its machine and to the path of its model, so the copy is given these."""
    released = json.loads((path := folder / "86fc95a/replay.json").read_text())
    released |= {
        "model": str(model := folder / "86fc95a/model.gguf"),
        "hardware": machine.hardware(torch.device("cpu")),
    }
    path.write_text(json.dumps(released))
    run("bench", "replay", model, "86fc95a/chats.jsonl", "--setups", "ours,stock", "--json", path)
    report = json.loads(path.read_text())
    assert not missing_keys(report, released)
    assert {name: runs[:2] for name, runs in report["runs"].items()} == released["runs"]
    assert [len(runs) for runs in report["runs"].values()] == [4, 4]


def test_evaluator_heads(folder):
    heads = HeadSet.load(folder)
    heads.check_fits(AutoModelForCausalLM.from_pretrained("model"))
    stored = json.loads((folder / "evaluator_heads.json").read_text())
    assert not missing_keys(json.loads(heads.to_json()), stored, same_values=True)


def test_an_evaluation_resumes(folder, run):
    options = ["eval", "needle", "--model", "model", "--scorer", "model", "--rows", 1, "--length", 100]
    options += ["--out", path := folder / "reports/eval.jsonl"]
    released = [*map(json.loads, path.read_text().splitlines())]
    assert run(*options, "--methods", "full,random").out == (folder / "reports/eval.txt").read_text()
    run(*options, "--methods", "full,random,truncate")
    *kept, added = map(json.loads, path.read_text().splitlines())
    assert kept == released
    assert added.keys() >= released[-1].keys()


@pytest.mark.parametrize(
    ("name", "module"), [("bench", speed_report), ("sweep", sweep), ("memory", memory), ("pass_cost", pass_cost)]
)
def test_a_report_renders_with_all_its_figures(name, module):
    """test_bench.py checks that each mode still writes every key of these reports."""
    words = (RELEASED / f"reports/{name}.txt").read_text().split()
    figures = {word for word in words if word[0].isdigit()}
    assert figures
    assert figures <= set(module.render(released_report(name)).split())
