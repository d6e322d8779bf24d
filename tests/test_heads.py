"""Drafting with trained heads: the states they get, [SPEC] tokens, the native steps, HOWL, and which targets fit."""

import copy
import pickle
from collections.abc import Sized

import pytest
import torch
from parity import Scripted, assert_freed_at_once, ours, stock
from tiny import TEXT, VOCAB, tiny_inputs, tiny_model, tiny_tokenizer
from trained import dlite, head_config, owl, train, trained_head

import hf_specprefill as sp
from hf_specprefill.decoding.tree_builder import TreeBuilder
from hf_specprefill.decoding.tree_search import plan, plan_fixed
from hf_specprefill.drafters import Needs, Target
from hf_specprefill.drafters.base import States
from hf_specprefill.drafters.heads.candidates import Candidates
from hf_specprefill.drafters.heads.followers import WINDOW, as_text, followers
from hf_specprefill.drafters.heads.native import NativeRunner, make_runner
from hf_specprefill.drafters.heads.runner import Runner
from hf_specprefill.drafters.ranker import DraftRanker
from hf_specprefill.drafters.weights import Weights
from hf_specprefill.kernels.dispatch import choose_backend
from hf_specprefill.training.spec_tokens import SpecTokenReader
from hf_specprefill.tree import SPEC_TOKEN


class Spy(sp.Drafter, sp.Source):
    """Asks for every layer and every spec token, and notes what it gets with the number of tokens by then."""

    spec_token_gain = float("inf")

    def __init__(self, model):
        self.embedding = torch.randn(model.config.hidden_size, generator=torch.Generator().manual_seed(1))
        self.count, self.seen = 0, []

    @property
    def needs(self):
        return Needs(frozenset({0, 1}), self.embedding)

    def start(self, prompt, target):
        return [self]

    def guess(self, context, depth):
        return []

    def read(self, states):
        self.states = states

    def extend(self, tokens):
        self.count += len(tokens)
        self.seen.append((self.count, self.states))


FAMILIES = [("llama", {}), ("gpt2", {}), ("mistral", {"sliding_window": 5}), ("gemma2", {"sliding_window": 4})]


@pytest.mark.parametrize(("family", "settings"), FAMILIES)
def test_states_and_spec_tokens_are_what_stock_computes(family, settings):
    model, inputs = tiny_model(family, **settings), tiny_inputs(6)
    expected = stock(model, **inputs, max_new_tokens=16)
    spy = Spy(model)
    sp.enable(model, sp.HybridDrafter(Scripted(expected, 6), spy))
    assert model.generate(**inputs, max_new_tokens=16, tree_size=12, prefill_chunk_size=4).equal(expected)
    assert sp.last_stats(model).accepted > 3
    assert sp.last_stats(model).slots > sp.last_stats(model).target_passes
    with_spec_tokens = [(count, states) for count, states in spy.seen if states.spec_token]
    assert len(with_spec_tokens) >= len(spy.seen) - 2
    reader, embed = SpecTokenReader(model), model.get_input_embeddings()
    for count, states in with_spec_tokens:
        text = expected[:, : 6 + count - 1]
        embeddings = torch.cat([embed(text), spy.embedding[None, None]], 1)
        hidden = model(inputs_embeds=embeddings, output_hidden_states=True).hidden_states
        for layer in (0, 1):
            torch.testing.assert_close(states.layers[layer], hidden[layer + 1][0, -2], atol=2e-3, rtol=1e-3)
            torch.testing.assert_close(states.spec_token[1][layer], hidden[layer + 1][0, -1], atol=2e-3, rtol=1e-3)
        in_training = reader.states(text[0].tolist(), 3, spy.embedding)[-1, 0]
        torch.testing.assert_close(in_training, hidden[-1][0, -1], atol=2e-3, rtol=1e-3)
    assert not embed._forward_hooks
    assert not model.get_output_embeddings()._forward_pre_hooks


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_spec_tokens_change_no_bit_of_a_real_tokens_logits(dtype):
    model = sp.enable(tiny_model(dtype=dtype), None)
    options = {**tiny_inputs(9, 4), "max_new_tokens": 20, "return_dict_in_generate": True, "output_logits": True}
    plain = ours(model, **options)
    with_spec_tokens = ours(model, **options, assistant_model=owl(spec=True), tree_size=10)
    assert sp.last_stats(model).slots > 40
    assert torch.stack(with_spec_tokens.logits).equal(torch.stack(plain.logits))


