"""Tree sizes from cost, and costs from measurements. The clock is simulated."""

import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import hf_specprefill as sp
from hf_specprefill.decoding.throttle import Throttle
from hf_specprefill.decoding.tree_builder import TreeBuilder
from hf_specprefill.decoding.tree_search import plan, plan_fixed, urgencies
from hf_specprefill.drafters.costs import MAX_NODES, CostCurve
from hf_specprefill.drafters.ranker import DraftRanker
from hf_specprefill.drafters.throttle_history import ThrottleHistory


@pytest.fixture
def steady_clock():
    """These tests supply their own times."""


class Fixed(sp.Source):
    """Offers tokens 1, 2, ... with the same probabilities everywhere."""

    def __init__(self, *probabilities):
        self.probabilities = probabilities

    def guess(self, context, depth):
        return [("guess", range(1, 1 + len(self.probabilities)), self.probabilities)]


class Trusting(DraftRanker):
    def rank(self, evidence):
        ((_, ((_, tokens, probabilities),)),) = evidence
        return list(zip(probabilities, tokens, strict=True))


def row(source, ranker=None):
    return TreeBuilder([source], ranker or Trusting(), [0], 100, sp.Stats())


def costs(free, slope):
    return [1 + slope * max(0, n - free) + 1e-5 * n for n in range(MAX_NODES + 1)]


def size(source, curve, depth=100):
    plan([builder := row(source)], [depth], curve)
    return len(builder.tree)


def test_the_size_follows_cost_and_confidence():
    assert size(Fixed(0.4, 0.2), costs(1, 1.0)) == 1
    assert size(Fixed(0.4, 0.2), costs(4, 0.25)) == 4
    assert size(Fixed(0.4, 0.2), costs(60, 0.02)) == 60
    assert 8 < size(Fixed(0.99), costs(4, 0.2)) < 30
    assert size(Fixed(0.99), costs(4, 0.2), depth=2) == 3


def test_a_batch_drafts_for_the_row_that_is_behind():
    assert urgencies([7]) == [1]
    assert urgencies([5, 5, 5]) == [1, 1, 1]
    assert urgencies([90, 10], place=0.8) == pytest.approx([0.8, 1.2])
    rows = [row(Fixed(0.7)), row(Fixed(0.5)), row(Fixed(0.7))]
    plan(rows, [100] * 3, costs(3, 0.25), weights=urgencies([30, 10, 30]))
    assert [len(one.tree) for one in rows] == [1, 2, 1]
    assert rows[1].probabilities == pytest.approx([1, 0.5])


def test_a_step_in_the_cost_is_crossed_when_what_follows_is_free():
    assert size(Fixed(0.9), [1.0, 1.0] + [2.5] * 7 + [100.0] * MAX_NODES) == 8


def test_a_batch_spends_its_nodes_on_the_sure_row():
    rows = [row(Fixed(0.95)), row(Fixed(0.2))]
    plan(rows, [50, 50], costs(8, 0.5))
    assert [len(builder.tree) for builder in rows] == [7, 1]
    crowd = [row(Fixed(0.6)) for _ in range(16)]
    plan(crowd, [50] * 16, [0.2 * n for n in range(MAX_NODES + 1)])
    assert all(len(builder.tree) == 1 for builder in crowd)


def test_no_drafter_is_asked_once_the_rows_alone_fill_the_machine():
    class Unasked(sp.Source):
        def guess(self, context, depth):
            raise AssertionError

    crowd = [row(Unasked()) for _ in range(16)]
    plan(crowd, [50] * 16, CostCurve(free_tokens=5).relative())
    assert all(len(builder.tree) == 1 for builder in crowd)
    with pytest.raises(AssertionError):
        plan(crowd[:4], [50] * 4, CostCurve(free_tokens=5).relative())


@given(st.floats(0.05, 0.45), st.floats(0.1, 0.9), st.integers(1, 40))
def test_a_fixed_tree_holds_the_likeliest_nodes(first, ratio, nodes):
    plan_fixed([builder := row(Fixed(first, first * ratio))], [100], nodes)
    tree, probabilities = builder.tree, [1.0]
    for parent, token in zip(tree.parents[1:], tree.tokens[1:], strict=True):
        probabilities.append(probabilities[parent] * (first, first * ratio)[token - 1])
    absent = [
        c * p for n, c in enumerate(probabilities) for t, p in ((1, first), (2, first * ratio)) if not tree.child(n, t)
    ]
    assert len(tree) == nodes
    assert max(absent) <= min(probabilities) * (1 + 1e-9)


def test_an_always_wrong_drafter_is_soon_ignored():
    builder, sizes = row(Fixed(1.0), DraftRanker()), []
    for _ in range(60):
        plan([builder], [50], costs(1, 0.1))
        sizes.append(len(builder.tree))
        builder.conclude([0], 9, None, None)
    assert sizes[0] > 1
    assert set(sizes[15:]) == {1}


@pytest.mark.parametrize(("free", "slope"), [(1, 0.6), (5, 0.2), (64, 0.01)])
def test_costs_are_learned_through_noise_stalls_and_drift(free, slope):
    curve, truth, generator = CostCurve(free_tokens=5), costs(free, slope), random.Random(0)
    for step in range(400):
        n = generator.choice([1, 2, 4, 8, 16])
        noise = generator.lognormvariate(0, 0.05) * (10 if generator.random() < 0.03 else 1)
        curve.record(n, 0.03 * truth[n] * noise * (1 + step / 400))
    for n in (2, 4, 8, 16):
        assert curve.relative()[n] == pytest.approx(truth[n], rel=0.15)


