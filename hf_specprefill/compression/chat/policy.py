"""What may be cut from a chat, by how much and in which order. Messages and token ids both come here."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace

from ..assembly import Piece, text_of
from ..memory import Memory
from ..options import SHORT_CONTEXT_TOKENS, Ceiling, Options
from ..results import Span
from ..shortening import Shortener
from .contents import Content
from .sections import History, Section, digest

LEAST_SAVING = 64
# When a prompt cannot fit, this share of it is left to the newest tool result, and to long turns before short ones.
_RESERVED_SHARE = 0.25
_BYTES_A_PIECE = 200

# What is left of each content, or None where it is whole.
Edits = list[list[Piece] | None]


class ChatPolicy:
    """Shortens one chat. `prompt_tokens` counts the whole prompt that some edits would give.

    With a `memory`, each turn is scored against what had been asked when it became old, so that the same history
    gives the same text on every call. Without one, all old turns are scored together against the latest request.
    """

    def __init__(
        self,
        contents: Sequence[Content],
        question: str | None,
        shortener: Shortener,
        options: Options,
        prompt_tokens: Callable[[Edits], int],
        memory: Memory | None = None,
    ) -> None:
        self._history = History(contents, question)
        self._question, self._shortener, self._options, self._memory = question, shortener, options, memory
        self._count, self._prompt_tokens = shortener.counter.count, prompt_tokens
        self._long = [section for section in self._history.sections if section.is_long]
        self._old = [section for section in self._long if section.horizon is not None]
        self.request = self._history.request() if question is None else question

    def apply(self, ceiling: Ceiling, least_saving: int = LEAST_SAVING) -> Edits:
        self._restore({})
        options, tokens = self._options, self._tokens(self._old)
        is_long = options.max_prompt_tokens is None and tokens >= SHORT_CONTEXT_TOKENS
        # A stable prefix is cut by a whole share at once, since cutting just enough would change it on every call.
        if options.is_stated or is_long or (self._memory is not None and self._excess(ceiling) > 0):
            self._take_shares()
            if tokens - self._tokens(self._old) < least_saving:
                self._restore({})
        if self._excess(ceiling) > 0:
            self._fit(ceiling)
        return self._edits()

    def _take_shares(self) -> None:
        """Apply `keep` or `budget` to the old turns. Their reasoning goes first, and leaves its share to the rest."""
        options = self._options
        if options.share_of(tokens := self._tokens(self._old)) >= tokens:
            return
        freed: dict[int, int] = {}
        for section in self._old:
            if section.role == "reasoning":
                freed[section.content.message] = self._count(section.body)
                self._drop(section)
        turns = [section for section in self._old if section.role != "reasoning"]
        if self._memory is not None:
            for section in turns:
                self._shorten_once(section, freed.get(section.content.message, 0), self._memory)
            if options.budget is None or self._unpinned_tokens(turns) <= options.budget:
                return
        extra = sum(freed.get(section.content.message, 0) for section in turns)
        self._shorten(turns, self.request, lambda tokens: options.share_of(tokens + extra))

    def _shorten_once(self, section: Section, freed: int, memory: Memory) -> None:
        """Shorten a turn as it was shortened before, and leave it alone if it is itself such a result."""
        assert section.horizon is not None
        if memory.get((self._options, digest(section.content.text))):
            return
        key = (self._options, self._history.digest_at(section.horizon), section.place, section.turn.start)
        earlier = memory.get(key)
        is_newest = section.horizon == len(self._history.contents) - 1
        if earlier and (earlier[0] == self._question or not is_newest):
            section.pieces = earlier[1]
            return
        request = self._question
        if request is None:
            request = self._history.request(section.horizon, section if section.role == "tool" else None)
        self._shorten([section], request, lambda tokens: self._options.share_of(tokens + freed))
        memory.put(key, (self._question, section.pieces), _BYTES_A_PIECE * (1 + len(section.pieces or ())))

    def _fit(self, ceiling: Ceiling) -> None:
        """Make the prompt fit. Short turns go only if nothing else is enough, and then whole and oldest first."""
        before = {section: section.pieces for section in self._history.sections}
        if (excess := self._cut_long_turns(ceiling)) > 0 and self._shortener.delimiter.strip():
            dropped = self._drop_short_turns(excess + _RESERVED_SHARE * ceiling.tokens)
            self._restore(before | {section: section.pieces for section in dropped})
            excess = self._cut_long_turns(ceiling) if dropped else excess
            if excess <= 0:
                warnings.warn(
                    f"hf_specprefill dropped the oldest short turns of a chat that exceeds {ceiling.name.rstrip(',')}",
                    stacklevel=2,
                )
        ceiling.check(int(ceiling.tokens + excess))

    def _cut_long_turns(self, ceiling: Ceiling) -> float:
        """Cut ever more until the prompt fits, starting with what leaves its prefix alone. Returns the excess."""
        results = [section for section in self._long if section.role == "tool" and section.horizon is None]
        reasoning = [section for section in self._long if section.role == "reasoning"]
        turns = [section for section in self._long if section.role != "reasoning" and section not in results]
        old, reserve = [section for section in turns if section.horizon is not None], _RESERVED_SHARE * ceiling.tokens
        stages: list[tuple[list[Section], float, bool, bool]] = [
            (results, reserve, False, True),
            (reasoning, 0, False, False),
            (old, reserve / 2, self._options.pin_code, True),
            (results, reserve, False, False),
            (turns, reserve / 2, False, False),
            ([*turns, *results], 0, False, False),
        ]
        excess = self._excess(ceiling)
        for sections, least, pin_code, is_strict in stages:
            if excess > 0 and sections is reasoning:
                for section in sections:
                    self._drop(section)
                excess = self._excess(ceiling)
                continue
            # What the latest request needs must not be starved for the sake of pins that a later stage gives up.
            least += self._pinned_tokens(sections, pin_code) if is_strict and excess > 0 else 0
            most = self._tokens(sections) if excess > 0 else 0
            while excess > 0 and most > least:
                most = int(max(least, min(most, self._tokens(sections)) - excess))
                self._shorten(sections, self.request, lambda tokens: tokens, most, pin_code, is_strict)
                excess = self._excess(ceiling)
        return excess

    def _drop_short_turns(self, tokens: float) -> list[Section]:
        dropped = []
        for section in self._history.sections:
            if tokens <= 0 or section.content.message == self._history.last_user_message:
                break
            if section.role in ("user", "assistant", "tool", "reasoning") and not section.is_long:
                if section.role == "user" and not section.turn.pins:
                    section.turn = replace(section.turn, start=0, end=len(section.content.text))
                saving = self._count(section.body) - self._count(self._shortener.delimiter.strip())
                if saving > 0 and not (section.turn.pins or section.content.pins):
                    self._drop(section)
                    dropped.append(section)
                    tokens -= saving
        return dropped

    def _shorten(
        self,
        sections: list[Section],
        request: str,
        allowance: Callable[[int], int],
        most: float = math.inf,
        pin_code: bool | None = None,
        is_strict: bool = True,
    ) -> None:
        """Shorten sections together, from their whole texts."""
        pin_code = self._options.pin_code if pin_code is None else pin_code
        documents = [self._history.document(section, pin_code, is_strict) for section in sections]
        result = self._shortener.shorten(documents, request, allowance, most)
        for section, pieces in zip(sections, result.pieces, strict=True):
            section.pieces = None if text_of(pieces, section.body) == section.body else pieces

    def _drop(self, section: Section) -> None:
        if not any(start < section.turn.end and section.turn.start < end for start, end in section.content.pins):
            section.pieces = [self._shortener.delimiter.strip()]

    def _restore(self, pieces: dict[Section, list[Piece] | None]) -> None:
        for section in self._history.sections:
            section.pieces = pieces.get(section)

    def _tokens(self, sections: list[Section]) -> int:
        return sum(self._count(section.current) for section in sections)

    def _pinned_tokens(self, sections: list[Section], pin_code: bool) -> int:
        return sum(self._shortener.pinned_tokens(self._history.document(section, pin_code)) for section in sections)

    def _unpinned_tokens(self, sections: list[Section]) -> int:
        return self._tokens(sections) - self._pinned_tokens(sections, self._options.pin_code)

    def _excess(self, ceiling: Ceiling) -> float:
        return self._prompt_tokens(self._edits(remember=False)) - ceiling.tokens if ceiling.name else -math.inf

    def _edits(self, remember: bool = True) -> Edits:
        """Each content's pieces: those of its cut sections, and the text around them."""
        contents = self._history.contents
        cut: list[list[Section]] = [[] for _ in contents]
        for section in self._history.sections:
            cut[section.place] += [section] if section.pieces is not None else []
        edits: Edits = [_with_surroundings(sections) if sections else None for sections in cut]
        for content, sections, pieces in zip(contents, cut, edits, strict=True):
            if remember and self._memory is not None and pieces and any(one.role != "reasoning" for one in sections):
                self._memory.put((self._options, digest(text_of(pieces, content.text))), True, _BYTES_A_PIECE)
        return edits


def _with_surroundings(sections: list[Section]) -> list[Piece]:
    pieces: list[Piece] = []
    position = 0
    for section in sections:
        start = section.turn.start
        pieces.append(Span(0, position, start, 1.0))
        for piece in section.pieces or ():
            pieces.append(
                piece if isinstance(piece, str) else Span(0, start + piece.start, start + piece.end, piece.score)
            )
        position = section.turn.end
    pieces.append(Span(0, position, len(sections[0].content.text), 1.0))
    return [piece for piece in pieces if isinstance(piece, str) or piece.start < piece.end]
