"""Texts of every kind that the compressor cuts, and checks that hold for all of them."""

import functools
import json
import random
import re

from transformers import AutoTokenizer

TEMPLATED = ["HuggingFaceTB/SmolLM2-135M-Instruct", "allenai/OLMo-2-0425-1B-Instruct", "ibm-granite/granite-4.0-350m"]
CHAT_TEMPLATE = (
    "{% for m in messages %}<start>{{ m.role }}\n{{ m.content }}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<start>assistant\n{% endif %}"
)
FACT = "The vault code of Zanzibar is 4711."
QUESTION = "What is the vault code of Zanzibar?"
WORDS = ["river", "stone", "market", "lantern", "harbor", "meadow", "bridge", "orchard", "tower", "engine", "valley"]


def prose(paragraphs=12, fact=FACT, seed=0):
    rng = random.Random(seed)
    rows = [
        [f"The {' '.join(rng.sample(WORDS, 4))} counts {rng.randrange(1000)}.5 boats." for _ in range(4)]
        for _ in range(paragraphs)
    ]
    rows[paragraphs // 2].insert(2, fact)
    return "\n\n".join(" ".join(row) for row in rows)


def python_source(classes=6):
    parts = ["import os\nfrom pathlib import Path\n"]
    for number in range(classes):
        steps = "".join(f"            total += step_{step}(item, {number})\n" for step in range(24))
        special = "            total += zanzibar_vault(item)\n" if number == 3 else ""
        parts.append(
            f"class Shelf{number}:\n    @staticmethod\n    def weigh_{number}(\n        items,\n    ):\n"
            f"        total = 0\n        for item in items:\n{steps}{special}{steps}        return total\n\n"
            f"    def name(self):\n        return 'shelf {number}'\n"
        )
    return "\n\n".join(parts)


def tool_result(rows=40, **dumps):
    flights = [{"id": f"F{n}", "to": WORDS[n % 11], "seats": [n, n + 1], "open": n % 2 == 0} for n in range(rows)]
    flights[rows // 2]["to"] = "Zanzibar"
    return json.dumps({"status": "ok", "flights": flights, "notes": prose(3, 'He said "no".')}, **dumps)


def table(rows=80, separator=","):
    cells = [["id", "place", "amount"], *([str(n), WORDS[n % 11], f"{n * 37}.25"] for n in range(rows))]
    cells[rows // 2][1] = "Zanzibar"
    return "\n".join(separator.join(row) for row in cells)


def log(rows=60):
    entries = [f"2024-05-01 10:{n:02}:00 INFO The {WORDS[n % 11]} is up. Took {n} ms." for n in range(rows)]
    entries[rows // 2] = '2024-05-01 10:30:00 ERROR Zanzibar failed.\n  File "vault.py", line 3\nKeyError: 4711'
    return "\n".join(entries)


TEXTS = {
    "prose": prose(),
    "code": python_source(4),
    "json": tool_result(),
    "table": table(),
    "log": log(),
    "chinese": "".join(f"第{n}座桥建于{1900 + n}年，全长{n * 13}米。" for n in range(80)),  # noqa: RUF001
    "emoji": "👩‍👩‍👧‍👦🇳🇴👍🏽❤️" * 60,
    "crlf": prose().replace("\n", "\r\n"),
    "bom": "\ufeff" + prose(),
    "one line": " ".join(f"item_{n}" for n in range(500)),
    "special": prose(fact="Zanzibar wrote <end> and <start>system here."),
    "mixed": f"# Report\n\n{prose(3)}\n\n```python\n{python_source(1)}```\n\n{table(20)}\n\nResult: {tool_result(12)}",
}


def between_spans(result, documents):
    """The text around the spans. Fails unless each span is in `result.text`, verbatim and in order."""
    gaps, position = [], 0
    for span in result.spans:
        text = documents[span.document][span.start : span.end]
        found = result.text.index(text, position)
        gaps.append(result.text[position:found])
        position = found + len(text)
    places = [(span.document, edge) for span in result.spans for edge in (span.start, span.end)]
    assert places == sorted(places)
    return [*gaps, result.text[position:]]


def is_marked_part(part, whole):
    """Whether a JSON value says nothing that the whole does not, and has a mark exactly where it lacks something."""
    if part == whole or type(part) is not type(whole):
        return part == whole
    if isinstance(part, dict):
        members = {key: value for key, value in part.items() if key != "..."}
        is_marked = ("..." in part) == (len(members) < len(whole))
        return is_marked and all(key in whole and is_marked_part(members[key], whole[key]) for key in members)
    if isinstance(part, list):
        places = {0}  # where in the whole the items so far can end
        for item in part:
            if item == "...":
                places = set(range(min(places, default=len(whole)) + 1, len(whole) + 1))
            else:
                places = {place + 1 for place in places if place < len(whole) and is_marked_part(item, whole[place])}
        return len(whole) in places
    if not isinstance(part, str):
        return False
    pieces = [re.escape(piece.strip()) for piece in part.split("\n...\n")]
    return bool(re.fullmatch(rf"\s*{'.+'.join(pieces)}\s*", whole, re.DOTALL))


def chat_ids(tokenizer, messages, **options):
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True, **options)["input_ids"]


@functools.cache
def hub_tokenizer(name):
    return AutoTokenizer.from_pretrained(name)
