"""Attaching to one model instance, and leaving it exactly as it was."""

from __future__ import annotations

import copy
import inspect
import weakref
from collections.abc import Callable, Iterable
from types import MethodType
from typing import Any

from transformers import PreTrainedModel

from ..compat.versions import warn_if_untested
from . import adapter, call
from .attachment import Attachment


def _reduce(model: PreTrainedModel, attachment: Attachment, protocol: int) -> tuple[Any, ...]:
    """How `copy` and `pickle` take an attached model apart. A copy, even a shallow one, gets methods of its own."""
    attributes = model.__getstate__()
    names = [name for name, value in attributes.items() if isinstance(value, Method)]
    others = {name: value for name, value in attributes.items() if name not in names}
    return _blank, (type(model),), (others, names, attachment)


def _blank(cls: Any) -> Any:
    """An empty model, which is attached once its attributes arrive. They may refer to it, so they cannot come first."""
    model = cls.__new__(cls)

    def restore(state: tuple[dict[str, Any], list[str], Attachment]) -> None:
        del vars(model)["__setstate__"]
        attributes, names, original = state
        model.__setstate__(attributes)
        _attach(model, copy.copy(original), names)

    vars(model)["__setstate__"] = restore
    return model


_METHODS: dict[str, Callable[..., Any]] = {
    "generate": call.route,
    "_get_candidate_generator": adapter.get_candidate_generator,
    "__reduce_ex__": _reduce,
}


class Method:
    """A method of one model instance. Unlike a bound method it forms no cycle, so `del model` frees the weights."""

    def __init__(self, name: str, model: PreTrainedModel, attachment: Attachment) -> None:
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


def attachment_of(model: PreTrainedModel) -> Attachment | None:
    # Not through `generate`, which users wrap.
    method = vars(model).get("_get_candidate_generator")
    return method.attachment if isinstance(method, Method) else None


def install(model: PreTrainedModel) -> Attachment:
    if (attachment := attachment_of(model)) is None:
        warn_if_untested()
        attachment = Attachment({name: vars(model)[name] for name in _METHODS if name in vars(model)})
        _attach(model, attachment, _METHODS)
    return attachment


def _attach(model: PreTrainedModel, attachment: Attachment, names: Iterable[str]) -> None:
    vars(model).update({name: Method(name, model, attachment) for name in names})


def uninstall(model: PreTrainedModel) -> None:
    if (attachment := attachment_of(model)) is None:
        return
    attachment.defaults = None  # for whoever still holds our `generate`
    attachment.clear()
    for name in _METHODS:
        if isinstance(vars(model).get(name), Method):
            del vars(model)[name]
            if name in attachment.replaced:
                vars(model)[name] = attachment.replaced[name]
