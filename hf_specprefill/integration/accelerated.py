"""Turning what stock `generate` has prepared into a prefill and a run of the decoding loop, and its result back."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from transformers import MaxTimeCriteria
from transformers.generation import GenerateDecoderOnlyOutput

from ..compat.versions import CACHE
from ..decoding.choices import Choices
from ..decoding.draft_config import DraftConfig
from ..decoding.drafts import Drafts, NoDrafts
from ..decoding.loop import decode
from ..decoding.preview import Preview
from ..decoding.row import Row
from ..decoding.self_drafts import SelfDrafts
from ..decoding.stats import Stats
from ..decoding.tensor_parallel import TensorParallel
from ..decoding.transcript import Transcript
from ..decoding.verifier import Verifier
from ..drafters import Needs
from ..engine.cache.prefixes import PrefixCache
from ..engine.cache.transformers_cache import cached_length, export_cache, import_cache
from ..engine.engine import Engine
from ..engine.passes import PassOptions
from ..engine.prefill import Prefill, Prompt
from ..engine.runners.draft_copy import Q4DraftRunner
from ..errors import Unsupported
from ..models.families import check_mask, check_positions, counts_padding, max_positions
from .media import StockPrefill, has_media

if TYPE_CHECKING:
    from ..compression import CompressedPrompt

_RESERVED = 1024  # new tokens for which a state has room from the start


@dataclass(frozen=True)
class Request:
    """What stock `generate` gives to a decoding method, and the compressed prompts if there are any."""

    input_ids: Tensor
    processors: Any
    criteria: Any
    config: Any
    inputs: dict[str, Any]
    compressed: list[CompressedPrompt] | None

    @classmethod
    def of(cls, input_ids: Tensor, arguments: dict[str, Any], compressed: list[CompressedPrompt] | None) -> Request:
        inputs = dict(arguments)
        processors, criteria = inputs.pop("logits_processor"), inputs.pop("stopping_criteria")
        return cls(input_ids, processors, criteria, inputs.pop("generation_config"), inputs, compressed)


class AcceleratedCall:
    """Creating one and its `prefill` may raise `Unsupported`, with nothing of the caller's changed."""

    def __init__(
        self,
        model: Any,
        engine: Engine,
        prefixes: PrefixCache | None,
        draft_config: DraftConfig | None,
        request: Request,
        stats: Stats,
        copy: Q4DraftRunner | None = None,
    ) -> None:
        config, cache = request.config, request.inputs.get(CACHE)
        self._engine, self._config, self._stats, self._streamer = engine, config, stats, request.inputs.get("streamer")
        self._transcript = Transcript(request.input_ids, request.processors, request.criteria, config, self._streamer)
        max_new_tokens = self._transcript.max_new_tokens
        is_wanted = config.return_dict_in_generate or getattr(cache, "_is_user_defined", False)
        self._cache = cache if is_wanted and request.compressed is None else None

        self._past = cached_length(cache, engine.layers)
        self._mask = _full_mask(request.input_ids, request.inputs.get("attention_mask"), config, self._past)
        check_mask(model, engine.layers, self._mask, config.prefill_chunk_size)
        is_multimodal = has_media(model, request.inputs)
        self._texts, self._prompts = _split_rows(request, self._mask, self._past, is_multimodal)
        check_positions(
            model.config,
            min(prompt.positions[0 if config.prefill_chunk_size or self._past else -1] for prompt in self._prompts) + 1,
            max(prompt.n_positions for prompt in self._prompts) + max_new_tokens,
        )
        if self._past and not is_multimodal:
            states = import_cache(cache, self._mask[:, : self._past], engine.layers, engine.narrow_cache_dtype)
            for prompt, state in zip(self._prompts, states, strict=True):
                prompt.state = state
        if counts_padding(model.config, self._mask.shape[1] + max_new_tokens) and not self._mask.all():
            prefixes = None
            for prompt, n_padding in zip(self._prompts, (~self._mask).sum(1).tolist(), strict=True):
                prompt.state.n_padding = n_padding

        needs = Needs() if draft_config is None else draft_config.drafter.needs
        ranks = None
        if engine.is_sharded:
            if needs.layers or needs.readers:
                raise Unsupported("a head cannot draft for a model that is sharded over processes")
            if any(type(criterion) is MaxTimeCriteria for criterion in request.criteria):
                raise Unsupported("with max_time, the processes of a sharded model could stop at different tokens")
            ranks, prefixes = TensorParallel(), None  # the processes might not keep the same prefixes
            ranks.begin(
                [prompt.token_keys for prompt in self._prompts], self._transcript.device, self._transcript.sampled
            )
            draft_config = draft_config if ranks.is_first else None
        for prompt in self._prompts:
            prompt.spec_token = needs.spec_token is not None and prompt.positions[-1] + 1 < (
                max_positions(model) or sys.maxsize
            )
        options = PassOptions(tapped=needs.layers, spec_token_embedding=needs.spec_token)
        room = min(max_new_tokens, _RESERVED)
        self._choices = Choices(self._transcript) if self._transcript.needs_choices else None
        self._verifier, self._drafts = Verifier(engine, options, stats, self._choices, ranks), NoDrafts()
        if draft_config is not None:
            sampled = self._transcript.sampled
            self_drafts = SelfDrafts(copy, Preview(self._transcript, engine.backend)) if copy else None
            self._drafts = Drafts(
                draft_config,
                model,
                engine,
                stats,
                max_new_tokens=max_new_tokens,
                sampled=sampled,
                self_drafts=self_drafts,
            )
        self._prefill: Prefill | StockPrefill
        if is_multimodal:
            self._prefill = StockPrefill(
                model, engine, self._prompts, request.input_ids, self._mask, config, request.inputs
            )
        else:
            chunk_size, reader = config.prefill_chunk_size, self._drafts.read_prompt if needs.readers else None
            self._prefill = Prefill(
                engine, prefixes, self._prompts, options, room=room, chunk_size=chunk_size, reader=reader
            )

    def prefill(self) -> None:
        stats = self._stats
        with stats.timing("prefill"):
            self._prefill.run()
        stats.backend, stats.prompt_tokens = self._backend_name(), sum(map(len, self._texts))
        stats.reused_tokens = sum(prompt.n_reused for prompt in self._prompts)
        stats.prefilled_tokens = sum(len(prompt.tokens) for prompt in self._prompts) - stats.reused_tokens

    def decode(self) -> Any:
        transcript = self._transcript
        exposed = self._cache is not None or transcript.scores is not None or transcript.logits is not None
        try:
            with self._stats.timing("prefill"):
                checked = self._verifier.prefilled(self._prompts)
            rows = [
                Row(index, self._texts[index], prompt.state, prompt.positions[-1], checked[index])
                for index, prompt in enumerate(self._prompts)
            ]
            decode(rows, transcript, self._drafts, self._verifier, self._stats, exposed=exposed)
            self._stats.backend = self._backend_name()  # a kernel may have failed meanwhile
            if self._cache is not None:
                self._export_cache()
        finally:
            if self._choices is not None:
                self._choices.close()
            self._prefill.close()
        if self._streamer is not None:
            self._streamer.end()
        if not self._config.return_dict_in_generate:
            return transcript.sequences
        return GenerateDecoderOnlyOutput(
            sequences=transcript.sequences, scores=transcript.scores, logits=transcript.logits, **{CACHE: self._cache}
        )

    def _backend_name(self) -> str:
        return self._engine.backend.name_for([layer.buffers for layer in self._prompts[0].state.layers.values()])

    def _export_cache(self) -> None:
        mask = torch.cat([self._mask, self._mask.new_ones(len(self._mask), self._transcript.steps - 1)], 1)
        if consume := not self._prefill.will_keep:
            self._prefill.close(keep=False)
        states, engine = [prompt.state for prompt in self._prompts], self._engine
        export_cache(states, mask, self._past, self._cache, engine.layers, engine.narrow_cache_dtype, consume=consume)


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


