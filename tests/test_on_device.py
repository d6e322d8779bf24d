"""Stock's tokens on an accelerator: a GPU if there is one, and otherwise simulated devices. Nothing is downloaded."""

import sys

import pytest
import test_eagle3
import test_gemma4_assistant
import test_media
import test_mtp
import torch
from accelerate import dispatch_model
from devices import HAS_GPU, SIMULATED, on, simulation
from parity import Scripted, assert_drafts_like_stock, ours, stock
from shrunk import shrunk_model
from test_recent_families import family, recent
from tiny import TEXT, tiny_inputs, tiny_model
from trained import head_that_knows, train
from transformers import CompileConfig, DynamicCache

import hf_specprefill as sp
from hf_specprefill.compat.versions import CACHE, SWITCHES_EXPERTS
from hf_specprefill.compression import HeadSet
from hf_specprefill.decoding import noise
from hf_specprefill.kernels import device_check, reference
from hf_specprefill.kernels.buffers import Buffers
from hf_specprefill.kernels.cudnn import WITHOUT_CUDNN
from hf_specprefill.kernels.layout import Layout, Segment
from hf_specprefill.kernels.reference import AttentionRule, TorchBackend, is_close

pytestmark = pytest.mark.filterwarnings("error:hf_specprefill")

SAMPLED = {"do_sample": True, "temperature": 0.7, "top_p": 0.9}
OPTIONS = {
    "greedy": {},
    "sampled": SAMPLED,
    "sampled to an end": {**SAMPLED, "eos_token_id": list(range(1, 60)), "min_new_tokens": 12},
    "sampled with a penalty": {**SAMPLED, "repetition_penalty": 1.3},
    "rules about the text": {"min_new_tokens": 9, "eos_token_id": list(range(1, 40)), "bad_words_ids": [[5], [7, 8]]},
    "a time limit": {**SAMPLED, "max_time": 600.0},
}
WIDE = {"head_dim": 16}  # a size that Triton's kernels take


@pytest.fixture
def simulated():
    with simulation() as running:
        yield running


@pytest.fixture
def device(request):
    return torch.device("cuda", 0) if HAS_GPU else request.getfixturevalue("simulated") and SIMULATED[0]


@pytest.fixture
def two_devices(request):
    if torch.cuda.device_count() > 1:
        return [0, 1]
    request.getfixturevalue("simulated")
    return [*map(str, SIMULATED)]


def generator_state(device):
    return torch.get_device_module(device).get_rng_state(device)


def assert_like_stock(model, device, *lengths, **options):
    inputs = on(device, tiny_inputs(*lengths))
    stock(model, **inputs, **{"max_new_tokens": 20, **options})
    after_stock = generator_state(device)
    assert_drafts_like_stock(model, inputs, **options)
    assert generator_state(device).equal(after_stock)


@pytest.mark.parametrize("lengths", [(7,), (7, 3, 5)])
@pytest.mark.parametrize("name", OPTIONS)
def test_options(device, name, lengths):
    model = tiny_model(**WIDE).to(device)
    assert_like_stock(model, device, *lengths, **OPTIONS[name])
    stats = sp.last_stats(model)
    assert (stats.backend, stats.captured_passes > 0) == (("triton", True) if HAS_GPU else ("torch", False))


@pytest.mark.parametrize(
    "options",
    [
        {**SAMPLED, "return_dict_in_generate": True},
        {**SAMPLED, "return_dict_in_generate": True, "eos_token_id": list(range(1, 25))},
        {**SAMPLED, "return_dict_in_generate": True, "output_logits": True},
        {**SAMPLED, "no_repeat_ngram_size": 2, "stopping_criteria": [lambda ids, scores: ids[:, -1] % 9 == 0]},
        {"logits_processor": [lambda ids, scores: scores.scatter(1, ids, -9.0)]},
    ],
    ids=["a cache", "a cache and an end", "logits", "a custom criterion", "a custom processor"],
)
def test_options_under_which_rows_move_in_step(device, options):
    assert_like_stock(tiny_model(**WIDE).to(device), device, 7, 4, **options)


def test_stop_strings(device, tokenizer):
    assert_like_stock(
        tiny_model(**WIDE).to(device), device, 7, 4, **SAMPLED, stop_strings=["fox", "dog", "ow"], tokenizer=tokenizer
    )


