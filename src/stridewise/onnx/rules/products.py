"""Convolutions and matrix products."""

import functools
import math
from collections.abc import Sequence

from stridewise import layout
from stridewise.errors import ShapeError, UnsupportedError
from stridewise.ir.builders import conv
from stridewise.ir.builders.matmul import matmul, transposed
from stridewise.ir.builders.reductions import reduction
from stridewise.ir.graph import Value
from stridewise.layout.symbolic import maximum, minimum, must, must_equal, same
from stridewise.onnx.reading import Reading
from stridewise.onnx.rules.pools import AUTO_PAD, Axis, axes_of, halves
from stridewise.onnx.table import Ints, ints, require_floats, rule

_FLOATS = "floating point only"
_MAX_PHASES = 4096  # of a transposed convolution: each is planned by itself


def _filter(w: Value, kernel_shape: Ints | None) -> tuple[int, ...]:
    if kernel_shape is not None and not must_equal(tuple(kernel_shape), w.shape[2:]):
        raise ShapeError(f"kernel_shape {list(kernel_shape)} is not that of the weight")
    return w.shape[2:]


def _settings(axes: Sequence[Axis]) -> dict[str, list]:
    return {
        "stride": [axis.stride for axis in axes],
        "dilation": [axis.dilation for axis in axes],
        "padding": [(axis.before, axis.after) for axis in axes],
    }


