"""Calls from several threads share passes, and none is changed, held up or ended by another."""

import copy
import itertools
import random
import signal
import threading
from collections import defaultdict
from concurrent.futures import Future, wait

import pytest
import torch
from parity import Recorder, Scripted, ours, stock
from shrunk import shrunk_model
from test_eagle3 import plain_head, target
from test_families import LONGROPE
from test_prefix_reuse import TOKEN_BYTES, ask, kept, reused, text
from test_recent_families import recent
from tiny import tiny_inputs, tiny_model

import hf_specprefill as sp
from hf_specprefill import progress
from hf_specprefill.decoding import scheduler
from hf_specprefill.decoding.request import Request
from hf_specprefill.drafters.heads.cached import CachedProposer
from hf_specprefill.drafters.throttle_history import ThrottleHistory
from hf_specprefill.engine import chunks, engine
from hf_specprefill.engine.engine import Engine
from hf_specprefill.engine.weights import WeightsWatch
from hf_specprefill.integration.arguments import Controls
from hf_specprefill.kernels.layout import Segment

TIMEOUT = 60


class Stop(Exception):
    pass


class Traffic:
    """Notes every pass, and lets calls arrive in threads of their own while a given pass runs."""

    def __init__(self, monkeypatch):
        self.passes, self._arrivals, self._has_arrived = [], defaultdict(list), {}
        run, may_admit, step = Engine.run, scheduler.Scheduler._has_memory, scheduler.Scheduler._takes_the_lead

        def noted(engine, batch):
            self.passes.append(batch)
            self._start(len(self.passes) - 1)
            return run(engine, batch)

        def arrive():
            self._has_arrived.get(threading.current_thread(), threading.Event()).set()

        monkeypatch.setattr(Engine, "run", noted)
        monkeypatch.setattr(scheduler.Scheduler, "_has_memory", lambda *given: may_admit(*given) or bool(arrive()))
        monkeypatch.setattr(scheduler.Scheduler, "_takes_the_lead", lambda *given: arrive() or step(*given))
        monkeypatch.setattr(scheduler, "_LEAST_PATIENCE", TIMEOUT)  # so that a busy machine changes nothing

    def at(self, number, function):
        """The pass with this number waits until the call has joined its scheduler."""
        self._arrivals[number].append((function, future := Future()))
        return future

    def _start(self, number):
        for function, future in self._arrivals.pop(number, ()):
            thread = threading.Thread(target=self._call, args=(function, future), daemon=True)
            self._has_arrived[thread] = threading.Event()
            thread.start()
            assert self._has_arrived[thread].wait(TIMEOUT)

    def _call(self, function, future):
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)
        self._has_arrived[threading.current_thread()].set()

    def run(self, *calls):
        """Each call is a pass's number and a function. If its pass never comes, it arrives after the others."""
        futures = [self.at(number, function) for number, function in calls]
        for (number, _), future in sorted(zip(calls, futures, strict=True), key=lambda pair: pair[0][0]):
            self._start(number)
            assert wait([future], TIMEOUT).done
        return futures

    def count(self, *, chunks, trees):
        """The passes with at least so many of each."""
        kinds = ([segment.parents is None for segment in batch.segments] for batch in self.passes)
        return sum(sum(are_chunks) >= chunks and are_chunks.count(False) >= trees for are_chunks in kinds)


@pytest.fixture
def traffic(monkeypatch):
    return Traffic(monkeypatch)


def chunks_of(monkeypatch, size):
    def sized(self, past, n_unread, seconds):
        return min(n_unread, size() if callable(size) else size), seconds / 2

    monkeypatch.setattr(chunks.ChunkSizes, "size", sized)


def stop_past(n_tokens, total):
    """In place of the bar, something that ends a call with a prompt of `total` tokens between two of its chunks."""

    def show(bar, n_read):
        if n_read > n_tokens and bar._total == total:
            raise Stop

    return show


