"""One pass of a model, as plain data: the tokens that go in, and what comes out."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from ..kernels.layout import Segment
from ..kernels.recurrence import Memory
from ..kernels.reference import AttentionRule, TorchBackend
from ..tree import DraftTree
from .recurrent import MemoryForm, RecurrentState, Site
from .state import SequenceState, token_codes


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
    slot_embedding: Tensor | None = None
    """The input embedding of the pass's slots."""


@dataclass
class Pass:
    """The chains and trees of several sequences, packed one after the other without padding.

    A slot is a leaf under its node, so no real token attends to it, and no accepted path keeps it.
    """

    options: PassOptions = PassOptions()
    is_prefill: bool = False
    tokens: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    segments: list[Segment] = field(default_factory=list)
    states: list[SequenceState] = field(default_factory=list)
    """The sequence of each segment."""
    wanted: list[int] = field(default_factory=list)
    """The tokens whose logits and hidden states are returned, in ascending order."""
    slots: list[int] = field(default_factory=list)
    """The tokens that are slots."""

    def add_chain(
        self,
        state: SequenceState,
        tokens: Sequence[int],
        positions: Sequence[int] | None = None,
        *,
        n_wanted: int = 1,
        slot: bool = False,
    ) -> slice:
        """Add tokens that follow each other. Returns where the result has the last `n_wanted`, and then the slot."""
        positions = range(state.length, state.length + len(tokens)) if positions is None else positions
        self.positions += [*positions, positions[-1] + 1] if slot else positions
        return self._add(state, Segment(state.length, len(tokens) + slot, ends_with_slot=slot), tokens, n_wanted)

    def add_tree(self, state: SequenceState, tree: DraftTree, position: int, slots: Sequence[int] = ()) -> slice:
        """Add a tree, and a slot after each of the nodes `slots`. Returns where the result has them all."""
        segment = Segment(state.length, len(tree) + len(slots), [*tree.parents, *slots])
        self.positions += [position + depth for depth in segment.depths]
        return self._add(state, segment, tree.tokens, len(tree))

    def _add(self, state: SequenceState, segment: Segment, tokens: Sequence[int], n_wanted: int) -> slice:
        self.segments.append(segment)
        self.states.append(state)
        self.tokens += tokens
        end, first = len(self.tokens), len(self.wanted)
        self.tokens += [tokens[-1]] * (segment.count - len(tokens))  # any token will do for a slot
        self.wanted += range(end - n_wanted, len(self.tokens))
        self.slots += range(end, len(self.tokens))
        return slice(first, len(self.wanted))

    def memories(self, site: Site, form: MemoryForm) -> list[Memory]:
        """Each sequence's tensors for one convolution or recurrence."""
        memories = []
        for state, segment in zip(self.states, self.segments, strict=True):
            state.recurrent = state.recurrent or RecurrentState()
            memories.append(state.recurrent.memory(site, form, segment))
        return memories

    def run(self, runner: Callable[[Pass], PassResult], backend: TorchBackend) -> PassResult:
        """Make room in the sequences, run the pass, and leave its tokens pending there."""
        for state, segment in zip(self.states, self.segments, strict=True):
            state.reserve(segment.past + segment.count)
        result = runner(self)
        codes, first = token_codes(self.tokens, self.positions), 0
        for state, segment in zip(self.states, self.segments, strict=True):
            state.set_pending(codes[first : first + segment.count], segment.n_certain, backend)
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

    def select(self, wanted: slice) -> PassResult:
        """The logits and hidden states of some of the wanted tokens."""
        hidden_states = {layer: states[wanted] for layer, states in self.hidden_states.items()}
        return PassResult(None if self.logits is None else self.logits[wanted], hidden_states, {})
