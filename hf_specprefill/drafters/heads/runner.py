"""OWL and DLite made ready to draft on one device."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn

from ...kernels.layout import upload
from ...kernels.reference import Top, TorchBackend
from ..base import States
from ..neural import Node, Path
from ..weights import Weights
from . import followers
from .base import Head, Step
from .candidates import Candidates, Vocabulary, as_tokens, likeliest, runs
from .source import HeadProposer, HeadSource, NeuralDrafter, converted
from .tables import BorrowedOutput


class RunnerSource(HeadSource):
    prepared: Tensor
    """The target's states at the root, as the head has prepared them."""

    def __init__(self, drafter: NeuralDrafter, head: Head, prompt: Sequence[int], spec_token_gain: float) -> None:
        super().__init__(drafter, prompt, head.depth, head.config.vocab_size)
        self._spec_token, self.spec_token_gain = head.spec_token, spec_token_gain
        self._text = followers.as_text(prompt[-followers.WINDOW :])

    def read(self, states: States) -> None:
        super().read(states)
        if states.spec_token is not None and states.spec_token[0] is not self._spec_token:
            self.spec_token_gain = 0.0  # another head's embedding fills the spec tokens

    def extend(self, tokens: Sequence[int]) -> None:
        super().extend(tokens)
        self._text = (self._text + followers.as_text(tokens))[-followers.WINDOW :]

    @property
    def spec_token_state(self) -> Tensor | None:
        """The final hidden state of the head's own [SPEC] token, if the root had one after it."""
        spec_token = self.states.spec_token
        return (
            spec_token[1][max(spec_token[1])] if spec_token is not None and spec_token[0] is self._spec_token else None
        )

    def followers(self, path: Path) -> list[int]:
        """The followers of the text that ends with this path. They become candidates if they are not."""
        text = self._text + followers.as_text(path)
        found = followers.followers(text, len(text))
        self.candidates.add(
            [token for token in found if token >= 0 and token not in self.candidates.recent], self.states.weights
        )
        return found


def _multiply(backend: TorchBackend, weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    return backend.linear(x.to(weight.dtype), weight, bias).float()


class Runner(HeadProposer):
    """A copy of a head whose matrices are narrow and run on the call's kernels. All else is fp32."""

    @torch.no_grad()
    def __init__(self, head: Head, weights: Weights) -> None:
        super().__init__(weights)
        dtype, config = weights.dtype, head.config

        def convert(module: nn.Module, parameter: Tensor) -> Tensor:
            return parameter.to(dtype if isinstance(module, nn.Linear | nn.Embedding) else torch.float32, copy=True)

        self.head, self._multiply = converted(head, convert, self.device), partial(_multiply, weights.backend)
        for module in self.head.modules():
            if isinstance(module, nn.Linear):
                vars(module)["forward"] = partial(self._multiply, module.weight, module.bias)
        output, common = self.head.output, list(range(config.vocab_size))
        if isinstance(output, BorrowedOutput):
            table, bias = output.rows(output.common.long(), weights)
            self.table, common = table.to(dtype).contiguous(), output.common.tolist()
        else:
            self.table, bias = output.weight, torch.zeros(len(common), dtype=torch.float32, device=self.device)
        n_recent = config.recent_tokens if config.borrow else 0
        self.vocabulary = Vocabulary(common, bias, n_recent, config.vocab_size, self.table.shape[1], dtype, output.rows)

    @torch.no_grad()
    def top(self, nodes: Sequence[Node]) -> Top:
        weights, candidates = nodes[0].source.states.weights, [source.candidates for source, _ in nodes]
        queries = self._later_queries(nodes, weights) if nodes[0].path else self._root_queries(nodes, weights)
        places = None
        if self.head.config.has_followers:
            found = [source.followers(path) for source, path in nodes]
            places = [[own.recent.get(token, -1) for token in row] for own, row in zip(candidates, found, strict=True)]
        return as_tokens(self.score(queries, candidates, places), candidates)

    def _root_queries(self, roots: Sequence[Node], weights: Weights) -> Tensor:
        sources = [source for source, _ in roots]
        if len({source.spec_token_state is None for source in sources}) > 1:  # the first step differs with a spec token
            return torch.cat([self._root_queries([root], weights) for root in roots])
        last = max(sources[0].states.layers)
        layers = [last if layer < 0 else layer for layer in self.head.target_layers]
        states = torch.stack([source.states.layers[layer].to(self.device) for source in sources for layer in layers])
        spec_tokens = None
        if sources[0].spec_token_state is not None:
            spec_tokens = torch.stack([source.spec_token_state.to(self.device) for source in sources])[:, None]
        tokens = upload([source.newest for source in sources], self.device)
        step = self.first(states.view(len(sources), len(layers), -1), tokens, weights, spec_tokens)
        for source, memory, prepared in zip(sources, step.memory.unbind(), step.states.unbind(), strict=True):
            source.memories[()], source.prepared = memory, prepared
        return step.query

    def _later_queries(self, nodes: Sequence[Node], weights: Weights) -> Tensor:
        memories = torch.stack([source.memories[path[:-1]] for source, path in nodes])
        states = torch.stack([source.prepared for source, _ in nodes])
        step = self.next(memories, states, upload([path[-1] for _, path in nodes], self.device), weights)
        for (source, path), memory in zip(nodes, step.memory.unbind(), strict=True):
            source.memories[path] = memory
        return step.query

    def first(self, states: Tensor, tokens: Tensor, weights: Weights, spec_tokens: Tensor | None) -> Step:
        return self.head.first(states, tokens, weights, spec_tokens)

    def next(self, memory: Tensor, states: Tensor, tokens: Tensor, weights: Weights) -> Step:
        return self.head.next(memory, states, tokens, weights)

    def score(self, queries: Tensor, candidates: Sequence[Candidates], followers: list[list[int]] | None) -> Top:
        """The places of each query's likeliest candidates, and their probabilities. `followers` are places too."""
        vectors = queries[:, : self.table.shape[1]]
        products = self._multiply(self.table, None, vectors)
        if not self.vocabulary.n_recent:
            return likeliest(products + self.vocabulary.bias)
        rare = torch.cat([self._multiply(own.table, None, vectors[run]) for own, run in runs(candidates)])
        seen = torch.stack([own.seen for own in candidates if own.seen is not None])
        logits = self.head.output.finish(
            torch.cat([products, rare], 1),
            queries,
            torch.stack([own.bias for own in candidates]),
            upload(seen, self.device, seen.dtype),
            None if followers is None else upload(followers, self.device),
        )
        return likeliest(logits)
