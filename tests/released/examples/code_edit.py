"""Edit a file. Most of the answer repeats the prompt, so one pass yields many tokens.

python examples/code_edit.py [MODEL]
"""

import sys

from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

import hf_specprefill as sp

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-360M-Instruct"
source = """def mean(values):
    total = 0
    for value in values:
        total += value
    return total / len(values)
"""

tokenizer = AutoTokenizer.from_pretrained(name)
model = sp.enable(AutoModelForCausalLM.from_pretrained(name))

messages = [{"role": "user", "content": f"```python\n{source}```\n\nAdd a docstring, and reply with the code only."}]
inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
model.generate(
    **inputs, max_new_tokens=96, streamer=TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
)
stats = sp.last_stats(model)
print(f"{stats.tokens_per_pass:.1f} tokens per pass; accepted {stats.accepted} drafts.")
