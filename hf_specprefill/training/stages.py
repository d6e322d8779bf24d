"""The stages of training, as losses over batches. The trainer knows nothing else of a method."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn

from ..drafters.heads.base import Head, unit
from ..drafters.heads.dlite import DLiteHead
from ..drafters.heads.owl import OwlHead
from ..drafters.heads.tables import BorrowedOutput
from ..drafters.weights import Weights
from . import losses
from .examples import Batch, Examples
from .recipe import Recipe
from .slots import SlotReader

_SAMPLE = 8192  # vectors that a standardiser is fitted on


@dataclass
class Materials:
    model: Any
    examples: Examples
    recipe: Recipe
    device: torch.device

    def __post_init__(self) -> None:
        self.weights = Weights(self.model)
        self.frequencies = self.examples.frequencies(self.model.config.get_text_config().vocab_size)
        self._epoch = lru_cache(maxsize=1)(self.examples.shuffled)

    def layers(self, head: Head) -> list[int]:
        return [layer % self.model.config.get_text_config().num_hidden_layers for layer in head.target_layers]

    def batch(self, head: Head, places: Tensor) -> Batch:
        # A text's last 2n tokens hold about n distinct ones, or fewer.
        return self.examples.batch(places, head.trained_depth, 2 * head.config.recent_tokens * head.config.borrow)

    def places(self, step: int) -> Tensor:
        """The examples of a step. They depend on nothing else, so a resumed run sees what an unbroken one would."""
        size = min(self.recipe.batch_size, len(self.examples.training))
        epoch, number = divmod(step, len(self.examples.training) // size)
        return self._epoch(self.recipe.seed + epoch)[number * size :][:size]

    def queries(self, head: Head, batch: Batch, extra: Any = None) -> Tensor:
        states = self.examples.states(batch.places, self.layers(head)).to(self.device)
        return head.unroll(states, batch.tokens, self.weights, extra)

    def slot_states(self, reader: SlotReader, row: int, embedding: Tensor) -> Tensor:
        _, prompt, answer = self.examples.answers[row]
        return reader.states(prompt + answer[:-2], len(answer) - 1, embedding)

    @torch.no_grad()
    def initialise(self, head: Head) -> None:
        """Fit what is not trained: the standardisers, the draft vocabulary, and where [SPEC] starts."""
        tokens = torch.multinomial(self.frequencies.sqrt(), _SAMPLE, replacement=True).to(self.device)
        embeddings = self.weights.embed(tokens)
        if head.slot is not None:
            head.slot.copy_(embeddings.mean(0))
        if isinstance(output := head.output, BorrowedOutput):
            states = self.examples.states(self.examples.shuffled(0)[:_SAMPLE], self.layers(head))
            head.standardise_states.fit(unit(states.to(self.device)))
            head.standardise_tokens.fit(embeddings[:, None])
            output.standardise.fit(self.weights.output_rows(tokens)[:, None])
            output.common.copy_(self.frequencies.topk(len(output.common)).indices)
            output.token_bias.copy_(self.frequencies.log() + 8)


class Stage(nn.Module):
    """Calling it gives one process's share of a step's loss. Its modules are what a checkpoint holds."""

    name: str
    cost = 1.0
    """The time of a step, relative to the others, by which a budget is shared out."""

    def __init__(self, materials: Materials, head: Head, epochs: float) -> None:
        super().__init__()
        self.materials, self.head, recipe = materials, head, materials.recipe
        steps = math.ceil(epochs * max(1, len(materials.examples.training) // recipe.batch_size))
        self.steps = min(steps, recipe.max_steps or steps)

    def begin(self) -> None:
        """Take over from the stage before."""

    def trained(self) -> Iterator[tuple[nn.Parameter, float]]:
        """The parameters to train, each with a factor on the learning rate."""
        return ((parameter, 1.0) for name, parameter in self.head.named_parameters() if not name.startswith("spec."))

    def forward(self, step: int, progress: float, process: int, processes: int) -> Tensor:
        materials = self.materials
        whole = materials.batch(self.head, materials.places(step))
        columns = losses.Columns.choose(whole, materials.frequencies, materials.recipe, materials.device)
        batch = whole.share(slice(min(process, len(whole.places) - 1), None, processes), materials.device)
        loss = losses.total(self.losses(batch, columns, progress), batch, materials.recipe)
        return loss * (process < len(whole.places)) * processes / len(whole.places)

    def guesses(self, head: Head, batch: Batch, columns: losses.Columns, extra: Any = None) -> Tensor:
        queries = self.materials.queries(head, batch, extra)
        return columns.log_probabilities(head, queries, batch, self.materials.weights)

    def losses(self, batch: Batch, columns: losses.Columns, progress: float) -> Tensor:
        return losses.against_target(self.guesses(self.head, batch, columns), columns, batch, self.materials.recipe)


class Plain(Stage):
    name = "head"


class SpecStage(Stage):
    """OWL's [SPEC] token. Its gradient crosses the frozen target, so a step reads whole answers again."""

    name, cost = "[SPEC]", 15.0

    def __init__(self, materials: Materials, head: OwlHead) -> None:
        super().__init__(materials, head, 0)
        self.steps, self._reader = materials.recipe.spec_steps, SlotReader(materials.model)

    def trained(self) -> Iterator[tuple[nn.Parameter, float]]:
        examples = self.materials.examples
        spread = float(self.materials.weights.embed(examples.tokens[examples.training[:1024]]).std())
        for name, parameter in self.head.get_submodule("spec").named_parameters():
            yield parameter, {"embedding": 50 * spread, "share": 5.0, "kept": 5.0}.get(name, 0.5)

    def forward(self, step: int, progress: float, process: int, processes: int) -> Tensor:
        materials, recipe, embedding = self.materials, self.materials.recipe, self.head.slot
        assert embedding is not None
        rows, size = materials.examples.training_rows, max(recipe.spec_batch_size, processes)
        chosen = [rows[number % len(rows)] for number in range(step * size, (step + 1) * size)]
        batches = [materials.batch(self.head, materials.examples.places(row)) for row in chosen]
        columns = [losses.Columns.choose(batch, materials.frequencies, recipe, materials.device) for batch in batches]
        loss = embedding.new_zeros(())
        for index in range(process, size, processes):
            batch = batches[index].share(slice(None), materials.device)
            slots = materials.slot_states(self._reader, chosen[index], embedding)
            guesses = self.guesses(self.head, batch, columns[index], slots)
            loss = loss + losses.total(losses.against_target(guesses, columns[index], batch, recipe), batch, recipe)
        return loss * processes / (size * recipe.max_new_tokens)