def test_drafts_past_the_noise_that_may_be_held_are_left_out(device, monkeypatch):
    monkeypatch.setattr(noise, "_NOISE_BYTES", 2 * 4 * 2 * 300)
    model, inputs = tiny_model(**WIDE).to(device), on(device, tiny_inputs(7, 4))
    assert_drafts_like_stock(model, inputs, **SAMPLED, right=1, max_new_tokens=21)
    assert sp.last_stats(model).target_passes == 11


def test_scores_that_allow_no_draw_raise(device):
    model = sp.enable(tiny_model(**WIDE).to(device))
    with pytest.raises(RuntimeError, match="cannot sample"):
        model.generate(**on(device, tiny_inputs(5)), do_sample=True, suppress_tokens=list(range(300)), max_new_tokens=3)


@pytest.mark.parametrize("n_rows", [1, 16])
@pytest.mark.parametrize("name", OPTIONS)
def test_a_step_reads_from_the_device_once(simulated, name, n_rows):
    class Counting:
        """Notes the reads and the passes so far whenever a column of tokens is complete."""

        def put(self, tokens):
            counts.append((len(simulated.reads), len(passes)))

        def end(self):
            pass

    model, counts, passes = tiny_model().to(SIMULATED[0]), [], []
    options = {**on(SIMULATED[0], tiny_inputs(*[6] * n_rows)), "max_new_tokens": 24, **OPTIONS[name]}
    options["min_new_tokens"] = 20 if "eos_token_id" in options else None
    sp.enable(model, sp.load_drafter(model, Scripted(stock(model, **options), 6)))
    model.lm_head.register_forward_hook(lambda *_: passes.append(None))
    with pytest.warns(UserWarning, match="because a hook on Linear"):
        ours(model, **options, tree_size=6, streamer=Counting())
    (reads_before, passes_before), (reads, n_passes) = counts[2], counts[-1]
    assert reads - reads_before == n_passes - passes_before > 3, simulated.reads[reads_before:reads]
    assert sp.last_stats(model).accepted > 5


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("mistral", {"sliding_window": 6}),
        ("gemma2", {"attention": "eager", "attn_logit_softcapping": 1.5}),
        ("gpt_oss", {"attention": "eager", "sliding_window": 6}),
        ("qwen3_moe", {}),
    ],
)
def test_families(device, model_type, settings):
    assert_like_stock(tiny_model(model_type, **WIDE, **settings).to(device), device, 9, 4)


@recent
@pytest.mark.parametrize("model_type", ["lfm2", "qwen3_5_text", "granitemoehybrid", "gemma4_text", "deepseek_v3"])
def test_recent_families(device, model_type):
    assert_like_stock(family(model_type).to(device), device, 9, 4, max_new_tokens=12)


@recent
@pytest.mark.parametrize(
    ("model_type", "function"),
    [("qwen3_5_text", "torch_chunk_gated_delta_rule"), ("granitemoehybrid", "mamba2_chunk_scan")],
)
def test_a_hybrids_long_prefill_goes_to_its_own_function(device, monkeypatch, model_type, function):
    model, lengths = family(model_type).to(device), []
    inputs = on(device, tiny_inputs(200, 9))
    options = {**inputs, "max_new_tokens": 3, "return_dict_in_generate": True, "output_logits": True}
    expected, own = stock(model, **options), getattr(modeling := sys.modules[type(model).__module__], function)
    monkeypatch.setattr(modeling, function, lambda x, *args, **kw: lengths.append(x.shape[1]) or own(x, *args, **kw))
    sp.enable(model, None).generate(inputs["input_ids"][:1, :50], max_new_tokens=1)  # it leaves a state to start from
    assert is_close(torch.cat(model.generate(**options).logits), torch.cat(expected.logits), 1e-4)
    assert sp.last_stats(model).reused_tokens > 20
    assert len(lengths) == model.config.layer_types.count("linear_attention")
    assert min(lengths) > 128


def test_a_head_size_that_triton_does_not_take_is_reported_as_torch(device):
    assert_like_stock(model := tiny_model().to(device), device, 7)
    assert (sp.last_stats(model).backend, sp.last_stats(model).captured_passes) == ("torch", 0)


def test_a_later_turn_reuses_its_prefix(device):
    model = sp.enable(tiny_model(**WIDE, max_position_embeddings=600).to(device))
    first = model.generate(**on(device, tiny_inputs(200)), max_new_tokens=5)
    text = torch.cat([first, tiny_inputs(150, seed=1)["input_ids"].to(device)], 1)
    assert model.generate(text, max_new_tokens=8).equal(stock(model, inputs=text, max_new_tokens=8))
    assert sp.last_stats(model).reused_tokens > 200


