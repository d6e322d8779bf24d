import io
import json
from html.parser import HTMLParser

import pytest
from compression_samples import FACT, QUESTION, prose

from hf_specprefill.cli.main import main
from hf_specprefill.compression import HeadSet


@pytest.fixture
def run(capsys):
    def call(*arguments):
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return stop.value.code, *capsys.readouterr()

    return call


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, data):
        self.text += data


def test_compress_reads_files_and_standard_input_alike(run, tmp_path, model_folder, monkeypatch):
    text = prose(fact=FACT + " <script>alert('好')</script>").replace("\n", "\r\n")
    (path := tmp_path / "in.txt").write_bytes(text.encode("utf-16"))
    options = ["--scorer", model_folder, "--keep", 0.3, "--question", QUESTION + " <img src=x>"]
    code, out, err = run("compress", path, *options, "--html", tmp_path / "page.html")
    assert code == 0 and FACT in out and len(out) < len(text) / 2 and "Kept" in err
    page = Page((tmp_path / "page.html").read_bytes().decode())
    assert text in page.text and "mark" in page.tags and not {"script", "img"} & page.tags

    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
    assert run("compress", *options, "--out", tmp_path / "out.txt")[:2] == (0, "")
    assert (tmp_path / "out.txt").read_bytes().decode() == out


def test_compress_refuses_in_one_line_and_loses_nothing(run, tmp_path):
    (path := tmp_path / "in.txt").write_text("text")
    (huge := tmp_path / "huge.txt").write_text("x" * 4_000_001)
    for arguments in ([path, "--keep", 25], [path, "--out", path], [huge], [tmp_path / "missing.txt"]):
        code, out, err = run("compress", *arguments)
        assert (code, out, err.count("\n")) == (1, "", 1)
    assert path.read_text() == "text"


def test_find_heads_saves_what_it_prints(run, tmp_path, model_folder):
    code, out, _ = run("find-heads", model_folder, "--pages", 1, "--out", tmp_path)
    heads = HeadSet.load(tmp_path)
    assert code == 0 and out == heads.to_json() and len({layer for layer, _ in heads.ehpc}) == 1


def test_eval_reports_every_task_and_method(run, tmp_path, model_folder):
    (path := tmp_path / "mine.jsonl").write_text(
        json.dumps({"context": prose(), "input": QUESTION, "answers": ["4711"]})
    )
    options = [
        "--model",
        model_folder,
        "--scorer",
        model_folder,
        "--rows",
        1,
        "--metric",
        "exact_match",
        "--length",
        300,
    ]
    code, out, _ = run(
        "eval", path, "needle", *options, "--methods", "full,auto,random", "--out", tmp_path / "run.jsonl"
    )
    rows = [tuple(cell.strip() for cell in line.split("|")[1:3]) for line in out.splitlines()[2:]]
    assert code == 0 and rows == [
        (task, method) for task in ("mine", "needle", "(all)") for method in ("full", "auto", "random")
    ]
    assert "exact_match" in out and run("eval", "needle", "--methods", "best")[0] == 1
