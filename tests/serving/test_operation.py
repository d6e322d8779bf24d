"""Who may call, what is shared between them, the queue, hang-ups, and what an operator sees."""

import base64
import copy
import io
import json
import logging
import threading

import httpx
import pytest
from fastapi import FastAPI, Response
from fastapi.responses import RedirectResponse
from PIL import Image
from servers import WINDOW, listening, serving, user
from tiny import TEXT

import hf_specprefill as sp
from hf_specprefill.cli.speedups import Speedups
from hf_specprefill.engine.engine import Engine
from hf_specprefill.engine.weights import digest
from hf_specprefill.serving import media, service
from hf_specprefill.serving.access import Access
from hf_specprefill.serving.media import MediaSources
from hf_specprefill.serving.request import Refusal

HELLO = {"messages": user("Hello"), "max_tokens": 2}
ENDLESS = {"messages": user("Go on."), "max_tokens": WINDOW - 100, "logit_bias": {"0": -100}}


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "other.example"}, 403),
        ({"Host": "127.0.0.1.example"}, 403),
        ({"Host": "["}, 403),
        ({"Origin": "http://other.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Content-Type": "text/plain"}, 415),
        ({"Host": "localhost:1", "Origin": "http://localhost:1"}, 200),
        ({"Host": "[::1]:8000"}, 200),
    ],
)
def test_foreign_hosts_and_origins_are_refused(server, headers, status):
    assert server.post(headers=headers, **HELLO).status_code == status
    assert server.http.post("/reset").status_code == 404


def test_keys_are_required_and_share_nothing(chat_parts):
    model, tokenizer = copy.deepcopy(chat_parts)
    with serving(model, tokenizer, Access(["one", "two"], ["name.example"], any_origin=True)) as server:
        assert server.http.get("/health").status_code == 200
        for headers in ({}, {"Authorization": "Bearer three"}, {"Authorization": "Basic one"}, {"x-api-key": b"\xff"}):
            assert server.post(headers=headers, **HELLO).status_code == 401
            for path in ("/metrics", "/v1/models", "/v1/models/a", "/v1/responses/a"):
                assert server.http.get(path, headers=headers).status_code == 401
        one, two, seen = {"Authorization": "Bearer one"}, {"x-api-key": "two"}, []
        for headers in (one, two, two | {"Host": "name.example", "Origin": "http://other.example"}):
            reply = server.post("responses", headers, input=TEXT, max_output_tokens=60)
            seen.append((reply.json()["usage"]["input_tokens_details"]["cached_tokens"], sp.last_stats(model).accepted))
        assert seen[0][0] == seen[1][0] == 0 < seen[2][0] and seen[1][1] < 15 < seen[2][1]
        assert reply.headers["access-control-allow-origin"] == "*"
        assert server.post("responses", one, input="Hi", previous_response_id=reply.json()["id"]).status_code == 400


def test_keys_keep_their_own_prefixes_over_a_restart(chat_parts, tmp_path):
    cached, speedups = [], Speedups(self_draft=False, prefix_dir=tmp_path)
    for keys in (["one"], ["two", "one"]):
        with serving(*copy.deepcopy(chat_parts), Access(keys), speedups) as server:
            replies = (server.post("completions", {"x-api-key": key}, prompt=[7] * 600, max_tokens=1) for key in keys)
            cached += [reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies]
    assert cached == [0, 0, 599]


def test_a_private_server_forgets_each_request(chat_parts, tmp_path):
    model, tokenizer = copy.deepcopy(chat_parts)
    sp.HybridDrafter(sp.SuffixDrafter(), sp.RecyclingDrafter()).save_pretrained(tmp_path)
    with serving(model, tokenizer, speedups=Speedups(str(tmp_path), False, 0, is_private=True)) as server:
        seen = []
        for _ in range(2):
            reply = server.post("responses", input=TEXT, max_output_tokens=60).json()
            seen.append((reply["usage"]["input_tokens_details"]["cached_tokens"], sp.last_stats(model).accepted))
        assert all(n_cached == 0 and n_accepted < 15 for n_cached, n_accepted in seen)
        assert server.http.get(f"/v1/responses/{reply['id']}").status_code == 404


