"""A layer of LSTM, GRU or plain cells: one product of the input over all steps, and then the recurrence."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from stridewise.errors import DTypeError, ShapeError
from stridewise.ir.formula import IDENTITY, Expr, Formula
from stridewise.ir.graph import Graph, Value
from stridewise.ir.ops import Linear
from stridewise.ir.ops.recurrent import Recurrent, Stage
from stridewise.ir.types import FLOATS, DType
from stridewise.layout.symbolic import must, must_equal

SIGMOID, TANH, RELU = (Formula.trace(f, 1) for f in (lambda x: x.sigmoid(), lambda x: x.tanh(), lambda x: x.relu()))


@dataclass(frozen=True)
class Cell:
    """`gates` has a letter for each, in the order of the weights' rows: "iofc" in any order, "zrh", "rzh" or "h"."""

    gates: str
    activations: tuple[Formula, ...]  # of the gates, of the candidate, and of an LSTM's memory on its way out
    clip: float | None = None  # a bound on what enters the first two
    coupled: bool = False  # an LSTM forgets as much as it takes in
    resets_product: bool = True  # a GRU's reset gate applies after the state's product, and not before

    def activated(self, which: int, x: Expr) -> Expr:
        return self.activations[which](x if self.clip is None else x.clamp(-self.clip, self.clip))[0]


class Weights(NamedTuple):
    """Each has the directions as its first dimension."""

    w: Value  # [gates * hidden, inputs]
    r: Value  # [gates * hidden, width]
    w_bias: Value | None = None  # [gates * hidden]
    r_bias: Value | None = None
    peepholes: Value | None = None  # [3 * hidden], for an LSTM's gates i, o and f
    projection: Value | None = None  # [width, hidden], of an LSTM's output
    r_scale: Value | None = None  # [gates * hidden], for an LSTM whose r is int16 steps


def layer(
    g: Graph,
    name: str,
    cell: Cell,
    x: Value,
    weights: Weights,
    states: Sequence[Value | None],
    backward: Sequence[bool],
    lengths: Value | None = None,
) -> list[Value]:
    """x is [steps, batch, inputs], and a state [directions, batch, width] or None for zeros.

    Gives the outputs, [steps, batch, directions, width], and the last states.
    """
    hidden, width = _checked(name, cell, x, weights, states, len(backward), lengths)
    count, compute = len(backward), x.dtype.accumulator
    w, r, w_bias, r_bias, peepholes, projection, r_scale = (
        g.cast(v, compute) if v and v.dtype in FLOATS else v for v in weights
    )
    assert w and r
    first = [
        g.cast(state, compute) if state else g.full((count, x.shape[1], size), 0, compute)
        for state, size in zip(states, (width, hidden), strict=False)
    ]

    def cut(v: Value | None) -> list[Value]:
        return [g.slice(v, 1, start, hidden) for start in range(0, v.shape[1], hidden)] if v else []

    matrices, vectors = [r], cut(peepholes) + cut(r_scale)
    if len(cell.gates) == 4:
        stages = _lstm(cell, bool(peepholes), bool(projection), bool(r_scale))
        matrices += [projection] if projection else []
    elif len(cell.gates) == 1:
        stages = [Stage(0, 1, Formula.trace(lambda s, a: cell.activated(0, s + a), 2), (0,))]
    elif cell.resets_product:
        stages, vectors, r_bias = _gru(cell, bool(r_bias)), cut(r_bias), None
    else:
        stages, matrices = _early_gru(cell), [g.slice(r, 1, 0, 2 * hidden), g.slice(r, 1, 2 * hidden, hidden)]
    bias = g.map(lambda a, b: a + b, w_bias, r_bias) if w_bias and r_bias else w_bias or r_bias
    rows = count * w.shape[1]
    shares = g.apply(Linear(), g.cast(x, compute), g.reshape(w, (rows, w.shape[2])), bias and g.reshape(bias, (rows,)))
    op = Recurrent(tuple(stages), len(first), tuple(backward), bool(lengths))
    inputs = [g.reshape(shares, (*x.shape[:2], count, w.shape[1])), *first, *matrices, *vectors]
    y, *last = (g.cast(result, x.dtype) for result in g.add(op, *inputs, *filter(None, [lengths])))
    return [y, *(g.permute(g.reshape(state, state.shape[1:]), (1, 0, 2)) for state in last)]


