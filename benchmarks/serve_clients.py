"""Clients of `serve` at once, against llama.cpp decoding the same prompts together.

    python benchmarks/serve_clients.py MODEL GGUF_FILE PROMPT_FILE [--clients 1,4,8,16] [--rounds 2]

MODEL is what we serve, and GGUF_FILE holds the same weights for llama.cpp, which runs in this process and so pays
nothing for HTTP. Each round takes new prompts, and the two take turns to go first. With `--alone`, each request is
also sent alone afterwards, and every second one is sampled with a seed. Other options go to `serve`.
"""

import argparse
import asyncio
import json
import ssl
import statistics
import time
from pathlib import Path

import httpx
import llama_cpp
import numpy as np
import torch
from served import served

from hf_specprefill.chats import token_ids
from hf_specprefill.compat.loading import load_tokenizer
from hf_specprefill.evaluation.machine import hardware
from hf_specprefill.evaluation.workloads import read_prompts, spread

NEW_TOKENS, LONGEST_PROMPT = 128, 256
CONTEXT = ssl.create_default_context()  # which each client would otherwise take the time to make


async def ask_together(url, chats, options=None):
    """For each chat, its text, its number of tokens, and the seconds until the first."""

    async def ask(chat, own):
        text, first = "", None
        body = {"messages": chat, "stream": True, "max_tokens": NEW_TOKENS, "temperature": 0, **own}
        async with client.stream("POST", "chat/completions", json=body) as reply:
            async for line in reply.raise_for_status().aiter_lines():
                if line.startswith("data: {"):
                    chunk = json.loads(line.removeprefix("data: "))
                    text += chunk["choices"][0]["delta"].get("content", "")
                    first = first or (text and time.perf_counter() - start)
        return text, chunk["usage"]["completion_tokens"], first or 0.0

    async with httpx.AsyncClient(base_url=url, timeout=None, trust_env=False, verify=CONTEXT) as client:
        start = time.perf_counter()
        return await asyncio.gather(*map(ask, chats, options or [{}] * len(chats)))


class Peer:
    """Reads the prompts in one batch, and then decodes those that have not ended, as llama-server does."""

    def __init__(self, path, n_sequences, end, has_flash_attention):
        llama_cpp.llama_log_set(QUIET, None)
        llama_cpp.llama_backend_init()
        model = llama_cpp.llama_model_load_from_file(path.encode(), llama_cpp.llama_model_default_params())
        settings, n_tokens = llama_cpp.llama_context_default_params(), 512 * n_sequences
        settings.n_ctx = settings.n_batch = n_tokens
        settings.n_seq_max, settings.kv_unified = n_sequences, True
        settings.flash_attn_type = has_flash_attention
        settings.n_threads = settings.n_threads_batch = torch.get_num_threads()
        self._context, self._end = llama_cpp.llama_init_from_model(model, settings), end
        self._batch = llama_cpp.llama_batch_init(n_tokens, 0, 1)
        self._vocab_size = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))

    def answer(self, prompts):
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self._context), False)
        batch, texts, start, first = self._batch, [[*prompt] for prompt in prompts], time.perf_counter(), None
        unread = {row: range(len(text)) for row, text in enumerate(texts)}
        while unread:
            entries = [(row, position) for row, positions in unread.items() for position in positions]
            batch.n_tokens = len(entries)
            for index, (row, position) in enumerate(entries):
                batch.token[index], batch.pos[index], batch.n_seq_id[index] = texts[row][position], position, 1
                batch.seq_id[index][0], batch.logits[index] = row, position == unread[row][-1]
            assert llama_cpp.llama_decode(self._context, batch) == 0
            lasts = {row: index for index, (row, _) in enumerate(entries)}
            for row, index in lasts.items():
                logits = llama_cpp.llama_get_logits_ith(self._context, index)
                texts[row].append(int(np.ctypeslib.as_array(logits, (self._vocab_size,)).argmax()))
            going = [row for row in lasts if len(texts[row]) - len(prompts[row]) < NEW_TOKENS]
            unread = {row: [len(texts[row]) - 1] for row in going if texts[row][-1] != self._end}
            first = first or time.perf_counter() - start
        return [("", len(text) - len(prompt), first) for text, prompt in zip(texts, prompts, strict=True)]


QUIET = llama_cpp.llama_log_callback(lambda *_: None)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "gguf", "prompts"):
        parser.add_argument(name)
    parser.add_argument("--clients", default="1,4,8,16")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--flash", action="store_true", help="give llama.cpp its flash attention")
    parser.add_argument("--alone", action="store_true")
    options, serve_options = parser.parse_known_args()
    model, counts = options.model, [*map(int, options.clients.split(","))]
    tokenizer, prompts = load_tokenizer(model), read_prompts(Path(options.prompts))
    short = [one for one in prompts if len(token_ids(one.messages, tokenizer)) <= LONGEST_PROMPT]
    unused = iter(prompt.messages for prompt in spread(short, 40))
    peer = Peer(options.gguf, max(counts), tokenizer.eos_token_id, options.flash)
    print(f"{model} on {hardware(torch.device('cpu'))}")
    with served(model, *serve_options) as (url, _):
        sides = {
            "ours": lambda chats: asyncio.run(ask_together(url, chats)),
            "llama.cpp": lambda chats: peer.answer([token_ids(chat, tokenizer) for chat in chats]),
        }
        for side in sides.values():
            side([[{"role": "user", "content": "Say hello."}]])
        for count in counts:
            answers, seconds = {name: [] for name in sides}, dict.fromkeys(sides, 0.0)
            for index in range(options.rounds):
                chats = [next(unused) for _ in range(count)]
                for name in sorted(sides, reverse=bool(index % 2)):
                    start = time.perf_counter()
                    answers[name] += sides[name](chats)
                    seconds[name] += time.perf_counter() - start
            speeds = {name: sum(n_tokens for _, n_tokens, _ in answers[name]) / seconds[name] for name in sides}
            for name, speed in speeds.items():
                first = statistics.median(first for *_, first in answers[name])
                print(f"{count} clients, {name}: {speed:.1f} tokens a second, the first after {first:.2f} s")
            print(f"{count} clients: {speeds['ours'] / speeds['llama.cpp']:.2f}x", flush=True)
        if options.alone:
            chats = [next(unused) for _ in range(8)]
            own = [{"temperature": 0.8, "seed": index} if index % 2 else {} for index in range(8)]
            together = asyncio.run(ask_together(url, chats, own))
            alone = [asyncio.run(ask_together(url, [chat], [x]))[0] for chat, x in zip(chats, own, strict=True)]
            n_same = sum(one[0] == other[0] for one, other in zip(together, alone, strict=True))
            print(f"{n_same} of 8 answers are the ones that their requests get alone.")


if __name__ == "__main__":
    main()
