"""Attaching to one model instance, and leaving it exactly as it was."""

from __future__ import annotations

import inspect
import threading
import weakref
from collections.abc import Callable
from types import MethodType
from typing import Any

from ..compat.versions import warn_if_untested
from ..decoding.stats import Stats
from . import adapter, call

_METHODS: dict[str, Callable[..., Any]] = {
    "generate": call.route,
    "_get_candidate_generator": adapter.get_candidate_generator,
    "_get_stopping_criteria": adapter.get_stopping_criteria,
}


class Attachment:
    """What this package keeps on a model."""

    def __init__(self, replaced: dict[str, Any], defaults: call.Defaults | None = None) -> None:
        self.replaced = replaced  # instance attributes that were there first, such as a Hub repository's `generate`
        self.defaults = defaults  # None unless the model is enabled
        self.hub_drafters: dict[str | None, Any] = {}  # those that calls through `custom_generate` have loaded
        self.warned: set[str] = set()
        self._latest: Stats | None = None
        self._by_thread = threading.local()

    def __reduce__(self) -> tuple[Any, ...]:
        return Attachment, ({},), {"replaced": self.replaced, "defaults": self.defaults}

    def record(self, stats: Stats) -> None:
        self._latest = self._by_thread.stats = stats

    def last_stats(self) -> Stats | None:
        return getattr(self._by_thread, "stats", self._latest)


class Method:
    """A method of one model instance. Unlike a bound method it forms no cycle, so `del model` frees the weights."""

    def __init__(self, name: str, model: Any, attachment: Attachment) -> None:
        self.__name__, self.attachment = name, attachment
        self._model, self._class = weakref.ref(model), type(model)
        self._attributes: dict[str, Any] = {}
        self.__doc__ = getattr(self._class, name).__doc__
        self.model()

    def model(self) -> Any:
        """The model. If only this method was kept, as in `enable(load()).generate(...)`, one made from its parts."""
        model = self._model()
        if model is None:
            model = object.__new__(self._class)
            vars(model).update(self._attributes)
        self._attributes = {name: value for name, value in vars(model).items() if not isinstance(value, Method)}
        return model

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(MethodType(getattr(self._class, self.__name__), self))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _METHODS[self.__name__](self.model(), self.attachment, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return Method, (self.__name__, self.model(), self.attachment)


def attachment_of(model: Any) -> Attachment | None:
    # Not through `generate`, which users wrap.
    method = vars(model).get("_get_candidate_generator")
    return method.attachment if isinstance(method, Method) else None


def install(model: Any) -> Attachment:
    if (attachment := attachment_of(model)) is None:
        warn_if_untested()
        attachment = Attachment({name: vars(model)[name] for name in _METHODS if name in vars(model)})
        vars(model).update({name: Method(name, model, attachment) for name in _METHODS})
    return attachment


def uninstall(model: Any) -> None:
    if (attachment := attachment_of(model)) is None:
        return
    attachment.defaults = None  # for whoever still holds our `generate`
    for name in _METHODS:
        if isinstance(vars(model).get(name), Method):
            del vars(model)[name]
            if name in attachment.replaced:
                vars(model)[name] = attachment.replaced[name]
