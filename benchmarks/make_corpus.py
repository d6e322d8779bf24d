"""Make the corpus that ships in the package, from chat rows with the fields `messages` and `source`.

    python benchmarks/make_corpus.py train_chat.jsonl.gz

Only the answers of permissively licensed sources go in; hf_specprefill/drafters/data/NOTICE.md credits them.
"""

import lzma
import sys
from itertools import islice
from pathlib import Path

from hf_specprefill import saving
from hf_specprefill.drafters import default
from hf_specprefill.textfiles import read_records

PERMISSIVE = ("gsm8k_train", "gpteacher_codegen", "gpteacher_roleplay", "oasst1")
HELD_OUT = 1500  # rows left for fit_mixture.py, which would overrate a table that knows its answers


def main(path: str) -> None:
    rows = [row for _, row in islice(read_records(path), HELD_OUT, None) if row["source"] in PERMISSIVE]
    answers = [row["messages"][-1]["content"] for row in sorted(rows, key=lambda row: row["source"])]
    with saving.replacing(Path(default.__file__).parent / "data/corpus.txt.xz") as temporary:
        temporary.write_bytes(lzma.compress(default.SEPARATOR.join(answers).encode(), preset=9))
    print(f"{len(answers):,} answers, {sum(map(len, answers)):,} characters")


if __name__ == "__main__":
    main(*sys.argv[1:])
