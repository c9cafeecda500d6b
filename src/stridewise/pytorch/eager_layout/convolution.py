"""Convolution and its gradients, whose layouts depend on the back end that torch picks."""

import itertools

import torch

from stridewise.compat.conv_backend import conv_backend
from stridewise.layout import Backend, Layout, convolution_gradients
from stridewise.layout.windows import convolution_into
from stridewise.pytorch.eager_layout.table import Call, rule

_ATTRIBUTES = ("stride", "padding", "dilation", "transposed", "output_padding", "groups")


def _backend(call: Call) -> Backend:
    input, weight = call["input"], call["weight"]
    if input.device.type != "cpu":
        # Torch gives cuDNN no output padding as large as the stride, and float64 only in the contiguous format.
        extra = zip(itertools.cycle(call["output_padding"] or [0]), call["stride"] * (input.layout.ndim - 2))
        fits = input.dtype is not torch.float64 and all(padding < stride for padding, stride in extra)
        return Backend.CUDNN if fits and torch.backends.cudnn.enabled else Backend.CUDA
    name = conv_backend(input.layout.shape, weight.layout.shape, input.dtype, *(call[name] for name in _ATTRIBUTES))
    if name.startswith(("Nnpack", "Winograd")):  # both write contiguous results
        return Backend.NNPACK
    return Backend.NATIVE if name.startswith("Slow") else Backend.ONEDNN


@rule("convolution _convolution")
def _forward(call: Call) -> Layout:
    return convolution_into(call["input"].layout, call["weight"].layout, call.shape, call["groups"], _backend(call))


@rule("convolution_backward")
def _backward(call: Call) -> list[Layout]:
    operands = call["input"].layout, call["weight"].layout, call["dilation"], call["groups"]
    return [*convolution_gradients(*operands, transposed=call["transposed"], backend=_backend(call))]
