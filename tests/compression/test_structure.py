import csv
import io
import json
import textwrap

import pytest
from compression_samples import FACT, QUESTION, is_marked_part, log, prose, python_source, table, tool_result
from hypothesis import given
from hypothesis import strategies as st

from hf_specprefill.compression import load_compressor
from hf_specprefill.compression.structure import code_ranges, split
from hf_specprefill.evaluation.accuracy.baselines import Random


def units_of(text, room=4000):
    layout = split([text], room)
    return [layout.text_of(unit) for unit in layout.units]


@pytest.mark.parametrize(
    "sentences",
    [
        ["Dr. Lee paid $3.50 for os.path.join on example.com.", "It was cheap!"],
        ["他来了。", "她走了\uff01", "好。"],
        ["वह आया।", "वह गई।"],
        ["Он пришёл.", "Она ушла."],
    ],
)
def test_prose_is_cut_on_sentences(sentences):
    assert units_of(" ".join(sentences)) == sentences


def test_wrapped_lines_are_one_sentence_and_list_items_are_not():
    sentence = "This sentence goes on " + "and on " * 30 + "to its end."
    wrapped = textwrap.fill(sentence, 70)
    assert units_of(wrapped) == [wrapped]
    assert units_of("- milk\n- eggs\n- flour") == ["- milk", "- eggs", "- flour"]


@pytest.mark.parametrize("title", ["Passage 7:\nThe Island\n", "CHAPTER II\n\n", "# Guide\n\n## The Island\n"])
def test_a_passage_keeps_its_title(lexical, title):
    text = f"{prose(6, 'Nothing.')}\n\n{title}{prose(1)}"
    kept = lexical.with_options(budget=75).compress(text, QUESTION).text
    assert kept.index(title.strip()) < kept.index(FACT)


def test_a_line_of_code_keeps_its_signatures_and_imports(lexical):
    source = python_source()
    kept = lexical.with_options(budget=260).compress(source, "Who calls zanzibar_vault?").text
    needed = ["import os", "import Path", "class Shelf3:", "@staticmethod", "def weigh_3(\n        items,\n    ):"]
    places = [kept.index(part) for part in (*needed, "for item in items:", "zanzibar_vault(item)")]
    assert places == sorted(places)
    assert set(kept.split("\n")) <= {*source.split("\n"), "..."}


def test_a_short_function_is_one_unit():
    assert "    def name(self):\n        return 'shelf 0'" in units_of(python_source())


def test_braces_stay_balanced(lexical):
    body = "".join(f"        total = step{n}(total);\n" for n in range(30))
    methods = "".join(f"    int run{n}(int total) {{\n{body}        return mark{n}(total);\n    }}\n" for n in range(5))
    kept = lexical.with_options(budget=200).compress(f"import a.B;\nclass Job {{\n{methods}}}\n", "mark3").text
    assert "int run3(" in kept and "mark3" in kept and "import a.B;" in kept
    assert kept.count("{") == kept.count("}") >= 2


def test_kept_code_stays_between_its_fences(lexical):
    listing = f"```python\n{python_source(4)}```"
    text = f"{prose(2, 'Nothing.')}\n\n{listing}\n\nThat is all."
    kept = lexical.with_options(budget=280).compress(text, "zanzibar_vault").text
    assert "zanzibar_vault" in kept.split("```")[1] and kept.count("```") == 2
    assert [text[start:end] for start, end in code_ranges(text)] == [listing]


@pytest.mark.parametrize("dumps", [{}, {"indent": 2}, {"separators": (",", ":")}])
def test_json_keeps_whole_records(lexical, dumps):
    kept = json.loads(lexical.with_options(budget=220).compress(tool_result(**dumps), "Flights to Zanzibar?").text)
    assert {"id": "F20", "to": "Zanzibar", "seats": [20, 21], "open": True} in kept["flights"]


STRINGS = st.text(st.sampled_from([*'ab .,"\\\n}]好。😀']), max_size=90)
VALUES = st.recursive(
    st.none() | st.integers() | STRINGS, lambda inner: st.lists(inner) | st.dictionaries(STRINGS, inner), max_leaves=30
)


