"""Puts chats through a folder of real chat templates, and checks what compress_ids() keeps whole and what it cuts.

No model is downloaded: the tokenizer spells bytes, and has a control token for each marker that a template writes.
"""

import json
import re
import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import typer
from jinja2 import TemplateError
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import hf_specprefill as sp
from hf_specprefill.evaluation.accuracy.baselines import PassageBM25

Message = dict[str, Any]

MARKER = re.compile(
    r"<[|\uff5c][^<>\s'\"{}]*?[|\uff5c]>|<\|[a-z_]+>|<[a-z_]+\|>|<\|\"\|>|\[/?[A-Z_]{3,}\]|\[gMASK\]|<sop>"
    r"|</?(?:think|tool_call|tool_response|arg_key|arg_value|start_of_turn|end_of_turn|function_calls|functions)>"
)
# Templates for fine-tuning repeat the others, and those for images take messages of another shape.
SKIPPED = re.compile(r"training|vl|idefics|llava")
QUESTION = "Which yard did crew 7 sweep?"
LABEL = re.compile(r"Report (\w+) begins")


def text(label: str) -> str:
    """A long text that can be found again. Its label starts with "old" if it should be cut."""
    return f"Report {label} begins. " + " ".join(f"Crew {n} of {label} swept yard {n * 7 % 31}." for n in range(30))


def say(role: str, content: str, **fields: Any) -> Message:
    return {"role": role, "content": content, **fields}


def step(results: list[str], as_json: bool, content: str = "", **fields: Any) -> list[Message]:
    """Calls that are made together, and their results."""
    calls, replies = [], []
    for label in results:
        arguments, call_id = {"note": text(f"call_{label}")}, label.ljust(9, "0")
        function = {"name": "look_up", "arguments": json.dumps(arguments) if as_json else arguments}
        calls.append({"id": call_id, "type": "function", "function": function})
        replies.append(say("tool", text(label), tool_call_id=call_id, name="look_up"))
    return [say("assistant", content, tool_calls=calls, **fields), *replies]


def chats(as_json: bool) -> Iterator[tuple[list[Message], Any]]:
    """Templates differ in whether a call's arguments are a dict or JSON text."""
    opening = [say("system", text("system")), say("user", QUESTION)]
    document = say("user", f"{text('old_document')}\n\n{QUESTION}")
    offer, thought = say("assistant", text("offer")), ("reasoning_content", "thinking")
    parameters = {"type": "object", "properties": {"note": {"type": "string", "description": "A note."}}}
    schema = {"name": "look_up", "description": text("schema"), "parameters": parameters}
    tools = [{"type": "function", "function": schema}]
    yield [opening[1], offer, document], None
    yield [*opening, say("assistant", text("old_reply")), document, offer, say("user", "Yes.")], None
    yield [*opening, say("assistant", "Seven.", **dict.fromkeys(thought, text("old_thought"))), document], None
    yield [*opening, *step(["old1", "old2"], as_json), *step(["new1", "new2"], as_json)], tools
    earlier = [*opening, *step(["old1"], as_json), *step(["old2"], as_json, "Let me see."), offer, document]
    for given in (tools, None):
        yield [*earlier, *step(["new1"], as_json, **dict.fromkeys(thought, text("thought")))], given


def tokenizer_for(template: str) -> Any:
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({letter: index for index, letter in enumerate(letters)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    tokenizer.add_special_tokens({"additional_special_tokens": sorted(set(MARKER.findall(template)))})
    tokenizer.chat_template = template
    return tokenizer


def findings(tokenizer: Any) -> Iterator[str]:
    compressor = sp.load_compressor(tokenizer, scorer=PassageBM25(), keep=0.25)
    for forms in zip(chats(as_json=False), chats(as_json=True), strict=True):
        for chat, tools in forms:
            try:
                prompt = tokenizer.apply_chat_template(chat, tools=tools, tokenize=False, add_generation_prompt=True)
            except (TemplateError, TypeError, ValueError):
                continue
            with warnings.catch_warnings(record=True) as warned:
                warnings.simplefilter("always")
                kept = tokenizer.decode(compressor.compress_ids(tokenizer.encode(prompt)).token_ids)
            yield "chats"
            yield from ["warned"] * bool(warned)
            for label in set(LABEL.findall(prompt)):
                if (text(label) in kept) == label.startswith("old"):
                    yield "old text left whole" if label.startswith("old") else "protected text cut"
            break


def main(folder: Path) -> None:
    """FOLDER holds .jinja files, such as trl/chat_templates in the trl package."""
    totals: Counter[str] = Counter()
    for path in sorted(path for path in folder.glob("*.jinja") if not SKIPPED.search(path.stem)):
        found = Counter(findings(tokenizer_for(path.read_text(encoding="utf-8"))))
        totals.update({"templates": 1, **found})
        if set(found) != {"chats"}:
            print(f"{path.stem}: {dict(found)}")
    print(f"In all: {dict(totals)}")


if __name__ == "__main__":
    typer.run(main)
