"""The public functions."""

from __future__ import annotations

import os
from numbers import Integral
from typing import TYPE_CHECKING, Any, Literal

from .. import hub
from ..checks import check_count, check_flag, is_number
from ..compat.options import check_options
from ..compat.wrappers import innermost, unwrap
from ..decoding.stats import Stats
from ..drafters import Drafter, HybridDrafter, Target
from ..drafters.default import default_drafters
from ..drafters.heads.mtp import own_heads
from ..drafters.stored import StoredDrafter
from ..engine.cache.folder import PrefixFolder
from ..errors import Unsupported
from ..hub import StrPath
from ..kernels.buffers import KvFormat
from ..kernels.cpu.backend import NativeBackend
from ..kernels.dispatch import choose_backend
from .attachment import Defaults
from .call import check_compressor
from .install import attachment_of, install, uninstall
from .self_draft import SelfDraft, check_self_draft, with_self_drafter

if TYPE_CHECKING:
    from ..compression import Compressor


def enable(
    model: Any,
    drafter: Drafter | StrPath | None = "auto",
    compressor: Compressor | None = None,
    kernels: bool = True,
    prefix_cache: int | Literal["auto"] = "auto",
    self_draft: SelfDraft = False,
    progress: bool = False,
    kv_format: KvFormat | None = None,
    prefix_dir: StrPath | None = None,
) -> Any:
    """Speed up every `generate` call of this one model, and return the model. A pipeline may stand for its model.

    Calling it again replaces the defaults, and forgets the kept prefixes. If the model will fall back to stock
    generation, a warning says why.
    `drafter` is "auto", a drafter, a folder or Hub repository for `load_drafter`, or None for the kernels alone.
    With `kernels=False` the model's own layers do the arithmetic. `prefix_cache` bounds what is kept so that a prompt
    is not read twice: "auto" for a share of the free memory, a number of bytes, or 0 to keep nothing.
    With `prefix_dir`, prefixes are also written to that folder, and outlive the process.
    `self_draft=True` lets a 4-bit copy of the model draft too, which takes 28% of a 16-bit model's memory again.
    "auto" does so if the model is large enough to gain from it, and the memory is free.
    `progress=True` shows a bar on standard error while a long prompt is read.
    `kv_format="q8_0"` keeps keys and values in 8 bits. That is lossy, and needs the native CPU kernels.
    """
    inner = unwrap(model)
    check_self_draft(self_draft)
    check_flag("kernels", kernels)
    check_flag("progress", progress)
    if kv_format not in (None, "q8_0"):
        raise ValueError(f'kv_format must be "q8_0" or None, not {kv_format!r}')
    if kv_format and not isinstance(choose_backend(inner, kernels), NativeBackend):
        raise ValueError("kv_format needs the native CPU kernels, which this model is not using")
    if prefix_cache != "auto" and not (is_number(prefix_cache, Integral) and prefix_cache >= 0):
        raise ValueError(f'prefix_cache must be "auto" or a number of bytes, not {prefix_cache!r}')
    if compressor is not None:
        check_compressor(compressor)
    if isinstance(drafter, str | os.PathLike):
        drafter = load_drafter(inner, None if drafter == "auto" else drafter)
    elif isinstance(drafter, Drafter):
        drafter.bound_to(inner)
    elif drafter is not None:
        raise ValueError(
            f'drafter must be "auto", a drafter, a folder, a repository or None, not {type(drafter).__name__}'
        )
    if prefix_dir is not None and not prefix_cache:
        raise ValueError("prefix_cache=0 keeps no prefixes, so it takes no prefix_dir")
    folder, attachment = None if prefix_dir is None else PrefixFolder(prefix_dir), install(inner)
    attachment.clear()
    attachment.prefixes.folder, attachment.engine.kv_format = folder, kv_format
    drafter = with_self_drafter(inner, drafter, self_draft, kernels)
    attachment.defaults = Defaults(drafter, compressor, kernels, prefix_cache, progress)
    try:
        attachment.rounded_copy(attachment.engine.get(inner, kernels), drafter)
        check_options(inner.generation_config, {}, inner.generation_config)
    except Unsupported as reason:
        attachment.warn_once(str(reason))
    return model


