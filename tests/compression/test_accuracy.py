import json
import re
from collections import Counter

import pytest
from compression_samples import QUESTION, prose
from tiny import tiny_model

from hf_specprefill.evaluation.accuracy import generated, metrics, report, ruler
from hf_specprefill.evaluation.accuracy.examples import Example, read_examples
from hf_specprefill.evaluation.accuracy.journal import Journal
from hf_specprefill.evaluation.accuracy.runner import Evaluator, plan


@pytest.mark.parametrize(
    ("metric", "reply", "answers", "expected"),
    [
        ("f1", "The cat sat.", ["a dog", "cat"], 2 / 3),
        ("f1", "北京市", ["北京"], 0.8),
        ("exact_match", "The Cat!", ["cat"], 1),
        ("exact_match", "cats", ["cat"], 0),
        ("contains", "It was Four Seasons.", ["the Four Seasons"], 1),
        ("contains", "In 1999", ["9"], 0),
        ("recall", "AB and CD", ["AB", "EF"], 0.5),
        ("rouge_l", "a b c d", ["a c d e"], 0.75),
        ("rouge_l", "你好", ["你好"], 1),
        ("edit_similarity", "\n# note\nabcd\nmore", ["abce"], 0.75),
        ("number_accuracy", "Paragraph 3 or 4", ["Paragraph 3"], 0.5),
    ],
)
def test_metrics(metric, reply, answers, expected):
    assert metrics.METRICS[metric](reply, answers) == pytest.approx(expected)


def test_naming_several_classes_divides_the_credit():
    classes = ["City", "Other location", "location"]
    assert metrics.class_accuracy("Other location", ["Other location"], classes) == 1
    assert metrics.class_accuracy("City or Other location", ["Other location"], classes) == 0.5


def test_intervals():
    assert report.wilson_interval(0.5, 100) == pytest.approx((0.4038, 0.5962), abs=1e-4)
    assert report.ratio_interval([1, 0, 1, 1], [1, 0, 1, 1]) == (1, 1)


@pytest.mark.parametrize("task", generated.TASKS)
def test_generated_tasks_are_repeatable_and_hold_their_answers(task):
    first, second = generated.generate(task, 2, 600, lambda text: len(text.split()))
    assert first != second and [first] == list(generated.generate(task, 1, 600, lambda text: len(text.split())))
    assert 600 <= len(first.context.split()) < 720 and metrics.recall(first.context, first.answers) == 1
    if task == "aggregation":
        assert {word for word, _ in Counter(metrics.words(first.context)).most_common(3)} == set(first.answers)


def test_exactly_the_named_function_has_a_bug():
    (example,) = generated.generate("bug", 1, 600, lambda text: len(text.split()))
    functions = {}
    exec(example.context, functions)
    right = {"total": 19, "largest": 9, "smallest": 1, "count": 4, "first": 5, "last": 4}
    names = re.findall(r"def (\w+)", example.context)
    assert (
        tuple(name for name in names if functions[name]([5, 1, 9, 4]) != right[name.split("_")[0]]) == example.answers
    )


def test_rulers_tasks_share_one_haystack_that_holds_every_answer(tmp_path):
    rows = [
        {"text": f"Mill {n} has {n}0 stones.", "qas": [{"question": "How many?", "answers": f"{n}0"}]}
        for n in range(400)
    ]
    (path := tmp_path / "passages.jsonl").write_text("\n".join(map(json.dumps, rows)))
    examples = list(ruler.generate(16, 1500, lambda text: len(text.split()), ruler.read_passages(path)))
    (context,) = {example.context for example in examples}
    assert len(examples) == 64 and 1500 <= len(context.split()) < 1510
    for example in examples:
        places = [context.index(answer) for answer in example.answers]
        assert places == sorted(places)
        if example.task == "ruler-paraphrase":
            needle = re.search(f"The [^.]*{example.answers[0]}", context)[0]
            assert not {*re.findall(r"\w+", needle.lower())} & {*re.findall(r"\w+", example.question.lower())}
    with pytest.raises(ValueError, match="do not fill"):
        list(ruler.generate(1, 9000, lambda text: len(text.split()), ruler.read_passages(path)))
    path.write_text('{"text": "A mill."}')
    with pytest.raises(ValueError, match=r"passages\.jsonl:1: a passage needs"):
        ruler.read_passages(path)


def test_longbench_rows_get_their_task_s_metric_and_bad_rows_their_line(tmp_path):
    path = tmp_path / "rows.jsonl"
    row = {"context": "c", "input": "q", "answers": ["a"], "all_classes": None}
    rows = [{**row, "dataset": name} for name in ("hotpotqa", "gov_report_e", "trec", "lcc")]
    path.write_text("\n".join(map(json.dumps, [*rows, {"context": "c"}])))
    examples = read_examples(path)
    assert [next(examples).style.metric for _ in rows] == ["f1", "rouge_l", "class_accuracy", "edit_similarity"]
    with pytest.raises(ValueError, match=r"rows\.jsonl:5: a row must"):
        next(examples)


def test_a_run_resumes_after_an_interruption(tmp_path, chat_tokenizer, monkeypatch):
    examples = [Example("qa", prose(seed=seed), QUESTION, ("4711",)) for seed in range(2)]
    steps, path = plan(["bm25", "full", "truncate"], [0.2]), tmp_path / "run.jsonl"
    model = tiny_model(vocab_size=len(chat_tokenizer))
    runner = Evaluator(chat_tokenizer, None, model)
    whole = runner.run(examples, steps, Journal(path, {"model": "tiny"}))
    assert [(result.method, result.kept) for result in whole[1:3]] == [("truncate", 0), ("bm25", 1)]
    assert whole[0].kept_tokens < 256 < whole[0].original_tokens
    assert re.search(r"\| bm25 +\| 0.2 +\| 2 .*\| 100.0 \(34-100\)", report.table(whole))

    path.write_bytes(path.read_bytes()[:-30])
    calls, generate = [], model.generate
    monkeypatch.setattr(model, "generate", lambda *args, **kwargs: calls.append(1) or generate(*args, **kwargs))
    assert runner.run(examples, steps, Journal(path, {"model": "tiny"})) == whole and len(calls) == 1
    with pytest.raises(ValueError, match="other settings"):
        Journal(path, {"model": "another"})


def test_another_file_is_not_taken_for_a_journal(tmp_path):
    (path := tmp_path / "notes.txt").write_text("my notes")
    with pytest.raises(ValueError, match="not in the"):
        Journal(path, {})
    assert path.read_text() == "my notes"
