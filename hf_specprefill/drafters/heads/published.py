"""Converting the checkpoints that others publish: Snowflake's Arctic LSTM speculators, and the DLite authors'."""

from __future__ import annotations

import torch

from ...configs import DLiteConfig, OwlConfig
from ..converters import Config, ReadWeights, register
from .drafters import DLiteDrafter, HeadDrafter, OwlDrafter

_GATES = ("forget", "input", "output", "cell")


@register(lambda config: config.get("model_type") == "mlp_speculator")
def _arctic(config: Config, read_weights: ReadWeights) -> HeadDrafter:
    if config.get("method") != "sum_lstm":
        raise ValueError(f"of Arctic's methods only sum_lstm is supported, not {config.get('method')}")
    widths = {str(config[name]) for name in ("inner_dim", "proj_dim", "emb_dim")}
    if len(widths) > 1 or not (width := widths.pop()).isdecimal():
        raise ValueError("inner_dim, proj_dim and emb_dim must be one and the same number")
    head_config = OwlConfig(
        borrow=False,
        spec_rank=0,
        width=int(width),
        base_model_name_or_path=config.get("base_model_name_or_path") or "",
        target_hidden_size=config["input_hidden_dim"],
        **{name: config[name] for name in ("vocab_size", "n_predict", "scale_input", "tie_lstm_embs")},
    )
    weights = {name.removeprefix("speculator."): tensor for name, tensor in read_weights().items()}
    embeddings = [weights[f"{gate}_emb.0.weight"] for gate in (_GATES[:1] if head_config.tie_lstm_embs else _GATES)]
    tensors = {
        "embedding.weight": embeddings[0] if head_config.tie_lstm_embs else torch.cat(embeddings, 1),
        "head.weight": weights["head.0.weight"],
        **{f"{n}_ln.{part}": weights[f"{n}_ln.0.{part}"] for n in ("cell", "state") for part in ("weight", "bias")},
    }
    for step in (0, 1):
        name = f"projs.{step}.weight"
        tensors[name] = (
            weights[name] if name in weights else torch.cat([weights[f"{g}_proj.{step}.weight"] for g in _GATES])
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
        ("rope_type", rope.get("rope_type", rope.get("type", "default")), ("default",)),
    ]:
        if value not in supported:
            raise ValueError(f"its {name} is {value}, and only {' or '.join(supported)} is supported")
    shared = "block_size intermediate_size num_attention_heads num_hidden_layers num_target_layers vocab_size"
    head_config = DLiteConfig(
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
    return DLiteDrafter.from_tensors(head_config, read_weights())
