"""The tokenizer of a GGUF file: the one that `save_gguf` has stored, or one that gives the ids that llama.cpp gives."""

from __future__ import annotations

import json
import warnings
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from .gguf_files import GgufFile
from .gguf_splitting import SPLITTINGS

TOKENIZER_KEY = "hf_specprefill.tokenizer"
"""The key under which a GGUF file that we wrote holds its tokenizer."""

_SETTINGS = (
    "chat_template",
    "clean_up_tokenization_spaces",
    "model_input_names",
    "model_max_length",
    "padding_side",
    "split_special_tokens",
    "truncation_side",
)
_ADDED = (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)
_SPACE = "\u2581"
_TEMPLATE_KEY = "tokenizer.chat_template"
_BOS_LINE = "{{ bos_token }}{# as in llama.cpp #}\n"  # a line's end after a comment is not rendered
_ADVICE = (
    "Give the original tokenizer to load_gguf as tokenizer='org/model'. For the commands, put both in a new file: "
    'python -c "import hf_specprefill as sp; '
    "sp.save_gguf(sp.load_gguf('old.gguf', tokenizer='org/model')[0], 'new.gguf')\""
)
_END_KINDS = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
# Most files name one end token. llama.cpp knows the ends of a text, a turn, a tool call and an infilling by their text.
_END_TEXTS = """
    <|endoftext|> <|end_of_text|> </s> <eos> [EOS] <\uff5cend\u2581of\u2581sentence\uff5c>
    <|eot_id|> <|eot|> <|im_end|> <|ifm|im_end|> <|end|> <end_of_turn> <turn|> <end_of_utterance> <EOT> _<EOT> [EOT]
    [e~[ <|return|> <|flush|> <|eom_id|> <|call|> <|calls|> <|tool_response>
    <|fim_pad|> <fim-pad> <fim_pad> <PAD> [PAD] <|fim_repo|> <|repo_name|> <fim-repo> <REPO> <reponame> <|file_sep|>
    """.split()  # noqa: SIM905


def tokenizer_as_json(tokenizer: Any) -> str:
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise ValueError(f"a {type(tokenizer).__name__} cannot be stored in a GGUF file")
    settings = {name: getattr(tokenizer, name) for name in _SETTINGS} | tokenizer.special_tokens_map
    settings["extra_special_tokens"] = [*map(str, tokenizer.extra_special_tokens)]
    return json.dumps({"tokenizer": tokenizer.backend_tokenizer.to_str(), "settings": settings})


def read_tokenizer(file: GgufFile) -> Any:
    if stored := json.loads(file.get(TOKENIZER_KEY, "null")):
        return PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(stored["tokenizer"]), **stored["settings"])
    return Vocabulary(file).tokenizer()


