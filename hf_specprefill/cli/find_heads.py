"""`hf-specprefill find-heads`."""

from pathlib import Path
from typing import Annotated

import typer

from .models import Device, Model, load_model


def command(
    model: Model,
    out: Annotated[Path, typer.Option(help="A .json file, or a folder such as the model's own.")] = Path(),
    push_to_hub: Annotated[
        str | None, typer.Option(metavar="REPO", help="Also upload the file to this repository.")
    ] = None,
    pages: Annotated[int, typer.Option(min=1, max=1000, help="Pages of facts to read, with six questions each.")] = 8,
    device: Device = None,
) -> None:
    """Prepare a model to be a compressor's scorer.

    It finds the attention heads with which the model looks up evidence, and saves them as evaluator_heads.json.

    \b
    Example: hf-specprefill find-heads HuggingFaceTB/SmolLM2-360M-Instruct --out heads.json
    """
    from ..compression.loading import in_fast_precision, make_reader
    from ..compression.pilot import find_heads
    from ..compression.tokens import Vocabulary

    loaded, tokenizer = load_model(model, "auto", device)
    heads = find_heads(make_reader(in_fast_precision(loaded), Vocabulary(tokenizer)), pages)
    print(heads.to_json(), end="")
    typer.echo(f"Saved to {heads.save(out)}", err=True)
    if push_to_hub:
        heads.push_to_hub(push_to_hub)
