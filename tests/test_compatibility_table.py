"""Runs every row of docs/compatibility.md."""

import copy
import re
from pathlib import Path

import peft
import pytest
import torch
from parity import ours
from shrunk import shrunk_model
from test_families import DYNAMIC, LONGROPE, encoder_decoder
from test_media import multimodal, with_image
from test_options import ACCELERATED, FALLBACK
from test_quantised_models import dense
from test_setups import lora, offloaded_model, quantised, with_replaced_forward
from test_unlisted_models import future
from tiny import tiny_inputs, tiny_model
from transformers import DynamicCache

import hf_specprefill as sp
from hf_specprefill.compat.versions import CACHE, CAN_PATCH_RECURRENCES

pytestmark = pytest.mark.filterwarnings("ignore:hf_specprefill is using stock")

PAGE = (Path(__file__).parents[1] / "docs/compatibility.md").read_text(encoding="utf-8")
ROWS = {name.replace("`", ""): path for name, path in re.findall(r"^\| (.+?) \| (accelerated|fallback) \|", PAGE, re.M)}


class Eager(sp.Drafter, sp.Source):
    def start(self, prompt, target):
        return [self]

    def guess(self, context, depth):
        return [("guess", [1], [1.0])]


def changed(model, change):
    change(model)
    return model


OPTIONS = {
    **ACCELERATED,
    **FALLBACK,
    "num_return_sequences": {"num_return_sequences": 2, "do_sample": True},
    "max_time": {"max_time": 60.0},
    "logits_processor": {"logits_processor": [lambda ids, scores: scores]},
    "guidance_scale": {"guidance_scale": 2.0},
    "a cache passed in": {CACHE: DynamicCache()},
    "a left-padded batch": tiny_inputs(5, 3),
    "a right-padded batch": {name: value.flip(1) for name, value in tiny_inputs(5, 3).items()},
    "a stock assistant_model": {"assistant_model": tiny_model(), "tree_size": None},
    "inputs_embeds": {"inputs_embeds": torch.zeros(1, 5, 48)},
    "custom_generate": {"custom_generate": lambda model, ids, **_: ids},
    "longrope that may cross its threshold": {"max_new_tokens": 14},
    "dynamic scaling that may pass it": {"max_new_tokens": 14},
}
MODELS = {
    "an unknown option": lambda _: changed(tiny_model(), lambda model: setattr(model.generation_config, "novel", 1)),
    "fixed rotary scaling": lambda _: tiny_model(
        rope_parameters={"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}
    ),
    "longrope on one side of its threshold": lambda _: tiny_model("phi3", **LONGROPE),
    "longrope that may cross its threshold": lambda _: tiny_model("phi3", **LONGROPE),
    "dynamic scaling within the original window": lambda _: tiny_model(**DYNAMIC),
    "dynamic scaling that may pass it": lambda _: tiny_model(**DYNAMIC),
    "convolution or recurrent layers": lambda _: tiny_model("lfm2", layer_types=["conv", "full_attention"]),
    "encoder-decoder": lambda _: encoder_decoder(),
    "other linear attention": lambda _: shrunk_model("jamba"),
    "images or audio": lambda _: multimodal("gemma3"),
    "an unlisted type that passes the probe": lambda _: future(),
    "an unlisted type that does not": lambda _: tiny_model("bloom"),
    "LoRA": lambda _: peft.get_peft_model(tiny_model(), lora()),
    "PEFT prompt learning": lambda _: peft.get_peft_model(
        tiny_model(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    ),
    "quantize or load_gguf": lambda _: sp.quantize(dense()),
    "bitsandbytes 4-bit": lambda folder: quantised(folder, load_in_4bit=True),
    "bitsandbytes 8-bit without outliers": lambda folder: quantised(folder, load_in_8bit=True, llm_int8_threshold=0.0),
    "bitsandbytes 8-bit with outliers": lambda folder: quantised(folder, load_in_8bit=True),
    "FP8 or compressed-tensors": lambda _: changed(
        tiny_model(), lambda model: setattr(model, "quantization_method", "fp8")
    ),
    "other quantisation": lambda _: changed(
        tiny_model(), lambda model: setattr(model, "quantization_method", "fouroversix")
    ),
    "device_map with offload": lambda folder: offloaded_model(folder, "model.layers.1"),
    "torch.compile": lambda _: torch.compile(tiny_model(), backend="eager"),
    "deepcopy": lambda _: copy.deepcopy(sp.enable(tiny_model())),
    "forward hooks": lambda _: changed(tiny_model(), lambda model: model.register_forward_hook(lambda *_: None)),
    "a replaced forward": lambda _: with_replaced_forward(tiny_model()),
    "training mode with dropout": lambda _: tiny_model("gpt2").train(),
}
RECENT = ("convolution or recurrent layers", "other linear attention", "images or audio")
INLINE = "load_drafter inside the first call"


def test_the_page_lists_every_case():
    assert set(ROWS) == {*OPTIONS, *MODELS, INLINE}


@pytest.mark.usefixtures("models_stay_as_they_were")
@pytest.mark.parametrize("name", ROWS)
def test_row(name, tmp_path):
    if name in RECENT and not CAN_PATCH_RECURRENCES:
        pytest.skip("this needs transformers 5.27")
    model = MODELS[name](tmp_path) if name in MODELS else tiny_model(attention="eager")
    options = {**tiny_inputs(5), "max_new_tokens": 6, "tree_size": 3, **OPTIONS.get(name, {})}
    options |= with_image(model) if name == "images or audio" else {}
    tree_size = options.pop("tree_size")
    torch.manual_seed(0)
    expected = sp.disable(model).generate(**copy.deepcopy(options))
    if name == INLINE:
        torch.manual_seed(0)
        output = model.generate(**options, assistant_model=sp.load_drafter(model, Eager()))
    else:
        output = ours(sp.enable(model, Eager()), **options, tree_size=tree_size)
    assert getattr(output, "sequences", output).equal(getattr(expected, "sequences", expected))
    stats = sp.last_stats(model)
    paths = {(True, True): "accelerated", (False, False): "fallback"}
    assert paths[stats.fallback is None, stats.drafted > 0] == ROWS[name]
