"""The replies of OpenAI's chats and completions, which both hold a list of choices."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Annotated, ClassVar

from pydantic import Field

from ..request import Call, End, Event, Progress, Text
from .base import Chunk, Json, Reply, new_id
from .openai_fields import OpenAIFields

MAX_CHOICES = 128


class ChoicesFields(OpenAIFields):
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    return_progress: bool = False  # as in llama.cpp


class ChoicesReply(Reply):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def begin(self, fields: ChoicesFields) -> None:
        self.is_streamed, self._fields, self._id = fields.stream, fields, new_id(self.id_prefix)
        self._n_open = self.request.n * len(self.request.prompts)
        self._events: list[list[Text | Call]] = [[] for _ in range(self._n_open)]
        self._reasons: dict[int, str] = {}

    def delta(self, index: int, event: Text | Call | None) -> Json:
        """What a streamed choice holds, besides its index and finish reason."""
        raise NotImplementedError

    def choice(self, index: int, events: list[Text | Call]) -> Json:
        """The same for a whole choice."""
        raise NotImplementedError

    def chunk(self, index: int, delta: Json, **others: object) -> Json:
        choice = {"index": index, "logprobs": None, "finish_reason": self._reasons.get(index), **delta}
        return self._envelope(self.chunk_object, choices=[choice], **others)

    def chunks(self, index: int, event: Event) -> Iterator[Chunk]:
        if isinstance(event, End):
            self._reasons[index] = event.reason
            has_usage = len(self._reasons) == self._n_open and not self._fields.stream_options.include_usage
            yield self.chunk(index, self.delta(index, None), usage=self._usage() if has_usage else None)
        elif not isinstance(event, Progress):
            yield self.chunk(index, self.delta(index, event))
            self._events[index].append(event)
        elif self._fields.return_progress:
            counts = {"total": event.n_tokens, "cache": event.n_reused, "processed": event.n_read}
            progress = {**counts, "time_ms": round(1000 * event.seconds)}
            yield self.chunk(index, self.delta(index, None), prompt_progress=progress)

    def closing(self) -> Iterator[Chunk]:
        if self._fields.stream_options.include_usage:
            yield self._envelope(self.chunk_object, choices=[], usage=self._usage())
        yield "[DONE]"

    def whole(self) -> Json:
        choices = [
            {"index": index, "logprobs": None, "finish_reason": self._reasons[index], **self.choice(index, events)}
            for index, events in enumerate(self._events)
        ]
        return self._envelope(self.whole_object, choices=choices, usage=self._usage())

    def _envelope(self, kind: str, **others: object) -> Json:
        return {"id": self._id, "object": kind, "created": self.created, "model": self.model, **others}

    def _usage(self) -> Json:
        usage = self.usage
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.new_tokens,
            "total_tokens": usage.prompt_tokens + usage.new_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            **usage.losses,
        }
