"""What the retrieval adapters share: one compression of all documents, told document by document."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ..compression import Compressor

KEPT, SOURCE = "kept_spans", "source_spans"


def shorten(
    compressor: Compressor,
    texts: Sequence[str],
    query: str,
    metadata: Sequence[Mapping[str, Any]],
    starts: Sequence[Any],
) -> list[tuple[str, dict[str, Any]]]:
    """Each document's shortened text (empty if none of it is kept), and its metadata with the offsets added.

    `starts` says where each document begins in its source, if that is known.
    """
    result = compressor.compress(list(texts), query)
    spans: list[list[list[int]]] = [[] for _ in texts]
    for span in result.spans:
        spans[span.document].append([span.start, span.end])
    shortened = []
    for text, kept, known, start in zip(result.texts, spans, metadata, starts, strict=True):
        added = {**{name: value for name, value in known.items() if name != SOURCE}, KEPT: kept}
        # A text that was shortened before is no longer one stretch of its source.
        if isinstance(start, int) and start >= 0 and KEPT not in known:
            added[SOURCE] = [[start + offset for offset in span] for span in kept]
        shortened.append((text, added))
    return shortened
