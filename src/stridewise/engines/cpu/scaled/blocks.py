"""How float32 becomes int16: blocks of channels, each scaled by its L2 norm and rounded.

By Cauchy-Schwarz a block's sum of products is at most the product of the two norms, and so fits an int32.

Rounding leaves it an error of 1e-5 |x| |w|, where TF32 leaves 3e-4 |x ∘ w|. These are far apart if x is large where w
is small. So each channel is first *balanced*: its weights are divided by their norm over all outputs, and x is
multiplied by it. Over all outputs, the error is then √n / 29 of TF32's for a block of n channels, whatever x is.
"""

from typing import NamedTuple

from stridewise.codegen import Int
from stridewise.engines.arrays import ceil_div
from stridewise.engines.cpu.builder import even_block

MOST_CHANNELS = 192  # in a block. Its weights for a tile of 64 columns stay in L1
RUN = 16  # channels that are rounded together; a block is whole runs
STEP = 8  # channels that a product takes at a time, in four words
# Rounding adds at most √n / 2 to each. A pixel's entries then fit an int16 with no test; those of weights are limited.
PIXEL_NORM, WEIGHT_NORM, LARGEST = 32750.0, 65500.0, 32767.0
RANGE = 2.0**100  # norms beyond this or its inverse have no scale, which would overflow or be subnormal


class Blocks(NamedTuple):
    """The channels of one pixel, as a kernel's argument."""

    channels: Int
    size: Int  # the channels of each block but the last
    number: Int
    words: Int  # pairs of channels, up to a whole step

    @staticmethod
    def of(channels: int) -> "Blocks":
        size = even_block(channels, MOST_CHANNELS, RUN)
        return Blocks(channels, size, ceil_div(channels, size), ceil_div(channels, STEP) * STEP // 2)
