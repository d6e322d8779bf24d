"""`hf-specprefill export`."""

from __future__ import annotations

import json
import shlex
import sys
import warnings
from pathlib import Path
from typing import Annotated

import typer


def command(
    head: Annotated[str, typer.Argument(help="An OWL head: a folder or a Hub name.", show_default=False)],
    out: Annotated[Path, typer.Argument(help="A new or empty folder, or an earlier export.", show_default=False)],
    architectures: Annotated[
        list[str] | None,
        typer.Option(
            "--architecture", metavar="TEXT", help="A model class that vLLM may serve it with. [default: the target's]"
        ),
    ] = None,
) -> None:
    """Export an OWL head for vLLM.

    It is written as an Arctic LSTM speculator, which vLLM runs with the ArcticInference plugin.
    The head must have been trained with --set borrow=false. Its [SPEC] token is left out.

    \b
    Example: hf-specprefill export my-head my-speculator
    """
    from ..drafters.heads.export import export_arctic
    from ..textfiles import read_json

    with warnings.catch_warnings(record=True) as notes:
        warnings.simplefilter("always", UserWarning)
        export_arctic(head, out, architectures=architectures or None)
    for note in notes:
        print("note:", note.message, file=sys.stderr)
    config = read_json(out / "config.json")
    model = shlex.quote(config["base_model_name_or_path"] or "MODEL")
    settings = {"method": "arctic", "model": str(out.resolve()), "num_speculative_tokens": config["n_predict"]}
    print(f"Exported to {out} for {' and '.join(config['base_model_archs'])}. To serve it with ArcticInference:")
    print(f"  ARCTIC_INFERENCE_ENABLED=1 vllm serve {model} --speculative-config {shlex.quote(json.dumps(settings))}")
