"""Times the first token after a restart with `prefix_dir`, and kills writers to see whether an answer changes.

python benchmarks/prefix_folder.py restart MODEL TEXT_FILE [--length 32000]
python benchmarks/prefix_folder.py kills MODEL TEXT_FILE [--length 1100] [--kills 50]
"""

import argparse
import multiprocessing
import os
import random
import shutil
import signal
import tempfile
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import hf_specprefill as sp
from hf_specprefill.evaluation.machine import hardware


def load(arguments: argparse.Namespace) -> tuple[torch.nn.Module, torch.Tensor]:
    ids = AutoTokenizer.from_pretrained(arguments.model)(arguments.text.read_text(), return_tensors="pt").input_ids
    return AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.bfloat16), ids[:, : arguments.length]


def first_logits(model: torch.nn.Module, ids: torch.Tensor, folder: Path | None) -> tuple[torch.Tensor, float, int]:
    """The logits of the first token, the seconds until they came, and the tokens that were reused."""
    sp.enable(model, None, prefix_dir=folder)
    seen, start = [], time.perf_counter()

    def note(_: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        seen.append((logits.clone(), time.perf_counter() - start))
        return logits

    model.generate(ids, max_new_tokens=1, do_sample=False, logits_processor=[note])
    return *seen[0], sp.last_stats(model).reused_tokens


def in_new_process(arguments: argparse.Namespace, folder: Path) -> tuple[list[float], float, int]:
    logits, *rest = first_logits(*load(arguments), folder)
    return logits[0].tolist(), *rest


def restart(arguments: argparse.Namespace, folder: Path) -> None:
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        expected, slow, _ = pool.apply(in_new_process, (arguments, folder))
        print(f"Read in {slow:.1f} s. The files take {sum(one.stat().st_size for one in folder.iterdir()) >> 20} MiB.")
        for path in folder.iterdir():  # as after a reboot, the files are not in the page cache
            with path.open("rb") as file:
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        for source in ("the disk", "the page cache"):
            logits, fast, n_reused = pool.apply(in_new_process, (arguments, folder))
            print(
                f"From {source}: {fast:.2f} s, {slow / fast:.0f}x, {n_reused} reused, same bits: {logits == expected}"
            )


def kills(arguments: argparse.Namespace, folder: Path) -> None:
    torch.set_num_threads(1)  # a forked process has none of its parent's threads
    (model, ids), draw, n_wrong, n_unfinished, n_reused = load(arguments), random.Random(0), 0, 0, 0
    expected = first_logits(model, ids, None)[0]
    for _ in range(arguments.kills):
        shutil.rmtree(folder)
        folder.mkdir()
        writer = multiprocessing.get_context("fork").Process(target=first_logits, args=(model, ids, folder))
        writer.start()
        n_files = draw.randint(1, arguments.length // 256)
        while writer.is_alive() and len(os.listdir(folder)) < n_files:
            time.sleep(1e-4)
        os.kill(writer.pid, signal.SIGKILL)
        writer.join()
        n_unfinished += any(folder.glob("*.tmp"))
        logits, _, reused = first_logits(model, ids, folder)
        n_wrong, n_reused = n_wrong + (not logits.equal(expected)), n_reused + reused
    print(f"{arguments.kills} kills, {n_unfinished} within a file: {n_wrong} wrong answers, {n_reused} tokens reused")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["restart", "kills"])
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("--length", type=int, default=32_000)
    parser.add_argument("--kills", type=int, default=50)
    given = parser.parse_args()
    print(hardware(torch.device("cpu")))
    with tempfile.TemporaryDirectory() as temporary:
        {"restart": restart, "kills": kills}[given.what](given, Path(temporary))
