#!/usr/bin/env bash
# Trains the released heads into ./retrained, from the kept answers. The text is tokenized anew and split anew for
# validation, so the weights are alike and not the same.
set -euo pipefail
here=$(dirname "$0")
for head in dlite owl; do
  hf-specprefill train $head HuggingFaceTB/SmolLM2-360M-Instruct --data "$here/data/smollm2-360m-answers.jsonl.gz" \
    --recipe "$here/recipes/$head-laptop.json" --set use_answers=true --work retrained/work --out retrained/$head \
    --license apache-2.0 --data-name "Dolly, GSM8K (train), GPTeacher, OASST1 and SQuAD (train)"
done
