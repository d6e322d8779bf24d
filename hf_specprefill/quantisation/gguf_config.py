"""The config of a model that llama.cpp's converter has written, from the file's metadata.

An architecture is a function from the file's settings to the arguments of a config. To add one, write that function,
say in `gguf_tensors.py` what the converter does to its tensors, and give `tests/converted.py` a model of it.
"""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from transformers import AutoConfig

from ..compat.gguf_files import GgufFile
from ..compat.versions import CAN_PATCH_RECURRENCES
from ..models.families import RECENT_MODEL_TYPES
from .gguf_names import ROTARY_FACTORS
from .gguf_tensors import read_values

Arguments = dict[str, Any]

_REQUIRED: Any = object()
_SIZE = re.compile(r"(?<!context)_(length|count|size)|^ssm\.|^shortconv\.")
# Settings that repeat what others or the tensors say, or that concern images.
_REDUNDANT = tuple(
    """
    attention.layer_norm_epsilon attention.value_length deepstack_mapping expert_feed_forward_length expert_gating_func
    expert_shared_feed_forward_length expert_used_count n_deepstack_layers pooling_type rope.dimension_count_swa
    rope.dimension_sections rope.scaling.finetuned ssm. vocab_size
    """.split()  # noqa: SIM905
)


class Settings:
    """The metadata under an architecture's name. It notes what has been read, so that nothing is ignored unseen."""

    def __init__(self, file: GgufFile, architecture: str) -> None:
        self.tensors, self._file, self._prefix = file.tensors, file, f"{architecture}."
        self.unread = {key.removeprefix(self._prefix) for key in file.metadata if key.startswith(self._prefix)}
        self._largest = max([2**16, *(size for tensor in file.tensors.values() for size in tensor.shape)])
        self.n_head_modules = self("nextn_predict_layers", 0)
        self.n_layers = self("block_count") - self.n_head_modules
        if not 0 < self.n_layers <= self.n_layers + self.n_head_modules <= len(file.tensors):
            raise ValueError("it has fewer tensors than layers")

    def __call__(self, key: str, default: Any = _REQUIRED) -> Any:
        self.unread.discard(key)
        if (value := self._file.get(self._prefix + key, default)) is _REQUIRED:
            raise ValueError(f"it lacks {self._prefix}{key}")
        # Norms, routers and rotary frequencies are allocated before any shape is compared with the file's.
        sizes = [one for one in (value if isinstance(value, list) else [value]) if isinstance(one, int)]
        if _SIZE.search(key) and max(sizes, default=0) > self._largest:
            raise ValueError(f"its {self._prefix}{key} is {max(sizes):,}, which is wider than its tensors")
        return value

    def by_layer(self, key: str, default: Any = _REQUIRED) -> list[Any]:
        value = self(key, default)
        return value[: self.n_layers] if isinstance(value, list) else [value] * self.n_layers

    def optional(self, **keys: str) -> Arguments:
        return {name: value for name, key in keys.items() if (value := self(key, None)) is not None}

    def required(self, **keys: str) -> Arguments:
        return {name: self(key) for name, key in keys.items()}

    def has_tensor(self, ending: str) -> bool:
        return any(name.endswith(ending) for name in self.tensors)


def foreign_config(file: GgufFile) -> Any:
    architecture = file.get("general.architecture")
    if architecture not in ARCHITECTURES:
        raise ValueError(f"its architecture is {architecture!r}, and the known ones are {', '.join(ARCHITECTURES)}")
    if any(".hadamard." in key for key in file.metadata):
        raise ValueError("its weights have been rotated by a Hadamard transform, which is not supported")
    settings = Settings(file, architecture)
    if not settings("attention.causal", True):
        raise ValueError("its attention is not causal, so it cannot generate")
    arguments = ARCHITECTURES[architecture](settings)
    is_recent = arguments["model_type"] in RECENT_MODEL_TYPES or "mamba" in arguments.get("layer_types", ())
    if is_recent and not CAN_PATCH_RECURRENCES:
        raise ValueError(f"its architecture, {architecture}, needs transformers 5.27 or later")
    if (n_experts := settings("expert_count", 0)) and not 0 < settings("expert_used_count", 1) <= n_experts:
        raise ValueError("it uses no experts, or more than it has")
    if file.get(f"{architecture}.rope.freq_base_swa") == settings("rope.freq_base", 1e4):
        settings.unread.discard("rope.freq_base_swa")
    if unread := sorted(key for key in settings.unread if not key.startswith(_REDUNDANT)):
        warnings.warn(
            f"hf_specprefill does not know the settings {', '.join(unread)} of {file.path.name}, and ignores them",
            stacklevel=2,
        )
    for name, key in {"bos_token_id": "bos", "eos_token_id": "eos", "pad_token_id": "padding"}.items():
        token = file.get(f"tokenizer.ggml.{key}_token_id")
        arguments[name] = token if token is not None and 0 <= token < arguments["vocab_size"] else None
    return AutoConfig.for_model(**arguments)


