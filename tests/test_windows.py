"""Sliding layers keep only their windows of a long text, and no answer changes for it."""

import copy
import random

import pytest
import torch
from parity import Scripted, stock
from test_prefix_reuse import ask, kept, reused, text
from tiny import tiny_model

import hf_specprefill as sp
from hf_specprefill.compat.versions import CACHE
from hf_specprefill.engine.cache import windows
from hf_specprefill.engine.cache.windows import BLOCK, CAN_RELEASE, release

pytestmark = pytest.mark.skipif(not CAN_RELEASE, reason="only Linux takes the pages back")


@pytest.fixture(autouse=True)
def short_texts_count_as_long(monkeypatch):
    monkeypatch.setattr(windows, "SHORT_TEXT", 600)
    monkeypatch.setattr(windows, "_QUESTION", 200)


def sliding(**options):
    """Its second layer attends to everything."""
    kinds = ["sliding_attention", "full_attention"]
    return tiny_model("gemma2", sliding_window=40, layer_types=kinds, max_position_embeddings=4096, **options)


def test_released_tokens_are_zeros_and_their_neighbours_stay():
    for start, stop in ((0, 900), (3, 5), (101, 777)):
        expected = (buffer := torch.rand(3, 900, 25) + 1).clone()
        release(buffer, start, stop)
        expected[:, start:stop] = 0
        assert buffer.equal(expected)


def test_a_long_text_drops_its_old_keys_and_its_likely_successors_reuse_it():
    model = sp.enable(sliding())
    answer, _ = ask(model, text(1500))
    (entry,) = kept(model)._entries
    assert entry.kept.windows.dropped == {0, 1, 2, 3}
    assert not entry.kept.layers[0].buffers.keys[:, : 4 * BLOCK].any() and entry.kept.layers[1].buffers.keys.any()
    assert reused(model, [*answer, 5]) == len(answer) - 2
    assert reused(model, text(1350) + text(9, 1)) == 1349
    # The first prompt that leaves the text earlier reads it again, and the later ones do not.
    assert [reused(model, text(300) + text(1200, seed)) for seed in (2, 3)] == [0, 299]


def test_a_cache_that_is_handed_back_has_all_its_keys():
    model, options = sp.enable(sliding()), {"max_new_tokens": 2, "return_dict_in_generate": True}
    ask(model, text(1500))
    caches = (run(input_ids=torch.tensor([text(1500)]), **options)[CACHE] for run in (model.generate,) * 2)
    expected = stock(model, input_ids=torch.tensor([text(1500)]), **options)[CACHE]
    for cache, n_reused in zip(caches, (0, 1499), strict=True):
        assert sp.last_stats(model).reused_tokens == n_reused
        torch.testing.assert_close(cache.layers[0].keys, expected.layers[0].keys, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("options", [{}, {"prefix_dir": True}, {"kv_format": "q8_0"}], ids=str)
def test_any_series_of_prompts_gets_the_tokens_of_a_model_that_drops_nothing(options, tmp_path, monkeypatch):
    draw, texts, n_reused, n_dropped = random.Random(0), [text(1400)], 0, 0
    options = options | ({"prefix_dir": tmp_path} if "prefix_dir" in options else {})
    plain = sp.enable(original := sliding(), None, prefix_cache=0, kv_format=options.get("kv_format"))
    model = sp.enable(copy.deepcopy(original), **options)
    for seed in range(25):
        earlier = draw.choice(texts)
        length = draw.choice([len(earlier), draw.randrange(len(earlier)), len(earlier) - draw.randrange(300)])
        prompt = torch.tensor([earlier[:length][:1800] + text(draw.choice([1, 30, 700]), seed)])
        with monkeypatch.context() as patch:
            patch.setattr(windows, "SHORT_TEXT", 10**6)
            expected = plain.generate(prompt, max_new_tokens=draw.choice([3, 3, 3, 300]))
        if "prefix_dir" in options and seed % 2:
            sp.clear_cache(model)
        drafter, n_new = Scripted(expected, prompt.shape[1]), expected.shape[1] - prompt.shape[1]
        assert model.generate(prompt, max_new_tokens=n_new, assistant_model=drafter, tree_size=8).equal(expected)
        texts.append(expected[0].tolist())
        n_reused += sp.last_stats(model).reused_tokens
        n_dropped += len(kept(model)._entries[-1].kept.windows.dropped)
    assert n_reused > 8000 and n_dropped > 25
