"""Reading a corpus for an n-gram table from files and folders, as a stream of texts."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ..chats import message_text
from ..textfiles import holds_json, read_lines, read_records

_PIECE = 50_000  # characters of a text file that are held at once


def corpus_files(paths: Sequence[Path], *, skip: Path | None = None) -> list[Path]:
    """The given files, and those below the given folders in name order, less hidden ones and the folder `skip`."""
    files = []
    for path in paths:
        if not path.exists():
            raise FileNotFoundError(f"{path} does not exist")
        if not path.is_dir():
            files.append(path)
            continue
        found = [
            file
            for file in sorted(path.rglob("*"))
            if file.is_file()
            and not any(part.startswith(".") for part in file.relative_to(path).parts)
            and not (
                skip is not None and file.resolve().is_relative_to(skip.resolve()) and skip.resolve() != path.resolve()
            )
        ]
        if not found:
            raise ValueError(f"{path} holds no files")
        files += found
    return files


def read_texts(path: Path, *, field: str | None = None, all_roles: bool = False) -> Iterator[str]:
    """The texts of one file. Of `messages`, only the assistant's count unless `all_roles` is set."""
    if not holds_json(path):
        yield from _read_plain(path)
        return
    for place, record in read_records(path):
        value = record
        if isinstance(record, dict):
            name = field or ("text" if "text" in record else "messages")
            if name not in record:
                wanted = repr(field) if field else '"text" or "messages"'
                raise ValueError(f"{place}: no field {wanted} (name the field with --field)")
            value = record[name]
        if isinstance(value, str):
            yield value
        else:
            yield from _read_messages(value, place, all_roles)


def _read_messages(messages: Any, place: str, all_roles: bool) -> Iterator[str]:
    if not isinstance(messages, list):
        raise ValueError(f"{place}: expected a string or a list of messages")
    for message in messages:
        text = message_text(message, place)
        if text and (all_roles or message["role"] == "assistant"):
            yield text


def _read_plain(path: Path) -> Iterator[str]:
    """Blank lines are dropped: they say more about the editor that saved a file than about its text."""
    lines: list[str] = []
    size = 0
    for _, line in read_lines(path):
        if line.strip():
            lines.append(line.rstrip("\n"))
            size += len(line)
        if size >= _PIECE:
            yield "\n".join(lines)
            lines, size = [], 0
    if lines:
        yield "\n".join(lines)
