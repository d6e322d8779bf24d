"""Train a head, publish it, and load it by name. This run is a toy: give a real one thousands of prompts and an hour.

python examples/train_publish_load.py [MODEL [HUB_REPO]]   (without a repository, nothing is uploaded)
"""

import sys

from transformers import AutoModelForCausalLM, AutoTokenizer

import hf_specprefill as sp

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModelForCausalLM.from_pretrained(name)

prompts = [f"What is a {thing}?" for thing in ("ferry", "tide", "pier", "buoy", "keel", "mast", "reef", "canal")]
recipe = sp.Recipe(max_new_tokens=24, batch_size=32, epochs=3)
head = sp.train(model, sp.DLiteConfig(width=64, sequential_rank=64), prompts, "my-head", recipe=recipe)
print(head.head.config.training["acceptance"])

source = "my-head"
if len(sys.argv) > 2:
    print(head.push_to_hub(source := sys.argv[2]))

sp.enable(model, sp.DLiteDrafter.from_pretrained(source))  # sp.enable(model, source) merges it with the default
messages = [{"role": "user", "content": "What is a harbour?"}]
inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
print(tokenizer.decode(model.generate(**inputs, max_new_tokens=24, tree_size=8)[0, inputs["input_ids"].shape[1] :]))
print(f"The head alone: accepted {sp.last_stats(model).accepted} drafts.")
