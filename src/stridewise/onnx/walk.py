"""Applies the rules to a file's nodes, through its functions and branches, and gathers all that is refused."""

import contextlib
import dataclasses
import functools
import math
from collections import ChainMap
from collections.abc import Callable, Hashable, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

import onnx
from onnx import checker, defs, helper, shape_inference

from stridewise import layout
from stridewise.errors import DTypeError, Error, FormatError, ShapeError, UnsupportedError
from stridewise.ir.builders.control import RankError
from stridewise.ir.folding import NeverComputed
from stridewise.ir.graph import Value
from stridewise.ir.types import DType
from stridewise.layout.space import Space
from stridewise.layout.symbolic import known, typical
from stridewise.onnx import rules  # noqa: F401  (fills the table)
from stridewise.onnx.definitions import DEFINED, definition
from stridewise.onnx.file import Body, File, Node, Reference
from stridewise.onnx.reading import Reading, check_shape
from stridewise.onnx.table import MAX_INTS, MICROSOFT, OPSETS, RULES, Rule
from stridewise.onnx.tensors import CODES, DTYPES, MAX_RANK, Stored, type_name


class Unknown:
    """A tensor that could not be built. `constant` says whether it would have been one."""

    def __init__(self, constant: bool) -> None:
        self.constant = constant


Tensor = Value | Unknown
Operands = Sequence[Tensor | None]  # None is an optional input that was left out
_MOST_COMPARED = 256  # elements of a tensor among a node's attributes
_MOST_FORKS = 64  # each has all that follows it twice


class _Frame(NamedTuple):
    """What a body is walked with."""

    scope: MutableMapping[Any, Any]  # tensors by name, and nodes' results by `_twin_key`
    opsets: Mapping[str, int]
    arguments: Mapping[str, Any] = {}  # the attributes that the function around it was called with
    callers: tuple[Node, ...] = ()

    def within(self, names: Mapping[str, Any]) -> "_Frame":
        return self._replace(scope=ChainMap(dict(names), self.scope))


Rest = Callable[[list[Tensor]], list[Tensor]]  # from some results, walks on to those of a body further out


def _as_they_are(results: list[Tensor]) -> list[Tensor]:
    return results


@functools.cache
def _schema(name: str, opset: int) -> defs.OpSchema:
    newest = defs.onnx_opset_version()
    if opset > newest:
        raise UnsupportedError(f"opset {opset} is newer than {newest}, the last that the installed onnx knows")
    if not defs.has(name, opset):
        raise UnsupportedError(f"opset {opset} has no such operator")
    schema = defs.get_schema(name, opset)
    if opset < OPSETS.start and schema.since_version != defs.get_schema(name, OPSETS.start).since_version:
        raise UnsupportedError(f"opset {opset} is older than {OPSETS.start}; onnx.version_converter can raise it")
    if schema.since_version > OPSETS[-1]:
        raise UnsupportedError(f"its definition in opset {schema.since_version} is newer than this stridewise")
    return schema


@functools.cache
def _input_types(name: str, opset: int) -> list[tuple[str | None, frozenset[str]]]:
    return [
        (formal.type_str if formal.is_homogeneous else None, frozenset(formal.types))
        for formal in _schema(name, opset).inputs
    ]


def _check_types(name: str, opset: int, operands: Sequence[Value | None]) -> None:
    formals = _input_types(name, opset)
    bound: dict[str, DType] = {}
    for position, x in enumerate(operands):
        if x is not None:
            variable, allowed = formals[min(position, len(formals) - 1)]
            if f"tensor({type_name(CODES[x.dtype])})" not in allowed:
                raise DTypeError(f"input {position} may not be {x.dtype} in opset {opset}")
            if variable and bound.setdefault(variable, x.dtype) is not x.dtype:
                raise DTypeError(f"its inputs must have one type, but are {bound[variable]} and {x.dtype}")


def _check_form(node: Node, opset: int) -> None:
    """The numbers of inputs and outputs, and the attributes' types.

    The checker would look for tensors' files too, and rejects a definition that a later opset has replaced.
    """
    is_plain = not any(a.type in (a.TENSOR, a.GRAPH) for a in node.proto.attribute)
    if is_plain and not _schema(node.proto.op_type, opset).deprecated:
        context = checker.C.CheckerContext()
        context.ir_version, context.opset_imports = onnx.IR_VERSION, {"": opset}
        plain = onnx.NodeProto()
        plain.CopyFrom(node.proto)
        plain.domain = ""
        if not any(plain.output[1:]):
            del plain.output[1:]
        checker.check_node(plain, context)


