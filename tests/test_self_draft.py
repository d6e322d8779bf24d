"""Self-drafting: the same tokens as without it, from a copy that really ran and was mostly right."""

import copy
import gc
import itertools
import math
import random
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from parity import Recorder, Scripted, assert_freed_at_once, ours, stock
from test_recent_families import FAMILIES, ON_A_VIEW, VARIANTS, family, recent
from tiny import tiny_inputs, tiny_model
from trained import head_that_knows
from transformers import LogitsProcessor

import hf_specprefill as sp
from hf_specprefill.decoding import self_drafts
from hf_specprefill.drafters.costs import CostCurve
from hf_specprefill.drafters.self_draft import Calibration
from hf_specprefill.engine.runners import draft_copy
from hf_specprefill.engine.runners.draft_copy import Q4DraftRunner
from hf_specprefill.integration.install import attachment_of

pytestmark = pytest.mark.filterwarnings("error:hf_specprefill")

CLASSIC = ["llama", "mistral", "qwen2", "qwen3", "gemma", "granite", "mixtral", "qwen3_moe", "granitemoe"]
NATIVE = {name: (name, {}) for name in [*CLASSIC, *FAMILIES] if name not in ON_A_VIEW} | VARIANTS


def roundable(**options):
    return tiny_model(hidden_size=64, intermediate_size=96, head_dim=16, **{"initializer_range": 0.1, **options})


def copy_of(model):
    return attachment_of(model).engine.get(model).rounded_copy()


def share_drafted_by_the_copy(model):
    proposers = [name for row in sp.last_stats(model).proposers for name in row]
    return proposers.count("self") / len(proposers)


@pytest.fixture
def passes(monkeypatch):
    """The sizes of the trees in each pass of a copy."""
    seen, logits = [], Q4DraftRunner.logits

    def record(self, batch):
        seen.append([segment.count for segment in batch.segments])
        return logits(self, batch)

    monkeypatch.setattr(Q4DraftRunner, "logits", record)
    return seen


@pytest.fixture
def exact_copy(monkeypatch):
    """The copy keeps the model's own matrices, so any draft that is rejected shows a fault around it."""
    monkeypatch.setattr(draft_copy, "roundable_parts", lambda decoder: [])
    monkeypatch.setattr(Calibration, "rank", lambda self, tokens, gaps: [(0.999, tokens[0])])


def assert_every_draft_of_the_copy_was_right(model):
    counts = sp.last_stats(model).by_drafter["self"]
    assert counts.accepted == counts.drafted
    assert share_drafted_by_the_copy(model) > 0.7


@recent
@pytest.mark.usefixtures("models_stay_as_they_were")
@pytest.mark.parametrize("name", NATIVE)
def test_every_family_with_native_layers(name, request):
    model, options = family(NATIVE[name][0], **NATIVE[name][1]), {**tiny_inputs(11, 4), "max_new_tokens": 20}
    expected = stock(model, **options)
    assert ours(sp.enable(model, None, self_draft=True), **options).equal(expected)
    assert sp.last_stats(model).by_drafter["self"].accepted > 8
    assert sum(panels.nbytes for panels in copy_of(model)._panels.values()) > 0

    request.getfixturevalue("exact_copy")  # with trees for the copy, whose accepted paths are scattered
    assert ours(sp.enable(model, Scripted(expected, 11), self_draft=True), **options).equal(expected)
    assert_every_draft_of_the_copy_was_right(model)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("sampled", [False, True])
@pytest.mark.parametrize("tree_size", [None, 8])
def test_no_16_bit_token_changes(dtype, sampled, tree_size):
    model, options = roundable(dtype=dtype), {**tiny_inputs(9), "max_new_tokens": 60, "do_sample": sampled}
    plain, after = ours(sp.enable(model, None), **options), torch.get_rng_state()
    assert ours(sp.enable(model, self_draft=True), **options, tree_size=tree_size).equal(plain)
    assert torch.get_rng_state().equal(after)
    assert share_drafted_by_the_copy(model) > 0.5


@pytest.mark.usefixtures("exact_copy")
@pytest.mark.parametrize("lengths", [(7,), (7, 3, 5)])
@pytest.mark.parametrize(
    "more",
    [
        {"do_sample": True, "top_k": 0},
        {"do_sample": True, "temperature": 0.7, "top_p": 0.9},
        {"do_sample": True, "return_dict_in_generate": True, "output_scores": True},  # rows move in step
        {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2},
    ],
    ids=["sampled", "top-p", "in step", "penalties"],
)
def test_the_copy_foresees_the_draw_and_the_processors(lengths, more):
    model, options = roundable(), {**tiny_inputs(*lengths), "max_new_tokens": 40, **more}
    expected, after = stock(model, 5, **options), torch.get_rng_state()
    actual = ours(sp.enable(model, None, self_draft=True), 5, **options)
    assert getattr(actual, "sequences", actual).equal(getattr(expected, "sequences", expected))
    assert torch.get_rng_state().equal(after)
    assert_every_draft_of_the_copy_was_right(model)


