"""LLMLingua's `PromptCompressor`, for programs that were written against it."""

from __future__ import annotations

import json
import math
import os
import re
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import torch
import yaml

from ..checks import check_count, check_flag, check_number
from ..compression import Compressor, load_compressor
from ..compression.options import check_text
from ..textfiles import read_text

_DOLLARS_PER_TOKEN = 0.06 / 1000  # the price behind LLMLingua's "saving"
_QUOTED_WORDS = 3
_SEGMENT = re.compile(r"<llmlingua\s*((?:,\s*\w+\s*=\s*[\w.]+\s*)*)>(.*?)</llmlingua>", re.DOTALL)

# LLMLingua's options that have no meaning here, with its defaults. A program may spell a default out.
_DEFAULTS: dict[str, Any] = {
    **dict.fromkeys(("model_config", "open_api_config", "llmlingua2_config"), {}),  # noqa: RUF024
    **dict.fromkeys(("use_llmlingua2", "use_slingua", "use_sentence_level_filter", "keep_split"), False),
    **dict.fromkeys(("condition_compare", "add_instruction", "return_word_label"), False),
    **dict.fromkeys(("force_reserve_digit", "drop_consecutive"), False),
    **dict.fromkeys(("use_context_level_filter", "use_token_level_filter", "strict_preserve_uncompressed"), True),
    **dict.fromkeys(("force_context_number", "context_segs", "context_segs_rate", "context_segs_compress")),
    **dict.fromkeys(("keep_first_sentence", "keep_last_sentence", "keep_sentence_number"), 0),
    **dict.fromkeys(("target_context", "context_level_target_token"), -1),
    "rate": 0.5,
    "target_token": -1,
    "force_context_ids": None,
    "use_keyvalue_level_filter": False,
    "reorder_keyvalue": "original",
    "iterative_size": 200,
    "high_priority_bonus": 100,
    "context_budget": "+100",
    "token_budget_ratio": 1.4,
    "condition_in_question": "none",
    "reorder_context": "original",
    "dynamic_context_compression_ratio": 0.0,
    "rank_method": "llmlingua",
    "context_level_rate": 1.0,
    "word_sep": "\t\t|\t\t",
    "label_sep": " ",
    "token_to_word": "mean",
    "force_tokens": [],
    "chunk_end_tokens": [".", "\n"],
}


