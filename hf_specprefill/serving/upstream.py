"""`serve --upstream`: each request is compressed and passed on to another server, whose reply comes back unchanged."""

from __future__ import annotations

import json
from collections.abc import Sequence
from http.cookiejar import CookieJar, DefaultCookiePolicy
from typing import Any

import anyio
import httpx
from anyio.to_thread import run_sync
from starlette.responses import Response, StreamingResponse

from ..compression import Compressor
from ..compression.options import MAX_CHARACTERS
from .apis.base import Json
from .exchange import Exchange, parse_body
from .metrics import Metrics
from .request import Refusal

_KEY_HEADERS = ("authorization", "x-api-key")
_SENT_HEADERS = ("accept", "anthropic-beta", "anthropic-version", "content-type", "openai-beta", "user-agent")
_RETURNED_HEADERS = ("cache-control", "content-type", "retry-after", "x-request-id")


class Upstream:
    """There is a compressor for each API key. A client's key goes on only if the server has none of its own."""

    def __init__(
        self,
        url: str,
        compressors: Sequence[Compressor],
        tokenizer: Any,
        *,
        key: str | None,
        passes_keys: bool,
        is_private: bool,
    ) -> None:
        self._compressors, self._tokenizer, self._is_private, self.metrics = (
            compressors,
            tokenizer,
            is_private,
            Metrics(),
        )
        self._sent = _SENT_HEADERS + (_KEY_HEADERS if passes_keys and key is None else ())
        keys = {"authorization": f"Bearer {key}", "x-api-key": key} if key else {}
        timeout, limits = httpx.Timeout(None, connect=30), httpx.Limits(max_connections=None)
        base = url.rstrip("/").removesuffix("/v1")
        no_cookies = CookieJar(DefaultCookiePolicy(allowed_domains=[]))  # one client's would be sent for all
        self._client = httpx.AsyncClient(
            base_url=base, headers=keys, cookies=no_cookies, timeout=timeout, limits=limits
        )
        self._compressing = anyio.CapacityLimiter(2)

    async def pass_on(self, exchange: Exchange) -> None:
        http, content, counts = exchange.http, b"", dict[str, str]()
        if http.method == "POST":
            given = await exchange.read_body(MAX_CHARACTERS)
            content, counts = await run_sync(self._compress, given, exchange.tenant, limiter=self._compressing)
        headers = [(name, value) for name, value in http.headers.raw if name.decode() in self._sent]
        query = http.url.query
        request = self._client.build_request(http.method, http.url.path, params=query, content=content, headers=headers)
        opened: list[httpx.Response] = []

        async def ask() -> Response:
            try:
                opened.append(reply := await self._client.send(request, stream=True))
            except httpx.HTTPError as error:
                raise Refusal(f"the upstream server cannot be reached: {type(error).__name__}", status=502) from None
            returned = {name: reply.headers[name] for name in _RETURNED_HEADERS if name in reply.headers}
            return StreamingResponse(reply.aiter_bytes(), reply.status_code, returned | counts)

        try:
            if response := await exchange.unless_hung_up(ask):
                exchange.note = ", ".join(f"{name} {count}" for name, count in counts.items())
                await exchange.respond(response)
        finally:
            with anyio.CancelScope(shield=True):
                for reply in opened:
                    await reply.aclose()

    def _compress(self, given: bytes, tenant: int) -> tuple[bytes, dict[str, str]]:
        """The body to send, and if text was cut, the headers that say how much."""
        body, compressor = parse_body(given), self._compressors[tenant]
        try:
            changes = self._changes(body, compressor)
        except (LookupError, TypeError, AttributeError) as error:
            raise Refusal(f"the messages cannot be read: {error!r:.100}") from None
        finally:
            if self._is_private:
                compressor.reset()
        if all(body[name] == value for name, value in changes.items()):
            return given, {}
        cut = sum(_count(body[name], compressor) - _count(value, compressor) for name, value in changes.items())
        return json.dumps(body | changes).encode(), {"x-prompt-tokens-cut": str(cut)}

    def _changes(self, body: Json, compressor: Compressor) -> Json:
        for name in ("messages", "input"):
            if isinstance(text := body.get(name), str):
                return {name: compressor.compress_messages([{"role": "user", "content": text}])[0]["content"]}
            if name in body:
                return {name: compressor.compress_messages(body[name], body.get("tools"))}
        if "prompt" not in body:
            return {}
        if self._tokenizer is None or body.get("echo"):
            raise Refusal(
                "compressing it needs the model's tokenizer, named on the command line, and no echo", "prompt"
            )
        return {"prompt": self._prompt(body["prompt"], compressor)}

    def _prompt(self, prompt: Any, compressor: Compressor) -> Any:
        if isinstance(prompt, str):
            short = compressor.compress_ids(self._tokenizer.encode(prompt, add_special_tokens=False, verbose=False))
            return prompt if short.report is None else self._tokenizer.decode(short.token_ids)
        if not isinstance(prompt, list):
            raise Refusal("it must be a text or token ids, or a list of those", "prompt")
        n_tokens = len(self._tokenizer)
        if all(type(token) is int and 0 <= token < n_tokens for token in prompt):
            return compressor.compress_ids(prompt).token_ids
        return [self._prompt(one, compressor) for one in prompt]


def _count(value: Any, compressor: Compressor) -> int:
    """The tokens of all texts in JSON data. A number is a token of its own."""
    if isinstance(value, dict | list):
        return sum(_count(item, compressor) for item in (value.values() if isinstance(value, dict) else value))
    return compressor.count_tokens(value) if isinstance(value, str) and not value.startswith("data:") else 1
