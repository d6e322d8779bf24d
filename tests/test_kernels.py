"""Each native variant against the torch reference, and the independence of a token from the rest of its pass."""

import importlib.util
import os
import shutil
import subprocess
import sys
import sysconfig
import warnings
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from parity import assert_drafts_like_stock
from tiny import tiny_inputs, tiny_model

import hf_specprefill as sp
from hf_specprefill.kernels import dispatch
from hf_specprefill.kernels.cpu.backend import NativeBackend
from hf_specprefill.kernels.layout import Layout, Segment
from hf_specprefill.kernels.packed import PackedModel
from hf_specprefill.kernels.reference import AttentionRule, TorchBackend

ROOT = Path(__file__).parents[1]
DTYPES = st.sampled_from([torch.float32, torch.bfloat16, torch.float16])


@pytest.fixture(scope="module", params=[*dispatch.VARIANTS, "16 lanes"])
def backend(request, tmp_path_factory):
    if request.param in dispatch.runnable_variants():
        return dispatch.native_backend(request.param)
    if request.param != "16 lanes" or "avx512" in dispatch.runnable_variants() or not shutil.which("g++"):
        pytest.skip("this CPU cannot run the variant")
    # Where AVX-512 cannot run, its vector width and tile are tested through the portable code.
    library = tmp_path_factory.mktemp("wide") / "_wide.so"
    flags = ["-std=c++17", "-O1", "-w", "-shared", "-fPIC", "-ffp-contract=off", "-DSP_LANES=16", "-DSP_MODULE=_wide"]
    source = ROOT / "hf_specprefill/kernels/cpu/module.cpp"
    subprocess.run(["g++", *flags, "-I", sysconfig.get_path("include"), source, "-o", library], check=True)
    wide = NativeBackend(
        "wide", importlib.util.module_from_spec(importlib.util.spec_from_file_location("_wide", library))
    )
    wide._token_limit = lambda dtype: torch.inf
    return wide


@pytest.fixture(autouse=True)
def never_hand_over_to_torch(monkeypatch):
    monkeypatch.setattr(NativeBackend, "_loses_race", lambda *_: False)


@pytest.fixture(scope="module", autouse=True)
def odd_number_of_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


def randn(*shape, dtype, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed + sum(shape))).to(dtype)


def assert_close(actual, exact):
    step = max(torch.finfo(actual.dtype).eps, 4e-6)
    torch.testing.assert_close(actual.double(), exact.double(), rtol=step, atol=4e-6 * max(1, exact.abs().max()))


@st.composite
def trees(draw, most=20):
    return [-1] + [draw(st.integers(max(0, node - 4), node - 1)) for node in range(1, draw(st.integers(1, most)))]


def path_to(parents, node):
    return [*path_to(parents, parents[node]), node] if node >= 0 else []


def test_the_kernels_were_built():
    assert "portable" in dispatch.runnable_variants()


def test_self_check(backend):
    assert backend.agrees_with_reference()


