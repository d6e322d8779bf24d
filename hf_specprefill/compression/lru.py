"""A thread-safe mapping that forgets what was used longest ago once its entries outweigh a limit."""

from __future__ import annotations

import threading
from collections.abc import Hashable
from typing import Any, Generic, TypeVar

Value = TypeVar("Value")


class BoundedCache(Generic[Value]):
    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.weight = 0
        self._entries: dict[Hashable, tuple[Value, int]] = {}
        self._lock = threading.RLock()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts empty."""
        return type(self), (self.limit,)

    def take(self, key: Hashable) -> Value | None:
        """Remove and return an entry, so that no other thread finds it while it is being changed."""
        with self._lock:
            value, weight = self._entries.pop(key, (None, 0))
            self.weight -= weight
            return value

    def get(self, key: Hashable) -> Value | None:
        with self._lock:
            if key not in self._entries:
                return None
            self._entries[key] = self._entries.pop(key)
            return self._entries[key][0]

    def put(self, key: Hashable, value: Value, weight: int) -> None:
        with self._lock:
            self.take(key)
            if weight <= self.limit:
                self._entries[key] = (value, weight)
                self.weight += weight
            while self.weight > self.limit:
                self.take(next(iter(self._entries)))

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()
            self.weight = 0
