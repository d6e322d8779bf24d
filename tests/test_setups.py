"""Adapters, quantisation, offloading, compilation, training and threads."""

import gc
import random
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
from parity import Scripted, assert_drafts_like_stock, assert_falls_back, stock
from tiny import tiny_inputs, tiny_model
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, TextIteratorStreamer

import hf_specprefill as sp
from hf_specprefill.integration.install import attachment_of

pytestmark = [
    pytest.mark.filterwarnings("ignore:hf_specprefill is using stock"),
    pytest.mark.usefixtures("models_stay_as_they_were"),
]

OPTIONS = {**tiny_inputs(8), "max_new_tokens": 16}


def lora(**options):
    return peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules=["q_proj", "down_proj"], init_lora_weights=False, **options
    )


def drafted_and_plain(wrapper):
    """A wrapper's answer through our loop, after checking it against the same wrapper without us."""
    sp.disable(wrapper)
    expected = wrapper.generate(**OPTIONS)
    sp.enable(wrapper, Scripted(expected, 8))
    assert wrapper.generate(**OPTIONS, tree_size=8).equal(expected)
    assert sp.last_stats(wrapper).accepted > 0
    return tuple(expected[0].tolist())


def test_lora_active_switched_disabled_and_merged(model):
    adapted = peft.get_peft_model(model, lora()).eval()
    adapted.add_adapter("second", lora())
    answers = [drafted_and_plain(adapted)]
    adapted.set_adapter("second")
    switched = adapted.generate(**OPTIONS)  # still enabled from before the switch
    answers.append(drafted_and_plain(adapted))
    with adapted.disable_adapter():
        answers.append(drafted_and_plain(adapted))
    assert len(set(answers)) == 3
    assert drafted_and_plain(adapted.merge_and_unload()) == answers[1] == tuple(switched[0].tolist())


@pytest.mark.parametrize(
    ("config", "options"),
    [
        (peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3), {}),
        (peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3), {}),
        (lora(alora_invocation_tokens=OPTIONS["input_ids"][0, 4:6].tolist()), {}),
        (lora(), {"adapter_names": ["__base__"]}),
    ],
    ids=["prompt tuning", "prefix tuning", "aLoRA", "adapter by row"],
)
def test_adapters_that_act_outside_forward_fall_back(model, config, options):
    adapted = peft.get_peft_model(model, config).eval()
    expected = adapted.generate(**OPTIONS, **options)
    assert sp.enable(adapted).generate(**OPTIONS, **options).equal(expected)
    assert "PEFT" in sp.last_stats(adapted).fallback


def quantised(folder, **options):
    tiny_model(hidden_size=64, intermediate_size=128, head_dim=16).save_pretrained(folder)
    return AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=BitsAndBytesConfig(**options), device_map="cpu"
    )


@pytest.mark.parametrize("options", [{"load_in_4bit": True}, {"load_in_8bit": True, "llm_int8_threshold": 0.0}])
def test_bitsandbytes(tmp_path, options):
    model = quantised(tmp_path, **options)
    assert type(model.model.layers[0].mlp.up_proj) is not torch.nn.Linear
    assert_drafts_like_stock(model, tiny_inputs(8), max_new_tokens=10)


def test_int8_with_outliers_falls_back(tmp_path):
    assert_falls_back(quantised(tmp_path, load_in_8bit=True), "outlier", **tiny_inputs(8))


def test_unknown_quantisation_falls_back(model):
    model.quantization_method = "fouroversix"
    assert_falls_back(model, "fouroversix quantisation", **tiny_inputs(8))


def offloaded_model(folder, offloaded):
    tiny_model().save_pretrained(folder)
    parts = ["model.embed_tokens", "model.layers.0", "model.layers.1", "model.norm", "model.rotary_emb", "lm_head"]
    device_map = {part: "disk" if part == offloaded else "cpu" for part in parts}
    return AutoModelForCausalLM.from_pretrained(folder, device_map=device_map, offload_folder=folder / "offload")


@pytest.mark.parametrize("offloaded", ["model.layers.1", "model.embed_tokens"])
def test_offload_to_disk(tmp_path, offloaded):
    model = offloaded_model(tmp_path, offloaded)
    assert any(parameter.is_meta for parameter in model.parameters())
    assert_drafts_like_stock(model, tiny_inputs(8, 5))


def test_compiled_models(model):
    expected = tuple(stock(model, **OPTIONS)[0].tolist())
    assert drafted_and_plain(torch.compile(model, backend="eager")) == expected
    model.forward = torch.compile(model.forward, backend="eager")
    sp.enable(model, Scripted(torch.tensor([expected]), 8))
    assert tuple(model.generate(**OPTIONS, tree_size=8)[0].tolist()) == expected
    assert sp.last_stats(model).accepted > 0


def with_replaced_forward(model):
    attention = model.model.layers[0].self_attn
    forward = attention.forward
    attention.forward = lambda *args, **kwargs: forward(*args, **kwargs)
    return model


def test_a_replaced_forward_falls_back(model):
    assert_falls_back(with_replaced_forward(model), "has been replaced", **tiny_inputs(8))