def call(model, prompt, **options):
    """A function that requires stock's answer, and returns its statistics."""
    options = {"input_ids": torch.tensor([prompt]), "max_new_tokens": 12, **options}
    expected = stock(model, **{name: options[name] for name in ("input_ids", "max_new_tokens")})

    def function():
        assert model.generate(**options).equal(expected)
        assert sp.last_stats(model).fallback is None
        return sp.last_stats(model)

    return function


FAMILIES = {
    "dense": lambda: tiny_model(dtype=torch.bfloat16),
    "sliding": lambda: tiny_model("mistral", dtype=torch.float16, sliding_window=6),
    "experts": lambda: tiny_model("qwen3_moe", dtype=torch.bfloat16),
    "longrope": lambda: tiny_model("phi3", **LONGROPE),
    "DeltaNet": lambda: shrunk_model("qwen3_5_text", dtype=torch.bfloat16),
    "Mamba2": lambda: shrunk_model("granitemoehybrid"),
}
SAMPLERS = [
    {},
    {"repetition_penalty": 1.4},
    {"do_sample": True, "top_k": 2},
    {"do_sample": True, "top_p": 0.8, "temperature": 0.3, "num_return_sequences": 2},
    {"logits_processor": [lambda ids, scores: scores.roll(1, 1)]},
    {"return_dict_in_generate": True, "output_scores": True},
]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", [*[*FAMILIES][:4], *(pytest.param(name, marks=recent) for name in [*FAMILIES][4:])])
def test_every_request_gets_the_bits_that_it_gets_alone(monkeypatch, name, seed):
    rng, model, seen = random.Random(f"{name} {seed}"), FAMILIES[name](), defaultdict(list)
    alone = sp.enable(copy.deepcopy(model), None, prefix_cache=0)
    starts, prompts = [text(50, 1), text(25, 2), []], []
    for index in range(8):
        is_short = name == "longrope" and index % 3 == 0  # and so gets the other frequencies
        prompts.append(text(3, index) if is_short else rng.choice(starts) + text(rng.randint(20, 60), 10 + index))
    answers = [alone.generate(torch.tensor([prompt]), max_new_tokens=12)[0].tolist() for prompt in prompts]
    assert Engine(sp.enable(model)).is_exact

    def generate(prompt, answer, options, stop_after):
        limits.left = stop_after
        model.generate(torch.tensor([prompt]), max_new_tokens=12, draft_text=answer, **options)
        assert sp.last_stats(model).fallback is None
        return sp.last_stats(model)

    def commit(request, commit=Request.commit):
        if (left := limits.left) == 0:
            raise Stop
        limits.left = left - 1
        commit(request)

    def take(request, token, take=Request.take):
        seen[request].append(request.logits.clone())
        take(request, token)

    with monkeypatch.context() as patch:
        traffic, limits, calls = Traffic(patch), threading.local(), []
        chunks_of(patch, lambda: rng.randint(1, 30))
        patch.setattr(Request, "commit", commit)
        patch.setattr(Request, "take", take)
        for index, (prompt, answer) in enumerate(zip(prompts, answers, strict=True)):
            options = rng.choice(SAMPLERS) | rng.choice([{}, {}, {"tree_size": 5}, {"assistant_model": False}])
            given = prompt, answer, options, rng.randint(0, 7) if index in (2, 5) else -1
            calls.append((index and rng.randint(1, 14), lambda given=given: generate(*given)))
        futures = traffic.run(*calls)
    stats = [future.result() for future in futures if not isinstance(future.exception(), Stop)]
    assert 6 <= len(stats) < 8
    assert sum(one.shared_passes > 0 for one in stats) >= 2
    assert sum(one.accepted for one in stats) > 0
    assert traffic.count(chunks=1, trees=1) > 0 < traffic.count(chunks=0, trees=2)
    assert len(seen) >= 6
    for request, logits in seen.items():
        tokens = request.prompt + request.new
        expected = alone.generate(
            torch.tensor([request.prompt]),
            max_new_tokens=len(request.new),
            prefix_allowed_tokens_fn=lambda row, ids, tokens=tokens: [tokens[len(ids)]],
            return_dict_in_generate=True,
            output_logits=True,
        )
        assert torch.stack(logits).float().equal(torch.cat(expected.logits))


