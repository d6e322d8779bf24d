"""`load_gguf` on files as llama.cpp writes them."""

import json
import warnings
from contextlib import nullcontext

import gguf
import numpy as np
import pytest
import torch
from test_block_kernels import random_blocks
from test_quantised_models import IDS, assert_drafting_and_reuse_change_no_bit, dequantised, error
from tiny import TEXT, tiny_tokenizer
from tokenizers import pre_tokenizers
from transformers import AutoModelForCausalLM, DynamicCache

import hf_specprefill as sp
from hf_specprefill.compat.gguf_tokenizers import HAS_CURRENT_CONVERTER, read_tokenizer
from hf_specprefill.compat.versions import CACHE
from hf_specprefill.drafters.target import fingerprint
from hf_specprefill.engine.engine import Engine
from hf_specprefill.kernels.blocks import BLOCK_FORMATS
from hf_specprefill.quantisation.layers import Packed


def write_foreign(path, tokenizer, architecture, kinds, *, metadata=None, extra=None, pre=None, words=(), special=()):
    """A file as llama.cpp's converter lays it out, with random blocks of `kinds` in turn."""
    writer, width, head_dim = gguf.GGUFWriter(path, architecture), 256, 64 if architecture != "qwen3" else 128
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
    writer.add_token_list(tokens := [*sorted(described["vocab"], key=described["vocab"].get), *words, *special])
    writer.add_token_types([3] + [1] * (len(tokens) - 1 - len(special)) + [3] * len(special))
    if pre:
        writer.add_tokenizer_pre(pre)
        writer.add_bos_token_id(len(tokens) - len(special))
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


@pytest.mark.parametrize("architecture", ["llama", "qwen2", "qwen3"])
def test_a_file_of_llama_cpps_stays_packed_and_equals_transformers_dequantised_model(tmp_path, tokenizer, architecture):
    path = write_foreign(tmp_path / "model.gguf", tokenizer, architecture, list(BLOCK_FORMATS))
    model, loaded_tokenizer = sp.load_gguf(path)
    assert {module.format_name for module in model.modules() if isinstance(module, Packed)} == set(BLOCK_FORMATS)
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


def test_llama_3s_tokens_are_those_of_llama_cpp_whatever_lies_beside_the_file(tmp_path, tokenizer):
    tiny_tokenizer("another model has other words than these").save_pretrained(tmp_path)
    special, first = ["<|begin_of_text|>", "<|end_of_text|>", "<|eom_id|>", "<|eot_id|>"], tokenizer.vocab_size + 1
    options = {"pre": "llama-bpe", "words": ["zzqq"], "special": special}
    with nullcontext() if HAS_CURRENT_CONVERTER else pytest.warns(UserWarning, match="asks for 'llama-bpe'"):
        model, loaded = sp.load_gguf(write_foreign(tmp_path / "model.gguf", tokenizer, "llama", ["q8_0"], **options))
    assert (loaded.bos_token_id, loaded.eos_token_id, loaded.clean_up_tokenization_spaces) == (first, 0, False)
    assert set(model.generation_config.eos_token_id) == {0, 7, first + 1, first + 2, first + 3}
    assert len(loaded) == model.config.vocab_size
    loaded.truncation_side = "left"
    sp.save_gguf(model, tmp_path / "again.gguf", loaded)
    for one in (loaded, sp.load_gguf(tmp_path / "again.gguf")[1]):
        assert one.encode("the quick fox") == [first, *tokenizer.encode("the quick fox")]
        assert (one.encode("zzqq<|eot_id|>"), one.truncation_side) == ([first, first - 1, first + 3], "left")


def test_special_tokens_keep_their_spelling_and_stay_out_of_the_base_vocabulary(tmp_path, tokenizer):
    special = [f"<\uff5c{name}\uff5c>" for name in ("begin\u2581of\u2581sentence", "User", "Assistant")]
    path = write_foreign(tmp_path / "model.gguf", tokenizer, "qwen2", ["q8_0"], pre="deepseek-r1-qwen", special=special)
    loaded, first = read_tokenizer(path), len(tokenizer)
    ids = loaded.encode(text := f"{loaded.bos_token}{special[1]}the{special[2]}")
    assert ids == [first, first + 1, *tokenizer.encode("the"), first + 2]
    assert (loaded.decode(ids), loaded.decode(ids, skip_special_tokens=True)) == (text, "the")
    assert fingerprint(loaded) == fingerprint(tokenizer)


def test_text_is_split_as_the_file_says_or_there_is_a_warning(tmp_path):
    original, text = tiny_tokenizer(f"{TEXT}\n\n" + " 12 \n\n\n" * 50), "the 12\n\n1"
    like_gpt_2 = original.encode(text)
    steps = [pre_tokenizers.Digits(individual_digits=True), original.backend_tokenizer.pre_tokenizer]
    original.backend_tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)

    def encode(pre):
        path = write_foreign(tmp_path / f"{pre}.gguf", original, "llama", ["q8_0"], pre=pre, special=["<s>"])
        return read_tokenizer(path).encode(text)

    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        assert encode("smollm") == original.encode(text) != like_gpt_2 == encode("gpt-2")
    with pytest.warns(UserWarning, match="asks for 'unheard-of'"):
        encode("unheard-of")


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


def test_other_types_are_dequantised_with_a_notice(tmp_path, tokenizer):
    path = write_foreign(tmp_path / "model.gguf", tokenizer, "llama", ["q4_0", "q4_1", "f16", "q5_1"])
    with pytest.warns(UserWarning, match="no kernels for Q4_1, Q5_1"):
        model, _ = sp.load_gguf(path, dtype=torch.float32)
    assert error(model, AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file=path.name, dtype=torch.float32)) < 0.04
    assert Engine(model).is_exact


def test_a_bad_file_gets_one_clear_line(tmp_path, tokenizer, run):
    def written(architecture="llama", **options):
        return write_foreign(tmp_path / "source.gguf", tokenizer, architecture, ["q4_0"], **options).read_bytes()

    whole = written()
    cases = [(whole[:size], "truncated or damaged") for size in (6, 200, 4000, len(whole) // 2, len(whole) - 40)]
    cases += [(b"", "not a GGUF file"), (b"version https://git-lfs.github.com/spec/v1\n", "not a GGUF file")]
    cases += [
        (whole[:4] + b"\x09" + whole[5:], "does not know its format"),
        (written(metadata={"attention.head_count": 0}), "no attention heads"),
        (written(metadata={"attention.key_length": 2**30}), "wider than its tensors"),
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


def test_a_sentencepiece_vocabulary_keeps_its_special_tokens_and_starts_with_bos(tmp_path):
    writer = gguf.GGUFWriter(path := tmp_path / "model.gguf", "llama")
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens := ["<unk>", "<s>", "</s>", "▁", "a", "b", ".", "ab", "▁ab"])
    writer.add_token_types([2, 3, 3] + [1] * (len(tokens) - 3))
    writer.add_token_scores([-float(rank) for rank in range(len(tokens))])
    writer.add_unk_token_id(0)
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)
    writer.add_chat_template("{{ bos_token }}{{ messages[0].content }}{{ eos_token }}")
    for step in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file, writer.close):
        step()
    tokenizer = read_tokenizer(path)
    assert tokenizer.encode("ab ab") == [1, 8, 8]
    assert tokenizer.decode([8, 3, 6]) == "ab ."
    assert tokenizer.apply_chat_template([{"role": "user", "content": "ab"}], tokenize=False) == "<s>ab</s>"
