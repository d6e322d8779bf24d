"""One sequence, from its prompt to its last token."""

from __future__ import annotations

import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from time import perf_counter
from typing import NamedTuple

from torch import Tensor

from ..drafters.base import Needs, States
from ..drafters.weights import Weights
from ..engine.cache.state import SequenceState
from ..engine.passes import HiddenSpan, PassOptions, PassResult
from ..engine.prefill import Chunk, Prefill
from ..kernels.layout import upload
from ..kernels.reference import Top
from ..models.families import max_positions
from ..tree import SPEC_TOKEN, DraftTree
from .draft_config import DraftConfig
from .noise import NOT_SAMPLABLE
from .sampler import NOT_FINITE, UNCHOSEN, Sampler
from .stats import Stats
from .tree_builder import TreeBuilder


@dataclass(frozen=True)
class CheckedTree:
    """What one pass made of a request's tree. The tensors have a row for each node."""

    tree: DraftTree
    logits: Tensor
    hidden_states: Mapping[int, Tensor]
    top: Top
    """The likeliest tokens at each node, on the host, and their probabilities."""
    choices: Sequence[int] | None = None
    """The token that follows each node, if the sampler has chosen them all at once."""


class CallSettings(NamedTuple):
    """What the requests of one call have in common."""

    max_new_tokens: int
    ends: Collection[int]
    weights: Weights
    drafts: DraftConfig | None
    stats: Stats


