"""One HTTP request from its arrival to its log line, for the model's endpoints and for those that pass it on."""

from __future__ import annotations

import logging
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from time import perf_counter
from typing import Any

import anyio
from pydantic_core import from_json
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from .access import Access
from .apis.base import Json, Reply
from .apis.messages import AnthropicMessage
from .metrics import Metrics
from .request import Refusal

logger = logging.getLogger("hf_specprefill.requests")

MAX_BYTES = 64 << 20
_HUNG_UP = 499  # as nginx logs it


def as_refusal(error: Exception) -> Refusal:
    """The library raises `ValueError` for what a caller can mend, such as a prompt that cannot be cut enough."""
    if isinstance(error, ValueError):
        return error if isinstance(error, Refusal) else Refusal(str(error).encode(errors="ignore").decode())
    logger.error("A request has failed.", exc_info=error)
    return Refusal("the server has failed, and its log says why", status=500)


def error_response(path: str, refusal: Refusal) -> Response:
    body = (AnthropicMessage if path.startswith("/v1/messages") else Reply).error(refusal)
    return JSONResponse(body, refusal.status, {"Retry-After": "1"} if refusal.status == 429 else None)


class Exchange:
    def __init__(self, http: HttpRequest, send: Send, queue: Queue) -> None:
        self.http, self._send, self._queue, self.start = http, send, queue, perf_counter()
        self.status, self.note, self.tenant, self.n_places = _HUNG_UP, "", 0, 0
        self.has_begun = False

    def take_places(self, count: int) -> None:
        """Hold so many places in the queue until the end. A request that is alone always gets them."""
        queue = self._queue
        n_others = queue.n_taken - self.n_places
        if count and n_others and n_others + count > queue.n_places:
            raise Refusal("the server's queue is full, so try again later", status=429, code="rate_limit_exceeded")
        queue.n_taken, self.n_places = n_others + count, count

    async def read_body(self, max_characters: int | None) -> bytes:
        if self.http.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            raise Refusal("the header Content-Type must be application/json", status=415)
        # JSON may spell a character in six bytes.
        limit, body = min(MAX_BYTES, 6 * (max_characters or MAX_BYTES)), bytearray()
        too_long = Refusal(f"the request is too long: the limit is {limit:,} bytes", status=413)
        if int(self.http.headers.get("content-length", 0)) > limit:
            raise too_long
        async for piece in self.http.stream():
            body += piece
            if len(body) > limit:
                raise too_long
        return bytes(body)

    async def respond(self, response: Response) -> None:
        self.status = response.status_code
        await self.stream(response)

    async def stream(self, response: Response) -> None:
        """Send a reply whose status for the log is known only at its end."""
        self.has_begun = True
        await response(self.http.scope, self.http.receive, self._send)

    async def unless_hung_up(self, work: Callable[[], Awaitable[Response]]) -> Response | None:
        """The result of some work, which is cancelled if the client leaves."""
        response = None
        async with anyio.create_task_group() as tasks:

            async def watch() -> None:
                while (await self.http.receive())["type"] != "http.disconnect":
                    pass
                tasks.cancel_scope.cancel()

            tasks.start_soon(watch)
            try:
                response = await work()
            except Exception as error:
                response = self.refuse(error)
            tasks.cancel_scope.cancel()
        return response

    def refuse(self, error: Exception) -> Response:
        refusal = as_refusal(error)
        self.note = ascii(refusal.code or refusal.param or "").strip("'")  # its message may quote the request
        return error_response(self.http.scope["path"], refusal)


def parse_body(body: bytes) -> Json:
    try:
        parsed = from_json(body, allow_inf_nan=False, cache_strings=False)
    except ValueError as error:
        raise Refusal(f"the body is not JSON in valid Unicode: {error}") from None
    if not isinstance(parsed, dict):
        raise Refusal("the body must be a JSON object")
    return parsed


class Queue:
    """Bounds the answers that the server has accepted and not yet ended, and wraps each endpoint."""

    def __init__(self, n_places: int, access: Access, metrics: Metrics) -> None:
        self.n_places, self.n_taken, self._access, self._metrics = n_places, 0, access, metrics

    def endpoint(self, handle: Callable[[Exchange], Awaitable[None]]) -> Any:
        """An ASGI application, because a request must keep its place for as long as its reply streams."""
        queue = self

        class Endpoint:
            async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
                with queue._entered(exchange := Exchange(HttpRequest(scope, receive), send, queue)):
                    try:
                        exchange.tenant = queue._access.tenant(exchange.http.headers)
                        exchange.take_places(1)
                        await handle(exchange)
                    except ClientDisconnect:
                        pass
                    except Exception as error:
                        if exchange.has_begun:
                            raise
                        await exchange.respond(exchange.refuse(error))

        return Endpoint()

    @contextmanager
    def _entered(self, exchange: Exchange) -> Iterator[None]:
        try:
            yield
        finally:
            exchange.take_places(0)
            path, seconds = exchange.http.scope["path"], perf_counter() - exchange.start
            self._metrics.requests.labels(path, exchange.status).inc()
            if exchange.status == 200:
                self._metrics.whole_time.observe(seconds)
            logger.info("%s %d in %.2f s%s", path, exchange.status, seconds, exchange.note and f": {exchange.note}")