class PromptCompressor:
    """`model_name` is the scorer, by default on the accelerator. For other settings, pass a `compressor`."""

    def __init__(
        self,
        model_name: str | None = None,
        device_map: str | None = None,
        *,
        compressor: Compressor | None = None,
        **others: Any,
    ) -> None:
        _refuse(others)
        device = device_map or (torch.accelerator.is_available() and torch.accelerator.current_accelerator()) or "cpu"
        self.compressor = compressor or load_compressor(scorer=model_name, device=device)

    def compress_prompt(
        self,
        context: str | Sequence[str],
        instruction: str = "",
        question: str = "",
        rate: float = 0.5,
        target_token: float = -1,
        *,
        force_context_ids: Sequence[int] | None = None,
        concate_question: bool = True,
        **others: Any,
    ) -> dict[str, Any]:
        """Shorten the context until the whole prompt has at most `target_token` tokens, or else `rate` of its own.

        If the instruction and the question leave no room in `target_token`, it bounds the context alone, as it always
        does in LLMLingua. The contexts in `force_context_ids` are shortened too, but never dropped.
        """
        _refuse(others)
        texts, count = _texts(context, instruction, question), self.compressor.count_tokens
        asked = question * check_flag("concate_question", concate_question)
        forced = [check_count("each of force_context_ids", one, 0, len(texts) - 1) for one in force_context_ids or ()]
        original = count(_join(instruction, *texts, question))
        is_share = target_token == -1
        limit = check_number("rate", rate, 0, 1) * original if is_share else check_number("target_token", target_token)
        kept = self._fit(texts, question, forced, math.floor(limit), (instruction, asked)) if any(texts) else texts
        if kept is None and not is_share:
            kept = self._fit(texts, question, forced, math.floor(limit), ("", ""))
        if kept is None:
            raise ValueError(f"{math.floor(limit)} tokens leave no room for the context")
        return self._result(_join(instruction, *kept, asked), kept, original)

    __call__ = compress_prompt

    def structured_compress_prompt(
        self,
        context: str | Sequence[str],
        instruction: str = "",
        question: str = "",
        rate: float = 0.5,
        target_token: float = -1,
        *,
        concate_question: bool = True,
        **others: Any,
    ) -> dict[str, Any]:
        """Shorten each `<llmlingua, rate=0.4>` segment to its rate, and leave `<llmlingua, compress=False>` ones whole.

        Other text gets `rate`. With `target_token`, all rates fall together until the context has no more tokens.
        """
        _refuse(others)
        count = self.compressor.count_tokens
        contexts = [
            _segments(text, check_number("rate", rate, 0, 1)) for text in _texts(context, instruction, question)
        ]
        limit = math.inf if target_token == -1 else check_number("target_token", target_token)
        whole = ["".join(text for text, _ in segments) for segments in contexts]
        scale = 1.0
        while True:
            kept = [
                "".join(text if share is None else self._shorten(text, question, scale * share) for text, share in one)
                for one in contexts
            ]
            if (tokens := count(_join(*kept))) <= limit:
                break
            if scale == 0:
                raise ValueError(f"{math.floor(limit)} tokens leave no room beside the segments that are never cut")
            scale = max(0.0, min(scale * limit / tokens, scale - 0.05))
        prompt = _join(instruction, *kept, question * check_flag("concate_question", concate_question))
        return self._result(prompt, kept, count(_join(instruction, *whole, question)))

    def compress_json(
        self, json_data: Mapping[str, Any], json_config: Any, instruction: str = "", question: str = "", **others: Any
    ) -> dict[str, Any]:
        """Shorten each value as `json_config`, a dict or a YAML file, says by `rate`, `compress` and `pair_remove`.

        Values keep their types, so `value_type` is not needed. `compressed_prompt` is the shortened dict.
        """
        _refuse(others)
        check_text("the prompt", instruction, question)
        config = _read_yaml(json_config) if isinstance(json_config, str | os.PathLike) else json_config
        if not (isinstance(json_data, Mapping) and isinstance(config, Mapping) and json_data.keys() == config.keys()):
            raise ValueError("json_data and json_config must be dicts with the same keys")
        kept, mark = {}, self.compressor.options.delimiter.strip()
        for key, value in json_data.items():
            if not isinstance(settings := config[key], Mapping):
                raise ValueError(f"the settings of {key!r} must be a dict of rate, compress and pair_remove")
            rate = check_number(f"the rate of {key!r}", settings.get("rate", 1), 0, 1)
            if settings.get("compress", True) and isinstance(value, str | list | tuple | dict) and value:
                nothing: Any = mark if isinstance(value, str) else {mark: mark} if isinstance(value, dict) else [mark]
                if isinstance(value, str):
                    value = self._shorten(value, question, rate)
                else:
                    text = self._shorten(json.dumps(value, ensure_ascii=False), question, rate)
                    value = nothing if text == mark else json.loads(text)
                if value == nothing and settings.get("pair_remove"):
                    continue
            kept[key] = value
        before, after = (json.dumps(dict(data), ensure_ascii=False) for data in (json_data, kept))
        return {**self._result(after, [after], self.compressor.count_tokens(before)), "compressed_prompt": kept}

    def recover(self, original_prompt: str, compressed_prompt: str, response: str) -> str:
        """The response, with the dropped text put back wherever it quotes the compressed prompt across a cut."""
        check_text("the prompts and the response", original_prompt, compressed_prompt, response)
        mark = self.compressor.options.delimiter.strip()
        places, end = [], 0
        for part in filter(None, map(str.strip, compressed_prompt.split(mark) if mark else ())):
            if (start := original_prompt.find(part, end)) >= 0:
                places.append((start, end := start + len(part)))
        for (start, end), (resume, stop) in pairwise(places):
            before = r"\s+".join(map(re.escape, original_prompt[start:end].split()[-_QUOTED_WORDS:]))
            after = r"\s+".join(map(re.escape, original_prompt[resume:stop].split()[:_QUOTED_WORDS]))
            dropped = original_prompt[end:resume].replace("\\", "\\\\")
            response = re.sub(rf"({before})\s*(?:{re.escape(mark)})?\s*(?={after})", rf"\g<1>{dropped}", response)
        return response

    def get_token_length(self, text: str, add_special_tokens: bool = True, use_oai_tokenizer: bool = False) -> int:
        """The tokens of a text as the limits count them, which is without special tokens."""
        _refuse({"use_oai_tokenizer": True} if use_oai_tokenizer else {})
        check_text("the text", text)
        return self.compressor.count_tokens(text)

    def _fit(
        self, texts: list[str], question: str, forced: list[int], limit: int, frame: tuple[str, str]
    ) -> list[str] | None:
        """The contexts, shortened until they and the two texts around them fit, or None if too little would be left."""
        count = self.compressor.count_tokens
        room, kept = limit - count(_join(*frame)), texts
        while (tokens := count(_join(frame[0], *kept, frame[1]))) > limit:
            room -= 0 if kept is texts else tokens - limit  # tokens can merge or split where the parts meet
            if room < 1:
                return None
            compressor = self.compressor.with_options(keep=None, max_prompt_tokens=room + count(question))
            kept = compressor.compress(texts, question, require=forced).texts
        return kept if any(kept) and all(kept[one] or not texts[one].strip() for one in forced) else None

    def _shorten(self, text: str, question: str, rate: float) -> str:
        """A text at a rate, with the white space at its ends. If nothing fits, the mark of a cut stands for it."""
        if rate >= 1 or not (bare := text.strip()):
            return text
        kept = self.compressor.with_options(keep=rate).compress(bare, question).text if rate else ""
        return text.replace(bare, kept or self.compressor.options.delimiter.strip(), 1)

    def _result(self, prompt: str, contexts: list[str], original: int) -> dict[str, Any]:
        tokens = self.compressor.count_tokens(prompt)
        return {
            "compressed_prompt": prompt,
            "compressed_prompt_list": contexts,
            "origin_tokens": original,
            "compressed_tokens": tokens,
            "ratio": f"{original / tokens if tokens else 1:.1f}x",
            "rate": f"{tokens / original if original else 1:.1%}",
            "saving": f", Saving ${(original - tokens) * _DOLLARS_PER_TOKEN:.1f} in GPT-4.",
        }


