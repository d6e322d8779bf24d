"""The target answers prompts in batches, and its states are noted on the way, so that no text is read twice."""

from __future__ import annotations

import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..compat.options import end_token_ids
from ..engine.cache.prefixes import PrefixCache, WeightsVersion
from ..engine.cache.state import SequenceState, pack_tokens
from ..engine.engine import Engine
from ..engine.passes import Pass, PassOptions

LABELS = 16  # the target's likeliest tokens, kept for each position and sampled among

_PASS_TOKENS = 1024  # a pass takes no further prompts once it is this long
_KEPT_BYTES = 256 << 20  # of finished prompts, for the template and system text that later ones share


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
    prompt_states: list[Tensor] = field(default_factory=list)
    """If they are kept, one tensor [prompt tokens - 1, layers, hidden size]."""
    top_tokens: list[Sequence[int]] = field(default_factory=list)
    top_probabilities: list[Sequence[float]] = field(default_factory=list)


def answer(
    model: PreTrainedModel,
    prompts: Iterable[Answer],
    *,
    layers: Sequence[int],
    batch_size: int,
    max_new_tokens: int,
    temperature: float,
    seed: int = 0,
    keeps_prompts: bool = False,
) -> Iterator[Answer]:
    """Fill in each of `prompts`, and yield it as soon as it is complete. A finished row makes way for the next."""
    engine, prefixes = Engine(model), PrefixCache(0 if keeps_prompts else _KEPT_BYTES)
    version = WeightsVersion()  # the target is frozen, and these prefixes end with this call
    ends = end_token_ids(model.generation_config)
    waiting = iter(prompts)
    running: list[tuple[Answer, SequenceState]] = []
    while True:
        batch = Pass(PassOptions(tapped=set(layers), taps_all=keeps_prompts))
        shares = [batch.add_chain(state, row.tokens[-1:]) for row, state in running]
        while len(running) < batch_size and len(batch.tokens) < _PASS_TOKENS and (row := next(waiting, None)):
            token_keys = pack_tokens(row.prompt[:-1], range(len(row.prompt) - 1))
            state = prefixes.acquire(token_keys, version, None, len(row.prompt) + max_new_tokens)
            state.truncate(state.length)  # to where recurrent layers can go on
            given = list(row.given or ())[:max_new_tokens][:-1]
            shares.append(batch.add_chain(state, row.prompt[state.length :] + given, n_wanted=1 + len(given)))
            running.append((row, state))
            batch.is_prefill = True
        if not running:
            return
        result = engine.run(batch)
        assert result.logits is not None
        hidden_states = torch.stack([result.hidden_states[layer].cpu() for layer in layers], 1)
        tokens, probabilities = engine.backend.top(result.logits, min(LABELS, result.logits.shape[1]))
        answering, running, first = running, [], 0
        for (row, state), segment, share in zip(answering, batch.segments, shares, strict=True):
            state.commit(range(segment.count))
            if keeps_prompts and not row.tokens:
                own = slice(first, first + len(row.prompt) - 1)
                row.prompt_states = [torch.stack([result.all_hidden_states[layer][own].cpu() for layer in layers], 1)]
            first += segment.count
            for index in range(share.start, share.stop):
                _append(row, hidden_states[index], tokens[index], probabilities[index], temperature, seed)
            if row.given or row.tokens[-1] in ends or len(row.tokens) >= max_new_tokens:
                state.truncate(len(row.prompt))
                prefixes.release([state])
                yield row
            else:
                running.append((row, state))


def _append(
    row: Answer, state: Tensor, tokens: Sequence[int], probabilities: Sequence[float], temperature: float, seed: int
) -> None:
    step = len(row.tokens)
    if row.given:
        token = row.given[step]
    elif temperature:
        # Seeded by the place alone, so that an answer does not depend on its batch or on an interruption.
        weights = [(p / probabilities[0]) ** (1 / temperature) for p in probabilities]
        (token,) = random.Random(f"{seed} {row.index} {step}").choices(tokens, weights)
    else:
        token = tokens[0]
    row.tokens.append(token)
    row.states.append(state.clone())
    row.top_tokens.append(tokens)
    row.top_probabilities.append(probabilities)
