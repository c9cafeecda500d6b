"""More than 64 processors on Windows, with stand-ins for the functions that describe them."""

import ctypes
import struct
import sys

import pytest

from stridewise.codegen.system import layer
from stridewise.system import host
from stridewise.system.block import Block, through

pytestmark = pytest.mark.skipif(sys.platform != "win32", reason="needs Windows")
CPUS = 64, 32  # in each group, two to a core
WHOLE = (1 << CPUS[1]) - 1


@pytest.fixture
def machine(monkeypatch):
    """The caller is in the second group."""
    cores = [(3 << cpu, group) for group, count in enumerate(CPUS) for cpu in range(0, count, 2)]
    records, state = b"".join(struct.pack("<4xI24xQH6x", 48, *core) for core in cores), {"mask": WHOLE, "sent": []}

    def put(address, data):
        return bool(ctypes.memmove(address, data, len(data)))

    def information(_, buffer, size):
        return put(size, struct.pack("<I", len(records))) and bool(buffer) and put(buffer, records)

    def masks(_, own, whole):
        return put(own, struct.pack("<Q", state["mask"])) and put(whole, struct.pack("<Q", WHOLE))

    def send(_, affinity, __):
        state["sent"].append(struct.unpack("<QH", ctypes.string_at(affinity, 10)))
        return 1

    functions = {
        "GetLogicalProcessorInformationEx": information,
        "GetProcessAffinityMask": masks,
        "GetThreadGroupAffinity": lambda _, affinity: put(affinity, struct.pack("<QH6x", WHOLE, 1)),
        "GetActiveProcessorGroupCount": lambda: len(CPUS),
        "GetActiveProcessorCount": lambda group: CPUS[group],
        "SetThreadGroupAffinity": send,
    }
    made = {
        n: ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_int64] * f.__code__.co_argcount)(f) for n, f in functions.items()
    }
    real = host.c_address
    monkeypatch.setattr(
        host, "c_address", lambda n: ctypes.cast(made[n], ctypes.c_void_p).value if n in made else real(n)
    )
    host._c.cache_clear()
    module = layer("x86_64", "windows")
    block = Block(*module.flat(), module.served())
    yield state, block, lambda name, *words: through(block, block.entries[name], [ctypes.c_int64] * len(words))(*words)
    host._c.cache_clear()


@pytest.mark.parametrize(("mask", "cores", "cpus"), [(WHOLE, 48, 96), (0, 48, 96), (0b110111, 3, 5)])
def test_cores_are_counted_in_every_group_unless_a_mask_confines_them(machine, mask, cores, cpus):
    state, _, call = machine
    state["mask"] = mask
    assert (call("count_cores"), host.physical_cores(), host.usable_cpus()) == (cores, cores, cpus)


def test_workers_fill_the_callers_group_first(machine):
    (state, block, call), handle = machine, ctypes.c_int64()
    for number in range(47):
        assert call("start_thread", block.entries["getpid"], 0, number, ctypes.addressof(handle)) == 0
        call("join_thread", handle.value)
    assert state["sent"] == [(WHOLE, 1)] * 15 + [(2**64 - 1, 0)] * 32
