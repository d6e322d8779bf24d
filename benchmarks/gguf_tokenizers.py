"""The tokenizers that we build from GGUF files, against llama.cpp's.

Usage: gguf_tokenizers.py FILE.gguf ...

llama.cpp's sources have vocabularies in `models/`, with its own test cases beside them, which are then run. With
llama-cpp-python installed, random texts and the end tokens are compared too.
"""

import importlib.util
import logging
import random
import sys
from pathlib import Path

from hf_specprefill.compat.gguf_files import open_gguf
from hf_specprefill.compat.gguf_tokenizers import Vocabulary

N_TEXTS = 1000
PIECES = [
    *("the", "The", " quick", " HTTPServer", "don't", "WE'LL", "naïve", "e\u0301", "привет", "中文", "한국어", "مرحبا"),
    *(" ", "  ", " " * 7, " " * 20, "\n", "\n\n", "\n" * 5, "\r\n", "\t", "\u00a0"),
    *("7", "2024", "1234567", "3.14", "½", "😀"),
    *(".", ",", "...", "==", "<", "/", "->", "`", "$", "_", "(x)", "\\", '"', "\u2014"),
]


def stored_cases(path, tokenizer):
    texts = Path(f"{path}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    cases = list(zip(texts, Path(f"{path}.out").read_text().splitlines(), strict=False))
    n_equal = sum(tokenizer.encode(text, add_special_tokens=False) == [*map(int, ids.split())] for text, ids in cases)
    return f"{n_equal} of {len(cases)} stored cases"


def random_cases(path, tokenizer, vocabulary):
    import llama_cpp

    logging.getLogger("llama-cpp-python").setLevel(logging.CRITICAL)
    placement = llama_cpp.llama_model_default_params()
    placement.vocab_only = True
    model = llama_cpp._internals.LlamaModel(path_model=str(path), params=placement, verbose=False)
    generator, added = random.Random(0), sorted(tokenizer.get_added_vocab())
    pieces = PIECES + generator.sample(added, min(len(added), 5))
    texts = ["".join(generator.choices(pieces, k=generator.randint(1, 12))) for _ in range(N_TEXTS)]
    unequal = [text for text in texts if tokenizer.encode(text) != model.tokenize(text.encode(), True, True)]
    ends = {index for index in range(model.n_vocab()) if llama_cpp.llama_vocab_is_eog(model.vocab, index)}
    others = [vocabulary.texts[index] for index in ends ^ set(vocabulary.end_tokens())]
    report = f"{N_TEXTS - len(unequal)} of {N_TEXTS} random texts"
    return (
        report
        + (f", but not {min(unequal, key=len)!r}" if unequal else "")
        + (f", other ends {others}" if others else "")
    )


def main(*paths):
    for path in map(Path, paths):
        try:
            tokenizer = (vocabulary := Vocabulary(open_gguf(path))).tokenizer()
        except ValueError as error:
            print(f"{path.name}: refused, because {str(error).partition(', so')[0]}")
            continue
        results = [stored_cases(path, tokenizer)] if Path(f"{path}.inp").exists() else []
        if importlib.util.find_spec("llama_cpp"):
            results.append(random_cases(path, tokenizer, vocabulary))
        print(f"{path.name}: {'; '.join(results)}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
