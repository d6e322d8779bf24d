"""Whether a source pays for its time. One that does not is paused: it is not asked for a while."""

from __future__ import annotations

from dataclasses import dataclass, field

from ..drafters.base import Source
from ..drafters.throttle_history import ThrottleHistory

_NEGLIGIBLE = 0.03  # of a step's time; a source that mostly takes less is always asked
_BAD_LUCK = 0.35  # of a step's time; a cheap source may lose so much in a few steps without being useless
_HEAVY_LOSS = 3.0  # steps; a source that has lost so much is judged before its trial is over
_TRIAL, _SHORTEST_TRIAL, _FIRST_PAUSE, _LONGEST_PAUSE = 6, 3, 24, 256  # steps


@dataclass
class Throttle:
    """One source's account in one row. A source that keeps failing there is paused for longer each time."""

    name: str
    source: Source
    history: ThrottleHistory = field(default_factory=ThrottleHistory)
    n_tokens: int = 0
    """The length of the row's text."""
    is_excluded: bool = False
    """Whether it sits out the whole request, because it has not read the prompt."""
    paused: int = 0
    """The steps left of its pause in this row. It stays above 0 while the source pauses in all rows."""
    next_pause: int = _FIRST_PAUSE
    steps: int = 0
    own_seconds: float = 0.0
    """The time that the source has taken in this step."""
    own_tokens: float = 0.0
    """The tokens that it has gained in this step."""
    proposal_seconds: float = 0.0
    """What the latest proposal below a root cost the row. It fades, so that one stall does not end all proposals."""

    def __post_init__(self) -> None:
        self.paused = int(self._is_kept_out())
        self._first_cost = 0.0
        self._forget()

    def _is_kept_out(self) -> bool:
        return self.is_excluded or self.history.keeps_out(self.n_tokens)

    @property
    def is_idle(self) -> bool:
        """Whether it will be paused for so long that it need not follow the target's hidden states."""
        return self.is_excluded or self.history.paused > 0

    def _forget(self) -> None:
        # Sums over the latest steps: the source's time and tokens, the row's, and the steps in which it was slow.
        self._seconds = self._tokens = self._all_seconds = self._all_tokens = self._n_slow = self._n_steps = 0.0

    @property
    def proposal_price(self) -> float:
        """The tokens that the row would gain in the time of one more proposal."""
        return self.proposal_seconds * self._all_tokens / self._all_seconds if self._all_seconds else 0.0

    def settle(self, seconds: float | None, tokens: int) -> None:
        """Close a step that gave the row `tokens`. One without `seconds` counts for nothing."""
        own_seconds, own_tokens, self.own_seconds, self.own_tokens = self.own_seconds, self.own_tokens, 0.0, 0.0
        self.n_tokens += tokens
        if seconds is None:
            return
        if self.paused or self.history.paused:
            self.history.wait()
            self.paused, self.steps = max(self.paused - 1, int(self._is_kept_out())), 0
            return
        self.steps += 1
        self.proposal_seconds *= 0.9
        other_seconds = max(seconds - own_seconds, 0.01 * seconds, 1e-9)
        self.history.charge(own_seconds / other_seconds - own_tokens)
        if self.steps == 1:  # the first step pays for reading the text so far, which cannot be saved any more
            self._first_cost = own_seconds / other_seconds
            return self._forget()
        if self.steps == 2:
            self.history.reading = max(0.0, self._first_cost - own_seconds / other_seconds) / self.n_tokens
        self._seconds += own_seconds
        self._tokens += own_tokens
        self._all_seconds += seconds
        self._all_tokens += tokens
        self._n_slow += own_seconds > _NEGLIGIBLE * seconds
        self._n_steps += 1
        lost, is_due = self._seconds - self._tokens / self._all_tokens * self._all_seconds, self.steps % _TRIAL == 0
        is_early = _SHORTEST_TRIAL <= self.steps < _TRIAL and lost > _HEAVY_LOSS * other_seconds
        if 2 * self._n_slow > self._n_steps and (is_early or (is_due and lost > _BAD_LUCK * seconds)):
            self.paused, self.next_pause = self.next_pause, min(2 * self.next_pause, _LONGEST_PAUSE)
            self.history.pause()
        if is_due:
            for name in ("_seconds", "_tokens", "_all_seconds", "_all_tokens", "_n_slow", "_n_steps"):
                setattr(self, name, getattr(self, name) / 2)
