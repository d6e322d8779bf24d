"""The decoding loop: choose tokens while verified logits last, then make another pass."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from .row import Row
from .run_ahead import RunAhead
from .stats import Stats
from .transcript import Transcript
from .verifier import Verifier


def decode(rows: Sequence[Row], transcript: Transcript, verifier: Verifier, stats: Stats, *, exposed: bool) -> None:
    """Fill the transcript from prefilled rows.

    `exposed` says that the caller gets scores or the cache, which in stock generation cover finished rows too.
    """
    advance: Callable[[], list[Row]] = partial(_advance_together, rows, transcript, exposed)
    if len(rows) > 1 and not exposed and RunAhead.is_possible(transcript):
        ahead = RunAhead(transcript, verifier.max_new_tokens, rows[0].logits.shape[-1])
        advance = partial(_advance_apart, rows, transcript, ahead)
    try:
        while True:
            with stats.timing("choose"):
                waiting = advance()
            if all(transcript.finished):
                break
            verifier.verify(waiting)
        for row in rows:
            row.stop()
            verifier.conclude(row)
    finally:
        stats.new_tokens = transcript.new_tokens
        stats.proposers = [row.drafting.proposers if row.drafting else [None] * len(row.new) for row in rows]
        for row in rows:
            if row.drafting is not None:
                row.drafting.close()


def _advance_together(rows: Sequence[Row], transcript: Transcript, exposed: bool) -> list[Row]:
    """Take plain decoding's own steps until some rows have no logits left. Returns those rows."""
    while not all(transcript.finished):
        running = [row for row in rows if exposed or not transcript.is_padded(row.index)]
        if waiting := [row for row in running if not row.walking]:
            return waiting
        tokens = transcript.append(transcript.choose(rows))
        for row in running:
            row.take(tokens[row.index])
    return []


def _advance_apart(rows: Sequence[Row], transcript: Transcript, ahead: RunAhead) -> list[Row]:
    """Let each row walk its tree, and write the columns that are complete. Returns the rows that can use a pass."""
    while not all(transcript.finished):
        for row in rows:
            while row.walking and ahead.may_advance(row):
                row.take(ahead.choose(row))
        step = transcript.steps
        if any(len(row.new) <= step and not transcript.is_padded(row.index) for row in rows):
            return [row for row in rows if not row.walking and ahead.may_advance(row)]
        transcript.append([row.new[step] if step < len(row.new) else 0 for row in rows])
    return []
