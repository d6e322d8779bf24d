"""What a source has gained or lost over all the rows and calls of its drafter.

A useless draft model loses several steps in every trial, and many more while it reads the prompt. If each call tried
it afresh, every call would be slower for it.
"""

from __future__ import annotations

from dataclasses import dataclass

_ALLOWANCE = 0.01  # the share of the time that may go into trying a source that does not pay
_MOST_SAVED = 50.0  # steps


@dataclass
class Standing:
    """Times are counted in the steps that one row takes without the source."""

    debt: float = 0.0
    resting: int = 0
    """The steps for which no row asks the source."""
    longest_rest: int = 512

    def charge(self, steps: float) -> None:
        self.debt = max(self.debt + steps - _ALLOWANCE, -_MOST_SAVED)

    def rest(self) -> None:
        """The source has failed in some row. If it is in debt, it rests until its allowance would cover that."""
        if self.debt > 0:
            needed = int(self.debt / _ALLOWANCE)
            self.resting, self.debt = min(needed, self.longest_rest), 0.0
            if needed > self.longest_rest:  # one failure may be bad luck, so long rests come only with further ones
                self.longest_rest *= 4
