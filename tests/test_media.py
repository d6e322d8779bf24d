"""Calls with images: stock reads the prompt, and our loop decodes."""

import pytest
import torch
from parity import assert_drafts_like_stock, assert_falls_back, stock
from PIL import Image
from shrunk import AUDIO, IMAGE, IMAGE_START, shrunk_model
from test_prefix_reuse import kept, text
from tiny import tiny_model
from transformers import DynamicCache, Qwen2AudioConfig, Qwen2AudioForConditionalGeneration, pipeline

import hf_specprefill as sp
from hf_specprefill.compat.versions import CACHE, CAN_PATCH_RECURRENCES

pytestmark = [
    pytest.mark.filterwarnings("ignore:hf_specprefill is using stock"),
    pytest.mark.skipif(not CAN_PATCH_RECURRENCES, reason="these models are shrunk for transformers 5.27"),
]

LOGITS = {"return_dict_in_generate": True, "output_logits": True}
_SMALL_TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


def multimodal(model_type):
    if model_type == "gemma3":
        tower = {**_SMALL_TOWER, "image_size": 16, "patch_size": 4}
        return shrunk_model(model_type, vision_config=tower, mm_tokens_per_image=4)
    return shrunk_model(model_type, wrapper=True)


def with_image(model, seed=0, paddings=(0,)):
    """Rows of text with four placeholders for an image in the middle."""
    words = [token % 200 + 1 for token in text(12)]
    rows = [[0] * n + words[n:6] + [IMAGE_START] + [IMAGE] * 4 + words[6:] for n in paddings]
    ids, generator = torch.tensor(rows), torch.Generator().manual_seed(seed)
    inputs = {"input_ids": ids, "attention_mask": (ids != 0).long()}
    if model.config.model_type == "gemma3":
        pixels = torch.randn(len(rows), 3, 16, 16, generator=generator)
        return {**inputs, "pixel_values": pixels, "token_type_ids": (ids == IMAGE).long()}
    tower = model.config.vision_config
    pixels = torch.randn(16 * len(rows), 3 * tower.temporal_patch_size * tower.patch_size**2, generator=generator)
    grids = torch.tensor([[1, 4, 4]] * len(rows))
    return {**inputs, "pixel_values": pixels, "image_grid_thw": grids, "mm_token_type_ids": (ids == IMAGE).int()}


@pytest.mark.parametrize("model_type", ["gemma3", "qwen3_vl", "qwen3_5"])
class TestImages:
    def test_stocks_tokens(self, model_type):
        model = multimodal(model_type)
        assert_drafts_like_stock(model, with_image(model, paddings=(0, 3)), **LOGITS)
        assert_drafts_like_stock(model, with_image(model), do_sample=True, kernels=False)

    def test_no_prefix_is_served_for_another_image(self, model_type):
        model, answers = sp.enable(multimodal(model_type)), []
        for seed in (0, 1):
            options = {**with_image(model, seed), "max_new_tokens": 4, **LOGITS}
            answers.append(model.generate(**options).logits)
            stats = sp.last_stats(model)
            assert (stats.fallback, stats.reused_tokens, kept(model).nbytes) == (None, 0, 0)
            torch.testing.assert_close(answers[-1], stock(model, **options).logits, atol=3e-4, rtol=1e-4)
        assert not torch.allclose(answers[0][0], answers[1][0], atol=0.01)

    def test_a_second_turn_on_the_callers_cache(self, model_type):
        model, outputs = multimodal(model_type), []
        for generate in (stock, lambda model, **options: sp.enable(model).generate(**options)):
            cache = {CACHE: DynamicCache(config=model.config)}
            first = generate(model, **with_image(model), **cache, max_new_tokens=5)
            ids = torch.cat([first, torch.tensor([[7, 8, 9]])], 1)
            outputs.append(
                generate(model, input_ids=ids, attention_mask=torch.ones_like(ids), **cache, max_new_tokens=5, **LOGITS)
            )
        assert sp.last_stats(model).fallback is None
        torch.testing.assert_close(outputs[1].logits, outputs[0].logits, atol=3e-4, rtol=1e-4)

    def test_text_with_a_processors_token_types_is_accelerated_in_full(self, model_type):
        model, ids = sp.enable(multimodal(model_type)), torch.tensor([[token % 200 + 1 for token in text(40)]])
        types = {"token_type_ids" if model_type == "gemma3" else "mm_token_type_ids": torch.zeros_like(ids)}
        for _ in range(2):
            output = model.generate(ids, **types, max_new_tokens=5)
        assert sp.last_stats(model).reused_tokens >= 32
        assert output.equal(stock(model, input_ids=ids, **types, max_new_tokens=5))


