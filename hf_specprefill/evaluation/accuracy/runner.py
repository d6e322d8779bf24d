"""Compressing each example by each method, and putting the result to a target model."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from tqdm.auto import tqdm

from ...chats import token_ids
from ...compression import Compressed, Compressor, load_compressor
from ...compression.cross_encoder import CrossEncoder
from ...compression.options import METHODS, Options
from ...models.families import max_positions
from .baselines import BASELINES, PassageReranker
from .examples import Example
from .journal import Journal, Result
from .metrics import contains, recall

if TYPE_CHECKING:
    from transformers import PreTrainedModel

FULL = "full"
_CROSS_ENCODER = "cross-encoder"
# Deep readers come first, since a shallower one can then reuse their work.
ALL_METHODS = (FULL, "specprefill", "ehpc", "auto", _CROSS_ENCODER, *BASELINES)
_SCORER_CACHE_BYTES = 2 << 30  # so that a long haystack is read once for all its questions
_JOIN_TOKENS = 4  # tokens may merge differently where the context meets the rest of the prompt


def plan(methods: Sequence[str], keeps: Sequence[float]) -> list[tuple[str, float]]:
    """The (method, keep) pairs to run, checked."""
    if unknown := [method for method in methods if method not in ALL_METHODS]:
        raise ValueError(f"unknown method {unknown[0]!r}; the methods are {', '.join(ALL_METHODS)}")
    for keep in keeps:
        Options(keep=keep)
    chosen = [method for method in ALL_METHODS if method in methods]
    return [(method, keep) for method in chosen for keep in ([1.0] if method == FULL else dict.fromkeys(keeps))]


class Evaluator:
    """Without a `model`, only the survival of the answer's text is measured."""

    def __init__(self, tokenizer: Any, scorer: Any, model: PreTrainedModel = None, device: Any = None) -> None:
        self._tokenizer, self._scorer, self._model, self._device = tokenizer, scorer, model, device
        self._context_window = None if model is None else max_positions(model)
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
            kept=float(recall(shorter.text, example.steps) == 1)
            if example.steps
            else holds(shorter.text, example.answers),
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
        if self._context_window is not None:
            frame = len(self._prompt_ids(example, "")) - len(self._tokenizer.tokenize(example.question))
            room = self._context_window - example.style.new_tokens - frame - _JOIN_TOKENS
        compressor = self._compressor("truncate" if method == FULL else method)
        return compressor.with_options(keep=keep, max_prompt_tokens=room).compress(example.context, question, pin)

    def _compressor(self, method: str) -> Compressor:
        if method not in self._compressors:
            self._compressors[method] = self._load(method)
        return self._compressors[method]

    def _load(self, method: str) -> Compressor:
        if method in BASELINES:
            return load_compressor(self._tokenizer, scorer=BASELINES[method])
        if method == _CROSS_ENCODER:
            if not isinstance(encoder := self._compressor("auto").scorer, CrossEncoder):
                raise ValueError("the method cross-encoder needs a cross-encoder as --scorer")
            return load_compressor(self._tokenizer, scorer=PassageReranker(encoder))
        # The methods share one model and its cache, except that by default `auto` has a cross-encoder.
        for other, compressor in self._compressors.items():
            if other in METHODS and (self._scorer is not None or "auto" not in (method, other)):
                return compressor.with_options(method=method)
        options = {"method": method, "device": self._device, "cache_bytes": _SCORER_CACHE_BYTES}
        return load_compressor(self._tokenizer, scorer=self._scorer, **options)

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
