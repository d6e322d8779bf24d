"""The same tokens as stock generation, whatever is drafted, and stops in the same place."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from parity import Recorder, Scripted, assert_drafts_like_stock, ours, stock
from tiny import TEXT, tiny_inputs, tiny_model
from trained import head_that_knows
from transformers import StoppingCriteria

import hf_specprefill as sp

QUALITIES = st.sampled_from([1, 0.8, 0])


@given(st.integers(0, 1000), st.integers(1, 30), QUALITIES, st.integers(4, 40), st.booleans(), st.booleans())
def test_one_row(seed, length, right, tree_size, sampled, kernels):
    model, inputs = tiny_model(seed=seed), tiny_inputs(length, seed=seed)
    assert_drafts_like_stock(
        model, inputs, right=right, tree_size=tree_size, seed=seed, kernels=kernels, do_sample=sampled
    )


@given(
    st.integers(0, 1000), st.lists(st.integers(2, 20), min_size=2, max_size=5), QUALITIES, st.booleans(), st.booleans()
)
def test_batches_whose_rows_end_at_different_times(seed, lengths, right, sampled, in_lockstep):
    model, inputs = tiny_model(seed=seed), tiny_inputs(*lengths, seed=seed)
    free = stock(model, seed, **inputs, max_new_tokens=20, do_sample=sampled)[:, max(lengths) :]
    ends = [token for token in {int(free[0, 6]), int(free[1, 12])} if token not in free[:, :6]] or [0]
    # A processor that we do not know holds the rows together.
    processors = [lambda ids, scores: scores] if in_lockstep else []
    assert_drafts_like_stock(
        model, inputs, right=right, seed=seed, do_sample=sampled, eos_token_id=ends, logits_processor=processors
    )


def test_rows_of_a_batch_advance_at_their_own_pace(model):
    inputs = tiny_inputs(5, 6, 7, 8)
    assert_drafts_like_stock(model, inputs, max_new_tokens=40)
    apart = sp.last_stats(model).target_passes
    assert_drafts_like_stock(model, inputs, max_new_tokens=40, logits_processor=[lambda ids, scores: scores])
    assert apart < 0.75 * sp.last_stats(model).target_passes


def test_several_sequences_for_each_prompt(model):
    output = assert_drafts_like_stock(model, tiny_inputs(5, 9), do_sample=True, num_return_sequences=3)
    assert len({tuple(row) for row in output.tolist()}) == 6


def ngram_drafter(model, tokenizer, answer):
    return sp.NgramDrafter.build([TEXT, tokenizer.decode(answer)], tokenizer)


DRAFTERS = {
    "suffix": lambda *_: sp.SuffixDrafter(),
    "recycling": lambda *_: sp.RecyclingDrafter(),
    "ngram": ngram_drafter,
    "model": lambda model, *_: sp.ModelDrafter(model),
    "hybrid": lambda *_: sp.HybridDrafter(sp.SuffixDrafter(), sp.RecyclingDrafter(), sp.SuffixDrafter(memory=0)),
    "owl": lambda *given: sp.OwlDrafter(head_that_knows("owl", given[2]), spec=False),
    "owl with [SPEC]": lambda *given: sp.OwlDrafter(head_that_knows("owl", given[2]), spec=True),
    "howl": lambda *given: sp.HowlDrafter(sp.OwlDrafter(head_that_knows("owl", given[2]))),
    "dlite": lambda *given: sp.DLiteDrafter(head_that_knows("dlite", given[2])),
    "default and dlite": lambda *given: sp.load_drafter(given[0], DRAFTERS["dlite"](*given)),
    "default": lambda model, *_: sp.load_drafter(model),
}


@pytest.mark.parametrize("name", DRAFTERS)
@pytest.mark.parametrize("sampled", [False, True])
@pytest.mark.parametrize("tree_size", [None, 8])
@pytest.mark.parametrize("lengths", [(7,), (7, 3)])
def test_every_drafter(model, tokenizer, name, sampled, tree_size, lengths):
    options = {**tiny_inputs(*lengths), "max_new_tokens": 30, "do_sample": sampled, "top_k": 2 if sampled else None}
    expected = stock(model, **options)
    drafter = DRAFTERS[name](model, tokenizer, expected[0])
    sp.enable(model, None)
    drafted = accepted = 0
    for _ in range(2):
        assert ours(model, **options, assistant_model=drafter, tree_size=tree_size).equal(expected)
        stats = sp.last_stats(model)
        drafted, accepted = drafted + stats.drafted, accepted + stats.accepted
    assert drafted > 0
    assert accepted > 0


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("sampled", [False, True])
def test_on_the_native_kernels_drafting_changes_no_16_bit_token(dtype, sampled):
    model = sp.enable(tiny_model(dtype=dtype), None)
    options = {**tiny_inputs(9, 4), "max_new_tokens": 60, "do_sample": sampled}
    plain = ours(model, **options)
    assert ours(model, **options, assistant_model=Scripted(plain, 9), tree_size=14).equal(plain)
    assert sp.last_stats(model).accepted > 40


class StopAt(StoppingCriteria):
    def __init__(self, *lengths):
        self.lengths, self.seen = torch.tensor(lengths), []

    def __call__(self, input_ids, scores):
        self.seen.append(input_ids.shape[1])
        return input_ids.shape[1] >= self.lengths


@pytest.mark.parametrize("kind", ["eos", "stop_strings", "criterion", "max_new_tokens", "max_length"])
def test_a_stop_inside_an_accepted_run(model, tokenizer, kind):
    inputs = tiny_inputs(6)
    free = stock(model, **inputs, max_new_tokens=40)
    new = free[0, 6:].tolist()
    text = [tokenizer.decode([token]) for token in new]
    end = next(i for i in range(4, 30) if text[i].isascii() and text[i].isalnum() and text[i] not in "".join(text[:i]))
    criterion = StopAt(6 + end + 1)
    options = {
        "eos": {"eos_token_id": new[end]},
        "stop_strings": {"stop_strings": [text[end]], "tokenizer": tokenizer},
        "criterion": {"stopping_criteria": [criterion]},
        "max_new_tokens": {"max_new_tokens": end + 1},
        "max_length": {"max_new_tokens": None, "max_length": 6 + end + 1},
    }[kind]
    streamer = Recorder()
    sp.enable(model, Scripted(free, 6, right=1))
    output = model.generate(**inputs, **{"max_new_tokens": 40, **options}, tree_size=36, streamer=streamer)
    assert output[0, 6:].tolist() == new[: end + 1]
    assert streamer.puts == [inputs["input_ids"].tolist(), *([token] for token in new[: end + 1])]
    assert streamer.ends == 1
    assert criterion.seen == (list(range(7, 6 + end + 2)) if kind == "criterion" else [])
    stats = sp.last_stats(model)
    assert (stats.target_passes, stats.new_tokens, stats.accepted) == (2, end + 1, end - 1)


@pytest.mark.parametrize("eos", [None, 0])
@pytest.mark.parametrize("sampled", [False, True])
def test_rows_stopped_by_a_custom_criterion(model, eos, sampled):
    options = {"stopping_criteria": [StopAt(12, 20)], "eos_token_id": eos, "do_sample": sampled}
    assert assert_drafts_like_stock(model, tiny_inputs(8, 5), **options).shape[1] == 20


def test_a_batch_streams_one_column_at_a_time(model):
    streamer = Recorder()
    output = assert_drafts_like_stock(model, tiny_inputs(8, 5), streamer=streamer)
    assert streamer.puts == [output[:, :8].tolist(), *output[:, 8:].T.tolist()] * 2  # stock's, then ours


def test_one_token_in_and_one_token_out(model):
    assert_drafts_like_stock(model, tiny_inputs(1), eos_token_id=None)
    assert model.generate(**tiny_inputs(1), max_new_tokens=1).equal(stock(model, **tiny_inputs(1), max_new_tokens=1))
    assert sp.last_stats(model).target_passes == 1


@pytest.mark.parametrize("seed", range(4))
def test_the_cache_grows_while_another_row_is_walking_its_tree(monkeypatch, seed):
    monkeypatch.setattr("hf_specprefill.integration.stock_batch._RESERVED", 0)
    monkeypatch.setattr("hf_specprefill.engine.cache.state._GROWTH", 1)
    options = {"max_new_tokens": 60, "return_dict_in_generate": True, "output_logits": True}
    assert_drafts_like_stock(tiny_model(seed=seed), tiny_inputs(3, 3, 3), tree_size=30, **options)


@pytest.mark.download
@pytest.mark.parametrize("sampled", [False, True])
@pytest.mark.slow
def test_a_real_model(small_model, sampled):
    model, tokenizer = small_model
    chat = [{"role": "user", "content": "Write a Python function that reverses a string."}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    options = {**inputs, "max_new_tokens": 48, "do_sample": sampled}
    expected = stock(model, **options)
    drafter = sp.load_drafter(model)
    assert ours(model, **options, assistant_model=drafter).equal(expected)
    assert sp.last_stats(model).by_drafter["ngram"].accepted > 0
    sp.disable(model)
