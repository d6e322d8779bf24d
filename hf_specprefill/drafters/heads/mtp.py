"""The multi-token prediction (MTP) head that a model's own checkpoint holds, as in DeepSeek-V3 and Qwen3.5.

transformers builds the layer and reads its weights. It does not do so for Qwen3.5 and Qwen3-Next, whose heads have the
same form, so these are shown to it under a config that names the head as the others do.
"""

from __future__ import annotations

import copy
import logging
import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers import PreTrainedModel, conversion_mapping, modeling_layers

from ...checks import check_count
from ...compat.loading import checkpoint_folder
from ...compat.wrappers import unwrap
from ...engine.runners.view import shallow_copy
from ...errors import Unsupported
from ...kernels.dispatch import choose_backend
from ...models.families import check_parts
from ...models.layers import describe_layers, text_config
from ..base import Needs, Source
from ..stored import Arrays
from ..target import Target
from ..weights import Weights
from .cached import CachedDrafter, CachedHead, CachedProposer
from .mtp_nemotron import NemotronHead
from .source import refuse
from .trimmed import DRAFT_VOCAB_SIZE

logger = logging.getLogger(__name__)

_KEPT_HEADS: WeakKeyDictionary[Any, CachedHead] = WeakKeyDictionary()  # by model
_PLAIN_TYPES = {"BF16", "F16", "F32", "F64"}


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
    is_automatic = False
    """Whether `enable` added it. It then follows the drafter to another model, and gives up where it cannot run."""
    _is_off = False

    def __init__(
        self, model: PreTrainedModel | None, *, depth: int = 5, draft_vocab_size: int | None = DRAFT_VOCAB_SIZE
    ) -> None:
        self.depth = check_count("depth", depth, 1, 64)
        self.draft_vocab_size = draft_vocab_size and check_count("draft_vocab_size", draft_vocab_size, 1)
        self.head: CachedHead | None = None
        self._made_for: tuple[str, tuple[Any, ...]] | None = None
        if model is not None:
            model = unwrap(model)
            self.head = _read_head(model)
            self.bind(Target.of(model))
            self.proposer_for(Weights(model, choose_backend(model)))

    def bind(self, target: Target) -> None:
        text = text_config(target.config)
        shape = text.model_type, text.hidden_size, text.num_hidden_layers
        if self.is_automatic and (self._made_for is None or self._made_for[1] != shape):
            self.head = self._made_for = None  # it will look for this model's own
        name, expected = self._made_for = self._made_for or (target.name, shape)
        if shape != expected:
            refuse(name, target, f"their families, hidden sizes and numbers of layers are {expected} and {shape}")
        self.target_layers = [text.num_hidden_layers - 1]
        self._is_off = self.is_automatic and self.head is None and not count_of_modules(text)
        super().bind(target)

    @property
    def needs(self) -> Needs:
        return Needs() if self._is_off else super().needs

    def start(self, prompt: Sequence[int], target: Target) -> list[Source]:
        return [] if self._is_off else super().start(prompt, target)

    def head_for(self, weights: Weights) -> CachedHead:
        self.head = self.head or _read_head(weights.model)
        return self.head

    def make_proposer(self, weights: Weights) -> CachedProposer | None:
        try:
            return super().make_proposer(weights)
        except Exception as error:  # the layer is the model's own code, which may raise anything
            if not isinstance(error, ValueError):
                error = ValueError(f"the multi-token head of {weights.model.config.name_or_path} cannot run: {error!r}")
            if not self.is_automatic:
                raise error
            _report(error)
            self._is_off = True
            return None

    def state(self) -> tuple[dict[str, Any], Arrays]:
        """Only the settings are saved. The weights are read from the target's checkpoint again."""
        return {"depth": self.depth, "draft_vocab_size": self.draft_vocab_size, "is_automatic": self.is_automatic}, {}

    @classmethod
    def from_state(cls, config: dict[str, Any], arrays: Arrays) -> MtpDrafter:
        drafter = cls(None, depth=config["depth"], draft_vocab_size=config["draft_vocab_size"])
        drafter.is_automatic = config["is_automatic"]
        return drafter


def own_heads(model: PreTrainedModel) -> list[MtpDrafter]:
    """The drafter for the head in a model's checkpoint, if it has one that can be used."""
    # A model that has been offloaded has no memory to spare.
    if any(weight.is_meta for weight in model.parameters()):
        return []
    try:
        if not count_of_modules(text_config(model.config)) and not _stored_head(model.config):
            return []
        check_parts(model)
        drafter = MtpDrafter(model)
    except Exception as error:  # nobody asked for this head, so nothing about it may stop a program
        _report(error)
        return []
    drafter.is_automatic = True
    return [drafter]


