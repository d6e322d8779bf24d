"""Every script in examples/ runs, on a real model."""

import re
import runpy
import sys
from pathlib import Path

import pytest
from tiny import SMALL_MODEL

EXAMPLES = sorted(Path(__file__).parents[1].glob("examples/*.py"))
CASES = {
    "agent": ([], r"<tool_call>.*Oban.*accepted [1-9]"),
    "code_edit": ([SMALL_MODEL], r"def mean.*accepted [1-9]\d"),
    "compress_for_an_api": ([], r"held at customs.*Kept [1-8]\d of"),
    "long_document_qa": ([SMALL_MODEL], r"lifebuoy.*Read \d{3} of \d{4} tokens; accepted [1-9]"),
    "train_publish_load": ([SMALL_MODEL, "team/head"], r"team/head/commit.*accepted [1-9]"),
}


@pytest.mark.download
@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_example(path, tmp_path, monkeypatch, capsys, request):
    arguments, expected = CASES[path.stem]
    if "team/head" in arguments:  # the local server has no models, so this one is passed as a folder
        model, tokenizer = request.getfixturevalue("small_model")
        for part in (model, tokenizer):
            part.save_pretrained(tmp_path / "model")
        arguments = [str(tmp_path / "model"), "team/head"]
        request.getfixturevalue("hub_server")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [path.name, *arguments])
    runpy.run_path(str(path), run_name="__main__")
    assert re.search(expected, output := capsys.readouterr().out, re.S), output
