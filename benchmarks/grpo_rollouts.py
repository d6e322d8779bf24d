"""The time of the rollouts in two steps of TRL's GRPO, with stock `generate` and with ours. They must be equal.

python benchmarks/grpo_rollouts.py [MODEL] [--generations 8] [--tokens 64] [--bf16]
"""

import argparse
import sys
import tempfile
import time

import torch
from datasets import Dataset
from huggingface_hub import constants
from transformers import AutoModelForCausalLM, PrinterCallback
from trl import GRPOConfig, GRPOTrainer

import hf_specprefill as sp
from hf_specprefill.evaluation.machine import hardware

QUESTIONS = [
    "A baker sells 14 loaves in the morning and 9 in the afternoon, for 3 dollars each. How much does she earn?",
    "Write a Python function that returns the largest of three numbers, and explain how it works.",
]

constants.HF_HUB_DISABLE_TELEMETRY = True  # TRL would report each trainer
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--generations", type=int, default=8, help="the rollouts of each step's prompt")
parser.add_argument("--tokens", type=int, default=64, help="the most that a rollout may have")
parser.add_argument("--bf16", action="store_true", help="mixed precision, in which rounding may change a rollout")
options = parser.parse_args()


def train(is_enabled):
    """The tokens of each rollout, and the seconds of each step's `generate`."""
    model, rollouts, seconds = AutoModelForCausalLM.from_pretrained(options.model, dtype="float32"), [], []
    generate = (sp.enable(model) if is_enabled else model).generate

    def timed_generate(**arguments):
        start = time.perf_counter()
        output = generate(**arguments)
        seconds.append(time.perf_counter() - start)
        if is_enabled and (reason := sp.last_stats(model).fallback):
            sys.exit(f"A rollout fell back: {reason}")
        return output

    def variety(completion_ids, **_):
        rollouts.extend(completion_ids)
        return [float(len(set(tokens))) for tokens in completion_ids]

    prompts = Dataset.from_list([{"prompt": [{"role": "user", "content": question}]} for question in QUESTIONS])
    with tempfile.TemporaryDirectory() as folder:
        settings = GRPOConfig(
            folder,
            max_steps=2,
            per_device_train_batch_size=options.generations,
            num_generations=options.generations,
            max_completion_length=options.tokens,
            use_cpu=True,
            bf16=options.bf16,
            report_to=[],
            save_strategy="no",
            disable_tqdm=True,
        )
        trainer = GRPOTrainer(model, variety, args=settings, train_dataset=prompts)
        trainer.remove_callback(PrinterCallback)
        model.generate = timed_generate
        trainer.train()
    model.generate = generate
    name = f"Ours, on {sp.last_stats(model).backend}" if is_enabled else "Stock"
    print(f"{name}: {' + '.join(f'{step:.2f}' for step in seconds)} s for {sum(map(len, rollouts))} tokens")
    return rollouts, sum(seconds)


print(f"{options.model} on {hardware(torch.device('cpu'))}: the rollouts of two steps")
(expected, stock_seconds), (actual, our_seconds) = train(is_enabled=False), train(is_enabled=True)
n_equal = sum(ours == stock for ours, stock in zip(actual, expected, strict=True))
print(f"{n_equal} of {len(expected)} rollouts are equal. Ours ran at {stock_seconds / our_seconds:.2f}x stock's speed.")
sys.exit(n_equal < len(expected) and not options.bf16)
