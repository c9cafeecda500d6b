"""nn.LSTM, nn.GRU and nn.RNN, as the operators that `pytorch/capture/recurrent.py` records for them."""

from collections.abc import Sequence

from torch.fx import Node

from stridewise import layout
from stridewise.errors import ShapeError
from stridewise.ir.builders.recurrent import RELU, SIGMOID, TANH, Cell, Weights, layer
from stridewise.ir.graph import Value
from stridewise.ir.ops import Cat
from stridewise.layout import Layout
from stridewise.layout.symbolic import must
from stridewise.pytorch.eager_layout.table import Call, rule
from stridewise.pytorch.lowering.table import Lowering, fake, lowers

_CELLS = {
    "lstm": Cell("ifco", (SIGMOID, TANH, TANH)),
    "gru": Cell("rzh", (SIGMOID, TANH)),
    "rnn_tanh": Cell("h", (TANH,)),
    "rnn_relu": Cell("h", (RELU,)),
}


def _not_on_the_cpu(node: Node) -> str | None:
    return None if fake(node.args[1]).is_cpu else "stridewise has a recurrent kernel only for the CPU"


def _joined(g: Lowering, parts: Sequence[Value]) -> Value:
    return g.apply(Cat(0), *parts) if len(parts) > 1 else parts[0]


@lowers("stridewise::lstm", "stridewise::rnn", unless=_not_on_the_cpu)
def _recurrence(
    g: Lowering,
    kind: str,
    x: Value,
    hx: Value | Sequence[Value],
    weights: Sequence[Value],
    has_biases: bool,
    layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> list[Value]:
    """A direction of a layer has its two weights, its two biases if any, and then its projection if any."""
    g.label, states, backward = kind, [hx] if isinstance(hx, Value) else hx, (False, True)[: 1 + bidirectional]
    count, fields = len(backward), ["w", "r", *["w_bias", "r_bias"] * has_biases]
    fields += ["projection"] * (kind == "lstm" and len(weights) > len(fields) * layers * count)
    if layers < 1 or len(weights) != len(fields) * layers * count or len(states) != 1 + (kind == "lstm"):
        raise ShapeError(f"{kind}: {len(weights)} weights and {len(states)} states do not fit {layers} layers")
    if any(v.ndim != 3 for v in (x, *states)) or not all(must(state.shape[0] == layers * count) for state in states):
        raise ShapeError(f"{kind}: expected a 3-D input and {layers * count} matrices in each state, but got {x}, {hx}")
    x = g.permute(x, (1, 0, 2)) if batch_first else x
    if not must(x.shape[0] >= 1):
        raise ShapeError(f"{kind}: expected a sequence of at least one step")
    last = []
    for first in range(0, layers * count, count):
        own = [g.reshape(w, (1, *w.shape)) for w in weights[first * len(fields) : (first + count) * len(fields)]]
        stacked = Weights(**{field: _joined(g, own[i :: len(fields)]) for i, field in enumerate(fields)})
        y, *ends = layer(g, kind, _CELLS[kind], x, stacked, [g.slice(s, 0, first, count) for s in states], backward)
        x = g.reshape(y, (*y.shape[:2], count * y.shape[3]))
        last.append(ends)
    return [g.permute(x, (1, 0, 2)) if batch_first else x, *(_joined(g, ends) for ends in zip(*last, strict=True))]


@rule("stridewise::lstm stridewise::rnn")
def _steps_outermost(call: Call) -> list[Layout]:
    order = (1, 0, 2) if call["batch_first"] else (0, 1, 2)
    return [layout.permute(layout.contiguous([call.shape[dim] for dim in order]), order)]
