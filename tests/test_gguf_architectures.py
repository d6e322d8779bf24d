"""`load_gguf` on the tiny models of every architecture that `converted.py` has had llama.cpp's converter write."""

import lzma

import gguf
import numpy as np
import pytest
import torch
from converted import IDS, MODELS, STORED, distance, outputs
from safetensors.torch import load_file

import hf_specprefill as sp
from hf_specprefill.compat.gguf_files import open_gguf
from hf_specprefill.compat.versions import CAN_PATCH_RECURRENCES
from hf_specprefill.engine.engine import Engine
from hf_specprefill.kernels.block_layers import Packed
from hf_specprefill.models.families import is_listed
from hf_specprefill.quantisation.gguf_config import ARCHITECTURES
from hf_specprefill.quantisation.gguf_tensors import read_values

EXPECTED = load_file(STORED / "outputs.safetensors")
RECENT = ("gemma4", "granitehybrid", "lfm2", "mistral3", "nemotron_h", "qwen35")


def loaded(path, tokenizer):
    """On an older transformers, the test of a recent architecture ends with its refusal."""
    if path.name.startswith(RECENT) and not CAN_PATCH_RECURRENCES:
        with pytest.raises(ValueError, match=r"needs transformers 5\.27"):
            sp.load_gguf(path, tokenizer=tokenizer)
        pytest.skip("it needs transformers 5.27")
    return sp.load_gguf(path, tokenizer=tokenizer)[0]


def unpacked(name, folder):
    (path := folder / f"{name}.gguf").write_bytes(lzma.decompress((STORED / f"{name}.gguf.xz").read_bytes()))
    return path


def rewritten(path, kind_of=lambda name: "Q8_0", architecture=None, without=()):
    """The file with its matrices in other types. As in llama.cpp, routers and convolutions stay as they are."""
    file = open_gguf(path)
    old = file.metadata.pop("general.architecture")
    writer = gguf.GGUFWriter(path.with_suffix(".new.gguf"), architecture or old)
    for key, value in file.metadata.items():
        if not key.endswith(without):
            writer.add_key_value(key.replace(old, architecture or old), value, gguf.GGUFValueType.get_type(value))
    for name, tensor in file.tensors.items():
        is_matrix = (
            len(tensor.shape) > 1
            and name.endswith("weight")
            and not any(map(name.count, ("inp.", "conv.", "1d.", "norm")))
        )
        if (kind := kind_of(name) if is_matrix else "F32") is not None:
            values = read_values(tensor).view(tensor.shape).numpy()
            writer.add_tensor(name, gguf.quantize(values, kind := gguf.GGMLQuantizationType[kind]), raw_dtype=kind)
    for step in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file, writer.close):
        step()
    return writer.path


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.filterwarnings("error:hf_specprefill")
def test_a_converted_file_gives_the_originals_outputs(tmp_path, tokenizer, name):
    model = loaded(unpacked(name, tmp_path), tokenizer)
    assert is_listed(model)
    assert distance(outputs(model), EXPECTED[name]) < 1e-4


def test_every_architecture_has_a_file(tmp_path, tokenizer):
    with_images = {"qwen2vl": "qwen2", "qwen3vl": "qwen3", "qwen3vlmoe": "qwen3moe"}
    for architecture, name in with_images.items():
        model, _ = sp.load_gguf(rewritten(unpacked(name, tmp_path), lambda _: "F32", architecture), tokenizer=tokenizer)
        assert distance(outputs(model), EXPECTED[name]) < 1e-4
    stored = {open_gguf(unpacked(name, tmp_path)).get("general.architecture") for name in MODELS}
    assert stored | set(with_images) == set(ARCHITECTURES)