def test_a_users_processor_and_streamer_see_only_real_tokens():
    class Noting(LogitsProcessor):
        def __init__(self):
            self.texts = []

        def __call__(self, input_ids, scores):
            self.texts.append(input_ids.tolist())
            return scores

    model, seen = sp.enable(roundable(), self_draft=True), []
    for generate in (stock, ours):
        noting, streamer = Noting(), Recorder()
        generate(
            model, **tiny_inputs(6), max_new_tokens=30, do_sample=True, logits_processor=[noting], streamer=streamer
        )
        seen.append((noting.texts, streamer.puts))
    assert seen[0] == seen[1]
    assert share_drafted_by_the_copy(model) > 0.5


@pytest.mark.usefixtures("exact_copy")
def test_the_other_drafters_save_passes_of_the_copy(passes):
    model, options = roundable(), {**tiny_inputs(6), "max_new_tokens": 60}
    expected = ours(sp.enable(model, None, self_draft=True), **options)
    assert passes == [[1]] * len(passes)  # so it has read no prompt either
    alone = len(passes)
    passes.clear()
    ours(sp.enable(model, Scripted(expected, 6), self_draft=True), **options)
    assert 0 < len(passes) < 0.7 * alone


@pytest.mark.parametrize("kind", ["owl", "dlite"])
def test_beside_a_head(model, monkeypatch, kind):
    monkeypatch.setattr(draft_copy, "roundable_parts", lambda decoder: [])  # the head's model is too narrow for blocks
    options = {**tiny_inputs(7), "max_new_tokens": 30}
    expected = stock(model, **options)
    head = head_that_knows(kind, expected[0])
    drafter = sp.OwlDrafter(head, spec=True) if kind == "owl" else sp.DLiteDrafter(head)
    assert ours(sp.enable(model, sp.load_drafter(model, drafter), self_draft=True), **options).equal(expected)
    assert share_drafted_by_the_copy(model) > 0.3


def test_beside_a_head_a_row_may_join_the_copys_later_passes(model, monkeypatch):
    monkeypatch.setattr(draft_copy, "roundable_parts", lambda decoder: [])
    worth_a_pass, joined = self_drafts.SelfDrafts._worth_a_pass, []

    def first_row_first(self, chains, *others):
        going = worth_a_pass(self, chains if any(chain.path for chain in chains) else chains[:1], *others)
        joined.append(len({bool(chain.path) for chain in going}) == 2)
        return going

    monkeypatch.setattr(self_drafts.SelfDrafts, "_worth_a_pass", first_row_first)
    options = {**tiny_inputs(7, 7, 7), "max_new_tokens": 20}
    expected = stock(model, **options)
    drafter = sp.load_drafter(model, sp.OwlDrafter(head_that_knows("owl", expected[0])), self_draft=True)
    assert ours(sp.enable(model, drafter), **options).equal(expected)
    assert any(joined)


def test_the_stock_assisted_loop_says_that_it_does_not_draft():
    model = roundable()
    with pytest.warns(UserWarning, match="to draft in the first call too.*line of its own"):
        model.generate(**tiny_inputs(6), max_new_tokens=5, assistant_model=sp.load_drafter(model, self_draft=True))


def test_the_copy_stops_where_it_is_in_doubt(monkeypatch, passes):
    model, options, per_step = sp.enable(roundable(), None, self_draft=True), tiny_inputs(6), []
    for confidence in (0.99, 0.5):
        monkeypatch.setattr(Calibration, "rank", lambda self, tokens, gaps, p=confidence: [(p, tokens[0])])
        passes.clear()
        model.generate(**options, max_new_tokens=100)
        per_step.append(len(passes) / sp.last_stats(model).target_passes)
    assert per_step[0] > 2 * per_step[1] > 2


def test_a_copy_that_is_slower_than_the_model_is_seldom_run(monkeypatch, passes):
    monkeypatch.setattr(CostCurve, "share_of", lambda self, other: 2.0)
    sp.enable(roundable(), None, self_draft=True).generate(**tiny_inputs(6), max_new_tokens=200)
    assert 0 < len(passes) < 20


