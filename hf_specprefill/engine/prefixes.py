"""The states of earlier sequences, kept so that a later prompt that starts the same way is not read again."""

from __future__ import annotations

import weakref
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from .changes import WeightsVersion
from .memory import free_bytes
from .state import SHARING_LOCK, SequenceState, common_length

Limit = int | Literal["auto"]

AUTO_SHARE = 0.25  # of the memory that would be free without the kept states
_MAX_ENTRIES = 256  # every prompt is compared with each of them


@dataclass(eq=False)
class _Entry:
    state: SequenceState
    version: weakref.ref[WeightsVersion]
    variant: Hashable
    nbytes: int | None = None
    """None while a call is using the state. It then does not count towards the limit, and can only be copied."""


class PrefixCache:
    """Holds at most `limit` bytes, and drops what was used longest ago.

    A prompt that continues a kept state takes it over without a copy. If the state has a short end that the prompt does
    not share, such as an answer that is being regenerated, that end is first copied out and kept as a branch. A prompt
    that shares less gets a copy of the shared part. Any branches that match further are then appended.
    """

    def __init__(self, limit: Limit) -> None:
        self.limit = limit
        self._entries: list[_Entry] = []  # the most recently used come last

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts empty."""
        return PrefixCache, (self.limit,)

    @property
    def nbytes(self) -> int:
        return sum(entry.nbytes or 0 for entry in self._entries)

    def clear(self) -> None:
        """Forget everything, including the sequences of calls that are still running."""
        with SHARING_LOCK:
            self._entries = []

    def longest(self, codes: np.ndarray, version: WeightsVersion, variant: Hashable) -> int:
        """How many of these tokens `acquire` would find."""
        with SHARING_LOCK:
            pieces = self._pieces(codes, version, variant)
        return pieces[-1][1] if pieces else 0

    def acquire(self, codes: np.ndarray, version: WeightsVersion, variant: Hashable, capacity: int) -> SequenceState:
        """A state with the longest kept prefix of these tokens, for the caller to extend and then `release`.

        Only states of the same version of weights and the same `variant` are used.
        """
        with SHARING_LOCK:
            self._entries = [entry for entry in self._entries if entry.version() is not None]
            pieces, state = self._pieces(codes, version, variant), SequenceState()
            for entry, length in pieces:
                source = entry.state
                if source.start:
                    state.append(source, length)
                elif entry.nbytes is None or 4 * (source.length - length) > length:
                    state = source.fork(length, capacity=capacity)
                else:
                    state = self._take_over(entry, length)
            self._entries.append(_Entry(state, weakref.ref(version), variant))
            if self.nbytes:  # the program may have taken more memory since the last call
                self._shrink(self._limit())
        state.reserve(capacity)
        return state

    def _pieces(self, codes: np.ndarray, version: WeightsVersion, variant: Hashable) -> list[tuple[_Entry, int]]:
        """The whole state that matches furthest, then the branches that go on from it, each with where it stops."""
        matches = [
            (entry, common_length(entry.state.codes, codes))
            for entry in self._entries
            if entry.version() is version and entry.variant == variant
        ]
        # Among equal matches, a state that can be taken over and has the shortest end comes first.
        matches.sort(key=lambda match: (-match[1], match[0].nbytes is None, match[0].state.length))
        pieces: list[tuple[_Entry, int]] = []
        covered = 0
        while usable := next((match for match in matches if match[0].state.start <= covered < match[1]), None):
            matches.remove(usable)
            if (length := usable[0].state.resume_point(usable[1])) > covered:
                pieces.append((usable[0], covered := length))
        return pieces

    def _take_over(self, entry: _Entry, length: int) -> SequenceState:
        state = entry.state
        if length < state.length:
            entry.state = state.fork(state.length, start=length)
            entry.nbytes = entry.state.nbytes
        else:
            self._entries.remove(entry)
        state.truncate(length)
        return state

    def release(self, state: SequenceState, *, keep: bool = True) -> None:
        """End the use of an acquired state, which must not be touched afterwards unless `keep` is false."""
        with SHARING_LOCK:
            entry = next((entry for entry in self._entries if entry.state is state), None)
            if entry is None:
                return
            self._entries.remove(entry)
            if not keep or not state.length:
                return
            limit = self._limit(state)
            token_bytes = (state.nbytes - state.codes.nbytes) // state.capacity + state.codes.itemsize
            if not (length := state.resume_point(min(state.length, limit // token_bytes))):
                return
            if length < state.length or state.capacity > 2 * length or state.nbytes > limit:
                entry.state = state.fork(length)  # which has no unused room
            entry.nbytes = entry.state.nbytes
            self._entries = [other for other in self._entries if not _is_covered(other, entry)] + [entry]
            self._shrink(limit)

    def has_room_for(self, states: list[SequenceState]) -> bool:
        return sum(state.nbytes for state in states) <= self._limit(*states)

    def _limit(self, *states: SequenceState) -> int:
        """The bytes that may be kept now, if these states of running calls were kept too."""
        if self.limit != "auto":
            return self.limit
        like = states[0] if states else next(entry.state for entry in self._entries if entry.nbytes)
        devices = {layer.tensors[0].device for layer in like.layers.values()}
        free = min(map(free_bytes, devices))
        return int(AUTO_SHARE * (free + self.nbytes + sum(state.nbytes for state in states)))

    def _shrink(self, limit: int) -> None:
        kept = [entry for entry in self._entries if entry.nbytes is not None]
        excess = self.nbytes - limit
        while kept and (excess > 0 or len(kept) > _MAX_ENTRIES):
            self._entries.remove(oldest := kept.pop(0))
            excess -= oldest.nbytes or 0


def _is_covered(entry: _Entry, by: _Entry) -> bool:
    """Whether a kept entry holds nothing that another does not."""
    if entry.nbytes is None or (entry.version, entry.variant) != (by.version, by.variant):
        return False
    length = entry.state.length
    return common_length(entry.state.codes, by.state.codes) == length == by.state.resume_point(length)
