"""Turns float operators between dequantise and quantise nodes into operators on bytes.

The graph is rebuilt lazily. A dequantised tensor or an integer product is held as an `Affine`, which takes in the
scales, biases, sums and clamps that follow it, and becomes a node only when something needs its values. So a quantise
node finds the whole way back to the accumulator, and makes it one multiply-add of constants.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from stridewise import layout
from stridewise.ir.builders.quantized import DEQUANTIZE, F32, Factor, known, operand, quantize_formula
from stridewise.ir.formula import BYTE_RANGES, IDENTITY, Formula
from stridewise.ir.graph import Graph, Node, Value
from stridewise.ir.ops import (
    AvgPool,
    Cat,
    Conv,
    Linear,
    MaxPool,
    Op,
    Pad,
    Permute,
    Pointwise,
    Reduce,
    Regroup,
    Reshape,
    View,
    Window,
)
from stridewise.ir.passes.quantized_sums import Affine, Grid, Term, is_several, plus, times
from stridewise.ir.passes.simplify import simplify
from stridewise.ir.types import FLOATS, DType
from stridewise.layout.symbolic import greatest, same

_MAX_TERMS = 3
_LOW_ZERO = 32  # steps; SiLU and GELU leave a few below zero
_CLAMPS = {"relu": (0, math.inf), "relu6": (0, 6)}
_FLOAT_PRODUCTS = ("conv_dgrad", "matmul", "attention")


def in_integers(graph: Graph) -> Graph:
    """A new graph, or the same one if nothing in it is quantised. Only the CPU's engines take zero points."""
    if graph.device != "cpu" or not any(_is_dequantize(node) for node in graph.nodes):
        return graph
    return _Rewriter(_with_early_quantizers(simplify(graph))).result


def _is_dequantize(node: Node) -> bool:
    return isinstance(node.op, Pointwise) and node.op.formula == DEQUANTIZE and node.inputs[0].dtype in BYTE_RANGES


def _bounds(node: Node) -> tuple[int, int] | None:
    """The range of a node whose last operation is to quantise between two numbers."""
    if not isinstance(node.op, Pointwise) or not node.op.formula.terms or len(node.outputs) > 1:
        return None
    name, operands = node.op.formula.terms[-1]
    if name != "quantize" or not all(isinstance(bound, str) for bound in operands[2:]):
        return None
    return int(operands[2]), int(operands[3])


def _grid(g: Graph, node: Node, inputs: Sequence[Value]) -> Grid | None:
    """What a quantise node with these inputs quantises to."""
    bounds = _bounds(node)
    if bounds is None or not isinstance(node.op, Pointwise) or node.op.formula != quantize_formula(*bounds):
        return None
    return Grid(known(g, inputs[1]), known(g, inputs[2]), *bounds, node.outputs[0].dtype)


def _with_early_quantizers(g: Graph) -> Graph:
    """Quantise each tensor once for each grid, and as soon as it is made, where that can be an epilogue."""
    after: dict[Node | None, dict[tuple[Value, Grid], Node]] = {}
    same: dict[Value, Value] = {}
    others = []
    for node in g.nodes:
        node.inputs = tuple(same.get(value, value) for value in node.inputs)
        grid = _grid(g, node, node.inputs)
        if grid is None or not grid.is_known or any(value.node for value in node.inputs[1:]):
            others.append(node)
        else:
            first = after.setdefault(node.inputs[0].node, {}).setdefault((node.inputs[0], grid), node)
            same[node.outputs[0]] = first.outputs[0]
    g.nodes = [*after.get(None, {}).values(), *(n for node in others for n in (node, *after.get(node, {}).values()))]
    g.outputs = [(same.get(value, value), placed) for value, placed in g.outputs]
    return g


def _keeps_values(op: Op) -> bool:
    """Whether each result is 0 or one of the inputs' elements, chosen so that quantising first gives the same."""
    if isinstance(op, MaxPool):  # a dilated window can lie wholly in the padding
        return not op.indices and not any(isinstance(axis, Window) and axis.dilation > 1 for axis in op.axes)
    return op.value == 0 if isinstance(op, Pad) else isinstance(op, View | Cat | Regroup)


def _is_plain_mean(op: AvgPool) -> bool:
    """Whether it counts no padding, which as a byte would not stand for 0."""
    padded = any(isinstance(axis, Window) and axis.padding for axis in op.axes)
    return op.divisor is None and not (padded and op.count_include_pad)


