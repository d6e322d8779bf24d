"""Checks of a request's fields. transformers' handlers check only their names, and fail with a 500 on a bad value."""

from __future__ import annotations

import json
from typing import Annotated, Any

from fastapi import HTTPException
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, Json, ValidationError, ValidationInfo

from ..checks import check_unicode


def _in_vocabulary(token: int, info: ValidationInfo) -> int:
    assert info.context is not None
    if not 0 <= token < info.context["vocab_size"]:
        raise ValueError(f"the model's tokens go from 0 to {info.context['vocab_size'] - 1}")
    return token


def _without_overflow(temperature: float) -> float:
    if 0 < temperature < 1e-20:
        raise ValueError("it is too small to divide by; use 0")
    return temperature


def _without_template(options: dict[str, Any]) -> dict[str, Any]:
    if "chat_template" in options:
        raise ValueError("a request cannot replace the chat template")
    return options


_Count = Annotated[int, Field(ge=1, lt=2**31)]
_CountOrZero = Annotated[int, Field(ge=0, lt=2**31)]
_Share = Annotated[float, Field(ge=0, le=1)]
_Temperature = Annotated[float, Field(ge=0, le=100), AfterValidator(_without_overflow)]
_Token = Annotated[int, AfterValidator(_in_vocabulary)]
_Stop = Annotated[str, Field(min_length=1, max_length=1000)]


class _Message(BaseModel):
    role: str
    content: str | list[dict[str, Any]] | None = None
    tool_calls: list[dict[str, Any]] | None = None


class _GenerationConfig(BaseModel):
    """These become arguments of `generate`, so a client may name no others, such as `custom_generate`."""

    model_config = ConfigDict(extra="forbid", strict=True)

    do_sample: bool | None = None
    temperature: _Temperature | None = None
    top_k: _CountOrZero | None = None
    top_p: _Share | None = None
    min_p: _Share | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    no_repeat_ngram_size: _CountOrZero | None = None
    max_new_tokens: _Count | None = None
    min_new_tokens: _CountOrZero | None = None
    num_beams: Annotated[int, Field(ge=1, le=16)] | None = None  # each takes as much memory as a request
    eos_token_id: _Token | Annotated[list[_Token], Field(min_length=1)] | None = None
    bos_token_id: _Token | None = None
    pad_token_id: _Token | None = None
    transformers_version: str | None = None  # `transformers chat` sends it


class _Request(BaseModel):
    """The fields that the three text endpoints share, or that mean the same wherever they appear."""

    model: str | None = None
    stream: Annotated[bool, Field(strict=True)] | None = None
    stream_options: dict[str, Any] | None = None
    temperature: _Temperature | None = None
    top_p: _Share | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    max_tokens: _Count | None = None
    max_completion_tokens: _Count | None = None
    max_output_tokens: _Count | None = None
    frequency_penalty: Annotated[float, Field(ge=-0.99, le=2)] | None = None
    logit_bias: dict[_Token, Annotated[float, Field(ge=-100, le=100)]] | None = None
    stop: _Stop | Annotated[list[_Stop], Field(max_length=64)] | None = None
    tools: list[dict[str, Any]] | None = None
    chat_template_kwargs: Annotated[dict[str, Any], AfterValidator(_without_template)] | None = None
    generation_config: Json[_GenerationConfig] | None = None


class ChatRequest(_Request):
    messages: Annotated[list[_Message], Field(min_length=1)]


class CompletionRequest(_Request):
    prompt: Annotated[str, Field(min_length=1)]
    suffix: str | None = None


class ResponseRequest(_Request):
    input: Annotated[str, Field(min_length=1)] | Annotated[list[dict[str, Any]], Field(min_length=1)]


def checked(kind: type[_Request], body: dict[str, Any], vocab_size: int, max_characters: float) -> dict[str, Any]:
    """The body as transformers' handlers can use it. A `ValueError` names a field that is wrong, and becomes a 400."""
    if len(text := json.dumps(body, ensure_ascii=False)) > max_characters:
        raise HTTPException(413, f"the request has {len(text):,} characters, and the limit is {max_characters:,}")
    check_unicode("the request", text)
    try:
        request = kind.model_validate(body, context={"vocab_size": vocab_size})
    except ValidationError as error:
        first = error.errors()[0]
        # The path also names the member of a union that was tried, such as "list[str]".
        path = [str(step) for step in first["loc"] if not any(mark in str(step) for mark in "[-") and step != "str"]
        raise ValueError(f"{'.'.join(path)}: {first['msg'].removeprefix('Value error, ')}") from None
    # transformers takes penalties and biases only as floats, and fails on an empty list or mapping.
    biases = {str(token): bias for token, bias in (request.logit_bias or {}).items()}
    config = request.generation_config and request.generation_config.model_dump_json(exclude_none=True)
    tidied = {"logit_bias": biases or None, "stop": request.stop or None, "generation_config": config}
    return {name: tidied.get(name, value) for name, value in body.items()}
