"""One `generate` call on an attached model: our arguments are taken out, and stock `generate` prepares the rest."""

from __future__ import annotations

import functools
import inspect
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from types import MethodType
from typing import TYPE_CHECKING, Any

from torch import Tensor
from transformers import GenerationMixin

from ..checks import check_count
from ..compat.options import check_options
from ..compat.versions import CACHE
from ..decoding.draft_config import DraftConfig, NoDrafter, bound_target
from ..decoding.stats import Stats
from ..drafters import Drafter, Target
from ..drafters.costs import MAX_NODES
from ..drafters.suffix import SuffixIndex, TextSource
from ..engine.cache.prefixes import PrefixAccess
from ..errors import Unsupported
from ..kernels.dispatch import choose_backend
from ..kernels.linears import native_linears
from .accelerated import AcceleratedCall, Request
from .attachment import Attachment, Defaults
from .compressed import compress_rows, run_stock_compressed
from .fallback import count_stock_tokens, run_stock
from .handover import handed_over
from .media import has_media, media_arguments
from .streamers import HeldStreamer

if TYPE_CHECKING:
    from ..compression import Compressor

MAX_DRAFT_TEXT_TOKENS = 1_000_000
STOCK_ARGUMENTS = list(inspect.signature(GenerationMixin.generate).parameters)[1:]
HUB_ENTRY = "is_hf_specprefill"  # marks the function that our `custom_generate` repository hands out

_OUR_ARGUMENTS = ("assistant_model", "prompt_compressor", "tree_size", "draft_text", "question")
_DECODING_METHODS = ("_sample", "_beam_search", "_assisted_decoding")
_MEDIA_METHOD = "_prepare_multimodal_encoder_kwargs_for_generation"


@dataclass
class Call:
    model: Any
    attachment: Attachment
    stats: Stats
    draft_config: DraftConfig | None
    compressor: Compressor | None
    question: str | list[str] | None
    kernels: bool
    prefixes: PrefixAccess
    declined: str | None
    """Why the caller does not want our loop, if so."""
    decoded: bool = False
    _prepare_stock_cache: Callable[[dict[str, Any]], Any] | None = None

    def prepare_cache(
        self, generation_config: Any, model_kwargs: dict[str, Any], generation_mode: Any, *others: Any
    ) -> Any:
        """Stands in for stock's, which takes milliseconds. A cache that only a fallback would use is made only then."""

        model = self.model

        def prepare(arguments: dict[str, Any]) -> Any:
            return GenerationMixin._prepare_cache_for_generation(
                model, generation_config, arguments, generation_mode, *others
            )

        is_plain = generation_mode in ("greedy_search", "sample") and generation_config.cache_implementation is None
        if not is_plain or generation_config.return_dict_in_generate or model_kwargs.get(CACHE) is not None:
            return prepare(model_kwargs)
        self._prepare_stock_cache = prepare
        return None

    def decode(self, method: str, input_ids: Tensor, **arguments: Any) -> Any:
        """Stands in for one of stock `generate`'s decoding methods."""
        self.decoded = True
        compressed = None
        if self.compressor is not None and has_media(self.model, arguments):
            warnings.warn("hf_specprefill does not compress a prompt with images or audio.", stacklevel=2)
        elif self.compressor is not None:
            with self.stats.timing("compress"):
                compressed = compress_rows(self.compressor, self.question, input_ids, arguments, self.stats)
        if self.declined is None:
            request = Request.of(input_ids, arguments, compressed)
            try:
                engine = self.attachment.engine.get(self.model, self.kernels)
                media = media_arguments(self.model, request.inputs)
                others = {name: value for name, value in request.inputs.items() if name not in media}
                check_options(request.config, others, self.model.generation_config)
                if not engine.captures and self._would_compile(request):
                    raise Unsupported("our passes cannot be captured here, so stock's compiled ones are faster")
                copy = self.attachment.rounded_copy(engine, self.draft_config.drafter if self.draft_config else None)
                call = AcceleratedCall(
                    self.model, engine, self.prefixes(), self.draft_config, request, self.stats, copy
                )
                call.prefill()
            except Unsupported as reason:
                self.fall_back(str(reason), quiet=request.config.is_assistant)
            else:
                return call.decode()
        else:
            self.fall_back(self.declined, quiet=True)
        if self._prepare_stock_cache is not None:
            self._prepare_stock_cache(arguments)
        with self._native_linears():
            if compressed is not None:
                return run_stock_compressed(self.model, method, input_ids, arguments, compressed, self.stats)
            return run_stock(self.model, method, input_ids, arguments, self.stats)

    def _would_compile(self, request: Request) -> bool:
        """Whether stock `generate` compiles this call for an accelerator, as it does with a static cache."""
        has_cache = request.inputs.get(CACHE) is not None
        is_off_cpu = self.model.device.type not in ("cpu", "meta")
        return has_cache and is_off_cpu and self.model._valid_auto_compile_criteria(request.inputs, request.config)

    def encode_media(self, *arguments: Any) -> Any:
        """Stands in for the method in which stock `generate` runs a model's image encoder."""
        with self._native_linears():
            return getattr(self.model, _MEDIA_METHOD)(*arguments)

    def _native_linears(self) -> AbstractContextManager[Any]:
        return nullcontext() if self.declined else native_linears(self.model, choose_backend(self.model, self.kernels))

    def fall_back(self, reason: str, *, quiet: bool = False) -> None:
        self.stats.fallback, self.stats.backend = reason, "stock"
        if not quiet:
            self.attachment.warn_once(reason)


