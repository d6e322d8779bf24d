"""Saving a file so that nothing is lost: not its old content, its permissions, its links or another writer's work."""

from __future__ import annotations

import errno
import os
import shutil
import stat
import sys
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout
from safetensors import SafetensorError

StrPath = str | os.PathLike[str]

_SCRATCH = ".hf_specprefill-{}.tmp"
_NO_LOCKS = (OSError, NotImplementedError)  # of a file system without locks, and of a folder that cannot be written


@contextmanager
def replacing(path: StrPath) -> Iterator[Path]:
    """Yield a private temporary path, whose content goes to `path` only if the block ends without an error."""
    if is_stream(path):
        with tempfile.TemporaryDirectory() as folder:
            yield (temporary := Path(folder, Path(path).name))
            _send(temporary, Path(path))
        return
    target = Path(os.path.realpath(path))
    target.parent.mkdir(parents=True, exist_ok=True)
    _remove_abandoned_saves(target.parent)
    try:
        with _scratch_folder(target.parent) as scratch:
            temporary = scratch / Path(path).name
            temporary.touch()
            usual = temporary.stat().st_mode
            yield temporary
            with temporary.open("rb+") as written:
                os.fsync(written.fileno())
            if not target.exists():
                temporary.chmod(usual)  # safetensors leaves a file that only its owner can read
                temporary.replace(target)
            elif not _take_over(temporary, target):
                _overwrite(temporary, target)
    except (OSError, SafetensorError) as error:
        if isinstance(error, OSError) and error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise OSError(f"could not write {path}, which is as it was: {error}") from None


@contextmanager
def exclusively(path: StrPath | None) -> Iterator[None]:
    """Be the only writer of a file or folder that is read and then written again. A second one is refused."""
    if path is None:
        yield
        return
    if is_stream(path):
        raise ValueError(f"{path} is a pipe or a device, but it has to be read again: name a file")
    target = Path(os.path.realpath(path))
    # A save replaces the file, so the lock lies beside it.
    lock = FileLock(target.parent / f".{target.name}.lock")
    with ExitStack() as stack:
        try:
            lock.acquire(timeout=0)
            stack.callback(_remove_lock, lock)
            if sys.platform != "win32" and target.is_file() and target.stat().st_nlink > 1:
                import fcntl  # such a file is not replaced, and its other names have other neighbours

                fcntl.flock(stack.enter_context(target.open("rb")), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (Timeout, BlockingIOError):
            raise OSError(f"{path} is in use by another run: let that one end first, or choose another name") from None
        except _NO_LOCKS:
            pass
        yield


def is_stream(path: StrPath) -> bool:
    """Whether a path names a pipe, a device or an open descriptor, none of which can be replaced."""
    try:
        mode = os.stat(path).st_mode
    except (FileNotFoundError, NotADirectoryError):
        return False
    return not (stat.S_ISREG(mode) or stat.S_ISDIR(mode)) or _descriptor(Path(path)) is not None


def _descriptor(path: Path) -> int | None:
    """The number behind a name such as /dev/stdout. It may lead to a file that the shell is appending to."""
    if path.name.isdecimal() and os.path.realpath(path.parent) == os.path.realpath("/dev/fd"):
        return int(path.name)
    return _descriptor(path.parent / path.readlink()) if path.is_symlink() else None


def _send(temporary: Path, stream: Path) -> None:
    number = _descriptor(stream)
    sys.stdout.flush()
    with temporary.open("rb") as source, open(stream if number is None else os.dup(number), "wb") as destination:
        shutil.copyfileobj(source, destination)


def _take_over(temporary: Path, target: Path) -> bool:
    """Rename a file over `target`, with its owner and permissions. False if those or a hard link would be lost."""
    old = target.stat()
    if old.st_nlink > 1 and target.is_file():
        return False
    try:
        if sys.platform != "win32" and (old.st_uid, old.st_gid) != ((new := temporary.stat()).st_uid, new.st_gid):
            os.chown(temporary, old.st_uid, old.st_gid)
        if sys.platform == "linux":
            with suppress(OSError):  # an access list that came from the folder, if there is one
                os.removexattr(temporary, "system.posix_acl_access")
        shutil.copystat(target, temporary)  # with the access list
        with suppress(OSError):
            os.utime(temporary)
        temporary.replace(target)
    except OSError as error:
        if error.errno not in (errno.EPERM, errno.EINVAL, errno.EBUSY):  # another's file, or one that is mounted
            raise
        return False
    return True


def _overwrite(temporary: Path, target: Path) -> None:
    """Copy into the file itself. That cannot be atomic, so the whole new content lies beside it meanwhile."""
    spare = target.with_name(f"{target.name}.{uuid.uuid4().hex[:8]}.new")
    with target.open("rb+") as file:
        temporary.chmod(0o600)
        temporary.replace(spare)
        try:
            with spare.open("rb") as source:
                shutil.copyfileobj(source, file)
            file.truncate()
            os.fsync(file.fileno())
        except OSError as error:
            raise OSError(f"could not finish writing {target}, whose new content is in {spare}: {error}") from None
    spare.unlink()


@contextmanager
def _scratch_folder(parent: Path) -> Iterator[Path]:
    """A private folder for one save, since safetensors puts a temporary file of its own beside the one it writes.

    A lock is held for as long as the folder exists. The system releases the locks of a process that is killed, so a
    folder whose lock is free has been abandoned.
    """
    scratch = parent / _SCRATCH.format(uuid.uuid4().hex)
    lock = FileLock(scratch.with_suffix(".lock"))
    try:
        with suppress(*_NO_LOCKS):  # in which case no other save gets it either
            lock.acquire()
        scratch.mkdir(0o700)
        yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
        _remove_lock(lock)


def _remove_abandoned_saves(parent: Path) -> None:
    for scratch in parent.glob(_SCRATCH.format("*")):
        lock = FileLock(scratch.with_suffix(".lock"))
        with suppress(*_NO_LOCKS):  # the timeout of a lock that is held is an OSError
            lock.acquire(timeout=0)
            shutil.rmtree(scratch, ignore_errors=True)
            _remove_lock(lock)


def _remove_lock(lock: BaseFileLock) -> None:
    """The file goes first, or else it might by then be the next holder's. On Windows, releasing removes it."""
    with suppress(OSError):
        os.unlink(lock.lock_file)
    lock.release()
