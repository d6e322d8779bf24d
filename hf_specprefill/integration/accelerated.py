"""Turning what stock `generate` has prepared into a run of the decoding loop, and its result back."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from transformers.generation import GenerateDecoderOnlyOutput

from ..models.families import check_positions
from ..compat.versions import CACHE
from ..errors import Unsupported
from ..decoding.loop import decode
from ..decoding.row import Row
from ..decoding.transcript import Transcript
from ..decoding.verifier import Verifier
from ..kernels.packed import PackedModel
from .caches import cached_length, export_cache, import_cache

if TYPE_CHECKING:
    from ..compression import CompressedPrompt
    from .call import Call


class AcceleratedCall:
    """Creating one runs the prefill. That may raise `Unsupported`, with nothing of the caller's changed."""

    def __init__(
        self,
        call: Call,
        input_ids: Tensor,
        processors: Any,
        criteria: Any,
        config: Any,
        inputs: dict[str, Any],
        compressed: list[CompressedPrompt] | None,
    ) -> None:
        model, self._stats = call.model, call.stats
        self._config, self._streamer = config, inputs.get("streamer")
        self._transcript = Transcript(input_ids, processors, criteria, config, self._streamer)
        max_new_tokens = max(1, (criteria.max_length or config.max_length) - input_ids.shape[1])

        with self._stats.timing("prefill"):
            layers = () if call.speculation is None else sorted(call.speculation.drafter.needs.layers)
            self._packed = PackedModel(model, rows=len(input_ids), kernels=call.kernels, tapped=layers)
            cache = inputs.get(CACHE)
            self._past = cached_length(cache)
            self._mask = _full_mask(input_ids, inputs.get("attention_mask"), config, self._past)
            if any(self._packed.windows) and (self._mask[:, :-1] & ~self._mask[:, 1:]).any():
                raise Unsupported("the attention mask has holes, which a sliding window would count")
            self._rows = _make_rows(input_ids, self._mask, inputs.get("position_ids"), self._past, compressed)
            check_positions(
                model.config,
                min(row.positions[0 if config.prefill_chunk_size or self._past else -1] for row in self._rows) + 1,
                max(max(row.positions) for row in self._rows) + 1 + max_new_tokens,
            )
            wanted = config.return_dict_in_generate or getattr(cache, "_is_user_defined", False)
            self._cache = cache if wanted and compressed is None else None
            if self._past:
                import_cache(cache, self._mask[:, : self._past], self._packed.cache)
            self._verifier = Verifier(
                model,
                self._packed,
                call.speculation,
                self._stats,
                max_new_tokens=max_new_tokens,
                sampled=self._transcript.sampled,
            )
            self._verifier.prefill(self._rows, config.prefill_chunk_size)
        self._stats.prompt_tokens = sum(len(row.prompt) for row in self._rows)
        self._stats.backend = self._packed.backend.name

    def run(self) -> Any:
        transcript = self._transcript
        exposed = self._cache is not None or transcript.scores is not None or transcript.logits is not None
        decode(self._rows, transcript, self._verifier, self._stats, exposed=exposed)
        if self._streamer is not None:
            self._streamer.end()
        if self._cache is not None:
            mask = torch.cat([self._mask, self._mask.new_ones(len(self._mask), transcript.steps - 1)], 1)
            export_cache(self._packed.cache, mask, self._past, self._cache)
        if not self._config.return_dict_in_generate:
            return transcript.sequences
        return GenerateDecoderOnlyOutput(
            sequences=transcript.sequences, scores=transcript.scores, logits=transcript.logits, **{CACHE: self._cache}
        )


def _full_mask(input_ids: Tensor, given: Tensor | None, config: Any, past: int) -> Tensor:
    """Which of the cached and new columns hold real tokens, as booleans on the CPU."""
    rows, columns = input_ids.shape
    if given is None:  # stock generate drops a mask of ones
        given = torch.ones(rows, getattr(config, "_mask_length", columns), dtype=torch.bool, device="cpu")
    mask = given.to("cpu", torch.bool)
    # The caller passes either the whole text again, or only what follows the cache.
    if len(mask) != rows or mask.shape[1] not in (columns, past + columns) or mask.shape[1] <= past:
        raise Unsupported("the lengths of the input, its mask and the cache do not add up")
    if not mask[:, -1].all():
        raise Unsupported("the batch is padded on the right")
    return mask


def _make_rows(
    input_ids: Tensor, mask: Tensor, position_ids: Tensor | None, past: int, compressed: list[CompressedPrompt] | None
) -> list[Row]:
    unread = mask.shape[1] - past
    if position_ids is None or position_ids.ndim != 2 or position_ids.shape[1] < unread:
        raise Unsupported("the position ids are not one number for each token")
    rows = []
    for index, (tokens, positions) in enumerate(
        zip(input_ids.cpu(), position_ids.cpu().expand(len(mask), -1), strict=True)
    ):
        real = mask[index, past:]
        prompt = tokens[mask[index, -len(tokens) :]].tolist()
        row = Row(index, prompt, tokens[-unread:][real].tolist(), positions[-unread:][real].tolist())
        if compressed is not None:
            row.unread = list(compressed[index].token_ids)
            row.positions = list(compressed[index].positions or range(len(row.unread)))
        rows.append(row)
    return rows
