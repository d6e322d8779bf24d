"""A LlamaIndex node postprocessor."""

from __future__ import annotations

from ..checks import require

require("llama_index.core", "llama-index")

from llama_index.core.postprocessor.types import BaseNodePostprocessor  # noqa: E402
from llama_index.core.schema import MetadataMode, NodeWithScore, QueryBundle  # noqa: E402
from pydantic import ConfigDict, Field  # noqa: E402

from ..compression import Compressor, load_compressor  # noqa: E402
from .documents import KEPT, SOURCE, shorten  # noqa: E402


class SpecPrefillPostprocessor(BaseNodePostprocessor):
    """Cuts retrieved nodes to what a query needs, within one budget for them all. Nodes without text pass through.

    Each keeps its id, score and metadata, and gains `kept_spans` and `source_spans`, which the LLM does not see.
    """

    model_config = ConfigDict(arbitrary_types_allowed=True, extra="forbid")

    compressor: Compressor = Field(default_factory=load_compressor, exclude=True)

    @classmethod
    def class_name(cls) -> str:
        return "SpecPrefillPostprocessor"

    def _postprocess_nodes(
        self, nodes: list[NodeWithScore], query_bundle: QueryBundle | None = None
    ) -> list[NodeWithScore]:
        texts = [scored.node.get_content(MetadataMode.NONE) for scored in nodes]
        starts = [getattr(scored.node, "start_char_idx", None) for scored in nodes]
        query = query_bundle.query_str if query_bundle else ""
        shortened = shorten(self.compressor, texts, query, [scored.node.metadata for scored in nodes], starts)
        kept = []
        for scored, whole, (text, metadata) in zip(nodes, texts, shortened, strict=True):
            if not whole:
                kept.append(scored)
            elif text:
                node = scored.node.model_copy(deep=True)
                node.set_content(text)
                node.metadata = metadata
                node.excluded_llm_metadata_keys += [KEPT, SOURCE]
                node.excluded_embed_metadata_keys += [KEPT, SOURCE]
                kept.append(NodeWithScore(node=node, score=scored.score))
        return kept
