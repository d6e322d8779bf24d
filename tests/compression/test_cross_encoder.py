"""`auto` with a cross-encoder, and which scorer a user gets."""

import copy
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from compression_samples import FACT, QUESTION, TEXTS, between_spans, prose
from transformers import AutoConfig, AutoModelForSequenceClassification

from hf_specprefill.compression import load_compressor, loading
from hf_specprefill.compression.cross_encoder import CrossEncoder
from hf_specprefill.compression.reader import Reader
from hf_specprefill.compression.scorers.reranking import is_story
from hf_specprefill.compression.structure import split
from hf_specprefill.kernels.dispatch import cpu_backend
from hf_specprefill.kernels.matrix import has_block_layers


def tiny_encoder(labels=1):
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = AutoConfig.for_model("bert", vocab_size=512, num_labels=labels, initializer_range=0.3, **sizes)
    torch.manual_seed(0)
    return AutoModelForSequenceClassification.from_config(config).eval()


@pytest.fixture(scope="module")
def reranked(chat_tokenizer):
    return load_compressor(chat_tokenizer, scorer=tiny_encoder())


@pytest.fixture(scope="module")
def default():
    return load_compressor()


@pytest.mark.parametrize("labels", [1, 2])
def test_batched_scores_are_the_model_s_for_each_pair_alone(chat_tokenizer, labels):
    model = tiny_encoder(labels)
    pairs = [(QUESTION, prose(size, seed=seed)[: 300 * size - seed]) for size in (1, 2, 9) for seed in range(3)]
    expected = []
    for pair in pairs:
        inputs = chat_tokenizer(*pair, truncation=True, max_length=510, return_token_type_ids=True, return_tensors="pt")
        logits = model(**inputs).logits[0].tolist()
        expected.append(logits[0] if labels == 1 else logits[1] - logits[0])
    np.testing.assert_allclose(load_compressor(chat_tokenizer, scorer=model).scorer.scores(pairs), expected, atol=1e-4)


@pytest.mark.parametrize("kind", TEXTS)
def test_any_text_is_scored_within_the_limit(reranked, count, kind):
    read = reranked.scorer.tokens_read
    result = reranked.with_options(keep=0.3).compress(TEXTS[kind], f"{QUESTION} ({kind})")
    assert reranked.scorer.tokens_read > read and 0 < result.kept_tokens <= 0.3 * count(TEXTS[kind])
    between_spans(result, [TEXTS[kind]])


def test_a_repeated_call_is_not_read_again_and_read_tokens_bounds_the_reading(reranked, count):
    compressor, text = reranked.with_options(budget=100, read_tokens=500), prose(200)
    start = compressor.scorer.tokens_read
    first = compressor.compress(text, QUESTION)
    read = compressor.scorer.tokens_read
    assert FACT in first.text and 0 < read - start < count(text) / 4
    assert compressor.compress(text, QUESTION) == first and compressor.scorer.tokens_read == read
    assert copy.deepcopy(compressor).compress(text, QUESTION) == first
    compressor.reset()
    assert compressor.compress(text, QUESTION) == first and compressor.scorer.tokens_read > read


def story(middle):
    days = [f"On day {day} I walked with Mara to her boat. She mended her nets, and we ate." for day in range(40)]
    return "\n\n".join([*days[:20], middle, *days[20:]])


@pytest.mark.parametrize("kind", TEXTS)
def test_other_texts_are_not_stories_even_if_they_quote_one(kind):
    assert is_story(split([story("It rained.")], 1000, None))
    assert not is_story(split([TEXTS[kind], "I told her that we had seen him."], 1000, None))


def test_in_a_story_the_model_chooses_the_sentence_and_the_reply_comes_with_it(reranked, monkeypatch):
    def scores(pairs):
        return np.array([-5.0 if "trade" in text else -11.0 for _, text in pairs])

    monkeypatch.setattr(reranked.scorer, "scores", scores)
    before = "I saw that her father had left his work. " * 4
    text = story(f"{before}Then I asked what his trade had been. A cooper, she said.")
    kept = reranked.with_options(budget=60).compress(text, "What was her father's work?").text
    assert "his trade had been. A cooper" in kept


def test_what_a_cross_encoder_cannot_do_is_refused(reranked, chat_tokenizer, heads):
    with pytest.raises(ValueError, match="needs a causal model"):
        reranked.with_options(method="ehpc")
    with pytest.raises(ValueError, match="heads are for a causal"):
        load_compressor(chat_tokenizer, scorer=tiny_encoder(), heads=heads)
    with pytest.raises(ValueError, match="3 labels"):
        load_compressor(chat_tokenizer, scorer=tiny_encoder(3))


