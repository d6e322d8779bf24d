"""Choose the prompts that the released heads were trained on.

    python trainers/select_prompts.py train_chat.jsonl.gz prompts.jsonl

The target must read a prompt before it can answer, and only the answer is trained on, so most chosen prompts are short.
The first 1,500 rows are left out: the mixture's weights are fitted on them.
"""

import json
import random
import sys
from itertools import islice

from hf_specprefill import hub
from hf_specprefill.textfiles import read_records

# The chance that a row is taken, by the start of its source's name.
CHANCES = {
    "gsm8k": 0.3,
    "gpteacher_codegen": 0.3,
    "squad": 0.3,
    "dolly/classification": 0.4,
    "dolly/creative_writing": 1.0,
    "dolly/summarization": 1.0,
    "dolly": 0.7,
    "": 0.8,
}
SHORT, LONG, CHANCE_IF_LONG = 450, 1200, 0.45  # characters


def main(source: str, destination: str) -> None:
    generator, lines = random.Random(0), []
    for _, row in islice(read_records(source), 1500, None):
        prompt = row["messages"][0]["content"]
        chance = next(chance for name, chance in CHANCES.items() if row["source"].startswith(name))
        chance *= 1 if len(prompt) <= SHORT else CHANCE_IF_LONG if len(prompt) <= LONG else 0
        if generator.random() < chance:
            lines.append(json.dumps({"prompt": prompt, "source": row["source"]}) + "\n")
    hub.write_text(destination, "".join(lines))


if __name__ == "__main__":
    main(*sys.argv[1:])
