"""What a compressor returns."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Span:
    """Characters `start` to `end` of input number `document`. Scores compare only within one result."""

    document: int
    start: int
    end: int
    score: float


@dataclass(frozen=True)
class Compressed:
    """A shortened context, without the question. Tokens are counted as the target counts them.

    `spans` are the verbatim parts of `text`, in order. `candidates` are all the units that were scored, kept or not.
    `texts` holds what is left of each document.
    """

    text: str
    spans: list[Span]
    original_tokens: int
    kept_tokens: int
    candidates: list[Span] = field(default_factory=list, repr=False, compare=False)
    texts: list[str] = field(default_factory=list, repr=False, compare=False)


@dataclass(frozen=True)
class CompressionReport:
    """The question that a prompt was scored against, and what was kept of its compressible parts.

    Span offsets are characters of the whole prompt, decoded with its special tokens.
    """

    question: str
    spans: list[Span]


@dataclass(frozen=True)
class CompressedPrompt:
    """What the target prefills. `positions` is None when contiguous, and `report` when nothing was cut."""

    token_ids: list[int]
    positions: list[int] | None = None
    report: CompressionReport | None = None