def test_no_spec_token_steps_past_a_table_of_positions():
    model, inputs = tiny_model("gpt2", max_position_embeddings=16), tiny_inputs(8)
    expected = stock(model, **inputs, max_new_tokens=9)
    assert sp.enable(model, Spy(model)).generate(**inputs, max_new_tokens=9).equal(expected)
    assert 0 < sp.last_stats(model).slots < 9


def spec_tokens_of(row):
    """The nodes that have a spec token after them."""
    return sorted(
        parent for parent, token in zip(row.tree.parents, row.tree.tokens, strict=True) if token == SPEC_TOKEN
    )


class Halves(sp.Source):
    """A chain whose every node has a chance of about a half."""

    def __init__(self, spec_token_gain):
        self.spec_token_gain = spec_token_gain

    def guess(self, context, depth):
        return [("guess", [1], [0.45])]


@pytest.mark.parametrize(("gain", "order"), [(0.0, []), (1e-4, []), (0.3, [0, 1, 2]), (float("inf"), [0, 1, 2, 3])])
def test_the_planner_weighs_spec_tokens_against_nodes(gain, order):
    row = TreeBuilder([Halves(gain)], DraftRanker(), [5], VOCAB, sp.Stats())
    plan_fixed([row], [20], 8)
    assert (len(row.tree), spec_tokens_of(row)) == (8, order)
    plan([row], [20], [1 + 0.05 * size for size in range(1025)])
    assert bool(spec_tokens_of(row)) == bool(order)
    plan([row], [20], [float(size) for size in range(1025)])
    assert bool(spec_tokens_of(row)) == (gain == float("inf"))


@pytest.mark.parametrize(
    ("kind", "shape"),
    [
        ("owl", {}),
        ("owl", {"tie_lstm_embs": False, "recent_tokens": 0, "width": 21}),
        ("dlite", {}),
        ("dlite", {"followers": False}),
        ("dlite", {"num_hidden_layers": 2, "attention_bias": True, "sequential_head": False, "block_size": 5}),
    ],
)
@pytest.mark.parametrize("kernels", [None, "portable"])
def test_the_native_steps_equal_torch(model, kind, shape, kernels, monkeypatch):
    if kernels:
        monkeypatch.setenv("HF_SPECPREFILL_KERNELS", kernels)
    head = trained_head(kind)
    if shape:
        head = type(head)(type(head.config)(**{**head.config.settings(), **shape}))
    head = copy.deepcopy(head).requires_grad_(False)
    for parameter in head.parameters():
        parameter += 0.05 * torch.randn_like(parameter)
    states, spec_token = torch.randn(3, len(head.target_layers), 48), torch.randn(3, 1, 48) if kind == "owl" else None
    results = []
    for runner_class, weights in [(Runner, Weights(model)), (NativeRunner, Weights(model, choose_backend(model)))]:
        runner = runner_class(head, weights)
        one, other = Candidates(runner.vocabulary), Candidates(runner.vocabulary)
        one.add(range(0, VOCAB, 7), weights)
        other.add(range(0, VOCAB, 11), weights)
        first = runner.first(states, torch.tensor([3, 4, 5]), weights, spec_token)
        second = runner.next(first.memory[[2, 0, 0]], first.states[[2, 0, 0]], torch.tensor([8, 290, 9]), weights)
        results.append((first.query, second.query, second.memory))
    for expected, actual in zip(*results, strict=True):
        assert (actual - expected).norm() < 0.04 * expected.norm()
    # On one and the same query, the two rank the same tokens, apart from those that bf16 cannot tell apart.
    found = [[5, 5, 5, -1], [-1] * 4, [7, 203, -1, -1]] if head.config.has_followers else None
    ranked = (kind.score(runner, second.query, [one, other, other], found) for kind in (NativeRunner, Runner))
    (places, probabilities), (expected_places, expected_probabilities) = ranked
    for row, expected in enumerate(map(dict, map(zip, expected_places, expected_probabilities))):
        assert [expected[place] for place in places[row][:3]] == pytest.approx(probabilities[row][:3], rel=0.08)
        assert probabilities[row][:3] == pytest.approx(expected_probabilities[row][:3], rel=0.08)


def test_the_native_head_checks_every_shape(model):
    weights = Weights(model, choose_backend(model))
    for kind, make in (("owl", weights.backend.module.make_owl), ("dlite", weights.backend.module.make_dlite)):
        parts = NativeRunner(trained_head(kind), weights)._parts
        for first, second in (("output_up", "output_down"), ("output_norm", "state_shares")):
            with pytest.raises(ValueError, match="has the wrong shape"):
                make(**parts | {first: parts[second], second: parts[first]})


