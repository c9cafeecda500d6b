"""Branches and loops. A condition on sizes chooses a program, and one on data is followed during the call."""

import functools
from collections.abc import Sequence

import numpy as np

from stridewise.errors import ShapeError, UnsupportedError
from stridewise.ir.builders import control
from stridewise.ir.builders.indexing import flip
from stridewise.ir.graph import Value
from stridewise.ir.types import DType
from stridewise.layout.symbolic import Size, known, must, reads_of
from stridewise.onnx.file import Body
from stridewise.onnx.reading import Reading
from stridewise.onnx.table import Ints, dim_of, ints, rule


@rule("If", sizes="condition=1", limits="on data, no output of the model may differ in rank between the branches")
def _if(g: Reading, condition: np.ndarray, *, then_branch: Body, else_branch: Body) -> Body | Sequence[Value]:
    if not reads_of(truth := condition.item()):
        return then_branch if truth else else_branch
    return control.branch(g, truth, g.key, *(functools.partial(g.walk, x, ()) for x in (then_branch, else_branch)))


def _unless_true(g: Reading, condition: Value | None) -> Value | None:
    return None if condition is None or g.number(condition) is True else condition


@rule(
    "Loop", sizes="limit=8", limits="a carried tensor keeps its rank, and the rows of a stacked output have one shape"
)
def _loop(
    g: Reading, limit: np.ndarray | None = None, go: Value | None = None, *state: Value, body: Body
) -> Sequence[Value]:
    if len(body.inputs) != 2 + len(state) or len(body.outputs) <= len(state):
        raise ShapeError(f"its body must take a count, a condition and {len(state)} tensors, and give the last two")
    walk, shapes = g.walk, [(1,) if name in body.vectors else () for name in body.inputs[:2]]

    def turn(count: Size, taken: list[Value]) -> tuple[Value | None, list[Value], list[Value]]:
        first = g.full(shapes[0], count, DType.int64), g.full(shapes[1], True, DType.bool)
        again, *results = walk(body, [*first, *taken])
        return _unless_true(g, again), results[: len(state)], results[len(state) :]

    return control.loop(g, g.key, turn, state, None if limit is None else limit.item(), _unless_true(g, go))


@rule("Scan", limits="from opset 9")
def _scan(
    g: Reading,
    *inputs: Value,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: Ints | None = None,
    scan_input_directions: Ints | None = None,
    scan_output_axes: Ints | None = None,
    scan_output_directions: Ints | None = None,
) -> list[Value]:
    if g.opset < 9:
        raise UnsupportedError("its form in opset 8 is not supported; onnx.version_converter can raise it")
    walk, states = g.walk, len(inputs) - num_scan_inputs
    if not 0 <= states < len(inputs) == len(body.inputs) or len(body.outputs) < states:
        raise ShapeError(f"its body does not fit {len(inputs)} inputs, of which {num_scan_inputs} are scanned")

    def settings(tensors: Sequence[Value], *lists: Ints | None) -> list[tuple[Value, int, int]]:
        axes, directions = ([0] * len(tensors) if given is None else ints(given) for given in lists)
        return [(x, dim_of(axis, x.ndim), back) for x, axis, back in zip(tensors, axes, directions, strict=True)]

    scanned = settings(inputs[states:], scan_input_axes, scan_input_directions)
    length, *others = lengths = [x.shape[dim] for x, dim, _ in scanned]
    if not all(must(other == length) for other in others):
        raise ShapeError(f"the scanned inputs must have one length, but have {lengths}")

    def element(x: Value, dim: int, position: Size) -> Value:
        shape = (*x.shape[:dim], *x.shape[dim + 1 :])
        return g.full(shape, 0, x.dtype) if known(length == 0) else g.reshape(g.slice(x, dim, position, 1), shape)

    def turn(count: Size, taken: list[Value]) -> tuple[None, list[Value], list[Value]]:
        results = walk(
            body, [*taken, *(element(x, dim, length - 1 - count if back else count) for x, dim, back in scanned)]
        )
        return None, results[:states], results[states:]

    results = control.loop(g, g.key, turn, inputs[:states], length)
    stacked = [
        g.permute(flip(g, y, [0]) if back else y, [*range(1, dim + 1), 0, *range(dim + 1, y.ndim)])
        for y, dim, back in settings(results[states:], scan_output_axes, scan_output_directions)
    ]
    return [*results[:states], *stacked]