def test_the_copy_is_not_run_where_the_other_drafters_are_sure(monkeypatch, passes):
    monkeypatch.setattr(CostCurve, "share_of", lambda self, other: 0.3)
    model, options = roundable(), {**tiny_inputs(6), "max_new_tokens": 200}
    sp.enable(model, Scripted(stock(model, **options), 6, right=1), self_draft=True).generate(**options)
    passes.clear()
    model.generate(**options)
    assert sum(size for (size,) in passes) < 20


def test_a_copy_that_is_always_wrong_is_rested(monkeypatch, passes):
    logits = Q4DraftRunner.logits
    monkeypatch.setattr(Q4DraftRunner, "logits", lambda self, batch: -100 * logits(self, batch))
    monkeypatch.setattr(self_drafts, "perf_counter", itertools.count().__next__)
    monkeypatch.setattr("hf_specprefill.decoding.throttle._NEGLIGIBLE", 0.03)
    model, options = sp.enable(roundable(), None, self_draft=True), {**tiny_inputs(6), "max_new_tokens": 100}
    assert ours(model, **options).equal(stock(model, **options))
    assert passes
    passes.clear()
    model.generate(**options)
    assert not passes


@pytest.mark.parametrize("sampled", [False, True])
def test_a_copy_that_overflows_changes_nothing(sampled, passes):
    model = sp.enable(roundable(), self_draft=True)
    for panels in copy_of(model)._panels.values():
        panels.fill_(255)  # every scale is NaN
    options = {**tiny_inputs(6, 3), "max_new_tokens": 20, "do_sample": sampled}
    assert ours(model, **options).equal(stock(model, **options))
    assert passes


@pytest.mark.usefixtures("exact_copy")
def test_the_copy_keeps_within_the_end_token_and_the_length(passes):
    model, inputs = sp.enable(roundable(), None, self_draft=True), tiny_inputs(6)
    end = int(model.generate(**inputs, max_new_tokens=4)[0, -1])
    assert len(passes) == 2  # the prefill gives the first token, and the target's pass the last
    passes.clear()
    n_new = model.generate(**inputs, max_new_tokens=50, eos_token_id=end).shape[1] - 6
    assert len(passes) == n_new - 1 == 3


@recent
@pytest.mark.parametrize("model_type", ["llama", "lfm2", "qwen3_5_text"])
def test_the_copy_leaves_nothing_in_a_kept_prefix(model_type):
    model = sp.enable(family(model_type), self_draft=True)
    text = model.generate(**tiny_inputs(30), max_new_tokens=20)
    options = {"input_ids": text, "max_new_tokens": 10, "return_dict_in_generate": True, "output_logits": True}
    reusing = model.generate(**options).logits
    assert sp.last_stats(model).reused_tokens >= 29
    assert all(map(torch.equal, reusing, sp.enable(model, None).generate(**options).logits))


def test_the_copy_is_made_once_and_again_when_the_weights_change():
    model, options = sp.enable(roundable(), self_draft=True), {**tiny_inputs(6), "max_new_tokens": 40}
    first = copy_of(model)
    model.generate(**options)
    assert copy_of(model) is first
    for weight, other in zip(model.parameters(), roundable(seed=1).parameters(), strict=True):
        weight.data.copy_(other)
    assert ours(model, **options).equal(stock(model, **options))
    assert copy_of(model) is not first
    assert share_drafted_by_the_copy(model) > 0.5


def test_the_copy_takes_4_5_bits_a_weight_and_goes_with_the_model():
    model = sp.enable(roundable(vocab_size=320), self_draft=True)
    weights = sum(module.weight.numel() for module in model.modules() if isinstance(module, torch.nn.Linear))
    assert sum(panels.nbytes for panels in copy_of(model)._panels.values()) == weights * 4.5 / 8
    made = weakref.ref(copy_of(model))
    model.generate(**tiny_inputs(6), max_new_tokens=9)
    sp.disable(model)
    gc.collect()
    assert made() is None
    holder = [sp.enable(model, self_draft=True)]
    del model
    holder[0].generate(**tiny_inputs(6), max_new_tokens=9)
    assert_freed_at_once(holder)


def test_threads_share_one_copy():
    model, prompts = sp.enable(roundable(), self_draft=True), [tiny_inputs(6, seed=seed % 2) for seed in range(4)]
    first = copy_of(model)
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda inputs: model.generate(**inputs, max_new_tokens=30), prompts))
    assert all(
        one.equal(stock(model, **inputs, max_new_tokens=30)) for one, inputs in zip(answers, prompts, strict=True)
    )
    assert share_drafted_by_the_copy(model) > 0.3
    assert copy_of(model) is first


