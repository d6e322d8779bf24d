"""The options of `generate`: each is honoured or sent to stock generation."""

import json
import time
import warnings

import pytest
import torch
from parity import assert_drafts_like_stock, assert_falls_back, ours, stock
from tiny import VOCAB, tiny_inputs, tiny_model
from transformers import DynamicCache, GenerationConfig, LogitsProcessor, WatermarkingConfig

import hf_specprefill as sp
from hf_specprefill.compat import options, versions

pytestmark = pytest.mark.filterwarnings("ignore:hf_specprefill is using stock")

ACCELERATED = {
    "repetition_penalty": {"repetition_penalty": 1.8},
    "no_repeat_ngram_size": {"no_repeat_ngram_size": 1},
    "bad_words_ids": {"bad_words_ids": [[token] for token in range(1, 150)]},
    "min_new_tokens": {"min_new_tokens": 12, "eos_token_id": list(range(1, 100))},
    "eos_token_id": {"eos_token_id": list(range(40, 52))},
    "forced_eos_token_id": {"forced_eos_token_id": 7},
    "sequence_bias": {"sequence_bias": [[[5], 4.0], [[5, 6], 9.0]]},
    "suppress_tokens": {"suppress_tokens": list(range(100)), "begin_suppress_tokens": list(range(100, 200))},
    "prefix_allowed_tokens_fn": {"prefix_allowed_tokens_fn": lambda row, ids: list(range(row + len(ids), 90, 3))},
    "do_sample": {"do_sample": True, "temperature": 0.7, "top_p": 0.9, "min_p": 0.01, "typical_p": 0.9},
    "watermarking_config": {"watermarking_config": WatermarkingConfig()},
    "output_scores": {"return_dict_in_generate": True, "output_scores": True, "eos_token_id": list(range(40, 52))},
    "output_logits": {"return_dict_in_generate": True, "output_logits": True, "repetition_penalty": 1.3},
    "prefill_chunk_size": {"prefill_chunk_size": 4},
    "cache_implementation": {"cache_implementation": "static"},
    "use_cache": {"use_cache": False},
    "generation_config": {"generation_config": GenerationConfig(do_sample=True, top_k=3)},
}
FALLBACK = {
    "num_beams": {"num_beams": 2},
    "prompt_lookup_num_tokens": {"prompt_lookup_num_tokens": 3},
    "output_hidden_states": {"output_hidden_states": True, "return_dict_in_generate": True},
    "output_attentions": {"output_attentions": True, "return_dict_in_generate": True},
}


def test_every_field_is_supported_or_a_declared_fallback():
    fields = {name for name in vars(GenerationConfig()) if not name.startswith("_")}
    assert fields <= options.SUPPORTED | set(options.FALLBACKS)
    assert not options.SUPPORTED & set(options.FALLBACKS)


@pytest.mark.parametrize("name", ACCELERATED)
@pytest.mark.parametrize("lengths", [(9,), (9, 3, 6)])
def test_accelerated(model, name, lengths):
    assert_drafts_like_stock(model, tiny_inputs(*lengths), **ACCELERATED[name])


@pytest.mark.parametrize("name", FALLBACK)
def test_left_to_stock(name):
    assert_falls_back(tiny_model(attention="eager"), name, **tiny_inputs(9), **FALLBACK[name])


def test_guidance(model):
    assert_drafts_like_stock(model, tiny_inputs(9), guidance_scale=1.5)


def test_given_positions(model):
    assert_drafts_like_stock(model, tiny_inputs(5), position_ids=torch.tensor([[0, 1, 7, 8, 30]]))


def test_unknown_option(model):
    model.generation_config.future_option = 3
    assert_falls_back(model, "future_option in the model's generation config is unknown", **tiny_inputs(9))


def test_input_embeddings(model):
    assert_falls_back(model, "inputs_embeds", inputs_embeds=torch.randn(1, 5, 48))


def test_right_padding(model):
    inputs = {name: value.flip(1) for name, value in tiny_inputs(9, 4).items()}
    assert_falls_back(model, "padded on the right", **inputs)


