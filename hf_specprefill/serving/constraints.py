"""The grammar that makes an answer follow a chat's schema and its choice of tools."""

from __future__ import annotations

import json
import re
from typing import Any

from llguidance import LLTokenizer
from openai.types.shared import FunctionDefinition

from ..control_tokens import any_of
from ..grammars import Grammar, json_rule
from .calls import CallFormat
from .request import Chat, Refusal
from .template import ReasoningTags

_ANYTHING = "/(?s:.*)/"


def needs_grammar(chat: Chat, calls: CallFormat) -> bool:
    """A model that may call any tool, or none, writes freely."""
    tools, is_readable = chat.callable_tools, calls.is_native or calls.response_template is not None
    is_limited = chat.must_call or not chat.parallel_calls or len(tools) < len(chat.tools) or not is_readable
    return chat.schema is not None or (bool(tools) and (is_limited or any(tool.strict for tool in tools)))


class GrammarWriter:
    """Writes one request's rules in llguidance's Lark."""

    def __init__(self, table: LLTokenizer, tokenizer: Any) -> None:
        self._table, self._rules = table, list[str]()
        added = tokenizer.added_tokens_encoder
        self._special = {text: token for text, token in added.items() if table.is_special_token(token)}
        self._pattern = re.compile(f"({any_of(self._special).pattern})")

    def grammar(self, chat: Chat, calls: CallFormat, tags: ReasoningTags, reasoning: str) -> Grammar:
        """`reasoning` is "open" if the prompt has begun it, "possible" if the model may, and otherwise "over"."""
        ways = []
        if tools := chat.callable_tools:
            call = self._rule(" | ".join(self._call(tool, calls) for tool in tools))
            more = f"({self._literal(calls.separator)} {call})*" if calls.separator and chat.parallel_calls else ""
            rest = f"{call} {more} {self._literal(calls.closing)}"
            if chat.must_call or chat.schema is not None:
                ways.append(f"{self._literal(calls.opening)} {rest}")
            else:
                lead, text = self._until(calls.marker)
                ways.append(f"{lead} {self._literal(calls.opening.removeprefix(calls.marker))} {rest}")
                ways.append(f"{self._literal(tags.answer)} {text}")
        if chat.schema is not None and not chat.must_call:
            self._check(rule := json_rule(chat.schema), "response_format")
            ways.append(f"{self._literal(tags.answer)} {self._rule(rule)}")
        thought = rf"{self._until(tags.closing)[0]} /\n\n?/?"
        start = {"open": thought, "possible": f"({self._literal(tags.opening)} {thought})?", "over": ""}[reasoning]
        return Grammar(self._table, "\n".join([f"start: {start} ({' | '.join(ways)})", *self._rules]))

    def _rule(self, body: str, options: str = "") -> str:
        self._rules.append(f"rule{len(self._rules)}{options}: {body}")
        return f"rule{len(self._rules) - 1}"

    def _literal(self, text: str) -> str:
        """A special token never matches its spelling, so it is named by its id."""
        pieces = filter(None, self._pattern.split(text))
        return " ".join(f"<[{self._special[one]}]>" if one in self._special else json.dumps(one) for one in pieces)

    def _until(self, marker: str) -> tuple[str, str]:
        """Rules for any text that ends with the first marker, and for any text without one."""
        name, spelled = f"TEXT{len(self._rules)}", json.dumps(marker)
        self._rules.append(f"{name}: /(?s:.+)/ & ~({_ANYTHING} {spelled} {_ANYTHING})")
        if self._pattern.match(marker):
            return f"{name}? {self._literal(marker)}", f"{name}?"
        return self._rule(f"{_ANYTHING} {spelled}", "[lazy]"), f"{name}?"

    def _call(self, tool: FunctionDefinition, calls: CallFormat) -> str:
        """Without `strict`, a schema that cannot be enforced gives way to any object."""
        schema = {"type": "object", **(tool.parameters or {"properties": {}})}
        try:
            self._check(rule := json_rule(schema), f"tools.{tool.name}.parameters")
        except Refusal:
            if tool.strict:
                raise
            rule = json_rule({"type": "object"})
        return f"{self._literal(tool.name + calls.infix)} {self._rule(rule)}"

    def _check(self, rule: str, param: str) -> None:
        try:
            Grammar(self._table, f"start: {rule}")
        except ValueError as error:
            raise Refusal(str(error), param) from None
