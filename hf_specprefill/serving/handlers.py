"""transformers' handlers of the text endpoints, with requests checked before them and `cached_tokens` added after."""

from __future__ import annotations

import json
from collections.abc import AsyncIterator
from typing import Any

from fastapi.responses import JSONResponse, StreamingResponse
from jinja2 import TemplateError
from transformers.cli.serving.chat_completion import ChatCompletionHandler
from transformers.cli.serving.completion import CompletionHandler
from transformers.cli.serving.response import ResponseHandler
from transformers.cli.serving.utils import BaseHandler, prompt_length

from .client import EXCHANGE, Client, Exchange
from .requests import ChatRequest, CompletionRequest, ResponseRequest, checked

# What the handlers and chat templates raise on a part of a message that has an unexpected shape.
_UNREADABLE = (AttributeError, IndexError, KeyError, OSError, TemplateError, TypeError)


class _Handler(BaseHandler):
    request_kind: Any

    async def handle_request(self, body: dict[str, Any], request_id: str) -> Any:
        client: Client = self.model_manager.get_engine(None)
        vocab_size = client.model_config.get_text_config().vocab_size
        body = checked(self.request_kind, body, vocab_size, client.max_characters)
        EXCHANGE.set(exchange := Exchange(has_tools=bool(body.get("tools"))))
        try:
            response = await super().handle_request(body, request_id)
        except _UNREADABLE as error:  # the model's process raises none of these, so they come from reading the request
            reason = f"the field {error} is missing" if isinstance(error, KeyError) else error
            raise ValueError(f"the messages or tools cannot be read: {reason}") from None
        if isinstance(response, StreamingResponse):
            response.body_iterator = _events_with_usage(response.body_iterator, exchange)
            return response
        return JSONResponse(_with_usage(json.loads(response.body), exchange))

    def _check_prompt_length(self, engine: Client, inputs: dict[str, Any]) -> None:
        length = prompt_length(inputs)
        if not engine.compresses and engine.context_window is not None and length >= engine.context_window:
            raise ValueError(
                f"the prompt has {length:,} tokens, but the model's context window holds {engine.context_window:,}, "
                "and the answer must fit in it too"
            )


class Chats(_Handler, ChatCompletionHandler):
    request_kind = ChatRequest


class Completions(_Handler, CompletionHandler):
    request_kind = CompletionRequest

    def _build_generation_kwargs(self, body: dict[str, Any], *others: Any) -> dict[str, Any]:
        """transformers applies `logit_bias` only to chats."""
        options = super()._build_generation_kwargs(body, *others)
        if biases := body.get("logit_bias"):
            options["sequence_bias"] = {(int(token),): bias for token, bias in biases.items()}
        return options


class Responses(_Handler, ResponseHandler):
    request_kind = ResponseRequest


async def _events_with_usage(chunks: Any, exchange: Exchange) -> AsyncIterator[str]:
    try:
        async for chunk in chunks:
            yield "\n".join(_line_with_usage(line, exchange) for line in chunk.split("\n"))
    finally:
        await chunks.aclose()  # this is what stops the model when the client has left


def _line_with_usage(line: str, exchange: Exchange) -> str:
    if '"usage":{' not in line:  # in the model's text, these quotes would be escaped
        return line
    return f"data: {json.dumps(_with_usage(json.loads(line.removeprefix('data: ')), exchange))}"


def _with_usage(answer: dict[str, Any], exchange: Exchange) -> dict[str, Any]:
    """An answer or a streamed event of any of the endpoints, with the reused tokens in its usage."""
    usage = answer.get("response", answer)["usage"]
    details = "input_tokens_details" if "input_tokens" in usage else "prompt_tokens_details"
    usage.setdefault(details, {})["cached_tokens"] = exchange.reused_tokens
    return answer
