"""Teach a model to answer briefly with TRL's GRPO. Its rollouts run on our engine. This needs `pip install trl`.

python examples/grpo.py [MODEL]
"""

import sys

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM
from trl import GRPOConfig, GRPOTrainer

import hf_specprefill as sp

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
model = sp.enable(AutoModelForCausalLM.from_pretrained(name, dtype="float32"))


def brevity(completion_ids, **_):
    stats = sp.last_stats(model)
    print(f"The rollouts ran on {stats.backend}, and reused {stats.reused_tokens} of {stats.prompt_tokens} tokens.")
    return [-float(len(tokens)) for tokens in completion_ids]


questions = ["What is the capital of France?", "What colour is grass?"]
prompts = Dataset.from_list([{"prompt": [{"role": "user", "content": question}]} for question in questions])
has_gpu = torch.cuda.is_available()
settings = GRPOConfig(
    "grpo-output",
    max_steps=2,
    per_device_train_batch_size=4,
    num_generations=4,
    max_completion_length=16,
    use_cpu=not has_gpu,
    bf16=has_gpu,  # the native CPU kernels do not run under autocast
    save_strategy="no",
)
GRPOTrainer(model, brevity, args=settings, train_dataset=prompts).train()
