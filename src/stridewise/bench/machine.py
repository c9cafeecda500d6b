"""Facts about this machine and its packages, found without importing them."""

from importlib import metadata

from stridewise.system import host

cpu_quota, usable_cpus = host.cpu_quota, host.usable_cpus
MODEL_PACKAGES = ("timm", "transformers", "torchao")
PEER_PACKAGES = ("onnx", "onnxscript", "onnxruntime", "openvino", "nncf", "ncnn", "pnnx")


def version_of(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def thread_warning(threads: int, cpus: int, quota: float | None) -> str | None:
    """Why this many threads will be slow here, if they will."""
    if quota is not None and quota < cpus and threads > max(1, quota):
        limit, fitting = f"the container's quota of {quota:g} CPUs", max(1, int(quota))
    elif threads > cpus:
        limit, fitting = f"the {cpus} CPUs that this process may use", cpus
    else:
        return None
    return f"{threads} threads exceed {limit}, so they will wait for each other; set OMP_NUM_THREADS={fitting}"
