"""An agent with a tool, which talks to `hf-specprefill serve` through the official OpenAI client.

hf-specprefill serve ibm-granite/granite-4.0-350m   (in another terminal; the model's chat template must know tools)
python examples/served_agent.py [URL]
"""

import json
import sys

from openai import OpenAI

TOOL = {
    "name": "timetable",
    "description": "List today's ferries from a harbour.",
    "parameters": {"type": "object", "properties": {"harbour": {"type": "string"}}, "required": ["harbour"]},
}


def timetable(harbour: str) -> str:
    return json.dumps([{"from": harbour, "leaves": f"{hour}:{len(harbour)}0"} for hour in (7, 12, 17)])


client = OpenAI(base_url=sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8000/v1", api_key="unused")
model = client.models.list().data[0].id
messages = []

for request in ("Look up the ferries from Oban. When is the first?", "Now look up the ferries from Uig."):
    messages.append({"role": "user", "content": request})
    for _ in range(3):  # a model may go on calling tools for ever
        answer = client.chat.completions.create(
            model=model, messages=messages, tools=[{"type": "function", "function": TOOL}], max_tokens=60
        )
        messages.append(message := answer.choices[0].message)
        if not message.tool_calls:
            break
        for call in message.tool_calls:
            arguments = json.loads(call.function.arguments)
            print(f"Calling {call.function.name} with {arguments}")
            messages.append({"role": "tool", "tool_call_id": call.id, "content": timetable(**arguments)})
    usage = answer.usage
    print(message.content)
    print(f"({usage.prompt_tokens_details.cached_tokens} of {usage.prompt_tokens} prompt tokens were cached)")