@pytest.mark.parametrize("precision", ["bfloat16", "float16", "autocast"])
def test_16_bit_logits_are_close_to_stocks_in_a_later_turn(monkeypatch, precision):
    device, is_autocast = "cuda" if HAS_GPU else "cpu", precision == "autocast"
    monkeypatch.setattr(reference, "_LOWER_RIGHT_DEVICES", [device])
    settings = {"dtype": torch.float32 if is_autocast else getattr(torch, precision), "initializer_range": 0.05}
    model = sp.enable(tiny_model(**WIDE, **settings, max_position_embeddings=600).to(device), kernels=HAS_GPU)
    text = tiny_inputs(350)["input_ids"].to(device)
    with torch.autocast(device, torch.bfloat16, is_autocast), torch.no_grad():
        model.generate(text[:, :200], max_new_tokens=1)
        output = model.generate(text, max_new_tokens=30, tree_size=4, return_dict_in_generate=True, output_logits=True)
        expected = model(output.sequences).logits[0, 349:-1]
    assert is_close(torch.cat(output.logits), expected, 0.05)
    stats = sp.last_stats(model)
    assert (stats.reused_tokens, stats.captured_passes > 0) == (199, HAS_GPU and not is_autocast)


def test_cudnn_comes_back_when_the_last_user_has_left():
    with WITHOUT_CUDNN:
        with WITHOUT_CUDNN:
            pass
        assert not torch.backends.cuda.cudnn_sdp_enabled()
    assert torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize("kind", ["owl", "dlite"])
def test_heads(request, kind):
    model, options = tiny_model(), {**tiny_inputs(7), "max_new_tokens": 30}
    head = head_that_knows(kind, stock(model, **options)[0])
    device = request.getfixturevalue("device")
    options = {**on(device, tiny_inputs(7)), "max_new_tokens": 30}
    sp.enable(model.to(device), sp.OwlDrafter(head, spec=True) if kind == "owl" else sp.DLiteDrafter(head))
    assert model.generate(**options, tree_size=12).equal(stock(model, **options))
    assert sp.last_stats(model).accepted > 10


def with_eagle3(place, folder):
    return place(test_eagle3.target()), test_eagle3.plain_head()


def with_own_head(place, folder):
    model = shrunk_model("qwen3_5_text", **test_mtp.QWEN)
    return place(test_mtp.save_with_head(model, test_mtp.outside_head(model), folder)), None


def with_gemma4_assistant(place, folder):
    model = shrunk_model("gemma4_text")
    assistant = place(test_gemma4_assistant.assistant_for(model))
    return place(model), sp.Gemma4Drafter(assistant)


def with_draft_model(place, folder):
    return place(tiny_model(**WIDE)), sp.ModelDrafter(place(tiny_model(**WIDE, seed=1)))


@recent
@pytest.mark.parametrize(
    ("make", "name"),
    [(with_eagle3, "eagle3"), (with_own_head, "mtp"), (with_gemma4_assistant, "gemma4"), (with_draft_model, "model")],
)
def test_drafters_with_attention(device, tmp_path, make, name):
    model, drafter = make(lambda module: module.to(device), tmp_path)
    inputs = {key: value % 96 for key, value in on(device, tiny_inputs(9, 9)).items()}
    options = {**inputs, "max_new_tokens": 8}
    sp.enable(model, sp.load_drafter(model, drafter))
    assert model.generate(**options, tree_size=24).equal(stock(model, **options))
    assert sp.last_stats(model).by_drafter[name].drafted > 0


@recent
def test_an_image(device):
    model = test_media.multimodal("qwen3_vl")
    assert_drafts_like_stock(model.to(device), on(device, test_media.with_image(model)), max_new_tokens=10)


def test_compression_keeps_the_same_text_as_on_the_cpu(request, tokenizer):
    def compress(scorer):
        heads = HeadSet(model="tiny", layers=2, heads=4, ehpc=[(1, 0), (1, 3)], auto=[(0, 1), (1, 2)])
        text = " ".join(f"{' '.join(TEXT.split()[n : n + 6])}." for n in range(14))
        return sp.load_compressor(tokenizer, scorer=scorer, heads=heads, keep=0.4).compress(text, "which dog?").text

    expected = compress(tiny_model(**WIDE))
    assert compress(tiny_model(**WIDE).to(request.getfixturevalue("device"))) == expected


@pytest.mark.parametrize("kind", ["owl", "dlite"])
def test_training(device, kind, tmp_path):
    model, options = tiny_model(**WIDE).to(device), {**on(device, tiny_inputs(6)), "max_new_tokens": 20}
    sp.enable(model, train(model, kind, tmp_path / "head", epochs=1))
    assert model.generate(**options, tree_size=60).equal(stock(model, **options))
    assert sp.last_stats(model).accepted > 0


