"""The checksum of the weights notices every edit, and is the same wherever it is computed."""

import copy
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from devices import SIMULATED, simulation
from other_quantisers import SHAPE, loaded
from parity import stock
from test_families import LONGROPE
from test_kernels import backend, randn  # noqa: F401
from test_setups import offloaded_model
from tiny import tiny_inputs, tiny_model
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor
from transformers import BitsAndBytesConfig

import hf_specprefill as sp
from hf_specprefill.engine import weights
from hf_specprefill.engine.engine import Engine
from hf_specprefill.engine.weights import WeightsWatch
from hf_specprefill.kernels import dispatch
from hf_specprefill.kernels.checksum import BLOCK, checksums
from hf_specprefill.kernels.cpu.backend import NativeBackend

# ruff: noqa: F811


def random_bytes(size):
    return torch.randint(256, (size,), dtype=torch.uint8, generator=torch.Generator().manual_seed(size))


def defined_checksum(data):
    """The definition, in Python's own integers. Stored digests depend on it, so it must never change."""

    def scramble(x):
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
            x %= 2**64
            x = (x ^ x >> shift) * factor
        return x

    def signed(x, bits):
        return (x + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)

    golden, total = 0x9E3779B97F4A7C15, 0
    for number, start in enumerate(range(0, len(data), 4096)):
        block = data[start : start + 4096]
        words = [int.from_bytes(block[at : at + 4], "little") for at in range(0, 4096, 4)]
        keyed = [signed(word + (scramble(golden * place) >> 32), 32) for place, word in enumerate(words, 1)]
        total += scramble(sum(a * b for a, b in zip(keyed[::2], keyed[1::2], strict=True)) + golden * number)
    return signed(total, 64)


def reused(model):
    inputs = {**tiny_inputs(40), "max_new_tokens": 4}
    output, stats = model.generate(**inputs), sp.last_stats(model)
    assert stats.fallback is None
    assert output.equal(stock(model, **inputs))
    return stats.reused_tokens


def test_torch_computes_the_defined_checksum():
    tensors = [random_bytes(size + 1)[1:] for size in (0, 1, 7, BLOCK, 3 * BLOCK + 5)]
    assert checksums(tensors) == [defined_checksum(tensor.numpy().tobytes()) for tensor in tensors]


@pytest.mark.parametrize("n_threads", [1, 3])
def test_every_variant_and_number_of_threads_gives_torchs_checksum(backend, n_threads, monkeypatch):
    monkeypatch.setattr("hf_specprefill.kernels.cpu.backend.n_threads", lambda: n_threads)
    sizes = 0, 1, BLOCK - 1, BLOCK, 7 * BLOCK + 3, 256 * BLOCK, 600 * BLOCK + 1
    tensors = [random_bytes(size + start)[start:] for size in sizes for start in (0, 3)]
    tensors += [randn(33, 65, dtype=torch.bfloat16), torch.tensor(1.5), torch.tensor([True]), torch.ones(5, 1).T]
    assert backend.checksums(tensors) == checksums(tensors)


def test_a_device_gives_the_same_digest_and_is_read_once(model):
    expected = WeightsWatch(model).version().digest
    with simulation() as simulated:
        watch = WeightsWatch(model.to(SIMULATED[0]))
        simulated.reads.clear()
        assert watch.version().digest == expected is not None
        assert simulated.reads == ["tolist"]


