"""Generated functions that are not kernels: they take and return 64-bit words, and call libc and each other."""

from __future__ import annotations

import hashlib
import inspect
from collections.abc import Callable
from typing import Any

from stridewise.codegen.compiler import Source
from stridewise.codegen.kernel import Index, Kernel, Pointer
from stridewise.codegen.target import Target
from stridewise.codegen.values import ADDRESS, BOOL, I32, I64, Value

STACK_BYTES = 8 << 20  # of a worker. Kernels keep tiles there, and musl gives 128 KiB. Only touched pages cost memory


class Words:
    """The int64s at an address. `words[n]` is a plain load or store; the methods are sequentially consistent."""

    def __init__(self, address: Value) -> None:
        self.k, self.address = address.k, address

    def at(self, index: Index) -> Pointer:
        return Pointer(self.address.convert("inttoptr", ADDRESS), I64) + index

    def __add__(self, count: Index) -> Words:
        return Words(self.address + count * I64.size)

    def __getitem__(self, index: Index) -> Value:
        return self.at(index).load()

    def __setitem__(self, index: Index, value: Index) -> None:
        self.at(index).store(value)

    def peek(self, index: Index) -> Value:
        return self.k.emit(f"load atomic i64, {self.at(index).address} seq_cst, align 8", I64)

    def add(self, index: Index, amount: Index) -> Value:
        """Returns what the word held, as `swap` does."""
        return self.k.emit(f"atomicrmw add {self.at(index).address}, {self.k.unify(amount)[0]} seq_cst", I64)

    def swap(self, index: Index, value: Index) -> Value:
        return self.k.emit(f"atomicrmw xchg {self.at(index).address}, {self.k.unify(value)[0]} seq_cst", I64)

    def replace(self, index: Index, old: Index, new: Index) -> Value:
        """Store `new` if the word holds `old`, and say whether it did."""
        expected, stored = self.k.unify(old, new)
        pair = self.k.emit(f"cmpxchg {self.at(index).address}, {expected}, {stored} seq_cst seq_cst", I64)
        return self.k.emit(f"extractvalue {{i64, i1}} {pair.ref}, 1", BOOL)


class Routine(Kernel):
    """Collects one function, whose body is a Python function of the routine and of each parameter."""

    def __init__(self, target: Target, body: Callable[..., None]) -> None:
        super().__init__(target, ())
        _, *names = inspect.signature(body).parameters
        self._parameters = [Value(self, f"%{name}", I64) for name in names]
        body(self, *self._parameters)

    def module(self, symbol: str) -> str:
        _, rest = super().module(symbol).split("\n", 1)
        header = f"define i64 @{symbol}({', '.join(map(str, self._parameters))}) #0 {{"
        return f"{header}\n{rest}".replace("\nret void\n", "\nret i64 0\n")

    def _words(self, arguments: tuple[Any, ...]) -> list[Value]:
        return [self.unify(a.address if isinstance(a, Words) else a)[0] for a in arguments]

    def give(self, result: Index, when: Value | bool = True) -> None:
        """Return. A routine that reaches its end returns 0."""
        with self.when(when):
            self.statement(f"ret {self.unify(result)[0]}")
            self.statement(f"{self._fresh('after')}:")

    def local(self, count: int) -> Words:
        """Uninitialised words on the stack."""
        return Words(self.stack(I64, count).address.convert("ptrtoint", I64))

    def text(self, string: bytes) -> Words:
        """A C string on the stack."""
        words = self.local(len(string) // I64.size + 1)
        for index in range(len(string) // I64.size + 1):
            words[index] = int.from_bytes(string[index * I64.size :][: I64.size], "little")
        return words

    def c_long(self, name: str, *arguments: Any) -> Value:
        """Call a function of `codegen.system` that returns a long or a pointer, or nothing."""
        return self.call(name, I64, *self._words(arguments))

    def c_int(self, name: str, *arguments: Any) -> Value:
        return self.call(name, I32, *self._words(arguments)).to(I64)

    def address_of(self, symbol: str | Callable[..., None]) -> Value:
        """Of another routine, or of anything else in the same `codegen.module.Module`."""
        name = symbol if isinstance(symbol, str) else symbol_of(symbol)
        self._declarations[name] = f"@{name} = external hidden constant i8"
        return self.emit(f"ptrtoint ptr @{name} to i64", I64)

    def invoke(self, function: Value | str | Callable[..., None], *arguments: Any) -> Value:
        address = function if isinstance(function, Value) else self.address_of(function)
        return self.call(Words(address).at(0), I64, *self._words(arguments))


def symbol_of(body: Callable[..., None]) -> str:
    return f"{body.__module__.rpartition('.')[2]}_{body.__name__.lstrip('_')}"


def source_of(body: Callable[..., None], target: Target) -> Source:
    """The function is named `symbol_of(body)`, for others to call. The source's own symbol names this version of it."""
    return source_named(symbol_of(body), Routine(target, body).module(symbol_of(body)), target)


def source_named(name: str, code: str, target: Target) -> Source:
    machine = target.machine
    text = f'target triple = "{machine.triple}"\n{code}'
    digest = hashlib.sha256(f"{machine.cpu} {sorted(machine.features)}\n{text}".encode()).hexdigest()[:32]
    return Source(f"{name}_{digest}", text, machine)
