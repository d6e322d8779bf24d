"""A progress bar for a step that ends when its work or its time is used up, whichever comes first."""

from __future__ import annotations

from tqdm.auto import tqdm


class Progress(tqdm):
    def __init__(self, description: str, done: float, *, is_shown: bool) -> None:
        layout = "{l_bar}{bar}| {elapsed}<{remaining}{postfix}"
        super().__init__(desc=description, total=1.0, initial=min(done, 1.0), bar_format=layout, disable=not is_shown)

    def show(self, done: float, note: str) -> None:
        """`done` is the share of the work or of the time, whichever is greater."""
        self.set_postfix_str(note, refresh=False)
        self.update(min(done, 1.0) - self.n)
