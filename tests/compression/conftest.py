import pytest
from compression_samples import CHAT_TEMPLATE, prose
from tiny import tiny_model, tiny_tokenizer

from hf_specprefill.compression import HeadSet, load_compressor
from hf_specprefill.evaluation.accuracy.baselines import PassageBM25


@pytest.fixture(scope="session")
def chat_tokenizer():
    tokenizer = tiny_tokenizer(prose(), 400)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<start>"]})
    tokenizer.chat_template = CHAT_TEMPLATE
    return tokenizer


@pytest.fixture(scope="session")
def count(chat_tokenizer):
    return lambda text: len(chat_tokenizer.encode(text, add_special_tokens=False))


@pytest.fixture(scope="session")
def scorer_model():
    return tiny_model(vocab_size=512, max_position_embeddings=1024, num_hidden_layers=3)


@pytest.fixture(scope="session")
def heads():
    return HeadSet(model="tiny", layers=3, heads=4, ehpc=[(1, 0), (1, 3)], auto=[(0, 1), (1, 2)])


@pytest.fixture(scope="session")
def attentive(chat_tokenizer, scorer_model, heads):
    """A compressor with a random model as its scorer."""
    return load_compressor(chat_tokenizer, scorer=scorer_model, heads=heads)


@pytest.fixture
def lexical(chat_tokenizer):
    """A compressor whose choices can be foreseen."""
    return load_compressor(chat_tokenizer, scorer=PassageBM25())