@pytest.mark.parametrize("kernels", [True, False])
def test_eight_threads_share_every_pass(model, traffic, kernels):
    sp.enable(model, None, kernels=kernels)
    stats = [one.result() for one in traffic.run(*((min(n, 1), call(model, text(9 + n, n))) for n in range(8)))]
    assert len(traffic.passes) == 14  # the first call is two passes ahead
    assert traffic.count(chunks=0, trees=7) == 11
    assert [one.shared_passes for one in stats] == [10] + [11] * 7


def test_a_seeded_call_gets_stocks_tokens_beside_greedy_ones(model, traffic):
    options = {**tiny_inputs(9, 4), "max_new_tokens": 20, "do_sample": True}
    expected, others = stock(sp.enable(model), **options), [(1, call(model, text(9, n))) for n in range(2)]
    first, *rest = traffic.run((0, lambda: ours(model, **options)), *others)
    assert first.result().equal(expected)
    assert all(one.result().shared_passes for one in rest)


def test_a_calls_own_code_runs_in_its_thread_and_holds_up_no_other(model, traffic, monkeypatch):
    monkeypatch.setattr(scheduler, "_LEAST_PATIENCE", 0.01)
    threads, others_have_ended, streamer = set(), threading.Event(), Recorder()
    streamer.put = lambda _: threads.add(threading.current_thread())

    def processor(ids, scores):
        threads.add(threading.current_thread())
        assert ids.shape[1] < 12 or others_have_ended.wait(TIMEOUT)
        return scores

    def criterion(ids, scores):
        threads.add(threading.current_thread())
        return torch.tensor([False])

    slow = call(
        sp.enable(model), text(9), logits_processor=[processor], stopping_criteria=[criterion], streamer=streamer
    )
    quick = call(model, text(9, 1), max_new_tokens=40)
    futures = traffic.run(
        (0, lambda: slow() and threading.current_thread()), (1, lambda: (quick(), others_have_ended.set()))
    )
    assert threads == {futures[0].result()}
    assert futures[1].result()[0].new_tokens == 40


def test_a_caller_that_was_late_is_not_waited_for_again(model):
    group = scheduler.Group([], due=0.0)
    scheduler.Scheduler(Engine(model)).step(group, [])
    assert not group.is_prompt


class Failing(sp.Drafter, sp.Source):
    def start(self, prompt, target):
        self.n_calls = itertools.count()
        return [self]

    def guess(self, context, depth):
        if next(self.n_calls) >= 2:
            raise Stop
        return []


@pytest.mark.parametrize("where", ["drafter", "pass", "processor"])
def test_an_error_ends_one_call_alone(model, traffic, where):
    def fail(ids, scores):
        if ids.shape[1] > 12:
            raise Stop
        return scores

    options = {"drafter": {"assistant_model": Failing()}, "pass": {}, "processor": {"logits_processor": [fail]}}[where]
    prompt = torch.tensor([text(9) + [10**6] * (where == "pass")])
    first, second = (call(sp.enable(model), text(9, n), max_new_tokens=20) for n in (1, 2))
    futures = traffic.run((0, first), (1, second), (2, lambda: model.generate(prompt, max_new_tokens=20, **options)))
    assert isinstance(futures[2].exception(), IndexError if where == "pass" else Stop)
    assert all(future.result().shared_passes for future in futures[:2])


def test_a_short_call_is_answered_while_a_long_prompt_is_read(model, traffic, monkeypatch):
    chunks_of(monkeypatch, 8)
    n_passes = []  # at each token; once the call has left, the reading no longer waits for its thread

    def note(ids, scores):
        n_passes.append(len(traffic.passes))
        return scores

    long, short = call(sp.enable(model), text(230)), call(model, text(8, 1), logits_processor=[note])
    futures = traffic.run((0, long), (1, short))
    stats = futures[1].result()
    assert stats.shared_passes == stats.target_passes - 1
    assert len(n_passes) >= stats.new_tokens and n_passes[-1] < 230 / 8
    assert futures[0].result().prefilled_tokens == 230


