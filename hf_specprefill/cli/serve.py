"""`hf-specprefill serve`."""

from __future__ import annotations

import ipaddress
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ..checks import require
from .inputs import Scorer
from .models import Device, Dtype, Quantize, load_model
from .speedups import Budget, DrafterSource, Keep, KvFormat, PrefixCache, PrefixDir, SelfDraft, Speedups, cache_size

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    from ..serving.media import MediaSources
    from ..serving.service import Service

_STORED_BYTES = 64 << 20  # of each key's earlier responses


def command(
    model: Annotated[
        str | None,
        typer.Argument(help="A Hub name, a folder or a .gguf file. With --upstream it only counts tokens."),
    ] = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port to listen on; 0 takes any free one.")] = 8000,
    private: Annotated[
        bool,
        typer.Option("--private", help="Keep nothing of a request after it, for users who must not share memory."),
    ] = False,
    prefix_cache: PrefixCache = "auto",
    prefix_dir: PrefixDir = None,
    kv_format: KvFormat = None,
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
    api_keys: Annotated[
        list[str] | None,
        typer.Option(
            "--api-key",
            metavar="KEY",
            envvar="HF_SPECPREFILL_API_KEY",
            help="A key that requests must bring. May be repeated; keys share no memory.",
        ),
    ] = None,
    no_api_key: Annotated[bool, typer.Option("--no-api-key", help="Let other machines call without a key.")] = False,
    hosts: Annotated[
        list[str] | None, typer.Option("--allow-host", metavar="NAME", help="A name of this server. May be repeated.")
    ] = None,
    enable_cors: Annotated[bool, typer.Option("--enable-cors", help="Let any web page call the server.")] = False,
    media_hosts: Annotated[
        list[str] | None,
        typer.Option("--media-host", metavar="NAME", help="A host that images may come from. May be repeated."),
    ] = None,
    media_path: Annotated[
        Path | None, typer.Option(exists=True, file_okay=False, help="A folder that images may come from.")
    ] = None,
    max_running: Annotated[int, typer.Option(min=1, max=128, help="The most answers that are written at once.")] = 32,
    max_waiting: Annotated[int, typer.Option(min=0, help="The most that wait. Further requests get 429.")] = 256,
    upstream: Annotated[
        str | None, typer.Option(metavar="URL", help="Run no model: compress requests, and pass them to this server.")
    ] = None,
    upstream_key: Annotated[
        str | None, typer.Option(metavar="KEY", envvar="HF_SPECPREFILL_UPSTREAM_KEY", help="That server's API key.")
    ] = None,
) -> None:
    """Serve a model through the APIs of OpenAI and Anthropic.

    It needs the extra named serve.

    \b
    Example: hf-specprefill serve HuggingFaceTB/SmolLM2-360M-Instruct --port 8000
    """
    from ..compression.options import Options

    limits: dict[str, Any] = {"keep": keep, "budget": budget, "max_prompt_tokens": max_prompt_tokens}
    Options(**limits)
    compresses = any(limit is not None for limit in limits.values())
    if not compresses and (scorer or stable_prefix or upstream):
        raise ValueError("--scorer, --stable-prefix and --upstream need --keep, --budget or --max-prompt-tokens")
    size, keys = cache_size(prefix_cache), [*dict.fromkeys(api_keys or ())]
    if private and (size not in ("auto", 0) or prefix_dir):
        raise ValueError("--private keeps no prefixes, so it takes no --prefix-cache or --prefix-dir")
    if prefix_dir and (upstream or not size):
        raise ValueError("--prefix-dir needs a model, and a --prefix-cache above 0")
    if not all(key.strip() for key in keys):
        raise ValueError("an API key cannot be empty")
    if upstream and (drafter or self_draft or quantize or kv_format or size != "auto" or media_hosts or media_path):
        raise ValueError("--upstream runs no model, so it takes no options for drafts, prefixes, media or quantisation")
    if not (upstream.startswith(("http://", "https://")) if upstream else model):
        raise ValueError("name a model, or with --upstream a URL that starts with http:// or https://")
    for module in ("fastapi", "httpx", "openai", "PIL", "prometheus_client", "sse_starlette", "uvicorn"):
        require(module, "serve")
    from ..compat.loading import load_tokenizer
    from ..integration.api import load_compressor
    from ..serving.access import Access
    from ..serving.app import create_app
    from ..serving.media import MediaSources
    from ..serving.server import listen, serve
    from ..serving.upstream import Upstream

    compression = {**limits, "scorer": scorer, "stable_prefix": stable_prefix} | ({"cache_bytes": 0} if private else {})
    with listen(host, port) as listener:
        address, port = listener.getsockname()[:2]
        is_local, n_tenants = ipaddress.ip_address(address).is_loopback, len(keys) or 1
        if not (is_local or keys or no_api_key):
            raise ValueError(f"other machines can reach {host}, so give --api-key, or --no-api-key to let them all in")
        typer.echo(f"Loading {model or 'the scorer'} ...", err=True)
        service: Service | Upstream
        if upstream:
            tokenizer = load_tokenizer(model) if model else None
            compressors = [load_compressor(tokenizer, **compression, device=device) for _ in range(n_tenants)]
            flags = {"passes_keys": not keys, "is_private": private}
            service = Upstream(upstream, compressors, tokenizer, key=upstream_key, **flags)
        else:
            loaded = load_model(str(model), dtype, device, quantize=quantize, with_media=True)
            speedups = Speedups(
                drafter,
                self_draft,
                0 if private else size,
                is_private=private,
                kv_format=kv_format,
                prefix_dir=prefix_dir,
            )
            media = MediaSources(media_hosts or (), media_path)
            options = compression if compresses else None
            service = model_service(str(model), *loaded, speedups, options, media, keys, max_running)
        url = f"http://{f'[{address}]' if ':' in address else address}:{port}/v1"
        typer.echo(f"Serving {model or 'the upstream server'} at {url} until Ctrl-C.", err=True)
        # A page that points its own name at the server has no key.
        access = Access(keys, None if keys and not is_local else [host, *(hosts or ())], enable_cors)
        serve(create_app(service, access, max_running + max_waiting), listener)


