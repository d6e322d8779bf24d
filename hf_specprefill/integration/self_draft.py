"""The `self_draft` option of `enable` and `load_drafter`."""

from __future__ import annotations

from typing import Any, Literal

from transformers import PreTrainedModel

from ..drafters import HybridDrafter, SelfDrafter, Target
from ..engine.memory import free_bytes
from ..errors import Unsupported
from .install import install

SelfDraft = bool | Literal["auto"]

_SMALLEST_COPY = 150e6  # bytes; the pass of a smaller one is mostly overhead


def check_self_draft(value: Any) -> None:
    if not isinstance(value, bool) and value != "auto":
        raise ValueError(f'self_draft must be True, False or "auto", not {value!r}')


def with_self_drafter(model: PreTrainedModel, drafter: Any, self_draft: SelfDraft, kernels: bool) -> Any:
    """The drafter, or if a 4-bit copy is to draft as well, a hybrid of the two that shares what it has learned."""
    if not self_draft or (drafter is not None and drafter.needs.rounded_copy):
        return drafter
    if self_draft == "auto" and not self_draft_pays(model, kernels):
        return drafter
    others = drafter.drafters if type(drafter) is HybridDrafter else () if drafter is None else (drafter,)
    hybrid = HybridDrafter(*others, SelfDrafter())
    hybrid.target = Target.of(model) if drafter is None else drafter.target
    if drafter is not None:
        hybrid.rankers, hybrid.costs = drafter.rankers, drafter.costs
        hybrid.throttle_histories = drafter.throttle_histories
    hybrid.clear_on_reset(install(model).prefixes)
    return hybrid


def self_draft_pays(model: PreTrainedModel, kernels: bool = True) -> bool:
    """Whether the model is large enough to gain from a 4-bit copy, and the memory for one is free."""
    try:
        needed = install(model).engine.get(model, kernels).rounded_bytes()
    except Unsupported:
        return False
    return _SMALLEST_COPY <= needed <= free_bytes(model.device) / 2
