"""N-gram tables against plain counting, and corpus files as people save them."""

import gzip
import json
import weakref
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tiny import TEXT, tiny_model, tiny_tokenizer

import hf_specprefill as sp
from hf_specprefill.drafters import native, ngram_table
from hf_specprefill.drafters.corpus import corpus_files, read_texts
from hf_specprefill.drafters.ngram_table import NgramCounter

CORPORA = st.lists(st.lists(st.integers(0, 7), max_size=80), min_size=1, max_size=5)
LINES = ["the quick fox says héllo 日本", "    the lazy dog", "the quick dog"]


def table_of(texts, max_bytes=10**7, order=5):
    counter = NgramCounter(order)
    for text in texts:
        counter.add(text)
    return counter.table(max_bytes)


def same(first, second):
    return all(np.array_equal(first.arrays[name], second.arrays[name]) for name in first.arrays)


@given(CORPORA, st.lists(st.integers(0, 7), min_size=1, max_size=6), st.integers(2, 5))
def test_the_longest_context_comes_first_with_its_counted_shares(texts, context, order):
    expected = Counter()
    for length in range(1, min(order - 1, len(context)) + 1):
        followers = Counter(
            t[i] for t in texts for i in range(length, len(t)) if t[i - length : i] == context[-length:]
        )
        expected = followers or expected
    guesses = table_of(texts, order=order).guess(tuple(context))
    ranked = sorted(expected, key=lambda token: (-expected[token], token))[:5]
    assert (list(guesses[0][1]) if guesses else []) == ranked
    assert (list(guesses[0][2]) if guesses else []) == [expected[token] / expected.total() for token in ranked]


def test_a_table_lets_go_of_each_array_once_it_has_its_copy():
    arrays = {name: array.copy() for name, array in table_of([[1, 2], [1, 3]]).arrays.items()}
    originals = [*map(weakref.ref, arrays.values())]
    assert ngram_table.NgramTable(arrays).guess((1,)) == [(12, (2, 3), (0.5, 0.5))]
    assert all(original() is None for original in originals)


def test_a_rare_context_backs_off():
    guesses = table_of([[1, 2, 3], [9, 2, 4], [8, 2, 4]]).guess((1, 2))
    assert [tokens for _, tokens, _ in guesses] == [(3,), (4, 3)]


@pytest.mark.parametrize("index", range(5))
def test_the_native_lookup_checks_its_buffers(index):
    table = table_of([[1, 2], [1, 3]])

    def guess(replacement):
        buffers = list(table._buffers)
        buffers[index] = replacement
        return native.compiled.ngram_guess(buffers, (1,))

    whole = table._buffers[index]
    assert guess(whole) == [(12, (2, 3), (0.5, 0.5))]
    with pytest.raises(TypeError):
        guess(id(whole))
    with pytest.raises(ValueError, match="middle of a number"):
        guess(whole[:-1])
    if index == 0:
        assert guess(b"") == []
    else:
        with pytest.raises(IndexError, match="do not fit together"):
            guess(whole[:-4])


@given(CORPORA)
def test_chunks_do_not_change_the_table(texts):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ngram_table, "_CHUNK_TOKENS", 1)
        chunked = table_of(texts)
    assert same(chunked, table_of(texts))


@given(st.lists(st.lists(st.integers(0, 4), max_size=80), min_size=2, max_size=4))
def test_merging_equals_counting_together(texts):
    counter = NgramCounter()
    counter.add_table(table_of(texts[:1]))
    counter.add_table(table_of(texts[1:]))
    assert same(counter.table(10**7), table_of(texts))


def test_merging_keeps_the_share_of_dropped_followers():
    counter = NgramCounter()
    for _ in range(2):
        counter.add_table(table_of([[0, token] for token in range(1, 11)]))
    assert counter.table(10**6).guess((0,))[0][2] == (0.1,) * 5


