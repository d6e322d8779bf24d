"""Answers that follow a grammar, such as a JSON schema. llguidance says which tokens may come next.

The mask is a logits processor, so it is applied to accepted tokens alone, and drafts cannot change the answer. What the
grammar forces is drafted.
"""

from __future__ import annotations

import functools
import json
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from llguidance import LLMatcher, LLTokenizer
from llguidance.hf import from_tokenizer
from torch import Tensor
from transformers import LogitsProcessorList, PreTrainedModel

from .compat.options import end_token_ids
from .drafters.base import Context, Guess, Source
from .drafters.suffix import common_prefix
from .drafters.target import Target

# With fixed white space, twice as many tokens are forced, and a model cannot write blanks for ever.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_CERTAIN = 0.99


@functools.lru_cache(maxsize=4)
def token_table(tokenizer: Any, vocab_size: int, ends: tuple[int, ...]) -> LLTokenizer:
    """The bytes of each token, as llguidance needs them. Making it takes about a second."""
    return from_tokenizer(tokenizer, max(vocab_size, len(tokenizer)), [*ends] or None)


def json_rule(schema: Any) -> str:
    """The right side of a Lark rule for the JSON that a schema allows."""
    if not isinstance(schema, dict):
        raise ValueError(f"a JSON schema must be a dict or a pydantic class, not {type(schema).__name__}")
    schema = _prepared(schema, closes='"allOf"' not in json.dumps(schema))
    return f"%json {json.dumps({**schema, 'x-guidance': _LAYOUT})}"


def _prepared(schema: Any, closes: bool) -> Any:
    """An object that lists its properties gets no others, unless the schema says so. A model would invent some.

    A `format` that is not known is only a note, as JSON Schema has it.
    """
    if not isinstance(schema, dict):
        return [_prepared(one, closes) for one in schema] if isinstance(schema, list) else schema
    properties, required = schema.get("properties"), schema.get("required", [])
    if (properties is not None or required) and schema.keys() & {"anyOf", "oneOf", "$ref"}:
        closes = False  # these add properties to each other
    prepared = {name: value for name, value in schema.items() if name != "format" or value in _FORMATS}
    for name, value in schema.items():
        if name in ("properties", "$defs", "definitions") and isinstance(value, dict):
            prepared[name] = {key: _prepared(one, closes) for key, one in value.items()}
        elif name in ("items", "prefixItems", "anyOf", "allOf", "oneOf", "additionalProperties"):
            prepared[name] = _prepared(value, closes and name != "oneOf")
    is_listed = isinstance(properties, dict) and isinstance(required, list) and {*map(str, required)} <= {*properties}
    if closes and is_listed and not schema.keys() & {"patternProperties", "minProperties"}:
        prepared.setdefault("additionalProperties", False)
    return prepared


class Grammar:
    """A compiled Lark grammar. A `ValueError` says why it cannot be enforced."""

    def __init__(self, table: LLTokenizer, lark: str) -> None:
        self._start = _checked(LLMatcher(table, LLMatcher.grammar_from_lark(lark), log_level=0))

    def processor(self) -> GrammarMask:
        return GrammarMask(self._start)

    def source(self) -> GrammarSource:
        return GrammarSource(self._start)


def add_schema(schema: Any, model: PreTrainedModel, arguments: dict[str, Any]) -> Grammar:
    """Make a call of `generate` with these arguments follow a JSON schema, a pydantic class or a `Grammar`."""
    if not isinstance(grammar := schema, Grammar):
        target = Target.of(model, arguments.get("tokenizer"))
        ends = arguments.get("eos_token_id")
        if ends is None:
            ends = end_token_ids(arguments.get("generation_config")) or end_token_ids(model.generation_config)
        tokens = tuple(torch.as_tensor(ends).flatten().tolist())
        table = token_table(target.require_tokenizer("json_schema"), target.vocab_size, tokens)
        rule = json_rule(schema.model_json_schema() if hasattr(schema, "model_json_schema") else schema)
        grammar = Grammar(table, f"start: {rule}")
    given = arguments.get("logits_processor") or ()
    arguments["logits_processor"] = LogitsProcessorList([*given, grammar.processor()])
    return grammar


def _checked(matcher: LLMatcher) -> LLMatcher:
    if matcher.is_error():
        raise ValueError(f"the schema cannot be enforced: {matcher.get_error().strip().splitlines()[0][:300]}")
    return matcher


class _Cursor:
    """A matcher that can be moved to the end of any answer, such as a draft or another beam."""

    def __init__(self, start: LLMatcher) -> None:
        self.matcher, self._consumed = start.deep_copy(), list[int]()

    def move_to(self, answer: list[int]) -> bool:
        """Go as far into an answer as the grammar allows, and say whether that is its end."""
        n_shared = len(self._consumed)
        if answer[:n_shared] != self._consumed:
            n_shared = common_prefix(answer, self._consumed)
            self.matcher.rollback(len(self._consumed) - n_shared)
        self._consumed = answer[: n_shared + self.matcher.try_consume_tokens(answer[n_shared:])]
        return len(self._consumed) == len(answer)


class GrammarMask:
    """The logits processor of one call."""

    def __init__(self, start: LLMatcher) -> None:
        self._start, self._cursors, self._n_prompt = start, list[_Cursor](), 0

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if not self._cursors:
            self._cursors, self._n_prompt = [_Cursor(self._start) for _ in input_ids], input_ids.shape[1]
        masks = []
        for cursor, answer in zip(self._cursors, input_ids[:, self._n_prompt :].tolist(), strict=True):
            cursor.move_to(answer)  # which stops short only at padding, or in a draft that will be rejected
            masks.append(np.frombuffer(cursor.matcher.compute_bitmask(), np.uint8))
            _checked(cursor.matcher)
        bits = np.unpackbits(np.stack(masks), 1, scores.shape[1], "little")
        is_allowed = torch.from_numpy(bits.view(bool)).to(scores.device)
        scores = scores.where(is_allowed, -math.inf)
        # Where another processor, such as that of `min_new_tokens`, has left no token, the grammar wins.
        is_stuck = scores.amax(1, keepdim=True) == -math.inf
        return scores.masked_fill(is_allowed & is_stuck, 0.0) if is_stuck.any() else scores


class GrammarSource(Source):
    """Drafts the token that the grammar forces, where there is one."""

    name, is_certain = "grammar", True

    def __init__(self, start: LLMatcher) -> None:
        self._cursor, self._answer = _Cursor(start), list[int]()

    def guess(self, context: Context, depth: int) -> Sequence[Guess]:
        is_allowed = self._cursor.move_to([*self._answer, *context[len(context) - depth :]])
        forced = self._cursor.matcher.compute_ff_tokens() if is_allowed else []
        return [("forced", forced[:1], [_CERTAIN])] if forced else []

    def extend(self, tokens: Sequence[int]) -> None:
        self._answer += tokens
