"""Warns, once, of what `torch.compile` leaves to eager without a word, and so never shows to the backend."""

import warnings
import weakref
from collections.abc import Callable
from types import CodeType
from typing import Any

import torch

from stridewise.compat import hooks
from stridewise.compat.shadow import tree_leaves
from stridewise.compat.wrappers import standing_for
from stridewise.errors import StridewiseWarning
from stridewise.pytorch.reporting import recording

_SCRIPTED = "is TorchScript, which torch.compile cannot enter, so it is not compiled; compile the original code"
_QUANTISED = "was quantised in eager or FX mode, so it runs on torch's own kernels; use torchao's convert_pt2e"
_mentioned: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()
_events = 0


def note_run() -> None:
    """A compiled graph runs, or the user has been told why not."""
    global _events
    _events += 1


def runs() -> int:
    """A count that `note_run` raises."""
    return _events


def warn(message: str) -> None:
    note_run()
    if recording.current() is None:  # `explain` lists such work itself, and `fallback=False` raises on it
        warnings.warn(message, StridewiseWarning, stacklevel=2)


def _obstacle(item: Any) -> str | None:
    if isinstance(item, torch.jit.ScriptModule):
        return _SCRIPTED
    return _QUANTISED if type(item).__module__.startswith("torch.ao.nn.quantized") else None


def _name(item: Any) -> str:
    return getattr(item, "original_name", None) or getattr(item, "__name__", None) or type(item).__name__


def _point_out(model: torch.nn.Module) -> None:
    """Name the first part of a model that is out of reach. That stands for all of them."""
    if parts := [part for part in model.modules() if _obstacle(part)]:
        note_run()
        if parts[0] not in _mentioned and recording.current() is None:
            _mentioned.update(parts)
            warn(f"{_name(parts[0])} {_obstacle(parts[0])}")


def _watched_call(model: Any, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    before = _events
    if isinstance(model, torch.nn.Module):
        _point_out(model)
    result = call(*args, **kwargs)
    # What only hands back its arguments has nothing to compile.
    if _events == before and not set(map(id, tree_leaves(result))) <= set(map(id, tree_leaves((args, kwargs)))):
        warn(f"{_name(model)} ran in eager, and nothing was compiled; TORCH_LOGS=graph_breaks tells why")
    return result


def watched(model: Any, call: Callable[..., Any]) -> Callable[..., Any]:
    """`call`, with a warning if its first run reaches no compiled graph."""
    is_new = True

    def run(*args: Any, **kwargs: Any) -> Any:
        nonlocal is_new
        if torch.compiler.is_compiling() or not is_new:
            return call(*args, **kwargs)
        is_new = False
        return _watched_call(model, call, args, kwargs)

    return standing_for(call, run)


def _watch_module(compiled: torch.nn.Module, model: torch.nn.Module) -> None:
    """The watcher takes itself away. It holds `compiled` weakly, which can then be freed without a collection."""
    forward, owner = compiled.forward, weakref.ref(compiled)
    once = watched(model, forward)

    def first(*args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and (module := owner()) is not None and module.forward is first:
            module.forward = forward
        return once(*args, **kwargs)

    compiled.forward = standing_for(forward, first)


def _limit_reached(code: CodeType, setting: str, limit: int) -> None:
    warn(
        f"{code.co_name} ({code.co_filename}:{code.co_firstlineno}) has reached torch._dynamo.config.{setting} "
        f"({limit}), so a call that would need another graph is not compiled; TORCH_LOGS=recompiles tells what varies"
    )


def break_silence() -> None:
    hooks.on_compiled_module(_watch_module)
    hooks.on_traced_module(lambda module: _point_out(module) if _obstacle(module) else None)
    hooks.on_recompile_limit(_limit_reached)
