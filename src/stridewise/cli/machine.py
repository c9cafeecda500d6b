"""Facts about this machine and its packages, found without importing them."""

import importlib
import os
from importlib import metadata
from pathlib import Path
from types import ModuleType

from stridewise.errors import UnsupportedError

MODEL_PACKAGES = ("timm", "transformers", "torchao")
PEER_PACKAGES = ("onnx", "onnxscript", "onnxruntime", "openvino", "nncf", "ncnn", "pnnx")


def version_of(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def require(module: str, purpose: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        remedy = f'in a checkout of stridewise, run pip install ".[{extra}]"'
        raise UnsupportedError(f"{purpose} needs {module}, from the `{extra}` extra ({error}); {remedy}") from error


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


def thread_warning(threads: int, cpus: int, quota: float | None) -> str | None:
    """Why this many threads will be slow here, if they will."""
    if quota is not None and quota < cpus and threads > max(1, quota):
        limit, fitting = f"the container's quota of {quota:g} CPUs", max(1, int(quota))
    elif threads > cpus:
        limit, fitting = f"the {cpus} CPUs that this process may use", cpus
    else:
        return None
    return f"{threads} threads exceed {limit}, so they will wait for each other; set OMP_NUM_THREADS={fitting}"


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