def test_pruning_keeps_the_common_ngrams(monkeypatch):
    monkeypatch.setattr(ngram_table, "_CHUNK_TOKENS", 500)
    monkeypatch.setattr(ngram_table, "_MAX_COUNTED", 2000)
    counter = NgramCounter()
    for first in range(10, 5000, 50):
        counter.add([1, 2, 3, 4, 5, *range(first, first + 50)])
        assert len(counter._keys) <= 2000
    table = counter.table(1000)
    assert 950 < table.nbytes <= 1000
    assert table.guess((1, 2, 3, 4))[0][1:] == ((5,), (1.0,))


def test_another_tokenizer_is_refused_by_name(tokenizer):
    other = tiny_tokenizer(TEXT[::-1])
    other.name_or_path = "org/other"
    table = sp.NgramDrafter.build([TEXT], other)
    with pytest.raises(ValueError, match=r"^this n-gram table was built with the tokenizer of org/other.*llama$"):
        sp.load_drafter(tiny_model(), table, tokenizer=tokenizer)
    with pytest.raises(ValueError, match="tokenizer of org/other"):
        sp.NgramDrafter.merge(sp.NgramDrafter.build([TEXT], tokenizer), table)
    other.add_tokens(["<added by a fine-tune>"])
    assert table in sp.load_drafter(tiny_model(), table, tokenizer=other).drafters


@pytest.mark.parametrize(
    ("texts", "options"), [([], {}), ([""], {}), ([3], {}), ([TEXT], {"order": 6}), ([TEXT], {"max_bytes": 0})]
)
def test_bad_builds(tokenizer, texts, options):
    with pytest.raises(ValueError, match=r"\w"):
        sp.NgramDrafter.build(texts, tokenizer, **options)


FORMS = {
    "BOM": lambda text: text.encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n \n")).encode(),
    "no last line feed": lambda text: text[:-1].encode(),
    "UTF-16": lambda text: text.encode("utf-16"),
    "UTF-16 without a byte order mark": lambda text: text.encode("utf-16-le"),
    "gzip": lambda text: gzip.compress(text.encode("utf-16")),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", ["corpus.txt", "corpus.jsonl"])
def test_files_as_people_save_them(tmp_path, tokenizer, form, name):
    lines = LINES if name.endswith("txt") else [json.dumps({"text": line}, ensure_ascii=False) for line in LINES]
    (path := tmp_path / name).write_bytes(FORMS[form]("\n".join(lines) + "\n"))
    clean = ["\n".join(LINES)] if name.endswith("txt") else LINES
    assert same(sp.NgramDrafter.build(read_texts(path), tokenizer).table, sp.NgramDrafter.build(clean, tokenizer).table)


def test_messages(tmp_path):
    messages = [
        {"role": "user", "content": "question"},
        {"role": "assistant", "content": None, "tool_calls": []},
        {"role": "assistant", "content": [{"type": "text", "text": "answer"}]},
    ]
    (path := tmp_path / "chats.json").write_text(json.dumps([{"messages": messages, "reply": "other"}], indent=1))
    assert list(read_texts(path)) == ["answer"]
    assert list(read_texts(path, all_roles=True)) == ["question", "answer"]
    assert list(read_texts(path, field="reply")) == ["other"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"text": "a"}\n\n{"text": \n', r"bad\.jsonl:3: not valid JSON"),
        (b'{"text": "a"}\n{"body": "a"}\n', r"bad\.jsonl:2: no field"),
        (b'{"text": 3}\n', r"bad\.jsonl:1: expected"),
        (b'{"messages": [3]}\n', r"bad\.jsonl:1: a message"),
        ('{"text": "é"}'.encode("latin-1"), "not valid UTF-8"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "is binary"),
        (gzip.compress(b'{"text": "a"}\n' * 99, mtime=0)[:-9], "damaged compressed file"),
    ],
)
def test_a_broken_file_is_named_with_its_line(tmp_path, content, message):
    (path := tmp_path / "bad.jsonl").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        list(read_texts(path))


def test_folders(tmp_path):
    for name in ("b.txt", "a/z.txt", ".git/config", "out/config.json"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("text")
    assert corpus_files([tmp_path], skip=tmp_path / "out") == [tmp_path / "a/z.txt", tmp_path / "b.txt"]
