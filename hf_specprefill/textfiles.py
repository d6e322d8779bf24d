"""Reading users' text and JSON Lines files as people save them: gzip, a BOM, UTF-16, CRLF, blank lines."""

from __future__ import annotations

import codecs
import gzip
import io
import json
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

MAX_RECORD_CHARACTERS = 1 << 26

# The little-endian UTF-32 mark starts with the UTF-16 one, so it comes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def encoding_of(start: bytes) -> str:
    """The codec that a file's byte order mark names; UTF-8 without one."""
    return next((name for mark, name in _MARKS if start.startswith(mark)), "utf-8-sig")


@contextmanager
def open_text(path: str | os.PathLike[str], *, newline: str | None = None) -> Iterator[IO[str]]:
    """Open plain or gzipped text. Undecodable content raises a ValueError that names the file."""
    with open(path, "rb") as raw:
        stream: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
        try:
            start = stream.peek(64)[:64]
            encoding = encoding_of(start)
            if encoding == "utf-8-sig" and b"\0" in start:
                raise ValueError(f"{path} is binary, or UTF-16 without a byte order mark: save it as UTF-8")
            yield io.TextIOWrapper(stream, encoding=encoding, newline=newline)
        except UnicodeDecodeError as error:
            raise ValueError(f"{path} is not valid {error.encoding.upper()} text: save it as UTF-8") from None
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise ValueError(f"{path} is a damaged gzip file: {error}") from None


def read_lines(path: str | os.PathLike[str]) -> Iterator[tuple[int, str]]:
    """Stream (line number, line), with every line ending as a line feed."""
    with open_text(path) as stream:
        for number, line in enumerate(iter(lambda: stream.readline(MAX_RECORD_CHARACTERS + 1), ""), 1):
            if len(line) > MAX_RECORD_CHARACTERS:
                raise ValueError(f"{path}:{number}: a line may hold at most {MAX_RECORD_CHARACTERS:,} characters")
            yield number, line


def read_records(path: str | os.PathLike[str]) -> Iterator[tuple[str, Any]]:
    """Stream (place, value) from JSON Lines or from one JSON array. `place` names the record in error messages."""
    lines = ((number, line) for number, line in read_lines(path) if line.strip())
    for index, (number, line) in enumerate(lines):
        if index == 0 and line.lstrip().startswith("["):
            yield from ((f"{path}, item {item}", value) for item, value in enumerate(read_json(path), 1))
            return
        yield f"{path}:{number}", _parse(line.rstrip(), path, number)


def read_text(path: str | os.PathLike[str], advice: str = "") -> str:
    with open_text(path) as stream:
        text = stream.read(MAX_RECORD_CHARACTERS + 1)
    if len(text) > MAX_RECORD_CHARACTERS:
        raise ValueError(f"{path} may hold at most {MAX_RECORD_CHARACTERS:,} characters{advice}")
    return text


def read_json(path: str | os.PathLike[str]) -> Any:
    return _parse(read_text(path, " as one JSON value; use JSON Lines"), path, 1)


def _parse(text: str, path: str | os.PathLike[str], first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise ValueError(f"{path}:{first_line + error.lineno - 1}: not valid JSON ({error.msg})") from None
    except RecursionError:
        raise ValueError(f"{path}:{first_line}: JSON nested too deeply") from None


def holds_json(path: str | os.PathLike[str]) -> bool:
    """Whether a file's name says JSON or JSON Lines, also when it is gzipped or rotated (`log.jsonl.1.gz`)."""
    return bool({".json", ".jsonl", ".ndjson"} & {suffix.lower() for suffix in Path(path).suffixes})
