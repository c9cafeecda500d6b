"""A whole graph of ATen calls, lowered. What has no kernel is computed now if it can be, and is an error if not."""

import operator
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from stridewise import layout
from stridewise.compat import symbols
from stridewise.compat.schemas import Operator, operator_name
from stridewise.compat.tensors import is_plain
from stridewise.engines.dtypes import FROM_TORCH
from stridewise.errors import DTypeError, NoPlanError, ShapeError
from stridewise.ir.builders import control
from stridewise.ir.graph import Value
from stridewise.ir.ops import AsStrided
from stridewise.ir.traced import Traced
from stridewise.ir.types import DType, Shape
from stridewise.layout.space import LARGEST
from stridewise.layout.symbolic import must
from stridewise.pytorch.capture import walk
from stridewise.pytorch.export import assertions, signals
from stridewise.pytorch.export.capture import Captured, constants_of, printable
from stridewise.pytorch.export.sizes import Symbols
from stridewise.pytorch.lowering import Lowered, Lowering, objection
from stridewise.pytorch.lowering.nodes import LAYOUT_QUERIES, lower_nodes
from stridewise.pytorch.lowering.quantized import common_value, is_zero_point
from stridewise.pytorch.lowering.table import fake

aten, _COND, _WHILE = torch.ops.aten, torch.ops.higher_order.cond, torch.ops.higher_order.while_loop
_ITEM, _CHECK = aten._local_scalar_dense.default, aten._assert_scalar.default
_USUAL_NUMBER = 64  # to plan for, of a size that `item()` gives
_UNINITIALISED = ("empty", "new_empty")
_RANDOM = "it draws random numbers; is the model in eval() mode?"


def _is_random(node: Node) -> bool:
    return isinstance(node.target, Operator) and torch.Tag.nondeterministic_seeded in node.target.tags


def _is_uninitialised(node: Node) -> bool:
    return isinstance(node.target, Operator) and operator_name(node.target).startswith(_UNINITIALISED)


def _is_alias(node: Node) -> bool:
    call = node.all_input_nodes[0] if node.target is operator.getitem else node
    return isinstance(call.target, Operator) and call.target.is_view


def _is_view(node: Node) -> bool:
    """Of one tensor, and with the same elements."""
    if node.target is operator.getitem or not (_is_alias(node) and isinstance(fake(node), torch.Tensor)):
        return False
    tensors = [source for source in node.all_input_nodes if isinstance(fake(source), torch.Tensor)]
    return len(tensors) == 1 and fake(node).dtype is fake(node.args[0]).dtype and is_plain(fake(node))


def _objection(node: Node) -> str | None:
    if node.target is _ITEM and isinstance(fake(node), torch.SymFloat | float):
        return "a float cannot leave its tensor; compute with the tensor itself"
    is_number = isinstance(fake(node), symbols.SYMBOLIC | int | float)
    if is_number and (node.target in (_ITEM, *LAYOUT_QUERIES) or not isinstance(node.target, Operator)):
        return None
    if node.target in (operator.getitem, _COND, _WHILE, _CHECK) or _is_uninitialised(node) or _is_view(node):
        return None
    reason = objection(node)
    return _RANDOM if reason and _is_random(node) and "attention" not in str(node.target) else reason


def _place(node: Node) -> str:
    """The module that makes a call, and the last line of Python outside torch."""
    paths = [path for path, _ in (node.meta.get("nn_module_stack") or {}).values()]
    frames = re.findall(r'File "(.+)", line (\d+)', node.meta.get("stack_trace") or "")
    lines = [f"{file}:{line}" for file, line in frames if "/torch/" not in file and not file.startswith("<eval")]
    module = paths[-1] if paths and paths[-1] else "the model itself"
    return printable(f"{module} ({lines[-1]})" if lines else module)


def _refuse(reasons: dict[Node, str]) -> NoPlanError:
    kinds: dict[str, dict[str, None]] = {}
    for node, reason in reasons.items():
        kinds.setdefault(f"{node.target}: {reason}", {})[_place(node)] = None
    lines = [f"\n  {kind}" + "".join(f"\n    in {place}" for place in places) for kind, places in kinds.items()]
    return NoPlanError(f"export: a saved model cannot fall back on ATen, which these calls need:{''.join(lines)}")


