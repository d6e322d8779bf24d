"""What one call did."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any


@dataclass
class DraftCounts:
    drafted: int = 0
    accepted: int = 0


@dataclass
class Stats:
    """Counts are summed over the rows of a batch and leave out padding."""

    prompt_tokens: int = 0
    prefilled_tokens: int = 0
    """Prompt tokens that the target read in this call: fewer after compression, or when a prefix was reused."""
    new_tokens: int = 0
    target_passes: int = 0
    """The prefill counts as one. Passes made by stock generation are not counted."""
    by_drafter: dict[str, DraftCounts] = field(default_factory=dict)
    """A token that several drafters proposed goes to the one that counted most."""
    drafted: int = 0
    accepted: int = 0
    seconds: dict[str, float] = field(default_factory=dict)
    """By phase: compress, prefill, draft, verify, choose, and total."""
    backend: str = "stock"
    compression: Any = None
    """The question used and the spans kept, or None. For a batch, a list with an entry for each row."""
    fallback: str | None = None
    """Why the call ran without the drafting loop."""
    slots: int = 0
    """OWL's [SPEC] tokens that the target was given."""
    proposers: list[list[str | None]] = field(default_factory=list, repr=False)
    """For each row and new token, the drafter that proposed it, or None if the token ended a pass."""
    reused_tokens: int = 0
    """Prompt tokens that were not read again, because an earlier call or another row had read them."""
    captured_passes: int = 0
    """The passes that were replayed from a CUDA graph."""

    @property
    def tokens_per_pass(self) -> float:
        return self.new_tokens / self.target_passes if self.target_passes else 0.0

    def count(self, source: str, *, drafted: int = 0, accepted: int = 0) -> None:
        counts = self.by_drafter.setdefault(source, DraftCounts())
        counts.drafted += drafted
        counts.accepted += accepted
        self.drafted += drafted
        self.accepted += accepted

    @contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self.seconds[phase] = self.seconds.get(phase, 0.0) + time.perf_counter() - start
