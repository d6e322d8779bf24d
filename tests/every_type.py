"""Compares a tiny model of every causal type in transformers with stock generation.

Run as a script, it writes docs/model-types.md. Given config.json files, it says what each model would do at full size.
"""

import copy
import json
import sys
import textwrap
import warnings
from collections import defaultdict
from pathlib import Path

import torch
import transformers
from parity import Scripted, ours, stock
from shrunk import GEMMA_4_EXPERTS, shrunk_model
from tiny import tiny_inputs
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import hf_specprefill as sp
from hf_specprefill.errors import Unsupported
from hf_specprefill.integration.install import attachment_of
from hf_specprefill.models.decoder import describe_decoder
from hf_specprefill.models.families import check_parts, is_listed
from hf_specprefill.models.layers import describe_layers
from hf_specprefill.models.settings import check_settings

PAGE = Path(__file__).parents[1] / "docs/model-types.md"
MULTIMODAL = ["idefics3", "llava", "mistral3", "qwen2_5_vl", "qwen2_vl", "qwen3_vl", "qwen3_vl_moe", "smolvlm"]
TYPES = sorted({*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *MULTIMODAL})
ONE_CALL, VIEW, UNBUILT = "One native call", "The model's own layers, on the kernels", "Not tried"
# For published models, the settings in which their configs differ from their type's default, sizes apart.
PUBLISHED = {
    "Gemma 4 26B-A4B": (
        "gemma4",
        {
            "text": {
                **GEMMA_4_EXPERTS,
                "attention_k_eq_v": True,
                "num_global_key_value_heads": 1,
                "num_kv_shared_layers": 0,
                "hidden_size_per_layer_input": 0,
            }
        },
    ),
    "MiMo-V2-Flash": ("mimo_v2_flash", {"sliding_window_size": 128, "attention_chunk_size": 128}),
    "Nemotron 3 Nano and 3.5 Lightning": ("nemotron_h", {"routed_scaling_factor": 2.5, "num_nextn_predict_layers": 1}),
    "Nemotron-H with latent experts": ("nemotron_h", {"moe_latent_size": 32}),
}

_INTRODUCTION = """\
# Model types

`python tests/every_type.py` writes this page, and a test checks it. On transformers {version}, it shrinks the default
config of each causal model type and of some multimodal ones, gives the model random weights, and compares a padded
batch with stock generation in fp32. {n_accelerated} types are accelerated. The others give stock's tokens through a
fallback. Other settings can lead a model to another path, which `hf-specprefill check MODEL` shows.
[Compatibility](compatibility.md#families) says which families have been tried with real weights.
"""
_PUBLISHED = """\
## Published models

These are shrunk in the same way, with the settings in which their configs differ from the default. The published
configs of gpt-oss, Qwen3.5, Qwen3-VL, MiniMax-M2.5, DeepSeek-V3.2, DeepSeek-V4-Flash and GLM-5.2 take their type's
path. A checkpoint that transformers keeps in FP8 or MXFP4 runs on its own layers.
`python tests/every_type.py config.json` tells the path of any config without its weights.

| Model | Type | Path |
|---|---|---|
"""


def outcome(model_type, **settings):
    """The path that a type takes, or the reason for its fallback. It fails if the tokens are not stock's."""
    inputs = tiny_inputs(11, 4)
    options = {**inputs, "max_new_tokens": 10, "return_dict_in_generate": True, "output_logits": True}
    try:
        model = shrunk_model(model_type, **settings)
        expected = stock(copy.deepcopy(model), **options)
    except Exception:  # the shrunk config does not fit together, or stock generation cannot run the model
        return UNBUILT
    actual = ours(sp.enable(model, Scripted(expected.sequences, 11)), **options, tree_size=8)
    assert actual.sequences.equal(expected.sequences)
    torch.testing.assert_close(actual.logits, expected.logits, atol=1e-3, rtol=1e-3)
    stats = sp.last_stats(model)
    if stats.fallback is not None:
        return stats.fallback.replace(f" {model.config.model_type!r}", "").partition(" (")[0]
    assert 0 < stats.accepted < stats.drafted
    return ONE_CALL if "one native call" in attachment_of(model).engine.get(model).description else VIEW


def outcome_at_full_size(path):
    """Without weights, so neither the probe nor the native call's own comparison can run. They count as unpacked."""
    settings = json.loads(Path(path).read_text(encoding="utf-8"))
    quantisation = settings.pop("quantization_config", {})
    config = transformers.AutoConfig.for_model(**settings)
    auto = (
        transformers.AutoModelForCausalLM
        if config.get_text_config() is config
        else transformers.AutoModelForImageTextToText
    )
    with torch.device("meta"):
        model = auto.from_config(config).eval()
    model.quantization_method = quantisation.get("quant_method")
    try:
        check_parts(model), describe_layers(model), is_listed(model) or check_settings(config)
    except Unsupported as reason:
        return str(reason)
    return ONE_CALL if describe_decoder(model) else VIEW


def page(outcomes, published):
    types = defaultdict(list)
    for model_type, path in sorted(outcomes.items()):
        types[path].append(f"`{model_type}`")
    version = ".".join(transformers.__version__.split(".")[:2])
    parts = [_INTRODUCTION.format(version=version, n_accelerated=len(types[ONE_CALL] + types[VIEW]))]
    rows = [f"| {name} | {PUBLISHED[name][0]} | {path} |\n" for name, path in published.items()]
    parts.append(_PUBLISHED + "".join(rows))
    for path in (ONE_CALL, VIEW):
        parts.append(f"## {path}\n\n{textwrap.fill(' '.join(types.pop(path)), 120, break_on_hyphens=False)}\n")
    unbuilt = textwrap.fill(" ".join(types.pop(UNBUILT)), 120, break_on_hyphens=False)
    rows = [f"| {reason} | {' '.join(names)} |\n" for reason, names in sorted(types.items())]
    parts.append("## Fallback\n\n| Reason | Types |\n|---|---|\n" + "".join(rows))
    parts.append(
        f"## {UNBUILT}\n\nThese could not be built or run at that size. They are probed on first use.\n\n{unbuilt}\n"
    )
    return "\n".join(parts)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for name in sys.argv[1:]:
        print(f"{Path(name).name}: {outcome_at_full_size(name)}")
    if not sys.argv[1:]:
        published = {name: outcome(kind, **settings) for name, (kind, settings) in PUBLISHED.items()}
        PAGE.write_text(page({model_type: outcome(model_type) for model_type in TYPES}, published), encoding="utf-8")
