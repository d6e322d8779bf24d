"""What an agent may act on later: the identifiers in a tool result or a reply, and the values beside them.

Nothing in the chat says yet which of them it will need, so they are kept whatever their scores.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from .selection import with_needs
from .structure import TextLayout, split
from .structure.json_values import is_container
from .structure.layout import LONGEST_FIELD, LONGEST_UNIT
from .structure.records import FIELD

# More than this would leave a long listing uncompressed; its best records are kept.
MOST_PROTECTED_TOKENS = 1024
# Identifiers are extra to the limit, so a small limit is no reason to break up their sentences and records.
ROOM_FOR_IDENTIFIERS = 400
# In a longer listing, short ids such as 17 are row numbers, which a question can name.
_MOST_SHORT_IDS = 20
_MOST_FIELDS = 40
_FEWEST_KEYS = 3

_TIMESTAMP = r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d\S*"
_WORD = re.compile(r"[#/~]?[A-Za-z0-9_][A-Za-z0-9_@:/.+=?&%#~-]*(?<![:.?&-])")
_CODE = re.compile(
    r"(?=.*\d)(?=.*[A-Za-z]).{4,}"  # letters with digits
    r"|#\d{2,}|\d{5,}|\d{2,}(?:-\d{2,}){2,}|\d{3,}-\d{3,}|\d{1,3}(?:\.\d{1,3}){3}(?::\d+)?"  # numbers, dates, addresses
    r"|.+@.+\..+|\w+://.+|[/~].+/.+|.+/.+\.[a-z]{1,5}"  # mail addresses, links and paths
    r"|[\w-]{2,}(?:\.[\w-]+)*\.[a-z]{2,4}"  # the names of files and hosts
)
# Quantities, ordinals and times also mix letters with digits.
_QUANTITY = re.compile(rf"[\d.:]+-?[a-z]{{1,7}}(?:-[a-z]+)*|[\d.:]+(?:[AP]M|[KMGT]i?B)|{_TIMESTAMP}")
_ID_NAME = r"(?:(?:\b|_)(?i:ids?|uuid|code|number|ref|reference|sku|key|token|handle|slug|sha|pin)|[a-z](?:Id|ID)s?)"
# In a sentence, the thing's own name often stands for "the id of", as in "invoice 4471".
_NUMBERED_THING = r"\b(?i:order|invoice|ticket|booking|reservation|confirmation|account|case|issue|job|request)"
_NAMED = re.compile(
    rf"{_ID_NAME}[\"'*]{{0,2}} ?[:=>] ?[\"'*\[ ]{{0,3}}([\w#@./-]+)"
    rf"|(?:{_ID_NAME}|{_NUMBERED_THING}) (?:is )?\**((?=[A-Z\d#])[A-Z\d#-]{{3,}})\b"
)
_ID_COLUMN = re.compile(rf"{_ID_NAME}\W*$")
_COLUMN_BREAKS = [re.compile(pattern) for pattern in (r"\t", r"\|", ",", ";", r"(?<=\S)  +")]
_ONE_WORD_FIELD = re.compile(r"""["']([^"']+)["']\s*:\s*["']([^\s"']{4,80})["']""")
_TIMESTAMP_FIELD = re.compile(rf"[\"']{_TIMESTAMP}[\"']$")
_NAME_FIELD = re.compile(r"[\"']name[\"']")
_BOOKKEEPING = re.compile(r"[\"']_?(?:creat|updat|modif|fetch|last|timestamp)", re.IGNORECASE)


def identifiers(text: str) -> set[str]:
    """Codes, dates, addresses and paths, and whatever is given as the value of an id."""
    words = {word for word in _WORD.findall(text) if len(word) <= LONGEST_FIELD}
    codes = {word for word in words if _CODE.fullmatch(word) and not _QUANTITY.fullmatch(word)}
    return codes | {(first or second).rstrip(".") for first, second in _NAMED.findall(text)}


@dataclass(frozen=True)
class Known:
    """What earlier turns are sure to show: identifiers, whole records, and the identifiers that calls have used."""

    identifiers: frozenset[str] = frozenset()
    records: frozenset[tuple[str, ...]] = frozenset()
    used: frozenset[str] = frozenset()

    def __or__(self, other: Known) -> Known:
        return Known(self.identifiers | other.identifiers, self.records | other.records, self.used | other.used)


def shown_by(text: str) -> Known:
    """What a turn that may be cut is sure to show. A long one may hold more than can be protected."""
    if len(text) > 2 * MOST_PROTECTED_TOKENS:
        return Known()
    layout = split([text], ROOM_FOR_IDENTIFIERS)
    groups = protected_records(layout, 0, Known())
    records = frozenset(tuple(layout.text_of(layout.units[index]) for index in group) for group in groups)
    return Known(frozenset(name for record in records for text in record for name in identifiers(text)), records)


def protected_records(layout: TextLayout, document: int, known: Known) -> list[list[int]]:
    """Groups of units that hold an identifier with the values beside it.

    The outermost records are what the text is about, and stay unless they repeat an earlier one to the letter.
    A sentence or an inner record is left out if all its identifiers came earlier, since it only refers to them.
    Code and logs are full of names that look like identifiers, and are cut by their scores alone.
    """
    units = layout.units
    members = [i for i, unit in enumerate(units) if unit.document == document and unit.kind not in ("code", "log")]
    keys = _distinct_values(layout, members)
    holders = {
        index: held
        for index in members
        if (held := identifiers(layout.text_of(units[index])) | keys[index] | _in_id_columns(layout, index))
    }
    if sum(all(len(name) < 4 for name in held) for held in holders.values()) > _MOST_SHORT_IDS:
        holders = {index: held for index, held in holders.items() if any(len(name) >= 4 for name in held)}
    groups = list(_groups(layout, document, list(holders)))
    root = next((index for index, unit in enumerate(units) if unit.document == document), None)
    outermost = min((depth for _, depth in groups if depth is not None), default=None)
    seen, records, texts = set(known.identifiers), [], set(known.records)
    for group, depth in groups:
        held = {name for index in group for name in holders.get(index, ())}
        text = tuple(layout.text_of(units[index]) for index in group)
        if (depth is not None and depth == outermost and text not in texts) or not held <= seen:
            # Beside its own identifier, a result need not repeat one that the agent has already put into a call.
            others = [index for index in group if index in holders][1:] if units[group[0]].parent == root else []
            records.append([index for index in group if index not in others or not holders[index] <= known.used])
        seen |= held
        texts.add(text)
    return records


def _distinct_values(layout: TextLayout, members: Sequence[int]) -> dict[int, set[str]]:
    """The values of each JSON field that is one word, and another in every object: a key, whatever its name."""
    columns: dict[str, list[tuple[int, str]]] = defaultdict(list)
    for index in members:
        if layout.units[index].kind == "json":
            for name, value in _ONE_WORD_FIELD.findall(layout.text_of(layout.units[index])):
                columns[name].append((index, value))
    keys: dict[int, set[str]] = defaultdict(set)
    for column in columns.values():
        values = {value for _, value in column if not _QUANTITY.fullmatch(value)}
        for index, value in column if len(values) == len(column) >= _FEWEST_KEYS else ():
            keys[index].add(value)
    return keys


def _in_id_columns(layout: TextLayout, index: int) -> set[str]:
    """The cells of a table's row that its header calls ids."""
    unit = layout.units[index]
    if unit.kind != "record" or not unit.needs:
        return set()
    header = layout.text_of(layout.units[unit.needs[0]])[:LONGEST_UNIT]
    for line in header.splitlines():
        if separator := next((one for one in _COLUMN_BREAKS if one.search(line)), None):
            names, cells = (separator.split(row.strip()) for row in (line, layout.text_of(unit)))
            named = (cell.strip('" ') for name, cell in zip(names, cells, strict=False) if _ID_COLUMN.search(name))
            return {cell for cell in named if cell} if len(cells) >= len(names) else set()
    return set()


