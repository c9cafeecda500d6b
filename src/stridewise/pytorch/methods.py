"""Has a compiled module's other methods, such as `generate`, reach the compiled graph.

torch hands out the original module's methods, in which `self(x)` runs in eager. Ours are bound to a *twin*: an object
that shares the module's attributes and passes for it, but whose calls are compiled. The module itself is not changed.
"""

import functools
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch

from stridewise.compat import hooks
from stridewise.compat.capture import compile_options, uncompiled
from stridewise.compat.shadow import tree_leaves
from stridewise.errors import NoPlanError
from stridewise.pytorch.reporting import silence

_seen: weakref.WeakKeyDictionary[torch.nn.Module, set[str]] = weakref.WeakKeyDictionary()


class _Twin:
    __slots__ = ()
    _stridewise_compiled: Any

    def __init_subclass__(cls) -> None:
        """The model's own hook must not hear of us: it may keep a registry."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return cls.__bases__[1](*args, **kwargs)  # for `type(self)(...)`

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._stridewise_compiled(*args, **kwargs)

    def __getattribute__(self, name: str) -> Any:
        if name not in ("forward", "__class__", "__reduce_ex__"):
            return super().__getattribute__(name)
        compiled = self._stridewise_compiled
        found = getattr(uncompiled(compiled), name)
        return hooks.compiled_like(compiled, found) if name == "forward" else found


@functools.lru_cache(maxsize=64)
def _twin_class(base: type) -> type:
    body = {"__slots__": ("_stridewise_compiled",), "__module__": base.__module__, "__qualname__": base.__qualname__}
    return types.new_class(base.__name__, (_Twin, base), exec_body=lambda namespace: namespace.update(body))


def _tensors(tree: Any) -> set[int]:
    return {id(x) for x in tree_leaves(tree) if isinstance(x, torch.Tensor)}


def _check_first_call(compiled: torch.nn.Module, name: str, given: Any, result: Any, runs: int) -> None:
    """A method that makes new tensors of its inputs has done work, and some of it should have been compiled."""
    seen = _seen.setdefault(compiled, set())
    if name in seen:
        return
    if silence.runs() == runs and (inputs := _tensors(given)) and _tensors(result) - inputs:
        message = f"{name} ran in eager, since it does not call the module itself; use sw.compile(model.{name})"
        if not (compile_options(compiled).get("options") or {}).get("fallback", True):
            raise NoPlanError(f"the policy has fallback=False, but {message}")
        silence.warn(message)
    seen.add(name)


def _rebound(compiled: torch.nn.Module, name: str, function: Callable[..., Any]) -> Callable[..., Any] | None:
    model = uncompiled(compiled)
    if isinstance(model, torch.jit.ScriptModule) or str(getattr(function, "__module__", "")).startswith("torch."):
        return None

    @functools.wraps(function)
    def method(_: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return function(model, *args, **kwargs)
        twin: Any = object.__new__(_twin_class(type(model)))  # type: ignore[arg-type]
        object.__setattr__(twin, "__dict__", vars(model))
        object.__setattr__(twin, "_stridewise_compiled", compiled)
        runs = silence.runs()
        result = function(twin, *args, **kwargs)
        _check_first_call(compiled, name, (args, kwargs), result, runs)
        return model if result is twin else result

    return types.MethodType(method, model)


@functools.cache
def compile_methods() -> None:
    hooks.on_method(_rebound)
