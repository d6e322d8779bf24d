"""Comparing what is written today with the files in tests/released."""

import json
from pathlib import Path

RELEASED = Path(__file__).parent / "released"


def released_report(name):
    return json.loads((RELEASED / f"reports/{name}.json").read_text())


def missing_keys(today, released, *, same_values=False, path=""):
    """The paths of the keys in released JSON that today's lacks, or, with `same_values`, holds another value under."""
    if isinstance(released, list) and isinstance(today, list) and (len(today) == len(released) or not same_values):
        today, released = dict(enumerate(today)), dict(enumerate(released[: max(1, len(today))]))
    if not isinstance(released, dict):
        return [path] if same_values and today != released else []
    missing = []
    for key, value in released.items():
        if isinstance(today, dict) and key in today:
            missing += missing_keys(today[key], value, same_values=same_values, path=f"{path}/{key}")
        else:
            missing.append(f"{path}/{key}")
    return missing
