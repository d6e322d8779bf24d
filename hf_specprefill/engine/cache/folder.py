"""Prefixes in a folder, where they outlive the process.

A text is stored as a chain of files. Each is named after all tokens before it and all up to its end, so texts that
start alike share files, and any number of processes can write without a lock. A file proves by a checksum that it is
whole and has its own name. One that does not is a miss.
"""

from __future__ import annotations

import hashlib
import json
import logging
import os
import re
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.torch import save
from torch import Tensor

from ... import hub
from ...kernels.digest import digest
from .pieces import Piece, as_branch, as_piece, as_snapshots, snapshot_piece
from .state import SequenceState, common_length
from .windows import BLOCK

logger = logging.getLogger(__name__)

FORMAT, VERSION = "hf_specprefill.prefix", 1
MAX_BYTES = 16 << 30

_SHARE = 0.25  # of the space that would be free without the files
_MAX_SIBLINGS = 16  # the latest files that are compared with the block in which a prompt begins to differ
_N_SNAPSHOTS = 2  # that are loaded with a prefix
_OURS = re.compile(r"[0-9a-f]{32}-[0-9a-f]{32}\.\d+\.(keys|snapshot)(\.\w+\.tmp)?")


class PrefixFolder:
    """Texts of another `scope`, such as another API key, are never found."""

    def __init__(self, path: hub.StrPath, scope: str = "") -> None:
        self.path, self._scope, self._has_warned = Path(path).absolute(), scope, False
        try:
            self.path.mkdir(0o700, parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.path).close()
        except OSError as error:
            raise OSError(f"cannot keep prefixes in {path}: {error.strerror}") from None

    def chain(self, setting: Any) -> Chain:
        """The files of one text. `setting` is JSON of all that decides a state besides its tokens."""
        return Chain(self, hashlib.sha256(json.dumps([FORMAT, VERSION, self._scope, setting]).encode()).digest())

    def files(self) -> dict[str, os.stat_result]:
        """Those of every model, and those that a killed process has left half written, but no others."""
        found = {}
        with suppress(OSError), os.scandir(self.path) as entries:
            for entry in entries:
                with suppress(OSError):  # another process may have removed it
                    if _OURS.fullmatch(entry.name) and entry.is_file(follow_symlinks=False):
                        found[entry.name] = entry.stat()
        return found

    def limit(self, n_used: int = 0) -> int:
        with suppress(OSError):
            return min(MAX_BYTES, int(_SHARE * (shutil.disk_usage(self.path).free + n_used)))
        return 0

    def shrink(self, limit: int | None = None) -> None:
        """Remove what was used longest ago."""
        files = self.files()
        n_used = sum(file.st_size for file in files.values())
        excess = n_used - (self.limit(n_used) if limit is None else limit)
        for name in sorted(files, key=lambda name: files[name].st_mtime_ns):
            if excess > 0 or limit == 0:
                excess -= files[name].st_size
                self.remove(name)

    def remove(self, name: str) -> None:
        with suppress(OSError):
            (self.path / name).unlink()

    def write(self, name: str, piece: Piece) -> None:
        """The checksum finds a file that a crash has left incomplete, so nothing waits for the disk."""
        header = {"format": FORMAT, "format_version": VERSION, **piece.header}
        metadata = {"hf_specprefill": json.dumps(header | {"checksum": _checksum(name, header, piece.tensors)})}
        temporary = ""
        try:
            self.path.mkdir(0o700, parents=True, exist_ok=True)
            descriptor, temporary = tempfile.mkstemp(".tmp", f"{name}.", self.path)  # which only its owner can read
            with open(descriptor, "wb") as file:
                file.write(save(piece.tensors, metadata))
            os.replace(temporary, self.path / name)
        except OSError as error:
            if temporary:
                self.remove(Path(temporary).name)
            if not self._has_warned:
                self._has_warned = True
                logger.warning("A prefix could not be written to %s: %s", self.path, error.strerror)

    def read(self, name: str) -> Piece | None:
        with suppress(OSError, ValueError, TypeError, LookupError, AttributeError, RuntimeError):
            if not hasattr(os, "getuid") or (self.path / name).lstat().st_uid == os.getuid():
                header, tensors = hub.read_tensors(self.path / name)
                if header.pop("checksum") == _checksum(name, header, tensors):
                    return Piece(header, tensors)
        self.remove(name)  # so that it is written again
        return None


def _checksum(name: str, header: dict[str, Any], tensors: dict[str, Tensor]) -> str:
    shapes = {key: tensors[key].shape for key in sorted(tensors)}
    return digest([tensors[key].flatten() for key in shapes], [name, json.dumps([header, shapes])]).hex()