def dtype_of(what: str, dtype: torch.dtype) -> DType:
    if dtype not in FROM_TORCH:
        raise DTypeError(f"export: {what} is {dtype}, for which stridewise has no kernels")
    return FROM_TORCH[dtype]


def _dense(x: Value) -> Lowered:
    return Lowered(x, layout.contiguous(x.shape))


class _Model:
    """What the model's graph shares with the bodies of its branches and loops."""

    def __init__(self) -> None:
        self.g, self.sizes = Lowering("cpu"), Symbols()
        self.weights: dict[Value, np.ndarray] = {}


class _Body:
    """One graph. Of its inputs, `known` has those that vary, and `values` the rest. `key` is unlike any other's."""

    def __init__(self, model: _Model, known: dict[Node, Any], values: Mapping[Node, Any], key: str = "") -> None:
        self._model, self.g, self._sizes, self._key = model, model.g, model.sizes, key
        self._known, self._values, self._varying = known, dict(values), set(known)
        self.truths: list[tuple[Value, str]] = []  # its assertions, with their messages
        for node in known:
            self._learn_sizes(node)

    def results(self, graph: Graph, outputs: Sequence[Any]) -> list[Any]:
        asserted = assertions.conditions(graph)
        for node in _to_lower(list(graph.nodes), self._varying, [*outputs, *asserted]):
            self._add(node)
            self._learn_sizes(node)
        results = [self.lowered(y) if isinstance(y, Node) else y for y in outputs]
        self.g.label = "assert"
        self.truths += [(self.g.cast(self.lowered(x).value, DType.bool), text) for x, text in asserted.items()]
        return results

    def _learn_sizes(self, node: Node) -> None:
        """Of the symbols that torch has made for sizes from data."""
        theirs, ours = fake(node), self._known.get(node)
        if isinstance(theirs, torch.Tensor) and isinstance(ours, Lowered):
            self._sizes.bind(theirs.shape, ours.value.shape)
        elif isinstance(theirs, torch.SymInt):
            self._sizes.bind([theirs], [ours])

    def _value(self, wanted: Node) -> Any:
        """Eager's result for a node that depends on no input."""
        if wanted not in self._values:
            missing = {wanted, *walk.sources(wanted, through=lambda source: source not in self._values)}
            for node in sorted(missing - self._values.keys()):
                self._values[node] = self._computed(node)
        return self._values[wanted]

    def _computed(self, node: Node) -> Any:
        args, kwargs = map_arg((node.args, node.kwargs), self._values.__getitem__)
        assert callable(node.target)
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            result = node.target(*args, **kwargs)
        return result.zero_() if _is_uninitialised(node) else result

    def _constant(self, node: Node) -> Any:
        tensor = self._value(node)
        if not isinstance(tensor, torch.Tensor):
            return tensor
        dtype, eager = dtype_of("a constant of the model", tensor.dtype), self._sizes.layout(tensor)
        if is_zero_point(node) and (number := common_value(tensor)) is not None:
            return Lowered(self.g.full(eager.shape, number, dtype), eager)
        by_stride = tensor.permute(sorted(range(tensor.ndim), key=lambda dim: -eager.strides[dim]))
        dense = tensor if by_stride.is_contiguous() else tensor.contiguous()
        value = self.g.input(self._sizes.layout(dense), dtype, constant=True)
        self._model.weights[value] = (dense.view(torch.int16) if dtype is DType.bfloat16 else dense).numpy(force=True)
        return Lowered(value, eager)

    def lowered(self, node: Node) -> Any:
        if node not in self._known:
            self._known[node] = self._constant(node)
        return self._known[node]

    def _add(self, node: Node) -> None:
        if _is_uninitialised(node):
            eager, dtype = self._sizes.layout(fake(node)), dtype_of("an empty tensor", fake(node).dtype)
            self._known[node] = Lowered(self.g.full(eager.shape, 0, dtype), eager)
        elif node.target is _COND:
            self._known[node] = self._branch(node, *node.args)  # type: ignore[arg-type]
        elif node.target is _WHILE:
            self._known[node] = self._loop(node, *node.args)  # type: ignore[arg-type]
        elif node.target is _ITEM:
            self._known[node] = self._item(node)
        elif node.target is _CHECK:
            if not must(self._argument(node.args[0])):
                raise ShapeError(f"export: an assertion of the model fails: {printable(node.args[1])}")
        elif signals.takes(node):
            self.g.key = self._key + node.name
            self._known[node] = signals.lower(self.g, node, *self._argument((node.args, node.kwargs)))
        elif _is_view(node) and objection(node):
            self._known[node] = Lowered(self._strided(node), self._sizes.layout(fake(node)))
        else:
            for source in node.all_input_nodes:
                self.lowered(source)
            self.g.key = self._key + node.name
            lower_nodes(self.g, [node], self._known)

    def _argument(self, argument: Any) -> Any:
        return map_arg(argument, self.lowered)

    def _strided(self, node: Node) -> Value:
        """A view that has no rule, by the strides that ATen gives it."""
        source = node.all_input_nodes[0]
        if node.target is aten.as_strided.default:  # it addresses the memory under all earlier views
            while _is_alias(source):
                source = source.all_input_nodes[0]
            (x, given), result = self.lowered(source), fake(node)
        else:
            x, like = self.lowered(source).value, fake(source)
            given, (args, kwargs) = layout.contiguous(x.shape), map_arg((node.args[1:], node.kwargs), fake)
            with like.fake_mode, symbols.any_size():
                result = node.target(like.new_empty(like.shape), *args, **kwargs)  # type: ignore[operator]
        return self.g.apply(AsStrided(given, self._sizes.layout(result), self._sizes(result.storage_offset())), x)

    def _item(self, node: Node) -> Any:
        x, key = self._argument(node.args[0]).value, self._key + node.name
        self.g.label = "item"
        if x.dtype is DType.bool:
            return control.size_from(self.g, x, key, 1, 0, 1) != 0
        low, high = symbols.bounds_of(fake(node)) if isinstance(fake(node), torch.SymInt) else (None, None)
        low, high = -LARGEST if low is None else max(low, -LARGEST), LARGEST if high is None else min(high, LARGEST)
        return control.size_from(self.g, x, key, _USUAL_NUMBER, low, high)

    def _inner(self, name: Node, operands: Sequence[Any]) -> Callable[..., tuple[list[Any], list[tuple[Value, str]]]]:
        """A function that lowers a body, for its state. It gives the results and the assertions."""
        module: GraphModule = self._values[name]
        places, results = module.graph.find_nodes(op="placeholder"), module.graph.output_node().args[0]
        pairs = list(zip(places[len(places) - len(operands) :], operands, strict=True))
        known = {place: self.lowered(x) for place, x in pairs if x in self._varying}
        values = {place: map_arg(x, self._value) for place, x in pairs if place not in known} | constants_of(module)

        def lower(state: Sequence[Value] = (), key: str = "") -> Any:
            given = known | dict(zip(places, map(_dense, state), strict=False))
            body = _Body(self._model, given, values, f"{self._key}{name.name}{key}.")
            outputs = body.results(module.graph, results if isinstance(results, Sequence) else [results])
            return outputs, body.truths

        return lower

    def _tensors(self, node: Node, results: Sequence[Any]) -> list[Value]:
        if not all(isinstance(y, Lowered) for y in results):
            raise _refuse({node: "its results and its state must be tensors"})
        return [y.value for y in results]

    def _all(self, truths: Sequence[tuple[Value, str]], message: str) -> Value:
        """Whether the assertions with this message hold. Each is on one element."""
        result = self.g.literal(True, DType.bool)
        for truth in (self.g.reshape(truth, ()) for truth, text in truths if text == message):
            result = self.g.map(lambda a, b: a & b, result, truth, dtype=DType.bool)
        return result

    def _branch(self, node: Node, test: Any, then: Node, otherwise: Node, operands: Sequence[Any]) -> list[Lowered]:
        messages = assertions.messages(self._values[then], self._values[otherwise])

        def build(lower: Callable[..., Any]) -> Callable[[], list[Value]]:
            def run() -> list[Value]:
                results, truths = lower()
                return self._tensors(node, results) + [self._all(truths, message) for message in messages]

            return run

        builds, test = [build(self._inner(side, operands)) for side in (then, otherwise)], self._argument(test)
        self.g.label = "cond"
        test = self.g.cast(test.value, DType.bool) if isinstance(test, Lowered) else test
        return self._without_truths(control.branch(self.g, test, self._key + node.name, *builds), messages)

    def _loop(self, node: Node, test: Node, body: Node, state: Sequence[Any], others: Sequence[Any]) -> list[Lowered]:
        g, messages = self.g, assertions.messages(self._values[test], self._values[body])
        tested, step = self._inner(test, others), self._inner(body, others)

        def checked(values: list[Value], truths: list[tuple[Value, str]], key: str) -> tuple[Value, list[Value]]:
            """Whether to go on, and the state with the assertions after it."""
            (go,), more = tested(values, key)
            held = [self._all(truths + more, message) for message in messages]
            go = go.value if isinstance(go, Lowered) else g.cast(g.literal(go, DType.int64), DType.bool)
            return self._all([(x, "") for x in (go, *held)], ""), values + held

        def turn(_: Any, values: list[Value]) -> tuple[Value, list[Value], list[Value]]:
            results, truths = step(values[: len(state)])
            return *checked(self._tensors(node, results), truths, " again"), []

        go, first = checked(self._tensors(node, self._argument(state)), [], "")
        g.label = "while_loop"
        return self._without_truths(control.loop(g, self._key + node.name, turn, first, go=go), messages)

    def _without_truths(self, results: Sequence[Value], messages: Sequence[str]) -> list[Lowered]:
        count = len(results) - len(messages)
        self.truths += zip(results[count:], messages, strict=True)
        return list(map(_dense, results[:count]))


