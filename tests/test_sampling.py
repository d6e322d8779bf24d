"""The quick forms of top-k, top-p and of the draw against stock's, bit for bit."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import LogitsProcessorList, TopKLogitsWarper, TopPLogitsWarper

from hf_specprefill.decoding import noise
from hf_specprefill.decoding.noise import Noise
from hf_specprefill.decoding.processors import QuickTopK, QuickTopP, quickened
from hf_specprefill.decoding.sampler import Sampler

CPU = torch.device("cpu")


def scores_of(seed, rows, size, dtype=torch.float32):
    return (3 * torch.randn(rows, size, generator=torch.Generator().manual_seed(seed))).to(dtype).float()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8], ids=["no ties", "ties", "many ties"])
@given(
    st.integers(0, 999),
    st.integers(1, 3),
    st.integers(1, 3000),
    st.sampled_from([0.0, 1e-9, 0.3, 0.9, 0.999, 1.0]),
    st.sampled_from([1, 2, 5000]),
    st.sampled_from([None, 50]),
    st.sampled_from([-torch.inf, -30.0]),
)
def test_top_p(dtype, seed, rows, size, top_p, least, top_k, filler):
    scores, stock = scores_of(seed, rows, size, dtype), TopPLogitsWarper(top_p, filler, least)
    if top_k:
        scores = TopKLogitsWarper(top_k)(None, unfiltered := scores)
        assert torch.equal(QuickTopK(TopKLogitsWarper(top_k))(None, unfiltered), scores)
    before = scores.clone()
    assert torch.equal(QuickTopP(stock)(None, scores), stock(None, scores))
    assert torch.equal(scores, before)


def test_top_p_leaves_only_ties_and_invalid_scores_to_stock(monkeypatch):
    scores, stock, calls = scores_of(0, 2, 500), TopPLogitsWarper(0.9), []
    monkeypatch.setattr(TopPLogitsWarper, "__call__", lambda self, ids, scores: calls.append(scores))
    (quick,) = quickened(LogitsProcessorList([stock]))
    assert quick(None, scores).isinf().any()
    assert not calls
    for odd in (torch.zeros(1, 95), torch.tensor([[1.0, torch.nan]]), torch.tensor([[1.0, torch.inf]])):
        quick(None, odd)
        assert calls.pop() is odd


def test_ties_at_the_cut_go_to_stock_only_where_one_of_them_would_win(monkeypatch):
    processors, stock_call, calls = (
        LogitsProcessorList([TopKLogitsWarper(60), TopPLogitsWarper(0.9)]),
        TopPLogitsWarper.__call__,
        [],
    )
    monkeypatch.setattr(
        TopPLogitsWarper, "__call__", lambda self, ids, scores: calls.append(1) or stock_call(self, ids, scores)
    )
    for seed in range(60):
        scores = scores_of(seed, 2, 900, torch.int8)
        torch.manual_seed(seed)
        expected, state = torch.multinomial(processors(None, scores).softmax(-1), 1)[:, 0], torch.get_rng_state()
        torch.manual_seed(seed)
        assert torch.equal(
            Sampler(processors, scores, Noise(len(scores), scores.device)).choose_quickly(None, scores, 0), expected
        )
        assert torch.equal(torch.get_rng_state(), state)
    assert 0 < len(calls) - 60 < 30


def test_a_subclass_of_top_p_is_left_alone():
    mine = type("Mine", (TopPLogitsWarper,), {})(0.9)
    assert quickened(LogitsProcessorList([mine])) == [mine]


@pytest.mark.parametrize("known", [True, False])
@given(st.integers(0, 999), st.integers(1, 4), st.sampled_from([1, 7, 300, 50_000]))
def test_the_draw_is_multinomial(known, seed, rows, size):
    assert noise._is_noise_known()
    probabilities = TopKLogitsWarper(1 + seed)(None, scores_of(seed, rows, size)).softmax(-1)
    torch.manual_seed(seed)
    expected, state = torch.multinomial(probabilities, 1)[:, 0], torch.get_rng_state()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(noise, "_is_noise_known", lambda: known)
        torch.manual_seed(seed)
        assert torch.equal(noise.Noise(rows, CPU).pick(probabilities, 0, slice(None)), expected)
        assert torch.equal(torch.get_rng_state(), state)


def test_invalid_probabilities_are_an_error():
    with pytest.raises(RuntimeError, match="nan"):
        noise.Noise(1, CPU).pick(torch.tensor([[0.5, torch.nan]]), 0, slice(None))


@pytest.mark.parametrize("other_draws_at", [None, 2, 4])
def test_draws_for_steps_that_are_not_taken_are_given_back_unless_another_has_drawn_since(other_draws_at):
    torch.manual_seed(0)
    tables, states = noise.Noise(1, CPU), []
    for step in range(5):
        tables.at(step, 9)
        if step == other_draws_at:
            torch.rand(1)
        states.append(torch.get_rng_state())
    tables.advance(), tables.advance()
    tables.rewind()
    assert torch.get_rng_state().equal(states[1 if other_draws_at is None else -1])
