"""Linux's control groups, through which containers, systemd and Slurm limit a process."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path, PurePosixPath

ROOT = Path("/sys/fs/cgroup")

_MEMBERSHIPS = Path("/proc/self/cgroup")


def folders(root: Path, controller: str) -> list[Path]:
    """The folders of this process's group and of all above it, whose limits all hold. Some may not exist.

    Version 1 has a hierarchy for each controller, such as "cpu". Version 2 has a single one, which is named "".
    """
    own = PurePosixPath()
    with suppress(OSError):
        for line in _MEMBERSHIPS.read_text(errors="surrogateescape").splitlines():
            controllers, _, path = line.partition(":")[2].partition(":")
            if controller in controllers.split(","):
                own = PurePosixPath(path.lstrip("/"))
    return [root / controller / group for group in (own, *own.parents) if ".." not in group.parts]