def test_native_scoring_checks_its_runs_and_followers(model):
    runner = NativeRunner(trained_head("owl"), Weights(model, choose_backend(model)))
    queries, candidates = torch.zeros(2, 48 + 5), Candidates(runner.vocabulary)
    for rows, found in [(1, [[0] * 4] * 2), (3, [[0] * 4] * 3), (2, [[0] * 4]), (2, [[212] * 4] * 2), (2, None)]:
        with pytest.raises((ValueError, TypeError, IndexError)):
            runner.score(queries, [candidates] * rows, found)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ([7], [-1] * 4),
        ([7, 7], [7, -1, -1, -1]),
        ([1, 2, 3, 4, 5, 6, 4, 5, 8, 5, 9, 1, 2, 3, 4, 5], [9, 8, 6, 6]),
        ([1, 2, *[0] * WINDOW, 1], [-1] * 4),
        ([55_300, 200_000, 55_300], [200_000, -1, -1, -1]),
    ],
)
def test_followers_are_those_of_the_latest_matches(text, expected):
    assert followers(as_text([*text, 3]), len(text)) == expected


@pytest.mark.parametrize("make", [owl, dlite])
def test_a_row_gets_the_same_drafts_in_a_batch(model, make):
    def roots(rows):
        builders = []
        for row in rows:
            (source,) = drafter.start([row, 5], drafter.target)
            builders.append(TreeBuilder([source], DraftRanker(), [row, 5], VOCAB, sp.Stats()))
            builders[-1].conclude([0], row, None, None, States(dict(enumerate(states[row])), weights))
        plan_fixed(builders, [9] * len(rows), 12)
        return [(one.tree.tokens, one.tree.parents) for one in builders]

    (drafter := owl(spec=False) if make is owl else make()).bind(Target.of(model))
    states, weights = torch.randn(3, 2, 48), Weights(model, choose_backend(model))
    together = roots([0, 1, 2])
    assert together == [roots([row])[0] for row in range(3)]
    assert all(len(tokens) > 8 for tokens, _ in together)


def test_a_native_head_that_disagrees_with_torch_is_not_used(model, monkeypatch):
    weights, step = Weights(model, choose_backend(model)), NativeRunner.next
    assert all(type(make_runner(trained_head(kind), weights)) is NativeRunner for kind in ("owl", "dlite"))
    monkeypatch.setattr(NativeRunner, "next", lambda self, memory, *others: step(self, -memory, *others))
    with pytest.warns(UserWarning, match="disagrees with torch"):
        assert type(make_runner(trained_head("owl"), weights)) is Runner


def test_the_vocabulary_holds_the_latest_distinct_tokens_and_does_not_grow(model):
    weights, text = (
        Weights(model),
        torch.randint(VOCAB + 20, (400,), generator=torch.Generator().manual_seed(0)).tolist(),
    )
    vocabulary = Candidates((runner := Runner(trained_head("owl"), weights)).vocabulary)
    for end in range(5, 400, 5):
        vocabulary.add(text[end - 5 : end], weights)
        places = vocabulary.seen.nonzero()[:, 0].tolist()
        tokens = vocabulary.tokens_at(places)
        assert set(tokens) == set([*dict.fromkeys(token for token in text[end - 1 :: -1] if token < VOCAB)][:12])
        rows, bias = runner.head.output.rows(torch.tensor(tokens), weights)
        torch.testing.assert_close(torch.cat([runner.table, vocabulary.table])[places], rows)
        torch.testing.assert_close(vocabulary.bias[places], bias)
        assert (vocabulary.bias[200:] > -1e3).sum() == sum(place >= 200 for place in places)


@pytest.mark.parametrize(
    ("prompt", "chain"), [([*range(1, 20), *range(1, 7)], [7, 8, 9, 10, 11, 12]), ([1, 2, 1], None)]
)
def test_howl_takes_a_long_match_as_a_chain_and_else_owls_tree(model, prompt, chain):
    drafter = sp.HowlDrafter(owl(spec=True))
    row = TreeBuilder(
        drafter.start(prompt[:-1], Target.of(model)), DraftRanker(), prompt[:-1], VOCAB, stats := sp.Stats()
    )
    row.conclude([0], prompt[-1], None, None, States({1: torch.randn(48)}, Weights(model)))
    plan_fixed([row], [20], 16)
    assert list(stats.by_drafter) == ["suffix" if chain else "owl"]
    assert row.tree.tokens[1:] == chain if chain else len(row.tree) == 2 * len(spec_tokens_of(row)) == 16


