"""Handing a prepared call to stock generation."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ..decoding.stats import Stats


def run_stock(model: Any, method: str, input_ids: Tensor, arguments: dict[str, Any], stats: Stats) -> Any:
    output = getattr(type(model), method)(model, input_ids, **arguments)
    count_stock_tokens(model, input_ids, arguments.get("attention_mask"), output, stats)
    return output


def count_stock_tokens(model: Any, input_ids: Any, mask: Any, output: Any, stats: Stats) -> None:
    """Fill in the counts that can be read off a stock result. Padding after a row's end counts as new tokens."""
    sequences = getattr(output, "sequences", output)
    if isinstance(input_ids, Tensor) and input_ids.ndim == 2 and isinstance(sequences, Tensor) and sequences.ndim == 2:
        stats.prompt_tokens = stats.prefilled_tokens = input_ids.numel() if mask is None else int(mask.sum())
        start = 1 if model.config.is_encoder_decoder else input_ids.shape[1]
        stats.new_tokens = sequences[:, start:].numel()
