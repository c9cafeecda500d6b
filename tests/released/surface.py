"""The arguments of a public name, and the command's flags, as plain data."""

import functools
import inspect

import typer.main

import stridewise as sw
from stridewise.cli import build_app


def _default(value):
    if value is inspect.Parameter.empty:
        return None
    return repr(value) if isinstance(value, int | float | str | tuple | None) else "..."


def arguments(function):
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):  # not a function, or one of Python's own
        return []
    return [[parameter.name, parameter.kind.name, _default(parameter.default)] for parameter in parameters]


def arguments_of(name):
    """As [name, kind, default]. Raises AttributeError if the name is gone."""
    return arguments(functools.reduce(getattr, name.split(".")[1:], sw))


def flags(command=None, path="stridewise"):
    """The default of each flag."""
    command = command or typer.main.get_command(build_app())
    found = {}
    for parameter in command.params:
        for spelling in (*parameter.opts, *parameter.secondary_opts):
            found[f"{path} {spelling}"] = None if parameter.required else _default(parameter.default)
    for name, inner in getattr(command, "commands", {}).items():
        found |= flags(inner, f"{path} {name}")
    return found
