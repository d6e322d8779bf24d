"""Checks that `serve` answers and reuses a prefix. The arguments are the installed program and a model."""

import json
import re
import subprocess
import sys
import time
from urllib.error import URLError
from urllib.request import ProxyHandler, Request, build_opener

program, model = sys.argv[1:]
fetch = build_opener(ProxyHandler({})).open


def wait_until_ready(server: subprocess.Popen[str]) -> str:
    """The server's address, which it prints once the model is loaded."""
    for line in server.stderr:
        if found := re.search(r"(http://127\.0\.0\.1:\d+)/v1", line):
            break
        print(line, end="", file=sys.stderr)
    else:
        sys.exit("error: the server ended before it was ready")
    for _ in range(60):
        try:
            fetch(f"{found[1]}/health", timeout=60)
        except URLError:
            time.sleep(1)
        else:
            return found[1]
    sys.exit("error: /health does not answer")


def ask(address: str) -> dict:
    question = "The tide turns at noon. The key is under the mat. Gulls nest on the roof. Where is the key?"
    body = {"model": model, "messages": [{"role": "user", "content": question}], "max_tokens": 8, "temperature": 0}
    request = Request(f"{address}/v1/chat/completions", json.dumps(body).encode(), {"Content-Type": "application/json"})
    return json.load(fetch(request, timeout=120))


command = [program, "serve", model, "--port", "0", "--device", "cpu"]
with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
    try:
        address = wait_until_ready(server)
        first, second = ask(address), ask(address)
    finally:
        server.terminate()
        server.communicate(timeout=60)
answer = first["choices"][0]["message"]["content"]
assert answer and answer == second["choices"][0]["message"]["content"], (first, second)
reused = [reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in (first, second)]
assert reused[0] == 0 < reused[1], reused
print(f"The server answered {answer!r}, and the second time it reused {reused[1]} tokens.")
