#!/usr/bin/env bash
# Trains the released heads into ./retrained, from the kept answers. The text is tokenized anew and split anew for
# validation, so the weights are alike and not the same.
set -euo pipefail
here=$(dirname "$0")

train() {
  local head=$1 size=$2 name=${2,,}
  shift 2
  hf-specprefill train "$head" "HuggingFaceTB/SmolLM2-$size-Instruct" --quantize q4_0 \
    --data "$here/data/smollm2-$name-answers.jsonl.gz" --recipe "$here/recipes/$head-laptop.json" \
    --set use_answers=true --set answer_minutes=null --work "retrained/work-$name" --out "retrained/$head-$name" \
    --license apache-2.0 --data-name "Dolly, GSM8K (train), GPTeacher, OASST1 and SQuAD (train)" "$@"
}

train dlite 360M --set 'target_layer_ids=[16,21,26,31]'
train owl 360M
train dlite 1.7B --set 'target_layer_ids=[15,19,23]' --set epochs=3
