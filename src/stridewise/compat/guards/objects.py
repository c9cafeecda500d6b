"""What to compare to tell that Python objects are as they were.

Most of it is words of memory, which a kernel compares in nanoseconds. The rest is asked again at each call.
"""

import ctypes
import operator
import sys
from collections.abc import Callable, Hashable, Sequence
from types import CellType, MethodType, ModuleType
from typing import Any

import torch
from torch._C._dynamo.guards import dict_version

from stridewise.compat.tensor_memory import gradient_words, state_words

ABSENT = object()
CONSTANTS = frozenset(
    {type(None), type(...), bool, int, float, complex, str, bytes, torch.Size}
    | {torch.dtype, torch.device, torch.layout, torch.memory_format}
)
TENSORS = (torch.Tensor, torch.nn.Parameter)

# Up to 3.11 a dictionary holds a version. Later ones tell a watcher, which torch has; 3.13.0 forgets to for attributes.
_HAS_VERSION_WORD = sys.version_info < (3, 12)
IS_KNOWN = (
    sys.implementation.name == "cpython"
    and object.__basicsize__ == 16  # not the free-threaded build
    and sys.version_info[:3] != (3, 13, 0)
)
_WORD = 8
# Bytes into any object, a cell, a container, a dictionary and a list.
_TYPE, _CONTENTS, _LENGTH, _VERSION, _ITEMS = 8, 16, 16, 24, 24
_HEAP_TYPE = 1 << 9


class Unwatchable(Exception):
    """A change to this could go unseen."""


def is_constant(value: Any) -> bool:
    return type(value) in CONSTANTS or (type(value) is tuple and all(map(is_constant, value)))


def _word(address: int) -> int:
    return ctypes.c_int64.from_address(address).value


def _c_api(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, ctypes.py_object, *arguments)((name, ctypes.pythonapi))


