"""A compressor's settings, checked when they are given, and the limits that follow from them."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

from ..checks import check_count, check_flag, check_unicode, is_number

METHODS = ("auto", "specprefill", "ehpc")
DEFAULT_KEEP = 0.25
SHORT_CONTEXT_TOKENS = 1024
MAX_CHARACTERS = 4_000_000


@dataclass(frozen=True, kw_only=True)
class Options:
    """Everything that `Compressor.with_options` can change; `load_compressor` describes each field."""

    method: str = "auto"
    keep: float | None = None
    budget: int | None = None
    max_prompt_tokens: int | None = None
    delimiter: str = "\n...\n"
    positions: str = "contiguous"
    pin_code: bool = True
    stable_prefix: bool | None = None
    read_tokens: int | None = None
    look_ahead: int = 8
    chunk: int = 32
    pooling: int | None = None
    observation: int | None = None

    def __post_init__(self) -> None:
        _check_choice("method", self.method, METHODS)
        _check_choice("positions", self.positions, ("contiguous", "original"))
        if self.keep is not None and self.budget is not None:
            raise ValueError("give keep (a share) or budget (tokens), not both")
        if self.keep is not None and not (is_number(self.keep, Real) and 0 < self.keep <= 1):
            raise ValueError(f"keep is a share above 0 and at most 1, such as 0.25 for 25%, not {self.keep!r}")
        for name in ("budget", "max_prompt_tokens", "read_tokens", "pooling", "observation"):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name), 1)
        check_count("look_ahead", self.look_ahead, 1)
        check_count("chunk", self.chunk, 1)
        if not isinstance(self.delimiter, str):
            raise ValueError(f"delimiter must be a string, not {self.delimiter!r}")
        check_flag("pin_code", self.pin_code)
        if self.stable_prefix is not None:
            check_flag("stable_prefix", self.stable_prefix)

    @property
    def is_stated(self) -> bool:
        return self.keep is not None or self.budget is not None

    def changed(self, changes: Mapping[str, Any]) -> Options:
        if unknown := sorted(set(changes) - set(self.__dataclass_fields__)):
            raise ValueError(f"unknown option {unknown[0]!r}; the options are {', '.join(self.__dataclass_fields__)}")
        return replace(self, **changes)

    def allowance(self, tokens: int) -> int:
        """How many of a compressible context's `tokens` may stay, before `max_prompt_tokens` is applied."""
        passes = not self.is_stated and (self.max_prompt_tokens is not None or tokens < SHORT_CONTEXT_TOKENS)
        return tokens if passes else self.share_of(tokens)

    def share_of(self, tokens: int) -> int:
        if self.budget is not None:
            return min(tokens, int(self.budget))
        return math.floor((self.keep or DEFAULT_KEEP) * tokens)


class PinnedTooLong(ValueError):
    """What is never cut does not fit."""


@dataclass(frozen=True)
class Ceiling:
    """The bound on a whole prompt, with its name for error messages."""

    tokens: float = math.inf
    name: str = ""

    def check(self, pinned: int) -> None:
        if pinned > self.tokens:
            raise PinnedTooLong(
                f"{self.name} allows {max(0, int(self.tokens))} tokens, but the text that is never cut "
                f"(question, pins, system text, tool calls and template) takes {pinned}"
            )


def check_text(name: str, *texts: Any) -> None:
    """Refuse what is not text, is too long, or cannot be given to a tokenizer."""
    for text in texts:
        if not isinstance(text, str):
            raise ValueError(f"{name} must be text, not {type(text).__name__}")
    if (size := sum(map(len, texts))) > MAX_CHARACTERS:
        raise ValueError(f"{name} has {size:,} characters, and the limit is {MAX_CHARACTERS:,}: compress it in parts")
    check_unicode(name, *texts)


def _check_choice(name: str, value: Any, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