def _groups(layout: TextLayout, document: int, holders: Sequence[int]) -> Iterator[tuple[list[int], int | None]]:
    """Each holder with the values beside it, and how deeply that record is nested. A sentence is no record."""
    units = layout.units
    scalars: dict[int, list[int]] = defaultdict(list)  # of each JSON object
    for index, unit in enumerate(units):
        if unit.document == document and unit.parent is not None and unit.close is None and unit.kind == "json":
            member, is_field = layout.text_of(unit), layout.text_of(units[unit.parent]).endswith("{")
            is_bookkeeping = _BOOKKEEPING.match(member) and _TIMESTAMP_FIELD.search(member)
            is_scalar = not is_container(member) or bool(_NAME_FIELD.match(member))
            if is_field and is_scalar and len(member) <= LONGEST_FIELD and not is_bookkeeping:
                scalars[unit.parent].append(index)
    # An object with many more scalars than a record has is a table of its own.
    records = {parent: members for parent, members in scalars.items() if len(members) <= _MOST_FIELDS}
    parents = {index: parent for parent, members in records.items() for index in members}
    for index in holders:
        if index in parents:
            if members := records.pop(parents[index], None):
                yield members, _depth(layout, parents[index])
        elif units[index].kind == "json":
            if units[index].close is None:
                yield [index], _depth(layout, index)
            else:  # the identifier is the key of an object
                yield [index, *records.pop(index, ())], _depth(layout, index)
        elif units[index].kind == "prose":
            yield [index], None
        else:
            yield sorted(with_needs(units, [index, *_fields_under(layout, index)], whole_records=True)), 0


def _fields_under(layout: TextLayout, title: int) -> Iterator[int]:
    """The short lines right below a title that give a value to a name."""
    for index in range(title + 1, min(len(layout.units), title + 1 + _MOST_FIELDS)):
        unit = layout.units[index]
        is_field = unit.end - unit.start <= LONGEST_FIELD and FIELD.match(layout.text_of(unit))
        if layout.units[title].kind != "title" or unit.needs[:1] != [title] or not is_field:
            return
        yield index


def _depth(layout: TextLayout, index: int) -> int:
    parent = layout.units[index].parent
    return 0 if parent is None else 1 + _depth(layout, parent)
