"""Prose: sentences, each of which needs the titles above it."""

from __future__ import annotations

import re
from bisect import bisect_left
from collections.abc import Iterator
from itertools import pairwise

import regex
from sentencex import get_sentence_boundaries

from .layout import LONGEST_UNIT, WORD_BREAK, Range, TextLayout, divide, lines, strip
from .titles import HEADING, LONGEST_TITLE, Titles

LONGEST_PASSAGE = 1200
_WIDEST_WRAP = 130
_NARROWEST_WRAP = 40
_SHORTEST_PROSE_LINE = 200
_SHARE_OF_WORDS = 0.8
_SPLITTER_CHARACTERS = 8000
_FEWEST_LABELS = 3

BULLET = re.compile(r"\s*(?:[-*+\u2022]|\d{1,3}[.)])\s")
_ENDS_A_CLAUSE = re.compile(r"[.,;!?\u3002\uff01\uff1f\u0964\u061f\u2014-][\"')\u201d\u2019_*]*$")
_ENDS_A_SENTENCE = re.compile(r"[.!?:\u3002\uff01\uff1f\u0964\u061f][\"')\u201d\u2019_*]*\s*$")
_SPEAKER = re.compile(r"\W{0,2}\w[\w./-]*(?: \w+){0,2}\W{0,2}:[\s\d*]")
_NOT_WORDS = regex.compile(r"[^\p{L}\p{M}\p{Zs}\p{Pi}\p{Pf}\n\r.,;!?'\"\u3001\u3002\uff0c]|(?<=  ) |[.,](?=[!-~])")
# A date, a time or a numbered word, such as "May 12 ;", "09:30 -" or "Step 3:", that stands apart from the sentences.
_LABEL = regex.compile(
    r"(?<=^|[.!?;|] )(?:\p{Lu}\p{L}{1,11}\.? )?\d{1,4}(?:[-/:.\u2013]\d{1,4}){0,2}"
    r"(?:\.? \p{Lu}\p{L}{1,11})?(?:,? \d{4})?(?: ?[:|]| [-;\u2013\u2014])(?= )"
)
# The splitter wants a space or a letter of the same script after these.
_WIDE_STOP = re.compile(r"[\u3002\uff01\uff1f]+[\u201d\u300d\u300f\uff09]*")


def is_prose(text: str, rows: list[Range]) -> bool:
    """Whether a paragraph's line breaks are only typography. If they are not, its lines are the things to keep."""
    width = max(last - first for first, last in rows)
    body = rows[count_title_lines(text, rows) :]
    if len(rows) > 1 and width <= LONGEST_UNIT and all(_SPEAKER.match(text, *row) for row in rows):
        return False
    if len(rows) == 2 and width <= _WIDEST_WRAP and not _ENDS_A_CLAUSE.search(text, *rows[1]):
        return not (_SPEAKER.match(text, strip(text, *rows[1])[0], rows[1][1]) or text[rows[1][0]].isspace())
    if len(body) <= 1:
        return True
    if width > _WIDEST_WRAP:
        running = [
            last - first
            for first, last in body
            if last - first > _SHORTEST_PROSE_LINE
            and not (_SPEAKER.match(text, first, last) or BULLET.match(text, first, last))
            and is_words(text[first:last])
        ]
        is_broken = all(_is_wrapped(text, row, following, width) for row, following in pairwise(body))
        return is_broken or 2 * sum(running) > body[-1][1] - body[0][0]
    wrapped = sum(_is_wrapped(text, row, following, width) for row, following in pairwise(body))
    texts = [text[first:last].strip() for first, last in body]
    if 2 * wrapped < len(body) - 1 or not is_words(" ".join(texts)):
        return False
    # Rows of equal width look wrapped too. But wrapped lines seldom end where sentences do, or start alike.
    if 2 * sum(bool(_ENDS_A_SENTENCE.search(line)) for line in texts[:-1]) > len(texts) - 1:
        return False
    starts = {line.split()[0] for line in texts[1:] if not (line[0].isupper() or _SPEAKER.match(line))}
    return bool(_ENDS_A_SENTENCE.search(texts[-1]) or _ENDS_A_CLAUSE.search(texts[-1])) or 2 * len(starts) >= len(texts)


def is_words(text: str) -> bool:
    """Whether a text is mostly words and the punctuation of sentences, rather than figures and symbols."""
    return len(_NOT_WORDS.findall(text)) <= (1 - _SHARE_OF_WORDS) * len(text)


def add_prose(layout: TextLayout, start: int, end: int, titles: Titles) -> None:
    """Add one paragraph."""
    text = layout.text
    rows = lines(text, start, end)
    layout.begin_passage()
    depth = 2 * (strip(text, *rows[0])[0] - rows[0][0])
    needs = titles.needs(depth)
    if titles.indented and len(rows) == 1 and rows[0][1] - rows[0][0] <= _SHORTEST_PROSE_LINE:  # a line of an outline
        titles.indented.append((depth, layout.add(*rows[0], "record", needs)))
        return
    if count := count_title_lines(text, rows):
        needs = [titles.add(layout, rows[0][0], rows[count - 1][1])]
    for run in _unwrap(text, rows[count:], max(last - first for first, last in rows)):
        add_sentences(layout, *run, needs)


