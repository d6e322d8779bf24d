"""Generated texts of many formats: whole lines, each under its own headers, with the record that a question names."""

import ast
import json
import random
from xml.etree import ElementTree

import pytest
from compression_samples import WORDS, is_marked_part, log, prose

from hf_specprefill.compression import load_compressor
from hf_specprefill.compression.scorers.auto import AutoScorer
from hf_specprefill.evaluation.accuracy.baselines import PassageBM25, Random

# For each format: the lines that open a group, those of a record, and those that close a group. In them, g is the
# group's name, r the record's, and n a number of its own.
FORMATS = {
    "ls": (["./{g}:", "total 96"], ["-rw-r--r-- 1 app app {n} Mar 12 09:30 {r}.txt"], [""]),
    "tree": (["├── {g}"], ["│   ├── {r}_{n}.txt"], []),
    "grep": (["src/{g}.py"], ["{n}:    total = weigh({r})"], []),
    "head": (["==> {g}.log <=="], ["2024-05-01 10:00:00 INFO job {r} took {n} ms"], []),
    "files": (["# file: {g}.py"], ["def {r}():", "    return {n}", ""], []),
    "ini": (["[{g}]"], ["{r} = {n}"], [""]),
    "yaml": (["{g}:"], ["- name: {r}", "  size: {n}"], []),
    "nested yaml": (["{g}:", "  {g}_items:"], ["    {r}:", "      size: {n}", ""], []),
    "xml": (['<shelf name="{g}">'], ['  <box id="{r}">', "    <size>{n}</size>", "  </box>"], ["</shelf>"]),
    "html": (['<table id="{g}">'], ["<tr><td>{r}</td><td>{n}</td></tr>"], ["</table>"]),
    "markdown table": (["## {g}", "| name | size |", "|---|---|"], ["| {r} | {n} |"], [""]),
    "markdown list": (["{g}", "====="], ["- {r}", "  - weighs {n} kilos"], [""]),
    "report": (["Region {g}"], ["{r},{n},open"], []),
    "stanzas": (["# {g}", ""], ["Package: {r}", "Size: {n}", ""], []),
    "cards": (["# {g}"], ["Name: {r}", "Size: {n}"], [""]),
    "diff": (
        ["diff --git a/{g}.py b/{g}.py", "--- a/{g}.py", "+++ b/{g}.py"],
        ["@@ -{n},2 +{n},2 @@", "-{r} = None", "+{r} = {n}"],
        [],
    ),
    "context diff": (
        ["*** a/{g}.py", "--- b/{g}.py"],
        ["***************", "*** {n} ****", "! {r} = None", "--- {n} ----", "! {r} = {n}"],
        [],
    ),
    "mail": (["From: {g}@example.org", "Subject: On the {g}", ""], ["The {r} weighs {n} kilos.", ""], []),
    "blocks": (["# file: {g}.tf"], ['disk "{r}" {{', "  size = {n}", "  zone = 2", "}}"], []),
    "patch": (["*** Update File: {g}.py"], ["@@", "-{r} = None", "+{r} = {n}"], []),
    "patch without hunks": (["*** Update File: {g}.py"], ["-{r} = None", "+{r} = {n}"], []),
    "html headings": (["<h2>{g}</h2>"], ["<p>{r} weighs {n}</p>"], []),
    "html lists": (
        ['<div class="title"><h2>{g}</h2><a>edit</a></div>', "<ul>"],
        ["<li>{r} weighs {n}</li>"],
        ["</ul>"],
    ),
    "html columns": (
        ["<caption>{g}</caption>", "<tr><th>name</th><th>size in {g}</th></tr>"],
        ["<tr><td>{r}</td><td>{n}</td></tr>"],
        [],
    ),
    "plist": (['<dict id="{g}">'], ["  <key>{r}</key>", "  <integer>{n}</integer>"], ["</dict>"]),
    "nginx": (["server {g} {{"], ["    location /{r} {{", "        return {n};", "    }}"], ["}}"]),
    "npm": (["+-- {g}@1.0.0"], ["| +-- {r}@{n}.0.0"], []),
    "org": (["* {g}"], ["** {r}", "   weighs {n}"], []),
    "fasta": (["; {g}"], [">{r}", "ACGT{n}ACGTTTGA"], []),
    "subtitles": (["Reel {g}", ""], ["{n}", "00:00:01,000 --> 00:00:02,000", "We saw {r} there", ""], []),
    "psql": (["Table {g}", " name    | size", "---------+------"], [" {r} | {n}"], ["(9 rows)", ""]),
    "sql": (["CREATE TABLE {g} ("], ["  {r} VARCHAR({n}),"], [");", ""]),
    "eslint": (["/src/app/{g}.js"], ["  {n}:5  error  '{r}' is not defined  no-undef"], [""]),
    "git log": (["commit 9f3a{g}", "Author: {g}", ""], ["    Raise {r} to {n}"], [""]),
}


def generate(name, rng):
    """The text, and for each record its name and number, its group's opening lines and its own lines."""
    opening, record, closing = FORMATS[name]
    lines, records = [], []
    for group in rng.sample(WORDS, 4):
        lines += (header := [line.format(g=group) for line in opening])
        for _ in range(rng.randint(8, 14)):
            label = "".join(rng.choices("bcdfklmpstvz", k=7))
            number = str(1000 + len(records))
            rows = [line.format(r=label, n=number) for line in record]
            lines += rows
            records.append((label, number, list(filter(None, header)), list(filter(None, rows))))
        lines += closing
    return rng.choice(["\n", "\r\n"]).join(lines), records


