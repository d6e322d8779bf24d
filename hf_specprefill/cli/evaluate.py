"""`hf-specprefill eval`."""

from itertools import islice
from pathlib import Path
from typing import Annotated

import typer

from ..defaults import DEFAULT_SCORER
from .inputs import Scorer, hide_progress_in_pipes
from .models import Device, Dtype, Quantize, choose_device, load_model


def command(
    context: typer.Context,
    tasks: Annotated[
        list[str],
        typer.Argument(
            metavar="TASK...",
            help="LongBench-format JSONL files, or ruler, needle, needles, tracking, aggregation, bug.",
        ),
    ],
    model: Annotated[
        str | None, typer.Option(help="The target. Without one, only the survival of the answer is measured.")
    ] = None,
    scorer: Scorer = None,
    methods: Annotated[
        str,
        typer.Option(
            help="Any of full, auto, specprefill, ehpc, cross-encoder, bm25, bm25-passages, truncate, random."
        ),
    ] = "full,auto,bm25,truncate,random",
    keep: Annotated[
        list[float] | None, typer.Option(metavar="NUMBER", help="The share kept, 0.25 by default; repeat for several.")
    ] = None,
    rows: Annotated[int, typer.Option(min=1, help="The most rows taken from each task.")] = 50,
    max_characters: Annotated[int | None, typer.Option(min=1, help="Skip rows with a longer context.")] = None,
    length: Annotated[int, typer.Option(min=64, max=500_000, help="Tokens in a generated task's context.")] = 4096,
    haystack: Annotated[
        Path | None, typer.Option(help="JSONL passages with questions, as the haystack and the QA task of ruler.")
    ] = None,
    metric: Annotated[
        str | None,
        typer.Option(
            help="In place of each task's own: one of ours, such as exact_match, or NAME[:KEY] of the evaluate library."
        ),
    ] = None,
    trust_remote_code: Annotated[
        bool, typer.Option("--trust-remote-code", help="Let the evaluate library download a metric's code and run it.")
    ] = False,
    dtype: Dtype = "auto",
    device: Device = None,
    out: Annotated[Path | None, typer.Option(help="Save each result here; the same command then resumes.")] = None,
    quantize: Quantize = None,
) -> None:
    """Measure what compression costs in accuracy.

    It compares the answers with those to the full prompt, and with simple baselines.

    \b
    Example: hf-specprefill eval hotpotqa.jsonl needle --model HuggingFaceTB/SmolLM2-360M-Instruct --out run.jsonl
    """
    from ..compat.loading import load_tokenizer
    from ..evaluation.accuracy import generated, report, ruler, runner
    from ..evaluation.accuracy.examples import Example, read_examples
    from ..evaluation.accuracy.journal import Journal, saved_settings
    from ..evaluation.accuracy.metrics import check_metric
    from ..integration.api import enable
    from ..saving import exclusively

    if quantize is not None and model is None:
        raise ValueError("--quantize needs a --model")
    if haystack is not None and "ruler" not in tasks:
        raise ValueError("--haystack is for the task ruler")
    steps = runner.plan([method.strip() for method in methods.split(",")], keep or [0.25])
    if metric:
        check_metric(metric, trust_remote_code)
    context.with_resource(exclusively(out))
    # A run that began with another default scorer goes on with it.
    scorer = scorer or saved_settings(out).get("scorer")
    tokenizer = load_tokenizer(model or scorer or DEFAULT_SCORER)

    def count(text: str) -> int:
        return len(tokenizer.tokenize(text))

    examples: list[Example] = []
    for task in tasks:
        if Path(task).exists():
            short = (
                row for row in read_examples(Path(task)) if len(row.context) <= (max_characters or len(row.context))
            )
            examples += islice(short, rows)
        elif task == "ruler":
            examples += ruler.generate(rows, length, count, ruler.read_passages(haystack) if haystack else [])
        elif task in generated.TASKS:
            examples += generated.generate(task, rows, length, count)
        else:
            raise ValueError(f"{task} is neither a file nor one of ruler, {', '.join(generated.TASKS)}")
    if not examples:
        raise ValueError("there are no rows to evaluate")
    examples = [example.scored_by(metric) for example in examples] if metric else examples
    settings = {"model": model, "scorer": scorer, "dtype": dtype} | ({"quantize": quantize} if quantize else {})
    journal, target = Journal(out, settings), None
    if model:
        target = enable(load_model(model, dtype, device, quantize=quantize)[0], drafter=None)
    hide_progress_in_pipes()
    evaluator = runner.Evaluator(tokenizer, scorer, target, choose_device(device))
    print(report.table(evaluator.run(examples, steps, journal)))