def test_a_reply_names_a_lossy_format_of_keys_and_values(chat_parts):
    with serving(*copy.deepcopy(chat_parts), speedups=Speedups(self_draft=False, kv_format="q8_0")) as server:
        usage = server.post("responses", input=TEXT, max_output_tokens=16).json()["usage"]
    assert usage["kv_format"] == "q8_0"


def test_the_weights_are_read_once(server, monkeypatch):
    server.ask()
    readings = []
    monkeypatch.setattr("hf_specprefill.engine.weights.digest", lambda *given: readings.append(1) or digest(*given))
    assert server.ask().usage.prompt_tokens_details.cached_tokens and not readings


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_hangs_up_frees_the_model(server, expected, stream):
    with pytest.raises(httpx.ReadTimeout) if not stream else pytest.MonkeyPatch.context():
        body = ENDLESS | {"stream": stream, "n": 2}
        with server.http.stream("POST", "/v1/chat/completions", json=body, timeout=60 if stream else 0.5):
            server.wait_until("num_requests_running", 2)
    server.wait_until("num_requests_running", 0)
    assert server.ask("Go on.").text == expected(user("Go on."))


def test_a_long_prompt_shows_life_and_stops_at_a_hang_up(server, monkeypatch):
    run, may_go_on, lengths = Engine.run, threading.Semaphore(1), []

    def held(engine, batch):
        assert may_go_on.acquire(timeout=60)
        lengths.append(len(batch.tokens))
        return run(engine, batch)

    body = {"messages": user("A long one: " + TEXT * 100), "stream": True, "return_progress": True, "max_tokens": 1}
    with monkeypatch.context() as patch:
        patch.setattr(service, "PING_SECONDS", 0.02)
        patch.setattr("hf_specprefill.engine.chunks.ChunkSizes.size", lambda self, past, n, seconds: (min(n, 100), 1))
        patch.setattr(Engine, "run", held)
        with server.http.stream("POST", "/v1/chat/completions", json=body) as reply:
            lines = reply.iter_lines()
            assert next(line for line in lines if line.startswith(": read "))
            progress = json.loads(next(line for line in lines if "prompt_progress" in line)[6:])["prompt_progress"]
            assert next(line for line in lines if line == ": ping")
        while server.metric("num_requests_running") and not threading.Event().wait(0.05):
            may_go_on.release()
    assert progress["processed"] - progress["cache"] == 100 and sum(lengths) < progress["total"] / 2
    assert server.ask(body["messages"], max_tokens=1).usage.prompt_tokens_details.cached_tokens >= 199


def test_a_full_queue_answers_429_and_a_waiting_request_can_leave(chat_parts):
    with serving(*copy.deepcopy(chat_parts), limits=(1, 1)) as server:
        assert len(server.post(**HELLO, n=3).json()["choices"]) == 3
        with server.http.stream("POST", "/v1/chat/completions", json=ENDLESS | {"stream": True}):
            server.wait_until("num_requests_running", 1)
            assert server.post(**HELLO, n=2).status_code == 429
            with server.http.stream("POST", "/v1/chat/completions", json=HELLO | {"stream": True}):
                server.wait_until("num_requests_waiting", 1)
                assert server.post(**HELLO).headers["retry-after"] == "1"
            server.wait_until("num_requests_waiting", 0)
        server.wait_until("num_requests_running", 0)
        assert server.post(**HELLO).status_code == 200


def test_a_request_is_counted_and_logged_without_its_text(server, caplog):
    before = server.metric("generation_tokens_total")
    with caplog.at_level(logging.INFO, "hf_specprefill.requests"):
        server.post("completions", prompt="secret", max_tokens=7)
        server.post("completions", prompt="secret", seed="secret")
        text = server.http.get("/metrics").text
    assert f"hf_specprefill_generation_tokens_total {before + 7}" in text
    assert 'hf_specprefill_requests_total{path="/v1/completions",status="400"}' in text
    assert "/v1/completions 200 in" in caplog.text and "7 new" in caplog.text and "secret" not in caplog.text


