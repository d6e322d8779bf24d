"""A small language model as a drafter."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..checks import check_count
from ..engine.cache.prefixes import PrefixAccess
from ..engine.engine import Engine, EngineHolder
from ..engine.prefill import Prefill
from ..engine.runners.view import in_eval_mode
from ..errors import Unsupported
from ..models.families import is_sharded, max_positions
from .base import Context, Drafter, Guess, Source
from .suffix import common_prefix
from .target import Target

_BRANCHES = 4
_HOPELESS = 0.3  # the chain ends once the draft model gives it less than this
_UNCACHED_TOKENS = 64
_OVERLAP = 8  # target tokens of real text that a translated draft is tokenized after


class ModelDrafter(Drafter):
    """Drafts a chain of up to `depth` tokens with `model`, and offers its runners-up as branches.

    The model may have another `tokenizer` (by default, the one stored with it), in which case drafts pass through
    text and have no branches. It reads the last `window` tokens at most (by default, as many as it can).
    """

    drafter_type = "model"

    def __init__(
        self, model: PreTrainedModel, *, tokenizer: Any = None, depth: int = 6, window: int | None = None
    ) -> None:
        if not isinstance(model, PreTrainedModel) or not model.can_generate() or model.config.is_encoder_decoder:
            raise ValueError(f"ModelDrafter takes a loaded causal language model, not {type(model).__name__}")
        self.model = model
        if is_sharded(model):
            raise ValueError("a draft model cannot be sharded over processes, since only the first of them drafts")
        self.engine = EngineHolder()
        self.own = Target(model.config, tokenizer)
        longest = max_positions(model) or 2048
        self.window = longest if window is None else check_count("window", window, 4, longest)
        self.depth = min(check_count("depth", depth, 1, 64), self.window // 4)

    def _translates(self, target: Target) -> bool:
        if self.own.fingerprint is not None and target.fingerprint is not None:
            return self.own.fingerprint != target.fingerprint
        if self.own.vocab_size != target.vocab_size:
            self.own.require_tokenizer("a ModelDrafter with another vocabulary")
            target.require_tokenizer("a ModelDrafter with another vocabulary")
        return False

    def bind(self, target: Target) -> None:
        self._translates(target)
        super().bind(target)

    def start(self, prompt: Sequence[int], target: Target) -> list[Source]:
        return [_ModelSource(self, list(prompt), target.tokenizer if self._translates(target) else None)]


class _Reader:
    """Gives the draft model's logits after any text, reusing its state for the previous text."""

    def __init__(self, drafter: ModelDrafter, prefixes: PrefixAccess) -> None:
        # Dropout would draw from the generator that the target samples with.
        self._model, self._prefixes = in_eval_mode(drafter.model), prefixes
        self._text: list[int] = []
        self._prefill: Prefill | None = None
        self.engine: Engine | None = None
        with suppress(Unsupported):
            self.engine = drafter.engine.get(self._model)

    @torch.no_grad()
    def logits(self, text: list[int]) -> Tensor:
        if self.engine is not None:
            with suppress(Unsupported):
                return self._cached_logits(self.engine, text)
            self.engine = None
        # A model that we cannot run has a cache that we cannot rewind, so it rereads its last few tokens every time.
        parameters = inspect.signature(self._model.forward).parameters
        last_only = {"logits_to_keep": 1} if "logits_to_keep" in parameters else {}
        tokens = torch.tensor([text[-_UNCACHED_TOKENS:]], device=self._model.device)
        return self._model(tokens, use_cache=False, **last_only).logits[0, -1]

    def _cached_logits(self, engine: Engine, text: list[int]) -> Tensor:
        if self._prefill is None:
            prefill = Prefill(engine, text, prefixes=self._prefixes)
            prefill.run()
            self._prefill, result = prefill, prefill.result
        else:
            (state := self._prefill.state).truncate(common_prefix(self._text, text[:-1]))
            result = engine.extend(state, text[state.length :])
        self._text = text
        assert result.logits is not None
        return result.logits[0]

    def snapshot(self) -> None:
        """The text so far is real. A recurrent model comes back to here when its drafts are rejected."""
        if self._prefill is not None:
            self._prefill.state.snapshot()

    def close(self) -> None:
        if self._prefill is not None:
            self._prefill.close()


