"""The code in the drafting pages runs."""

import re
from pathlib import Path

import pytest
from tiny import TEXT
from transformers import AutoModelForCausalLM

import hf_specprefill as sp


@pytest.mark.parametrize("page", ["docs/drafting.md", "docs/architecture.md"])
def test_page(page, model_folder, tokenizer, tmp_path, monkeypatch):
    blocks = re.findall(r"```python\n(.*?)```", (Path(__file__).parents[1] / page).read_text(encoding="utf-8"), re.S)
    model = AutoModelForCausalLM.from_pretrained(model_folder)
    names = {"model": model, "tokenizer": tokenizer, "inputs": tokenizer(TEXT, return_tensors="pt")}
    monkeypatch.chdir(tmp_path)
    exec("\n".join(blocks), names)
    assert sp.last_stats(model).drafted > 0
