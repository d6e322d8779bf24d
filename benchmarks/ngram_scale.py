"""Time and peak memory of `build-ngrams` on 5 and 50 million tokens of generated text, and the time to load a table.

    python benchmarks/ngram_scale.py MODEL

The text is whole-word tokens drawn independently by Zipf's law, so nearly every long n-gram is new: the hard case.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from transformers import AutoTokenizer

from hf_specprefill.drafters import NgramDrafter


def main(name: str) -> None:
    tokenizer, random = AutoTokenizer.from_pretrained(name), np.random.default_rng(0)
    pieces = tokenizer.batch_decode([[token] for token in range(tokenizer.vocab_size)])
    words = np.array([piece for piece in pieces if piece.startswith(" ") and piece[1:].isalpha()], object)
    shares = 1 / np.arange(1, len(words) + 1)
    for millions in (5, 50):
        with tempfile.TemporaryDirectory() as folder:
            with Path(folder, "text.txt").open("w", encoding="utf-8") as file:
                for _ in range(millions):
                    lines = random.choice(words, (2000, 499), p=shares / shares.sum())
                    file.writelines("".join(line) + "\n" for line in lines)
            command = ["hf-specprefill", "build-ngrams", name, f"{folder}/text.txt", "-o", f"{folder}/table"]
            start = time.perf_counter()
            _, status, usage = os.wait4(subprocess.Popen(command).pid, 0)
            built = time.perf_counter()
            if status:
                sys.exit("the build failed")
            NgramDrafter.from_pretrained(f"{folder}/table").table.guess((1, 2, 3, 4))
            loading = 1e3 * (time.perf_counter() - built)
            print(f"{built - start:.1f} s, peak {usage.ru_maxrss * 1024 / 1e9:.2f} GB, loaded in {loading:.1f} ms")


if __name__ == "__main__":
    main(*sys.argv[1:])
