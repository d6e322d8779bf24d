"""Whether answers follow their schemas, and how much the drafts that a grammar forces speed up calls of tools.

    python benchmarks/schemas.py valid MODEL
    python benchmarks/schemas.py speed MODEL

`speed` times the writing of each call, after its prompt has been read. The ways take turns, and each has a drafter of
its own, which has seen only the earlier calls.
"""

import json
import sys
from collections import Counter
from unittest import mock

import httpx
import jsonschema
import torch
from served import served

import hf_specprefill as sp
from hf_specprefill.cli.models import load_model
from hf_specprefill.compression.memory import Memory
from hf_specprefill.evaluation.machine import hardware
from hf_specprefill.grammars import GrammarSource
from hf_specprefill.serving.apis.chat_completions import ChatCompletion
from hf_specprefill.serving.media import MediaSources
from hf_specprefill.serving.prompts import Prompter

TEXT, WHOLE, FLAG = {"type": "string"}, {"type": "integer"}, {"type": "boolean"}


def record(**properties):
    return {"type": "object", "properties": properties, "required": [*properties]}


def several(item, **limits):
    return {"type": "array", "items": item, **limits}


TASKS = {
    "add_person": ("Add Ada, who is 36.", record(name=TEXT, age=WHOLE)),
    "get_weather": ("How warm is it in Oban?", record(city=TEXT, unit={"enum": ["celsius", "fahrenheit"]})),
    "book_table": ("A table for four on 3 May 2027.", record(day={**TEXT, "format": "date"}, guests=WHOLE)),
    "set_volume": ("Make it very loud.", record(percent={**WHOLE, "minimum": 0, "maximum": 100})),
    "tag_note": ("Tag my note on bread and yeast.", record(tags=several(TEXT, minItems=2, maxItems=3))),
    "find_part": ("Look up part AB 1234.", record(code={**TEXT, "pattern": "^[A-Z]{2}-[0-9]{4}$"})),
    "send_mail": ("Tell bo@example.org that I am late.", record(to={**TEXT, "format": "email"}, subject=TEXT)),
    "move_pin": (
        "Put the pin at 56.4 north, 5.5 west.",
        record(place=record(lat={"type": "number"}, lon={"type": "number"})),
    ),
    "order_goods": ("Two pens and one pad.", record(lines=several(record(item=TEXT, count=WHOLE), minItems=1))),
    "rate_review": ("'Cold soup, kind staff.'", record(is_positive=FLAG, stars={"enum": [1, 2, 3, 4, 5]})),
    "rename_file": ("Rename a.txt to b.txt.", record(source=TEXT, target=TEXT, overwrite=FLAG)),
    "set_nickname": ("I have no nickname.", record(nickname={"type": ["string", "null"], "maxLength": 8})),
    "draw_shape": ("Draw a circle of radius 3.", record(shape={"anyOf": [record(radius=WHOLE), record(side=WHOLE)]})),
    "plan_trip": (
        "From Oban to Uig.",
        {**record(start={"$ref": "#/$defs/a"}, end={"$ref": "#/$defs/a"}), "$defs": {"a": record(town=TEXT)}},
    ),
    "make_tree": ("A folder src with a file main.", record(name=TEXT, children=several({"$ref": "#"}, maxItems=2))),
    "set_pair": (
        "Store seven under the key x.",
        record(pair={"type": "array", "prefixItems": [TEXT, WHOLE], "items": False}),
    ),
    "count_words": ("Count the words in 'a b a'.", record(counts={"type": "object", "additionalProperties": WHOLE})),
    "set_alarm": ("Wake me at half past six.", record(kind={"const": "alarm"}, minute={**WHOLE, "multipleOf": 5})),
    "translate": ("Say 'thank you' in Japanese.", record(language={"enum": ["日本語", "Français"]}, text=TEXT)),
    "search_flights": (
        "Fly to Rome, if need be by night.",
        {**record(to=TEXT, by_night=FLAG, seats=WHOLE), "required": ["to"]},
    ),
}


def valid(name):
    """Five sampled answers to each schema."""
    outcomes = Counter()
    with served(name) as (url, _), httpx.Client(base_url=url, timeout=None, trust_env=False) as client:
        for question, schema in TASKS.values():
            body = {"messages": [{"role": "user", "content": question}], "n": 5, "temperature": 1.0, "seed": 0}
            body |= {"max_tokens": 96, "response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}
            validator = jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker())
            for choice in client.post("chat/completions", json=body).raise_for_status().json()["choices"]:
                if choice["finish_reason"] == "length":
                    outcomes["length"] += 1
                else:
                    outcomes[
                        "valid" if validator.is_valid(json.loads(choice["message"]["content"])) else "invalid"
                    ] += 1
    print(dict(outcomes))


def speed(name):
    model, tokenizer = load_model(name, "auto", None)
    prompter = Prompter(sp.enable(model), tokenizer, MediaSources(), None)
    drafters = {way: sp.load_drafter(model) for way in ("forced", "default")} | {"no drafts": False}
    seconds, passes, n_tokens = Counter(), Counter(), 0
    print(f"{name} on {hardware(model.device)}")
    for index, (tool, (question, schema)) in enumerate(TASKS.items()):
        tools = [{"type": "function", "function": {"name": tool, "parameters": schema, "strict": True}}]
        body = {"messages": [{"role": "user", "content": question}], "tools": tools, "tool_choice": "required"}
        (prompt,), answers = prompter.prepare(ChatCompletion(body, name, Memory(0)).request), set()
        for way in [*drafters][index % 3 :] + [*drafters][: index % 3]:
            guess = GrammarSource.guess if way == "forced" else lambda *_: []
            with mock.patch.object(GrammarSource, "guess", guess):
                options = {"json_schema": prompt.grammar, "assistant_model": drafters[way], "max_new_tokens": 96}
                output = model.generate(torch.tensor([prompt.token_ids], device=model.device), **options)
            answers.add(tuple(output[0].tolist()))
            stats = sp.last_stats(model)
            seconds[way] += stats.new_tokens / stats.tokens_per_second
            passes[way] += stats.target_passes
        assert len(answers) == 1, "the tokens differ"
        n_tokens += stats.new_tokens
    for way in drafters:
        speeds = f"{n_tokens / seconds[way]:.1f} tokens a second, {n_tokens / passes[way]:.2f} a pass"
        print(f"{way}: {speeds}; forced drafts are {seconds[way] / seconds['forced']:.2f}x as fast")


if __name__ == "__main__":
    {"valid": valid, "speed": speed}[sys.argv[1]](sys.argv[2])