def _is_byte(zero: Factor, dtype: DType) -> bool:
    """Whether a zero point is sure to be a value of that type: a number, or chosen at each call from within it."""
    least, most = BYTE_RANGES[dtype]
    if not isinstance(zero, Value):
        return zero in range(least, most + 1)
    while zero.dtype is not dtype and (node := zero.node) is not None:
        if bounds := _bounds(node):
            return least <= bounds[0] and bounds[1] <= most
        if not isinstance(node.op, View) and not _is_cast(node.op):
            break
        zero = node.inputs[0]
    return zero.dtype is dtype


def _is_cast(op: Op) -> bool:
    if not isinstance(op, Pointwise):
        return False
    return op.formula in (IDENTITY, Formula.trace(lambda x: x.to(op.dtypes[0]), 1))


def _obstacle(x: Term | None, w: Term | None) -> str | None:
    """Why a convolution or a linear layer cannot be summed in integers."""
    if x is None or w is None:
        return f"its {'input' if x is None else 'weight'} is not dequantised from 8 bits"
    if any(map(is_several, x[1:])):
        return "its input has more than one scale"
    if not _is_byte(x.zero, x.value.dtype):
        return f"its input's zero point may lie outside {x.value.dtype}"
    outputs = (w.value.shape[0], *[1] * (w.value.ndim - 1))
    if any(is_several(factor) and not same(factor.shape, outputs) for factor in w[1:]):
        return "its weight is scaled along another dimension than its outputs"
    if greatest(math.prod(w.value.shape[1:])) * 255 * 128 >= 1 << 31:
        return "its sums could overflow 32 bits"
    return "it is empty" if x.value.is_empty or w.value.is_empty else None


