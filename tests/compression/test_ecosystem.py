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
    assert result["origin_tokens"] == count("\n\n".join(["Be brief.", *TEXTS, QUESTION]))
    assert result["compressed_tokens"] == count(prompt) <= limit.get("target_token", 0.2 * result["origin_tokens"])
    assert result["ratio"] == f"{result['origin_tokens'] / count(prompt):.1f}x"
    assert (result["rate"][-1], result["saving"][:10]) == ("%", ", Saving $")


def test_llmlingua_keeps_what_is_forced_or_fits(lexical):
    compressor = sp.PromptCompressor(compressor=lexical)
    free, forced = (compressor(TEXTS, question=QUESTION, rate=0.1, force_context_ids=ids) for ids in (None, [0]))
    assert not free["compressed_prompt_list"][0] and 0 < len(forced["compressed_prompt_list"][0]) < len(TEXTS[0]) / 2
    assert FACT in forced["compressed_prompt"] and forced["compressed_tokens"] <= 0.1 * forced["origin_tokens"]
    assert compressor([], "Be brief.", QUESTION)["compressed_prompt"] == f"Be brief.\n\n{QUESTION}"
    assert compressor(FACT, target_token=500)["compressed_prompt"] == FACT
    assert compressor([])["compressed_prompt"] == ""


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reorder_context": "sort"}, "option reorder_context"),
        ({"rate": 2}, "rate must"),
        ({"rate": 0.01, "question": QUESTION}, "no room"),
        ({"target_token": 3, "question": QUESTION}, "no room"),
        ({"target_token": 3, "force_context_ids": [1]}, "no room"),
    ],
)
def test_llmlingua_refuses(lexical, options, message):
    with pytest.raises(ValueError, match=message):
        sp.PromptCompressor(compressor=lexical).compress_prompt(TEXTS, **options)
    with pytest.raises(ValueError, match="use_llmlingua2"):
        sp.PromptCompressor(use_llmlingua2=True)


def test_llmlingua_s_own_defaults_are_accepted_and_a_long_instruction_is_extra(lexical, count):
    compressor = sp.PromptCompressor(compressor=lexical, use_llmlingua2=False, model_config={})
    result = compressor(TEXTS, prose(4), QUESTION, target_token=60, rank_method="llmlingua", force_tokens=[])
    assert result["compressed_prompt"].startswith(prose(4)) and FACT in result["compressed_prompt"]
    assert count("\n\n".join(filter(None, result["compressed_prompt_list"]))) <= 60
    assert compressor.get_token_length(FACT) == count(FACT)


def test_llmlingua_s_tagged_segments(lexical, count):
    shorten = sp.PromptCompressor(compressor=lexical).structured_compress_prompt
    tagged = (
        f"<llmlingua, compress=False>If a < b:\n</llmlingua><llmlingua, rate=0.2>{TEXTS[1]}</llmlingua>\n{TEXTS[0]}"
    )
    prompt = shorten(tagged, question=QUESTION, rate=1, concate_question=False)["compressed_prompt"]
    middle = prompt.removeprefix("If a < b:\n").removesuffix(f"\n{TEXTS[0]}")
    assert FACT in middle and count(middle) <= 0.2 * count(TEXTS[1]) and prompt.startswith("If a < b:")
    assert count(shorten(tagged, question=QUESTION, target_token=150)["compressed_prompt_list"][0]) <= 150
    for broken in ("<llmlingua, rate=0.2>open", "<llmlingua, speed=2>a</llmlingua>"):
        with pytest.raises(ValueError, match="<llmlingua> tag"):
            shorten(broken)


def test_llmlingua_s_json(lexical, tmp_path):
    data = {"id": 7, "title": TEXTS[0], "body": TEXTS[1], "tags": [f"tag {n}" for n in range(60)], "aside": "No."}
    (path := tmp_path / "config.yaml").write_text(
        "id: {rate: 0.1}\ntitle: {rate: 0.1, compress: false}\nbody: {rate: 0.2}\ntags: {rate: 0.3}\n"
        "aside: {rate: 0.1, pair_remove: true}"
    )
    kept = sp.PromptCompressor(compressor=lexical).compress_json(data, path, question=QUESTION)["compressed_prompt"]
    assert list(kept) == ["id", "title", "body", "tags"] and (kept["id"], kept["title"]) == (7, TEXTS[0])
    assert FACT in kept["body"] and len(kept["body"]) < 400 and "..." in kept["tags"] and 3 < len(kept["tags"]) < 20


def test_llmlingua_s_recover_restores_a_quotation_across_a_cut(lexical):
    original, compressed = "One goes first. Two is in C:\\dir. Three ends it.", "One goes first.\n...\nThree ends it."
    recover = sp.PromptCompressor(compressor=lexical).recover
    assert recover(original, compressed, "It says: One goes first. ... Three ends it.") == f"It says: {original}"
    assert recover(original, compressed, "Three ends it...") == "Three ends it..."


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
