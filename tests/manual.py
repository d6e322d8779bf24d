"""Runs the manual's code blocks as they are written, in a folder where small stand-ins have the names that they use."""

import gzip
import importlib.util
import io
import json
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from served import served
from tiny import TEXT, tiny_model, tiny_tokenizer
from trained import prompts

import hf_specprefill as sp

ROOT = Path(__file__).parents[1]
MODELS = [f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B")] + [
    "ibm-granite/granite-4.0-350m"
]
CONTEXT = "The roof leaks. Ann signed the lease in May. The rent is due on Fridays. No pets are allowed."
TEMPLATE = "{% for m in messages %}<end>{{ m.role }}\n{{ m.content }}\n{% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}<end>assistant\n{% endif %}"
_DOCUMENTED_URL = "http://127.0.0.1:8000/v1"
_TRAINING = "--set=max_new_tokens=8 --set=answer_minutes=1 --set=max_steps=2 --set=batch_size=32 --set=width=32"

# What is added to a command to make it quick. The longest start that matches counts, and a later option wins.
_SHRINKING = {
    "generate": "--max-new-tokens 8",
    "chat": "--max-new-tokens 8",
    "bench": "--seconds 1",
    "bench compare": "--max-new-tokens 4",
    "bench compare ibm-granite/granite-4.0-350m": "--max-new-tokens 4 --lengths 200",
    "bench replay": "",
    "bench sweep": "--repeats 1",
    "eval": "--rows 1 --length 100",
    "eval ruler": "--rows 1 --length 1000",
    "find-heads": "--pages 1",
    "train": _TRAINING,
    "benchmarks/compression_speed.py first-token": "--tokens 200",
    "benchmarks/compression_speed.py questions": "--tokens 200",
    "benchmarks/compression_speed.py needle": "--tokens 200",
}


def code_blocks(page):
    """The language and the text of each block."""
    return re.findall(r"^ *```(.*?)\n(.*?)^ *```", page.read_text(encoding="utf-8"), re.S | re.M)


def write_stand_ins(folder):
    """Tiny models in folders that are named like those on the Hub, and a few rows of each file of data."""
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = TEMPLATE
    model = tiny_model(hidden_size=64, intermediate_size=96, head_dim=16, max_position_embeddings=4096)
    for name in MODELS:
        model.save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)
    sp.quantize(model)
    for name in ("model.gguf", "1.7B-q4_0.gguf"):
        sp.save_gguf(model, folder / name, tokenizer)

    call = '<tool_call>{"name": "find", "arguments": {"id": "AB12"}}</tool_call>'
    turns = [("user", "Where is AB12?"), ("assistant", call), ("user", CONTEXT), ("assistant", "It is here.")]
    episode = {"task_id": 0, "trial": 0, "messages": [{"role": role, "content": text} for role, text in turns]}
    question = {"context": CONTEXT * 5, "input": "Who signed the lease?", "answers": ["Ann"]}
    asked = [{"question": f"Who is {n}?", "answers": ["Ann"]} for n in range(10)]
    rows = {
        "prompts.jsonl": [{"prompt": prompt} for prompt in prompts(6)],
        "new.jsonl.gz": [{"text": TEXT}],
        "specbench.jsonl.gz": [{"category": "qa", "turns": [TEXT]}],
        "canitedit.jsonl.gz": [{"before": "x = 1", "instruction_descriptive": "Double it."}],
        "taubench.jsonl.gz": [episode],
        "squad_dev.jsonl.gz": [{"text": f"{n}. {CONTEXT * 5}", "qas": asked} for n in range(12)],
        **{f"{name}.jsonl.gz": [question] for name in ("longqa_squad", "longqa_nq", "multihop_musique")},
        **{f"{name}.jsonl": [question] for name in ("hotpotqa", "rows")},
    }
    files = {name: "".join(json.dumps(row) + "\n" for row in own) for name, own in rows.items()}
    files |= {"report.txt": CONTEXT * 3, "logs/a.txt": TEXT, "trl/chat_templates/tiny.jinja": TEMPLATE}
    files |= dict.fromkeys(("book.txt", "book.txt.gz"), f"{CONTEXT}\n\n" * 12)
    for name, text in files.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(gzip.compress(text.encode()) if name.endswith(".gz") else text.encode())
    for name in ("benchmarks", "model_cards", "trainers"):
        (folder / name).symlink_to(ROOT / name)
    (folder / "docs").mkdir()

    # `./run` is the real script in a clone that has one test, and whose environment is this one.
    shutil.copy(ROOT / "run", folder)
    (folder / ".ci").mkdir()
    (folder / ".ci/setup").touch(0o755)
    (folder / "test_one.py").write_text("def test_one():\n    assert 1 + 1 == 2\n")
    (folder / "pytest.ini").write_text("[pytest]\ntestpaths = test_one.py\n")


class Reader:
    """Types the blocks of one page in turn. A server runs until `stack` is closed."""

    def __init__(self, run, stack, names):
        self._run, self._stack, self._names, self._url = run, stack, names, _DOCUMENTED_URL

    def python(self, text):
        exec(text.replace(_DOCUMENTED_URL, self._url), self._names)

    def sh(self, text):
        programs = {"hf-specprefill": self._command, "./run": self._script}
        programs |= {"python": self._benchmark, "accelerate": self._launch}
        for line in text.replace("\\\n", " ").splitlines():
            program, *arguments = shlex.split(line, comments=True)
            programs[program](arguments)

    def _command(self, arguments):
        if arguments[0] == "serve":
            self._url = self._stack.enter_context(served(*arguments[1:]))
            return
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(sys, "stdin", io.StringIO("Who signed the lease?\n"))
            output = self._run(*_shrunken(arguments))
        assert output.out.strip()

    def _script(self, arguments):
        _succeeds(["./run", *_shrunken(arguments)], VENV=sys.prefix, PYTEST_XDIST_AUTO_NUM_WORKERS="0")

    def _launch(self, arguments):
        _succeeds([Path(sys.executable).with_name("accelerate"), *arguments, *_TRAINING.split()])

    def _benchmark(self, arguments):
        if "scaling" in arguments:  # its workers import the script by its path
            return _succeeds([sys.executable, *arguments[:2], "200"])
        if not _has_llama_cpp():
            arguments = [argument for argument in arguments if not argument.endswith(".gguf")]
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(sys, "argv", _shrunken(arguments))
            try:
                runpy.run_path(arguments[0], run_name="__main__")
            except SystemExit as stop:
                assert not stop.code


def _has_llama_cpp():
    return importlib.util.find_spec("llama_cpp") is not None


def _shrunken(arguments):
    if "--setups" in arguments and not _has_llama_cpp():
        place = arguments.index("--setups") + 1
        arguments[place] = ",".join(name for name in arguments[place].split(",") if not name.startswith("llama.cpp"))
    starts = (" ".join(arguments[:length]) for length in (3, 2, 1))
    return [*arguments, *next((_SHRINKING[start] for start in starts if start in _SHRINKING), "").split()]


def _succeeds(command, **variables):
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert done.stdout.strip()
