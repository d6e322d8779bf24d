"""What each drafter guesses, remembers and forgets."""

import copy
import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from parity import ours, stock
from tiny import TEXT, VOCAB, tiny_inputs, tiny_model, tiny_tokenizer

import hf_specprefill as sp
from hf_specprefill.drafters import Target, Verified, native, suffix
from hf_specprefill.drafters.ngram_table import NgramCounter
from hf_specprefill.drafters.ranker import MAX_KINDS, DraftRanker
from hf_specprefill.drafters.suffix import SuffixIndex

TEXTS = st.lists(st.integers(0, 4), min_size=1, max_size=120)
OPTIONS = {**tiny_inputs(8), "max_new_tokens": 30, "tree_size": 8}


def best(source, *context):
    guesses = source.guess(context, 0)
    return guesses[0][1][0] if guesses else None


def test_suffix_prefers_the_longest_match():
    (source,) = sp.SuffixDrafter().start([1, 2, 3, 4, 9, 3, 5, 8, 3, 5], None)
    assert (best(source, 2, 3), best(source, 7, 3), best(source, 7)) == (4, 5, None)
    source.extend([7, 6])
    assert best(source, 7) == 6


@pytest.mark.parametrize("vocabulary", [1, 10**6])
def test_suffix_indexing_is_linear(monkeypatch, vocabulary):
    hashed = []
    monkeypatch.setattr(suffix, "hash", lambda tokens: hashed.append(len(tokens)) or hash(tokens), raising=False)
    generator, index = random.Random(0), SuffixIndex()
    index.add([generator.randrange(vocabulary) for _ in range(5000)])
    assert 5000 < sum(hashed) <= 5000 * sum(suffix._LENGTHS)
    assert len(index._followers) <= min(5000, vocabulary) * len(suffix._LENGTHS)


@given(TEXTS, TEXTS)
def test_removing_text_from_an_index_undoes_adding_it(kept, removed):
    index = SuffixIndex()
    index.add(kept + removed)
    index.remove(kept + removed, len(kept))
    index.remove(kept)
    assert not index._followers


def test_suffix_memory_is_bounded_and_drops_the_oldest():
    drafter = sp.SuffixDrafter(memory=100)
    for first in range(0, 1000, 20):
        (source,) = drafter.start([5000 + first], None)
        source.extend(range(first, first + 20))
        source.close()
    (source,) = drafter.start([7000], None)
    assert (best(source, 985), best(source, 5)) == (986, None)
    assert len(drafter._earlier._followers) < 100 * len(suffix._LENGTHS)


def test_recycling_learns_from_rejected_nodes():
    (source,) = sp.RecyclingDrafter().start([1], None)
    source.observe(Verified([(1,), (1, 2)], [[3, 2], [8, 9]], [[0.7, 0.3], [0.9, 0.1]], last=0))
    assert (best(source, 6, 2), best(source, 6, 1), best(source, 6)) == (8, 3, None)


def passes(model, **options):
    model.generate(**OPTIONS, **options)
    return sp.last_stats(model).target_passes


@pytest.mark.parametrize("kind", [sp.SuffixDrafter, sp.RecyclingDrafter])
def test_memory_helps_until_it_is_reset(model, kind):
    sp.enable(model, drafter := kind())
    first = passes(model)
    assert passes(model) < first / 2
    drafter.reset()
    assert passes(model) == first


def test_with_no_memory_nothing_of_a_request_is_kept(model):
    sp.enable(model, drafter := sp.load_drafter(model, memory=0))
    first = passes(model)
    assert passes(model) > first - 3  # only the calibration has changed
    assert all(array.size == 0 for array in drafter.state()[1].values())
    assert not drafter.drafters[0]._finished


@given(TEXTS, TEXTS)
def test_compiled_loops_equal_their_python_twins(text, other):
    assert native.compiled is not None
    index, counter = SuffixIndex(), NgramCounter()
    index.add(text)
    counter.add(text * 3 + other)
    table = counter.table(10**6)

    def run():
        ranker, seen = DraftRanker(), []
        for end in range(1, len(other)):
            context = tuple(other[:end])
            evidence = [("suffix", index.guess(context)), ("ngram", table.guess(context)), ("new", [(1, [2], [0.5])])]
            ranked = ranker.rank(evidence)
            ranker.learn(evidence, ranked, other[end])
            seen.append((evidence, {token: probability for probability, token in ranked}))
        return seen

    compiled = run()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(native, "compiled", None)
        assert [(evidence, pytest.approx(ranked)) for evidence, ranked in run()] == compiled


