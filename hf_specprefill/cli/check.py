"""`hf-specprefill check`."""

from __future__ import annotations

import typer

from .models import Device, Dtype, Model, load_model


def command(model: Model, dtype: Dtype = "auto", device: Device = None) -> None:
    """Show which paths a model takes, and compare its tokens with stock generation. Exits with 1 on a mismatch.

    Example: hf-specprefill check HuggingFaceTB/SmolLM2-135M-Instruct
    """
    from ..evaluation.parity import check

    failed = False
    for finding in check(*load_model(model, dtype, device)):
        print(f"{finding.subject:<14}{finding.text}", flush=True)
        failed |= finding.failed
    raise typer.Exit(int(failed))
