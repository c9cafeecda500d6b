"""A saved model's machine code in executable memory, and the threads that all models of a process share."""

import os
import weakref
from array import array
from typing import Any

from stridewise import errors, system
from stridewise.saved.format import SavedFile
from stridewise.system import default_threads, host
from stridewise.system.block import Block


class _Pool:
    """It runs on the code of the model that came first, and ends when the last has gone."""

    def __init__(self, block: Block) -> None:
        self.run, self.address = block.entries["run_on_threads"], block.function("open_pool", 1)(default_threads())
        if not self.address:
            raise errors.AllocationError("cannot allocate a pool of threads")
        weakref.finalize(self, _close, block.function("close_pool", 1), [self.address], block).atexit = False


_pools = weakref.WeakValueDictionary[None, _Pool]()


def _close(function: Any, handle: Any, *_needed: object) -> None:
    if handle[0]:
        function(handle[0])


class Code:
    """A file's code for this processor, and the model that it has started. Both go with this object.

    Attributes:
        status: Why the model could not be started, or 0.
    """

    def __init__(self, file: SavedFile, threads: int) -> None:
        block, index, self.target = _for_this_processor(file)
        self.run, self.seed = block.function("run_timed", 6), block.function("seed", 2)
        self.fit, self.call = block.function("fit", 2), block.function("call", 4)
        self.proceed, self.end = block.function("proceed", 4), block.function("end", 2)
        pool = None if file.version == 1 else _pools.get(None) or _pools.setdefault(None, _Pool(block))
        result = array("q", [0, pool.run, pool.address] if pool else [0])
        weakref.finalize(self, _close, block.function("destroy", 1), result, block, pool).atexit = False
        start = block.function("start", 5)
        descriptor = host.handle_for_code(file.descriptor)
        self.status: int = start(descriptor, file.start, index, threads, result.buffer_info()[0])
        self.handle = result[0]


def _for_this_processor(file: SavedFile) -> tuple[Block, int, str]:
    """With the number and the name of the target to use."""
    architectures = file.description["architectures"]
    stored = ", ".join(name for entry in architectures.values() for name in entry["targets"])
    here = system.require("load")
    if here not in architectures:
        raise errors.UnsupportedError(
            f"{file.path} has no target for this processor: it has {stored}, for {' and '.join(architectures)}, "
            f"and this is {here}. Export it again with other targets"
        )
    entry, layer = architectures[here], None
    if own := entry.get("systems", {}).get(host.NAME):
        layer = Block(file.part(f"code.{here}.{host.NAME}"), own["imports"], own["entries"])
    elif host.NAME != "linux":
        raise errors.UnsupportedError(
            f"{file.path} is from a release of stridewise whose files run only on Linux. Export it again"
        )
    block = Block(file.part(f"code.{here}"), entry["imports"], entry["entries"], layer)
    mask = block.function("usable", 0)()
    usable = [name for bit, name in enumerate(entry["targets"]) if mask >> bit & 1]
    if not usable:
        raise errors.UnsupportedError(
            f"{file.path} has no target for this processor, which lacks instructions that each of {stored} needs"
        )
    best = block.function("best", 0)  # version 1 has none
    name = os.environ.get("STRIDEWISE_TARGET") or (entry["targets"][best()] if best else usable[-1])
    if name not in usable:
        raise errors.UnsupportedError(
            f"STRIDEWISE_TARGET is {name!r}, but {file.path} has {stored}, of which this processor runs "
            f"{', '.join(usable)}"
        )
    return block, entry["targets"].index(name), name
