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
    shared_passes: int = 0
    """The decoding passes that also held tokens of another call."""
    kv_format: str | None = None
    """The lossy format of the keys and values, if they had one."""

    @property
    def tokens_per_pass(self) -> float:
        return self.new_tokens / self.target_passes if self.target_passes else 0.0

    @property
    def tokens_per_second(self) -> float:
        """The speed of the answer. It leaves out the time in which the prompt was compressed and read."""
        seconds = self.seconds.get("total", 0.0) - self.seconds.get("compress", 0.0) - self.seconds.get("prefill", 0.0)
        return self.new_tokens / seconds if seconds > 0 else 0.0

    def __str__(self) -> str:
        """A few lines for a person to read. `repr` shows every field."""
        prompt = [f"{self.prompt_tokens:,} tokens", f"{self.reused_tokens:,} reused", f"{self.prefilled_tokens:,} read"]
        if self.compression is not None:
            prompt.append(f"{self.prompt_tokens - self.reused_tokens - self.prefilled_tokens:,} cut by compression")
        answer = f"{self.new_tokens:,} tokens at {self.tokens_per_second:.1f} a second"
        lines = {"Prompt": ", ".join(prompt), "Answer": answer}
        if self.fallback is not None:
            lines["Fallback"] = f"stock generate ran, because {self.fallback}"
        else:
            lines["Passes"] = f"{self.target_passes:,} on {self.backend}, with {self.tokens_per_pass:.2f} tokens each"
        if self.kv_format:
            lines["Lossy"] = f"keys and values in {self.kv_format}"
        if self.drafted:
            ranked = sorted(self.by_drafter.items(), key=lambda item: -item[1].accepted)
            shares = ", ".join(f"{name} {counts.accepted:,}" for name, counts in ranked)
            lines["Drafts"] = f"{self.accepted:,} of {self.drafted:,} tokens accepted ({shares})"
        if "total" in self.seconds:
            phases = ", ".join(f"{name} {seconds:.2f}" for name, seconds in self.seconds.items() if name != "total")
            lines["Time"] = f"{self.seconds['total']:.2f} s" + (f" ({phases})" if phases else "")
        return "\n".join(f"{name + ':':<10}{text}" for name, text in lines.items())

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
            self.add_time(phase, time.perf_counter() - start)

    def add_time(self, phase: str, seconds: float) -> None:
        self.seconds[phase] = self.seconds.get(phase, 0.0) + seconds
