"""The target answers prompts in batches, and its states are noted on the way, so that no text is read twice."""

from __future__ import annotations

import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..drafters.suffix import common_prefix
from ..kernels.layout import Segment
from ..kernels.packed import PackedModel

LABELS = 16  # the target's likeliest tokens, kept for each position and sampled among

_PASS_TOKENS = 1024  # a pass takes no further prompts once it is this long


@dataclass
class Answer:
    """A prompt and its answer. For each answer token, the target's states and top tokens at the position before it."""

    index: int
    prompt: list[int]
    given: Sequence[int] | None = None
    """An answer to read, in place of one to generate."""
    tokens: list[int] = field(default_factory=list)
    states: list[Tensor] = field(default_factory=list)
    """Each is [layers, hidden size]."""
    top_tokens: list[Sequence[int]] = field(default_factory=list)
    top_probabilities: list[Sequence[float]] = field(default_factory=list)


def answer(
    model: Any,
    prompts: Iterable[Answer],
    *,
    layers: Sequence[int],
    batch_size: int,
    max_new_tokens: int,
    temperature: float,
    seed: int = 0,
) -> Iterator[Answer]:
    """Fill in each of `prompts`, and yield it as soon as it is complete. A finished row makes way for the next."""
    packed = PackedModel(model, rows=batch_size, tapped=layers)
    assert packed.taps is not None
    ends = model.generation_config.eos_token_id
    ends = {ends} if isinstance(ends, int) else set(ends or ())
    waiting, lengths = iter(prompts), packed.cache.lengths
    running: dict[int, Answer] = {}
    previous: list[list[int]] = [[] for _ in range(batch_size)]
    while True:
        tokens: list[int] = []
        positions: list[int] = []
        wanted: list[int] = []
        segments, counts = [], []
        for row in range(batch_size):
            if row in running:
                unread, count = running[row].tokens[-1:], 1
            elif len(tokens) < _PASS_TOKENS and (new := next(waiting, None)) is not None:
                # The row still holds the keys of its last prompt, which has the same template and system text.
                lengths[row] = common_prefix(previous[row], new.prompt[:-1])
                running[row], previous[row] = new, new.prompt
                given = list(new.given or ())[:max_new_tokens][:-1]
                unread, count = new.prompt[lengths[row] :] + given, 1 + len(given)
            else:
                continue
            segments.append(Segment(row, lengths[row], len(unread)))
            tokens += unread
            positions += range(lengths[row], lengths[row] + len(unread))
            wanted += range(len(tokens) - count, len(tokens))
            counts.append(count)
        if not segments:
            return
        logits = packed.run(tokens, positions, segments, wanted)
        by_layer = packed.taps.take()
        states = torch.stack([by_layer[layer].cpu() for layer in layers], 1)
        results = zip(states, *packed.backend.top(logits, min(LABELS, logits.shape[1])), strict=True)
        for segment, count in zip(segments, counts, strict=True):
            lengths[segment.row] += segment.count
            own = running[segment.row]
            for _ in range(count):
                _append(own, *next(results), temperature, seed)
            if own.given or own.tokens[-1] in ends or len(own.tokens) >= max_new_tokens:
                yield running.pop(segment.row)


def _append(
    own: Answer, state: Tensor, tokens: Sequence[int], probabilities: Sequence[float], temperature: float, seed: int
) -> None:
    step = len(own.tokens)
    if own.given:
        token = own.given[step]
    elif temperature:
        # Seeded by the place alone, so that an answer does not depend on its batch or on an interruption.
        weights = [(p / probabilities[0]) ** (1 / temperature) for p in probabilities]
        (token,) = random.Random(f"{seed} {own.index} {step}").choices(tokens, weights)
    else:
        token = tokens[0]
    own.tokens.append(token)
    own.states.append(state.clone())
    own.top_tokens.append(tokens)
    own.top_probabilities.append(probabilities)
