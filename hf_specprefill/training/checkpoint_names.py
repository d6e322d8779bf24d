"""A checkpoint is named after all that shaped it, so another recipe neither resumes nor overwrites it."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Collection, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ..configs import HeadConfig
from .recipe import Recipe

# Stored names hash these settings, in this order, so the lists must never change. Any other setting counts only where
# it is not at its default, which has to mean what training did before there was such a setting.
_CONFIG = """
    width borrow draft_vocab_size recent_tokens followers base_model_name_or_path target_model_type target_hidden_size
    num_target_layers vocab_size tokenizer_fingerprint target_sketch training n_predict spec_rank spec_gain scale_input
    tie_lstm_embs block_size target_layer_ids num_hidden_layers intermediate_size num_attention_heads
    num_key_value_heads head_dim sequential_head sequential_rank attention_bias rms_norm_eps rope_base first_position
    mask_token_id
"""
_RECIPE = """
    minutes seed answer_minutes use_answers max_prompt_tokens max_new_tokens temperature answer_batch_size
    validation_share epochs max_steps batch_size accumulation_steps examples_per_answer learning_rate warmup
    weight_decay dropout depth_decay depth_share label_temperature l1_weight soft_weight sampled_tokens
    checkpoint_seconds spec_steps spec_batch_size spec_joint_rate teacher_epochs teacher_window teacher_entropy_weight
    teacher_depth_decay distil_epochs blend_epochs
"""
# Runs in format 1 had no followers, and the defaults of the others.
_NOT_IN_FORMAT_1 = """
    accumulation_steps depth_share examples_per_answer followers soft_weight spec_joint_rate teacher_depth_decay
    teacher_entropy_weight
"""


def find_checkpoint(work: Path, method: str, config: HeadConfig, recipe: Recipe, n_tokens: int) -> Path:
    """Where a run keeps its checkpoint. One that was begun in format 1 goes on as it was, so `config` is changed."""

    def path(left_out: Collection[str] = ()) -> Path:
        parts = (
            _hashed(config.settings(), type(config)().settings(), _CONFIG.split()),
            _hashed(asdict(recipe), asdict(type(recipe)()), _RECIPE.split()),
        )
        run = [{name: value for name, value in part.items() if name not in left_out} for part in parts]
        return work / f"{method}-{hashlib.sha256(json.dumps([*run, n_tokens]).encode()).hexdigest()[:12]}.safetensors"

    newer = _NOT_IN_FORMAT_1.split()
    if all(getattr(recipe, name, None) == getattr(Recipe, name, None) for name in newer) and path(newer).exists():
        config.followers = False
        return path(newer)
    return path()


def _hashed(settings: Mapping[str, Any], defaults: Mapping[str, Any], listed: list[str]) -> dict[str, Any]:
    others = sorted(name for name in settings.keys() - set(listed) if settings[name] != defaults[name])
    return {name: settings[name] for name in [*listed, *others] if name in settings}
