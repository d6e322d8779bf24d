"""Chats as files hold them, and as a model reads them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from jinja2 import TemplateError

from .control_tokens import control_tokens

Messages = list[dict[str, str]]

# What ShareGPT's files and their relatives call the roles that chat templates know.
_ROLE_ALIASES = {
    "human": "user",
    **dict.fromkeys(("ai", "bard", "bing", "chatgpt", "function_call", "gpt", "model"), "assistant"),
    "observation": "tool",
}


def message_text(message: Any, place: str) -> str:
    """The text of a chat message, whose content is a string, a list of parts, or absent."""
    if isinstance(message, dict) and isinstance(message.get("role"), str):
        content = message.get("content") or ""
        if isinstance(content, str):
            return content
        if isinstance(content, list) and all(isinstance(part, dict) for part in content):
            return "".join(str(part.get("text", "")) for part in content)
    raise ValueError(f"{place}: a message needs a role, and content that is a string or a list of parts")


def read_messages(messages: Iterable[Any], place: str) -> Messages:
    """Messages as chat templates take them, from role and content or ShareGPT's from and value, in any letter case."""
    return [_read_message(message, place) for message in messages]


def _read_message(message: Any, place: str) -> dict[str, str]:
    if isinstance(message, dict):
        message = lower_keys(message)
        if message.get("role") is None and "from" in message:
            if "value" not in message:
                raise ValueError(f"{place}: a turn with a field named from needs one named value")
            message = {"role": message["from"], "content": message["value"]}
    content = message_text(message, place)
    role = message["role"].strip().lower()
    return {"content": content, "role": _ROLE_ALIASES.get(role, role)}


def lower_keys(record: dict[Any, Any]) -> dict[Any, Any]:
    """A record whose fields can also be found by their names in lower case, without surrounding spaces."""
    return {str(name).strip().lower(): value for name, value in record.items()} | record


def token_ids(messages: Messages, tokenizer: Any, *, is_trusted: bool = False) -> list[int]:
    """The prompt that asks for the next answer: through the chat template, or else the contents in a row.

    Only a data set that `is_trusted` may spell control tokens, as those with recorded tool calls do.
    """
    controls = control_tokens(tokenizer)
    messages = messages if is_trusted else controls.escaped_chat(messages)
    if not tokenizer.chat_template:
        return controls.encode("\n\n".join(message["content"] for message in messages), add_special_tokens=True)
    try:
        return controls.encode(tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False))
    except TemplateError as error:
        raise ValueError(f"the model's chat template refuses a conversation: {error}") from None
