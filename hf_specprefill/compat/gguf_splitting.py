"""How a byte-level vocabulary cuts text into words before it merges bytes. A GGUF file gives only a name for that."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Splitting:
    patterns: tuple[str, ...]
    """Each cuts the pieces that the one before it left."""
    takes_whole_words: bool = False
    """Whether a word that is in the vocabulary is one token, whatever the merges would make of it."""
    adds_bos: bool = False
    """For a file that does not say."""


_CONTRACTIONS = "'s|'t|'re|'ve|'m|'ll|'d"
_ANY_CASE = "(?:'[sStTmMdD]|'[rRvV][eE]|'[lL][lL])"
_LEAD, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
_GPT_2 = _CONTRACTIONS + r"| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_SYMBOLS = r"\p{P}$+<=>^~|"


def _like_gpt_4(number: str, letters: str = r"\p{L}", after_symbols: str = r"[\r\n]*") -> tuple[str]:
    return (rf"{_ANY_CASE}|{_LEAD}[{letters}]+|{number}| ?[^\s{letters}\p{{N}}]+{after_symbols}|{_SPACES}",)


def _by_case(number: str, ending: str = "") -> tuple[str]:
    """A capital starts a new word."""
    upper, lower = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
    words = f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"
    return (rf"{words}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}",)


_DEEPSEEK_CODER = r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u0800-\u9fa5\uac00-\ud7ff]+", _DIGIT
_DEEPSEEK_3 = (
    _THREE_DIGITS,
    "[\u4e00-\u9fa5\u3040-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
)

_NAMES = {
    "default": Splitting((f"[{_SYMBOLS}]+", _GPT_2, r"\p{N}+", "[0-9]{3}")),
    "falcon": Splitting((f"[{_SYMBOLS}`]+", _GPT_2, "[0-9]{3}")),
    "gpt-2 phi-2 mpt olmo jais gigachat a.x-4.0 mellum exaone4 trillion granite-docling": Splitting((_GPT_2,)),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": Splitting((_DIGIT, _GPT_2)),
    "llama3 llama-v3 llama-bpe falcon3 falcon-h1 midm-2.0 lfm2": Splitting(_like_gpt_4(_THREE_DIGITS), True, True),
    "glm4 glm5": Splitting(_like_gpt_4(_THREE_DIGITS), True),
    "dbrx smaug-bpe chatglm-bpe": Splitting(_like_gpt_4(_THREE_DIGITS)),
    "minicpm5": Splitting((_THREE_DIGITS, *_like_gpt_4(r"\p{N}+")), True),
    "qwen2 deepseek-r1-qwen kormo megrez stablelm2 hunyuan solar-open grok-2": Splitting(_like_gpt_4(_DIGIT)),
    "qwen35": Splitting(_like_gpt_4(_DIGIT, r"\p{L}\p{M}")),
    "seed-coder": Splitting(_like_gpt_4(_DIGIT, after_symbols="")),
    "tekken pixtral": Splitting(_by_case(_DIGIT), True, True),
    "gpt-4o llama4 kanana2 minimax-m2": Splitting(_by_case(_THREE_DIGITS, f"{_ANY_CASE}?")),
    "deepseek-coder": Splitting(_DEEPSEEK_CODER),
    "deepseek-v3 hunyuan-dense": Splitting(_DEEPSEEK_3),
}
SPLITTINGS = {name: splitting for names, splitting in _NAMES.items() for name in names.split()}
"""By the value of `tokenizer.ggml.pre`."""
