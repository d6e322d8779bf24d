"""OpenAI's `/v1/chat/completions`."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from openai.types.shared import ReasoningEffort
from pydantic import Field

from ..request import Call, Chat, Message, Refusal, Text
from .base import AsParts, Chunk, Count, Fields, Json, new_id, text_part
from .choices import ChoicesFields, ChoicesReply
from .openai_fields import PLAIN_TEXT, ContentPart, Format, TopLogprobs, logprob_entry, read_arguments, read_tools

ROLES: dict[str, Any] = {"developer": "system", "function": "tool"}
_LONGEST_PREDICTION = 100_000  # characters that are drafted from


class _Function(Fields):
    name: str
    arguments: str | Json = ""


class _Call(Fields):
    id: str = ""
    function: _Function


class _Message(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Annotated[list[ContentPart], AsParts] = Field([])
    refusal: str = ""
    name: str = ""
    reasoning_content: str = ""
    reasoning: str = ""
    tool_calls: list[_Call] = Field([])
    function_call: _Function | None = None
    tool_call_id: str = ""
    audio: None = None
    images: None = None

    def message(self, place: str) -> Message:
        if "content" not in self.model_fields_set and self.role in ("system", "developer", "user"):
            raise Refusal("it has no content", place)
        parts = [part.part(f"{place}.content") for part in self.content]
        given = [*self.tool_calls, *([_Call(function=self.function_call)] if self.function_call else [])]
        if given and self.role != "assistant":
            raise Refusal("only the assistant calls tools", place)
        calls = [Call(one.function.name, read_arguments(one.function.arguments, place), one.id) for one in given]
        parts += [text_part(self.refusal)] if self.refusal else []
        reasoning = self.reasoning_content or self.reasoning
        return Message(ROLES.get(self.role, self.role), parts, reasoning, calls, self.tool_call_id, self.name)


class _Prediction(Fields):
    content: Annotated[list[ContentPart], AsParts]


class _ChatFields(ChoicesFields):
    messages: Annotated[list[_Message], Field(min_length=1)]
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    tools: list[Json] = Field([])
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    response_format: Format = PLAIN_TEXT
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    prediction: _Prediction | None = None
    reasoning_effort: ReasoningEffort = None
    chat_template_kwargs: Json = Field({})
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None
    modalities: list[Literal["text"]] | None = None
    verbosity: Literal["medium"] | None = None
    store: bool = False  # which is for OpenAI's own evaluation tools


class ChatCompletion(ChoicesReply):
    id_prefix, whole_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def read(self, body: Json) -> None:
        fields = _ChatFields.read(body)
        if fields.top_logprobs and not fields.logprobs:
            raise Refusal("it needs logprobs to be true", "top_logprobs")
        options = dict(fields.chat_template_kwargs)
        continues = options.pop("continue_final_message", fields.continue_final_message)
        opens = options.pop("add_generation_prompt", fields.add_generation_prompt)
        if (continues or opens is False) and fields.messages[-1].role != "assistant":
            raise Refusal("only a message of the assistant's can be continued", "continue_final_message")
        chat = Chat(
            [message.message(f"messages.{index}") for index, message in enumerate(fields.messages)],
            parallel_calls=fields.parallel_tool_calls,
            schema=fields.response_format.required_schema("response_format"),
            effort=fields.reasoning_effort,
            continues=not opens if continues is None else bool(continues),
            template_options=options,
        )
        read_tools(chat, fields.tools, fields.tool_choice)
        max_tokens, top = fields.max_completion_tokens or fields.max_tokens, fields.top_logprobs
        self.request = fields.request([chat], max_tokens, n=fields.n, top_logprobs=top if fields.logprobs else None)
        if fields.prediction:
            predicted = "".join(part.text or "" for part in fields.prediction.content)
            self.request.options["draft_text"] = predicted[:_LONGEST_PREDICTION]
        self._n_calls = Counter[int]()
        self.begin(fields)

    def opening(self) -> Iterator[Chunk]:
        return (self.chunk(index, {"delta": {"role": "assistant", "content": ""}}) for index in range(self.request.n))

    def delta(self, index: int, event: Text | Call | None) -> Json:
        if isinstance(event, Call):
            self._n_calls[index] += 1
            return {"delta": {"tool_calls": [{"index": self._n_calls[index] - 1, **_call(event)}]}}
        if event is None:
            return {"delta": {}}
        field = "reasoning_content" if event.is_reasoning else "content"
        return {"delta": {field: event.text}, **self._logprobs([event])}

    def choice(self, index: int, events: list[Text | Call]) -> Json:
        texts, calls = [one for one in events if isinstance(one, Text)], [x for x in events if isinstance(x, Call)]
        content, reasoning = ("".join(one.text for one in texts if one.is_reasoning == kind) for kind in (False, True))
        message: Json = {"role": "assistant", "content": content or (None if calls else "")}
        message |= {"reasoning_content": reasoning} if reasoning else {}
        message |= {"tool_calls": [*map(_call, calls)]} if calls else {}
        return {"message": message, **self._logprobs(texts)}

    def _logprobs(self, texts: list[Text]) -> Json:
        entries = [logprob_entry(logprob) for text in texts for logprob in text.logprobs]
        return {} if self.request.top_logprobs is None else {"logprobs": {"content": entries}}


def _call(call: Call) -> Json:
    function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
    return {"id": new_id("call_"), "type": "function", "function": function}
