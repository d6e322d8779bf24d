"""The drafter protocol. It is public but provisional.

A `Drafter` lives across calls. For each row of a call it starts one or more `Source`s, which guess the token after
any context that the planner asks about. Guesses need not be right or calibrated: the ranker learns what each kind
is worth, and the target checks every token. A source whose guesses need a network derives from `NeuralSource`.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn

from torch import Tensor

from ..engine.cache.prefixes import PrefixAccess, PrefixCache
from ..engine.passes import HiddenSpan
from .costs import CostCurve
from .ranker import DraftRanker
from .target import Target
from .throttle_history import ThrottleHistory
from .weights import Weights

if TYPE_CHECKING:
    from transformers import PreTrainedModel

Context = tuple[int, ...]
CONTEXT = 32  # real tokens at the start of every context, where the text has that many

Guess = tuple[Hashable, Sequence[int], Sequence[float]]
"""A kind of evidence (a string or an int, from a small set), distinct tokens, and a probability for each."""

# Held while drafters' shared tables are read or changed. Drafting is Python, so one lock costs no parallelism.
LOCK = threading.RLock()


@dataclass(frozen=True)
class Verified:
    """What the target made of each node of a tree, rejected ones included."""

    contexts: Sequence[Context]  # each ends with its node's token
    top_tokens: Sequence[Sequence[int]]
    top_probabilities: Sequence[Sequence[float]]  # normalised among the top tokens
    last: int  # the last node that was accepted


@dataclass(frozen=True)
class Needs:
    """What a drafter reads of the target besides its tokens."""

    layers: frozenset[int] = frozenset()
    """Layers whose hidden states go to `Source.read`. Layer `i` is transformers' `hidden_states[i + 1]`."""
    spec_token: Tensor | None = None
    """An input embedding that the target may be given after a node, as OWL's [SPEC]. Nothing else attends to it."""
    readers: Mapping[str, Callable[[HiddenSpan, Weights], None]] = field(default_factory=dict)
    """For sources that read every position, by their names. Unless its source is paused, a reader is shown the prompt
    during the prefill, and `States.span` then has the hidden states of every accepted token."""
    rounded_copy: bool = False
    """Whether a 4-bit copy of the target is to draft for it."""


@dataclass(frozen=True)
class States:
    """The target's hidden states [hidden size] at the position before the newest token, by layer."""

    layers: Mapping[int, Tensor]
    weights: Weights
    spec_token: tuple[Tensor, Mapping[int, Tensor]] | None = None
    """If that position had a spec token after it: the embedding that was put there, and the spec token's states."""
    span: HiddenSpan | None = None
    """All the tokens that the pass has added to the row's sequence, of which that position is the last."""


class Source:
    """One drafter's state for one row of one call."""

    name: str = "custom"
    ranker_prior: str | None = None  # the built-in source whose starting weights it gets, if not its namesake
    top_k: int = 0  # how many of the target's top tokens `observe` needs; 0 if it is not to be called
    exclusive: bool = False  # whether it never guesses in the same pass as another source
    is_certain: bool = False  # whether its first guess replaces those of all other sources
    spec_token_gain: float = 0.0  # tokens that a spec token would add to the next pass; inf asks for all spec tokens

    def use_prefix_cache(self, access: PrefixAccess) -> None:
        """Learn where a draft model may keep what it has read. It comes right after `Drafter.start`."""

    def prepare(self, max_depth: int) -> None:
        """Do the slow work for a tree of `max_depth` drafts. It runs without the lock, and is skipped with `guess`."""

    def guess(self, context: Context, depth: int) -> Sequence[Guess]:
        """Guess the token after `context`, whose last `depth` tokens are drafts."""
        raise NotImplementedError

    def observe(self, verified: Verified) -> None:
        """See the outcome of a pass, before `extend`."""

    def read(self, states: States) -> None:
        """See the states that the drafter `needs`, before `extend`."""

    def extend(self, tokens: Sequence[int]) -> None:
        """Take in newly generated tokens."""

    def close(self) -> None:
        """The row has ended, in whatever way."""


