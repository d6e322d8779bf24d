"""OpenAI's `/v1/responses`."""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from openai.types.shared import ReasoningEffort
from pydantic import BeforeValidator, Field

from ..request import Call, Chat, End, Event, Message, Refusal, Text
from .base import AsParts, Chunk, Count, Fields, Json, Reply, new_id, text_part
from .chat_completions import ROLES
from .openai_fields import (
    PLAIN_TEXT,
    ContentPart,
    Format,
    OpenAIFields,
    TopLogprobs,
    logprob_entry,
    read_arguments,
    read_tools,
)

_LOGPROBS = "message.output_text.logprobs"
_MAX_FOUND = 8_000_000
_Parts = Annotated[list[ContentPart], AsParts]
_ID_PREFIXES = {"message": "msg_", "reasoning": "rs_", "function_call": "fc_"}


class _Item(Fields):
    type: Literal["message", "reasoning", "function_call", "function_call_output"] = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: _Parts = Field([])
    summary: _Parts = Field([])
    output: _Parts = Field([])
    call_id: str = ""
    name: str = ""
    arguments: str = ""

    def add_to(self, messages: list[Message], place: str) -> None:
        """The assistant's reasoning, text and calls are items of their own, and one message in a chat."""
        parts = [part.part(place) for part in self.content or self.summary or self.output]
        if self.type == "function_call_output":
            return messages.append(Message("tool", parts, call_id=self.call_id))
        if self.type == "message" and self.role != "assistant":
            if self.role is None:
                raise Refusal("a message needs a role", place)
            return messages.append(Message(ROLES.get(self.role, self.role), parts))
        if not messages or messages[-1].role != "assistant" or (self.type == "message" and messages[-1].parts):
            messages.append(Message("assistant"))
        if self.type == "reasoning":
            messages[-1].reasoning += "".join(part.get("text", "") for part in parts)
        elif self.type == "message":
            messages[-1].parts = parts
        elif not self.name:
            raise Refusal("a call needs a name", place)
        else:
            messages[-1].calls.append(Call(self.name, read_arguments(self.arguments, place), self.call_id))


class _Reasoning(Fields):
    effort: ReasoningEffort = None


class _Text(Fields):
    format: Format = PLAIN_TEXT
    verbosity: Literal["medium"] | None = None


class _ResponseFields(OpenAIFields):
    input: Annotated[
        list[Json], BeforeValidator(lambda given: [{"role": "user", "content": given}] if type(given) is str else given)
    ]
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    max_output_tokens: Count | None = None
    tools: list[Json] = Field([])
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    text: _Text = _Text()
    reasoning: _Reasoning = _Reasoning()
    include: list[str] = Field([])  # all but log probabilities concern what this server never writes
    top_logprobs: TopLogprobs | None = None
    chat_template_kwargs: Json = Field({})
    truncation: Literal["disabled"] = "disabled"
    background: Literal[False] = False
    max_tool_calls: int | None = None  # which counts built-in tools alone


def _without_logprobs(item: Json) -> Json:
    return item | {"content": [part | {"logprobs": []} for part in item.get("content", ())]}


