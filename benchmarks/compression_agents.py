"""Replays an agent's recorded episodes, and counts the tool calls that compression would have left without a value."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import typer
from transformers import AutoTokenizer

import hf_specprefill as sp
from hf_specprefill.textfiles import read_records

CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)


def leaves(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, dict | list):
        for name, member in value.items() if isinstance(value, dict) else ((key, item) for item in value):
            yield from leaves(member, name)
    else:
        yield key, str(value)


def holds(history: str, value: str) -> bool:
    """As a whole word or number, so that 25 is not found in 250."""
    return bool(re.search(rf"(?<!\w){re.escape(value)}(?!\w)", history))


def main(
    episodes: Path,
    first_task: int = 0,
    last_task: int = 24,
    trials: int = 4,
    keep: list[float] = (0.25,),
    ids: bool = typer.Option(False, help="Go through compress_ids, as generate() does, not compress_messages."),
    tokenizer: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
) -> None:
    """EPISODES is JSON Lines of task_id, trial and messages, with calls in <tool_call> tags."""
    rows = [row for _, row in read_records(episodes) if first_task <= row["task_id"] <= last_task]
    counter = AutoTokenizer.from_pretrained(tokenizer)
    base = sp.load_compressor(counter)
    for share in keep:
        compressor, totals, lost_keys = base.with_options(keep=share), Counter(), Counter()
        for messages in (row["messages"] for row in rows if row["trial"] < trials):
            for place, message in enumerate(messages):
                if message["role"] != "assistant" or not (call := CALL.search(message["content"])):
                    continue
                whole = counter.apply_chat_template(messages[:place], tokenize=False, add_generation_prompt=True)
                if ids:
                    short = counter.decode(compressor.compress_ids(counter.encode(whole, verbose=False)).token_ids)
                else:
                    shortened = compressor.compress_messages(messages[:place])
                    short = counter.apply_chat_template(shortened, tokenize=False, add_generation_prompt=True)
                arguments = leaves(json.loads(call[1])["arguments"])
                lost = {key for key, value in arguments if holds(whole, value) and not holds(short, value)}
                lost_keys.update(lost)
                before, after = (compressor.count_tokens(text) for text in (whole, short))
                totals.update(calls=1, intact=not lost, tokens=before, saved=before - after)
        print(
            f"keep={share}: {totals['intact']} of {totals['calls']} calls find every argument "
            f"({totals['intact'] / totals['calls']:.1%}); saved {totals['saved']:,} of {totals['tokens']:,} tokens "
            f"({totals['saved'] / totals['tokens']:.1%}); lost: {dict(lost_keys)}",
            flush=True,
        )


if __name__ == "__main__":
    typer.run(main)
