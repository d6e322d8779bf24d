"""The state of `hf-specprefill chat`: its messages, their file, and answering the next one."""

from __future__ import annotations

import json
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
import typer
from torch import Tensor
from transformers import PreTrainedModel, TextStreamer

from .. import hub
from ..chats import Messages, read_messages, token_ids
from ..models.families import max_positions
from ..textfiles import read_json, read_text
from .speedups import room_for_prompt

FORMAT, VERSION = "hf_specprefill.chat", 1


def read_history(path: Path) -> Messages:
    """The messages of an earlier chat. Any other file is refused, because the next answer would overwrite it."""
    if not path.exists() or not read_text(path).strip():
        return []
    hub.check_format(stored := read_json(path), FORMAT, VERSION, path)
    if not isinstance(stored.get("messages"), list):
        raise ValueError(f"{path} holds no list of messages")
    return read_messages(stored["messages"], str(path))


def write_history(path: Path, messages: Messages) -> None:
    stored = {"format": FORMAT, "format_version": VERSION, "messages": messages}
    hub.write_text(path, json.dumps(stored, ensure_ascii=False, indent=1) + "\n")


class _Stopped(Exception):
    pass


class _Printer(TextStreamer):
    """Prints an answer as it comes. It stops the model between two tokens, and so keeps what it has printed."""

    def __init__(self, tokenizer: Any) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.tokens: list[int] = []
        self.should_stop = False

    def put(self, value: Tensor) -> None:
        if not self.next_tokens_are_prompt:
            self.tokens += value.flatten().tolist()
        super().put(value)
        if self.should_stop:
            raise _Stopped

    def interrupt(self, *_: object) -> None:
        if self.should_stop or not self.tokens:  # reading a long prompt may take minutes, so that is not waited for
            raise KeyboardInterrupt
        self.should_stop = True


@contextmanager
def _on_ctrl_c(handler: Callable[..., None]) -> Iterator[None]:
    before = signal.signal(signal.SIGINT, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)


class Answerer:
    """`load_compressor` is called with the limit that the context window sets, when compression is first needed."""

    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: Any,
        options: dict[str, Any],
        load_compressor: Callable[..., Any],
        *,
        always_compress: bool,
    ) -> None:
        self._model, self._tokenizer, self._options, self._load_compressor = model, tokenizer, options, load_compressor
        self._window = max_positions(model)
        self._room = self._window and room_for_prompt(self._window, options["max_new_tokens"])
        self._compressor = load_compressor(max_prompt_tokens=self._room) if always_compress else None

    def answer(self, messages: Messages) -> tuple[str, bool]:
        """Print the answer. Returns its text, and whether Ctrl-C stopped it."""
        prompt = token_ids(messages, self._tokenizer)
        printer, options = _Printer(self._tokenizer), dict(self._options)
        if self._window and self._room:
            options["max_new_tokens"] = min(options["max_new_tokens"], self._window - min(len(prompt), self._room))
        if self._compressor is not None or (self._room and len(prompt) > self._room):
            options["prompt_compressor"] = self._compressor or self._start_compressing(len(prompt))
        input_ids = torch.tensor([prompt], device=self._model.device)
        try:
            with _on_ctrl_c(printer.interrupt), suppress(_Stopped):
                self._model.generate(input_ids, attention_mask=torch.ones_like(input_ids), streamer=printer, **options)
        except KeyboardInterrupt:
            printer.should_stop = True
        if printer.should_stop:
            printer.end()
        return self._tokenizer.decode(printer.tokens, skip_special_tokens=True), printer.should_stop

    def _start_compressing(self, n_tokens: int) -> Any:
        typer.echo(
            f"The conversation has {n_tokens:,} tokens, and only {self._room:,} fit in the model's window beside the "
            "answer. Compressing it: the model will not see all of it.",
            err=True,
        )
        self._compressor = self._load_compressor(max_prompt_tokens=self._room)
        return self._compressor