def _split_rows(request: Request, mask: Tensor, past: int, is_multimodal: bool) -> tuple[list[list[int]], list[Prompt]]:
    """For each row, the caller's tokens without padding, and what the prefill is to read."""
    position_ids, n_uncached = request.inputs.get("position_ids"), mask.shape[1] - past
    if position_ids is not None and position_ids.ndim == 3:
        # The last three axes are time, height and width, which are equal in text. After an image we need only the end.
        axes = position_ids[-3:, :, -1 if is_multimodal else -n_uncached :]
        position_ids = position_ids[-1] if (axes == axes[0]).all() else None
    if position_ids is None or position_ids.ndim != 2 or position_ids.shape[1] < n_uncached:
        raise Unsupported("the position ids are not one number for each token")
    input_ids, masks = request.input_ids.cpu().numpy(), mask.numpy()
    position_ids = position_ids.cpu().expand(len(mask), -1).numpy()
    texts, prompts = [], []
    for index, (tokens, positions, real) in enumerate(zip(input_ids, position_ids, masks, strict=True)):
        texts.append(tokens[real[-len(tokens) :]].tolist())
        if request.compressed is None:
            prompts.append(
                Prompt(tokens[-n_uncached:][real[past:]].tolist(), positions[-n_uncached:][real[past:]].tolist())
            )
        else:
            short = request.compressed[index]
            prompts.append(Prompt(list(short.token_ids), list(short.positions or range(len(short.token_ids)))))
    return texts, prompts
