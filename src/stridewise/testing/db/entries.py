"""The two kinds of entry that describe our own operators."""

from collections.abc import Callable, Iterable
from typing import Any

import torch.nn.functional as F

from stridewise import functional
from stridewise.testing.native import Native
from stridewise.testing.opinfo import OpInfo, skip
from stridewise.testing.samples import Make, Sample, tensors_in

Samples = Callable[[Make], Iterable[Sample]]
RUNNING = (1, 2, "running_mean", "running_var")  # the arguments that a norm updates
LEFT_TO_ATEN = skip("on a GPU it is ATen's call of cuBLAS, cuDNN or a kernel of its own", device="cuda")


def backend(name: str, function: Callable[..., Any], samples: Samples, weights: bool = False, **fields: Any) -> OpInfo:
    """A function of torch's, under the compile backend. With `weights`, each tensor but the first is a parameter."""
    return OpInfo(name, Native(function, captured=True, weights=weights), function, samples=samples, **fields)


def both(name: str, samples: Samples, ref: Callable[..., Any] | None = None, **fields: Any) -> list[OpInfo]:
    """A function of `stridewise.functional`, and its namesake in torch under the compile backend."""
    ref = ref or getattr(F, name)
    own = OpInfo(name, Native(getattr(functional, name)), ref, samples=samples, traceable=True, **fields)
    fields.pop("error_inputs", None)  # capture meets them first, and raises errors of its own
    theirs = Native(getattr(F, name, ref), captured=True, weights=True)
    return [own, OpInfo(f"{name}.compiled", theirs, ref, samples=samples, **fields)]


def read(view: Callable[..., Any]) -> Callable[..., Any]:
    """A view between two operators. A view of an input that nothing reads would never reach our kernels."""
    return lambda x, *args, **kwargs: [-y for y in tensors_in(view(-x, *args, **kwargs))]