class _Anything:
    def __eq__(self, other: object) -> bool:
        return True


class Drafter:
    """The base class of everything that can be passed as `assistant_model`."""

    target: Target | None = None
    drafter_type: ClassVar[str] = "custom"

    def start(self, prompt: Sequence[int], target: Target) -> list[Source]:
        """Begin a row. `prompt` is the caller's, without padding."""
        raise NotImplementedError

    def bind(self, target: Target) -> None:
        """Attach to a model, or raise `ValueError` if this drafter does not fit it."""
        self.target = target

    def bound_to(self, model: PreTrainedModel, tokenizer: Any = None) -> Target:
        """The model as this drafter knows it. A drafter binds on first use, and again when it meets another model."""
        target = self.target
        if target is None or target.config is not model.config or (tokenizer is not None and target.tokenizer is None):
            self.bind(target := Target.of(model, tokenizer))
        return target

    def reset(self) -> None:
        """Forget earlier requests, and the prefixes of the models that this drafter has served, also on disk.

        Pass timings hold nothing of those requests and are kept.
        """
        with LOCK:
            self.rankers.clear()
            self.throttle_histories.clear()
            served = list(self._prefix_caches)
        for prefixes in served:
            prefixes.clear()
            if prefixes.folder:
                prefixes.folder.shrink(0)

    def clear_on_reset(self, prefixes: PrefixCache) -> None:
        with LOCK:
            self._prefix_caches.add(prefixes)

    @cached_property
    def _prefix_caches(self) -> weakref.WeakSet[PrefixCache]:
        return weakref.WeakSet()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_prefix_caches"}

    @property
    def is_private(self) -> bool:
        """Whether this drafter was given `memory=0`, which promises that its calls leave no trace for others."""
        return getattr(self, "memory", None) == 0

    @property
    def needs(self) -> Needs:
        return Needs()

    @cached_property
    def rankers(self) -> dict[str, DraftRanker]:
        """What each kind of guess has been worth, for "greedy" and for "sampled" decoding."""
        return {}

    @cached_property
    def throttle_histories(self) -> dict[str, ThrottleHistory]:
        """Whether each source has paid for its time, by name."""
        return {}

    @cached_property
    def costs(self) -> dict[str, CostCurve]:
        """Measured pass times, by model, backend and context length."""
        return {}

    def cost_curve(self, setup: str, context: int, free_tokens: float) -> CostCurve:
        """The curve of a model on a backend, which `setup` names, at about this context length."""
        key = f"{setup}, up to {1024 * 4 ** (((context // 1024).bit_length() + 1) // 2)} tokens"
        with LOCK:
            if key not in self.costs:
                self.costs[key] = CostCurve(free_tokens=free_tokens)
            return self.costs[key]

    @property
    def config(self) -> Any:
        """The target's config, which pipelines compare with the model's. Before binding it matches any model."""
        if self.target is not None:
            return self.target.config
        names = ("vocab_size", "bos_token_id", "eos_token_id", "pad_token_id")
        text = SimpleNamespace(**dict.fromkeys(names, _Anything()))
        return SimpleNamespace(is_encoder_decoder=False, get_text_config=lambda **_: text)

    @property
    def device(self) -> NoReturn:
        # The first thing that stock assisted generation asks of an assistant.
        raise NotEnabled("this model does not take drafters yet: call hf_specprefill.enable(model) first")


class NoDrafter(Drafter):
    """Stands in when `draft_text` or a grammar is the only thing to draft from."""

    def start(self, prompt: Sequence[int], target: Target) -> list[Source]:
        return []


class NotEnabled(ValueError, AttributeError):
    """Also an AttributeError, so that `hasattr` and debuggers can look at a drafter."""
