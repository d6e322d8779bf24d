"""Results that are kept for later calls, within a number of bytes."""

from __future__ import annotations

import threading
from collections.abc import Hashable
from operator import itemgetter
from typing import Any

from cachetools import LRUCache


class Memory:
    """cachetools' LRU cache, for several threads and with each entry's size given by the caller."""

    def __init__(self, limit: int) -> None:
        self._entries: LRUCache[Hashable, tuple[Any, int]] = LRUCache(limit, getsizeof=itemgetter(1))
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts empty."""
        return type(self), (self._entries.maxsize,)

    @property
    def nbytes(self) -> int:
        return int(self._entries.currsize)

    def get(self, key: Hashable) -> Any:
        with self._lock:
            return self._entries.get(key, (None, 0))[0]

    def put(self, key: Hashable, value: Any, size: int) -> None:
        with self._lock:
            if size <= self._entries.maxsize:
                self._entries[key] = (value, size)

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()
