"""The tokenizer and the generation settings that a file of llama.cpp's stands for."""

import itertools
import json

import gguf
import pytest
from test_gguf_files import write_foreign
from tiny import TEXT, tiny_tokenizer
from tokenizers import pre_tokenizers

import hf_specprefill as sp
from hf_specprefill.compat.gguf_files import open_gguf
from hf_specprefill.compat.gguf_splitting import SPLITTINGS
from hf_specprefill.compat.gguf_tokenizers import Vocabulary
from hf_specprefill.compat.loading import load_tokenizer
from hf_specprefill.drafters.target import fingerprint
from hf_specprefill.quantisation.gguf_generation import generation_config

NORMAL, UNKNOWN, CONTROL, USER, UNUSED, BYTE = range(1, 7)
BYTES = dict.fromkeys(sorted(pre_tokenizers.ByteLevel.alphabet()), NORMAL)
PIECES = {"<unk>": UNKNOWN, "<s>": CONTROL, "</s>": CONTROL} | {f"<0x{byte:02X}>": BYTE for byte in range(256)}


@pytest.fixture
def write(tmp_path):
    """Writes a vocabulary alone. Other arguments are keys under `tokenizer.ggml`."""

    def write(kinds, metadata=None, model="gpt2", **settings):
        writer = gguf.GGUFWriter(path := tmp_path / "vocabulary.gguf", "llama")
        defaults = {"pre": "gpt-2", "merges": ["Ġ Ġ"]} if model == "gpt2" else {}
        defaults |= {"scores": [-float(rank) for rank in range(len(kinds))], "tokens": list(kinds)}
        settings = defaults | settings | {"model": model, "token_type": list(kinds.values())}
        for key, value in (
            {f"tokenizer.ggml.{key}": value for key, value in settings.items()} | (metadata or {})
        ).items():
            if value is not None:
                writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
        for step in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.close):
            step()
        return path

    return write


def test_every_token_has_the_files_id_and_spelling(write):
    added = {"  ": USER, "<\uff5cbegin\u2581of\u2581sentence\uff5c>": CONTROL, "[PAD]0": UNUSED, "<think>": USER}
    kinds = {"<first>": CONTROL} | BYTES | {"ĠĠ": NORMAL} | added | {"[PAD]1": UNUSED}
    tokenizer, texts = load_tokenizer(write(kinds)), [text for text, kind in kinds.items() if kind in (CONTROL, USER)]
    ids = tokenizer.encode("".join(texts))
    assert ids == [list(kinds).index(text) for text in texts]
    assert (tokenizer.decode(ids), tokenizer.decode(ids, skip_special_tokens=True)) == ("".join(texts), "  <think>")
    assert (tokenizer.convert_ids_to_tokens(257), len(tokenizer)) == ("ĠĠ", len(kinds) - 1)


def test_added_tokens_stay_out_of_the_base_by_which_a_drafter_knows_a_tokenizer(write, tokenizer, tmp_path):
    tiny_tokenizer("another model has other words than these").save_pretrained(tmp_path)
    described = json.loads(tokenizer.backend_tokenizer.to_str())["model"]
    kinds = dict.fromkeys(sorted(described["vocab"], key=described["vocab"].get), NORMAL) | {"<turn>": CONTROL}
    loaded = load_tokenizer(write(kinds, merges=[" ".join(pair) for pair in described["merges"]]))
    assert (loaded.encode(TEXT), fingerprint(loaded)) == (tokenizer.encode(TEXT), fingerprint(tokenizer))


