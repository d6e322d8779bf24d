"""Every script in examples/ runs, on a real model."""

import re
import runpy
import sys
from pathlib import Path

import pytest
from served import served
from tiny import SMALL_MODEL

EXAMPLES = sorted(Path(__file__).parents[1].glob("examples/*.py"))
EXAMPLES = [path for path in EXAMPLES if path.stem != "grpo"]  # which test_rollouts.py runs
CASES = {
    "agent": ([], r"<tool_call>.*Oban.*accepted [1-9]"),
    "chat": ([SMALL_MODEL], r"Read \d{3} of \d{3} prompt.*Read \d\d of \d{3} prompt.*Read \d\d of \d{3} prompt"),
    "code_edit": ([SMALL_MODEL], r"def mean.*accepted [1-9]\d"),
    "compress_for_an_api": ([], r"held at customs.*Kept [1-8]\d of"),
    "long_document_qa": ([SMALL_MODEL], r"lifebuoy.*Read \d{3} of \d{4} tokens; accepted [1-9]"),
    "served_agent": (
        ["URL"],
        r"^Calling timetable with \{'harbour': 'Oban'\}\n.*7:40.*Calling timetable with \{'harbour': 'Uig'\}"
        r".*\d{3} of \d{3,} prompt tokens were cached\)\n$",
    ),
    "train_publish_load": ([SMALL_MODEL, "team/head"], r"team/head/commit.*accepted [1-9]"),
}


@pytest.fixture
def granite_server():
    with served("ibm-granite/granite-4.0-350m") as url:
        yield url


@pytest.mark.download
@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
@pytest.mark.slow
def test_example(path, tmp_path, monkeypatch, capsys, request):
    arguments, expected = CASES[path.stem]
    if "team/head" in arguments:  # the local server has no models, so this one is passed as a folder
        model, tokenizer = request.getfixturevalue("small_model")
        for part in (model, tokenizer):
            part.save_pretrained(tmp_path / "model")
        arguments = [str(tmp_path / "model"), "team/head"]
        request.getfixturevalue("hub_server")
    if "URL" in arguments:
        arguments = [request.getfixturevalue("granite_server")]
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [path.name, *arguments])
    runpy.run_path(str(path), run_name="__main__")
    assert re.search(expected, output := capsys.readouterr().out, re.S), output
