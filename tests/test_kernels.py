"""Each native variant against the torch reference, and the independence of a token from the rest of its pass."""

import importlib.util
import os
import platform
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from hypothesis import given
from hypothesis import strategies as st
from parity import Scripted, assert_drafts_like_stock
from tiny import tiny_inputs, tiny_model
from torch.nn import functional

import hf_specprefill as sp
from hf_specprefill.engine.cache.state import SequenceState
from hf_specprefill.engine.engine import Engine
from hf_specprefill.engine.passes import Pass, PassOptions
from hf_specprefill.kernels import dispatch
from hf_specprefill.kernels.cpu import threads
from hf_specprefill.kernels.cpu.backend import NativeBackend
from hf_specprefill.kernels.cpu.self_check import agrees_with_reference
from hf_specprefill.kernels.matrix import Matrix
from hf_specprefill.kernels.operands import operand
from hf_specprefill.kernels.reference import TorchBackend
from hf_specprefill.tree import DraftTree

ROOT = Path(__file__).parents[1]
KERNELS = ROOT / "hf_specprefill/kernels/cpu"
SANITIZED = "libasan" in os.environ.get("LD_PRELOAD", "")  # by .ci/sanitize
DTYPES = st.sampled_from([torch.float32, torch.bfloat16, torch.float16])


@pytest.fixture(scope="module", params=[*dispatch.VARIANTS, "16 lanes"])
def backend(request, tmp_path_factory):
    if request.param in dispatch.runnable_variants():
        return dispatch.native_backend(request.param)
    if request.param != "16 lanes" or "avx512" in dispatch.runnable_variants() or not shutil.which("g++") or SANITIZED:
        pytest.skip("this CPU cannot run the variant")
    # Where AVX-512 cannot run, its vector width and tile are tested through the portable code.
    run_folder = tmp_path_factory.getbasetemp()  # each worker of pytest-xdist has a folder inside the run's
    library = (run_folder.parent if "PYTEST_XDIST_WORKER" in os.environ else run_folder) / "_wide.so"
    flags = [
        "-std=c++17",
        "-O1",
        "-Wno-psabi",
        "-shared",
        "-fPIC",
        "-ffp-contract=off",
        "-DSP_LANES=16",
        "-DSP_MODULE=_wide",
    ]
    source = KERNELS / "module.cpp"
    with FileLock(library.with_suffix(".lock")):
        if not library.exists():
            subprocess.run(["g++", *flags, "-I", sysconfig.get_path("include"), source, "-o", library], check=True)
    return NativeBackend(
        "wide", importlib.util.module_from_spec(importlib.util.spec_from_file_location("_wide", library))
    )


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


def logits_after(engine, state, tokens):
    return engine.extend(state, tokens).logits[0]


def test_every_variant_that_this_cpu_can_run_was_built_with_threads():
    expected = dispatch.supported_variants()
    assert dispatch.runnable_variants() == list(expected)
    assert all(dispatch.native_backend(variant).module.threaded() for variant in expected)


def test_self_check(backend):
    assert agrees_with_reference(backend)


def test_16_lanes_without_the_instruction_for_bf16_pairs(backend, monkeypatch):
    monkeypatch.setenv("SP_WITHOUT_PAIRS", "1")  # which only the 16-lane build of the portable code reads
    assert agrees_with_reference(backend)
    for n_tokens in (1, 7, 12, 80):
        x, weight = randn(n_tokens, 1100, dtype=torch.bfloat16), randn(37, 1100, dtype=torch.bfloat16)
        assert_close(backend.linear(x, weight), x.double() @ weight.double().T)


@pytest.mark.parametrize("kernel", ["linear", "prefill", "attend", "move", "top"])
@pytest.mark.parametrize("forced", [False, True])
def test_a_build_with_a_wrong_kernel_is_not_used(model, monkeypatch, kernel, forced):
    linear = NativeBackend.linear
    wrong = {
        "linear": lambda self, *arguments: linear(self, *arguments) + 1,
        "prefill": lambda self, x, *others: linear(self, x, *others) + (len(x) > 72),
        "attend": lambda self, query, *_: query,
        "move": lambda *_: None,
        "top": lambda self, logits, k: TorchBackend().top(logits.roll(10, -1), k),
    }
    monkeypatch.setattr(NativeBackend, kernel.replace("prefill", "linear"), wrong[kernel])
    for name in ("_verified", "_best_backend"):
        monkeypatch.setattr(dispatch, name, getattr(dispatch, name).__wrapped__)
    if forced:
        monkeypatch.setenv("HF_SPECPREFILL_KERNELS", "portable")
    with pytest.warns(UserWarning, match="disagree with torch"):
        assert_drafts_like_stock(model, tiny_inputs(9))
    assert sp.last_stats(model).backend == "torch"


