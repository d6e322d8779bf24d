"""The documents that commands are given: files, folders and standard input, with HTML and PDF read as text."""

from __future__ import annotations

import io
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from ..checks import require
from .html_text import html_as_markdown

Scorer = Annotated[
    str | None,
    typer.Option(help="The scoring model: a cross-encoder or a causal model. [default: a small one for the method]"),
]

MAX_FILES = 10_000
MAX_FORMATTED_BYTES = 64 << 20
_STANDARD_INPUT = Path("-")
_PACKED = (".gz", ".bz2", ".xz", ".zst")


class _TooLong(ValueError):
    """A limit is passed. Unlike a file that is not text, this is not skipped in a folder."""


def hide_progress_in_pipes() -> None:
    from transformers.utils.logging import disable_progress_bar

    if not sys.stderr.isatty():
        disable_progress_bar()


def list_files(paths: Sequence[Path]) -> dict[Path, bool]:
    """Each file, and whether it was found in a folder. Hidden files and links to folders are left out."""
    files: dict[Path, bool] = {}
    for path in paths:
        if not path.is_dir():
            files[path] = False
            continue
        for folder, subfolders, names in os.walk(path):
            subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
            visible = (Path(folder, name) for name in sorted(names) if not name.startswith("."))
            files.update({file: files.get(file, True) for file in visible if file.is_file()})
            if len(files) > MAX_FILES:
                raise ValueError(f"{path} holds over {MAX_FILES:,} files: name a smaller folder")
    if paths and not files:
        raise ValueError(f"{paths[0]} holds no files")
    return files


def read_documents(files: dict[Path, bool], allow_empty: bool = True) -> list[str]:
    """The text of each file. Unless it is the only one, it starts with a line that names it, as `head` writes it."""
    from ..compression.options import MAX_CHARACTERS

    texts, left = [], MAX_CHARACTERS
    for path, is_in_folder in files.items():
        try:
            text = _read(path, left + 1)
        except (ValueError, OSError) as error:
            if not is_in_folder or isinstance(error, _TooLong):
                raise
            typer.echo(f"Skipped: {error}", err=True)
            continue
        if not text.strip() and not (allow_empty or is_in_folder):
            raise ValueError(f"{path} is empty")
        if text.strip() and (is_in_folder or len(files) > 1):
            name = "standard input" if path == _STANDARD_INPUT else " ".join(path.as_posix().split("\n"))
            text = f"==> {name.encode(errors='replace').decode()} <==\n{text}"
        if (left := left - len(text)) < 0:
            raise ValueError(f"the input is over the limit of {MAX_CHARACTERS:,} characters: compress it in parts")
        texts += [text] if text.strip() or not is_in_folder else []
    if files and not texts:
        raise ValueError("none of the files holds any text")
    return texts


def _read(path: Path, most: int) -> str:
    """Plain text keeps its line endings, and little more than `most` characters of it are ever read."""
    from ..textfiles import open_bytes, open_text

    suffix = (path.with_suffix("") if path.suffix.lower() in _PACKED else path).suffix.lower()
    if suffix not in (".pdf", ".html", ".htm", ".xhtml"):
        with open_text(sys.stdin.buffer if path == _STANDARD_INPUT else path, newline="") as stream:
            return stream.read(most)
    with open_bytes(path) as file:
        data = file.read(MAX_FORMATTED_BYTES + 1)
    if len(data) > MAX_FORMATTED_BYTES:
        raise _TooLong(f"{path} is over the limit of {MAX_FORMATTED_BYTES >> 20} MiB for HTML and PDF")
    return _pdf_text(path, data, most) if suffix == ".pdf" else _html_text(path, data, most)


def _html_text(path: Path, data: bytes, most: int) -> str:
    from ..textfiles import open_text

    try:
        return html_as_markdown(path, data)
    except ImportError as error:
        typer.echo(f"Reading {path} with its markup, since {error}", err=True)
        with open_text(path, newline="") as stream:
            return stream.read(most)


def _pdf_text(path: Path, data: bytes, most: int) -> str:
    pypdf = require("pypdf", "documents")
    pages: list[str] = []
    try:
        for page in pypdf.PdfReader(io.BytesIO(data)).pages:
            pages.append(page.extract_text().encode(errors="replace").decode())
            if (most := most - len(pages[-1])) <= 0:
                break
    except Exception as error:  # a damaged file raises errors of many kinds
        raise ValueError(f"{path} cannot be read as PDF: {error}") from None
    if not any(page.strip() for page in pages):
        raise ValueError(f"{path} holds no text; if it is a scan, it needs OCR first")
    return "\n\n".join(pages)
