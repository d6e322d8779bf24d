"""The colours of `generate --colour`, where tokens are only parts of characters."""

import typer

from hf_specprefill.cli.colours import coloured


class Bytes:
    def decode(self, tokens, skip_special_tokens):
        return bytes(tokens).decode(errors="replace")


def test_a_character_is_whole_and_has_the_colour_of_its_last_token():
    tokens = [*"aé€b".encode(), 0xE2]
    text, legend = coloured(tokens, [None, "x", None, None, "x", "y", "y", None], Bytes())
    assert text == f"aé{typer.style('€b', 'blue')}\N{REPLACEMENT CHARACTER}"
    assert legend == f"{typer.style('x', 'green')}, {typer.style('y', 'blue')}"