@given(st.lists(VALUES, min_size=3), st.floats(0.1, 0.9), st.booleans(), st.sampled_from([None, 1]), st.floats(0, 1))
def test_json_stays_valid_and_says_nothing_new(chat_tokenizer, values, keep, ascii_only, indent, where):
    value = {"items": values}
    text = json.dumps(value, ensure_ascii=ascii_only, indent=indent)
    place = int(where * (len(text) - 1))
    result = load_compressor(chat_tokenizer, scorer=Random(), keep=keep).compress(text, "a", pin=[(place, place + 1)])
    assert is_marked_part(json.loads(result.text), value)


@pytest.mark.parametrize("budget", range(40, 400, 60))
def test_a_full_array_never_comes_back_as_an_empty_one(chat_tokenizer, budget):
    text = json.dumps({f"k{n}": [prose(1, seed=n)] * 3 for n in range(9)})
    kept = json.loads(load_compressor(chat_tokenizer, scorer=Random(), budget=budget).compress(text, "a").text)
    assert kept and all(set(value) - {"..."} for key, value in kept.items() if key != "...")


def test_a_large_object_keeps_its_name(lexical):
    text = json.dumps([{"name": f"doc{n}", "body": prose(4, FACT if n == 2 else "No.", n)} for n in range(4)])
    kept = json.loads(lexical.with_options(budget=90).compress(text, QUESTION).text)
    assert [item["name"] for item in kept if item != "..." and FACT in item["body"]] == ["doc2"]


@pytest.mark.parametrize("separator", [",", "\t", ";", " | ", "   ", ", "])
def test_a_table_keeps_its_header_and_whole_rows(lexical, separator):
    rows = table(separator=separator).split("\n")
    kept = lexical.with_options(budget=90).compress("\n".join(rows), "Zanzibar").text.split("\n")
    assert kept[0] == rows[0] and rows[40] in kept and set(kept) <= {*rows, "..."}


def test_a_quoted_field_may_span_lines(lexical):
    text = table().replace("Zanzibar", '"Zanzibar,\nthe island"')
    kept = lexical.with_options(budget=70, delimiter="\n").compress(text, "island").text
    assert ["39", "Zanzibar,\nthe island", "1443.25"] in csv.reader(io.StringIO(kept))


def test_a_line_that_looks_like_a_title_can_be_kept_for_itself(lexical):
    assert (
        "Vault code 4711"
        in lexical.with_options(budget=40).compress(f"{prose(fact='No.')}\n\nVault code 4711", "vault").text
    )


def test_only_a_run_too_long_to_be_a_word_is_cut_without_a_break():
    assert units_of("x" * 3000, room=400) == ["x" * 3000]
    parts = units_of("e\u0301" * 5000, room=400)
    assert len(parts) > 10 and all(part.startswith("e") for part in parts)


@pytest.mark.parametrize("between", ["\n", "\n\n"])
def test_a_log_entry_keeps_its_trace(lexical, between):
    kept = lexical.with_options(budget=130).compress(log().replace("\n2024", between + "2024"), "KeyError").text
    assert '2024-05-01 10:30:00 ERROR Zanzibar failed.\n  File "vault.py", line 3\nKeyError: 4711' in kept


@pytest.mark.parametrize("text", ["[" * 50_000, '[{"a":' * 9000, "a" * 50_000, " " * 50_000 + "x", '"\n' * 9000])
def test_degenerate_text_is_split(text):
    assert "".join("".join(units_of(text)).split()) == "".join(text.split())


@pytest.mark.parametrize("label", ["May {} ;", "{} March 1984:", "1984-05-{:02} |", "09:{:02} -", "Step {}:"])
def test_an_item_of_a_flattened_list_keeps_its_label(lexical, label):
    items = (f"{label.format(n)} A mill opens. ; {FACT if n == 12 else 'A new head is elected.'}" for n in range(1, 25))
    kept = lexical.with_options(keep=0.25).compress("1984 | " + " ; ".join(items), QUESTION).text
    before, found, _ = kept.partition(FACT)
    assert found and kept.startswith("1984 |")
    assert max(range(24, 0, -1), key=lambda n: before.rfind(label.format(n)) + len(label.format(n))) == 12