def test_only_plain_memory_crosses_the_boundary():
    emptied = torch.ones(4, 4)
    emptied.untyped_storage().resize_(0)
    subclass = torch.ones(4).as_subclass(type("Quantised", (torch.Tensor,), {}))
    for tensor in (torch.ones(4, 4).T, torch.ones(4).double(), torch.ones(4, device="meta"), emptied, subclass):
        with pytest.raises(ValueError, match="cannot read"):
            operand(tensor)


def test_the_kernels_check_what_they_are_given(backend):
    def ones(*shape, dtype=torch.float32):
        return operand(torch.ones(shape, dtype=dtype))

    linear = {"x": ones(2, 8), "matrix": Matrix.dense(torch.ones(3, 8)).operand(), "out": ones(2, 3)}
    attend = {"query": ones(2, 4, 8), "out": ones(2, 4, 8), "key": ones(2, 2, 8), "value": ones(2, 2, 8), "scale": 1.0}
    attend |= {"caches": [(ones(2, 5, 8), ones(2, 5, 8))], "segments": [(3, 2, [-1, 0], 1)]}
    move = {"buffers": [ones(2, 5, 8)], "pairs": [(4, 3)]}
    cases = [
        ("linear", linear, {"x": ones(2, 9)}, "x has the wrong shape"),
        ("linear", linear, {"out": ones(1, 3)}, "out has the wrong shape"),
        ("linear", linear, {"out": ones(2, 3, dtype=torch.bfloat16)}, "out has the wrong dtype"),
        ("linear", linear, {"matrix": Matrix(torch.ones(2, 8), 0, 3, 8).operand()}, "matrix has the wrong shape"),
        ("linear", linear, {"matrix": Matrix.dense(torch.ones(3, 8).half()).operand()}, "matrix has the wrong dtype"),
        ("linear", linear, {"x": None}, "x is not a tuple"),
        ("attend", attend, {"segments": [(4, 2, None, 2)]}, "no room"),
        ("attend", attend, {"segments": [(3, 2, [-1, 1], 1)]}, "out of range"),
        ("attend", attend, {"segments": [(0, 1, None, 1)] * 2}, "too few"),
        ("attend", attend, {"caches": [(ones(1, 5, 8), ones(1, 5, 8))]}, "caches has the wrong shape"),
        ("attend", attend, {"caches": [(ones(2, 5, 8, dtype=torch.bfloat16),) * 2]}, "caches has the wrong dtype"),
        ("attend", attend, {"sinks": ones(3)}, "sinks has the wrong shape"),
        ("move", move, {"pairs": [(5, 3)]}, "out of range"),
        ("top", {"logits": ones(2, 5), "k": 5}, {"k": 6}, "out of range"),
    ]
    for name, valid, change, message in cases:
        getattr(backend.module, name)(**valid, n_threads=2)
        with pytest.raises(ValueError, match=message):
            getattr(backend.module, name)(**valid | change, n_threads=2)
    with pytest.raises(ValueError, match="wrong kind of handle"):
        backend.module.run_stack(stack=1)


def test_the_kernels_return_none_with_a_reference_of_its_own(backend):
    # Python 3.12's `Py_RETURN_*` macros would take none, and a wheel that is built there runs on 3.10 too.
    assert not any("Py_RETURN_" in line.partition("//")[0] for path in KERNELS.glob("*.[hc]*") for line in path.open())
    assert backend.module.move(buffers=[], pairs=[]) is None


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


def on_threads(backend, n_threads, x, matrix):
    out = x.new_full((len(x), matrix.rows), torch.nan)
    backend.module.linear(x=operand(x), matrix=matrix.operand(), out=operand(out), n_threads=n_threads)
    return out