@pytest.mark.parametrize(
    ("name", "pieces"),
    [
        ("gpt-2", "We|'|LL| addUp| 12345|==|\n\n|\n|x"),
        ("default", "We|'|LL| addUp| |123|45|==|\n\n|\n|x"),
        ("smollm", "We|'|LL| addUp| |1|2|3|4|5|==|\n\n|\n|x"),
        ("llama-bpe", "We|'LL| addUp| |123|45|==\n\n\n|x"),
        ("qwen2", "We|'LL| addUp| |1|2|3|4|5|==\n\n\n|x"),
        ("seed-coder", "We|'LL| addUp| |1|2|3|4|5|==|\n\n\n|x"),
        ("tekken", "We|'LL| add|Up| |1|2|3|4|5|==\n\n\n|x"),
        ("gpt-4o", "We'LL| add|Up| |123|45|==\n\n\n|x"),
        ("deepseek-coder", "We|'|LL| addUp| |1|2|3|4|5|==|\n|\n|\n|x"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*does not say how to split")
def test_text_is_split_as_the_file_says(write, name, pieces):
    backend, text = load_tokenizer(write(BYTES, pre=name)).backend_tokenizer, pieces.replace("|", "")
    assert "|".join(text[start:end] for _, (start, end) in backend.pre_tokenizer.pre_tokenize_str(text)) == pieces


def test_every_splitting_keeps_the_whole_text(write):
    text = "  Ünï's 中文12345\r\n\t a\u0301 <=> 😀 "
    for name in {splitting: name for name, splitting in SPLITTINGS.items() if name != "default"}.values():
        tokenizer = load_tokenizer(write(BYTES, pre=name))
        assert tokenizer.decode(tokenizer.encode(text)) == text
    with pytest.warns(UserWarning, match="does not say how to split text"):
        load_tokenizer(write(BYTES, pre=None))


def test_llama_3_takes_whole_words_and_starts_with_bos(write, tmp_path, model):
    kinds = BYTES | {"zzqq": NORMAL, "<|begin_of_text|>": CONTROL, "<|eot_id|>": CONTROL}
    loaded = load_tokenizer(write(kinds, pre="llama-bpe", bos_token_id=257, eos_token_id=258))
    loaded.truncation_side = "left"
    sp.save_gguf(model, tmp_path / "again.gguf", loaded)
    for one in (loaded, load_tokenizer(tmp_path / "again.gguf")):
        assert (one.encode("zzqq<|eot_id|>"), one.truncation_side) == ([257, 256, 258], "left")
        assert (one.bos_token_id, one.eos_token_id, one.clean_up_tokenization_spaces) == (257, 258, False)
    told = load_tokenizer(write(kinds, pre="llama-bpe", eos_token_id=258, add_bos_token=False, add_eos_token=True))
    assert told.encode("zzqq") == [256, 258]


def by_scores(text, scores):
    """SentencePiece's rule: join the pair whose token has the best score, and among equals the first."""
    pieces = list(text)
    while pairs := [(-scores[a + b], at) for at, (a, b) in enumerate(itertools.pairwise(pieces)) if a + b in scores]:
        at = min(pairs)[1]
        pieces[at : at + 2] = ["".join(pieces[at : at + 2])]
    return pieces


def test_sentencepiece_merges_by_score(write):
    scores = {text: -float(rank) for rank, text in enumerate(["ba", "▁a", "ab", "▁ab", "aa", "aba", "a", "b", "▁"])}
    scores |= dict.fromkeys(("▁▁", "▁▁▁▁", "▁▁▁"), -1e9)
    path = write(PIECES | dict.fromkeys(scores, NORMAL), model="llama", scores=[0.0] * len(PIECES) + [*scores.values()])
    tokenizer = load_tokenizer(path)
    for text in map("".join, itertools.product("ab ", repeat=6)):
        assert tokenizer.tokenize(text) == by_scores(f" {text}".replace(" ", "▁"), scores)
    assert tokenizer.tokenize("é") == ["▁", "<0xC3>", "<0xA9>"]


def test_sentencepiece_puts_a_space_before_each_stretch_of_text_unless_the_file_says_no(write):
    kinds = PIECES | dict.fromkeys(["▁o", "▁", "o"], NORMAL)
    for adds, expected in ((None, "<s>▁▁o</s>▁o"), (False, "<s>▁o</s>o")):
        tokenizer = load_tokenizer(write(kinds, model="llama", add_space_prefix=adds))
        assert "".join(tokenizer.convert_ids_to_tokens(tokenizer.encode(" o</s>o"))) == expected
        assert tokenizer.decode(tokenizer.encode(" o é"), skip_special_tokens=True) == " o é"
    phi = load_tokenizer(write(kinds | {"<|user|>": CONTROL}, {"general.name": "Phi3"}, model="llama"))
    assert phi.convert_ids_to_tokens(phi.encode("<|user|>\no")) == ["<s>", "<|user|>", "▁o"]


def test_gemma_4_merges_across_spaces_and_always_starts_with_bos(write):
    kinds = PIECES | dict.fromkeys(["▁", "o", "\n", "o▁", "\n\n"], NORMAL)
    tokenizer = load_tokenizer(
        write(kinds, model="gemma4", merges=["o ▁", "\n \n"], bos_token_id=1, add_bos_token=False)
    )
    assert tokenizer.convert_ids_to_tokens(tokenizer.encode("o o\n\n!")) == ["<s>", "o▁", "o", "\n\n", "<0x21>"]


def test_named_chat_templates(write):
    templates = {"tokenizer.chat_template": "plain", "tokenizer.chat_template.tool_use": "{{ tools[0].name }}"}
    tokenizer, chat = load_tokenizer(write(BYTES, templates)), [{"role": "user", "content": "Note it."}]
    assert tokenizer.apply_chat_template(chat, tokenize=False) == "plain"
    assert tokenizer.apply_chat_template(chat, tools=[{"name": "jot"}], tokenize=False) == "jot"


@pytest.mark.parametrize("start", ["", "  {% if true %}\n{% endif %}", "{{ bos_token }}", "<s>"])
def test_a_chat_starts_with_one_bos_if_texts_do(write, start):
    templates = dict.fromkeys(("tokenizer.chat_template", "tokenizer.chat_template.rag"), start + "o")
    kinds, chat = BYTES | {"<s>": CONTROL}, [{"role": "user", "content": "Note it."}]
    tokenizer = load_tokenizer(write(kinds, templates, bos_token_id=256, add_bos_token=True))
    for name in (None, "rag"):
        assert tokenizer.apply_chat_template(chat, chat_template=name)["input_ids"] == tokenizer.encode("o")
    assert load_tokenizer(write(kinds, templates, bos_token_id=256)).chat_template["default"] == start + "o"


@pytest.mark.parametrize(
    ("ends", "others"),
    [
        ("<|im_end|> <|fim_pad|> <|file_sep|> <end_of_turn> </s>", "<|im_start|> <|fim_prefix|>"),
        ("<|user|> <|end|> <|endoftext|>", "<|assistant|>"),
        ("<|return|> <|call|> <|endoftext|>", "<|end|> <|channel|>"),
        ("<eos> <turn|> <|tool_response>", "</s>"),
    ],
)
def test_end_tokens_are_also_found_by_their_text(write, ends, others):
    kinds = BYTES | dict.fromkeys(f"{ends} {others}".split(), USER)
    file = open_gguf(write(kinds, eos_token_id=256))
    ids = generation_config(file, Vocabulary(file)).eos_token_id
    assert sorted(list(kinds)[index] for index in ids) == sorted(ends.split())
    assert load_tokenizer(file.path).decode(ids[1:], skip_special_tokens=True) == ""


def test_an_ordinary_token_that_looks_like_an_end_stays_text_in_a_prompt(write):
    file = open_gguf(write(BYTES | {"</s>": NORMAL}))
    assert (Vocabulary(file).end_tokens(), len(load_tokenizer(file.path).encode("</s>"))) == ([256], 4)


def test_sampling_settings_become_the_generation_config(write):
    def settings(suppress_tokens=None, **values):
        metadata = {f"general.sampling.{key}": value for key, value in values.items()}
        file = open_gguf(write(BYTES, metadata, suppress_tokens=suppress_tokens))
        (config := generation_config(file, Vocabulary(file))).validate(strict=True)
        return {name: value for name, value in config.to_diff_dict().items() if name != "transformers_version"}

    assert settings() == settings(temp=0.0, top_k=5) == settings(penalty_repeat=1.1, penalty_last_n=0) == {}
    expected = {"do_sample": True, "temperature": 0.6, "top_k": 0, "top_p": 0.95, "min_p": 0.05}
    assert settings(temp=0.6, top_k=-1, top_p=0.95, min_p=0.05) == expected
    assert settings([3, 999], penalty_repeat=1.1) == {"repetition_penalty": 1.1, "suppress_tokens": [3]}
    with pytest.warns(UserWarning, match="with mirostat, which transformers lacks"):
        settings(mirostat=2)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"pre": "unheard-of"}, "the way called 'unheard-of'"),
        ({"model": "t5"}, "of the kind 't5'"),
        ({"merges": None}, "no merges"),
        ({"tokens": [*BYTES, "ab", "ab", "bc"]}, "the same text"),
        ({"model": "llama", "scores": [-1000.0] * 259}, "no scores"),
        ({"metaspace.prepend_scheme": "first"}, "before the first word alone"),
    ],
)
def test_a_tokenizer_that_cannot_be_rebuilt_is_refused(write, options, reason):
    with pytest.raises(ValueError, match=f"^cannot load a tokenizer from .*{reason}.*tokenizer='org/model'"):
        load_tokenizer(write(BYTES | dict.fromkeys(["ab", "bc", "cd"], NORMAL), **options))


def test_the_original_tokenizer_takes_the_place_of_a_refused_one(tmp_path, tokenizer, model_folder, monkeypatch):
    path = write_foreign(tmp_path / "old.gguf", tokenizer, "llama", ["q8_0"])
    path.write_bytes(path.read_bytes().replace(b"gpt-2", b"gpt-9"))
    with pytest.raises(ValueError, match="'gpt-9'") as refusal:
        sp.load_gguf(path)
    with pytest.raises(ValueError, match="has other tokens than the file"):
        sp.load_gguf(path, tokenizer=tiny_tokenizer("another model has other words than these"))
    monkeypatch.chdir(tmp_path)
    exec(str(refusal.value).split('"')[1].replace("'org/model'", repr(str(model_folder))))
    again, stored = sp.load_gguf("new.gguf")
    assert (stored.encode(TEXT), again.generation_config.eos_token_id) == (tokenizer.encode(TEXT), [0, 7])
