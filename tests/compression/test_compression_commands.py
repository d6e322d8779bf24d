import gzip
import io
import json
from html.parser import HTMLParser
from pathlib import Path

import pypdf
import pytest
from compression_samples import FACT, QUESTION, prose
from pypdf.generic import DecodedStreamObject, DictionaryObject, NameObject

import hf_specprefill as sp
from hf_specprefill.cli.inputs import list_files, read_documents
from hf_specprefill.cli.main import main
from hf_specprefill.compression import HeadSet
from hf_specprefill.evaluation.accuracy.runner import Evaluator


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


def test_eval_reads_the_start_that_prompts_share_once(run, model_folder, monkeypatch):
    reply, stats = Evaluator._reply, []

    def recorded(self, example, context):
        text = reply(self, example, context)
        stats.append(sp.last_stats(self._model))
        return text

    monkeypatch.setattr(Evaluator, "_reply", recorded)
    options = ["--rows", 1, "--length", 200, "--methods", "full,truncate", "--keep", 0.8]
    assert run("eval", "needle", "--model", model_folder, *options)[0] == 0
    assert [(one.fallback, one.reused_tokens > 100) for one in stats] == [(None, False), (None, True)]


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


def pdf_of(text):
    writer = pypdf.PdfWriter()
    page, content = writer.add_blank_page(600, 200), DecodedStreamObject()
    font = {NameObject("/Subtype"): NameObject("/Type1"), NameObject("/BaseFont"): NameObject("/Helvetica")}
    fonts = DictionaryObject({NameObject("/F"): DictionaryObject(font)})
    page[NameObject("/Resources")] = DictionaryObject({NameObject("/Font"): fonts})
    content.set_data(f"BT /F 12 Tf 20 100 Td ({text}) Tj ET".encode())
    page.replace_contents(content)
    writer.write(file := io.BytesIO())
    return file.getvalue()


def test_a_folder_s_documents_are_named_and_read_as_text(run, tmp_path, model_folder, monkeypatch):
    page = '<meta charset="latin-1"><style>p {}</style><h1>Café</h1><p>A <b>key</b> &amp; more.</p><script>x()</script>'
    files = {
        "a.txt": prose(9, "No.").encode(),
        "b/c.pdf": pdf_of(FACT),
        "b/d.html.gz": gzip.compress(page.encode("latin-1")),
    }
    files |= {"e.png": b"\x89PNG\r\n\x1a\n\0\0\0\r", ".git/config": b"hidden", "scan.pdf": pdf_of("")}
    for name, data in files.items():
        (tmp_path / "docs" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "docs" / name).write_bytes(data)
    monkeypatch.chdir(tmp_path)
    code, out, err = run("compress", "docs", "--scorer", model_folder, "--keep", 1)
    expected = [prose(9, "No."), FACT, "# Café\n\nA **key** & more."]
    assert (code, out) == (
        0,
        "\n\n".join(f"==> docs/{n} <==\n{text}" for n, text in zip(files, expected, strict=False)),
    )
    assert "e.png is binary" in err and "scan.pdf holds no text" in err

    options = ["--scorer", model_folder, "-q", QUESTION, "--budget", 70, "--html", "kept.html", "--only-kept"]
    assert f"==> docs/b/c.pdf <==\n{FACT}" in run("compress", "docs", *options)[1]
    shown = Page((tmp_path / "kept.html").read_text()).text
    assert FACT in shown and "docs/b/c.pdf" in shown and "boats" not in shown
    for arguments in (["docs/e.png"], ["docs/scan.pdf"], ["docs", "--out", "docs/a.txt"]):
        assert run("compress", *arguments)[:2] == (1, "")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_files_and_standard_input_have_one_reader(tmp_path, monkeypatch, encoding, pack):
    text = "A naïve 好 line.\r\nAnother."
    (path := tmp_path / "download.gz").write_bytes(data := pack(text.encode(encoding)))
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(data)))
    assert read_documents(list_files([path])) == read_documents(list_files([Path("-")])) == [text]


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.gz", gzip.compress(prose().encode())[:-40], "damaged compressed"),
        ("a.gz", b"\x1f\x8b" + b"x" * 40, "damaged compressed"),
        ("a.txt", "café".encode("latin-1"), "not valid UTF-8"),
        ("a.pdf", b"%PDF-1.4 and no more", "cannot be read as PDF"),
    ],
    ids=range(4),
)
def test_a_damaged_file_is_named(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(ValueError, match=f"{name} .*{message}"):
        read_documents(list_files([tmp_path / name]))


def test_generate_compresses_only_when_asked_or_when_the_text_cannot_fit(run, tmp_path, model_folder):
    def report(sentences, *options):
        (path := tmp_path / "in.txt").write_text("the quick brown fox. " * sentences)
        code, _, err = run("generate", model_folder, "Who?", "--file", path, "--max-new-tokens", 4, *options)
        assert code == 0, err
        return err

    assert "ompress" not in report(10, "--scorer", "never/loaded")
    asked, needed = report(31, "--scorer", model_folder, "--keep", 0.5), report(200, "--scorer", model_folder)
    assert asked.index("as asked") < asked.index("The model read")
    assert needed.index("only 252 fit") < needed.index("The model read 2")


METRIC = """
import datasets
import evaluate


class Lengths(evaluate.Metric):
    def _info(self):
        features = datasets.Features({"predictions": datasets.Value("string"), "references": datasets.Value("string")})
        return evaluate.MetricInfo(description="", citation="", features=features)

    def _compute(self, predictions, references):
        return {"label": "lengths", "half": 0.5, "gold": len(references[0]) / 100}
"""


def test_eval_takes_a_metric_of_the_evaluate_library(run, tmp_path, model_folder, monkeypatch):
    for setting in ("HF_MODULES_CACHE", "HF_METRICS_CACHE"):
        monkeypatch.setattr(f"evaluate.config.{setting}", str(tmp_path / "cache"))
    (path := tmp_path / "lengths.py").write_text(METRIC)
    options = ["eval", "needle", "--model", model_folder, "--rows", 1, "--length", 64, "--methods", "full", "--metric"]
    assert f"{path} 50.0" in run(*options, path)[1] and f"{path}:gold 6.0" in run(*options, f"{path}:gold")[1]
    assert "it gives half, gold" in run(*options, f"{path}:other")[2]
    assert "--trust-remote-code" in run(*options, "bleu")[2]
