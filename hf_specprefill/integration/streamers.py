"""Making a call's statistics complete, and its reader's own, by the time that its streamer ends."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from transformers import AsyncTextIteratorStreamer, TextIteratorStreamer


class HeldStreamer:
    """Stands in for a caller's streamer, and holds its end back until `release`."""

    def __init__(self, streamer: Any) -> None:
        self._streamer, self._has_ended = streamer, False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._streamer, name)

    def end(self) -> None:
        self._has_ended = True

    def release(self, in_the_reader: Callable[[], None]) -> None:
        """Pass the end on. A thread that iterates over the streamer calls `in_the_reader` before it sees that."""
        if not self._has_ended:
            return
        if isinstance(self._streamer, TextIteratorStreamer | AsyncTextIteratorStreamer):
            queue = self._streamer.text_queue

            # The end puts two items in the queue, so even a reader that is already waiting asks once more.
            def get_once(*args: Any, **kwargs: Any) -> Any:
                vars(queue).pop("get", None)
                in_the_reader()
                return queue.get(*args, **kwargs)

            queue.get = get_once
        self._streamer.end()
