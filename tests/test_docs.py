"""The Python code of the README and of every page runs, and their links lead somewhere."""

import re
from pathlib import Path

import pytest
from test_quantised_models import dense
from tiny import TEXT
from trained import prompts
from transformers import AutoModelForCausalLM

import hf_specprefill as sp

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("README.md"), *ROOT.glob("docs/*.md")])


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M)


@pytest.mark.download
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.stem)
def test_code(page, model_folder, tokenizer, tmp_path, monkeypatch):
    model = dense() if page.stem == "quantisation" else AutoModelForCausalLM.from_pretrained(model_folder)
    context = "The roof leaks. Ann signed the lease in May. The rent is due on Fridays. No pets are allowed."
    names = {"model": model, "tokenizer": tokenizer, "inputs": tokenizer(TEXT, return_tensors="pt"), "tools": None}
    names |= {"context": context, "messages": [{"role": "user", "content": context}], "prompts": prompts(6)}
    (tmp_path / "model_cards").symlink_to(ROOT / "model_cards")
    monkeypatch.chdir(tmp_path)
    exec("\n".join(blocks(page)), names)
    assert sp.last_stats(model).fallback is None
    assert sp.last_stats(model).drafted > 0 or page.stem in ("README", "compression")


@pytest.mark.parametrize("page", [*PAGES, *ROOT.glob("[mt]*/README.md")], ids=lambda page: str(page.relative_to(ROOT)))
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
