"""Writing a chat as a prompt. Where a template would drop or refuse something, that is given to it in another form."""

from __future__ import annotations

import hashlib
import inspect
import io
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

from PIL import Image

from ..control_tokens import BREAK, control_tokens
from .calls import PROBE_CALLS, PROBE_TEXT, CallFormat, learn_call_format
from .request import Call, Chat, Message, Part, Refusal

_TOOLS = """You can call these functions:
{tools}

To call a function, answer in exactly this form:
{example}"""
_SCHEMA = "Answer with JSON that follows this schema:\n{schema}"
_SWITCHES = ("enable_thinking", "thinking")


@dataclass(frozen=True)
class ReasoningTags:
    opening: str = "<think>"
    closing: str = "</think>"
    answer: str = ""
    """What then opens the answer."""


_HARMONY = ReasoningTags("<|channel|>analysis<|message|>", "<|end|><|start|>assistant", "<|channel|>final<|message|>")
# gpt-oss writes the parts of a call in another order than its template does.
_HARMONY_CALLS = CallFormat(
    "<|channel|>commentary to=functions.", " <|constrain|>json<|message|>", None, "", "<|channel|>commentary"
)
_TAGS = {  # by a text that the template holds
    "<|channel|>analysis": _HARMONY,
    "<|channel>thought": ReasoningTags("<|channel>thought\n", "<channel|>"),
    "[/THINK]": ReasoningTags("[THINK]", "[/THINK]"),
    "</seed:think>": ReasoningTags("<seed:think>", "</seed:think>"),
    "think>": ReasoningTags(),
}


def _text(text: str) -> list[Part]:
    return [{"type": "text", "text": text}]


def _has_text(message: Message) -> bool:
    return any(part["type"] != "text" or part["text"].strip() for part in message.parts)


def tool_specifications(chat: Chat) -> list[dict[str, Any]]:
    """Some templates fail on a function without a description or without parameters."""
    functions = (
        {"name": tool.name, "description": tool.description or "", "parameters": tool.parameters or _NO_PARAMETERS}
        for tool in chat.tools
    )
    return [{"type": "function", "function": function} for function in functions]


_NO_PARAMETERS: dict[str, Any] = {"type": "object", "properties": {}}
_PROBE_TOOLS = [
    {"type": "function", "function": {"name": call.name, "description": "Probe tool.", "parameters": _NO_PARAMETERS}}
    for call in PROBE_CALLS
]


