"""All that Python asks of the operating system. This package must stay quick to import.

`host` is `linux` or `windows`, which define the same names. What generated code asks is in `codegen.system`.
"""

import os
import sys

from stridewise.errors import UnsupportedError

if sys.platform == "win32":
    from stridewise.system import windows as host
else:  # on a system without a port, this still reads files and counts cores
    from stridewise.system import linux as host

PORTS = {"x86_64": ("linux", "windows"), "aarch64": ("linux",)}


def architecture() -> str | None:
    """This process's, or None where there is no port."""
    name = {"win32": "windows"}.get(sys.platform, sys.platform)
    return host.machine() if name in PORTS.get(host.machine(), ()) and sys.maxsize > 2**32 else None


def require(caller: str) -> str:
    """The architecture, for what has no ATen to fall back on."""
    if found := architecture():
        return found
    raise UnsupportedError(f"{caller}: stridewise does not run here: {no_port()}")


def no_port() -> str:
    name = {"win32": "Windows", "darwin": "macOS", "linux": "Linux"}.get(sys.platform, sys.platform)
    return (
        "there are ports to 64-bit Linux (x86-64 or aarch64) and Windows (x86-64), "
        f"and this is {'' if sys.maxsize > 2**32 else '32-bit '}{name} on {host.machine()}"
    )


def read_at(descriptor: int, size: int, offset: int) -> bytearray:
    """Fewer bytes where the file ends. Threads may share the descriptor."""
    data = bytearray(size)
    del data[host.read_into(descriptor, data, offset) :]
    return data


def read_file(path: str | os.PathLike[str]) -> bytes:
    """Another process may replace or remove it meanwhile."""
    with open(path, "rb", opener=lambda name, _: host.open_to_read(name)) as file:
        return file.read()


def default_threads() -> int:
    """More threads than the quota pays for would be stopped in turn, and each would hold up the others."""
    cpus, quota = host.physical_cores(), host.cpu_quota()
    return cpus if quota is None else max(1, min(cpus, int(quota)))


__all__ = ["PORTS", "architecture", "default_threads", "host", "no_port", "read_at", "read_file", "require"]
