"""Names the hardware that a measurement holds for."""

import functools
import hashlib
import platform
import re

from stridewise.codegen import Target, host_target
from stridewise.codegen.target import host_machine
from stridewise.planning import names
from stridewise.system import host


@functools.cache
def cpu_name() -> str:
    return host.cpu_name() or platform.processor() or platform.machine()


@functools.cache
def _cpu(target: str) -> str:
    machine = host_machine()
    present = " ".join(sorted(name for name in machine.features if not name.startswith("-")))
    return f"{cpu_name()} ({machine.cpu}, {target}, features {hashlib.sha256(present.encode()).hexdigest()[:8]})"


def describe(device: str, target: Target | None = None) -> str:
    """The CPU's model and features, or the GPU's model and its libraries' versions."""
    if device != "cpu":
        from stridewise.engines.cuda.device import identity

        return identity(device)
    target = target or host_target()
    return _cpu(names.target_name(target) if target else "no kernels")


def former(description: str) -> str:
    """The same hardware in choices that were stored without cudnn-frontend's version, which could only be 1.35."""
    return re.sub(r", cudnn-frontend 1\.35\.[^,]*$", "", description)


def is_here(target: Target | None) -> bool:
    """Whether this process runs what is planned for a target. For any other, nothing is measured or checked."""
    return target is None or target == host_target()


def present(kind: str) -> set[str]:
    """The descriptions of this machine's devices of one kind, "cpu" or "cuda"."""
    if kind == "cpu":
        return {describe("cpu")}
    import torch

    cards = {describe(f"cuda:{index}") for index in range(torch.cuda.device_count())}
    return cards | set(map(former, cards))
