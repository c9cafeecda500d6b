"""Which devices we have engines for."""

import torch

from stridewise.engines import ATEN, registered


def unserved(device: torch.device) -> str | None:
    """Why all work on a device is left to ATen, if it is."""
    if any(device.type in engine.devices for engine in registered() if engine.name != ATEN):
        return None
    if device.type == "cuda":
        return "CUDA tensors need the `cuda` extra"
    return "stridewise has no kernels for this platform" if device.type == "cpu" else f"no engine runs on {device.type}"
