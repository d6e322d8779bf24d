"""The server's routes."""

from __future__ import annotations

import json
import time
from functools import partial
from typing import Any

from fastapi import Depends, FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from .access import Access
from .apis.base import Json, Reply
from .apis.chat_completions import ChatCompletion
from .apis.completions import Completion
from .apis.messages import AnthropicMessage
from .apis.responses import Response as OpenAIResponse
from .exchange import Queue, error_response
from .request import Refusal
from .service import Service
from .upstream import Upstream

_APIS: dict[str, type[Reply]] = {
    "/v1/chat/completions": ChatCompletion,
    "/v1/completions": Completion,
    "/v1/responses": OpenAIResponse,
    "/v1/messages": AnthropicMessage,
}
_COUNT_TOKENS = "/v1/messages/count_tokens"


def create_app(service: Service | Upstream, access: Access, n_places: int) -> FastAPI:
    """The server accepts requests for at most `n_places` answers at a time."""
    app, queue = FastAPI(openapi_url=None), Queue(n_places, access, service.metrics)

    async def tenant(request: Request) -> int:
        return access.tenant(request.headers)

    @app.exception_handler(Refusal)
    @app.exception_handler(HTTPException)
    async def refuse(request: Request, error: Any) -> Response:
        refusal = error if isinstance(error, Refusal) else Refusal(error.detail, status=error.status_code)
        return error_response(request.url.path, refusal)

    @app.get("/health")
    async def health() -> Json:
        return {"status": "ok"}

    @app.get("/metrics", dependencies=[Depends(tenant)])
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    if isinstance(service, Upstream):
        for path in (*_APIS, _COUNT_TOKENS, "/v1/models"):
            app.add_route(path, queue.endpoint(service.pass_on), ["GET" if path == "/v1/models" else "POST"])
    else:
        for path, kind in _APIS.items():
            app.add_route(path, queue.endpoint(partial(service.answer, kind)), ["POST"])
        app.add_route(_COUNT_TOKENS, queue.endpoint(service.count_tokens), ["POST"])
        _add_lookups(app, service, access)
    if access.any_origin:
        app.add_middleware(CORSMiddleware, allow_origins=["*"], allow_methods=["*"], allow_headers=["*"])
    app.add_middleware(_OwnOrigin, access=access)
    return app


def _add_lookups(app: FastAPI, service: Service, access: Access) -> None:
    model = {"id": service.name, "object": "model", "created": int(time.time()), "owned_by": "hf_specprefill"}
    model["max_model_len"] = service.prompter.window

    @app.get("/v1/models")
    async def models(request: Request) -> Json:
        access.tenant(request.headers)
        return {"object": "list", "data": [model]}

    @app.get("/v1/models/{name:path}")
    async def one_model(request: Request, name: str) -> Json:
        access.tenant(request.headers)
        if name != service.name:
            raise Refusal(f"this server has only {service.name}", "model", status=404, code="model_not_found")
        return model

    @app.api_route("/v1/responses/{name}", methods=["GET", "DELETE"])
    async def stored_response(request: Request, name: str) -> Json:
        stored = service.tenants[access.tenant(request.headers)].stored
        if (found := stored.get(("reply", name))) is None:
            raise Refusal("no such response is stored", status=404)
        response = json.loads(found)
        if request.method == "GET":
            return response
        for key in (("response", name), ("reply", name), *(("item", item["id"]) for item in response["output"])):
            stored.put(key, None, 0)
        return {"id": name, "object": "response", "deleted": True}


class _OwnOrigin:
    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app, self._access = app, access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        try:
            if scope["type"] == "http":
                self._access.check_origin(Headers(scope=scope))
        except Refusal as refusal:
            app = error_response(scope["path"], refusal)
        await app(scope, receive, send)
