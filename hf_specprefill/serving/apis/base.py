"""What the APIs have in common: checked fields, and a reply that is built from the events of its answers."""

from __future__ import annotations

import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from ...compression.memory import Memory
from ..request import End, Event, Part, Refusal, Request

Json = dict[str, Any]
Chunk = Json | str
F = TypeVar("F", bound="Fields")

Count = Annotated[int, Field(ge=1, lt=2**31)]
Share = Annotated[float, Field(ge=0, le=1)]
Temperature = Annotated[float, Field(ge=0, le=100)]
Stops = Annotated[
    list[Annotated[str, Field(min_length=1, max_length=1000)]],
    Field(max_length=64),
    BeforeValidator(lambda given: [given] if isinstance(given, str) else given),
]
AsParts = BeforeValidator(lambda given: [text_part(given)] if isinstance(given, str) else given)


class Fields(BaseModel):
    """A JSON object of a request. A null is the same as a missing field."""

    model_config = ConfigDict(strict=True, hide_input_in_errors=True)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        return {name: value for name, value in given.items() if value is not None} if isinstance(given, dict) else given

    @classmethod
    def read(cls: type[F], given: Any, *place: str | int) -> F:
        """A `Refusal` names the first field that is wrong."""
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            first = error.errors()[0]
            reason = "this server does not support it" if first["type"] == "extra_forbidden" else first["msg"]
            path = ".".join(str(step) for step in (*place, *first["loc"]))
            raise Refusal(reason.removeprefix("Value error, "), path[:200]) from None


def text_part(text: str) -> Part:
    return {"type": "text", "text": text}


def new_id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex[:24]


@dataclass
class Usage:
    prompt_tokens: int = 0
    cached_tokens: int = 0
    new_tokens: int = 0
    reasoning_tokens: int = 0
    cut_tokens: int = 0
    """The prompt tokens that compression has dropped."""
    kv_format: str | None = None

    @property
    def losses(self) -> Json:
        """Our own fields, which appear only where something lossy was done."""
        left = {"compressed_prompt_tokens": self.prompt_tokens - self.cut_tokens} if self.cut_tokens else {}
        return left | ({"kv_format": self.kv_format} if self.kv_format else {})


class Reply:
    """One request and its reply. Every chunk is made, streamed or not, and `whole` then gives their sum.

    `stored` holds what its client may refer to later.
    """

    has_named_events: ClassVar[bool] = False
    ping: ClassVar[Json | None] = None
    """What a silent stream sends in place of a comment."""
    takes_any_model: ClassVar[bool] = False

    request: Request
    is_streamed: bool

    def __init__(self, body: Json, model: str, stored: Memory) -> None:
        self.model, self.stored, self.created, self.usage = model, stored, int(time.time()), Usage()
        self.read(body)

    def read(self, body: Json) -> None:
        """Set `request` and `is_streamed`."""
        raise NotImplementedError

    def count(self, index: int, end: End) -> None:
        """A prompt counts once, however many answers it gets."""
        usage, stats = self.usage, end.stats
        usage.new_tokens += end.n_tokens
        usage.reasoning_tokens += end.n_reasoning
        if index % self.request.n == 0:
            usage.cached_tokens += stats.reused_tokens
            usage.kv_format = stats.kv_format
            if stats.compression is not None:
                usage.cut_tokens += stats.prompt_tokens - stats.reused_tokens - stats.prefilled_tokens

    def opening(self) -> Iterator[Chunk]:
        return iter(())

    def chunks(self, index: int, event: Event) -> Iterator[Chunk]:
        raise NotImplementedError

    def closing(self) -> Iterator[Chunk]:
        return iter(())

    def whole(self) -> Json:
        raise NotImplementedError

    def failure(self, refusal: Refusal) -> Iterator[Chunk]:
        """The end of a stream that has begun."""
        yield self.error(refusal)

    @staticmethod
    def error(refusal: Refusal) -> Json:
        kinds = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 502: "server_error"}
        kind = kinds.get(refusal.status, "invalid_request_error")
        return {"error": {"message": str(refusal), "type": kind, "param": refusal.param, "code": refusal.code}}
