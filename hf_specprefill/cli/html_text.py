"""HTML as Markdown, which keeps the headings, lists and tables that compression relies on."""

from __future__ import annotations

import copy
import json
from pathlib import Path
from typing import Any

from ..checks import require

_MOST_SPANNED_ROWS = 1000


def html_as_markdown(path: Path, data: bytes) -> str:
    """Raises `ImportError` without the extra `documents`."""
    markdownify, bs4, _ = (require(name, "documents") for name in ("markdownify", "bs4", "html5lib"))
    marked = json.detect_encoding(data)  # which is plain "utf-8" unless the first bytes say otherwise
    declared = marked == "utf-8" and bs4.dammit.EncodingDetector.find_declared_encoding(data, is_html=True)
    try:
        text = data.decode(declared or marked)
    except (UnicodeError, LookupError):
        raise ValueError(f"{path} is not valid {(declared or marked).upper()} text: save it as UTF-8") from None
    converter = markdownify.MarkdownConverter(
        heading_style="atx",
        strip=["a", "img"],
        escape_underscores=False,
        table_infer_header=True,
        sup_symbol="<sup>",
        sub_symbol="<sub>",
    )
    try:
        soup = bs4.BeautifulSoup(text, "html5lib")  # unlike Python's parser, it knows which end tags are optional
        for option in soup.find_all("option"):
            option.insert_after(" ")
        for row in soup.find_all("tr"):
            _repeat_spanning_cells(row)
        return converter.convert_soup(soup)
    except RecursionError:
        raise ValueError(f"{path} is nested too deeply to be read as HTML") from None


def _repeat_spanning_cells(row: Any) -> None:
    """Markdown has no `rowspan`, so such a cell is copied to the next row, whose cells then keep their headers."""
    column = 0
    for cell in _cells(row):
        if (span := min(_span(cell, "rowspan"), _MOST_SPANNED_ROWS)) > 1 and (below := row.find_next_sibling("tr")):
            repeated, others, before = copy.copy(cell), _cells(below), 0
            repeated["rowspan"] = str(span - 1)
            while others and before < column:
                before += _span(others.pop(0), "colspan")
            (others[0].insert_before if others else below.append)(repeated)
        column += _span(cell, "colspan")


def _cells(row: Any) -> list[Any]:
    return list(row.find_all(["td", "th"], recursive=False))


def _span(cell: Any, name: str) -> int:
    value = cell.get(name, "").strip()[:9]
    return max(1, int(value)) if value.isdecimal() else 1
