"""Fit the mixture's starting weights. Run it after changing what a built-in drafter guesses.

    python benchmarks/fit_mixture.py MODEL PROMPTS RECORDING HEAD...

The model answers the prompts once, into RECORDING, and its states go to a folder beside it; later runs replay both.
Use prompts that are not in the shipped corpus, the heads' training data, or a benchmark that you report.
"""

import json
import sys
from collections.abc import Iterator, Sequence
from itertools import cycle
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

import hf_specprefill as sp
from hf_specprefill import hub
from hf_specprefill.drafters import Context, Guess, States, Target, Verified, ranker
from hf_specprefill.drafters.base import CONTEXT
from hf_specprefill.drafters.default import default_drafters
from hf_specprefill.drafters.stored import StoredDrafter
from hf_specprefill.drafters.weights import Weights
from hf_specprefill.evaluation.workloads import encode, read_prompts
from hf_specprefill.kernels.dispatch import choose_backend
from hf_specprefill.training.collect import collect, open_store
from hf_specprefill.training.examples import Examples
from hf_specprefill.training.prompts import read_chats

NEW_TOKENS = 128

Example = tuple[ranker.Evidence, int]


class Recorder(sp.Drafter, sp.Source):
    """Notes each pass: the tokens generated so far, and the target's top tokens at every node."""

    top_k = 10

    def start(self, prompt: Sequence[int], target: Target) -> list[sp.Source]:
        self.log: list[Any] = []
        self.generated = 0
        return [self]

    def guess(self, context: Context, depth: int) -> Sequence[Guess]:
        return []

    def observe(self, verified: Verified) -> None:
        self.verified = verified

    def extend(self, tokens: Sequence[int]) -> None:
        self.generated += len(tokens)
        seen = self.verified
        contexts = [context[-8:] for context in seen.contexts]
        self.log.append((self.generated, contexts, seen.top_tokens, seen.top_probabilities, seen.last))


def record(model: Any, tokenizer: Any, prompts: Path) -> Iterator[str]:
    recorder = Recorder()
    sp.enable(model, sp.load_drafter(model, recorder, memory=0))
    for prompt in read_prompts(prompts):
        inputs = encode([prompt.messages], tokenizer, model)
        tokens = model.generate(**inputs, do_sample=False, max_new_tokens=NEW_TOKENS, tree_size=15)[0].tolist()
        length = inputs["input_ids"].shape[1]
        yield json.dumps({"prompt": tokens[:length], "out": tokens[length:], "log": recorder.log}) + "\n"


def add_states(rows: list[Any], model: Any, target: Target, prompts: Path, folder: str, layers: list[int]) -> None:
    """Give each row the states before its tokens. Our CPU kernels answer in a batch as they did in the recording."""
    chats, recipe = read_chats(prompts), sp.Recipe(temperature=0.0, max_new_tokens=NEW_TOKENS)
    collect(model, target, chats, store := open_store(model, target, chats, folder, layers, recipe), recipe)
    examples, weights = Examples(store, 0), Weights(model, choose_backend(model))
    numbers = {(*prompt, *answer): number for number, (_, prompt, answer) in enumerate(examples.answers)}
    for row in rows:
        states = examples.states(examples.places(numbers[(*row["prompt"], *row["out"])]), layers)
        row["states"] = [States(dict(zip(layers, own, strict=True)), weights) for own in states]


def replay(rows: list[Any], drafter: sp.Drafter, target: Target) -> Iterator[Example]:
    """What the sources would have said before each token, knowing what they knew at the start of its pass."""
    for row in rows:
        sources, text, done = drafter.start(row["prompt"], target), row["prompt"] + row["out"], 0
        for generated, contexts, tokens, probabilities, last in row["log"]:
            for step in range(max(1, done), generated):
                end = len(row["prompt"]) + step
                context = tuple(text[max(0, end - CONTEXT) : end])
                yield (
                    [(source.ranker_prior or source.name, source.guess(context, step - done)) for source in sources],
                    text[end],
                )
            for source in sources:
                if k := source.top_k:
                    shares = [[p / sum(top[:k]) for p in top[:k]] for top in probabilities]
                    source.observe(Verified([*map(tuple, contexts)], [top[:k] for top in tokens], shares, last))
                if generated < len(row["out"]):
                    source.read(row["states"][generated - 1])
                source.extend(row["out"][done:generated])
                source.prepare(NEW_TOKENS)
            done = generated
        for source in sources:
            source.close()


