"""The caller's side of a call: processors, the choice of tokens, stopping criteria and the streamer.

They see what they would see in plain decoding: the caller's padded prompt, one column at a time.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .processors import can_run_on_host, can_take_any_node
from .row import Row
from .sampling import Draw, quickened, sample


class Transcript:
    def __init__(self, input_ids: Tensor, processors: Any, criteria: Any, config: Any, streamer: Any) -> None:
        self.input_ids, self.processors, self.criteria = input_ids, quickened(processors), criteria
        self._streamer = streamer
        self.max_new_tokens = max(1, (criteria.max_length or config.max_length) - input_ids.shape[1])
        self.sampled = bool(config.do_sample)
        self.scores: tuple[Tensor, ...] | None = () if config.return_dict_in_generate and config.output_scores else None
        self.logits: tuple[Tensor, ...] | None = () if config.return_dict_in_generate and config.output_logits else None
        # Without an end token, stock generation lets a finished row go on until all rows have finished.
        self.pad: int | None = None
        if config._pad_token_tensor is not None and any(hasattr(criterion, "eos_token_id") for criterion in criteria):
            self.pad = int(config._pad_token_tensor)
        self.device, hides_scores = input_ids.device, self.scores is None and self.logits is None
        is_argmax = not self.sampled and not processors
        # A custom criterion might draw from the generator, which would then be in another state than in stock.
        is_foreseeable = can_take_any_node(self.processors) and (not self.sampled or can_run_on_host(criteria))
        self.needs_choices = is_foreseeable and hides_scores and not is_argmax and not input_ids.is_cpu
        """Whether the processors and the draw run on the device, for all nodes of a pass at once."""
        self.comes_chosen = self.needs_choices or (is_argmax and hides_scores)
        """Whether a checked tree comes with the token that follows each node."""
        if self.comes_chosen and can_run_on_host(criteria):
            self.input_ids = input_ids.cpu()  # nothing needs them on the device, and each look would wait for it
        self.finished = [False] * len(input_ids)
        self.steps = 0
        self.new_tokens = 0
        self.noise: dict[int, Tensor] = {}
        """The noise [rows, vocabulary] that has been drawn for rows that ran ahead, by step."""

    @property
    def sequences(self) -> Tensor:
        return self.input_ids.to(self.device)

    def choose(self, rows: Sequence[Row]) -> list[int]:
        """The next token of every row, with plain decoding's use of the generator."""
        if self.comes_chosen:
            return [row.chosen for row in rows]
        logits = torch.stack([row.logits for row in rows]).to(self.device, torch.float32)
        if self.logits is not None:
            self.logits += (logits,)
        if self.sampled and self.scores is None:
            return sample(self.processors, self.input_ids, logits, Draw()).tolist()
        scores = self.processors(self.input_ids, logits)
        if self.scores is not None:
            self.scores += (scores,)
        return (Draw()(scores.softmax(-1)) if self.sampled else scores.argmax(-1)).tolist()

    def append(self, tokens: list[int]) -> list[int]:
        """Add a column, and return it with padding in the rows that had finished."""
        if self.pad is not None:
            tokens = [self.pad if finished else token for token, finished in zip(tokens, self.finished, strict=True)]
        column = torch.tensor(tokens, device="cpu")
        self.input_ids = torch.cat([self.input_ids, column.to(self.input_ids.device)[:, None]], -1)
        self.steps += 1
        self.new_tokens += self.finished.count(False)
        stops = self.criteria(self.input_ids, self.scores).tolist()
        self.finished = [before or bool(now) for before, now in zip(self.finished, stops, strict=True)]
        if self._streamer is not None:
            self._streamer.put(column)
        return tokens

    def is_padded(self, row: int) -> bool:
        """Whether this row gets nothing but padding from now on."""
        return self.finished[row] and self.pad is not None
