"""OpenAI's Responses and Anthropic's Messages, through their official clients."""

import anthropic
import openai
import pydantic
import pytest
from openai.types.responses import ResponseStreamEvent
from servers import LOOK, NAME, PARAMETERS, TOOLS, WINDOW, user
from tiny import TEXT

streamed = pytest.mark.parametrize("stream", [False, True])
EVENTS = pydantic.TypeAdapter(ResponseStreamEvent)
FLAT_TOOLS = [{"type": "function", "name": "look", "parameters": PARAMETERS, "strict": False}]
ANTHROPIC_TOOLS = [{"name": "look", "input_schema": PARAMETERS}]
CALL = {"id": "1", "type": "function", "function": {"name": "look", "arguments": '{"where": "up"}'}}
AFTER_A_CALL = [
    *user("Go."),
    {"role": "assistant", "content": "Well.", "reasoning_content": "Hm.", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "1", "content": "A gull."},
]


def respond(server, stream, **options):
    options = {"model": NAME, "max_output_tokens": 30, **options}
    if not stream:
        return type(response := server.openai.responses.create(**options)).model_validate(response.to_dict())
    events = [EVENTS.validate_python(one.to_dict()) for one in server.openai.responses.create(**options, stream=True)]
    assert [event.sequence_number for event in events] == [*range(len(events))]
    assert "".join(one.delta for one in events if one.type.endswith("output_text.delta")) == (
        events[-1].response.output_text
    )
    return events[-1].response


def message(server, stream, **options):
    options = {"model": "claude-anything", "max_tokens": 30, **options}
    if not stream:
        return type(answer := server.anthropic.messages.create(**options)).model_validate(answer.to_dict())
    with server.anthropic.messages.stream(**options) as events:
        return events.get_final_message()


@streamed
def test_a_response_is_generates_and_can_be_continued(server, expected, stream):
    first = respond(server, stream, input=(text := f"{stream}, {TEXT}"), instructions="Be brief.")
    assert first.output_text == expected([{"role": "system", "content": "Be brief."}, *user(text)])
    assert (first.status, first.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    chat = [*user(text), {"role": "assistant", "content": first.output_text}, *user("Go on.")]
    assert respond(server, stream, input="Go on.", previous_response_id=first.id).output_text == expected(chat)
    again = respond(server, stream, input=[chat[0], {"type": "item_reference", "id": first.output[0].id}, chat[2]])
    assert again.output_text == expected(chat)
    assert again.usage.input_tokens_details.cached_tokens >= again.usage.input_tokens - 2


def test_a_response_is_kept_until_it_is_deleted(server):
    kept, unkept = (respond(server, False, input="Hi", store=store) for store in (True, False))
    assert server.openai.responses.retrieve(kept.id).output_text == kept.output_text
    server.openai.responses.delete(kept.id)
    for gone in (kept, unkept):
        with pytest.raises(openai.BadRequestError, match="previous_response_id"):
            respond(server, False, input="Hi", previous_response_id=gone.id)


@streamed
def test_a_responses_tool_loop_has_the_prompts_of_a_chat(server, says, stream):
    says(f"<think>Hm.</think>Well.{LOOK}")
    first = respond(server, stream, input="Go.", tools=FLAT_TOOLS, max_output_tokens=99)
    thought, _, call = first.output
    assert (first.status, thought.content[0].text, first.output_text) == ("completed", "Hm.", "Well.")
    assert (call.name, call.arguments) == ("look", '{"where": "up"}')
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "A gull."}
    n_tokens = server.ask(AFTER_A_CALL, tools=TOOLS[:1]).usage.prompt_tokens
    for given in (
        {"input": [*user("Go."), *first.output, result]},
        {"input": [result], "previous_response_id": first.id},
    ):
        usage = respond(server, stream, tools=FLAT_TOOLS, **given).usage
        assert usage.input_tokens == n_tokens <= usage.input_tokens_details.cached_tokens + 1


