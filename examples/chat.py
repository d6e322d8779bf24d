"""A chat through a pipeline. Each turn sends the whole history, and the model reads only what is new.

python examples/chat.py [MODEL]
"""

import sys

from transformers import TextStreamer, pipeline

import hf_specprefill as sp

RULES = """You answer for the town library. Be brief, and use only these facts.
The main reading room is closed from 3 March to 28 April, while the roof is repaired.
Until then, books are lent and returned at a desk in the community hall on Mill Street.
The desk is open from 9 to 5 on weekdays, and from 10 to 2 on Saturdays.
No late fees are charged for books that fall due during the repairs.
The children's story hour is at the primary school, on Wednesday mornings."""

pipe = sp.enable(
    pipeline("text-generation", sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-360M-Instruct")
)
streamer = TextStreamer(pipe.tokenizer, skip_prompt=True, skip_special_tokens=True)
messages = [{"role": "system", "content": RULES}]

for question in ("Where can I return a book?", "Is that open on Saturdays?", "Will I have to pay a late fee?"):
    print(">", question)
    messages.append({"role": "user", "content": question})
    messages = pipe(messages, max_new_tokens=40, do_sample=False, streamer=streamer)[0]["generated_text"]
    stats = sp.last_stats(pipe)
    print(f"Read {stats.prefilled_tokens} of {stats.prompt_tokens} prompt tokens.\n")
