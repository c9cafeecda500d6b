"""The `stridewise` command.

Every command's module is imported to build `--help`, so each imports torch only inside its functions.
"""

import importlib
import io
import sys
from collections.abc import Sequence
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from stridewise import __version__
from stridewise.errors import Error

# name: "module:attribute", where the attribute is a function, or a `typer.Typer` for a group of subcommands.
COMMANDS = {
    "bench": "stridewise.cli.bench:bench",
    "conform": "stridewise.cli.conform:conform",
    "cache": "stridewise.cli.cache:app",
    "explain": "stridewise.cli.explain:explain",
    "export": "stridewise.cli.export:export",
    "info": "stridewise.cli.info:info",
    "tune": "stridewise.cli.tune:tune",
}


def _with_bare_flags(parameters: list[Any]) -> list[Any]:
    """Typer shows `<bool>` beside a flag, as though it took a value."""
    for parameter in parameters:
        if getattr(parameter, "is_flag", False):
            parameter.metavar = ""
    return parameters


class _Command(TyperCommand):
    def get_params(self, ctx: Any) -> list[Any]:
        return _with_bare_flags(super().get_params(ctx))


class _Group(TyperGroup):
    def get_params(self, ctx: Any) -> list[Any]:
        return _with_bare_flags(super().get_params(ctx))


def _print_version(asked: bool) -> None:
    if asked:
        print(f"stridewise {__version__}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    """Fused, tuned execution plans for neural nets, with eager PyTorch's values and strides."""


def build_app() -> typer.Typer:
    app = typer.Typer(
        cls=_Group, callback=_root, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False
    )
    for name, location in COMMANDS.items():
        module, attribute = location.split(":")
        command = getattr(importlib.import_module(module), attribute)
        if isinstance(command, typer.Typer):
            for subcommand in command.registered_commands:
                subcommand.cls = _Command
            app.add_typer(command, name=name, cls=_Group)
        else:
            app.command(name, cls=_Command)(command)
    return app


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command line and exit. An error of ours is one line on stderr and status 1."""
    if isinstance(sys.stdout, io.TextIOWrapper) and not sys.stdout.encoding.lower().startswith("utf"):
        sys.stdout.reconfigure(errors="backslashreplace")  # a pipe on Windows has a code page, which lacks most letters
    try:
        build_app()(arguments, prog_name="stridewise")
    except Error as error:
        print("error:", *str(error).split(), file=sys.stderr)
        sys.exit(1)
