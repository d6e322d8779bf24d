"""A call of `generate` as requests for the scheduler, and their tokens as the result that stock would give.

The caller's processors, criteria and streamer see what they would see in plain decoding: the padded prompts, and then
one column at a time.
"""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from transformers import MaxLengthCriteria, MaxTimeCriteria, PreTrainedModel
from transformers.generation import GenerateDecoderOnlyOutput

from ..compat.options import has_media
from ..compat.versions import CACHE
from ..decoding.draft_config import DraftConfig
from ..decoding.noise import LONGEST_LEAD, Noise
from ..decoding.processors import are_stateless, are_stock, can_take_any_node, end_tokens, only_count
from ..decoding.request import CallSettings, Request
from ..decoding.sampler import Sampler
from ..decoding.scheduler import Group, Scheduler
from ..decoding.stats import Stats
from ..decoding.tensor_parallel import TensorParallel
from ..decoding.verifier import check_prompts
from ..drafters.weights import Weights
from ..engine.cache.prefixes import PrefixAccess, WeightsVersion
from ..engine.cache.transformers_cache import cached_length, export_cache, import_cache
from ..engine.engine import Engine
from ..engine.prefill import Prefill
from ..errors import Unsupported
from ..models.families import check_mask, check_positions, counts_padding
from ..progress import ReadingBar
from .arguments import GenerateArguments
from .media import read_with_media

_RESERVED = 1024  # new tokens for which a state has room from the start


