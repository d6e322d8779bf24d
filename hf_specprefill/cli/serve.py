"""`hf-specprefill serve`."""

from __future__ import annotations

import ipaddress
import sys
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

import typer

from ..progress import ReadingBar
from .inputs import Scorer
from .models import Device, Dtype, Model, Quantize, load_model
from .speedups import Budget, DrafterSource, Keep, PrefixCache, SelfDraft, Speedups, cache_size


def command(
    model: Model,
    host: Annotated[
        str, typer.Option(help="The address to listen on. The server has no authentication.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port to listen on; 0 takes any free one.")] = 8000,
    private: Annotated[
        bool,
        typer.Option("--private", help="Keep nothing of a request after it, for users who must not share memory."),
    ] = False,
    prefix_cache: PrefixCache = "auto",
    drafter: DrafterSource = None,
    self_draft: SelfDraft = None,
    quantize: Quantize = None,
    keep: Keep = None,
    budget: Budget = None,
    max_prompt_tokens: Annotated[
        int | None, typer.Option(help="Compress any longer prompt to this number of tokens. This is lossy.")
    ] = None,
    stable_prefix: Annotated[
        bool,
        typer.Option("--stable-prefix", help="Compress each old turn only once, so that its prefix is still reused."),
    ] = False,
    scorer: Scorer = None,
    dtype: Dtype = "auto",
    device: Device = None,
    enable_cors: Annotated[bool, typer.Option("--enable-cors", help="Let any web page call the server.")] = False,
) -> None:
    """Serve a model through the OpenAI API.

    This is the server of transformers serve, with our engine in it. It needs the extra named serve.

    \b
    Example: hf-specprefill serve HuggingFaceTB/SmolLM2-360M-Instruct --port 8000
    """
    from ..compat.versions import require_server
    from ..compression.options import Options

    limits: dict[str, Any] = {"keep": keep, "budget": budget, "max_prompt_tokens": max_prompt_tokens}
    Options(**limits)
    compresses = any(limit is not None for limit in limits.values())
    if not compresses and (scorer or stable_prefix):
        raise ValueError("--scorer and --stable-prefix need --keep, --budget or --max-prompt-tokens")
    size = cache_size(prefix_cache)
    if private and size not in ("auto", 0):
        raise ValueError("--private keeps no prefixes, so it takes no --prefix-cache")
    require_server()
    from ..serving.server import OneModel, listen, serve

    load = partial(
        _load_enabled,
        partial(load_model, model, dtype, device, quantize=quantize),
        Speedups(drafter, self_draft, 0 if private else size),
        {**limits, "scorer": scorer, "stable_prefix": stable_prefix} if compresses else None,
    )
    with listen(host, port) as listener:
        typer.echo(f"Loading {model} ...", err=True)
        manager = OneModel(model, load, private=private, compresses=compresses)
        address, port = listener.getsockname()[:2]
        if not ipaddress.ip_address(address).is_loopback:
            typer.echo("warning: there is no authentication, so whoever can reach this address can use it.", err=True)
        url = f"http://{f'[{address}]' if ':' in address else address}:{port}/v1"
        typer.echo(f"Serving {model} at {url} until Ctrl-C.", err=True)
        serve(manager, listener, cors=enable_cors)


def _load_enabled(
    load: Callable[[], tuple[Any, Any]], speedups: Speedups, compression: dict[str, Any] | None
) -> tuple[Any, Any]:
    """It runs in the model's process."""
    from ..integration.api import load_compressor

    ReadingBar.is_always_shown = sys.stderr.isatty()
    model, tokenizer = load()
    compressor = None if compression is None else load_compressor(model, tokenizer=tokenizer, **compression)
    return speedups.enable(model, tokenizer, compressor), tokenizer