def spread_over(devices, model):
    first, second = devices
    placement = {"model.embed_tokens": first, "model.rotary_emb": first, "model.layers.0": first}
    return dispatch_model(model, placement | {"model.layers.1": second, "model.norm": second, "lm_head": second})


@pytest.mark.parametrize("name", ["greedy", "sampled with a penalty"])
@pytest.mark.parametrize("lengths", [(7,), (7, 3, 5)])
def test_a_model_on_two_devices(two_devices, name, lengths):
    model = spread_over(two_devices, tiny_model(**WIDE))
    assert model.device != model.lm_head.weight.device
    assert_like_stock(model, model.device, *lengths, **OPTIONS[name])


def test_two_devices_with_a_reused_prefix_and_a_cache(two_devices):
    model = sp.enable(spread_over(two_devices, tiny_model(**WIDE)))
    text = model.generate(**on(model.device, tiny_inputs(40)), max_new_tokens=5)
    longer = model.generate(text, max_new_tokens=5, return_dict_in_generate=True)
    assert sp.last_stats(model).reused_tokens > 40
    expected = stock(model, inputs=longer.sequences, max_new_tokens=5)
    assert model.generate(longer.sequences, max_new_tokens=5, **{CACHE: longer[CACHE]}).equal(expected)
    assert (sp.last_stats(model).fallback, sp.last_stats(model).prefilled_tokens) == (None, 1)


@pytest.mark.parametrize("kind", ["owl", "dlite"])
def test_two_devices_with_a_head_and_training(request, kind, tmp_path):
    head = head_that_knows(kind, stock(tiny_model(), **tiny_inputs(7), max_new_tokens=30)[0])
    model = spread_over(request.getfixturevalue("two_devices"), tiny_model())
    options = {**on(model.device, tiny_inputs(7)), "max_new_tokens": 30}
    known = sp.OwlDrafter(head, spec=True) if kind == "owl" else sp.DLiteDrafter(head)
    for drafter in (known, train(model, kind, tmp_path / "head", epochs=1)):
        assert sp.enable(model, drafter).generate(**options, tree_size=60).equal(stock(model, **options))
        assert sp.last_stats(model).accepted > 0


