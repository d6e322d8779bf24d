"""Checking a request against the model, and making all that its calls of `generate` need."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from llguidance import LLTokenizer
from transformers import PreTrainedModel

from ..compat.options import end_token_ids
from ..compression.options import MAX_CHARACTERS, Options
from ..control_tokens import control_tokens
from ..detokenizer import Detokenizer
from ..grammars import Grammar, token_table
from ..models.families import max_positions
from .answers import AnswerReader
from .calls import PROBE_CALLS
from .constraints import GrammarWriter, needs_grammar
from .media import MediaSources, media_parts
from .request import Chat, Refusal, Request
from .template import ChatTemplate, tool_specifications

_SAMPLING = ("temperature", "top_p", "top_k", "min_p")
_LEAST_TEMPERATURE = 1e-5  # a lower one could overflow the logits, and is as good as 0
_ASSUMED_WINDOW = 1 << 17  # of a model that names none
_ROOM_UNASKED = 1024  # new tokens for which a prompt is cut, if its request names no limit
_CHARACTERS_PER_TOKEN = 32  # ordinary text has about four
_PROCESSOR_PARTS = {"image": "image_processor", "video": "video_processor", "audio": "feature_extractor"}


@dataclass
class Prompt:
    token_ids: list[int]
    new_reader: Callable[[], AnswerReader]
    grammar: Grammar | None = None
    banned: list[int] = field(default_factory=list)
    process: Callable[[], Any] | None = None
    """Makes the inputs of a prompt with media, which are large. `token_ids` are then those of its text alone."""


class Prompter:
    """`processor` is the tokenizer, unless the model takes media. With `compression`, prompts may be longer."""

    def __init__(
        self, model: PreTrainedModel, processor: Any, media: MediaSources, compression: Options | None
    ) -> None:
        self.tokenizer = tokenizer = getattr(processor, "tokenizer", processor)
        self._processor, self._media, self._compression = processor, media, compression
        self._config, self._vocab_size = model.generation_config, model.config.get_text_config().vocab_size
        self.window = max_positions(model) or _ASSUMED_WINDOW
        by_window = max(_CHARACTERS_PER_TOKEN * self.window, MAX_CHARACTERS // 4)
        self.max_characters = MAX_CHARACTERS if compression else by_window
        """A text far beyond the context window is not even tokenized."""
        self._controls = control_tokens(tokenizer)
        self._template = ChatTemplate(processor) if processor.chat_template else None
        self._ends = end_token_ids(self._config) or end_token_ids(tokenizer)
        self._special = {
            token: added.content for token, added in tokenizer.added_tokens_decoder.items() if added.special
        }

    @property
    def takes_media(self) -> bool:
        return self._processor is not self.tokenizer

    def table(self, ends: list[int] | None = None) -> LLTokenizer:
        return token_table(self.tokenizer, self._vocab_size, tuple(ends or self._ends))

    def prepare(self, request: Request) -> list[Prompt]:
        """This also completes the request's options."""
        self._complete_options(request)
        prompts = [
            self._of_chat(given, request) if isinstance(given, Chat) else self._of_text(given, request)
            for given in request.prompts
        ]
        for prompt in prompts:
            self.new_tokens(prompt, len(prompt.token_ids), request.max_tokens)
        return prompts

    def count(self, chat: Chat) -> int:
        prompt = self._of_chat(chat, Request([chat], {"eos_token_id": self._ends}))
        return prompt.process()["input_ids"].shape[1] if prompt.process else len(prompt.token_ids)

    def new_tokens(self, prompt: Prompt, n_prompt: int, wanted: int | None) -> int:
        """The longest answer. Past its context window a model writes nonsense, or fails."""
        room, compression = self.window - n_prompt, None if prompt.process else self._compression
        if compression and compression.max_prompt_tokens:
            room = max(room, self.window - compression.max_prompt_tokens)
        elif compression:  # the prompt will be cut to leave the answer its room
            room = max(room, min(wanted or _ROOM_UNASKED, self.window // 2))
        if room <= 0:
            # Clients shorten their history when they see these words, or the code.
            message = f"prompt is too long: {n_prompt} tokens > {self.window - 1} maximum"
            message += f". This model's maximum context length is {self.window} tokens, with the answer"
            raise Refusal(message, code="context_length_exceeded")
        return room if wanted is None else min(wanted, room)

    def _complete_options(self, request: Request) -> None:
        options, config = request.options, self._config
        ends = options.get("eos_token_id", self._ends)
        options["eos_token_id"] = ends = [ends] if isinstance(ends, int) else ends
        self._check_tokens("logit_bias", request.logit_bias)
        named = [options[name] for name in ("bos_token_id", "pad_token_id") if name in options]
        self._check_tokens("generation_config", [*named, *([] if ends is self._ends else ends)])
        temperature = options.get("temperature")
        is_asked = temperature or options.get("top_p", 1) < 1 or options.get("top_k", 0) > 0 or options.get("min_p")
        is_greedy = temperature is not None and temperature < _LEAST_TEMPERATURE
        options["do_sample"] = not is_greedy and bool(options.get("do_sample", is_asked or config.do_sample))
        if options["do_sample"]:  # transformers would keep only the best 50 tokens
            options["top_k"] = max(0, options.get("top_k", config.top_k or 0))
        for name in () if options["do_sample"] else _SAMPLING:
            options.pop(name, None)
        if options.get("num_beams", config.num_beams or 1) > 1 and request.top_logprobs is not None:
            raise Refusal("beam search gives none", "logprobs")
        if request.echo and request.top_logprobs is not None and self._compression:
            raise Refusal("a server that compresses cannot score a prompt", "echo")

    def _check_tokens(self, param: str, tokens: Any) -> None:
        if not all(0 <= token < self._vocab_size for token in tokens):
            raise Refusal(f"the model's tokens go from 0 to {self._vocab_size - 1}", param)

    def _reader(self, request: Request, continues: bool, markup: str = "", **options: Any) -> AnswerReader:
        """Special tokens have no text, unless they are part of the `markup` that the reader looks for."""
        hidden = {token for token, text in self._special.items() if text not in markup}
        detokenizer = Detokenizer(self.tokenizer.backend_tokenizer, continues=continues)
        return AnswerReader(detokenizer, hidden | {*request.options["eos_token_id"]}, request.stops, **options)

    def _of_text(self, given: str | list[int], request: Request) -> Prompt:
        """Here the client writes the markup itself, so control tokens count as such."""
        token_ids = self.tokenizer.encode(given, verbose=False) if isinstance(given, str) else given
        self._check_tokens("prompt", token_ids or [-1])
        return Prompt(token_ids, partial(self._reader, request, True))

    def _of_chat(self, chat: Chat, request: Request) -> Prompt:
        if (template := self._template) is None:
            raise Refusal("the model has no chat template, so use /v1/completions", "messages")
        self._check_chat(chat)
        self._media.load(media := media_parts(chat))
        text, begun, tags, calls = template.write(chat), template.begun_answer(chat), template.tags, template.calls
        if media and len(text) > self.max_characters:
            raise Refusal(
                f"they may have {self.max_characters:,} characters beside their media", "messages", status=413
            )
        if begun:
            reasoning = "open" if begun.rfind(tags.opening) > begun.rfind(tags.closing) else "over"
        elif text.rstrip().endswith(tags.opening.rstrip()):
            reasoning = "open"
        else:
            has_thought = text.rstrip().endswith(tags.closing) and not tags.answer
            reasoning = "possible" if template.reasons and not has_thought else "over"
        options: dict[str, Any] = {"is_reasoning": reasoning == "open"}
        options |= {"tags": None if begun and reasoning == "over" else tags}
        markup = tags.opening + tags.closing + tags.answer
        if chat.callable_tools:
            options |= {"calls": calls, "tools": tool_specifications(chat)}
            markup += calls.write(PROBE_CALLS) + calls.example
        prompt = Prompt(self._controls.encode(text), partial(self._reader, request, bool(begun), markup, **options))
        prompt.process = partial(template.process, chat) if media else None
        if needs_grammar(chat, calls):
            if begun and (chat.schema is not None or chat.must_call):
                raise Refusal("a begun answer cannot be made to follow a schema or to call a tool", "messages")
            if chat.schema is not None and chat.callable_tools and not chat.must_call and calls.marker[0] == "{":
                raise Refusal("this model's calls look like any JSON, so leave out the tools", "response_format")
            writer = GrammarWriter(self.table(request.options["eos_token_id"]), self.tokenizer)
            prompt.grammar = writer.grammar(chat, calls, tags, reasoning)
        elif chat.tools and not chat.callable_tools and calls.marker in self.tokenizer.added_tokens_encoder:
            prompt.banned = [self.tokenizer.added_tokens_encoder[calls.marker]]
        return prompt

    def _check_chat(self, chat: Chat) -> None:
        if unknown := set(chat.allowed_tools or ()) - {tool.name for tool in chat.tools}:
            raise Refusal(f"there is no tool named {min(unknown)!r:.80}", "tool_choice")
        if chat.must_call and not chat.callable_tools:
            raise Refusal("there are no tools to call", "tool_choice")
        for part in media_parts(chat):
            if getattr(self._processor, _PROCESSOR_PARTS[part["type"]], None) is None:
                raise Refusal(f"this model takes no {part['type']}", "messages")
