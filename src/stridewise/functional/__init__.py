"""Single operators on stridewise's kernels, with the signatures of `torch.nn.functional`, and with autograd.

Each function checks its arguments and becomes the ATen calls that eager would make. `execute` plans and runs one such
call, `autograd` records it, and `gradients` differentiates it.
"""

from stridewise import compat as _compat  # noqa: F401 (it says so if torch is missing)
from stridewise.functional.attention import scaled_dot_product_attention
from stridewise.functional.convolutions import (
    conv1d,
    conv2d,
    conv3d,
    conv_transpose1d,
    conv_transpose2d,
    conv_transpose3d,
    fused_conv,
)
from stridewise.functional.layers import channel_shuffle, glu, interpolate, pad, pixel_shuffle, pixel_unshuffle, prelu
from stridewise.functional.norms import group_norm, instance_norm, weight_norm
from stridewise.functional.pools import (
    adaptive_avg_pool1d,
    adaptive_avg_pool2d,
    adaptive_avg_pool3d,
    adaptive_max_pool1d,
    adaptive_max_pool2d,
    adaptive_max_pool3d,
    avg_pool1d,
    avg_pool2d,
    avg_pool3d,
    max_pool1d,
    max_pool2d,
    max_pool3d,
)

__all__ = [
    "adaptive_avg_pool1d",
    "adaptive_avg_pool2d",
    "adaptive_avg_pool3d",
    "adaptive_max_pool1d",
    "adaptive_max_pool2d",
    "adaptive_max_pool3d",
    "avg_pool1d",
    "avg_pool2d",
    "avg_pool3d",
    "channel_shuffle",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "fused_conv",
    "glu",
    "group_norm",
    "instance_norm",
    "interpolate",
    "max_pool1d",
    "max_pool2d",
    "max_pool3d",
    "pad",
    "pixel_shuffle",
    "pixel_unshuffle",
    "prelu",
    "scaled_dot_product_attention",
    "weight_norm",
]