class Watchlist:
    """Objects as they are now, which it keeps alive. They are unchanged if `words` are, in order, and `holds()`."""

    def __init__(self) -> None:
        self.words: dict[int, int] = {}  # by address
        self.tensors: dict[int, torch.Tensor] = {}
        self._held: dict[int, Any] = {}
        self._dicts: dict[int, Any] = {}
        self._asked: set[Hashable] = set()
        # Each of these is columns, which `map` runs down without the interpreter.
        self._versions: list[int] = []
        self._entries: tuple[list[Any], ...] = ([], [], [])
        self._attributes: tuple[list[Any], ...] = ([], [], [], [])
        self._tests: tuple[list[Any], ...] = ([], [])
        self._dict_of = _c_api("PyObject_GenericGetDict", ctypes.py_object, ctypes.c_void_p)
        self._dict_slot = _c_api("_PyObject_GetDictPtr", ctypes.c_void_p)

    def _watch(self, owner: Any, *addresses: int) -> None:
        """Words are read before what they lead to, so that another thread's change in between shows."""
        self._held[id(owner)] = owner
        for address in addresses:
            self.words.setdefault(address, _word(address))

    def _pointer(self, address: int, target: Any) -> None:
        self._watch(target)
        if self.words.setdefault(address, id(target)) != id(target):
            raise Unwatchable("an object that is being changed")

    def _is_new(self, *question: Hashable) -> bool:
        is_new = question not in self._asked
        self._asked.add(question)
        return is_new

    def type_of(self, item: Any) -> type:
        if type(item).__flags__ & _HEAP_TYPE or isinstance(item, ModuleType):  # others cannot change their class
            self._watch(item)
            self._pointer(id(item) + _TYPE, type(item))
        return type(item)

    def dict_of(self, item: Any) -> dict[str, Any]:
        """The instance's `__dict__`, but not what is in it."""
        attributes, slot = self._dict_of(item, None), self._dict_slot(item)
        if not slot or _word(slot) != id(attributes):
            raise Unwatchable("the attributes of an object")
        self._watch(item)
        self._pointer(slot, attributes)
        return attributes

    def dictionary(self, items: Any) -> None:
        """All its keys and values."""
        if not isinstance(items, dict):
            raise Unwatchable("a mapping that is no dictionary")
        if _HAS_VERSION_WORD:
            self._watch(items, id(items) + _VERSION)
            return
        self._watch(items, id(items) + _LENGTH)
        if dict.__len__(items) and id(items) not in self._dicts:
            self._dicts[id(items)] = items
            self._versions.append(dict_version(items))

    def sequence(self, items: Any) -> Sequence[Any]:
        """Its length and all its items, which are returned."""
        if isinstance(items, tuple):
            return tuple(tuple.__iter__(items))
        if not isinstance(items, list):
            raise Unwatchable("a sequence that is no list or tuple")
        self._watch(items, id(items) + _LENGTH, id(items) + _ITEMS)
        copy = list.copy(items)[: self.words[id(items) + _LENGTH]]
        for index, item in enumerate(copy):
            self._pointer(self.words[id(items) + _ITEMS] + _WORD * index, item)
        return copy

    def cell(self, cell: CellType) -> Any:
        """What is in it, or `ABSENT`."""
        self._watch(cell, id(cell) + _CONTENTS)
        if not self.words[id(cell) + _CONTENTS]:
            return ABSENT
        self._pointer(id(cell) + _CONTENTS, contents := cell.cell_contents)
        return contents

    def tensor(self, tensor: torch.Tensor) -> None:
        """All but its values."""
        if id(tensor) not in self.tensors:
            plain = self.type_of(tensor) in TENSORS and tensor.layout is torch.strided and not tensor.is_nested
            if not plain or (words := state_words(tensor)) is None or (more := gradient_words(tensor)) is None:
                raise Unwatchable("a tensor of another kind")
            for address, word in (words | more).items():
                self.words.setdefault(address, word)
            self.tensors[id(tensor)] = tensor
            if tensor._base is not None:
                self.tensor(tensor._base)

    def entry(self, items: dict[Any, Any], key: Hashable) -> Any:
        """One value of a dictionary whose others come and go, such as a script's globals."""
        value = dict.get(items, key)
        if value is None:
            self.test(lambda _: dict.get(items, key, ABSENT) is None, None)
        elif self._is_new("entry", id(items), key, id(value)):
            _append(self._entries, items, key, value)
        return value

    def attribute(self, owner: Any, name: str) -> Any:
        """It is looked up at each call, so it may come from a class, a property or `__getattr__`."""
        value = self.cell(owner) if (type(owner), name) == (CellType, "cell_contents") else ABSENT
        if value is not ABSENT:
            return value
        value = getattr(owner, name, ABSENT)
        if value is ABSENT:
            raise Unwatchable("a missing attribute")
        if getattr(owner, name) is value:
            if self._is_new("attribute", id(owner), name, id(value)):
                _append(self._attributes, owner, name, ABSENT, value)
        elif type(value) is MethodType:  # made anew each time
            self.test(lambda _: value == getattr(owner, name, ABSENT), None)
        elif is_constant(value):
            spelled = type(value), repr(value)
            self.test(lambda _: (type(now := getattr(owner, name, ABSENT)), repr(now)) == spelled, None)
        else:
            raise Unwatchable(f"the attribute {name!r}, which is made anew each time")
        return value

    def test(self, passes: Callable[[Any], bool], item: Any) -> None:
        _append(self._tests, passes, item)

    def entries_hold(self) -> bool:
        """The part of `holds` that runs nobody's code."""
        dicts, keys, values = self._entries
        return all(map(operator.is_, map(dict.get, dicts, keys), values)) and (
            list(map(dict_version, self._dicts.values())) == self._versions
        )

    def holds(self) -> bool:
        owners, names, defaults, values = self._attributes
        return (
            self.entries_hold()
            and all(map(operator.is_, map(getattr, owners, names, defaults), values))
            and all(map(operator.call, *self._tests))
        )


def _append(columns: tuple[list[Any], ...], *row: Any) -> None:
    for column, item in zip(columns, row, strict=True):
        column.append(item)