def add_sentences(layout: TextLayout, start: int, end: int, needs: list[int], is_item: bool = False) -> None:
    """Add running text. In a timeline or a list that has been flattened to one line, each item needs its label."""
    labels = list(_LABEL.finditer(layout.text[start:end]))
    if len(labels) < _FEWEST_LABELS:
        return _add_run(layout, start, end, needs, is_item)
    _add_run(layout, start, start + labels[0].start(), needs, is_item)
    outer = needs
    for label, stop in zip(labels, [*(start + one.start() for one in labels[1:]), end], strict=True):
        item = strip(layout.text, start + label.end(), stop)
        layout.begin_passage()
        if is_outer := item[0] == item[1]:  # such as a year before its first day
            outer = needs
        unit = layout.add(start + label.start(), start + label.end(), "title", outer)
        outer = [unit] if is_outer else outer
        _add_run(layout, *item, [unit], False)


def _add_run(layout: TextLayout, start: int, end: int, needs: list[int], is_item: bool) -> None:
    """The first sentence of a list item or of a speaker's words says whose the others are."""
    is_item = is_item or bool(_SPEAKER.match(layout.text, start, end) or BULLET.match(layout.text, start, end))
    for first, last in sentences(layout.text, start, end, layout.longest):
        if first - layout.passage_start(first) > LONGEST_PASSAGE:
            layout.begin_passage()
        unit = layout.add(first, last, "prose", needs)
        if is_item:
            needs, is_item = [unit], False


def add_grid(layout: TextLayout, start: int, end: int, needs: list[int]) -> None:
    """Add prose cut where the method's grid says, with each cut moved forward to the start of a word."""
    assert layout.grid is not None
    part = layout.text[start:end]
    words = [*(match.start() for match in WORD_BREAK.finditer(part)), len(part)]
    cuts = sorted({0, len(part), *(words[bisect_left(words, cut)] for cut in layout.grid(part))})
    for first, last in pairwise(cuts):
        for piece in divide(layout.text, start + first, start + last, layout.longest):
            layout.add(*piece, "prose", needs)


def sentences(text: str, start: int, end: int, longest: int) -> Iterator[Range]:
    """Stripped sentences in any script. One of over `longest` characters is divided between clauses or words."""
    for first, last in pairwise([start, *_sentence_starts(text, start, end), end]):
        yield from divide(text, first, last, longest)


def _sentence_starts(text: str, start: int, end: int) -> list[int]:
    cuts = {match.end() for match in _WIDE_STOP.finditer(text, start, end)}
    position = start
    while position < end:
        part = text[position : min(end, position + _SPLITTER_CHARACTERS)]
        starts = [position + sentence["start_index"] for sentence in get_sentence_boundaries("en", part)][1:]
        # A stop with no space after it may be part of a name, a path or a number.
        cuts.update(cut for cut in starts if text[cut - 1].isspace() or text[cut].isspace())
        stop = position + len(part)
        position = starts[-1] if starts and stop < end and starts[-1] > position + len(part) // 2 else stop
    return sorted(cuts)


def count_title_lines(text: str, rows: list[Range]) -> int:
    """How many of a paragraph's first lines are its title: one, or a label such as "Passage 3:" and the next."""
    line, width = text[rows[0][0] : rows[0][1]].strip(), max(last - first for first, last in rows)
    if len(line) > LONGEST_TITLE or HEADING.match(line) or BULLET.match(line):
        return 0
    if _ENDS_A_CLAUSE.search(line) and not (line.endswith("?") and line[0].isalpha()):
        return 0
    if not any(character.isalnum() for character in line):
        return 0
    is_label = line.endswith(":") and len(line) <= LONGEST_TITLE // 3
    if len(rows) > 1 and not is_label and _is_wrapped(text, rows[0], rows[1], width):
        return 0
    if is_label and len(rows) > 2 and rows[1][1] - rows[1][0] <= LONGEST_TITLE and not BULLET.match(text, *rows[1]):
        return 1 if _is_wrapped(text, rows[1], rows[2], width) else 2
    return 1


def _is_wrapped(text: str, row: Range, following: Range, width: int) -> bool:
    """Whether a line ends only because the next word did not fit."""
    if BULLET.match(text, *following):
        return False
    if width > _WIDEST_WRAP:  # no margin explains the break, so only a sentence that runs on shows it
        line = text[row[0] : row[1]]
        runs_on = line[-1].isalpha() and text[following[0]].islower() and not _SPEAKER.match(text, *following)
        return runs_on and ". " in line and is_words(line)
    next_word = text[following[0] : following[1]].split(maxsplit=1)[0]
    return width >= _NARROWEST_WRAP and row[1] - row[0] + 1 + min(len(next_word), 20) >= 0.8 * width


def _unwrap(text: str, rows: list[Range], width: int) -> Iterator[Range]:
    """Runs of hard-wrapped lines. Any other line break ends a sentence."""
    first = 0
    for index, row in enumerate(rows):
        if index + 1 == len(rows) or not _is_wrapped(text, row, rows[index + 1], width):
            yield strip(text, rows[first][0], row[1])
            first = index + 1
