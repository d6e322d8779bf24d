"""Finding a GGUF model by its name: a path, a file in a repository, or `org/repo:Q4_K_M`."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, constants

from .. import hub
from .gguf_files import TAGGED_NAME, part_names

_NO_MODEL = re.compile(r"mmproj|imatrix|^mtp-", re.IGNORECASE)  # image encoders, statistics, and heads alone


def find_gguf(source: hub.StrPath, filename: str | None = None, **hub_options: Any) -> Path:
    """The local path of a model's file. All parts of a split model are downloaded."""
    if filename is None:
        if Path(source).is_file():
            return Path(source)
        if not (tagged := TAGGED_NAME.fullmatch(os.fspath(source))):
            raise FileNotFoundError(
                f"{source} is not a file; for a folder or a Hub repository, pass gguf_file= or write org/repo:Q4_K_M"
            )
        source, tag = tagged[1], tagged[2]
        filename = tag if tag.endswith(".gguf") else _choose(source, tag, _list_files(source, **hub_options))
    if (path := hub.find_file(source, filename, **hub_options)) is None:
        raise FileNotFoundError(f"{source} holds no {filename}")
    for name in part_names(filename):
        if name != filename:  # `open_gguf` reports a missing one
            hub.find_file(source, name, **hub_options)
    return path


def _choose(repository: str, tag: str, files: list[str]) -> str:
    """The file whose name ends in the tag. `Q4_K_XL` finds `UD-Q4_K_XL` too, unless a shorter name ends in it."""
    models = {
        re.sub(r"(-\d{5}-of-\d{5})?\.gguf$", "", name): part_names(name)[0]
        for name in sorted(files)
        if name.endswith(".gguf") and not _NO_MODEL.search(name.rpartition("/")[2])
    }
    found = [stem for stem in models if re.search(rf"(^|[-./_]){re.escape(tag)}$", stem, re.IGNORECASE)]
    if not found:
        others = ", ".join(sorted({re.split(r"[-./]", stem)[-1] for stem in models})) or "no GGUF model"
        raise FileNotFoundError(f"{repository} has no {tag} file. It has {others}")
    if len({re.sub(r"-UD(?=-)", "", stem) for stem in found}) > 1:
        names = ", ".join(models[stem] for stem in found)
        raise ValueError(f"{repository} has several {tag} files, so name one of them after the colon: {names}")
    return models[min(found, key=len)]


def _list_files(repository: str, *, subfolder: str | None = None, **options: Any) -> list[str]:
    """The files of a folder or a Hub repository. Without the Hub, they are those that its cache holds."""
    folder, revision = Path(repository), options.get("revision") or "main"
    if not folder.is_dir():
        problem: Exception | None = None
        if not options.get("local_files_only"):
            try:
                files = HfApi(token=options.get("token")).list_repo_files(repository, revision=revision)
                prefix = f"{subfolder.strip('/')}/" if subfolder else ""
                return [name.removeprefix(prefix) for name in files if name.startswith(prefix)]
            except Exception as error:  # the client's releases use different HTTP libraries
                problem = error
        cached = Path(options.get("cache_dir") or constants.HF_HUB_CACHE, f"models--{repository.replace('/', '--')}")
        reference = cached / "refs" / revision
        folder = cached / "snapshots" / (reference.read_text() if reference.is_file() else revision)
        if not folder.is_dir():
            message = f"{repository} is neither a folder nor a reachable Hub repository"
            advice = hub.download_advice(problem)
            raise FileNotFoundError(f"{message}. {advice}" if advice else message) from problem
    folder /= subfolder or ""
    return [path.relative_to(folder).as_posix() for path in folder.rglob("*.gguf")]
