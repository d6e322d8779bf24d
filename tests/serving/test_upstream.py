"""`serve --upstream`, in front of a server of our own."""

import copy
import socket
from contextlib import contextmanager

import numpy as np
import pytest
from fastapi import FastAPI, Request, Response
from servers import NAME, WINDOW, Server, chat_model, listening, serving, user
from tiny import TEXT

import hf_specprefill as sp
from hf_specprefill.serving.access import Access
from hf_specprefill.serving.app import create_app
from hf_specprefill.serving.request import Chat, Message
from hf_specprefill.serving.request import Request as Inner
from hf_specprefill.serving.upstream import Upstream

LONG = "".join(f"{n}: {TEXT}.\n\n" for n in range(60)) + "Which fox?"


class Latest:
    grid = None

    def score(self, layout, question, budget):
        return np.arange(len(layout.units))


@contextmanager
def in_front_of(url, tokenizer, keys=(), key=None):
    compressor = sp.load_compressor(tokenizer, scorer=Latest(), keep=0.25)
    upstream = Upstream(f"{url}/v1", [compressor], tokenizer, key=key, passes_keys=not keys, is_private=False)
    with listening(create_app(upstream, Access(keys), 8)) as own:
        yield Server(own, upstream), compressor


@pytest.mark.parametrize("stream", [False, True])
def test_a_long_request_arrives_compressed_and_a_short_one_whole(server, chat_parts, expected, stream):
    with in_front_of(server.url, chat_parts[1]) as (proxy, compressor):
        assert proxy.ask(LONG, stream).text == expected(compressor.compress_messages(user(LONG)))
        assert proxy.ask("Hi", stream).text == expected(user("Hi"))
        assert "x-prompt-tokens-cut" not in proxy.post(messages=user("Hi"), max_tokens=1).headers
        assert proxy.openai.models.list().data[0].id == NAME
        assert proxy.post(messages=user("Hi"), seed="x").json()["error"]["param"] == "seed"


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("completions", {"prompt": LONG, "max_tokens": 1}),
        ("completions", {"prompt": [LONG], "max_tokens": 1}),
        ("responses", {"input": LONG, "max_output_tokens": 1}),
        ("messages", {"messages": user(LONG), "max_tokens": 1}),
    ],
)
def test_each_api_is_compressed_and_says_by_how_much(server, chat_parts, path, body):
    def length(reply):
        usage = reply.json()["usage"]
        return usage.get("prompt_tokens") or usage["input_tokens"] + usage.get("cache_read_input_tokens", 0)

    with in_front_of(server.url, chat_parts[1]) as (proxy, _):
        whole, short = server.post(path, **body), proxy.post(path, **body)
    assert length(whole) - length(short) == int(short.headers["x-prompt-tokens-cut"]) > length(whole) / 2


def test_a_hang_up_is_passed_on(server, chat_parts):
    body = {"messages": user("Go on."), "max_tokens": WINDOW - 100, "logit_bias": {"0": -100}, "stream": True}
    with in_front_of(server.url, chat_parts[1]) as (proxy, _):
        with proxy.http.stream("POST", "/v1/chat/completions", json=body) as reply:
            assert next(lines := reply.iter_lines()).startswith("data: ") and lines
            server.wait_until("num_requests_running", 1)
        server.wait_until("num_requests_running", 0)


@pytest.mark.parametrize(
    ("keys", "key", "sent"), [((), None, "Bearer a"), (["a"], None, None), (["a"], "b", "Bearer b")]
)
def test_the_servers_own_keys_stay_with_it(chat_parts, keys, key, sent):
    app = FastAPI()

    @app.get("/v1/models")
    def models(request: Request, response: Response):
        response.set_cookie("session", "ann")
        return {"key": request.headers.get("authorization"), **request.cookies}

    with listening(app) as url, in_front_of(url, chat_parts[1], keys, key) as (proxy, _):
        for _ in range(2):
            assert proxy.http.get("/v1/models", headers={"Authorization": "Bearer a"}).json() == {"key": sent}


def test_bad_messages_and_a_missing_upstream_are_named(chat_parts):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with in_front_of(f"http://127.0.0.1:{closed.getsockname()[1]}", chat_parts[1]) as (proxy, _):
            assert proxy.post(messages=user("Hi")).status_code == 502
            for body in (
                {"messages": 5},
                {"messages": [5]},
                {"prompt": {"a": "b"}},
                {"prompt": [0.5]},
                {"prompt": [10**6]},
            ):
                assert proxy.post(**body).status_code == 400


@pytest.mark.parametrize(
    ("limit", "max_tokens", "is_cut"),
    [({"max_prompt_tokens": 2900}, 2000, False), ({"budget": 2900}, None, False), ({"budget": 2900}, 2000, True)],
)
def test_compression_cuts_no_more_than_the_answer_needs_and_both_fit(chat_parts, limit, max_tokens, is_cut):
    model = chat_model(chat_parts[1], max_position_embeddings=3000)
    with serving(model, chat_parts[1], compression={"scorer": Latest(), **limit}) as server:
        prompter = server.service.prompter
        (prompt,) = prompter.prepare(Inner([Chat([Message("user", [{"type": "text", "text": LONG[:4000]}])])]))
        n_new = prompter.new_tokens(prompt, n_prompt := len(prompt.token_ids), max_tokens)
    assert 1500 < n_prompt < 1976 and n_new == (1500 if is_cut else 3000 - n_prompt)


def test_a_server_that_compresses_says_so(chat_parts):
    with serving(*copy.deepcopy(chat_parts), compression={"scorer": Latest(), "keep": 0.25}) as server:
        for stream in (False, True):
            usage = server.ask(LONG, stream).usage
            assert usage.compressed_prompt_tokens < usage.prompt_tokens / 2
        assert "compressed_prompt_tokens" not in server.ask("Hi").usage.to_dict()
