"""Caches that go from one turn to the next, between our loop and stock generation."""

import itertools

import pytest
import torch
from parity import Scripted, stock
from tiny import tiny_inputs, tiny_model
from transformers import DynamicCache, StaticCache

import hf_specprefill as sp
from hf_specprefill.compat.versions import CACHE
from hf_specprefill.drafters.suffix import SuffixIndex

CACHES = {
    "returned": lambda config: None,
    "dynamic": lambda config: DynamicCache(config=config),
    "static": lambda config: StaticCache(config, max_cache_len=80),
}


def converse(model, cache, lengths, accelerated, answers=None):
    """Three turns; `accelerated` says which run through our loop. Returns each turn's output."""
    inputs, outputs = tiny_inputs(*lengths), []
    for turn, is_ours in enumerate(accelerated):
        options = {**inputs, CACHE: cache, "max_new_tokens": 10, "return_dict_in_generate": True, "output_logits": True}
        if is_ours:
            read = 0 if cache is None else int(inputs["attention_mask"][:, : int(cache.get_seq_length())].sum())
            drafter = Scripted(answers[turn].sequences, inputs["input_ids"].shape[1])
            output = model.generate(**options, assistant_model=drafter, tree_size=8)
            stats = sp.last_stats(model)
            assert stats.accepted > 0
            assert stats.prefilled_tokens == inputs["attention_mask"].sum() - read
            assert cache is None or output[CACHE] is cache
        else:
            output = stock(model, **options)
        cache, reply = output[CACHE], tiny_inputs(*[4] * len(lengths), seed=turn + 1)
        mask = torch.cat([inputs["attention_mask"], torch.ones(len(lengths), 14, dtype=torch.long)], 1)
        inputs = {"input_ids": torch.cat([output.sequences, reply["input_ids"]], 1), "attention_mask": mask}
        outputs.append(output)
    return outputs


@pytest.mark.parametrize("kind", CACHES)
@pytest.mark.parametrize("window", [None, 7])
@pytest.mark.parametrize("lengths", [(9,), (9, 4)])
def test_turns_alternate_between_our_loop_and_stock(kind, window, lengths):
    model = sp.enable(tiny_model("mistral", sliding_window=window), None)
    expected = converse(model, CACHES[kind](model.config), lengths, [False] * 3)
    for accelerated in ([True, True, False], [False, True, True]):
        actual = converse(model, CACHES[kind](model.config), lengths, accelerated, expected)
        for a, b in zip(actual, expected, strict=True):
            assert a.sequences.equal(b.sequences)
            torch.testing.assert_close(a.logits, b.logits, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("only_new_tokens", [False, True])
def test_a_turn_padded_in_the_middle(model, only_new_tokens):
    first, second = tiny_inputs(6, 3), tiny_inputs(2, 5, seed=1)
    whole = {name: torch.cat([first[name], second[name]], 1) for name in first}
    inputs = {**whole, "input_ids": second["input_ids"]} if only_new_tokens else whole
    caches = [model(**first, position_ids=(first["attention_mask"].cumsum(1) - 1).relu())[CACHE] for _ in range(2)]
    expected = stock(model, **inputs, max_new_tokens=12, **{CACHE: caches[0]})
    output = sp.enable(model).generate(
        **inputs, max_new_tokens=12, draft_text=expected, tree_size=6, **{CACHE: caches[1]}
    )
    assert output.equal(expected)
    assert sp.last_stats(model).accepted > 0
    assert caches[1].get_seq_length() == caches[0].get_seq_length()


def test_an_interrupted_call_leaves_the_cache_as_it_was(model):
    inputs, cache = tiny_inputs(9), DynamicCache(config=model.config)
    model(inputs["input_ids"][:, :5], **{CACHE: cache})
    steps = itertools.count()
    with pytest.raises(ZeroDivisionError):
        sp.enable(model).generate(**inputs, logits_processor=[lambda i, s: s + 1 / (3 - next(steps))], **{CACHE: cache})
    assert cache.get_seq_length() == 5


def test_history_is_not_indexed_again(model, monkeypatch):
    sp.enable(model, sp.SuffixDrafter())
    first = model.generate(**tiny_inputs(100), max_new_tokens=5)
    indexed, add = [], SuffixIndex.add
    monkeypatch.setattr(
        SuffixIndex, "add", lambda self, text, start=0: indexed.append(len(text) - start) or add(self, text, start)
    )
    model.generate(torch.cat([first[:, :-1], torch.tensor([[7, 8, 9]])], 1), max_new_tokens=5)
    assert indexed[0] == 3