@pytest.mark.parametrize("make", [owl, dlite])
def test_a_head_merges_with_the_default_and_runs_without_kernels(model, make):
    options = {**tiny_inputs(7), "max_new_tokens": 40}
    sp.enable(model, sp.load_drafter(model, drafter := make()), kernels=False)
    assert model.generate(**options, tree_size=16).equal(stock(model, **options))
    assert sp.last_stats(model).by_drafter[drafter.drafter_type].accepted > 0


@pytest.mark.parametrize(
    ("other", "reason"),
    [
        ({"hidden_size": 64}, "hidden sizes are 48 and 64"),
        ({"num_hidden_layers": 3}, "layers are 2 and 3"),
        ({"model_type": "mistral"}, "llama and mistral"),
        ({"vocab_size": 280}, "300 and 280"),
        ({"seed": 1}, "unrelated weights"),
    ],
)
def test_another_target_is_refused_in_one_line_that_names_both(other, reason, tmp_path):
    model, wrong = tiny_model(), tiny_model(**other)
    model.config.name_or_path, wrong.config.name_or_path = "team/first", "team/second"
    train(model, "dlite", tmp_path / "head", count=3, max_steps=1)
    with pytest.raises(ValueError, match=f"^[^\n]*team/first[^\n]*team/second[^\n]*{reason}$"):
        sp.load_drafter(wrong, tmp_path / "head")


def test_another_tokenizer_is_refused(model):
    with pytest.raises(ValueError, match="tokenizers differ"):
        sp.load_drafter(model, owl(), tokenizer=tiny_tokenizer(TEXT[::-1]))


@pytest.mark.parametrize("make", [owl, dlite])
def test_a_fine_tune_with_added_tokens_is_served(model, make):
    model.resize_token_embeddings(VOCAB + 8, mean_resizing=False)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.005 * torch.randn_like(parameter)
        model.lm_head.weight[VOCAB:] = 1.05 * model.lm_head.weight[trained_head("owl").output.common[:8]]
    options = {"input_ids": torch.tensor([[5, VOCAB + 1, 9]]), "max_new_tokens": 60}
    output = sp.enable(model, make()).generate(**options, tree_size=16)
    assert output.equal(stock(model, **options))
    assert output[0, 3:].max() >= VOCAB
    assert sp.last_stats(model).accepted > 0


def test_a_used_head_keeps_no_model_alive_and_can_be_copied():
    model, drafter, options = tiny_model(), owl(spec=True), {**tiny_inputs(5), "max_new_tokens": 12, "tree_size": 8}
    expected = sp.enable(model, drafter).generate(**options)
    for clone in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert clone.generate(**options).equal(expected)
        assert sp.last_stats(clone).slots > 0
    holder = [model]
    del model
    assert_freed_at_once(holder)


@pytest.mark.parametrize(
    "make",
    [
        lambda: head_config("owl", width=0),
        lambda: head_config("owl", widht=8),
        lambda: head_config("dlite", num_key_value_heads=3),
        lambda: head_config("dlite", target_layer_ids=[]),
        lambda: owl(spec="always"),
        lambda: sp.OwlDrafter(trained_head("dlite")),
        lambda: sp.HowlDrafter(dlite()),
        lambda: sp.HowlDrafter(owl(), threshold=-1),
        lambda: sp.Recipe(epochs=float("nan")),
    ],
)
def test_bad_options_are_refused_when_given(make):
    with pytest.raises(ValueError, match=r"must|no option|takes|get a"):
        make()


@pytest.mark.parametrize("make", [owl, dlite])
def test_a_rows_memory_does_not_grow_with_its_context(model, make):
    sizes, drafter = [], sp.load_drafter(model, make()).drafters[-1]
    bounded = ("_free",)  # by the vocabulary's places
    for length in (WINDOW, 7000):
        (source,) = drafter.start([token % VOCAB for token in range(length)], drafter.target)
        for token in range(length // 10):
            source.read(States({0: torch.ones(48), 1: torch.ones(48)}, Weights(model)))
            source.extend([token % VOCAB])
            source.prepare(3)
        held = {**vars(source), **vars(source.candidates)}
        sizes.append(
            {name: len(value) for name, value in held.items() if isinstance(value, Sized) and name not in bounded}
        )
    assert sizes[0] == sizes[1] != {}
