"""One pass of a model, as plain data: the tokens that go in, and what comes out."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from ..kernels.layout import Segment
from ..kernels.recurrence import RecurrentBuffers
from ..kernels.reference import AttentionRule, TorchBackend
from ..tree import SPEC_TOKEN, DraftTree
from .cache.recurrent import RecurrentForm, RecurrentState, Site
from .cache.state import SequenceState, pack_tokens

BEFORE_FINAL_NORM = -1
"""Among the tapped layers, this stands for the last layer's own output."""


@dataclass(frozen=True)
class PassOptions:
    """What a pass computes besides the logits of its wanted tokens, or in their place."""

    tapped: Collection[int] = ()
    """Layers whose hidden states are returned. Layer `i` is transformers' `hidden_states[i + 1]`: the output of that
    layer, after the final norm for the last one."""
    observed: Collection[int] = ()
    """Layers whose rotated queries are returned."""
    depth: int | None = None
    """If given, the pass ends with the keys and values of this many layers, and has no logits."""
    logits: bool = True
    spec_token_embedding: Tensor | None = None
    """The input embedding of the pass's spec tokens."""
    taps_all: bool = False
    """Whether the tapped layers' hidden states are also returned for the tokens that are not wanted."""


@dataclass
class Pass:
    """The chains and trees of several sequences, packed one after the other without padding.

    A spec token is a leaf under its node, so no real token attends to it, and no accepted path keeps it.
    """

    options: PassOptions = PassOptions()
    is_prefill: bool = False
    n_positions: int = 0
    """The length of the longest prompt that it reads a chunk of, which some rotary frequencies depend on."""
    tokens: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    segments: list[Segment] = field(default_factory=list)
    states: list[SequenceState] = field(default_factory=list)
    """The sequence of each segment."""
    wanted: list[int] = field(default_factory=list)
    """The tokens whose logits and hidden states are returned, in ascending order."""
    spec_tokens: list[int] = field(default_factory=list)
    """The tokens that are spec tokens."""

    def add_chain(
        self,
        state: SequenceState,
        tokens: Sequence[int],
        positions: Sequence[int] | None = None,
        *,
        n_wanted: int = 1,
        spec_token: bool = False,
    ) -> slice:
        """Add tokens that follow each other. Returns where the result has the last `n_wanted`, then the spec token."""
        positions = range(state.length, state.length + len(tokens)) if positions is None else positions
        if spec_token:
            tokens, positions = [*tokens, SPEC_TOKEN], [*positions, positions[-1] + 1]
        segment = Segment(state.length, len(tokens), ends_with_spec_token=spec_token)
        return self._add(state, segment, tokens, positions, n_wanted + spec_token)

    def add_tree(self, state: SequenceState, tree: DraftTree, position: int) -> slice:
        """Add a tree, whose spec tokens come last. Returns where the result has its nodes."""
        segment = Segment(state.length, len(tree), list(tree.parents))
        return self._add(state, segment, tree.tokens, [position + depth for depth in segment.depths], len(tree))

    def _add(
        self, state: SequenceState, segment: Segment, tokens: Sequence[int], positions: Sequence[int], n_wanted: int
    ) -> slice:
        self.segments.append(segment)
        self.states.append(state)
        self.positions += positions
        n_real = tokens.index(SPEC_TOKEN) if tokens[-1] == SPEC_TOKEN else len(tokens)
        self.tokens += tokens[:n_real]
        first_spec_token, first = len(self.tokens), len(self.wanted)
        self.tokens += [tokens[n_real - 1]] * (len(tokens) - n_real)  # any token will do for a spec token
        self.wanted += range(len(self.tokens) - n_wanted, len(self.tokens))
        self.spec_tokens += range(first_spec_token, len(self.tokens))
        return slice(first, len(self.wanted))

    def rotations(self, rotary: Callable[..., Any], x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
        """What a rotary module gives for these positions, with the frequencies that it takes for the whole prompt."""
        if self.n_positions <= self.positions[-1] + 1:
            return rotary(x, position_ids, *args, **kwargs)
        longer = torch.nn.functional.pad(position_ids, (0, 1), value=self.n_positions - 1)
        return tree_map(lambda table: table[..., :-1, :], rotary(x, longer, *args, **kwargs))

    def memories(self, site: Site, form: RecurrentForm) -> list[RecurrentBuffers]:
        """Each sequence's tensors for one convolution or recurrence."""
        memories = []
        for state, segment in zip(self.states, self.segments, strict=True):
            state.recurrent = state.recurrent or RecurrentState()
            memories.append(state.recurrent.memory(site, form, segment))
        return memories

    def run(self, runner: Callable[[Pass], PassResult], backend: TorchBackend) -> PassResult:
        """Make room in the sequences, run the pass, and leave its tokens pending there."""
        for state, segment in zip(self.states, self.segments, strict=True):
            state.drop_expired()
            state.reserve(segment.past + segment.count)
        result = runner(self)
        token_keys, first = pack_tokens(self.tokens, self.positions), 0
        for state, segment in zip(self.states, self.segments, strict=True):
            state.set_pending(token_keys[first : first + segment.count], segment.n_certain, backend)
            first += segment.count
        return result


@dataclass(frozen=True)
class PassResult:
    logits: Tensor | None
    """[wanted tokens, vocabulary]"""
    hidden_states: dict[int, Tensor]
    """[wanted tokens, hidden size] for each tapped layer."""
    queries: dict[int, tuple[Tensor, AttentionRule]]
    """[heads, all tokens, head_dim] for each observed layer, and how that layer attends."""
    all_hidden_states: Mapping[int, Tensor] = field(default_factory=dict)
    """With `taps_all`, [all tokens, hidden size] for each tapped layer."""
    is_replayed: bool = False
    """Whether a captured graph has computed it."""

    def select(self, wanted: slice) -> PassResult:
        """The logits and hidden states of some of the wanted tokens."""
        hidden_states = {layer: states[wanted] for layer, states in self.hidden_states.items()}
        return PassResult(None if self.logits is None else self.logits[wanted], hidden_states, {})


@dataclass(frozen=True)
class HiddenSpan:
    """Consecutive tokens that a sequence has just committed, with the token that follows each of them.

    These are the tokens that the target has read, so after compression they are not those of the caller's prompt.
    """

    sequence: SequenceState
    start: int
    """The index of the first in the sequence."""
    layers: Mapping[int, Tensor]
    """Their hidden states [tokens, hidden size], by layer."""
    next_tokens: Sequence[int]
    next_positions: Sequence[int]