class StockBatch:
    """Creating one and `prefill` may raise `Unsupported`, with nothing of the caller's changed."""

    def __init__(self, model: PreTrainedModel, engine: Engine, arguments: GenerateArguments, stats: Stats) -> None:
        self._model, self._engine, self._arguments, self._stats = model, engine, arguments, stats
        input_ids, config, criteria = arguments.input_ids, arguments.config, arguments.criteria
        cache, self._streamer = arguments.inputs.get(CACHE), arguments.inputs.get("streamer")
        is_wanted = config.return_dict_in_generate or getattr(cache, "_is_user_defined", False)
        self._cache = cache if is_wanted and arguments.compressed is None else None
        self._past = cached_length(cache, engine.layers)
        self._mask = arguments.full_mask(self._past)
        check_mask(model, engine.layers, self._mask, config.prefill_chunk_size)
        self._max_new_tokens = max(1, (criteria.max_length or config.max_length) - input_ids.shape[1])
        self._scores: Any = () if config.return_dict_in_generate and config.output_scores else None
        self._logits: Any = () if config.return_dict_in_generate and config.output_logits else None
        # Without an end token, stock generation lets a finished row go on until all rows have finished.
        has_pad = config._pad_token_tensor is not None and any(hasattr(one, "eos_token_id") for one in criteria)
        self._pad = int(config._pad_token_tensor) if has_pad else None
        self._lengths: list[int | None] = [None] * len(input_ids)  # the new tokens of each row that has finished
        self._requests, self._n_steps = list[Request](), 0

        noise = Noise(len(input_ids), input_ids.device, arguments.controls.generator) if config.do_sample else None
        sampler = self._sampler = Sampler(arguments.processors, input_ids, noise)
        hides_scores = self._scores is None and self._logits is None
        # A custom criterion might draw from the generator, which would then be in another state than in stock.
        may_run_ahead = (
            hides_scores and are_stateless(sampler.processors) and (not config.do_sample or are_stock(criteria))
        )
        is_on_device = not input_ids.is_cpu and not sampler.is_plain
        sampler.chooses_nodes = may_run_ahead and is_on_device and can_take_any_node(sampler.processors)
        self._comes_chosen = sampler.chooses_nodes or (sampler.is_plain and hides_scores)
        # If nothing needs the text on the device, each look at it would only wait for that.
        self._text_ids = input_ids.cpu() if self._comes_chosen and are_stock(criteria) else input_ids
        self._columns, self._only_counts = list[list[int]](), only_count(criteria)  # the texts lack those columns
        self._shows_finished_rows = self._cache is not None or not hides_scores
        has_limit = any(type(criterion) is MaxLengthCriteria for criterion in criteria)
        self._runs_ahead = may_run_ahead and has_limit and len(input_ids) > 1 and self._cache is None

    def prefill(
        self, exits: ExitStack, drafts: DraftConfig | None, prefixes: PrefixAccess, version: WeightsVersion | None
    ) -> None:
        """Join a scheduler until `exits` is closed, and read the prompts."""
        engine, arguments, stats = self._engine, self._arguments, self._stats
        mask, past, n_new = self._mask, self._past, self._max_new_tokens
        is_multimodal, ranks = has_media(self._model, arguments.inputs), None
        if engine.is_sharded:
            if drafts and (drafts.needs.layers or drafts.needs.readers):
                raise Unsupported("a head cannot draft for a model that is sharded over processes")
            if any(type(criterion) is MaxTimeCriteria for criterion in arguments.criteria):
                raise Unsupported("with max_time, the processes of a sharded model could stop at different tokens")
            drafts = drafts if (ranks := TensorParallel()).is_first else None
        has_padding = counts_padding(engine.config, mask.shape[1] + n_new) and not mask.all()
        # The processes of a sharded model might not keep the same prefixes.
        reuses = prefixes() and not (past or is_multimodal or has_padding or ranks or engine.is_watched)
        version = (version or engine.weights.version()) if reuses else None
        reuse: dict[str, Any] = {"prefixes": prefixes, "version": version} if reuses else {}
        settings = CallSettings(
            n_new, end_tokens(arguments.criteria), Weights(self._model, engine.backend), drafts, stats
        )
        requests, chunk_size = self._requests, arguments.config.prefill_chunk_size
        for row, (text, tokens, positions) in enumerate(arguments.rows(mask, past, is_multimodal)):
            prefill = Prefill(engine, tokens, positions, **reuse, room=min(n_new, _RESERVED), longest_chunk=chunk_size)
            prefill.state.n_padding = int((~mask[row]).sum()) if has_padding else 0
            prefill.on_logits, prefill.drops_keys = arguments.controls.on_prompt_logits, self._cache is None
            requests.append(Request(text, prefill, self._sampler, row, settings))
        prefills = [request.prefill for request in requests]
        first_pass = min(prefill.positions[0 if chunk_size or past else -1] for prefill in prefills) + 1
        check_positions(engine.config, first_pass, max(prefill.n_positions for prefill in prefills) + n_new)
        if past and not is_multimodal:
            states = import_cache(arguments.inputs[CACHE], mask[:, :past], engine.layers, engine.narrow_cache_dtype)
            for prefill, state in zip(prefills, states, strict=True):
                prefill.state, state.n_padding = state, prefill.state.n_padding
        if ranks:
            ranks.begin([one.token_keys for one in prefills], arguments.input_ids.device, bool(self._sampler.noise))
        # Hooks expect to see their own call alone. A fixed size of tree promises the same rounding in every run.
        is_alone = ranks or engine.is_watched or (drafts and drafts.tree_size and not engine.is_exact)
        self._scheduler = Scheduler(engine, ranks) if is_alone else Scheduler.shared(engine, settings.weights.device)
        self._group: Group = exits.enter_context(self._scheduler.admit(requests, self._report_progress))
        if is_multimodal:
            read_with_media(self._model, engine, prefills, mask, arguments)
        with ReadingBar(n_tokens := sum(len(one.tokens) for one in prefills), arguments.shows_progress) as bar:
            while reading := [request for request in requests if request.prefill.n_unread]:
                self._scheduler.step(self._group, reading)
                for request in reading:
                    request.commit()
                bar.show(sum(prefill.n_read for prefill in prefills))
                self._report_progress()
        self._scheduler.withdraw(self._group)  # others may be waiting for the start that has now been committed
        stats.backend, stats.prompt_tokens = self._backend_name(), sum(len(request.prompt) for request in requests)
        stats.kv_format = engine.kv_format
        stats.reused_tokens = sum(prefill.n_reused for prefill in prefills)
        stats.prefilled_tokens, stats.target_passes = n_tokens - stats.reused_tokens, 1

    def _report_progress(self) -> None:
        prefill = self._requests[0].prefill
        self._arguments.controls.on_progress(len(prefill.tokens), prefill.n_reused, prefill.n_read)

    def decode(self) -> Any:
        requests, stats = self._requests, self._stats
        accept = self._accept_apart if self._runs_ahead else self._accept_together
        try:
            with stats.timing("prefill"):
                check_prompts(self._engine.backend, requests)
            with stats.timing("choose"):
                waiting = accept()
            with stats.timing("draft"):
                for request in waiting:
                    request.start_drafting(prepare=len(requests) == 1)
            while waiting:
                with stats.timing("verify"):
                    self._scheduler.step(self._group, waiting)
                with stats.timing("choose"):
                    waiting = accept()
                with stats.timing("draft"):
                    for request in waiting:
                        request.commit()
                        request.learn()
            for request in requests:
                request.stop()
        finally:
            self._scheduler.withdraw(self._group)
            for request, length in zip(requests, self._lengths, strict=True):
                request.close(length or self._n_steps)
            if self._sampler.noise:
                self._sampler.noise.rewind()
        stats.backend = self._backend_name()  # a kernel may have failed meanwhile
        if self._cache is not None:
            self._export_cache()
        if self._streamer is not None:
            self._streamer.end()
        sequences = self._texts().to(self._arguments.input_ids.device)
        if not self._arguments.config.return_dict_in_generate:
            return sequences
        return GenerateDecoderOnlyOutput(
            sequences=sequences, scores=self._scores, logits=self._logits, **{CACHE: self._cache}
        )

    def _accept_together(self) -> list[Request]:
        """Take plain decoding's own steps until some rows have no logits left. Returns those rows."""
        while not all(self._lengths):
            running = [one for one in self._requests if self._shows_finished_rows or not self._is_padded(one)]
            if waiting := [request for request in running if not request.is_walking]:
                return waiting
            tokens = self._append(self._choose())
            for request in running:
                request.take(tokens[request.row])
        return []

    def _accept_apart(self) -> list[Request]:
        """Let each row walk its tree, and write the columns that are complete. Returns the rows that can use a pass.

        A row can only run ahead of the others if its tokens do not depend on theirs.
        """
        requests, noise = self._requests, self._sampler.noise
        while not all(self._lengths):
            column = self._n_steps
            horizon = noise.horizon(len(requests[0].logits)) if noise else column + LONGEST_LEAD
            for request in (running := [request for request in requests if not self._is_padded(request)]):
                while request.is_walking and not request.has_ended and len(request.new) < horizon:
                    request.take(request.choose())
            if any(len(request.new) <= column for request in running):
                return [one for one in running if not (one.is_walking or one.has_ended) and len(one.new) < horizon]
            self._append([request.new[column] if column < len(request.new) else 0 for request in requests])
        return []

    def _is_padded(self, request: Request) -> bool:
        """Whether this row gets nothing but padding from now on."""
        return self._lengths[request.row] is not None and self._pad is not None

    def _choose(self) -> list[int]:
        """The next token of every row, with plain decoding's use of the generator."""
        if self._comes_chosen:
            return [0 if self._is_padded(request) else request.choose() for request in self._requests]
        logits = torch.stack([request.logits for request in self._requests]).to(self._text_ids.device, torch.float32)
        if self._logits is not None:
            self._logits += (logits,)
        if self._scores is None:
            return self._sampler.choose_quickly(self._texts(), logits, self._n_steps).tolist()
        tokens, scores = self._sampler.choose(self._texts(), logits, self._n_steps)
        self._scores += (scores,)
        return tokens.tolist()

    def _append(self, tokens: list[int]) -> list[int]:
        """Add a column, and return it with padding in the rows that had finished."""
        if self._pad is not None:
            tokens = [self._pad if length else token for token, length in zip(tokens, self._lengths, strict=True)]
        self._columns.append(tokens)
        self._n_steps += 1
        if self._sampler.noise:
            self._sampler.noise.advance()
        if self._only_counts:  # each operation of torch's would hand the GIL to another caller, and wait to get it back
            stops = [token in self._requests[0].ends or self._n_steps >= self._max_new_tokens for token in tokens]
        else:
            stops = self._arguments.criteria(self._texts(), self._scores).tolist()
        self._lengths = [n or (self._n_steps if stop else None) for n, stop in zip(self._lengths, stops, strict=True)]
        if self._streamer is not None:
            self._streamer.put(torch.from_numpy(np.array(tokens, np.int64)))
        return tokens

    def _texts(self) -> torch.Tensor:
        if self._columns:
            new, self._columns = torch.tensor(self._columns, device=self._text_ids.device).T, []
            self._text_ids = torch.cat([self._text_ids, new], -1)
        return self._text_ids

    def _backend_name(self) -> str:
        return self._engine.backend.name_for([layer.buffers for layer in self._requests[0].state.layers.values()])

    def _export_cache(self) -> None:
        mask = torch.cat([self._mask, self._mask.new_ones(len(self._mask), self._n_steps - 1)], 1)
        states, engine = [request.state for request in self._requests], self._engine
        if consume := not self._requests[0].prefill.has_room_for(states):
            for request in self._requests:
                request.prefill.close(keep=False)
        export_cache(states, mask, self._past, self._cache, engine.layers, engine.narrow_cache_dtype, consume=consume)
