"""Reading the documents that commands are given."""

import codecs
import sys
from pathlib import Path


def read_document(path: Path) -> str:
    """The text with its line endings as they are. Little more than the limit is ever read."""
    from ..compression.options import MAX_CHARACTERS
    from ..textfiles import encoding_of, open_text

    if str(path) == "-":
        start = sys.stdin.buffer.read(4 * MAX_CHARACTERS + 8)
        try:
            text = codecs.getincrementaldecoder(encoding_of(start))().decode(start, len(start) <= MAX_CHARACTERS)
        except UnicodeDecodeError as error:
            raise ValueError(f"standard input is not valid {error.encoding.upper()} text") from None
    else:
        with open_text(path, newline="") as stream:
            text = stream.read(MAX_CHARACTERS + 1)
    if len(text) > MAX_CHARACTERS:
        raise ValueError(f"the input is over the limit of {MAX_CHARACTERS:,} characters: compress it in parts")
    return text
