import numpy as np
import pytest
import torch
from compression_samples import FACT, QUESTION, prose
from tiny import tiny_model
from torch.utils._python_dispatch import TorchDispatchMode

from hf_specprefill.compression import HeadSet, load_compressor
from hf_specprefill.compression.options import Options
from hf_specprefill.compression.passes import Reading
from hf_specprefill.compression.reader import Reader
from hf_specprefill.compression.scorers.ehpc import EhpcScorer
from hf_specprefill.compression.scorers.specprefill import SpecPrefillScorer
from hf_specprefill.compression.tokens import Vocabulary
from hf_specprefill.engine.engine import Engine

IDS = list(range(5, 45))


@torch.no_grad()
def stock_attention(model, ids):
    """[layers, heads, tokens, tokens], and the next token."""
    output = model(torch.tensor([ids]), output_attentions=True)
    return torch.cat(output.attentions), int(output.logits[0, -1].argmax())


def moving_average(values, kernel):
    padded = np.pad(values, kernel // 2)
    return np.convolve(padded, np.ones(kernel) / kernel, "valid")[: len(values)]


@pytest.mark.parametrize("cached", [True, False])
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {}),
        ("mistral", {"sliding_window": 16}),
        ("gemma2", {"sliding_window": 16, "attn_logit_softcapping": 2.0}),
        ("gpt2", {}),
        ("gpt_oss", {"sliding_window": 16}),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_watched_rows_equal_stock_attention(family, settings, cached):
    model = tiny_model(family, attention="eager", **settings)
    engine = Engine(model) if cached and family != "lfm2" else None
    reading = Reading(model, engine, None, IDS[:30], [1])
    (ours,), _ = reading.score(IDS[30:], 4, {1: [0, 3]})
    assert reading.engine is engine
    expected = stock_attention(model, IDS)[0][-1, [0, 3], -4:].mean(1).sum(0)
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("prefix", [10, 30, 36])
def test_a_longrope_scorer_agrees_with_stock_on_either_side_of_its_threshold_and_across_it(prefix):
    rotary = {"rope_type": "longrope", "short_factor": [1.0] * 6, "long_factor": [5.0] * 6, "rope_theta": 1e4}
    model = tiny_model("phi3", attention="eager", original_max_position_embeddings=32, rope_parameters=rotary)
    text = IDS[: prefix + 4]
    (ours,), _ = Reading(model, Engine(model), None, text[:prefix], [1]).score(text[prefix:], 4, {1: [0, 3]})
    expected = stock_attention(model, text)[0][-1, [0, 3], -4:].mean(1).sum(0)
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=1e-3)


@pytest.fixture
def reader(chat_tokenizer):
    return Reader(tiny_model(vocab_size=512, attention="eager", num_hidden_layers=3), Vocabulary(chat_tokenizer))


def whole_prompt(reader, question):
    return [*reader.opening, *IDS, *reader.vocabulary.encode("\n\nQuestion:"), *question.tokens]


def test_speculative_prefill_follows_the_paper(reader):
    question = reader.question("Why?")
    ids = whole_prompt(reader, question)
    length, steps = len(ids), []
    for _ in range(3):
        attention, token = stock_attention(reader.model, ids)
        rows = attention[:, :, -1, :length].flatten(0, 1)
        steps.append(np.max([moving_average(row / row.sum(), 13) for row in rows], 0))
        ids.append(token)
    ours = SpecPrefillScorer(reader, Options(look_ahead=3)).token_scores(IDS, question)
    np.testing.assert_allclose(ours, np.mean(steps, 0)[len(reader.opening) :][: len(IDS)], atol=1e-5)


def test_ehpc_follows_the_paper_and_stops_at_its_layer(reader, heads):
    question = reader.question("Why?")
    attention = stock_attention(reader.model, whole_prompt(reader, question))[0]
    rows = attention[1, [0, 3], -4:].mean(1)[:, len(reader.opening) :][:, : len(IDS)]
    reader.model.model.layers[2].register_forward_pre_hook(lambda *_: pytest.fail("a layer too many"))
    ours = EhpcScorer(reader, heads, Options(observation=4, pooling=8)).token_scores(IDS, question)
    np.testing.assert_allclose(ours, sum(moving_average(row, 8) for row in rows), atol=1e-5)