@rule("Conv", choices=AUTO_PAD)
def convolution(
    g: Reading,
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Value:
    axes = axes_of(x, _filter(w, kernel_shape), strides, dilations, pads, auto_pad)
    return conv.conv(g, "conv", x, w, bias, groups=group, **_settings(axes))


@rule(
    "ConvTranspose",
    choices=AUTO_PAD,
    limits=f"strides whose product is up to {_MAX_PHASES}; no size that would take negative padding",
)
def _conv_transpose(
    g: Reading,
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    output_padding: Ints | None = None,
    output_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Value:
    axes = axes_of(x, _filter(w, kernel_shape), strides, dilations, pads if auto_pad == "NOTSET" else None, "NOTSET")
    if math.prod(axis.stride for axis in axes) > _MAX_PHASES:
        raise UnsupportedError(f"the product of its strides is above the limit of {_MAX_PHASES}")
    extra = [0] * len(axes) if output_padding is None else ints(output_padding)
    if output_shape is not None or auto_pad.startswith("SAME"):
        sizes = [a.extent * a.stride for a in axes] if output_shape is None else ints(output_shape)[-len(axes) :]
        for index, (axis, size) in enumerate(zip(axes, sizes, strict=True)):
            total = (axis.extent - 1) * axis.stride + axis.reach + extra[index] - size
            if not must(total >= (0 if output_shape is None else -1)):
                raise UnsupportedError(f"the size {sizes} would take negative padding, on which runtimes disagree")
            before, after = halves(maximum(total, 0), auto_pad)
            axes[index], extra[index] = axis._replace(before=before, after=after), extra[index] - minimum(total, 0)
    return conv.conv_transpose(g, "conv_transpose", x, w, bias, groups=group, output_padding=extra, **_settings(axes))


@rule("MatMul", limits=_FLOATS)
def _matmul(g: Reading, a: Value, b: Value) -> Value:
    require_floats(a)
    return matmul(g, a, b)


@rule("Gemm", limits=_FLOATS)
def gemm(
    g: Reading,
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    require_floats(a)
    if b.ndim != 2:
        raise ShapeError("the second input must be a matrix")
    a, b = (transposed(g, x) if swaps and x.ndim > 1 else x for x, swaps in ((a, transA), (b, transB)))
    if c is not None and (alpha, beta) == (1, 1) and any(same(c.shape, row) for row in (b.shape[1:], (1, b.shape[1]))):
        return matmul(g, a, b, g.reshape(c, b.shape[1:]))
    y = matmul(g, a, b)
    y = y if alpha == 1 else g.map(lambda p: p * alpha, y)
    if c is None or beta == 0:
        return y
    if not must_equal(layout.broadcast_shapes(c.shape, y.shape), y.shape):
        raise ShapeError(f"the third input does not broadcast to the product, {list(y.shape)}")
    return g.map(lambda p, bias: p + (bias if beta == 1 else bias * beta), y, c)


Labelled = tuple[Value, list[str]]  # a tensor, and a name for each dimension


def _labels(term: str, ndim: int) -> list[str]:
    """An ellipsis becomes numbers, which count down to 0 so that they line up as in broadcasting."""
    before, dots, after = term.partition("...")
    labels = [*before, *map(str, reversed(range(ndim - len(before + after) if dots else 0))), *after]
    if len(labels) != ndim or not all(map(str.isalpha, before + after)):
        raise ShapeError(f"the term {term!r} does not fit {ndim} dimensions")
    return labels


def _diagonals(g: Reading, x: Value, labels: list[str]) -> Labelled:
    """With each label once."""
    twice = next((label for label in labels if labels.count(label) > 1), None)
    if twice is None:
        return x, labels
    pair = [dim for dim, label in enumerate(labels) if label == twice][:2]
    others, size = [dim for dim in range(x.ndim) if dim not in pair], x.shape[pair[0]]
    if not must(x.shape[pair[1]] == size):
        raise ShapeError(f"the dimensions named {twice!r} differ in size")
    flat = g.reshape(g.permute(x, others + pair), [*(x.shape[dim] for dim in others), size * size])
    return _diagonals(g, g.slice(flat, len(others), 0, size, size + 1), [*(labels[dim] for dim in others), twice])


def _summed(g: Reading, operand: Labelled, needed: Sequence[str]) -> Labelled:
    x, labels = operand
    dims = [dim for dim, label in enumerate(labels) if label not in needed]
    return (reduction(g, "sum", x, dims), [label for label in labels if label in needed]) if dims else operand


def _contracted(g: Reading, left: Labelled, right: Labelled, needed: Sequence[str]) -> Labelled:
    (a, first), (b, second) = _summed(g, left, [*needed, *right[1]]), _summed(g, right, [*needed, *left[1]])
    batch = [label for label in first if label in second and label in needed]
    depth = [label for label in first if label in second and label not in needed]
    rows, columns = [x for x in first if x not in second], [x for x in second if x not in first]
    sizes = {label: a.shape[dim] for dim, label in enumerate(first)}
    for label, size in zip(second, b.shape, strict=True):
        (sizes[label],) = layout.broadcast_shapes((sizes.get(label, 1),), (size,))

    def matrices(x: Value, labels: list[str], down: list[str], across: list[str]) -> Value:
        whole = g.expand(x, [sizes[label] for label in labels])
        ordered = g.permute(whole, [labels.index(label) for label in batch + down + across])
        return g.reshape(
            ordered, [*(sizes[n] for n in batch), *(math.prod(sizes[n] for n in s) for s in (down, across))]
        )

    y = matmul(g, matrices(a, first, rows, depth), matrices(b, second, depth, columns))
    return g.reshape(y, [sizes[label] for label in batch + rows + columns]), batch + rows + columns


@rule("Einsum", limits=_FLOATS)
def _einsum(g: Reading, *inputs: Value, equation: str) -> Value:
    require_floats(inputs[0])
    terms, arrow, result = equation.replace(" ", "").partition("->")
    written = [(x, _labels(term, x.ndim)) for x, term in zip(inputs, terms.split(","), strict=True)]
    operands = [_diagonals(g, *operand) for operand in written]
    every = [label for _, labels in written for label in labels]
    if not arrow:
        result = "..." + "".join(sorted(label for label in every if label.isalpha() and every.count(label) == 1))
    dotted = len({label for label in every if label.isdigit()}) if "..." in result else 0
    wanted = _labels(result, len(result.replace("...", "")) + dotted)

    def step(done: Labelled, index: int) -> Labelled:
        later = [label for _, labels in operands[index + 1 :] for label in labels]
        return _contracted(g, done, operands[index], wanted + later)

    y, labels = _summed(g, functools.reduce(step, range(1, len(operands)), operands[0]), wanted)
    return g.permute(y, [labels.index(label) for label in wanted])
