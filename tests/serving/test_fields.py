"""Each field of a chat or a completion has OpenAI's meaning, or is refused by name."""

import copy
import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_params
from openai.types.responses import response_create_params
from servers import NAME, TOOLS, WINDOW, serving, user
from tiny import TEXT

import hf_specprefill as sp
from hf_specprefill.decoding import scheduler

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")
streamed = pytest.mark.parametrize("stream", [False, True])


def complete(server, prompt, **options):
    return server.openai.completions.create(model=NAME, prompt=prompt, **{"max_tokens": 30, **options})


@streamed
def test_answers_are_generates_and_the_second_turn_is_cached(server, expected, stream):
    messages = [{"role": "system", "content": f"{stream} {TEXT}"}, *user("Which fox?")]
    first = server.ask(messages, stream)
    assert (first.text, first.finish_reason, first.usage.completion_tokens) == (expected(messages), "length", 30)
    assert first.usage.prompt_tokens_details.cached_tokens < 10
    messages += [{"role": "assistant", "content": first.text}, *user("And the dog?")]
    second = server.ask(messages, stream)
    assert second.text == expected(messages)
    assert first.usage.prompt_tokens - 2 <= second.usage.prompt_tokens_details.cached_tokens


def test_eight_clients_share_passes_and_get_their_own_answers(server, expected, monkeypatch):
    chats, sizes, verify = [user(f"{n} " + TEXT[: 20 + 10 * n]) for n in range(8)], [], scheduler.verify
    monkeypatch.setattr(scheduler, "verify", lambda *given: sizes.append(len(given[2])) or verify(*given))

    def ask(n):
        return server.ask(chats[n], n % 2, max_tokens=150, **({"temperature": 1.0, "seed": n} if n > 3 else {})).text

    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(ask, range(8)))
    sampling = [{"do_sample": True, "top_k": 0, "seed": n} if n > 3 else {} for n in range(8)]
    assert answers == [expected(chat, max_new_tokens=150, **own) for chat, own in zip(chats, sampling, strict=True)]
    assert max(sizes) > 1


