"""`hf-specprefill publish`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer


def command(
    folder: Annotated[Path, typer.Argument(help="A saved drafter.", exists=True, file_okay=False, show_default=False)],
    repo_id: Annotated[str, typer.Argument(help="The Hub repository, which is created.", show_default=False)],
    private: Annotated[
        bool, typer.Option("--private", help="Create it as private, and refuse to upload if it exists and is public.")
    ] = False,
) -> None:
    """Upload a saved drafter to the Hub.

    It checks that the drafter loads, and uploads it with its model card. Log in first with `hf auth login`.

    \b
    Example: hf-specprefill publish model_cards/dlite-smollm2-360m-instruct YOUR-NAME/dlite-smollm2-360m-instruct
    """
    from ..drafters.stored import StoredDrafter, upload_drafter

    StoredDrafter.from_pretrained(folder)
    print(upload_drafter(folder, repo_id, private=private or None))