class _Rewriter:
    """Each of the source's values is made already, or waits as an `Affine` or as a node that only moves values."""

    def __init__(self, source: Graph) -> None:
        self.result = self._g = Graph(source.device, source.dynamic)
        self._g.inputs, self._g.literals = source.inputs, dict(source.literals)
        self._readers = source.readers()
        self._made: dict[Value, Value] = {}
        self._forms: dict[Value, Affine] = {}
        self._moves: dict[Value, Node] = {}
        self._ranges: dict[Value, tuple[int, int]] = {}  # of the new byte tensors that may use less than their type
        for node in source.nodes:
            self._visit(node)
        self._g.outputs = [(self._value(value), placed) for value, placed in source.outputs]

    def _label(self, *labels: str) -> None:
        self._g.label = " + ".join(dict.fromkeys(labels))

    def _value(self, old: Value) -> Value:
        """The tensor itself, which is made now if it was waiting."""
        if old not in self._made:
            if old in self._moves:
                self._copy(self._moves[old])
            elif old in self._forms:
                self._label(*self._forms[old].labels or ["dequantize"])
                self._made[old] = self._forms[old].real(self._g, old.dtype)
        return self._made.get(old, old)

    def _bytes(self, old: Value) -> Term | None:
        return self._forms[old].bytes if old in self._forms else None

    def _copy(self, node: Node, remark: str | None = None) -> None:
        inputs = list(map(self._value, node.inputs))
        self._label(f"{node.labels[0]} (in float: {remark})" if remark else node.labels[0])
        self._made.update(zip(node.outputs, self._g.add(node.op, *inputs), strict=True))

    def _hold(self, node: Node, form: Affine) -> None:
        """Every reader of bytes dequantises them for itself. Anything else is worked out once."""
        (old,) = node.outputs
        self._forms[old] = form
        if form.bytes is None and len(self._readers[old]) > 1:
            self._value(old)
            del self._forms[old]

    def _visit(self, node: Node) -> None:
        op, g = node.op, self._g
        sources = list(map(self._bytes, node.inputs))
        if _is_dequantize(node):
            q, scale, zero = map(self._value, node.inputs)
            self._hold(node, Affine((Term(q, known(g, scale), known(g, zero)),)))
        elif _grid(g, node, node.inputs):
            grid = _grid(g, node, [node.inputs[0], *map(self._value, node.inputs[1:])])
            assert grid is not None
            self._made[node.outputs[0]] = self._quantized(node.inputs[0], grid)
        elif isinstance(op, Conv | Linear) and any(sources[:2]):
            self._product(node, op, *sources[:2])
        elif isinstance(op, Pointwise) and (form := self._affine(node, op)):
            self._hold(node, form)
        elif isinstance(op, Pointwise | Reduce) and any(sources):
            self._inline(node, op)
        elif _keeps_values(op) and node.outputs[0].dtype in FLOATS:
            self._move(node, sources)
        elif isinstance(op, AvgPool) and sources[0] and sources[0].is_known and _is_plain_mean(op):
            self._label(*node.labels)
            self._hold(node, Affine((sources[0]._replace(value=g.apply(op, sources[0].value)),)))
        else:
            self._copy(node, "it has no 8-bit kernel" if op.kind in _FLOAT_PRODUCTS and any(sources) else None)

    def _product(self, node: Node, op: Conv | Linear, x: Term | None, w: Term | None) -> None:
        if obstacle := _obstacle(x, w):
            self._copy(node, obstacle)
            return
        assert x is not None and w is not None
        g, bias = self._g, [self._value(value) for value in node.inputs[2:]]
        self._label(*node.labels)
        low_zero = not isinstance(x.zero, Value) and x.zero - BYTE_RANGES[x.value.dtype][0] <= _LOW_ZERO
        op, after = replace(op, zero_point=True, low_zero=low_zero), op.rank if isinstance(op, Conv) else 0

        def per_output(factor: Factor) -> Factor:
            if not isinstance(factor, Value):
                return factor
            return g.reshape(factor, (factor.numel, *[1] * after) if is_several(factor) else ())

        dtype = x.value.dtype
        zero = g.reshape(g.cast(x.zero, dtype), ()) if isinstance(x.zero, Value) else g.literal(int(x.zero), dtype)
        weight, offset = w.value, per_output(w.zero)
        if weight.dtype is DType.uint8:
            weight, offset = g.map(lambda a: a - 128, weight, dtype=DType.int8), plus(g, offset, -128)
        scale = times(g, per_output(x.scale), per_output(w.scale))
        if offset == 0:
            sums = g.apply(op, x.value, weight, zero)
        else:  # Σ x (w - offset) = Σ x w - offset Σ x. These may all but cancel, so neither is rounded first
            op = replace(op, wide=greatest(math.prod(weight.shape[1:])) * 255 * 128 > 1 << 24)
            outputs = 1 if isinstance(op, Linear) or op.groups == 1 else weight.shape[0]  # a group shares Σ x
            total = g.apply(op, x.value, g.full((outputs, *weight.shape[1:]), 1, DType.int8), zero)
            parts = g.apply(op, x.value, weight, zero), total, operand(g, offset)
            sums = g.map(lambda s, t, o: s - t * o, *parts, dtype=F32, compute=total.dtype)
        self._hold(node, Affine((Term(sums, scale),), per_output(bias[0]) if bias else 0))

    def _affine(self, node: Node, op: Pointwise) -> Affine | None:
        """A scaling, a sum, a clamp or a change of float type, applied to what is waiting."""
        result, waiting = node.outputs[0], [self._forms[old] for old in node.inputs if old in self._forms]
        if not waiting or len(node.outputs) > 1 or op.compute is not F32:
            return None
        if any(value.dtype not in FLOATS for value in (result, *node.inputs)):
            return None
        if _is_cast(op):  # autocast narrows a product's operands; to widen again is to ask for the rounding
            return None if result.dtype is F32 else waiting[0]
        if len(op.formula.terms) != 1 or op.formula.results != (op.formula.arity,) or waiting[0].is_clamped:
            return None

        def argument(old: Value) -> Affine | Factor:
            if old in self._forms and not self._forms[old].is_clamped and old.constant == result.constant:
                return self._forms[old]
            new = self._value(old)
            return known(self._g, new) if new.constant and sum(n > 1 for n in new.shape) < 2 else Affine((Term(new),))

        arguments = list(map(argument, node.inputs))
        self._label(*node.labels)
        (form,) = op.formula.evaluate(self._apply, arguments)
        if form is None or len(form.terms) > _MAX_TERMS:
            return None
        if not same(layout.broadcast_shapes(*(term.value.shape for term in form.terms)), result.shape):
            return None
        return replace(form, labels=(*form.labels, *node.labels))

    def _apply(self, name: str, x: Any, *rest: Any) -> Affine | None:
        if name in ("add", "mul") and not isinstance(x, Affine):
            x, rest = rest[0], (x,)
        if not isinstance(x, Affine):
            return None
        if name == "add":
            return x.added(self._g, rest[0])
        if name in ("mul", "fma") and not isinstance(rest[0], Affine):
            scaled = x.scaled(self._g, rest[0])
            return scaled if name == "mul" else scaled.added(self._g, rest[1])
        if name == "clamp" or name in _CLAMPS:
            low, high = _CLAMPS.get(name, rest)
            if isinstance(low, int | float) and isinstance(high, int | float) and low <= high:
                return replace(x, low=low, high=high)
        return None

    def _inline(self, node: Node, op: Pointwise | Reduce) -> None:
        """Let a formula read bytes. A node that dequantised them might fuse with their maker, and store floats."""
        inner = op.prologue if isinstance(op, Reduce) else op
        terms = {i: term for i, old in enumerate(node.inputs) if not old.constant and (term := self._bytes(old))}
        if inner.compute is not F32 or not terms:
            self._copy(node)
            return
        floats = {i: self._value(old) for i, old in enumerate(node.inputs) if i not in terms}
        self._label(*node.labels)
        triples = [(t.value, operand(self._g, t.scale), operand(self._g, t.zero)) for t in terms.values()]
        inputs = [*floats.values(), *(value for triple in triples for value in triple)]

        def reading(*arguments: Any) -> list[Any]:
            remaining = iter(arguments)
            found = {i: next(remaining) for i in floats}
            for i in terms:
                real, dtype = next(remaining).dequantize(next(remaining), next(remaining)), node.inputs[i].dtype
                found[i] = real if dtype is F32 else real.to(dtype)
            return inner.formula(*(found[i] for i in range(len(found))))

        reader = replace(inner, formula=Formula.trace(reading, len(inputs)))
        results = self._g.add(replace(op, prologue=reader) if isinstance(op, Reduce) else reader, *inputs)
        self._made.update(zip(node.outputs, results, strict=True))

    def _moved_bytes(self, node: Node, inputs: Sequence[Value], zero: Any) -> Value:
        self._label(*node.labels)
        op = replace(node.op, value=int(zero)) if isinstance(node.op, Pad) else node.op
        moved = self._g.apply(op, *inputs)
        if not isinstance(op, Pad) and all(value in self._ranges for value in inputs):
            self._ranges[moved] = min(self._ranges[v][0] for v in inputs), max(self._ranges[v][1] for v in inputs)
        return moved

    def _move(self, node: Node, sources: Sequence[Term | None]) -> None:
        """Move bytes if the inputs are bytes on one grid. Else wait, in case the only reader quantises the result."""
        op, first, (old,) = node.op, sources[0], node.outputs
        terms = [term for term in sources if first and term and term[1:] == first[1:]]
        if first and len(terms) == len(sources) and len({term.value.dtype for term in terms}) == 1:
            single = all(not isinstance(factor, Value) or factor.ndim == 0 for factor in first[1:])
            if first.is_known or (single and not isinstance(op, MaxPool | Pad)):
                moved = self._moved_bytes(node, [term.value for term in terms], first.zero)
                self._hold(node, Affine((first._replace(value=moved),)))
                return
            if isinstance(op, View) and (viewed := first.viewed(self._g, op)):
                self._hold(node, Affine((viewed,)))
                return
        # Quantising first must not add a pass over more elements than the result has.
        private = all(value.node and len(self._readers[value]) == 1 for value in node.inputs)
        if len(self._readers[old]) == 1 and (
            isinstance(op, Cat) or (private and isinstance(op, Permute | Reshape | Regroup | Pad | MaxPool))
        ):
            self._moves[old] = node
        else:
            self._copy(node)

    def _quantized(self, old: Value, grid: Grid) -> Value:
        g, form, term = self._g, self._forms.get(old), self._bytes(old)
        on_bytes = grid.is_known and grid.dtype in BYTE_RANGES
        if on_bytes and old in self._moves and old not in self._made:
            node = self._moves[old]
            return self._moved_bytes(node, [self._quantized(value, grid) for value in node.inputs], grid.step(0))
        if on_bytes and term and self._is_on(term, grid):
            return term.value
        if on_bytes and form and not term:
            self._label(*form.labels, "quantize")
            result = form.quantized(g, grid)
        else:  # eager's own arithmetic, so that even ties fall alike
            source = [term.value, operand(g, term.scale), operand(g, term.zero)] if term else [self._value(old)]
            formula = quantize_formula(grid.low, grid.high)
            if term:
                plain = formula
                formula = Formula.trace(lambda *x: plain(*DEQUANTIZE(*x[:3]), *x[3:]), 5)
            self._label("quantize")
            op = Pointwise(formula, (grid.dtype,), F32)
            result = g.apply(op, *source, operand(g, grid.inverse), operand(g, grid.zero))
        self._ranges[result] = grid.low, grid.high
        return result

    def _is_on(self, term: Term, grid: Grid) -> bool:
        """Whether quantising these dequantised bytes would give them back."""
        low, high = self._ranges.get(term.value, BYTE_RANGES[term.value.dtype])
        if not term.is_known or (term.zero, term.value.dtype) != (grid.zero, grid.dtype):
            return False
        ratio = times(self._g, term.scale, grid.inverse)
        return not isinstance(ratio, Value) and abs(ratio - 1) < 1e-4 and grid.low <= low and high <= grid.high
