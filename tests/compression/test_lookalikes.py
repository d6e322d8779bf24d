"""Text that looks like a structure which it is not, and files as people really write them."""

import pytest

from hf_specprefill.cli.inputs import list_files, read_documents
from hf_specprefill.compression.chat.contents import parts_of_reply
from hf_specprefill.compression.structure.splitting import split
from hf_specprefill.evaluation.accuracy.metrics import check_metric

NAMES = ["amber", "basalt", "cedar", "delta"]


def header_of(text, line, grid=None):
    """The outermost unit that the unit with this line stands under."""
    units = split([text], 200, grid).units
    unit = next(unit for unit in units if line in text[unit.start : unit.end])
    while unit.needs:
        unit = units[unit.needs[0]]
    return text[unit.start : unit.end]


@pytest.mark.parametrize(
    "mention", ["with `</think>`.", "with </think> too", 'as "</think>".', "so:\n```\n</think>\n```"]
)
def test_a_reply_that_mentions_a_reasoning_tag_is_an_answer(mention):
    text = f"Your code is ZX81QP. That model ends {mention}"
    assert list(parts_of_reply(text)) == [("assistant", 0, len(text))]


@pytest.mark.parametrize("text", ["Hm.</think>Yes.", "Hm.\n</think>\nYes.", "<think> Hm. </think> Yes."])
def test_reasoning_is_found_with_or_without_its_opening_tag(text):
    assert [text[start:end].strip() for role, start, end in parts_of_reply(text) if role == "reasoning"] == ["Hm."]


def test_a_record_s_last_line_is_no_title_for_the_next():
    failures = "".join(
        f"_______ test_{name} _______\n\nE   assert 0\n\nt.py:{n}: Error\n" for n, name in enumerate(NAMES)
    )
    commits = "".join(f"{'-' * 72}\nr{n} | {name} | 1 line\n\nRaise limit {n}.\n" for n, name in enumerate(NAMES))
    for n, name in enumerate(NAMES):
        assert name in header_of(failures, f"t.py:{n}:")
        assert name in header_of(commits, f"Raise limit {n}.")


def test_the_blocks_of_a_published_method_keep_their_file_s_name():
    text = "".join(
        f"==> {name}.txt <==\n" + f"The crew of {name} swept the yard before noon. " * 9 + "\n" for name in NAMES
    )
    assert header_of(text, "of cedar", lambda part: list(range(0, len(part), 90))) == "==> cedar.txt <=="


@pytest.mark.parametrize(
    ("page", "expected"),
    [
        ("<table><tr><th>A<th>B" + "<tr><td>n<td>1" * 300, "| A | B |\n| --- | --- |\n| n | 1 |\n| n | 1 |"),
        ("<p>One." * 700, "One.\n\nOne."),
        ("10<sup>6</sup> <select><option>1<option>2</select>", "10<sup>6</sup> 1 2"),
        ("<table><tr><th>A<th>B<tr><td rowspan=3>N<td>a<tr><td>b<tr><td>c", "| N | a |\n| N | b |\n| N | c |"),
        ("£5", "£5"),
    ],
    ids=["open cells", "open paragraphs", "values that touch", "rowspan", "undeclared UTF-8"],
)
def test_html(tmp_path, page, expected):
    (tmp_path / "a.html").write_bytes(page.encode())
    assert expected in read_documents(list_files([tmp_path / "a.html"]))[0]


def test_html_in_an_undeclared_encoding_is_not_guessed(tmp_path):
    (tmp_path / "a.html").write_bytes("£5".encode("cp1252"))
    with pytest.raises(ValueError, match="save it as UTF-8"):
        read_documents(list_files([tmp_path / "a.html"]))


def test_markup_in_a_file_does_not_keep_generate_from_compressing(run, tmp_path, model_folder):
    (tmp_path / "a.txt").write_text("```sh\nls\n")
    (tmp_path / "b.txt").write_text("the quick brown fox. " * 200 + "\n```\nls\n```\n")
    files = ["--file", tmp_path / "a.txt", "--file", tmp_path / "b.txt"]
    err = run("generate", model_folder, "Who?", *files, "--max-new-tokens", 4, "--scorer", model_folder).err
    assert "The model read" in err


def test_a_folder_of_results_is_no_consent_to_download_a_metric(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rouge").mkdir()
    with pytest.raises(ValueError, match="--trust-remote-code"):
        check_metric("rouge", False)