@given(
    DTYPES,
    st.integers(1, 13) | st.integers(1, 160),
    st.integers(1, 70) | st.integers(190, 500),
    st.integers(1, 70) | st.integers(1000, 2200),
    st.booleans(),
)
def test_linear(backend, dtype, tokens, outputs, inner, biased):
    x, weight = randn(tokens, inner, dtype=dtype), randn(outputs, inner, dtype=dtype, seed=1)
    bias = randn(outputs, dtype=dtype) if biased else None
    out = backend.linear(x, weight, bias)
    assert_close(out, x.double() @ weight.double().T + (bias.double() if biased else 0))
    for rows in (slice(0, 1), slice(tokens // 2, tokens), slice(tokens - 1, tokens)):
        assert torch.equal(backend.linear(x[rows], weight, bias), out[rows])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_16_bit_value_is_read_and_rounded_like_torch(backend, dtype):
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)[:, None]
    factors = torch.tensor([[1.0], [0.3], [1.7]], dtype=dtype)
    expected = (factors.float() * values.float().T).to(dtype)
    torch.testing.assert_close(backend.linear(factors, values), expected, rtol=0, atol=0, equal_nan=True)


@given(
    DTYPES,
    st.sampled_from([(1, 1), (4, 4), (6, 2), (26, 1)]),
    st.sampled_from([2, 12, 64, 80, 128]),
    st.lists(
        st.tuples(st.integers(0, 210) | st.integers(380, 810), trees() | st.integers(1, 40)), min_size=1, max_size=3
    ),
    st.none() | st.integers(1, 120),
    st.sampled_from([None, 2.0]),
    st.booleans(),
)
def test_attention(backend, dtype, head_counts, size, rows, window, softcap, sinks):
    heads, kv_heads = head_counts
    segments = [
        Segment(row, past, shape) if isinstance(shape, int) else Segment(row, past, len(shape), shape)
        for row, (past, shape) in enumerate(rows)
    ]
    count = sum(segment.count for segment in segments)
    rule = AttentionRule(size**-0.5, window, softcap, randn(heads, dtype=dtype) if sinks else None)
    inputs = [randn(count, n, size, dtype=dtype, seed=seed) for seed, n in enumerate((heads, kv_heads, kv_heads))]
    cache = [randn(len(rows), kv_heads, 850, size, dtype=dtype, seed=seed) for seed in (3, 4)]
    ours, theirs = [x.clone() for x in cache], [x.double() for x in cache]

    out = backend.attend(*inputs, ours, Layout(segments), rule)
    assert_close(out, TorchBackend().attend(*(x.double() for x in inputs), theirs, Layout(segments), rule))
    assert all(torch.equal(a.double(), b) for a, b in zip(ours, theirs, strict=True))

    first = segments[0]
    path = path_to(first.parents or range(-1, first.count), first.count - 1)
    alone = backend.attend(*(x[path] for x in inputs), cache, Layout([Segment(0, first.past, len(path))]), rule)
    assert torch.equal(alone, out[path])


@given(DTYPES, st.integers(1, 5), st.integers(8, 3000), st.integers(1, 8))
def test_top(backend, dtype, rows, size, k):
    logits = randn(rows, size, dtype=dtype)
    indices, probabilities = backend.top(logits, k)
    expected = logits.float().sort(descending=True, stable=True)
    torch.testing.assert_close(torch.tensor(probabilities), expected.values[:, :k].softmax(-1))
    assert torch.equal(torch.tensor(indices), expected.indices[:, :k])


@given(st.sampled_from([torch.bfloat16, torch.float16, torch.float32]), trees(), st.sampled_from([3, 310]))
def test_a_tree_node_has_the_bits_of_plain_decoding(backend, dtype, parents, prompt_length):
    model = tiny_model("qwen3", dtype=dtype, max_position_embeddings=512, attention_bias=True)
    prompt = tiny_inputs(prompt_length)["input_ids"][0].tolist()
    tokens, segment = list(range(5, 5 + len(parents))), Segment(0, prompt_length, len(parents), parents)
    path = path_to(parents, len(parents) - 1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("hf_specprefill.kernels.packed.choose_backend", lambda *_: backend)
        drafted, plain = PackedModel(model), PackedModel(model)
    assert "2 of 2" in drafted.description
    drafted.extend(prompt)
    plain.extend(prompt[:2])
    plain.extend(prompt[2:])
    logits = drafted.run(tokens, [prompt_length + depth for depth in segment.depths], [segment], None)
    for node in path:
        assert torch.equal(plain.extend([tokens[node]]), logits[node])
    drafted.keep(0, path)
    assert torch.equal(plain.extend([7]), drafted.extend([7]))


@pytest.mark.parametrize("variant", [*dispatch.runnable_variants(), "torch"])
def test_a_variant_can_be_forced(model, monkeypatch, variant):
    monkeypatch.setenv("HF_SPECPREFILL_KERNELS", variant)
    assert_drafts_like_stock(model, tiny_inputs(9))
    assert sp.last_stats(model).backend.endswith(variant)


def test_an_unknown_variant_is_refused(model, monkeypatch):
    monkeypatch.setenv("HF_SPECPREFILL_KERNELS", "avx9")
    with pytest.raises(ValueError, match="HF_SPECPREFILL_KERNELS"):
        sp.enable(model).generate(**tiny_inputs(3), max_new_tokens=1)


def test_long_prefills_go_to_torch_where_it_is_faster(model, monkeypatch):
    monkeypatch.setenv("HF_SPECPREFILL_KERNELS", "portable")
    monkeypatch.setattr(NativeBackend, "_loses_race", lambda self, dtype, tokens: tokens > 100)
    assert "torch is faster" in PackedModel(model).description
    assert_drafts_like_stock(model, tiny_inputs(150))


@pytest.mark.parametrize("kind", ["in place", "replacing", "before", "global"])
def test_layers_that_run_in_one_call_still_obey_hooks(kind):
    model = tiny_model(num_hidden_layers=5)
    layer = model.model.layers[2]
    assert len(PackedModel(model)._view.model.layers[0].forward.followers) == 4
    with {
        "in place": lambda: layer.register_forward_hook(lambda _, inputs, out: out.mul_(0.5)),
        "replacing": lambda: layer.register_forward_hook(lambda _, inputs, out: out * 0.5),
        "before": lambda: layer.register_forward_pre_hook(lambda _, inputs: inputs[0].mul_(0.5)),
        "global": lambda: torch.nn.modules.module.register_module_forward_hook(
            lambda module, inputs, out: out.mul_(0.5) if type(module) is type(layer) else None
        ),
    }[kind]():
        assert_drafts_like_stock(model, tiny_inputs(9))


@pytest.mark.parametrize("length", [9, 300])
def test_the_last_layer_skips_tokens_without_logits_unless_it_is_watched(length):
    model, tokens = tiny_model(max_position_embeddings=512), tiny_inputs(length)["input_ids"][0].tolist()
    arguments, skipping = (tokens, range(length), [Segment(0, 0, length)]), PackedModel(model)
    assert skipping._view.model.layers[-1].forward.is_final
    assert torch.equal(skipping.run(*arguments, [4, length - 1]), PackedModel(model).run(*arguments, None)[[4, -1]])
    for watched in (model.model.norm, model.model.layers[-1], model.model):
        seen = []
        with watched.register_forward_hook(lambda _, inputs, out, seen=seen: seen.append(out[0])):
            PackedModel(model).extend(tokens)
            model(torch.tensor([tokens]))
        torch.testing.assert_close(*seen, atol=1e-3, rtol=1e-3)


@given(st.lists(st.integers(1, 20), min_size=2, max_size=4), st.sampled_from([torch.bfloat16, torch.float16]))
def test_a_row_has_the_same_bits_in_any_batch(lengths, dtype):
    model = tiny_model(dtype=dtype, num_hidden_layers=3)
    tokens, alone = tiny_inputs(sum(lengths))["input_ids"][0].tolist(), lengths[-1]
    positions = [position for length in lengths for position in range(length)]
    segments = [Segment(row, 0, length) for row, length in enumerate(lengths)]
    together = PackedModel(model, rows=len(lengths)).run(tokens, positions, segments, None)
    assert torch.equal(PackedModel(model).extend(tokens[-alone:]), together[-1])


def test_kernels_read_the_models_own_weights(model):
    packed = PackedModel(model)
    packed.extend([1, 2])
    own = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}
    held = [*packed._view.parameters(), *(x for layer in packed._view.model.layers for x in layer.forward.tensors)]
    assert {x.untyped_storage().data_ptr() for x in held if x is not None} == own


def test_without_native_modules_torch_runs_and_says_so_once(model, monkeypatch):
    monkeypatch.setattr(dispatch, "_load", lambda variant: None)
    dispatch._best_backend.cache_clear()
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for _ in range(2):
                assert_drafts_like_stock(model, tiny_inputs(9))
    finally:
        dispatch._best_backend.cache_clear()
    assert sp.last_stats(model).backend == "torch"
    assert sum("without its native" in str(warning.message) for warning in caught) == 1


def test_the_build_succeeds_without_a_compiler(tmp_path):
    command = [sys.executable, "setup.py", "-q", "build_ext", "-b", tmp_path / "lib", "-t", tmp_path / "temp"]
    missing = str(tmp_path / "no-compiler")
    subprocess.run(
        command, cwd=ROOT, env={**os.environ, "CC": missing, "CXX": missing}, check=True, capture_output=True
    )
    assert not list(tmp_path.rglob("*.so"))
