"""`hf-specprefill build-ngrams`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer


def command(
    context: typer.Context,
    model: Annotated[str, typer.Argument(help="The model whose tokenizer to use.", show_default=False)],
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder to write.", show_default=False)],
    corpus: Annotated[
        list[Path] | None,
        typer.Argument(metavar="[PATH]...", help="Text or JSON Lines files, plain or gzip, and folders of them."),
    ] = None,
    merge: Annotated[
        list[str] | None, typer.Option(metavar="TEXT", help="A saved table to add; may be repeated.")
    ] = None,
    order: Annotated[int, typer.Option(min=2, max=5, help="The longest n-gram.")] = 5,
    max_mb: Annotated[float, typer.Option(min=0.001, help="The largest size; the rarest n-grams are dropped.")] = 128,
    field: Annotated[str | None, typer.Option(help="The JSON field to read. [default: text, or messages]")] = None,
    all_roles: Annotated[
        bool, typer.Option("--all-roles", help="Count every message, not only the assistant's.")
    ] = False,
) -> None:
    """Build a drafter's n-gram table from your own text.

    The text should be like the model's future answers. Pass the folder to enable or load_drafter.

    \b
    Example: hf-specprefill build-ngrams HuggingFaceTB/SmolLM2-135M-Instruct logs/ -o my-ngrams
    """
    from tqdm import tqdm

    from ..compat.loading import load_tokenizer
    from ..drafters.corpus import corpus_files, read_texts
    from ..drafters.ngram import NgramDrafter
    from ..drafters.stored import check_destination
    from ..drafters.target import fingerprint
    from ..saving import exclusively

    if not corpus and not merge:
        raise ValueError("give corpus files, or tables to --merge")
    check_destination(output)
    context.with_resource(exclusively(output))  # which may be among the tables to merge
    files = corpus_files(corpus or [], skip=output)
    tokenizer, max_bytes = load_tokenizer(model), int(max_mb * 1e6)
    tables = [NgramDrafter.from_pretrained(source) for source in merge or []]
    for table in tables:
        table.check_tokenizer(fingerprint(tokenizer), model)
    if files:
        texts = (text for file in files for text in read_texts(file, field=field, all_roles=all_roles))
        with tqdm(unit=" tokens", unit_scale=True, disable=None) as bar:
            tables.append(NgramDrafter.build(texts, tokenizer, order=order, max_bytes=max_bytes, progress=bar.update))
    drafter = NgramDrafter.merge(*tables, order=order, max_bytes=max_bytes) if merge else tables[0]
    drafter.save_pretrained(output)
    counts = f"{drafter.about['corpus_tokens']:,} tokens, {len(drafter.table.arrays['tokens']):,} n-grams"
    print(f"{output}: {counts}, {drafter.table.nbytes / 1e6:.1f} MB")
