"""`hf-specprefill serve`, through the official client. test_examples.py has a tool call on a real model."""

import json
import socket
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest
from parity import stock
from served import served, skip_without_server
from tiny import TEXT, tiny_model, tiny_tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

import hf_specprefill as sp

skip_without_server()

import openai  # noqa: E402

from hf_specprefill.serving.tool_calls import parse_what_is_whole, tagged_call_template  # noqa: E402

WINDOW = 200_000  # an answer that fills it would take far longer than any client here waits
TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
TOOLS = [{"type": "function", "function": {"name": "look", "parameters": {"type": "object", "properties": {}}}}]


def chat_tokenizer(template=TEMPLATE):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = template
    return tokenizer


def save(model, folder):
    tokenizer = chat_tokenizer()
    model.generation_config.suppress_tokens = [0, *range(len(tokenizer), model.config.vocab_size)]
    for part in (model, tokenizer):
        part.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def name(tmp_path_factory):
    return save(tiny_model(max_position_embeddings=WINDOW), tmp_path_factory.mktemp("served"))


@pytest.fixture(scope="module")
def client(name):
    with served(name) as url:
        yield (client := openai.OpenAI(base_url=url, api_key="none", timeout=60, max_retries=0))
        # Ctrl-C does not wait for an answer that is being written.
        unfinished = client.chat.completions.create(model=name, messages=user("Hi"), max_tokens=WINDOW, stream=True)
        assert next(unfinished)
    client.close()


@pytest.fixture(scope="module")
def expected(name):
    """What stock `generate` answers."""
    model, tokenizer = AutoModelForCausalLM.from_pretrained(name), AutoTokenizer.from_pretrained(name)

    def answer(prompt, stream=False, **options):
        if isinstance(prompt, str):
            inputs = tokenizer(prompt, return_tensors="pt")
        else:
            inputs = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_tensors="pt")
        output = stock(model, **inputs, **{"max_new_tokens": 30, **options})
        text = tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        return text.rstrip("\N{REPLACEMENT CHARACTER}") if stream else text  # it leaves out an unfinished character

    return answer


def user(text):
    return [{"role": "user", "content": text}]


def ask(client, name, messages, stream=False, **options):
    """The text and the usage."""
    options = {"model": name, "messages": messages, "max_tokens": 30, **options}
    if not stream:
        answer = client.chat.completions.create(**options)
        return answer.choices[0].message.content, answer.usage
    *chunks, last = client.chat.completions.create(**options, stream=True, stream_options={"include_usage": True})
    return "".join(chunk.choices[0].delta.content or "" for chunk in chunks), last.usage


def post(client, body, path="chat/completions"):
    """The status and the text of the answer to a request that the official client would not send."""
    data = json.dumps(body).encode() if isinstance(body, dict | list) else body
    request = urllib.request.Request(f"{client.base_url}{path}", data, {"Content-Type": "application/json"})
    try:
        with urllib.request.urlopen(request, timeout=60) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


@pytest.mark.parametrize("stream", [False, True])
def test_answers_are_generates_and_the_second_turn_is_cached(client, name, expected, stream):
    messages = [{"role": "system", "content": f"{stream} {TEXT}"}, *user("Which fox?")]
    text, first = ask(client, name, messages, stream)
    assert text == expected(messages, stream)
    assert first.prompt_tokens_details.cached_tokens < 10
    assert first.completion_tokens == 30
    messages += [{"role": "assistant", "content": text}, *user("And the dog?")]
    text, second = ask(client, name, messages, stream)
    assert text == expected(messages, stream)
    assert first.prompt_tokens - 2 <= second.prompt_tokens_details.cached_tokens < second.prompt_tokens


def test_a_seed_gives_generates_sample(client, name, expected):
    options = {"temperature": 0.9, "top_p": 0.8, "extra_body": {"generation_config": '{"do_sample": true}'}}
    text, _ = ask(client, name, user(TEXT), seed=0, **options)
    assert text == expected(user(TEXT), do_sample=True, temperature=0.9, top_p=0.8) != expected(user(TEXT))


