"""LSTM, GRU and RNN. Where the specification leaves a case open, it goes as in ONNX Runtime."""

from collections.abc import Callable, Sequence
from typing import Any

from stridewise.errors import ShapeError, UnsupportedError
from stridewise.ir.builders import quantized
from stridewise.ir.builders.recurrent import Cell, Weights, layer
from stridewise.ir.formula import Expr, Formula
from stridewise.ir.graph import Value
from stridewise.ir.ops import Cat
from stridewise.ir.types import DType
from stridewise.layout.symbolic import must, must_equal
from stridewise.onnx.reading import Reading
from stridewise.onnx.rules.quantized import _factor, _padded, with_attributes_of
from stridewise.onnx.table import MICROSOFT, RULES, rule

_BACKWARD = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}
_CHOICES = {"direction": tuple(_BACKWARD), "layout": (0, 1)}
_LIMITS = "a sequence of length 0 ends in states of zero"
# Each with the defaults of the alpha and the beta that it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Expr], tuple[float, ...]]] = {
    "relu": (lambda x: x.relu(), ()),
    "tanh": (lambda x: x.tanh(), ()),
    "sigmoid": (lambda x: x.sigmoid(), ()),
    "affine": (lambda x, alpha, beta: x.fma(alpha, beta), (1.0, 0.0)),
    "leakyrelu": (lambda x, alpha: x.leaky_relu(alpha), (0.01,)),
    "thresholdedrelu": (lambda x, alpha: (x <= alpha).where(0, x), (1.0,)),
    "scaledtanh": (lambda x, alpha, beta: (x * beta).tanh() * alpha, (1.0, 1.0)),
    "hardsigmoid": (lambda x, alpha, beta: x.fma(alpha, beta).clamp(0, 1), (0.2, 0.5)),
    "elu": (lambda x, alpha: x.elu(alpha), (1.0,)),
    "softsign": (lambda x: x / (x.abs() + 1), ()),
    "softplus": (lambda x: x.relu() + (-x.abs()).exp().log1p(), ()),
}
_USUAL = {"iofc": ("sigmoid", "tanh", "tanh"), "zrh": ("sigmoid", "tanh"), "h": ("tanh",)}


def _formulas(names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]) -> list[Formula]:
    """The alphas and the betas go, in order, to the activations that take one."""
    given = iter(alphas), iter(betas)

    def formula(name: str) -> Formula:
        if name.lower() not in _ACTIVATIONS:
            raise UnsupportedError(f"the activation {name!r} is not supported")
        function, defaults = _ACTIVATIONS[name.lower()]
        settings = list(map(next, given, defaults))
        return Formula.trace(lambda x: function(x, *settings), 1)

    return list(map(formula, names))


def _layer(
    g: Reading,
    gates: str,
    x: Value,
    weights: Weights,
    bias: Value | None,
    lengths: Value | None,
    states: Sequence[Value | None],
    *,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[bytes] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    input_forget: int = 0,
    layout: int = 0,
    linear_before_reset: int = 0,
) -> list[Value]:
    name, backward, each = str(g.label), _BACKWARD[direction], len(_USUAL[gates])
    if any(v and v.ndim != rank for v, rank in ((x, 3), (weights.r, 3), (bias, 2), *((s, 3) for s in states))):
        raise ShapeError("expected an input, weights and states of 3 dimensions, and a bias of 2")
    if hidden_size is not None and not must(weights.r.shape[2] == hidden_size):
        raise ShapeError(f"hidden_size is {hidden_size}, but the recurrent weight is {list(weights.r.shape)}")
    names = [text.decode(errors="replace") for text in activations] or _USUAL[gates] * len(backward)
    formulas = _formulas(names, activation_alpha, activation_beta)
    if len(formulas) < each * len(backward):
        raise ShapeError(f"expected {each} activations for each direction, but got {len(formulas)} in all")
    if bias:
        half = bias.shape[1] // 2
        weights = weights._replace(
            w_bias=g.slice(bias, 1, 0, half), r_bias=g.slice(bias, 1, half, bias.shape[1] - half)
        )
    if layout:
        x, states = g.permute(x, (1, 0, 2)), [state and g.permute(state, (1, 0, 2)) for state in states]
    cells = [
        Cell(gates, tuple(formulas[d * each : (d + 1) * each]), clip, bool(input_forget), bool(linear_before_reset))
        for d in range(len(backward))
    ]
    y, *last = layer(g, name, cells[0], x, weights, states, backward, lengths)
    if cells[0] != cells[-1]:  # an operator has one cell, so each direction gets its own

        def alone(d: int) -> list[Value]:
            own: list[Any] = [v and g.slice(v, 0, d, 1) for v in (*weights, *states)]
            count = len(weights)
            return layer(g, name, cells[d], x, Weights(*own[:count]), own[count:], backward[d : d + 1], lengths)

        y, *last = (g.apply(Cat(0 if pair[0].ndim == 3 else 2), *pair) for pair in zip(alone(0), alone(1), strict=True))
    if layout:
        return [g.permute(y, (1, 0, 2, 3)), *(g.permute(state, (1, 0, 2)) for state in last)]
    return [g.permute(y, (0, 2, 1, 3)), *last]


