"""A request in the form that all APIs share, and the events of its answers."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from openai.types.shared import FunctionDefinition

from ..decoding.stats import Stats

Part = dict[str, Any]
"""Text as {"type": "text", "text": ...}, or an image, audio or video with its "url"."""


class Refusal(ValueError):
    """Why a request is not answered, in words for its client."""

    def __init__(self, message: str, param: str | None = None, *, status: int = 400, code: str | None = None) -> None:
        super().__init__(f"{param}: {message}" if param else message)
        self.param, self.status, self.code = param, status, code


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]
    id: str = ""


@dataclass
class Message:
    role: Literal["system", "user", "assistant", "tool"]
    parts: list[Part] = field(default_factory=list)
    reasoning: str = ""
    calls: list[Call] = field(default_factory=list)
    call_id: str = ""
    """The call whose result this is."""
    name: str = ""


@dataclass
class Chat:
    messages: list[Message]
    tools: list[FunctionDefinition] = field(default_factory=list)
    allowed_tools: list[str] | None = None
    """The names of those that may be called now, if not all."""
    must_call: bool = False
    parallel_calls: bool = True
    schema: dict[str, Any] | None = None
    effort: str | None = None
    """How much the model must reason."""
    may_reason: bool | None = None
    """A wish that only a model with such a switch heeds."""
    continues: bool = True
    """Whether a last message of the assistant's is the start of the answer."""
    template_options: dict[str, Any] = field(default_factory=dict)

    @property
    def callable_tools(self) -> list[FunctionDefinition]:
        return [tool for tool in self.tools if self.allowed_tools is None or tool.name in self.allowed_tools]


@dataclass
class Request:
    prompts: list[Chat] | list[str | list[int]]
    options: dict[str, Any] = field(default_factory=dict)
    """Those of `generate`, such as `temperature`. What is missing comes from the model's generation config."""
    max_tokens: int | None = None
    n: int = 1
    """The answers to each prompt."""
    seed: int | None = None
    stops: list[str] = field(default_factory=list)
    logit_bias: dict[int, float] = field(default_factory=dict)
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    top_logprobs: int | None = None
    """How many alternatives each token's log probability comes with. None asks for no log probabilities."""
    echo: bool = False


class Logprob(NamedTuple):
    token: bytes
    value: float | None
    """The first token of a prompt has none."""
    top: list[tuple[bytes, float]]


class Progress(NamedTuple):
    n_tokens: int
    n_reused: int
    n_read: int
    seconds: float


class Text(NamedTuple):
    text: str
    is_reasoning: bool = False
    logprobs: tuple[Logprob, ...] = ()


class End(NamedTuple):
    reason: Literal["stop", "length", "tool_calls"]
    stop: str | None
    """The stop string that was met."""
    stats: Stats
    n_tokens: int
    n_reasoning: int


Event = Progress | Text | Call | End
