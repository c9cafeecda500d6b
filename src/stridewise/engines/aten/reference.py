"""What each operator means, in torch's own operations."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from stridewise.engines.dtypes import FROM_TORCH, TO_TORCH
from stridewise.ir import ops
from stridewise.ir.arrays import FROM_NUMPY, NUMPY
from stridewise.ir.folding import evaluated
from stridewise.ir.types import DType

Tensors = Sequence[torch.Tensor]
aten = torch.ops.aten


@functools.singledispatch
def reference(op: ops.Op, *inputs: torch.Tensor) -> Tensors:
    """The operator's results, in any layout. A result may be a view of an input.

    One that has no reference here is evaluated in NumPy, on the host.
    """
    results = evaluated(op, *map(_as_array, inputs))
    return [_as_tensor(result).to(inputs[0].device) for result in results]


def _as_array(x: torch.Tensor) -> np.ndarray:
    bits = x.detach().cpu().view(torch.int16) if x.dtype is torch.bfloat16 else x
    return bits.numpy(force=True).view(NUMPY[FROM_TORCH[x.dtype]])


def _as_tensor(x: np.ndarray) -> torch.Tensor:
    dtype = FROM_NUMPY[x.dtype]
    return torch.from_numpy((x.view(np.int16) if dtype is DType.bfloat16 else x).copy()).view(TO_TORCH[dtype])


_FUNCTIONS: dict[str, Callable[..., torch.Tensor]] = {
    "fma": lambda a, b, c: torch.addcmul(c, a, b),
    "div": lambda a, b: torch.div(a, b, rounding_mode=None if a.is_floating_point() else "trunc"),
    "normal_cdf": torch.special.ndtr,
    "where": lambda condition, a, b: torch.where(condition != 0, a, b),
    "relu6": F.relu6,
    "gelu": F.gelu,
    "silu": F.silu,
    "hardswish": F.hardswish,
    "hardsigmoid": F.hardsigmoid,
}


def _evaluate(op: ops.Pointwise, inputs: Tensors) -> list[torch.Tensor]:
    """The formula's results in the compute type."""
    compute = TO_TORCH[op.compute]

    def lift(operand: Any) -> torch.Tensor:
        if isinstance(operand, torch.Tensor):
            return operand.to(compute)
        return torch.full(
            (), operand, dtype=torch.float64 if compute.is_floating_point else compute, device=inputs[0].device
        ).to(compute)

    def apply(name: str, *operands: Any) -> torch.Tensor:
        if name.startswith("to_"):
            return lift(operands[0]).to(TO_TORCH[DType(name[3:])])
        return (_FUNCTIONS.get(name) or getattr(torch, name))(*map(lift, operands))

    shape = torch.broadcast_tensors(*inputs)[0].shape
    formula = op.formula.expanded(keep=("relu", *_FUNCTIONS))
    return [lift(result).expand(shape) for result in formula.evaluate(apply, inputs)]


@reference.register
def _pointwise(op: ops.Pointwise, *inputs: torch.Tensor) -> Tensors:
    return [result.to(TO_TORCH[dtype]) for result, dtype in zip(_evaluate(op, inputs), op.dtypes, strict=True)]


@reference.register
def _fused(op: ops.Fused, *inputs: torch.Tensor) -> Tensors:
    first, *rest = reference(op.anchor, *anchor_inputs(op, inputs))
    return fused_results(op, first, rest, inputs)


def anchor_inputs(op: ops.Fused, inputs: Tensors) -> Tensors:
    first = (
        reference(op.prologue, inputs[0], *inputs[op.prologue_start : op.prologue_stop]) if op.prologue else inputs[:1]
    )
    return [*first, *inputs[1 : op.arity]]


def fused_results(op: ops.Fused, first: torch.Tensor, rest: Tensors, inputs: Tensors) -> Tensors:
    """From the anchor's."""
    operands = inputs[op.arity : op.prologue_start]
    y, *others = reference(op.epilogue, first, *operands)
    space = tuple(range(2, y.ndim))
    sums = reference(ops.Reduce("sum", (0, *space), op.sums), *operands, y, *others) if op.sums else []
    return [y, *others, *rest, *([y.mean(space, keepdim=True)] if op.mean else []), *sums]


def _product(
    multiply: Callable[..., torch.Tensor], x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor | None = None
) -> Tensors:
    if x.dtype is torch.int8:  # float64 holds every int32 sum exactly
        return [multiply(x.double(), w.double(), None if bias is None else bias.double()).float()]
    if bias is not None and bias.dtype is not x.dtype:
        return [multiply(x.to(bias.dtype), w.to(bias.dtype), bias).to(x.dtype)]
    return [multiply(x, w, bias)]


def _quantized(op: ops.Conv | ops.Linear, x: torch.Tensor, w: torch.Tensor, zero: torch.Tensor) -> Tensors:
    (sums,) = reference(replace(op, zero_point=False, wide=False), x.double() - zero, w.double())
    return [sums if op.wide else sums.float()]


def _flat(padding: Sequence[tuple[int, int]]) -> list[int]:
    return [amount for pair in reversed(padding) for amount in pair]


def _evenly_padded(op: ops.Convolution, x: torch.Tensor) -> tuple[torch.Tensor, list[int]]:
    """ATen pads both sides alike, so the difference is added beforehand."""
    even = [min(pair) for pair in op.padding]
    extra = _flat([(before - both, after - both) for (before, after), both in zip(op.padding, even, strict=True)])
    return (F.pad(x, extra) if any(extra) else x), even


