"""Replaying recorded chats turn by turn, to time what a chat or an agent costs as a whole.

Each set-up answers every assistant turn with as many tokens as the recorded answer has. The next turn continues from
the recorded history, so that all set-ups read the same prompts.
"""

from __future__ import annotations

import hashlib
import json
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import groupby, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .. import hub
from ..chats import read_messages, token_ids
from ..drafters.suffix import common_prefix
from ..models.families import max_positions
from ..textfiles import read_json, read_records
from .replay_setups import LLAMA_CPP, NO_REUSE, OURS, STOCK, Setup, Turn, make_setup
from .speed_report import header, markdown, title

if TYPE_CHECKING:
    from transformers import PreTrainedModel

FORMAT, VERSION = "hf_specprefill.replay", 1


@dataclass(frozen=True)
class Run:
    """One set-up's answer to one turn.

    `unseen_tokens` is the prompt less the longest start that it shares with an earlier prompt and this set-up's answer
    to it. No cache could prefill fewer. `resumed` marks the first turn after an interruption.
    """

    conversation: int
    prompt_digest: str
    prompt_tokens: int
    unseen_tokens: int
    prefilled_tokens: int
    seconds: float
    tokens: list[int]
    backend: str
    fallback: str | None
    resumed: bool


def read_turns(path: Path, conversations: int | None, tokenizer: Any) -> list[Turn]:
    """The assistant turns of the first conversations of a file. One without text, or without a history, is left out."""
    if not tokenizer.chat_template:
        raise ValueError("a replay needs a model with a chat template")
    turns = []
    for number, (place, record) in enumerate(islice(read_records(path), conversations), 1):
        if not isinstance(record, dict) or not isinstance(record.get("messages"), list):
            raise ValueError(f'{place}: expected an object with a list of "messages"')
        messages = read_messages(record["messages"], place)
        for index, message in enumerate(messages):
            if message["role"] != "assistant" or not index or not message["content"]:
                continue
            answer = tokenizer.encode(message["content"], add_special_tokens=False, verbose=False)
            prompt = token_ids(messages[:index], tokenizer, is_trusted=True)
            turns.append(Turn(number, messages[:index], prompt, max(1, len(answer))))
    if not turns:
        raise ValueError(f"{path} holds no assistant message that follows another message")
    return turns


