"""The package's public names, signatures and command flags, as plain data that can be compared between releases."""

import dataclasses
import inspect
from importlib import import_module

import typer

from hf_specprefill.cli.main import app

MODULES = ("hf_specprefill", "hf_specprefill.drafters", "hf_specprefill.compression", "hf_specprefill.training")


def parameters(function):
    """The parameters as Python writes them, without annotations, such as ["a", "b=1", "*", "c=None", "**options"]."""
    written = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind is parameter.KEYWORD_ONLY and not any(text.startswith("*") for text in written):
            written.append("*")
        written.append(str(parameter.replace(annotation=parameter.empty)))
    return written


def _members(cls):
    """The public members that this package defines. Those that are not methods have no parameters."""
    members = {field.name: None for field in dataclasses.fields(cls)} if dataclasses.is_dataclass(cls) else {}
    for base in cls.__mro__:
        if base.__module__.startswith("hf_specprefill"):
            for name in vars(base):
                member = getattr(cls, name, None)
                members[name] = parameters(member) if inspect.isfunction(member) or inspect.ismethod(member) else None
    inherited = {name for base in cls.__mro__ if base.__module__.startswith("transformers") for name in dir(base)}
    names = sorted(members.keys() - (inherited - {"model_type"}))
    return {name: members[name] for name in names if not name.startswith("_")}


def python_names():
    names = {}
    for module in map(import_module, MODULES):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            names[path] = None
            if f"hf_specprefill.{name}" in names and module.__name__ != "hf_specprefill":
                continue
            if inspect.isfunction(value):
                names[path] = parameters(value)
            elif inspect.isclass(value) and value.__module__.startswith("hf_specprefill"):
                # transformers writes the constructor of a config, and its releases differ.
                names[path] = None if hasattr(value, "model_type") else parameters(value)
                names |= {f"{path}.{member}": signature for member, signature in _members(value).items()}
    return names


def command_flags():
    """By "command --flag", or "command POSITION" for an argument: how it is given, and its default."""
    flags = {}
    for name, command in typer.main.get_command(app).commands.items():
        arguments = [parameter for parameter in command.params if parameter.param_type_name == "argument"]
        for parameter in command.params:
            is_argument = parameter in arguments
            for flag in [arguments.index(parameter)] if is_argument else [*parameter.opts, *parameter.secondary_opts]:
                flags[f"{name} {flag}"] = {
                    "required": parameter.required,
                    "values": 0 if getattr(parameter, "is_flag", False) else parameter.nargs,
                    "repeatable": parameter.multiple,
                    "default": None if parameter.default is None else str(parameter.default),
                }
    return flags
