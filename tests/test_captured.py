"""Captured passes. Without a GPU, a trace of tensor operations stands in for a CUDA graph, and Triton is interpreted.

Such a trace has no Python left in it, so it replays rightly only if the pass reads all that varies from its buffers.
"""

import logging
import math
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from unittest.mock import MagicMock

import pytest
import torch
from accelerate.hooks import ModelHook, add_hook_to_module
from devices import HAS_GPU, on
from parity import Scripted, assert_drafts_like_stock, stock
from shrunk import shrunk_model
from test_recent_families import recent
from test_scheduler import Traffic
from tiny import tiny_inputs, tiny_model
from torch.fx.experimental.proxy_tensor import make_fx

import hf_specprefill as sp
from hf_specprefill.drafters import Needs
from hf_specprefill.drafters.costs import CostCurve
from hf_specprefill.engine.cache.state import SequenceState
from hf_specprefill.engine.engine import Engine
from hf_specprefill.engine.passes import Pass, PassOptions
from hf_specprefill.engine.runners import graphs
from hf_specprefill.errors import Unsupported
from hf_specprefill.kernels import dispatch
from hf_specprefill.kernels.reference import TorchBackend
from hf_specprefill.tree import DraftTree

pytest.importorskip("triton")
from hf_specprefill.engine.runners.static import SIZES, StaticPass

pytestmark = pytest.mark.filterwarnings("error:hf_specprefill")

DEVICE = "cuda" if HAS_GPU else "cpu"
SMALL = {"head_dim": 16, "num_attention_heads": 2, "num_key_value_heads": 1}  # the interpreter is slow


class Traces:
    in_turn = start_afresh = nullcontext

    def record(self, function, buffers):
        traced = make_fx(lambda *inputs: function(*inputs))(*buffers)
        return lambda: traced(*buffers)


@pytest.fixture(autouse=True)
def recorded(monkeypatch):
    """The numbers of tokens of the passes that have been recorded."""
    monkeypatch.setenv("HF_SPECPREFILL_KERNELS", "triton")
    if not HAS_GPU:
        monkeypatch.setattr(graphs, "graphs_for", lambda device: Traces())
    recorder, sizes = graphs.CudaGraphs if HAS_GPU else Traces, []
    record = recorder.record
    monkeypatch.setattr(recorder, "record", lambda *args: sizes.append(args[2][0].shape[1]) or record(*args))
    dispatch._triton_backend.cache_clear()
    yield sizes
    dispatch._triton_backend.cache_clear()


def small_model(model_type="llama", **options):
    return tiny_model(model_type, **{**SMALL, **options}).to(DEVICE)


def run_trees(engine, rows):
    """For each row its length and its tree's parents. Returns the result, and the logits after committing a path."""
    batch = Pass(PassOptions(tapped={0, 1}))
    for row, (length, parents) in enumerate(rows):
        state = SequenceState(capacity=length + len(parents))  # without room for padding
        engine.extend(state, [1 + (7 * row + n) % 250 for n in range(length)])
        batch.add_tree(state, DraftTree([length + 3 * node for node in range(len(parents))], parents), length)
    result, following = engine.run(batch), []
    for state, (_, parents) in zip(batch.states, rows, strict=True):
        path = [len(parents) - 1]
        while path[0]:
            path.insert(0, parents[path[0]])
        state.commit(path)
        following.append(engine.extend(state, [9]).logits)
    return result, following


@pytest.mark.parametrize(
    ("model_type", "options"),
    [("llama", {}), ("gemma2", {"attention": "eager", "attn_logit_softcapping": 1.5, "sliding_window": 5})],
)
def test_one_recording_serves_other_trees_lengths_and_rows(recorded, monkeypatch, model_type, options):
    model = small_model(model_type, **options)
    engine, plain = Engine(model), Engine(model, TorchBackend())
    assert not run_trees(engine, [(4, [-1, 0]), (9, [-1, 0, 0]), (2, [-1])])[0].is_replayed
    monkeypatch.setattr(StaticPass, "compute", None)
    for rows in (
        [(140, [-1, 0, 1, 0, 3]), (3, [-1]), (17, [-1]), (1, [-1])],
        [(6, [-1]), (30, [-1, 0]), (11, [-1, 0])],
    ):
        (actual, following), (expected, expected_following) = run_trees(engine, rows), run_trees(plain, rows)
        assert actual.is_replayed
        torch.testing.assert_close(
            (actual.logits, actual.hidden_states, following),
            (expected.logits, expected.hidden_states, expected_following),
            atol=1e-3,
            rtol=1e-3,
        )
    assert recorded == [8]


