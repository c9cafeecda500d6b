"""Dropout's masks. A kernel draws the bits that ATen would from torch's generator, and leaves it in the same state."""

import functools
import math
from array import array

import torch

from stridewise.codegen import host_target
from stridewise.compat.training import TwisterState
from stridewise.engines.cpu import bernoulli
from stridewise.engines.procedure import Launch, Ref
from stridewise.linking.link import Located
from stridewise.native.arena import ALIGNMENT, aligned
from stridewise.native.image import Bound
from stridewise.runtime.launches import load

ENGINE = "cpu.bernoulli"
_TRIAL = 5000


@functools.cache
def _kernel() -> Bound:
    arguments = bernoulli.Drawing(*(Ref(None, base) for base in (1, 2, 3)))
    return load([Located(Launch(bernoulli.Bernoulli(), arguments, 1, bernoulli.SCRATCH), lambda x: (x.offset, 0))], 1)


def _fill(mask: torch.Tensor, probability: float, generator: torch.Generator) -> bool:
    """False if it has to be left to ATen, as when another thread has used the generator meanwhile."""
    state, kernel = TwisterState(generator), _kernel()
    if state.used is None:
        return False
    numbers = array("q", [len(mask), math.ceil(math.ldexp(probability, bernoulli.FRACTION_BITS)), state.used])
    scratch = array("B", bytes(kernel.scratch_size + ALIGNMENT))
    bases = array("q", [0, numbers.buffer_info()[0], state.words, mask.data_ptr()])
    kernel.run(bases, aligned(scratch.buffer_info()[0]))
    return state.commit(numbers[2])


def _empty(count: int) -> torch.Tensor:
    return torch.empty(count, dtype=torch.bool, device="cpu")


@functools.cache
def _draws_like_aten() -> bool:
    """A build of torch may draw with MKL's generators instead."""
    mask, (ours, atens) = _empty(_TRIAL), (torch.Generator().manual_seed(0) for _ in range(2))
    expected = _empty(_TRIAL).bernoulli_(0.5, generator=atens)
    return _fill(mask, 0.5, ours) and mask.equal(expected) and ours.get_state().equal(atens.get_state())


def obstacle() -> str | None:
    """Why ATen has to draw, if it has."""
    if host_target() is None:
        return "stridewise has no kernels for this platform"
    return None if _draws_like_aten() else "this build of torch draws by a method that stridewise does not have"


def draw(count: int, probability: float) -> torch.Tensor:
    """`torch.empty(count, dtype=torch.bool).bernoulli_(probability)`."""
    mask = _empty(count)
    if count and (obstacle() or not _fill(mask, probability, torch.default_generator)):
        mask.bernoulli_(probability)
    return mask