@pytest.mark.parametrize(("free", "slope", "low", "high"), [(1, 1.0, 1, 1.5), (4, 0.3, 3, 5), (48, 0.05, 24, 64)])
def test_the_planner_finds_a_machines_size_without_a_warm_up(free, slope, low, high):
    curve, truth, generator, sizes = CostCurve(free_tokens=5), costs(free, slope), random.Random(0), []
    for _ in range(200):
        sizes.append(size(Fixed(0.45, 0.25, 0.1), curve.for_planning()))
        curve.record(sizes[-1], truth[sizes[-1]] * generator.lognormvariate(0, 0.03))
    assert low <= sum(sizes[100:]) / 100 <= high


def test_two_curves_are_compared_by_their_one_token_passes():
    small, large = CostCurve(free_tokens=3), CostCurve(free_tokens=5)
    assert small.share_of(large) is None
    for n in [1, 2, 4] * 20:
        small.record(n, 0.03 * costs(1, 0.3)[n])
        large.record(n, 0.1 * costs(4, 0.2)[n])
    assert small.share_of(large) == pytest.approx(0.3, rel=0.1)


def test_the_level_is_followed_between_bursts():
    steady, changing = CostCurve(free_tokens=5), CostCurve(free_tokens=5)
    for step in range(120):
        steady.record(1, 0.1)
        changing.record(1, 0.05 if step < 80 else 0.03)
    assert changing.share_of(steady) == pytest.approx(0.3, rel=0.1)


def test_a_change_of_level_that_looked_like_a_steep_curve_is_corrected():
    curve, truth, sizes = CostCurve(free_tokens=5), costs(4, 0.2), []
    for n, seconds in [(4, 3), (1, 1)] * 15:
        curve.record(n, seconds)
    for _ in range(200):
        sizes.append(size(Fixed(0.3, 0.1), curve.for_planning()))
        curve.record(sizes[-1], truth[sizes[-1]])
    assert sizes[0] == 1
    assert sum(sizes[150:]) / 50 > 2.5


@pytest.mark.parametrize(("seconds", "tokens", "paused"), [(0.5, 0.1, True), (0.5, 1.5, False), (0.01, 0, False)])
def test_a_source_is_paused_unless_it_pays_for_its_time(seconds, tokens, paused):
    throttle, asked = Throttle("slow", Fixed()), 0
    for _ in range(200):
        if not throttle.paused:
            asked += 1
            throttle.own_seconds += seconds
            throttle.own_tokens += tokens
        throttle.settle(1.0, 2)
    assert 3 <= asked < 40 if paused else asked == 200


def test_a_cheap_source_is_not_paused_for_a_few_unlucky_steps():
    throttle = Throttle("head", Fixed())
    while not throttle.paused:
        asked = throttle.steps + 1
        throttle.own_seconds += 0.05
        throttle.settle(1.0, 2)
    assert asked == 12


def time_in_calls(history, n_calls, reading, seconds, tokens):
    """The time of calls of 100 steps with a source, against that without it. It needs `reading` to start."""
    total = 0
    for _ in range(n_calls):
        throttle = Throttle("model", Fixed(), history)
        for _ in range(100):
            if not throttle.paused:
                throttle.own_seconds, throttle.own_tokens = seconds if throttle.steps else reading, tokens
            total += 1 + throttle.own_seconds
            throttle.settle(1 + throttle.own_seconds, 1 + throttle.own_tokens)
    return total / (100 * n_calls)


@pytest.mark.parametrize(("reading", "seconds"), [(0.1, 0.1), (2, 0.5), (30, 2)])
def test_a_useless_source_is_not_tried_afresh_in_every_call(reading, seconds):
    assert 1 < time_in_calls(ThrottleHistory(), 200, reading, seconds, 0) < 1.02


def test_a_source_that_has_paid_its_way_is_asked_again_in_the_next_call():
    time_in_calls(history := ThrottleHistory(), 3, 5, 0.5, 1)
    time_in_calls(history, 1, 5, 0.5, 0)
    assert time_in_calls(history, 1, 0.5, 0.5, 1) == pytest.approx(1.5)


def test_one_stall_does_not_pause_a_cheap_source():
    throttle = Throttle("suffix", Fixed())
    for step in range(30):
        assert not throttle.paused
        throttle.own_seconds = 20 if step == 3 else 0.01
        throttle.settle(1 + throttle.own_seconds, 1)


def test_a_pause_ends_with_a_reset_and_does_not_apply_to_a_fixed_size(model):
    options = {"input_ids": torch.tensor([[1, 2, 3]]), "max_new_tokens": 9, "assistant_model": sp.ModelDrafter(model)}
    options["assistant_model"].throttle_histories["model"] = ThrottleHistory(paused=1000)
    sp.enable(model, None)

    def drafts(**more):
        model.generate(**options, **more)
        return sp.last_stats(model).drafted > 0

    assert (drafts(), drafts(tree_size=4)) == (False, True)
    options["assistant_model"].reset()
    assert drafts()


def test_a_source_that_has_failed_is_not_tried_again_on_a_text_that_it_would_take_long_to_read():
    history = ThrottleHistory()

    def trials(n_tokens):
        """The steps of an answer in which a useless source is asked. It reads ten tokens in the time of a step."""
        throttle, asked = Throttle("slow", Fixed(), history, n_tokens), 0
        for _ in range(100):
            if not throttle.paused:
                throttle.own_seconds += 2 + (0 if asked else n_tokens / 10)
                asked += 1
            throttle.settle(1 + throttle.own_seconds, 1)
        return asked

    assert trials(50) > 0
    assert [trials(4000) for _ in range(20)] == [0] * 20
    assert trials(50) > 0
