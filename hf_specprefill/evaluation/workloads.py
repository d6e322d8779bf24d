"""Prompts for the speed benchmark: built in, or read from a file."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from ..chats import Messages, read_messages, token_ids
from ..models.families import max_positions
from ..textfiles import holds_json, read_lines, read_records

if TYPE_CHECKING:
    from transformers import PreTrainedModel

MAX_PROMPT_CHARACTERS = 200_000_000  # in one file

# Spec-Bench reports MT-Bench's categories as one group.
_MT_BENCH = frozenset({"coding", "extraction", "humanities", "math", "reasoning", "roleplay", "stem", "writing"})


@dataclass(frozen=True)
class Prompt:
    group: str
    messages: Messages
    recording: Messages = field(default_factory=list)
    """The whole of a recorded conversation, of which `messages` is the start."""


def _ask(group: str, text: str) -> Prompt:
    return Prompt(group, [{"role": "user", "content": text}])


_NOTICE = (
    "The town library will close its main reading room from 3 March to 28 April while the roof is repaired. During "
    "that time, books can be borrowed and returned at a temporary desk in the community hall on Mill Street, which "
    "opens from 9 to 5 on weekdays and from 10 to 2 on Saturdays. No late fees will be charged for items that fall "
    "due during the works. The children's story hour moves to the primary school and keeps its usual time on "
    "Wednesday mornings. The local history archive cannot be moved, so researchers should order copies of documents "
    "by post at least two weeks ahead. The repairs are paid for by a regional grant and by donations from readers."
)
_CODE = '''def read_scores(path):
    """Read one name and score from each line of a file."""
    scores = {}
    with open(path) as handle:
        for line in handle:
            name, value = line.strip().split(",")
            scores[name] = float(value)
    return scores


def best_score(scores):
    """Return the name with the highest score."""
    return max(scores, key=scores.get)
'''
BUILT_IN = [
    _ask("writing", "Write a short story about a ferry captain on her last day at work."),
    _ask("math", "A baker makes 14 trays of 12 rolls and sells 131 rolls. How many are left? Explain each step."),
    _ask("qa", "Why do the seasons change, and why are they opposite in the two hemispheres?"),
    _ask("summary", f"Summarize this notice for someone who borrows books every week.\n\n{_NOTICE}"),
    _ask("coding", "Write a Python function that returns the second largest number in a list, with a docstring."),
    _ask("code edit", f"```python\n{_CODE}```\n\nRename `scores` to `results` and return the whole file."),
]


def read_prompts(path: Path) -> list[Prompt]:
    """A prompt for each line of a text file, or for each JSON record; benchmarks/README.md lists the forms."""
    prompts, size = [], 0
    for prompt in _prompts_of(path):
        prompts.append(prompt)
        size += sum(len(message["content"]) for message in prompt.messages)
        if size > MAX_PROMPT_CHARACTERS:
            raise ValueError(f"{path}: a prompt file may hold at most {MAX_PROMPT_CHARACTERS:,} characters")
    if not prompts:
        raise ValueError(f"{path} holds no prompts")
    return prompts


def _prompts_of(path: Path) -> Iterator[Prompt]:
    name = path.name.partition(".")[0]
    if holds_json(path):
        return (_from_record(record, place, name) for place, record in read_records(path))
    return (_ask(name, line.strip()) for _, line in read_lines(path) if line.strip())


def _from_record(record: Any, place: str, default_group: str) -> Prompt:
    record = record if isinstance(record, dict) else {"prompt": record}
    group = str(record.get("category") or default_group)
    if isinstance(record.get("messages"), list):
        messages = read_messages(record["messages"], place)
        # A recorded conversation is cut before its middle answer; one that awaits an answer is taken whole.
        answers = [index for index, message in enumerate(messages) if index and message["role"] == "assistant"]
        if answers and _is_recorded(record, messages):
            return Prompt(group, messages[: answers[len(answers) // 2]], messages)
        if messages:
            return Prompt(group, messages)
    text = record.get("prompt", record.get("text"))
    if isinstance(record.get("turns"), list) and record["turns"]:
        group, text = "mt_bench" if group in _MT_BENCH else group, record["turns"][0]
    elif "before" in record and "instruction_descriptive" in record:
        instruction = record["instruction_descriptive"]
        text = (
            f"```python\n{record['before']}\n```\n\n{instruction}\n\nReply with the whole edited file and nothing else."
        )
    if not isinstance(text, str) or not text.strip():
        raise ValueError(f"{place}: expected text in a field named prompt, text, turns or messages")
    return _ask(group, text)


def _is_recorded(record: dict[str, Any], messages: Messages) -> bool:
    return messages[-1]["role"] == "assistant" or "reward" in record  # tau-bench's end with the user's goodbye


def spread(prompts: Sequence[Prompt], per_group: int) -> list[Prompt]:
    """Up to `per_group` evenly spaced prompts of each group, with the groups taking turns.

    No prompt comes twice, since a drafter that has seen the answer would be unfairly fast.
    """
    groups: dict[str, list[Prompt]] = {}
    for prompt in {repr(prompt.messages): prompt for prompt in prompts}.values():
        groups.setdefault(prompt.group, []).append(prompt)
    chosen = []
    for members in groups.values():
        count = min(per_group, len(members))
        chosen.append([members[(2 * index + 1) * len(members) // (2 * count)] for index in range(count)])
    return [prompt for turn in zip_longest(*chosen) for prompt in turn if prompt is not None]


def batched(prompts: list[Prompt], size: int) -> list[list[Prompt]]:
    """Whole batches only, so that every run has the stated size."""
    if len(prompts) < size:
        raise ValueError(f"a batch of {size} needs as many prompts, but there are {len(prompts)}")
    return [prompts[start : start + size] for start in range(0, len(prompts) - size + 1, size)]


def encode(chats: Sequence[Messages], tokenizer: Any, model: PreTrainedModel) -> dict[str, Any]:
    """Left-padded inputs for `generate`, through the chat template if there is one."""
    rows = [token_ids(chat, tokenizer) for chat in chats]
    width, pad = max(map(len, rows)), tokenizer.pad_token_id or 0
    window = max_positions(model)
    if window and width >= window:
        raise ValueError(f"a prompt has {width:,} tokens, but the model's window is {window:,}")
    return {
        "input_ids": torch.tensor([[pad] * (width - len(row)) + row for row in rows], device=model.device),
        "attention_mask": torch.tensor(
            [[0] * (width - len(row)) + [1] * len(row) for row in rows], device=model.device
        ),
    }


def sampling_options(temperature: float) -> dict[str, Any]:
    return {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}