def _to_lower(nodes: Sequence[Node], varying: set[Node], outputs: Collection[Any]) -> list[Node]:
    """The calls that become kernels. The rest are not needed, or are constant and have none. `varying` grows."""
    calls, folded, reasons = [node for node in nodes if node.op == "call_function"], set(), {}
    for node in calls:
        reason = _objection(node)
        if reason == _RANDOM or node.target in (_COND, _WHILE) or not varying.isdisjoint(node.all_input_nodes):
            varying.add(node)
            reasons[node] = None if signals.takes(node) else reason
        elif reason or node.target is _ITEM or (node.target is operator.getitem and node.args[0] in folded):
            folded.add(node)
    needed = {*outputs, *(node for node in calls if node.target in (_CHECK, _COND, _WHILE))}  # these may fail a call
    for node in reversed(calls):
        if node in needed and node not in folded:
            needed.update(node.all_input_nodes)
    if refused := {node: reason for node, reason in reasons.items() if reason and node in needed}:
        raise _refuse(refused)
    return [node for node in calls if node in needed and node not in folded]


def lowered(captured: Captured, shapes: Sequence[Shape] | None = None) -> Traced:
    """For inputs of these shapes, which may be open; by default the captured ones."""
    model, inputs, shapes = _Model(), {}, shapes or list(map(tuple, captured.shapes))
    for (node, name), shape in zip(captured.inputs.items(), shapes, strict=True):
        inputs[node] = _dense(model.g.input(layout.contiguous(shape), dtype_of(f"input {name!r}", fake(node).dtype)))
    model.sizes.equalities(captured.shapes, shapes)
    for node, name in captured.outputs:
        dtype_of(f"output {name!r}", fake(node).dtype)
    body = _Body(model, inputs, captured.constants)
    results = [y.value for y in body.results(captured.graph, [node for node, _ in captured.outputs])]
    for value in (*results, *(truth for truth, _ in body.truths)):
        model.g.output(value, layout.contiguous(value.shape))
    names = list(captured.inputs.values()), [name for _, name in captured.outputs]
    return Traced(model.g, model.weights, *names, [message for _, message in body.truths])
