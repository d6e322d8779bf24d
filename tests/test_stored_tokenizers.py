"""Finding the tokenizer that is stored with a model."""

import pytest
from tiny import TEXT, VOCAB, tiny_model, tiny_tokenizer
from transformers import AutoModelForCausalLM

from hf_specprefill.compat.loading import tokenizer_of
from hf_specprefill.drafters import Target

OLD, NEW = "a" * 40, "b" * 40


@pytest.fixture
def versions(hub_server, tmp_path):
    """The vocabularies of two commits of the repository team/model."""
    vocabularies = {}
    for commit, text, size in [(OLD, TEXT[::-1], VOCAB), (NEW, TEXT, VOCAB + 4)]:
        tokenizer = tiny_tokenizer(text)
        for part in (tiny_model(vocab_size=size), tokenizer):
            part.save_pretrained(tmp_path / commit)
        files = {path.name: path.read_bytes() for path in (tmp_path / commit).iterdir()}
        hub_server.repos.setdefault("team/model", []).append((commit, files))
        vocabularies[commit] = tokenizer.get_vocab()
    assert vocabularies[OLD] != vocabularies[NEW]
    return vocabularies


def test_the_tokenizer_is_of_the_models_revision(versions, hub_server):
    old = AutoModelForCausalLM.from_pretrained("team/model", revision=OLD)
    assert tokenizer_of(old).get_vocab() == versions[OLD]
    new = AutoModelForCausalLM.from_pretrained("team/model")
    assert tokenizer_of(new.config).get_vocab() == versions[NEW]
    hub_server.repos.clear()  # both are cached now
    assert Target.of(old).tokenizer.get_vocab() == versions[OLD]
    assert Target.of(new).tokenizer.get_vocab() == versions[NEW]


def test_a_recorded_commit_is_believed(versions):
    model = AutoModelForCausalLM.from_pretrained("team/model")
    model.config._commit_hash = OLD
    assert tokenizer_of(model).get_vocab() == versions[OLD]


def test_added_tokens_are_told_from_padding(tokenizer, tmp_path, caplog):
    for part in (tiny_model(vocab_size=VOCAB + 20), tokenizer):
        part.save_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert len(tokenizer_of(model)) == len(tokenizer)
    assert "resized" not in caplog.text
    model.resize_token_embeddings(len(tokenizer) + 2)
    assert len(tokenizer_of(model)) == len(tokenizer)
    assert f"resized to {len(tokenizer) + 2} tokens" in caplog.text


def test_a_model_without_a_name(model):
    with pytest.raises(ValueError, match="no tokenizer: pass one"):
        tokenizer_of(model, ": pass one")
    assert Target.of(model).tokenizer is None
