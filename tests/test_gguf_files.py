"""`load_gguf` on files as llama.cpp writes them."""

import json
import tracemalloc

import gguf
import numpy as np
import pytest
import torch
from test_block_kernels import random_blocks
from test_quantised_models import IDS, assert_drafting_and_reuse_change_no_bit, dequantised, error
from tiny import TEXT
from transformers import AutoModelForCausalLM, DynamicCache

import hf_specprefill as sp
from hf_specprefill.compat.gguf_hub import find_gguf
from hf_specprefill.compat.versions import CACHE
from hf_specprefill.engine.engine import Engine
from hf_specprefill.kernels.block_layers import Packed
from hf_specprefill.kernels.blocks import BLOCK_FORMATS


def write_foreign(path, tokenizer, architecture, kinds, *, metadata=None, extra=None, split=0):
    """A file as llama.cpp's converter lays it out, with random blocks of `kinds` in turn."""
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=split)
    width, head_dim = 256, 64 if architecture != "qwen3" else 128
    numbers = {"block_count": 1, "context_length": 256, "embedding_length": width, "feed_forward_length": width}
    numbers |= {
        "attention.head_count": 4,
        "attention.head_count_kv": 2,
        "rope.dimension_count": head_dim,
        "attention.key_length": head_dim,
    }
    numbers |= {"attention.layer_norm_rms_epsilon": 1e-5, "rope.freq_base": 5e4, **(metadata or {})}
    for key, value in numbers.items():
        writer.add_key_value(f"{architecture}.{key}", value, gguf.GGUFValueType.get_type(value))
    described = json.loads(tokenizer.backend_tokenizer.to_str())["model"]
    writer.add_tokenizer_model("gpt2")
    writer.add_token_list(tokens := sorted(described["vocab"], key=described["vocab"].get))
    writer.add_token_types([3] + [1] * (len(tokens) - 1))
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_merges([" ".join(pair) for pair in described["merges"]])
    writer.add_eos_token_id(0)
    writer.add_eot_token_id(7)

    shapes = {
        "token_embd": (len(tokens), width),
        "output": (len(tokens), width),
        "blk.0.attn_output": (width, 4 * head_dim),
    }
    shapes |= {f"blk.0.attn_{name}": (heads * head_dim, width) for name, heads in (("q", 4), ("k", 2), ("v", 2))}
    shapes |= {f"blk.0.ffn_{name}": (width, width) for name in ("gate", "up", "down")}
    generator = np.random.default_rng(0)
    for index, (name, shape) in enumerate(shapes.items()):
        kind = kinds[index % len(kinds)]
        if kind in BLOCK_FORMATS:
            stored = random_blocks(BLOCK_FORMATS[kind], *shape, spread=0.05)[0]
        else:
            stored = gguf.quantize(
                generator.normal(0, 0.05, shape).astype("f4"), gguf.GGMLQuantizationType[kind.upper()]
            )
        writer.add_tensor(f"{name}.weight", stored, raw_dtype=gguf.GGMLQuantizationType[kind.upper()])
    vectors = {f"{name}_norm.weight": width for name in ("output", "blk.0.attn", "blk.0.ffn")}
    if architecture == "qwen2":
        vectors |= {f"blk.0.attn_{name}.bias": shapes[f"blk.0.attn_{name}"][0] for name in "qkv"}
    if architecture == "qwen3":
        vectors |= {f"blk.0.attn_{name}_norm.weight": head_dim for name in "qk"}
    for name, size in (vectors | (extra or {})).items():
        writer.add_tensor(name, generator.uniform(0.5, 1.5, size).astype("f4"))
    for step in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file, writer.close):
        step()
    return path


