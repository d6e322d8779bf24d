"""Putting the server together from the parts of `transformers serve`, and running it."""

from __future__ import annotations

import logging
import socket
from collections.abc import Callable
from typing import Any

import uvicorn
from starlette.middleware import Middleware
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from transformers.cli.serving.model_manager import ModelManager
from transformers.cli.serving.server import build_server
from transformers.cli.serving.utils import (
    GenerationState,
    canonical_model_id,
    set_serve_log_level,
)

from .client import Client
from .handlers import Chats, Completions, Responses
from .model_process import Loader

MAX_REQUEST_BYTES = 64 << 20
_NOT_FOR_TEXT_MODELS = ("/v1/audio/transcriptions", "/v1/systemone")


class OneModel(ModelManager):
    """Starts the model's process, and waits until the model is loaded."""

    def __init__(self, name: str, load_enabled: Callable[[], Any], *, private: bool, compresses: bool) -> None:
        self._compresses = compresses
        set_serve_log_level(logging.WARNING)
        super().__init__(Loader(name, load_enabled, private=private), GenerationState(), force_model=name)

    def preload_engine(self, force_model: str, engine_connection: Any) -> None:
        model_id = canonical_model_id(force_model)
        self.client = Client(model_id, self.loader, self.generation_state, compresses=self._compresses)
        self.engines[model_id] = self.client
        try:
            self.client.start()
        except RuntimeError as error:  # an error crosses from the other process as "ValueError: its message"
            kind, _, message = str(error).partition(": ")
            raise ValueError(message if kind.isidentifier() and message else str(error)) from None


class _Server(uvicorn.Server):
    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """An answer may take minutes, so it is not waited for. Hanging up cancels it as if its client had left."""
        for connection in list(self.server_state.connections):
            connection.transport.close()
        await super().shutdown(sockets)


def listen(host: str, port: int) -> socket.socket:
    """A listening socket. It is opened before the model loads, so that a port that is taken costs no time."""
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family)
    except OSError as error:
        raise OSError(f"cannot listen on {host}, port {port}: {error.strerror}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each streamed token would wait for the next
    return listener


def serve(manager: OneModel, listener: socket.socket, *, cors: bool) -> None:
    """Answer requests until the process is told to stop."""
    shared = {"model_manager": manager, "generation_state": manager.generation_state}
    app = build_server(
        manager,
        Chats(**shared),
        completion_handler=Completions(**shared),
        response_handler=Responses(**shared),
        transcription_handler=None,
        systemone_handler=None,
        enable_cors=cors,
    )
    app.router.routes = [route for route in app.router.routes if route.path not in _NOT_FOR_TEXT_MODELS]
    # It has to be the innermost. transformers reads the body in a task of its own, where the refusal would be lost.
    app.user_middleware.append(Middleware(RequestBodyLimitMiddleware, max_body_size=MAX_REQUEST_BYTES))

    async def stop_without_a_model() -> None:
        server.should_exit |= manager.is_dead

    server = _Server(uvicorn.Config(app, callback_notify=stop_without_a_model, timeout_notify=1))
    server.run([listener])
    if manager.is_dead:
        raise OSError(manager.client.fatal_error)