@pytest.mark.parametrize("truth", [0.1, 0.5, 0.9])
def test_the_ranker_calibrates_an_overconfident_source(truth):
    ranker, generator, estimates = DraftRanker(), random.Random(0), []
    evidence = [("custom", [("guess", [1], [1.0])])]
    for _ in range(1500):
        ranked = ranker.rank(evidence)
        estimates.append(ranked[0][0])
        ranker.learn(evidence, ranked, int(generator.random() < truth))
    assert sum(estimates[500:]) / 1000 == pytest.approx(truth, abs=0.05)


def test_agreement_raises_a_token():
    ranker = DraftRanker()
    ranked = ranker.rank([("suffix", [(21, [1, 2], [0.5, 0.5])]), ("ngram", [(33, [2, 3], [0.5, 0.5])])])
    assert ranked[0][1] == 2
    assert sum(probability for probability, _ in ranked) < 1


def test_the_ranker_is_bounded_and_refuses_nonsense():
    ranker = DraftRanker()
    for kind in range(2 * MAX_KINDS):
        ranker.rank([("custom", [(kind, [1], [0.5])])])
    assert len(ranker.state()["sources"]["custom"]) <= MAX_KINDS + 1
    with pytest.raises(ValueError, match="probability"):
        ranker.rank([("custom", [(0, [1], [float("nan")])])])


def test_a_model_that_agrees_gets_its_drafts_accepted(monkeypatch):
    monkeypatch.setattr("hf_specprefill.drafters.model._UNCACHED_TOKENS", 1)  # which would draft nothing right
    model = tiny_model()
    model.lm_head.weight.data *= 20  # a sure model drafts deep
    sp.enable(model, sp.ModelDrafter(copy.deepcopy(model)))
    assert passes(model) <= 9
    assert set(sp.last_stats(model).by_drafter) == {"model"}


@pytest.mark.parametrize("family", ["gpt2", "bloom"], ids=["short window", "unverified family"])
def test_a_draft_model_that_cannot_read_the_whole_prompt(model, family):
    options = {**tiny_inputs(100), "max_new_tokens": 40}
    sp.enable(model, sp.ModelDrafter(tiny_model(family, max_position_embeddings=16)))
    before = torch.manual_seed(0).get_state()
    assert ours(model, **options, tree_size=5).equal(stock(model, **options))
    assert sp.last_stats(model).drafted > 100
    assert torch.get_rng_state().equal(before)


def test_a_draft_model_with_another_vocabulary_needs_tokenizers(model, tokenizer):
    small = tiny_model(vocab_size=VOCAB - 30)
    with pytest.raises(ValueError, match="needs the tokenizer"):
        sp.enable(model, sp.ModelDrafter(small))
    drafter = sp.ModelDrafter(small, tokenizer=tiny_tokenizer(TEXT[::-1], VOCAB - 30))
    sp.enable(model, sp.load_drafter(model, drafter, tokenizer=tokenizer))
    assert ours(model, **OPTIONS).equal(stock(model, **tiny_inputs(8), max_new_tokens=30))
    assert sp.last_stats(model).by_drafter["model"].drafted > 0


@pytest.mark.download
def test_a_real_draft_model_with_another_tokenizer(small_model):
    from transformers import AutoModelForCausalLM

    model, tokenizer = small_model
    drafter = sp.ModelDrafter(AutoModelForCausalLM.from_pretrained("openai-community/gpt2"))
    options = {**tokenizer("Café 日本: Monday, Tuesday, Wednesday,", return_tensors="pt"), "max_new_tokens": 10}
    assert sp.enable(model, drafter).generate(**options, tree_size=5).equal(stock(model, **options))
    assert sp.last_stats(model).accepted >= 4
    sp.disable(model)


def test_a_stored_tokenizer_gives_the_default_its_ngrams(model, model_folder):
    kinds = [sp.SuffixDrafter, sp.RecyclingDrafter, sp.NgramDrafter]
    assert [type(part) for part in sp.load_drafter(model).drafters] == kinds[:2]
    model.config.name_or_path = model_folder
    drafter = sp.load_drafter(model)
    assert [type(part) for part in drafter.drafters] == kinds
    target = Target(model.config)
    (source,) = drafter.drafters[2].start([], target)
    *context, last = target.tokenizer.encode("The answer is")
    assert best(source, *context) == last
