"""What this package keeps on a model."""

from __future__ import annotations

import threading
import warnings
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ..decoding.stats import Stats
from ..drafters import Drafter
from ..engine.cache.prefixes import Limit, PrefixAccess, PrefixCache, WeightsVersion
from ..engine.engine import Engine, EngineHolder
from ..engine.runners.draft_copy import Q4DraftRunner
from ..errors import Unsupported

if TYPE_CHECKING:
    from ..compression import Compressor


@dataclass(frozen=True)
class Defaults:
    drafter: Drafter | None = None
    compressor: Compressor | None = None
    kernels: bool = True
    prefix_cache: Limit = 0
    progress: bool = False


class Attachment:
    def __init__(self, replaced: dict[str, Any]) -> None:
        self.replaced = replaced  # instance attributes that were there first, such as a Hub repository's `generate`
        self.defaults: Defaults | None = None  # None unless the model is enabled
        self.engine, self.prefixes = EngineHolder(in_step=True), PrefixCache(0)
        self.hub_drafters: dict[str | None, Any] = {}  # those that calls through `custom_generate` have loaded
        self._warned: set[str] = set()
        self._latest: Stats | None = None
        self._by_thread = threading.local()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has the same defaults, and nothing of earlier calls."""
        return Attachment, ({},), {"replaced": self.replaced, "defaults": self.defaults, "engine": self.engine}

    def clear(self) -> None:
        self.prefixes.clear()
        self.engine.clear()

    def prefixes_for(self, drafter: Drafter | None) -> PrefixAccess:
        """The prefix cache for a call with this drafter, unless the call is to read and leave nothing there."""
        defaults = self.defaults or Defaults()
        drafters = [one for one in (drafter, defaults.drafter) if one is not None]
        for one in drafters:
            one.clear_on_reset(self.prefixes)
        self.prefixes.limit = defaults.prefix_cache
        self.prefixes.trim()
        is_off = not defaults.prefix_cache or any(one.is_private for one in drafters)
        return (lambda: None) if is_off else self.prefixes.until_cleared()

    def rounded_copy(
        self, engine: Engine, drafter: Drafter | None, version: WeightsVersion | None = None
    ) -> Q4DraftRunner | None:
        """The model's 4-bit copy, if this drafter wants it and it can be made."""
        try:
            return engine.rounded_copy(version) if drafter is not None and drafter.needs.rounded_copy else None
        except Unsupported as reason:
            self.warn_once(str(reason), "is drafting without self_draft")
            return None

    def warn_once(self, reason: str, consequence: str = "is using stock generate") -> None:
        if reason not in self._warned:
            self._warned.add(reason)
            warnings.warn(f"hf_specprefill {consequence}: {reason}.", stacklevel=2)

    def record(self, stats: Stats) -> None:
        self._latest = self._by_thread.stats = stats

    def remember_in_this_thread(self, stats: Stats) -> None:
        self._by_thread.stats = stats

    def last_stats(self) -> Stats | None:
        return getattr(self._by_thread, "stats", self._latest)
