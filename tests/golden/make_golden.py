"""Write small random EAGLE-3 and Qwen3.5 MTP heads, with the logits that the `speculators` package computes for them.

speculators 0.9.0 needs transformers 5.19 or older, so it gets an environment of its own. From the repository's root:

    python -m venv ../specenv
    ../specenv/bin/pip install torch==2.13.0 transformers==5.19.0 datasets loguru openai psutil pydantic-settings
    ../specenv/bin/pip install --no-deps speculators==0.9.0 hs-connectors==0.9.0
    ../specenv/bin/python tests/golden/make_golden.py

Each folder holds `config.json`, `model.safetensors` and `golden.safetensors`. With T = 12, the last of these holds:

    tokens    [T]                       x_0 .. x_{T-1}, in the target's vocabulary
    features  [T, width]                the target's states at positions 0 .. T-1 (random, and the last three unused)
    logits    [3, T - 3, draft vocab]   by depth d and position t

`logits[d, t]` is what a head gives after it has read the pairs (features[i], tokens[i + 1]) for i <= t, and has then
taken d further steps, each on its own last state and the next of tokens[t + 2 .. t + 1 + d]. Every step attends to
those pairs and to the chain's earlier steps, and lies one rotary position after the step before it. The logits are for
x_{t+2+d}. Shifting all positions alike changes only the rounding: speculators puts the first pair at position 1 for
EAGLE-3 and at 0 for MTP.

EAGLE-3
    The checkpoints are written by `save_pretrained`, and the logits come from the training-time-test forward pass.
    `features` is the low, middle and high states side by side. Column i of the logits is target token i + d2t[i].
    speculators can store a `target_hidden_size` but does not run one, so in `eagle3_wide_target` this script widens
    `fc` to the shape that speculators' converter writes. The rest of that head is unchanged.
    In a sliding layer with window w, every step of chain t sees the pairs i > t - w and the chain's own steps: the
    window does not advance with the depth. A window that does advance gives these logits at depth 0, and while
    t + d < w.

MTP
    `config.json` is the text config. `model.safetensors` has the 15 `mtp.*` tensors, the embedding and the output layer
    under their names in a Qwen3.5 checkpoint, and speculators' converter reads the head from there. `features` goes
    straight into `pre_fc_norm_hidden`, and the state that is fed back is the one after `mtp.norm`.
    speculators' own deeper steps are not a chain: step d attends to step d of the earlier positions. `logits` is
    therefore built from first steps alone, by appending the head's state to the features and running it again.
"""

import json
import tempfile
from pathlib import Path
from shutil import copyfile

import torch
from safetensors.torch import save_file
from speculators.config import SpeculatorsConfig, VerifierConfig
from speculators.convert.mtp.converter import MTPConverter
from speculators.models.eagle3 import Eagle3DraftModel, Eagle3SpeculatorConfig
from speculators.models.mtp import MTPDraftModel, MTPSpeculatorConfig
from speculators.proposals.greedy import GreedyTokenProposalConfig
from transformers import AutoConfig

HERE = Path(__file__).parent
HIDDEN, INTERMEDIATE, VOCAB, DRAFT_VOCAB = 32, 24, 96, 40
N_TOKENS, N_DEPTHS = 12, 3
N_CHAINS = N_TOKENS - N_DEPTHS

