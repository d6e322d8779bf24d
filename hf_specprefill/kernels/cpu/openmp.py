"""Finding the OpenMP runtime that torch has loaded. Each native module calls `functions` when it is imported."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

_STANDARD = ("omp_get_thread_num", "omp_get_num_threads")
GCC = (*_STANDARD, "GOMP_parallel")
LLVM = (*_STANDARD, "__kmpc_global_thread_num", "__kmpc_push_num_threads", "__kmpc_fork_call")


def functions() -> dict[str, int]:
    """The addresses that `threads.h` calls, by name. There are none if torch was built without OpenMP."""
    return find(_libraries(), (GCC, LLVM) if sys.platform == "linux" else (LLVM, GCC))


def find(libraries: Iterable[str | None], interfaces: Sequence[tuple[str, ...]]) -> dict[str, int]:
    """The addresses of one whole interface, from the first library that has one."""
    for library in libraries:
        for names in interfaces:
            with suppress(OSError, AttributeError):
                opened = ctypes.CDLL(library)
                return {name: ctypes.cast(opened[name], ctypes.c_void_p).value or 0 for name in names}
    return {}


def _libraries() -> Iterator[str | None]:
    """Where torch's own calls of OpenMP lead, in the order in which the system's loader looks."""
    import torch

    if sys.platform == "win32":
        yield "libiomp5md.dll"  # Intel's runtime. On Windows a search in a library leaves out its dependencies.
        return
    if sys.platform != "darwin":
        yield None  # the process's global symbols, such as those of a runtime in LD_PRELOAD
    yield torch._C.__file__  # and its dependencies, whatever the wheel has renamed them to
