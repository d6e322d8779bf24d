"""Reading the tool calls in an answer.

transformers turns an answer into tool calls with a response template. Few tokenizers have one yet, and without one
the calls reach the client as text.
"""

from __future__ import annotations

import json
import re
from typing import Any

from jinja2 import TemplateError
from transformers.cli.serving.utils import ReasoningText, ToolCall, response_events_to_chunks
from transformers.utils.chat_parsing import ResponseParser

from ..compat.options import end_token_ids

_QUESTION = {"role": "user", "content": "Is it open?"}
_CALL = {"name": "opening_hours", "arguments": {"day": "Monday"}}
_ANSWER = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": _CALL}]}


def parse_what_is_whole(tokenizer: Any, tokens: list[int], template: Any, **options: Any) -> dict[str, Any]:
    """The tokenizer's `parse_response`, which would otherwise fail the request if a call is cut off or is not valid."""
    try:
        return type(tokenizer).parse_response(tokenizer, tokens, template, **options)
    except ValueError:
        pass
    try:  # as in a streamed answer, a call that was cut off is left out
        parts = response_events_to_chunks(ResponseParser(template, tokenizer=tokenizer, **options).feed(tokens))
    except ValueError:
        return {"content": tokenizer.decode(tokens, skip_special_tokens=True)}
    return {
        "content": "".join(part for part in parts if type(part) is str),
        "reasoning_content": "".join(part for part in parts if type(part) is ReasoningText) or None,
        "tool_calls": [{"function": vars(part)} for part in parts if type(part) is ToolCall],
    }


def tagged_call_template(tokenizer: Any, generation_config: Any) -> dict[str, Any] | None:
    """A response template, if the chat template writes a call as JSON in `<tool_call>` tags, as Granite's does."""
    try:
        asked = tokenizer.apply_chat_template([_QUESTION], tokenize=False)
        prompt = tokenizer.apply_chat_template([_QUESTION], tokenize=False, add_generation_prompt=True)
        answered = tokenizer.apply_chat_template([_QUESTION, _ANSWER], tokenize=False)
        calls = [json.loads(text) for text in re.findall("<tool_call>(.*?)</tool_call>", answered[len(asked) :], re.S)]
    except (TemplateError, TypeError, ValueError):  # there is no chat template, or it takes or writes calls otherwise
        return None
    if calls != [_CALL] or prompt == asked or not prompt.startswith(asked):
        return None
    ends = tokenizer.convert_ids_to_tokens(end_token_ids(generation_config))
    return {
        "defaults": {"role": "assistant"},
        "start_anchor": prompt[len(asked) :],
        "fields": {
            "content": {"close": [*ends, tokenizer.eos_token], "content_args": {"strip": False}},
            "tool_calls": {
                "open_pattern": r"\s*<tool_call>",
                "close": "</tool_call>",
                "repeats": True,
                "content": "json",
                "transform": {"type": "function", "function": "{content}"},
            },
        },
    }
