"""The Triton kernels against the torch reference: on a GPU if there is one, else under Triton's interpreter."""

import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from devices import SIMULATED, simulation
from parity import Scripted, stock
from tiny import tiny_inputs, tiny_model

import hf_specprefill as sp
from hf_specprefill.engine.runners import graphs
from hf_specprefill.kernels import dispatch
from hf_specprefill.kernels.buffers import Buffers
from hf_specprefill.kernels.layout import Layout, Segment
from hf_specprefill.kernels.reference import AttentionRule, Scoring, TorchBackend

pytest.importorskip("triton")
from hf_specprefill.kernels.triton import backend
from hf_specprefill.kernels.triton.attention import Tables, tree_attention
from hf_specprefill.kernels.triton.compaction import move_tokens
from hf_specprefill.kernels.triton.scoring import attention_scores

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
FORMS = [(torch.float16, 64), (torch.bfloat16, 128), (torch.bfloat16, 256), (torch.float32, 16)]
UNEVEN_AND_WIDE = [(torch.bfloat16, 80), (torch.float16, 96), (torch.bfloat16, 512)]


def randn(*shape, dtype):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape))).to(DEVICE, dtype)


def tree(past, nodes):
    return Segment(past, nodes, [(node - 1) // 3 for node in range(nodes)])


LAYOUTS = {
    "one node": ([tree(277, 1)], {}),
    "empty cache": ([Segment(0, 9)], {}),
    "full tree": ([tree(131, 70)], {}),
    "batch": ([tree(3, 5), tree(263, 13), Segment(64, 3)], {}),
    "window": ([tree(301, 11), tree(7, 4)], {"window": 259}),
    "window inside the tree": ([tree(33, 20)], {"window": 2}),
    "soft-capping and sinks": ([tree(45, 6)], {"softcap": 1.5, "sinks": torch.arange(6.0, device=DEVICE)}),
}


def attention_inputs(layout, dtype, size):
    query, new = randn(layout.count, 6, size, dtype=dtype), randn(2, layout.count, 2, size, dtype=dtype)
    capacities = range(400, 400 + len(layout.segments))
    return [query, *new], [Buffers(*randn(2, 2, capacity, size, dtype=dtype)) for capacity in capacities]


@pytest.mark.parametrize(("dtype", "size"), FORMS)
@pytest.mark.parametrize("name", LAYOUTS)
def test_tree_attention(name, dtype, size):
    layout, rule = Layout(LAYOUTS[name][0]), AttentionRule(size**-0.5, **LAYOUTS[name][1])
    inputs, cache = attention_inputs(layout, dtype, size)
    exact_cache = [Buffers(x.keys.double(), x.values.double()) for x in cache]
    expected = TorchBackend().attend(*(x.double() for x in inputs), exact_cache, layout, rule)
    tolerance = max(2 * torch.finfo(dtype).eps, 1e-5)
    out = tree_attention(*inputs, cache, layout, rule)
    torch.testing.assert_close(out.double(), expected, atol=tolerance, rtol=tolerance)
    assert all(
        a.keys.double().equal(b.keys) and a.values.double().equal(b.values)
        for a, b in zip(cache, exact_cache, strict=True)
    )


@pytest.mark.parametrize(("dtype", "size"), UNEVEN_AND_WIDE)
def test_tree_attention_with_other_head_sizes(dtype, size):
    test_tree_attention("soft-capping and sinks", dtype, size)


def test_lengths_are_read_from_the_device():
    """What a CUDA graph needs: the same launches serve another length once its table has been rewritten."""
    layout, rule = Layout([tree(10, 5)]), AttentionRule(0.2)
    inputs, cache = attention_inputs(layout, torch.float32, 16)
    Tables.of(layout, inputs[0].device).segments[0, 0] = 333
    out = tree_attention(*inputs, cache, layout, rule)
    torch.testing.assert_close(out, TorchBackend().attend(*inputs, cache, Layout([tree(333, 5)]), rule))


@pytest.mark.parametrize(("dtype", "size"), FORMS)
@pytest.mark.parametrize(
    ("rows", "keys", "options", "scoring"),
    [
        (1, 1031, {}, Scoring([0, 5], keys=1027, pooling=13, across="max")),
        (21, 157, {"softcap": 2.0}, Scoring([4, 1, 2], span=slice(9, 140), pooling=4)),
        (5, 90, {"window": 8, "sinks": torch.arange(6.0, device=DEVICE)}, Scoring([3, 4], keys=80)),
    ],
)
def test_attention_scores(dtype, size, rows, keys, options, scoring):
    queries, cached = randn(6, rows, size, dtype=dtype), randn(2, keys + 7, size, dtype=dtype)[:, :keys]
    rule = AttentionRule(size**-0.5, **options)
    expected = TorchBackend().score(queries, cached, rule, scoring)
    torch.testing.assert_close(attention_scores(queries, cached, rule, scoring), expected, atol=1e-7, rtol=1e-3)


@pytest.mark.parametrize(("dtype", "size"), FORMS + UNEVEN_AND_WIDE)
def test_compaction(dtype, size):
    buffers, pairs = randn(6, 3, 21, size, dtype=dtype), [(9, 8), (10, 9), (17, 10), (20, 11)]
    expected = buffers.clone()
    move_tokens(list(buffers), pairs)
    TorchBackend().move([*map(Buffers, expected[:3], expected[3:])], pairs)
    assert buffers.equal(expected)
    assert buffers[:, :, 11].equal(buffers[:, :, 20])


@pytest.fixture
def fresh_backend(monkeypatch):
    monkeypatch.setenv("HF_SPECPREFILL_KERNELS", "triton")
    monkeypatch.setattr(graphs, "graphs_for", lambda device: None)  # test_captured.py has those
    dispatch._triton_backend.cache_clear()
    yield dispatch._triton_backend()
    dispatch._triton_backend.cache_clear()


def generate_like_stock(model, *lengths, ran="triton"):
    options = {name: value.to(DEVICE) for name, value in tiny_inputs(*lengths).items()} | {"max_new_tokens": 8}
    expected = stock(model.to(DEVICE), **options)
    sp.enable(model, Scripted(expected, max(lengths)))
    assert model.generate(**options, tree_size=6).equal(expected)
    assert sp.last_stats(model).backend == ran
    assert sp.last_stats(model).accepted > 0


def test_a_whole_call(fresh_backend, monkeypatch):
    calls = Counter()
    for name in ("tree_attention", "move_tokens"):
        kernel = getattr(backend, name)
        monkeypatch.setattr(
            backend, name, lambda *args, name=name, kernel=kernel: calls.update([name]) or kernel(*args)
        )
    model = tiny_model("mistral", head_dim=16, sliding_window=7)
    generate_like_stock(model, 9, 4)
    assert not fresh_backend.failed
    assert calls["tree_attention"] > 2 * sp.last_stats(model).target_passes  # every layer of every pass, and the checks
    assert calls["move_tokens"] > 1


def broken(*_):
    raise RuntimeError("no compiler")


@pytest.mark.parametrize(
    ("kernel", "replacement"),
    [("tree_attention", broken), ("tree_attention", lambda query, *_: query), ("move_tokens", lambda *_: None)],
    ids=["compile error", "wrong attention", "wrong compaction"],
)
def test_a_failing_kernel_warns_once_and_torch_takes_over(fresh_backend, monkeypatch, kernel, replacement):
    monkeypatch.setattr(backend, kernel, replacement)
    ran = "torch" if kernel == "tree_attention" else "triton"
    with pytest.warns(UserWarning, match="uses torch for") as caught:
        generate_like_stock(tiny_model(head_dim=16, num_hidden_layers=1), 5, ran=ran)
    assert sum("uses torch for" in str(warning.message) for warning in caught) == 1


def test_a_failure_leaves_the_kernel_on_for_other_devices_and_forms(fresh_backend, monkeypatch):
    def move(buffers, pairs):
        if (buffers[0].device, buffers[0].shape[-1]) == (SIMULATED[1], 16):
            broken()
        moved.append((buffers[0].device.index, buffers[0].shape[-1]))

    monkeypatch.setattr(backend, "move_tokens", move)
    monkeypatch.setattr(backend, "_fit", lambda *_: True)
    monkeypatch.setattr(backend, "_moving_agrees", lambda like: True)
    with simulation(), pytest.warns(UserWarning, match="cache compaction on ipu:1") as caught:
        moved, forms = [], [(1, 16), (0, 16), (1, 32), (1, 16)]
        for index, size in forms:
            fresh_backend.move([Buffers(*torch.zeros(2, 1, 9, size, device=SIMULATED[index]))], [(7, 3)])
    assert (moved, len(caught)) == (forms[1:3], 1)


def test_scoring_is_checked_too(fresh_backend, monkeypatch):
    arguments = (
        randn(2, 3, 16, dtype=torch.float16),
        randn(1, 50, 16, dtype=torch.float16),
        AttentionRule(0.3),
        Scoring([1]),
    )
    expected = TorchBackend().score(*arguments)
    torch.testing.assert_close(fresh_backend.score(*arguments), expected)
    assert fresh_backend.checked
    assert not fresh_backend.failed
    monkeypatch.setattr(backend, "attention_scores", lambda *args: 2 * attention_scores(*args))
    with pytest.warns(UserWarning, match="attention scoring"):
        assert backend.TritonBackend().score(*arguments).equal(expected)


def test_rows_that_decode_beside_a_long_prompt_stay_on_the_kernel(fresh_backend, monkeypatch):
    layout, rule, sizes = Layout([tree(9, 3), tree(5, 1), Segment(0, 130), tree(20, 2)]), AttentionRule(0.25), []
    inputs, cache = attention_inputs(layout, torch.float32, 16)
    expected = TorchBackend().attend(*inputs, attention_inputs(layout, torch.float32, 16)[1], layout, rule)
    monkeypatch.setattr(backend, "attention_agrees", lambda *_: True)
    monkeypatch.setattr(backend, "tree_attention", lambda *args: sizes.append(len(args[0])) or tree_attention(*args))
    torch.testing.assert_close(fresh_backend.attend(*inputs, cache, layout, rule), expected, atol=1e-4, rtol=1e-4)
    assert sizes == [4, 2]


def test_layers_of_several_shapes_are_compacted_with_a_launch_for_each(fresh_backend, monkeypatch):
    layers, sizes = [Buffers(*randn(2, heads, 9, 16, dtype=torch.float16)) for heads in (1, 2, 1)], []
    monkeypatch.setattr(backend, "_moving_agrees", lambda like: True)
    monkeypatch.setattr(backend, "move_tokens", lambda *args: sizes.append(len(args[0])) or move_tokens(*args))
    fresh_backend.move(layers, [(7, 3)])
    assert sizes == [4, 2]
    assert all(layer.values[:, 3].equal(layer.values[:, 7]) for layer in layers)


def test_a_gpu_that_triton_does_not_support_gets_torch(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    with pytest.warns(UserWarning, match="compute capability"):
        assert dispatch.choose_backend(SimpleNamespace(device=torch.device("cuda", 99))).name == "torch"


def test_every_gpu_of_a_model_is_checked(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5) if device.index == 97 else (9, 0))
    model = SimpleNamespace(device=torch.device("cuda", 98), hf_device_map={"first": 98, "second": "disk"})
    assert dispatch.choose_backend(model).name == "triton"
    model.hf_device_map["second"] = 97
    with pytest.warns(UserWarning, match="compute capability"):
        assert dispatch.choose_backend(model).name == "torch"


def test_no_length_or_size_makes_triton_compile_again():
    script = Path(__file__).with_name("count_binaries.py")
    result = subprocess.run(
        [sys.executable, script], env={**os.environ, "TRITON_INTERPRET": "0"}, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr[-3000:]
    # Attention has a binary for each of three block sizes, and the weights of a scorer one for each of two sweeps.
    expected = {"append": 1, "attend": 3, "combine": 1, "move": 1, "pool": 1, "weights": 2}
    assert json.loads(result.stdout) == {f"{name}_kernel": count for name, count in expected.items()}


@pytest.mark.slow
def test_every_kernel_compiles_ahead_of_time():
    script = Path(__file__).with_name("compile_ahead.py")
    result = subprocess.run(
        [sys.executable, script], env={**os.environ, "TRITON_INTERPRET": "0"}, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr[-3000:]
    compiled = {tuple(line.split()[:2]) for line in result.stdout.splitlines()}
    kernels = ["append_kernel", "attend_kernel", "combine_kernel", "weights_kernel", "pool_kernel", "move_kernel"]
    assert compiled == {(kernel, target) for kernel in kernels for target in ("sm_80", "sm_90")}
