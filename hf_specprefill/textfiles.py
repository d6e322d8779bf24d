"""Reading users' text and JSON Lines files as people save them: compressed, with a BOM, in UTF-16, with CRLF."""

from __future__ import annotations

import io
import json
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

from xopen import xopen

MAX_RECORD_CHARACTERS = 1 << 26

# A path, or a binary stream such as standard input.
Source = str | os.PathLike[str] | IO[bytes]


def name_of(source: Source) -> str:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else "standard input"


@contextmanager
def open_bytes(source: Source) -> Iterator[io.BufferedReader]:
    """Open plain or compressed data. Damage raises a ValueError that names the file."""
    name = name_of(source)
    with ExitStack() as stack:
        if isinstance(source, str | os.PathLike):
            # Opened by number, the file is judged by its content: browsers unpack a download and leave it named .gz.
            file = stack.enter_context(open(source, "rb"))
            source = stack.enter_context(open(file.fileno(), "rb", closefd=False))
        unpacked: Any = xopen(source, "rb", threads=0)
        try:
            yield io.BufferedReader(unpacked)
        except ValueError:
            raise
        except Exception as error:
            # Each decompressor has errors of its own. The system's errors have a number, and say enough.
            if unpacked is source or getattr(error, "errno", None):
                raise
            raise ValueError(f"{name} is a damaged compressed file: {error}") from None


@contextmanager
def open_text(source: Source, *, newline: str | None = None) -> Iterator[IO[str]]:
    """Open text in UTF-8, UTF-16 or UTF-32. Anything else raises a ValueError that names the file."""
    with open_bytes(source) as stream:
        start = stream.peek(256)[:256]
        encoding = json.detect_encoding(start)
        if start.startswith(b"%PDF-"):
            raise ValueError(f"{name_of(source)} is a PDF, which is read as text only from a file that is named .pdf")
        if "\0" in start.decode(encoding, "ignore"):
            raise ValueError(f"{name_of(source)} is binary, or UTF-16 without a byte order mark: save text as UTF-8")
        try:
            yield io.TextIOWrapper(stream, encoding=encoding, newline=newline)
        except UnicodeDecodeError as error:
            raise ValueError(
                f"{name_of(source)} is not valid {error.encoding.upper()} text: save it as UTF-8"
            ) from None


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
