"""A whole graph of ATen calls, lowered. What has no kernel is computed now if it can be, and is an error if not."""

import operator
import re
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch
from torch.fx import Node
from torch.fx.node import map_arg

from stridewise import layout
from stridewise.compat.schemas import Operator, operator_name
from stridewise.compat.tensors import is_plain
from stridewise.engines.dtypes import FROM_TORCH
from stridewise.errors import DTypeError, NoPlanError
from stridewise.ir.graph import Value
from stridewise.ir.ops import AsStrided
from stridewise.ir.traced import Traced
from stridewise.ir.types import DType
from stridewise.layout import Layout
from stridewise.pytorch.capture import walk
from stridewise.pytorch.export import assertions
from stridewise.pytorch.export.capture import Captured, printable
from stridewise.pytorch.lowering import Lowered, Lowering, objection
from stridewise.pytorch.lowering.nodes import lower_nodes
from stridewise.pytorch.lowering.quantized import common_value, is_zero_point
from stridewise.pytorch.lowering.table import fake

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
    return len(node.all_input_nodes) == 1 and fake(node).dtype is fake(node.args[0]).dtype and is_plain(fake(node))


def _objection(node: Node) -> str | None:
    if node.target is operator.getitem or _is_uninitialised(node) or _is_view(node):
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


def _layout(tensor: torch.Tensor) -> Layout:
    return Layout(tuple(tensor.shape), tuple(tensor.stride()))


class _Whole:
    def __init__(self, captured: Captured) -> None:
        self.g = Lowering("cpu")
        self.weights: dict[Value, np.ndarray] = {}
        self._known: dict[Node, Any] = {}
        self._values = dict(captured.constants)
        for node, name in captured.inputs.items():
            source = layout.contiguous(tuple(fake(node).shape))
            self._known[node] = Lowered(self.g.input(source, dtype_of(f"input {name!r}", fake(node).dtype)), source)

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
        dtype, eager = dtype_of("a constant of the model", tensor.dtype), _layout(tensor)
        if is_zero_point(node) and (number := common_value(tensor)) is not None:
            return Lowered(self.g.full(eager.shape, number, dtype), eager)
        by_stride = tensor.permute(sorted(range(tensor.ndim), key=lambda dim: -eager.strides[dim]))
        dense = tensor if by_stride.is_contiguous() else tensor.contiguous()
        value = self.g.input(_layout(dense), dtype, constant=True)
        self.weights[value] = (dense.view(torch.int16) if dtype is DType.bfloat16 else dense).numpy(force=True)
        return Lowered(value, eager)

    def lowered(self, node: Node) -> Any:
        if node not in self._known:
            self._known[node] = self._constant(node)
        return self._known[node]

    def add(self, node: Node) -> None:
        if _is_uninitialised(node):
            result = fake(node)
            zeros = self.g.full(tuple(result.shape), 0, dtype_of("an empty tensor", result.dtype))
            self._known[node] = Lowered(zeros, _layout(result))
            return
        for source in node.all_input_nodes:
            self.lowered(source)
        if _is_view(node) and objection(node):
            self._known[node] = Lowered(self._strided(node), _layout(fake(node)))
        else:
            lower_nodes(self.g, [node], self._known)

    def _strided(self, node: Node) -> Value:
        """A view that has no rule, by the strides that ATen gives it."""
        (source,) = node.all_input_nodes
        if node.target is torch.ops.aten.as_strided.default:  # it addresses the memory under all earlier views
            while _is_alias(source):
                source = source.all_input_nodes[0]
            (x, given), result = self.lowered(source), fake(node)
        else:
            x = self.lowered(source).value
            given = layout.contiguous(x.shape)
            result = node.target(torch.empty(x.shape, device="meta"), *node.args[1:], **node.kwargs)  # type: ignore[operator]
        return self.g.apply(AsStrided(given, _layout(result), result.storage_offset()), x)


def _to_lower(nodes: Sequence[Node], inputs: Collection[Node], outputs: Collection[Node]) -> list[Node]:
    """The calls that become kernels. The rest are not needed, or are constant and have none."""
    calls = [node for node in nodes if node.op == "call_function"]
    varying, folded, reasons = set(inputs), set(), {}
    for node in calls:
        reason = _objection(node)
        if reason == _RANDOM or not varying.isdisjoint(node.all_input_nodes):
            varying.add(node)
            reasons[node] = reason
        elif reason or (node.target is operator.getitem and node.args[0] in folded):
            folded.add(node)
    needed = set(outputs)
    for node in reversed(calls):
        if node in needed and node not in folded:
            needed.update(node.all_input_nodes)
    if refused := {node: reason for node, reason in reasons.items() if reason and node in needed}:
        raise _refuse(refused)
    return [node for node in calls if node in needed and node not in folded]


def lowered(captured: Captured) -> Traced:
    whole, outputs = _Whole(captured), [node for node, _ in captured.outputs]
    asserted = assertions.conditions(captured.graph)
    for node in _to_lower(list(captured.graph.nodes), captured.inputs, [*outputs, *asserted]):
        whole.add(node)
    values = [whole.lowered(node).value for node in outputs]
    whole.g.label = "assert"
    values += [whole.g.cast(whole.lowered(node).value, DType.bool) for node in asserted]
    for value in values:
        whole.g.output(value, layout.contiguous(value.shape))
    names = list(captured.inputs.values()), [name for _, name in captured.outputs]
    return Traced(whole.g, whole.weights, *names, list(asserted.values()))