class Vocabulary:
    """The tokens that llama.cpp's converter has written."""

    def __init__(self, file: GgufFile) -> None:
        self._file, self._model = file, file.get("tokenizer.ggml.model")
        self.texts = [text or f"[EMPTY_{index}]" for index, text in enumerate(self._get("tokens", ()))]
        self._ids = {text: index for index, text in enumerate(self.texts)}
        self._kinds = list(self._get("token_type") or [TokenType.NORMAL] * len(self.texts))[: len(self.texts)]
        if len(self._kinds) < len(self.texts):
            raise ValueError("it has fewer token types than tokens")

    def _get(self, key: str, default: Any = None) -> Any:
        return self._file.get(f"tokenizer.ggml.{key}", default)

    def special(self, kind: str) -> int | None:
        """The id of a token such as "bos"."""
        defaults = {"unknown": 0, "bos": 1, "eos": 2} if self._model == "llama" else {}
        ids = self._get(f"{kind}_token_id"), defaults.get(kind)
        return next((index for index in ids if index is not None and 0 <= index < len(self.texts)), None)

    def end_tokens(self) -> list[int]:
        named = [index for kind in _END_KINDS if (index := self.special(kind)) is not None]
        return list(dict.fromkeys([*named, *self._ends_by_text()]))

    def _ends_by_text(self) -> list[int]:
        found = {text: self._ids[text] for text in _END_TEXTS if text in self._ids}
        if found.keys() & {"<|return|>", "<|flush|>"} and found.keys() & {"<|call|>", "<|calls|>"}:
            found.pop("<|end|>", None)  # in gpt-oss's format it ends the reasoning, and the answer follows
        if "<eos>" in found:
            found.pop("</s>", None)  # for Gemma it is HTML
        return list(found.values())

    def check_tokenizer(self, tokenizer: Any) -> None:
        """Refuse a tokenizer of another model. The converter respells a few tokens, so a few may differ."""
        ordinary = [index for index, kind in enumerate(self._kinds) if kind == TokenType.NORMAL]
        ids = tokenizer.get_vocab()
        if 100 * sum(ids.get(self.texts[index]) != index for index in ordinary) > len(ordinary):
            raise ValueError("the tokenizer that was given has other tokens than the file")

    def tokenizer(self) -> Any:
        if self._model not in ("gpt2", "llama", "gemma4") or not self.texts:
            raise _refusal(f"its vocabulary is of the kind {self._model!r}" if self.texts else "it has no vocabulary")
        if len(self._ids) < len(self.texts):
            raise _refusal("two of its tokens have the same text")
        added = {index: kind for index, kind in enumerate(self._kinds) if kind in _ADDED}
        # Qwen has </s> as an ordinary token, and its own tokenizer cuts that tag of HTML into three.
        added |= {end: TokenType.CONTROL for end in self._ends_by_text() if end in added or self.texts[end] != "</s>"}
        # Added tokens that end the vocabulary are not in the original's base either, by which a drafter knows it.
        n_used = max(index for index, kind in enumerate(self._kinds) if kind != TokenType.UNUSED or index in added) + 1
        n_base = next(index for index in range(n_used, -1, -1) if index - 1 not in added)
        base = dict(zip(self.texts, range(n_base), strict=False))
        backend, adds_bos = self._byte_level(base) if self._model == "gpt2" else self._with_escaped_spaces(base)
        backend.add_tokens([self._added_token(index, added[index]) for index in sorted(added)])
        names = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
        special = {name: index for name, kind in names.items() if (index := self.special(kind)) is not None}
        adds_bos = self._get("add_bos_token", adds_bos) or self._model == "gemma4"  # its first files said otherwise
        bos, eos = special.get("bos_token") if adds_bos else None, special.get("eos_token")
        tokenizer = PreTrainedTokenizerFast(
            tokenizer_object=backend, chat_template=self._templates(bos), name_or_path=str(self._file.path)
        )
        for name, index in special.items():  # the constructor would also make an ordinary token an added one
            setattr(tokenizer, name, self.texts[index])
        tokenizer.backend_tokenizer.post_processor = _framing(bos, eos if self._get("add_eos_token") else None, self)
        return tokenizer

    def _added_token(self, index: int, kind: int) -> AddedToken:
        text, name = self.texts[index], self._file.get("general.name", "").lower()
        # No key says that Phi-3's tokens swallow the spaces after them, so llama.cpp goes by the model's name.
        strips = ("phi-3" in name or "phi3" in name) and text not in ("<unk>", "<s>", "<|endoftext|>")
        return AddedToken(text, normalized=False, special=kind != TokenType.USER_DEFINED, rstrip=strips)

    def _templates(self, bos: int | None) -> str | dict[str, str] | None:
        """llama.cpp starts a chat with `bos` whatever the template says, so some exporters take it out of that."""
        templates, prefix = {}, f"{_TEMPLATE_KEY}."
        for key, text in self._file.metadata.items():
            if text and (key == _TEMPLATE_KEY or key.startswith(prefix)):
                lacks_bos = bos is not None and "bos_token" not in text and self.texts[bos] not in text
                templates[key[len(prefix) :] or "default"] = _BOS_LINE + text if lacks_bos else text
        return templates if templates.keys() - {"default"} else templates.get("default")

    def _byte_level(self, base: dict[str, int]) -> tuple[Tokenizer, bool]:
        """The tokenizer without added tokens, and whether a text starts with BOS by default."""
        if (name := self._get("pre") or "default") not in SPLITTINGS:
            raise _refusal(f"it splits text in the way called {name!r}")
        if name == "default":
            warnings.warn(
                f"hf_specprefill: {self._file.path.name} does not say how to split text, so it gets llama.cpp's "
                f"default, with which the model may answer worse. {_ADVICE}",
                stacklevel=2,
            )
        splitting = SPLITTINGS[name]
        backend = Tokenizer(models.BPE(base, self._stored_merges(base), ignore_merges=splitting.takes_whole_words))
        steps = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
        as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence([*steps, as_bytes]), decoders.ByteLevel()
        return backend, splitting.adds_bos

    def _with_escaped_spaces(self, base: dict[str, int]) -> tuple[Tokenizer, bool]:
        """The same for SentencePiece, and for Gemma 4, which also spells a space as U+2581."""
        is_scored = self._model == "llama"
        merges = self._scored_merges(base) if is_scored else self._stored_merges(base)
        unknown = None if (index := self.special("unknown")) is None or index >= len(base) else self.texts[index]
        backend = Tokenizer(models.BPE(base, merges, unk_token=unknown, byte_fallback=True))
        escapes: list[Any] = [normalizers.Replace(" ", _SPACE)]
        unescapes: list[Any] = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        if is_scored and self._get("add_space_prefix", True):  # at the start, and after every added token
            escapes.append(normalizers.Prepend(_SPACE))
            unescapes.append(decoders.Strip(" ", 1, 0))
        backend.normalizer, backend.decoder = normalizers.Sequence(escapes), decoders.Sequence(unescapes)
        if not is_scored:
            backend.pre_tokenizer = pre_tokenizers.Split(Regex("\n+"), "isolated")
        return backend, True

    def _stored_merges(self, base: dict[str, int]) -> list[tuple[str, str]]:
        if (merges := self._get("merges")) is None:
            raise _refusal("it has no merges")
        if self._get("metaspace.prepend_scheme", "never") != "never":
            raise _refusal("it puts a space before the first word alone")
        pairs = ((merge[:cut], merge[cut + 1 :]) for merge in merges if (cut := merge.find(" ", 1)) > 0)
        return [(left, right) for left, right in pairs if left in base and right in base and left + right in base]

    def _scored_merges(self, base: dict[str, int]) -> list[tuple[str, str]]:
        """SentencePiece joins the pair whose token has the best score, and among equals the first in the text.

        Ranks cannot depend on the text. For runs of spaces, which are all that usually tie, it comes to the same if
        the longer left part goes first.
        """
        scores = self._get("scores") or [0.0] * len(self.texts)
        made = [index for text, index in base.items() if len(text) > 1 and self._kinds[index] == TokenType.NORMAL]
        if 2 * len({scores[index] for index in made}) < len(made):
            raise _refusal("its tokens have no scores by which to merge them")
        ranked = sorted(
            (-scores[index], -cut, text[:cut], text[cut:])
            for index in made
            for text in [self.texts[index]]
            for cut in range(1, len(text))
            if text[:cut] in base and text[cut:] in base
        )
        return [(left, right) for _, _, left, right in ranked]


def _framing(bos: int | None, eos: int | None, vocabulary: Vocabulary) -> Any:
    """What puts these tokens around each text."""
    ends = {name: index for name, index in (("bos", bos), ("eos", eos)) if index is not None}

    def around(text: str) -> list[str]:
        return [part for part in ("bos", text, "eos") if part in (text, *ends)]

    tokens = [{"id": name, "ids": [index], "tokens": [vocabulary.texts[index]]} for name, index in ends.items()]
    return processors.TemplateProcessing(around("$A"), around("$A") + around("$B"), tokens)


def _refusal(reason: str) -> ValueError:
    return ValueError(f"{reason}, so its tokenizer cannot be rebuilt. {_ADVICE}")