def test_a_failure_is_a_500_or_an_event_and_hides_its_cause(server, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Engine, "run", lambda *_: {}["a path of the server"])
        whole, stream = (server.post(**HELLO, stream=stream) for stream in (False, True))
        assert "response.failed" in server.post("responses", input="Hi", stream=True).text
    assert (whole.status_code, stream.status_code) == (500, 200)
    assert "server_error" in stream.text and "a path" not in whole.text + stream.text
    assert server.post(**HELLO).status_code == 200


def test_a_long_body_is_refused_unread(server):
    pieces = (b" " * (1 << 20) for _ in range(40))
    reply = server.http.post("/v1/completions", content=pieces, headers={"Content-Type": "application/json"})
    assert reply.status_code == 413 and "38,400,000 bytes" in reply.text


def png(size=(4, 4)):
    Image.new("1", size).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def test_media_come_only_from_where_they_are_allowed(tmp_path, monkeypatch):
    app, asked = FastAPI(), []
    app.get("/a.png")(lambda: asked.append(1) or Response(png()))
    app.get("/moved")(lambda: RedirectResponse("/a.png"))
    (folder := tmp_path / "allowed").mkdir()
    for path in (folder / "a.png", tmp_path / "b.png"):
        path.write_bytes(png())
    (folder / "link.png").symlink_to(tmp_path / "b.png")

    def size(sources, *urls):
        sources.load(parts := [{"type": "image", "url": url} for url in urls])
        return Image.open(io.BytesIO(parts[0]["image"])).size

    with listening(app) as host:
        allowed, data = MediaSources(["127.0.0.1"], folder), f"data:image/png;base64,{base64.b64encode(png()).decode()}"
        places = [f"{host}/a.png", "a.png", f"file://{folder}/a.png"]
        assert {size(MediaSources(), data), *(size(allowed, url) for url in places)} == {(4, 4)}
        refused = [f"{host}/moved", "../b.png", "link.png", str(tmp_path / "b.png"), "data:,text", "data:"]
        for sources, url in [*((MediaSources(), url) for url in places), *((allowed, url) for url in refused)]:
            with pytest.raises(Refusal, match="image cannot be read"):
                size(sources, url)
    assert asked == [1]
    monkeypatch.setattr(media, "MAX_PIXELS", 31)
    for count, cause in ((2, "31 pixels"), (17, "at most 16")):
        with pytest.raises(Refusal, match=cause):
            size(allowed, *[data] * count)


@pytest.mark.download
def test_an_image_reaches_the_model():
    from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor

    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    config, processor = AutoConfig.from_pretrained(name), AutoProcessor.from_pretrained(name)
    config.text_config.num_hidden_layers = config.vision_config.num_hidden_layers = 1
    config.vision_config.update({"hidden_size": 24, "intermediate_size": 24})
    model = AutoModelForImageTextToText.from_config(config, dtype="float32").eval()
    url, question = f"data:image/png;base64,{base64.b64encode(png((400, 9))).decode()}", {"type": "text", "text": "Hm?"}
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    inputs = processor.apply_chat_template(user([{"type": "image", "url": url}, question]), **options)
    n_prompt = inputs["input_ids"].shape[1]
    expected = processor.decode(model.generate(**inputs, max_new_tokens=4)[0, n_prompt:], skip_special_tokens=True)
    with serving(model, processor.tokenizer, name=name) as server:
        parts = [{"type": "image_url", "image_url": {"url": url}}, question]
        padded = {"chat_template_kwargs": {"do_image_splitting": False}}
        answer = server.ask(user(parts), model=name, max_tokens=4, n=2, extra_body=padded)
        assert (answer.text, answer.usage.prompt_tokens) == (expected, n_prompt)
        assert server.ask(user([*parts, {"type": "text", "text": "<image>"}]), model=name, max_tokens=1).usage
        assert server.ask("<image>", model=name, max_tokens=1).usage
