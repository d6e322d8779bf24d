"""Following a call that was handed to someone else's `generate`, which may be a wrapper around our own entry."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from .attachment import Attachment


@dataclass
class Handover:
    attachment: Attachment
    arguments: dict[str, Any]
    """Our own arguments of the call, which the other function is not given."""
    came_back: bool = False


_CURRENT: ContextVar[Handover | None] = ContextVar("handover", default=None)


@contextmanager
def handed_over(attachment: Attachment, arguments: dict[str, Any]) -> Iterator[Handover]:
    token = _CURRENT.set(handover := Handover(attachment, arguments))
    try:
        yield handover
    finally:
        _CURRENT.reset(token)


def take_back(attachment: Attachment) -> dict[str, Any]:
    """Our arguments of the call that has come back to us through a wrapper, if this is one."""
    handover = _CURRENT.get()
    if handover is None or handover.attachment is not attachment:
        return {}
    handover.came_back = True
    return {name: value for name, value in handover.arguments.items() if value is not None}
