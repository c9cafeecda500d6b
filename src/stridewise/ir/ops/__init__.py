"""One definition per operator: attributes, checks, result types and preferred layout.

The names here are those that the graph and its passes know. A family that only its own builder, kernel and front ends
use is a file of its own with no entry here, such as `scans.py`.
"""

from stridewise.ir.ops.attention import Attention, AttentionGrad
from stridewise.ir.ops.base import Fused, Op, Pointwise
from stridewise.ir.ops.conv import Conv, ConvDgrad, Convolution, ConvWgrad, Linear
from stridewise.ir.ops.count import Count, Number
from stridewise.ir.ops.gather import Gather, Scatter
from stridewise.ir.ops.gradients import AvgPoolGrad, MaxPoolGrad, ResampleGrad, SpatialGrad
from stridewise.ir.ops.matmul import MatMul
from stridewise.ir.ops.movement import Cat, Pad
from stridewise.ir.ops.pool import Adaptive, AvgPool, MaxPool, Pool, Window
from stridewise.ir.ops.reduce import Normalize, Reduce
from stridewise.ir.ops.resample import EdgePad, Regroup, Upsample
from stridewise.ir.ops.views import AsStrided, Expand, Permute, Reshape, Slice, View

__all__ = [
    "Adaptive",
    "AsStrided",
    "Attention",
    "AttentionGrad",
    "AvgPool",
    "AvgPoolGrad",
    "Cat",
    "Conv",
    "ConvDgrad",
    "ConvWgrad",
    "Convolution",
    "Count",
    "EdgePad",
    "Expand",
    "Fused",
    "Gather",
    "Linear",
    "MatMul",
    "MaxPool",
    "MaxPoolGrad",
    "Normalize",
    "Number",
    "Op",
    "Pad",
    "Permute",
    "Pointwise",
    "Pool",
    "Reduce",
    "Regroup",
    "ResampleGrad",
    "Reshape",
    "Scatter",
    "Slice",
    "SpatialGrad",
    "Upsample",
    "View",
    "Window",
]
