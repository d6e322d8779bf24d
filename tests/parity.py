"""Stock `generate` as the oracle, and drafters whose quality a test chooses."""

import gc
import random
import weakref

import torch

import hf_specprefill as sp
from hf_specprefill.drafters.costs import CostCurve


def simulate_pass_times(monkeypatch):
    """The planner sees simulated pass times, so that what gets drafted does not depend on the machine's load."""
    record = CostCurve.record
    monkeypatch.setattr(CostCurve, "record", lambda self, tokens, seconds: record(self, tokens, 1 + 0.05 * tokens))
    monkeypatch.setattr(CostCurve, "share_of", lambda self, other: 0.1)
    monkeypatch.setattr("hf_specprefill.decoding.throttle._NEGLIGIBLE", float("inf"))


def stock(model, seed=0, **options):
    torch.manual_seed(seed)
    return type(model).generate(model, **options)


def ours(model, seed=0, **options):
    torch.manual_seed(seed)
    return model.generate(**options)


def snapshot(model):
    """All that a call could leave behind on a model's modules, its config and its weights."""
    modules = [
        (
            type(module),
            sorted(vars(module)),
            len(module._forward_hooks),
            len(module._forward_pre_hooks),
            module.training,
        )
        for module in model.modules()
    ]
    weights = [
        (name, weight.requires_grad, None if weight.is_meta else weight.detach().float().sum().item())
        for name, weight in model.named_parameters()
    ]
    return modules, dict(vars(model.config)), weights


class Scripted(sp.Drafter):
    """Knows the answers, and tells the truth at a share `right` of the nodes.

    The truth comes second among its guesses unless it is always right, so accepted paths are scattered over the tree.
    """

    def __init__(self, sequences, prompt_length, right=0.8):
        self.rows = [(row[:prompt_length], row[prompt_length:]) for row in sequences.tolist()]
        self.right, self.started = right, 0

    def start(self, prompt, target):
        self.started += 1
        matching = [answer for known, answer in self.rows if known[-len(prompt) :] == list(prompt)]
        return [_ScriptedSource(matching[self.started % len(matching) - 1], self.right, target.vocab_size)]


class _ScriptedSource(sp.Source):
    name = "scripted"

    def __init__(self, answer, right, vocab_size):
        self.answer, self.right, self.vocab_size = answer, right, vocab_size
        self.done, self.random = 0, random.Random(len(answer) + answer[0])

    def extend(self, tokens):
        self.done += len(tokens)

    def guess(self, context, depth):
        place = self.done + depth
        truth = self.answer[place] if place < len(self.answer) else 1
        decoys = [(truth + offset) % self.vocab_size for offset in self.random.sample(range(1, 50), 2)]
        if self.right == 1:
            return [("guess", [truth], [1.0])]
        if self.random.random() < self.right:
            return [("guess", [decoys[0], truth, decoys[1]], [0.45, 0.4, 0.15])]
        return [("guess", decoys, [0.7, 0.3])]


def assert_drafts_like_stock(model, inputs, *, right=0.8, tree_size=12, seed=0, kernels=True, **options):
    """Generate with stock and with a scripted drafter, and require the same output and that drafts were used."""
    options = {"max_new_tokens": 20, **inputs, **options}
    expected = stock(model, seed, **options)
    after_stock = torch.get_rng_state()
    sequences = getattr(expected, "sequences", expected)
    sp.enable(model, Scripted(sequences, inputs["input_ids"].shape[1], right), kernels=kernels)
    actual = ours(model, seed, **options, tree_size=tree_size)
    stats = sp.last_stats(model)
    assert stats.fallback is None
    assert getattr(actual, "sequences", actual).tolist() == sequences.tolist()
    assert torch.equal(torch.get_rng_state(), after_stock)
    assert stats.drafted > 0
    assert (stats.accepted > 0) == (right > 0)
    for name in ("scores", "logits"):
        if getattr(expected, name, None):
            torch.testing.assert_close(actual[name], expected[name], atol=2e-4, rtol=1e-4)
    return actual


def assert_falls_back(model, reason, **options):
    """Require stock's output, and `reason` in the statistics."""
    options = {"max_new_tokens": 8, **options}
    expected = stock(model, **options)
    actual = ours(sp.enable(model), **options)
    assert getattr(actual, "sequences", actual).tolist() == getattr(expected, "sequences", expected).tolist()
    stats = sp.last_stats(model)
    assert reason in stats.fallback
    assert stats.drafted == 0


def assert_freed_at_once(holder):
    """Require that the only model in this list is freed with it, without the help of the cycle collector."""
    weight = weakref.ref(holder[0].lm_head.weight)
    gc.disable()
    try:
        holder.clear()
        assert weight() is None
    finally:
        gc.enable()


class Recorder:
    """A streamer that keeps what it is given."""

    def __init__(self):
        self.puts, self.ends = [], 0

    def put(self, tokens):
        self.puts.append(tokens.tolist())

    def end(self):
        self.ends += 1