def assert_shared_out_without_a_trace(backend, matrix):
    """Each of these passes is divided in another way, and the longest is prepared in two rounds."""
    x = randn(301, matrix.columns, dtype=torch.bfloat16)
    expected = torch.cat([on_threads(backend, 1, token, matrix) for token in x.split(1)])
    for n_threads in (1, 2, 7, 16):
        for count in (1, 4, 5, 8, 9, 16, 73, 301):
            assert torch.equal(on_threads(backend, n_threads, x[:count], matrix), expected[:count])


def test_no_bit_depends_on_how_a_product_is_shared_out(backend):
    assert_shared_out_without_a_trace(backend, Matrix.dense(randn(203, 1400, dtype=torch.bfloat16)))


def test_an_expert_gives_the_same_bits_on_one_thread_as_on_many(backend, monkeypatch):
    model, prompt = tiny_model("qwen3_moe", dtype=torch.bfloat16), tiny_inputs(60)["input_ids"][0].tolist()
    engine, logits = Engine(model, backend), []
    assert engine.is_exact
    for n_threads in (1, 2, 5, 40):  # with few threads each expert goes to one of them, and with many to all
        monkeypatch.setattr(torch, "get_num_threads", lambda n=n_threads: n)
        monkeypatch.setattr(threads._Load, "limit", lambda self, wanted: wanted)
        logits.append(logits_after(engine, SequenceState(), prompt))
    assert all(torch.equal(one, logits[0]) for one in logits)


def multiplies_bf16_pairs(backend):
    """Whether these kernels use the instruction of `pairs.h`, as they do on AMD's processors with AVX512-BF16."""
    if backend.name != "cpu-avx512" or not torch.cpu._is_avx512_bf16_supported():
        return False
    processors = Path("/proc/cpuinfo")
    return "AuthenticAMD" in (processors.read_text() if processors.exists() else platform.processor())


def flushed(x):
    return x.masked_fill(x.abs() < torch.finfo(torch.float32).tiny, 0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_16_bit_value_is_read_and_rounded_like_torch(backend, dtype):
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)[:, None]
    factors = torch.tensor([[1.0], [0.3], [1.7]], dtype=dtype)
    inputs = values.float().T
    if dtype == torch.bfloat16 and multiplies_bf16_pairs(backend):
        # VDPBF16PS takes a subnormal input for zero, and flushes a subnormal fp32 sum to zero. Each sum here is one
        # product, which is exact. The kernels round it to bf16 with integer arithmetic, which flushes nothing.
        products = flushed(factors.double() * flushed(inputs).double()).float()
    else:
        products = factors.float() * inputs
    torch.testing.assert_close(backend.linear(factors, values), products.to(dtype), rtol=0, atol=0, equal_nan=True)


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
    tree, path = DraftTree(list(range(5, 5 + len(parents))), parents), path_to(parents, len(parents) - 1)
    engine, drafted, plain, batch = Engine(model, backend), SequenceState(), SequenceState(), Pass()
    assert engine.is_exact
    engine.extend(drafted, prompt)
    engine.extend(plain, prompt[:2])
    engine.extend(plain, prompt[2:])
    batch.add_tree(drafted, tree, prompt_length)
    logits = engine.run(batch).logits
    for node in path:
        assert torch.equal(logits_after(engine, plain, [tree.tokens[node]]), logits[node])
    drafted.commit(path)
    assert torch.equal(logits_after(engine, plain, [7]), logits_after(engine, drafted, [7]))


@pytest.mark.parametrize("variant", [*dispatch.runnable_variants(), "torch"])
def test_a_variant_can_be_forced(model, monkeypatch, variant):
    monkeypatch.setenv("HF_SPECPREFILL_KERNELS", variant)
    assert_drafts_like_stock(model, tiny_inputs(9))
    assert sp.last_stats(model).backend.endswith(variant)


def test_an_unknown_variant_is_refused(model, monkeypatch):
    monkeypatch.setenv("HF_SPECPREFILL_KERNELS", "avx9")
    with pytest.raises(ValueError, match="HF_SPECPREFILL_KERNELS"):
        sp.enable(model).generate(**tiny_inputs(3), max_new_tokens=1)


