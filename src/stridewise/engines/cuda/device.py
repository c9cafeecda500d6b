"""The GPU that a problem is planned for: a card, a description of one, or Triton's interpreter."""

import contextlib
import functools
import importlib.util
import json
from collections.abc import Iterator
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Device:
    name: str
    capability: int  # 90 for sm_90
    processors: int
    index: int | None = None  # of the card, if there is one
    profile: str | None = None  # cuDNN's description in JSON, where there is no card to ask
    interpreted: bool = False


_stand_ins: dict[str, Device] = {}


@functools.cache
def has_extra() -> bool:
    """Whether the `cuda` extra is installed. ROCm also calls its devices "cuda", and has no cuDNN."""
    return torch.version.hip is None and all(importlib.util.find_spec(name) for name in ("cudnn", "triton"))


def served() -> tuple[str, ...]:
    """The device types that Triton's kernels run on."""
    return ("cuda", *(kind for kind in _stand_ins if kind != "cuda")) if has_extra() else ()


@functools.cache
def _card(index: int) -> Device:
    card = torch.cuda.get_device_properties(index)
    return Device(card.name, 10 * card.major + card.minor, card.multi_processor_count, index)


def device_of(name: str) -> Device:
    """The device that a problem names, such as "cuda:0"."""
    kind, _, index = name.partition(":")
    return _stand_ins.get(kind) or _card(int(index) if index else torch.cuda.current_device())


def cudnn_version() -> int:
    """92400 for 9.24.0."""
    return importlib.import_module("cudnn").backend_version()


def frontend_version() -> str:
    """cudnn-frontend's, such as "1.35.1"."""
    return importlib.import_module("cudnn").__version__


def identity(name: str) -> str:
    """Everything about a device that a stored choice depends on."""
    device = device_of(name)
    card = f"{device.name} (sm_{device.capability}, {device.processors} SMs)"
    if not has_extra():
        return card
    return f"{card}, cuDNN {cudnn_version()}, Triton {_triton_version()}, cudnn-frontend {frontend_version()}"


@functools.cache
def _triton_version() -> str:
    return importlib.import_module("triton").__version__


@contextlib.contextmanager
def _standing_in(kind: str, device: Device) -> Iterator[Device]:
    before = dict(_stand_ins)
    _stand_ins[kind] = device
    try:
        yield device
    finally:
        _stand_ins.clear()
        _stand_ins.update(before)


def described(profile: str) -> contextlib.AbstractContextManager[Device]:
    """Plan and build CUDA problems for the card that a cuDNN device profile describes. Nothing built can run."""
    card = json.loads(profile)
    device = Device(card["deviceName"], card["deviceVer"] // 10, card["multiProcessorCount"], profile=profile)
    return _standing_in("cuda", device)


def interpreted() -> contextlib.AbstractContextManager[Device]:
    """Have the Triton engines take CPU problems too, and run them in Triton's interpreter, cut up as for an H100."""
    return _standing_in("cpu", Device("Triton's interpreter", 90, 132, interpreted=True))
