"""Choosing the best units that fit in a number of tokens."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence

from .structure import Unit

# Once this many better units have not fitted, what still would is only short, not relevant.
_MOST_SKIPS = 64


def with_needs(
    units: Sequence[Unit], wanted: Iterable[int], kept: Collection[int] = (), whole_records: bool = False
) -> set[int]:
    """`wanted` and all that they need, less what is already kept."""
    group: set[int] = set()
    pending = list(wanted)
    while pending:
        index = pending.pop()
        if index not in group and index not in kept:
            group.add(index)
            pending += units[index].needs
            pending += units[index].fields if whole_records else ()
    return group


def select(
    units: Sequence[Unit], order: Sequence[int], costs: Sequence[int], gap_cost: int, allowance: int, forced: set[int]
) -> set[int]:
    """Add units to `forced`, best first, while their `costs` and a delimiter for each gap stay within `allowance`.

    A unit comes with all that it needs and with its whole record, or not at all. The best one may come with less of
    its record, since it would otherwise lose its place to worse ones.
    """
    kept = set(forced)
    left = allowance + (0 if forced else gap_cost)  # n runs have n - 1 gaps between them
    skips = 0
    for index in order:
        if left <= 0 or skips > _MOST_SKIPS + units[-1].document:
            break
        # An opener alone would say nothing.
        if index in kept or units[index].close is not None:
            continue
        groups = [with_needs(units, [index], kept, whole_records=True)]
        if len(kept) == len(forced):
            siblings = [field for parent in units[index].needs[:1] for field in units[parent].fields]
            smaller: list[list[int]] = [[*siblings, *units[index].fields], units[index].fields, []]
            groups += [with_needs(units, [index, *fields], kept) for fields in smaller]
        for group in groups:
            if (cost := _cost(units, group, kept, costs, gap_cost)) <= left:
                kept |= group
                left -= cost
                break
        else:
            skips += 1
    return kept if len(kept) > len(forced) or forced else _without_headers(units, order, costs, gap_cost, left)


def _without_headers(
    units: Sequence[Unit], order: Sequence[int], costs: Sequence[int], gap_cost: int, left: int
) -> set[int]:
    """When no unit fits with its headers: the best one that fits alone, which then stands under no wrong header."""
    for index in order[:_MOST_SKIPS]:
        group = _with_openers(units, index)
        if units[index].close is None and _cost(units, group, set(), costs, gap_cost) <= left:
            return group
    return set()


def _with_openers(units: Sequence[Unit], index: int) -> set[int]:
    parent = units[index].parent
    return {index} if parent is None else {index} | _with_openers(units, parent)


def _cost(units: Sequence[Unit], group: set[int], kept: set[int], costs: Sequence[int], gap_cost: int) -> int:
    """The tokens of a group, and of the change in the number of unbroken runs when it is added from the left."""
    runs = sum(1 - (index - 1 in kept or index - 1 in group) - (index + 1 in kept) for index in group)
    return sum(costs[index] for index in group) + gap_cost * runs
