"""The public names with their arguments, and the command's flags, as plain data."""

import importlib
import inspect

import typer.main

import stridewise as sw
from stridewise.cli import build_app

PACKAGES = ["", ".functional", ".layout", ".testing", ".distributed", ".engines", ".engines.aten", ".ir.ops"]
NOT_CONSTRUCTED_BY_USERS = {"stridewise.Plan", "stridewise.engines.Native", "stridewise.engines.Engine"}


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


def _members(cls):
    ours = [base for base in cls.__mro__ if base.__module__.startswith("stridewise")]
    return sorted({name for base in ours for name in vars(base) if not name.startswith("_")})


def names():
    """Each name's arguments, as [name, kind, default]."""
    modules = [importlib.import_module(f"stridewise{package}") for package in PACKAGES]
    public = {f"{module.__name__}.{name}": getattr(module, name) for module in modules for name in module.__all__}
    device = importlib.import_module("stridewise.engines.cuda.device")
    public |= {f"{device.__name__}.{name}": getattr(device, name) for name in ("described", "interpreted")}
    public |= {f"stridewise.errors.{name}": x for name, x in vars(sw.errors).items() if isinstance(x, type)}
    found = {}
    for path, value in public.items():
        found[path] = [] if path in NOT_CONSTRUCTED_BY_USERS else arguments(value)
        if isinstance(value, type) and not path.startswith(("stridewise.ir.", "stridewise.engines.Native")):
            found |= {f"{path}.{name}": arguments(getattr(value, name, None)) for name in _members(value)}
    return found


def flags(command=None, path="stridewise"):
    """The default of each flag and argument."""
    command = command or typer.main.get_command(build_app())
    found = {path: None}
    for parameter in command.params:
        for spelling in (*parameter.opts, *parameter.secondary_opts):
            found[f"{path} {spelling}"] = None if parameter.required else _default(parameter.default)
    for name, inner in getattr(command, "commands", {}).items():
        found |= flags(inner, f"{path} {name}")
    return found