@pytest.mark.parametrize(
    ("fields", "options"),
    [
        ({"temperature": 0.9, "top_p": 0.8}, {"do_sample": True, "temperature": 0.9, "top_p": 0.8, "top_k": 0}),
        ({"top_k": 5, "min_p": 0.1}, {"do_sample": True, "top_k": 5, "min_p": 0.1}),
        ({"generation_config": '{"do_sample": true}', "top_k": -1}, {"do_sample": True, "top_k": 0}),
        ({"generation_config": '{"repetition_penalty": 2}'}, {"repetition_penalty": 2.0}),
        ({"generation_config": '{"num_beams": 3}'}, {"num_beams": 3}),
        (
            {"generation_config": '{"num_beams": 2, "do_sample": true}'},
            {"num_beams": 2, "do_sample": True, "top_k": 0},
        ),
        ({"temperature": 1e-45, "top_p": 0.5, "stop": [], "logit_bias": {}, "user": "ann", "audio": None}, {}),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:hf_specprefill is using stock")
def test_sampling_options_are_those_of_generate(server, expected, fields, options):
    assert server.ask(TEXT, seed=0, extra_body=fields).text == expected(user(TEXT), **options)


def test_a_seed_holds_for_its_own_request_and_each_choice_has_another(server, expected):
    later = set()
    for _ in range(2):
        answer = server.post(messages=user(TEXT), temperature=2.0, seed=5, n=3, max_tokens=30).json()
        later.add(server.ask(TEXT, temperature=2).text)
    options = {"do_sample": True, "temperature": 2.0, "top_k": 0}
    texts = [choice["message"]["content"] for choice in answer["choices"]]
    assert texts == [expected(user(TEXT), seed=seed, **options) for seed in (5, 6, 7)]
    assert (answer["usage"]["completion_tokens"], len(later)) == (90, 2)


@pytest.mark.parametrize(("frequency", "presence"), [(0.7, 0.0), (0.0, 1.9), (-0.5, 0.3)])
def test_penalties_count_the_answer_alone(server, chat_parts, expected, frequency, presence):
    n_prompt = len(chat_parts[1].encode(TEXT))

    def penalise(input_ids, scores):
        for token in set(answer := input_ids[0, n_prompt:].tolist()):
            scores[0, token] -= frequency * answer.count(token) + presence
        return scores

    text = complete(server, TEXT, max_tokens=80, frequency_penalty=frequency, presence_penalty=presence).choices[0].text
    assert text == expected(TEXT, max_new_tokens=80, logits_processor=[penalise]) != expected(TEXT, max_new_tokens=80)


@streamed
@pytest.mark.parametrize("n_tokens", [8, 7])
def test_biased_tokens_that_are_parts_of_a_character_arrive_as_that_character(server, chat_parts, stream, n_tokens):
    """No token may come twice, so the biases spell the text out."""
    tokens = chat_parts[1].encode("\N{FOX FACE}!\N{EURO SIGN}")
    text = "\N{FOX FACE}!" + ("\N{EURO SIGN}" if n_tokens == 8 else "\N{REPLACEMENT CHARACTER}")
    options = {"logit_bias": {str(token): 100 - 12 * n for n, token in enumerate(tokens)}, "max_tokens": n_tokens}
    options["extra_body"] = {"generation_config": '{"no_repeat_ngram_size": 1}'}
    answer = complete(server, "Go", stream=stream, **options)
    assert "".join(part.choices[0].text for part in (answer if stream else [answer])) == text
    assert server.ask("Go", stream, **options).text == text


@streamed
@pytest.mark.parametrize(
    ("stop", "text"), [("Observation:", "Action: search "), (["ion: x", "arch", "zz"], "Action: se"), ("x!", None)]
)
def test_a_stop_string_is_cut(server, says, stream, stop, text):
    says(whole := "Action: search Observation: x")
    answer = server.ask(stream=stream, stop=stop, max_tokens=99, logprobs=True)
    assert (answer.text, answer.finish_reason) == (text or whole, "stop")
    assert "".join(entry.token for entry in answer.logprobs.content) == answer.text


def test_a_stop_string_does_not_match_the_prompt(server, says):
    says("\nprint")
    assert complete(server, "pass\n", stop="\n\n").choices[0].text == "\nprint"


def test_a_prompt_may_be_a_text_token_ids_or_a_list_of_them(server, chat_parts, expected):
    ids = chat_parts[1].encode(TEXT)
    for prompt, texts in ((ids, [TEXT]), ([TEXT, "Go"], [TEXT, "Go"]), ([ids, ids], [TEXT, TEXT])):
        answer = complete(server, prompt, n=2)
        assert [choice.text for choice in answer.choices] == [expected(text) for text in texts for _ in range(2)]
        assert answer.usage.prompt_tokens == sum(len(chat_parts[1].encode(text)) for text in texts)


@pytest.mark.parametrize("max_tokens", [0, 3])
def test_echo_scores_a_prompt_also_when_it_is_cached(server, chat_parts, max_tokens):
    model, tokenizer = chat_parts
    ids = tokenizer.encode(prompt := TEXT * 6)
    complete(server, prompt)
    (choice,) = complete(server, prompt, echo=True, logprobs=2, max_tokens=max_tokens).choices
    with torch.no_grad():
        logprobs = model(torch.tensor([ids])).logits[0].log_softmax(-1)
    first, *values = choice.logprobs.token_logprobs
    assert len(ids) > 128 and first is None and len(values) == len(ids) - 1 + max_tokens
    assert values[: len(ids) - 1] == pytest.approx(logprobs[range(len(ids) - 1), ids[1:]].tolist(), abs=1e-3)
    assert max(choice.logprobs.top_logprobs[5].values()) == pytest.approx(float(logprobs[4].max()), abs=1e-3)
    assert choice.text.startswith(prompt) and "".join(choice.logprobs.tokens[: len(ids)]) == prompt
    assert choice.logprobs.text_offset[len(ids) - 1] == len(prompt) - len(choice.logprobs.tokens[len(ids) - 1])


@streamed
def test_logprobs_are_the_models_own(server, chat_parts, stream):
    model, tokenizer = chat_parts
    inputs = tokenizer.apply_chat_template(user(TEXT), add_generation_prompt=True, return_tensors="pt")
    with torch.no_grad():
        logprobs = model(**inputs).logits[0, -1].log_softmax(-1)
    options = {"logprobs": True, "top_logprobs": 3, "temperature": 0.5, "logit_bias": {"70": 100}, "max_tokens": 2}
    first, _ = server.ask(TEXT, stream, **options).logprobs.content
    assert (first.token, first.logprob) == (tokenizer.decode(70), pytest.approx(float(logprobs[70]), abs=1e-3))
    assert [one.logprob for one in first.top_logprobs] == pytest.approx(logprobs.topk(3).values.tolist(), abs=1e-3)


def test_a_prediction_is_drafted(chat_parts):
    with serving(*(parts := copy.deepcopy(chat_parts))) as server:
        options = {"logit_bias": {str(token): -100 for token in range(95, 257)}, "max_tokens": 60}  # so it is text
        text = server.ask("Edit.", **options).text
        server.service.tenants[0].drafter.reset()
        assert server.ask("Edit.", prediction={"type": "content", "content": text}, **options).text == text
    assert sp.last_stats(parts[0]).by_drafter["draft_text"].accepted > 20


@streamed
@pytest.mark.parametrize(
    ("effort", "written", "reasoning", "text"),
    [
        (None, "<think>\nHm.\n</think>\n\n    Yes.", "Hm.", "    Yes."),
        ("high", "Hm.</think>Yes, <think> is a tag.", "Hm.", "Yes, <think> is a tag."),
        ("none", "    Yes, </think>.", None, "    Yes, </think>."),
        (None, "<th", None, "<th"),
    ],
)
def test_reasoning_comes_apart(server, says, stream, effort, written, reasoning, text):
    says(written)
    answer = server.ask(stream=stream, reasoning_effort=effort, stop="Hm", max_tokens=99)
    assert (getattr(answer.message, "reasoning_content", None), answer.text) == (reasoning, text)
    assert bool(answer.usage.completion_tokens_details.reasoning_tokens) == bool(reasoning)


def test_a_begun_answer_is_continued(server, expected):
    chat = [*user("Count."), {"role": "assistant", "content": "1, 2,"}]
    assert server.ask(chat).text == expected("<turn>user Count.<end><turn>assistant 1, 2,")
    assert server.ask(chat, extra_body={"continue_final_message": False}).text == expected(chat)


def test_a_stream_ends_with_its_usage_and_done(server):
    body = {"messages": user("Hi"), "max_tokens": 2, "stream": True, "stream_options": {"include_usage": True}}
    *_, usage, done = server.post(**body).text.strip().split("\n\n")
    assert done == "data: [DONE]"
    assert (chunk := json.loads(usage.removeprefix("data: ")))["choices"] == []
    assert chunk["usage"]["completion_tokens"] == 2


def test_a_full_context_is_recognised_and_an_answer_ends_at_the_window(server, monkeypatch):
    with pytest.raises(openai.BadRequestError, match="maximum context length is 200000") as refusal:
        server.ask("x" * WINDOW)
    assert refusal.value.code == "context_length_exceeded"
    monkeypatch.setattr(server.service.prompter, "window", 1100)
    answer = server.ask(max_tokens=None, logit_bias={"0": -100})
    assert (answer.usage.total_tokens, answer.finish_reason) == (1100, "length")


CALLING = {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "look", "arguments": "[1"}}]}


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        *(({"messages": bad}, "messages") for bad in (None, [], "Hello", [CALLING], user([{"type": "text"}]))),
        ({"messages": [{"content": "Hello"}]}, "messages.0.role"),
        ({"messages": [{"role": "critic", "content": "Hello"}]}, "messages.0.role"),
        ({"messages": [{"role": "user", "text": "Hello"}]}, "messages.0: it has no content"),
        ({"response_format": {"json_schema": {"schema": {}}}}, "response_format.type"),
        ({"messages": user(5)}, "messages.0.content"),
        ({"messages": user([{"text": "Hello"}])}, "messages.0.content.0.type"),
        ({"messages": user([{"type": "file", "file": {}}])}, "'file' cannot be read"),
        ({"messages": user([{"type": "image_url", "image_url": {"url": "data:,"}}])}, "takes no image"),
        ({"messages": user("\ud800")}, "Unicode"),
        ({"model": "another"}, "another"),
        ({"temperature": float("nan")}, "not JSON"),
        ({"logit_bias": {"300": 1}}, "logit_bias: the model's tokens go from 0 to"),
        ({"generation_config": "{"}, "Invalid JSON"),
        ({"generation_config": '{"custom_generate": "a/b"}'}, "custom_generate"),
        ({"generation_config": '{"num_beams": "2"}'}, "num_beams"),
        ({"generation_config": '{"num_beams": 2}', "logprobs": True}, "logprobs"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "run"}}}, "no tool named 'run'"),
        ({"tools": [{"type": "custom", "custom": {"name": "run"}}]}, "tools.0"),
        *(
            ({name: bad}, name)
            for name, values in {
                "max_tokens": (0, [1], "3"),
                "temperature": (-1,),
                "top_p": (2,),
                "seed": (2**70,),
                "n": (0, 129),
                "stop": ([""], ["a"] * 65),
                "frequency_penalty": (-3,),
                "logit_bias": ({"5": 1e300}, {"five": 1}),
                "top_logprobs": (2,),
                "tools": ("look",),
                "tool_choice": ("required", "always", {"type": "allowed_tools"}),
                "response_format": ({"type": "json_schema"}, {"type": "json_schema", "schema": {"type": "colour"}}),
                "stream_options": (True,),
                "generation_config": ({"do_sample": True}, '{"eos_token_id": 999}'),
                "chat_template_kwargs": ({"tokenize": True}, {"chat_template": ""}, {"padding": "max_length"}),
                "continue_final_message": (True,),
                "verbosity": ("low",),
                "modalities": (["audio"],),
                "colour": ("blue",),
            }.items()
            for bad in values
        ),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_a_bad_request_is_refused_by_name(server, changes, cause):
    for stream in (False, True):
        body = json.dumps({"model": NAME, "messages": user("Hello"), "stream": stream, **changes})
        reply = server.http.post("/v1/chat/completions", content=body, headers={"Content-Type": "application/json"})
        assert reply.status_code == 400 and cause in reply.json()["error"]["message"], reply.text