def test_hooks_run(model):
    model.model.layers[0].mlp.register_forward_hook(lambda module, args, output: output * 0.5)
    assert_drafts_like_stock(model, tiny_inputs(8), return_dict_in_generate=True, output_logits=True)


@pytest.mark.parametrize("context", [torch.inference_mode, lambda: torch.autocast("cpu", torch.float16)])
def test_inference_mode_and_autocast(model, context):
    with context():
        assert_drafts_like_stock(model, tiny_inputs(8), max_new_tokens=8)


def test_training_and_saving_an_enabled_model(model, tmp_path):
    before = sp.enable(model).generate(**OPTIONS)
    optimiser = torch.optim.SGD(model.train().parameters(), lr=1.0)
    model(OPTIONS["input_ids"], labels=OPTIONS["input_ids"]).loss.backward()
    optimiser.step()
    after = model.generate(**OPTIONS)
    assert sp.last_stats(model).fallback is None
    assert not after.equal(before)
    model.save_pretrained(tmp_path)
    assert AutoModelForCausalLM.from_pretrained(tmp_path).generate(**OPTIONS).equal(after)


def test_dropout_falls_back():
    assert_falls_back(tiny_model("gpt2").train(), "model.eval()", **tiny_inputs(8))


def test_text_iterator_streamer(model, tokenizer):
    def stream(generate, **options):
        streamer = TextIteratorStreamer(tokenizer, skip_prompt=True, timeout=60)
        thread = threading.Thread(target=generate, kwargs={**OPTIONS, **options, "streamer": streamer})
        thread.start()
        pieces = list(streamer)
        thread.join()
        return pieces

    expected = stream(model.generate)
    sp.enable(model, Scripted(stock(model, **OPTIONS), 8))
    assert stream(model.generate, tree_size=8) == expected
    assert sp.last_stats(model).accepted > 0  # this thread made no call, so it sees the model's latest


def test_threads_share_models_and_a_drafter():
    drafter = sp.HybridDrafter(sp.SuffixDrafter(memory=200), sp.RecyclingDrafter(memory=200))
    models = [sp.enable(tiny_model(seed=seed), drafter) for seed in range(2)]
    jobs = [(models[n % 2], {**tiny_inputs(4 + n, seed=n), "max_new_tokens": 20 + n}) for n in range(6)]
    expected = [stock(model, **options) for model, options in jobs]
    barrier = threading.Barrier(len(jobs))

    def work(n):
        model, options = jobs[n]
        drafted = 0
        for _ in range(3):
            output = model.generate(**options, tree_size=6)
            barrier.wait(60)
            stats = sp.last_stats(model)
            assert output.equal(expected[n])
            assert (stats.prompt_tokens, stats.new_tokens) == (4 + n, 20 + n)
            drafted += stats.drafted
        return drafted

    with ThreadPoolExecutor(len(jobs)) as pool:
        assert all(pool.map(work, range(len(jobs))))


@pytest.mark.parametrize("models_stay_as_they_were", [None])
def test_memory_levels_off_over_a_thousand_mixed_calls(models_stay_as_they_were):
    model, limit, kept, reused = tiny_model(num_hidden_layers=1), 40_000, [0] * 1000, 0
    sp.enable(model, sp.load_drafter(model, memory=500), prefix_cache=limit)
    generator, drafted, interrupted = random.Random(0), 0, 0

    def interrupt(ids, scores):
        if generator.random() < 0.4:
            raise KeyboardInterrupt
        return scores

    def held():
        sp.clear_cache(model)  # what it holds is followed apart, in bytes
        gc.collect()
        tensors = sum(type(thing) is torch.Tensor for thing in gc.get_objects())
        return len(gc.get_objects()), tensors, tracemalloc.get_traced_memory()[0]

    kinds = [{}, {"do_sample": True}, {"tree_size": 6}, {"logits_processor": [interrupt]}, {"draft_text": [1, 2, 3]}]
    kinds += [{"return_dict_in_generate": True, "output_scores": True}, {"num_beams": 2}]
    try:
        for call in range(1000):
            if call == 600:
                tracemalloc.start()
            if call == 800:  # by now, what the drafter holds was allocated under tracing
                warm = held()
            lengths = [generator.randint(1, 20) for _ in range(generator.randint(1, 2))]
            try:
                model.generate(**tiny_inputs(*lengths, seed=call // 2), max_new_tokens=5, **generator.choice(kinds))
            except KeyboardInterrupt:
                interrupted += 1
            drafted += sp.last_stats(model).drafted
            reused += sp.last_stats(model).reused_tokens
            kept[call] = sum(entry.state().nbytes for entry in attachment_of(model).prefixes._entries)
        objects, tensors, size = (now - before for now, before in zip(held(), warm, strict=True))
    finally:
        tracemalloc.stop()
    assert drafted > 1000
    assert interrupted > 50
    assert reused > 1000
    assert 0.8 * limit < min(kept[100:800]) <= max(kept) <= limit
    assert objects < 400
    assert tensors <= 2
    assert size < 100_000
