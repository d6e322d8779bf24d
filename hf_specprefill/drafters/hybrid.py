"""Several drafters in one tree."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..engine.cache.prefixes import PrefixCache
from .base import Drafter, Needs, Source
from .stored import Arrays, StoredDrafter
from .target import Target


class HybridDrafter(StoredDrafter):
    """Merges the guesses of any drafters. Its ranker learns how far to trust each of them."""

    drafter_type = "hybrid"

    def __init__(self, *drafters: Drafter) -> None:
        if not drafters or not all(isinstance(drafter, Drafter) for drafter in drafters):
            raise ValueError("HybridDrafter takes one or more drafters; wrap a language model in ModelDrafter")
        self.drafters = drafters

    def bind(self, target: Target) -> None:
        for drafter in self.drafters:
            drafter.bind(target)
        super().bind(target)

    def reset(self) -> None:
        for drafter in self.drafters:
            drafter.reset()
        super().reset()

    def clear_on_reset(self, prefixes: PrefixCache) -> None:
        for drafter in self.drafters:
            drafter.clear_on_reset(prefixes)
        super().clear_on_reset(prefixes)

    @property
    def is_private(self) -> bool:
        return any(drafter.is_private for drafter in self.drafters)

    @property
    def needs(self) -> Needs:
        needs = [drafter.needs for drafter in self.drafters]
        spec_tokens = (part.spec_token for part in needs if part.spec_token is not None)
        readers = {name: reader for part in needs for name, reader in part.readers.items()}
        layers = frozenset[int]().union(*(part.layers for part in needs))
        return Needs(layers, next(spec_tokens, None), readers, any(part.rounded_copy for part in needs))

    def start(self, prompt: Sequence[int], target: Target) -> list[Source]:
        return [source for drafter in self.drafters for source in drafter.start(prompt, target)]

    def state(self) -> tuple[dict[str, Any], Arrays]:
        configs, arrays = [], {}
        for index, drafter in enumerate(self.drafters):
            if not isinstance(drafter, StoredDrafter):
                raise ValueError(f"a {type(drafter).__name__} cannot be saved as part of a HybridDrafter")
            config, part_arrays = drafter.state()
            configs.append({"drafter_type": drafter.drafter_type, **config})
            arrays.update({f"{index}.{name}": array for name, array in part_arrays.items()})
        return {"drafters": configs}, arrays

    @classmethod
    def from_state(cls, config: dict[str, Any], arrays: Arrays) -> HybridDrafter:
        parts = []
        for index, part in enumerate(config["drafters"]):
            prefix = f"{index}."
            part_arrays = {
                name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)
            }
            parts.append(cls.from_typed_state(part, part_arrays))
        return cls(*parts)