def test_a_drafter_that_is_passed_saved_or_copied_still_self_drafts(tmp_path):
    model, options = roundable(), {**tiny_inputs(6), "max_new_tokens": 30}
    drafter = sp.load_drafter(model, self_draft=True)
    model.generate(**options, assistant_model=drafter)
    assert share_drafted_by_the_copy(model) > 0.5
    drafter.reset()
    drafter.save_pretrained(tmp_path)
    model = copy.deepcopy(sp.enable(model, tmp_path, self_draft=True))
    model.generate(**options)
    assert share_drafted_by_the_copy(model) > 0.5
    assert sum(isinstance(part, sp.SelfDrafter) for part in attachment_of(model).defaults.drafter.drafters) == 1


def test_a_private_drafter_stays_private():
    model = roundable()
    sp.enable(model, sp.load_drafter(model, memory=0), self_draft=True)
    for _ in range(2):
        model.generate(**tiny_inputs(40), max_new_tokens=5)
    assert sp.last_stats(model).reused_tokens == 0


@pytest.mark.parametrize(
    ("make", "settings", "reason"),
    [
        (lambda: sp.quantize(roundable(), "q8_0"), {}, "already quantised"),
        (tiny_model, {}, "multiple of 32"),
        (lambda: tiny_model("gpt2"), {}, "known family"),
        (roundable, {"kernels": False}, "native CPU kernels"),
    ],
)
def test_without_a_copy_there_is_one_warning_and_the_other_drafters_go_on(make, settings, reason):
    model, options = make(), {**tiny_inputs(6), "max_new_tokens": 20}
    expected = sp.enable(model, None, **settings).generate(**options)
    with pytest.warns(UserWarning, match=f"without self_draft.*{reason}"):
        sp.enable(model, Scripted(expected, 6), self_draft=True, **settings)
    assert model.generate(**options, tree_size=8).equal(expected)
    assert (sp.last_stats(model).fallback, sp.last_stats(model).accepted > 0) == (None, True)


def test_a_copy_that_does_not_fit_in_memory_is_not_made(monkeypatch):
    monkeypatch.setattr("hf_specprefill.engine.engine.free_bytes", lambda device: 1000)
    with pytest.warns(UserWarning, match="less memory is free"):
        sp.enable(roundable(), self_draft=True)


@pytest.mark.parametrize(("smallest", "free", "used"), [(1, 1e9, True), (1e6, 1e9, False), (1, 6e4, False)])
def test_auto_goes_by_the_size_of_the_copy_and_the_free_memory(monkeypatch, smallest, free, used):
    monkeypatch.setattr("hf_specprefill.integration.self_draft._SMALLEST_COPY", smallest)
    monkeypatch.setattr("hf_specprefill.integration.self_draft.free_bytes", lambda device: free)
    sp.enable(model := roundable(), self_draft="auto").generate(**tiny_inputs(6), max_new_tokens=20)
    assert ("self" in sp.last_stats(model).by_drafter) == used
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        sp.enable(tiny_model("gpt2"), self_draft="auto")


@pytest.mark.parametrize("function", [sp.enable, sp.load_drafter])
@pytest.mark.parametrize("value", ["q4_0", 1, None])
def test_a_wrong_value_is_refused(model, function, value):
    with pytest.raises(ValueError, match="self_draft must be"):
        function(model, self_draft=value)
    assert attachment_of(model) is None


@pytest.mark.parametrize(
    ("flags", "used"),
    [
        ([], True),
        (["--no-self-draft"], False),
        (["--no-self-draft", "--drafter", "saved"], False),
        (["--max-new-tokens", 20], False),
        (["--max-new-tokens", 20, "--self-draft"], True),
    ],
)
def test_the_generate_command(run, monkeypatch, tmp_path, tokenizer, passes, flags, used):
    monkeypatch.setattr("hf_specprefill.integration.self_draft._SMALLEST_COPY", 1)
    monkeypatch.setattr("hf_specprefill.cli.generate._SELF_DRAFT_TOKENS", 30)
    roundable().save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    monkeypatch.chdir(tmp_path)
    sp.load_drafter(roundable(), self_draft=True).save_pretrained("saved")
    run("generate", tmp_path, "the quick fox", "--max-new-tokens", 30, *flags)
    assert bool(passes) == used


@pytest.mark.parametrize("sharpness", [1.0, 8.0])
def test_the_calibration_finds_how_far_the_copy_can_be_trusted(sharpness):
    calibration, generator, found = Calibration(), random.Random(0), []
    for _ in range(3000):
        gaps = [0.0, *sorted(generator.expovariate(0.7) for _ in range(3))]
        calibration.learn(range(4), gaps, generator.choices(range(4), [math.exp(-sharpness * gap) for gap in gaps])[0])
        found.append(calibration.sharpness)
    assert sum(found[1000:]) / 2000 == pytest.approx(sharpness, rel=0.15)
