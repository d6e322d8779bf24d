"""The first step of training: fill a store with the target's answers and states."""

from __future__ import annotations

import json
import logging
import math
import time
from collections.abc import Iterator, Sequence
from typing import Any

from accelerate import PartialState
from transformers import PreTrainedModel

from .. import hub
from ..chats import token_ids
from ..drafters.target import Target
from ..models.families import max_positions
from .answers import Answer, answer
from .progress import Progress
from .prompts import Chat, digest
from .recipe import Recipe
from .store import StateStore

logger = logging.getLogger(__name__)

ANSWERS = "answers.jsonl"
_SHARD_TOKENS, _SHARD_SECONDS = 16_384, 120.0  # a shard is written at either, which bounds what a kill can lose


def open_store(
    model: PreTrainedModel,
    target: Target,
    chats: Sequence[Chat],
    folder: hub.StrPath,
    layers: Sequence[int],
    recipe: Recipe,
) -> StateStore:
    settings = {
        "target": [
            target.name,
            target.fingerprint,
            model.config.get_text_config().hidden_size,
            model.config.get_text_config().num_hidden_layers,
        ],
        "target weights": [target.sketch, sum(parameter.numel() for parameter in model.parameters())],
        "prompts": digest(chats),
        "answer settings": [recipe.use_answers, recipe.max_new_tokens, recipe.temperature, recipe.seed],
    }
    store = StateStore(folder, settings, layers)
    if not store.shards and (store.folder / ANSWERS).exists():
        raise ValueError(f"{store.folder / ANSWERS} would be replaced: use another work folder")
    return store


def collect(
    model: PreTrainedModel,
    target: Target,
    chats: Sequence[Chat],
    store: StateStore,
    recipe: Recipe,
    seconds: float = math.inf,
) -> None:
    """Answer the prompts that the store lacks, until the target has spent `seconds` on it in all.

    Processes share the prompts among them. The answers are also written as text, to `answers.jsonl`.
    """
    processes, start, done = PartialState(), time.monotonic(), store.indices
    processes.wait_for_everyone()  # so that all have seen the same shards
    missing = [index for index in range(len(chats)) if index not in done]
    own = missing[processes.process_index :: processes.num_processes]
    window = max_positions(model) or math.inf
    longest = min(recipe.max_prompt_tokens, window - recipe.max_new_tokens)
    skipped: list[int] = []

    def prompts() -> Iterator[Answer]:
        for started, index in enumerate(own):
            # However short the budget, there must be something to train on and something to validate.
            if store.seconds + time.monotonic() - start > seconds and len(done) + started - len(skipped) >= 2:
                return
            chat = chats[index]
            if not 0 < len(prompt := token_ids(chat.messages, target.tokenizer, is_trusted=True)) <= longest:
                skipped.append(index)
            elif recipe.use_answers and chat.answer:
                yield Answer(index, prompt, target.tokenizer.encode(chat.answer, add_special_tokens=False))
            else:
                yield Answer(index, prompt)

    answers = answer(
        model,
        prompts(),
        layers=store.layers,
        batch_size=recipe.answer_batch_size,
        max_new_tokens=recipe.max_new_tokens,
        temperature=recipe.temperature,
        seed=recipe.seed,
        keeps_prompts=store.keeps_prompts,
    )
    pending: list[Answer] = []
    since = start

    def share_done(answered: int) -> float:
        spent = store.seconds + time.monotonic() - start
        return max(1 - (len(own) - answered) * processes.num_processes / len(chats), spent / max(seconds, 1e-3))

    with Progress("Answering", share_done(0), is_shown=processes.is_main_process and bool(own)) as bar:
        for count, row in enumerate(answers, 1):
            pending.append(row)
            bar.show(share_done(count + len(skipped)), f"{len(done) + count * processes.num_processes:,} answers")
            elapsed = time.monotonic() - since
            if elapsed > _SHARD_SECONDS or sum(len(row.tokens) for row in pending) >= _SHARD_TOKENS:
                store.add(pending, elapsed / processes.num_processes)
                pending, since = [], since + elapsed
    if pending:
        store.add(pending, (time.monotonic() - since) / processes.num_processes)
    if skipped:
        logger.warning("Left out %d prompts of more than %d tokens.", len(skipped), longest)
    processes.wait_for_everyone()
    store.reload()
    if processes.is_main_process and store.shards:
        _write_text(store, chats, target.tokenizer)


def _write_text(store: StateStore, chats: Sequence[Chat], tokenizer: Any) -> None:
    lines = (
        json.dumps({"messages": [*chats[index].messages, {"role": "assistant", "content": tokenizer.decode(tokens)}]})
        for index, _, tokens in sorted(store.answers())
    )
    hub.write_text(store.folder / ANSWERS, "".join(f"{line}\n" for line in lines))
