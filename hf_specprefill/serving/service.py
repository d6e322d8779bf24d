"""The endpoints that the model answers: from a request's body to threads that generate, and back to its reply."""

from __future__ import annotations

import asyncio
import json
from collections.abc import AsyncIterator, Sequence
from functools import partial
from time import perf_counter
from typing import Any

import anyio
from anyio.from_thread import check_cancelled
from anyio.to_thread import run_sync
from sse_starlette import EventSourceResponse, ServerSentEvent
from starlette.responses import JSONResponse, Response
from transformers import PreTrainedModel

from .apis.base import Chunk, Json, Reply
from .apis.messages import AnthropicMessage
from .exchange import Exchange, as_refusal, parse_body
from .generation import Generation, Tenant
from .metrics import Metrics
from .prompts import Prompt, Prompter
from .request import Chat, End, Event, Progress, Refusal

PING_SECONDS = 5.0


class Service:
    def __init__(
        self, name: str, model: PreTrainedModel, prompter: Prompter, tenants: Sequence[Tenant], n_running: int
    ) -> None:
        self.name, self.prompter, self.tenants, self.n_running, self._model = name, prompter, tenants, n_running, model
        self.metrics = Metrics()
        self.metrics.prefix_bytes.set_function(lambda: sum(one.prefixes.nbytes for one in tenants if one.prefixes))
        # Tokenizing, and processing media, take much memory for a while.
        self._preparing, self._with_media = anyio.CapacityLimiter(2), anyio.CapacityLimiter(min(2, n_running))
        self._running = anyio.CapacityLimiter(n_running)
        self._max_characters = None if prompter.takes_media else prompter.max_characters

    def _read(self, kind: type[Reply], text: bytes, tenant: Tenant) -> Reply:
        body, limit = parse_body(text), self._max_characters
        if limit and len(text) > limit and (length := len(json.dumps(body, ensure_ascii=False))) > limit:
            raise Refusal(f"the request has {length:,} characters, and the limit is {limit:,}", status=413)
        if not kind.takes_any_model and body.get("model") not in (None, self.name):
            raise Refusal(f"this server has {self.name}, not {body['model']!r:.80}", "model", code="model_not_found")
        return kind(body, self.name, tenant.stored)

    async def count_tokens(self, exchange: Exchange) -> None:
        def count(text: bytes) -> Json:
            (chat,) = self._read(AnthropicMessage, text, self.tenants[exchange.tenant]).request.prompts
            assert isinstance(chat, Chat)
            return {"input_tokens": self.prompter.count(chat)}

        text = await exchange.read_body(self._max_characters)
        await exchange.respond(JSONResponse(await run_sync(count, text, limiter=self._preparing)))

    async def answer(self, kind: type[Reply], exchange: Exchange) -> None:
        def prepare(text: bytes) -> tuple[Reply, list[Prompt]]:
            return (reply := self._read(kind, text, tenant)), self.prompter.prepare(reply.request)

        tenant, loop = self.tenants[exchange.tenant], asyncio.get_running_loop()
        reply, prompts = await run_sync(
            prepare, await exchange.read_body(self._max_characters), limiter=self._preparing
        )
        prompts = [prompt for prompt in prompts for _ in range(reply.request.n)]
        exchange.take_places(len(prompts))
        events: asyncio.Queue[tuple[int, Event | Exception]] = asyncio.Queue()

        def emit(index: int, event: Event | Exception) -> None:
            loop.call_soon_threadsafe(events.put_nowait, (index, event))

        async def whole() -> Response:
            async for _ in chunks:
                pass
            return JSONResponse(reply.whole())

        chunks = self._chunks(exchange, reply, prompts, events)
        async with anyio.create_task_group() as tasks:
            for index, prompt in enumerate(prompts):
                given = self._model, self.prompter, tenant, reply.request, prompt, index
                tasks.start_soon(self._generate, Generation(*given, partial(emit, index), check_cancelled))
            if reply.is_streamed:
                ping = _as_event(reply, reply.ping) if reply.ping else ServerSentEvent(comment="ping", sep="\n")
                stream = _stream(exchange, reply, chunks)
                await exchange.stream(EventSourceResponse(stream, ping=PING_SECONDS, ping_message_factory=lambda: ping))
            elif response := await exchange.unless_hung_up(whole):
                await exchange.respond(response)
            tasks.cancel_scope.cancel()

    async def _generate(self, generation: Generation) -> None:
        """When this is cancelled, it waits for its thread, whose next `check` raises."""
        limiter, start = self._with_media if generation.prompt.process else self._running, perf_counter()
        with self.metrics.waiting.track_inprogress():
            await limiter.acquire()
        try:
            self.metrics.queue_time.observe(perf_counter() - start)
            with self.metrics.running.track_inprogress():
                await run_sync(generation.run, limiter=anyio.CapacityLimiter(1))
        except Exception as error:
            generation.emit(error)  # type: ignore[arg-type]
        finally:
            limiter.release()

    async def _chunks(
        self, exchange: Exchange, reply: Reply, prompts: list[Prompt], events: asyncio.Queue[Any]
    ) -> AsyncIterator[Chunk | Progress]:
        """Each must be written before the next is asked for, because a reply goes on changing what it has given."""
        usage, n_open, first_text = reply.usage, len(prompts), None
        usage.prompt_tokens = sum(len(prompt.token_ids) for prompt in prompts[:: reply.request.n])
        for chunk in reply.opening():
            yield chunk
        while n_open:
            index, event = await events.get()
            if isinstance(event, Exception):
                raise event
            if isinstance(event, Progress):
                yield event
            elif first_text is None:
                self.metrics.first_token.observe(first_text := perf_counter() - exchange.start)
            if isinstance(event, End):
                n_open -= 1
                if index % reply.request.n == 0:  # only now are the tokens of media known
                    usage.prompt_tokens += event.stats.prompt_tokens - len(prompts[index].token_ids)
                reply.count(index, event)
                self.metrics.count(event)
            for chunk in reply.chunks(index, event):
                yield chunk
        exchange.take_places(0)  # before its client can know of the end, and send the next request
        cut = f", {usage.cut_tokens} cut by compression" if usage.cut_tokens else ""
        exchange.note = f"{usage.prompt_tokens} prompt tokens ({usage.cached_tokens} reused{cut}), "
        exchange.note += f"{usage.new_tokens} new, the first after {first_text:.2f} s"
        exchange.status = 200 if reply.is_streamed else exchange.status
        for chunk in reply.closing():
            yield chunk


def _as_event(reply: Reply, chunk: Chunk) -> ServerSentEvent:
    name = chunk["type"] if reply.has_named_events and isinstance(chunk, dict) else None
    return ServerSentEvent(chunk if isinstance(chunk, str) else json.dumps(chunk), event=name, sep="\n")


async def _stream(exchange: Exchange, reply: Reply, chunks: AsyncIterator[Any]) -> AsyncIterator[ServerSentEvent]:
    """The status has been sent, so an error becomes an event."""
    try:
        async for chunk in chunks:
            if not isinstance(chunk, Progress):
                yield _as_event(reply, chunk)
            elif chunk.n_read < chunk.n_tokens:
                yield ServerSentEvent(comment=f"read {chunk.n_read} of {chunk.n_tokens} prompt tokens", sep="\n")
    except Exception as error:
        refusal = as_refusal(error)
        exchange.status = refusal.status
        for chunk in reply.failure(refusal):
            yield _as_event(reply, chunk)