def test_a_seed_does_not_decide_the_next_requests_sample(client, name):
    options, later = {"temperature": 2, "extra_body": {"generation_config": '{"do_sample": true}'}}, set()
    for _ in range(2):
        ask(client, name, user(TEXT), seed=0, **options)
        later.add(ask(client, name, user(TEXT), **options)[0])
    assert len(later) == 2


@pytest.mark.filterwarnings("ignore:deprecated")
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", ["chat/completions", "completions"])
def test_biased_tokens_that_are_parts_of_a_character_arrive_as_that_character(client, name, path, stream):
    """No token may come twice, so the biases spell the text out."""
    tokens = chat_tokenizer().encode(text := "\N{FOX FACE}!\N{EURO SIGN}")
    assert len(set(tokens)) == len(text.encode()) == 8
    options = {"logit_bias": {str(token): 100 - 12 * n for n, token in enumerate(tokens)}, "max_tokens": 8}
    options["extra_body"] = {"generation_config": '{"no_repeat_ngram_size": 1}'}
    if path == "completions":
        answer = client.completions.create(model=name, prompt="Go", stream=stream, **options)
        assert "".join(part.choices[0].text for part in (answer if stream else [answer]) if part.choices) == text
    else:
        assert ask(client, name, user("Go"), stream, **options)[0] == text


def test_options_in_the_forms_that_clients_send(client, name, expected):
    assert ask(client, name, user(TEXT), stop=[], logit_bias={}, temperature=0)[0] == expected(user(TEXT))
    assert ask(client, name, user(TEXT), logit_bias={"65": 100})[0] == expected(
        user(TEXT), sequence_bias={(65,): 100.0}
    )
    penalised = ask(client, name, user(TEXT), extra_body={"generation_config": '{"repetition_penalty": 2}'})[0]
    assert penalised == expected(user(TEXT), repetition_penalty=2.0)
    assert ask(client, name, user([{"type": "text", "text": TEXT}]), tools=TOOLS)[0] == expected(user(TEXT))


@pytest.mark.filterwarnings("ignore:deprecated")
@pytest.mark.parametrize("stream", [False, True])
def test_the_other_endpoints_report_cached_tokens(client, name, expected, stream):
    prompt = f"{stream}, {TEXT}"
    options = {"model": name, "prompt": prompt, "max_tokens": 30}
    assert client.completions.create(**options).choices[0].text == expected(prompt)
    if stream:
        *_, again = client.completions.create(**options, stream=True, stream_options={"include_usage": True})
    else:
        again = client.completions.create(**options)
    assert again.usage.prompt_tokens_details.cached_tokens >= again.usage.prompt_tokens - 2

    options = {"model": name, "input": prompt, "max_output_tokens": 30}
    assert client.responses.create(**options).output_text == expected(user(prompt))
    again = [*client.responses.create(**options, stream=True)][-1].response if stream else None
    usage = (again or client.responses.create(**options)).usage
    assert usage.input_tokens_details.cached_tokens >= usage.input_tokens - 2


def test_eight_clients_get_their_own_answers_and_usage(client, name, expected):
    chats = [user(f"{n} " + TEXT[: 20 + 10 * n]) for n in range(8)]
    with ThreadPoolExecutor(8) as pool:
        for _ in range(2):
            answers = list(pool.map(lambda n: ask(client, name, chats[n], stream=n % 2), range(8)))
            assert [text for text, _ in answers] == [expected(chat, n % 2) for n, chat in enumerate(chats)]
    assert len({text for text, _ in answers}) == 8
    assert len({usage.prompt_tokens - usage.prompt_tokens_details.cached_tokens for _, usage in answers}) == 1


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_hangs_up_frees_the_model(client, name, expected, stream):
    options = {"model": name, "messages": user(f"Go on, {stream}."), "max_tokens": WINDOW - 100}
    if stream:
        with client.chat.completions.create(**options, stream=True) as chunks:
            assert next(chunk for chunk in chunks if chunk.choices[0].delta.content)
    else:
        with pytest.raises(openai.APITimeoutError):
            client.chat.completions.create(**options, timeout=1)
    assert ask(client, name, options["messages"])[0] == expected(options["messages"])


