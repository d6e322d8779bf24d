"""The commands, flags and names that the manual of a release has shown are still there.

released/documented.json lists those of commit 86fc95a. In its parameters, the ones before a * may be given by position.
test_docs.py runs the manual's code, and so covers the arguments of `generate` and the modules for other libraries.
"""

import inspect
import json
from operator import attrgetter

import typer
from released_files import RELEASED

import hf_specprefill as sp
from hf_specprefill.cli import bench_modes
from hf_specprefill.cli.main import app
from hf_specprefill.compression.options import Options


def flags(command):
    return {flag for parameter in command.params for flag in (*parameter.opts, *parameter.secondary_opts)}


def members(kind):
    return {*dir(kind), *getattr(kind, "__dataclass_fields__", ())}


def takes(function, documented):
    parameters = {name: one for name, one in inspect.signature(function).parameters.items() if name != "self"}
    positional, _, keywords = (part.split() for part in documented.partition("*"))
    by_position = [name for name, one in parameters.items() if one.kind is one.POSITIONAL_OR_KEYWORD]
    required = {name for name, one in parameters.items() if one.default is one.empty and "VAR" not in one.kind.name}
    return by_position[: len(positional)] == positional and required <= {*positional, *keywords} <= parameters.keys()


def test_all_that_was_documented_is_still_there():
    documented = json.loads((RELEASED / "documented.json").read_text())
    commands = dict(typer.main.get_group(app).commands)
    commands |= {f"bench {name}": mode for name, mode in typer.main.get_group(bench_modes.app).commands.items()}
    gone = {name: set(own.split()) - flags(commands[name]) for name, own in documented["flags"].items()}
    gone |= {name: set(own.split()) - members(getattr(sp, name)) for name, own in documented["members"].items()}
    gone["the compressor's options"] = set(documented["compressor_options"].split()) - members(Options)
    assert not {name: own for name, own in gone.items() if own}
    assert not [name for name, own in documented["parameters"].items() if not takes(attrgetter(name)(sp), own)]
