"""Writing an OWL head as an Arctic LSTM speculator, the format that Snowflake's ArcticInference serves on vLLM."""

from __future__ import annotations

import json
import os
import shlex
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

from ... import hub, saving
from ...configs import OwlConfig
from ..base import Drafter
from ..hybrid import HybridDrafter
from ..stored import StoredDrafter
from .drafters import HeadDrafter, OwlDrafter
from .published import GATES

_MARK = {"exported_by": "hf-specprefill"}


def export_arctic(
    head: Drafter | hub.StrPath, folder: hub.StrPath, *, architectures: Sequence[str] | None = None
) -> Path:
    """Write an OWL head with tables of its own to `folder` as an Arctic LSTM speculator, and return the folder.

    `head` is a drafter, or a folder or Hub repository that holds one. The [SPEC] token and the other drafters of a
    hybrid have no place in the format, and are left out with a warning. `architectures` names the model classes that
    vLLM may serve the head with, by default those of the family that it was trained for.
    """
    folder = Path(folder)
    _check_destination(folder)
    if not isinstance(head, Drafter | str | os.PathLike):
        raise ValueError(f"head must be a drafter, a folder or a Hub name, not {type(head).__name__}")
    drafter = head if isinstance(head, Drafter) else StoredDrafter.from_pretrained(head)
    owl = _exportable_head(drafter)
    config = _arctic_config(owl.head.config, architectures)
    tensors = _arctic_tensors(owl)
    config["torch_dtype"] = str(tensors["head.0.weight"].dtype).removeprefix("torch.")
    # Both files are complete before either takes its place, so a full disk leaves an earlier export as it was.
    with saving.replacing(folder / "model.safetensors") as weights_path:
        save_file(tensors, weights_path, metadata={"format": "pt"})
        hub.write_text(folder / "config.json", json.dumps(config, indent=2) + "\n")
    if owl is not drafter:
        warnings.warn(f"Only the OWL head of this {type(drafter).__name__} is exported.", stacklevel=2)
    if owl.head.spec_token is not None:
        warnings.warn("The [SPEC] token is left out, since Arctic has none. The head drafts without it.", stacklevel=2)
    return folder


def _check_destination(folder: Path) -> None:
    """Only an empty folder or an earlier export will do, since vLLM reads every weights file that it finds there."""
    config = folder / "config.json"
    if config.is_file() and json.dumps(_MARK).strip("{}").encode() in config.read_bytes():
        return
    if folder.is_file() or any(folder.glob("[!.]*")):
        raise ValueError(f"{folder} holds something else: export the head to a folder of its own")


def _parts(drafter: Drafter) -> Iterator[Drafter]:
    if isinstance(drafter, HybridDrafter):
        for part in drafter.drafters:
            yield from _parts(part)
    else:
        yield drafter


def _exportable_head(drafter: Drafter) -> OwlDrafter:
    heads = [part for part in _parts(drafter) if isinstance(part, HeadDrafter)]
    owls = [head for head in heads if isinstance(head, OwlDrafter)]
    if len(owls) > 1:
        raise ValueError(f"this {type(drafter).__name__} holds {len(owls)} OWL heads: export one of its `drafters`")
    if not owls:
        reason = f"Arctic's format holds an OWL head, and this {type(drafter).__name__} has none"
        raise _refusal(reason, heads[0].head.config.base_model_name_or_path if heads else "")
    config = owls[0].head.config
    if config.borrow:
        reason = "it borrows the target's embedding and output layer, and an Arctic speculator has its own"
        raise _refusal(reason, config.base_model_name_or_path)
    if not config.tie_lstm_embs:
        reason = "its gates have an embedding each (tie_lstm_embs=false), which ArcticInference does not run"
        raise _refusal(reason, config.base_model_name_or_path)
    return owls[0]


def _refusal(reason: str, model_name: str) -> ValueError:
    # Others' heads may describe their target in words, without naming it.
    model = shlex.quote(model_name) if model_name and " " not in model_name else "MODEL"
    command = f"hf-specprefill train owl {model} --data prompts.jsonl --set borrow=false --set spec_rank=0"
    return ValueError(f"this drafter cannot be exported: {reason}. To train a head that can be, run: {command}")


def _arctic_config(config: OwlConfig, architectures: Sequence[str] | None) -> dict[str, Any]:
    """The keys that ArcticTraining writes, and `base_model_archs`, without which ArcticInference does not start."""
    if architectures is None:
        architectures = _architectures_of(config.target_model_type or "")
    if not architectures:
        raise ValueError(
            "the model class that this head serves is not known: name it with --architecture (in Python, "
            "architectures=), as the target's config.json does, such as LlamaForCausalLM"
        )
    if not isinstance(architectures, list | tuple) or not all(str(name).isidentifier() for name in architectures):
        raise ValueError(f"architectures must be a list of class names such as LlamaForCausalLM, not {architectures!r}")
    return {
        "architectures": ["ArcticLSTMSpeculatorPreTrainedModel"],
        "model_type": "mlp_speculator",
        "method": "sum_lstm",
        "base_model_name_or_path": config.base_model_name_or_path,
        "base_model_archs": list(architectures),
        "input_hidden_dim": config.target_hidden_size,
        # ArcticInference splits these at dots, so they are strings.
        **dict.fromkeys(("inner_dim", "proj_dim", "emb_dim"), str(config.width)),
        "vocab_size": config.vocab_size,
        "n_predict": config.n_predict,
        "n_candidates": config.n_predict,
        "top_k_tokens_per_head": [1] * config.n_predict,
        "scale_input": config.scale_input,
        "tie_weights": True,
        "tie_lstm_embs": True,
        **_MARK,
    }


def _architectures_of(model_type: str) -> list[str]:
    """The class of a family's text models, and that of its models that also take images."""
    text = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(model_type)
    with_images = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(model_type.removesuffix("_text"))
    return [name for name in dict.fromkeys([text, with_images]) if name]


def _arctic_tensors(owl: OwlDrafter) -> dict[str, Tensor]:
    """The weights under Arctic's names, in the precision that they have."""
    weights = {name: tensor.cpu() for name, tensor in owl.head.state_dict().items() if not name.startswith("spec.")}
    embedding = weights.pop("embedding.weight")
    tensors = {"forget_emb.0.weight": embedding, "head.0.weight": weights.pop("head.weight")}
    # Early releases of ArcticInference require these aliases of the tied embedding, only to discard them. Since
    # safetensors cannot share storage, they have no rows: three copies would take 3 GB for a head of Llama's 8B model.
    tensors |= {f"{gate}_emb.0.weight": embedding.new_empty(0, embedding.shape[1]) for gate in GATES[1:]}
    for step in (0, 1):
        parts = weights.pop(f"projs.{step}.weight").chunk(len(GATES))
        tensors |= {f"{gate}_proj.{step}.weight": part.clone() for gate, part in zip(GATES, parts, strict=True)}
    for norm in ("cell_ln", "state_ln"):
        tensors |= {f"{norm}.0.{part}": weights.pop(f"{norm}.{part}") for part in ("weight", "bias")}
    if weights:
        reason = f"Arctic's format has no place for its tensor {min(weights)}"
        raise _refusal(reason, owl.head.config.base_model_name_or_path)
    return {name: tensor.contiguous() for name, tensor in tensors.items()}