def fit(examples: list[Example]) -> dict[str, dict[str, list[float]]]:
    """Maximum likelihood, with each kind's weights drawn towards those common to its source."""
    kinds: dict[tuple[str, str], int] = {}
    votes, doubts, owners, labels = [], [], [], []
    for example, (evidence, actual) in enumerate(examples):
        candidates: dict[int, int] = {}
        for name, guesses in evidence:
            for kind, tokens, probabilities in guesses:
                index = kinds.setdefault((name, str(kind)), len(kinds))
                doubts.append((example, index))
                for token, probability in zip(tokens, probabilities, strict=True):
                    votes.append((len(owners) + candidates.setdefault(token, len(candidates)), index, probability**0.5))
        labels.append(len(owners) + candidates[actual] if actual in candidates else -1)
        owners += [example] * len(candidates)
    candidate, voter, strength = map(torch.tensor, zip(*votes, strict=True))
    (doubted, doubter), owner, label = torch.tensor(doubts).T, torch.tensor(owners), torch.tensor(labels)
    names = sorted({name for name, _ in kinds})
    source = torch.tensor([names.index(name) for name, _ in kinds])
    own, common = (torch.zeros(count, 3, requires_grad=True) for count in (len(kinds), len(names)))
    optimiser = torch.optim.LBFGS([own, common], max_iter=100, history_size=20, line_search_fn="strong_wolfe")

    def loss() -> torch.Tensor:
        optimiser.zero_grad()
        presence, slope, doubt = (own + common[source]).T
        gains = presence.index_select(0, voter) + slope.index_select(0, voter) * strength
        scores = torch.zeros(len(owner)).index_add(0, candidate, gains).clamp(max=60)
        none = torch.zeros(len(label)).index_add(0, doubted, doubt.index_select(0, doubter)).clamp(max=60)
        surprise = none.exp().index_add(0, owner, scores.exp()).log() - torch.where(label >= 0, scores[label], none)
        total = (surprise.sum() + 3 * own.square().sum() + 0.1 * common.square().sum()) / len(label)
        total.backward()
        return total

    optimiser.step(loss)
    weights: dict[str, dict[str, list[float]]] = {name: {} for name in names}
    for (name, kind), values in sorted(zip(kinds, (own + common[source]).tolist(), strict=True)):
        weights[name][kind] = [round(value, 2) for value in values]
    return weights


def main(name: str, prompts: str, recording: str, *sources: str) -> None:
    model = AutoModelForCausalLM.from_pretrained(name)
    target, heads = Target.of(model), [StoredDrafter.from_pretrained(source) for source in sources]
    for head in heads:
        head.bind(target)
    if not Path(recording).exists():
        hub.write_text(recording, "".join(record(model, target.tokenizer, Path(prompts))))
    rows = [json.loads(line) for line in Path(recording).read_text().splitlines()]
    add_states(rows, model, target, Path(prompts), f"{recording}.states", sorted(sp.HybridDrafter(*heads).needs.layers))

    # With and without memory, and each drafter alone, so that the weights serve all those uses.
    free = [list(replay(rows, sp.HybridDrafter(*default_drafters(target, memory)), target)) for memory in (None, 0)]
    examples = [example for run in free for example in run]
    examples += [([own], actual) for evidence, actual in examples[::4] for own in evidence]
    of_heads = [list(replay(rows, head, target)) for head in heads]
    merged = [
        ([*evidence, *own], actual)
        for run, of_head in zip(cycle(free), of_heads)
        for (evidence, actual), (own, _) in zip(run, of_head, strict=True)
    ]
    merged += [([evidence[0], evidence[-1]], actual) for evidence, actual in merged[::8]]  # the suffix and a head
    weights = {**fit(examples), **fit([example for run in of_heads for example in run])}
    stored = {"format": "hf_specprefill.mixture", "format_version": 1, "weights": weights, "beside_head": fit(merged)}
    hub.write_text(Path(ranker.__file__).parent / "data/mixture.json", json.dumps(stored) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
