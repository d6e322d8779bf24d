"""Checks of the options that callers give, and of the extras that they need."""

from __future__ import annotations

import math
import os
import shlex
from importlib import import_module
from numbers import Integral, Real
from typing import Any


def is_number(value: Any, kind: type) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)


def check_count(name: str, value: Any, least: int = 0, most: int | None = None) -> int:
    """Return `value` if it is a whole number in range, else raise `ValueError`."""
    if not is_number(value, Integral) or value < least or (most is not None and value > most):
        bounds = f"of at least {least}" if most is None else f"from {least} to {most:,}"
        raise ValueError(f"{name} must be an integer {bounds}, not {value!r}")
    return int(value)


def check_number(name: str, value: Any, least: float = 0.0, most: float = math.inf) -> float:
    """Return `value` if it is a finite number in range, else raise `ValueError`."""
    if not is_number(value, Real) or not least <= value <= most or math.isinf(value):
        bounds = f"of at least {least:g}" if math.isinf(most) else f"from {least:g} to {most:g}"
        raise ValueError(f"{name} must be a number {bounds}, not {value!r}")
    return value


def check_unicode(name: str, *texts: str) -> None:
    """Refuse what no tokenizer takes."""
    for text in texts:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"{name} is not valid Unicode: a lone surrogate at character {error.start}") from None


def require(module: str, extra: str) -> Any:
    """Import an optional dependency, or say which extra provides it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        run = os.environ.get("HF_SPECPREFILL_RUN")  # set by ./run, whose environment the user's own pip does not reach
        command = f"{shlex.quote(run)} install {extra}" if run else f"pip install 'hf-specprefill[{extra}]'"
        raise ImportError(f"{error.name} is not installed: {command}") from None


def check_flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise ValueError(f"{name} must be True or False, not {value!r}")
    return value
