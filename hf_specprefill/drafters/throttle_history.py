"""What a source has gained or lost over all the rows and calls of its drafter.

A useless draft model loses several steps in every trial, and many more while it reads the prompt. If each call tried
it afresh, every call would be slower for it.
"""

from __future__ import annotations

from dataclasses import dataclass

_ALLOWANCE = 0.01  # the share of the time that may go into trying a source that does not pay
_READING_ALLOWANCE = 0.02  # the share of a pause that reading the text for the next trial may take
_MOST_SAVED = 50.0  # steps


@dataclass
class ThrottleHistory:
    """Times are counted in the steps that one row takes without the source."""

    debt: float = 0.0
    paused: int = 0
    """The steps for which no row asks the source."""
    longest_pause: int = 512
    reading: float = 0.0
    """What it takes the source to read one token of the text before it can guess."""
    since_failure: int | None = None
    """The steps since it has failed, until it is tried again."""

    def keeps_out(self, n_tokens: int) -> bool:
        """Whether a row with so long a text must do without the source. A trial is dearer the longer the text is."""
        is_too_dear = (
            self.since_failure is not None and self.reading * n_tokens > _READING_ALLOWANCE * self.since_failure
        )
        return self.paused > 0 or is_too_dear

    def wait(self) -> None:
        """A row has taken a step without the source."""
        self.paused = max(0, self.paused - 1)
        if self.since_failure is not None:
            self.since_failure += 1

    def charge(self, steps: float) -> None:
        self.since_failure = None
        self.debt = max(self.debt + steps - _ALLOWANCE, -_MOST_SAVED)

    def pause(self) -> None:
        """The source has failed in some row. If it is in debt, it pauses until its allowance would cover that."""
        if self.debt > 0:
            needed = int(self.debt / _ALLOWANCE)
            self.paused, self.since_failure, self.debt = min(needed, self.longest_pause), 0, 0.0
            if needed > self.longest_pause:  # one failure may be bad luck, so long pauses come only with further ones
                self.longest_pause *= 4
