"""What stock `generate` gives to a decoding method, and the rows that it holds."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from ..engine.cache.prefixes import PrefixCache
from ..errors import Unsupported

if TYPE_CHECKING:
    from ..compression import CompressedPrompt


class Row(NamedTuple):
    text: list[int]
    """The caller's tokens without padding."""
    tokens: list[int]
    """What the target is to read."""
    positions: list[int]


@dataclass(frozen=True)
class Controls:
    """What the server adds to a call of `generate`, as its argument `controls`."""

    generator: torch.Generator | None = None
    prefixes: PrefixCache | None = None  # in place of the model's
    processors: Sequence[Any] = ()  # they run before all others
    on_progress: Callable[[int, int, int], None] = lambda n_tokens, n_reused, n_read: None  # it may raise to cancel
    on_prompt_logits: Callable[[Tensor], None] | None = None
    around_fallback: Callable[[], AbstractContextManager[Any]] = nullcontext


@dataclass(frozen=True)
class GenerateArguments:
    input_ids: Tensor
    processors: Any
    criteria: Any
    config: Any
    inputs: dict[str, Any]
    compressed: list[CompressedPrompt] | None
    shows_progress: bool
    controls: Controls

    def full_mask(self, past: int) -> Tensor:
        """Which of the cached and new columns hold real tokens, as booleans on the CPU."""
        (rows, columns), given = self.input_ids.shape, self.inputs.get("attention_mask")
        if given is None:  # stock generate drops a mask of ones
            given = torch.ones(rows, getattr(self.config, "_mask_length", columns), dtype=torch.bool, device="cpu")
        mask = given.to("cpu", torch.bool)
        # The caller passes either the whole text again, or only what follows the cache.
        if len(mask) != rows or mask.shape[1] not in (columns, past + columns) or mask.shape[1] <= past:
            raise Unsupported("the lengths of the input, its mask and the cache do not add up")
        if not mask[:, -1].all():
            raise Unsupported("the batch is padded on the right")
        return mask

    def rows(self, mask: Tensor, past: int, is_multimodal: bool) -> list[Row]:
        position_ids, n_uncached = self.inputs.get("position_ids"), mask.shape[1] - past
        if position_ids is not None and position_ids.ndim == 3:
            # The last three axes are time, height and width, which are equal in text. After an image, the end will do.
            axes = position_ids[-3:, :, -1 if is_multimodal else -n_uncached :]
            position_ids = position_ids[-1] if (axes == axes[0]).all() else None
        if position_ids is None or position_ids.ndim != 2 or position_ids.shape[1] < n_uncached:
            raise Unsupported("the position ids are not one number for each token")
        lines = self.input_ids.cpu().numpy(), position_ids.cpu().expand(len(mask), -1).numpy(), mask.numpy()
        rows = []
        for index, (tokens, positions, real) in enumerate(zip(*lines, strict=True)):
            text = tokens[real[-len(tokens) :]].tolist()
            if self.compressed is None:
                rows.append(Row(text, *(x[-n_uncached:][real[past:]].tolist() for x in (tokens, positions))))
            else:
                short = self.compressed[index]
                rows.append(Row(text, list(short.token_ids), list(short.positions or range(len(short.token_ids)))))
        return rows
