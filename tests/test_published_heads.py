"""Others' checkpoints, built here with their documented names, against their equations written out plainly."""

import copy
import json
import math

import pytest
import torch
from parity import stock
from safetensors.torch import save_file
from tiny import VOCAB, tiny_inputs, tiny_model
from torch.nn.functional import gelu, linear, silu
from transformers import Qwen3Config
from transformers.models.qwen3.modeling_qwen3 import Qwen3RotaryEmbedding

import hf_specprefill as sp
from hf_specprefill.drafters.weights import Weights

HIDDEN, GATES, PATH = 48, ("forget", "input", "cell", "output"), (7, 250, 31)


def rms(x, weight=1.0):
    return weight * x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt()


def random_tensors(shapes):
    torch.manual_seed(0)
    return {name: torch.randn(shape) * 1.5 * shape[-1] ** -0.5 + (len(shape) == 1) for name, shape in shapes.items()}


@torch.no_grad()
def logits_of(drafter, model, states):
    """The head's logits [depth, vocabulary] along PATH, given the target's `states` [layers, hidden size]."""
    head = copy.deepcopy(drafter.head).float()
    return head.output(head.unroll(states[list(head.target_layers)][None], torch.tensor([PATH]), Weights(model))[0])


def assert_guesses(drafter, model, states, logits, tolerance=1e-4):
    """Require the head to give `logits` along PATH, and a call with it to be lossless."""
    torch.testing.assert_close(logits_of(drafter, model, states), logits, atol=tolerance, rtol=0)
    sp.enable(model, drafter)
    options = {**tiny_inputs(6), "max_new_tokens": 12}
    assert model.generate(**options, tree_size=8).equal(stock(model, **options))
    assert sp.last_stats(model).drafted > 0


def arctic(folder, tied=True, **changes):
    config = {"model_type": "mlp_speculator", "base_model_name_or_path": "team/target", "method": "sum_lstm"}
    config |= {"input_hidden_dim": HIDDEN, "inner_dim": "20", "proj_dim": "20", "emb_dim": "20", "vocab_size": VOCAB}
    config |= {"n_predict": 2, "tie_weights": True, "tie_lstm_embs": tied, "scale_input": tied, **changes}
    shapes = {f"{name}_ln.0.{part}": (20,) for name in ("cell", "state") for part in ("weight", "bias")}
    for gate in GATES:
        shapes |= {f"{gate}_emb.0.weight": (VOCAB, 20)}
        shapes |= {f"{gate}_proj.0.weight": (20, HIDDEN), f"{gate}_proj.1.weight": (20, 20)}
    tensors = random_tensors({**shapes, "head.0.weight": (VOCAB, 20)})
    tensors["head.1.weight"] = tensors["head.0.weight"]
    if tied:
        tensors |= {f"{gate}_emb.0.weight": tensors["forget_emb.0.weight"] for gate in GATES}
    (folder / "config.json").write_text(json.dumps(config))
    torch.save(tensors, folder / "pytorch_model.bin")
    return tensors


def arctic_logits(config, t, state):
    w = 2 ** (-0.5 / config["n_predict"])
    alpha, logits = math.sqrt((1 - w * w) * int(config["inner_dim"]) / 2) / w, []
    s, c = rms(state) / math.sqrt(2) if config["scale_input"] else state, 0
    for step, token in enumerate(PATH):
        embedded = {n: t[f"{'forget' if config['tie_lstm_embs'] else n}_emb.0.weight"][token] for n in GATES}
        f, i, g, o = (t[f"{n}_proj.{min(step, 1)}.weight"] @ s + alpha * embedded[n] for n in GATES)
        c = f.sigmoid() * c + i.sigmoid() * gelu(rms(g, t["cell_ln.0.weight"]) + t["cell_ln.0.bias"])
        s = o.sigmoid() * gelu(rms(c, t["state_ln.0.weight"]) + t["state_ln.0.bias"])
        logits.append(t["head.0.weight"] @ s)
    return torch.stack(logits)


@pytest.mark.parametrize("form", ["tied", "untied", "for serving"])
def test_arctic(model, form, tmp_path):
    t, states = arctic(tmp_path, form != "untied"), torch.randn(2, HIDDEN)
    if form == "for serving":
        stored = {name: tensor for name, tensor in t.items() if "_proj" not in name}
        for step in "01":
            order = ("forget", "input", "output", "cell")
            stored[f"projs.{step}.weight"] = torch.cat([t[f"{gate}_proj.{step}.weight"] for gate in order])
        torch.save({f"speculator.{name}": tensor for name, tensor in stored.items()}, tmp_path / "pytorch_model.bin")
    logits = arctic_logits(json.loads((tmp_path / "config.json").read_text()), t, states[1])
    assert_guesses(sp.OwlDrafter.from_pretrained(tmp_path), model, states, logits)


