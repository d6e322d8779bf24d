"""One `generate` call on an attached model: our arguments are taken out, and stock `generate` prepares the rest."""

from __future__ import annotations

import functools
import inspect
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from types import MethodType
from typing import TYPE_CHECKING, Any

from torch import Tensor
from transformers import GenerationMixin, PreTrainedModel

from ..checks import check_count
from ..compat.options import check_options, has_media, media_arguments
from ..compat.versions import CACHE
from ..decoding.draft_config import DraftConfig
from ..decoding.stats import Stats
from ..drafters import Drafter
from ..drafters.base import NoDrafter
from ..drafters.costs import MAX_NODES
from ..drafters.suffix import TextSource
from ..engine.cache.prefixes import PrefixAccess
from ..errors import Unsupported
from ..grammars import add_schema
from ..kernels.dispatch import choose_backend
from ..kernels.linears import native_linears
from .arguments import Controls, GenerateArguments
from .attachment import Attachment, Defaults
from .compressed import compress_rows, run_stock_compressed
from .stock_batch import StockBatch
from .streamers import HeldStreamer

if TYPE_CHECKING:
    from ..compression import Compressor

STOCK_ARGUMENTS = list(inspect.signature(GenerationMixin.generate).parameters)[1:]
HANDED_OVER: ContextVar[dict[Attachment, dict[str, Any]]] = ContextVar("handed_over")
"""Our own arguments of a call that someone else's `generate` is running, until the call comes back to us."""

_OUR_ARGUMENTS = ("assistant_model", "prompt_compressor", "tree_size", "draft_text", "question", "json_schema")
_DECODING_METHODS = ("_sample", "_beam_search", "_assisted_decoding")
_MEDIA_METHOD = "_prepare_multimodal_encoder_kwargs_for_generation"


@dataclass
class Call:
    model: PreTrainedModel
    attachment: Attachment
    stats: Stats
    draft_config: DraftConfig | None
    compressor: Compressor | None
    question: str | list[str] | None
    defaults: Defaults
    prefixes: PrefixAccess
    controls: Controls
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
        self.decoded, compressed = True, None
        arguments["logits_processor"][:0] = self.controls.processors
        if self.compressor is not None and has_media(self.model, arguments):
            warnings.warn("hf_specprefill does not compress a prompt with images or audio.", stacklevel=2)
        elif self.compressor is not None:
            with self.stats.timing("compress"):
                compressed = compress_rows(self.compressor, self.question, input_ids, arguments, self.stats)
        if self.declined is None:
            with ExitStack() as exits:
                try:
                    batch = self._prefill(exits, input_ids, arguments, compressed)
                except Unsupported as reason:
                    self.fall_back(str(reason), quiet=arguments["generation_config"].is_assistant)
                else:
                    return batch.decode()
        else:
            self.fall_back(self.declined, quiet=True)
        if self._prepare_stock_cache is not None:
            self._prepare_stock_cache(arguments)
        with self.controls.around_fallback(), self._native_linears():
            if compressed is None:
                output = getattr(type(self.model), method)(self.model, input_ids, **arguments)
            else:
                output = run_stock_compressed(self.model, method, input_ids, arguments, compressed)
        self.count_stock_tokens(input_ids, arguments.get("attention_mask"), output)
        if compressed is not None:
            self.stats.prefilled_tokens = sum(len(prompt.token_ids) for prompt in compressed)
        return output

    def count_stock_tokens(self, input_ids: Any, mask: Any, output: Any) -> None:
        """Fill in the counts that can be read off a stock result. Padding after a row's end counts as new tokens."""
        stats, sequences = self.stats, getattr(output, "sequences", output)
        if all(isinstance(ids, Tensor) and ids.ndim == 2 for ids in (input_ids, sequences)):
            stats.prompt_tokens = stats.prefilled_tokens = input_ids.numel() if mask is None else int(mask.sum())
            stats.new_tokens = sequences[:, 1 if self.model.config.is_encoder_decoder else input_ids.shape[1] :].numel()

    def _prefill(self, exits: ExitStack, input_ids: Tensor, arguments: dict[str, Any], compressed: Any) -> StockBatch:
        model, drafts, inputs = self.model, self.draft_config, dict(arguments)
        processors, criteria, config = map(inputs.pop, ("logits_processor", "stopping_criteria", "generation_config"))
        engine, media = self.attachment.engine.get(model, self.defaults.kernels), media_arguments(model, inputs)
        check_options(config, {name: inputs[name] for name in inputs if name not in media}, model.generation_config)
        is_off_cpu = model.device.type not in ("cpu", "meta")
        may_compile = is_off_cpu and not engine.captures and inputs.get(CACHE) is not None
        if may_compile and model._valid_auto_compile_criteria(inputs, config):
            raise Unsupported("our passes cannot be captured here, so stock's compiled ones are faster")
        extras = compressed, self.defaults.progress, self.controls
        given = GenerateArguments(input_ids, processors, criteria, config, inputs, *extras)
        batch, version = StockBatch(model, engine, given, self.stats), None
        if drafts and drafts.needs.rounded_copy:
            drafts.rounded_copy = self.attachment.rounded_copy(
                engine, drafts.drafter, version := engine.weights.version()
            )
        with self.stats.timing("prefill"):
            batch.prefill(exits, drafts, self.prefixes, version)
        return batch

    def encode_media(self, *arguments: Any) -> Any:
        """Stands in for the method in which stock `generate` runs a model's image encoder."""
        with self._native_linears():
            return getattr(self.model, _MEDIA_METHOD)(*arguments)

    def _native_linears(self) -> AbstractContextManager[Any]:
        model = self.model
        return nullcontext() if self.declined else native_linears(model, choose_backend(model, self.defaults.kernels))

    def fall_back(self, reason: str, *, quiet: bool = False) -> None:
        self.stats.fallback, self.stats.backend = reason, "stock"
        if not quiet:
            self.attachment.warn_once(reason)