def _checked(
    name: str, cell: Cell, x: Value, weights: Weights, states: Sequence[Value | None], count: int, lengths: Value | None
) -> tuple[int, int]:
    """The number of cells, and the width of the output."""
    w, r, gates = weights.w, weights.r, len(cell.gates)
    if (x.ndim, w.ndim, r.ndim) != (3, 3, 3) or not must(r.shape[1] >= gates) or not must(r.shape[2] >= 1):
        shapes = f"{list(x.shape)}, {list(w.shape)} and {list(r.shape)}"
        raise ShapeError(f"{name}: expected a 3-D input and two 3-D weights of at least one cell, but got {shapes}")
    hidden, batch = int(r.shape[1]) // gates, x.shape[1]
    width, rows = int(r.shape[2]) if weights.projection else hidden, (count, gates * hidden)
    wanted = [
        ("input weight", w, (*rows, x.shape[2])),
        ("recurrent weight", r, (*rows, width)),
        ("bias", weights.w_bias, rows),
        ("bias", weights.r_bias, rows),
        ("peepholes", weights.peepholes, (count, 3 * hidden)),
        ("projection", weights.projection, (count, width, hidden)),
        ("scales", weights.r_scale, rows),
        *(("initial state", state, (count, batch, n)) for state, n in zip(states, (width, hidden), strict=False)),
        ("lengths", lengths, (batch,)),
    ]
    for what, v, shape in wanted:
        if v and not must_equal(v.shape, shape):
            raise ShapeError(f"{name}: input {list(x.shape)} expects {what} {list(shape)}, but got {list(v.shape)}")
        dtype = DType.int32 if v is lengths else DType.int16 if v is r and weights.r_scale else x.dtype
        if x.dtype not in FLOATS or (v and v.dtype is not dtype):
            raise DTypeError(f"{name}: expected floating-point tensors of one dtype, but got {x} and {what} {v}")
    return hidden, width


def _by_gate(cell: Cell, terms: Sequence[Any]) -> dict[str, Any]:
    """What enters each. A formula's first arguments are the parts of the product and then those of the input."""
    count = len(cell.gates)
    return {letter: terms[i] + terms[count + i] for i, letter in enumerate(cell.gates)}


def _lstm(cell: Cell, peeps: bool, projects: bool, scales: bool) -> list[Stage]:
    """The registers are the output, the memory, and the output before its projection."""

    def step(*terms: Any) -> tuple[Expr, Expr]:
        sums = [total * scale for total, scale in zip(terms[:4], terms[-4:], strict=True)] if scales else terms[:4]
        entering, memory = _by_gate(cell, [*sums, *terms[4:]]), terms[9]
        peepholes = dict(zip("iof", terms[10 + projects :], strict=False))

        def gate(letter: str, seen: Expr) -> Expr:
            return cell.activated(0, peepholes[letter].fma(seen, entering[letter]) if peeps else entering[letter])

        taken = gate("i", memory)
        memory = (1 - taken if cell.coupled else gate("f", memory)).fma(
            memory, taken * cell.activated(1, entering["c"])
        )
        return gate("o", memory) * cell.activations[2](memory)[0], memory

    formula = Formula.trace(step, 10 + projects + 3 * peeps + 4 * scales)
    return [Stage(0, 4, formula, (2, 1)), Stage(2, 1, IDENTITY, (0,))] if projects else [Stage(0, 4, formula, (0, 1))]


def _gru(cell: Cell, has_bias: bool) -> list[Stage]:
    def step(*terms: Any) -> Expr:
        sums = [total + bias for total, bias in zip(terms[:3], terms[7:], strict=True)] if has_bias else terms[:3]
        entering = _by_gate(cell, [*sums, *terms[3:]])
        candidate = cell.activated(1, cell.activated(0, entering["r"]).fma(sums[2], terms[5]))
        return cell.activated(0, entering["z"]).fma(terms[6] - candidate, candidate)

    return [Stage(0, 3, Formula.trace(step, 7 + 3 * has_bias), (0,))]


def _early_gru(cell: Cell) -> list[Stage]:
    """The registers are the state, the update gate, and the state once it is reset."""

    def gates(*terms: Any) -> tuple[Expr, Expr]:
        update, reset = (cell.activated(0, terms[i] + terms[2 + i]) for i in map(cell.gates.index, "zr"))
        return update, reset * terms[5]

    def blend(total: Expr, _: Expr, __: Expr, share: Expr, state: Expr, update: Expr) -> Expr:
        candidate = cell.activated(1, total + share)
        return update.fma(state - candidate, candidate)

    return [Stage(0, 2, Formula.trace(gates, 6), (1, 2)), Stage(2, 1, Formula.trace(blend, 6), (0,))]