@pytest.mark.parametrize(
    ("changes", "status", "cause"),
    [
        ({"messages": None}, 400, "messages"),
        ({"messages": []}, 400, "messages"),
        ({"messages": "Hello"}, 400, "messages"),
        ({"messages": [{"content": "Hello"}]}, 400, "messages.0.role"),
        ({"messages": user(5)}, 400, "messages.0.content"),
        ({"messages": user([{"text": "Hello"}])}, 400, "'type' is missing"),
        ({"messages": user([{"type": "text", "text": 5}])}, 400, "cannot be read"),
        ({"messages": user("\ud800")}, 400, "Unicode"),
        ({"messages": [{"role": "assistant", "tool_calls": [{"id": "1"}]}]}, 400, "'arguments' is missing"),
        ({"messages": user("x" * WINDOW)}, 400, "context window holds 200,000"),
        ({"messages": user("x" * 33 * WINDOW)}, 413, "the limit is 6,400,000"),
        ({"model": "another"}, 400, "another"),
        ({"max_tokens": 0}, 400, "max_tokens"),
        ({"max_tokens": [1]}, 400, "max_tokens"),
        ({"temperature": -1}, 400, "temperature"),
        ({"temperature": float("nan")}, 400, "temperature"),
        ({"top_p": 2}, 400, "top_p"),
        ({"seed": 2**70}, 400, "seed"),
        ({"stop": [""]}, 400, "stop"),
        ({"frequency_penalty": -2}, 400, "frequency_penalty"),
        ({"logit_bias": {"300": 1}}, 400, "0 to 299"),
        ({"tools": "look"}, 400, "tools"),
        ({"stream_options": True}, 400, "stream_options"),
        ({"chat_template_kwargs": {"tokenize": False}}, 400, "tokenize"),
        ({"generation_config": "{"}, 400, "Invalid JSON"),
        ({"generation_config": '{"custom_generate": "a/b"}'}, 400, "custom_generate"),
        ({"generation_config": '{"num_return_sequences": 1000}'}, 400, "num_return_sequences"),
        ({"generation_config": '{"num_beams": "2"}'}, 400, "num_beams"),
        ({"generation_config": '{"eos_token_id": 999}'}, 400, "eos_token_id"),
        ({"generation_config": {"do_sample": True}}, 400, "generation_config"),
        ({"chat_template_kwargs": {"chat_template": ""}}, 400, "cannot replace the chat template"),
        ({"temperature": 1e-45}, 400, "too small"),
        ({"logit_bias": {"5": 1e300}}, 400, "logit_bias"),
        ({"colour": "blue"}, 422, "colour"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_request_is_refused_and_the_next_one_works(client, name, changes, status, cause):
    for stream in (False, True):
        code, text = post(client, {"model": name, "messages": user("Hello"), "stream": stream, **changes})
        assert (code, cause in text) == (status, True), text
    assert ask(client, name, user("Hello"), max_tokens=2)[1].completion_tokens == 2


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        ("chat/completions", b"{not json", 422),
        ("chat/completions", b"\xff\xfe\xfd", 400),
        ("chat/completions", [], 422),
        ("completions", {"prompt": ""}, 400),
        ("completions", {"prompt": [1, 2]}, 400),
        ("audio/transcriptions", {}, 404),
        ("responses", {}, 400),
        ("responses", {"input": [*user("Hello"), {"type": "function_call"}]}, 400),
    ],
)
def test_a_bad_body_is_refused(client, name, path, body, status):
    code, text = post(client, body, path)
    assert code == status, text
    assert ask(client, name, user("Hello"), max_tokens=2)[1].completion_tokens == 2


def test_a_body_over_64_mib_is_refused_unread(client, name):
    with pytest.raises(openai.APIStatusError) as refusal:
        ask(client, name, user("x" * (64 << 20)))
    assert refusal.value.status_code == 413
    assert ask(client, name, user("Hello"), max_tokens=2)[1].completion_tokens == 2


def test_a_private_server_of_a_gguf_file_that_compresses(tmp_path, model_folder):
    model = tiny_model(hidden_size=64, intermediate_size=96, head_dim=16, max_position_embeddings=400)
    save(model, tmp_path / "dense")
    sp.save_gguf(sp.quantize(model, "q8_0"), path := str(tmp_path / "model.gguf"), tokenizer := chat_tokenizer())
    loaded = sp.enable(sp.load_gguf(path)[0], None)
    inputs = tokenizer.apply_chat_template(user(TEXT), add_generation_prompt=True, return_tensors="pt")
    answer = tokenizer.decode(loaded.generate(**inputs, max_new_tokens=30)[0, inputs["input_ids"].shape[1] :])
    with served(path, "--private", "--max-prompt-tokens", 200, "--scorer", model_folder) as url:
        client = openai.OpenAI(base_url=url, api_key="none", max_retries=0)
        for _ in range(2):
            text, usage = ask(client, path, user(TEXT))
            assert (text, usage.prompt_tokens_details.cached_tokens) == (answer, 0)
        _, usage = ask(client, path, user("".join(f"{n}: {TEXT}.\n\n" for n in range(30)) + "Which fox?"))
        assert usage.prompt_tokens > 400
        assert usage.completion_tokens == 30
        endless = client.chat.completions.create(model=path, messages=user(TEXT), max_tokens=10**6)
        assert (endless.usage.total_tokens, endless.choices[0].finish_reason) == (400, "length")


def test_a_private_runner_forgets_each_request(name):
    from queue import Queue

    from hf_specprefill.serving.model_process import Runner

    inputs = AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt")
    accepted = {}
    for private in (False, True):
        model, results = sp.enable(AutoModelForCausalLM.from_pretrained(name)), Queue()
        runner = Runner(model, None, lambda *message, put=results.put: put(message[2]), private=private)
        for request in range(2):
            runner.generate(request, dict(inputs), {"max_new_tokens": 40}, False)
            ((_, finished),) = results.get(timeout=60)
            accepted[private, request] = sp.last_stats(model).accepted
        assert (finished.reused_tokens == 0) == private
    assert accepted[False, 1] > 2 * max(accepted[False, 0], accepted[True, 1])


def test_a_response_template_is_made_only_for_tagged_json():
    ends = GenerationConfig(eos_token_id=0)
    template = tagged_call_template(tokenizer := chat_tokenizer(), ends)
    text = ' One moment.\n<tool_call>{"name": "look"}</tool_call>\n<tool_call>{"name": "wait"}</tool_call><end>'
    message = tokenizer.parse_response(text, template, prefix="[user]Go\n[assistant]")
    assert message["content"] == " One moment."
    assert [call["function"]["name"] for call in message["tool_calls"]] == ["look", "wait"]
    for other in (
        None,
        TEMPLATE.replace("tool_call>", "call>"),
        TEMPLATE.replace("function | tojson", "function.name"),
    ):
        assert tagged_call_template(chat_tokenizer(other), ends) is None


@pytest.mark.parametrize(
    ("ending", "content", "n_calls"),
    [('<tool_call>{"name": "wa', "Wait.", 1), ("<tool_call>{oh}</tool_call>", None, 0), ("<end>", "Wait.", 1)],
    ids=["cut off", "not JSON", "whole"],
)
def test_a_broken_call_does_not_fail_the_request(ending, content, n_calls):
    template = tagged_call_template(tokenizer := chat_tokenizer(), GenerationConfig())
    text = 'Wait.<tool_call>{"name": "look", "arguments": {}}</tool_call>' + ending
    message = parse_what_is_whole(tokenizer, tokenizer.encode(text), template, prefix=tokenizer.encode("[assistant]"))
    assert message["content"] == (content or text)
    assert [call["function"]["name"] for call in message.get("tool_calls", [])] == ["look"] * n_calls


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--keep 2", "keep is a share"),
        ("--stable-prefix", "need --keep"),
        ("--prefix-cache lots", "such as 500MB"),
        ("--private --prefix-cache 1GB", "keeps no prefixes"),
        ("--port 0 --drafter {name}/absent", "absent"),
        ("--port {taken}", "cannot listen on 127.0.0.1"),
    ],
)
def test_errors_at_the_start_are_one_line(name, capfd, options, cause):
    from hf_specprefill.cli.main import main

    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(SystemExit, match="1"):
        main(["serve", name, *options.format(name=name, taken=taken.getsockname()[1]).split()])
    *before, last = capfd.readouterr().err.splitlines()
    assert last.startswith("error: ") and cause in last
    assert all(line.startswith("Loading") for line in before)
