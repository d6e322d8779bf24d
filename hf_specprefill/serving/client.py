"""The HTTP side's handle on the model's process."""

from __future__ import annotations

import copy
import math
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

from transformers.cli.serving.model_manager import EngineClient
from transformers.cli.serving.utils import GenerationState, get_response_template, prompt_length

from ..compression.options import MAX_CHARACTERS
from .model_process import Finished, Loader
from .tool_calls import parse_what_is_whole, tagged_call_template

_CHARACTERS_PER_TOKEN = 32  # ordinary text has about four


@dataclass
class Exchange:
    """What we know of one request and its answer."""

    has_tools: bool = False
    reused_tokens: int = 0


EXCHANGE: ContextVar[Exchange | None] = ContextVar("exchange", default=None)
"""The request that this task is handling. The task that waits for a streamed answer inherits it."""


def tokenizer_in(processor: Any) -> Any:
    return getattr(processor, "tokenizer", processor)


class Client(EngineClient):
    def __init__(self, model_id: str, loader: Loader, state: GenerationState, *, compresses: bool) -> None:
        super().__init__(model_id, loader, state)
        self.compresses, self.context_window = compresses, state.context_length(self.model_config)
        if get_response_template(self.processor, self.model_config) is None and (
            template := tagged_call_template(tokenizer_in(self.processor), self.generation_config)
        ):
            self._tool_processor = copy.deepcopy(self.processor)
            tokenizer_in(self._tool_processor).response_template = template
        for tokenizer in map(tokenizer_in, (self._processor, self._tool_processor)):
            tokenizer.parse_response = partial(parse_what_is_whole, tokenizer)

    @property
    def max_characters(self) -> float:
        """The limit on a request, so that a text far beyond the context window is not even tokenized."""
        if tokenizer_in(self._processor) is not self._processor:  # the request may hold images or audio
            return math.inf
        if self.compresses or self.context_window is None:
            return MAX_CHARACTERS
        return max(_CHARACTERS_PER_TOKEN * self.context_window, MAX_CHARACTERS // 4)

    @property
    def processor(self) -> Any:
        """Our response template parses only the answers to requests with tools. In any other, a tag is just text."""
        exchange = EXCHANGE.get()
        return self._tool_processor if exchange is not None and exchange.has_tools else self._processor

    @processor.setter
    def processor(self, processor: Any) -> None:
        self._processor = self._tool_processor = processor

    async def _send_request(self, method: str, args: tuple[Any, ...], streamer: Any = None) -> Any:
        if method == "generate":
            self._stop_at_the_window(*args)
        finished: Finished = await super()._send_request(method, args, streamer)
        if (exchange := EXCHANGE.get()) is not None:
            exchange.reused_tokens = finished.reused_tokens
        return finished.result

    def _stop_at_the_window(self, inputs: dict[str, Any], options: dict[str, Any]) -> None:
        """Past its context window a model writes nonsense, or fails. The handler then reports the reason "length"."""
        if self.context_window is None:
            return
        room = self.context_window - prompt_length(inputs)
        if self.compresses:  # the prompt will be cut to leave the answer its room
            room = max(room, self.context_window // 2)
        options["max_new_tokens"] = min(options["max_new_tokens"] or room, room)
