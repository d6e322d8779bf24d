"""Times the first token on RULER's haystacks with every cache empty, and draws that beside the results of `eval`.

python benchmarks/ruler.py times MODEL HAYSTACK_FILE times.json [--lengths 8000,16000,32000]
python benchmarks/ruler.py plot times.json docs/ruler.svg EVAL_FILE ...
"""

import json
import statistics
import time
from collections import defaultdict
from pathlib import Path

import torch
import typer
from transformers import AutoModelForCausalLM, AutoTokenizer

import hf_specprefill as sp
from hf_specprefill.chats import token_ids
from hf_specprefill.evaluation.accuracy import ruler
from hf_specprefill.evaluation.machine import hardware

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
KEEP = 1 / 8
COLOURS = {"full": "#555555", "auto": "#1660a8", "specprefill": "#e0a458", "ehpc": "#4fa57a"}
QUESTIONS = {"full": 1, "auto": 4, "specprefill": 1, "ehpc": 1}  # only the time of auto depends on the question


@app.command()
def times(name: str, haystack: Path, out: Path, lengths: str = "8000,16000,32000") -> None:
    model, tokenizer = sp.enable(AutoModelForCausalLM.from_pretrained(name)), AutoTokenizer.from_pretrained(name)
    compressors = {method: sp.load_compressor(model, method=method, keep=KEEP) for method in [*COLOURS][1:]}
    model.generate(torch.tensor([[1] * 64]), max_new_tokens=1)
    passages, seconds = ruler.read_passages(haystack), defaultdict(dict)
    print(hardware(model.device))
    for length in map(int, lengths.split(",")):
        examples = [*ruler.generate(1, length, lambda text: len(tokenizer.tokenize(text)), passages)]
        for method, count in QUESTIONS.items():
            runs = []
            for example in examples[:count]:
                chat = [{"role": "user", "content": example.prompt(example.context)}]
                ids, options = torch.tensor([token_ids(chat, tokenizer)]), {}
                if compressor := compressors.get(method):
                    compressor.reset()
                    options = {"prompt_compressor": compressor}
                sp.clear_cache(model)
                start = time.perf_counter()
                model.generate(ids, max_new_tokens=1, **options)
                runs.append(time.perf_counter() - start)
            seconds[method][length] = statistics.mean(runs)
            n_read = sp.last_stats(model).prefilled_tokens
            print(length, method, f"read {n_read}:", *(f"{run:.1f}" for run in runs), "s", flush=True)
            out.write_text(json.dumps(seconds))


@app.command()
def plot(timings: Path, picture: Path, results: list[Path]) -> None:
    import matplotlib.pyplot as plt

    panels = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))
    for path in results:
        for row in map(json.loads, path.read_text().splitlines()[1:]):
            panel = panels[f"{row['task'].removeprefix('ruler-')}, % right"]
            panel[row["method"]][round(row["original_tokens"], -3)].append(100 * row["correct"])
    for method, by_length in json.loads(timings.read_text()).items():
        panels["first token, seconds"][method] = {int(length): [one] for length, one in by_length.items()}
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "ruler", "font.size": 9})
    figure, row = plt.subplots(1, len(panels), figsize=(2 * len(panels), 2.6), layout="constrained")
    for axes, (title, panel) in zip(row, panels.items(), strict=True):
        for index, (method, colour) in enumerate(COLOURS.items()):
            lengths = sorted(panel[method])
            means = [statistics.mean(panel[method][length]) for length in lengths]
            axes.bar(
                [place + 0.2 * index - 0.3 for place in range(len(means))], means, 0.19, color=colour, label=method
            )
        axes.set_xticks(range(len(lengths)), [f"{length // 1000}k" for length in lengths])
        axes.set(title=title, ylim=(0, 100 if "%" in title else None))
        axes.spines[["top", "right"]].set_visible(False)
    row[-1].legend(frameon=False, fontsize=8)
    figure.savefig(picture, metadata={"Date": None})


if __name__ == "__main__":
    app()