def dlite(folder, version="dlite_v2", **changes):
    ids, rank = [0, 2, 3], 10
    config = {"model_type": "qwen3", "hidden_size": HIDDEN, "intermediate_size": 30, "num_hidden_layers": 2}
    config |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "vocab_size": VOCAB}
    config |= {"rope_theta": 50} if version == "dlite_v1" else {"rope_parameters": {"rope_theta": 50}}
    own = {"architecture_version": version, "model_role": "student", "chs_num_layers": 3, "target_layer_ids": ids}
    own |= {"sequential_head": "rnn", "sequential_rank": rank, "mask_token_id": 299}
    (folder / "config.json").write_text(
        json.dumps({**config, "block_size": 4, "num_target_layers": 4, "dlite_config": own, **changes})
    )
    layer = {"self_attn.q_proj": (32, HIDDEN), "self_attn.k_proj": (16, HIDDEN), "self_attn.v_proj": (16, HIDDEN)}
    layer |= {"self_attn.o_proj": (HIDDEN, 32), "self_attn.q_norm": (8,), "self_attn.k_norm": (8,)}
    layer |= {"mlp.gate_proj": (30, HIDDEN), "mlp.up_proj": (30, HIDDEN), "mlp.down_proj": (HIDDEN, 30)}
    layer |= {"input_layernorm": (HIDDEN,), "post_attention_layernorm": (HIDDEN,)}
    head = {"prev_token_embedding.weight": (VOCAB, rank), "output_proj.weight": (VOCAB, rank)}
    head |= {"state_proj.weight": (2 * rank, 2 * rank), "state_proj.bias": (2 * rank,)}
    head |= {"state_hidden_mlp.weight": (rank, rank + HIDDEN), "state_hidden_mlp.bias": (rank,)}
    t = random_tensors(
        {f"layers.{n}.{name}.weight": shape for n in range(2) for name, shape in layer.items()}
        | {f"sequential_head.{name}": shape for name, shape in head.items()}
        | {"norm.weight": (HIDDEN,), "context_norm.weight": (HIDDEN,), "layer_depth_embedding.weight": (4, HIDDEN)}
    )
    parts = {name: f"model-{index % 2}.safetensors" for index, name in enumerate(t)}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": parts}))
    for part in set(parts.values()):
        save_file({name: t[name] for name in t if parts[name] == part}, folder / part)
    return t


