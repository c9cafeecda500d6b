"""How many CPUs this process may use, and of what kind."""

import contextlib
import os
from pathlib import Path

SIBLINGS = "/sys/devices/system/cpu/cpu%ld/topology/thread_siblings_list"  # the CPUs of one core, from the lowest


def usable_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def cpu_quota(root: Path = Path("/")) -> float | None:
    """How many CPUs' worth of time this process may use: the tightest limit on its cgroup (v1 or v2) or above."""
    mount = root / "sys/fs/cgroup"
    limits = []
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        own = Path(group.lstrip("/"))
        for folder in (own, *own.parents):
            if not controllers:
                limits.append(_read(mount / folder / "cpu.max").split())
            elif "cpu" in controllers.split(","):
                limits.append([_read(mount / "cpu" / folder / f"cpu.cfs_{name}_us") for name in ("quota", "period")])
    # No limit is spelt "max" in v2 and "-1" in v1.
    quotas = [int(limit[0]) / int(limit[1]) for limit in limits if len(limit) == 2 and all(map(str.isdigit, limit))]
    return min(quotas, default=None)


def physical_cores(root: Path = Path("/")) -> int:
    """Among the CPUs that this process may use. Two threads on one core would share its vector units."""
    cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(usable_cpus())
    return len({_read(root / SIBLINGS.lstrip("/").replace("%ld", str(cpu))) or str(cpu) for cpu in cpus})


def default_threads() -> int:
    """More threads than the quota pays for would be stopped in turn, and each would hold up the others."""
    cpus, quota = physical_cores(), cpu_quota()
    return cpus if quota is None else max(1, min(cpus, int(quota)))


def instruction_sets() -> list[str]:
    """Processors that agree in these get the same target."""
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as file:
        words = next((line.split() for line in file if line.startswith(("flags", "Features"))), [])
        return sorted(word for word in words if word.startswith(("avx", "fma", "f16c", "asimd", "bf16")))
    return []


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
