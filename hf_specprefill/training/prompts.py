"""Training prompts: strings, or chats whose last turn may be an answer."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from ..chats import Messages, read_messages
from ..checks import check_unicode
from ..hub import StrPath
from ..textfiles import holds_json, read_lines, read_records

MAX_CHARACTERS = 2_000_000_000  # of all prompts together, which are held in memory

Data = StrPath | Iterable[Any]


@dataclass(frozen=True)
class Chat:
    messages: Messages
    answer: str | None = None


def read_chats(data: Data) -> list[Chat]:
    """The distinct prompts of a file (JSON, JSON Lines, or text with one on each line) or of an iterable of rows."""
    rows: Iterable[tuple[str, Any]]
    if not isinstance(data, str | os.PathLike):
        name, rows = "the data", ((f"row {number}", row) for number, row in enumerate(data, 1))
    elif holds_json(data):
        name, rows = str(data), read_records(data)
    else:
        name, rows = str(data), ((f"{data}:{n}", line.strip()) for n, line in read_lines(data) if line.strip())
    # A prompt that came twice could land on both sides of the validation split.
    chats: dict[str, Chat] = {}
    size = 0
    for place, row in rows:
        chat = _chat(row, place)
        check_unicode(f"{place}: the text", chat.answer or "", *(message["content"] for message in chat.messages))
        chats.setdefault(key := json.dumps(chat.messages), chat)
        if (size := size + len(key) + len(chat.answer or "")) > MAX_CHARACTERS:
            raise ValueError(f"{name} may hold at most {MAX_CHARACTERS:,} characters")
    if not chats:
        raise ValueError(f"{name} holds no prompts")
    return list(chats.values())


def _chat(row: Any, place: str) -> Chat:
    if isinstance(row, Chat):
        return row
    if isinstance(row, dict):
        row = next((row[name] for name in ("messages", "prompt", "text") if row.get(name)), None)
    if isinstance(row, str) and row.strip():
        return Chat([{"role": "user", "content": row}])
    if isinstance(row, list) and row:
        messages = read_messages(row, place)
        answer = messages.pop()["content"] if messages[-1]["role"] == "assistant" else None
        if any(message["content"].strip() for message in messages):
            return Chat(messages, answer)
    raise ValueError(f"{place}: expected a prompt in a field named messages, prompt or text")


def digest(chats: Iterable[Chat]) -> str:
    total = hashlib.sha256()
    for chat in chats:
        total.update(json.dumps([chat.messages, chat.answer]).encode())
    return total.hexdigest()[:32]