def test_a_stream_of_short_prompts_does_not_starve_a_long_one(model, traffic, monkeypatch):
    monkeypatch.setattr(chunks.ChunkSizes, "size", lambda self, past, n_unread, seconds: (min(n_unread, 30), seconds))
    short = [(n, call(sp.enable(model), text(4, n), max_new_tokens=1)) for n in range(1, 12)]
    for future in traffic.run((0, call(model, text(90))), *short):
        future.result()
    assert [len(batch.tokens) for batch in traffic.passes[:12]].count(30) > 1


@pytest.mark.parametrize("name", ["dense", pytest.param("DeltaNet", marks=recent)])
def test_a_common_start_is_read_once(traffic, monkeypatch, name):
    chunks_of(monkeypatch, 16)
    model = sp.enable(FAMILIES[name]().float())
    futures = traffic.run(*((min(n, 1), call(model, text(100) + text(20, n + 1))) for n in range(4)))
    assert sum(future.result().prefilled_tokens for future in futures) == 120 + 3 * 21


def test_a_call_reads_a_common_start_itself_when_its_reader_is_cancelled(model, traffic, monkeypatch):
    chunks_of(monkeypatch, 16)
    first = call(sp.enable(model), text(100))

    monkeypatch.setattr(progress.ReadingBar, "show", stop_past(40, total=100))
    cancelled, waiting = traffic.run((0, first), (1, call(model, text(100) + text(5, 1))))
    assert isinstance(cancelled.exception(), Stop)
    assert waiting.result().reused_tokens == 47


def test_calls_wait_for_memory_in_their_order(model, traffic, monkeypatch):
    monkeypatch.setattr(scheduler, "free_bytes", lambda device: 100 * TOKEN_BYTES / scheduler._MEMORY_SHARE)
    sp.enable(model, None)
    lengths = [10, 10, 200, 10]  # the third does not fit even alone, and the last would fit beside the first two
    for future in traffic.run(*((min(n, 1), call(model, text(length, n))) for n, length in enumerate(lengths))):
        future.result()
    prefills = [batch for batch in traffic.passes if batch.is_prefill]
    assert [batch.segments[0].count for batch in prefills] == lengths
    assert [len(batch.segments) for batch in prefills[:3]] == [1, 2, 1]


def test_a_long_answer_claims_memory_again_also_when_its_first_row_has_ended(model, monkeypatch):
    monkeypatch.setattr(scheduler, "_HORIZON", 20)
    claims, claim = [], scheduler.Scheduler._claim_memory
    monkeypatch.setattr(scheduler.Scheduler, "_claim_memory", lambda *given: claims.append(claim(*given)))
    end = int(stock(model, **(inputs := tiny_inputs(9, 9)), max_new_tokens=1)[0, -1])
    output = sp.enable(model, None).generate(**inputs, max_new_tokens=45, eos_token_id=end)
    assert (output.shape[1], len(claims)) == (54, 5)


def test_ctrl_c_at_the_end_of_a_step_leaves_the_scheduler_free(model, monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt) as kept_alive:
        patch.setattr(scheduler.Scheduler, "_finish", interrupted)
        call(sp.enable(model), text(9))()
    assert call(model, text(9))() is not None and kept_alive


def test_a_call_that_waits_for_a_common_start_does_not_wait_for_its_readers_own_code(model, monkeypatch):
    chunks_of(monkeypatch, 40)
    other = threading.Thread(target=call(sp.enable(model, None), text(120) + text(5, 2)), daemon=True)

    def late(n_tokens, n_reused, n_read):
        if n_read == 40:
            other.start()
        other.join(0.05 if n_read < n_tokens else 0)

    processors = [lambda ids, scores: other.join(TIMEOUT) or scores]
    call(model, text(120), max_new_tokens=1, controls=Controls(on_progress=late), logits_processor=processors)()
    assert not other.is_alive()


