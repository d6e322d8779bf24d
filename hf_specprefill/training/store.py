"""The target's answers and states on disk, in shards that are each written whole or not at all."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .. import hub
from .answers import Answer
from .states_file import StatesFile

FORMAT, VERSION = "hf_specprefill.states", 2


@dataclass(frozen=True)
class Shard:
    """The tensors of one file. Those from `tokens` on have a row for each answer token. `states` stays on disk."""

    indices: Tensor
    prompt_lengths: Tensor
    lengths: Tensor
    prompts: Tensor
    tokens: Tensor
    top_tokens: Tensor
    top_probabilities: Tensor
    states: StatesFile
    prompt_states: StatesFile | None
    """A row for each token of each prompt but its last, if they were kept for a teacher."""


class StateStore:
    """A folder of shards. `settings` name the target and the prompts, and must equal those of the shards in it."""

    def __init__(self, folder: hub.StrPath, settings: Mapping[str, Any], layers: Sequence[int]) -> None:
        self.folder, self.settings, self.layers = Path(folder), dict(settings), list(layers)
        self.keeps_prompts = False
        """Whether the states at the prompts' tokens are stored too."""
        self.shards: list[Shard] = []
        self.seconds = 0.0
        """The time that the target has spent on the shards."""
        self.reload()

    def reload(self) -> None:
        """Read the folder again, to see what other processes have written."""
        self.shards, self.seconds = [], 0.0
        for path in sorted(self.folder.glob("states-*.safetensors")):
            header, tensors = hub.read_tensors(path, skip=["states", "prompt_states"])
            hub.check_format(header, FORMAT, VERSION, path)
            changed = [name for name, value in self.settings.items() if header["settings"].get(name) != value]
            if changed or not set(self.layers) <= set(header["layers"]):
                raise ValueError(
                    f"{self.folder} holds states made with other {', '.join(changed) or 'layers'}: "
                    "use another work folder, or delete this one"
                )
            self.layers, self.keeps_prompts = header["layers"], header.get("keeps_prompts", False)
            self.seconds += header["seconds"]
            try:
                of_prompts = StatesFile(path, "prompt_states") if self.keeps_prompts else None
                self.shards.append(Shard(**tensors, states=StatesFile(path), prompt_states=of_prompts))
            except (KeyError, TypeError, ValueError) as error:
                raise ValueError(f"{path} is damaged ({error}): delete it to have it made again") from None

    @property
    def indices(self) -> set[int]:
        """The prompts that have been answered."""
        return {index for shard in self.shards for index in shard.indices.tolist()}

    def add(self, answers: Sequence[Answer], seconds: float) -> None:
        def joined(name: str, dtype: torch.dtype) -> Tensor:
            return torch.tensor([item for answer in answers for item in getattr(answer, name)], dtype=dtype)

        tensors = {
            "indices": torch.tensor([answer.index for answer in answers]),
            "prompt_lengths": torch.tensor([len(answer.prompt) for answer in answers]),
            "lengths": torch.tensor([len(answer.tokens) for answer in answers]),
            "prompts": joined("prompt", torch.int32),
            "tokens": joined("tokens", torch.int32),
            "top_tokens": joined("top_tokens", torch.int32),
            "top_probabilities": joined("top_probabilities", torch.float16),
            "states": torch.stack([state for answer in answers for state in answer.states]).bfloat16(),
        }
        if self.keeps_prompts:
            tensors["prompt_states"] = torch.cat([part for one in answers for part in one.prompt_states]).bfloat16()
        header = {"format": FORMAT, "format_version": VERSION, "settings": self.settings, "layers": self.layers}
        path = self.folder / f"states-{answers[0].index:09}.safetensors"
        hub.write_tensors(path, {**header, "seconds": seconds, "keeps_prompts": self.keeps_prompts}, tensors)

    def answers(self) -> list[tuple[int, list[int], list[int]]]:
        """(index, prompt, answer) of every row, in the order of the shards."""
        return [
            (index, prompt.tolist(), tokens.tolist())
            for shard in self.shards
            for index, prompt, tokens in zip(
                shard.indices.tolist(),
                shard.prompts.split(shard.prompt_lengths.tolist()),
                shard.tokens.split(shard.lengths.tolist()),
                strict=True,
            )
        ]
