"""How many threads the kernels run on.

The threads of a pass wait for each other several hundred times. If one of them has to share its core, they all wait
for its next turn each time, and the pass is several times slower than on fewer threads. So the kernels leave alone
the cores that other processes are using. A token's bits do not depend on the number of threads.
"""

from __future__ import annotations

import functools
import math
import os
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from ...compat import control_groups

_INTERVAL = 0.2  # seconds between two looks at the load, which the system counts in hundredths of a second
_TOLERATED_LOAD = 0.35  # of one core; below this, a thread still gains more than its stalls cost
_PAUSE = 1.0  # seconds
# A group's time in each period and the length of a period, in version 2 and in version 1 of Linux's control groups.
_QUOTA_FILES = {"": ("cpu.max",), "cpu": ("cpu.cfs_quota_us", "cpu.cfs_period_us")}
_BINDINGS = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")


class Usage(NamedTuple):
    """Seconds on the clock, seconds of this process's threads, and seconds for which each core has been busy."""

    clock: float
    own: float
    busy: list[float]

    @classmethod
    def now(cls) -> Usage:
        # On Linux these leave out processes of low priority, which give way to ours.
        busy = [core.user + core.system for core in psutil.cpu_times(percpu=True)]
        return cls(time.monotonic(), time.process_time(), busy)


def free_cores(before: Usage, after: Usage, cores: Collection[int]) -> int:
    """How many of these cores the other processes have left free between two moments."""
    times = enumerate(zip(before.busy, after.busy, strict=False))
    busy = sum(end - start for core, (start, end) in times if core in cores)
    load = (busy - (after.own - before.own)) / (after.clock - before.clock)
    return max(1, len(cores) - math.ceil(max(0.0, load - _TOLERATED_LOAD)))


@functools.cache
def quota(cgroup: Path = control_groups.ROOT) -> float:
    """The number of cores that this process's container, service or job may keep busy."""
    least = math.inf
    for controller, names in _QUOTA_FILES.items():
        for folder in control_groups.folders(cgroup, controller):
            with suppress(OSError, ValueError):  # there is no such file, or the quota reads "max"
                allowed, period = (int(word) for name in names for word in (folder / name).read_text().split())
                if allowed > 0:
                    least = min(least, math.ceil(allowed / period))
    return least


def _affinity(wanted: int) -> Collection[int] | None:
    """The cores that the threads may run on, if that is known."""
    if not hasattr(os, "sched_getaffinity"):
        return None
    cores = os.sched_getaffinity(0)
    # Where OpenMP is told to, it binds the calling thread to one place, which says nothing about the other threads.
    is_bound = any(os.environ.get(name, "").lower() not in ("", "false", "none", "disabled") for name in _BINDINGS)
    return None if is_bound and len(cores) < wanted else cores


def _allowed(wanted: int) -> float:
    """How many threads the quota and the affinity mask let run at once."""
    cores = _affinity(wanted)
    return min(quota(), len(cores) if cores else math.inf)


def limit_torch_threads() -> None:
    """Keep torch's own operations within the quota and the affinity mask too. This is for a process that we own."""
    if (allowed := _allowed(wanted := torch.get_num_threads())) < wanted:
        torch.set_num_threads(int(allowed))


class _Load:
    """Looks at the load now and then. Threads may share it, since a lost update only delays the next one."""

    def __init__(self) -> None:
        self._usage: Usage | None = None
        self._due, self._limit = 0.0, math.inf

    def limit(self, wanted: int) -> float:
        if (now := time.monotonic()) >= self._due:
            before, self._due, self._limit = self._usage, now + _INTERVAL, _allowed(wanted)
            with suppress(OSError):  # some sandboxes hide the load
                after = self._usage = Usage.now()
                if before is not None and after.clock > before.clock and after.busy and not _paused(before, after):
                    cores = _affinity(wanted) or range(len(after.busy))
                    self._limit = min(self._limit, free_cores(before, after, cores))
        return self._limit


def _paused(before: Usage, after: Usage) -> bool:
    """Whether we mostly waited, as for an agent's tool. What others did meanwhile says nothing of what comes next."""
    elapsed = after.clock - before.clock
    return elapsed > _PAUSE and after.own - before.own < elapsed / 2


_LOAD = _Load()


def n_threads() -> int:
    """torch's number of threads, or fewer if a quota, the affinity mask or other processes leave fewer cores."""
    wanted = torch.get_num_threads()
    return wanted if wanted == 1 else int(min(wanted, _LOAD.limit(wanted)))
