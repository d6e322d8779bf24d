"""Running heads that attend to the whole text, such as EAGLE-3 and multi-token heads, on the engine's patches.

Such a head has an entry for each token, which it makes from that token and from the target's hidden states at the
position before it. The entries' keys and values are part of the target's `SequenceState`, so they are reused with its
prefix. A drafted token's entry is made from the head's own output at its parent, and is never kept.
"""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor, nn

from ...engine.cache.state import HeadState, SequenceState
from ...engine.passes import HiddenSpan, Pass, PassOptions, PassResult
from ...engine.runners.patches import RUNNING, PassEnded, Patches, Running
from ...engine.weights import WeightsWatch
from ...errors import Unsupported
from ...kernels.layout import Layout, upload
from ...kernels.reference import Top
from ...models.layers import Layer, text_config
from ...tree import DraftTree
from ..base import Needs, Source, States
from ..neural import Node, Path
from ..target import Target
from ..weights import Weights
from .source import HeadProposer, HeadSource, NeuralDrafter, converted, give_kernels
from .trimmed import TrimmedOutput

_CHUNK = 2048  # entries that one pass reads at most, which bounds its memory


class CachedHead(nn.Module):
    attention: list[Layer]
    """What each of its layers remembers."""

    def fuse(self, features: Tensor) -> Tensor:
        """Turn the target's hidden states [entries, layers * hidden size] into states of the head's own kind."""
        return features

    def embed(self, tokens: Tensor, weights: Weights) -> Tensor:
        return weights.embed(tokens)

    def forward(self, states: Tensor, embeddings: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """The states for the next step, and the vectors for the output layer. All have a batch dimension of one."""
        raise NotImplementedError

    def output(self, weights: Weights, count: int | None) -> TrimmedOutput:
        return TrimmedOutput(weights, count)


class CachedDrafter(NeuralDrafter):
    """Subclasses set the attributes. `target_layers` are set by the time that the drafter is bound."""

    depth: int
    draft_vocab_size: int | None
    target_layers: Sequence[int]

    def head_for(self, weights: Weights) -> CachedHead:
        raise NotImplementedError

    @property
    def vocab_size(self) -> int:
        """The number of tokens that the head can read."""
        assert self.target is not None
        return self.target.vocab_size

    @property
    def needs(self) -> Needs:
        return Needs(frozenset(self.target_layers), readers={self.drafter_type: self._read_prompt})

    def _read_prompt(self, span: HiddenSpan, weights: Weights) -> None:
        if proposer := self.proposer_for(weights):
            proposer.read([span], weights)

    def make_proposer(self, weights: Weights) -> CachedProposer | None:
        return CachedProposer(self.head_for(weights), self, weights)

    def start(self, prompt: Sequence[int], target: Target) -> list[Source]:
        return [CachedSource(self, prompt)]


class CachedSource(HeadSource):
    root: tuple[HeadState, Tensor, int]
    """The head's state, and the input and the position of its newest entry."""

    def __init__(self, drafter: CachedDrafter, prompt: Sequence[int]) -> None:
        super().__init__(drafter, prompt, drafter.depth, drafter.vocab_size)
        self.unread: list[HiddenSpan] = []
        """What the target has committed since the head last ran, which is much after a pause."""

    def read(self, states: States) -> None:
        if states.span is not None and states.span.layers:
            super().read(states)
            latest = self.unread[-1] if self.unread else None
            if latest and latest.start + len(latest.next_tokens) != states.span.start:  # it was left out for a while
                self.unread = []
            self.unread.append(states.span)

    def close(self) -> None:
        """The next turn of the conversation will want every entry, but an error or an interrupt must not wait."""
        if self.unread and sys.exc_info()[0] is None and (proposer := self._proposer_for(self.states.weights)):
            proposer.read(self.unread, self.states.weights)
        self.unread = []


@dataclass
class _Entries:
    """A pass of the head. Its `positions` are the tokens' indices in their sequences, which `HeadState` goes by."""

    batch: Pass
    inputs: list[Tensor] = field(default_factory=list)
    rotary_positions: list[int] = field(default_factory=list)


class CachedProposer(HeadProposer):
    def __init__(self, head: CachedHead, drafter: CachedDrafter, weights: Weights) -> None:
        super().__init__(weights)
        self.device = weights.output_device
        self._dtype, self._backend = weights.model.dtype, weights.backend
        self._layers, self._vocab_size = drafter.target_layers, drafter.vocab_size
        # Heads with the same weights can use each other's keys and values, also in another process.
        name = WeightsWatch(head).version().digest
        self._owner = f"{name.hex()} {self._dtype} {self.device}" if name else object()
        head = converted(head, lambda _, parameter: parameter.to(self._dtype), self.device)
        view = Patches(weights.model, head.attention, self._backend).view(head)
        give_kernels(view, weights, but=getattr(head, "lm_head", None))
        self._head, self.output = view.root, head.output(weights, drafter.draft_vocab_size)
        self.vocabulary = self.output.vocabulary
        self._try_out(weights)

    def _try_out(self, weights: Weights) -> None:
        """Run one entry, so that a head which cannot run fails now and not in the middle of an answer."""
        features, entries = torch.ones(1, text_config(weights.model.config).hidden_size), _Entries(Pass())
        state = self._add(entries, HiddenSpan(SequenceState(), 0, dict.fromkeys(self._layers, features), [0], [1]))
        self.output.logits(self._run(entries, weights)[1], weights)
        if len(state.layers) != len(self._head.attention):
            raise Unsupported("its attention bypasses transformers' attention interface")

    @torch.no_grad()
    def top(self, nodes: Sequence[Node]) -> Top:
        weights = nodes[0].source.states.weights
        top = self.output.top(self.outputs(nodes, weights), [source.candidates for source, _ in nodes], weights)
        for source, _ in nodes:  # only now, because a step that fails is tried again
            source.unread = []
        return top

    def outputs(self, nodes: Sequence[Node], weights: Weights) -> Tensor:
        """The vectors [nodes, size] for the output layer."""
        entries, places = self._trees(nodes) if nodes[0].path else self._accepted(nodes, weights)
        memories, outputs = (x[upload(places, self.device)] for x in self._run(entries, weights))
        for (source, path), memory in zip(nodes, memories, strict=True):
            source.memories[path] = memory
        return outputs

    @torch.no_grad()
    def read(self, spans: Sequence[HiddenSpan], weights: Weights) -> None:
        """Add the entries of consecutive spans of one sequence. Only their keys and values are computed."""
        first, options = spans[0], PassOptions(depth=len(self._head.attention))
        tokens = [token for span in spans for token in span.next_tokens]
        positions = [position for span in spans for position in span.next_positions]
        layers = {index: torch.cat([span.layers[index] for span in spans]) for index in self._layers}
        for start in range(0, len(tokens), _CHUNK):
            chunk, entries = slice(start, start + _CHUNK), _Entries(Pass(options))
            part = {index: states[chunk] for index, states in layers.items()}
            self._add(entries, HiddenSpan(first.sequence, first.start + start, part, tokens[chunk], positions[chunk]))
            self._run(entries, weights)

    def _add(self, entries: _Entries, span: HiddenSpan) -> HeadState:
        state, first = span.sequence.head(self._owner), span.start + 1
        state.truncate(state.count_before(first))
        tokens = [token if token < self._vocab_size else 0 for token in span.next_tokens]
        entries.batch.add_chain(state, tokens, range(first, first + len(tokens)))
        features = [span.layers[index].to(self.device, self._dtype) for index in self._layers]
        entries.inputs.append(self._head.fuse(torch.cat(features, -1)))
        entries.rotary_positions += span.next_positions
        return state

    def _accepted(self, roots: Sequence[Node], weights: Weights) -> tuple[_Entries, list[int]]:
        """The entries of the tokens that each row has just accepted, which end with that of its root."""
        entries = _Entries(Pass())
        for source, _ in roots:
            *earlier, latest = source.unread
            if earlier:
                self.read(earlier, weights)
            source.root = self._add(entries, latest), entries.inputs[-1][-1], latest.next_positions[-1]
        return entries, entries.batch.wanted

    def _trees(self, nodes: Sequence[Node]) -> tuple[_Entries, list[int]]:
        """For each row, the nodes with all their ancestors. Running those again costs little beside reading weights."""
        paths: dict[CachedSource, set[Path]] = defaultdict(set)
        for source, path in nodes:
            paths[source].update(path[:length] for length in range(1, len(path) + 1))
        entries, places = _Entries(Pass()), {}
        for source, of_row in paths.items():
            (state, root_input, position), ordered = source.root, sorted(of_row)
            tree, numbers = DraftTree([source.newest]), dict[Path, int]({(): 0})
            for path in ordered:
                numbers[path] = tree.add(numbers[path[:-1]], path[-1])
                places[source, path] = len(entries.batch.tokens) + numbers[path]
            index = state.last_index
            state.truncate(state.length - 1)
            entries.batch.add_tree(state, tree, index)
            entries.inputs.append(torch.stack([root_input, *(source.memories[path[:-1]] for path in ordered)]))
            entries.rotary_positions += [position + len(path) for path in numbers]
        return entries, [places[node] for node in nodes]

    def _run(self, entries: _Entries, weights: Weights) -> list[Tensor]:
        """Run the pass and commit its real tokens. Unless it is only for keys and values, return the head's results."""
        batch, results = entries.batch, list[Tensor]()
        batch.run(partial(self._forward, entries, weights, results), self._backend)
        for state, segment in zip(batch.states, batch.segments, strict=True):
            state.commit(range(segment.n_certain))
        return results

    def _forward(self, entries: _Entries, weights: Weights, results: list[Tensor], batch: Pass) -> PassResult:
        tokens, positions = upload([batch.tokens, entries.rotary_positions], self.device)
        states, embeddings = torch.cat(entries.inputs), self._head.embed(tokens, weights).to(self._dtype)
        running = RUNNING.set(Running(batch, Layout(batch.segments)))
        try:
            with suppress(PassEnded):
                results += [x[0] for x in self._head(states[None], embeddings[None], positions[None])]
        finally:
            RUNNING.reset(running)
        return PassResult(None, {}, {})
