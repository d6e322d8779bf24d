"""A long-context workload in the manner of LongSpecBench: the same requests after ever longer documents and chats."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from ..chats import Messages, token_ids
from ..drafters.default import corpus_texts
from .workloads import BUILT_IN, Prompt, spread

_ABOUT_THE_TEXT = (
    "Retell the last paragraph of this text in your own words.",
    "Write a short review of this text: what is it about, and who would enjoy it?",
    "Write three questions that a teacher could ask about this text, and answer them.",
)
_CLOSE = 0.75  # of the wanted length


def by_length(
    prompts: Sequence[Prompt] | None, lengths: Sequence[int], per_group: int, tokenizer: Any, document: str | None
) -> list[Prompt]:
    """Prompts of about each of `lengths` tokens, in groups named after their kind and length.

    A recorded conversation is cut where it has that length. Any other prompt comes after earlier turns that fill it
    up. Without `prompts`, the built-in ones do, and three requests follow a `document` (default: the shipped corpus).
    """
    texts = [text for text in corpus_texts() if 200 < len(text) < 1000][: max(lengths) // 20]
    turns: Messages = []
    for text in texts:
        turns += [{"role": "user", "content": "Tell me something."}, {"role": "assistant", "content": text}]
    words = (document or "\n\n".join(texts)).split(" ")[: 2 * max(lengths)]
    given = BUILT_IN if prompts is None else prompts
    short = spread([prompt for prompt in given if not prompt.recording], per_group)

    def size(messages: Messages) -> int:
        return len(token_ids(messages, tokenizer))

    def with_document(count: int, request: str) -> Messages:
        # The end stays the same at every length, so that the answers are alike.
        return [{"role": "user", "content": f"{' '.join(words[len(words) - count :])}\n\n{request}"}]

    def turns_before(messages: Messages, length: int) -> Messages:
        return turns[: 2 * _most(len(texts), length, lambda count: size(turns[: 2 * count] + messages))]

    chosen, request = [], max(_ABOUT_THE_TEXT, key=lambda ask: size(with_document(0, ask)))
    for length in lengths:
        if prompts is None or document is not None:
            count = _most(len(words), length, lambda count: size(with_document(count, request)))
            if size(with_document(count, "")) < length // 2:
                raise ValueError(f"the document is too short for a context of {length:,} tokens")
            chosen += [Prompt(f"document, {length}", with_document(count, ask)) for ask in _ABOUT_THE_TEXT[:per_group]]
        if short:
            # All come after the same turns, unless that leaves one far too short.
            shared = turns_before(max((prompt.messages for prompt in short), key=size), length)
            for prompt in short:
                filled = shared + prompt.messages
                if size(filled) < _CLOSE * length:
                    filled = turns_before(prompt.messages, length) + prompt.messages
                chosen.append(Prompt(f"chat, {length}", filled))
        cuts = []
        for prompt in given:
            answers = [index for index, turn in enumerate(prompt.recording) if index and turn["role"] == "assistant"]
            count = _most(len(answers), length, lambda count: size(prompt.recording[: answers[count - 1]]))  # noqa: B023
            if count and size(cut := prompt.recording[: answers[count - 1]]) > _CLOSE * length:
                cuts.append(replace(prompt, group=f"{prompt.group}, {length}", messages=cut))
        chosen += spread(cuts, per_group)
    if not chosen:
        raise ValueError("no conversation comes close to any of these lengths")
    return chosen


def _most(available: int, length: int, size: Callable[[int], int]) -> int:
    """The largest count up to `available` whose `size` is at most `length`, or 0."""
    return bisect_right(range(1, available + 1), length, key=size)
