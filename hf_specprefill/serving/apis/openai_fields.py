"""The fields that OpenAI's three APIs share, with the extras that clients of vLLM and transformers send."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from openai.types.shared import FunctionDefinition
from pydantic import ConfigDict, Field
from pydantic import Json as JsonText
from pydantic_core import from_json

from ..request import Chat, Logprob, Part, Refusal, Request
from .base import Count, Fields, Json, Share, Stops, Temperature, text_part

Penalty = Annotated[float, Field(ge=-2, le=2)]
TopLogprobs = Annotated[int, Field(ge=0, le=20)]
_CountOrZero = Annotated[int, Field(ge=0, lt=2**31)]


class _Sampling(Fields):
    model_config = ConfigDict(extra="forbid")

    temperature: Temperature | None = None
    top_p: Share | None = None
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] | None = None
    min_p: Share | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None


class _GenerationConfig(_Sampling):
    """These become arguments of `generate`, so a client may name no others, such as `custom_generate`."""

    do_sample: bool | None = None
    no_repeat_ngram_size: Annotated[int, Field(ge=0, le=100)] | None = None
    max_new_tokens: Count | None = None
    min_new_tokens: _CountOrZero | None = None
    num_beams: Annotated[int, Field(ge=1, le=16)] | None = None  # each takes as much memory as a request
    eos_token_id: int | Annotated[list[int], Field(min_length=1, max_length=64)] | None = None
    bos_token_id: int | None = None
    pad_token_id: int | None = None
    transformers_version: str | None = Field(None, exclude=True)  # `transformers chat` sends it


class _StreamOptions(Fields):
    include_usage: bool = False


class OpenAIFields(_Sampling):
    model: str | None = None
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    stop: Stops = Field([])
    frequency_penalty: Penalty = 0.0
    presence_penalty: Penalty = 0.0
    logit_bias: dict[Annotated[int, Field(strict=False)], Annotated[float, Field(ge=-100, le=100)]] = Field({})
    generation_config: JsonText[_GenerationConfig] | None = None
    # These say nothing about the answer.
    metadata: Json | None = None
    user: str | None = None
    safety_identifier: str | None = None
    service_tier: str | None = None
    prompt_cache_key: str | None = None
    prompt_cache_options: Json | None = None
    prompt_cache_retention: str | None = None

    def request(self, prompts: Any, max_tokens: int | None, **others: Any) -> Request:
        options = self.generation_config.model_dump(exclude_none=True) if self.generation_config else {}
        options |= self.model_dump(include=set(_Sampling.model_fields), exclude_none=True)
        configured = options.pop("max_new_tokens", None)
        shared = self.model_dump(include={"seed", "logit_bias", "frequency_penalty", "presence_penalty"})
        max_tokens = configured if max_tokens is None else max_tokens
        return Request(prompts, options, max_tokens, stops=self.stop, **shared, **others)


class _Url(Fields):
    url: str


class _Audio(Fields):
    data: str
    format: str = "wav"


class ContentPart(Fields):
    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: _Url | str | None = None
    audio_url: _Url | None = None
    video_url: _Url | None = None
    input_audio: _Audio | str | None = None

    def part(self, place: str) -> Part:
        kind = self.type.removeprefix("input_").removeprefix("output_").removesuffix("_url")
        if kind in ("text", "refusal", "reasoning_text", "summary_text"):
            if (text := self.refusal if kind == "refusal" else self.text) is None:
                raise Refusal("a part has no text", place)
            return text_part(text)
        sources = {"image": self.image_url, "audio": self.input_audio or self.audio_url, "video": self.video_url}
        if (source := sources.get(kind)) is None:
            raise Refusal(f"a part of the type {self.type[:40]!r} cannot be read", place)
        if isinstance(source, _Audio):
            source = f"data:audio/{source.format};base64,{source.data}"
        return {"type": kind, "url": source if isinstance(source, str) else source.url}


class Function(Fields):
    name: Annotated[str, Field(pattern=r"^[\w.:-]{1,128}$")]
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None

    def definition(self) -> FunctionDefinition:
        return FunctionDefinition(**self.model_dump(include=set(Function.model_fields)))


class Format(Fields):
    type: Literal["text", "json_object", "json_schema"]
    description: str | None = None
    json_schema: Json | None = None  # in a chat, it holds the schema
    schema_: Json | None = Field(None, alias="schema")

    def required_schema(self, place: str) -> Json | None:
        schema = (self.json_schema or {}).get("schema", self.schema_)
        if self.type == "json_schema" and not isinstance(schema, dict):
            raise Refusal("there is no schema", place)
        schema = {"type": "object"} if schema is None else schema
        note = (self.json_schema or {}).get("description", self.description)
        if note and isinstance(schema, dict):
            schema = schema | {
                "description": " ".join(dict.fromkeys(map(str, [note, schema.get("description", note)])))
            }
        return None if self.type == "text" else schema


PLAIN_TEXT = Format(type="text")


def read_tools(chat: Chat, tools: list[Json], choice: str | Json) -> None:
    """A chat nests a function's fields under "function", and the Responses API does not."""

    def function(given: Any, *place: str | int) -> Function:
        if not isinstance(given, dict) or given.get("type") != "function":
            raise Refusal("only tools of the type function are supported", ".".join(map(str, place)))
        return Function.read(given.get("function", given), *place)

    chat.tools = [function(tool, "tools", index).definition() for index, tool in enumerate(tools)]
    mode: Any = choice
    listed: Any
    if isinstance(choice, dict):
        mode, listed = "required", [choice]
        if choice.get("type") == "allowed_tools" and isinstance(allowed := choice.get("allowed_tools", choice), dict):
            mode, listed = allowed.get("mode"), allowed.get("tools")
        if not isinstance(listed, list):
            raise Refusal("it has no list of tools", "tool_choice")
        chat.allowed_tools = [function(tool, "tool_choice").name for tool in listed]
    if mode not in ("auto", "none", "required"):
        raise Refusal("it must be auto, none, required or a function", "tool_choice")
    chat.must_call, chat.allowed_tools = mode == "required", [] if mode == "none" else chat.allowed_tools


def read_arguments(text: str | Json, place: str) -> Json:
    """An earlier call's arguments, as the object that chat templates expect."""
    try:
        arguments = from_json(text.strip() or "{}", allow_inf_nan=False) if isinstance(text, str) else text
    except ValueError as error:
        raise Refusal(f"the arguments of a call are not JSON: {error}", place) from None
    if not isinstance(arguments, dict):
        raise Refusal("the arguments of a call must be a JSON object", place)
    return arguments


def token_text(token: bytes) -> str:
    """A part of a character is written out as its bytes."""
    try:
        return token.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token)


def logprob_entry(logprob: Logprob) -> Json:
    def entry(token: bytes, value: float | None) -> Json:
        return {"token": token_text(token), "bytes": [*token], "logprob": value}

    return {**entry(logprob.token, logprob.value), "top_logprobs": [entry(*one) for one in logprob.top]}
