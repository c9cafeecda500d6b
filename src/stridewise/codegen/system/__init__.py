"""All that generated code asks of the operating system. Each system's file is a *layer* that serves these imports.

Kernels and routines are the same everywhere: ELF, in Linux's calling convention, with stack probes and no red zone.
Kernels may call `loader.C_FUNCTIONS`, and routines also `aligned_alloc`, `calloc`, `free`, `close`, `getpid` and
`time`. Those mean what they do in POSIX. The rest is ours:

    allocate_pages(size)                     returns zeroed memory, or 0
    release_pages(address, size)
    sleep_on(address, value)                 sleeps if the 32 bits there hold the value; it may wake for no reason
    wake_sleepers(address, count)
    start_thread(function, argument, number, handle)
                                             returns 0, or an error. `number` counts a pool's workers from 0
    join_thread(handle)
    count_cores()                            returns how many threads the process should use
    open_to_read(path)                       returns a descriptor for `pread` and `close`, or a negative number
"""

import functools

from stridewise.codegen.compiler import object_code
from stridewise.codegen.module import Module
from stridewise.codegen.system import linux, windows
from stridewise.codegen.target import baseline


@functools.cache
def layer(architecture: str, system: str) -> Module:
    """Each of its symbols is the name of an import that it serves, or of a routine of its own."""
    module = Module(architecture, prefix=f"{system}_")
    for source in {"linux": linux, "windows": windows}[system].sources(baseline(architecture)):
        module.add_object(object_code(source))
    return module
