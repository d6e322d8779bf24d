"""`generate` is accelerated inside the wrappers that trainers put on a model, and gives what stock gives in them."""

import copy
import functools
import re
import runpy
import sys

import peft
import pytest
import torch
from accelerate import Accelerator, cpu_offload
from accelerate.state import AcceleratorState
from manual import ROOT, TEMPLATE
from parity import assert_drafts_like_stock, assert_falls_back, ours, stock
from tiny import tiny_inputs, tiny_model, tiny_tokenizer

import hf_specprefill as sp
from hf_specprefill.engine.cache.state import SequenceState
from hf_specprefill.engine.engine import Engine
from hf_specprefill.engine.passes import PassOptions
from hf_specprefill.kernels.reference import is_close

pytestmark = pytest.mark.filterwarnings("ignore:hf_specprefill is using stock")

LOGITS = {"return_dict_in_generate": True, "output_logits": True}


@pytest.fixture(autouse=True)
def fresh_accelerator(monkeypatch):
    """accelerate keeps its precision for the whole process, and TRL would report each trainer to the Hub."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")
    AcceleratorState._reset_state(reset_partial_state=True)
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


def in_mixed_precision(model):
    return Accelerator(cpu=True, mixed_precision="bf16").prepare_model(model, device_placement=False)


def with_fused_head(model):
    pytest.importorskip("trl.trainer.utils").add_fused_lm_head(model)
    return model


@pytest.mark.parametrize(
    "wrap", [lambda model: model, with_fused_head, cpu_offload], ids=["alone", "around TRL's", "around offloading"]
)
def test_mixed_precision_is_honoured(model, wrap):
    options = {**tiny_inputs(8), "max_new_tokens": 8, **LOGITS}
    in_fp32 = stock(model, **options).logits[0]
    expected = stock(in_mixed_precision(wrap(model)), **options)
    output, stats = ours(sp.enable(model), **options, tree_size=4), sp.last_stats(model)
    assert (stats.fallback, stats.backend) == (None, "torch")
    assert stats.drafted > 0
    logits = torch.cat(output.logits)
    with torch.no_grad():
        assert is_close(logits, model(output.sequences).logits[0, 7:-1], 0.08)
    assert logits.dtype == torch.float32
    assert logits.equal(logits.bfloat16().float())
    assert (output.logits[0] - expected.logits[0]).norm() < (in_fp32 - expected.logits[0]).norm() / 2


def test_a_model_that_accelerate_has_unwrapped_runs_on_the_kernels_again(model):
    in_mixed_precision(sp.enable(model)).generate(**tiny_inputs(8), max_new_tokens=2)
    Accelerator(cpu=True, mixed_precision="bf16").unwrap_model(model, keep_fp32_wrapper=False)
    assert_drafts_like_stock(model, tiny_inputs(8), **LOGITS)
    assert sp.last_stats(model).backend.startswith("cpu-")


def test_the_wrapper_of_trl_and_the_hook_of_checkpointing_leave_the_native_stack(model):
    with_fused_head(model).train().enable_input_require_grads()
    assert_drafts_like_stock(model, tiny_inputs(8, 5), **LOGITS)
    assert (engine := Engine(model)).is_exact
    assert not engine.extend(SequenceState(), [1], PassOptions(tapped=[1])).hidden_states[1].requires_grad


@pytest.mark.parametrize("is_inside", [False, True])
def test_an_unknown_wrapper_falls_back_beside_a_known_one(model, is_inside):
    forward = (model if is_inside else in_mixed_precision(model)).forward
    model.forward = functools.update_wrapper(lambda *args, **kwargs: forward(*args, **kwargs), type(model).forward)
    assert_falls_back(in_mixed_precision(model) if is_inside else model, "has been replaced", **tiny_inputs(8))


def test_autocast_around_a_part_falls_back(model):
    in_mixed_precision(model.model)
    assert_falls_back(model, "has been replaced", **tiny_inputs(8))


def test_a_copy_whose_wrapper_calls_the_original_falls_back(model):
    other = copy.deepcopy(with_fused_head(model))
    other.lm_head.weight.data.neg_()
    assert_falls_back(other, "has been replaced", **tiny_inputs(8))


@pytest.mark.parametrize("form", ["fp32", "bf16", "LoRA"])
def test_two_steps_of_grpo_give_stocks_rollouts(form, tokenizer, tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")

    def train(is_enabled):
        model, rollouts = tiny_model(eos_token_id=0, vocab_size=len(tokenizer), initializer_range=0.1), []

        def reward(completion_ids, **_):
            rollouts.append(completion_ids)
            if is_enabled:
                stats = sp.last_stats(model)
                assert (stats.fallback, stats.backend.startswith("cpu-")) == (None, form != "bf16")
                assert 0 < stats.reused_tokens <= stats.prompt_tokens * 3 / 4  # only within the group
            return [float(sum(tokens)) for tokens in completion_ids]

        settings = trl.GRPOConfig(
            str(tmp_path),
            max_steps=2,
            learning_rate=1e-2,
            per_device_train_batch_size=4,
            num_generations=4,
            max_completion_length=8,
            use_cpu=True,
            bf16=form == "bf16",
            report_to=[],
            save_strategy="no",
            disable_tqdm=True,
        )
        trl.GRPOTrainer(
            sp.enable(model) if is_enabled else model,
            reward,
            args=settings,
            train_dataset=datasets.Dataset.from_list([{"prompt": "the quick brown fox " * 6}] * 2),
            processing_class=tokenizer,
            peft_config=peft.LoraConfig(task_type="CAUSAL_LM") if form == "LoRA" else None,
        ).train()
        return rollouts

    expected, actual = train(is_enabled=False), train(is_enabled=True)
    assert len(expected) == len(actual) == 2
    if form == "bf16":  # rounding may change a sampled token, and with it all that follows
        expected, actual = ([tokens[0] for tokens in steps[0]] for steps in (expected, actual))
    assert actual == expected


def test_checkpointing_that_stays_on_in_training_mode_falls_back(model):
    getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)()
    assert_falls_back(model.train(), "gradient checkpointing", **tiny_inputs(8), use_cache=False)
    assert_drafts_like_stock(model.eval(), tiny_inputs(8))


def test_the_example(tmp_path, monkeypatch, capsys):
    pytest.importorskip("trl")
    (tokenizer := tiny_tokenizer()).chat_template = TEMPLATE
    for part in (tiny_model(eos_token_id=0, vocab_size=len(tokenizer)), tokenizer):
        part.save_pretrained(tmp_path / "model")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["grpo.py", "model"])
    runpy.run_path(str(ROOT / "examples/grpo.py"), run_name="__main__")
    assert len(re.findall(r"ran on (?!stock)\S+, and reused [1-9]", capsys.readouterr().out)) == 2
