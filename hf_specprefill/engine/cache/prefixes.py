"""The states of earlier sequences, kept so that a later prompt that starts the same way is not read again."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Sequence
from operator import attrgetter
from typing import Any, Literal

import numpy as np

from ..memory import free_bytes
from .folder import PrefixFolder
from .state import SHARING_LOCK, SequenceState, agree_at, common_length

Limit = int | Literal["auto"]

AUTO_SHARE = 0.25  # of the memory that would be free without the kept states
_MAX_ENTRIES = 256  # every prompt is compared with each of them


class WeightsVersion:
    """Stands for one setting of a model's weights. What was computed under it is worthless once it is gone."""

    def __init__(self, digest: bytes | None = None) -> None:
        self.digest = digest
        """A name for the weights' bytes, which is the same in every process. It is None if some cannot be read."""


class _Entry:
    """A state that is kept, or one that a call is using. That one can only be copied, and counts towards no limit."""

    def __init__(
        self, state: SequenceState, version: weakref.ref[WeightsVersion], variant: Hashable, *, is_kept: bool
    ) -> None:
        self.version, self.variant = version, variant
        self.kept = state if is_kept else None
        self.nbytes = state.nbytes if is_kept else 0
        self.state = weakref.ref(state)  # so that a call which is interrupted anywhere leaves no state behind