@pytest.mark.parametrize("method", ["auto", "specprefill", "ehpc"])
def test_later_questions_reuse_the_reading_and_get_the_same_result(attentive, method):
    compressor = attentive.with_options(method=method, keep=0.2, look_ahead=2)
    compressor.reset()
    cold = compressor.compress(prose(), QUESTION)
    compressor.reset()
    compressor.compress(prose(), "How many boats?")
    read = compressor.scorer.tokens_read
    assert compressor.compress(prose(), QUESTION) == cold
    assert compressor.scorer.tokens_read == read


def test_the_cache_is_bounded_and_the_first_cut_limits_the_reading(chat_tokenizer, scorer_model, heads, count):
    compressor = load_compressor(chat_tokenizer, scorer=scorer_model, heads=heads, cache_bytes=900_000, budget=100)
    assert FACT in compressor.compress(prose(200), QUESTION).text
    assert 0 < compressor.scorer.cache.nbytes <= 900_000
    assert 1500 < compressor.scorer.tokens_read < 3000 < count(prose(200)) / 3


@pytest.mark.parametrize("method", ["auto", "specprefill", "ehpc"])
def test_a_text_beyond_the_scorer_s_window_is_scored_throughout(chat_tokenizer, heads, method):
    model = tiny_model("gpt2", vocab_size=512, num_hidden_layers=3)  # it has no position past its window
    compressor = load_compressor(chat_tokenizer, scorer=model, heads=heads, method=method, keep=0.5, look_ahead=2)
    result = compressor.compress(prose(), "Xyz?")
    assert result.original_tokens > 2 * 256 and all(unit.score > 0 for unit in result.candidates)


@pytest.mark.parametrize("method", ["specprefill", "ehpc"])
def test_no_square_matrix_is_built(attentive, count, method):
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            self.size = max(self.size, result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    attentive.reset()
    with Largest() as largest:
        attentive.with_options(method=method, keep=0.2, look_ahead=2).compress(prose(), QUESTION)
    assert 0 < largest.size < count(prose()) ** 2 / 2


def test_a_model_outside_the_attention_interface_is_refused(chat_tokenizer):
    with pytest.raises(ValueError, match="cannot be a scorer"):
        load_compressor(chat_tokenizer, scorer=tiny_model("mamba", vocab_size=512, num_attention_heads=None))
    with pytest.raises(ValueError, match="cannot be a scorer"):
        load_compressor(chat_tokenizer, scorer=tiny_model("bloom", vocab_size=512))


def test_the_pilot_runs_once_for_each_set_of_weights(chat_tokenizer):
    def tokens_read(seed):
        return load_compressor(chat_tokenizer, scorer=tiny_model(vocab_size=512, seed=seed)).scorer.tokens_read

    assert tokens_read(11) > 0 and tokens_read(11) == 0 and tokens_read(12) > 0


@pytest.mark.parametrize(
    ("name", "layers", "width", "first"),
    [
        ("meta-llama/Meta-Llama-3.1-8B-Instruct", 32, 32, (13, 18)),
        ("microsoft/Phi-3.5-mini-instruct", 32, 32, (17, 7)),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", 30, 9, (21, 8)),
    ],
)
def test_shipped_heads_need_no_pilot(name, layers, width, first):
    from hf_specprefill.compression.heads import heads_for

    model = tiny_model(num_hidden_layers=1)
    model.name_or_path = name
    model.config.update({"num_hidden_layers": layers, "num_attention_heads": width})
    assert heads_for(model, pytest.fail).ehpc[0] == first


def test_heads_files_are_checked(tmp_path, heads, chat_tokenizer):
    path = heads.save(tmp_path)
    assert HeadSet.load(tmp_path) == HeadSet.load(path) == heads
    with pytest.raises(ValueError, match="these heads are for tiny"):
        load_compressor(chat_tokenizer, scorer=tiny_model(vocab_size=512), heads=path)
    for old, new, message in [
        ("[1, 3]", "[9, 3]", "damaged"),
        ('version": 1', 'version": 2', "upgrade"),
        ("{", "", "JSON"),
    ]:
        path.write_text(heads.to_json().replace(old, new))
        with pytest.raises(ValueError, match=message):
            HeadSet.load(path)


@pytest.mark.download
def test_the_default_scorer_finds_an_answer_that_shares_no_word_with_the_question(small_model):
    model, tokenizer = small_model
    text = prose(4, "My sister adores ripe mangoes.")
    assert "mangoes" in load_compressor(tokenizer, scorer=model, budget=30).compress(text, "Favourite fruit?").text