class Replay:
    """The turns that fit into the model's context, and each set-up's answers to them.

    `saved` is where an earlier report may lie. Its runs are kept, and only the missing ones are made.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: Any,
        turns: Sequence[Turn],
        drafter: str | None = None,
        saved: Path | None = None,
    ) -> None:
        self._model, self._tokenizer, self._drafter = model, tokenizer, drafter
        limit = max_positions(model) or math.inf
        self._turns = [turn for turn in turns if len(turn.prompt) + turn.answer_tokens <= limit]
        self._too_long = len(turns) - len(self._turns)
        if not self._turns:
            raise ValueError(f"no turn fits into the model's context of {limit:,} tokens")
        self._header = {**header(FORMAT, VERSION, model), "drafter": drafter}
        self._runs: dict[str, list[Run]] = {}  # by set-up, in the order of the turns
        if saved is not None and saved.exists() and saved.stat().st_size:
            self._resume(saved)

    def _resume(self, path: Path) -> None:
        report = read_json(path)
        hub.check_format(report, FORMAT, VERSION, path)
        changed = [
            name
            for name in ("model", "dtype", "quantisation", "hardware", "drafter")
            if report.get(name) != self._header[name]
        ]
        try:
            self._runs = {name: [Run(**run) for run in runs] for name, runs in report["runs"].items()}
        except (AttributeError, KeyError, TypeError) as error:
            raise ValueError(f"{path} is a damaged replay: {error!r}") from None
        digests = [*map(_digest, self._turns)]
        if any([run.prompt_digest for run in runs] != digests[: len(runs)] for runs in self._runs.values()):
            changed.append("conversations")
        if changed:
            raise ValueError(f"{path} holds a replay that differs in its {' and '.join(changed)}: choose another file")

    def missing(self, names: Sequence[str]) -> int:
        return sum(len(self._turns) - len(self._runs.get(name, ())) for name in names)

    def run(self, names: Sequence[str]) -> Iterator[None]:
        """Yield after each answer. The set-ups take turns by conversation, in an order that rotates."""
        names = [name for name in names if self.missing([name])]
        setups = {name: make_setup(name, self._model, self._tokenizer, self._turns, self._drafter) for name in names}
        interrupted = {name for name in names if self._runs.get(name)}
        end = 0
        for shift, (_, turns) in enumerate(groupby(self._turns, lambda turn: turn.conversation)):
            end += len(list(turns))
            for offset in range(len(names)):
                name = names[(shift + offset) % len(names)]
                while len(runs := self._runs.get(name, [])) < end:
                    self._runs[name] = [*runs, self._answer(setups[name], runs, resumed=name in interrupted)]
                    interrupted.discard(name)
                    yield

    def _answer(self, setup: Setup, earlier: Sequence[Run], *, resumed: bool) -> Run:
        turn = self._turns[len(earlier)]
        texts = (before.prompt + run.tokens for before, run in zip(self._turns, earlier, strict=False))
        shared = [common_prefix(text, turn.prompt) for text in texts]
        if resumed and shared[-1]:
            setup.restore(turn.prompt[: shared[-1]])
        start = time.perf_counter()
        answer = setup.answer(turn)
        return Run(
            seconds=time.perf_counter() - start,
            conversation=turn.conversation,
            prompt_digest=_digest(turn),
            prompt_tokens=len(turn.prompt),
            unseen_tokens=len(turn.prompt) - max(shared, default=0),
            resumed=resumed,
            **asdict(answer),
        )

    def report(self) -> dict[str, Any]:
        pairs = list(zip(self._runs.get(OURS, ()), self._runs.get(NO_REUSE, ()), strict=False))
        return {
            **self._header,
            "turns": len(self._turns),
            "turns_too_long": self._too_long,
            "summary": {name: _figures(runs, self._runs.get(OURS, [])) for name, runs in self._runs.items()},
            "reuse": {"turns": len(pairs), "identical": sum(first.tokens == second.tokens for first, second in pairs)},
            "runs": {name: [vars(run) for run in runs] for name, runs in self._runs.items()},
        }


def _digest(turn: Turn) -> str:
    return hashlib.sha256(json.dumps([turn.prompt, turn.answer_tokens]).encode()).hexdigest()[:16]


def _figures(runs: Sequence[Run], ours: Sequence[Run]) -> dict[str, Any]:
    """`against_ours` divides this set-up's time by ours, over the turns that both have answered."""
    names = ("seconds", "prompt_tokens", "unseen_tokens", "prefilled_tokens")
    totals = {name: sum(getattr(run, name) for run in runs) for name in names}
    our_seconds = sum(run.seconds for run in ours[: len(runs)])
    return {
        "turns": len(runs),
        **totals,
        "generated_tokens": sum(len(run.tokens) for run in runs),
        "prefilled_per_unseen": totals["prefilled_tokens"] / max(1, totals["unseen_tokens"]),
        "against_ours": sum(run.seconds for run in runs[: len(ours)]) / our_seconds if our_seconds else None,
    }


def render(report: dict[str, Any]) -> str:
    columns = {
        "turns": ("turns", "{}"),
        "seconds": ("seconds", "{:,.1f}"),
        "against_ours": ("time / ours", "{:.2f}x"),
        "prompt_tokens": ("prompt tokens", "{:,}"),
        "unseen_tokens": ("unseen", "{:,}"),
        "prefilled_tokens": ("prefilled", "{:,}"),
        "prefilled_per_unseen": ("prefilled / unseen", "{:.3f}"),
        "generated_tokens": ("generated", "{:,}"),
    }
    summary, lines = report["summary"], [["Replay", *(heading for heading, _ in columns.values())]]
    for name, figures in summary.items():
        cells = ("" if figures[key] is None else form.format(figures[key]) for key, (_, form) in columns.items())
        lines.append([name, *cells])
    notes = []
    if too_long := report["turns_too_long"]:
        notes.append(f"Turns that are left out because they exceed the model's context: {too_long}.")
    for rival, names in {"stock": STOCK, "llama.cpp": LLAMA_CPP}.items():
        finished = {n: summary[n]["seconds"] for n in names if n in summary and summary[n]["turns"] == report["turns"]}
        if len(finished) > 1:
            notes.append(f"The fastest set-up of {rival} is {min(finished, key=finished.__getitem__)}.")
    if (reuse := report["reuse"])["turns"]:
        notes.append(f"With and without reuse, {reuse['identical']} of {reuse['turns']} answers have the same tokens.")
    for name, runs in report["runs"].items():
        notes += sorted({f"{name} fell back: {run['fallback']}" for run in runs if run["fallback"]})
        if any(run["resumed"] for run in runs):
            notes.append(f"{name} was interrupted and resumed.")
    return "\n\n".join([title(report), markdown(lines), *notes])
