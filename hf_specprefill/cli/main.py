"""The entry point. Errors that a user can fix come out as one line and exit code 1."""

from __future__ import annotations

import sys

import typer

from ..progress import ReadingBar
from . import bench, build_ngrams, chat, check, compress, evaluate, export, find_heads, generate, publish, serve, train

app = typer.Typer(
    help="Faster generation for Hugging Face transformers: lossless drafting and prompt compression.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command("generate")(generate.command)
app.command("chat")(chat.command)
app.command("serve")(serve.command)
app.command("bench", cls=bench.WithModes)(bench.command)
app.command("check")(check.command)
app.command("build-ngrams")(build_ngrams.command)
app.command("train")(train.command)
app.command("publish")(publish.command)
app.command("export")(export.command)
app.command("compress")(compress.command)
app.command("find-heads")(find_heads.command)
app.command("eval")(evaluate.command)


def main(arguments: list[str] | None = None) -> None:
    ReadingBar.is_always_shown = sys.stderr.isatty()
    try:
        app(arguments, prog_name="hf-specprefill")
    except Exception as error:
        # The Hub's client raises the network errors of an HTTP library, whose name differs between its releases.
        if not isinstance(error, ValueError | OSError | ImportError) and not type(error).__module__.startswith("httpx"):
            raise
        print("error:", _one_line(error), file=sys.stderr)
        sys.exit(1)


def _one_line(error: Exception) -> str:
    """The first line of an error. Where the Hub refused a download, transformers gives its advice on later lines."""
    from ..hub import LOG_IN, download_advice

    line, advice = str(error).strip().partition("\n")[0], download_advice(error)
    return f"{line.rstrip('.')}. {advice}" if advice and LOG_IN not in line else line
