"""Short convolutions and linear recurrences over packed chains and trees, in plain torch.

Gated DeltaNet and Mamba2 are one recurrence here. Each head has a state S [key_dim, value_dim], and a token with the
query q, key k, value v, decay a and rate r takes this step from the state of its parent:

    u = r (v - a S'k)  for DeltaNet, or  u = r v  for Mamba2
    S = a S + k u'

Its output is S'q. A tree needs no state for each node, because the updates u of all its nodes follow from the committed
state by one triangular solve (STree, arXiv 2505.14969, has the form without the delta rule). The accepted path is
replayed from its keys, updates and decays.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .layout import Segment, upload
from .operands import Operand, operand, optional_operand

_TOKENS_AT_ONCE = 64  # of a chain, whose closed form takes time in the square of its length


class RecurrentBuffers(NamedTuple):
    """One sequence's tensors for one convolution or recurrence in one pass.

    The state of a convolution is its last inputs [width, channels], oldest first. That of a recurrence is
    [heads, key_dim, value_dim] in fp32.
    """

    committed: Tensor
    """The state before the pass, which does not change it."""
    next: Tensor
    """Receives the state after the segment's certain tokens."""
    record: Tensor | None
    """Receives a row for each other token: its input to a convolution, or its keys, updates and log decays."""

    def operands(self) -> tuple[Operand, Operand, Operand | None]:
        return operand(self.committed), operand(self.next), optional_operand(self.record)


class Steps(NamedTuple):
    """The inputs of a recurrence in fp32. Consecutive heads share a key head."""

    queries: Tensor
    """[tokens, key heads, key_dim], as are the keys."""
    keys: Tensor
    values: Tensor
    """[tokens, heads, value_dim]"""
    log_decays: Tensor
    """[tokens, heads], as are the rates."""
    rates: Tensor


def record_size(n_heads: int, n_key_heads: int, key_dim: int, value_dim: int) -> int:
    return n_key_heads * key_dim + n_heads * (value_dim + 1)


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, segment: Segment, memory: RecurrentBuffers) -> Tensor:
    """The depthwise causal convolution of one segment's `x` [tokens, channels] with `weight` [channels, 1, width]."""
    width = weight.shape[-1]
    inputs = torch.cat([memory.committed, x])
    memory.next.copy_(inputs[segment.n_certain :][:width])
    if memory.record is not None:
        memory.record.copy_(x[segment.n_certain :])
    if segment.parents is None:
        return nn.functional.conv1d(inputs[1:].T[None], weight, bias, groups=len(weight))[0].T
    taps = [list(range(1, width + 1))]  # for each node, the rows of `inputs` that hold its ancestors and itself
    for node, parent in enumerate(segment.parents[1:], 1):
        taps.append([*taps[parent][1:], width + node])
    total = (inputs[upload(taps, x.device)].float() * weight[:, 0].T.float()).sum(1)
    return (total if bias is None else total + bias).to(x.dtype)


def recur(steps: Steps, is_delta: bool, segment: Segment, memory: RecurrentBuffers) -> Tensor:
    """The outputs [tokens, heads, value_dim] of one segment."""
    state, outputs, group = memory.committed, [], steps.values.shape[1] // steps.keys.shape[1]
    for start in range(0, segment.n_certain, _TOKENS_AT_ONCE):
        n_certain = min(_TOKENS_AT_ONCE, segment.n_certain - start)
        stop = segment.count if start + n_certain == segment.n_certain else start + n_certain
        queries, keys, values, log_decays, rates = (x[start:stop].transpose(0, 1) for x in steps)
        queries, keys = (x.repeat_interleave(group, 0) for x in (queries, keys))
        visible = segment.visible(
            range(start, stop), range(segment.past + start, segment.past + stop), None, keys.device
        )
        totals = (log_decays[:, None] * visible).sum(-1, keepdim=True)  # over each token and its ancestors
        decays = (totals - totals.mT).masked_fill(~visible, -torch.inf).exp()  # from an ancestor to a token
        updates = rates[..., None] * (values - totals.exp() * (keys @ state) if is_delta else values)
        if is_delta:
            overlaps = rates[..., None] * decays * (keys @ keys.mT)
            updates = torch.linalg.solve_triangular(overlaps, updates, upper=False, unitriangular=True)
        outputs.append(totals.exp() * (queries @ state) + (decays * (queries @ keys.mT)) @ updates)
        state = _advance(state, keys[:, :n_certain], updates[:, :n_certain], log_decays[:, :n_certain])
    memory.next.copy_(state)
    if memory.record is not None:
        parts = steps.keys, updates.transpose(0, 1), steps.log_decays
        memory.record.copy_(torch.cat([part[-len(memory.record) :].flatten(1) for part in parts], 1))
    return torch.cat(outputs, 1).transpose(0, 1)


def replay(state: Tensor, record: Tensor, rows: Sequence[int]) -> None:
    """Take the steps in these rows of a recurrence's record, in place."""
    (n_heads, key_dim, value_dim), steps = state.shape, record[upload(rows, record.device)]
    keys, updates, log_decays = steps.tensor_split([-n_heads * (value_dim + 1), -n_heads], 1)
    keys, updates = (x.unflatten(1, (-1, dim)).transpose(0, 1) for x, dim in ((keys, key_dim), (updates, value_dim)))
    state.copy_(_advance(state, keys.repeat_interleave(n_heads // len(keys), 0), updates, log_decays.T))


def _advance(state: Tensor, keys: Tensor, updates: Tensor, log_decays: Tensor) -> Tensor:
    """The state after a chain, whose tensors are [heads, tokens, ...]."""
    totals = log_decays.cumsum(1)[..., None]
    return totals[:, -1:].exp() * state + (keys * (totals[:, -1:] - totals).exp()).mT @ updates
