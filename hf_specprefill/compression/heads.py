"""The file that names a model's evaluator heads, and where such files are looked for."""

from __future__ import annotations

import contextlib
import hashlib
import json
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from .. import hub
from ..textfiles import read_json

if TYPE_CHECKING:
    from transformers import PreTrainedModel

Head = tuple[int, int]  # layer and query head, from zero

FILENAME = "evaluator_heads.json"
_FORMAT, _VERSION = "hf-specprefill-heads", 1
_SHIPPED = Path(__file__).with_name("shipped_heads")


@dataclass(frozen=True, kw_only=True)
class HeadSet:
    """The heads of `model`, which has `layers` layers of `heads` query heads.

    `ehpc` are the best of one layer, used with `observation` rows and a `pooling` kernel. `method="auto"` reads the
    `auto` heads, which come from any layer, or the `ehpc` heads if there are none.
    """

    model: str
    layers: int
    heads: int
    ehpc: list[Head]
    observation: int = 16
    pooling: int = 32
    auto: list[Head] = field(default_factory=list)
    source: str = "needle pilot"

    def __post_init__(self) -> None:
        if not all(
            type(size) is int and size > 0 for size in (self.layers, self.heads, self.observation, self.pooling)
        ):
            raise ValueError("layers, heads, observation and pooling must be whole numbers of at least 1")
        if not self.ehpc:
            raise ValueError("it names no ehpc heads")
        for layer, head in (*self.ehpc, *self.auto):
            if not (type(layer) is type(head) is int and 0 <= layer < self.layers and 0 <= head < self.heads):
                raise ValueError(f"head {head!r} of layer {layer!r} is not among {self.layers} layers of {self.heads}")

    @classmethod
    def load(cls, source: hub.StrPath) -> HeadSet:
        """Read a JSON file, or the `evaluator_heads.json` of a folder or Hub repository."""
        is_file = Path(source).is_file() or str(source).endswith(".json")
        path = Path(source) if is_file else hub.find_file(source, FILENAME)
        if path is None:
            raise FileNotFoundError(f"{source} has no {FILENAME}: make one with `hf-specprefill find-heads`")
        data = read_json(path)
        hub.check_format(data, _FORMAT, _VERSION, path)
        try:
            fields = {name: value for name, value in data.items() if name in cls.__dataclass_fields__}
            for name in ("ehpc", "auto"):
                fields[name] = [tuple(head) for head in fields.get(name, ())]
            return cls(**fields)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{path} is a damaged heads file: {error}") from None

    def to_json(self) -> str:
        fields = {"format": _FORMAT, "format_version": _VERSION, **asdict(self)}
        return (
            "{\n" + ",\n".join(f"  {json.dumps(name)}: {json.dumps(value)}" for name, value in fields.items()) + "\n}\n"
        )

    def save(self, path: hub.StrPath) -> Path:
        """Write to `path` if it ends in .json, and otherwise into that folder."""
        target = Path(path) if str(path).endswith(".json") else Path(path, FILENAME)
        hub.write_text(target, self.to_json())
        return target

    def push_to_hub(self, repo_id: str, *, private: bool | None = None) -> None:
        with hub.uploading(repo_id, private=private) as (api, full_name):
            api.upload_file(path_or_fileobj=self.to_json().encode(), path_in_repo=FILENAME, repo_id=full_name)

    def check_fits(self, model: PreTrainedModel) -> None:
        layers, heads = shape_of(model)
        if (layers, heads) != (self.layers, self.heads):
            raise ValueError(
                f"these heads are for {self.model or 'a model'} ({self.layers} layers of {self.heads} heads), "
                f"but the scorer has {layers} layers of {heads}"
            )


def shape_of(model: PreTrainedModel) -> tuple[int, int]:
    config = model.config.get_text_config()
    if not getattr(config, "num_attention_heads", None):
        raise ValueError(f"{type(model).__name__} cannot be a scorer: it has no attention heads")
    return config.num_hidden_layers, config.num_attention_heads


def by_layer(heads: Iterable[Head]) -> dict[int, list[int]]:
    grouped: dict[int, list[int]] = {}
    for layer, head in sorted(set(heads)):
        grouped.setdefault(layer, []).append(head)
    return grouped


def heads_for(model: PreTrainedModel, run_pilot: Callable[[], HeadSet]) -> HeadSet:
    """The heads in the model's own folder, those shipped for its name, or those of a pilot that runs once."""
    name = str(model.name_or_path)
    if name and Path(name, FILENAME).is_file():
        found = HeadSet.load(name)
        found.check_fits(model)
        return found
    for path in _SHIPPED.glob("*.json"):
        if Path(name).name.lower().removeprefix("meta-") == path.stem:
            found = HeadSet.load(path)
            if (found.layers, found.heads) == shape_of(model):
                return found
    cached = hub.cache_folder() / "heads" / f"{_fingerprint(model)}.json"
    with contextlib.suppress(OSError, ValueError):
        return HeadSet.load(cached)
    found = run_pilot()
    with contextlib.suppress(OSError):  # a read-only cache only means that the pilot runs again
        found.save(cached)
    return found


def _fingerprint(model: PreTrainedModel) -> str:
    """A digest of the name and a sample of every weight, since one name or folder can hold different weights."""
    digest = hashlib.sha256(f"{model.name_or_path} {model.config.model_type} {shape_of(model)}".encode())
    for parameter in model.parameters():
        if parameter.device.type != "meta":
            digest.update(parameter.detach().flatten()[:16].float().bfloat16().float().cpu().numpy().tobytes())
    return digest.hexdigest()[:32]