class Taught(Stage):
    """DLite's stages, which share a teacher of the same design that also sees a window of earlier states."""

    def __init__(self, materials: Materials, head: DLiteHead, teacher: DLiteHead, epochs: float) -> None:
        super().__init__(materials, head, epochs)
        self.teacher = teacher

    def teacher_guesses(self, batch: Batch, columns: losses.Columns) -> Tensor:
        materials = self.materials
        history = materials.examples.history(batch.places, materials.layers(self.head), materials.recipe.teacher_window)
        return self.guesses(self.teacher, batch, columns, tuple(part.to(materials.device) for part in history))

    def distillation(self, guesses: Tensor, batch: Batch, columns: losses.Columns) -> Tensor:
        with torch.no_grad():
            self.teacher.eval()
            taught = self.teacher_guesses(batch, columns)
        return losses.against_teacher(guesses, taught)


class Teach(Taught):
    name, cost = "teacher", 1.4

    def trained(self) -> Iterator[tuple[nn.Parameter, float]]:
        return ((parameter, 1.0) for parameter in self.teacher.parameters())

    def losses(self, batch: Batch, columns: losses.Columns, progress: float) -> Tensor:
        return losses.against_target(self.teacher_guesses(batch, columns), columns, batch, self.materials.recipe)


class Distil(Taught):
    """Stage one: a fresh backbone learns to feed the teacher's frozen sequential head."""

    name, cost = "distillation", 1.4

    def begin(self) -> None:
        self.head.get_submodule("sequential_head").load_state_dict(self.teacher.sequential_head.state_dict())

    def trained(self) -> Iterator[tuple[nn.Parameter, float]]:
        return ((p, 1.0) for name, p in self.head.named_parameters() if not name.startswith("sequential_head."))

    def losses(self, batch: Batch, columns: losses.Columns, progress: float) -> Tensor:
        return self.distillation(self.guesses(self.head, batch, columns), batch, columns)


class EndToEnd(Taught):
    """Stage two: everything trains, and the loss moves along a cosine from the teacher to the target."""

    name = "end to end"

    def losses(self, batch: Batch, columns: losses.Columns, progress: float) -> Tensor:
        recipe, guesses = self.materials.recipe, self.guesses(self.head, batch, columns)
        loss = losses.against_target(guesses, columns, batch, recipe)
        if progress * recipe.epochs >= recipe.blend_epochs:
            return loss
        share = (1 + math.cos(math.pi * progress * recipe.epochs / recipe.blend_epochs)) / 2
        return torch.lerp(loss, self.distillation(guesses, batch, columns), share)


def plan_stages(materials: Materials, head: Head) -> list[Stage]:
    recipe = materials.recipe
    if isinstance(head, DLiteHead) and recipe.teacher_epochs:
        teacher = copy.deepcopy(head)
        epochs = {Teach: recipe.teacher_epochs, Distil: recipe.distil_epochs, EndToEnd: recipe.epochs}
        return [kind(materials, head, teacher, count) for kind, count in epochs.items()]
    stages: list[Stage] = [Plain(materials, head, recipe.epochs)]
    return [*stages, SpecStage(materials, head)] if isinstance(head, OwlHead) and head.spec is not None else stages
