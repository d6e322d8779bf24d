"""Tiny heads, trained once for all tests on the tiny model's own answers."""

import functools
import random
import tempfile
from types import MappingProxyType

from tiny import TEXT, VOCAB, tiny_model, tiny_tokenizer

import hf_specprefill as sp

SHAPES = {
    "owl": (sp.OwlConfig, {"width": 32, "spec_rank": 4}),
    "dlite": (sp.DLiteConfig, {"width": 32, "sequential_rank": 24, "intermediate_size": 40, "head_dim": 8}),
}
QUICK = {"max_new_tokens": 24, "batch_size": 64, "learning_rate": 1e-2, "spec_steps": 3, "validation_share": 0.1}


def prompts(count):
    generator = random.Random(0)
    return [" ".join(generator.choices(TEXT.split(), k=generator.randint(3, 6))) for _ in range(count)]


def head_config(kind, **changes):
    config, shape = SHAPES[kind]
    return config(**{**shape, "draft_vocab_size": 200, "recent_tokens": 12, **changes})


def train(model, kind, folder, *, count=16, shape=(), work=None, **recipe):
    options = {"recipe": sp.Recipe(**{**QUICK, **recipe}), "tokenizer": _tokenizer(), "work": work}
    return sp.train(model, head_config(kind, **dict(shape)), prompts(count), folder, **options)


_tokenizer = functools.cache(tiny_tokenizer)


@functools.cache
def trained_head(kind):
    """A head for `tiny_model()`. Tests must not change it."""
    with tempfile.TemporaryDirectory() as folder:
        return train(tiny_model(), kind, f"{folder}/head", count=200, epochs=2, temperature=0.3, spec_steps=20).head


def owl(**options):
    return sp.OwlDrafter(trained_head("owl"), **options)


def dlite():
    return sp.DLiteDrafter(trained_head("dlite"))


class _Numbers:
    """A tokenizer for texts that are token ids written out."""

    chat_template, vocab_size = None, VOCAB + 1  # too large for the default drafter to ask it for general n-grams
    convert_ids_to_tokens, decode, added_tokens_decoder = list, str, MappingProxyType({})

    def encode(self, text, **_):
        return [*map(int, text.split())]


@functools.cache
def _head_that_knows(kind, text):
    chats = [[{"role": "user", "content": " ".join(text[:n])}] for n in range(1, 6)]
    for count, chat in enumerate(chats, 1):
        chat.append({"role": "assistant", "content": " ".join(text[count:])})
    recipe = sp.Recipe(**{**QUICK, "max_new_tokens": 64}, use_answers=True, epochs=15)
    with tempfile.TemporaryDirectory() as folder:
        return sp.train(
            tiny_model(), head_config(kind), chats, f"{folder}/head", recipe=recipe, tokenizer=_Numbers()
        ).head


def head_that_knows(kind, sequence):
    """A head for `tiny_model()` that has been trained on this very text, and so is sure of its guesses."""
    return _head_that_knows(kind, tuple(map(str, sequence.tolist())))
