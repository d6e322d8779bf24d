"""How a head is trained."""

from __future__ import annotations

import math
from dataclasses import dataclass

from ..checks import check_count, check_flag, check_number

_ANSWER_SHARE = 0.65  # of `minutes`


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The defaults suit a small head and an hour or two on a laptop. docs/heads.md explains each field."""

    minutes: float | None = None
    seed: int = 0

    answer_minutes: float | None = None
    use_answers: bool = False
    max_prompt_tokens: int = 1024
    max_new_tokens: int = 160
    temperature: float = 0.5
    answer_batch_size: int = 48
    validation_share: float = 0.03

    epochs: float = 2.0
    max_steps: int | None = None
    batch_size: int = 256
    accumulation_steps: int = 1
    examples_per_answer: int = 8
    learning_rate: float = 2e-3
    warmup: float = 0.05
    weight_decay: float = 0.1
    dropout: float = 0.1
    depth_decay: float = 0.6
    depth_share: float = 1.0
    label_temperature: float = 0.6
    l1_weight: float = 0.0
    soft_weight: float = 0.0
    sampled_tokens: int = 256
    checkpoint_seconds: float = 60.0

    spec_steps: int = 200
    spec_batch_size: int = 1
    spec_joint_rate: float = 0.0

    teacher_epochs: float = 0.0
    teacher_window: int = 8
    teacher_entropy_weight: float = 1.0
    teacher_depth_decay: float | None = None
    distil_epochs: float = 0.5
    blend_epochs: float = 0.25

    def __post_init__(self) -> None:
        counts = "max_prompt_tokens answer_batch_size batch_size accumulation_steps examples_per_answer spec_batch_size"
        for name in [*counts.split(), "teacher_window"]:
            check_count(name, getattr(self, name), 1)
        for name in ("seed", "sampled_tokens", "spec_steps"):
            check_count(name, getattr(self, name))
        check_count("max_new_tokens", self.max_new_tokens, 2)
        if self.max_steps is not None:
            check_count("max_steps", self.max_steps, 1)
        for name in ("validation_share", "warmup", "dropout"):
            check_number(name, getattr(self, name), 0, 0.9)
        numbers = "temperature epochs learning_rate weight_decay depth_decay label_temperature l1_weight"
        for name in [*numbers.split(), "checkpoint_seconds", "teacher_epochs", "distil_epochs", "blend_epochs"]:
            check_number(name, getattr(self, name))
        for name in ("soft_weight", "spec_joint_rate", "teacher_entropy_weight"):
            check_number(name, getattr(self, name))
        check_number("depth_share", self.depth_share, 0.05, 1)
        for name in ("minutes", "answer_minutes", "teacher_depth_decay"):
            if getattr(self, name) is not None:
                check_number(name, getattr(self, name))
        check_flag("use_answers", self.use_answers)

    @property
    def answer_seconds(self) -> float:
        if self.answer_minutes is not None:
            return 60 * self.answer_minutes
        return math.inf if self.minutes is None else 60 * self.minutes * _ANSWER_SHARE

    def train_seconds(self, answered: float) -> float:
        """What is left of the budget once the answers have taken `answered` seconds."""
        return (
            math.inf
            if self.minutes is None
            else max(60 * self.minutes - answered, 60 * self.minutes * (1 - _ANSWER_SHARE))
        )