def disable(model: Any) -> Any:
    """Undo `enable`, `load_drafter` and `load_compressor`, and return the model."""
    uninstall(unwrap(model))
    return model


def clear_cache(model: Any) -> None:
    """Free the prefixes and the 4-bit copy that are kept for this model. Its next call looks at it afresh."""
    if (attachment := attachment_of(unwrap(model))) is not None:
        attachment.clear()


def load_drafter(
    model: Any,
    source: Drafter | StrPath | None = None,
    *,
    memory: int | None = None,
    tokenizer: Any = None,
    own_head: bool = True,
    self_draft: SelfDraft = False,
    **hub_options: Any,
) -> HybridDrafter:
    """A drafter to pass to this model as `assistant_model`. Calls without it stay as they were.

    The default needs no training, and includes the multi-token head of a model whose checkpoint has one. `source` adds
    a drafter, or one saved in a folder or Hub repository (`revision`, `subfolder`, `token`, `local_files_only`). If
    that is a head, it replaces the model's own. A saved `HybridDrafter` is restored as it was. `memory` bounds what is
    kept of earlier requests, in tokens; 0 keeps nothing, and its calls reuse no prefix.
    `own_head=False` leaves the model's own head out. `self_draft` is that of `enable`. `tokenizer` defaults to the one
    stored with the model.
    """
    inner = unwrap(model)
    check_self_draft(self_draft)
    check_flag("own_head", own_head)
    if memory is not None:
        check_count("memory", memory)
    if unknown := set(hub_options) - (hub.OPTIONS if isinstance(source, str | os.PathLike) else set()):
        raise ValueError(f"load_drafter cannot use the option {', '.join(sorted(unknown))} here")
    target = Target.of(inner, tokenizer)
    added = StoredDrafter.from_pretrained(source, **hub_options) if isinstance(source, str | os.PathLike) else source
    if added is not source and isinstance(added, HybridDrafter):
        if memory is not None:
            raise ValueError(f"{source} holds a whole drafter with its own memory settings: leave out memory=")
        drafter = added
    elif added is None:
        drafter = HybridDrafter(*default_drafters(target, memory), *(own_heads(inner) if own_head else ()))
    elif isinstance(added, Drafter):
        added.bind(target)  # a misfit is refused before the default's table is built
        heads = own_heads(inner) if own_head and not added.needs.layers else []
        drafter = HybridDrafter(*default_drafters(target, memory), *heads, added)
    else:
        raise ValueError(f"source must be a drafter, a folder or a repository, not {type(source).__name__}")
    drafter.bind(target)
    drafter.clear_on_reset(install(inner).prefixes)
    return with_self_drafter(inner, drafter, self_draft, (install(inner).defaults or Defaults()).kernels)


def load_compressor(target: Any = None, **options: Any) -> Compressor:
    """A prompt compressor; see `hf_specprefill.compression.load_compressor` for the options.

    If `target` is a model, its `generate` then takes the result as `prompt_compressor`.
    """
    from torch import nn

    from .. import compression

    if not isinstance(target := innermost(target), nn.Module):
        return compression.load_compressor(target, **options)
    inner = unwrap(target)
    compressor = compression.load_compressor(inner, **options)
    install(inner)
    return compressor


def last_stats(model: Any) -> Stats | None:
    """What this thread's latest `generate` call on the model did, or else the model's latest. None before any.

    A call also counts as that of the thread which has read its `TextIteratorStreamer` to the end.
    """
    attachment = attachment_of(unwrap(model))
    return None if attachment is None else attachment.last_stats()