def test_a_response_follows_a_schema_and_gives_logprobs(server):
    text = {"format": {"type": "json_schema", "name": "answer", "schema": {"enum": ["yes"]}}}
    options = {"text": text, "reasoning": {"effort": "none"}, "include": ["message.output_text.logprobs"]}
    (part,) = respond(server, True, input="Go.", **options).output[0].content
    assert part.text == "".join(entry.token for entry in part.logprobs) == '"yes"'


@streamed
def test_a_message_is_generates_and_keeps_its_prefix_under_claude_codes_header(server, expected, stream):
    answers = []
    for checksum in "ab":
        system = [{"type": "text", "text": text} for text in (f"x-anthropic-billing-header: cch={checksum};", TEXT)]
        answers.append(message(server, stream, system=system, messages=user(f"{stream}"), extra_body={"new": 1}))
    chat = [{"role": "system", "content": TEXT}, *user(f"{stream}")]
    assert answers[1].content[0].text == server.ask(chat, reasoning_effort="none").text
    joined = message(server, stream, system=f"x-anthropic-billing-header: cch=c;\n{TEXT}", messages=user(f"{stream}"))
    assert joined.usage.cache_read_input_tokens == answers[1].usage.cache_read_input_tokens
    assert (answers[1].stop_reason, answers[1].usage.input_tokens) == ("max_tokens", 1)
    count = server.anthropic.beta.messages.count_tokens(model="any", system=system, messages=user(f"{stream}"))
    assert count.input_tokens == 1 + answers[1].usage.cache_read_input_tokens


@streamed
def test_a_messages_tool_loop_has_the_prompts_of_a_chat(server, says, stream):
    says(f"Hm.</think>Well.{LOOK}")
    options = {"tools": ANTHROPIC_TOOLS, "thinking": {"type": "adaptive"}, "max_tokens": 99}
    thought, text, call = (first := message(server, stream, messages=user("Go."), **options)).content
    assert (thought.thinking, text.text, call.name, call.input) == ("Hm.", "Well.", "look", {"where": "up"})
    assert first.stop_reason == "tool_use" and thought.signature
    result = user([{"type": "tool_result", "tool_use_id": call.id, "content": "A gull."}])
    messages = [*user("Go."), {"role": "assistant", "content": first.content}, *result]
    n_tokens = server.ask(AFTER_A_CALL, tools=TOOLS[:1], reasoning_effort="low").usage.prompt_tokens
    assert message(server, stream, messages=messages, **options).usage.cache_read_input_tokens == n_tokens - 1


def test_the_official_tool_runner_sends_its_whole_conversation(server, says):
    """It first asks the server to keep the conversation."""

    def look(where: str) -> str:
        """Look around."""
        return TEXT

    says(LOOK)
    options = {"model": "any", "max_tokens": 99, "messages": user("Go."), "max_iterations": 2}
    turns = server.anthropic.beta.messages.tool_runner(**options, tools=[anthropic.beta_tool(look)])
    first, second = (turn.usage.input_tokens + turn.usage.cache_read_input_tokens for turn in turns)
    assert second > first + 50


def test_a_message_stops_calls_and_follows_a_schema_on_request(server, says):
    choice = {"type": "any", "disable_parallel_tool_use": True}
    forced = message(server, True, messages=user("Go."), tools=ANTHROPIC_TOOLS, tool_choice=choice, max_tokens=99)
    assert [block.name for block in forced.content] == ["look"]
    config = {"format": {"type": "json_schema", "schema": {"enum": ["yes"]}}}
    assert message(server, True, messages=user("Go."), output_config=config).content[0].text == '"yes"'
    says("One. Two.")
    stopped = message(server, True, messages=user("Go."), stop_sequences=[" T"])
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == ("One.", "stop_sequence", " T")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"messages": user("x" * WINDOW)}, "prompt is too long"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tools.0"),
        ({"messages": user([{"type": "document", "source": {"type": "base64", "data": "AA=="}}])}, "document"),
    ],
)
def test_errors_have_anthropics_shape(server, options, cause):
    with pytest.raises(anthropic.BadRequestError, match=cause) as refusal:
        message(server, False, **{"messages": user("Hi"), **options})
    assert (refusal.value.body["type"], refusal.value.body["error"]["type"]) == ("error", "invalid_request_error")
