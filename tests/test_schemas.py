"""`generate(json_schema=...)`, and users' text in the prompts of the commands."""

import json
from typing import Literal

import jsonschema
import pydantic
import pytest
from parity import ours
from tiny import TEXT, tiny_model, tiny_tokenizer

import hf_specprefill as sp
from hf_specprefill.chats import token_ids


class Stop(pydantic.BaseModel):
    harbour: Literal["Oban", "Uig"]
    minutes: int = pydantic.Field(ge=0, le=59)


class Route(pydantic.BaseModel):
    name: str = pydantic.Field(max_length=6)
    stops: list[Stop] = pydantic.Field(min_length=1, max_length=2)


@pytest.fixture
def answers(tokenizer):
    model = tiny_model(eos_token_id=0)
    inputs = tokenizer([TEXT, TEXT[:20]], padding=True, return_tensors="pt")

    def answers(schema=Route, **options):
        output = ours(model, **inputs, max_new_tokens=150, json_schema=schema, tokenizer=tokenizer, **options)
        return tokenizer.batch_decode(output[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)

    answers.model = sp.enable(model)
    return answers


@pytest.mark.parametrize("options", [{}, {"do_sample": True, "top_k": 3}, {"min_new_tokens": 140}], ids=str)
def test_answers_are_valid_and_forced_drafts_do_not_change_them(answers, options):
    plain = answers(**options, assistant_model=False)
    assert not sp.last_stats(answers.model).drafted
    assert answers(Route.model_json_schema(), **options) == plain
    forced = sp.last_stats(answers.model).by_drafter["grammar"]
    assert forced.accepted > 50 and forced.accepted > 0.9 * forced.drafted
    assert all(Route.model_validate_json(text) for text in plain)


@pytest.mark.filterwarnings("ignore:hf_specprefill is using stock")
def test_a_fallback_follows_the_schema_too(answers):
    assert all(Route.model_validate_json(text) for text in answers(num_beams=3))


def test_an_unknown_format_and_a_property_that_only_the_parent_names_are_no_obstacle(answers):
    branch = {"properties": {"b": {"type": "string", "format": "path"}}}
    assert answers({"type": "object", "required": ["a"], "anyOf": [branch]})[0].startswith('{"')


@pytest.mark.parametrize("schema", [{"type": "colour"}, {"$ref": "#/$defs/none"}, {"not": {}}, "{}", int])
def test_a_schema_that_cannot_be_enforced_is_refused(answers, schema):
    with pytest.raises(ValueError, match="schema"):
        answers(schema)


def test_the_command_takes_a_file(run, model_folder, tmp_path):
    (path := tmp_path / "schema.json").write_text(json.dumps(Stop.model_json_schema()), encoding="utf-8-sig")
    output = run("generate", model_folder, "Where to?", "--json-schema", path, "--max-new-tokens", 99).out
    jsonschema.validate(json.loads(output), Stop.model_json_schema())
    path.write_text("[]")
    assert "holds no JSON schema" in run("generate", model_folder, "Where to?", "--json-schema", path, code=1).err


@pytest.mark.parametrize("template", [None, "{% for m in messages %}{{ m.content }}<end><think>{% endfor %}"])
def test_a_users_text_does_not_become_a_control_token(template):
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["<think>"])
    tokenizer.chat_template, chat = template, [{"role": "user", "content": "a<end>b<<end>"}]
    ids = token_ids(chat, tokenizer)
    assert tokenizer.decode(ids).startswith("a<end>b<<end>") and ids.count(0) == bool(template)
    assert token_ids(chat, tokenizer, is_trusted=True).count(0) == 2 + bool(template)
    thought = token_ids([{"role": "assistant", "content": "<think>Hm"}], tokenizer)
    assert thought[0] == tokenizer.convert_tokens_to_ids("<think>")
