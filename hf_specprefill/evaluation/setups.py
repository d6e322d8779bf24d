"""The set-ups that the speed benchmark compares, by name."""

from __future__ import annotations

import random
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from ..drafters import (
    Context,
    Drafter,
    Guess,
    HowlDrafter,
    HybridDrafter,
    OwlDrafter,
    RecyclingDrafter,
    SelfDrafter,
    Source,
    SuffixDrafter,
    Target,
)
from ..drafters.default import default_drafters, general_ngrams
from ..drafters.stored import StoredDrafter
from ..integration.api import load_drafter
from .peer import PEERS

if TYPE_CHECKING:
    from transformers import PreTrainedModel

STOCK = ("stock", "stock-fp32", "lookup", "assistant")
_WHOLE = (*STOCK, *PEERS, "kernels", "ours", "ours-self", "ours-q4_0", "compressed", "wrong")  # not parts of a sum

_FREE: dict[str, Callable[[Target], list[Drafter]]] = {
    "default": default_drafters,
    "suffix": lambda _: [SuffixDrafter()],
    "recycling": lambda _: [RecyclingDrafter()],
    "ngram": lambda target: [general_ngrams(target)],
    "self": lambda _: [SelfDrafter()],
}
_HEADS = {"dlite": "dlite", "owl": "owl", "owl-spec": "owl", "owl-nospec": "owl", "howl": "owl"}


def parse_setups(text: str) -> list[str]:
    names = list(dict.fromkeys(name.strip() for name in text.split(",")))
    for name in names:
        if name not in _WHOLE and not set(name.split("+")) <= {*_FREE, *_HEADS}:
            raise ValueError(f"the set-up {name!r} is unknown; --help lists them")
    return names


class WrongDrafter(Drafter, Source):
    """Proposes random tokens with full confidence, to show what a useless drafter costs."""

    name = "wrong"

    def start(self, prompt: Sequence[int], target: Target) -> list[Source]:
        self._random, self._vocab_size = random.Random(len(prompt)), target.vocab_size
        return [self]

    def guess(self, context: Context, depth: int) -> Sequence[Guess]:
        return [("guess", [self._random.randrange(self._vocab_size)], [1.0])]


def make_drafter(name: str, model: PreTrainedModel, tokenizer: Any, sources: Sequence[str]) -> Drafter:
    """The drafter of a set-up, which shares nothing with another's. `ours` takes the first of the saved `sources`."""
    if name in ("ours", "ours-self", "ours-q4_0", "compressed"):
        return load_drafter(model, sources[0] if sources else None, tokenizer=tokenizer, self_draft=name == "ours-self")
    if name == "wrong":
        return WrongDrafter()
    target = Target.of(model, tokenizer)
    parts: list[Drafter] = []
    for part in name.split("+"):
        parts += _FREE[part](target) if part in _FREE else [_head(part, sources)]
    drafter = HybridDrafter(*parts)
    drafter.bind(target)
    return drafter


def _head(name: str, sources: Sequence[str]) -> Drafter:
    saved = (StoredDrafter.from_pretrained(source) for source in sources)
    drafter: Any = next((drafter for drafter in saved if drafter.drafter_type == _HEADS[name]), None)
    if drafter is None:
        raise ValueError(f"the set-up {name} needs a --drafter of the type {_HEADS[name]}")
    if name.endswith("spec"):
        return OwlDrafter(drafter.head, spec=name == "owl-spec")
    return HowlDrafter(drafter) if name == "howl" else drafter