def test_a_stock_assistant_keeps_working(model):
    assert_falls_back(model, "stock assistant", **tiny_inputs(9), assistant_model=sp.enable(tiny_model(seed=1)))


def test_custom_generate(model):
    assert_falls_back(model, "custom generate", **tiny_inputs(9), custom_generate=lambda model, ids, **_: ids + 1)


def test_a_fallback_warns_once(model):
    sp.enable(model)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(3):
            model.generate(**tiny_inputs(4), num_beams=2, max_new_tokens=2)
    assert [str(w.message) for w in caught if "hf_specprefill" in str(w.message)] == [
        "hf_specprefill is using stock generate: num_beams=2 is left to stock generation."
    ]


def test_max_time(model):
    def slow(ids, scores):
        time.sleep(0.5 if ids.shape[1] == 12 else 0)
        return scores

    inputs = tiny_inputs(6)
    free = stock(model, **inputs, max_new_tokens=30)
    sp.enable(model, None)
    output = model.generate(
        **inputs, max_new_tokens=30, max_time=0.5, logits_processor=[slow], draft_text=free, tree_size=20
    )
    assert output.shape[1] <= 13  # stops at the very token, not at the end of the accepted run
    assert output.equal(free[:, : output.shape[1]])
    assert sp.last_stats(model).fallback is None
    assert sp.last_stats(model).accepted > 0


class Grammar(LogitsProcessor):
    """llguidance's matcher, which consumes each token once and cannot go back."""

    def __init__(self, tokenizer, schema, rows):
        import llguidance.hf

        vocabulary = llguidance.hf.from_tokenizer(tokenizer, n_vocab=VOCAB)
        grammar = llguidance.LLMatcher.grammar_from_json_schema(schema, defaults={"whitespace_flexible": False})
        self.matchers, self.started = [llguidance.LLMatcher(vocabulary, grammar) for _ in range(rows)], False

    def __call__(self, input_ids, scores):
        allowed = []
        for matcher, token in zip(self.matchers, input_ids[:, -1].tolist(), strict=True):
            if self.started and not matcher.is_stopped():
                assert matcher.consume_token(token)
            allowed.append(list(matcher.compute_logit_bias())[:VOCAB])
        self.started = True
        return scores.masked_fill(torch.tensor(allowed) == 0, -torch.inf)


@pytest.mark.parametrize("lengths", [(6,), (6, 3)])
def test_a_stateful_grammar(model, tokenizer, lengths):
    properties = {"animal": {"enum": ["fox", "dog"]}, "awake": {"type": "boolean"}}
    schema = {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}
    settings = {**tiny_inputs(*lengths), "max_new_tokens": 50, "eos_token_id": 0, "do_sample": True}
    expected = stock(model, **settings, logits_processor=[Grammar(tokenizer, schema, len(lengths))])
    sp.enable(model)
    grammar = Grammar(tokenizer, schema, len(lengths))
    output = ours(model, **settings, logits_processor=[grammar], draft_text=expected, tree_size=12)
    assert output.equal(expected)
    assert sp.last_stats(model).accepted > 10
    for text in tokenizer.batch_decode(output[:, 6:], skip_special_tokens=True):
        assert set(json.loads(text)) == set(properties)


def test_an_unknown_cache(model):
    class Special(DynamicCache):
        pass

    output = sp.enable(model).generate(**tiny_inputs(5), max_new_tokens=4, **{versions.CACHE: Special()})
    assert output.equal(stock(model, **tiny_inputs(5), max_new_tokens=4))
    assert "Special" in sp.last_stats(model).fallback


def test_an_untested_transformers_warns_once_and_works(monkeypatch):
    monkeypatch.setattr(versions, "NEWEST_TESTED", (5, 0))
    versions.warn_if_untested.cache_clear()
    with pytest.warns(UserWarning, match="tested up to transformers 5.0") as caught:
        for _ in range(2):
            assert_drafts_like_stock(tiny_model(), tiny_inputs(5))
    assert sum("tested up to" in str(warning.message) for warning in caught) == 1
