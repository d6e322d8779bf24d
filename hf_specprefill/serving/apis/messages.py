"""Anthropic's `/v1/messages`. Its clients add fields with every release, so unknown ones are passed over."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from ..request import Call, Chat, End, Event, Message, Part, Refusal, Request, Text
from .base import AsParts, Chunk, Count, Fields, Json, Reply, Share, Stops, Temperature, new_id, text_part
from .openai_fields import PLAIN_TEXT, Format, Function

# Claude Code starts its system text with this line. Its checksum changes with each request, and would end all reuse.
_BILLING = re.compile(r"x-anthropic-billing-header.*\n?")
_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_ERRORS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    502: "api_error",
}


class _Source(Fields):
    type: Literal["base64", "url", "text"]
    media_type: str = ""
    data: str = ""
    url: str = ""


class _Block(Fields):
    type: Literal["text", "image", "document", "tool_use", "tool_result", "thinking", "redacted_thinking"]
    text: str | None = None
    thinking: str = ""
    source: _Source | None = None
    title: str = ""
    context: str = ""
    id: str = ""
    name: str = ""
    input: Json = Field({})
    tool_use_id: str = ""
    content: Annotated[list[_Block], AsParts] = Field([])
    is_error: bool = False

    def part(self, place: str) -> Part:
        source = self.source
        if self.type == "text" and self.text is not None:
            return text_part(self.text)
        if self.type == "document" and source and source.type == "text":
            return text_part("\n".join(filter(None, (self.title, self.context, source.data))))
        if self.type == "image" and source:
            return {"type": "image", "url": source.url or f"data:{source.media_type};base64,{source.data}"}
        raise Refusal(f"a block of the type {self.type} cannot be read here", place)


_Blocks = Annotated[list[_Block], AsParts]


class _Message(Fields):
    role: Literal["user", "assistant", "system"]
    content: _Blocks

    def messages(self, place: str) -> Iterator[Message]:
        """Each result of a tool is a message of its own."""
        message = Message(self.role)
        for block in self.content:
            if block.type == "tool_result":
                parts = [text_part("Error:")] * block.is_error + [inner.part(place) for inner in block.content]
                yield Message("tool", parts, call_id=block.tool_use_id)
            elif block.type == "tool_use" and self.role == "assistant":
                message.calls.append(Call(block.name, block.input, block.id))
            elif block.type in ("thinking", "redacted_thinking"):
                message.reasoning += block.thinking
            elif self.role == "system" and (billing := _BILLING.match(block.text or "")):
                message.parts += [text_part(rest) for rest in [billing.string[billing.end() :]] if rest.strip()]
            else:
                message.parts.append(block.part(place))
        if message.parts or self.role == "assistant":
            yield message


class _Tool(Function):
    type: Literal["custom"] = "custom"
    parameters: Json = Field(validation_alias="input_schema")


class _ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class _Thinking(Fields):
    type: str


class _OutputConfig(Fields):
    format: Format | None = None


class _MessageFields(Fields):
    messages: Annotated[list[_Message], Field(min_length=1)]
    system: _Blocks = Field([])
    max_tokens: Count | None = None
    stream: bool = False
    stop_sequences: Stops = Field([])
    temperature: Temperature | None = None
    top_p: Share | None = None
    top_k: Annotated[int, Field(ge=0, lt=2**31)] | None = None
    tools: list[_Tool] = Field([])
    tool_choice: _ToolChoice = _ToolChoice()
    thinking: _Thinking | None = None
    output_config: _OutputConfig = _OutputConfig()
    output_format: Format = PLAIN_TEXT
    mcp_servers: Annotated[list[Any], Field(max_length=0)] | None = None
    compaction: None = None
    container: None = None


class AnthropicMessage(Reply):
    has_named_events = takes_any_model = True
    ping: ClassVar[Json] = {"type": "ping"}

    def read(self, body: Json) -> None:
        if body.get("thread") is not None:  # at this code, Anthropic's clients send the whole conversation instead
            raise Refusal("the server keeps no conversations", "thread", code="thread_unsupported_request")
        fields = _MessageFields.read(body)
        turns, choice = [_Message(role="system", content=fields.system), *fields.messages], fields.tool_choice
        chat = Chat(
            [message for index, turn in enumerate(turns, -1) for message in turn.messages(f"messages.{index}")],
            [tool.definition() for tool in fields.tools],
            allowed_tools={"tool": [choice.name], "none": list[str]()}.get(choice.type),
            must_call=choice.type in ("any", "tool"),
            parallel_calls=not choice.disable_parallel_tool_use,
            schema=(fields.output_config.format or fields.output_format).required_schema("output_config.format"),
            may_reason=fields.thinking is not None and fields.thinking.type != "disabled",
        )
        if not chat.messages:
            raise Refusal("they are empty", "messages")
        options = fields.model_dump(include={"temperature", "top_p", "top_k"}, exclude_none=True)
        self.request = Request([chat], options, fields.max_tokens, stops=fields.stop_sequences)
        self.is_streamed, self._blocks = fields.stream, list[Json]()
        self._message: Json = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": self.model}
        self._message |= {"content": self._blocks, "stop_reason": None, "stop_sequence": None}

    def opening(self) -> Iterator[Chunk]:
        yield {"type": "message_start", "message": self.whole()}

    def chunks(self, index: int, event: Event) -> Iterator[Chunk]:
        if isinstance(event, Text):
            kind = "thinking" if event.is_reasoning else "text"
            if not self._blocks or self._blocks[-1]["type"] != kind:
                yield from self._open({"type": kind, kind: ""} | ({"signature": ""} if event.is_reasoning else {}))
            self._blocks[-1][kind] += event.text
            yield self._delta(f"{kind}_delta", **{kind: event.text})
        elif isinstance(event, Call):
            yield from self._open({"type": "tool_use", "id": new_id("toolu_"), "name": event.name, "input": {}})
            self._blocks[-1]["input"] = event.arguments
            yield self._delta("input_json_delta", partial_json=json.dumps(event.arguments, ensure_ascii=False))
        elif isinstance(event, End):
            yield from self._close()
            reason = "stop_sequence" if event.stop and event.reason == "stop" else _REASONS[event.reason]
            self._message |= (delta := {"stop_reason": reason, "stop_sequence": event.stop})
            yield {"type": "message_delta", "delta": delta, "usage": self.whole()["usage"]}
            yield {"type": "message_stop"}

    def _delta(self, kind: str, **fields: str) -> Json:
        return {"type": "content_block_delta", "index": len(self._blocks) - 1, "delta": {"type": kind, **fields}}

    def _open(self, block: Json) -> Iterator[Chunk]:
        yield from self._close()
        self._blocks.append(block)
        yield {"type": "content_block_start", "index": len(self._blocks) - 1, "content_block": block}

    def _close(self) -> Iterator[Chunk]:
        if self._blocks:
            if self._blocks[-1]["type"] == "thinking":  # clients drop a block that has no signature
                self._blocks[-1]["signature"] = "unsigned"
                yield self._delta("signature_delta", signature="unsigned")
            yield {"type": "content_block_stop", "index": len(self._blocks) - 1}

    def whole(self) -> Json:
        usage = self.usage
        counts = {"input_tokens": usage.prompt_tokens - usage.cached_tokens, "output_tokens": usage.new_tokens}
        cached = {"cache_read_input_tokens": usage.cached_tokens, "cache_creation_input_tokens": 0}
        return {**self._message, "usage": counts | cached | usage.losses}

    @staticmethod
    def error(refusal: Refusal) -> Json:
        kind = _ERRORS.get(refusal.status, "invalid_request_error")
        return {
            "type": "error",
            "error": {"type": kind, "message": str(refusal), "details": {"error_code": refusal.code}},
        }
