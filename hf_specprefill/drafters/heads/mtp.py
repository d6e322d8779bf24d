"""The multi-token prediction (MTP) head that a model's own checkpoint holds, as in DeepSeek-V3 and Qwen3.5.

transformers builds the layer and reads its weights. It does not do so for Qwen3.5, whose head has the same form, so
that family is shown to it under a config that names the head as the others do.
"""

from __future__ import annotations

import copy
import logging
import warnings
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from transformers import modeling_layers

from ...checks import check_count
from ...compat.loading import checkpoint_folder
from ...compat.wrappers import unwrap
from ...engine.view import shallow_copy
from ...errors import Unsupported
from ...models.families import check_parts
from ...models.layers import describe_layers, text_config
from ...textfiles import read_json
from ..stored import Arrays
from ..target import Target
from ..weights import Weights
from .cached import CachedDrafter, CachedHead
from .source import refuse
from .trimmed import DRAFT_VOCAB_SIZE

logger = logging.getLogger(__name__)


class NoHead(ValueError):
    """The checkpoint has no multi-token head, as after a fine-tuning run that did not save it."""


class MtpHead(CachedHead):
    """The first module of a transformers `MtpModel`. Every depth uses it, on the state after its own final norm."""

    def __init__(self, loaded: Any) -> None:
        super().__init__()
        # Some rotary types change their frequencies with the length, so the target's module is not shared.
        self.layer, self.rotary = loaded.layers[0], copy.deepcopy(loaded.rotary_emb)
        self._rotary_arguments = loaded.config.layer_types[:1] if loaded.has_per_layer_rope else []
        self.attention = describe_layers(SimpleNamespace(config=loaded.config, get_decoder=lambda: self.layer))
        if type(self.layer) is not modeling_layers.MtpLayer or self.attention[0].convolves:
            raise Unsupported("it is not a plain attention layer")

    def forward(self, states: Tensor, embeddings: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        rotation = self.rotary(embeddings, positions, *self._rotary_arguments)
        states = self.layer(embeddings, states, rotation, None, positions, None)
        return states, states


class MtpDrafter(CachedDrafter):
    """Drafts up to `depth` tokens with the multi-token head in `model`'s own checkpoint. `enable` adds one by itself.

    It scores the first `draft_vocab_size` tokens and the text's recent ones, or with None the whole vocabulary.
    """

    drafter_type = "mtp"

    def __init__(self, model: Any, *, depth: int = 5, draft_vocab_size: int | None = DRAFT_VOCAB_SIZE) -> None:
        self.depth = check_count("depth", depth, 1, 64)
        self.draft_vocab_size = draft_vocab_size and check_count("draft_vocab_size", draft_vocab_size, 1)
        self.head: MtpHead | None = None
        self._made_for: tuple[str, tuple[Any, ...]] | None = None
        if model is not None:
            model = unwrap(model)
            self.head = _read_head(model)
            self.bind(Target.of(model))
            try:
                self.make_proposer(weights := Weights(model)).try_out(weights)
            except Exception as error:  # the layer is the model's own code, which may raise anything
                raise ValueError(
                    f"the multi-token head of {model.config.name_or_path} cannot run: {error!r}"
                ) from error

    def bind(self, target: Target) -> None:
        text = text_config(target.config)
        shape = text.model_type, text.hidden_size, text.num_hidden_layers
        if not _count_of_modules(text):
            refuse(self._made_for[0] if self._made_for else "", target, "its config names no multi-token head")
        name, expected = self._made_for = self._made_for or (target.name, shape)
        if shape != expected:
            refuse(name, target, f"their families, hidden sizes and numbers of layers are {expected} and {shape}")
        self.target_layers = [text.num_hidden_layers - 1]
        super().bind(target)

    def head_for(self, weights: Weights) -> CachedHead:
        self.head = self.head or _read_head(weights.model)
        return self.head

    def state(self) -> tuple[dict[str, Any], Arrays]:
        """Only the settings are saved. The weights are read from the target's checkpoint again."""
        return {"depth": self.depth, "draft_vocab_size": self.draft_vocab_size}, {}

    @classmethod
    def from_state(cls, config: dict[str, Any], arrays: Arrays) -> MtpDrafter:
        return cls(None, depth=config["depth"], draft_vocab_size=config["draft_vocab_size"])


def own_heads(model: Any) -> list[MtpDrafter]:
    """The drafter for the head in a model's checkpoint, if it has one that can be used."""
    if _count_of_modules(text_config(model.config)):
        try:
            check_parts(model)
            return [MtpDrafter(model)]
        except (NoHead, Unsupported) as reason:
            logger.info("No multi-token head is used: %s", reason)
        except ValueError as error:
            warnings.warn(f"hf_specprefill drafts without the model's own head: {error}", stacklevel=2)
    return []


def _count_of_modules(text: Any) -> int:
    return getattr(text, "num_mtp_layers", None) or getattr(text, "mtp_num_hidden_layers", None) or 0


def _read_head(model: Any) -> MtpHead:
    name = model.config.name_or_path or f"this {model.config.model_type} model"
    if not _count_of_modules(text_config(model.config)):
        raise NoHead(f"the config of {name} names no multi-token head")
    if not hasattr(modeling_layers.__dict__.get("MtpModel"), "forward_layer"):
        raise NoHead("multi-token heads need transformers 5.27 or later")
    if (folder := checkpoint_folder(model.config)) is None:
        raise NoHead(f"the safetensors files of {name} are neither in a folder of that name nor in the Hub's cache")
    if (folder / "config.json").is_file() and read_json(folder / "config.json").get("quantization_config"):
        raise NoHead(f"the checkpoint of {name} is quantised, and so may be its head")
    config = copy.deepcopy(model.config)
    config.name_or_path, config.dtype, text = str(folder), model.dtype, text_config(config)
    text.num_mtp_layers = 1
    if getattr(text, "mtp_num_hidden_layers", None):
        text.mtp_layer_types = ["full_attention"]
    # The conversions of a loaded model include its quantisation, which the head's weights have not been through.
    stand_in = shallow_copy(model, config=config, _weight_conversions=None)
    try:
        with torch.random.fork_rng(devices=[]):
            return MtpHead(modeling_layers.MtpModel.from_pretrained(stand_in, device_map={"": "cpu"}))
    except Exception as error:  # transformers raises many kinds
        if "weights are missing" in str(error):
            raise NoHead(f"the checkpoint of {name} does not hold the weights of its multi-token head") from None
        raise ValueError(f"the multi-token head of {name} cannot be loaded: {error}") from error
