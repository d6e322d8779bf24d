"""Every causal model type gives stock's tokens, on our loop or by a declared fallback, and the docs say which."""

import re

import pytest
import transformers
from every_type import ONE_CALL, PAGE, PUBLISHED, TYPES, UNBUILT, VIEW, outcome

pytestmark = pytest.mark.filterwarnings("ignore")

TEXT = PAGE.read_text(encoding="utf-8")
IS_DOCUMENTED_RELEASE = f"transformers {'.'.join(transformers.__version__.split('.')[:2])}," in TEXT
WITH_OWN_ATTENTION_IN_5_17 = {"codegen", "falcon", "gptj"}


def documented():
    sections = dict(section.split("\n", 1) for section in TEXT.split("\n## ")[1:])
    del sections["Published models"]
    sections |= re.findall(r"^\| (.+?) \| (`.+) \|$", sections.pop("Fallback"), re.M)
    return {name: path for path, text in sections.items() for name in re.findall(r"`(.+?)`", text)}


@pytest.mark.slow
@pytest.mark.parametrize("model_type", TYPES)
def test_type(model_type):
    """Another release may take another path, but no type that is documented as accelerated falls back unnoticed."""
    path, promised = outcome(model_type), documented().get(model_type)  # `outcome` compares tokens and logits
    if IS_DOCUMENTED_RELEASE:
        assert path == promised
    elif promised in (ONE_CALL, VIEW) and model_type not in WITH_OWN_ATTENTION_IN_5_17:
        assert path in (ONE_CALL, VIEW, UNBUILT) or "transformers 5.27" in path


@pytest.mark.slow
@pytest.mark.parametrize("name", PUBLISHED)
def test_published_model(name):
    model_type, settings = PUBLISHED[name]
    path = outcome(model_type, **settings)
    assert not IS_DOCUMENTED_RELEASE or f"| {name} | {model_type} | {path} |" in TEXT


@pytest.mark.skipif(not IS_DOCUMENTED_RELEASE, reason="the page is about another release")
def test_the_count_of_accelerated_types_is_that_of_those_which_are_run():
    count = sum(documented()[model_type] in (ONE_CALL, VIEW) for model_type in TYPES)
    assert count > 130 and f"{count} types are accelerated" in TEXT
