"""Which options of `generate` the drafting loop honours. An option that is not listed here means stock generation."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ..errors import Unsupported
from .versions import CACHE

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_MEDIA = re.compile(r"pixel|image|video|audio|feature|grid|spatial|input_values|^mm_|token_type")

# Transformers turns most of these into the processors and criteria that the loop runs. The rest are the loop's own
# job, or only have an effect together with one of the fallbacks below.
SUPPORTED = frozenset(
    """
    assistant_confidence_threshold assistant_ensemble_weight assistant_lookbehind bad_words_ids begin_suppress_tokens
    bos_token_id cache_config compile_config continuous_batching_config decoder_start_token_id disable_compile
    diversity_penalty do_sample early_stopping encoder_no_repeat_ngram_size encoder_repetition_penalty eos_token_id
    epsilon_cutoff eta_cutoff exponential_decay_length_penalty forced_bos_token_id forced_eos_token_id guidance_scale
    length_penalty low_memory max_cache_len max_length max_matching_ngram_size max_new_tokens max_time min_length
    min_new_tokens min_p no_repeat_ngram_size num_assistant_tokens num_assistant_tokens_schedule num_beam_groups
    num_return_sequences output_logits output_scores pad_token_id prefill_chunk_size remove_invalid_values
    renormalize_logits repetition_penalty return_dict_in_generate sequence_bias speculation_type stop_strings
    suppress_tokens target_lookbehind temperature token_healing top_h top_k top_p transformers_version typical_p
    use_cache watermarking_config
    """.split()  # noqa: SIM905
)

# Each with the values, besides None, that leave it switched off.
FALLBACKS: dict[str, tuple[object, ...]] = {
    "assistant_early_exit": (),
    "cache_implementation": ("dynamic", "static", "hybrid", "hybrid_chunked", "sliding_window"),
    "constraints": (),
    "dola_layers": (),
    "force_words_ids": (),
    "is_assistant": (False,),
    "num_beams": (1,),
    "output_attentions": (False,),
    "output_hidden_states": (False,),
    "penalty_alpha": (0,),
    "prompt_lookup_num_tokens": (),
    "use_mtp": (False,),
}

_INPUTS = frozenset({CACHE, "attention_mask", "logits_to_keep", "position_ids", "streamer", "tokenizer", "use_cache"})


def check_options(config: Any, arguments: dict[str, Any], stored: Any) -> None:
    """Raise `Unsupported` for a generation config, or arguments of a decoding method, that the loop would ignore.

    `stored` is the model's own generation config, whose options the caller may never have seen.
    """
    for name, value in vars(config).items():
        if value is None or name in SUPPORTED or name.startswith("_"):
            continue
        if value in FALLBACKS.get(name, ()):
            continue
        origin = " in the model's generation config" if repr(vars(stored).get(name)) == repr(value) else ""
        if name not in FALLBACKS:
            raise Unsupported(f"the generation option {name}{origin} is unknown")
        raise Unsupported(f"{name}={value!r}{origin} is left to stock generation")
    for name, value in arguments.items():
        if name not in _INPUTS and value is not None and value is not False:
            raise Unsupported(f"the argument {name} is left to stock generation")


def end_token_ids(generation_config: Any) -> list[int]:
    """A generation config may name one end token, a list of them, or none."""
    ends = getattr(generation_config, "eos_token_id", None)
    return [ends] if isinstance(ends, int) else list(ends or ())


def media_arguments(model: PreTrainedModel, inputs: dict[str, Any]) -> dict[str, Any]:
    """The arguments that a multimodal model takes besides text, including those that say that there is none."""
    is_wrapper = model.config.get_text_config(decoder=True) is not model.config
    return {name: value for name, value in inputs.items() if is_wrapper and _MEDIA.search(name)}


def has_media(model: PreTrainedModel, inputs: dict[str, Any]) -> bool:
    """Processors and `generate` add token types and an empty dictionary to a call that has only text."""
    # Elsewhere a token type of 0 can mean something, such as PaliGemma's prefix that attends in both directions.
    text_types = ("mm_token_type_ids", "token_type_ids" if model.config.model_type == "gemma3" else None)
    for name, value in media_arguments(model, inputs).items():
        is_empty = value is None or (isinstance(value, Mapping) and all(one is None for one in value.values()))
        if not is_empty and not (name in text_types and not value.any()):
            return True
    return False