def test_every_single_bit_and_every_pair_of_signs_changes_the_checksum():
    original, seen = torch.ones(BLOCK // 2 + 9, dtype=torch.bfloat16).view(torch.int16), []
    for place in [*range(40), *range(len(original) - 40, len(original))]:
        for bit in range(16):
            seen.append(edited := original.clone())
            edited[place] ^= torch.tensor(1 << bit).short()
        for other in range(40, 60):
            seen.append(edited := original.clone())
            edited[[place, other]] ^= -(2**15)
    assert len(set(dispatch.checksum_backend().checksums([original, *seen]))) == len(seen) + 1


def swap(tensor, first, second):
    tensor[[first, second]] = tensor[[second, first]]


EDITS = {
    "a zeroed neuron": lambda weight: weight[3, :, 5].zero_(),
    "two rows swapped": lambda weight: swap(weight[1], 2, 9),
    "two experts swapped": lambda weight: swap(weight, 0, 1),
    "two blocks swapped": lambda weight: swap(weight.view(-1, BLOCK // 4), 0, 1),
    "two neighbours swapped": lambda weight: swap(weight.view(-1), 10, 11),
    "two signs flipped": lambda weight: weight[2, 7, 4:6].neg_(),
    "the last bit of the last value": lambda weight: weight.view(torch.int32).view(-1)[-1].bitwise_xor_(1),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_through_data_to_an_expert_reads_afresh(edit):
    model = sp.enable(tiny_model("qwen3_moe", moe_intermediate_size=32))
    assert [reused(model) > 0 for _ in range(2)] == [False, True]
    EDITS[edit](model.model.layers[-1].mlp.experts.down_proj.data)  # on which no key depends
    assert [reused(model) > 0 for _ in range(2)] == [False, True]


def test_an_edit_that_is_undone_before_the_next_call_reads_afresh(model):
    def negate_twice(ids, scores):
        if ids.shape[1] in (40, 42):
            model.model.layers[0].mlp.up_proj.weight.neg_()
        return scores

    before = WeightsWatch(model).version().digest
    sp.enable(model).generate(**tiny_inputs(40), max_new_tokens=4, logits_processor=[negate_twice])
    assert WeightsWatch(model).version().digest == before
    assert [reused(model) > 0 for _ in range(2)] == [False, True]


def transposed(folder):
    layer = (model := tiny_model()).model.layers[0].mlp.up_proj
    layer.weight.data = layer.weight.data.T.contiguous().T
    return model, layer.weight


def with_gaps(folder):
    layer = (model := tiny_model()).model.layers[0].mlp.up_proj
    layer.weight.data = layer.weight.data.repeat(1, 2)[:, ::2]
    return model, layer.weight


def in_an_attribute(folder):
    (model := tiny_model()).model.norm.extras = {"scale": torch.ones(3)}
    return model, model.model.norm.extras["scale"]


def longrope(folder):
    return (model := tiny_model("phi3", **LONGROPE)), model.model.rotary_emb.original_inv_freq


def packed(folder):
    return (model := sp.quantize(tiny_model(**SHAPE), "q4_0")), model.model.layers[0].mlp.up_proj.weight


def in_a_subclass(folder):
    """It declares its parts in the same way as the weights of torchao."""
    (model := tiny_model()).model.norm.register_buffer("extra", TwoTensor(torch.ones(3), torch.ones(3)))
    return model, model.model.norm.extra.b


def nested_scales(folder):
    model = loaded(folder, BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_use_double_quant=True))
    return model, model.model.layers[0].mlp.up_proj.weight.quant_state.state2.absmax


def int8_scales(folder):
    model = loaded(folder, BitsAndBytesConfig(load_in_8bit=True, llm_int8_threshold=0.0))
    model(**tiny_inputs(3))  # which moves them
    return model, model.model.layers[0].mlp.up_proj.state.SCB


@pytest.mark.parametrize(
    "make", [transposed, with_gaps, in_an_attribute, longrope, packed, in_a_subclass, nested_scales, int8_scales]
)
def test_weights_are_read_wherever_they_are_kept(tmp_path, make):
    model, tensor = make(tmp_path)
    version = (watch := WeightsWatch(model)).version()
    assert watch.version() is version
    tensor.data[(-1,) * tensor.ndim] += 1
    assert watch.version().digest not in (version.digest, None)


def test_tied_weights_are_read_once_and_named_like_copies(monkeypatch):
    model, read, native = tiny_model(tie_word_embeddings=True), [], NativeBackend.checksums
    untied = copy.deepcopy(model)
    untied.lm_head.weight = nn.Parameter(untied.lm_head.weight.detach().clone())
    expected = WeightsWatch(untied).version().digest
    monkeypatch.setattr(NativeBackend, "checksums", lambda self, tensors: read.extend(tensors) or native(self, tensors))
    assert WeightsWatch(model).version().digest == expected
    assert sum(tensor.nbytes for tensor in read) == sum(one.nbytes for one in [*model.parameters(), *model.buffers()])


class Unknown(torch.Tensor):
    pass


def without_memory():
    (tensor := torch.ones(4)).untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.ones(4, device="meta"),
        lambda: torch.ones(4).to_sparse(),
        lambda: torch.ones(4).as_subclass(Unknown),
        without_memory,
    ],
    ids=["meta", "sparse", "an unknown class", "without memory"],
)
def test_a_weight_that_cannot_be_read_proves_nothing(model, make):
    model.model.norm.register_buffer("extra", make())
    version = (watch := WeightsWatch(model)).version()
    assert version.digest is None
    assert watch.version() is not version


def test_an_offloaded_model_reuses_nothing(tmp_path):
    model = sp.enable(offloaded_model(tmp_path, "model.layers.1"))
    assert [reused(model) for _ in range(2)] == [0, 0]


def test_threads_share_a_reading_but_never_one_that_began_before_they_asked(model, monkeypatch):
    watch, digest, readings = WeightsWatch(model), weights.digest, []
    has_read, may_end, arrivals = threading.Event(), threading.Event(), []

    def slow_digest(*arguments):
        readings.append(digest(*arguments))
        has_read.set()
        assert may_end.wait(60)
        return readings[-1]

    class NotingLock:
        lock = threading.Lock()

        def __enter__(self):
            arrivals.append(None)
            self.lock.acquire()

        def __exit__(self, *error):
            self.lock.release()

    monkeypatch.setattr(weights, "digest", slow_digest)
    watch._lock = NotingLock()
    with ThreadPoolExecutor(5) as pool:
        first = pool.submit(watch.version)
        assert has_read.wait(60)
        model.lm_head.weight.data[0, 0] += 1
        later = [pool.submit(watch.version) for _ in range(4)]
        while len(arrivals) < 5:
            time.sleep(0.001)
        may_end.set()
    (version,) = {future.result() for future in later}
    assert [first.result().digest, version.digest] == readings
    assert readings[0] != readings[1]


def test_the_4_bit_copy_follows_the_version_that_it_is_given():
    engine = Engine(model := tiny_model(**SHAPE))
    first = engine.rounded_copy(version := engine.weights.version())
    model.lm_head.weight.data[5, 5] += 1
    assert engine.rounded_copy(version) is first
    assert engine.rounded_copy() is not first