def test_a_head_with_attention_runs_beside_the_output_layer(two_devices):
    first, second = two_devices
    placement = dict.fromkeys(["model.embed_tokens", "model.rotary_emb"], first) | {
        "model.norm": second,
        "lm_head": second,
    }
    placement |= {f"model.layers.{index}": two_devices[index // 4] for index in range(8)}
    model, drafter = dispatch_model(test_eagle3.target(), placement), test_eagle3.plain_head()
    options = {"input_ids": test_eagle3.prompt(9).to(model.device), "max_new_tokens": 6}
    assert sp.enable(model, drafter).generate(**options, tree_size=24).equal(stock(model, **options))
    assert sp.last_stats(model).by_drafter["eagle3"].drafted > 0
    assert drafter._ready[1].device == model.lm_head.weight.device != model.device


def test_stocks_compiled_path_runs_where_passes_cannot_be_captured(device, monkeypatch):
    model, compiled, config = sp.enable(tiny_model().to(device)), [], CompileConfig()
    config._compile_all_devices = True
    monkeypatch.setattr(type(model), "get_compiled_call", lambda self, _: compiled.append(self) or self.__call__)
    options = {**on(device, tiny_inputs(6)), "max_new_tokens": 6, "compile_config": config}
    expected = model.generate(**options, **{CACHE: DynamicCache()})
    assert (sp.last_stats(model).fallback, compiled) == (None, [])
    with pytest.warns(UserWarning, match="stock's compiled"):
        assert model.generate(**options, cache_implementation="static").equal(expected)
    assert len(compiled) == 1


@pytest.mark.parametrize("name", ["kernels-community/flash-attn2", "kernels-community/vllm-flash-attn3"])
def test_flash_attention_from_the_hub_is_accelerated(model, name):
    options = {**tiny_inputs(6), "max_new_tokens": 8}
    expected = stock(model, **options)
    model.config._attn_implementation_internal = name
    assert sp.enable(model).generate(**options).equal(expected)
    assert sp.last_stats(model).fallback is None


@pytest.mark.skipif(not SWITCHES_EXPERTS, reason="the experts of this transformers choose for themselves")
def test_small_passes_gather_their_experts(device, monkeypatch):
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

    model, sizes = tiny_model("qwen3_moe").to(device), []
    batched = ALL_EXPERTS_FUNCTIONS["batched_mm"]
    noting = {
        "batched_mm": lambda module, states, *others: sizes.append(len(states)) or batched(module, states, *others)
    }
    monkeypatch.setattr(ALL_EXPERTS_FUNCTIONS, "_local_mapping", noting)
    sp.enable(model, None).generate(**on(device, tiny_inputs(20)), max_new_tokens=4)
    assert sizes == [1] * 6


def attend_to_a_chain(backend, device, past, count, window=None, sinks=None):
    query, key, value, *cache = device_check.random_like(
        torch.zeros(16, device=device), (count, 4), (count, 2), (count, 2), (2, past + count), (2, past + count)
    )
    layout = Layout([Segment(past, count)])
    return backend.attend(
        query, key, value, [Buffers(*cache)], layout, AttentionRule(0.25, window, sinks=sinks)
    ), layout


@pytest.fixture
def unfused():
    backend = TorchBackend()
    backend.may_fuse = False
    return backend


def test_a_prefill_after_a_long_prefix_is_one_call_without_a_mask(monkeypatch, unfused):
    device, masks, fused = "cuda" if HAS_GPU else "cpu", [], reference.scaled_dot_product_attention
    monkeypatch.setattr(reference, "_LOWER_RIGHT_DEVICES", [device])
    noting = lambda *args, **kwargs: masks.append(type(args[3]).__name__) or fused(*args, **kwargs)  # noqa: E731
    monkeypatch.setattr(reference, "scaled_dot_product_attention", noting)
    actual, expected = (attend_to_a_chain(backend, device, 900, 600)[0] for backend in (TorchBackend(), unfused))
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    assert masks == ["CausalBias"]


@pytest.mark.parametrize("has_sinks", [False, True])
@pytest.mark.parametrize("past", [0, 90, 900])
def test_a_prefill_repeats_no_keys_and_holds_no_scores(monkeypatch, unfused, past, has_sinks):
    device, calls, fused = "cuda" if HAS_GPU else "cpu", [], reference.scaled_dot_product_attention
    sinks = torch.linspace(-2, 7, 4, device=device) if has_sinks else None
    expected, _ = attend_to_a_chain(unfused, device, past, 300, sinks=sinks)
    monkeypatch.setattr(reference, "_LOWER_RIGHT_DEVICES", [device])
    monkeypatch.setattr(reference, "explicit_attention", None)
    noting = lambda *args, **kwargs: calls.append(args[1].stride(1)) or fused(*args, **kwargs)  # noqa: E731
    monkeypatch.setattr(reference, "scaled_dot_product_attention", noting)
    actual, _ = attend_to_a_chain(TorchBackend(), device, past, 300, sinks=sinks)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    assert calls == [0]


def test_the_blocks_of_a_sliding_window_share_their_mask(monkeypatch):
    made, visible = [], Segment.visible
    monkeypatch.setattr(Segment, "visible", lambda *args: made.append(args[1]) or visible(*args))
    blocked, _ = attend_to_a_chain(TorchBackend(), "cpu", 30, 1100, window=100)
    assert [block.start for block in made] == [0, 256, 1024]
    monkeypatch.setattr(reference, "_QUERIES_AT_ONCE", 2000)
    torch.testing.assert_close(blocked, attend_to_a_chain(TorchBackend(), "cpu", 30, 1100, window=100)[0])


def test_fused_attention_that_is_wrong_on_a_device_is_avoided(simulated, monkeypatch, unfused):
    fused, backend = reference._fused_attention, device_check.CheckedTorchBackend()
    monkeypatch.setattr(
        reference, "_fused_attention", lambda query, *others: fused(query, *others) + (not query.is_cpu)
    )
    with pytest.warns(UserWarning, match="fused attention"):
        actual, _ = attend_to_a_chain(backend, SIMULATED[0], 40, 5)
    assert actual.equal(attend_to_a_chain(unfused, SIMULATED[0], 40, 5)[0])


def test_the_simulation_refuses_what_hardware_would(simulated):
    first, second = (torch.arange(3, device=device) for device in SIMULATED)
    for mistake in (lambda: first + second, lambda: first[second], lambda: first + torch.arange(3), first.numpy):
        with pytest.raises((RuntimeError, TypeError)):
            mistake()
    assert (first.to(second) + second).device == SIMULATED[1]
    assert (first[[1, 2]].tolist(), simulated.reads) == ([1, 2], ["tolist"])