@pytest.mark.parametrize(("lengths", "options"), [((6,), {}), ((6, 3), {"do_sample": True})])
def test_a_whole_call(recorded, lengths, options):
    model = small_model(num_hidden_layers=1)
    assert_drafts_like_stock(model, on(DEVICE, tiny_inputs(*lengths)), tree_size=6, max_new_tokens=14, **options)
    stats = sp.last_stats(model)
    assert stats.captured_passes == stats.target_passes - 1 - len(recorded) > 0


def test_the_planner_fills_its_sizes_and_learns_nothing_from_a_capture(recorded, monkeypatch):
    timed, record = [], CostCurve.record
    monkeypatch.setattr(
        CostCurve, "record", lambda self, size, seconds: timed.append(size) or record(self, size, seconds)
    )
    loaded, load = [], StaticPass.load
    monkeypatch.setattr(StaticPass, "load", lambda self, batch: loaded.append(len(batch.tokens)) or load(self, batch))
    model = small_model(num_hidden_layers=1)
    assert_drafts_like_stock(model, on(DEVICE, tiny_inputs(6)), tree_size=None, max_new_tokens=24)
    assert len(timed) == sp.last_stats(model).captured_passes > 2
    assert set(timed) <= set(SIZES)
    assert all(size in SIZES for size in loaded[:-2])  # the last trees are cut short by the end of the answer


def test_a_head_gets_its_hidden_states_from_the_graph_and_no_spec_token(recorded):
    class Reading(Scripted):
        needs = Needs(layers=frozenset({0}), spec_token=torch.zeros(48))

        def start(self, prompt, target):
            (source,) = super().start(prompt, target)
            source.spec_token_gain, source.read = math.inf, lambda states: seen.append(states.layers[0])
            return [source]

    model, options, seen = small_model(num_hidden_layers=1), {**on(DEVICE, tiny_inputs(6)), "max_new_tokens": 8}, []
    expected = stock(model, **options)
    assert sp.enable(model, Reading(expected, 6)).generate(**options, tree_size=4).equal(expected)
    assert (sp.last_stats(model).slots, sp.last_stats(model).captured_passes > 0) == (1, True)  # that of the prefill
    torch.testing.assert_close(model.lm_head(seen[-1]).argmax(), expected[0, -1])


@recent
def test_hub_kernels_keep_graphs_and_prefix_reuse():
    import kernels
    from transformers.integrations.hub_kernels import keep_accelerate_hooks

    class FusedNorm(torch.nn.Module):
        def forward(self, hidden_states):
            calls.append(None)
            return torch.rms_norm(hidden_states, self.weight.shape, self.weight, self.variance_epsilon)

    class Repository:
        def load(self):
            return FusedNorm

    model, calls = small_model(num_hidden_layers=1), []
    add_hook_to_module(model.model.norm, ModelHook())  # as `device_map` does, which leaves the others without
    with (
        keep_accelerate_hooks(model),
        kernels.use_kernel_mapping({"RMSNorm": {DEVICE: Repository()}}, inherit_mapping=False),
    ):
        kernels.kernelize(model, mode=kernels.Mode.INFERENCE, device=DEVICE)
    text = assert_drafts_like_stock(model, on(DEVICE, tiny_inputs(20)), tree_size=4, max_new_tokens=8)
    assert sp.last_stats(model).captured_passes > 0
    calls.clear()
    model.generate(text, max_new_tokens=1, assistant_model=False)
    assert (sp.last_stats(model).reused_tokens > 20, len(calls)) == (True, 3)

    model.model.norm.forward = lambda hidden_states: hidden_states
    with pytest.warns(UserWarning, match="reuses no prefix.*the replaced forward of LlamaRMSNorm"):
        assert not Engine(model).captures


@recent
def test_heads_of_96_and_512_in_one_model_are_captured():
    layers = {"layer_types": ["sliding_attention", "full_attention"], "num_hidden_layers": 2, "num_kv_shared_layers": 0}
    model = shrunk_model("gemma4_text", **{**SMALL, "head_dim": 96}, global_head_dim=512, **layers).to(DEVICE)
    assert_drafts_like_stock(model, on(DEVICE, tiny_inputs(6)), tree_size=4, max_new_tokens=10)
    assert sp.last_stats(model).captured_passes > 0