def around(placeholder):
    ids = torch.tensor([[5, 6, 7, *[placeholder] * 4, 8, 9, 10]])
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def test_gemma4_with_an_image_that_attends_in_both_directions():
    tower = {**_SMALL_TOWER, "num_key_value_heads": 2, "head_dim": 16, "pooling_kernel_size": 2, "patch_size": 4}
    model = shrunk_model("gemma4", vision_config=tower, text={"use_bidirectional_attention": "vision"})
    inputs, places = around(IMAGE), torch.cartesian_prod(torch.arange(4), torch.arange(4))[None]
    image = {"pixel_values": torch.rand(1, 16, 48), "image_position_ids": places}
    assert_drafts_like_stock(
        model, {**inputs, **image, "mm_token_type_ids": (inputs["input_ids"] == IMAGE).int()}, **LOGITS
    )


def test_audio_on_a_type_that_is_not_listed():
    tower = {
        "d_model": 32,
        "encoder_layers": 1,
        "encoder_attention_heads": 2,
        "max_source_positions": 8,
        "num_mel_bins": 8,
    }
    config = Qwen2AudioConfig(audio_config=tower, text_config=tiny_model("qwen2").config, audio_token_index=AUDIO)
    audio = {"input_features": torch.randn(1, 8, 16), "feature_attention_mask": torch.ones(1, 16, dtype=torch.long)}
    assert_drafts_like_stock(Qwen2AudioForConditionalGeneration(config).eval(), {**around(AUDIO), **audio}, **LOGITS)


def test_a_prompt_with_an_image_is_not_compressed(tokenizer):
    model = multimodal("gemma3")
    compressor = sp.load_compressor(
        model, scorer=tiny_model(), tokenizer=tokenizer, scorer_tokenizer=tokenizer, keep=0.3
    )
    options = {**with_image(model), "max_new_tokens": 4}
    with pytest.warns(UserWarning, match="does not compress"):
        assert sp.enable(model, compressor=compressor).generate(**options).equal(stock(model, **options))
    assert sp.last_stats(model).fallback is None


def test_an_encoder_in_another_dtype():
    model = multimodal("qwen3_vl").bfloat16()
    model.model.visual.float()
    sp.enable(model).generate(**with_image(model), max_new_tokens=4)
    assert sp.last_stats(model).fallback is None


def test_a_cache_with_gradients_falls_back():
    model, cache = multimodal("gemma3"), DynamicCache()
    options = with_image(model)
    model(options["input_ids"][:, :3], **{CACHE: cache})
    sp.enable(model).generate(**options, **{CACHE: cache}, max_new_tokens=2)
    assert "gradients" in sp.last_stats(model).fallback


def test_a_model_that_counts_positions_in_its_own_way_falls_back(monkeypatch):
    model = multimodal("qwen3_vl")
    update = type(model)._update_model_kwargs_for_generation

    def skipping(self, *args, **kwargs):
        inputs = update(self, *args, **kwargs)
        inputs["position_ids"][..., -1] += 5
        return inputs

    monkeypatch.setattr(type(model), "_update_model_kwargs_for_generation", skipping)
    assert_falls_back(model, "depend on the image", **with_image(model))


@pytest.mark.download
@pytest.mark.slow
def test_a_real_model_describes_an_image_through_a_pipeline():
    describe = pipeline("image-text-to-text", "HuggingFaceTB/SmolVLM-256M-Instruct", dtype="float32")
    describe.processor.image_processor.do_image_splitting = False
    content = [{"type": "image", "image": Image.new("RGB", (64, 64), "red")}, {"type": "text", "text": "Describe it."}]
    options = {"text": [{"role": "user", "content": content}], "max_new_tokens": 10, "return_full_text": False}
    expected = describe(**options)[0]["generated_text"]
    assert sp.enable(describe)(**options)[0]["generated_text"] == expected
    stats = sp.last_stats(describe)
    assert (stats.fallback, stats.backend[:4], stats.drafted > 0) == (None, "cpu-", True)
