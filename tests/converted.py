"""Tiny random models of every GGUF architecture, written by llama.cpp's own converter and compared with the originals.

Usage: converted.py LLAMA_CPP [--write | --quantise TYPE] [NAME ...]

LLAMA_CPP is a folder with llama.cpp's sources, whose converter needs the sentencepiece package. Alone, the script
checks that `load_gguf` gives each original's logits from a file in F32. `--write` also stores those files and logits
in `tests/converted/`, for `test_gguf_architectures.py`. `--quantise Q4_K_M` makes wider models, quantises them with
llama.cpp, and compares our logits with its own. That needs llama-cpp-python.
"""

import argparse
import ctypes
import json
import logging
import lzma
import re
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from shrunk import shrunk_model
from tiny import tiny_tokenizer
from transformers import CONFIG_MAPPING, AutoModelForCausalLM
from transformers.utils.logging import disable_progress_bar

import hf_specprefill as sp
from hf_specprefill.drafters.heads.mtp import own_heads

STORED = Path(__file__).with_suffix("")
VOCAB = 64
IDS = torch.arange(1, 25)[None] * 11 % VOCAB

_YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 16}
_LLAMA_3 = {**_YARN, "rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.6, "attention_multiplier": 0.2, "logits_scaling": 2.0}
_HYBRID = {**_GRANITE, "layer_types": ["mamba", "attention"], "mamba_n_heads": 4, "mamba_d_head": "auto"}
_DENSE = {"num_local_experts": 0, "num_experts_per_tok": 0}
_QWEN = {
    "layer_types": ["linear_attention", "full_attention"],
    "full_attention_interval": 2,
    "mtp_num_hidden_layers": 1,
}
_WINDOWS = {"layer_types": ["sliding_attention", "full_attention"]}
_GEMMA_4 = {**_WINDOWS, "num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0}
_ONE_KEY = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
_LOCAL = {"sliding_attention": {"rope_type": "default", "rope_theta": 300.0}}
_LINEAR = {"rope_type": "linear", "rope_theta": 2e3, "factor": 8.0}
_MAMBA = {"mamba_num_heads": 8, "n_groups": 2, "num_hidden_layers": 3}
_ROUTING = {"routed_scaling_factor": 2.5, "num_nextn_predict_layers": 1}
_CONVOLVED = {"layer_types": ["conv", "full_attention"]}

MODELS = {
    "arcee": ("arcee", {"rope_parameters": _YARN}),
    "cohere2": ("cohere2", {"num_hidden_layers": 4}),
    "ernie4_5": ("ernie4_5", {}),
    "exaone4": (
        "exaone4",
        {"rope_parameters": _LLAMA_3, "sliding_window": None, "layer_types": ["full_attention"] * 2},
    ),
    "gemma": ("gemma", {}),
    "gemma2": ("gemma2", {**_WINDOWS, "final_logit_softcapping": 5.0}),
    "gemma3": (
        "gemma3_text",
        {"num_hidden_layers": 6, "layer_types": None, "rope_parameters": {**_LOCAL, "full_attention": _LINEAR}},
    ),
    "gemma4": (
        "gemma4_text",
        {"num_hidden_layers": 4, "use_double_wide_mlp": True, "vocab_size_per_layer_input": VOCAB},
    ),
    "gemma4-12b": ("gemma4_unified_text", {**_WINDOWS, **_ONE_KEY, "global_head_dim": 32}),
    "gemma4-experts": (
        "gemma4_text",
        {**_GEMMA_4, **_ONE_KEY, "enable_moe_block": True, "num_experts": 4, "top_k_experts": 2},
    ),
    "glm4": ("glm4", {}),
    "gpt-oss": ("gpt_oss", _WINDOWS),
    "granite": ("granite", _GRANITE),
    "granite-4": (
        "granitemoehybrid",
        {**_HYBRID, **_DENSE, "layer_types": ["attention"] * 2, "position_embedding_type": "rope"},
    ),
    "granitehybrid": ("granitemoehybrid", {**_HYBRID, **_DENSE}),
    "granitehybrid-experts": ("granitemoehybrid", _HYBRID),
    "granitemoe": ("granitemoe", _GRANITE),
    "lfm2": ("lfm2", _CONVOLVED),
    "lfm2moe": ("lfm2_moe", _CONVOLVED),
    "llama": ("llama", {"rope_parameters": _LLAMA_3, "attention_bias": True, "mlp_bias": True}),
    "llama-fused": ("llama", {"attention_bias": True}),
    "mistral3": (
        "ministral3",
        {"rope_parameters": {**_YARN, "llama_4_scaling_beta": 0.5, "mscale": 1.0, "mscale_all_dim": 1.0}},
    ),
    "mixtral": ("mixtral", {}),
    "nemotron_h": ("nemotron_h", {**_MAMBA, "layers_block_type": ["mamba", "attention", "mlp"]}),
    "nemotron_h_moe": ("nemotron_h", {**_MAMBA, **_ROUTING, "layers_block_type": ["mamba", "attention", "moe"]}),
    "olmo2": ("olmo2", {}),
    "olmo3": ("olmo3", _WINDOWS),
    "olmoe": ("olmoe", {"num_key_value_heads": 4}),
    "phi3": ("phi3", {}),
    "qwen2": ("qwen2", {}),
    "qwen2moe": ("qwen2_moe", {}),
    "qwen3": ("qwen3", {}),
    "qwen35": ("qwen3_5_text", _QWEN),
    "qwen35moe": ("qwen3_5_moe_text", _QWEN),
    "qwen35moe-fused": ("qwen3_5_moe_text", _QWEN),
    "qwen3moe": ("qwen3_moe", {"norm_topk_prob": True}),
    "seed_oss": ("seed_oss", {}),
    "smollm3": ("smollm3", {"num_hidden_layers": 4, "no_rope_layers": [1, 1, 1, 0], "layer_types": None}),
    "starcoder2": ("starcoder2", {}),
}
_FLAGS = {"llama-fused": ["--fuse-qkv"], "qwen35moe-fused": ["--fuse-gate-up-exps"]}

# The converter runs in a process of its own, because it brings another release of the gguf package. It is told to leave
# out the vocabulary, since it knows a tokenizer only by the hash of a published one.
_CONVERT = """
import json, runpy, sys
sources, vocab, jobs = sys.argv[1], int(sys.argv[2]), json.loads(sys.argv[3])
sys.path[:0] = [sources, sources + "/gguf-py"]
import conversion, gguf

def no_vocabulary(self):
    self.gguf_writer.add_tokenizer_model("none")
    self.gguf_writer.add_vocab_size(vocab)

for folder, *flags in jobs:
    kind = conversion.get_model_class(json.load(open(folder + "/config.json"))["architectures"][0])
    for one in (kind, getattr(kind, "Ministral3Model", kind)):
        one.set_vocab = no_vocabulary
    sys.argv = ["", folder, "--outtype", "f32", "--outfile", folder + ".gguf", *flags]
    runpy.run_path(sources + "/convert_hf_to_gguf.py", run_name="__main__")
"""


def original(name, width):
    """Its matrices have three values, so that the file compresses well. Norms and biases are random."""
    model_type, settings = MODELS[name]
    head_dim, fields = max(16, width // 4), vars(CONFIG_MAPPING[model_type]())
    sizes = dict.fromkeys(
        ("hidden_size", "intermediate_size", "moe_intermediate_size", "shared_intermediate_size"), width
    )
    sizes |= {"shared_expert_intermediate_size": width, "hidden_size_per_layer_input": width, "vocab_size": VOCAB}
    sizes |= {"num_hidden_layers": 2, "head_dim": head_dim, "query_pre_attn_scalar": head_dim}
    sizes |= {"linear_value_head_dim": max(32, width // 2), "linear_key_head_dim": max(16, width // 2)}
    settings = {key: size for key, size in sizes.items() if key in fields} | settings
    if model_type == "nemotron_h":
        settings |= {"mamba_head_dim": width // 4, "moe_shared_expert_intermediate_size": width}
    elif "layer_types" in fields:
        settings.setdefault("layer_types", None if name != "gemma4" else _WINDOWS["layer_types"] * 2)
    if model_type.startswith("gemma4"):
        settings = {"num_experts": None, **settings, "global_head_dim": 2 * head_dim}
    if model_type.startswith("qwen3_5"):
        sections = [head_dim // 8, head_dim // 16, head_dim // 16]
        settings["rope_parameters"] = {"rope_theta": 1e3, "mrope_section": sections, "partial_rotary_factor": 0.5}
    if name == "phi3":
        factors = [1 + index / 4 for index in range(width // 16)]
        short = factors[::-1] if width == 32 else factors  # llama.cpp chooses by its cache's size, not by the text's
        rotary = {"rope_type": "longrope", "short_factor": short, "long_factor": factors, "rope_theta": 1e3}
        settings |= {"rope_parameters": rotary | {"partial_rotary_factor": 0.5}, "original_max_position_embeddings": 16}
    model = shrunk_model(model_type, **settings)
    for weight in model.parameters():
        if weight.ndim > 1 and width == 32:
            weight.data = (weight.data / weight.data.std()).round().clamp(-1, 1) / 4
        elif weight.ndim > 1:
            weight.data *= (32 / width) ** 0.5
    return model


def save(model, folder):
    """Store a model as its publisher would. Returns it with its head, and its outputs."""
    model.save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text())
    if config["model_type"] == "granitemoehybrid":
        config["layer_types"] = [
            {"linear": "mamba", "full": "attention"}[one.split("_")[0]] for one in config["layer_types"]
        ]
    if config["model_type"] == "gemma4_unified_text":
        config["architectures"] = ["Gemma4ForCausalLM"]  # the converter's class for the 12B differs only in name
    if config["model_type"] == "cohere2":
        config["rotary_pct"] = 4 * model.config.head_dim / config["hidden_size"]
    published = dict(config)
    if config["model_type"] == "nemotron_h":  # under its real type, transformers would give a dense one experts
        published |= {"model_type": "raw", "hybrid_override_pattern": model.config.hybrid_override_pattern}
        if "moe" not in model.config.layer_types:
            published = {key: value for key, value in published.items() if not re.search("expert|_group$", key)}
        published["num_hidden_layers"] = model.config.num_hidden_layers
    vocab = {str(index): index for index in range(VOCAB)}  # Gemma's embedding is cut to the size of this
    (folder / "tokenizer.json").write_text(json.dumps({"model": {"vocab": vocab}, "added_tokens": []}))
    if config.get("mtp_num_hidden_layers") or config.get("num_nextn_predict_layers"):
        tensors = load_file(folder / "model.safetensors")
        save_file(tensors | head_from(tensors, config), folder / "model.safetensors", {"format": "pt"})
        model = AutoModelForCausalLM.from_pretrained(folder)
    expected = outputs(model)
    (folder / "config.json").write_text(json.dumps(published))
    return model, expected


def head_from(tensors, config):
    """A multi-token head that is made of the layers after the first, upside down."""
    size, head = config["hidden_size"], {}
    for name, tensor in tensors.items():
        if found := re.search(r"\.layers\.([12])\.(.+)", name):
            head[f"mtp.layers.{int(found[1]) - 1}.{found[2]}"] = tensor.flip(0)
    *norms, joining = "norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc"
    if is_nemotron := config["model_type"] == "nemotron_h":
        *norms, joining = "layers.1.final_layernorm", "layers.0.enorm", "layers.0.hnorm", "layers.0.eh_proj"
    head |= {f"mtp.{name}.weight": is_nemotron + torch.randn(size) / 8 for name in norms}
    return head | {f"mtp.{joining}.weight": torch.randint(-1, 2, (size, 2 * size)) / 4}


@torch.no_grad()
def outputs(model):
    """The last logits, and then the last output of the model's multi-token head, if it has one."""
    found = [model(IDS).logits[0, -2:].flatten()]
    for drafter in own_heads(model):
        embeddings = model.get_input_embeddings()(IDS)
        found.append(drafter.head(embeddings.flip(1), embeddings, torch.arange(IDS.shape[1])[None])[0][0, -1])
    return torch.cat(found)


@torch.no_grad()
def distance(actual, expected):
    return float((actual - expected).norm() / expected.norm()) if actual.shape == expected.shape else torch.inf


def load(path):
    return sp.load_gguf(path, tokenizer=tiny_tokenizer())[0]


def compare_quantised(path, kind, original):
    """The distances of our logits and of llama.cpp's from the original's, and from each other."""
    import llama_cpp

    from hf_specprefill.evaluation.peer import LlamaCpp

    logging.getLogger("llama-cpp-python").setLevel(logging.CRITICAL)
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype, options.nthread = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}"), 1
    quantised = path.with_suffix(f".{kind}.gguf")
    if llama_cpp.llama_model_quantize(bytes(path), bytes(quantised), ctypes.byref(options)):
        raise ValueError("llama.cpp cannot quantise it")
    peer = LlamaCpp(model := load(quantised), 256)
    peer.feed(IDS[0].tolist(), every_logit=True)
    theirs = torch.stack([torch.tensor(peer.logits(place)) for place in range(IDS.shape[1])])
    with torch.no_grad():
        ours, expected = model(IDS).logits[0], original(IDS).logits[0]
    return distance(ours, expected), distance(theirs, expected), distance(ours, theirs)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sources")
    parser.add_argument("names", nargs="*", default=list(MODELS))
    parser.add_argument("--write", action="store_true")
    parser.add_argument("--quantise")
    arguments, n_failed = parser.parse_intermixed_args(), 0
    disable_progress_bar()
    warnings.filterwarnings("error", "hf_specprefill d")
    with tempfile.TemporaryDirectory() as scratch:
        models = {
            name: save(original(name, 256 if arguments.quantise else 32), Path(scratch, name))
            for name in arguments.names
        }
        jobs = [[str(Path(scratch, name)), *_FLAGS.get(name, ())] for name in models]
        done = subprocess.run(
            [sys.executable, "-c", _CONVERT, arguments.sources, str(VOCAB), json.dumps(jobs)],
            capture_output=True,
            text=True,
        )
        if done.returncode:
            sys.exit(done.stderr[-3000:])
        for name, (model, expected) in models.items():
            path = Path(scratch, f"{name}.gguf")
            try:
                line = f"F32 {(error := distance(outputs(load(path)), expected)):.1e}"
                is_right = error < 1e-4
                if arguments.quantise:
                    ours, theirs, apart = compare_quantised(path, arguments.quantise, model)
                    line += f"; from the original, ours {ours:.3f} and llama.cpp's {theirs:.3f}; apart {apart:.3f}"
                    is_right &= ours < 1.25 * theirs
            except ValueError as refusal:
                line, is_right = str(refusal), False
            print(f"{name:22} {line}{'' if is_right else '  FAILED'}", flush=True)
            n_failed += not is_right
            if arguments.write and is_right and not arguments.quantise:
                STORED.mkdir(exist_ok=True)
                (STORED / f"{name}.gguf.xz").write_bytes(
                    lzma.compress(path.read_bytes(), preset=9 | lzma.PRESET_EXTREME)
                )
                stored = load_file(logits) if (logits := STORED / "outputs.safetensors").exists() else {}
                save_file({key: x.clone() for key, x in stored.items()} | {name: expected}, logits)
    sys.exit(n_failed > 0)


if __name__ == "__main__":
    main()
