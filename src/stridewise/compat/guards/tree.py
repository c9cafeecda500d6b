"""Walks the tree of a graph's guards, and lists all that they look at.

A guard passes for as long as the objects on the way to it, and the one that it tests, are as they were. So what it
compares them with need not be known, but its kind must be: any other kind is `Unwatchable`.
"""

import ast
import functools
import gc
from collections.abc import Collection, Iterator, Mapping
from types import MethodType
from typing import Any

import torch
from torch._C._dynamo.guards import DictGuardManager

from stridewise.compat.guards.objects import CONSTANTS, TENSORS, Unwatchable, Watchlist, is_constant

GIVEN_TENSOR, GIVEN_CONSTANT = object(), object()  # stand for values that come with each call

_MODES = {"GLOBAL_STATE", "TORCH_FUNCTION_MODE_STACK", "DEFAULT_DEVICE", "DUAL_LEVEL_MATCH", "LAMBDA_GUARD"}
_SINGLETONS = {"NONE_MATCH", "NOT_NONE", "TRUE_MATCH", "FALSE_MATCH", "FLOAT_IS_NAN", "COMPLEX_IS_NAN"}
# Marks on sizes only ask for another graph with the same results.
_BY_IDENTITY = _SINGLETONS | {"ID_MATCH", "OBJECT_ALIASING", "NO_TENSOR_ALIASING", "DIMENSION_DYNAMIC_MARKING_GUARD"}
_OF_DICTS = {"DICT_LENGTH", "DICT_CONTAINS", "DICT_VERSION"}
_RUN_AGAIN = {"EQUALS_MATCH", "LENGTH_CHECK", "NO_HASATTR", "SET_CONTAINS", "MAPPING_KEYS_MATCH"}
# What the caller's description of its arguments decides.
_OF_ARGUMENTS = _SINGLETONS | {"TYPE_MATCH", "EQUALS_MATCH", "LENGTH_CHECK", "DICT_LENGTH", "DICT_CONTAINS"}
_OF_TENSOR_ARGUMENTS = {"TYPE_MATCH", "NOT_NONE", "TENSOR_MATCH", "DIMENSION_DYNAMIC_MARKING_GUARD"}
_OF_TENSOR_ARGUMENTS |= {"OBJECT_ALIASING", "NO_TENSOR_ALIASING"}

_ITEMS = {"TupleGetItemGuardAccessor", "ListGetItemGuardAccessor", "GetItemGuardAccessor"}
_OF_FUNCTIONS = {
    "CodeGuardAccessor": "__code__",
    "ClosureGuardAccessor": "__closure__",
    "FuncDefaultsGuardAccessor": "__defaults__",
    "FuncKwDefaultsGuardAccessor": "__kwdefaults__",
}


@functools.lru_cache(maxsize=4096)
def _key(accessor: str) -> Any:
    """An accessor shows its key only in its text."""
    try:
        return ast.literal_eval(accessor.partition("(")[2].removesuffix(")").removeprefix("key=").split(", frame")[0])
    except (ValueError, SyntaxError):
        raise Unwatchable("a key that is no literal") from None


def _children(manager: Any) -> Iterator[tuple[str, Any, Any]]:
    for accessor, child in zip(manager.get_accessors(), manager.get_child_managers(), strict=True):
        yield type(accessor).__name__, accessor, child


def _in_order(manager: Any, items: dict[Any, Any]) -> Iterator[tuple[Any, Any]]:
    """The keys and values of a dictionary whose order is guarded, each with its manager."""
    pairs = list(dict.items(items))
    for index, managers in manager.get_key_value_managers().items():
        yield from ((child, item) for child, item in zip(managers, pairs[index], strict=True) if child is not None)