class _ModelSource(Source):
    name = "model"

    def __init__(self, drafter: ModelDrafter, text: list[int], target_tokenizer: Any) -> None:
        self._drafter, self._text, self._target_tokenizer = drafter, text, target_tokenizer
        self._reader: _Reader | None = None
        self._prefixes: PrefixAccess = lambda: None
        self._first = 0  # where the window starts, in the draft model's tokens
        self._guesses: dict[Context, Guess] = {}  # by drafted path
        self._translation: list[int] = []
        self._translated = 0

    def use_prefix_cache(self, access: PrefixAccess) -> None:
        self._prefixes = access

    def extend(self, tokens: Sequence[int]) -> None:
        self._text += tokens

    def close(self) -> None:
        if self._reader is not None:
            self._reader.close()

    def prepare(self, max_depth: int) -> None:
        drafter = self._drafter
        self._reader = self._reader or _Reader(drafter, self._prefixes)
        text = self._text if self._target_tokenizer is None else self._translate()
        # The window jumps by a half, so that the cache stays valid in between.
        if len(text) - self._first + drafter.depth > drafter.window or len(text) <= self._first:
            self._first = max(0, len(text) - drafter.window // 2)
        vocab_size = drafter.own.vocab_size
        window = [token for token in text[self._first :] if token < vocab_size]
        chain: list[int] = []
        self._guesses, likelihood = {}, 1.0
        while window and len(chain) < min(max_depth, drafter.depth) and likelihood >= _HOPELESS:
            top = self._reader.logits(window + chain).float().softmax(-1).nan_to_num().topk(min(_BRANCHES, vocab_size))
            if not chain:
                self._reader.snapshot()
            tokens, probabilities = top.indices.tolist(), top.values.tolist()
            self._guesses[tuple(chain)] = ("next", tokens, probabilities)
            chain.append(tokens[0])
            likelihood *= probabilities[0] ** 0.5
        if self._target_tokenizer is not None:
            self._guesses = self._translate_back(text, chain)

    def _translate(self) -> list[int]:
        """The text in the draft model's tokens. Only its end is tokenized again, since only that can change."""
        tokenizer, new = self._drafter.own.tokenizer, self._text[self._translated :]
        before = self._text[max(0, self._translated - _OVERLAP) : self._translated]
        added = self._target_tokenizer.decode(before + new)[len(self._target_tokenizer.decode(before)) :]
        if added and not added.endswith("\N{REPLACEMENT CHARACTER}"):  # else wait for the rest of the character
            tail = tokenizer.decode(self._translation[-_OVERLAP:])
            old, longer = (
                tokenizer.encode(part, add_special_tokens=False, verbose=False) for part in (tail, tail + added)
            )
            shared = common_prefix(old, longer)
            self._translation[max(0, len(self._translation) - (len(old) - shared)) :] = longer[shared:]
            self._translated = len(self._text)
        return self._translation

    def _translate_back(self, text: list[int], chain: list[int]) -> dict[Context, Guess]:
        tokenizer, target = self._drafter.own.tokenizer, self._target_tokenizer
        added = tokenizer.decode(text[-_OVERLAP:] + chain)[len(tokenizer.decode(text[-_OVERLAP:])) :]
        tail = target.decode(self._text[-_OVERLAP:])
        old, longer = (target.encode(part, add_special_tokens=False) for part in (tail, tail + added))
        drafts = longer[len(old) :] if longer[: len(old)] == old else target.encode(added, add_special_tokens=False)
        confidences = [probabilities[0] for _, _, probabilities in self._guesses.values()]
        return {
            tuple(drafts[:depth]): ("translated", [token], [confidences[depth * len(chain) // len(drafts)]])
            for depth, token in enumerate(drafts)
        }

    def guess(self, context: Context, depth: int) -> Sequence[Guess]:
        guess = self._guesses.get(context[len(context) - depth :])
        return [guess] if guess else []