class Response(Reply):
    has_named_events = True

    def read(self, body: Json) -> None:
        fields, self._n_found = _ResponseFields.read(body), 0
        self._fields = fields
        earlier = self._find(fields.previous_response_id, "response", "previous_response_id").get("items", [])
        given = [
            self._find(item.get("id"), "item", "input") if item.get("type") == "item_reference" else item
            for item in fields.input
        ]
        self._items = [*earlier, *given]
        messages = [Message("system", [text_part(fields.instructions)])] if fields.instructions else []
        for index, item in enumerate(self._items, -len(earlier)):
            _Item.read(item, "input", index).add_to(messages, f"input.{index}")
        if not messages:
            raise Refusal("it is empty", "input")
        chat = Chat(
            messages,
            parallel_calls=fields.parallel_tool_calls,
            schema=fields.text.format.required_schema("text.format"),
            effort=fields.reasoning.effort,
            continues=False,
            template_options=fields.chat_template_kwargs,
        )
        read_tools(chat, fields.tools, fields.tool_choice)
        top = (fields.top_logprobs or 0) if _LOGPROBS in fields.include else fields.top_logprobs or None
        self.request = fields.request([chat], fields.max_output_tokens, top_logprobs=top)
        self.is_streamed, self._numbers, self._is_open = fields.stream, itertools.count(), False
        echoed = "instructions max_output_tokens metadata parallel_tool_calls previous_response_id store temperature"
        self._response: Json = {
            **{"id": new_id("resp_"), "object": "response", "created_at": self.created, "model": self.model},
            **{"status": "in_progress", "output": [], "error": None, "incomplete_details": None, "usage": None},
            **fields.model_dump(include={*echoed.split(), "tool_choice", "tools", "top_p", "truncation"}),
            "text": {"format": {"type": "text"}, **(body.get("text") or {})},
        }

    def _find(self, name: Any, kind: str, param: str) -> Json:
        if name is None and kind == "response":
            return {}
        if (found := self.stored.get((kind, str(name)))) is None:
            message = f"no {kind} with the id {name!r:.80} is stored, so send the whole conversation"
            raise Refusal(message, param, code="previous_response_not_found")
        self._n_found += len(found)
        if self._n_found > _MAX_FOUND:
            raise Refusal(f"what it refers to may have {_MAX_FOUND:,} characters in all", param, status=413)
        return json.loads(found)

    def _event(self, kind: str, **fields: object) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def opening(self) -> Iterator[Chunk]:
        return (self._event(kind, response=self._response) for kind in ("created", "in_progress"))

    def chunks(self, index: int, event: Event) -> Iterator[Chunk]:
        if isinstance(event, Text):
            yield from self._text(event)
        elif isinstance(event, Call):
            arguments = json.dumps(event.arguments, ensure_ascii=False)
            yield from self._open("function_call", call_id=new_id("call_"), name=event.name, arguments="")
            self._response["output"][-1]["arguments"] = arguments
            yield self._event("function_call_arguments.delta", **self._place(), delta=arguments)
            yield self._event("function_call_arguments.done", **self._place(), name=event.name, arguments=arguments)
            yield from self._close()
        elif isinstance(event, End):
            if not self._response["output"]:
                yield from self._text(Text(""))
            status = self._response["status"] = "incomplete" if event.reason == "length" else "completed"
            self._response["incomplete_details"] = {"reason": "max_output_tokens"} if event.reason == "length" else None
            yield from self._close(status)

    def _text(self, text: Text) -> Iterator[Chunk]:
        kind, output = "reasoning" if text.is_reasoning else "message", self._response["output"]
        if not self._is_open or output[-1]["type"] != kind:
            if not text.text and output:  # the log probabilities of a call's tokens have no place
                return
            fields: Json = {"summary": []} if text.is_reasoning else {"role": "assistant"}
            yield from self._open(kind, content=[], **fields)
            part: Json = {"type": "reasoning_text" if text.is_reasoning else "output_text", "text": ""}
            part |= {} if text.is_reasoning else {"annotations": [], "logprobs": []}
            output[-1]["content"].append(part)
            yield self._event("content_part.added", **self._place(), content_index=0, part=part)
        part, logprobs = output[-1]["content"][0], [*map(logprob_entry, text.logprobs)]
        part["text"] += text.text
        part.get("logprobs", []).extend(logprobs)
        yield self._event(f"{part['type']}.delta", **self._place(), content_index=0, delta=text.text, logprobs=logprobs)

    def _place(self) -> Json:
        return {"item_id": self._response["output"][-1]["id"], "output_index": len(self._response["output"]) - 1}

    def _open(self, kind: str, **fields: object) -> Iterator[Chunk]:
        yield from self._close()
        item, self._is_open = {"id": new_id(_ID_PREFIXES[kind]), "type": kind, "status": "in_progress", **fields}, True
        self._response["output"].append(item)
        yield self._event("output_item.added", output_index=self._place()["output_index"], item=item)

    def _close(self, status: str = "completed") -> Iterator[Chunk]:
        if self._is_open:
            item, place, self._is_open = self._response["output"][-1], self._place(), False
            item["status"] = status
            for part in item.get("content", ()):
                whole = {"text": part["text"], "logprobs": part.get("logprobs", [])}
                yield self._event(f"{part['type']}.done", **place, content_index=0, **whole)
                yield self._event("content_part.done", **place, content_index=0, part=part)
            yield self._event("output_item.done", output_index=place["output_index"], item=item)

    def closing(self) -> Iterator[Chunk]:
        usage, response = self.usage, self._response
        response["usage"] = {
            "input_tokens": usage.prompt_tokens,
            "output_tokens": usage.new_tokens,
            "total_tokens": usage.prompt_tokens + usage.new_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            **usage.losses,
        }
        if self._fields.store:
            items = [_without_logprobs(item) for item in response["output"]]
            entries: dict[Any, Json] = {("item", item["id"]): item for item in items}
            entries["response", response["id"]] = {"items": self._items + items}
            entries["reply", response["id"]] = response
            for key, entry in entries.items():
                self.stored.put(key, text := json.dumps(entry), len(text) + 300)
        yield self._event(response["status"], response=response)

    def whole(self) -> Json:
        return self._response

    def failure(self, refusal: Refusal) -> Iterator[Chunk]:
        code = "server_error" if refusal.status >= 500 else "invalid_prompt"
        self._response |= {"status": "failed", "error": {"code": code, "message": str(refusal)}}
        yield self._event("failed", response=self._response)
