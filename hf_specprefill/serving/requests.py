"""Checks of a request's fields. transformers' handlers check only their names, and fail with a 500 on a bad value."""

from __future__ import annotations

import json
from typing import Annotated, Any

from fastapi import HTTPException
from pydantic import BaseModel, Field, ValidationError
from transformers import GenerationConfig

from ..checks import check_unicode

_Count = Annotated[int, Field(ge=1)]
_Stop = Annotated[str, Field(min_length=1, max_length=1000)]
_Finite = Annotated[float, Field(allow_inf_nan=False)]
_GENERATION_OPTIONS = frozenset(GenerationConfig().to_dict())


class _Message(BaseModel):
    role: str
    content: str | list[dict[str, Any]] | None = None
    tool_calls: list[dict[str, Any]] | None = None


class _GenerationOptions(BaseModel):
    max_new_tokens: Annotated[int, Field(ge=1, strict=True)] | None = None
    # Each of these multiplies the memory that a request takes.
    num_beams: Annotated[int, Field(ge=1, le=16)] | None = None
    num_return_sequences: Annotated[int, Field(ge=1, le=1)] | None = None


class _Request(BaseModel):
    """The fields that the three text endpoints share, or that mean the same wherever they appear."""

    model: str | None = None
    stream: Annotated[bool, Field(strict=True)] | None = None
    stream_options: dict[str, Any] | None = None
    temperature: Annotated[_Finite, Field(ge=0)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    max_tokens: _Count | None = None
    max_completion_tokens: _Count | None = None
    max_output_tokens: _Count | None = None
    frequency_penalty: Annotated[_Finite, Field(gt=-1)] | None = None
    logit_bias: dict[Annotated[int, Field(ge=0)], _Finite] | None = None
    stop: _Stop | Annotated[list[_Stop], Field(max_length=64)] | None = None
    tools: list[dict[str, Any]] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    generation_config: str | None = None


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
        request = kind.model_validate(body)
        options = _generation_options(request.generation_config)
        _GenerationOptions.model_validate(options)
    except ValidationError as error:
        first = error.errors()[0]
        # The path also names the member of a union that was tried, such as "list[str]".
        path = [str(step) for step in first["loc"] if not any(mark in str(step) for mark in "[-") and step != "str"]
        raise ValueError(f"{'.'.join(path)}: {first['msg']}") from None
    if any(token >= vocab_size for token in request.logit_bias or ()):
        raise ValueError(f"logit_bias: the model's tokens go up to {vocab_size - 1}")
    # transformers takes a bias only as a float, and fails on an empty list or mapping.
    biases = {str(token): bias for token, bias in (request.logit_bias or {}).items()}
    tidied = {"logit_bias": biases or None, "stop": request.stop or None}
    return {name: tidied.get(name, value) for name, value in body.items()}


def _generation_options(text: str | None) -> dict[str, Any]:
    """These become arguments of `generate`, so a client may name no others, such as `custom_generate`."""
    try:
        options = {} if text is None else json.loads(text)
    except (ValueError, RecursionError):
        options = None
    if not isinstance(options, dict):
        raise ValueError("generation_config: it should be a string that holds a JSON object")
    if unknown := sorted(options.keys() - _GENERATION_OPTIONS):
        raise ValueError(f"generation_config: {unknown[0]} is not a field of GenerationConfig")
    return options
