"""The decoding loop: plan a tree for each row, check the trees in one pass, accept, commit and learn."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from .drafts import NoDrafts
from .row import Row
from .run_ahead import RunAhead
from .stats import Stats
from .transcript import Transcript
from .verifier import Verifier

Accept = Callable[[], list[Row]]
"""Chooses tokens as plain decoding would while checked logits last. Returns the rows that then need a pass."""


def step(rows: Sequence[Row], drafts: NoDrafts, verifier: Verifier, accept: Accept, stats: Stats) -> list[Row]:
    """One pass for the rows that need it. Returns the rows that need the next."""
    with stats.timing("draft"):
        proposals = drafts.plan(rows)
    with stats.timing("verify"):
        verifier.verify(rows, proposals)
    with stats.timing("draft"):
        drafts.record_cost(rows)
    with stats.timing("choose"):
        waiting = accept()
    with stats.timing("verify"):
        for row in waiting:
            row.commit()
    with stats.timing("draft"):
        drafts.learn(waiting)
    return waiting


def decode(
    rows: Sequence[Row], transcript: Transcript, drafts: NoDrafts, verifier: Verifier, stats: Stats, *, exposed: bool
) -> None:
    """Fill the transcript from prefilled rows.

    `exposed` says that the caller gets scores or the cache, which in stock generation cover finished rows too.
    """
    accept: Accept = partial(_accept_together, rows, transcript, exposed)
    if len(rows) > 1 and not exposed and RunAhead.is_possible(transcript):
        accept = partial(_accept_apart, rows, transcript, RunAhead(transcript, len(rows[0].logits)))
    try:
        with stats.timing("choose"):
            waiting = accept()
        with stats.timing("draft"):
            drafts.start(waiting)
        while not all(transcript.finished):
            waiting = step(waiting, drafts, verifier, accept, stats)
        for row in rows:
            row.stop()
        for row in (ended := [row for row in rows if not row.walking]):
            row.commit()
        drafts.learn(ended)
    finally:
        stats.new_tokens, stats.proposers = transcript.new_tokens, drafts.close(rows)


def _accept_together(rows: Sequence[Row], transcript: Transcript, exposed: bool) -> list[Row]:
    """Take plain decoding's own steps until some rows have no logits left. Returns those rows."""
    while not all(transcript.finished):
        running = [row for row in rows if exposed or not transcript.is_padded(row.index)]
        if waiting := [row for row in running if not row.walking]:
            return waiting
        tokens = transcript.append(transcript.choose(rows))
        for row in running:
            row.take(tokens[row.index])
    return []


def _accept_apart(rows: Sequence[Row], transcript: Transcript, ahead: RunAhead) -> list[Row]:
    """Let each row walk its tree, and write the columns that are complete. Returns the rows that can use a pass."""
    while not all(transcript.finished):
        for row in rows:
            while row.walking and ahead.may_advance(row):
                row.take(ahead.choose(row))
        column = transcript.steps
        if any(len(row.new) <= column and not transcript.is_padded(row.index) for row in rows):
            return [row for row in rows if not row.walking and ahead.may_advance(row)]
        transcript.append([row.new[column] if column < len(row.new) else 0 for row in rows])
    return []
