"""How many tokens of a prompt one pass reads. Other requests can join only between passes, so a pass must be short."""

from __future__ import annotations

from collections.abc import Sequence

from ..kernels.layout import Segment

PASS_SECONDS = 0.6
"""The time of a pass that only reads prompts."""

_FEWEST, _MOST = 16, 2048  # tokens; fewer take hardly less time, and more are read no faster
_FIRST_FLOPS = 1e11  # until a pass has been timed


class ChunkSizes:
    """Sizes follow the measured time of earlier chunks, unless they are `fixed`.

    They must be fixed wherever the borders of chunks change the rounding, or answers would depend on the clock.
    """

    def __init__(self, n_layers: int, hidden_size: int, fixed: int | None) -> None:
        self._fixed = fixed
        # A layer has about 12 * hidden_size² weights. A token's attention takes as long as they do at this length.
        self._equal_length = 3 * hidden_size
        self._token_seconds = 24 * n_layers * hidden_size**2 / _FIRST_FLOPS

    def size(self, past: int, n_unread: int, seconds: float) -> tuple[int, float]:
        """The size of a chunk after `past` tokens that should take `seconds`, and how many of those it uses up."""
        if self._fixed is not None:
            count = min(n_unread, self._fixed)
            return count, PASS_SECONDS * count / self._fixed
        token_seconds = max(self._token_seconds * (1 + past / self._equal_length), PASS_SECONDS / _MOST)
        count = max(_FEWEST, int(seconds / token_seconds))
        count = n_unread if n_unread < count + _FEWEST else count
        return count, count * token_seconds

    def record(self, segments: Sequence[Segment], seconds: float) -> None:
        if sum(segment.count for segment in segments) >= _FEWEST:
            work = sum(one.count * (1 + (one.past + one.count / 2) / self._equal_length) for one in segments)
            self._token_seconds += (seconds / work - self._token_seconds) / 2