@reference.register
def _conv(op: ops.Conv, x: torch.Tensor, *weights: torch.Tensor) -> Tensors:
    if op.zero_point:
        return _quantized(op, x, *weights)
    x, padding = _evenly_padded(op, x)
    settings = (op.stride, padding, op.dilation, False, [0] * op.rank, op.groups)
    return _product(lambda *operands: aten.convolution(*operands, *settings), x, *weights)


@reference.register
def _conv_dgrad(op: ops.ConvDgrad, *inputs: torch.Tensor) -> Tensors:
    def multiply(dy: torch.Tensor, w: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        before = [pad for pad, _ in op.padding]
        sizes = zip(dy.shape[2:], w.shape[2:], op.stride, op.dilation, op.size, before, strict=True)
        after = [
            (n - 1) * stride + (taps - 1) * dilation + 1 - size - pad for n, taps, stride, dilation, size, pad in sizes
        ]
        extra = [b - a for b, a in zip(before, after, strict=True)]
        if all(0 <= amount < stride for amount, stride in zip(extra, op.stride, strict=True)):
            return aten.convolution(dy, w, bias, op.stride, before, op.dilation, True, extra, op.groups)
        none = [0] * op.rank
        whole = aten.convolution(dy, w, None, op.stride, none, op.dilation, True, none, op.groups)
        dx = F.pad(whole, _flat([(-b, -a) for b, a in zip(before, after, strict=True)]))
        return dx if bias is None else dx + bias.view(-1, *[1] * op.rank)

    return _product(multiply, *inputs)


@reference.register
def _conv_wgrad(op: ops.ConvWgrad, x: torch.Tensor, dy: torch.Tensor) -> Tensors:
    x, padding = _evenly_padded(op, x)

    def multiply(x: torch.Tensor, dy: torch.Tensor, _: None) -> torch.Tensor:
        w = x.new_empty((dy.shape[1], x.shape[1] // op.groups, *op.taps))
        settings = (op.stride, padding, op.dilation, False, [0] * op.rank, op.groups)
        return aten.convolution_backward(dy, x, w, None, *settings, [False, True, False])[1]

    return _product(multiply, x, dy)


@reference.register
def _linear(op: ops.Linear, *inputs: torch.Tensor) -> Tensors:
    return _quantized(op, *inputs) if op.zero_point else _product(F.linear, *inputs)


def _columns(op: ops.Pool, *fields: str) -> list[list[int]]:
    return [[getattr(axis, field) for axis in op.axes] for field in fields]


@reference.register
def _avg_pool(op: ops.AvgPool, x: torch.Tensor) -> Tensors:
    rank, first = len(op.axes), op.axes[0]
    x = x.float() if x.dtype in (torch.uint8, torch.int8) else x
    wide = x.float() if x.dtype in (torch.float16, torch.bfloat16) else x  # ATen's 3-D pools sum in half precision
    if isinstance(first, ops.Adaptive):
        return [getattr(F, f"adaptive_avg_pool{rank}d")(wide, *_columns(op, "count")).to(x.dtype)]
    taps, stride, padding = _columns(op, "taps", "stride", "padding")
    settings = (first.ceil_mode, op.count_include_pad, op.divisor)
    if rank == 1:  # only the 2-D and 3-D ones take a divisor
        return [F.avg_pool2d(wide[:, :, None], [1, *taps], [1, *stride], [0, *padding], *settings)[:, :, 0].to(x.dtype)]
    return [getattr(F, f"avg_pool{rank}d")(wide, taps, stride, padding, *settings).to(x.dtype)]


@reference.register
def _max_pool(op: ops.MaxPool, x: torch.Tensor) -> Tensors:
    if x.dtype in (torch.uint8, torch.int8):  # ATen has only some of the pools for these
        y, *indices = _max_pool(op, x.float())
        return [y.clamp(min=torch.iinfo(x.dtype).min).to(x.dtype), *indices]
    rank, first = len(op.axes), op.axes[0]
    if isinstance(first, ops.Adaptive):
        results = getattr(F, f"adaptive_max_pool{rank}d")(x, *_columns(op, "count"), return_indices=True)
    else:
        settings = _columns(op, "taps", "stride", "padding", "dilation")
        if rank == 3 and op.indices:  # the channels-last kernel puts the index of a window of -inf outside it
            x = x.contiguous()
        results = getattr(F, f"max_pool{rank}d")(x, *settings, ceil_mode=first.ceil_mode, return_indices=True)
    return list(results if op.indices else results[:1])


def _prod(x: torch.Tensor, dims: Sequence[int], keepdim: bool) -> torch.Tensor:
    for dim in dims:
        x = x.prod(dim, keepdim)
    return x


@reference.register
def _reduce(op: ops.Reduce, *inputs: torch.Tensor) -> Tensors:
    function = _prod if op.how == "prod" else getattr(torch, {"max": "amax", "min": "amin"}.get(op.how, op.how))
    terms = _evaluate(op.prologue, inputs)
    totals = [function(term, op.dims, keepdim=True) if op.dims else term for term in terms]
    return [total.to(TO_TORCH[dtype]) for total, dtype in zip(totals, op.prologue.dtypes, strict=True)]


@reference.register
def _normalize(op: ops.Normalize, x: torch.Tensor) -> Tensors:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    y, mean, factor = aten.native_layer_norm(wide, x.shape[-1:], None, None, op.eps)
    return [y.to(x.dtype), mean, factor] if op.statistics else [y.to(x.dtype)]


@reference.register
def _cat(op: ops.Cat, *inputs: torch.Tensor) -> Tensors:
    return [torch.cat(inputs, op.dim)]


@reference.register
def _pad(op: ops.Pad, x: torch.Tensor) -> Tensors:
    return [F.pad(x, _flat(op.padding), value=op.value)]