def _decoder(
    model_type: str, s: Settings, *, partial_rotation: bool = False, epsilon: str = "rms_norm_eps", **others: Any
) -> Arguments:
    """What all architectures have in common."""
    if "token_embd.weight" not in s.tensors:
        raise ValueError("it lacks the tensor token_embd.weight")
    width, heads = s("embedding_length"), max(s.by_layer("attention.head_count"))
    if not heads:
        raise ValueError("it has no attention heads")
    head_dim = s("attention.key_length", width // heads)
    rotary = _rotary(s)
    rotated = s("rope.dimension_count", head_dim)
    if partial_rotation:
        rotary["partial_rotary_factor"] = rotated / head_dim
    elif rotated != head_dim:
        raise ValueError("it rotates only a part of each head, which is not supported")
    arguments = {
        "model_type": model_type,
        "vocab_size": s.tensors["token_embd.weight"].shape[0],
        "tie_word_embeddings": "output.weight" not in s.tensors,
        "num_hidden_layers": s.n_layers,
        "hidden_size": width,
        "num_attention_heads": heads,
        "num_key_value_heads": max(s.by_layer("attention.head_count_kv", heads)),
        "head_dim": head_dim,
        epsilon: s("attention.layer_norm_rms_epsilon", None) or s("attention.layer_norm_epsilon"),
        "attention_bias": s.has_tensor("attn_q.bias") or s.has_tensor("attn_qkv.bias"),
        "rope_parameters": rotary,
        **s.optional(max_position_embeddings="context_length"),
    }
    if inner := s.by_layer("feed_forward_length", 0)[0]:  # a model with nothing but experts has none
        arguments["intermediate_size"] = inner
    return arguments | others


def _rotary(s: Settings) -> Arguments:
    rotary = {"rope_type": "default", "rope_theta": float(s("rope.freq_base", 1e4))}
    scaling, factor = s("rope.scaling.type", "linear"), s("rope.scaling.factor", s("rope.scale_linear", 1.0))
    original = {
        "original_max_position_embeddings": s("rope.scaling.original_context_length", s("context_length", None))
    }
    if "rope_factors_long.weight" in s.tensors:
        rotary |= {"rope_type": "longrope", **original, **s.optional(attention_factor="rope.scaling.attn_factor")}
        for kind in ("long", "short"):
            rotary[f"{kind}_factor"] = read_values(s.tensors[f"rope_factors_{kind}.weight"]).flatten().tolist()
    elif scaling not in ("none", "linear", "yarn"):
        raise ValueError(f"its rotary scaling, {scaling}, is not supported")
    elif scaling != "none" and factor not in (0, 1):
        rotary |= {"rope_type": scaling, "factor": float(factor)}
    keys = {"beta_fast": "beta_fast", "beta_slow": "beta_slow", "truncate": "truncate"}
    keys |= {"attention_factor": "attn_factor", "mscale_all_dim": "log_multiplier"}
    yarn = s.optional(**{name: f"rope.scaling.yarn_{key}" for name, key in keys.items()})
    if rotary["rope_type"] == "yarn":
        rotary |= original | yarn | ({"mscale": 1.0} if "mscale_all_dim" in yarn else {})
    return rotary


def _experts(s: Settings, count: str = "num_experts", **others: str) -> Arguments:
    return s.required(**{count: "expert_count"}, num_experts_per_tok="expert_used_count", **others)


def _expert_width(s: Settings, name: str = "exps") -> int:
    """Older files do not state it."""
    return next(tensor.shape[-1] for key, tensor in s.tensors.items() if key.endswith(f"ffn_down_{name}.weight"))


def _windows(s: Settings, period: int, window: int = 0) -> Arguments:
    """Unless the file says otherwise, the last layer of each period sees the whole text."""
    window, pattern = s("attention.sliding_window", window), s("attention.sliding_window_pattern", period)
    slides = (
        pattern[: s.n_layers] if isinstance(pattern, list) else [(index + 1) % pattern for index in range(s.n_layers)]
    )
    kinds = ["sliding_attention" if window and one else "full_attention" for one in slides]
    return {"layer_types": kinds, **({"sliding_window": window} if window else {})}


def _llama(s: Settings) -> Arguments:
    if s("expert_count", 0):
        return _decoder("mixtral", s, **_experts(s, "num_local_experts"))
    return _decoder("llama", s, mlp_bias=s.has_tensor("ffn_down.bias"))


def _mistral3(s: Settings) -> Arguments:
    if (beta := s("attention.temperature_scale", None)) is None:
        return _llama(s)
    arguments = _decoder("ministral3", s)
    length = s("rope.scaling.original_context_length")
    arguments["rope_parameters"] |= {"llama_4_scaling_beta": beta, "original_max_position_embeddings": length}
    return arguments


def _smollm3(s: Settings) -> Arguments:
    rotates = s("attention.rope_pattern", None)  # without it, every fourth layer does not
    return _decoder("smollm3", s, no_rope_layers=rotates and [*map(int, rotates)])


def _qwen_moe(model_type: str, s: Settings) -> Arguments:
    is_older = model_type == "qwen2_moe"
    shared = {"shared_expert_intermediate_size": _expert_width(s, "shexp")} if is_older else {}
    experts = _experts(s) | shared | {"moe_intermediate_size": _expert_width(s), "norm_topk_prob": not is_older}
    return _decoder(model_type, s) | experts


def _qwen35(s: Settings) -> Arguments:
    period = s("full_attention_interval", 4)
    recurs = s("attention.recurrent_layers", [(index + 1) % period for index in range(s.n_layers)])[: s.n_layers]
    arguments = _decoder("qwen3_5_text", s, partial_rotation=True) | s.required(
        linear_conv_kernel_dim="ssm.conv_kernel",
        linear_key_head_dim="ssm.state_size",
        linear_num_key_heads="ssm.group_count",
        linear_num_value_heads="ssm.time_step_rank",
    )
    arguments["linear_value_head_dim"] = s("ssm.inner_size") // s("ssm.time_step_rank")
    arguments["layer_types"] = ["linear_attention" if one else "full_attention" for one in recurs]
    arguments["rope_parameters"] |= {"mrope_section": s("rope.dimension_sections")[:3], "mrope_interleaved": True}
    arguments["mtp_num_hidden_layers"] = s.n_head_modules
    if not s("expert_count", 0):
        return arguments
    widths = {"moe_intermediate_size": _expert_width(s), "shared_expert_intermediate_size": _expert_width(s, "shexp")}
    return arguments | _experts(s) | widths | {"model_type": "qwen3_5_moe_text"}


def _gemma(model_type: str, s: Settings, layers_of_27b: int, **others: Any) -> Arguments:
    arguments = _decoder(model_type, s, **others)
    # No key holds the queries' scale, which only in the models of 27B is not that of a head's size.
    share = arguments["hidden_size"] // arguments["num_attention_heads"]
    arguments["query_pre_attn_scalar"] = share if s.n_layers == layers_of_27b else arguments["head_dim"]
    return arguments


def _gemma2(s: Settings) -> Arguments:
    """The first files state neither the window nor the caps. SDPA has no cap."""
    caps = {
        name: s(name, cap) or None
        for name, cap in (("attn_logit_softcapping", 50.0), ("final_logit_softcapping", 30.0))
    }
    return _gemma("gemma2", s, 46, attn_implementation="eager", **caps, **_windows(s, 2, 4096))


def _gemma3(s: Settings) -> Arguments:
    arguments = _gemma(
        "gemma3_text", s, 62, final_logit_softcapping=s("final_logit_softcapping", None) or None, **_windows(s, 6)
    )
    s("attn_logit_softcapping", None)  # neither llama.cpp nor transformers applies it
    return arguments | _rotary_by_layer_type(s, arguments["rope_parameters"])


def _rotary_by_layer_type(s: Settings, full: Arguments) -> Arguments:
    sliding = {"rope_type": "default", "rope_theta": float(s("rope.freq_base_swa", 1e4))}
    return {"rope_parameters": {"full_attention": full, "sliding_attention": sliding}}


def _gemma4(s: Settings) -> Arguments:
    arguments = _decoder("gemma4_text", s, **_windows(s, 6))
    if ROTARY_FACTORS not in s.tensors:
        raise ValueError(f"it lacks the tensor {ROTARY_FACTORS}")
    factors = read_values(s.tensors[ROTARY_FACTORS]).flatten().numpy()  # a huge one keeps a pair from rotating
    n_rotated = int((factors == 1).sum())
    if not np.all(factors[n_rotated:] > 1e20):
        raise ValueError("its rotary factors are not those of Gemma 4")
    full = {"rope_type": "proportional", "partial_rotary_factor": n_rotated / len(factors)}
    key_heads = dict(zip(arguments["layer_types"], s.by_layer("attention.head_count_kv"), strict=True))
    widths, last = s.by_layer("feed_forward_length"), arguments["layer_types"].index("full_attention")
    arguments |= _rotary_by_layer_type(s, arguments["rope_parameters"] | full) | {
        "global_head_dim": arguments["head_dim"],
        "head_dim": s("attention.key_length_swa"),
        "num_key_value_heads": key_heads.get("sliding_attention", key_heads["full_attention"]),
        "num_global_key_value_heads": key_heads["full_attention"],
        "attention_k_eq_v": f"blk.{last}.attn_v.weight" not in s.tensors,
        "num_kv_shared_layers": s("attention.shared_kv_layers", 0),
        "use_double_wide_mlp": widths[-1] != widths[0],
        "hidden_size_per_layer_input": s("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": arguments["vocab_size"],
        "final_logit_softcapping": s("final_logit_softcapping", None) or None,
    }
    if not s("expert_count", 0) or not s.has_tensor("ffn_down_exps.weight"):
        return arguments
    experts = s.required(num_experts="expert_count", top_k_experts="expert_used_count")
    return arguments | experts | {"enable_moe_block": True, "moe_intermediate_size": _expert_width(s)}


def _gpt_oss(s: Settings) -> Arguments:
    arguments = _decoder("gpt_oss", s, **_windows(s, 2), **_experts(s, "num_local_experts"))
    if arguments["rope_parameters"]["rope_type"] == "yarn":
        arguments["rope_parameters"].setdefault("truncate", False)  # as in the originals of files that do not say
    return arguments | {"intermediate_size": _expert_width(s)}


def _granite(s: Settings) -> Arguments:
    arguments = _decoder("granite", s) | {
        f"{name}_multiplier": float(s(f"{name}_scale", 1)) for name in ("embedding", "residual")
    }
    arguments["logits_scaling"] = float(s("logit_scale", 1))
    arguments["attention_multiplier"] = s("attention.scale", 0) or arguments["head_dim"] ** -0.5
    attends, rotates = s.by_layer("attention.head_count_kv", 1), s("rope.scaling.finetuned", True)
    has_experts, shared = s("expert_count", 0), "ffn_down_shexp.weight" if s("expert_count", 0) else "ffn_down.weight"
    experts = _experts(s, "num_local_experts") if has_experts else {"num_local_experts": 0, "num_experts_per_tok": 0}
    width = next((tensor.shape[-1] for name, tensor in s.tensors.items() if name.endswith(shared)), 0)
    if all(attends) and rotates and not (has_experts and width):
        return arguments | ({"model_type": "granitemoe", **experts} if has_experts else {"intermediate_size": width})
    arguments |= experts | {
        "model_type": "granitemoehybrid",
        "layer_types": ["attention" if one else "mamba" for one in attends],
        "position_embedding_type": "rope" if rotates else "nope",
        "shared_intermediate_size": width,
        "mamba_n_heads": 1,
    }
    if all(attends):
        return arguments
    sizes = {"d_conv": "conv_kernel", "d_state": "state_size", "n_groups": "group_count", "n_heads": "time_step_rank"}
    arguments |= {f"mamba_{name}": s(f"ssm.{key}") for name, key in sizes.items()}
    arguments["mamba_expand"] = s("ssm.inner_size") // arguments["hidden_size"]
    return arguments | {"mamba_conv_bias": s.has_tensor("ssm_conv1d.bias")}


def _lfm2(s: Settings) -> Arguments:
    arguments = _decoder(
        "lfm2", s, epsilon="norm_eps", conv_L_cache=s("shortconv.l_cache"), conv_bias=s.has_tensor("in_proj.bias")
    )
    arguments["layer_types"] = ["full_attention" if one else "conv" for one in s.by_layer("attention.head_count_kv")]
    if not s("expert_count", 0):
        return arguments | {"block_auto_adjust_ff_dim": False}  # the file has the adjusted width
    arguments |= _experts(s, num_dense_layers="leading_dense_block_count") | {"model_type": "lfm2_moe"}
    return arguments | {"moe_intermediate_size": _expert_width(s), "use_expert_bias": s.has_tensor("exp_probs_b.bias")}


def _phi3(s: Settings) -> Arguments:
    arguments, window = _decoder("phi3", s, partial_rotation=True), s("attention.sliding_window", 0)
    length = arguments["max_position_embeddings"]
    arguments["original_max_position_embeddings"] = s("rope.scaling.original_context_length", length)
    return arguments | {"sliding_window": window if 0 < window < length else None}


def _olmo2(s: Settings) -> Arguments:
    if not s("attention.sliding_window", 0):
        return _decoder("olmo2", s)
    arguments = _decoder("olmo3", s, **_windows(s, 4))
    full = arguments["rope_parameters"]
    sliding = {"rope_type": "default", "rope_theta": float(s("rope.freq_base_swa", full["rope_theta"]))}
    return arguments | {"rope_parameters": {"full_attention": full, "sliding_attention": sliding}}


def _cohere2(s: Settings) -> Arguments:
    return _decoder("cohere2", s, epsilon="layer_norm_eps", logit_scale=s("logit_scale"), **_windows(s, 4))


def _exaone4(s: Settings) -> Arguments:
    return _decoder("exaone4", s, sliding_window=None) | _windows(s, 4)


def _glm4(s: Settings) -> Arguments:
    if s("rope.dimension_sections", None):
        raise ValueError("it is a GLM for images, whose rotation is not supported")
    return _decoder("glm4", s, partial_rotation=True)


def _nemotron_h(s: Settings) -> Arguments:
    arguments = _decoder("nemotron_h", s, partial_rotation=True, epsilon="layer_norm_epsilon")
    del arguments["rope_parameters"]  # it rotates nothing
    widths, feed_forward = s.by_layer("feed_forward_length"), "moe" if s("expert_count", 0) else "mlp"
    layers = zip(s.by_layer("attention.head_count_kv"), widths, strict=True)
    arguments["layers_block_type"] = [
        "attention" if heads else feed_forward if width else "mamba" for heads, width in layers
    ]
    arguments |= s.required(
        conv_kernel="ssm.conv_kernel",
        ssm_state_size="ssm.state_size",
        n_groups="ssm.group_count",
        mamba_num_heads="ssm.time_step_rank",
    )
    arguments |= {"mamba_head_dim": s("ssm.inner_size") // s("ssm.time_step_rank"), "intermediate_size": max(widths)}
    if feed_forward == "mlp":
        return arguments
    routing = {"norm_topk_prob": "expert_weights_norm", "routed_scaling_factor": "expert_weights_scale"}
    arguments |= _experts(s, "n_routed_experts", **routing)
    arguments |= s.optional(n_group="expert_group_count", topk_group="expert_group_used_count")
    arguments |= s.optional(n_shared_experts="expert_shared_count", moe_latent_size="moe_latent_size")
    arguments["moe_shared_expert_intermediate_size"] = _expert_width(s, "shexp")
    return arguments | {"moe_intermediate_size": _expert_width(s), "num_nextn_predict_layers": s.n_head_modules}


ARCHITECTURES: dict[str, Callable[[Settings], Arguments]] = {
    "arcee": partial(_decoder, "arcee"),
    "cohere2": _cohere2,
    "ernie4_5": partial(_decoder, "ernie4_5"),
    "exaone4": _exaone4,
    "gemma": partial(_decoder, "gemma"),
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "glm4": _glm4,
    "gpt-oss": _gpt_oss,
    "granite": _granite,
    "granitehybrid": _granite,
    "granitemoe": _granite,
    "lfm2": _lfm2,
    "lfm2moe": _lfm2,
    "llama": _llama,
    "mistral3": _mistral3,
    "nemotron_h": _nemotron_h,
    "nemotron_h_moe": _nemotron_h,
    "olmo2": _olmo2,
    "olmoe": lambda s: _decoder("olmoe", s, **_experts(s)),
    "phi3": _phi3,
    "qwen2": partial(_decoder, "qwen2"),
    "qwen2moe": partial(_qwen_moe, "qwen2_moe"),
    "qwen2vl": partial(_decoder, "qwen2"),  # for text alone, the three rotary axes are one
    "qwen3": partial(_decoder, "qwen3"),
    "qwen35": _qwen35,
    "qwen35moe": _qwen35,
    "qwen3moe": partial(_qwen_moe, "qwen3_moe"),
    "qwen3vl": partial(_decoder, "qwen3"),
    "qwen3vlmoe": partial(_qwen_moe, "qwen3_moe"),
    "seed_oss": partial(_decoder, "seed_oss"),
    "smollm3": _smollm3,
    "starcoder2": partial(_decoder, "starcoder2", epsilon="norm_epsilon"),
}
