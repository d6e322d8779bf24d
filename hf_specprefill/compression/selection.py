"""Choosing the best units that fit in a number of tokens."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence

from .structure import Unit

# Once this many better units have not fitted, what still would is only short, not relevant.
_MOST_SKIPS = 64


def with_needs(units: Sequence[Unit], wanted: Iterable[int], kept: Collection[int] = ()) -> set[int]:
    """`wanted` and all that they need, less what is already kept."""
    found: set[int] = set()
    pending = list(wanted)
    while pending:
        index = pending.pop()
        if index not in found and index not in kept:
            found.add(index)
            pending += units[index].needs
    return found


def select(
    units: Sequence[Unit], order: Sequence[int], costs: Sequence[int], gap_cost: int, allowance: int, forced: set[int]
) -> set[int]:
    """Add units to `forced`, best first, while their `costs` and a delimiter for each gap stay within `allowance`.

    A unit comes with all that it needs or not at all. Only if nothing fits that way does it come without its titles,
    signatures or header; JSON always comes with its openers.
    """
    kept = set(forced)
    for bare in (False, True):
        left = allowance + (0 if forced else gap_cost)  # n runs have n - 1 gaps
        skips = 0
        for index in order:
            if left <= 0 or skips > _MOST_SKIPS + units[-1].document:
                break
            # An opener alone would say that its array or object is empty.
            if index in kept or (units[index].close is not None and not (bare and units[index].parent is None)):
                continue
            group = _with_openers(units, index) - kept if bare else with_needs(units, [index], kept)
            cost = sum(costs[member] + gap_cost * _new_runs(units, member, group, kept) for member in group)
            if cost <= left:
                kept |= group
                left -= cost
            else:
                skips += 1
        if len(kept) > len(forced):
            break
    return kept


def _with_openers(units: Sequence[Unit], index: int) -> set[int]:
    parent = units[index].parent
    return {index} if parent is None else {index} | _with_openers(units, parent)


def _new_runs(units: Sequence[Unit], index: int, group: set[int], kept: set[int]) -> int:
    """How the number of unbroken runs changes when the members of `group` are added from the left."""
    if units[index].parent is not None:
        return 0
    return 1 - (index - 1 in kept or index - 1 in group) - (index + 1 in kept)
