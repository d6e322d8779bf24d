"""Compares a tiny model of every causal type in transformers with stock generation.

Run as a script, it writes docs/model-types.md.
"""

import copy
import textwrap
import warnings
from collections import defaultdict
from pathlib import Path

import torch
import transformers
from parity import Scripted, ours, stock
from shrunk import shrunk_model
from tiny import tiny_inputs
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import hf_specprefill as sp
from hf_specprefill.integration.install import attachment_of

PAGE = Path(__file__).parents[1] / "docs/model-types.md"
MULTIMODAL = ["idefics3", "llava", "mistral3", "qwen2_5_vl", "qwen2_vl", "qwen3_vl", "qwen3_vl_moe", "smolvlm"]
TYPES = sorted({*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *MULTIMODAL})
ONE_CALL, VIEW, UNBUILT = "One native call", "The model's own layers, on the kernels", "Not tried"

_INTRODUCTION = """\
# Model types

`python tests/every_type.py` writes this page, and a test checks it. On transformers {version}, it shrinks the default
config of each causal model type and of some multimodal ones, gives the model random weights, and compares a padded
batch with stock generation in fp32. {n_accelerated} types are accelerated. The others give stock's tokens through a
fallback. Other settings can lead a model to another path, which `hf-specprefill check MODEL` shows.
[Compatibility](compatibility.md#families) says which families have been tried with real weights.
"""


def outcome(model_type):
    """The path that a type takes, or the reason for its fallback. It fails if the tokens are not stock's."""
    inputs = tiny_inputs(11, 4)
    options = {**inputs, "max_new_tokens": 10, "return_dict_in_generate": True, "output_logits": True}
    try:
        model = shrunk_model(model_type)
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


def page(outcomes):
    types = defaultdict(list)
    for model_type, path in sorted(outcomes.items()):
        types[path].append(f"`{model_type}`")
    version = ".".join(transformers.__version__.split(".")[:2])
    parts = [_INTRODUCTION.format(version=version, n_accelerated=len(types[ONE_CALL] + types[VIEW]))]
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
    PAGE.write_text(page({model_type: outcome(model_type) for model_type in TYPES}), encoding="utf-8")