def _without_memory(name: str, gates: str) -> None:
    @rule(name, choices=_CHOICES, limits=_LIMITS)
    @with_attributes_of(_layer)
    def build(g: Reading, *inputs: Any, **attributes: Any) -> list[Value]:
        x, w, r, bias, lengths, state = _padded(inputs, 6)
        return _layer(g, gates, x, Weights(w, r), bias, lengths, [state], **attributes)


_without_memory("RNN", "h")
_without_memory("GRU", "zrh")


@rule("LSTM", choices=_CHOICES, limits=_LIMITS)
@with_attributes_of(_layer)
def _lstm(g: Reading, *inputs: Any, **attributes: Any) -> list[Value]:
    x, w, r, bias, lengths, *states, peepholes = _padded(inputs, 8)
    return _layer(g, "iofc", x, Weights(w, r, peepholes=peepholes), bias, lengths, states, **attributes)


def _by_rows(g: Reading, q: Value, *factors: Value) -> list[Value]:
    """A weight [directions, depth, outputs] as rows, with a column of its scales and one of its zero points."""
    if q.ndim != 3 or q.dtype.size != 1 or not all(must_equal(f.shape, q.shape[::2][: f.ndim or 1]) for f in factors):
        raise ShapeError(f"expected an 8-bit weight with scales for each direction or column, but got {[q, *factors]}")
    directions, depth, outputs = q.shape
    columns = [g.expand(g.reshape(f, (*f.shape, 1)[:2]), (directions, outputs)) for f in factors]
    rows = directions * outputs
    return [g.reshape(g.permute(q, (0, 2, 1)), (rows, depth)), *(g.reshape(column, (rows, 1)) for column in columns)]


@rule(
    "DynamicQuantizeLSTM",
    domain=MICROSOFT,
    choices=_CHOICES,
    limits="each sample's state is quantised in its own range; ONNX Runtime shares one among a thread's samples",
)
@with_attributes_of(_layer)
def _quantized_lstm(g: Reading, *inputs: Any, **attributes: Any) -> list[Value]:
    x, w, r, bias, lengths, *states, peepholes, w_scale, w_zero, r_scale, r_zero = inputs
    x = quantized.dequantize_broadcast(g, *RULES["", "DynamicQuantizeLinear"].build(g, x))
    rows, scales, zeros = _by_rows(g, w, w_scale, w_zero)
    real = quantized.dequantize_broadcast(g, rows, _factor(g, scales), _factor(g, zeros))
    rows, scales, zeros = _by_rows(g, r, r_scale, r_zero)
    steps = g.map(lambda q, zero: q - zero, rows, zeros, dtype=DType.int16)
    w, r = (g.reshape(v, (q.shape[0], q.shape[2], q.shape[1])) for v, q in ((real, w), (steps, r)))
    weights = Weights(w, r, peepholes=peepholes, r_scale=g.reshape(scales, r.shape[:2]))
    return _layer(g, "iofc", x, weights, bias, lengths, states, **attributes)
