"""Times five-turn conversations on a 2,000-token system prompt, against plain `transformers serve`.

python benchmarks/serve_speed.py MODEL TEXT [TEXT ...] [--dtypes float32,auto]

Each text gives one conversation, whose system prompt is a passage from its middle. All servers are running from the
start, and take turns on each conversation. Each continues from its own answers, as it would for a user.
"""

import argparse
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import openai
import torch
from transformers import AutoTokenizer

from hf_specprefill.evaluation.machine import hardware
from hf_specprefill.textfiles import read_text

SYSTEM_TOKENS, NEW_TOKENS = 2000, 128
QUESTIONS = (
    "Summarize the passage in a few sentences.",
    "Who are the people in it, and what does each of them want?",
    "Which moment do you find the most important, and why?",
    "Write three questions that a teacher could ask about it.",
    "What do you think happens next?",
)


def start(stack: ExitStack, *command: str) -> openai.OpenAI:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    program = str(Path(sys.executable).with_name(command[0]))
    arguments = [program, "serve", *command[1:], "--host", "127.0.0.1", "--port", str(port)]
    process = stack.enter_context(subprocess.Popen(arguments, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL))
    stack.callback(process.terminate)
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="unused", timeout=3600, max_retries=0)
    while process.poll() is None:
        try:  # this also reads the weights from disk
            client.chat.completions.create(model=command[1], messages=[{"role": "user", "content": "Hi"}], max_tokens=4)
        except openai.APIConnectionError:
            time.sleep(0.5)
        else:
            return client
    sys.exit(f"{' '.join(arguments)} has stopped")


def converse(client: openai.OpenAI, model: str, system: str) -> tuple[float, int, list[str]]:
    """The seconds that the whole conversation took, the tokens of its answers, and their texts."""
    messages, tokens, start = [{"role": "system", "content": system}], 0, time.perf_counter()
    for question in QUESTIONS:
        messages.append({"role": "user", "content": question})
        answer = client.chat.completions.create(model=model, messages=messages, max_tokens=NEW_TOKENS, temperature=0)
        messages.append({"role": "assistant", "content": answer.choices[0].message.content})
        tokens += answer.usage.completion_tokens
    return time.perf_counter() - start, tokens, [message["content"] for message in messages[2::2]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("texts", nargs="+", type=Path)
    parser.add_argument("--dtypes", default="float32,auto", help="those in which transformers serve is timed")
    parser.add_argument("--our-dtypes", default="auto")
    options = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    print(f"{options.model} on {hardware(torch.device('cpu'))}")
    with ExitStack() as stack:
        programs = {"transformers": options.dtypes, "hf-specprefill": options.our_dtypes}
        clients = {
            f"{program} in {dtype}": start(stack, program, options.model, "--dtype", dtype)
            for program, dtypes in programs.items()
            for dtype in dtypes.split(",")
        }
        names, totals = list(clients), dict.fromkeys(clients, 0.0)
        for index, path in enumerate(options.texts):
            text = " ".join(read_text(path).split())
            passage = tokenizer.encode(text[len(text) // 2 :][: 10 * SYSTEM_TOKENS], verbose=False)[:SYSTEM_TOKENS]
            system, answers = f"You discuss this passage with a reader.\n\n{tokenizer.decode(passage)}", {}
            for name in names[index % len(names) :] + names[: index % len(names)]:
                seconds, tokens, answers[name] = converse(clients[name], options.model, system)
                totals[name] += seconds
                print(f"{path.name}, {name}: {seconds:.1f} s for {tokens} new tokens", flush=True)
            for name in names[1:]:
                same = sum(ours == theirs for ours, theirs in zip(answers[name], answers[names[0]], strict=True))
                print(f"  {name}: {same} of {len(QUESTIONS)} answers are those of {names[0]}")
    for name, seconds in totals.items():
        print(f"{name}: {seconds:.1f} s in all, {totals[names[0]] / seconds:.2f}x the speed of {names[0]}")


if __name__ == "__main__":
    main()
