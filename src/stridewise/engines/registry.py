"""The engines in use. A built-in engine is one file that registers itself; others come through an entry point."""

import functools
import importlib
import importlib.metadata
import pkgutil
import sys
import warnings
from typing import Any

from stridewise import torch_version
from stridewise.engines.protocol import API_VERSION, Engine
from stridewise.errors import ArgumentError, StridewiseWarning

_engines: dict[str, Engine] = {}


def register(engine: Any) -> Any:
    """Add an engine, or an instance of an engine class. Works as a class decorator."""
    instance = engine() if isinstance(engine, type) else engine
    for attribute in ("name", "api_version", "devices", "ops", "offer"):
        if not hasattr(instance, attribute):
            raise ArgumentError(f"engine {instance!r} has no attribute {attribute!r}")
    if instance.api_version != API_VERSION:
        raise ArgumentError(f"engine {instance.name} has api_version {instance.api_version}; expected {API_VERSION}")
    if instance.name in _engines:
        raise ArgumentError(f"an engine named {instance.name} is already registered")
    _engines[instance.name] = instance
    return engine


def unregister(name: str) -> None:
    if _engines.pop(name, None) is None:
        raise ArgumentError(f"no engine named {name} is registered")


@functools.cache
def _load_own(family: str) -> None:
    package = importlib.import_module(f"{__package__}.{family}")
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        # A module whose name starts with an underscore needs an optional dependency, and loads when it is used.
        if "._" not in module.name:
            importlib.import_module(module.name)


@functools.cache
def _load_others() -> None:
    for entry in importlib.metadata.entry_points(group="stridewise.engines"):
        try:
            engine = entry.load()
            if getattr(engine, "name", None) not in _engines:
                register(engine)
        except Exception as error:  # another package's fault must not take stridewise down, but it must be seen
            warnings.warn(
                f"engine {entry.name} ({entry.value}) was not loaded: {error!r}", StridewiseWarning, stacklevel=2
            )


def registered() -> tuple[Engine, ...]:
    """Only the CPU's own kernels work on bare memory. The others join once the process has imported our torch."""
    _load_own("cpu")
    if sys.modules.get("torch") and not torch_version.obstacle():
        _load_own("aten")
        _load_own("cuda")
        _load_others()
    return tuple(_engines.values())
