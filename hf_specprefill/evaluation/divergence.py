"""What quantising costs: how far a model's predictions are from those of the model that it was made from."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..drafters.default import corpus_texts
from ..engine.cache.state import SequenceState
from ..engine.engine import Engine
from ..engine.passes import Pass
from ..errors import Unsupported
from ..models.families import max_positions

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_TEXTS, _TOKENS = 4, 128  # passages of the package's own corpus, and the most tokens of each


@dataclass(frozen=True)
class Divergence:
    n_tokens: int
    mean_kl: float
    """The KL divergence of the quantised model's next-token distribution from the reference's, in nats."""
    same_top: float
    """The share of positions at which both find the same token likeliest."""

    def __str__(self) -> str:
        return (
            f"KL divergence {self.mean_kl:.4f}, the same first choice at {self.same_top:.1%} of {self.n_tokens} tokens"
        )


def sample_texts(model: PreTrainedModel, tokenizer: Any) -> list[list[int]]:
    texts = [text for text in corpus_texts() if len(text) > 5 * _TOKENS]
    length = min(_TOKENS, max_positions(model) or _TOKENS)
    return [tokenizer.encode(text, verbose=False)[:length] for text in texts[:: len(texts) // _TEXTS][:_TEXTS]]


@torch.no_grad()
def all_logits(model: PreTrainedModel, texts: Sequence[Sequence[int]]) -> Tensor:
    """The logits [tokens, vocabulary] after every token of these texts, computed as an enabled model would."""
    batch = Pass(is_prefill=True)
    for text in texts:
        batch.add_chain(SequenceState(), text, n_wanted=len(text))
    try:
        logits = Engine(model).run(batch).logits
    except Unsupported:
        logits = torch.cat([model(torch.tensor([text], device=model.device)).logits[0] for text in texts])
    assert logits is not None
    return logits.cpu()


def divergence(reference: Tensor, logits: Tensor) -> Divergence:
    total = 0.0
    for expected, actual in zip(reference.split(64), logits.split(64), strict=True):
        log_expected, log_actual = expected.float().log_softmax(-1), actual.float().log_softmax(-1)
        total += float((log_expected.exp() * (log_expected - log_actual)).sum())
    same_top = float((reference.argmax(-1) == logits.argmax(-1)).float().mean())
    return Divergence(len(logits), total / len(logits), same_top)
