"""Training prompts: strings, chats whose last turn may be an answer, and Alpaca and ShareGPT records."""

from __future__ import annotations

import hashlib
import json
import math
import os
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import dropwhile
from typing import Any

from ..chats import Messages, lower_keys, read_messages
from ..checks import check_unicode
from ..hub import StrPath
from ..textfiles import holds_json, read_lines, read_records

MAX_CHARACTERS = 2_000_000_000  # of all prompts together, which are held in memory
_ROLES = ("system", "developer", "user", "assistant", "tool", "function")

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
    size, skipped = 0, []
    for place, row in rows:
        if (chat := _chat(row, place)) is None:
            skipped.append(place)
            continue
        check_unicode(f"{place}: the text", chat.answer or "", *(message["content"] for message in chat.messages))
        chats.setdefault(key := json.dumps(chat.messages), chat)
        if (size := size + len(key) + len(chat.answer or "")) > MAX_CHARACTERS:
            raise ValueError(f"{name} may hold at most {MAX_CHARACTERS:,} characters")
    if not chats:
        raise ValueError(f"{name} holds no prompts" + (": no conversation has a human turn" if skipped else ""))
    if skipped:
        message = f"Conversations without a human turn are left out: {len(skipped):,}, the first at {skipped[0]}."
        warnings.warn(message, stacklevel=2)
    return list(chats.values())


def _chat(row: Any, place: str) -> Chat | None:
    """None stands for a ShareGPT record without a human turn. The public ShareGPT dumps hold some of those."""
    if isinstance(row, Chat):
        return row
    if isinstance(row, dict):
        record = lower_keys(row)
        if prompt := record.get("messages") or record.get("prompt"):
            row = prompt
        elif (turns := record.get("conversations")) is not None and (isinstance(turns, list) or not record.get("text")):
            if not (row := _sharegpt_messages(record, place)):
                return None
        elif "instruction" in record and (record["instruction"] or not record.get("text")):
            # This comes before `text`, in which Alpaca repeats the whole record with its answer.
            row = _alpaca_messages(record, place)
        else:
            row = record.get("text")
    if isinstance(row, str) and row.strip():
        return Chat([{"role": "user", "content": row}])
    if isinstance(row, list) and row:
        messages = read_messages(row, place)
        answer = messages.pop()["content"] if messages[-1]["role"] == "assistant" else None
        if any(message["content"].strip() for message in messages):
            return Chat(messages, answer)
    raise ValueError(
        f"{place}: expected a prompt in a field named messages, prompt, text, instruction or conversations"
    )


def _sharegpt_messages(record: dict[str, Any], place: str) -> Messages:
    if not isinstance(record["conversations"], list):
        raise ValueError(f"{place}: conversations must be a list of turns, each with from and value")
    turns = read_messages(record["conversations"], place)
    if unknown := [turn["role"] for turn in turns if turn["role"] not in _ROLES]:
        raise ValueError(f"{place}: a turn is from {unknown[0]!r}, but must be from human, gpt, system or tool")
    if not any(turn["role"] == "user" and turn["content"].strip() for turn in turns):
        return []
    system = [turns.pop(0)] if turns[0]["role"] == "system" else _message("system", _field(record, "system", place))
    # A long conversation that was cut into pieces may start with an answer, which many chat templates refuse.
    return [*system, *dropwhile(lambda turn: turn["role"] == "assistant", turns)]


def _alpaca_messages(record: dict[str, Any], place: str) -> Messages:
    """Also reads LLaMA-Factory's `system` and `history`, and Dolly's names `context` and `response`."""
    material = _field(record, "input", place) or _field(record, "context", place)
    request = "\n\n".join(filter(None, [_field(record, "instruction", place), material]))
    if not request:
        raise ValueError(f"{place}: the instruction and the input are both empty")
    history = record.get("history") or []
    if not isinstance(history, list) or not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in history):
        raise ValueError(f"{place}: history must be a list of [instruction, answer] pairs")
    messages = _message("system", _field(record, "system", place))
    for question, reply in history:
        messages += [{"role": "user", "content": question}, {"role": "assistant", "content": reply}]
    answer = _field(record, "output", place) or _field(record, "response", place)
    return [*messages, *_message("user", request), *_message("assistant", answer)]


def _message(role: str, content: str) -> Messages:
    return [{"role": role, "content": content}] if content else []


def _field(record: dict[str, Any], name: str, place: str) -> str:
    """A field's text, or "" if it is blank. Data that has been through a table has numbers, and NaN for empty cells."""
    value = record.get(name)
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if not isinstance(value, str | int | float):
        raise ValueError(f"{place}: {name} must be text, not a {type(value).__name__}")
    return str(value) if str(value).strip() else ""


def digest(chats: Iterable[Chat]) -> str:
    total = hashlib.sha256()
    for chat in chats:
        total.update(json.dumps([chat.messages, chat.answer]).encode())
    return total.hexdigest()[:32]