def check_compressor(compressor: Any) -> None:
    if not callable(getattr(compressor, "compress_ids", None)):
        raise ValueError(f"the compressor must come from load_compressor, not be a {type(compressor).__name__}")


def _hub_entry(function: Any) -> Any:
    """Our entry, if this is nothing more. `functools.wraps` copies the mark, so the mark names its function."""
    if isinstance(function, functools.partial) and not function.args and function.keywords.keys() <= {"model"}:
        function = function.func
    return function if function is not None and getattr(function, HUB_ENTRY, None) is function else None


def route(model: Any, attachment: Attachment, *args: Any, **kwargs: Any) -> Any:
    """An attached model's `generate`. Our own `custom_generate` repository is not treated as a stranger's."""
    repository, replaced = kwargs.get("custom_generate"), attachment.replaced.get("generate")
    entry = _hub_entry(replaced)
    foreign = None if entry else replaced
    if repository is not None and foreign is None:
        trusted = isinstance(repository, str) and kwargs.get("trust_remote_code") is True
        if entry := trusted and _hub_entry(model.load_custom_generate(repository, trust_remote_code=True)):
            del kwargs["custom_generate"], kwargs["trust_remote_code"]
    return entry(model, *args, **kwargs) if entry else generate(model, attachment, foreign, *args, **kwargs)


