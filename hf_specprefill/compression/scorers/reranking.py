"""`auto` with a cross-encoder: passages by the model and BM25, then a second look at the sentences they lead to.

All weights are in the model's logits, which run from about -11 for an unrelated passage to 10 for an answer.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

import numpy as np
import regex

from ..cross_encoder import CrossEncoder
from ..options import Options
from ..structure import TextLayout
from ..structure.prose import LONGEST_PASSAGE
from .coverage import spread_order
from .lexical import Match, bm25, match, peak_at_one, terms
from .links import link_scores, names_in

_SHORTEST_PASSAGE = 300
_LONGEST_HEADER = 120
_FEWEST_TOKENS_READ = 4096
_CHARACTERS_A_TOKEN = 4
_CONFIDENT = 0.6

_LEXICAL_WEIGHT = 2.0
_CONFIDENT_LEXICAL_WEIGHT = 4.0
# The default model knows only English, and its scores for other scripts are mostly noise.
_OTHER_SCRIPT, _OTHER_SCRIPT_FACTOR = regex.compile(r"[^\P{L}\p{Latin}]"), 4.0
_SENTENCE_WEIGHT = 3.0
_TEMPERATURE = 2.0
_LIKELY_PASSAGE_WEIGHT = 8.0
_LINK_WEIGHT = 6.0
_LINKED_PASSAGE_WEIGHT = 6.0
_LINKED_TITLE_WEIGHT = 2.0
_UNANSWERED_WEIGHT = 4.0
_SECOND_LOOKS = 14
_SECOND_LOOK_WEIGHT = 0.7
_UNRELATED = -11.0
_LONGEST_SECOND_LOOK = 400

_PRONOUN = regex.compile(r"\b(?:I|[Mm][ey]|[Ww]e|us|[Oo]ur|[Yy]our?|[Ss]?[Hh]e|[Hh](?:im|is|er))\b")
# Novels have a pronoun in about every 60 characters, and an encyclopedia in 300 or more.
_MOST_CHARACTERS_A_PRONOUN = 100
_STORY_LEXICAL_FACTOR = 0.3
_STORY_LINK_WEIGHT = 3.0
_STORY_SECOND_LOOKS = 32
_NEXT_SENTENCE_SHARE = 0.4


@dataclass(frozen=True)
class Passages:
    """The texts that the model reads, and for each unit the number of the one that it lies in."""

    texts: list[str]
    of_unit: np.ndarray

    def best(self, scores: np.ndarray) -> np.ndarray:
        """For each passage, the best score among its units."""
        best = np.full(len(self.texts), -np.inf)
        np.maximum.at(best, self.of_unit, scores)
        return best


class RerankingScorer:
    grid = None

    def __init__(self, encoder: CrossEncoder, options: Options) -> None:
        self._encoder, self._read_tokens = encoder, options.read_tokens

    def score(self, layout: TextLayout, question: str, budget: int) -> np.ndarray:
        lexical, passages = match(layout, question), passages_to_read(layout)
        owner = passages.of_unit
        # Words count for as much as they are found: a reworded question is left to the model.
        by_words = (_LEXICAL_WEIGHT + _CONFIDENT_LEXICAL_WEIGHT * lexical.confidence**2) * lexical.by_passage
        by_words *= _OTHER_SCRIPT_FACTOR if len(_OTHER_SCRIPT.findall(question)) > len(question) / 3 else 1
        by_model = self._read(passages, question, lexical, budget)[owner]
        if is_story(layout):
            scores = self._story_scores(layout, question, passages, by_model + _STORY_LEXICAL_FACTOR * by_words)
            best = int(scores.argmax())
        else:
            first_step = by_model + by_words
            within = _SENTENCE_WEIGHT * (lexical.by_unit / passages.best(lexical.by_unit)[owner].clip(1e-9) - 1)
            scores = first_step - first_step.max() + within
            best = int(scores.argmax())
            # Most questions have one step, and its answer may be in any sentence of the best passages.
            likely = _LIKELY_PASSAGE_WEIGHT * np.exp(passages.best(scores)[owner] / _TEMPERATURE)
            scores = self._second_step(layout, question, lexical, passages, scores) + likely
            scores[best] = scores.max() + 1
        # A title comes with any unit under it, and alone it only takes room.
        has_body = np.isin(np.arange(len(owner)), [need for unit in layout.units for need in unit.needs[:1]])
        is_title = np.array([unit.kind == "title" for unit in layout.units])
        return np.where(is_title & has_body & (np.arange(len(owner)) != best), scores - np.ptp(scores), scores)

    def _read(self, passages: Passages, question: str, lexical: Match, budget: int) -> np.ndarray:
        """The model's score for the lexically best passages, and the lowest of those for the others."""
        enough = max(_FEWEST_TOKENS_READ, 2 * budget)
        tokens = self._read_tokens or (enough if lexical.confidence >= _CONFIDENT else 4 * enough)
        order = np.lexsort((spread_order(len(passages.texts)), -passages.best(lexical.scores)))
        sizes = np.cumsum([len(passages.texts[index].encode()) for index in order])
        read = np.sort(order[: 1 + np.searchsorted(sizes, tokens * _CHARACTERS_A_TOKEN)])
        logits = self._encoder.scores([(question, passages.texts[index]) for index in read])
        scores = np.full(len(order), logits.min())
        scores[read] = logits
        return scores

    def _second_step(
        self, layout: TextLayout, question: str, lexical: Match, passages: Passages, scores: np.ndarray
    ) -> np.ndarray:
        """Add what the best passage leads to: its names, and the words of the question that it does not hold."""
        owner, texts = passages.of_unit, [layout.text_of(unit) for unit in layout.units]
        is_best = owner == owner[scores.argmax()]
        is_title = np.array([unit.kind == "title" for unit in layout.units])
        names = names_in(texts, question)
        links = _links(names, passages, scores)
        answered = {term for index in np.flatnonzero(is_best) for term in lexical.terms[index]}
        unanswered = peak_at_one(bm25(lexical.terms, sorted(set(terms(question)) - answered)))
        gain = _LINK_WEIGHT * links + _UNANSWERED_WEIGHT * unanswered
        gain += (
            _LINKED_PASSAGE_WEIGHT * passages.best(links) + _LINKED_TITLE_WEIGHT * passages.best(links * is_title)
        )[owner]
        scores = scores + gain

        # The model reads the best sentences again, with the question's first subject replaced by what it led to.
        words = question.split()
        rest = " ".join(
            [*words[:1], *(w for w in words[1:] if not (w[0].isupper() and answered.intersection(terms(w))))]
        )
        leads = {name for index in np.flatnonzero(is_best) for name in names[index] if " " not in name}
        spread = Counter(name for held in names for name in held & leads)
        is_prose = np.array([unit.kind == "prose" for unit in layout.units])
        chosen = [index for index in np.argsort(-scores, kind="stable") if is_prose[index]][:_SECOND_LOOKS]
        pairs = []
        for index in chosen:
            shared = leads.intersection(name for near in np.flatnonzero(owner == owner[index]) for name in names[near])
            bridge = " ".join(sorted(shared, key=lambda name: (spread[name], name))[:3])
            asked = question if is_best[index] else f"{rest.rstrip('?')} {bridge}"
            pairs.append((asked, _with_headers(layout, index, texts[index][:_LONGEST_SECOND_LOOK])))
        scores[chosen] += _SECOND_LOOK_WEIGHT * (self._encoder.scores(pairs) - _UNRELATED).clip(0)
        return scores

    def _story_scores(self, layout: TextLayout, question: str, passages: Passages, scores: np.ndarray) -> np.ndarray:
        """Let the model choose among the sentences of the best passages, since words and names say little in a story.

        Its questions are reworded, its people recur throughout, and a paragraph tells of many things.
        """
        texts = [layout.text_of(unit) for unit in layout.units]
        scores = scores + _STORY_LINK_WEIGHT * _links(names_in(texts, question), passages, scores - scores.max())
        order = np.argsort(-scores, kind="stable")
        chosen = [index for index in order if layout.units[index].kind != "title"][:_STORY_SECOND_LOOKS]
        pairs = [(question, texts[index][:_LONGEST_SECOND_LOOK]) for index in chosen]
        gain = np.zeros(len(texts))
        gain[chosen] = (self._encoder.scores(pairs) - _UNRELATED).clip(0)
        # A reply, or a sentence that says "he" or "it", matches the question only through the one before it.
        return scores + gain + _NEXT_SENTENCE_SHARE * np.append(0.0, gain[:-1])