class Chain:
    """Loads and saves one sequence, which may grow or go back between saves."""

    def __init__(self, folder: PrefixFolder, root: bytes) -> None:
        self._folder = folder
        self._names = [root]  # of the text up to each boundary between blocks
        self._text = np.empty(0, np.int64)  # that those names and `_n_saved` are of
        self._known = folder.files()
        self._room = folder.limit(sum(file.st_size for file in self._known.values()))
        self._used: dict[str, int] = {}  # this text's files, and where each ends
        self._n_saved = 0  # tokens

    def _name(self, token_keys: np.ndarray, stop: int, kind: str) -> str:
        """The file for the tokens from the last boundary before `stop`, or for a snapshot at `stop`."""
        block = (stop - 1) // BLOCK
        while (known := len(self._names) - 1) < block:
            self._names.append(_hash(self._names[-1], token_keys[known * BLOCK : (known + 1) * BLOCK]))
        own = _hash(self._names[block], token_keys[block * BLOCK : stop])
        return f"{self._names[block].hex()[:32]}-{own.hex()[:32]}.{stop}.{kind}"

    def _follow(self, token_keys: np.ndarray) -> None:
        """Forget the blocks that this text does not share with the last one. A draft model rewrites its text."""
        n_blocks, self._text = common_length(self._text, token_keys) // BLOCK, token_keys
        self._names, self._n_saved = self._names[: n_blocks + 1], min(self._n_saved, n_blocks * BLOCK)

    def load(self, state: SequenceState, token_keys: np.ndarray) -> None:
        """Extend a state at rest by as many of these tokens as are stored."""
        self._follow(token_keys)
        stop = state.length // BLOCK * BLOCK
        while stop + BLOCK <= len(token_keys) and self._name(token_keys, stop + BLOCK, "keys") in self._known:
            stop += BLOCK
        expired = replace(state.windows, prompt_length=stop).expired(stop)
        for piece in self._pieces(token_keys, state.length, stop):
            branch = as_branch(piece, token_keys, state.windows, expired)
            if (length := common_length(branch.token_keys, token_keys)) > state.length:
                state.append(branch, length)
        lengths = {_end(name) for name in self._known if name.endswith(".snapshot")}
        names = [self._name(token_keys, n, "snapshot") for n in sorted(lengths) if 0 < n <= state.length]
        for name in [name for name in names if name in self._known][-_N_SNAPSHOTS:]:
            if state.recurrent and _end(name) not in state.recurrent.snapshots and (snapshot := self._read(name)):
                state.recurrent.add_snapshots(as_snapshots(snapshot))

    def _pieces(self, token_keys: np.ndarray, n_held: int, stop: int) -> Iterator[Piece]:
        """The whole blocks up to `stop`, and then the one that agrees furthest with the rest, if they add anything."""
        for end in range(n_held // BLOCK * BLOCK + BLOCK, stop + 1, BLOCK):
            if (piece := self._read(self._name(token_keys, end, "keys"))) is None:
                return
            yield piece
        parent = self._name(token_keys, stop + 1, "keys").partition("-")[0]
        times = {name: file.st_mtime_ns for name, file in self._known.items() if name.startswith(parent)}
        matches = {}
        for name in sorted((name for name in times if name.endswith(".keys")), key=times.__getitem__)[-_MAX_SIBLINGS:]:
            with suppress(OSError, ValueError, LookupError, TypeError, OverflowError):
                held = hub.read_header(self._folder.path / name)["token_keys"]
                matches[name] = common_length(np.array(held, np.int64), token_keys[stop:])
        adds_tokens = stop + max(matches.values(), default=0) > max(stop, n_held)
        if adds_tokens and (piece := self._read(max(matches, key=matches.__getitem__))):
            yield piece

    def _read(self, name: str) -> Piece | None:
        if (piece := self._folder.read(name)) is None:
            self._known.pop(name, None)
        return piece

    def save(self, state: SequenceState, *, is_last: bool) -> None:
        """Write the whole blocks that are new. The last save adds the rest and the snapshots, and makes room."""
        self._follow(token_keys := state.token_keys)
        length = min(state.length, self._room // state.token_bytes)
        stops, self._n_saved = range(self._n_saved + BLOCK, length + 1, BLOCK), length // BLOCK * BLOCK
        for stop in [*stops, length] if is_last and length > BLOCK and length % BLOCK else stops:
            if self._is_new(name := self._name(token_keys, stop, "keys"), stop):
                self._folder.write(name, as_piece(state, (stop - 1) // BLOCK * BLOCK, stop))
        if not is_last or not self._used:
            return
        for stop, tensors in state.recurrent.snapshots_between(0, length).items() if state.recurrent else ():
            if self._is_new(name := self._name(token_keys, stop, "snapshot"), stop):
                self._folder.write(name, snapshot_piece(stop, tensors))
        now = time.time_ns()
        for name, stop in self._used.items():  # a text's end counts as older than its start, and so goes first
            with suppress(OSError):
                os.utime(self._folder.path / name, ns=(now, now - 1000 * stop))
        self._folder.shrink()

    def _is_new(self, name: str, stop: int) -> bool:
        self._used[name] = stop
        return name not in self._known

    def forget(self, token_keys: np.ndarray) -> None:
        """Remove a text that has turned out to be stale, and all that goes on from any of its blocks."""
        self._follow(token_keys)
        self._name(token_keys, len(token_keys) // BLOCK * BLOCK + 1, "keys")
        self._n_saved = 0
        parents = {name.hex()[:32] for name in self._names}
        for name in [name for name in self._known if name[:32] in parents]:
            self._folder.remove(name)
            del self._known[name]


def _end(name: str) -> int:
    return int(name.split(".")[1])


def _hash(parent: bytes, token_keys: np.ndarray) -> bytes:
    return hashlib.sha256(parent + token_keys.astype("<i8").tobytes()).digest()