class Walk:
    """Fills `watched`. `sources` gives the value of each guarded source, by Dynamo's name for it.

    `given` are the local variables that hold the call's arguments. Their guards may test only the types, layouts and
    aliasing of tensors, the values of constants, and the lengths and keys of containers.
    """

    def __init__(
        self, root: Any, watched: Watchlist, local: Mapping[str, Any], given: Collection[str], scope: dict[str, Any]
    ) -> None:
        self._watched = watched
        self.sources: dict[str, Any] = {}
        self.layout_guards: dict[str, Any] = {}  # of the call's tensors, by source
        for guard in root.get_leaf_guards():
            if type(guard).__name__ not in _MODES:
                raise Unwatchable(type(guard).__name__)
            watched.test(guard, None)
        for kind, accessor, child in _children(root):
            if kind == "FrameLocalsGuardAccessor":
                name = _key(accessor.repr())
                (self._argument if name in given else self._object)(child, local[name])
            elif kind == "GlobalsGuardAccessor":
                self._globals(child, scope)
            else:
                raise Unwatchable(kind)

    def _globals(self, manager: Any, scope: dict[str, Any]) -> None:
        if manager.get_leaf_guards() or isinstance(manager, DictGuardManager):
            return self._object(manager, scope)
        for kind, accessor, child in _children(manager):
            if kind != "DictGetItemGuardAccessor":
                raise Unwatchable(kind)
            self._object(child, self._watched.entry(scope, _key(accessor.repr())))

    def _argument(self, manager: Any, value: Any) -> None:
        is_tensor = type(value) in TENSORS
        if not (is_tensor or type(value) in CONSTANTS or type(value) in (tuple, list, dict)):
            return self._object(manager, value)  # `self`, among the `*args` of a decorator
        self.sources[manager.get_source()] = GIVEN_TENSOR if is_tensor else GIVEN_CONSTANT
        for guard in manager.get_leaf_guards():
            if type(guard).__name__ not in (_OF_TENSOR_ARGUMENTS if is_tensor else _OF_ARGUMENTS):
                raise Unwatchable(type(guard).__name__)
            if type(guard).__name__ == "TENSOR_MATCH":
                self.layout_guards[manager.get_source()] = guard
        for child, item in _in_order(manager, value) if isinstance(manager, DictGuardManager) else ():
            self._argument(child, item)
        for kind, accessor, child in _children(manager):
            if is_tensor or not (kind in _ITEMS or kind == "DictGetItemGuardAccessor"):
                raise Unwatchable(kind)
            self._argument(child, value[_key(accessor.repr())])

    def _object(self, manager: Any, value: Any) -> None:
        self.sources.setdefault(manager.get_source(), value)  # a function lends its name to its defaults
        for guard in manager.get_leaf_guards():
            self._leaf(type(guard).__name__, guard, value)
        if isinstance(manager, DictGuardManager):
            self._watched.type_of(value)
            self._watched.dictionary(value)
            for child, item in _in_order(manager, value):
                self._object(child, item)
        for kind, accessor, child in _children(manager):
            self._object(child, self._follow(kind, accessor, value))

    def _leaf(self, kind: str, guard: Any, value: Any) -> None:
        watched = self._watched
        if kind == "TYPE_MATCH":
            watched.type_of(value)
        elif kind == "TENSOR_MATCH" or (kind in _BY_IDENTITY and isinstance(value, torch.Tensor)):
            watched.tensor(value)
        elif kind in _OF_DICTS:
            watched.dictionary(value)
        elif kind == "LENGTH_CHECK" and type(value) in (tuple, list):
            watched.sequence(value)
        elif kind in _RUN_AGAIN:
            if not is_constant(value):
                watched.test(guard, value)
        elif kind not in _BY_IDENTITY:
            raise Unwatchable(kind)

    def _follow(self, kind: str, accessor: Any, value: Any) -> Any:
        watched = self._watched
        if kind == "DictGetItemGuardAccessor":
            watched.dictionary(value)
            return dict.__getitem__(value, _key(accessor.repr()))
        if kind == "GetGenericDictGuardAccessor":
            return watched.dict_of(value)
        if kind == "GetAttrGuardAccessor":
            return watched.attribute(value, accessor.get_attr_name())
        if kind in _ITEMS and (kind != "GetItemGuardAccessor" or type(value) in (tuple, list)):
            return watched.sequence(value)[_key(accessor.repr())]
        if kind in _OF_FUNCTIONS:
            return watched.attribute(value.__func__ if type(value) is MethodType else value, _OF_FUNCTIONS[kind])
        if kind == "TypeGuardAccessor":
            return watched.type_of(value)
        if kind == "TypeMROGuardAccessor":
            return watched.attribute(value, "__mro__")
        if kind == "TypeDictGuardAccessor":
            return gc.get_referents(type.__dict__["__dict__"].__get__(value))[0]  # what the read-only view shows
        raise Unwatchable(kind)
