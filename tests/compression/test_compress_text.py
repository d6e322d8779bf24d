import copy
import pickle
import re

import numpy as np
import pytest
from compression_samples import FACT, QUESTION, TEXTS, between_spans, prose
from hypothesis import given
from hypothesis import strategies as st

from hf_specprefill.compression import Span, load_compressor
from hf_specprefill.compression.options import MAX_CHARACTERS
from hf_specprefill.evaluation.accuracy.baselines import PassageBM25, Random

JSON_GLUE = {",", "\\n...\\n", '"...",', ',"...",', ',"..."', ',"...":"..."'}


@pytest.mark.parametrize("method", ["auto", "specprefill", "ehpc"])
@pytest.mark.parametrize("kind", TEXTS)
def test_spans_are_verbatim_and_within_the_limit(attentive, count, method, kind):
    text = TEXTS[kind]
    result = attentive.with_options(method=method, keep=0.3, look_ahead=2).compress(text, QUESTION)
    assert result.original_tokens == count(text)
    assert 0.1 * count(text) < result.kept_tokens == count(result.text) <= 0.3 * count(text)
    allowed = {"", "\n...\n", "...\n", "\n..."} | (JSON_GLUE if kind in ("json", "mixed") else set())
    assert set(between_spans(result, [text])) <= allowed


@given(
    st.lists(st.text(st.sampled_from([*'ab1 .,\n\r\t{}[]":`#|=(好。👍\u200d\ufeff<>']), max_size=300), max_size=3),
    st.integers(1, 120),
    st.sampled_from(["\n...\n", "", " [...] "]),
    st.sampled_from(["", "ab"]),
)
def test_a_budget_holds_for_any_text(chat_tokenizer, count, documents, budget, delimiter, question):
    result = load_compressor(chat_tokenizer, scorer=Random(), budget=budget, delimiter=delimiter).compress(
        documents, question
    )
    assert count(result.text) == result.kept_tokens <= budget
    between_spans(result, documents)


@pytest.mark.parametrize("method", ["auto", "specprefill", "ehpc"])
def test_no_cut_is_inside_a_word_number_or_character(attentive, method):
    compressor = attentive.with_options(method=method, budget=150, look_ahead=1)
    for kind, inside in {"prose": r"\S\S", "one line": r"\S\S", "chinese": r"\d\d"}.items():
        edges = [edge for span in compressor.compress(TEXTS[kind], QUESTION).spans for edge in (span.start, span.end)]
        assert edges
        assert not [edge for edge in edges if edge and re.fullmatch(inside, TEXTS[kind][edge - 1 : edge + 1])]
    emoji = compressor.compress(TEXTS["emoji"], QUESTION).text
    assert emoji and not re.sub("👩‍👩‍👧‍👦|🇳🇴|👍🏽|❤️|\n?\\.\\.\\.\n?", "", emoji)


def test_auto_finds_the_question_s_words_even_with_a_random_scorer(attentive):
    assert FACT in attentive.with_options(keep=0.1).compress(prose(30), QUESTION).text


@pytest.mark.parametrize(
    ("fact", "question"),
    [
        ("Cafe\u0301 ope\u0301re\u0301.", "café"),
        ("钥匙在花盆下面。", "钥匙在哪里"),
        ("Call openVaultDoor now.", "vault door"),
    ],
)
def test_words_match_across_spellings_and_scripts(lexical, fact, question):
    assert fact in lexical.with_options(budget=45).compress(prose(fact=fact), question).text


@pytest.mark.parametrize("context", ["", [], ["", ""]])
def test_empty_text_comes_back_empty(attentive, context):
    result = attentive.with_options(keep=0.1).compress(context, QUESTION)
    assert (result.text, result.spans, result.original_tokens, result.kept_tokens) == ("", [], 0, 0)


def test_a_short_context_passes_unless_a_limit_is_stated(lexical, count):
    short, long = prose(4), prose(40)
    assert count(short) < 1024 < count(long)
    assert lexical.compress(short, QUESTION).text == short
    assert lexical.compress(long, QUESTION).kept_tokens <= count(long) / 4
    assert lexical.with_options(keep=0.25).compress(short, QUESTION).kept_tokens <= count(short) / 4
    assert (
        550 < lexical.with_options(max_prompt_tokens=700).compress(long, QUESTION).kept_tokens <= 700 - count(QUESTION)
    )


