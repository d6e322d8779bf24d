"""Calls of tools and schemas: what is read from an answer, and what is enforced."""

import copy
import json

import jsonschema
import pydantic
import pytest
from servers import LOOK, NAME, PARAMETERS, TOOLS, chat_model, chat_tokenizer, serving, user

import hf_specprefill as sp

UP = ("look", '{"where": "up"}')
streamed = pytest.mark.parametrize("stream", [False, True])


@streamed
@pytest.mark.parametrize(
    ("written", "text", "calls"),
    [
        (LOOK, "", [UP]),
        (f"The code is 51.\n{LOOK}\n{LOOK}\nNoted.", "The code is 51.\nNoted.", [UP, UP]),
        ('<tool_call>\n{"name": "wait"}\n</tool_call>', "", [("wait", "{}")]),
        ('<tool_call>{"arguments": {"where": "up"}, "name": "look"}', "", [UP]),
        (LOOK.replace("up", "</tool_call>\n"), "", [("look", '{"where": "</tool_call>\\n"}')]),
        (f"Use a `<tool_call>` tag: {LOOK}", "Use a `<tool_call>` tag:", [UP]),
        *((broken, broken, []) for broken in ("A <tool_call>{oh}</tool_call> b ", LOOK.replace('"up"', "NaN"))),
        *((broken, broken, []) for broken in (LOOK.replace("up", r"\ud83d"), LOOK.replace('{"where": "up"}', "3"))),
    ],
)
def test_whole_calls_are_calls_and_all_else_is_text(server, says, stream, written, text, calls):
    says(written)
    answer = server.ask(stream=stream, tools=TOOLS, max_tokens=300)
    assert (answer.text, answer.calls, answer.finish_reason) == (text, calls, "tool_calls" if calls else "stop")
    assert server.ask(stream=stream, max_tokens=300).text == written


@streamed
def test_a_call_that_is_cut_off_is_reported_so(server, says, chat_parts, stream):
    says(LOOK + LOOK)
    answer = server.ask(stream=stream, tools=TOOLS, max_tokens=len(chat_parts[1].encode(LOOK)) + 3)
    assert (answer.text, answer.calls, answer.finish_reason) == ('<tool_call>{"', [UP], "length")


def test_none_forbids_calls_and_keeps_the_prompt(server, says):
    says(LOOK)
    free, banned = (server.ask(tools=TOOLS, tool_choice=choice, max_tokens=99) for choice in ("auto", "none"))
    assert free.calls and not banned.calls and "<tool_call>" not in banned.text
    assert free.usage.prompt_tokens == banned.usage.prompt_tokens


@pytest.mark.parametrize(
    ("choice", "names"),
    [
        ("required", {"look", "wait"}),
        ({"type": "function", "function": {"name": "look"}}, {"look"}),
        ({"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": TOOLS[1:]}}, {"wait"}),
    ],
)
def test_a_random_model_is_made_to_call(server, choice, names):
    options = {"tools": TOOLS, "tool_choice": choice, "parallel_tool_calls": False, "reasoning_effort": "none"}
    answers = [server.ask(**options, temperature=5, seed=seed, max_tokens=99) for seed in range(8)]
    assert {(answer.finish_reason, answer.text, len(answer.calls)) for answer in answers} == {("tool_calls", "", 1)}
    assert {answer.calls[0][0] for answer in answers} == names
    for name, arguments in (answer.calls[0] for answer in answers):
        jsonschema.validate(json.loads(arguments), PARAMETERS if name == "look" else {"maxProperties": 0})


def test_a_strict_tool_is_enforced_once_the_model_calls_it(server, says):
    strict = [{"type": "function", "function": {**TOOLS[0]["function"], "strict": True}}]
    says("<think>Hm.</think>Well." + LOOK.replace("up", "left"))
    answer = server.ask(tools=strict, parallel_tool_calls=False, max_tokens=99)
    assert (answer.message.reasoning_content, answer.text) == ("Hm.", "Well.")
    jsonschema.validate(json.loads(answer.calls[0][1]), PARAMETERS)


def test_without_parallel_calls_there_is_one_or_none(server, says):
    says(LOOK + LOOK)
    assert server.ask(tools=TOOLS, parallel_tool_calls=False, max_tokens=200).calls == [UP]


def test_only_a_strict_tool_needs_a_schema_that_can_be_enforced(server, says):
    says(LOOK)
    function = {"name": "look", "parameters": {"type": "object", "not": {"required": ["a"]}}}
    body = {"messages": user("Go."), "tool_choice": "required", "max_tokens": 99}
    assert server.ask(**body, tools=[{"type": "function", "function": function}]).calls == [UP]
    refusal = server.post(**body, tools=[{"type": "function", "function": function | {"strict": True}}]).json()
    assert refusal["error"]["param"] == "tools.look.parameters"


class Ferry(pydantic.BaseModel):
    is_late: bool
    decks: int = pydantic.Field(ge=1, le=9)


def test_a_schema_is_shown_enforced_and_drafted(chat_parts):
    with serving(*(parts := copy.deepcopy(chat_parts))) as server:
        options = {"model": NAME, "messages": user("Go."), "reasoning_effort": "none", "max_tokens": 99}
        answer = server.openai.chat.completions.parse(**options, response_format=Ferry)
        assert sp.last_stats(parts[0]).by_drafter["grammar"].accepted > 10
        assert isinstance(answer.choices[0].message.parsed, Ferry)
        assert answer.usage.prompt_tokens > server.ask(**options).usage.prompt_tokens + 100
        assert server.ask(**options, response_format={"type": "json_object"}).text.startswith("{")


def test_a_template_without_tools_gets_them_in_its_prompt(says):
    plain = "{% for m in messages %}<turn>{{ m.role }} {{ m.content }}<end>{% endfor %}<turn>assistant "
    with serving(chat_model(tokenizer := chat_tokenizer(plain)), tokenizer) as server:
        forced = server.ask(tools=TOOLS, tool_choice="required", parallel_tool_calls=False, max_tokens=99)
        assert len(forced.calls) == 1
        says(LOOK)
        answer = server.ask(tools=TOOLS, max_tokens=99)
        assert answer.calls == [UP] and answer.usage.prompt_tokens > server.ask().usage.prompt_tokens + 150
        assert server.post(messages=user("Go."), reasoning_effort="high").json()["error"]["param"] == "reasoning_effort"
