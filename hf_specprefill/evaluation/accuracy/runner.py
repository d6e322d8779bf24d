"""Compressing each example by each method, and putting the result to a target model."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from tqdm.auto import tqdm

from ...chats import token_ids
from ...compression import Compressed, Compressor, load_compressor
from ...compression.options import METHODS, Options
from ...models.families import max_positions
from .baselines import BASELINES
from .examples import Example
from .journal import Journal, Result
from .metrics import contains, recall

FULL = "full"
# Deep readers come first, since a shallower one can then reuse their work.
ALL_METHODS = (FULL, "specprefill", "ehpc", "auto", *BASELINES)
_JOIN_TOKENS = 4  # tokens may merge differently where the context meets the rest of the prompt


def plan(methods: Sequence[str], keeps: Sequence[float]) -> list[tuple[str, float]]:
    """The (method, keep) pairs to run, checked."""
    if unknown := [method for method in methods if method not in ALL_METHODS]:
        raise ValueError(f"unknown method {unknown[0]!r}; the methods are {', '.join(ALL_METHODS)}")
    for keep in keeps:
        Options(keep=keep)
    chosen = [method for method in ALL_METHODS if method in methods]
    return [(method, keep) for method in chosen for keep in ([1.0] if method == FULL else dict.fromkeys(keeps))]


class Runner:
    """Without a `model`, only the survival of the answer's text is measured."""

    def __init__(self, tokenizer: Any, scorer: Any, model: Any = None) -> None:
        self._tokenizer, self._scorer, self._model = tokenizer, scorer, model
        self._window = None if model is None else max_positions(model)
        self._compressors: dict[str, Compressor] = {}

    def run(self, examples: Sequence[Example], steps: Sequence[tuple[str, float]], journal: Journal) -> list[Result]:
        """A result for every example and step; those already in the journal are not computed again."""
        for example in {example.style.metric: example for example in examples}.values() if self._model else ():
            example.score("")  # a missing library is reported before any work is done
        jobs = [(example, (example.id, *step)) for example in examples for step in steps]
        for example, key in tqdm([job for job in jobs if job[1] not in journal.results], unit="prompt", disable=None):
            journal.add(self._result(example, *key[1:]))
        return [journal.results[key] for _, key in jobs]

    def _result(self, example: Example, method: str, keep: float) -> Result:
        shorter = self._compress(example, method, keep)
        holds = recall if example.style.metric == "recall" else contains
        result = functools.partial(
            Result,
            *(example.id, example.task, method, keep, shorter.original_tokens, shorter.kept_tokens),
            kept=holds(shorter.text, example.answers),
            metric=example.style.metric,
        )
        if self._model is None:
            return result()
        reply = self._reply(example, shorter.text)
        return result(reply=reply, correct=holds(reply, example.answers), score=example.score(reply))

    def _compress(self, example: Example, method: str, keep: float) -> Compressed:
        """A full prompt that overflows the target's window loses its middle."""
        question = example.question
        # A text to be continued has no question but its own end.
        pin = (
            [(max(0, len(example.context) - 400), len(example.context))] if not (question or example.style.chat) else []
        )
        question = question or (example.context[pin[0][0] :] if pin else "")
        room = None
        if self._window is not None:
            frame = len(self._prompt_ids(example, "")) - len(self._tokenizer.tokenize(example.question))
            room = self._window - example.style.new_tokens - frame - _JOIN_TOKENS
        compressor = self._compressor("truncate" if method == FULL else method)
        return compressor.with_options(keep=keep, max_prompt_tokens=room).compress(example.context, question, pin)

    def _compressor(self, method: str) -> Compressor:
        name = "model" if method in METHODS else method
        if name not in self._compressors:
            options = {"scorer": self._scorer, "method": method} if method in METHODS else {"scorer": BASELINES[method]}
            self._compressors[name] = load_compressor(self._tokenizer, **options)
        return self._compressors[name].with_options(method=method) if method in METHODS else self._compressors[name]

    def _prompt_ids(self, example: Example, context: str) -> list[int]:
        prompt = example.prompt(context)
        if not example.style.chat:
            return self._tokenizer(prompt).input_ids
        return token_ids([{"role": "user", "content": prompt}], self._tokenizer)

    def _reply(self, example: Example, context: str) -> str:
        ids = torch.tensor([self._prompt_ids(example, context)], device=self._model.device)
        output = self._model.generate(
            ids, attention_mask=torch.ones_like(ids), do_sample=False, max_new_tokens=example.style.new_tokens
        )
        return self._tokenizer.decode(output[0, ids.shape[1] :], skip_special_tokens=True)
