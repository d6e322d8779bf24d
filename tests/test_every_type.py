"""Every causal model type gives stock's tokens, on our loop or by a declared fallback, and the docs say which."""

import re

import pytest
import transformers
from every_type import ONE_CALL, PAGE, PUBLISHED, TYPES, VIEW, outcome

pytestmark = pytest.mark.filterwarnings("ignore")

TEXT = PAGE.read_text(encoding="utf-8")
IS_DOCUMENTED_RELEASE = f"transformers {'.'.join(transformers.__version__.split('.')[:2])}," in TEXT


def documented():
    sections = dict(section.split("\n", 1) for section in TEXT.split("\n## ")[1:])
    del sections["Published models"]
    sections |= re.findall(r"^\| (.+?) \| (`.+) \|$", sections.pop("Fallback"), re.M)
    return {name: path for path, text in sections.items() for name in re.findall(r"`(.+?)`", text)}


@pytest.mark.parametrize("model_type", TYPES)
def test_type(model_type):
    path = outcome(model_type)  # which compares the tokens and the logits
    assert not IS_DOCUMENTED_RELEASE or path == documented()[model_type]


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_model(name):
    model_type, settings = PUBLISHED[name]
    path = outcome(model_type, **settings)
    assert not IS_DOCUMENTED_RELEASE or f"| {name} | {model_type} | {path} |" in TEXT


def test_at_least_a_hundred_types_are_accelerated():
    count = sum(path in (ONE_CALL, VIEW) for path in documented().values())
    assert count >= 100
    assert f"{count} types are accelerated" in TEXT
