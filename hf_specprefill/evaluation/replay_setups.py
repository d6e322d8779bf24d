"""The set-ups that answer the turns of a replayed chat. Each keeps its own cache from one turn to the next."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from transformers import DynamicCache, PreTrainedModel, pipeline

from ..chats import Messages
from ..compat.options import end_token_ids
from ..compat.versions import CACHE
from ..drafters.suffix import common_prefix
from ..integration.api import enable, last_stats
from .peer import LOOKUPS, LlamaCpp

OURS, NO_REUSE = "ours", "ours-no-reuse"
STOCK = ("stock", "stock-fp32")
LLAMA_CPP = (*LOOKUPS, "llama.cpp-flash")
NAMES = (OURS, NO_REUSE, *STOCK, *LLAMA_CPP)


@dataclass(frozen=True)
class Turn:
    """The recorded history before one assistant message, as messages and as tokens, and that message's length."""

    conversation: int
    messages: Messages
    prompt: list[int]
    answer_tokens: int


@dataclass(frozen=True)
class Answer:
    tokens: list[int]
    prefilled_tokens: int
    backend: str
    fallback: str | None = None


class Setup(Protocol):
    def answer(self, turn: Turn) -> Answer:
        """Exactly `turn.answer_tokens` greedy tokens, none of which is an end token."""

    def restore(self, tokens: list[int]) -> None:
        """Put tokens into the cache that an interrupted replay had there."""


def make_setup(name: str, model: PreTrainedModel, tokenizer: Any, turns: Sequence[Turn], drafter: str | None) -> Setup:
    if name in LLAMA_CPP:
        return _LlamaCpp(name, model, max(len(turn.prompt) + turn.answer_tokens for turn in turns))
    if name == "stock-fp32":
        return _Stock(copy.deepcopy(model).float(), tokenizer)
    twin = copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})  # shares the weights
    return _Stock(twin, tokenizer) if name == "stock" else _Ours(twin, tokenizer, drafter, reuse=name == OURS)


class _Pipeline:
    def __init__(self, model: PreTrainedModel, tokenizer: Any) -> None:
        self._model = model
        self._pipeline = pipeline("text-generation", model=model, tokenizer=tokenizer, device=model.device)
        self._prefill([0])  # reads the weights from disk before anything is timed

    def _prefill(self, tokens: list[int], **options: Any) -> None:
        ids = torch.tensor([tokens], device=self._model.device)
        self._model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=1, do_sample=False, **options)

    def _generate(self, turn: Turn, **options: Any) -> list[int]:
        (result,) = self._pipeline(
            turn.messages,
            continue_final_message=False,
            return_tensors=True,
            do_sample=False,
            min_new_tokens=turn.answer_tokens,
            max_new_tokens=turn.answer_tokens,
            **options,
        )
        tokens = result["generated_token_ids"]
        if tokens[: len(turn.prompt)] != turn.prompt:
            raise ValueError("the pipeline made another prompt of a turn than the chat template had made before")
        return tokens[len(turn.prompt) :]


class _Ours(_Pipeline):
    def __init__(self, model: PreTrainedModel, tokenizer: Any, drafter: str | None, *, reuse: bool) -> None:
        super().__init__(model, tokenizer)
        self._reuse = reuse
        enable(self._pipeline, drafter or "auto", prefix_cache="auto" if reuse else 0)

    def answer(self, turn: Turn) -> Answer:
        tokens, stats = self._generate(turn), last_stats(self._model)
        assert stats is not None
        return Answer(tokens, stats.prefilled_tokens, stats.backend, stats.fallback)

    def restore(self, tokens: list[int]) -> None:
        if self._reuse:
            self._prefill(tokens)


class _Stock(_Pipeline):
    """Unmodified transformers, with one `DynamicCache` that is cropped to what it shares with the next prompt."""

    def __init__(self, model: PreTrainedModel, tokenizer: Any) -> None:
        super().__init__(model, tokenizer)
        self._cache, self._cached = DynamicCache(), list[int]()

    def answer(self, turn: Turn) -> Answer:
        reused = common_prefix(self._cached, turn.prompt[:-1])  # the last token is needed for its logits
        if not reused:
            self._cache = DynamicCache()
        elif reused < len(self._cached):
            self._cache.crop(reused - len(self._cached))
        tokens = self._generate(turn, **{CACHE: self._cache})
        self._cached = turn.prompt + tokens[:-1]
        return Answer(tokens, len(turn.prompt) - reused, "stock")

    def restore(self, tokens: list[int]) -> None:
        self._cache, self._cached = DynamicCache(), tokens
        self._prefill(tokens, **{CACHE: self._cache})


class _LlamaCpp:
    """As its server does, llama.cpp keeps the start that its cache shares with the next prompt."""

    def __init__(self, name: str, model: PreTrainedModel, longest: int) -> None:
        self._peer, self._lookup = LlamaCpp(model, longest, flash=name == "llama.cpp-flash"), LOOKUPS.get(name, 0)
        self._end_tokens = end_token_ids(model.generation_config)

    def answer(self, turn: Turn) -> Answer:
        self._peer.rewind(reused := common_prefix(self._peer.tokens, turn.prompt[:-1]))
        options = {"do_sample": False, "min_new_tokens": turn.answer_tokens, "max_new_tokens": turn.answer_tokens}
        passes = self._peer.generate(turn.prompt, self._lookup, self._end_tokens, options, seed=0)
        return Answer([token for tokens in passes for token in tokens], len(turn.prompt) - reused, "llama.cpp")

    def restore(self, tokens: list[int]) -> None:
        self._peer.hold(tokens)