@pytest.mark.parametrize(
    "options",
    [
        {"keep": 0},
        {"keep": 25},
        {"keep": float("nan")},
        {"keep": "0.2"},
        {"keep": 0.2, "budget": 9},
        {"budget": 0.5},
        {"budget": True},
        {"max_prompt_tokens": 0},
        {"method": "best"},
        {"positions": "kept"},
        {"delimiter": "<end>"},
        {"rate": 0.5},
    ],
    ids=str,
)
def test_a_bad_option_gets_one_line(chat_tokenizer, lexical, options):
    for attempt in (lexical.with_options, lambda **given: load_compressor(chat_tokenizer, scorer=Random(), **given)):
        with pytest.raises(ValueError, match=next(iter(options))) as error:
            attempt(**options)
        assert "\n" not in str(error.value)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((b"bytes",), "must be text"),
        (("a\ud800",), "lone surrogate"),
        (("x" * (MAX_CHARACTERS + 1),), "limit is 4,000,000"),
        (("abc", "", ["missing"]), "not in the context"),
        (("abc", "", [(1, 9)]), "not in the context"),
        ((["a", "b"], "", [(0, 1)]), "a pin is"),
    ],
    ids=range(6),
)
def test_bad_input_is_refused(lexical, arguments, message):
    with pytest.raises(ValueError, match=message):
        lexical.compress(*arguments)


def test_pins_stay_and_are_extra(lexical, count):
    text = prose(20)
    first, last = text[:40], text[-45:]
    result = lexical.with_options(budget=60).compress(text, QUESTION, pin=[first, (len(text) - 45, len(text))])
    assert result.text.startswith(first) and result.text.endswith(last) and FACT in result.text
    assert result.kept_tokens <= 60 + count(first) + count(last)
    with pytest.raises(ValueError, match="max_prompt_tokens allows 20 tokens"):
        lexical.with_options(max_prompt_tokens=20).compress(text, QUESTION, pin=[text[:400]])


def test_spans_name_their_documents(lexical):
    documents = [prose(3, "Nothing.", seed) for seed in range(3)] + [prose(3)]
    result = lexical.with_options(budget=40).compress(documents, QUESTION, pin=[Span(1, 0, 9, 0.0)])
    assert [span.document for span in result.spans][:: len(result.spans) - 1] == [1, 3]
    assert FACT in result.text


def test_a_callable_counts_for_an_api_model_in_few_calls():
    calls = []
    compressor = load_compressor(lambda text: calls.append(text) or len(text.split()), scorer=PassageBM25(), budget=30)
    result = compressor.compress(prose(100), QUESTION)
    assert FACT in result.text and len(result.text.split()) <= 30 and len(calls) < 10
    with pytest.raises(ValueError, match="tokenizer"):
        compressor.compress_ids([1, 2, 3])


@pytest.mark.parametrize("question", ["", "Summarize this report.", "请总结这篇文章"])
def test_coverage_is_spread(attentive, question):
    text = prose(60)
    spans = attentive.with_options(keep=0.1).compress(text, question).spans
    assert {span.start * 8 // len(text) for span in spans} == set(range(8))


def test_joining_never_spells_a_control_token(chat_tokenizer):
    compressor = load_compressor(chat_tokenizer, scorer=Random(), budget=1, delimiter="")
    result = compressor.compress("<en" + "x" * 50 + "d> and more", pin=[(0, 3), (53, 55)])
    assert result.text == "<en d>"


def test_a_scorer_that_misbehaves_is_named(chat_tokenizer):
    class Broken:
        grid = None

        def score(self, layout, question, budget):
            return np.full(len(layout.units), np.nan)

    with pytest.raises(ValueError, match="Broken did not give"):
        load_compressor(chat_tokenizer, scorer=Broken(), keep=0.5).compress(prose(), QUESTION)


def test_copies_leave_the_original_alone_and_agree_with_it(attentive):
    compressor = attentive.with_options(keep=0.2)
    assert compressor.with_options(budget=9).options.keep is None and attentive.options.keep is None
    expected = compressor.compress(prose(), QUESTION)
    assert copy.deepcopy(compressor).compress(prose(), QUESTION) == expected
    assert pickle.dumps(compressor)
