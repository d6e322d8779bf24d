"""A LangChain document compressor."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..checks import require

require("langchain_core", "langchain")

from langchain_core.documents import BaseDocumentCompressor, Document  # noqa: E402
from pydantic import ConfigDict, Field  # noqa: E402

from ..compression import Compressor, load_compressor  # noqa: E402
from .documents import shorten  # noqa: E402


class SpecPrefillCompressor(BaseDocumentCompressor):
    """Cuts retrieved documents to what a query needs, within one budget for them all. Empty ones are dropped.

    Each keeps its id and metadata, and gains `kept_spans`, and `source_spans` if it had a `start_index`.
    """

    model_config = ConfigDict(arbitrary_types_allowed=True, extra="forbid")

    compressor: Compressor = Field(default_factory=load_compressor)

    def compress_documents(self, documents: Sequence[Document], query: str, callbacks: Any = None) -> list[Document]:
        texts, metadata = [one.page_content for one in documents], [one.metadata for one in documents]
        shortened = shorten(self.compressor, texts, query, metadata, [known.get("start_index") for known in metadata])
        return [
            document.model_copy(update={"page_content": text, "metadata": added})
            for document, (text, added) in zip(documents, shortened, strict=True)
            if text
        ]
