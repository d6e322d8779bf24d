"""Servers in this process, on a free port of this machine, and a way to tell their model what to say."""

import threading
import time
from contextlib import contextmanager
from dataclasses import replace

import anthropic
import httpx
import openai
import uvicorn
from tiny import tiny_model, tiny_tokenizer

from hf_specprefill.cli.serve import model_service
from hf_specprefill.cli.speedups import Speedups
from hf_specprefill.serving import generation
from hf_specprefill.serving.access import Access
from hf_specprefill.serving.app import create_app
from hf_specprefill.serving.media import MediaSources
from hf_specprefill.serving.server import listen

NAME, WINDOW = "team/tiny", 200_000  # an answer that fills it would take far longer than any client here waits
TEMPLATE = (
    "{% if tools %}<turn>tools {{ tools | tojson }}<end>{% endif %}"
    "{% for m in messages %}<turn>{{ m.role }} "
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<end>"
    "{% endfor %}{% if add_generation_prompt %}<turn>assistant "
    "{% if enable_thinking is true %}<think>{% elif enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)
PARAMETERS = {
    "type": "object",
    "properties": {"where": {"type": "string", "enum": ["up", "down"]}},
    "required": ["where"],
}
TOOLS = [
    {"type": "function", "function": {"name": "look", "parameters": PARAMETERS}},
    {"type": "function", "function": {"name": "wait"}},
]
LOOK = '<tool_call>{"name": "look", "arguments": {"where": "up"}}</tool_call>'


def chat_tokenizer(template=TEMPLATE):
    tokenizer = tiny_tokenizer(size=290)
    tokenizer.add_tokens(["<turn>"], special_tokens=True)
    tokenizer.add_tokens(["<tool_call>", "</tool_call>", "<think>", "</think>"])
    tokenizer.chat_template = template
    return tokenizer


def chat_model(tokenizer, **options):
    """It ends an answer only when it is told to, and writes no markup."""
    model = tiny_model(**{"max_position_embeddings": WINDOW, "vocab_size": len(tokenizer), **options})
    model.generation_config.eos_token_id = 0
    model.generation_config.sequence_bias = [[[token], -30.0] for token in tokenizer.added_tokens_decoder if token]
    model.lm_head.weight.data[0] = 0
    return model


class Server:
    def __init__(self, url, service):
        self.url, self.service, http = url, service, {"timeout": 60, "max_retries": 0}
        self.http = httpx.Client(base_url=url, timeout=60, trust_env=False)
        self.openai = openai.OpenAI(base_url=f"{url}/v1", api_key="none", **http)
        self.anthropic = anthropic.Anthropic(base_url=url, api_key="none", **http)

    def post(self, path="chat/completions", headers=None, **body):
        return self.http.post(f"/v1/{path}", json=body, headers=headers)

    def ask(self, messages="Go on.", stream=False, **options):
        """One choice and the usage. A stream is put together by the official client."""
        messages = user(messages) if isinstance(messages, str) else messages
        options = {"model": NAME, "messages": messages, "max_tokens": 30, **options}
        if not stream:
            answer = self.openai.chat.completions.create(**options)
            type(answer).model_validate(answer.to_dict())
        else:
            state = openai.lib.streaming.chat.ChatCompletionStreamState()
            for chunk in self.openai.chat.completions.create(**options, stream=True):
                state.handle_chunk(type(chunk).model_validate(chunk.to_dict()))
            answer = state.current_completion_snapshot
        choice = answer.choices[0]
        choice.text, choice.usage = choice.message.content or "", answer.usage
        choice.calls = [(one.function.name, one.function.arguments) for one in choice.message.tool_calls or ()]
        return choice

    def metric(self, name):
        return self.service.metrics.registry.get_sample_value(f"hf_specprefill_{name}")

    def wait_until(self, name, value):
        deadline = time.monotonic() + 60
        while self.metric(name) != value:
            assert time.monotonic() < deadline
            time.sleep(0.01)


@contextmanager
def listening(app):
    with listen("127.0.0.1", 0) as listener:
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none", lifespan="off"))
        (thread := threading.Thread(target=server.run, args=([listener],), daemon=True)).start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join(60)


@contextmanager
def serving(model, tokenizer, access=None, speedups=None, compression=None, media=None, limits=(32, 256), name=NAME):
    access, speedups, media = access or Access(), speedups or Speedups(self_draft=False), media or MediaSources()
    service = model_service(name, model, tokenizer, speedups, compression, media, access.keys, limits[0])
    with listening(create_app(service, access, sum(limits))) as url:
        yield Server(url, service)


def script(monkeypatch, tokenizer, text):
    """Until the test ends, the model prefers the tokens of this text, and then its end token."""
    tokens, controls = [*tokenizer.encode(text), 0], generation.Controls

    def scripted(*arguments):
        wanted = iter(tokens)

        def prefer(input_ids, scores):
            scores[:, next(wanted, 0)] += 100
            return scores

        given = controls(*arguments)
        return replace(given, processors=[prefer, *given.processors])

    monkeypatch.setattr(generation, "Controls", scripted)


def user(text):
    return [{"role": "user", "content": text}]