def model_service(
    name: str,
    model: PreTrainedModel,
    tokenizer: Any,
    speedups: Speedups,
    compression: dict[str, Any] | None,
    media: MediaSources,
    keys: Sequence[str],
    n_running: int,
) -> Service:
    """Each key gets a drafter, a compressor and an equal share of the memory for prefixes."""
    from dataclasses import replace

    from transformers import AutoProcessor

    from ..compat.loading import from_pretrained
    from ..compression.memory import Memory
    from ..engine.cache.folder import PrefixFolder
    from ..engine.cache.prefixes import PrefixCache
    from ..integration.api import load_compressor
    from ..serving.generation import Tenant
    from ..serving.prompts import Prompter
    from ..serving.service import Service

    size, folder, is_private = speedups.prefix_cache, speedups.prefix_dir, speedups.is_private
    size = size if size == "auto" else size // (len(keys) or 1)
    first = replace(speedups, prefix_cache=0, prefix_dir=None).enable(model, tokenizer)
    tenants = [
        Tenant(
            speedups.load_drafter(model, tokenizer) if index else first,
            PrefixCache(size, PrefixFolder(folder, key) if folder else None) if size else None,
            None if compression is None else load_compressor(model, tokenizer=tokenizer, **compression),
            Memory(0 if is_private else _STORED_BYTES),
            is_private,
        )
        for index, key in enumerate(keys or [""])
    ]
    takes_media = model.config.get_text_config() is not model.config
    processor = from_pretrained(AutoProcessor, name) if takes_media else tokenizer
    limits = tenants[0].compressor.options if tenants[0].compressor else None
    return Service(name, model, Prompter(model, processor, media, limits), tenants, n_running)
