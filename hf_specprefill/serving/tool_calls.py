"""A response template for models that write a tool call as JSON in `<tool_call>` tags, as Granite and Hermes do.

transformers turns an answer into tool calls with a response template. Few tokenizers have one yet, and without one
the calls reach the client as text.
"""

from __future__ import annotations

import json
import re
from typing import Any

import torch
from jinja2 import TemplateError

_QUESTION = {"role": "user", "content": "Is it open?"}
_CALL = {"name": "opening_hours", "arguments": {"day": "Monday"}}
_ANSWER = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": _CALL}]}


def tagged_call_template(tokenizer: Any, generation_config: Any) -> dict[str, Any] | None:
    """The template, if the tokenizer's chat template writes a call in this form."""
    try:
        asked = tokenizer.apply_chat_template([_QUESTION], tokenize=False)
        prompt = tokenizer.apply_chat_template([_QUESTION], tokenize=False, add_generation_prompt=True)
        answered = tokenizer.apply_chat_template([_QUESTION, _ANSWER], tokenize=False)
        calls = [json.loads(text) for text in re.findall("<tool_call>(.*?)</tool_call>", answered[len(asked) :], re.S)]
    except (TemplateError, TypeError, ValueError):  # there is no chat template, or it takes or writes calls otherwise
        return None
    if calls != [_CALL] or prompt == asked or not prompt.startswith(asked):
        return None
    end_ids = generation_config.eos_token_id
    ends = tokenizer.convert_ids_to_tokens(torch.tensor([] if end_ids is None else end_ids).flatten().tolist())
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
