"""`hf-specprefill check`."""

from __future__ import annotations

from typing import Annotated

import typer

from .models import Device, Dtype, Model, Quantize, load_model


def command(
    model: Model,
    dtype: Dtype = "auto",
    device: Device = None,
    quantize: Quantize = None,
    reference: Annotated[
        str | None, typer.Option(help="For a .gguf file: the 16-bit model that it was made from.")
    ] = None,
) -> None:
    """Say whether a model is safe to enable.

    It shows which paths the model takes, and compares greedy, sampled and batched answers with those of stock
    generate. The exit code is 1 if they differ by more than rounding.

    \b
    Example: hf-specprefill check HuggingFaceTB/SmolLM2-135M-Instruct
    """
    from ..evaluation.divergence import all_logits, divergence, sample_texts
    from ..evaluation.parity import check, verdict
    from ..kernels.matrix import has_block_layers

    loaded, tokenizer = load_model(model, dtype, device, quantize=quantize)
    findings, is_quantised = [], has_block_layers(loaded)
    for finding in check(loaded, tokenizer):
        print(f"{finding.subject:<14}{finding.text}", flush=True)
        findings.append(finding)
    if original := reference or (quantize and model):
        logits = all_logits(loaded, texts := sample_texts(loaded, tokenizer))
        del loaded  # so that only one of the two is in memory
        unrounded, _ = load_model(original, "auto", "cpu")
        if unrounded.config.get_text_config().vocab_size != logits.shape[-1]:
            raise ValueError(f"{original} has another vocabulary than {model}")
        print(f"{'quantising':<14}{divergence(all_logits(unrounded, texts), logits)}")
    print(f"\n{verdict(findings, is_quantised=is_quantised)}")
    raise typer.Exit(int(any(finding.failed for finding in findings)))
