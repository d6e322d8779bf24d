"""The stages of training, as losses over batches. The trainer knows nothing else of a method."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..drafters.heads.base import Head, unit
from ..drafters.heads.dlite import DLiteHead
from ..drafters.heads.owl import OwlHead
from ..drafters.heads.tables import BorrowedOutput
from ..drafters.weights import Weights
from . import losses
from .examples import Batch, Examples
from .recipe import Recipe
from .spec_tokens import SpecTokenReader
from .teacher import Teacher, history_layers

_SAMPLE = 8192  # vectors that a standardiser is fitted on


@dataclass
class Materials:
    model: PreTrainedModel
    examples: Examples
    recipe: Recipe
    device: torch.device

    def __post_init__(self) -> None:
        self.weights, self.n_layers = Weights(self.model), self.model.config.get_text_config().num_hidden_layers
        self.frequencies = self.examples.frequencies(self.model.config.get_text_config().vocab_size)
        self._epoch = lru_cache(maxsize=1)(self.examples.shuffled)

    def layers(self, head: Head) -> list[int]:
        return [layer % self.n_layers for layer in head.target_layers]

    @property
    def history_layers(self) -> list[int]:
        """Those that a teacher fuses. A work folder that was begun without one has to do with the nearest stored."""
        stored, wanted = self.examples.layers, history_layers(self.n_layers)
        return [min(stored, key=lambda layer: abs(layer - one)) for one in wanted]

    def scaled_final_states(self, places: Tensor) -> Tensor:
        """The states whose products with the target's output layer are its logits after these answer tokens."""
        return self._logit_scale * self._final_states(places).to(self.device)

    def _final_states(self, places: Tensor) -> Tensor:
        return self.examples.states(places + 1, [self.n_layers - 1])[:, 0].float()

    @cached_property
    def _logit_scale(self) -> float:
        places = self.examples.training[:256]
        return losses.logit_scale(self.examples.batch(places, 1, 0), self._final_states(places), self.weights)

    def batch(self, head: Head, places: Tensor, share: float = 1) -> Batch:
        # A text's last 2n tokens hold about n distinct ones, or fewer.
        window, has_followers = 2 * head.config.recent_tokens * head.config.borrow, head.config.has_followers
        return self.examples.batch(places, head.trained_depth, window, has_followers=has_followers, share=share)

    def places(self, step: int) -> Tensor:
        """The examples of a step. They depend on nothing else, so a resumed run sees what an unbroken one would."""
        size = min(self.recipe.batch_size, len(self.examples.training))
        epoch, number = divmod(step, len(self.examples.training) // size)
        return self._epoch(self.recipe.seed + epoch, self.recipe.examples_per_answer)[number * size :][:size]

    def queries(self, head: Head, batch: Batch, extra: Any = None) -> Tensor:
        states = self.examples.states(batch.places, self.layers(head)).to(self.device)
        numbers = torch.arange(1, len(states) + 1, device=self.device)[:, None]
        counts = (numbers * batch.valid).amax(0).clamp(min=1).tolist()
        return head.unroll(states, batch.tokens, self.weights, extra, counts)

    def spec_token_states(self, reader: SpecTokenReader, row: int, embedding: Tensor) -> Tensor:
        _, prompt, answer = self.examples.answers[row]
        return reader.states(prompt + answer[:-2], len(answer) - 1, embedding)

    @torch.no_grad()
    def initialise(self, head: Head) -> None:
        """Fit what is not trained: the standardisers, the draft vocabulary, and where [SPEC] starts."""
        tokens = torch.multinomial(self.frequencies.sqrt(), _SAMPLE, replacement=True).to(self.device)
        embeddings = self.weights.embed(tokens)
        if head.spec_token is not None:
            head.spec_token.copy_(embeddings.mean(0))
        if isinstance(output := head.output, BorrowedOutput):
            states = self.examples.states(self.examples.shuffled(0)[:_SAMPLE], self.layers(head))
            head.standardise_states.fit(unit(states.to(self.device)))
            head.standardise_tokens.fit(embeddings[:, None])
            output.standardise.fit(self.weights.output_rows(tokens)[:, None])
            output.common.copy_(self.frequencies.topk(len(output.common)).indices)
            output.token_bias.copy_(self.frequencies.log() + 8)


class Stage(nn.Module):
    """Calling it gives one part of a step's loss, such as that of one process. A checkpoint holds its modules."""

    name: str
    cost = 1.0
    """The time of a step, relative to the others, by which a budget is shared out."""
    schedule = (0.0, 1.0)
    """The part of the learning rate's schedule that it covers."""

    def __init__(self, materials: Materials, head: Head, epochs: float) -> None:
        super().__init__()
        self.materials, self.head, recipe = materials, head, materials.recipe
        steps = math.ceil(epochs * max(1, len(materials.examples.training) // recipe.batch_size))
        self.steps, self.depth_decay = min(steps, recipe.max_steps or steps), recipe.depth_decay

    def begin(self) -> None:
        """Take over from the stage before."""

    def trained(self) -> Iterator[tuple[nn.Parameter, float]]:
        """The parameters to train, each with a factor on the learning rate."""
        return ((parameter, 1.0) for name, parameter in self.head.named_parameters() if not name.startswith("spec."))

    def forward(self, step: int, progress: float, part: int, n_parts: int) -> Tensor:
        materials, share = self.materials, self.materials.recipe.depth_share
        whole = materials.batch(self.head, materials.places(step), share)
        columns = losses.Columns.choose(whole, materials.frequencies, materials.recipe, materials.device)
        count = len(whole.places)
        # The examples of an answer stay together, unless that would give the first part all those that go deep.
        rows = (
            range(part, count, n_parts) if share < 1 else range(count * part // n_parts, count * (part + 1) // n_parts)
        )
        # A process without examples must still give every parameter a gradient.
        batch = whole.share(slice(rows.start, rows.stop, rows.step) if rows else slice(1), materials.device)
        loss = losses.total(self.losses(batch, columns, progress), batch, self.depth_decay / share)
        return loss * bool(rows) * n_parts / count

    def guesses(self, head: Head, batch: Batch, columns: losses.Columns, extra: Any = None) -> Tensor:
        queries = self.materials.queries(head, batch, extra)
        return columns.log_probabilities(head, queries, batch, self.materials.weights)

    def against_target(
        self, guesses: Tensor, batch: Batch, columns: losses.Columns, entropy_weight: float = 1
    ) -> Tensor:
        materials, recipe = self.materials, self.materials.recipe
        loss = losses.against_target(guesses, columns, batch, recipe, entropy_weight)
        if not recipe.soft_weight:
            return loss
        examples, depths = batch.valid.nonzero().T
        final_states = materials.scaled_final_states(batch.places[examples] + depths)
        return loss + recipe.soft_weight * losses.against_soft_labels(guesses, columns, final_states, materials.weights)

    def losses(self, batch: Batch, columns: losses.Columns, progress: float) -> Tensor:
        return self.against_target(self.guesses(self.head, batch, columns), batch, columns)


class Plain(Stage):
    name = "head"


class SpecStage(Stage):
    """OWL's [SPEC] token. Its gradient crosses the frozen target, so a step reads whole answers again."""

    name, cost = "[SPEC]", 15.0

    def __init__(self, materials: Materials, head: OwlHead) -> None:
        super().__init__(materials, head, 0)
        self.steps, self._reader = materials.recipe.spec_steps, SpecTokenReader(materials.model)

    def trained(self) -> Iterator[tuple[nn.Parameter, float]]:
        examples = self.materials.examples
        spread = float(self.materials.weights.embed(examples.tokens[examples.training[:1024]]).std())
        for name, parameter in self.head.get_submodule("spec").named_parameters():
            yield parameter, {"embedding": 50 * spread, "share": 5.0, "kept": 5.0}.get(name, 0.5)
        if rate := self.materials.recipe.spec_joint_rate:
            yield from ((parameter, rate) for parameter, _ in super().trained())

    def forward(self, step: int, progress: float, part: int, n_parts: int) -> Tensor:
        materials, recipe, embedding = self.materials, self.materials.recipe, self.head.spec_token
        assert embedding is not None
        rows, size = materials.examples.training_rows, max(recipe.spec_batch_size, n_parts)
        chosen = [rows[number % len(rows)] for number in range(step * size, (step + 1) * size)]
        batches = [materials.batch(self.head, materials.examples.places(row)) for row in chosen]
        columns = [losses.Columns.choose(batch, materials.frequencies, recipe, materials.device) for batch in batches]
        loss = embedding.new_zeros(())
        for index in range(part, size, n_parts):
            batch = batches[index].share(slice(None), materials.device)
            spec_tokens = materials.spec_token_states(self._reader, chosen[index], embedding)
            # A head that trains along must stay good in the passes that have no spec token.
            for extra in (spec_tokens, None) if recipe.spec_joint_rate else (spec_tokens,):
                guesses = self.guesses(self.head, batch, columns[index], extra)
                own = self.against_target(guesses, batch, columns[index])
                loss = loss + losses.total(own, batch, self.depth_decay)
        return loss * n_parts / (size * recipe.max_new_tokens)


class Taught(Stage):
    """DLite's stages, which share a teacher."""

    def __init__(self, materials: Materials, head: DLiteHead, teacher: Teacher, epochs: float) -> None:
        super().__init__(materials, head, epochs)
        self.teacher = teacher

    def teacher_guesses(self, batch: Batch, columns: losses.Columns) -> Tensor:
        materials = self.materials
        histories = materials.examples.histories(
            batch.places, materials.history_layers, materials.recipe.teacher_window
        )
        return self.guesses(self.teacher, batch, columns, histories)

    def distillation(self, guesses: Tensor, batch: Batch, columns: losses.Columns) -> Tensor:
        with torch.no_grad():
            self.teacher.eval()
            taught = self.teacher_guesses(batch, columns)
        return losses.against_teacher(guesses, taught)


class Teach(Taught):
    name, cost = "teacher", 2.0

    def trained(self) -> Iterator[tuple[nn.Parameter, float]]:
        return ((parameter, 1.0) for parameter in self.teacher.parameters())

    def losses(self, batch: Batch, columns: losses.Columns, progress: float) -> Tensor:
        guesses, recipe = self.teacher_guesses(batch, columns), self.materials.recipe
        return self.against_target(guesses, batch, columns, recipe.teacher_entropy_weight)


class Distil(Taught):
    """Stage one: a fresh backbone learns to feed the teacher's frozen sequential head."""

    name, cost = "distillation", 1.5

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
        loss = self.against_target(guesses, batch, columns)
        if progress * recipe.epochs >= recipe.blend_epochs:
            return loss
        share = (1 + math.cos(math.pi * progress * recipe.epochs / recipe.blend_epochs)) / 2
        return torch.lerp(loss, self.distillation(guesses, batch, columns), share)


def plan_stages(materials: Materials, head: Head) -> list[Stage]:
    recipe = materials.recipe
    if isinstance(head, DLiteHead) and recipe.teacher_epochs:
        sample = materials.examples.states(materials.examples.shuffled(0)[:_SAMPLE], materials.history_layers)
        teacher = Teacher(head, recipe.teacher_window, sample).to(materials.device)
        epochs = {Teach: recipe.teacher_epochs, Distil: recipe.distil_epochs, EndToEnd: recipe.epochs}
        teach, distil, end_to_end = (kind(materials, head, teacher, count) for kind, count in epochs.items())
        if recipe.teacher_depth_decay is not None:
            teach.depth_decay = recipe.teacher_depth_decay
        border = distil.steps / max(1, distil.steps + end_to_end.steps)  # the student's stages share one schedule
        distil.schedule, end_to_end.schedule = (0.0, border), (border, 1.0)
        return [teach, distil, end_to_end]
    stages: list[Stage] = [Plain(materials, head, recipe.epochs)]
    return [*stages, SpecStage(materials, head)] if isinstance(head, OwlHead) and head.spec is not None else stages
