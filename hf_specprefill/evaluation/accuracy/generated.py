"""Tasks in the manner of RULER (arXiv 2404.06654), and finding a bug, generated at any length from word lists."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator

from .examples import Example, Style

Count = Callable[[str], int]

ADJECTIVES = """amber brisk calm dusty eager faint gentle hollow idle jolly keen lofty mellow narrow olive pale quiet
rusty silent tidy upper vivid weary young""".split()  # noqa: SIM905
NOUNS = """anchor barrel candle drum engine falcon garden harbor island jacket kettle lantern meadow needle orchard
pepper quarry river saddle tunnel umbrella valley wagon yard basket castle desert forest glacier hammer ladder mirror
ocean pillow rabbit shovel temple violin window bridge""".split()  # noqa: SIM905
_VERBS = ("stood beside", "was painted like", "had been moved from", "could be seen from", "was older than", "hid")
_TIMES = ("At dawn", "In the spring", "Long ago", "After the storm", "By evening", "Last winter", "On market day")

ASK = "{context}\n\nQuestion: {question}"
# Each function's name says what it does: (name, its body, the same with a bug).
_FUNCTIONS = (
    ("total_{}", "return sum({}s)", "return -sum({}s)"),
    ("largest_{}", "return max({}s)", "return min({}s)"),
    ("smallest_{}", "return min({}s)", "return max({}s)"),
    ("count_{}s", "return len({}s)", "return len({}s) + 1"),
    ("first_{}", "return {}s[0]", "return {}s[-1]"),
    ("last_{}", "return {}s[-1]", "return {}s[0]"),
)


def filler(rng: random.Random) -> str:
    first, second = (f"the {rng.choice(ADJECTIVES)} {rng.choice(NOUNS)}" for _ in range(2))
    return f"{rng.choice(_TIMES)}, {first} {rng.choice(_VERBS)} {second}."


def fill(items: Iterator[str], tokens: int, count: Count) -> list[str]:
    found = []
    for item in items:
        found.append(item)
        tokens -= count(" " + item)
        if tokens <= 0:
            break
    return found


def _haystack(rng: random.Random, tokens: int, count: Count, needles: list[str]) -> str:
    """Paragraphs of filler with the needles at random depths, in order."""
    sentences = fill(iter(lambda: filler(rng), ""), tokens, count)
    places = sorted(rng.randrange(len(sentences) + 1) for _ in needles)
    for place, needle in reversed(list(zip(places, needles, strict=True))):
        sentences.insert(place, needle)
    return "\n\n".join(" ".join(sentences[start : start + 8]) for start in range(0, len(sentences), 8))


def _needles(task: str, keys: int, rng: random.Random, tokens: int, count: Count) -> Example:
    names = [f"{rng.choice(ADJECTIVES)} {noun}" for noun in rng.sample(NOUNS, keys)]
    codes = {name: str(rng.randrange(10**5, 10**6)) for name in names}
    text = _haystack(rng, tokens, count, [f"The secret code of the {name} is {code}." for name, code in codes.items()])
    name = rng.choice(names)
    return Example(task, text, f"What is the secret code of the {name}?", (codes[name],), Style(ASK, "contains", 32))


def needle(rng: random.Random, tokens: int, count: Count) -> Example:
    return _needles("needle", 1, rng, tokens, count)


def needles(rng: random.Random, tokens: int, count: Count) -> Example:
    """One of eight codes."""
    return _needles("needles", 8, rng, tokens, count)


def tracking(rng: random.Random, tokens: int, count: Count) -> Example:
    """A value passes along a chain of four variables, of which the question names none."""
    names = ["".join(rng.sample("BCDFGHJKLMNPQRSTVWXZ", 3)) for _ in range(4)]
    value = str(rng.randrange(10**4, 10**5))
    steps = [f"VAR {name} = {source}." for name, source in zip(names, [value, *names], strict=False)]
    question = f"List all the variables that hold the value {value}, directly or through another variable."
    return Example("tracking", _haystack(rng, tokens, count, steps), question, tuple(names), Style(ASK, "recall", 64))


def aggregation(rng: random.Random, tokens: int, count: Count) -> Example:
    """Three words are each ten times as common as any other."""
    common = rng.sample(NOUNS, 3)
    weights = [10 if noun in common else 1 for noun in NOUNS]
    rows = fill(iter(lambda: " ".join(rng.choices(NOUNS, weights, k=10)) + ".", ""), tokens, count)
    question = "Which three words appear most often in the text above?"
    return Example("aggregation", "\n".join(rows), question, tuple(common), Style(ASK, "recall", 24))


def bug(rng: random.Random, tokens: int, count: Count) -> Example:
    """In a source file, one function does not do what its name says. The question does not hint at which."""
    things = [f"{adjective}_{noun}" for adjective in ADJECTIVES for noun in NOUNS]
    plans = [(name.format(thing), thing, right, wrong) for thing in things for name, right, wrong in _FUNCTIONS]
    rng.shuffle(plans)

    def source(name: str, thing: str, body: str) -> str:
        return f"def {name}({thing}s):\n    if not {thing}s:\n        raise ValueError\n    {body.format(thing)}\n"

    functions = fill((source(name, thing, right) for name, thing, right, _ in plans), tokens, count)
    place = rng.randrange(len(functions))
    name, thing, _, wrong = plans[place]
    functions[place] = source(name, thing, wrong)
    question = "One function in this file does not do what its name says. Which one?"
    return Example("bug", "\n\n".join(functions), question, (name,), Style(ASK, "contains", 32))


TASKS = {task.__name__: task for task in (needle, needles, tracking, aggregation, bug)}


def generate(task: str, rows: int, tokens: int, count: Count) -> Iterator[Example]:
    """The same examples on every run, each with a context of about `tokens` as `count` counts them."""
    return (TASKS[task](random.Random(f"{task} {row}"), tokens, count) for row in range(rows))
