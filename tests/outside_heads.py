"""Driving heads with attention by hand, watching them in our loop, and training them as their authors would."""

from pathlib import Path

import torch
from parity import stock
from safetensors.torch import load_file

import hf_specprefill as sp
from hf_specprefill.drafters import Node, Proposer, States
from hf_specprefill.drafters.weights import Weights
from hf_specprefill.engine.cache.state import SequenceState, pack_tokens
from hf_specprefill.engine.passes import HiddenSpan
from hf_specprefill.kernels.dispatch import choose_backend

GOLDEN = Path(__file__).parent / "golden"


def golden(name):
    tensors = load_file(GOLDEN / name / "golden.safetensors")
    return tensors["tokens"].tolist(), tensors["features"], tensors["logits"]


@torch.no_grad()
def chain_logits(drafter, model, tokens, features, position, depths, kernels=True):
    """[depths, vocabulary]: the logits along `tokens`, once the target has given `features` up to `position`."""
    weights = Weights(model, choose_backend(model, kernels))
    layers = dict(zip(drafter.target_layers, features.chunk(len(drafter.target_layers), -1), strict=True))
    sequence = SequenceState(pack_tokens(tokens[: position + 1], range(position + 1)))

    def span(start, stop):
        own = {layer: states[start:stop] for layer, states in layers.items()}
        return HiddenSpan(sequence, start, own, tokens[start + 1 : stop + 1], range(start + 1, stop + 1))

    if split := position // 2:  # the prefill reads the first half, and a pass accepts the rest
        drafter.needs.readers[drafter.drafter_type](span(0, split), weights)
    (source,) = drafter.start(tokens[: position + 1], drafter.target)
    source.read(States({}, weights, None, span(split, position + 1)))
    source.extend([tokens[position + 1]])
    source.prepare(depths)
    paths = [tuple(tokens[position + 2 :][:depth]) for depth in range(depths)]
    proposer = source.proposer
    return torch.cat([proposer.output.logits(proposer.outputs([Node(source, p)], weights), weights) for p in paths])


def watch(monkeypatch):
    """A dictionary that fills with each proposal, by the tokens that the target has read and the drafts after them."""
    seen, propose = {}, Proposer.propose

    def record(proposer, nodes):
        top = proposer.top

        def noted(nodes):
            result = top(nodes)
            for (source, path), *guess in zip(nodes, *result, strict=True):
                read = (source.states.span.sequence.token_keys & 0xFFFFFFFF).tolist()
                seen[(*read, source.newest), path] = guess
            return result

        with monkeypatch.context() as patch:
            patch.setattr(proposer, "top", noted)
            propose(proposer, nodes)

    monkeypatch.setattr(Proposer, "propose", record)
    return seen


def assert_guess(guess, logits):
    """The guess holds the likeliest tokens of these logits, with their probabilities."""
    tokens, probabilities = guess
    expected = logits.float().softmax(-1)
    torch.testing.assert_close(torch.tensor(probabilities), expected[list(tokens)], atol=1e-4, rtol=2e-3)
    torch.testing.assert_close(torch.tensor(probabilities), expected.topk(len(tokens)).values, atol=1e-4, rtol=2e-3)


def answers(model, count=6, length=24):
    """Prompts of four tokens and their answers. No pair of tokens comes twice, so a token says little of the next."""
    prompts = torch.randint(2, model.config.vocab_size, (count, 4), generator=torch.Generator().manual_seed(0))
    return stock(
        model, input_ids=prompts, attention_mask=torch.ones_like(prompts), max_new_tokens=length, no_repeat_ngram_size=2
    )


def fit(parameters, logits_of, labels, steps=120):
    """Train until the head knows these labels by heart."""
    parameters = [parameter.requires_grad_() for parameter in parameters]
    optimizer = torch.optim.Adam(parameters, 1e-2)
    for _ in range(steps):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(logits_of().flatten(0, -2), labels.flatten()).backward(inputs=parameters)
        optimizer.step()


def acceptance(model, drafter, texts):
    """The share of single drafts that are accepted, while the model gives these answers again."""
    sp.enable(model, drafter)
    prompts = texts[:, :4]
    options = {"attention_mask": torch.ones_like(prompts), "max_new_tokens": texts.shape[1] - 4, "tree_size": 2}
    assert model.generate(prompts, **options, no_repeat_ngram_size=2).equal(texts)
    stats = sp.last_stats(model)
    assert stats.fallback is None
    return stats.accepted / stats.drafted
