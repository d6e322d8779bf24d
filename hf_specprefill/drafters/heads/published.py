"""Converting the checkpoints that others publish: Snowflake's Arctic LSTM speculators, and the DLite authors'."""

from __future__ import annotations

from typing import NoReturn

import torch
import transformers
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from ...configs import DLiteConfig, OwlConfig
from ..converters import Config, ReadWeights, family_of_architectures, register, text_family
from .drafters import DLiteDrafter, HeadDrafter, OwlDrafter

GATES = ("forget", "input", "output", "cell")
"""Arctic's names for the gates, in the order in which OWL stacks them."""

_ROTARY_TOLERANCE = 0.02  # radians


@register(lambda config: config.get("model_type") == "mlp_speculator")
def _arctic(config: Config, read_weights: ReadWeights) -> HeadDrafter:
    if config.get("method") != "sum_lstm":
        raise ValueError(f"of Arctic's methods only sum_lstm is supported, not {config.get('method')}")
    # A width is a string or a list with an entry for each layer, or else a number.
    sizes = [config[name] for name in ("inner_dim", "proj_dim", "emb_dim")]
    widths = {".".join(map(str, size)) if isinstance(size, list) else str(size) for size in sizes}
    if len(widths) > 1 or not (width := widths.pop()).isdecimal():
        raise ValueError("inner_dim, proj_dim and emb_dim must be one and the same number")
    head_config = OwlConfig(
        borrow=False,
        spec_rank=0,
        width=int(width),
        base_model_name_or_path=config.get("base_model_name_or_path") or "",
        target_model_type=family_of_architectures(config.get("base_model_archs") or []),
        target_hidden_size=config["input_hidden_dim"],
        **{name: config[name] for name in ("vocab_size", "n_predict", "scale_input", "tie_lstm_embs")},
    )
    weights = {name.removeprefix("speculator."): tensor for name, tensor in read_weights().items()}
    embeddings = [weights[f"{gate}_emb.0.weight"] for gate in (GATES[:1] if head_config.tie_lstm_embs else GATES)]
    tensors = {
        "embedding.weight": embeddings[0] if head_config.tie_lstm_embs else torch.cat(embeddings, 1),
        "head.weight": weights["head.0.weight"],
        **{f"{n}_ln.{part}": weights[f"{n}_ln.0.{part}"] for n in ("cell", "state") for part in ("weight", "bias")},
    }
    for step in (0, 1):
        name = f"projs.{step}.weight"
        tensors[name] = (
            weights[name] if name in weights else torch.cat([weights[f"{g}_proj.{step}.weight"] for g in GATES])
        )
    return OwlDrafter.from_tensors(head_config, tensors)


@register(lambda config: "dlite_config" in config)
def _dlite(config: Config, read_weights: ReadWeights) -> HeadDrafter:
    dlite, rope = config["dlite_config"], config.get("rope_parameters") or config.get("rope_scaling") or {}
    version = dlite.get("architecture_version", "dlite_v2")
    for name, value, supported in [
        ("architecture_version", version, ("dlite_v1", "dlite_v2")),
        ("model_role", str(dlite["model_role"]).lower(), ("student",)),
        ("sequential_head", str(dlite["sequential_head"]).lower(), ("rnn",)),
        ("hidden_act", config.get("hidden_act", "silu"), ("silu",)),
    ]:
        if value not in supported:
            raise ValueError(f"its {name} is {value}, and only {' or '.join(supported)} is supported")
    # The config is a copy of the target's. Where the authors rewrite it as Qwen3's, they note the original type.
    model_type = config.get("target_source_model_type") or config.get("model_type")
    is_known = model_type in transformers.CONFIG_MAPPING
    shared = "block_size intermediate_size num_attention_heads num_hidden_layers num_target_layers vocab_size"
    head_config = DLiteConfig(
        borrow=False,
        width=config["hidden_size"],
        target_model_type=text_family(transformers.CONFIG_MAPPING[model_type]) if is_known else None,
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
    scale = _rotary_scale(rope, config, head_config)
    weights = read_weights()
    if scale != 1:  # scaling the sines and cosines is the same as scaling the queries and keys that they turn
        norms = [name for name in weights if name.endswith(("q_norm.weight", "k_norm.weight"))]
        weights.update({name: scale * weights[name].float() for name in norms})
    return DLiteDrafter.from_tensors(head_config, weights)


@register(lambda config: any(name in str(config.get("architectures")) for name in ("DFlash", "DSpark")))
def _block_drafter(config: Config, read_weights: ReadWeights) -> NoReturn:
    raise ValueError("DFlash and DSpark heads are not supported")


def _rotary_scale(rope: Config, config: Config, head: DLiteConfig) -> float:
    """The factor of a rotary type's sines and cosines. Types that plain frequencies cannot stand in for are refused.

    The head only sees the positions of one block. Llama 3's scaling and YaRN slow down the lowest frequencies alone,
    which hardly turn over so few positions.
    """
    rope_type = rope.get("rope_type", rope.get("type", "default"))
    if rope_type == "default":
        return 1.0
    if rope_type not in ROPE_INIT_FUNCTIONS:
        raise ValueError(f"its rope_type is {rope_type}, which transformers does not know")
    scaled = transformers.Qwen3Config(
        head_dim=head.head_dim,
        max_position_embeddings=config["max_position_embeddings"],
        rope_parameters={**rope, "rope_type": rope_type, "rope_theta": head.rope_base},
    )
    rates, scale = ROPE_INIT_FUNCTIONS[rope_type](scaled)
    plain_rates = head.rope_base ** (-torch.arange(0, head.head_dim, 2) / head.head_dim)
    if not head.block_size * (rates - plain_rates).abs().max() <= _ROTARY_TOLERANCE:
        raise ValueError(f"its rope_type is {rope_type} and changes the angles within a block, which is not supported")
    return scale
