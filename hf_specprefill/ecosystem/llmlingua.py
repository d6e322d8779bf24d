"""LLMLingua's `PromptCompressor`, for programs that were written against it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from ..checks import check_count, check_flag, check_number
from ..compression import Compressor, load_compressor
from ..compression.loading import load_scorer
from ..compression.options import PinnedTooLong, check_text
from ..defaults import DEFAULT_SCORER

_DOLLARS_PER_TOKEN = 0.06 / 1000  # the price behind LLMLingua's "saving"


class PromptCompressor:
    """`model_name` is the scorer, whose tokenizer counts. For other settings, pass a `compressor`."""

    def __init__(
        self,
        model_name: str = DEFAULT_SCORER,
        device_map: str = "cpu",
        *,
        compressor: Compressor | None = None,
        **others: Any,
    ) -> None:
        _refuse(others)
        self.compressor = compressor or load_compressor(scorer=load_scorer(model_name, device_map))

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
        """Shorten the context until the whole prompt has at most `target_token` tokens, or else `rate` of its own."""
        _refuse(others)
        texts: list[Any] = list(context) if isinstance(context, list | tuple) else [context]
        check_text("the prompt", instruction, question, *texts)
        asked, count = question * check_flag("concate_question", concate_question), self.compressor.count_tokens
        forced = [check_count("each of force_context_ids", one, 0, len(texts) - 1) for one in force_context_ids or ()]

        def join(parts: Sequence[Any]) -> str:
            return "\n\n".join(filter(None, [instruction, *parts, asked]))

        original = count(join(texts))
        if target_token == -1:
            target_token = check_number("rate", rate, 0, 1) * original
        limit = math.floor(check_number("target_token", target_token))
        room, kept = limit - count(join([])), texts
        while (tokens := count(join(kept))) > limit:
            room -= 0 if kept is texts else tokens - limit  # tokens can merge or split where the parts meet
            try:
                if room < 1:
                    raise PinnedTooLong
                compressor = self.compressor.with_options(keep=None, max_prompt_tokens=room + count(question))
                kept = compressor.compress(texts, question, [(one, 0, len(texts[one])) for one in forced]).texts
            except PinnedTooLong:
                raise ValueError(f"{limit} tokens leave no room beside the text that is never cut") from None
        return {
            "compressed_prompt": join(kept),
            "compressed_prompt_list": kept,
            "origin_tokens": original,
            "compressed_tokens": tokens,
            "ratio": f"{original / tokens if tokens else 1:.1f}x",
            "rate": f"{tokens / original if original else 1:.1%}",
            "saving": f", Saving ${(original - tokens) * _DOLLARS_PER_TOKEN:.1f} in GPT-4.",
        }

    __call__ = compress_prompt


def _refuse(options: dict[str, Any]) -> None:
    if options:
        raise ValueError(f"hf_specprefill does not have LLMLingua's option {', '.join(sorted(options))}: remove it")