@pytest.fixture
def defaults(tmp_path, monkeypatch, chat_tokenizer, scorer_model, heads):
    """Folders that stand for the two default models, and the names of those that were loaded."""
    for constant, model in (("DEFAULT_CROSS_ENCODER", tiny_encoder()), ("DEFAULT_SCORER", scorer_model)):
        for part in (model, chat_tokenizer):
            part.save_pretrained(tmp_path / constant)
        monkeypatch.setattr(loading, constant, str(tmp_path / constant))
    heads.save(loading.DEFAULT_SCORER)
    loaded, load = [], loading.load_scorer
    monkeypatch.setattr(loading, "load_scorer", lambda name, device: loaded.append(name) or load(name, device))
    return loaded


def test_only_the_model_that_is_needed_is_loaded(defaults):
    compressor = load_compressor()
    assert isinstance(compressor.scorer, CrossEncoder) and defaults == [loading.DEFAULT_CROSS_ENCODER]
    published = [compressor.with_options(method=method) for method in ("ehpc", "specprefill")]
    assert isinstance(published[0].scorer, Reader) and published[0].scorer is published[1].scorer
    assert published[0].with_options(method="auto").scorer is compressor.scorer
    defaults.clear()
    for options in ({"method": "ehpc"}, {"scorer": loading.DEFAULT_SCORER}, {"heads": loading.DEFAULT_SCORER}):
        assert isinstance(load_compressor(**options).scorer, Reader)
    assert defaults == [loading.DEFAULT_SCORER] * 3


def test_offline_the_earlier_default_serves_if_it_is_cached(defaults, monkeypatch, tmp_path):
    monkeypatch.setattr(loading, "DEFAULT_CROSS_ENCODER", str(tmp_path / "not" / "there"))
    monkeypatch.setattr(loading, "try_to_load_from_cache", lambda *_: None)
    with pytest.raises(OSError, match="cannot load"):
        load_compressor()
    monkeypatch.setattr(loading, "try_to_load_from_cache", lambda *_: "model.safetensors")
    with pytest.warns(UserWarning, match="the slower"):
        assert FACT in load_compressor(keep=0.2).compress(prose(), QUESTION).text


@pytest.mark.download
def test_the_default_runs_on_the_integer_kernels_with_nearly_its_own_scores(default):
    exact = load_compressor(scorer=AutoModelForSequenceClassification.from_pretrained(loading.DEFAULT_CROSS_ENCODER))
    pairs = [(QUESTION, FACT), *((QUESTION, text[:600]) for text in TEXTS.values())]
    is_rounded = cpu_backend().name in ("cpu-avx2", "cpu-avx512")
    assert has_block_layers(default.scorer.model) == is_rounded and not has_block_layers(exact.scorer.model)
    np.testing.assert_allclose(copy.deepcopy(default).scorer.scores(pairs), exact.scorer.scores(pairs), atol=0.1)


@pytest.mark.download
@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_a_worker_that_is_forked_after_the_loading_can_compress():
    script = """
import os, signal, hf_specprefill as sp
compressor = sp.load_compressor(budget=20)
if not os.fork():
    signal.alarm(60)
    os._exit("mat" not in compressor.compress("It rained. " * 99 + "The key is under the mat.", "Which key?").text)
assert os.wait()[1] == 0
"""
    subprocess.run([sys.executable, "-c", script], env=os.environ | {"OMP_NUM_THREADS": "2"}, check=True)


@pytest.mark.download
def test_the_default_finds_an_answer_that_shares_no_word_with_the_question(default):
    text = prose(12, "My sister adores ripe mangoes.")
    assert "mangoes" in default.with_options(budget=40).compress(text, "Favourite fruit?").text


@pytest.mark.download
def test_the_default_follows_a_name_to_the_second_step(default):
    towns = ["Alder", "Brindle", "Corvane", "Dunmore", "Elwick", "Farrow", "Glenholt", "Harrow", "Ivery", "Kestrel"]
    passages = [f"{town}\n{town} lies on the river {town[::-1].title()}. {prose(1, 'It is old.')}" for town in towns]
    passages.insert(2, "The Blue Kettle\nThe Blue Kettle is an inn that was built in Glenholt in 1802.")
    question = "Which river runs through the town where the Blue Kettle is?"
    kept = default.with_options(budget=60).compress("\n\n".join(passages), question).text
    assert "built in Glenholt" in kept and "river Tlohnelg" in kept


@pytest.mark.download
@pytest.mark.parametrize(
    ("kind", "question", "answer"),
    [("chinese", "第57座桥建于哪一年", "1957"), ("table", "What is the amount of row 63?", "2331.25")],
)
def test_the_default_trusts_exact_words_where_the_model_sees_no_difference(default, kind, question, answer):
    assert answer in default.with_options(keep=0.1).compress(TEXTS[kind], question).text
