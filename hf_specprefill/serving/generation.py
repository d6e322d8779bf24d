"""One answer as a call of `generate`. Each runs in a thread of its own, and the scheduler lets them share passes."""

from __future__ import annotations

import math
import secrets
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import groupby
from time import perf_counter
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..compression import Compressor
from ..compression.memory import Memory
from ..drafters import Drafter
from ..engine.cache.prefixes import PrefixCache
from ..integration.api import last_stats
from ..integration.arguments import Controls
from .prompts import Prompt, Prompter
from .request import Call, End, Event, Logprob, Progress, Refusal, Request, Text
from .scores import Biases, Logprobs, Penalties

_STOCK_LOCK = threading.Lock()
_SENDING_SECONDS = 0.08  # the least time between two pieces of an answer


@dataclass
class Tenant:
    """All that is remembered of the requests of one API key."""

    drafter: Drafter | None
    prefixes: PrefixCache | None
    compressor: Compressor | None
    stored: Memory = field(default_factory=lambda: Memory(0))
    is_private: bool = False


class _Stopped(Exception):
    pass


@dataclass
class Generation:
    """`emit` takes each event. `check` raises when the client has left. To `generate`, this is the streamer."""

    model: PreTrainedModel
    prompter: Prompter
    tenant: Tenant
    request: Request
    prompt: Prompt
    index: int
    emit: Callable[[Event], None]
    check: Callable[[], None]

    def run(self) -> None:
        request, self._start = self.request, perf_counter()
        self._reader, self._last, self._has_seen_prompt = self.prompt.new_reader(), -1, False
        self._unsent: list[Text | Call] = []
        self._next_sending = 0.0
        self._logprobs = None if request.top_logprobs is None else Logprobs(request.top_logprobs, self._spell)
        self._echoed = [Logprob(self._spell(self.prompt.token_ids[0]), None, [])] if self._scores_prompt else []
        self._seed = secrets.randbits(63) if request.seed is None else (request.seed + self.index % request.n) % 2**64
        try:
            with suppress(_Stopped):
                self._generate()
        finally:
            if self.tenant.is_private and self.tenant.compressor:
                self.tenant.compressor.reset()
        reader, stats = self._reader, last_stats(self.model)
        assert stats is not None
        self._unsent += reader.finish()
        self._send()
        has_ended = reader.stop is not None or self._last in request.options["eos_token_id"]
        reason: Any = "length" if not has_ended else "tool_calls" if reader.n_calls else "stop"
        stats.prompt_tokens = self._n_prompt
        self.emit(End(reason, reader.stop, stats, reader.n_tokens, reader.n_reasoning))

    @property
    def _scores_prompt(self) -> bool:
        return self.request.echo and self.request.top_logprobs is not None

    def _spell(self, token: int) -> bytes:
        return self.prompter.table().decode_bytes([token]).removeprefix(b"\xff") or b"\xff"

    def _generate(self) -> None:
        request, prompt, tenant, device = self.request, self.prompt, self.tenant, self.model.device
        if prompt.process:
            inputs = dict(prompt.process().to(device, self.model.dtype))
        else:
            input_ids = torch.tensor([prompt.token_ids], device=device)
            inputs = {"input_ids": input_ids, "attention_mask": torch.ones_like(input_ids)}
        n_prompt = self._n_prompt = inputs["input_ids"].shape[1]
        processors: list[Any] = [self._logprobs] if self._logprobs else []
        if biases := request.logit_bias | dict.fromkeys(prompt.banned, -math.inf):
            processors.append(Biases(biases, device))
        if request.frequency_penalty or request.presence_penalty:
            processors.append(Penalties(n_prompt, request.frequency_penalty, request.presence_penalty))
        if prefixes := None if self._scores_prompt else tenant.prefixes:
            prefixes.trim()
        generator, scoring = torch.Generator(device).manual_seed(self._seed), self._scores_prompt and self._score
        options = {"pad_token_id": self.prompter.tokenizer.pad_token_id or 0, **request.options}
        if self.index:  # each call would build an index of its own
            options.pop("draft_text", None)
        options |= {
            "eos_token_id": options["eos_token_id"] or None,
            "max_new_tokens": max(1, self.prompter.new_tokens(prompt, n_prompt, request.max_tokens)),
            "num_return_sequences": 1,
            "return_dict_in_generate": False,
            "assistant_model": tenant.drafter,
            "prompt_compressor": tenant.compressor,
            "json_schema": prompt.grammar,
            "controls": Controls(generator, prefixes, processors, self._report, scoring or None, self._alone),
        }
        if options.get("num_beams", self.model.generation_config.num_beams or 1) == 1:
            self.model.generate(**inputs, **options, streamer=self)
            return
        # Beam search knows its answer only at the end.
        output = self.model.generate(**inputs, **options, stopping_criteria=[self._is_cancelled])
        self._has_seen_prompt = True
        for token in output[0, n_prompt:, None]:
            self.put(token)

    def _is_cancelled(self, input_ids: Tensor, scores: Any) -> Tensor:
        self.check()
        return input_ids.new_zeros(len(input_ids), dtype=torch.bool)

    @contextmanager
    def _alone(self) -> Iterator[None]:
        """Stock generation counts no memory, and draws from the generator that all threads share."""
        if self._scores_prompt:
            raise Refusal("this model cannot give the log probabilities of a prompt", "echo")
        with _STOCK_LOCK:
            self.check()
            torch.manual_seed(self._seed)
            yield

    def _report(self, n_tokens: int, n_reused: int, n_read: int) -> None:
        self.check()
        if not self._reader.n_tokens:
            self.emit(Progress(n_tokens, n_reused, n_read, perf_counter() - self._start))

    def _score(self, logits: Tensor) -> None:
        assert self._logprobs is not None
        start = len(self._echoed)
        self._echoed += self._logprobs.of(logits, self.prompt.token_ids[start : start + len(logits)])

    def put(self, tokens: Tensor) -> None:
        self.check()
        request, reader = self.request, self._reader
        if not self._has_seen_prompt:
            self._has_seen_prompt = True
            return
        if request.echo and not reader.n_tokens:
            given = request.prompts[self.index // request.n]
            text = given if isinstance(given, str) else self.prompter.tokenizer.decode(given)
            self.emit(Text(text, logprobs=tuple(self._echoed)))
        if request.max_tokens == 0:
            raise _Stopped
        self._last = token = tokens.tolist()[0]
        has_logprob = token not in request.options["eos_token_id"] or request.echo
        self._unsent += reader.read(token, self._logprobs.of_chosen(token) if self._logprobs and has_logprob else None)
        if self._unsent and perf_counter() >= self._next_sending:
            self._send()
        if reader.stop is not None:
            raise _Stopped

    def _send(self) -> None:
        """Texts are joined, because each event takes time from the cores that run the passes."""
        for is_reasoning, run in groupby(self._unsent, lambda one: one.is_reasoning if isinstance(one, Text) else None):
            events: list[Any] = list(run)
            if is_reasoning is not None:
                logprobs = tuple(logprob for one in events for logprob in one.logprobs)
                events = [Text("".join(one.text for one in events), is_reasoning, logprobs)]
            for event in events:
                self.emit(event)
        self._unsent, self._next_sending = [], perf_counter() + _SENDING_SECONDS

    def end(self) -> None:
        pass