def test_fixed_chunks_leave_passes_to_a_short_call(model, traffic, monkeypatch):
    """On this clock, a pass takes a second for each token."""
    monkeypatch.setattr(engine, "_CPU_CHUNK", 20)
    monkeypatch.setattr(scheduler, "perf_counter", lambda: sum(len(batch.tokens) for batch in traffic.passes))
    sp.enable(model, None, kernels=False)
    long, short = call(model, text(200), max_new_tokens=1), call(model, text(5, 1), max_new_tokens=12)
    assert all(future.exception() is None for future in traffic.run((0, long), (1, short)))
    last_tree = max(index for index, batch in enumerate(traffic.passes) if not batch.is_prefill)
    assert sum(batch.is_prefill for batch in traffic.passes[:last_tree]) <= 4


def test_a_heads_failed_pass_is_tried_again(monkeypatch):
    model, run, failures = sp.enable(target(), plain_head()), CachedProposer._accepted, [torch.OutOfMemoryError()]
    model.generate(torch.arange(1, 30)[None], max_new_tokens=5, tree_size=4)

    def failing(*given):
        entries = run(*given)
        if failures:
            raise failures.pop()
        return entries

    monkeypatch.setattr(CachedProposer, "_accepted", failing)
    options = {"input_ids": torch.arange(31, 1, -1)[None], "max_new_tokens": 9}
    assert model.generate(**options, tree_size=4).equal(stock(model, **options)) and not failures


def test_a_call_inside_a_call_does_not_wait_for_that(model, monkeypatch):
    monkeypatch.setattr(scheduler, "free_bytes", lambda device: 0)
    inner, results = call(sp.enable(model), text(5, 1), assistant_model=False), []

    class Asking(Failing):
        def guess(self, context, depth):
            return results.append(inner()) or []

    processor = [lambda ids, scores: results.append(inner()) or scores]
    call(model, text(9), max_new_tokens=3, logits_processor=processor, assistant_model=Asking())()
    assert len(results) > 3


@pytest.mark.skipif(not hasattr(signal, "pthread_kill"), reason="it needs signals")
@pytest.mark.parametrize("is_alone", [True, False])
def test_ctrl_c_stops_a_prefill_and_keeps_what_it_has_read(model, traffic, monkeypatch, request, is_alone):
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores the signal
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, earlier))
    chunks_of(monkeypatch, 16)
    other = None if is_alone else traffic.at(1, call(sp.enable(model), text(5, 1), max_new_tokens=40))
    run, leaders = Engine.run, []

    def interrupted(engine, batch):
        leaders.append(threading.current_thread())
        if len(leaders) == 6:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return run(engine, batch)

    monkeypatch.setattr(Engine, "run", interrupted)
    with pytest.raises(KeyboardInterrupt):
        sp.enable(model).generate(torch.tensor([text(200)]), max_new_tokens=3)
    assert (leaders[5] is threading.main_thread()) == is_alone
    assert is_alone or other.result(TIMEOUT).shared_passes > 0
    assert 5 * 16 - 1 <= reused(model, text(200)) < 7 * 16


@pytest.mark.parametrize("name", ["dense", pytest.param("DeltaNet", marks=recent)])
def test_an_interrupted_prefill_leaves_no_stale_prefix_that_looks_fresh(monkeypatch, name):
    model = sp.enable(FAMILIES[name]().float())
    ask(model, text(60))
    version = kept(model)._entries[0].version()
    monkeypatch.setattr(WeightsWatch, "version", lambda self: version)
    model.get_decoder().layers[0].mlp.down_proj.weight.data *= 2  # an edit that is made to go unseen
    with monkeypatch.context() as patch, pytest.raises(Stop):
        chunks_of(patch, 16)
        patch.setattr(progress.ReadingBar, "show", stop_past(80, total=150))
        model.generate(torch.tensor([text(60) + text(90, 1)]), max_new_tokens=1)
    ask(model, text(60) + text(90, 1))


@pytest.mark.parametrize("kernels", [True, False])
def test_a_chunk_gets_the_rotary_frequencies_of_its_whole_prompt(monkeypatch, traffic, kernels):
    chunks_of(monkeypatch, 5)
    ask(sp.enable(tiny_model("phi3", **LONGROPE), None, kernels=kernels), text(40))
    assert traffic.count(chunks=1, trees=0) == 8


