"""How far quantised models move a model's predictions: ours and llama.cpp on the same GGUF files, and `quantize`.

Usage: quantisation_quality.py MODEL TEXT [FILE.gguf | q4_0 | q8_0] ...

Four passages of 512 tokens are taken evenly from the text, and every position is compared with the model as stored.
"""

import sys
from pathlib import Path

import torch

from hf_specprefill.cli.models import load_model
from hf_specprefill.evaluation.divergence import all_logits, divergence
from hf_specprefill.evaluation.peer import LlamaCpp
from hf_specprefill.textfiles import read_text

PASSAGES, TOKENS = 4, 512


def llama_cpp_logits(model, passages):
    peer, rows = LlamaCpp(model, TOKENS), []
    for passage in passages:
        peer.rewind(0)
        peer.feed(passage, every_logit=True)
        rows += [torch.tensor(peer.logits(place)) for place in range(len(passage))]
    return torch.stack(rows)


def report(name, model, reference, logits):
    size = sum(parameter.nbytes for parameter in model.parameters())
    print(f"{name}, {size / 1e6:,.0f} MB: {divergence(reference, logits)}", flush=True)


def main(name, text, *candidates):
    model, tokenizer = load_model(name, "auto", "cpu")
    tokens = tokenizer.encode(read_text(Path(text)), verbose=False)
    passages = [tokens[len(tokens) * n // (PASSAGES + 1) :][:TOKENS] for n in range(1, PASSAGES + 1)]
    reference = all_logits(model, passages)
    for candidate in candidates:
        if candidate.endswith(".gguf"):
            model, _ = load_model(candidate, "auto", "cpu")
            report(f"load_gguf {Path(candidate).name}", model, reference, all_logits(model, passages))
            report(f"llama.cpp {Path(candidate).name}", model, reference, llama_cpp_logits(model, passages))
        else:
            model, _ = load_model(name, "auto", "cpu", quantize=candidate)
            report(f"quantize {candidate}", model, reference, all_logits(model, passages))


if __name__ == "__main__":
    main(*sys.argv[1:])