def test_matrix_hardware_takes_long_prefills_and_never_a_tree(monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: True)
    monkeypatch.setattr(dispatch, "_WIDE_MODEL", 0)
    model, linear, on_torch = sp.enable(tiny_model(dtype=torch.bfloat16), None, prefix_cache=0), functional.linear, []
    assert "run on torch" in Engine(model).description
    monkeypatch.setattr(functional, "linear", lambda x, *others: on_torch.append(x.shape[1]) or linear(x, *others))
    options = {**tiny_inputs(160, 160), "max_new_tokens": 20, "return_dict_in_generate": True, "output_logits": True}
    plain = model.generate(**options)
    drafted = model.generate(**options, assistant_model=Scripted(plain.sequences, 160), tree_size=128)
    assert sp.last_stats(model).accepted > 0
    assert all(map(torch.equal, plain.logits, drafted.logits))
    assert set(on_torch) == {160, 1}  # a prompt's tokens, and then its last one in the output layer
    monkeypatch.setenv("HF_SPECPREFILL_KERNELS", dispatch.runnable_variants()[0])
    assert Engine(model).is_exact


@pytest.mark.parametrize("kind", ["in place", "replacing", "before", "global", "global on one MLP"])
def test_a_model_that_ran_in_one_call_obeys_later_hooks(kind):
    model = tiny_model(num_hidden_layers=5)
    layer = model.model.layers[2]
    layer.mlp.is_marked = True
    assert Engine(model).is_exact
    before = sp.enable(model).generate(**tiny_inputs(9), max_new_tokens=20)
    with {
        "in place": lambda: layer.register_forward_hook(lambda _, inputs, out: out.mul_(0.5)),
        "replacing": lambda: layer.register_forward_hook(lambda _, inputs, out: out * 0.5),
        "before": lambda: layer.register_forward_pre_hook(lambda _, inputs: inputs[0].mul_(0.5)),
        "global": lambda: torch.nn.modules.module.register_module_forward_hook(
            lambda module, inputs, out: out.mul_(0.5) if type(module) is type(layer) else None
        ),
        "global on one MLP": lambda: torch.nn.modules.module.register_module_forward_hook(
            lambda module, inputs, out: out * 0.5 if hasattr(module, "is_marked") else None
        ),
    }[kind]():
        hooked = model.generate(**tiny_inputs(9), max_new_tokens=20)
        assert hooked.equal(assert_drafts_like_stock(model, tiny_inputs(9)))
        assert not hooked.equal(before)


@pytest.mark.parametrize("length", [9, 300])
def test_the_last_layer_skips_tokens_without_logits_unless_it_is_watched(length):
    model, tokens = tiny_model(max_position_embeddings=512), tiny_inputs(length)["input_ids"][0].tolist()
    engine, results = Engine(model), []
    for n_wanted in (5, length):
        batch = Pass(PassOptions(tapped=[0, 1]))
        batch.add_chain(SequenceState(), tokens, n_wanted=n_wanted)
        results.append(engine.run(batch).select(slice(-5, None)))
    assert engine.is_exact
    assert results[0].logits.equal(results[1].logits)
    assert all(results[0].hidden_states[layer].equal(results[1].hidden_states[layer]) for layer in (0, 1))
    for watched in (model.model.norm, model.model.layers[-1], model.model):
        seen = []
        with watched.register_forward_hook(lambda _, inputs, out, seen=seen: seen.append(out[0])):
            Engine(model).extend(SequenceState(), tokens)
            model(torch.tensor([tokens]))
        torch.testing.assert_close(*seen, atol=1e-3, rtol=1e-3)


@given(st.lists(st.integers(1, 20), min_size=2, max_size=4), st.sampled_from([torch.bfloat16, torch.float16]))
def test_a_row_has_the_same_bits_in_any_batch(lengths, dtype):
    model = tiny_model(dtype=dtype, num_hidden_layers=3)
    engine, batch = Engine(model), Pass()
    for seed, length in enumerate(lengths):
        batch.add_chain(SequenceState(), tokens := tiny_inputs(length, seed=seed)["input_ids"][0].tolist())
    assert torch.equal(logits_after(engine, SequenceState(), tokens), engine.run(batch).logits[-1])


def test_kernels_read_the_models_own_weights(model):
    engine = Engine(model)
    assert engine.is_exact
    for parameter in model.parameters():
        parameter.data *= 0.8
    expected = model(torch.tensor([[1, 2]])).logits[0, -1]
    torch.testing.assert_close(logits_after(engine, SequenceState(), [1, 2]), expected, atol=1e-4, rtol=1e-4)
