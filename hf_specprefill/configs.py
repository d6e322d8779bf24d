"""The shapes of the trained heads, and the targets that they fit. Importing this registers them with `AutoConfig`."""

from __future__ import annotations

from typing import Any, ClassVar

from transformers.configuration_utils import PreTrainedConfig
from transformers.models.auto.configuration_auto import AutoConfig

from .checks import check_count, check_flag, check_number

_WIDEST = 65_536
# What `config.json` holds beside a head's own fields.
_BOOKKEEPING = frozenset({"drafter_type", "format", "format_version", "model_type", "transformers_version"})


class HeadConfig(PreTrainedConfig):
    """What both heads share. As with PEFT's configs, training fills in the fields about the target."""

    width: int = 384
    borrow: bool = True
    """Use the target's embedding and output layer. Without it the head has tables of its own, as in the papers."""
    draft_vocab_size: int = 2048
    """With `borrow`: the commonest tokens, which the head can always draft."""
    recent_tokens: int = 384
    """With `borrow`: the latest distinct tokens of the text, which it can draft too and is told have occurred."""
    followers: bool = True
    """With `recent_tokens`: it is also told which tokens followed the end of the text when that last occurred."""

    base_model_name_or_path: str = ""
    target_model_type: str | None = None
    target_hidden_size: int = 0
    num_target_layers: int = 0
    vocab_size: int = 0
    tokenizer_fingerprint: str | None = None
    target_sketch: list[float] | None = None
    training: dict[str, Any] | None = None
    """The data, recipe and acceptance, for the model card."""

    _counts: ClassVar[dict[str, tuple[int, int]]] = {}

    def __post_init__(self, **others: Any) -> None:
        known = {name for name in others if name in _BOOKKEEPING or name.startswith("_") or name == "name_or_path"}
        if unknown := sorted(set(others) - known):
            raise ValueError(f"{type(self).__name__} has no option {', '.join(unknown)}")
        counts = {
            "width": (2, _WIDEST),
            "draft_vocab_size": (1, 1 << 21),
            "recent_tokens": (0, 8192),
            "target_hidden_size": (0, _WIDEST),
            "num_target_layers": (0, 1024),
            "vocab_size": (0, 1 << 21),
        }
        for name, bounds in {**counts, **self._counts}.items():
            check_count(name, getattr(self, name), *bounds)
        for name in ("borrow", "followers"):
            check_flag(name, getattr(self, name))
        super().__post_init__(**others)

    @property
    def has_followers(self) -> bool:
        return self.followers and self.borrow and self.recent_tokens > 0

    def settings(self) -> dict[str, Any]:
        """The head's own fields, as JSON."""
        names = [name for name in self.__dataclass_fields__ if name not in PreTrainedConfig.__dataclass_fields__]
        return {name: getattr(self, name) for name in names if name != "_counts"}


class OwlConfig(HeadConfig):
    """OWL: an LSTM that starts from the target's final state."""

    model_type = "hf_specprefill_owl"

    n_predict: int = 3
    """Tokens ahead that it is trained on. It drafts up to twice as deep."""
    spec_rank: int = 32
    """The rank at which the [SPEC] token's state enters the gates; 0 leaves the token out."""
    spec_gain: float = 0.0
    """The tokens per pass that a [SPEC] state adds, as measured by training. The planner weighs it against a node."""
    scale_input: bool = True
    tie_lstm_embs: bool = True

    _counts: ClassVar[dict[str, tuple[int, int]]] = {"n_predict": (1, 32), "spec_rank": (0, _WIDEST)}

    def __post_init__(self, **others: Any) -> None:
        check_number("spec_gain", self.spec_gain)
        for name in ("scale_input", "tie_lstm_embs"):
            check_flag(name, getattr(self, name))
        super().__post_init__(**others)


class DLiteConfig(HeadConfig):
    """DLite: a block of masked queries over several layers' states at one position, then a sequential head."""

    model_type = "hf_specprefill_dlite"

    block_size: int = 4
    """The newest token and the tokens that are drafted after it."""
    target_layer_ids: list[int] | None = None
    """By default four layers, from the middle of the target to its last."""
    num_hidden_layers: int = 1
    intermediate_size: int = 768
    num_attention_heads: int = 4
    num_key_value_heads: int = 2
    head_dim: int = 48
    sequential_head: bool = True
    sequential_rank: int = 384
    attention_bias: bool = False
    rms_norm_eps: float = 1e-6
    rope_base: float = 10_000.0
    first_position: int = 1
    """The rotary position of the newest token, where the context has 0."""
    mask_token_id: int | None = None
    """Without `borrow`: the target's token that the masks are embedded as. None learns an embedding."""

    _counts: ClassVar[dict[str, tuple[int, int]]] = {
        "block_size": (2, 64),
        "num_hidden_layers": (1, 64),
        "intermediate_size": (1, 4 * _WIDEST),
        "num_attention_heads": (1, 512),
        "num_key_value_heads": (1, 512),
        "head_dim": (2, 1024),
        "sequential_rank": (1, _WIDEST),
        "first_position": (0, 1),
    }

    def __post_init__(self, **others: Any) -> None:
        super().__post_init__(**others)
        for name in ("sequential_head", "attention_bias"):
            check_flag(name, getattr(self, name))
        check_number("rms_norm_eps", self.rms_norm_eps)
        check_number("rope_base", self.rope_base, 1)
        if self.num_attention_heads % self.num_key_value_heads or self.head_dim % 2:
            raise ValueError("num_key_value_heads must divide num_attention_heads, and head_dim must be even")
        if self.mask_token_id is not None:
            check_count("mask_token_id", self.mask_token_id, 0, self.vocab_size - 1 if self.vocab_size else None)
        if (layers := self.target_layer_ids) is not None:
            if not isinstance(layers, list | tuple) or not layers:
                raise ValueError(f"target_layer_ids must be a list of layers, not {layers!r}")
            last = self.num_target_layers - 1 if self.num_target_layers else None
            self.target_layer_ids = sorted({check_count("each of target_layer_ids", one, 0, last) for one in layers})


for _config in (OwlConfig, DLiteConfig):
    AutoConfig.register(_config.model_type, _config, exist_ok=True)
