"""Saving and loading drafters.

A drafter is one safetensors file whose header holds its config, so a save replaces everything at once or nothing.
`config.json` beside it is a copy of that config for people and for the Hub.
"""

from __future__ import annotations

import json
import os
import tempfile
import zlib
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch

from .. import hub
from . import converters
from .base import LOCK, Drafter
from .costs import CostCurve
from .ranker import DraftRanker

FILENAME = "drafter.safetensors"
FORMAT, VERSION = "hf_specprefill.drafter", 3

Arrays = dict[str, np.ndarray]
D = TypeVar("D", bound="StoredDrafter")


class StoredDrafter(Drafter):
    """A drafter that can be saved with all that it has learned. Subclasses name a `drafter_type`."""

    _types: ClassVar[dict[str, type[StoredDrafter]]] = {}

    def __init_subclass__(cls) -> None:
        if "drafter_type" in vars(cls):
            cls._types[cls.drafter_type] = cls

    def state(self) -> tuple[dict[str, Any], Arrays]:
        """JSON settings and arrays from which `from_state` rebuilds this drafter."""
        raise NotImplementedError

    @classmethod
    def from_state(cls: type[D], config: dict[str, Any], arrays: Arrays) -> D:
        raise NotImplementedError

    @classmethod
    def from_typed_state(cls, config: dict[str, Any], arrays: Arrays) -> StoredDrafter:
        if config["drafter_type"] not in cls._types:
            raise ValueError(f"the drafter type {config['drafter_type']!r} is unknown to this release")
        return cls._types[config["drafter_type"]].from_state(config, arrays)

    def save_pretrained(self, folder: hub.StrPath) -> None:
        """Save to a folder. A drafter's memory holds earlier outputs: call `reset()` first to leave them out."""
        check_destination(folder)
        with LOCK:
            settings, arrays = self.state()
            learned = {
                "mixtures": {mode: ranker.state() for mode, ranker in self.rankers.items()},
                "costs": {key: curve.state() for key, curve in self.costs.items()},
            }
        config = {"format": FORMAT, "format_version": VERSION, "drafter_type": self.drafter_type, **settings}
        tensors = {name: torch.from_numpy(np.require(array, requirements=["C", "W"])) for name, array in arrays.items()}
        hub.write_tensors(Path(folder, FILENAME), {"config": config, **learned, "crc32": _checksum(arrays)}, tensors)
        hub.write_text(Path(folder, "config.json"), json.dumps(config, indent=2) + "\n")

    @classmethod
    def from_pretrained(cls: type[D], source: hub.StrPath, **hub_options: Any) -> D:
        """Load from a folder or a Hub repository (`revision`, `subfolder`, `token`, `local_files_only`)."""
        try:
            path = hub.find_file(source, FILENAME, **hub_options)
        except FileNotFoundError:  # offline, where others' formats may still be cached
            path = None
        drafter = converters.load(source, **hub_options) if path is None else cls._load(path)
        if drafter is None:
            raise FileNotFoundError(f"{source} holds no {FILENAME}")
        drafter = cls.adopt(drafter)
        if not isinstance(drafter, cls):
            raise ValueError(f"{source} holds a {type(drafter).__name__}, not a {cls.__name__}")
        return drafter

    @classmethod
    def adopt(cls, drafter: Any) -> Any:
        """What `from_pretrained` of this class makes of a drafter that it has loaded."""
        return drafter

    @classmethod
    def _load(cls, path: Path) -> StoredDrafter:
        header, tensors = hub.read_tensors(path)
        hub.check_format(header.get("config") if isinstance(header, dict) else None, FORMAT, VERSION, path)
        try:
            arrays = {name: tensors.pop(name).numpy() for name in list(tensors)}  # a drafter may free them early
            drafter = cls.from_typed_state(header["config"], arrays)
            drafter.rankers.update({mode: DraftRanker(state) for mode, state in header["mixtures"].items()})
            drafter.costs.update({key: CostCurve.from_state(state) for key, state in header["costs"].items()})
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise ValueError(f"{path} cannot be loaded: {error!r}") from None
        if "crc32" in header and header["crc32"] != _checksum(arrays):
            raise ValueError(f"{path} is damaged: its arrays do not match their checksum")
        return drafter

    def push_to_hub(self, repo_id: str, *, private: bool | None = None, token: str | None = None) -> str:
        """Upload what `save_pretrained` writes, creating the repository if needed. Returns the commit's address."""
        with tempfile.TemporaryDirectory() as folder:
            self.save_pretrained(folder)
            return upload_drafter(folder, repo_id, private=private, token=token)


def _checksum(arrays: Arrays) -> int:
    """The CRC-32 of the arrays' bytes, in the order of their names."""
    checksum = 0
    for name in sorted(arrays):
        checksum = zlib.crc32(np.ascontiguousarray(arrays[name]).data, checksum)
    return checksum


def upload_drafter(folder: hub.StrPath, repo_id: str, *, private: bool | None = None, token: str | None = None) -> str:
    """Upload a saved drafter's own files, and nothing else that lies in its folder."""
    if not Path(folder, FILENAME).is_file():
        raise ValueError(f"{folder} holds no {FILENAME}")
    files = [FILENAME, "config.json", "README.md", "NOTICE.md"]
    with hub.uploading(repo_id, private=private, token=token) as (api, full_name):
        return api.upload_folder(repo_id=full_name, folder_path=os.fspath(folder), allow_patterns=files).commit_url


def check_destination(folder: hub.StrPath) -> None:
    """Refuse a folder whose `config.json` is not a drafter's, such as a model's own."""
    config = Path(folder, "config.json")
    if Path(folder).is_file() or (config.exists() and FORMAT.encode() not in config.read_bytes()):
        raise ValueError(f"{folder} holds something else: save the drafter in a folder of its own")