@pytest.mark.parametrize(
    ("path", "types", "body"),
    [
        ("chat/completions", chat_params.CompletionCreateParamsBase, {"messages": user("Hi")}),
        ("completions", completion_create_params.CompletionCreateParamsBase, {"prompt": "Hi"}),
        ("responses", response_create_params.ResponseCreateParamsBase, {"input": "Hi"}),
    ],
)
def test_no_field_of_openais_is_passed_over_unread(server, path, types, body):
    for name in types.__annotations__:
        reply = server.post(path, **{**body, name: [[0.5]]})
        assert reply.status_code == 400 and reply.json()["error"]["param"].startswith(name), (name, reply.text)


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        *(("chat/completions", body, 400) for body in (b"{not json", b"\xff\xfe\xfd", b"[]", b"[" * 100_000)),
        *(("completions", json.dumps({"prompt": bad}), 400) for bad in ("", [], [[]], [1, "a"], [999], ["a"] * 129)),
        ("completions", '{"prompt": "a", "suffix": "b"}', 400),
        ("completions", json.dumps({"prompt": "x" * 33 * WINDOW}), 413),
        ("audio/transcriptions", "{}", 404),
        ("responses", "{}", 400),
        ("responses", json.dumps({"input": [*user("Hello"), {"type": "function_call"}]}), 400),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_body_is_refused_and_the_next_request_works(server, path, body, status):
    reply = server.http.post(f"/v1/{path}", content=body, headers={"Content-Type": "application/json"})
    assert (reply.status_code, bool(reply.json()["error"]["message"])) == (status, True)
    assert server.ask(max_tokens=2).usage.completion_tokens == 2