class ChatTemplate:
    """`processor` is the tokenizer, or for a model that takes images or audio, its processor."""

    def __init__(self, processor: Any) -> None:
        self._processor, self._tokenizer = processor, getattr(processor, "tokenizer", processor)
        self._controls, self._source = control_tokens(self._tokenizer), str(processor.chat_template)
        self._reserved = {*inspect.signature(processor.apply_chat_template).parameters, "messages", "conversations"}
        self._reserved = self._reserved - {"documents"} | {*self._tokenizer.special_tokens_map}
        self.reasons = any(sign in self._source for sign in _TAGS)
        self.tags = next((tags for sign, tags in _TAGS.items() if sign in self._source), ReasoningTags())
        self._takes_lists = False
        self._takes_lists = not self._writes([Message("user", _text("Probe question."))])

        question, again = Message("user", _text("Probe question.")), Message("user", _text("Probe remark."))
        answer = Message("assistant", _text(PROBE_TEXT))
        system, result = Message("system", _text("Probe rule.")), Message("tool", _text("Probe result."))
        calling, result = Message("assistant", calls=PROBE_CALLS[:1]), replace(result, call_id=PROBE_CALLS[0].id)

        def answer_with(text: str, calls: list[Call]) -> str:
            return self._probe([question, Message("assistant", _text(text), calls=calls)], _PROBE_TOOLS, opens=False)

        calls = _HARMONY_CALLS if self.tags is _HARMONY else learn_call_format(answer_with, self._tokenizer)
        self.calls = calls or CallFormat()
        self._writes_tools = "Probe tool." in self._probe([question], _PROBE_TOOLS)
        self._writes_calls = "probe_value" in answer_with("", PROBE_CALLS[:1])
        self._writes_two_calls = answer_with("", PROBE_CALLS).count("probe_value") >= 2
        self._writes_results = self._writes_calls and self._writes([question, calling, result])
        note, later = _text("Probe note."), [result, answer, again]
        self._writes_text_with_calls = self._writes([question, replace(calling, parts=note), *later])
        self._takes_split_turns = self._writes([question, Message("assistant", note), calling, calling, *later])
        self._writes_system = self._writes([system, question]) and self._writes([system, question, answer, again])
        self._writes_later_system = self._writes([question, answer, system, again])
        self._writes_later_system &= self._writes([replace(system, parts=again.parts), question, system])
        self._writes_lone_system = self._writes([system])
        self._takes_greetings = self._writes([answer, question])
        self._switch = next((name for name in _SWITCHES if self._heeds(name, question)), None)
        self._takes_repeats = self._writes([question, again])
        self._writes_names = "probe_name" in self._probe([replace(question, name="probe_name")])

    def _probe(self, messages: Sequence[Message], tools: Any = None, opens: bool = True, **options: Any) -> str:
        try:
            return self._render(self._as_dicts(messages), tools=tools, add_generation_prompt=opens, **options)
        except Refusal:
            return ""

    def _heeds(self, switch: str, question: Message) -> bool:
        return self._probe([question], **{switch: True}) != self._probe([question], **{switch: False})

    def _writes(self, messages: Sequence[Message]) -> bool:
        """Whether the texts of these messages all come out, in their order."""
        text = self._probe(messages, _PROBE_TOOLS if any(message.calls for message in messages) else None)
        places = [text.find(part["text"]) for message in messages for part in message.parts]
        return places == sorted(places) and places[0] >= 0

    def _render(self, messages: list[dict[str, Any]], **options: Any) -> Any:
        try:
            return self._processor.apply_chat_template(messages, **{"tokenize": False, **options})
        except Exception as error:  # a template is a program, and can fail in any way
            reason = str(error).replace(BREAK, "").strip().partition("\n")[0][:300]
            raise Refusal(f"the model's chat template cannot take them: {reason}", "messages") from None

    def write(self, chat: Chat) -> str:
        """The prompt, with a `BREAK` in every control token that the request spells out."""
        messages, options = self._arguments(chat)
        return self._render(messages, **options)

    def process(self, chat: Chat) -> Any:
        """The inputs of a chat with media."""
        messages, options = map(_for_a_processor, self._arguments(chat))
        if any(part["type"] == "video" for message in chat.messages for part in message.parts):
            options |= {"num_frames": 32, "load_audio_from_video": hasattr(self._processor, "feature_extractor")}
        return self._render(messages, **options, tokenize=True, return_dict=True, return_tensors="pt")

    def begun_answer(self, chat: Chat) -> str:
        """The start of the answer, if the chat's last message gives one."""
        last = chat.messages[-1]
        is_begun = chat.continues and last.role == "assistant" and not last.calls
        return "\n".join(part.get("text", "") for part in last.parts) if is_begun and _has_text(last) else ""

    def _arguments(self, chat: Chat) -> tuple[list[dict[str, Any]], dict[str, Any]]:
        if reserved := self._reserved & chat.template_options.keys():
            raise Refusal(f"a request cannot set {min(reserved)}", "chat_template_kwargs")
        messages, tools, is_begun = chat.messages, tool_specifications(chat), bool(self.begun_answer(chat))
        if messages[-1].role == "assistant" and chat.continues and not (is_begun or messages[-1].calls):
            messages = messages[:-1]
        notes = []
        if tools and not self._writes_tools:
            listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
            notes.append(_TOOLS.format(tools=listed, example=self.calls.write([Call("NAME", {"PARAMETER": "VALUE"})])))
        if chat.schema is not None:
            notes.append(_SCHEMA.format(schema=json.dumps(chat.schema, ensure_ascii=False)))
        options = {"tools": tools if tools and self._writes_tools else None, **self._reasoning_options(chat)}
        words = set(re.findall(r"\w+", self._source))  # a processor would take any other name as an option of its own
        options |= {name: value for name, value in chat.template_options.items() if name in words}
        options = self._controls.escaped(options)
        options |= {"continue_final_message": True} if is_begun else {"add_generation_prompt": True}
        return self._as_dicts(self._adapted(messages, notes)), options

    def _reasoning_options(self, chat: Chat) -> dict[str, Any]:
        may_reason = chat.may_reason if chat.effort is None else chat.effort not in ("none", "minimal")
        options: dict[str, Any] = {self._switch: may_reason} if self._switch and may_reason is not None else {}
        if chat.effort and "reasoning_effort" in self._source:
            options["reasoning_effort"] = chat.effort
        if chat.effort and not options and may_reason != self.reasons:
            raise Refusal(f"this model {'always reasons' if self.reasons else 'does not reason'}", "reasoning_effort")
        return options

    def _adapted(self, given: Sequence[Message], notes: list[str]) -> list[Message]:
        """The same chat in messages that the template writes. The `notes` follow the system text at its start."""
        n_system = next((index for index, message in enumerate(given) if message.role != "system"), len(given))
        rest = [*_in_the_order_of_their_calls(given[n_system:])]
        if rest and rest[0].role == "assistant" and not self._takes_greetings:
            rest.insert(0, Message("user", _text("")))
        given = [*given[:n_system], *(Message("system", _text(note)) for note in notes), *rest]
        opens_with_system = self._writes_system and (bool(rest) or self._writes_lone_system)
        has_calls = self._writes_results and (self._takes_split_turns or not any(map(self._must_split, given)))
        messages: list[Message] = []
        for index, message in enumerate(given):
            is_first = index < n_system + len(notes)
            has_system = opens_with_system if is_first else self._writes_later_system
            for one in self._rewritten(message, has_system, has_calls):
                follows = messages and messages[-1].role == one.role != "tool" and not messages[-1].calls
                was_moved = message.role != one.role or given[index - 1].role != one.role
                must_join = is_first or was_moved or not self._takes_repeats
                if follows and must_join and (self._writes_text_with_calls or not one.calls):
                    last = messages.pop()
                    parts = [*last.parts, *_text(""), *one.parts]
                    one = replace(one, parts=parts, reasoning=last.reasoning + one.reasoning)
                messages.append(one)
        return messages

    def _must_split(self, message: Message) -> bool:
        loses_text = message.calls and _has_text(message) and not self._writes_text_with_calls
        return loses_text or (len(message.calls) > 1 and not self._writes_two_calls)

    def _rewritten(self, message: Message, has_system: bool, has_calls: bool) -> Iterator[Message]:
        """Without `has_system`, system text is the user's. Without `has_calls`, calls and results are plain text."""
        if message.name and message.role != "tool" and _has_text(message) and not self._writes_names:
            message = replace(message, parts=[*_text(f"{message.name}:"), *message.parts], name="")
        if message.role == "system" and not has_system:
            yield replace(message, role="user")
        elif message.role == "tool" and not has_calls:
            yield Message("user", [*_text("<tool_response>"), *message.parts, *_text("</tool_response>")])
        elif message.calls and not has_calls:
            parts = message.parts if _has_text(message) else []
            yield replace(message, parts=[*parts, *_text(self.calls.write(message.calls))], calls=[])
        elif self._must_split(message):
            yield from [replace(message, calls=[])] if _has_text(message) else ()
            yield from (Message("assistant", calls=[call]) for call in message.calls)
        else:
            yield message

    def _as_dicts(self, messages: Sequence[Message]) -> list[dict[str, Any]]:
        """Escaped messages as templates take them. A line feed joins texts that follow each other."""
        names, written = dict[str, str](), []
        for message in messages:
            parts: list[Part] = []
            for part in message.parts:
                is_joined = parts and parts[-1]["type"] == part["type"] == "text"
                parts += _text(f"{parts.pop()['text']}\n{part['text']}") if is_joined else [part]
            is_list = self._takes_lists or any(part["type"] != "text" for part in parts)
            one = {"role": message.role, "content": parts if is_list else parts[0]["text"] if parts else ""}
            names |= {call.id: call.name for call in message.calls}
            extras = {
                "name": message.name or (message.role == "tool" and names.get(message.call_id)),
                "tool_call_id": message.role == "tool" and _short_id(message.call_id),
                "tool_calls": [_call(call) for call in message.calls],
                "reasoning_content": message.reasoning,
                "thinking": self.tags is _HARMONY and not parts and message.reasoning,
            }
            written.append(one | {key: value for key, value in extras.items() if value})
        return self._controls.escaped_chat(written)


