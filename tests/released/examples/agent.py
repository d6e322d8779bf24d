"""An agent with a tool. Old results shrink once, and calls are drafted from the schema and from earlier turns.

python examples/agent.py [MODEL]   (its chat template must know tools)
"""

import json
import re
import sys

from transformers import AutoModelForCausalLM, AutoTokenizer

import hf_specprefill as sp


def timetable(harbour: str) -> str:
    """List today's ferries from a harbour.

    Args:
        harbour: The harbour's name.
    """
    return json.dumps(
        [{"from": harbour, "leaves": f"{hour}:{len(harbour)}0", "pier": hour % 3} for hour in range(7, 21)]
    )


name = sys.argv[1] if len(sys.argv) > 1 else "ibm-granite/granite-4.0-350m"
tokenizer = AutoTokenizer.from_pretrained(name)
model = sp.enable(AutoModelForCausalLM.from_pretrained(name))
compressor = sp.load_compressor(model, keep=0.25)
history, accepted = [], 0


def reply() -> str:
    """The model's next turn. The full history is kept here, and the model reads its shortened form."""
    global accepted
    messages = compressor.compress_messages(history, tools=[timetable])
    inputs = tokenizer.apply_chat_template(messages, tools=[timetable], add_generation_prompt=True, return_tensors="pt")
    output = model.generate(**inputs, max_new_tokens=40, do_sample=False)
    accepted += sp.last_stats(model).accepted
    text = tokenizer.decode(output[0, inputs["input_ids"].shape[1] :]).removesuffix(tokenizer.eos_token)
    history.append({"role": "assistant", "content": text})
    print(text)
    return text


for request in ("Look up the ferries from Oban. When is the first?", "Now look up the ferries from Uig."):
    history.append({"role": "user", "content": request})
    if call := re.search(r"<tool_call>(.*?)</tool_call>", reply(), re.S):
        history.append({"role": "tool", "content": timetable(**json.loads(call[1])["arguments"])})
        reply()
print(f"{len(history)} messages; accepted {accepted} drafts.")
