"""Neighbouring launches linked into one native call."""

import itertools
import struct
from array import array
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from stridewise.codegen import compile_kernel, host_target
from stridewise.engines.procedure import ALIGNMENT, Launch, Ref, Status, Table, aligned
from stridewise.errors import UnsupportedError
from stridewise.native import driver
from stridewise.runtime.openmp import run_on_threads

Location = tuple[int, int]  # an index into the call's base addresses, and an offset in bytes


class Linked(NamedTuple):
    launch: Launch
    locate: Callable[[Any], Location]  # where an Operand or a Temp is
    scratch: Location


class Batch:
    """A table for the driver. A call copies it and adds its own base addresses, so calls may overlap."""

    def __init__(self, launches: Sequence[Linked], threads: int) -> None:
        target = host_target()
        if target is None:
            raise UnsupportedError("stridewise generates no code for this platform")
        self._driver = compile_kernel(driver.Driver(), (), target)
        self._alive: list[Any] = []  # the code and data whose addresses are in the table
        self._threads = max(1, min(threads, max(linked.launch.items for linked in launches)))
        words = [0] * (driver.LINE * (len(launches) + 1))
        words[driver.LAUNCHES], words[driver.SHARES] = len(launches), self._threads
        relocations: dict[int, int] = {}
        for index, (launch, locate, scratch) in enumerate(launches, 1):
            function = compile_kernel(launch.kernel, launch.signature, target)
            self._alive.append(function)
            line = index * driver.LINE
            words[line + driver.FUNCTION], words[line + driver.ITEMS] = function.address, launch.items
            relocations[line + driver.SCRATCH], words[line + driver.SCRATCH] = scratch
            words[line + driver.SCRATCH_SIZE], words[line + driver.ARGUMENTS] = aligned(launch.scratch), len(words)
            for value in launch.words:
                if not isinstance(value, Ref):
                    words.append(struct.unpack("q", struct.pack("d", value))[0] if isinstance(value, float) else value)
                elif value.buffer is None:
                    words.append(value.offset)
                elif isinstance(value.buffer, Table):
                    self._alive.append(value.buffer)
                    words.append(value.buffer.array.ctypes.data + value.offset)
                elif isinstance(value.buffer, Status):
                    relocations[len(words)] = -1  # the table's own address comes just before the bases
                    words.append(8 * driver.STATUS)
                else:
                    relocations[len(words)], offset = locate(value.buffer)
                    words.append(offset + value.offset)
        for index in range(len(launches)):  # a cache line for each thread's counter
            words[(index + 1) * driver.LINE + driver.COUNTERS] = len(words) + (index * self._threads + 1) * driver.LINE
        self._relocations = array("q", [len(relocations), *itertools.chain.from_iterable(relocations.items())])
        words[driver.RELOCATIONS] = self._relocations.buffer_info()[0]
        # Not NumPy: after a model has run, each of its calls takes tens of microseconds to fetch its code again.
        self._table = array("q", words + [0] * (driver.LINE * (len(launches) * self._threads + 1) + 1))

    def run(self, bases: "array[int]", seconds: list[float] | None = None) -> bool:
        """Run every launch, add their times to `seconds`, and say whether a kernel set the status word."""
        table, size = self._table + bases, len(self._table)
        table[size - 1] = address = table.buffer_info()[0]
        table[driver.BASES], table[driver.TIMED] = address + size * table.itemsize, seconds is not None
        run_on_threads(self._driver.address, address, self._threads)
        if seconds is not None:
            stamps = table[driver.LINE + driver.FINISHED :: driver.LINE][: table[driver.LAUNCHES]]
            seconds += (np.diff(np.maximum.accumulate([table[driver.STARTED], *stamps])) / 1e9).tolist()
        return bool(table[driver.STATUS])


def address_of(tensor: torch.Tensor) -> Ref:
    """A pointer argument for `run_launches`. The caller has checked the tensor, and keeps it alive."""
    return Ref(None, tensor.data_ptr())


def run_launches(launches: Sequence[Launch]) -> None:
    """Run launches whose pointers are addresses or tables, in one native call on torch's threads."""
    if not launches:
        return
    threads = torch.get_num_threads()
    scratch = np.empty(threads * aligned(max(launch.scratch for launch in launches)) + ALIGNMENT, np.uint8)

    def locate(buffer: Any) -> Location:
        raise UnsupportedError(f"run_launches takes addresses and tables, not {buffer}")

    bases = array("q", [aligned(scratch.ctypes.data)])
    Batch([Linked(launch, locate, (0, 0)) for launch in launches], threads).run(bases)
