"""The experts of a mixture, outside the native stack. Only those to which a token is routed are read."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

Groups = Sequence[tuple[int, int]]
"""An (expert, count) for each run of rows that go through the same expert."""
GroupedLinear = Callable[[Tensor, Groups], Tensor]


def run_experts(
    x: Tensor,
    chosen: Tensor,
    weights: Tensor,
    up: GroupedLinear,
    activate: Callable[[Tensor], Tensor],
    down: GroupedLinear,
) -> Tensor:
    """For `x` [tokens, hidden size], the sum of the results of the experts `chosen` [tokens, k] by their `weights`."""
    experts, order = chosen.flatten().sort(stable=True)
    groups = list(zip(*(part.tolist() for part in experts.unique_consecutive(return_counts=True)), strict=True))
    results = down(activate(up(x[order // chosen.shape[1]], groups)).contiguous(), groups)
    results = torch.empty_like(results).index_copy_(0, order, results).unflatten(0, chosen.shape)
    return (results * weights[..., None]).sum(1).to(x.dtype)
