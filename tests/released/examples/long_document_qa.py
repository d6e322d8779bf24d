"""Ask about a long document: a small model picks what the large one reads, and drafts speed up the answer.

python examples/long_document_qa.py [MODEL]
"""

import sys

from transformers import pipeline

import hf_specprefill as sp

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-360M-Instruct"
entries = [f"On day {day} the ferry left on time and carried {40 + 7 * day % 53} passengers." for day in range(1, 70)]
entries.insert(41, "The spare key to the engine room hangs behind the blue lifebuoy.")
document = "\n".join(entries)

chat = pipeline("text-generation", name)
sp.enable(chat.model, compressor=sp.load_compressor(chat.model, keep=0.1))

messages = [{"role": "user", "content": f"{document}\n\nWhere is the spare key to the engine room?"}]
print(chat(messages, max_new_tokens=24, do_sample=False)[0]["generated_text"][-1]["content"])
stats = sp.last_stats(chat.model)
print(f"Read {stats.prefilled_tokens} of {stats.prompt_tokens} tokens; accepted {stats.accepted} drafts.")