def test_a_row_is_replayed_while_another_prompt_is_read(monkeypatch):
    model, traffic = sp.enable(small_model(num_hidden_layers=1), None), Traffic(monkeypatch)
    short, long = ({**on(DEVICE, tiny_inputs(size)), "max_new_tokens": count} for size, count in ((6, 8), (12, 1)))
    first, second = traffic.run(
        (0, lambda: (model.generate(**short), sp.last_stats(model))),
        (2, lambda: model.generate(**long, prefill_chunk_size=4)),
    )
    answer, stats = first.result()
    assert (answer.equal(stock(model, **short)), second.result().equal(stock(model, **long))) == (True, True)
    assert "tct" in "".join("c" if batch.is_prefill else "t" for batch in traffic.passes)  # a chunk between two trees
    assert stats.captured_passes == 6  # all but the prefill and the pass that was recorded


def test_a_graph_owns_its_cublas_workspace(monkeypatch):
    events = MagicMock()
    monkeypatch.setattr(torch._C, "_cuda_clearCublasWorkspaces", events.clear, raising=False)
    with graphs._capture(events, None):
        events.work()
    assert [call[0] for call in events.mock_calls] == ["clear", "capture_begin", "work", "clear", "capture_end"]


def test_only_small_passes_of_a_mixture_of_experts_are_captured():
    assert list(Engine(small_model("mixtral")).padded_sizes(10)) == [1, 1, 4, 4, 4, 8, 8, 8, 8, 9, 10]


def spoil(self, function, buffers):
    return lambda: [result + 1 for result in function(*buffers)]


def fail(self, function, buffers):
    raise RuntimeError("operation not permitted when stream is capturing")


@pytest.mark.parametrize(("record", "reason"), [(spoil, "differs from the eager"), (fail, "capture failed")])
def test_a_faulty_graph_gives_one_warning_and_changes_no_token(monkeypatch, record, reason):
    monkeypatch.setattr(graphs.CudaGraphs if HAS_GPU else Traces, "record", record)
    model = small_model(num_hidden_layers=1)
    with pytest.warns(UserWarning, match=reason) as caught:
        assert_drafts_like_stock(model, on(DEVICE, tiny_inputs(6)), tree_size=4, max_new_tokens=8)
    assert sum("CUDA graphs" in str(warning.message) for warning in caught) == 1
    assert sp.last_stats(model).captured_passes == 0


def test_a_model_that_reads_from_its_device_runs_eagerly_without_a_warning(recorded, caplog):
    model = small_model("mixtral", num_hidden_layers=1)
    model.set_experts_implementation("eager")
    with caplog.at_level(logging.INFO, "hf_specprefill"):
        assert_drafts_like_stock(model, on(DEVICE, tiny_inputs(6)), tree_size=4, max_new_tokens=8)
    assert ("reads from its device" in caplog.text, recorded) == (True, [])


@pytest.mark.parametrize(
    "code", [lambda x: x[x > 0], lambda x: int(x[0]), lambda x: x + torch.tensor([1.0, 2.0]).to(x)]
)
def test_code_that_needs_the_host_is_noticed(code):
    x = torch.ones(2, device=DEVICE)
    with pytest.raises(Unsupported), graphs.WithoutTheHost():
        code(x)


def test_what_is_known_to_have_no_static_pass_is_not_captured():
    hooked = small_model()
    hooked.model.norm.register_forward_hook(lambda *_: None)
    dynamic = small_model(rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4})
    with pytest.warns(UserWarning, match="because a hook on LlamaRMSNorm"):
        assert not Engine(hooked).captures
    assert [Engine(model).captures for model in (small_model(), dynamic, small_model(head_dim=12))] == [1, 0, 0]


def test_weights_that_move_during_a_call_are_captured_again(recorded):
    def moving(model):
        def processor(input_ids, scores):
            if input_ids.shape[1] == 9:
                model.model.norm.weight.data = -model.model.norm.weight.data
            return scores

        return {**on(DEVICE, tiny_inputs(6)), "max_new_tokens": 7, "logits_processor": [processor]}

    first, second = small_model(num_hidden_layers=1), sp.enable(small_model(num_hidden_layers=1), None)
    assert second.generate(**moving(second)).equal(stock(first, **moving(first)))
    assert recorded == [1, 1]


@pytest.mark.skipif(not HAS_GPU, reason="neither tracing nor Triton's interpreter allows several threads")
def test_threads_take_turns():
    model = small_model()
    prompts = [{**on(DEVICE, tiny_inputs(5 + n, seed=n)), "max_new_tokens": 40} for n in range(8)]
    expected = [stock(model, **options) for options in prompts]
    sp.enable(model)

    def answer(n):
        with torch.cuda.stream(torch.cuda.Stream()):
            return model.generate(**prompts[n], assistant_model=Scripted(expected[n], 5 + n)).tolist()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(answer, range(8))) == [one.tolist() for one in expected]
    assert sp.last_stats(model).captured_passes > 0
