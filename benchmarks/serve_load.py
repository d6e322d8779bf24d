"""Mixed requests from many clients, of which a tenth hang up and a tenth are malformed, under a cap on memory.

    python benchmarks/serve_load.py MODEL TEXT_FILE [REQUESTS] [CLIENTS]

Every answer is compared with the one that its request got alone. It needs Linux, for the cap.
"""

import asyncio
import json
import random
import sys
from collections import Counter
from contextlib import suppress
from pathlib import Path

import httpx
import psutil
from served import served

from hf_specprefill.textfiles import read_text

N_DIFFERENT, CAP, HEADERS = 120, 4 << 30, {"Content-Type": "application/json"}
SCHEMA = {"type": "object", "properties": {"mood": {"enum": ["sad", "glad"]}}, "required": ["mood"]}
KEYS = ("content", "text", "arguments", "input", "partial_json", "delta", "finish_reason", "stop_reason")


def well_formed(draw, text):
    start = draw.randrange(len(text) - 200)
    prompt, n_tokens = text[start : start + draw.randint(10, 200)], draw.randint(1, 16)
    chat = {"messages": [{"role": "user", "content": prompt}], "max_tokens": n_tokens}
    sampled = {"temperature": 0.9, "seed": start}
    path, body = draw.choice(
        [
            ("chat/completions", chat),
            ("chat/completions", chat | sampled | {"frequency_penalty": 0.5, "stop": [" the"]}),
            (
                "chat/completions",
                chat | {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
            ),
            ("completions", {"prompt": prompt, "max_tokens": n_tokens, "logprobs": 2, **sampled}),
            ("responses", {"input": prompt, "max_output_tokens": n_tokens}),
            ("messages", chat | {"tools": [{"name": "feel", "input_schema": SCHEMA}], "tool_choice": {"type": "any"}}),
        ]
    )
    return path, body | {"stream": draw.random() < 0.5}


def malformed(draw, body):
    text, wrong = json.dumps(body), draw.choice([-150.5, [[]], {"a": 1}, [None]])
    field = draw.choice([name for name in body if name != "tool_choice"])
    return draw.choice([text[: draw.randrange(len(text))], json.dumps(body | {field: wrong})])


def said(value, key=""):
    """The texts and finish reasons in a reply, without its ids, times and usage."""
    if isinstance(value, dict):
        return "".join(said(item, name) for name, item in value.items())
    if isinstance(value, list):
        return "".join(said(item, key) for item in value)
    return value if isinstance(value, str) and key in KEYS else ""


async def ask(client, path, body):
    reply = await client.post(path, json=body)
    events = [line[6:] for line in reply.text.split("\n") if line.startswith("data: {")]
    return reply.status_code, said([*map(json.loads, events if body["stream"] else [reply.text])])


async def load(url, process, text, n_requests, n_clients):
    draw, outcomes, sizes = random.Random(0), Counter(), []
    requests, numbers = [well_formed(draw, text) for _ in range(N_DIFFERENT)], iter(range(n_requests))

    async def client_at_work():
        for number in numbers:
            path, body = requests[index := draw.randrange(N_DIFFERENT)]
            if number % 10 == 3:
                endless = {name: 4000 if name.startswith("max_") else value for name, value in body.items()}
                with suppress(asyncio.TimeoutError):
                    await asyncio.wait_for(ask(client, path, endless), draw.random())
                outcomes["hung up"] += 1
            elif number % 10 == 7:
                reply = await client.post(path, content=malformed(draw, body), headers=HEADERS)
                outcomes[f"malformed, status {reply.status_code}"] += 1
            else:
                answer = await ask(client, path, body)
                outcomes["right" if answer == alone[index] else f"wrong, status {answer[0]}"] += 1
            if (number + 1) % (n_requests // 10) == 0:
                sizes.append(process.memory_info().rss >> 20)

    async with httpx.AsyncClient(base_url=url, timeout=None, trust_env=False) as client:
        alone = [await ask(client, *request) for request in requests]
        assert all(status == 200 and answer for status, answer in alone), alone
        await asyncio.gather(*(client_at_work() for _ in range(n_clients)))
        await asyncio.sleep(2)
        metrics = (await client.get(url.replace("/v1", "/metrics"))).text.splitlines()
    print(dict(outcomes), f"MiB after each tenth: {sizes}", sep="\n")
    print(*(line for line in metrics if "requests_" in line and "_created" not in line and line[0] != "#"), sep="\n")


def main(model, text_file, n_requests="2000", n_clients="32"):
    with served(model, "--prefix-cache", "64MB") as (url, started):
        (process := psutil.Process(started.pid)).rlimit(psutil.RLIMIT_DATA, (CAP, CAP))
        asyncio.run(load(url, process, read_text(Path(text_file)), int(n_requests), int(n_clients)))


if __name__ == "__main__":
    main(*sys.argv[1:])