# A small rotary base makes every frequency turn visibly within 12 positions. The epsilon is large enough that a loader
# which ignores it fails.
LAYER = {
    "vocab_size": VOCAB,
    "hidden_size": HIDDEN,
    "intermediate_size": INTERMEDIATE,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "rms_norm_eps": 1e-2,
    "max_position_embeddings": 256,
    "rope_parameters": {"rope_type": "default", "rope_theta": 100.0},
}
# Of the four wavelengths (6, 20, 63 and 199), one is kept, one is blended and two are stretched.
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 100.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
# Folder: (the layer's model type, changes to LAYER, the head's flags).
EAGLE3_HEADS = {
    "eagle3_plain": ("llama", {}, {}),
    "eagle3_qwen3_norm_before_residual": ("qwen3", {"head_dim": 12}, {"norm_before_residual": True}),
    "eagle3_norm_before_fc_llama3_rope": ("llama", {"rope_parameters": LLAMA3_ROPE}, {"norm_before_fc": True}),
    "eagle3_fc_norm_norm_output": ("llama", {}, {"fc_norm": True, "norm_output": True}),
    "eagle3_wide_target": ("llama", {}, {"target_hidden_size": 48}),
    "eagle3_two_layers_sliding": (
        "llama",
        {"num_hidden_layers": 2, "sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]},
        {"norm_before_residual": True, "norm_before_fc": True, "norm_output": True},
    ),
}
QWEN3_5 = LAYER | {
    "num_hidden_layers": 4,
    "head_dim": 16,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "mtp_num_hidden_layers": 1,
    "mtp_use_dedicated_embeddings": False,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 100.0,
        "partial_rotary_factor": 0.25,
        "mrope_section": [1, 1, 0],
        "mrope_interleaved": True,
    },
}


def random_weight(name, shape, norm_centre=1.0):
    """Weights that keep activations near unit size, so that attention is far from uniform."""
    if len(shape) == 1:
        return norm_centre + torch.rand(shape) - 0.5
    if "embed_tokens" in name:
        return torch.randn(shape)
    return torch.randn(shape) / shape[1] ** 0.5


def proposal_config(algorithm, architecture, n_steps):
    return SpeculatorsConfig(
        algorithm=algorithm,
        proposal_methods=[GreedyTokenProposalConfig(speculative_tokens=n_steps)],
        default_proposal_method="greedy",
        verifier=VerifierConfig(name_or_path=None, architectures=[architecture]),
    )


def record_outputs(module):
    """A list that receives each output of `module`, without its batch dimension."""
    outputs = []
    module.register_forward_hook(lambda _module, _inputs, output: outputs.append(output[0]))
    return outputs


def write_eagle3(folder, model_type, layer_changes, flags):
    config = Eagle3SpeculatorConfig(
        transformer_layer_config=AutoConfig.for_model(model_type, attn_implementation="eager", **LAYER | layer_changes),
        draft_vocab_size=DRAFT_VOCAB,
        speculators_config=proposal_config("eagle3", f"{model_type.capitalize()}ForCausalLM", N_DEPTHS),
        **flags,
    )
    head = Eagle3DraftModel(config).eval()
    width = 3 * flags.get("target_hidden_size", HIDDEN)
    if width != head.fc.in_features:
        head.fc = torch.nn.Linear(width, HIDDEN, bias=False)
    for name, weight in head.named_parameters():
        weight.copy_(random_weight(name, weight.shape))
    target_ids = torch.randperm(VOCAB)[:DRAFT_VOCAB].sort().values
    head.load_vocab_mappings(
        t2d=torch.isin(torch.arange(VOCAB), target_ids), d2t=target_ids - torch.arange(DRAFT_VOCAB)
    )

    # save_pretrained also copies speculators' Python source, which does not belong in this repository.
    with tempfile.TemporaryDirectory() as saved:
        head.save_pretrained(saved)
        for name in ("config.json", "model.safetensors"):
            copyfile(Path(saved, name), folder / name)

    tokens, features = torch.randperm(VOCAB)[:N_TOKENS], torch.randn(N_TOKENS, width)
    logits_by_depth = record_outputs(head.lm_head)  # forward returns only the most likely tokens
    head(
        hidden_states=features[None, :-1],
        input_ids=tokens[None, 1:],
        document_ids=torch.zeros(1, N_TOKENS - 1, dtype=torch.long),
        ttt_steps=N_DEPTHS,
    )
    # Chains that start later run past the last token, into padding.
    logits = torch.stack(logits_by_depth)[:, :N_CHAINS].contiguous()
    save_file({"tokens": tokens, "features": features, "logits": logits}, folder / "golden.safetensors")


