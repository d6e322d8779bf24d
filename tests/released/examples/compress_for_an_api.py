"""Shorten a chat before it goes to a hosted model. All that is needed of that model is a way to count its tokens.

python examples/compress_for_an_api.py
"""

import json

import hf_specprefill as sp


def count_tokens(text: str) -> int:
    """A rough count. Use the provider's own tokenizer where there is one."""
    return (len(text) + 3) // 4


orders = [{"id": 1000 + number, "item": f"crate of type {number % 9}", "status": "delivered"} for number in range(40)]
orders[27] = {"id": 1027, "item": "brass compass", "status": "held at customs"}

compressor = sp.load_compressor(count_tokens, budget=80)
question = "What happened to the brass compass?"
result = compressor.compress(json.dumps(orders), question=question)

request = {"model": "any", "messages": [{"role": "user", "content": f"{result.text}\n\n{question}"}]}
print(json.dumps(request, indent=2))
print(f"Kept {result.kept_tokens} of {result.original_tokens} tokens, and {len(json.loads(result.text))} orders.")
