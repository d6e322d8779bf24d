"""The convolution and the recurrence of every backend, against one token after the other along each path."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from test_kernels import backend  # noqa: F401

from hf_specprefill.kernels.layout import Layout, Segment
from hf_specprefill.kernels.operands import operand
from hf_specprefill.kernels.recurrence import RecurrentBuffers, Steps, record_size
from hf_specprefill.kernels.reference import TorchBackend


@st.composite
def segments(draw):
    if draw(st.booleans()):
        count = draw(st.sampled_from([1, 2, 5, 64, 65, 70]))
        return Segment(3, count, ends_with_spec_token=count > 1 and draw(st.booleans()))
    return Segment(3, (count := draw(st.integers(1, 9))), [-1, *(draw(st.integers(0, n)) for n in range(count - 1))])


def parents_of(segment):
    return segment.parents or range(-1, segment.count - 1)


def uncertain_rows(segment):
    """The rows of the record along the path to the last node."""
    node, rows = segment.count - 1, []
    while node >= segment.n_certain:
        node, rows = parents_of(segment)[node], [node - segment.n_certain, *rows]
    return rows


def memories_for(layout, shape, size):
    counts = [segment.count - segment.n_certain for segment in layout.segments]
    return [
        RecurrentBuffers(torch.randn(shape), torch.empty(shape), torch.empty(n, size) if n else None) for n in counts
    ]


@given(st.lists(segments(), min_size=1, max_size=3), st.integers(1, 4), st.integers(1, 70))
def test_convolution(backend, chosen, width, channels):  # noqa: F811
    torch.manual_seed(0)
    layout = Layout(chosen)
    x, weight, bias = torch.randn(layout.count, channels), torch.randn(channels, 1, width), torch.randn(channels)
    for one in (backend, TorchBackend()):
        memories = memories_for(layout, (width, channels), channels)
        inputs, outputs = iter(x), iter(one.convolve(x, weight, bias, memories, layout))
        for segment, memory in zip(chosen, memories, strict=True):
            states = {-1: memory.committed}
            for node, parent in enumerate(parents_of(segment)):
                states[node] = torch.cat([states[parent][1:], next(inputs)[None]])
                torch.testing.assert_close(next(outputs), (states[node] * weight[:, 0].T).sum(0) + bias)
                assert node < segment.n_certain or memory.record[node - segment.n_certain].equal(states[node][-1])
            assert memory.next.equal(states[segment.n_certain - 1])
            if rows := uncertain_rows(segment):
                one.shift([(memory.next, memory.record)], rows)
            assert memory.next.equal(states[segment.count - 1])


@given(st.lists(segments(), min_size=1, max_size=2), st.booleans(), st.integers(1, 9), st.sampled_from([3, 16, 70]))
def test_recurrence(backend, chosen, is_delta, key_dim, value_dim):  # noqa: F811
    torch.manual_seed(0)
    layout = Layout(chosen)
    queries, keys = torch.nn.functional.normalize(torch.randn(2, layout.count, 2, key_dim), dim=-1)
    steps = Steps(
        queries,
        keys,
        torch.randn(layout.count, 4, value_dim),
        *(sign * torch.rand(layout.count, 4) for sign in (-1, 1)),
    )
    close = {"atol": 1e-4, "rtol": 1e-4}
    for one in (backend, TorchBackend()):
        memories = memories_for(layout, (4, key_dim, value_dim), record_size(4, 2, key_dim, value_dim))
        inputs, outputs = zip(*steps, strict=True), iter(one.recur(steps, is_delta, memories, layout))
        for segment, memory in zip(chosen, memories, strict=True):
            states = {-1: memory.committed}
            for node, parent in enumerate(parents_of(segment)):
                query, key, value, log_decay, rate = next(inputs)
                query, key = (x.repeat_interleave(2, 0)[..., None] for x in (query, key))
                decayed = log_decay.exp()[:, None, None] * states[parent]
                update = rate[:, None] * (value - is_delta * (decayed * key).sum(1))
                states[node] = decayed + key * update[:, None]
                torch.testing.assert_close(next(outputs), (states[node] * query).sum(1), **close)
            if rows := uncertain_rows(segment):
                one.replay(memory.next, memory.record, rows)
            torch.testing.assert_close(memory.next, states[segment.count - 1], **close)


def test_the_kernels_check_what_they_are_given(backend):  # noqa: F811
    layout = Layout([Segment(0, 3, [-1, 0, 0])])
    (memory,) = memories_for(layout, (4, 8), 8)
    for wrong in (memory._replace(record=torch.ones(1, 8)), memory._replace(next=torch.ones(3, 8))):
        with pytest.raises(ValueError, match="wrong shape"):
            backend.convolve(torch.ones(3, 8), torch.ones(8, 1, 4), None, [wrong], layout)
    state, record = operand(torch.ones(4, 3, 5)), operand(torch.ones(2, record_size(4, 2, 3, 5)))
    with pytest.raises(ValueError, match="out of range"):
        backend.module.replay(state=state, record=record, rows=[2], n_threads=1)