def is_story(layout: TextLayout) -> bool:
    """Whether a text is narrative or conversation, by how much of it is English personal pronouns."""
    pronouns = sum(len(_PRONOUN.findall(layout.text_of(unit))) for unit in layout.units if unit.kind == "prose")
    return pronouns * _MOST_CHARACTERS_A_PRONOUN >= sum(map(len, layout.documents))


def passages_to_read(layout: TextLayout) -> Passages:
    """The layout's passages with their headers. Short ones under one title, such as rows or speeches, are joined."""
    units = layout.units
    firsts = [0]
    for index, unit in enumerate(units[1:], 1):
        first, last = units[firsts[-1]], units[index - 1]
        is_full = (
            unit.passage != last.passage
            and last.kind != "title"
            and (unit.kind == "title" or last.end - first.start >= _SHORTEST_PASSAGE)
        )
        if unit.document != first.document or is_full or unit.start - first.start > LONGEST_PASSAGE:
            firsts.append(index)
    texts = [
        _with_headers(layout, first, layout.documents[units[first].document][units[first].start : units[after - 1].end])
        for first, after in zip(firsts, [*firsts[1:], len(units)], strict=True)
    ]
    return Passages(texts, np.searchsorted(firsts, np.arange(len(units)), side="right") - 1)


def _links(names: list[set[str]], passages: Passages, scores: np.ndarray) -> np.ndarray:
    """How strongly each unit's names tie it to the best units of other passages. The best of `scores` is about 0."""
    by_passage = passages.best(scores)[passages.of_unit]
    return link_scores(names, passages.of_unit, np.exp(by_passage / _TEMPERATURE + (scores - by_passage) / 6))


def _with_headers(layout: TextLayout, index: int, text: str) -> str:
    headers = [layout.text_of(layout.units[header])[:_LONGEST_HEADER] for header in layout.headers_of(index)]
    return "\n".join([*headers, text])
