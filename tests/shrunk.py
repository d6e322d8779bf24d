"""A tiny random model of any type in transformers, made by shrinking the type's default config."""

import dataclasses

import torch
from tiny import VOCAB
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

IMAGE, VIDEO, AUDIO, IMAGE_START = VOCAB - 1, VOCAB - 2, VOCAB - 3, VOCAB - 4
N_LAYERS = 4
LARGEST = 30_000_000  # parameters

_SIZES = {
    VOCAB: "vocab_size vocab_size_per_layer_input unpadded_vocab_size",
    256: "max_position_embeddings n_positions n_ctx max_seq_len",
    128: "mamba_d_ssm",
    96: """intermediate_size ffn_dim dff ffn_hidden_size decoder_ffn_dim encoder_ffn_dim intermediate_size_mlp
        dense_intermediate_size first_dense_intermediate_size mlp_only_intermediate_size""",
    64: """hidden_size n_embd d_model word_embed_proj_dim embedding_size out_hidden_size lru_width dim_model_base
        embed_dim emb_dim""",
    32: """moe_intermediate_size shared_intermediate_size shared_expert_intermediate_size expert_ffn_hidden_size
        shared_experts_intermediate_size moe_shared_expert_intermediate_size q_lora_rank kv_lora_rank global_head_dim
        hidden_size_per_layer_input block_multiple_of linear_value_head_dim""",
    16: """head_dim kv_channels v_head_dim linear_key_head_dim mamba_d_state ssm_state_size swa_head_dim
        query_pre_attn_scalar linear_head_dim""",
    8: """qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_chunk_size chunk_size mamba_d_head mamba_head_dim
        floor_scale""",
    6: "sliding_window attention_chunk_size",
    4: """num_attention_heads n_head n_heads decoder_attention_heads encoder_attention_heads num_experts
        num_local_experts n_routed_experts moe_num_experts linear_num_value_heads swa_num_attention_heads
        linear_num_heads num_heads""",
    2: """num_key_value_heads num_experts_per_tok moe_k moe_topk linear_num_key_heads swa_num_key_value_heads
        mamba_n_groups n_groups depth num_kv_heads""",
    1: "n_group topk_group first_k_dense_replace num_dense_layers",
}
_SETTINGS = {name: size for size, names in _SIZES.items() for name in names.split()}
_LAYER_COUNTS = "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers max_window_layers"
_SETTINGS |= dict.fromkeys(_LAYER_COUNTS.split(), N_LAYERS) | {"mamba_n_heads": 16, "mamba_num_heads": 16}
_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
_PLACEHOLDERS = {"image_token": IMAGE, "video_token": VIDEO, "audio_token": AUDIO, "vision_start_token": IMAGE_START}

GEMMA_4_EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}

_MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
_PARTIAL_MROPE = {"rope_parameters": {**_MROPE, "mrope_section": [2, 1, 1], "partial_rotary_factor": 0.5}}
_WINDOWED = {"layer_types": ["sliding_attention", "full_attention"] * 2}
_CONVOLVED = {"layer_types": ["conv", "full_attention", "conv", "conv"]}
_SCALED_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 32.0, "original_max_position_embeddings": 8}
_OVERRIDES = {
    "bamba": {"attn_layer_indices": [1]},
    "dots1": {"n_shared_experts": 1},
    "gemma3_text": _WINDOWED,
    "gemma4_text": {**_WINDOWED, "num_kv_shared_layers": 2, "final_logit_softcapping": 20.0, "global_head_dim": 32},
    "gemma4_unified_text": {**_WINDOWED, "final_logit_softcapping": 20.0, "global_head_dim": 32},
    "granitemoehybrid": {"layer_types": ["mamba", "attention", "mamba", "mamba"]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": _CONVOLVED,
    "lfm2_moe": _CONVOLVED,
    "llama4_text": {"no_rope_layers": [1, 0, 1, 0], "attn_scale": 0.5},
    "mamba2": {"num_heads": 8},
    "ministral3": {"rope_parameters": {**_SCALED_YARN, "llama_4_scaling_beta": 0.5}},
    "qwen2_5_vl_text": {"rope_parameters": _MROPE},
    "qwen2_vl_text": {"rope_parameters": _MROPE},
    "qwen3_5_moe_text": _PARTIAL_MROPE,
    "qwen3_5_text": _PARTIAL_MROPE,
    "qwen3_vl_moe_text": {"rope_parameters": _MROPE},
    "qwen3_vl_text": {"rope_parameters": _MROPE},
    "qwen3_vl_vision": {"deepstack_visual_indexes": [0]},
    "zaya": {"num_experts_per_tok": 1},
}


def _arguments(default, **overrides):
    """The arguments for a small config of the same class."""
    fields, values = {field.name for field in dataclasses.fields(default)}, vars(default)
    n_layers = values.get("num_hidden_layers")
    arguments = {name: size for name, size in _SETTINGS.items() if name in fields and values.get(name) != 0}
    for name in ("sliding_window", "q_lora_rank", "attention_chunk_size"):
        if values.get(name) is None:
            arguments.pop(name, None)
    if "kv_lora_rank" in fields:  # latent attention has a key for each head, and rotates a part of it
        arguments |= {name: size for name, size in (("num_key_value_heads", 4), ("head_dim", 8)) if name in fields}
    for name in fields & values.keys():
        value = values[name]
        if isinstance(value, PreTrainedConfig):
            arguments[name] = {"model_type": value.model_type, **_arguments(value)}
        elif isinstance(value, list | tuple) and len(value) == n_layers and name != "kv_sharing_modes":
            kinds = list(dict.fromkeys(value))
            arguments[name] = [_SETTINGS.get(name, one) for one in (kinds * N_LAYERS)[:N_LAYERS]]
        elif name in _TOKENS or name.rpartition("_")[0] in _PLACEHOLDERS:
            arguments[name] = _TOKENS.get(name, _PLACEHOLDERS.get(name.rpartition("_")[0]))
    arguments |= {"is_decoder": True} if "is_decoder" in fields else {}
    return {**arguments, **_OVERRIDES.get(default.model_type, {}), **overrides}


def shrunk_model(model_type, *, dtype=torch.float32, attention=None, wrapper=False, text=None, **overrides):
    """With `wrapper`, it is the multimodal model even where the type also has a class for text alone."""
    cls = CONFIG_MAPPING[model_type]
    arguments = _arguments(cls(), **overrides)
    if text:
        arguments["text_config"] |= text
    is_causal = model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and not wrapper
    auto = AutoModelForCausalLM if is_causal else AutoModelForImageTextToText
    with torch.device("meta"):
        size = sum(weight.numel() for weight in auto.from_config(cls(**arguments)).parameters())
    if size > LARGEST:
        raise ValueError(f"the model still has {size:,} parameters")
    torch.manual_seed(0)
    model = auto.from_config(cls(**arguments), dtype=dtype, attn_implementation=attention)
    _randomise(model)
    return model.eval()


@torch.no_grad()
def _randomise(model):
    """Every layer gets a large effect, and recurrent states decay slowly, so that a wrong state changes the tokens."""
    for name, weight in (*model.named_parameters(), *model.named_buffers()):
        if name.endswith("A_log"):
            weight.uniform_(-3, -1)
        elif name.endswith(("dt_bias", "expert_bias", "correction_bias")):
            weight.normal_(std=0.3)
        elif weight.ndim == 1 and (weight.requires_grad or name.endswith("layer_scalar")):
            weight += 0.1 * torch.randn_like(weight)
        elif weight.requires_grad:
            weight.normal_(std=0.5 if "conv" in name and weight.ndim == 3 else 0.15)
