import copy
from functools import partial

import pytest
from parity import stock
from servers import chat_model, chat_tokenizer, script, serving


@pytest.fixture(autouse=True, scope="session")
def no_proxy():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("no_proxy", "127.0.0.1")
        yield


@pytest.fixture(scope="session")
def chat_parts():
    """A model that is never enabled, and its tokenizer."""
    return chat_model(tokenizer := chat_tokenizer()), tokenizer


@pytest.fixture(scope="session")
def server(chat_parts):
    with serving(*copy.deepcopy(chat_parts)) as server:
        yield server


@pytest.fixture
def says(monkeypatch, chat_parts):
    return partial(script, monkeypatch, chat_parts[1])


@pytest.fixture(scope="session")
def expected(chat_parts):
    """What stock `generate` answers."""
    model, tokenizer = chat_parts

    def answer(prompt, **options):
        if isinstance(prompt, str):
            inputs = tokenizer(prompt, return_tensors="pt")
        else:
            inputs = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_tensors="pt")
        output = stock(model, **inputs, **{"max_new_tokens": 30, **options})
        return tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)

    return answer