def write_mtp(folder):
    text_config = AutoConfig.for_model("qwen3_5_text", **QWEN3_5)
    (folder / "config.json").write_text(json.dumps(text_config.to_diff_dict(), indent=2, sort_keys=True) + "\n")
    head_dim = text_config.head_dim
    query_width, key_width = text_config.num_attention_heads * head_dim, text_config.num_key_value_heads * head_dim
    shapes = {
        "mtp.fc": (HIDDEN, 2 * HIDDEN),
        "mtp.pre_fc_norm_embedding": (HIDDEN,),
        "mtp.pre_fc_norm_hidden": (HIDDEN,),
        "mtp.norm": (HIDDEN,),
        "mtp.layers.0.input_layernorm": (HIDDEN,),
        "mtp.layers.0.post_attention_layernorm": (HIDDEN,),
        "mtp.layers.0.self_attn.q_proj": (2 * query_width, HIDDEN),  # each head's query, then its output gate
        "mtp.layers.0.self_attn.k_proj": (key_width, HIDDEN),
        "mtp.layers.0.self_attn.v_proj": (key_width, HIDDEN),
        "mtp.layers.0.self_attn.o_proj": (HIDDEN, query_width),
        "mtp.layers.0.self_attn.q_norm": (head_dim,),
        "mtp.layers.0.self_attn.k_norm": (head_dim,),
        "mtp.layers.0.mlp.gate_proj": (INTERMEDIATE, HIDDEN),
        "mtp.layers.0.mlp.up_proj": (INTERMEDIATE, HIDDEN),
        "mtp.layers.0.mlp.down_proj": (HIDDEN, INTERMEDIATE),
        "model.language_model.embed_tokens": (VOCAB, HIDDEN),
        "lm_head": (VOCAB, HIDDEN),
    }
    # Qwen3.5's norms scale by 1 + weight.
    weights = {f"{name}.weight": random_weight(name, shape, norm_centre=0.0) for name, shape in shapes.items()}
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})

    config = MTPSpeculatorConfig(
        transformer_layer_config=text_config,
        speculators_config=proposal_config("mtp", "Qwen3_5ForConditionalGeneration", n_steps=1),
    )
    head = MTPDraftModel(config).eval()
    del head.verifier_lm_head  # unused, and would fail the strict load
    shared = {
        "embed_tokens.weight": weights["model.language_model.embed_tokens.weight"],
        "lm_head.weight": weights["lm_head.weight"],
    }
    head.load_state_dict(MTPConverter().convert_to_state_dict(folder) | shared)

    tokens, features = torch.randperm(VOCAB)[:N_TOKENS], torch.randn(N_TOKENS, HIDDEN)
    head_states = record_outputs(head.mtp_layers[0])
    # For n states, forward takes n + 2 tokens. The last is only a label for its loss.
    padded_tokens = torch.cat([tokens, tokens.new_zeros(1)])
    logits = torch.empty(N_DEPTHS, N_CHAINS, VOCAB)
    for position in range(N_CHAINS):
        states = features[: position + 1]
        for depth in range(N_DEPTHS):
            (step_logits,), _, _ = head(input_ids=padded_tokens[None, : len(states) + 2], hidden_states=states[None])
            logits[depth, position] = step_logits[0, -1]
            states = torch.cat([states, head_states[-1][-1:]])
    save_file({"tokens": tokens, "features": features, "logits": logits}, folder / "golden.safetensors")


def start_folder(name):
    """Seed by name, so that adding a head leaves the others as they are."""
    torch.manual_seed(sum(name.encode()))
    (HERE / name).mkdir(exist_ok=True)
    return HERE / name


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    for name, recipe in EAGLE3_HEADS.items():
        write_eagle3(start_folder(name), *recipe)
    write_mtp(start_folder("qwen3_5_mtp"))