class Request:
    """It belongs to its caller's thread, except while that waits in `Scheduler.step`.

    Drafters see the caller's `prompt`, but after compression the `prefill` reads other tokens. `row` is the request's
    place among the sampler's prompts. `weights` are the target's, for heads to borrow.
    """

    checked: CheckedTree

    def __init__(self, prompt: list[int], prefill: Prefill, sampler: Sampler, row: int, call: CallSettings) -> None:
        self.prompt, self.prefill, self.sampler, self.row = prompt, prefill, sampler, row
        self.max_new_tokens, self.ends, self.weights, self.drafts, self.stats = call
        self.max_positions = max_positions(self.weights.model) or sys.maxsize
        self.new: list[int] = []
        self.path = [0]  # the accepted nodes of the checked tree
        self.is_walking = False  # whether the logits of the path's last node predict the next token
        self.read: tuple[Chunk, PassResult] | None = None  # by the last pass, until it is committed
        self.n_skipped = 0  # the steps since one has read some of the prompt
        self.yields_until = 0.0  # the time before which its next chunk does not hold up answers
        self.builder: TreeBuilder | None = None
        self.seconds: float | None = None  # its share of the time of its last step, if that was timed
        self._first_seconds = 0.0
        needs = self.drafts.needs if self.drafts else Needs()
        self._paused = self.drafts.paused_readers(len(prompt)) if self.drafts else set()
        prefill.options = PassOptions(tapped=needs.layers, spec_token_embedding=needs.spec_token)
        readers = [reader for name, reader in needs.readers.items() if name not in self._paused]
        prefill.readers = [partial(lambda read, span: read(span, call.weights), reader) for reader in readers]
        prefill.has_spec_token = needs.spec_token is not None and self.position + 1 < self.max_positions

    @property
    def state(self) -> SequenceState:
        return self.prefill.state

    @property
    def position(self) -> int:
        """The position id of the newest token."""
        return self.prefill.positions[-1] + len(self.new)

    @property
    def needs_pass(self) -> bool:
        return not self.is_walking and self.read is None

    @property
    def has_ended(self) -> bool:
        return bool(self.new) and (len(self.new) >= self.max_new_tokens or self.new[-1] in self.ends)

    @property
    def max_depth(self) -> int:
        """How many drafts deep its next tree may be."""
        depth = min(self.max_new_tokens - len(self.new), (self.drafts and self.drafts.tree_size) or sys.maxsize) - 1
        # A draft must not step past a table of positions before plain decoding would have to.
        return min(depth, self.max_positions - 1 - self.position) if self.position < self.max_positions else depth

    @property
    def logits(self) -> Tensor:
        """The logits [vocabulary] that predict the next token."""
        return self.checked.logits[self.path[-1]]

    def choose(self) -> int:
        """The next token. Only a sampler with stateless processors can tell it without the other rows of its batch."""
        node, choices = self.path[-1], self.checked.choices
        if choices is not None and choices[node] == NOT_FINITE:
            raise RuntimeError(NOT_SAMPLABLE)
        if choices is not None:
            return choices[node]
        if self.sampler.is_plain:
            return self.checked.top[0][node][0]
        return self.sampler.choose_for_row(self.row, self.new, self.logits)

    def receive(self, checked: CheckedTree) -> None:
        self.checked, self.path, self.is_walking = checked, [0], True

    def take(self, token: int) -> None:
        """Append the token that the target chose, and descend if it was drafted.

        This is the whole acceptance rule: drafts never influence the choice, they only save the next pass.
        """
        self.new.append(token)
        child, choices = self.checked.tree.child(self.path[-1], token), self.checked.choices
        if child is None or (choices is not None and choices[child] == UNCHOSEN):
            self.is_walking = False
        else:
            self.path.append(child)

    def commit(self) -> None:
        """Keep in the state what the last pass has read of the prompt, or its accepted path."""
        if read := self.read:
            self.read = None
            self.prefill.commit(*read)
        elif self.state.has_pending:
            self.state.commit(self.path)

    def start_drafting(self, *, prepare: bool) -> None:
        """This follows the first token, which need not wait for it. `prepare` lets a draft model read the prompt now,
        in the caller's thread, where it holds up no other request."""
        if self.drafts is None:
            return
        sampled = self.sampler.noise is not None
        builder = self.builder = self.drafts.start(self.prompt, sampled, self.stats, self._paused)
        if builder.top_k > 1:
            self.checked = replace(self.checked, top=self.weights.backend.top(self.checked.logits[:1], builder.top_k))
        self.learn()
        start = perf_counter()
        builder.begin(self.max_depth if prepare else 0)
        self._first_seconds = perf_counter() - start

    def learn(self) -> None:
        """Show the drafters the path that was committed."""
        if self.builder is not None:
            seconds, self._first_seconds = self.seconds and self.seconds + self._first_seconds, 0.0
            self.builder.conclude(self.path, self.new[-1], self.checked.top, seconds, self._states())

    def _states(self) -> States | None:
        """The target's hidden states at the accepted nodes."""
        assert self.drafts is not None
        needs, path, after = self.drafts.needs, self.path, None
        if not (tapped := {layer: x for layer, x in self.checked.hidden_states.items() if layer in needs.layers}):
            return None
        of_path = {layer: states[upload(path, states.device)] for layer, states in tapped.items() if needs.readers}
        positions = range(self.position + 1 - len(path), self.position + 1)
        span = HiddenSpan(self.state, self.state.length - len(path), of_path, self.new[-len(path) :], positions)
        if needs.spec_token is not None and (node := self.checked.tree.child(path[-1], SPEC_TOKEN)) is not None:
            after = needs.spec_token, {layer: states[node] for layer, states in tapped.items()}
        return States({layer: states[path[-1]] for layer, states in tapped.items()}, self.weights, after, span)

    def stop(self) -> None:
        """End the request. As in plain decoding, its last token stays out of its state even if it was drafted."""
        if self.is_walking and len(self.path) > 1:
            self.path.pop()
            self.is_walking = False
        if not self.is_walking:
            self.commit()
            self.learn()

    def close(self, n_tokens: int) -> None:
        """Count the first `n_tokens`, which the caller got. A row of a batch may have run on past its stop."""
        proposers = self.builder.proposers[: max(0, n_tokens - 1)] if self.builder else []
        self.stats.new_tokens += n_tokens
        self.stats.proposers.append(proposers + [None] * (n_tokens - len(proposers)))
        for name in filter(None, proposers):
            self.stats.count(name, accepted=1)
        if self.builder is not None:
            self.builder.close()