def test_a_prompt_that_torch_reads_has_passes_of_its_own(model, traffic, monkeypatch):
    monkeypatch.setattr(engine, "prefills_on_torch", lambda *_: True)
    sp.enable(model)
    for future in traffic.run(
        *((min(n, 1), call(model, text(length, n))) for n, length in enumerate([9, 130, 100, 100]))
    ):
        assert future.result().shared_passes > 0
    assert [len(batch.tokens) for batch in traffic.passes if batch.is_prefill] == [9, 100, 100, 130]


@pytest.mark.parametrize("reason", ["a hook", "a fixed size without the native kernels"])
def test_calls_that_must_not_meet_others_have_their_own_passes(model, traffic, reason):
    if reason == "a hook":
        model.model.layers[0].register_forward_hook(lambda *_: None)
    sp.enable(model, kernels=False)
    options = {} if reason == "a hook" else {"tree_size": 4}
    assert not any(
        one.result().shared_passes for one in traffic.run(*((n, call(model, text(9, n), **options)) for n in range(3)))
    )


def test_chunks_follow_the_time_of_earlier_ones_and_shrink_as_the_text_grows():
    sizes, past, counts = chunks.ChunkSizes(32, 1000, None), 0, []
    while past < 20_000:
        count, _ = sizes.size(past, 10**6, 0.5)
        sizes.record([Segment(past, count)], seconds := count * 1e-3 * (1 + past / 5000))
        past, counts = past + count, [*counts, count]
        assert len(counts) < 6 or 0.4 < seconds < 0.6
    assert counts[6] > 2 * counts[-1]
    assert chunks.ChunkSizes(32, 1000, 512).size(700, 10**6, 0.01)[0] == 512


@pytest.mark.parametrize("is_shown", [True, False])
def test_a_long_prompt_shows_progress(model, monkeypatch, capsys, is_shown):
    chunks_of(monkeypatch, 50)
    monkeypatch.setattr(progress, "_DELAY", 0)
    ask(sp.enable(model, progress=is_shown), text(200))
    assert ("Reading the prompt:  25%" in capsys.readouterr().err) == is_shown
    with pytest.raises(ValueError, match="progress"):
        sp.enable(model, progress="yes")


def test_a_batch_counts_no_token_past_a_rows_stop(model):
    inputs = tiny_inputs(6, 6)
    sp.enable(model, Scripted(stock(model, **inputs, max_new_tokens=40), 6, right=1))
    stop = [lambda ids, scores: torch.tensor([ids.shape[1] >= 9, ids.shape[1] >= 12])]
    model.generate(**inputs, max_new_tokens=40, tree_size=16, stopping_criteria=stop)
    stats = sp.last_stats(model)
    assert (stats.new_tokens, stats.accepted, stats.drafted) == (9, 5, 30)
    assert stats.proposers == [[None, *["scripted"] * n, None] for n in (1, 4)]


def test_a_drafter_without_memory_learns_nothing():
    model = tiny_model(hidden_size=64, intermediate_size=128, head_dim=16)
    drafter = sp.load_drafter(model, memory=0, self_draft=True)
    before = dict(vars(calibration := drafter.drafters[-1].calibration))
    sp.enable(model, drafter).generate(**tiny_inputs(9), max_new_tokens=40)
    assert sp.last_stats(model).by_drafter["self"].accepted > 0
    assert (drafter.rankers, drafter.throttle_histories, vars(calibration)) == ({}, {}, before)


def test_a_paused_head_reads_neither_prompts_nor_answers(monkeypatch):
    model, drafter, reads, run = target(), plain_head(), [], CachedProposer._run
    options = {"input_ids": torch.tensor([[*range(1, 30)]]), "max_new_tokens": 20}
    monkeypatch.setattr(CachedProposer, "_run", lambda *given: reads.append(None) or run(*given))
    drafter.throttle_histories["eagle3"] = ThrottleHistory(paused=10)
    assert sp.enable(model, drafter).generate(**options).equal(stock(model, **options))
    assert not reads
    model.generate(**options)  # the pause has run out meanwhile
    assert reads
