"""Keys and values in 8 bits, as a caller meets them."""

import copy

import pytest
import torch
from parity import Scripted
from tiny import TEXT, tiny_inputs, tiny_model

import hf_specprefill as sp
from hf_specprefill.compat.versions import CACHE
from hf_specprefill.engine.cache.state import SequenceState
from hf_specprefill.engine.engine import Engine
from hf_specprefill.kernels.reference import is_close

WITH_LOGITS = {"max_new_tokens": 6, "return_dict_in_generate": True, "output_logits": True}
LONG_PROMPT = tiny_inputs(1100)["input_ids"]


def long_model(dtype=torch.float32):
    return tiny_model("qwen3", dtype=dtype, head_dim=32, max_position_embeddings=2048)


def logits_of(model, prompt, **options):
    return torch.stack(model.generate(prompt, **WITH_LOGITS, **options).logits)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_8_bits_take_about_half_the_memory(dtype):
    model, sizes = long_model(dtype), []
    for kv_format in (None, "q8_0"):
        Engine(model, kv_format=kv_format).extend(state := SequenceState(), [1, 2, 3])
        sizes.append(sum(tensor.nbytes for layer in state.fork(3).layers.values() for tensor in layer.tensors))
    assert sizes[1] == sizes[0] * 34 / 64


@pytest.mark.filterwarnings("ignore:.*because a hook")
@pytest.mark.parametrize("is_watched", [False, True])
def test_8_bits_change_the_logits_a_little_and_say_so(is_watched):
    model, prompt = long_model(), LONG_PROMPT[:, :50]
    if is_watched:  # so that the model's own code runs
        model.model.layers[0].register_forward_hook(lambda *_: None)
    exact = sp.enable(model).generate(prompt, **WITH_LOGITS)
    assert "Lossy" not in str(sp.last_stats(model))
    lossy = sp.enable(model, kv_format="q8_0").generate(prompt, **WITH_LOGITS)
    assert "Lossy:    keys and values in q8_0" in str(sp.last_stats(model))
    assert is_close(lossy.logits[0], exact.logits[0], 0.05)
    assert not is_close(lossy.logits[0], exact.logits[0], 1e-4)
    ours, theirs = (output[CACHE].layers[1].values[:, :, :50] for output in (lossy, exact))
    assert ours.dtype == theirs.dtype
    assert is_close(ours, theirs, 0.05)


def test_8_bits_go_on_from_a_cache_of_transformers():
    model, prompt = long_model(), LONG_PROMPT[:, :50]
    with torch.no_grad():
        cache = model(prompt[:, :40]).past_key_values
    expected = logits_of(sp.enable(model), prompt, **{CACHE: copy.deepcopy(cache)})[0]
    actual = logits_of(sp.enable(model, kv_format="q8_0"), prompt, **{CACHE: cache})[0]
    assert is_close(actual, expected, 0.05)
    assert not is_close(actual, expected, 1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_drafts_chunks_and_reuse_change_no_bit_of_a_lossy_answer(dtype):
    model = sp.enable(long_model(dtype), None, kv_format="q8_0")
    plain = model.generate(LONG_PROMPT, **WITH_LOGITS)
    expected = torch.stack(plain.logits)
    sp.clear_cache(model)
    model.generate(LONG_PROMPT[:, :800], max_new_tokens=1, prefill_chunk_size=700)
    assert logits_of(model, LONG_PROMPT, assistant_model=Scripted(plain.sequences, 1100), tree_size=9).equal(expected)
    stats = sp.last_stats(model)
    assert stats.accepted > 0
    assert stats.reused_tokens == 799
    assert not logits_of(sp.enable(model, None), LONG_PROMPT).equal(expected)


def test_the_option_follows_a_copy_and_ends_with_the_next_enable():
    model = sp.enable(long_model(), kv_format="q8_0")
    copied = copy.deepcopy(model)
    for one, kv_format in ((sp.enable(model), None), (copied, "q8_0")):
        one.generate(LONG_PROMPT[:, :5], max_new_tokens=1)
        assert sp.last_stats(one).kv_format == kv_format


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kv_format": "q4_0"}, "kv_format must be"),
        ({"kv_format": "q8_0", "kernels": False}, "needs the native CPU kernels"),
    ],
)
def test_what_cannot_be_done_is_refused(model, options, message):
    with pytest.raises(ValueError, match=message):
        sp.enable(model, **options)


def test_a_command_takes_the_option(run, model_folder):
    captured = run("generate", model_folder, TEXT, "--max-new-tokens", 3, "--kv-format", "q8_0")
    assert "keys and values in q8_0" in captured.err