@pytest.mark.parametrize("name", FORMATS)
def test_kept_records_are_whole_and_stand_under_their_own_headers(chat_tokenizer, name):
    # A named row is found whatever the scores are, but a sentence of prose is left to them.
    compressor = load_compressor(chat_tokenizer, scorer=AutoScorer(PassageBM25() if name == "mail" else Random()))
    for seed in range(6):
        rng = random.Random(f"{name} {seed}")
        text, records = generate(name, rng)
        named = rng.choice(records)
        label = named[3][0].split()[-1] if name == "tree" else named[0]
        result = compressor.with_options(keep=rng.choice([0.15, 0.25, 0.5])).compress(text, f"How large is {label}?")
        kept = result.text.splitlines()
        assert set(kept) <= {*text.splitlines(), "..."} and "..." in kept
        openings = {header[0] for _, _, header, _ in records}
        shown = [record for record in records if record[0] in result.text or record[1] in result.text]
        assert named in shown and 1 < len(shown) < len(records)
        for label, _, header, rows in shown:
            assert "\n".join(rows) in "\n".join(kept)
            above = kept[: next(place for place, line in enumerate(kept) if label in line)]
            start = max(place for place, line in enumerate(above) if line in openings)
            assert above[start] == header[0] and set(header) - {"total 96"} <= set(above[start:])
        if name in ("xml", "html"):
            ElementTree.fromstring(f"<all>{result.text}</all>")


@pytest.mark.parametrize("dump", [json.dumps, lambda value: json.dumps(value, indent=2), str])
def test_a_large_record_keeps_its_short_fields_and_every_cut_is_marked(chat_tokenizer, dump):
    rows = [{"sku": f"s{n}", "qty": n, "tags": list(WORDS), "text": prose(3, "It's so.", n)} for n in range(9)]
    load = ast.literal_eval if dump is str else json.loads
    for budget in range(120, 900, 130):
        compressor = load_compressor(chat_tokenizer, scorer=Random(), budget=budget)
        kept = load(compressor.compress(dump({"rows": rows}), str(budget)).text)
        assert is_marked_part(kept, {"rows": rows})
        shown = [row for row in kept["rows"] if row != "..."]
        assert shown and all(row["sku"] == f"s{row['qty']}" for row in shown)


def test_json_lines_stay_json_lines(lexical):
    text = "\n".join(json.dumps({"n": n, "place": WORDS[n % 11] if n != 30 else "Zanzibar"}) for n in range(60))
    kept = [*map(json.loads, lexical.with_options(budget=40).compress(text, "Zanzibar").text.split("\n"))]
    assert kept == ["...", {"n": 30, "place": "Zanzibar"}, "..."]


def test_a_dropped_document_is_marked(lexical, count):
    documents = [prose(3, "No."), "Zanzibar is far.", prose(3, "No.", 1)]
    result = lexical.with_options(budget=count(documents[1]) + 12).compress(documents, "Zanzibar")
    assert (result.text, result.texts) == ("...\n\nZanzibar is far.\n\n...", ["", documents[1], ""])


def test_a_speaker_s_later_sentence_stays_with_the_speaker(lexical):
    speeches = [f"{WORDS[n].title()}: {prose(1, 'Zanzibar is far.' if n == 5 else 'No.', n)}" for n in range(9)]
    kept = lexical.with_options(budget=60).compress("\n\n".join(speeches), "Zanzibar").text
    assert kept.index("Meadow: ") < kept.index("Zanzibar")


@pytest.mark.parametrize("question", ["", "Summarize this log.", "Give an overview.", "What went wrong?"])
@pytest.mark.parametrize("rare", ["ERROR The tower is down.", "INFO Rotating the signing keys by request."])
def test_a_log_keeps_its_rare_lines(chat_tokenizer, question, rare):
    lines = [line for line in log(90).split("\n") if " INFO " in line]
    lines[61] = f"2024-05-01 11:00:00 {rare}"
    compressor = load_compressor(chat_tokenizer, scorer=AutoScorer(PassageBM25()), keep=0.05)
    assert lines[61] in compressor.compress("\n".join(lines), question).text


@pytest.mark.parametrize("question", ["", "Summarize this log.", "Anything unusual?"])
@pytest.mark.parametrize(
    ("line", "usual", "rare", "between"),
    [
        ('{{"level": "{}", "job": {n}}}', "info", "error", "\n"),
        ('{{"event": "{}", "job": {n}}}', "finished", "evicted by the kernel", ", "),
        ('10.0.0.{n} - - [04/Mar/2026:10:00:01 +0000] "GET /item/{n} HTTP/1.1" {} {n}7', "200", "503", "\n"),
    ],
    ids=["json lines", "json array", "status code"],
)
def test_a_structured_log_keeps_its_rare_entry(chat_tokenizer, question, line, usual, rare, between):
    lines = [line.format(rare if n == 47 else usual, n=n) for n in range(90)]
    text = between.join(lines) if between == "\n" else f"[{between.join(lines)}]"
    compressor = load_compressor(chat_tokenizer, scorer=AutoScorer(PassageBM25()), keep=0.05)
    assert lines[47] in compressor.compress(text, question).text


@pytest.mark.parametrize("request_", ["Summarize the Zanzibar affair.", "Write a short summary of Zanzibar's role."])
def test_a_summary_keeps_its_subject_and_still_covers_the_text(attentive, request_):
    facts = [f"Zanzibar sent {word}." for word in ("word", "help")]
    text = "\n\n".join(prose(30, fact, seed) for seed, fact in enumerate(facts))
    result = attentive.with_options(keep=0.1).compress(text, request_)
    assert all(fact in result.text for fact in facts)
    assert {span.start * 4 // len(text) for span in result.spans} == set(range(4))
