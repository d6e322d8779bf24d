"""What `generate` does around a compressor: only the forward pass sees the shorter prompt."""

import pytest
import torch
from parity import Recorder, stock
from tiny import tiny_inputs
from transformers import DynamicCache

import hf_specprefill as sp
from hf_specprefill.compat.versions import CACHE
from hf_specprefill.compression import CompressedPrompt, CompressionReport

pytestmark = pytest.mark.filterwarnings("ignore:hf_specprefill is using stock")


class EveryOther:
    """Keeps every other token, counting back from the last."""

    def __init__(self, original_positions=False):
        self.original_positions = original_positions

    def compress_ids(self, token_ids, *, question=None, new_tokens=0):
        kept = list(range(len(token_ids)))[::-2][::-1]
        report = CompressionReport(question=question, spans=[])
        return CompressedPrompt([token_ids[i] for i in kept], kept if self.original_positions else None, report)


def shortened(inputs):
    return {name: value[:, 1::2] for name, value in inputs.items()}


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"do_sample": True, "num_return_sequences": 2}], ids=str)
def test_each_row_is_compressed(model, options):
    inputs = tiny_inputs(12, 8)
    expected = stock(model, **shortened(inputs), max_new_tokens=10, **options)
    torch.manual_seed(0)
    output = sp.enable(model).generate(
        **inputs, max_length=22, prompt_compressor=EveryOther(), question=["a", "b"], **options
    )
    copies = len(output) // 2
    assert output[:, :12].equal(inputs["input_ids"].repeat_interleave(copies, 0))
    assert output[:, 12:].equal(expected[:, 6:])
    stats = sp.last_stats(model)
    assert [report.question for report in stats.compression] == ["a", "b"]
    assert stats.prompt_tokens == 2 * stats.prefilled_tokens > 0
    assert (stats.fallback is None) == ("num_beams" not in options)


@pytest.mark.parametrize("falls_back", [False, True])
@pytest.mark.parametrize("original_positions", [False, True])
def test_everything_else_sees_the_callers_prompt(model, falls_back, original_positions):
    inputs, streamer, seen = tiny_inputs(12), Recorder(), []
    positions = {"position_ids": torch.arange(1, 12, 2)[None]} if original_positions else {}
    expected = stock(model, **shortened(inputs), **positions, max_new_tokens=5)
    output = sp.enable(model, compressor=EveryOther(original_positions)).generate(
        **inputs,
        max_new_tokens=5,
        streamer=streamer,
        logits_processor=[lambda ids, scores: seen.append(ids.tolist()) or scores],
        return_dict_in_generate=True,
        output_hidden_states=falls_back,
    )
    assert output.sequences[:, 12:].equal(expected[:, 6:])
    assert seen == [output.sequences[:, :end].tolist() for end in range(12, 17)]
    assert streamer.puts[0] == inputs["input_ids"].tolist()
    assert output.get(CACHE) is None
    assert (sp.last_stats(model).fallback is not None) == falls_back


def test_a_default_compressor_can_be_turned_off(model):
    options = {**tiny_inputs(12), "max_new_tokens": 5}
    assert (
        sp.enable(model, compressor=EveryOther())
        .generate(**options, prompt_compressor=False, question="Why?")
        .equal(stock(model, **options))
    )
    assert sp.last_stats(model).compression is None


def test_inputs_that_a_compressor_cannot_serve(model):
    inputs, cache = tiny_inputs(12), DynamicCache(config=model.config)
    model(inputs["input_ids"][:, :5], **{CACHE: cache})
    sp.enable(model, compressor=EveryOther())
    for extra in ({CACHE: cache}, {"position_ids": torch.arange(12)[None]}, {"inputs_embeds": torch.zeros(1, 12, 48)}):
        with pytest.raises(ValueError, match="cannot be combined"):
            model.generate(**inputs, **extra, max_new_tokens=2)
