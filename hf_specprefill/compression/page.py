"""A page that shows what was kept of a text, over the scores. It has no script, and all text in it is escaped."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from html import escape
from itertools import pairwise

from .results import Compressed, Span

_GAP = "\n...\n"
_HEAD = """<!doctype html>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width">
<title>What compression kept</title>
<style>
body { font: 16px/1.6 system-ui, sans-serif; max-width: 60rem; margin: 2rem auto; padding: 0 1rem; background: #fff }
pre { font: 14px/1.7 ui-monospace, monospace; white-space: pre-wrap; overflow-wrap: anywhere; color: #6b6b6b;
      border-top: 1px solid #ccc; padding-top: 1rem }
span, mark { background: rgb(255 170 0 / var(--heat, 0)) }
mark { color: #000; font-weight: 600; border-bottom: 2px solid #0b5cad }
</style>
<h1>What compression kept</h1>
"""


def render_page(documents: Sequence[str], question: str, result: Compressed, only_kept: bool = False) -> str:
    parts = [
        _HEAD,
        f"<p>Question: <b>{escape(question) or 'none'}</b></p>\n",
        f"<p>Kept {result.kept_tokens:,} of {result.original_tokens:,} tokens. <mark>Kept text</mark> is underlined, "
        'and <span style="--heat:.6">a stronger colour</span> is a higher score.</p>\n',
    ]
    scores = [unit.score for unit in result.candidates] or [0.0]
    low, high = min(scores), max(scores)
    units, kept = (_by_document(spans, len(documents)) for spans in (result.candidates, result.spans))
    for number, text in enumerate(documents):
        if only_kept and not kept[number]:
            continue
        parts.append('<pre dir="auto">\n')
        for start, end, unit, is_kept in _stretches(len(text), units[number], kept[number]):
            if only_kept and not is_kept:
                parts += [_GAP] if parts[-1] != _GAP and text[start:end].strip() else []
                continue
            tag, shown = "mark" if is_kept else "span", escape(text[start:end])
            heat = 0.8 * (unit.score - low) / (high - low or 1) if unit else 0
            attributes = f' style="--heat:{heat:.2f}" title="score {unit.score:.3g}"' if unit else ""
            parts.append(f"<{tag}{attributes}>{shown}</{tag}>" if unit or is_kept else shown)
        parts.append("</pre>\n")
    return "".join(parts)


def _by_document(spans: list[Span], count: int) -> list[list[Span]]:
    groups: list[list[Span]] = [[] for _ in range(count)]
    for span in spans:
        groups[span.document].append(span)
    return groups


def _stretches(length: int, units: list[Span], kept: list[Span]) -> Iterator[tuple[int, int, Span | None, bool]]:
    """Ranges that cover a document, each with the unit that it lies in and whether it was kept."""
    cuts = sorted({0, length, *(edge for span in (*units, *kept) for edge in (span.start, span.end))})
    for start, end in pairwise(cuts):
        yield start, end, _around(units, start), _around(kept, start) is not None


def _around(spans: list[Span], place: int) -> Span | None:
    index = bisect_right(spans, place, key=lambda span: span.start) - 1
    return spans[index] if index >= 0 and place < spans[index].end else None
