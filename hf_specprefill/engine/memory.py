"""How much memory a device has free."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

import psutil
import torch

from ..compat import control_groups

_CGROUP = control_groups.ROOT
# A container's limit and its use, in version 2 and in version 1 of Linux's control groups.
_CONTAINER_FILES = (("memory.max", "memory.current"), ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes"))


def free_bytes(device: torch.device) -> int:
    """What this process could still allocate. On the host that is also bounded by the limit of its container."""
    if device.type in ("cuda", "xpu"):
        module = torch.get_device_module(device)
        return module.mem_get_info(device)[0] + module.memory_reserved(device) - module.memory_allocated(device)
    free = psutil.virtual_memory().available
    for limit, used in (map(Path, names) for names in _CONTAINER_FILES):
        for folder in control_groups.folders(_CGROUP, limit.parent.name):
            with suppress(OSError, ValueError):  # there is no such file, or the limit reads "max"
                free = min(free, int((folder / limit.name).read_text()) - _container_use(folder / used.name))
    return max(0, free)


def _container_use(path: Path) -> int:
    """A container's use of memory, less the cached files that the kernel would drop first."""
    statistics = dict(line.split() for line in path.with_name("memory.stat").read_text().splitlines())
    return int(path.read_text()) - int(statistics.get("total_inactive_file", statistics.get("inactive_file", 0)))