def check_compressor(compressor: Any) -> None:
    if not callable(getattr(compressor, "compress_ids", None)):
        raise ValueError(f"the compressor must come from load_compressor, not be a {type(compressor).__name__}")


def route(model: PreTrainedModel, attachment: Attachment, /, *args: Any, **kwargs: Any) -> Any:
    """An attached model's `generate`."""
    return generate(model, attachment, attachment.replaced.get("generate"), *args, **kwargs)


def generate(model: PreTrainedModel, attachment: Attachment, foreign: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Run a call on our loop, unless it is for `foreign`, a `generate` of someone else's, or names a custom one."""
    if len(args) > STOCK_ARGUMENTS.index("assistant_model"):
        args, kwargs = (), {**dict(zip(STOCK_ARGUMENTS, args, strict=False)), **kwargs}
    if foreign is None and kwargs.get("custom_generate") is None:
        return _generate_here(model, attachment, args, kwargs)
    # The other function may be our own `custom_generate`, or a wrapper around that, which then takes the call back.
    ours = {name: kwargs[name] for name in _OUR_ARGUMENTS if kwargs.get(name) is not None}
    kwargs.pop("tree_size", None)  # it needs a drafter, which our entry would bring
    call = _read_arguments(model, attachment, kwargs)
    token = HANDED_OVER.set(pending := {attachment: ours})
    try:
        with call.stats.timing("total"):
            output = (foreign or MethodType(type(model).generate, model))(*args, **kwargs)
        if pending and call.compressor is not None:
            raise ValueError("a prompt compressor cannot be combined with a custom generate")
        _count_call(call, args, kwargs, output)
        return output
    finally:
        HANDED_OVER.reset(token)
        if pending:
            call.fall_back(call.declined or "a custom generate was given", quiet=bool(call.declined))
            attachment.record(call.stats)


def _generate_here(
    model: PreTrainedModel, attachment: Attachment, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Run a call through stock `generate`, with our loop in place of its decoding method."""
    has_schema, call = kwargs.get("json_schema") is not None, _read_arguments(model, attachment, kwargs)
    if (has_schema or call.compressor is not None) and kwargs.get("cache_implementation") == "paged":
        raise ValueError("a prompt compressor or a schema cannot be combined with a paged cache")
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
                _count_call(call, args, kwargs, output)
            return output
    finally:
        attachment.record(call.stats)
        if streamer is not None:
            kwargs["streamer"].release(functools.partial(attachment.remember_in_this_thread, call.stats))


def _count_call(call: Call, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
    input_ids = args[0] if args else kwargs.get("input_ids", kwargs.get("inputs"))
    call.count_stock_tokens(input_ids, kwargs.get("attention_mask"), output)


def _read_arguments(model: PreTrainedModel, attachment: Attachment, kwargs: dict[str, Any]) -> Call:
    """Take our arguments out of `kwargs`. A per-call argument beats the default, and False turns the default off."""
    defaults = attachment.defaults or Defaults()
    assistant, compressor, tree_size, draft_text, question, schema = (kwargs.pop(one, None) for one in _OUR_ARGUMENTS)
    controls: Controls = kwargs.pop("controls", None) or Controls()
    sources: list[Any] = [] if schema is None else [add_schema(schema, model, kwargs).source]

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
    elif attachment.defaults is None and drafter is None and compressor is None and draft_text is None and not sources:
        declined = "the model is not enabled, and no drafter was given"

    drafts = None
    prefixes = controls.prefixes.until_cleared() if controls.prefixes else attachment.prefixes_for(drafter)
    if drafter is not None or draft_text is not None or (sources and assistant is not False):
        drafter = drafter or NoDrafter()
        drafts = DraftConfig(drafter, drafter.bound_to(model, kwargs.get("tokenizer")), None, sources, prefixes)
        if tree_size is not None:
            drafts.tree_size = check_count("tree_size", tree_size, 1, MAX_NODES)
        if draft_text is not None:
            text_source = TextSource(draft_text, drafts.target)
            sources.append(lambda: text_source)
    elif tree_size is not None and assistant is not False:
        raise ValueError("tree_size needs a drafter")
    return Call(model, attachment, Stats(), drafts, compressor, question, defaults, prefixes, controls, declined)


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