def generate(model: Any, attachment: Attachment, foreign: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Run a call on our loop, unless it is for `foreign`, a `generate` of someone else's, or names a custom one."""
    if len(args) > STOCK_ARGUMENTS.index("assistant_model"):
        args, kwargs = (), {**dict(zip(STOCK_ARGUMENTS, args, strict=False)), **kwargs}
    if foreign is None and kwargs.get("custom_generate") is None:
        return _generate_here(model, attachment, args, kwargs)
    return _hand_over(model, attachment, foreign or MethodType(type(model).generate, model), args, kwargs)


def _hand_over(model: Any, attachment: Attachment, other: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    ours = {name: kwargs[name] for name in _OUR_ARGUMENTS if name in kwargs}
    kwargs.pop("tree_size", None)  # it needs a drafter, which our entry would bring if the call came back to it
    call = _read_arguments(model, attachment, kwargs)
    refusal = "a prompt compressor cannot be combined with a custom generate"
    if call.compressor is not None and not attachment.has_met_hub_entry:
        raise ValueError(refusal)
    with handed_over(attachment, ours) as handover:
        try:
            with call.stats.timing("total"):
                output = other(*args, **kwargs)
            if not handover.came_back:
                if call.compressor is not None:
                    raise ValueError(refusal)
                _count_stock_tokens(call, args, kwargs, output)
            return output
        finally:
            if not handover.came_back:
                call.fall_back(call.declined or "a custom generate was given", quiet=bool(call.declined))
                attachment.record(call.stats)


def _generate_here(model: Any, attachment: Attachment, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run a call through stock `generate`, with our loop in place of its decoding method."""
    call = _read_arguments(model, attachment, kwargs)
    if call.compressor is not None and kwargs.get("cache_implementation") == "paged":
        raise ValueError("a prompt compressor cannot be combined with a paged cache")
    if (streamer := kwargs.get("streamer")) is not None:
        kwargs["streamer"] = HeldStreamer(streamer)
    try:
        with call.stats.timing("total"):
            if call.declined and call.compressor is None:
                call.fall_back(call.declined, quiet=True)
                output = type(model).generate(model, *args, **kwargs)
            else:
                output = type(model).generate(_shell(call), *args, **kwargs)
                if not call.decoded:
                    call.fall_back("this decoding mode has neither drafting nor compression")
            if not call.decoded:
                _count_stock_tokens(call, args, kwargs, output)
            return output
    finally:
        attachment.record(call.stats)
        if streamer is not None:
            kwargs["streamer"].release(functools.partial(attachment.remember_in_this_thread, call.stats))


def _count_stock_tokens(call: Call, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
    input_ids = args[0] if args else kwargs.get("input_ids", kwargs.get("inputs"))
    count_stock_tokens(call.model, input_ids, kwargs.get("attention_mask"), output, call.stats)


def _read_arguments(model: Any, attachment: Attachment, kwargs: dict[str, Any]) -> Call:
    """Take our arguments out of `kwargs`. A per-call argument beats the default, and False turns the default off."""
    defaults = attachment.defaults or Defaults()
    assistant, compressor, tree_size, draft_text, question = (kwargs.pop(name, None) for name in _OUR_ARGUMENTS)

    if compressor is False:
        compressor = question = None
    elif compressor is None:
        compressor = defaults.compressor
    if compressor is not None:
        check_compressor(compressor)
        for name in ("inputs_embeds", "position_ids"):
            if kwargs.get(name) is not None:
                raise ValueError(f"a prompt compressor cannot be combined with {name}")
    elif question is not None:
        raise ValueError("question= needs a prompt compressor")

    declined = None
    drafter = defaults.drafter if assistant is None else assistant if isinstance(assistant, Drafter) else None
    if drafter is None and assistant is not None and assistant is not False:
        if not hasattr(assistant, "generate"):
            raise ValueError(f"assistant_model must be a drafter, a model or False, not {type(assistant).__name__}")
        if tree_size is not None or draft_text is not None:
            raise ValueError("tree_size and draft_text need a drafter: wrap the assistant in ModelDrafter")
        kwargs["assistant_model"], declined = assistant, "a stock assistant model was given"
    elif attachment.defaults is None and drafter is None and compressor is None and draft_text is None:
        declined = "the model is not enabled, and no drafter was given"

    draft_config, prefixes = None, attachment.prefixes_for(drafter)
    if drafter is not None or draft_text is not None:
        drafter = drafter or NoDrafter()
        draft_config = DraftConfig(drafter, bound_target(drafter, model, kwargs.get("tokenizer")), prefixes=prefixes)
        if tree_size is not None:
            draft_config.tree_size = check_count("tree_size", tree_size, 1, MAX_NODES)
        if draft_text is not None:
            draft_config.shared_sources = [TextSource(_index_text(draft_text, draft_config.target))]
    elif tree_size is not None and assistant is not False:
        raise ValueError("tree_size needs a drafter")
    return Call(model, attachment, Stats(), draft_config, compressor, question, defaults.kernels, prefixes, declined)


def _index_text(given: Any, target: Target) -> SuffixIndex:
    """Index a string or token ids, or a list of those."""
    texts = given.tolist() if isinstance(given, Tensor) else given
    if not isinstance(texts, list | tuple) or (texts and isinstance(texts[0], int)):
        texts = [texts]
    index, room = SuffixIndex(), MAX_DRAFT_TEXT_TOKENS
    for text in texts:
        if isinstance(text, str) and len(text) <= 8 * room:
            text = target.require_tokenizer("draft_text").encode(text, add_special_tokens=False, verbose=False)
        elif not isinstance(text, str) and not (isinstance(text, list | tuple) and all(type(t) is int for t in text)):
            raise ValueError("draft_text must be a string, token ids, or a list of those")
        if (room := room - len(text)) < 0:
            raise ValueError(f"draft_text may hold at most {MAX_DRAFT_TEXT_TOKENS:,} tokens")
        index.add(text)
    return index


def _shell(call: Call) -> Any:
    """The model under a subclass whose decoding methods are the call's. The two share one set of attributes."""
    cls: type = type(call.model)
    shell: Any = object.__new__(_shell_class(cls))
    object.__setattr__(shell, "__dict__", vars(call.model))
    object.__setattr__(shell, "_specprefill_call", call)
    return shell


@functools.cache
def _shell_class(cls: Any) -> type:
    def override(name: str) -> Callable[..., Any]:
        @functools.wraps(getattr(cls, name))  # stock generate reads the signature
        def method(self: Any, input_ids: Tensor, **arguments: Any) -> Any:
            return self._specprefill_call.decode(name, input_ids, **arguments)

        return method

    namespace = {
        "__module__": cls.__module__,
        "__slots__": ("_specprefill_call",),
        # Token healing calls `generate` from inside `generate`, and means the stock one.
        "generate": property(lambda self: MethodType(cls.generate, self._specprefill_call.model)),
        _MEDIA_METHOD: property(lambda self: self._specprefill_call.encode_media),
        **{name: override(name) for name in _DECODING_METHODS},
    }
    if cls._prepare_cache_for_generation is GenerationMixin._prepare_cache_for_generation:
        namespace["_prepare_cache_for_generation"] = property(lambda self: self._specprefill_call.prepare_cache)
    return type(cls)(cls.__name__, (cls,), namespace)
