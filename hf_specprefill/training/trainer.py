"""Running the stages on accelerate, within a budget, with a checkpoint to resume from."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import broadcast
from torch import Tensor, nn

from .. import hub
from .progress import Progress
from .recipe import Recipe
from .stages import Stage

FORMAT, VERSION = "hf_specprefill.checkpoint", 2


@dataclass
class Position:
    stage: int = 0
    step: int = 0
    stage_seconds: float = 0.0
    earlier_seconds: float = 0.0


class Trainer:
    def __init__(self, accelerator: Accelerator, stages: Sequence[Stage], recipe: Recipe, checkpoint: Path) -> None:
        self._accelerator, self._stages, self._recipe, self._path = accelerator, stages, recipe, checkpoint
        self._position = Position()
        self._moments: dict[str, Tensor] = {}
        if checkpoint.exists():
            header, tensors = hub.read_tensors(checkpoint)
            hub.check_format(header, FORMAT, VERSION, checkpoint)
            self._position = Position(**header["position"])
            self._moments = {name: tensors.pop(name) for name in list(tensors) if name.startswith("optimizer.")}
            stages[0].load_state_dict(tensors)  # the stages share their modules
        accelerator.wait_for_everyone()

    def run(self, seconds: float) -> float:
        """Train for at most `seconds`, counting earlier runs, and return the time that it took in all."""
        while (position := self._position).stage < len(self._stages):
            stage, *later = self._stages[position.stage :]
            if not position.step:
                stage.begin()
            if stage.steps:
                share = stage.steps * stage.cost / sum(other.steps * other.cost for other in (stage, *later))
                self._train(stage, max(1e-3, (seconds - position.earlier_seconds) * share))
            self._position = Position(position.stage + 1, 0, 0.0, position.earlier_seconds + position.stage_seconds)
            self._moments = {}
            self._save(None)
        return position.earlier_seconds

    def _train(self, stage: Stage, seconds: float) -> None:
        accelerator, recipe, position = self._accelerator, self._recipe, self._position
        inner = self._optimizer(stage)
        wrapped, optimizer = accelerator.prepare(stage, inner)
        parameters = [parameter for group in inner.param_groups for parameter in group["params"]]
        start, saved = time.monotonic() - position.stage_seconds, position.stage_seconds
        done, note = max(position.step / stage.steps, position.stage_seconds / seconds), ""
        with Progress(f"Training {stage.name}", done, is_shown=accelerator.is_main_process) as bar:
            while True:
                # The schedule follows the steps or the clock, whichever is further, and one clock serves all processes.
                clock = torch.tensor(time.monotonic() - start, device=accelerator.device)
                position.stage_seconds = float(broadcast(clock))
                progress = max(position.step / stage.steps, position.stage_seconds / seconds if position.step else 0.0)
                bar.show(progress, note)
                if progress >= 1:
                    break
                if position.stage_seconds - saved > recipe.checkpoint_seconds:
                    self._save(inner)
                    saved = position.stage_seconds
                for group in inner.param_groups:
                    group["lr"] = group["factor"] * self._learning_rate(stage, progress)
                stage.train()
                loss = self._accumulate(wrapped, progress)
                norm = accelerator.clip_grad_norm_(parameters, 1.0)
                if accelerator.scaler is None and not norm.isfinite():  # a scaler skips such a step itself
                    raise ValueError("training has diverged: lower learning_rate")
                optimizer.step()
                optimizer.zero_grad()
                position.step += 1
                note = f"step {position.step:,}, loss {loss:.2f}"
        accelerator.unwrap_model(wrapped, keep_fp32_wrapper=False).eval()
        accelerator.free_memory()

    def _learning_rate(self, stage: Stage, progress: float) -> float:
        """It rises in a line, and falls along a cosine."""
        first, last = stage.schedule
        now, next_step = (first + (last - first) * share for share in (progress, progress + 1 / stage.steps))
        rise = min(1.0, next_step / max(self._recipe.warmup, 1e-9))
        return self._recipe.learning_rate * rise * (1 + math.cos(math.pi * now)) / 2

    def _accumulate(self, stage: nn.Module, progress: float) -> float:
        """Add up the gradients of this process's parts of a batch, and return their loss."""
        accelerator, count, total = self._accelerator, self._recipe.accumulation_steps, 0.0
        for index in range(count):
            part, n_parts = accelerator.process_index * count + index, accelerator.num_processes * count
            torch.manual_seed(hash((self._recipe.seed, self._position.stage, self._position.step)))
            with nullcontext() if index == count - 1 else accelerator.no_sync(stage):
                loss = stage(self._position.step, progress, part, n_parts) / count
                accelerator.backward(loss)
            total += loss.item()
        return total

    def _optimizer(self, stage: Stage) -> torch.optim.AdamW:
        stage.requires_grad_(False)
        for module in stage.modules():
            if isinstance(module, nn.Dropout):
                module.p = self._recipe.dropout
        groups = [
            {"params": [p.requires_grad_()], "factor": factor, "weight_decay": self._recipe.weight_decay * (p.ndim > 1)}
            for p, factor in stage.trained()
        ]
        optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.98), fused=True)
        state: dict[int, dict[str, Any]] = {}
        for name, tensor in self._moments.items():
            _, index, key = name.split(".")
            state.setdefault(int(index), {})[key] = tensor
        optimizer.load_state_dict({**optimizer.state_dict(), "state": state})
        return optimizer

    def _save(self, optimizer: torch.optim.Optimizer | None) -> None:
        if not self._accelerator.is_main_process:
            return
        tensors = dict(self._stages[0].state_dict())
        for index, moments in ({} if optimizer is None else optimizer.state_dict()["state"]).items():
            tensors.update({f"optimizer.{index}.{key}": tensor for key, tensor in moments.items()})
        header = {"format": FORMAT, "format_version": VERSION, "position": asdict(self._position)}
        hub.write_tensors(self._path, header, {name: tensor.cpu().contiguous() for name, tensor in tensors.items()})
