"""The model card that is saved with a head."""

from __future__ import annotations

import json
import re
from pathlib import Path

from huggingface_hub import ModelCardData

from ... import hub
from ...configs import HeadConfig, OwlConfig

_MARK = "<!-- Written by hf-specprefill. Delete this line, and saving again will leave the card as it is. -->"


def write_card(folder: hub.StrPath, config: HeadConfig, parameters: int) -> None:
    path = Path(folder, "README.md")
    if not path.exists() or _MARK.encode() in path.read_bytes():
        hub.write_text(path, _card(config, parameters))


def _code(text: object) -> str:
    """Text in a code span that it cannot leave."""
    return "`" + re.sub(r"[`|\s]+", " ", str(text)).strip() + "`"


def describe_gain(beside_default: dict[str, float]) -> str:
    without, with_head = beside_default["without"], beside_default["with"]
    # Running a head takes a few percent of a pass.
    verdict = f"{with_head / without - 1:.0%} more" if with_head > 1.03 * without else "so the head is unlikely to help"
    return f"The default drafter gives {without:.2f} tokens a pass, and {with_head:.2f} with this head: {verdict}."


def _card(config: HeadConfig, parameters: int) -> str:
    method, target = "OWL" if isinstance(config, OwlConfig) else "DLite", config.base_model_name_or_path
    training = config.training or {}
    metadata = ModelCardData(
        base_model=target if re.fullmatch(r"\w[\w.-]*/[\w.-]+", target) else None,
        library_name="hf-specprefill",
        license=training.get("license"),
        tags=["speculative-decoding", method.lower()],
    )
    parts = [
        f"---\n{metadata.to_yaml()}\n---\n{_MARK}",
        f"# {method} draft head for {_code(target or 'an unnamed model')}",
        f"It guesses the target's next tokens from its hidden states, with {parameters / 1e6:.1f}M parameters. "
        "The target checks every guess, so the head changes the speed and never the answer. "
        "It fits that model and its fine-tunes.",
        "```python\nimport hf_specprefill as sp\n\n"
        'sp.enable(model, "path/or/repo-of-this-head")\nmodel.generate(**inputs)\n```',
    ]
    if not training:
        return "\n\n".join([*parts, "How it was trained is not recorded."]) + "\n"
    parts += [
        "## Acceptance",
        f"On the target's answers to {training['validation_prompts']} prompts that were held out from the training "
        "data, for the head alone. Each depth is given the true tokens before it.",
        "| | Tokens per pass, 16 nodes | First guess right, % by depth |\n|---|---|---|\n"
        + "\n".join(
            f"| {_code(name)} | {result['tokens_per_pass']:.2f} | "
            f"{', '.join(f'{100 * share:.1f}' for share in result['by_depth'])} |"
            for name, result in training["acceptance"].items()
        ),
        *([describe_gain(training["beside_default"])] if "beside_default" in training else []),
        "## Training",
        f"The target's own answers to {training['prompts']:,} prompts of {_code(training['data'])}: "
        f"{training['tokens']:,} tokens. Answering took {training['answer_seconds'] / 3600:.2f} hours and training "
        f"{training['train_seconds'] / 3600:.2f}, on {_code(training['hardware'])}. The recipe:",
        "\n".join(f"    {line}" for line in json.dumps(training["recipe"], indent=1).splitlines()),
    ]
    return "\n\n".join(parts) + "\n"
