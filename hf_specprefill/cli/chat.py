"""`hf-specprefill chat`."""

from __future__ import annotations

import sys
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ..checks import check_unicode
from .generate import speed_line
from .inputs import Scorer, list_files, read_documents
from .models import Device, Dtype, MaxNewTokens, Model, Quantize, Seed, Temperature, load_model
from .speedups import Budget, DrafterSource, Keep, KvFormat, PrefixCache, PrefixDir, SelfDraft, Speedups, cache_size

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_HELP = """\
/file PATH  adds a document or a folder to your next message
/undo       takes back your last message and its answer
/clear      starts a new conversation
/stats      shows what the last answer took
/exit       leaves, as Ctrl-D does
A backslash at the end of a line continues the message. Ctrl-C stops an answer."""


def command(
    context: typer.Context,
    model: Model,
    files: Annotated[
        list[Path] | None,
        typer.Option("--file", metavar="PATH", help="A document or a folder to talk about. May be repeated."),
    ] = None,
    system: Annotated[str | None, typer.Option(help="The system prompt.")] = None,
    history: Annotated[
        Path | None, typer.Option(help="Save the conversation in this file, and continue the one that it holds.")
    ] = None,
    max_new_tokens: MaxNewTokens = 1024,
    temperature: Temperature = 0.0,
    seed: Seed = None,
    drafter: DrafterSource = None,
    self_draft: SelfDraft = None,
    prefix_cache: PrefixCache = "auto",
    prefix_dir: PrefixDir = None,
    kv_format: KvFormat = None,
    quantize: Quantize = None,
    keep: Keep = None,
    budget: Budget = None,
    scorer: Scorer = None,
    dtype: Dtype = "auto",
    device: Device = None,
) -> None:
    """Chat with a model in the terminal.

    Ctrl-C stops an answer, and Ctrl-D leaves. Type /help in the chat for its commands.

    \b
    Example: hf-specprefill chat HuggingFaceTB/SmolLM2-360M-Instruct --file report.txt --history report-chat.json
    """
    import torch

    from ..compression.options import Options
    from ..evaluation.workloads import sampling_options
    from ..integration.api import load_compressor
    from ..saving import exclusively
    from .conversation import Answerer, read_history

    Options(keep=keep, budget=budget)
    size, own = cache_size(prefix_cache), history and Path(f"{history}.prefixes")
    context.with_resource(exclusively(history))
    chat = _Chat(history, own, read_history(history) if history else [])
    chat.attach(files or [])
    chat.save()  # so that a file which cannot be written costs no answer
    if system is not None:
        check_unicode("the system prompt", system)
        chat.messages = [{"role": "system", "content": system}, *chat.turns]
    loaded, tokenizer = load_model(model, dtype, device, quantize=quantize)
    prefix_dir = prefix_dir or (_if_writable(own) if own and size else None)
    Speedups(drafter, self_draft, size, kv_format=kv_format, prefix_dir=prefix_dir).enable(loaded, tokenizer)
    if seed is not None:
        torch.manual_seed(seed)
    compressor = partial(load_compressor, loaded, tokenizer=tokenizer, scorer=scorer, keep=keep, budget=budget)
    options = {**sampling_options(temperature), "max_new_tokens": max_new_tokens}
    answerer = Answerer(loaded, tokenizer, options, compressor, always_compress=keep is not None or budget is not None)
    chat.run(loaded, answerer)


def _if_writable(folder: Path) -> Path | None:
    """Nobody has asked for this folder, so a chat can do without it."""
    from ..engine.cache.folder import PrefixFolder

    try:
        return PrefixFolder(folder).path
    except OSError as error:
        _note(f"warning: {error}. The next run will read the conversation again.")
        return None


