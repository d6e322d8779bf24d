"""DLite's teacher, as in its authors' LiteSpec: the student's design, with a sliding window of earlier positions.

Of each earlier position it sees the target's first, middle and last layers, fused into one vector. They lie at their
own rotary positions, the context at the position before the anchor, and the block from the anchor's on.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..drafters.heads.base import unit
from ..drafters.heads.dlite import DLiteHead, rotation_at
from ..drafters.heads.tables import Standardiser
from .examples import History


def history_layers(n_layers: int) -> list[int]:
    return [0, n_layers // 2, n_layers - 1]


class Teacher(DLiteHead):
    def __init__(self, student: DLiteHead, window: int, sample: Tensor) -> None:
        """It starts as a copy of `student`. `sample` holds some states [tokens, 3, hidden size] of the fused layers."""
        super().__init__(config := student.config)
        self.load_state_dict(student.state_dict())
        self._window = window
        self.history_fuse = nn.Linear(3 * config.target_hidden_size, config.width, bias=False)
        self.history_norm = nn.RMSNorm(config.width, config.rms_norm_eps)
        self.history_standardiser = Standardiser(config.target_hidden_size, 3) if config.borrow else None
        if self.history_standardiser is not None:
            self.history_standardiser.fit(unit(sample))
        self.register_load_state_dict_pre_hook(_add_history)

    def run_layers(self, context: Tensor, block: Tensor, extra: Sequence[History]) -> Tensor:
        outputs = [self._run_answer(context[one.members], block[one.members], one) for one in extra]
        return torch.cat(outputs)[torch.cat([one.members for one in extra]).argsort()]

    def _run_answer(self, context: Tensor, block: Tensor, history: History) -> Tensor:
        """The examples of one answer form one sequence, so that they share the keys and values of its history."""
        config, device, (count, n_context, _) = self.config, block.device, context.shape
        states = history.states.to(device)
        states = states.float() if self.history_standardiser is None else self.history_standardiser(unit(states))
        fused = self.history_norm(self.history_fuse(self.dropout(states.flatten(1))))

        earlier, own, examples = torch.arange(len(fused)), history.positions[:, None], torch.arange(count)
        of_block = own + config.first_position + torch.arange(config.block_size)
        positions = torch.cat([earlier, own.expand(-1, n_context).flatten(), of_block.flatten()])
        owners = torch.cat([examples.repeat_interleave(n_context), examples.repeat_interleave(config.block_size)])
        visible = torch.cat([(earlier < own) & (earlier >= own - self._window), owners == examples[:, None]], 1)
        mask = visible.to(device).repeat_interleave(config.block_size, 0)

        rotation = rotation_at(positions.to(device), config.head_dim, config.rope_base)
        context, queries = torch.cat([fused, context.flatten(0, 1)])[None], block.flatten(0, 1)[None]
        for layer in self.layers:
            queries = layer(context, queries, queries.shape[1], rotation, mask)
        return queries.view_as(block)[:, 1:]


def _add_history(teacher: Teacher, tensors: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """A checkpoint of format 1 has a teacher without these parts. It goes on with a history that starts out empty."""
    if not any(name.startswith(f"{prefix}history_") for name in tensors):
        own = {name: tensor for name, tensor in teacher.state_dict().items() if name.startswith("history_")}
        own["history_fuse.weight"] = torch.zeros_like(own["history_fuse.weight"])
        tensors.update({prefix + name: tensor for name, tensor in own.items()})