def _texts(context: Any, instruction: str, question: str) -> list[str]:
    texts = list(context) if isinstance(context, list | tuple) else [context]
    check_text("the prompt", instruction, question, *texts)
    return texts


def _join(*parts: str) -> str:
    return "\n\n".join(filter(None, parts))


def _segments(text: str, rate: float) -> list[tuple[str, float | None]]:
    """The parts of a tagged text, each with its rate, or None if it stays whole."""
    parts = _SEGMENT.split(text)
    if any("<llmlingua" in part or "</llmlingua" in part for part in parts):
        raise ValueError("an <llmlingua> tag is nested, misspelt or not closed")
    segments: list[tuple[str, float | None]] = [(parts[0], rate)]
    for attributes, inside, after in zip(parts[1::3], parts[2::3], parts[3::3], strict=True):
        settings = dict(re.findall(r"(\w+)\s*=\s*([\w.]+)", attributes))
        if settings.keys() - {"rate", "compress"} or not re.fullmatch(r"\d*\.?\d+", settings.get("rate", "1")):
            raise ValueError(
                f"an <llmlingua> tag takes a rate and compress=True or False, not {attributes[1:].strip()}"
            )
        share = check_number("a segment's rate", float(settings.get("rate", rate)), 0, 1)
        segments += [(inside, None if settings.get("compress", "").lower() == "false" else share), (after, rate)]
    return segments


def _read_yaml(path: str | os.PathLike[str]) -> Any:
    try:
        return yaml.safe_load(read_text(path))
    except yaml.YAMLError as error:
        raise ValueError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None


def _refuse(options: dict[str, Any]) -> None:
    if unknown := sorted(name for name, value in options.items() if name not in _DEFAULTS or value != _DEFAULTS[name]):
        raise ValueError(f"hf_specprefill does not have LLMLingua's option {', '.join(unknown)}: remove it")
