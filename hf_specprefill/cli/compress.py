"""`hf-specprefill compress`."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from .inputs import Scorer, hide_progress_in_pipes, list_files, read_documents
from .models import Device, choose_device


def command(
    files: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="[PATH]...", help="Text, HTML or PDF files, or folders of them; standard input for - or none."
        ),
    ] = None,
    question: Annotated[
        str, typer.Option("--question", "-q", help="What the text should answer. Without it, all parts are sampled.")
    ] = "",
    keep: Annotated[float | None, typer.Option(help="The share of tokens to keep, such as 0.25.")] = None,
    budget: Annotated[int | None, typer.Option(help="The number of tokens to keep.")] = None,
    pin: Annotated[
        list[str] | None, typer.Option(metavar="TEXT", help="Text that must stay; repeat for several.")
    ] = None,
    method: Annotated[str, typer.Option(help="The method: auto, specprefill or ehpc.")] = "auto",
    scorer: Scorer = None,
    heads: Annotated[str | None, typer.Option(help="A file or repository written by find-heads.")] = None,
    tokenizer: Annotated[str | None, typer.Option(help="Count tokens as this model does, not as the scorer.")] = None,
    delimiter: Annotated[str | None, typer.Option(help="What stands in each gap; a line of ... by default.")] = None,
    device: Device = None,
    out: Annotated[Path | None, typer.Option("--out", "-o", help="Write here, not to standard output.")] = None,
    html: Annotated[
        Path | None, typer.Option(help="Also write a page that shows the scores and what was kept.")
    ] = None,
    only_kept: Annotated[bool, typer.Option("--only-kept", help="Leave dropped text out of that page.")] = False,
) -> None:
    """Shorten a text to what a question needs.

    The result is plain text, for any model or API. This is lossy.

    \b
    Example: hf-specprefill compress report.txt --question "Who signed the lease?" --keep 0.1 --html kept.html
    """
    from .. import hub
    from ..compression.loading import load_compressor
    from ..compression.options import Options
    from ..compression.page import render_page

    options: dict[str, Any] = {"keep": keep, "budget": budget, "method": method} | (
        {} if delimiter is None else {"delimiter": delimiter}
    )
    Options().changed(options)
    if only_kept and not html:
        raise ValueError("--only-kept needs --html")
    listed = list_files(files or [Path("-")])
    for written in filter(None, (out, html)):
        if written.exists() and any(path.exists() and written.samefile(path) for path in listed):
            raise ValueError(f"{written} is also an input, which would be lost: write to another file")
    texts = read_documents(listed)
    hide_progress_in_pipes()
    compressor = load_compressor(
        scorer=scorer, tokenizer=tokenizer, heads=heads, device=choose_device(device), **options
    )
    result = compressor.compress(texts, question, pin or ())
    if html:
        hub.write_text(html, render_page(texts, question, result, only_kept))
    if out:
        hub.write_text(out, result.text)
    else:
        sys.stdout.buffer.write(result.text.encode())
        sys.stdout.flush()
    gap = "\n" if not out and sys.stdout.isatty() else ""
    typer.echo(f"{gap}Kept {result.kept_tokens:,} of {result.original_tokens:,} tokens.", err=True)
