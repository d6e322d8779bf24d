"""Listening on a socket, and answering there until the process is told to stop."""

from __future__ import annotations

import ctypes
import gc
import logging
import platform
import socket

import uvicorn
from fastapi import FastAPI

from .exchange import logger

_M_ARENA_MAX = -8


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


def serve(app: FastAPI, listener: socket.socket) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    if platform.libc_ver()[0] == "glibc":  # or each thread would keep a heap of its own, as large as it has ever been
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)
    gc.collect()
    gc.freeze()  # a full collection over the model and its libraries would stall every answer
    try:
        _Server(uvicorn.Config(app, access_log=False, ws="none")).run([listener])
    finally:
        gc.unfreeze()
