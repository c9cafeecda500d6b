"""A layer as PT2E quantisation leaves it. Its scales are powers of two, so that no rounding moves a step."""

import torch
import torch.nn.functional as F
from torch import nn

from stridewise.compat.quantized import operators as qd


class Int8(nn.Module):
    """A convolution, or without `taps` a linear layer, between two quantisations to `dtype`."""

    def __init__(self, inputs, outputs, taps, dtype, zero, after, **settings):
        super().__init__()
        shape = (outputs, inputs // settings.get("groups", 1), *taps)
        self.register_buffer("weight", torch.randint(-128, 128, shape, dtype=torch.int8))
        self.register_buffer("scales", 2.0 ** torch.randint(-10, -7, (outputs,)), persistent=False)
        self.register_buffer("zeros", torch.zeros(outputs, dtype=torch.int64))
        self.grid = (2**-4, zero, torch.iinfo(dtype).min, torch.iinfo(dtype).max, dtype)
        self.product = (F.linear, F.conv1d, F.conv2d, F.conv3d)[len(taps)]
        self.after, self.settings = after, settings

    def stepped(self, x):
        return qd.dequantize_per_tensor(qd.quantize_per_tensor(x.float(), *self.grid), *self.grid)

    def forward(self, x):
        x = self.stepped(x)
        weight = qd.dequantize_per_channel(self.weight, self.scales.float(), self.zeros, 0, -128, 127, torch.int8)
        y = self.product(x, weight, **self.settings)
        if self.after == "float":
            return y
        y = y + x if self.after == "sum" else y
        return self.stepped(y.relu() if self.after == "relu" else y)
