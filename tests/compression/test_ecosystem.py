"""The adapters, against the real libraries."""

import copy
import importlib
import sys

import pytest
from compression_samples import prose
from langchain_core.documents import Document
from llama_index.core import MockEmbedding, VectorStoreIndex
from llama_index.core.llms import MockLLM
from llama_index.core.schema import ImageNode, MetadataMode, NodeWithScore, TextNode
from transformers import pipeline

import hf_specprefill as sp
from hf_specprefill.ecosystem.langchain import SpecPrefillCompressor
from hf_specprefill.ecosystem.llama_index import SpecPrefillPostprocessor

FACT, QUESTION = "The zebra sleeps in Qatar.", "Where does the zebra sleep?"
SOURCE = f"{prose()[:1500]}\n\n{FACT} {prose()[:1500]}"
STARTS = [0, 1502]
TEXTS = [SOURCE[:1500], SOURCE[1502:]]


def assert_offsets(text, whole, metadata):
    assert FACT in text
    assert len(text) < len(whole) / 2
    kept = [whole[start:end] for start, end in metadata["kept_spans"]]
    assert kept == [SOURCE[start:end] for start, end in metadata["source_spans"]] != []
    assert all(part in text for part in kept)


def test_langchain(lexical, count):
    documents = [
        Document(text, id=str(at), metadata={"start_index": at}) for text, at in zip(TEXTS, STARTS, strict=True)
    ]
    before, compressor = (
        copy.deepcopy(documents),
        SpecPrefillCompressor(compressor=lexical.with_options(budget=count(FACT) + 10)),
    )
    *_, kept = compressor.compress_documents(documents, QUESTION)
    assert (kept.id, kept.metadata["start_index"]) == ("1502", 1502)
    assert_offsets(kept.page_content, TEXTS[1], kept.metadata)
    assert documents == before
    assert "source_spans" not in compressor.compress_documents([kept], QUESTION)[0].metadata
    assert compressor.compress_documents([Document("")], QUESTION) == compressor.compress_documents([], QUESTION) == []
    with pytest.raises(ValueError, match="keep"):
        SpecPrefillCompressor(compressor=lexical, keep=0.1)


def test_llama_index(lexical, count):
    nodes = [TextNode(text=t, start_char_idx=at, metadata={"page": at}) for t, at in zip(TEXTS, STARTS, strict=True)]
    postprocessor = SpecPrefillPostprocessor(compressor=lexical.with_options(budget=count(FACT) + 10))
    index = VectorStoreIndex(nodes, embed_model=MockEmbedding(4))
    response = index.as_query_engine(llm=MockLLM(), node_postprocessors=[postprocessor]).query(QUESTION)
    (kept,) = (node for node in response.source_nodes if FACT in node.text)
    assert (kept.node_id, kept.metadata["page"], kept.score) == (nodes[1].node_id, 1502, pytest.approx(1))
    assert_offsets(kept.text, TEXTS[1], kept.metadata)
    assert FACT in str(response)  # the mock answers with its prompt
    assert "spans" not in kept.node.get_content(MetadataMode.LLM)
    assert (nodes[1].text, nodes[1].metadata, nodes[1].excluded_llm_metadata_keys) == (TEXTS[1], {"page": 1502}, [])
    assert postprocessor.postprocess_nodes(image := [NodeWithScore(node=ImageNode())]) == image


def test_a_missing_library_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "langchain_core", None)
    monkeypatch.delitem(sys.modules, "hf_specprefill.ecosystem.langchain")
    with pytest.raises(ImportError, match=r"pip install 'hf-specprefill\[langchain\]'"):
        importlib.import_module("hf_specprefill.ecosystem.langchain")


@pytest.mark.parametrize(
    "limit", [{"rate": 0.2}, {"target_token": 70}, {"target_token": 90, "concate_question": False}]
)
def test_llmlingua(lexical, count, limit):
    result = sp.PromptCompressor(compressor=lexical).compress_prompt(TEXTS, "Be brief.", QUESTION, **limit)
    prompt, asked = result["compressed_prompt"], [QUESTION] * limit.get("concate_question", True)
    assert prompt == "\n\n".join(["Be brief.", *filter(None, result["compressed_prompt_list"]), *asked])
    assert FACT in prompt
    assert result["origin_tokens"] == count("\n\n".join(["Be brief.", *TEXTS, *asked]))
    assert result["compressed_tokens"] == count(prompt) <= limit.get("target_token", 0.2 * result["origin_tokens"])
    assert result["ratio"] == f"{result['origin_tokens'] / count(prompt):.1f}x"
    assert (result["rate"][-1], result["saving"][:10]) == ("%", ", Saving $")


def test_llmlingua_keeps_what_is_forced_or_fits(lexical):
    compressor = sp.PromptCompressor(compressor=lexical)
    assert (
        compressor(TEXTS, question=QUESTION, rate=0.6, force_context_ids=[0])["compressed_prompt_list"][0] == TEXTS[0]
    )
    assert compressor(FACT, target_token=500)["compressed_prompt"] == FACT
    assert compressor([])["compressed_prompt"] == ""


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reorder_context": "sort"}, "option reorder_context"),
        ({"rate": 2}, "rate must"),
        ({"target_token": 3, "question": QUESTION}, "no room"),
        ({"target_token": 30, "force_context_ids": [1]}, "no room"),
    ],
)
def test_llmlingua_refuses(lexical, options, message):
    with pytest.raises(ValueError, match=message):
        sp.PromptCompressor(compressor=lexical).compress_prompt(TEXTS, **options)
    with pytest.raises(ValueError, match="use_llmlingua2"):
        sp.PromptCompressor(use_llmlingua2=True)


def test_the_pipeline_task(scorer_model, chat_tokenizer, heads, attentive, tmp_path):
    for part in (scorer_model, chat_tokenizer):
        part.save_pretrained(tmp_path)
    heads.save(tmp_path)
    shorten = pipeline("prompt-compression", str(tmp_path), keep=0.2, batch_size=2)
    expected = attentive.with_options(keep=0.2).compress(SOURCE, QUESTION)
    assert shorten(SOURCE, question=QUESTION)["text"] == expected.text != SOURCE
    first, second = shorten([{"context": TEXTS, "question": QUESTION}, SOURCE], budget=40)
    assert max(first["kept_tokens"], second["kept_tokens"]) <= 40
    assert set(first["spans"][0]) == {"document", "start", "end", "score"}
    with pytest.raises(ValueError, match="rate"):
        shorten(SOURCE, rate=0.5)


def test_heads_are_published_and_loaded_by_name(heads, hub_server):
    heads.push_to_hub("team/heads")
    assert type(heads).load("team/heads") == heads