def _twin_key(node: Node, operands: Operands, attributes: Mapping[str, Any]) -> Hashable:
    """What nodes that compute the same have in common, so that one is built. Exporters may repeat a whole net.

    Quantisers repeat a DequantizeLinear on purpose, so that each of its readers can take in its own.
    """

    def spelled(attribute: Any) -> Hashable:
        if not isinstance(attribute, Stored | Body):
            return repr(attribute)
        with contextlib.suppress(Error):  # the rule will say what is wrong
            if isinstance(attribute, Stored) and math.prod(attribute.proto.dims) <= _MOST_COMPARED:
                return attribute.code, attribute.array.shape, attribute.array.tobytes()
        return attribute

    if node.proto.op_type == "DequantizeLinear":
        return node
    settings = frozenset((name, spelled(attribute)) for name, attribute in attributes.items())
    return node.function_key, tuple(operands), settings, tuple(map(bool, node.proto.output))


class Walk:
    def __init__(self, file: File, g: Reading) -> None:
        self._file, self._g = file, g
        self._refused: dict[tuple[str, str], list[str]] = {}  # nodes' names, by operator and reason
        self._branches: tuple[Body, ...] = ()  # around the node at hand, which may lie after them in the file
        self._forks: list[str] = []
        self._space = Space.current()

    def refuse(self, kind: str, name: str, reason: str) -> None:
        self._refused.setdefault((kind, reason), []).append(name)

    def outputs(self, inputs: Sequence[Tensor]) -> list[Value]:
        """Those of the whole model, or one error with every refusal."""
        main = self._file.main
        scope = dict(zip(main.inputs, inputs, strict=True))
        for name, x in scope.items():
            try:
                check_shape(x.shape if isinstance(x, Value) else ())
            except UnsupportedError as reason:
                self.refuse("input", repr(name), str(reason))
                scope[name] = Unknown(constant=False)
        try:
            results = self._body(main, _Frame(scope, main.opsets))
        except RankError as reason:
            self.refuse("If node", self._forks[-1], str(reason))
            results = [Unknown(constant=False)] * len(main.outputs)
        except (FormatError, UnsupportedError):
            raise
        except Error as error:
            raise type(error)(f"{self._file.path}: {error}") from error
        if self._space:
            self._space.place = ""
        for name, y in zip(main.outputs, results, strict=True):
            if isinstance(y, Value) and y in self._g.widened:
                self.refuse("output", repr(name), f"stridewise has no kernels for the type {self._g.widened[y]}")
        if self._refused:
            lines = [
                f"{kind} {', '.join(dict.fromkeys(names))}: {why}." for (kind, why), names in self._refused.items()
            ]
            raise UnsupportedError("\n  ".join([f"{self._file.path} has what stridewise cannot run:", *lines]))
        return [y for y in results if isinstance(y, Value)]

    def _body(self, body: Body, frame: _Frame, rest: Rest = _as_they_are) -> list[Tensor]:
        needed = {*body.outputs, *(name for node in body.nodes for name in node.reads)}
        for name in filter(needed.__contains__, body.stored):
            try:
                frame.scope[name] = self._g.constant(body.stored[name])
            except UnsupportedError as reason:
                self.refuse("initializer", repr(name), str(reason))
                frame.scope[name] = Unknown(constant=True)

        def keep(node: Node, frame: _Frame, results: list[Tensor]) -> None:
            if needed.intersection(node.proto.output[len(results) :]):
                self._refuse_node(node, frame, f"only its first {len(results)} output(s) can be computed")
            frame.scope.update(dict.fromkeys(node.proto.output, Unknown(constant=True)))
            frame.scope.update(zip(node.proto.output, results, strict=False))

        def after(index: int, frame: _Frame, results: list[Tensor]) -> list[Tensor]:
            keep(body.nodes[index], frame := frame.within({}), results)
            return onwards(index + 1, frame)

        def onwards(start: int, frame: _Frame) -> list[Tensor]:
            """Where branches on data give tensors of different ranks, each takes in the nodes that follow."""
            g = self._g
            for index, node in enumerate(body.nodes[start:], start):
                count, read = len(g.nodes), dict(g.read)
                try:
                    keep(node, frame, self._applied(node, frame, _as_they_are))
                    continue
                except RankError:
                    self._forks.append(self._name(node, frame))
                    if len(self._forks) > _MOST_FORKS or self._refused:
                        raise
                g.nodes, g.read = g.nodes[:count], read
                results = self._applied(node, frame, functools.partial(after, index, frame))
                return [Unknown(constant=False)] * len(body.outputs) if self._refused else results
            return rest([frame.scope[name] for name in body.outputs])

        return onwards(0, frame)

    def _applied(self, node: Node, frame: _Frame, rest: Rest) -> list[Tensor]:
        operands = [frame.scope[name] if name else None for name in node.proto.input]
        given = {k: frame.arguments.get(v.name) if isinstance(v, Reference) else v for k, v in node.attributes.items()}
        attributes = {name: value for name, value in given.items() if value is not None}

        def returned(results: list[Tensor]) -> list[Tensor]:
            if None in results:
                name = self._name(node, frame)
                raise self._file.damaged(f"the function of node {name} returns an input that it was not given")
            return rest(results)

        function = self._file.functions.get(node.function_key)
        if not (function or node.domain) and node.proto.op_type in DEFINED:
            if any(isinstance(x, Unknown) for x in operands):
                return self._stand_ins(node, operands, 0)
            proto = node.proto  # with the values of attributes that refer to a caller's
            plain = helper.make_node(proto.op_type, proto.input, proto.output, **attributes)
            defined = definition(plain, frame.opsets.get("", 0), operands)
            function = defined and self._file.function(defined)
        if function:
            scope = dict.fromkeys(function.inputs) | dict(zip(function.inputs, operands, strict=False))
            inner = _Frame(scope, function.opsets, {**function.defaults, **attributes}, (*frame.callers, node))
            return self._body(function, inner, returned)
        if node.branches:
            self._g.walk = functools.partial(self._walked, frame, rest)
        if (twin := _twin_key(node, operands, attributes)) in frame.scope:
            return frame.scope[twin]
        count = len(self._g.nodes)
        if isinstance(built := self._node(node, frame, operands, attributes), Body):
            return self._body(built, frame.within({}), rest)
        if built is not None:
            if not node.branches and not any(made.op.varies for made in self._g.nodes[count:]):
                frame.scope[twin] = built
            return built
        for branch in node.branches:  # they may hold more to refuse
            self._body(branch, frame.within(dict.fromkeys(branch.inputs, Unknown(constant=False))))
        return self._stand_ins(node, operands, frame.opsets.get(node.domain, 0))

    def _walked(self, frame: _Frame, rest: Rest, body: Body, inputs: Sequence[Value]) -> list[Value]:
        """A body that may not run, so that nothing outside it may count on what it reads."""
        g = self._g
        outer = self._branches, g.read, g.label, g.opset, g.key, g.results
        self._branches, g.read = (*self._branches, body), dict(g.read)
        try:
            results = self._body(body, frame.within(dict(zip(body.inputs, inputs, strict=True))), rest)
        finally:
            self._branches, g.read, g.label, g.opset, g.key, g.results = outer
            if self._space:
                self._space.place = g.key
        if self._refused:
            raise NeverComputed
        return [g.tensor(y) for y in results if isinstance(y, Value)]

    def _name(self, node: Node, frame: _Frame) -> str:
        return " in ".join(
            repr(proto.name) if proto.name else f"that makes {next(filter(None, proto.output))!r}"
            for proto in (each.proto for each in (node, *frame.callers[-1:]))
        )

    def _kind(self, node: Node) -> str:
        return repr(f"{node.domain}.{node.proto.op_type}".lstrip("."))[1:-1] + " node"

    def _refuse_node(self, node: Node, frame: _Frame, reason: str) -> None:
        self.refuse(self._kind(node), self._name(node, frame), reason)

    def _node(
        self, node: Node, frame: _Frame, operands: Operands, attributes: Mapping[str, Any]
    ) -> list[Tensor] | Body | None:
        """Its results, or the branch that gives them; None if it is not built."""
        name, opset = node.proto.op_type, frame.opsets.get(node.domain, 0)
        way = self._branches, frame.callers, node
        if not node.domain and str(name).endswith("LayerNormalization") and not defs.has(name, opset):
            node = dataclasses.replace(node, domain=MICROSOFT)  # ONNX Runtime writes these of its own with no domain
        entry = RULES.get((node.domain, name))
        try:
            if entry is None:
                raise UnsupportedError("the operator is not supported")
            if not node.domain:
                _schema(node.proto.op_type, opset)
            if objections := entry.objections(attributes) + self._unfit_operands(node, entry, operands):
                raise UnsupportedError("; ".join(objections))
            if not any(isinstance(x, Unknown) for x in operands):
                self._g.key = self._file.title(way, f"{self._kind(node)} {self._name(node, frame)}")
                return self._build(node, entry, operands, attributes, opset)  # type: ignore[arg-type]
        except NeverComputed:
            pass
        except UnsupportedError as reason:
            if isinstance(reason, RankError) and node.proto.op_type == "If":
                raise
            self._refuse_node(node, frame, str(reason))
        except FormatError:
            raise
        # Rules leave it to Python and NumPy to notice a setting that no valid file has, such as a stride of 0.
        except (Error, checker.ValidationError, ArithmeticError, LookupError, TypeError, ValueError) as error:
            if not self._refused:  # else it may only follow from a refusal
                shapes = ", ".join(str(x) for x in operands if x is not None)
                where = f"{self._kind(node)} {self._name(node, frame)} on {shapes or 'no inputs'}"
                if isinstance(error, Error):
                    raise type(error)(f"{where}: {error}") from error
                cause = None if isinstance(error, checker.ValidationError) else error  # that one quotes names raw
                raise self._file.damaged(f"{where} is not valid: {str(error).splitlines()[0]!r}") from cause
        return None

    def _is_known(self, x: Tensor) -> bool:
        return self._g.is_known(x) if isinstance(x, Value) else x.constant

    def _unfit_operands(self, node: Node, entry: Rule, operands: Operands) -> list[str]:
        found = []
        for position, (name, x) in enumerate(zip(node.proto.input, operands, strict=True)):
            if x is not None and entry.needs_known(position) and not self._is_known(x):
                found.append(f"its {entry.parameters[position]} ({name!r}) depends on the values of the model's inputs")
            if isinstance(x, Value) and entry.needs_list(position) and known(x.numel > MAX_INTS):
                found.append(f"its {entry.parameters[position]} has {x.numel} entries, above the limit of {MAX_INTS}")
            if isinstance(x, Value) and x in self._g.widened and not entry.widens:
                found.append(f"stridewise has no kernels for the type {self._g.widened[x]}")
        return list(dict.fromkeys(found))

    def _build(
        self, node: Node, entry: Rule, operands: Sequence[Value | None], attributes: Mapping[str, Any], opset: int
    ) -> list[Tensor] | Body:
        g = self._g
        if not node.domain:
            _check_form(node, opset)
            _check_types(node.proto.op_type, opset, [None if x in g.widened else x for x in operands])
        g.label, g.opset, g.results = node.proto.op_type, opset, list(map(bool, node.proto.output))
        if self._space:
            self._space.place = g.key
        inputs: list[Any] = list(operands)
        for position, (x, parameter) in enumerate(zip(operands, entry.parameters, strict=False)):
            if x is not None and parameter in entry.known:
                inputs[position] = g.array(x)
            elif x is not None and parameter in entry.sizes:
                inputs[position] = g.sizes(x, parameter, entry.sizes[parameter])
        results = entry.build(g, *inputs, **attributes)
        if isinstance(results, Body) and results.inputs:
            raise ShapeError("a branch takes no inputs")
        return [results] if isinstance(results, Value) else results if isinstance(results, Body) else list(results)

    def _stand_ins(self, node: Node, operands: Operands, opset: int) -> list[Tensor]:
        """For the results of a node that was not built. With their shapes, the nodes that follow can be tried too."""
        constant = node.proto.op_type in ("Shape", "Size") or all(x is None or self._is_known(x) for x in operands)
        constant &= not node.branches
        found: dict[str, onnx.TypeProto] = {}
        if not node.domain and not any(isinstance(x, Unknown) for x in operands):
            types = {
                name: helper.make_tensor_type_proto(CODES[x.dtype], typical(x.shape))
                for name, x in zip(node.proto.input, operands, strict=True)
                if isinstance(x, Value)
            }
            faults = (shape_inference.InferenceError, checker.ValidationError, TypeError, ValueError, RuntimeError)
            with contextlib.suppress(*faults):
                found = shape_inference.infer_node_outputs(_schema(node.proto.op_type, opset), node.proto, types)

        def stand_in(name: str) -> Tensor:
            tensor = found.get(name, onnx.TypeProto()).tensor_type
            shape = [dim.dim_value for dim in tensor.shape.dim]
            is_known = tensor.HasField("shape") and min(shape, default=1) > 0 and len(shape) <= MAX_RANK
            if tensor.elem_type not in DTYPES or not is_known:
                return Unknown(constant)
            return self._g.input(layout.contiguous(shape), DTYPES[tensor.elem_type], constant)

        return list(map(stand_in, node.proto.output))
