"""An ONNX file as checked Python values: graphs whose nodes are needed and in order, and local functions."""

from __future__ import annotations

import graphlib
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import onnx
from google.protobuf.message import DecodeError
from onnx import AttributeProto, helper

from stridewise.errors import FileError, FormatError, UnsupportedError
from stridewise.onnx.tensors import Stored, check_not_pointer

MAX_FILE_BYTES = 1 << 31  # protobuf's own limit; larger models keep their weights outside
MAX_NODES = 200_000  # with every call of a local function written out
MAX_NESTING = 64  # of calls and branches


class Reference(NamedTuple):
    """In a function, an attribute that takes the value of the caller's."""

    name: str


@dataclass(eq=False)
class Node:
    proto: onnx.NodeProto
    domain: str
    attributes: dict[str, Any]

    @property
    def branches(self) -> list[Body]:
        return [value for value in self.attributes.values() if isinstance(value, Body)]

    @property
    def reads(self) -> list[str]:
        """Its inputs, and what its branches take from the graph around them."""
        return [*filter(None, self.proto.input), *(name for body in self.branches for name in body.captured)]

    @property
    def function_key(self) -> tuple[str, str, str]:
        return self.domain, self.proto.op_type, self.proto.overload


@dataclass(eq=False)
class Body:
    """A graph, a branch or a local function."""

    inputs: Sequence[str]
    outputs: Sequence[str]
    nodes: list[Node]
    stored: dict[str, Stored]
    captured: list[str]  # names that it reads and does not define
    vectors: Collection[str] = ()  # the inputs that are declared to have one dimension
    opsets: dict[str, int] = field(default_factory=dict)
    defaults: dict[str, Any] = field(default_factory=dict)  # of a function's attributes


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _opsets(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {_domain(entry.domain): entry.version for entry in imports}


class File:
    """`content` stands for what is at `path`, if it has been read already or never lay there."""

    def __init__(self, path: Path, content: bytes | None = None) -> None:
        self.path = path
        self.tensors: list[Stored] = []
        self.proto = model = self._parsed(content)
        self.graph = model.graph
        self.metadata = {entry.key: entry.value for entry in model.metadata_props}
        self.main = self._graph(model.graph)
        self.main.opsets = _opsets(model.opset_import)
        self.functions = {(_domain(f.domain), f.name, f.overload): self.function(f) for f in model.functions}
        for body in (self.main, *self.functions.values()):
            if body.captured:
                raise self.damaged(f"nothing defines the tensor {body.captured[0]!r}")
        self._sizes: dict[Body, int] = {}
        self._titles: dict[Hashable, str] = {}
        self._title_counts = Counter[str]()
        if self._size(self.main, 0) > MAX_NODES:
            raise UnsupportedError(f"{path} has more than {MAX_NODES} nodes, counting each call of a function in full")

    @property
    def data_files(self) -> set[Path]:
        """Every file of external data that it names, with links resolved."""
        return {path for tensor in self.tensors if (path := tensor.data_file)}

    def title(self, way: Hashable, name: str) -> str:
        """`name`, with a number if another node has had it. `way` tells one use of a node from all others."""
        if way not in self._titles:
            self._title_counts[name] += 1
            self._titles[way] = name + f" ({self._title_counts[name]})" * (self._title_counts[name] > 1)
        return self._titles[way]

    def damaged(self, cause: str) -> FormatError:
        return FormatError(f"{self.path} is damaged, or is not an ONNX model: {cause}")

    def _parsed(self, content: bytes | None) -> onnx.ModelProto:
        try:
            if (self.path.stat().st_size if content is None else len(content)) > MAX_FILE_BYTES:
                raise self.damaged("it is larger than the format's limit of 2 GiB")
            if content is None:
                check_not_pointer(self.path)
            model = onnx.load_model_from_string(self.path.read_bytes() if content is None else content)
        except OSError as error:
            raise FileError.of(error, "read", str(self.path)) from None
        except DecodeError as error:
            raise self.damaged("it cannot be decoded, and may have been cut short") from error
        if not model.graph.output or not model.opset_import:
            raise self.damaged("it lacks a graph with outputs, or an opset, and may have been cut short")
        return model

    def _stored(self, tensor: onnx.TensorProto) -> Stored:
        self.tensors.append(Stored(tensor, self.path))
        return self.tensors[-1]

    def _graph(self, graph: onnx.GraphProto) -> Body:
        if graph.sparse_initializer:
            name = graph.sparse_initializer[0].values.name
            raise UnsupportedError(f"{self.path}: stridewise does not read sparse initializers, such as {name!r}")
        stored = {tensor.name: self._stored(tensor) for tensor in graph.initializer}
        inputs = [port.name for port in graph.input if port.name not in stored]
        body = self._body(inputs, [port.name for port in graph.output], graph.node, stored)
        body.vectors = {port.name for port in graph.input if len(port.type.tensor_type.shape.dim) == 1}
        return body

    def function(self, function: onnx.FunctionProto) -> Body:
        body = self._body(function.input, function.output, function.node, {})
        body.opsets = self.main.opsets | _opsets(function.opset_import)
        body.defaults = {attribute.name: self._attribute(attribute) for attribute in function.attribute_proto}
        return body

    def _attribute(self, attribute: AttributeProto) -> Any:
        if attribute.ref_attr_name:
            return Reference(attribute.ref_attr_name)
        if attribute.type == AttributeProto.TENSOR:
            return self._stored(attribute.t)
        if attribute.type == AttributeProto.GRAPH:
            return self._graph(attribute.g)
        value = helper.get_attribute_value(attribute)
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    def _body(
        self, inputs: Sequence[str], outputs: Sequence[str], protos: Sequence[onnx.NodeProto], stored: dict[str, Stored]
    ) -> Body:
        if len(protos) > MAX_NODES:
            raise UnsupportedError(f"{self.path} has more than {MAX_NODES} nodes")
        if not all(isinstance(name, str) and name for name in (*inputs, *outputs)):
            raise self.damaged("the name of an input or an output is empty, or is not text")
        nodes = [Node(p, _domain(p.domain), {a.name: self._attribute(a) for a in p.attribute}) for p in protos]
        makers: dict[str, Node | None] = dict.fromkeys((*inputs, *stored))
        for node in nodes:
            for name in filter(None, node.proto.output):
                if name in makers:
                    raise self.damaged(f"the tensor {name!r} is defined twice")
                makers[name] = node

        sources: dict[Node, list[Node]] = {}  # of the nodes that the outputs need
        pending, captured = list(outputs), []
        while pending:
            if (name := pending.pop()) not in makers:
                captured.append(name)
            elif (maker := makers[name]) and maker not in sources:
                sources[maker] = [source for read in maker.reads if (source := makers.get(read))]
                pending += maker.reads
        return Body(inputs, outputs, self._ordered(nodes, sources), stored, captured)

    def _ordered(self, nodes: list[Node], sources: dict[Node, list[Node]]) -> list[Node]:
        """The file's own order, unless a tool that edited it has put a node before its inputs."""
        place = {node: index for index, node in enumerate(nodes)}
        if all(place[source] < place[node] for node in sources for source in sources[node]):
            return [node for node in nodes if node in sources]
        try:
            return list(graphlib.TopologicalSorter(sources).static_order())
        except graphlib.CycleError:
            raise self.damaged("its nodes form a cycle") from None

    def _size(self, body: Body, depth: int) -> int:
        if depth > MAX_NESTING:
            raise UnsupportedError(f"{self.path}: its functions call themselves, or nest more than {MAX_NESTING} deep")
        if body not in self._sizes:
            called = [self.functions.get(node.function_key) for node in body.nodes]
            inner = [*filter(None, called), *(branch for node in body.nodes for branch in node.branches)]
            self._sizes[body] = len(body.nodes) + sum(self._size(other, depth + 1) for other in inner)
        return self._sizes[body]