SCALED = {"rope_theta": 500_000, "factor": 8.0, "original_max_position_embeddings": 8192}
LLAMA_3 = {**SCALED, "rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}


@pytest.mark.parametrize(
    ("version", "rope", "tolerance"),
    [
        ("dlite_v1", None, 1e-4),
        ("dlite_v2", None, 1e-4),
        ("dlite_v2", {"rope_type": "dynamic", "rope_theta": 50, "factor": 2.0}, 1e-4),
        ("dlite_v2", LLAMA_3, 2e-2),
        ("dlite_v2", {**SCALED, "rope_type": "yarn"}, 2e-2),
    ],
)
def test_dlite(version, rope, tolerance, tmp_path):
    model, ids, rank = tiny_model("qwen3", num_hidden_layers=4), [0, 2, 3], 10
    rotary = {"rope_parameters": rope or {"rope_type": "default", "rope_theta": 50}, "max_position_embeddings": 65_536}
    t = dlite(tmp_path, version, **rotary if rope else {})
    embedding = Qwen3RotaryEmbedding(Qwen3Config(head_dim=8, **rotary))

    states, start = torch.randn(4, HIDDEN), int(version == "dlite_v2")
    context = rms(states[ids] + t["layer_depth_embedding.weight"][ids], t["context_norm.weight"])
    x = model.model.embed_tokens.weight[[PATH[0], 299, 299, 299]].detach()
    angles = torch.tensor([0, 0, 0, *range(start, start + 4)])[:, None, None] * embedding.inv_freq

    def rotated(heads):
        turned = torch.complex(heads[..., :4], heads[..., 4:]) * torch.polar(torch.ones(1), angles)
        turned *= embedding.attention_scaling
        return torch.cat([turned.real, turned.imag], -1)

    for n in range(2):
        w = {name.split(".")[-2]: t[name] for name in t if name.startswith(f"layers.{n}.")}
        both = torch.cat([context, rms(x, w["input_layernorm"])])
        q, k, v = (linear(both, w[f"{name}_proj"]).view(7, -1, 8) for name in "qkv")
        q, k = rotated(rms(q, w["q_norm"]))[3:], rotated(rms(k, w["k_norm"])).repeat_interleave(2, 1)
        attention = (torch.einsum("qhd,khd->hqk", q, k) / math.sqrt(8)).softmax(-1)
        x = x + linear(torch.einsum("hqk,khd->qhd", attention, v.repeat_interleave(2, 1)).flatten(1), w["o_proj"])
        y = rms(x, w["post_attention_layernorm"])
        x = x + linear(silu(linear(y, w["gate_proj"])) * linear(y, w["up_proj"]), w["down_proj"])
    s, logits, w = torch.zeros(rank), [], {name.removeprefix("sequential_head."): t[name] for name in t}
    for token, hidden in zip(PATH, rms(x, t["norm.weight"])[1:], strict=True):
        joined = torch.cat([s, w["prev_token_embedding.weight"][token]])
        g, u = linear(joined, w["state_proj.weight"], w["state_proj.bias"]).chunk(2)
        s = g.sigmoid() * s + (1 - g.sigmoid()) * u.tanh()
        latent = linear(torch.cat([s, hidden]), w["state_hidden_mlp.weight"], w["state_hidden_mlp.bias"])
        logits.append(w["output_proj.weight"] @ latent)
    assert_guesses(sp.DLiteDrafter.from_pretrained(tmp_path), model, states, torch.stack(logits), tolerance)


@pytest.mark.parametrize(("rope_type", "message"), [("linear", "changes the angles"), ("spiral", "does not know")])
def test_a_rotary_type_that_we_cannot_follow_is_refused(rope_type, message, tmp_path):
    dlite(tmp_path, "dlite_v1", rope_scaling={"type": rope_type, "factor": 2.0}, max_position_embeddings=256)
    with pytest.raises(ValueError, match=f"its rope_type is {rope_type}.*{message}"):
        sp.DLiteDrafter.from_pretrained(tmp_path)


def test_a_head_for_another_family_is_refused_by_name(model, tmp_path):
    arctic(tmp_path, base_model_archs=["LlamaForCausalLM", "LlamaSwiftKVForCausalLM"])
    sp.enable(model, tmp_path)
    with pytest.raises(ValueError, match=r"team/target.*the families are llama and qwen3"):
        sp.enable(tiny_model("qwen3"), tmp_path)
    arctic(tmp_path, base_model_archs=["LlamaForCausalLM", "Qwen3ForCausalLM"])
    sp.enable(tiny_model("qwen3"), tmp_path)
    dlite(tmp_path)
    with pytest.raises(ValueError, match="the families are qwen3 and llama"):
        sp.enable(tiny_model(num_hidden_layers=4), tmp_path)
    dlite(tmp_path, target_source_model_type="qwen3_5")
    with pytest.raises(ValueError, match="the families are qwen3_5_text and qwen3"):
        sp.enable(tiny_model("qwen3", num_hidden_layers=4), tmp_path)


def test_arctics_widths_may_be_lists_or_numbers(tmp_path):
    arctic(tmp_path, inner_dim=[20], proj_dim=20)
    assert sp.OwlDrafter.from_pretrained(tmp_path).head.config.width == 20


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_a_pickle_with_code_is_refused_and_not_run(tmp_path):
    torch.save({**arctic(tmp_path), "extra": Trap(tmp_path / "ran")}, tmp_path / "pytorch_model.bin")
    with pytest.raises(ValueError, match="more than tensors"):
        sp.OwlDrafter.from_pretrained(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"method": "sum_rnn"}, "only sum_lstm"),
        ({"inner_dim": "20.20"}, "the same number"),
        ({"inner_dim": [20, 20]}, "the same number"),
        ({"base_model_archs": "LlamaForCausalLM"}, "must be a list"),
        ({"vocab_size": 299}, r"embedding.weight is \[300, 20\]"),
        ({"n_predict": None}, "n_predict must be"),
    ],
)
def test_an_arctic_checkpoint_that_we_cannot_run_is_refused(changes, message, tmp_path):
    arctic(tmp_path, **changes)
    with pytest.raises(ValueError, match=message):
        sp.OwlDrafter.from_pretrained(tmp_path)


def test_a_published_head_merges_names_its_target_and_saves_in_our_format(model, tmp_path):
    arctic(tmp_path)
    sp.load_drafter(model, tmp_path).drafters[-1].save_pretrained(tmp_path / "ours")
    with pytest.raises(ValueError, match=r"team/target.*48 and 64"):
        sp.load_drafter(tiny_model(hidden_size=64), tmp_path / "ours")
    assert isinstance(sp.HowlDrafter.from_pretrained(tmp_path), sp.HowlDrafter)
