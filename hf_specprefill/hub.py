"""Stored files: text and tensors, format versions, finding a file in a folder or on the Hub, and uploads."""

from __future__ import annotations

import json
import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from huggingface_hub import HfApi, hf_hub_download
from huggingface_hub.errors import (
    EntryNotFoundError,
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
    LocalEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from safetensors import SafetensorError, safe_open

from .saving import StrPath, replacing

if TYPE_CHECKING:
    from torch import Tensor

LOG_IN = "log in with `hf auth login`"


def write_text(path: StrPath, text: str) -> None:
    """Write UTF-8 text atomically, with line endings as given."""
    with replacing(path) as temporary:
        temporary.write_bytes(text.encode())


def write_tensors(path: StrPath, header: Mapping[str, Any], tensors: dict[str, Tensor]) -> None:
    """Write a safetensors file atomically, with a JSON header in its metadata."""
    from safetensors.torch import save_file

    with replacing(path) as temporary:
        save_file(tensors, temporary, metadata={"hf_specprefill": json.dumps(header)})


def read_header(path: StrPath) -> Any:
    return read_tensors(path, skip=None)[0]


def read_tensors(path: StrPath, *, skip: Collection[str] | None = ()) -> tuple[Any, dict[str, Tensor]]:
    """The header that `write_tensors` stored (empty for others' files), and the tensors but for those in `skip`.

    With `skip=None`, no tensor is read.
    The tensors are read, not mapped: touching a mapped file that has since been overwritten kills the process.
    """
    try:
        with safe_open(path, "pt", backend="pread") as file:
            header = json.loads((file.metadata() or {}).get("hf_specprefill", "{}"))
            return header, {
                name: file.get_tensor(name) for name in file.offset_keys() if skip is not None and name not in skip
            }
    except (SafetensorError, ValueError, TypeError) as error:
        raise ValueError(f"{path} is truncated or damaged: {error}") from None


def check_format(header: Any, name: str, version: int, source: StrPath) -> None:
    """Refuse a header whose `format` is not `name`, or whose `format_version` is newer than `version`."""
    if not isinstance(header, Mapping) or header.get("format") != name:
        raise ValueError(f"{source} is not in the {name} format")
    found = header.get("format_version")
    if not isinstance(found, int) or not 1 <= found <= version:
        raise ValueError(
            f"{source} has format version {found!r}, but this release reads up to {version}: upgrade hf-specprefill"
        )


OPTIONS = {"cache_dir", "local_files_only", "revision", "subfolder", "token"}
"""What a user may pass on to `find_file`."""


def public_name(name: str) -> str:
    """A model's name for files that get published. A local path says nothing to others, so only its end is kept."""
    return os.path.basename(os.path.abspath(name)) if os.path.isabs(name) or os.path.exists(name) else name


def find_file(source: StrPath, filename: str, *, subfolder: str | None = None, **hub_options: Any) -> Path | None:
    """The local path of `filename` in a folder or Hub repository, or None if the source has no such file.

    `hub_options` (revision, token, local_files_only, cache_dir) go to `hf_hub_download`.
    """
    if Path(source).is_dir():
        path = Path(source, subfolder or "", filename)
        return path if path.is_file() else None
    try:
        return Path(hf_hub_download(os.fspath(source), filename, subfolder=subfolder, **hub_options))
    except (LocalEntryNotFoundError, HfHubHTTPError, HFValidationError) as error:
        if isinstance(error, EntryNotFoundError) and not isinstance(error, LocalEntryNotFoundError):
            return None
        if isinstance(error, RevisionNotFoundError):
            revision = hub_options.get("revision") or "main"
            raise FileNotFoundError(f"{source} has no branch, tag or commit named {revision}") from error
        problem = f"{source} is neither a folder nor a reachable Hub repository"
        advice = download_advice(error)
        raise FileNotFoundError(f"{problem}. {advice}" if advice else problem) from error


def download_advice(error: BaseException | None) -> str | None:
    """What to do if the Hub's refusal of a download is this error or among its causes."""
    while error is not None and not isinstance(error, HfHubHTTPError):
        error = error.__cause__
    if error is None:
        return None
    if isinstance(error, GatedRepoError):
        return f"It is gated: ask for access on its page on the Hub, then {LOG_IN} or set HF_TOKEN."
    if isinstance(error, RepositoryNotFoundError):  # the Hub does not tell strangers that a private repository exists
        return f"Check the name. If the repository is private, {LOG_IN} or set HF_TOKEN."
    if error.response.status_code in (401, 403):
        return f"The Hub refused the token: {LOG_IN} or set HF_TOKEN, with a token that may read this repository."
    return None


@contextmanager
def uploading(repo_id: str, *, private: bool | None = None, token: str | None = None) -> Iterator[tuple[HfApi, str]]:
    """Create a repository if needed, and yield a client and the repository's full name for the block to upload to."""
    api = HfApi(token=token)
    try:
        repo_id = api.create_repo(repo_id, private=private, exist_ok=True).repo_id
        # The Hub ignores `private` for a repository that exists.
        if private and not api.repo_info(repo_id).private:
            raise ValueError(
                f"{repo_id} exists and is public, so nothing was uploaded: "
                "make it private in its settings on the Hub, or choose another name"
            )
        yield api, repo_id
    except HfHubHTTPError as error:
        if error.response.status_code in (401, 403) or isinstance(error, RepositoryNotFoundError):
            advice = f"{LOG_IN} or set HF_TOKEN, with a token that may write there, and check the owner's name"
            error.args = (f"the Hub refused the upload to {repo_id}: {advice}\n{error}",)
        raise


def cache_folder() -> Path:
    """Where results that can be recomputed are kept: `HF_SPECPREFILL_CACHE`, or a folder in the Hugging Face cache."""
    from huggingface_hub.constants import HF_HOME

    return Path(os.environ.get("HF_SPECPREFILL_CACHE") or Path(HF_HOME, "hf_specprefill"))