@pytest.mark.parametrize(
    "name", ["gemma4-experts", "gpt-oss", "granitehybrid-experts", "mixtral", "nemotron_h_moe", "qwen35", "qwen35moe"]
)
@pytest.mark.filterwarnings("error:hf_specprefill")
def test_a_quantised_file_stays_packed_is_accelerated_and_can_be_saved(tmp_path, tokenizer, name):
    model = loaded(path := rewritten(unpacked(name, tmp_path)), tokenizer)
    assert sum(weight.nbytes for weight in model.parameters()) < path.stat().st_size
    assert all(
        isinstance(module, Packed) for key, module in model.named_modules() if ".experts." in key and "proj" in key
    )
    assert distance(outputs(model), EXPECTED[name]) < 0.06
    sp.save_gguf(model, tmp_path / "again.gguf")
    assert sp.load_gguf(tmp_path / "again.gguf")[0](IDS).logits.equal(logits := model(IDS).logits)

    output = sp.enable(model).generate(IDS, max_new_tokens=6, return_dict_in_generate=True, output_logits=True)
    assert distance(output.logits[0], logits[:, -1]) < 0.06
    assert sp.last_stats(model).fallback is None
    assert Engine(model).is_exact


def test_gemma_2_keeps_its_caps_in_an_early_file_and_in_a_saved_one(tmp_path, tokenizer):
    path = rewritten(unpacked("gemma2", tmp_path), lambda _: "F32", without=("softcapping", "sliding_window"))
    config = (model := loaded(path, tokenizer)).config
    assert (config.attn_logit_softcapping, config.final_logit_softcapping, config.sliding_window) == (50, 30, 4096)
    assert config.layer_types == ["sliding_attention", "full_attention"]
    sp.save_gguf(model, tmp_path / "again.gguf")
    assert sp.load_gguf(tmp_path / "again.gguf")[0](IDS).logits.equal(model(IDS).logits)


@pytest.mark.parametrize("name", ["gemma", "glm4", "gpt-oss"])
def test_a_model_that_overflows_fp16_runs_in_bf16(tmp_path, tokenizer, name):
    assert loaded(rewritten(unpacked(name, tmp_path), lambda _: "F16"), tokenizer).dtype == torch.bfloat16


def test_a_files_head_drafts_and_one_that_lacks_a_tensor_is_reported(tmp_path, tokenizer):
    model = loaded(rewritten(path := unpacked("qwen35", tmp_path)), tokenizer)
    assert isinstance((drafter := sp.MtpDrafter(model)).head.layer.eh_proj, Packed)
    plain = sp.enable(model, None).generate(IDS, max_new_tokens=8)
    assert sp.enable(model, drafter).generate(IDS, max_new_tokens=8, tree_size=4).equal(plain)
    assert sp.last_stats(model).drafted > 0
    with pytest.warns(UserWarning, match="drafts without the head of .*lacks the tensor blk.2.nextn.eh_proj"):
        sp.load_gguf(rewritten(path, lambda name: None if "eh_proj" in name else "Q8_0"), tokenizer=tokenizer)


def test_the_parts_of_the_experts_may_have_different_types(tmp_path, tokenizer):
    kinds = {"blk.0.ffn_gate_exps.weight": "Q5_0", "blk.1.ffn_down_exps.weight": "F32"}
    path = rewritten(unpacked("mixtral", tmp_path), lambda name: kinds.get(name, "Q8_0"))
    with pytest.warns(UserWarning, match="rounded some Q5_0 tensors"):
        model, _ = sp.load_gguf(path, tokenizer=tokenizer)
    assert distance(outputs(model), EXPECTED["mixtral"]) < 0.1
    assert Engine(model).is_exact


def test_deltanets_output_projection_keeps_the_files_blocks(tmp_path, tokenizer):
    path = unpacked("qwen35", tmp_path)
    plain = loaded(path, tokenizer).model.layers[0].linear_attn.out_proj
    layer = loaded(path := rewritten(path), tokenizer).model.layers[0].linear_attn.out_proj
    assert np.array_equal(layer.file_rows(np.arange(32)), open_gguf(path).tensors["blk.0.ssm_out.weight"].read())
    torch.testing.assert_close(layer.rows(torch.arange(32)), plain.weight, atol=1e-3, rtol=0)
    x = torch.randn(3, layer.in_features, generator=torch.Generator().manual_seed(0))
    assert distance(layer(x), plain(x)) < 0.02
