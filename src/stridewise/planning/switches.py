"""torch's switches for the precision of float32, for code that also runs without torch."""

import sys
from typing import NamedTuple

_LOWERED = ("tf32", "bf16")  # to allow bfloat16 is to allow anything more exact


class Switches(NamedTuple):
    """What may be as inexact as TF32 on one device."""

    convolutions: bool = False
    products: bool = False


def of_cpu() -> Switches:
    """oneDNN's, which inherit from `torch.backends.fp32_precision`. `set_float32_matmul_precision` sets the second."""
    try:
        own = sys.modules["torch.backends.mkldnn"]
        return Switches(own.conv.fp32_precision in _LOWERED, own.matmul.fp32_precision in _LOWERED)
    except (KeyError, AttributeError):  # no torch, or one from before these switches
        return Switches()
