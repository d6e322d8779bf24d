"""A bar on standard error while a long prompt is read."""

from __future__ import annotations

from time import monotonic
from typing import Any

_DELAY = 1.0  # seconds; a prompt that is read sooner gets no bar


class ReadingBar:
    """Counts up to `total` tokens, and leaves nothing on the screen when it is closed."""

    is_always_shown = False
    """The commands set this on a terminal."""

    def __init__(self, total: int, is_shown: bool = False) -> None:
        self._total, self._is_shown, self._start = total, is_shown or self.is_always_shown, monotonic()
        self._bar: Any = None

    def __enter__(self) -> ReadingBar:
        return self

    def show(self, n_read: int) -> None:
        if self._bar is not None:
            self._bar.update(n_read - self._bar.n)
        elif self._is_shown and n_read < self._total and monotonic() - self._start >= _DELAY:
            from tqdm.auto import tqdm

            self._bar = tqdm(desc="Reading the prompt", total=self._total, initial=n_read, unit=" tokens", leave=False)

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()