def _call(call: Call) -> dict[str, Any]:
    return {"id": _short_id(call.id), "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _short_id(given: str) -> str:
    """Mistral's templates take only ids of nine letters and digits."""
    return given if len(given) == 9 and given.isalnum() else hashlib.sha256(given.encode()).hexdigest()[:9]


def _for_a_processor(value: Any) -> Any:
    """A processor takes no `BREAK`, so an invisible character stands in. Threads cannot share an opened image."""
    if isinstance(value, dict):
        return {_for_a_processor(key): _for_a_processor(item) for key, item in value.items()}
    if isinstance(value, list):
        return [*map(_for_a_processor, value)]
    if isinstance(value, bytes):
        return Image.open(io.BytesIO(value))
    return value.replace(BREAK, "\N{WORD JOINER}") if isinstance(value, str) else value


def _in_the_order_of_their_calls(messages: Sequence[Message]) -> Iterator[Message]:
    """Most templates write no ids, so a model knows a result only by its place."""
    places: dict[str, int] = {}
    for is_result, run in groupby(messages, lambda message: message.role == "tool"):
        own = list(run)
        yield from sorted(own, key=lambda result: places.get(result.call_id, len(places))) if is_result else own
        places = {call.id: place for place, call in enumerate(call for one in own for call in one.calls)}
