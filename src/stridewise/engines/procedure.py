"""What a candidate builds: kernel launches over symbolic buffers, or a Python callable."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from stridewise.codegen.arguments import separate
from stridewise.codegen.compiler import Generator
from stridewise.layout.symbolic import maximum
from stridewise.native.arena import aligned

if TYPE_CHECKING:
    import torch


class Operand(NamedTuple):
    """One of the problem's tensors: the inputs, then the outputs."""

    position: int


@dataclass(frozen=True, eq=False)
class Temp:
    """Uninitialised, 64-byte aligned memory that lasts for the step."""

    size: int


@dataclass(frozen=True, eq=False)
class Table:
    """Read-only data that is known when the step is built."""

    array: np.ndarray


@dataclass(frozen=True)
class Status:
    """An int64 that a kernel sets to report `fault`, a field of `native.image.Faults`."""

    fault: str


class Ref(NamedTuple):
    """A pointer argument: a buffer and an offset in bytes. With no buffer, the offset is an address."""

    buffer: Operand | Temp | Table | Status | None
    offset: int = 0

    def moved(self, size: int) -> Ref:
        return Ref(self.buffer, self.offset + size)


ENTROPY = Ref(Status("entropy"))  # an int64 that differs at each run of a saved model's image


class Launch:
    """`items` independent calls of a kernel, shared among the threads. A launch ends before the next begins.

    `arguments` is the named tuple that the kernel reads, with a `Ref` for each pointer. `scratch` is in bytes for each
    thread. `words` are the ints, floats and refs that arrive at run time, in order, and `signature` is the rest.
    `threads` is the most that the work pays for, or 0 for no limit. Any of the ints and floats may be open.
    """

    __slots__ = ("buffers", "items", "kernel", "scratch", "signature", "threads", "words")

    def __init__(
        self, kernel: Generator, arguments: tuple[Any, ...], items: int, scratch: int = 0, threads: int = 0
    ) -> None:
        self.kernel, self.items, self.scratch, self.threads = kernel, items, scratch, threads
        self.signature, self.words = separate(arguments, Ref)
        self.buffers: tuple[Any, ...] = tuple(word.buffer for word in self.words if type(word) is Ref)

    def on(self, others: Mapping[Any, Temp], applies: Any = 1) -> Launch:
        """The same launch with other temps in place of some, and only where a condition on open sizes holds."""
        launch = copy.copy(self)
        launch.items, launch.scratch = self.items * applies, self.scratch * applies
        launch.words = tuple(Ref(others.get(w.buffer, w.buffer), w.offset) if type(w) is Ref else w for w in self.words)
        launch.buffers = tuple(others.get(buffer, buffer) for buffer in self.buffers)
        return launch


def temps_of(launches: Sequence[Launch]) -> Iterator[Temp]:
    return iter(dict.fromkeys(buffer for launch in launches for buffer in launch.buffers if isinstance(buffer, Temp)))


@dataclass(frozen=True, eq=False)
class Native:
    """Generated code. `prepare` reads only constant inputs, and runs only when they change; its temps are kept."""

    run: tuple[Launch, ...]
    threads: int
    prepare: tuple[Launch, ...] = ()

    @cached_property
    def kept(self) -> tuple[Temp, ...]:
        return tuple(temps_of(self.prepare))

    @cached_property
    def temps(self) -> tuple[Temp, ...]:
        return tuple(temp for temp in temps_of(self.run) if temp not in self.kept)

    @cached_property
    def scratch(self) -> int:
        """Bytes for each thread."""
        return aligned(maximum(0, 0, *(launch.scratch for launch in self.run)))

    @cached_property
    def workspace_size(self) -> int:
        return sum(aligned(temp.size) for temp in self.temps) + self.threads * self.scratch


@dataclass(frozen=True, eq=False)
class Host:
    """`run(inputs, outputs, workspace)` fills the outputs. The workspace is a uint8 tensor on their device."""

    run: Callable[[Sequence[torch.Tensor], Sequence[torch.Tensor], torch.Tensor], None]
    workspace_size: int = 0
    direct: Callable[[list[int]], None] | None = None  # used in place of `run`: the same, on bare addresses in one list


@dataclass(frozen=True, eq=False)
class Call:
    """`run(*inputs)` returns the outputs in any layout. They are copied into place where need be."""

    run: Callable[..., Sequence[torch.Tensor]]
    workspace_size: int = 0


Procedure = Native | Host | Call
