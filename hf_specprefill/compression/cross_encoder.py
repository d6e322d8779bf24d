"""A cross-encoder: a model that reads a question and a passage together and gives one number for their match."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np
import torch
from tokenizers import Encoding, Tokenizer

from ..kernels.block_layers import replace_layer
from ..kernels.blocks import BLOCK_FORMATS
from ..kernels.cpu.backend import NativeBackend
from ..kernels.dispatch import cpu_backend
from ..kernels.rounding import round_matrix
from ..progress import ReadingBar
from .memory import Memory
from .tokens import Vocabulary

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_LONGEST_PAIR = 512
_LONGEST_QUESTION = 400  # characters
# A CPU gains nothing from larger batches, and pays for all padding.
_CPU_BATCH_TOKENS, _CPU_PADDING = 1024, 0.1
_ACCELERATOR_BATCH_TOKENS = 16384
_BYTES_AN_ENTRY = 200


class CrossEncoder:
    def __init__(self, model: PreTrainedModel, vocabulary: Vocabulary, cache_bytes: int) -> None:
        if model.config.num_labels > 2:
            raise ValueError(f"{type(model).__name__} cannot be a scorer: it has {model.config.num_labels} labels")
        if vocabulary.tokenizer.vocab_size > model.get_input_embeddings().num_embeddings:
            raise ValueError(
                "the tokenizer has more tokens than the scorer: pass the scorer's own as scorer_tokenizer="
            )
        self.model, self.vocabulary = model, vocabulary
        self.cache = Memory(cache_bytes)
        self.tokens_read = 0
        self._backend = Tokenizer.from_str(vocabulary.tokenizer.backend_tokenizer.to_str())
        self._backend.no_padding()
        # RoBERTa's positions start at 2.
        positions = getattr(model.config, "max_position_embeddings", _LONGEST_PAIR)
        self._backend.enable_truncation(min(_LONGEST_PAIR, positions - 2))

    def scores(self, pairs: Sequence[tuple[str, str]]) -> np.ndarray:
        """The logit of each (question, passage). Batches depend on the pairs alone, and so does every bit of it."""
        key = hashlib.sha256(json.dumps(pairs).encode()).digest()
        if (known := self.cache.get(key)) is not None:
            return known
        encodings = self._backend.encode_batch_fast([(_shortened(question), passage) for question, passage in pairs])
        scores, lengths, n_read = np.zeros(len(pairs)), [len(encoding) for encoding in encodings], 0
        with ReadingBar(sum(lengths)) as bar:
            for batch in self._batches(lengths):
                scores[batch] = self._run([encodings[index] for index in batch])
                bar.show(n_read := n_read + sum(lengths[index] for index in batch))
        self.cache.put(key, scores, _BYTES_AN_ENTRY + scores.nbytes)
        return scores

    def _batches(self, lengths: list[int]) -> Iterator[list[int]]:
        """Pairs of about equal length."""
        on_cpu = self.model.device.type == "cpu"
        most, padding = (_CPU_BATCH_TOKENS, _CPU_PADDING) if on_cpu else (_ACCELERATOR_BATCH_TOKENS, 1.0)
        batch: list[int] = []
        for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
            width = lengths[batch[0]] if batch else 0
            if batch and ((len(batch) + 1) * width > most or lengths[index] < (1 - padding) * width - 4):
                yield batch
                batch = []
            batch.append(index)
        if batch:
            yield batch

    @torch.inference_mode()
    def _run(self, encodings: list[Encoding]) -> np.ndarray:
        tokenizer = self.vocabulary.tokenizer
        self.tokens_read += sum(map(len, encodings))
        for encoding in encodings:
            encoding.pad(len(encodings[0]), pad_id=tokenizer.pad_token_id or 0)
        columns = {"input_ids": "ids", "attention_mask": "attention_mask"}
        if getattr(self.model.config, "type_vocab_size", 0) > 1:
            columns["token_type_ids"] = "type_ids"
        inputs = {
            name: torch.tensor([getattr(encoding, column) for encoding in encodings], device=self.model.device)
            for name, column in columns.items()
        }
        logits = self.model(**inputs).logits.float().cpu().numpy()
        return logits[:, 0] if logits.shape[1] == 1 else logits[:, 1] - logits[:, 0]


@contextmanager
def _on_one_thread() -> Iterator[None]:
    """Once OpenMP has started its threads, a worker that is forked after the loading would hang."""
    n_threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(n_threads)


@_on_one_thread()
def round_to_8_bits(model: PreTrainedModel) -> None:
    """Put a BERT's layers on the integer kernels, where those beat torch. Other families may read their weights."""
    backend, q8_0 = cpu_backend(), BLOCK_FORMATS["q8_0"]
    is_known = model.config.model_type == "bert" and model.device.type == "cpu"
    if not is_known or not isinstance(backend, NativeBackend) or backend.name == "cpu-portable":
        return
    for name, layer in [*model.named_modules()]:
        if ".encoder." in name and isinstance(layer, torch.nn.Linear) and layer.in_features % q8_0.columns == 0:
            replace_layer(model, name, round_matrix(layer.weight, q8_0, backend), q8_0, model.dtype)


def _shortened(question: str) -> str:
    """A long question loses its middle, since it is read again with every passage."""
    half = _LONGEST_QUESTION // 2
    return question if len(question) <= _LONGEST_QUESTION else f"{question[:half]} {question[-half:]}"