def _report(error: Exception) -> None:
    if isinstance(error, NoHead | Unsupported):
        logger.info("No multi-token head is used: %s", error)
    else:
        warnings.warn(f"hf_specprefill drafts without the model's own head: {error}", stacklevel=2)


def count_of_modules(text: Any) -> int:
    names = "num_mtp_layers", "mtp_num_hidden_layers", "num_nextn_predict_layers"
    return next((count for name in names if (count := getattr(text, name, None))), 0)


def _stored_head(config: Any) -> dict[str, tuple[Path, str]]:
    """The file and the dtype of each tensor of a head in a model's checkpoint. Its config need not name the head."""
    text, folder, found = text_config(config), checkpoint_folder(config), dict[str, tuple[Path, str]]()
    pattern = r"(^|\.)mtp[._]" + (rf"|model\.layers\.{text.num_hidden_layers}\." if count_of_modules(text) else "")
    for path in folder.glob("m*.safetensors") if folder else ():
        with safe_open(path, "pt", backend="pread") as file:
            names = filter(re.compile(pattern).search, file.offset_keys())
            found |= {name: (path, file.get_slice(name).get_dtype()) for name in names}
    return found


def keep_head(model: PreTrainedModel, head: CachedHead) -> None:
    """Have a model draft with this head, which came with it from a file that is no checkpoint."""
    _KEPT_HEADS[model] = head


def empty_head(model: PreTrainedModel) -> CachedHead:
    """The head that a model's config describes, with weights that have not been read."""
    if model.config.model_type == "nemotron_h":
        return NemotronHead(model).to(model.dtype)
    with torch.random.fork_rng(devices=[]):
        head = MtpHead(modeling_layers.MtpModel(_stand_in(model), 1))
    head.layer.to(model.dtype)
    return head


def _stand_in(model: PreTrainedModel) -> Any:
    """The model as transformers must see it to build its head."""
    if not hasattr(modeling_layers.__dict__.get("MtpModel"), "forward_layer"):
        raise ValueError("multi-token heads need transformers 5.27 or later")
    config = copy.deepcopy(model.config)
    config.dtype, text = model.dtype, text_config(config)
    text.num_mtp_layers = 1
    if getattr(text, "mtp_num_hidden_layers", None) or text.model_type == "qwen3_next":
        text.mtp_layer_types = ["full_attention"]
    # The conversions of a loaded model include its quantisation, which the head's weights have not been through.
    stand_in = shallow_copy(model, config=config, _weight_conversions=None)
    if config.model_type == "qwen3_5_moe":  # transformers stacks experts only inside its text model
        stand_in._weight_conversions = conversion_mapping.get_checkpoint_conversion_mapping("qwen2_moe")
    # The two tables are borrowed for each call, and with an adapter they would have other names.
    embedding = nn.Embedding(1, 1)
    vars(stand_in).update(lm_head=nn.Linear(1, 1, bias=False), get_input_embeddings=lambda: embedding)
    return stand_in


def _read_head(model: PreTrainedModel) -> CachedHead:
    if model in _KEPT_HEADS:
        return _KEPT_HEADS[model]
    name, folder = model.config.name_or_path or f"this {model.config.model_type} model", checkpoint_folder(model.config)
    if not (stored := _stored_head(model.config)):
        if not count_of_modules(text_config(model.config)):
            raise NoHead(f"the config of {name} names no multi-token head")
        if folder is None and not Path(model.config.name_or_path).exists():  # as after loading with `cache_dir`
            raise ValueError(
                f"the safetensors files of {name} are neither in a folder of that name nor in the Hub's cache"
            )
        raise NoHead(f"the checkpoint of {name} does not hold the weights of its multi-token head")
    try:
        if {dtype for _, dtype in stored.values()} - _PLAIN_TYPES:
            raise ValueError("it is stored quantised")
        if model.config.model_type == "nemotron_h":
            return NemotronHead(model).assign({name: _read_tensor(path, name) for name, (path, _) in stored.items()})
        with torch.random.fork_rng(devices=[]):
            stand_in = _stand_in(model)
            stand_in.config.name_or_path = str(folder)
            return MtpHead(modeling_layers.MtpModel.from_pretrained(stand_in, device_map={"": "cpu"}))
    except Exception as error:  # transformers raises many kinds
        raise ValueError(f"the multi-token head of {name} cannot be loaded: {error}") from error


def _read_tensor(path: Path, name: str) -> Tensor:
    with safe_open(path, "pt", backend="pread") as file:
        return file.get_tensor(name)
