"""The second step of a question: sentences that share a name with the best evidence for its first step.

"Who founded the company that makes the Zephyr?" is answered in a passage that never says "Zephyr". But that passage
names the company, and so does the one that the question does find.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import regex

from .lexical import STOPWORDS

_CAPITALISED = regex.compile(r"\p{Lu}\w+(?:[ -]\p{Lu}\w+)*")
_CODE = regex.compile(r"\b(?=\w*\d)(?=\w*[^\W\d])\w{4,40}\b")
_LOWER_CASE = regex.compile(r"\b\p{Ll}\w*")
_WORD = regex.compile(r"\w+")
# A name that is in n other passages passes on 1 / n ** _SHARING of its source's weight.
_SHARING = 0.75
_MOST_NAMES = 3


def names_in(texts: Sequence[str], question: str) -> list[set[str]]:
    """For each text, its codes, and its capitalised words and pairs of words, less those that the question has.

    A word that some text has in lower case was capitalised only to start a sentence or a title.
    """
    asked = set(_WORD.findall(question.lower()))
    common = STOPWORDS.union(asked, *map(_LOWER_CASE.findall, texts))
    names = []
    for text in texts:
        held = {code.lower() for code in _CODE.findall(text)} - asked
        for phrase in _CAPITALISED.findall(text):
            words = _WORD.findall(phrase.lower())
            held.update(word for word in words if word not in common)
            held.update(" ".join(pair) for pair in pairwise(words) if pair[0] not in STOPWORDS and set(pair) - asked)
        names.append(held)
    return names


def link_scores(names: Sequence[set[str]], passages: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """For each unit, how strongly its names tie it to weighty units of other passages."""
    sources: dict[str, dict[int, float]] = defaultdict(dict)
    for held, passage, weight in zip(names, passages.tolist(), weights.tolist(), strict=True):
        for name in held:
            sources[name][passage] = max(weight, sources[name].get(passage, 0.0))
    best = {name: sorted(holders, key=holders.__getitem__)[:-3:-1] for name, holders in sources.items()}
    scores = np.zeros(len(names))
    for index, (held, passage) in enumerate(zip(names, passages.tolist(), strict=True)):
        strengths = [
            sources[name][best[name][best[name][0] == passage]] / (len(sources[name]) - 1) ** _SHARING
            for name in held
            if len(best[name]) > 1
        ]
        # The words of one name are not independent evidence, so each further one counts half.
        scores[index] = sum(one / 2**rank for rank, one in enumerate(sorted(strengths, reverse=True)[:_MOST_NAMES]))
    return scores
