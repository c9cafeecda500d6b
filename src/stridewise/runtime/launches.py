"""Launches, compiled for this processor and run on torch's threads."""

from array import array
from collections.abc import Sequence

import numpy as np
import torch

from stridewise.codegen import compile_kernel, host_target
from stridewise.engines.procedure import Launch, Ref
from stridewise.errors import UnsupportedError
from stridewise.linking.link import NO_SIZES, Located, Location, Sizes, link
from stridewise.native.arena import ALIGNMENT, aligned
from stridewise.native.image import Bound
from stridewise.runtime.openmp import OpenMP


def load(launches: Sequence[Located], threads: int, sizes: Sizes = NO_SIZES) -> Bound:
    """Link and compile for this processor, to run on torch's threads."""
    target = host_target()
    if target is None:
        raise UnsupportedError("stridewise generates no code for this platform")
    image, functions = link(launches, lambda kernel, signature: compile_kernel(kernel, signature, target), sizes)
    return Bound(image, [function.address for function in functions], OpenMP(), threads, owner=functions)


def address_of(tensor: torch.Tensor) -> Ref:
    """A pointer argument for `run_launches`. The caller has checked the tensor, and keeps it alive."""
    return Ref(None, tensor.data_ptr())


def run_launches(launches: Sequence[Launch]) -> None:
    """Run launches whose pointers are addresses or tables, in one native call on torch's threads."""
    if not launches:
        return
    bases = array("q", [0])

    def locate(ref: Ref) -> Location:
        if ref.buffer is not None:
            raise UnsupportedError(f"run_launches takes addresses and tables, not {ref.buffer}")
        bases.append(ref.offset)
        return len(bases) - 1, 0

    bound = load([Located(launch, locate) for launch in launches], torch.get_num_threads())
    scratch = np.empty(bound.scratch_size + ALIGNMENT, np.uint8)
    bound.run(bases, aligned(scratch.ctypes.data))
