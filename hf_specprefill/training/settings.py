"""A head's config and a recipe from a file and `name=value` overrides."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import fields
from typing import Any

from .. import hub
from ..configs import DLiteConfig, HeadConfig, OwlConfig
from ..textfiles import read_json
from .recipe import Recipe

FORMAT, VERSION = "hf_specprefill.recipe", 1

_CONFIGS = {"owl": OwlConfig, "dlite": DLiteConfig}


def read_settings(method: str, path: hub.StrPath | None, overrides: Sequence[str]) -> tuple[HeadConfig, Recipe]:
    if method not in _CONFIGS:
        raise ValueError(f"the head must be owl or dlite, not {method!r}")
    settings: dict[str, Any] = {}
    if path is not None:
        stored = read_json(path)
        hub.check_format(stored, FORMAT, VERSION, path)
        if stored.get("method") != method or not isinstance(stored.get("settings"), dict):
            raise ValueError(f'{path} needs "method": "{method}" and an object named "settings"')
        settings.update(stored["settings"])
    for override in overrides:
        name, equals, value = override.partition("=")
        if not equals:
            raise ValueError(f"a setting is written name=value, not {override!r}")
        try:
            settings[name] = json.loads(value)
        except ValueError:
            settings[name] = value
    of_recipe = {field.name: settings.pop(field.name) for field in fields(Recipe) if field.name in settings}
    return _CONFIGS[method](**settings), Recipe(**of_recipe)
