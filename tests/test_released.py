"""The files that earlier releases stored open whole.

tests/released holds those of commit 069d578, for the tiny model in that folder. They are never regenerated.
"""

import json
import shutil

import pytest
import torch
from parity import stock
from released_files import RELEASED, missing_keys, released_report
from transformers import AutoModelForCausalLM, AutoTokenizer

import hf_specprefill as sp
from hf_specprefill import hub
from hf_specprefill.compression import HeadSet
from hf_specprefill.drafters.stored import FILENAME, StoredDrafter
from hf_specprefill.evaluation import memory, pass_cost, speed_report, sweep
from hf_specprefill.training.settings import read_settings


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A copy to work in. The files name their model by its relative path."""
    monkeypatch.chdir(shutil.copytree(RELEASED, tmp_path / "released"))
    return tmp_path / "released"


@pytest.mark.parametrize("kind", ["ngram", "suffix", "recycling", "owl", "dlite", "hybrid", "howl"])
def test_a_drafter_opens_whole_and_drafts(folder, kind):
    drafter = StoredDrafter.from_pretrained(f"drafters/{kind}")
    drafter.save_pretrained("again")
    header, tensors = hub.read_tensors(f"drafters/{kind}/{FILENAME}")
    again, tensors_again = hub.read_tensors(f"again/{FILENAME}")
    assert drafter.drafter_type == kind
    assert kind != "hybrid" or (header["costs"] and header["mixtures"].keys() == {"greedy", "sampled"})
    assert (header["config"].pop("format_version"), again["config"]["format_version"]) == (1, 2)
    assert not missing_keys(again, header, same_values=True)
    torch.testing.assert_close(tensors_again, tensors, rtol=0, atol=0)

    model, tokenizer = AutoModelForCausalLM.from_pretrained("model"), AutoTokenizer.from_pretrained("model")
    options = {**tokenizer("the quick brown fox", return_tensors="pt"), "max_new_tokens": 12}
    expected = stock(model, **options)
    assert sp.enable(model, drafter).generate(**options, tree_size=16).equal(expected)
    stats = sp.last_stats(model)
    assert stats.fallback is None
    # The tables have seen this very answer. The heads were trained for six steps, and only have to guess.
    assert stats.drafted > 0 if kind in ("owl", "dlite") else stats.accepted >= 5


@pytest.mark.parametrize("kind", ["owl", "dlite"])
def test_an_interrupted_training_run_resumes_to_the_released_head(folder, kind, monkeypatch):
    """The work folder holds all answers, and a checkpoint with the optimizer's moments after three of six steps."""
    steps, write = [], hub.write_tensors

    def record(path, header, tensors):
        steps.append(header.get("position", {}).get("step"))
        write(path, header, tensors)

    monkeypatch.setattr(hub, "write_tensors", record)
    config, recipe = read_settings(kind, f"recipe-{kind}.json", [])
    model = AutoModelForCausalLM.from_pretrained("model")
    sp.train(model, config, "prompts.txt", "head", recipe=recipe, work=f"work-{kind}")
    assert steps[0] in (3, 4)  # neither a new shard nor an earlier step came first
    resumed, released = (hub.read_tensors(f"{name}/{FILENAME}")[1] for name in ("head", f"drafters/{kind}"))
    torch.testing.assert_close(resumed, released, rtol=2e-3, atol=2e-3)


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
