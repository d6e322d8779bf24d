"""OpenAI's `/v1/completions`."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import Field

from ..request import Call, Refusal, Text
from .base import Json
from .choices import MAX_CHOICES, ChoicesFields, ChoicesReply
from .openai_fields import TopLogprobs, token_text


class _CompletionFields(ChoicesFields):
    prompt: Any
    max_tokens: Annotated[int, Field(ge=0, lt=2**31)] | None = None
    logprobs: TopLogprobs | None = None
    echo: bool = False
    best_of: int | None = None
    suffix: Literal[""] = ""


def _is_prompt(given: Any) -> bool:
    return bool(given) and (type(given) is str or (type(given) is list and all(type(one) is int for one in given)))


class Completion(ChoicesReply):
    id_prefix, whole_object, chunk_object = "cmpl-", "text_completion", "text_completion"

    def read(self, body: Json) -> None:
        fields = _CompletionFields.read(body)
        prompts = [fields.prompt] if _is_prompt(fields.prompt) else fields.prompt
        if not (isinstance(prompts, list) and prompts and all(map(_is_prompt, prompts))):
            raise Refusal("it must be a text or token ids, or a list of those, and none may be empty", "prompt")
        if len(prompts) * fields.n > MAX_CHOICES:
            raise Refusal(f"a request may ask for at most {MAX_CHOICES} answers", "prompt")
        if fields.best_of not in (None, 1, fields.n):
            raise Refusal("it must equal n", "best_of")
        others = {"n": fields.n, "top_logprobs": fields.logprobs, "echo": fields.echo}
        self.request = fields.request(prompts, fields.max_tokens, **others)
        starts = [len(prompt) if isinstance(prompt, str) and not fields.echo else 0 for prompt in prompts]
        self._starts = [start for start in starts for _ in range(fields.n)]
        self._offsets = [*self._starts]  # where each streamed choice's next token starts in prompt and answer
        self.begin(fields)

    def delta(self, index: int, event: Text | Call | None) -> Json:
        choice, self._offsets[index] = self._sum([event], self._offsets[index])
        return choice

    def choice(self, index: int, events: list[Text | Call]) -> Json:
        return self._sum(events, self._starts[index])[0]

    def _sum(self, events: list[Any], offset: int) -> tuple[Json, int]:
        texts = [event for event in events if isinstance(event, Text)]
        choice: Json = {"text": "".join(text.text for text in texts)}
        if self.request.top_logprobs is not None:
            columns = choice["logprobs"] = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
            for token, value, others in (logprob for text in texts for logprob in text.logprobs):
                top = None if value is None else {token_text(one): x for one, x in [*others, (token, value)]}
                for column, entry in zip(columns.values(), (token_text(token), value, top, offset), strict=True):
                    column.append(entry)
                offset += sum(byte & 0xC0 != 0x80 for byte in token)  # the characters that start in it
        return choice, offset