class PrefixCache:
    """Holds at most `limit` bytes, and drops what was used longest ago.

    A prompt that continues a kept state takes it over without a copy. If the state has a short end that the prompt does
    not share, such as an answer that is being regenerated, that end is first copied out and kept as a branch. A prompt
    that shares less gets a copy of the shared part. Any branches that match further are then appended. Whoever
    acquires a state also looks for more of its text in the `folder`, and saves it there.
    """

    def __init__(self, limit: Limit, folder: PrefixFolder | None = None) -> None:
        self.limit, self.folder = limit, folder
        self._entries: list[_Entry] = []  # the most recently used come last
        self._n_clears = 0

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts empty."""
        return PrefixCache, (self.limit,)

    @property
    def nbytes(self) -> int:
        return sum(entry.nbytes for entry in self._entries)

    def clear(self) -> None:
        """Forget everything, including the sequences of calls that are still running."""
        with SHARING_LOCK:
            self._entries = []
            self._n_clears += 1

    def until_cleared(self) -> PrefixAccess:
        """This cache for a call that starts now. What that call first reads after a `clear` is not kept either."""
        n_clears = self._n_clears
        return lambda: self if self._n_clears == n_clears else None

    def trim(self) -> None:
        """Drop what belongs to earlier weights, and give back memory that the program has come to need."""
        with SHARING_LOCK:
            self._shrink(self._limit() if self.nbytes else 0)

    def acquire(
        self, token_keys: np.ndarray, version: WeightsVersion, variant: Hashable, capacity: int
    ) -> SequenceState:
        """A state at rest with the longest kept prefix of these tokens, to truncate, extend and then `release`.

        Only states of the same version of the weights and the same `variant` are used.
        """
        with SHARING_LOCK:
            state = SequenceState()
            for entry, source, length in self._pieces(token_keys, version, variant):
                if source.start:
                    state.append(source, length)
                elif entry.kept is None or 4 * (source.length - length) > length:
                    state = source.fork(length, capacity=capacity)
                else:
                    state = self._take_over(entry, source, length)
            self._entries.append(_Entry(state, weakref.ref(version), variant, is_kept=False))
        state.reserve(capacity)
        return state

    def _pieces(
        self, token_keys: np.ndarray, version: WeightsVersion, variant: Hashable
    ) -> list[tuple[_Entry, SequenceState, int]]:
        """The whole state that matches furthest, then the branches that go on from it, each with where it stops."""
        candidates = [
            (entry, state, state.token_keys, state.start)
            for entry in self._entries
            if entry.version() is version and entry.variant == variant and (state := entry.state()) is not None
        ]
        # Among equal matches, a state that can go on from there, can be taken over and has the shortest end wins.
        candidates.sort(key=lambda one: (_has_dropped(one[1], token_keys), one[0].kept is None, len(one[2])))
        pieces: list[tuple[_Entry, SequenceState, int]] = []
        while True:
            covered = furthest = pieces[-1][2] if pieces else 0
            for entry, state, held, start in candidates:
                if (
                    start <= covered
                    and agree_at(held, token_keys, furthest)
                    and (length := max(start, common_length(held, token_keys))) > furthest
                ):
                    best, furthest = (entry, state, length), length
            if furthest == covered:
                return pieces
            pieces.append(best)

    def _take_over(self, entry: _Entry, state: SequenceState, length: int) -> SequenceState:
        if length < state.length:
            # The branch also holds the last shared token, which other calls miss while the caller reads it again.
            branch = _Entry(
                state.fork(state.length, start=max(1, length - 1)), entry.version, entry.variant, is_kept=True
            )
            self._entries[self._entries.index(entry)] = branch
        else:
            self._entries.remove(entry)
        state.put_to_rest(length)
        return state

    def release(self, states: Sequence[SequenceState], *, keep: bool = True) -> None:
        """End the use of acquired states, which must not be touched afterwards unless `keep` is false."""
        with SHARING_LOCK:
            released = {id(state) for state in states}
            ending = [entry for entry in self._entries if entry.kept is None and id(entry.state()) in released]
            self._entries = [
                entry for entry in self._entries if entry.kept is not None or id(entry.state()) not in released
            ]
            filled = [(entry, state) for entry in ending if keep and (state := entry.state()) and state.length]
            if filled:
                limit = self._limit(*(state for _, state in filled))
                for entry, state in filled[-_MAX_ENTRIES:]:
                    self._keep(entry, state, limit)
                self._shrink(limit)

    def _keep(self, entry: _Entry, state: SequenceState, limit: int) -> None:
        """Keep as much of a state as fits the limit, in place of the entries that hold nothing more."""
        state.put_to_rest(state.length)
        state.drop_expired()
        n_fitting = state.length if state.nbytes <= limit else (limit - state.recurrent_bytes) // state.token_bytes
        if (length := min(state.length, n_fitting)) <= 0:
            return
        if length < state.length or state.capacity > 2 * length or state.nbytes > limit:
            state = state.fork(length)  # which has no unused room
        key = entry.version, entry.variant
        for other in [other for other in self._entries if (other.version, other.variant) == key]:
            if other.kept is not None and _covers(state, other.kept):
                self._entries.remove(other)
                if state.recurrent and other.kept.recurrent:
                    state.recurrent.add_snapshots(other.kept.recurrent.snapshots)
        self._entries.append(_Entry(state, *key, is_kept=True))
        if self.nbytes > limit:  # before the next state of a batch is copied
            self._shrink(limit)

    def has_room_for(self, states: Sequence[SequenceState]) -> bool:
        return sum(state.nbytes for state in states) <= self._limit(*states)

    def _limit(self, *states: SequenceState) -> int:
        """The bytes that may be kept now, if these states of running calls were kept too."""
        if self.limit != "auto":
            return self.limit
        like = states[0] if states else next(entry.kept for entry in self._entries if entry.kept)
        free = min(map(free_bytes, {layer.tensors[0].device for layer in like.layers.values()}))
        # The host has not yet given any memory for a state's unused room.
        used = sum(state.nbytes * state.length // state.capacity for state in states)
        return int(AUTO_SHARE * (free + self.nbytes + used))

    def _shrink(self, limit: int) -> None:
        self._entries = [entry for entry in self._entries if entry.version() and entry.state()]
        kept, excess = [entry for entry in self._entries if entry.kept], self.nbytes - limit
        while kept and (excess > 0 or len(kept) > _MAX_ENTRIES):
            # Where there are only too many, a small one goes, so that a batch of short texts does not push out a chat.
            dropped = kept[0] if excess > 0 else min(kept[: len(kept) // 2], key=attrgetter("nbytes"))
            kept.remove(dropped)
            self._entries.remove(dropped)
            excess -= dropped.nbytes


PrefixAccess = Callable[[], PrefixCache | None]


def _has_dropped(state: SequenceState, token_keys: np.ndarray) -> bool:
    """Whether its sliding layers lack the window at which these tokens leave it."""
    length = max(0, common_length(state.token_keys, token_keys) - 1) if state.windows.dropped else 0
    return state.windows.resumable(length) < length


def _covers(state: SequenceState, other: SequenceState) -> bool:
    length = other.length
    if not agree_at(state.token_keys, other.token_keys, length - 1):
        return False
    return common_length(state.token_keys, other.token_keys) == length