@pytest.mark.parametrize(
    ("architecture", "kinds"),
    [("llama", [*BLOCK_FORMATS][:6]), ("qwen2", [*BLOCK_FORMATS][6:]), ("qwen3", [*BLOCK_FORMATS][3:12])],
)
def test_a_file_of_llama_cpps_stays_packed_and_equals_transformers_dequantised_model(
    tmp_path, tokenizer, architecture, kinds
):
    path = write_foreign(tmp_path / "model.gguf", tokenizer, architecture, kinds)
    model, loaded_tokenizer = sp.load_gguf(path)
    assert {module.format_name for module in model.modules() if isinstance(module, Packed)} == set(kinds)
    assert sum(weight.nbytes for weight in model.parameters()) < 1.02 * path.stat().st_size
    assert loaded_tokenizer.encode(TEXT, add_special_tokens=False) == tokenizer.encode(TEXT)
    assert model.generation_config.eos_token_id == [0, 7]
    model.generation_config.eos_token_id = None

    theirs = AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file=path.name, dtype=torch.float32, eos_token_id=None)
    assert all(map(torch.equal, dequantised(model).parameters(), theirs.parameters()))
    assert error(model, theirs) < 0.04
    assert Engine(model).narrow_cache_dtype == torch.float16
    assert Engine(sp.load_gguf(path, dtype="float32")[0]).narrow_cache_dtype is None
    stock_logits = model(IDS).logits[:, -1]
    assert (assert_drafting_and_reuse_change_no_bit(model).logits[0] - stock_logits).norm() < 0.02 * stock_logits.norm()

    sp.enable(theirs).generate(IDS, max_new_tokens=2)
    assert sp.last_stats(theirs).fallback is None


def test_a_callers_cache_and_a_late_hook_beside_keys_in_fp16(tmp_path, tokenizer):
    model = sp.enable(sp.load_gguf(write_foreign(tmp_path / "model.gguf", tokenizer, "llama", ["q8_0"]))[0], None)
    options, cache = {"max_new_tokens": 4, "eos_token_id": None}, DynamicCache(config=model.config)
    first = model.generate(IDS, **options, **{CACHE: cache})
    assert cache.layers[0].keys.dtype == torch.float32
    assert model.generate(first, **options, **{CACHE: cache}).equal(expected := model.generate(first, **options))
    assert sp.last_stats(model).fallback is None
    watch = [lambda ids, scores: (model.lm_head.register_forward_hook(lambda *_: None), scores)[1]]
    assert model.generate(first, **options, logits_processor=watch).equal(expected)


def test_rotary_scaling_in_a_file(tmp_path, tokenizer):
    def frequencies(name, **options):
        model, _ = sp.load_gguf(write_foreign(tmp_path / name, tokenizer, "llama", ["q4_0"], **options))
        sp.save_gguf(model, tmp_path / "again.gguf")
        torch.testing.assert_close(
            sp.load_gguf(tmp_path / "again.gguf")[0].model.rotary_emb.inv_freq, model.model.rotary_emb.inv_freq
        )
        return model.model.rotary_emb.inv_freq

    plain = frequencies("plain.gguf")
    torch.testing.assert_close(plain, 5e4 ** -(torch.arange(32) / 32))
    linear = frequencies("linear.gguf", metadata={"rope.scaling.type": "linear", "rope.scaling.factor": 4.0})
    torch.testing.assert_close(linear, plain / 4)
    torch.testing.assert_close(frequencies("old.gguf", metadata={"rope.scale_linear": 4.0}), linear)
    yarn = frequencies(
        "yarn.gguf",
        metadata={"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0, "rope.scaling.original_context_length": 64},
    )
    torch.testing.assert_close(yarn[-1], plain[-1] / 4)
    factored = frequencies("factors.gguf", extra={"rope_freqs.weight": 32})
    torch.testing.assert_close(
        factored * torch.tensor(gguf.GGUFReader(tmp_path / "factors.gguf").tensors[-1].data), plain
    )


def test_other_types_are_rounded_to_8_bits_and_leave_the_activations_alone(tmp_path, tokenizer):
    path = write_foreign(tmp_path / "model.gguf", tokenizer, "llama", ["q4_0", "tq2_0", "tq1_0"])
    with pytest.warns(UserWarning, match="rounded some TQ1_0, TQ2_0 tensors of model.gguf to Q8_0"):
        model, _ = sp.load_gguf(path)
    assert {module.format_name for module in model.modules() if isinstance(module, Packed)} == {"q4_0", "q8_0"}
    assert (model.dtype, Engine(model).narrow_cache_dtype) == (torch.float32, torch.float16)
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}["blk.0.attn_v.weight"]
    expected = torch.tensor(gguf.dequantize(stored.data, stored.tensor_type))
    torch.testing.assert_close(dequantised(model).model.layers[0].self_attn.v_proj.weight, expected, rtol=2e-3, atol=0)


