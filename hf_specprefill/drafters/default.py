"""The training-free default: suffix matching, recycling, and n-grams of the text that ships with the package."""

from __future__ import annotations

import hashlib
import logging
import lzma
from contextlib import suppress
from importlib import resources

from .. import hub
from ..compat.heap import trim_heap
from .base import Drafter
from .ngram import NgramDrafter
from .recycling import RecyclingDrafter
from .suffix import SuffixDrafter
from .target import Target

logger = logging.getLogger(__name__)

SEPARATOR = "\0"  # between the texts of the corpus
_CORPUS = resources.files(__package__).joinpath("data/corpus.txt.xz")


def default_drafters(target: Target, memory: int | None = None) -> list[Drafter]:
    options = {} if memory is None else {"memory": memory}
    drafters: list[Drafter] = [SuffixDrafter(**options), RecyclingDrafter(**options)]
    if target.tokenizer is not None and target.tokenizer.vocab_size <= target.vocab_size:
        drafters.append(general_ngrams(target))
        trim_heap()
    else:
        logger.info("No tokenizer was found for %s, so its drafter has no general n-grams.", target.name)
    return drafters


def corpus_texts() -> list[str]:
    return lzma.decompress(_CORPUS.read_bytes()).decode().split(SEPARATOR)


def general_ngrams(target: Target) -> NgramDrafter:
    """The shipped corpus as a table for the target's tokenizer, built once and then read from the cache folder."""
    folder = (
        hub.cache_folder() / "ngrams" / f"{target.fingerprint}-{hashlib.sha256(_CORPUS.read_bytes()).hexdigest()[:8]}"
    )
    with suppress(OSError, ValueError):  # a copy that is damaged, unreadable or of another tokenizer is built again
        if folder.is_dir():
            cached = NgramDrafter.from_pretrained(folder)
            cached.check_tokenizer(target.fingerprint, target.name)
            if cached.about["vocab_size"] == target.tokenizer.vocab_size:
                return cached
    drafter = NgramDrafter.build(corpus_texts(), target.tokenizer)
    try:
        # Saving refuses a place that does not look like a drafter's, and a damaged entry of the cache may not.
        (folder if folder.is_file() else folder / "config.json").unlink(missing_ok=True)
        drafter.save_pretrained(folder)
    except (OSError, ValueError) as error:
        logger.warning("The n-gram table could not be cached, and will be built again next time: %s", error)
    return drafter
