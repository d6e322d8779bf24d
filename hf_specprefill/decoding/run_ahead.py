"""Letting the rows of a batch choose their tokens each at its own pace.

A row can only run ahead of the others if its tokens do not depend on theirs, which is known for transformers' own
stateless processors. Sampling draws each step's table of noise once, as plain decoding would, and every row takes
its own line of it when it gets there.
"""

from __future__ import annotations

from functools import partial

import torch
import transformers

from .processors import are_predictable, are_stateless, end_tokens, for_row
from .row import Row
from .sampling import LONGEST_LEAD, longest_lead, noise, pick, sample
from .transcript import Transcript


class RunAhead:
    @staticmethod
    def is_possible(transcript: Transcript) -> bool:
        if not any(type(criterion) is transformers.MaxLengthCriteria for criterion in transcript.criteria):
            return False
        # A row that ran past an unforeseen stop would leave the generator in a state that depends on the drafts.
        return are_stateless(transcript.processors) and (not transcript.sampled or are_predictable(transcript.criteria))

    def __init__(self, transcript: Transcript, vocab_size: int) -> None:
        self._transcript, self._prompts, self._max_new_tokens = (
            transcript,
            transcript.input_ids,
            transcript.max_new_tokens,
        )
        rows = len(self._prompts)
        self._processors = [for_row(transcript.processors, row) for row in range(rows)]
        self._ends = end_tokens(transcript.criteria)
        self._lead = longest_lead(rows, vocab_size) if transcript.sampled else LONGEST_LEAD

    def has_ended(self, row: Row) -> bool:
        ended = bool(row.new) and (len(row.new) >= self._max_new_tokens or row.new[-1] in self._ends)
        return ended or self._transcript.is_padded(row.index)

    def may_advance(self, row: Row) -> bool:
        return not self.has_ended(row) and len(row.new) < self._transcript.steps + self._lead

    def choose(self, row: Row) -> int:
        if self._transcript.comes_chosen:
            return row.chosen
        scores = row.logits[None].to(self._prompts.device, torch.float32, copy=True)
        processors = self._processors[row.index]
        input_ids = torch.cat([self._prompts[row.index], self._prompts.new_tensor(row.new)])[None]
        if not self._transcript.sampled:
            return int(processors(input_ids, scores).argmax())
        step, transcript = len(row.new), self._transcript
        if step not in transcript.noise:
            transcript.noise = {kept: table for kept, table in transcript.noise.items() if kept >= transcript.steps}
            transcript.noise[step] = noise((len(self._prompts), scores.shape[1]), scores.device)
        return int(sample(processors, input_ids, scores, partial(pick, drawn=transcript.noise[step][row.index])))