def test_a_file_with_16_bit_matrices_runs_in_their_type(tmp_path, tokenizer):
    model, _ = sp.load_gguf(write_foreign(tmp_path / "model.gguf", tokenizer, "llama", ["q4_0", "f16"]))
    assert (model.dtype, model.lm_head.weight.dtype, Engine(model).is_exact) == (torch.float16, torch.float16, True)


def test_a_bad_file_gets_one_clear_line(tmp_path, tokenizer, run):
    def written(architecture="llama", **options):
        return write_foreign(tmp_path / "source.gguf", tokenizer, architecture, ["q4_0"], **options).read_bytes()

    whole = written()
    entry = whole.index(b"output.weight") + len("output.weight")  # 2, two sizes, the type, the offset
    cases = [(whole[:size], "truncated or damaged") for size in (6, 200, 4000, len(whole) // 2, len(whole) - 40)]
    cases += [(b"", "not a GGUF file"), (b"version https://git-lfs.github.com/spec/v1\n", "not a GGUF file")]
    cases += [
        (whole[:4] + b"\x09" + whole[5:], "version 9 of the GGUF format"),
        (whole[:4] + whole[4:8][::-1] + whole[8:], "other byte order"),
        (whole[:8] + b"\xff" * 8 + whole[16:], "truncated or damaged"),
        (whole[: entry + 20] + b"\xee" + whole[entry + 21 :], "tensor output.weight has the type 238"),
        (whole[: entry + 24] + bytes(8) + whole[entry + 32 :], "its tensors overlap"),
        (written(metadata={"attention.causal": False}), "not causal"),
        (written(metadata={"attention.head_count": 0}), "no attention heads"),
        (written(metadata={"attention.key_length": 2**30}), "wider than its tensors"),
        (written(metadata={"embedding_length": 2**27}), "embedding_length is 134,217,728"),
        (written("phi3", metadata={"rope.dimension_count": 2**27}), "wider than its tensors"),
        (written(metadata={"expert_count": 4, "expert_used_count": 0}), "uses no experts"),
        (written("mamba"), "its architecture is 'mamba'"),
        (written(extra={"blk.0.ffn_gate_inp.weight": 4}), "blk.0.ffn_gate_inp.weight has no place"),
        (written(metadata={"block_count": 2}), "lacks the tensor blk.1"),
        (written(metadata={"feed_forward_length": 512}), r"is \[256, 256\], where the model has"),
        (written(metadata={"rope.scaling.type": "longrope"}), "longrope, is not supported"),
    ]
    for content, message in cases:
        (path := tmp_path / "bad.gguf").write_bytes(content)
        with pytest.raises(ValueError, match=f"^cannot load .*bad.gguf: .*{message}[^\n]*$"):
            sp.load_gguf(path)
    assert len(run("check", path, code=1).err.splitlines()) == 1
    assert "is not a file" in run("check", tmp_path / "missing.gguf", code=1).err


@pytest.mark.parametrize(("key", "offset"), [(b"tokenizer.ggml.token_type", 8), (b"tokenizer.ggml.model", 4)])
def test_a_damaged_length_inside_a_large_file_is_not_read(tmp_path, tokenizer, key, offset):
    whole = (path := write_foreign(tmp_path / "model.gguf", tokenizer, "llama", ["q4_0"])).read_bytes()
    at, length = whole.index(key) + len(key) + offset, 2**24 if offset == 8 else 2**28 + 1
    with path.open("wb") as file:
        file.write(whole[:at] + length.to_bytes(8, "little"))
        file.truncate(2**29)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="truncated or damaged"):
            sp.load_gguf(path)
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()


def test_a_saved_file_cannot_choose_the_code_that_runs(tmp_path, tokenizer, model, monkeypatch):
    config = model.config.to_dict() | {"attn_implementation": "flex_attention"}
    monkeypatch.setattr(type(model.config), "to_dict", lambda _: config)
    sp.save_gguf(model, path := tmp_path / "model.gguf", tokenizer)
    monkeypatch.undo()
    assert b"flex_attention" in path.read_bytes()
    assert sp.load_gguf(path)[0].config._attn_implementation == model.config._attn_implementation


def test_a_split_model_opens_by_any_of_its_parts(tmp_path, tokenizer):
    whole, _ = sp.load_gguf(write_foreign(tmp_path / "whole.gguf", tokenizer, "llama", ["q4_0"]))
    write_foreign(tmp_path / "model.gguf", tokenizer, "llama", ["q4_0"], split=5)
    first, second, third = sorted(tmp_path.glob("model-*"))
    model, _ = sp.load_gguf(second)
    assert (error(model, whole), model.name_or_path) == (0, str(first))

    third.write_bytes(third.read_bytes()[:-40])
    with pytest.raises(ValueError, match=f"its part {third.name}: it is truncated"):
        sp.load_gguf(first)
    third.write_bytes(second.read_bytes())
    with pytest.raises(ValueError, match="is not part 3 of 3"):
        sp.load_gguf(first)
    third.unlink()
    with pytest.raises(FileNotFoundError, match=f"the part {third.name} is not beside it"):
        sp.load_gguf(first)
    with pytest.raises(ValueError, match="one of 3 parts, whose names must end like -00001-of-00003"):
        sp.load_gguf(first.rename(tmp_path / "renamed.gguf"))


def test_a_repository_and_a_type_name_a_model(tmp_path, tokenizer, hub_server, run):
    write_foreign(tmp_path / "m-Q4_0.gguf", tokenizer, "llama", ["q4_0"], split=8)
    files = {f"Q4_0/{path.name}": path.read_bytes() for path in tmp_path.glob("*.gguf")}
    others = "mmproj-Q4_0 m-IQ4_0 m-Q4_0_8_8 m-Q4_K_M m-UD-Q4_K_M m-UD-Q4_K_XL m.Q8_0 other-Q8_0 m-BF16 m-Q6_K-imatrix"
    files |= {f"{name}.gguf": name.encode() for name in others.split()}
    hub_server.repos["team/m-GGUF"] = [("a" * 40, files)]
    assert sp.load_gguf("team/m-GGUF:q4_0")[0].lm_head.format_name == "q4_0"
    for tag, name in {"Q4_K_M": "m-Q4_K_M", "Q4_K_XL": "m-UD-Q4_K_XL", "other-Q8_0.gguf": "other-Q8_0"}.items():
        assert find_gguf(f"team/m-GGUF:{tag}").read_text() == name
    assert find_gguf("team/m-GGUF:m-Q6_K-imatrix.gguf").read_text() == "m-Q6_K-imatrix"
    with pytest.raises(ValueError, match=r"several Q8_0 files.*m.Q8_0.gguf, other-Q8_0.gguf"):
        find_gguf("team/m-GGUF:Q8_0")
    with pytest.raises(FileNotFoundError, match=r"has no F16 file. It has BF16, IQ4_0, Q4_0, "):
        find_gguf("team/m-GGUF:F16")
    assert "Check the name" in run("check", "team/absent:Q4_0", code=1).err
    hub_server.refusals["/tree/"] = 403, {}  # what has been downloaded is found without a list
    assert find_gguf("team/m-GGUF:Q4_0") == find_gguf("team/m-GGUF:Q4_0", local_files_only=True)


def test_a_head_that_cannot_be_built_is_left_out_with_a_warning(tmp_path, tokenizer):
    with_head = {"metadata": {"block_count": 2, "nextn_predict_layers": 1}, "extra": {"blk.1.nextn.enorm.weight": 256}}
    path = write_foreign(tmp_path / "model.gguf", tokenizer, "llama", ["q4_0"], **with_head)
    with pytest.warns(UserWarning, match="drafts without the head of model.gguf: that of a llama model"):
        assert sp.load_gguf(path)[0].config.num_hidden_layers == 1


def test_settings_that_are_not_understood_are_named(tmp_path, tokenizer):
    path = write_foreign(tmp_path / "model.gguf", tokenizer, "llama", ["q4_0"], metadata={"attention.novel": 2.0})
    with pytest.warns(UserWarning, match="does not know the settings attention.novel of model.gguf"):
        sp.load_gguf(path)
    write_foreign(path, tokenizer, "llama", ["q4_0"], metadata={"rope.freq_base_swa": 1e3})
    with pytest.warns(UserWarning, match="does not know the settings rope.freq_base_swa of"):
        sp.load_gguf(path)