@dataclass
class _Chat:
    history: Path | None
    prefixes: Path | None
    """The folder that belongs to the history."""
    messages: list[dict[str, str]]
    documents: list[str] = field(default_factory=list)
    """Those that go with the next message."""

    @property
    def turns(self) -> list[dict[str, str]]:
        return self.messages[1:] if self.messages and self.messages[0]["role"] == "system" else self.messages

    def attach(self, paths: list[Path]) -> None:
        if Path("-") in paths:
            raise ValueError("chat reads your messages from standard input, so - cannot be a file")
        self.documents += read_documents(list_files(paths), allow_empty=False)

    def save(self) -> None:
        from .conversation import write_history

        if self.history is not None:
            write_history(self.history, self.messages)

    def cut(self, n_messages: int) -> None:
        """Keep the first messages. The prefixes on disk hold the tokens of the others, so they go too."""
        from ..engine.cache.folder import PrefixFolder

        self.messages = self.messages[:n_messages]
        self.save()
        if self.prefixes and self.prefixes.is_dir():
            PrefixFolder(self.prefixes).shrink(0)

    def run(self, model: PreTrainedModel, answerer: Any) -> None:
        with suppress(ImportError):  # Windows has no readline, and its console edits lines itself
            import readline

            readline.parse_and_bind("set enable-bracketed-paste on")  # several pasted lines are one message
        if self.turns:
            _note(f"Continuing a conversation of {len(self.turns)} messages.")
        _note("Type /help for commands. Ctrl-C stops an answer, and Ctrl-D leaves.")
        while True:
            try:
                if (text := _read_message()) is None or text.split()[:1] == ["/exit"]:
                    return
                if text and not self._obey(text, model):
                    self._ask(text, model, answerer)
            except KeyboardInterrupt:
                _note("\nTo leave, press Ctrl-D or type /exit.")
            except (ValueError, OSError, ImportError) as error:
                if isinstance(error, BrokenPipeError) or not sys.stdin.isatty():  # nobody is there to correct it
                    raise
                typer.echo(f"error: {error}", err=True)

    def _obey(self, text: str, model: PreTrainedModel) -> bool:
        """Carry out a command. Returns False if the text is a message, as "/etc/hosts is what?" is."""
        from ..integration.api import last_stats

        name, _, argument = text.partition(" ")
        if name == "/file" and argument:
            self.attach([Path(argument.strip().strip("'\"")).expanduser()])
            _note("It goes with your next message.")
        elif text == "/undo":
            asked = [index for index, message in enumerate(self.messages) if message["role"] == "user"]
            if asked:
                self.cut(asked[-1])
            _note("Your last message and its answer are gone." if asked else "There is nothing to take back.")
        elif text == "/clear":
            self.documents = []
            self.cut(len(self.messages) - len(self.turns))
            _note("This is a new conversation.")
        elif text == "/stats":
            _note(str(last_stats(model) or "There has been no answer yet."))
        elif text.startswith("/") and text[1:].isalpha():
            _note(_HELP)
        else:
            return False
        return True

    def _ask(self, text: str, model: PreTrainedModel, answerer: Any) -> None:
        from ..integration.api import last_stats

        check_unicode("the message", text)
        messages = [*self.messages, {"role": "user", "content": "\n\n".join([*self.documents, text])}]
        answer, was_stopped = answerer.answer(messages)
        if was_stopped and not answer:
            _note("Stopped before the answer began. Your message is not part of the conversation.")
            return
        self.messages, self.documents = [*messages, {"role": "assistant", "content": answer}], []
        self.save()
        _note("Stopped." if was_stopped else speed_line(last_stats(model)))


def _read_message() -> str | None:
    """The next message, or None at the end of the input."""
    lines: list[str] = []
    try:
        while not lines or lines[-1].endswith("\\"):
            lines.append(input(("... " if lines else "> ") if sys.stdin.isatty() else "").rstrip("\r"))
    except EOFError:
        if not lines:
            return None
    return "\n".join(line.removesuffix("\\") for line in lines).strip()


def _note(text: str) -> None:
    typer.secho(text, err=True, dim=True)
