"""Every code block of the README and of the manual runs, and every link leads somewhere."""

import re
import shutil
from contextlib import ExitStack

import pytest
from manual import CONTEXT, MODELS, ROOT, Reader, code_blocks, write_stand_ins
from tiny import TEXT
from trained import prompts
from transformers import AutoModelForCausalLM, AutoTokenizer

import hf_specprefill as sp
from hf_specprefill.evaluation import machine

MANUAL = sorted([*ROOT.glob("README.md"), *ROOT.glob("docs/*.md")])
PAGES = [*MANUAL, *sorted(ROOT.glob("[bmt]*/README.md"))]


def name_of(page):
    return str(page.relative_to(ROOT))


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    write_stand_ins(folder := tmp_path_factory.mktemp("stand-ins"))
    return folder


@pytest.fixture
def names(stand_ins, tmp_path, monkeypatch):
    """What the pages take for granted, with a copy of the stand-ins as the current folder."""
    monkeypatch.chdir(shutil.copytree(stand_ins, tmp_path / "reader", symlinks=True))
    monkeypatch.setattr(machine, "_READ_BYTES", 1 << 20)
    monkeypatch.setattr(machine, "_MATRIX_SIZE", 64)
    model, tokenizer = AutoModelForCausalLM.from_pretrained(MODELS[0]), AutoTokenizer.from_pretrained(MODELS[0])
    names = {"model": model, "tokenizer": tokenizer, "inputs": tokenizer(TEXT, return_tensors="pt"), "tools": None}
    return names | {"context": CONTEXT, "messages": [{"role": "user", "content": CONTEXT}], "prompts": prompts(6)}


@pytest.mark.download
@pytest.mark.parametrize("page", [page for page in PAGES if code_blocks(page)], ids=name_of)
@pytest.mark.slow
def test_code(page, names, run, request):
    model, blocks = names["model"], code_blocks(page)
    if publishes := any("hf-specprefill publish" in text for _, text in blocks):
        hub = request.getfixturevalue("hub_server")
        sp.SuffixDrafter().save_pretrained("my-head")
    with ExitStack() as stack:
        reader = Reader(run, stack, names)
        for language, text in blocks:
            {"python": reader.python, "sh": reader.sh}[language](text)
    if any("model.generate" in text for _, text in blocks):
        assert sp.last_stats(model).fallback is None
        assert sp.last_stats(model).drafted > 0 or page.stem in ("README", "compression")
    assert not publishes or "drafter.safetensors" in hub.repos["YOUR-NAME/my-head"][-1][1]


def test_the_code_of_the_model_cards(names):
    """A card cannot know where it will be published, so its code names a placeholder."""
    model = AutoModelForCausalLM.from_pretrained(MODELS[0])
    sp.NgramDrafter.build([TEXT], names["tokenizer"]).save_pretrained("path/or/repo-of-this-head")
    shutil.copytree(ROOT / "model_cards/custom-generate", "path/or/name-of-this-repo")
    blocks = {text for card in ROOT.glob("model_cards/*/README.md") for _, text in code_blocks(card)}
    assert len(blocks) == 2
    for text in blocks:
        exec(text, names | {"model": sp.disable(model)})
        assert sp.last_stats(model).fallback is None


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
