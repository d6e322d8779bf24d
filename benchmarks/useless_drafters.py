"""What drafters that never help cost, against the kernels alone, from their first call on.

    python benchmarks/useless_drafters.py MODEL SMALL_MODEL PROMPTS...

The small model has the same vocabulary. It is made useless in two ways: with its output layer's rows shuffled it is
sure and wrong, and with random weights it is in doubt.
"""

import copy
import sys
from collections import defaultdict
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import hf_specprefill as sp
from hf_specprefill.evaluation.machine import hardware
from hf_specprefill.evaluation.setups import WrongDrafter
from hf_specprefill.evaluation.workloads import encode, read_prompts, spread


def main(name, small_name, *paths):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    small = AutoModelForCausalLM.from_pretrained(small_name)
    torch.manual_seed(0)
    shuffled, untrained = copy.deepcopy(small), AutoModelForCausalLM.from_config(small.config)
    shuffled.lm_head.weight = torch.nn.Parameter(small.lm_head.weight[torch.randperm(len(small.lm_head.weight))])
    drafters = {"the kernels alone": False, "the kernels alone again": False, "random tokens": WrongDrafter()}
    for label, draft_model in {"shuffled model": shuffled, "untrained model": untrained, "small model": small}.items():
        drafters[label] = sp.ModelDrafter(draft_model, tokenizer=tokenizer)
    sp.enable(model)
    seconds, labels = defaultdict(float), list(drafters)
    for index, prompt in enumerate(spread([prompt for path in paths for prompt in read_prompts(Path(path))], 2)):
        inputs = {**encode([prompt.messages], tokenizer, model), "do_sample": False}
        model.generate(**inputs, max_new_tokens=1)  # the others reuse its prefill
        for label in labels[index % len(labels) :] + labels[: index % len(labels)]:
            model.generate(**inputs, max_new_tokens=128, assistant_model=drafters[label])
            seconds[label] += sum(sp.last_stats(model).seconds[phase] for phase in ("draft", "verify", "choose"))
    print(f"Decoding speed of {name} on {hardware(model.device)}")
    for label in labels:
        print(f"{label}: {seconds[labels[0]] / seconds[label]:.3f}x")


if __name__ == "__main__":
    main(*sys.argv[1:])
