"""The results of a run, one JSON line each, saved as they come so that the run can resume."""

from __future__ import annotations

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ... import hub

_FORMAT, _VERSION = "hf-specprefill-eval", 1


@dataclass(frozen=True)
class Result:
    """`kept` says whether the answer's text survived. `reply`, `correct` and `score` are None without a model."""

    example: str
    task: str
    method: str
    keep: float
    original_tokens: int
    kept_tokens: int
    kept: float
    metric: str
    reply: str | None = None
    correct: float | None = None
    score: float | None = None


def saved_settings(path: Path | None) -> dict[str, Any]:
    """The settings of the run that a file holds, if it holds one."""
    if path is None or not path.is_file():
        return {}
    with path.open("rb") as file:
        settings = _header(file.readline(1 << 16).decode("utf-8-sig", errors="replace")).get("settings")
    return settings if isinstance(settings, dict) else {}


def _header(line: str) -> dict[str, Any]:
    try:
        header = json.loads(line)
    except ValueError:
        return {}
    return header if isinstance(header, dict) else {}


class Journal:
    """Results by (example, method, keep). With no `path` they are only held in memory."""

    def __init__(self, path: Path | None, settings: dict[str, Any]) -> None:
        self._path = path
        self.results: dict[tuple[str, str, float], Result] = {}
        if path is None:
            return
        lines = [json.dumps({"format": _FORMAT, "format_version": _VERSION, "settings": settings})]
        if path.exists() and path.stat().st_size:
            lines += self._read(path, settings)
        hub.write_text(path, "".join(line + "\n" for line in lines))

    def add(self, result: Result) -> None:
        self.results[result.example, result.method, result.keep] = result
        if self._path is not None:
            with self._path.open("ab") as file:
                file.write(json.dumps(asdict(result)).encode() + b"\n")
                file.flush()
                os.fsync(file.fileno())

    def _read(self, path: Path, settings: dict[str, Any]) -> list[str]:
        """The lines of results, less a last one that an interruption cut short."""
        first, *lines = path.read_bytes().decode("utf-8-sig", errors="replace").split("\n")
        header = _header(first)
        hub.check_format(header, _FORMAT, _VERSION, path)
        if header.get("settings") != settings:
            raise ValueError(f"{path} holds a run with other settings ({header.get('settings')}): choose another file")
        whole = []
        for number, line in enumerate(lines, 2):
            try:
                result = Result(**json.loads(line))
            except (ValueError, TypeError):
                if line.strip() and number <= len(lines):
                    raise ValueError(f"{path}:{number}: not a result; remove that line to resume") from None
            else:
                self.results[result.example, result.method, result.keep] = result
                whole.append(line.rstrip())
        return whole
