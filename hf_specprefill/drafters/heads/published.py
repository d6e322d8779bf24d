"""Converting the checkpoints that others publish: Snowflake's Arctic LSTM speculators, and the DLite authors'."""

from __future__ import annotations

import pickle
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ... import hub
from ...configs import DLiteConfig, OwlConfig
from ...textfiles import read_json
from .drafters import DLiteDrafter, HeadDrafter, OwlDrafter

_GATES = ("forget", "input", "output", "cell")


def load(source: hub.StrPath, **hub_options: Any) -> HeadDrafter | None:
    """The head in a folder or repository, or None if its config is in neither format."""
    path = hub.find_file(source, "config.json", **hub_options)
    config = _read_json(path) if path else {}
    if "dlite_config" in config:
        convert = _dlite
    elif config.get("model_type") == "mlp_speculator":
        convert = _arctic
    else:
        return None
    try:
        return convert(config, lambda: _read_weights(source, hub_options))
    except KeyError as error:
        raise ValueError(f"{source} cannot be loaded: {error} is missing") from None
    except (ValueError, TypeError, AttributeError, RuntimeError) as error:
        raise ValueError(f"{source} cannot be loaded: {error}") from None


def _arctic(config: dict[str, Any], read: Any) -> HeadDrafter:
    if config.get("method") != "sum_lstm":
        raise ValueError(f"of Arctic's methods only sum_lstm is supported, not {config.get('method')}")
    widths = {str(config[name]) for name in ("inner_dim", "proj_dim", "emb_dim")}
    if len(widths) > 1 or not (width := widths.pop()).isdecimal():
        raise ValueError("inner_dim, proj_dim and emb_dim must be one and the same number")
    own = OwlConfig(
        borrow=False,
        spec_rank=0,
        width=int(width),
        base_model_name_or_path=config.get("base_model_name_or_path") or "",
        target_hidden_size=config["input_hidden_dim"],
        **{name: config[name] for name in ("vocab_size", "n_predict", "scale_input", "tie_lstm_embs")},
    )
    found = {name.removeprefix("speculator."): tensor for name, tensor in read().items()}
    embeddings = [found[f"{gate}_emb.0.weight"] for gate in (_GATES[:1] if own.tie_lstm_embs else _GATES)]
    tensors = {
        "embedding.weight": embeddings[0] if own.tie_lstm_embs else torch.cat(embeddings, 1),
        "head.weight": found["head.0.weight"],
        **{f"{n}_ln.{part}": found[f"{n}_ln.0.{part}"] for n in ("cell", "state") for part in ("weight", "bias")},
    }
    for step in (0, 1):
        name = f"projs.{step}.weight"
        tensors[name] = found[name] if name in found else torch.cat([found[f"{g}_proj.{step}.weight"] for g in _GATES])
    return OwlDrafter.from_tensors(own, tensors)


def _dlite(config: dict[str, Any], read: Any) -> HeadDrafter:
    dlite, rope = config["dlite_config"], config.get("rope_parameters") or config.get("rope_scaling") or {}
    version = dlite.get("architecture_version", "dlite_v2")
    for name, found, supported in [
        ("architecture_version", version, ("dlite_v1", "dlite_v2")),
        ("model_role", str(dlite["model_role"]).lower(), ("student",)),
        ("sequential_head", str(dlite["sequential_head"]).lower(), ("rnn",)),
        ("hidden_act", config.get("hidden_act", "silu"), ("silu",)),
        ("rope_type", rope.get("rope_type", rope.get("type", "default")), ("default",)),
    ]:
        if found not in supported:
            raise ValueError(f"its {name} is {found}, and only {' or '.join(supported)} is supported")
    shared = "block_size intermediate_size num_attention_heads num_hidden_layers num_target_layers vocab_size"
    own = DLiteConfig(
        borrow=False,
        width=config["hidden_size"],
        target_hidden_size=config["hidden_size"],
        base_model_name_or_path=f"a model of {config['num_target_layers']} layers of width {config['hidden_size']}",
        num_key_value_heads=config.get("num_key_value_heads") or config["num_attention_heads"],
        head_dim=config.get("head_dim", 128),
        attention_bias=config.get("attention_bias", False),
        rms_norm_eps=config.get("rms_norm_eps", 1e-6),
        rope_base=rope.get("rope_theta") or config.get("rope_theta", 10_000.0),
        first_position=int(version == "dlite_v2"),
        **{name: config[name] for name in shared.split()},
        **{name: dlite[name] for name in ("mask_token_id", "sequential_rank", "target_layer_ids")},
    )
    return DLiteDrafter.from_tensors(own, read())


def _read_json(path: Path) -> dict[str, Any]:
    if not isinstance(value := read_json(path), dict):
        raise ValueError(f"{path} does not hold a JSON object")
    return value


def _read_weights(source: hub.StrPath, hub_options: dict[str, Any]) -> dict[str, Tensor]:
    def find(name: str) -> Path | None:
        try:
            return hub.find_file(source, name, **hub_options)
        except FileNotFoundError:  # offline, a file that the repository lacks looks like one that is not cached
            return None

    for name in ("model.safetensors", "pytorch_model.bin"):
        if path := find(name):
            return _read_file(path)
        if index := find(f"{name}.index.json"):
            tensors = {}
            for part in sorted(set(_read_json(index)["weight_map"].values())):
                if Path(part).name != part or (path := find(part)) is None:
                    raise ValueError(f"its part {part} is missing")
                tensors.update(_read_file(path))
            return tensors
    raise ValueError("it holds neither model.safetensors nor pytorch_model.bin")


def _read_file(path: Path) -> dict[str, Tensor]:
    if path.suffix == ".safetensors":
        return hub.read_tensors(path)[1]
    try:
        return torch.load(path, map_location="cpu", weights_only=True, mmap=False)
    except (pickle.UnpicklingError, EOFError, RuntimeError, OSError):
        raise ValueError(f"{path.name} is damaged, or holds more than tensors") from None
