"""What a whole step of `generate` costs: in stock generation, eager and compiled, and in ours with its drafting."""

from __future__ import annotations

import statistics
import warnings
from itertools import pairwise
from typing import Any

import torch
from transformers import CompileConfig, PreTrainedModel

from ..integration.api import disable, enable, last_stats
from .setups import WrongDrafter
from .speed import Clock

_WARM_UP, _TIMED = 6, 24  # steps; compiled code and graphs are made during the first ones


def step_seconds(model: PreTrainedModel, context: int, n_nodes: int) -> tuple[dict[str, float | None], bool]:
    """The median step after `context` tokens, or None where it failed, and whether our passes were captured.

    Every draft is wrong, so each step gives one token.
    """
    generator = torch.Generator().manual_seed(0)
    prompt = torch.randint(model.config.vocab_size, (1, context), generator=generator).to(model.device)
    compiling = CompileConfig()
    compiling._compile_all_devices = True  # so that the column is what it says on a CPU too

    def median_step(**options: Any) -> float | None:
        clock, n_steps = Clock(), _WARM_UP + _TIMED
        try:
            # The answer must have room for the deepest tree up to the last step that is timed.
            model.generate(prompt, max_new_tokens=n_steps + n_nodes, eos_token_id=None, streamer=clock, **options)
            return statistics.median(end - start for start, end in pairwise(clock.times[_WARM_UP:n_steps]))
        except RuntimeError as error:  # the compiler's errors, and a lack of memory
            warnings.warn(f"one way of taking a step could not be timed: {error}", stacklevel=2)
            return None

    seconds = {"stock": median_step()}
    seconds["compiled"] = median_step(cache_implementation="static", compile_config=compiling)
    vars(model).pop("_cache", None)  # stock keeps its static cache
    enable(model, WrongDrafter(), prefix_cache=0)
    try:
        seconds |= {"one_token": median_step(tree_size=1), "tree": median_step(tree_size=n_nodes)}
        stats = last_stats(model)
        return seconds, bool(stats and stats.captured_passes)
    finally:
        disable(model)
