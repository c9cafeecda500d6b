"""An ONNX model: its inputs, and its graph for any shapes that they may take."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx

from stridewise import layout
from stridewise.errors import ShapeError, UnsupportedError
from stridewise.ir.passes.simplify import live
from stridewise.ir.traced import Traced
from stridewise.ir.types import DType
from stridewise.layout.symbolic import must, must_equal
from stridewise.onnx.file import File
from stridewise.onnx.patterns import with_safe_softmaxes
from stridewise.onnx.reading import Reading
from stridewise.onnx.tensors import DTYPES, type_name
from stridewise.onnx.walk import Unknown, Walk

LONGEST_SETTING = 64  # elements


class Port(NamedTuple):
    """An input. A size that the file leaves open is its name, or None; so is a shape of open rank."""

    name: str
    dtype: DType
    shape: tuple[int | str | None, ...] | None

    @staticmethod
    def of(info: onnx.ValueInfoProto) -> "Port":
        def size(dim: Any) -> int | str | None:
            if dim.HasField("dim_value") and dim.dim_value >= 0:
                return dim.dim_value
            return None if dim.dim_param in ("", "?", "None") else str(dim.dim_param)

        tensor = info.type.tensor_type
        shape = tuple(map(size, tensor.shape.dim)) if tensor.HasField("shape") else None
        return Port(info.name, DTYPES[tensor.elem_type], shape)

    def takes(self, shape: Sequence[int]) -> bool:
        """Sizes of one name need not agree. Files use names loosely, and a node that needs them equal will say so."""
        stated = shape if self.shape is None else self.shape
        pairs = zip(shape, stated, strict=False)
        return len(shape) == len(stated) and all(not isinstance(b, int) or must(a == b) for a, b in pairs)


class OnnxModel:
    """The file is read once, and traced for any number of shapes."""

    def __init__(self, source: str | os.PathLike[str] | File) -> None:
        self._file = file = source if isinstance(source, File) else File(Path(source))
        infos = [info for info in file.graph.input if info.name not in file.main.stored]
        if len(set(file.main.inputs)) < len(infos):
            raise file.damaged("two inputs have one name")
        if lacking := [info for info in infos if info.type.tensor_type.elem_type not in DTYPES]:
            walk = Walk(file, Reading())
            for info in lacking:
                is_tensor, kind = info.type.HasField("tensor_type"), str(info.type.WhichOneof("value"))
                name = type_name(info.type.tensor_type.elem_type) if is_tensor else kind.removesuffix("_type")
                walk.refuse("input", repr(info.name), f"stridewise has no kernels for the type {name}")
            walk.outputs([Unknown(constant=False)] * len(infos))  # raises, with whatever else it finds
        self.inputs, self.metadata = list(map(Port.of, infos)), file.metadata

    def settings(
        self, shapes: Sequence[Sequence[int]], values: Mapping[str, np.ndarray], fixed: Mapping[str, np.ndarray] = {}
    ) -> dict[str, np.ndarray]:
        """Those of the inputs' `values` that `trace` must be given beside the `fixed`: they decide a rank or an axis.

        It raises if even all of them do not suffice. A size from data is a setting only where no `Space` is current.
        """

        def suffice(chosen: Mapping[str, np.ndarray]) -> bool:
            with contextlib.suppress(UnsupportedError):
                return bool(self.trace(shapes, {**fixed, **chosen}))
            return False

        if suffice({}):
            return {}
        needed = {name: x for name, x in values.items() if x.ndim <= 1 and x.size <= LONGEST_SETTING}
        self.trace(shapes, {**fixed, **needed})
        for name in list(needed):
            if len(needed) > 1 and suffice(fewer := {other: x for other, x in needed.items() if other != name}):
                needed = fewer
        return needed

    def trace(self, shapes: Sequence[Sequence[int]], fixed: Mapping[str, np.ndarray] | None = None) -> Traced:
        """The nodes see each input that is `fixed` as that constant. It stays an input, which nothing reads."""
        g, main = Reading(), self._file.main
        for port, shape in zip(self.inputs, shapes, strict=True):
            if not port.takes(shape):
                raise ShapeError(
                    f"{self._file.path}: input {port.name!r} has the shape {list(port.shape or ())}, so it cannot be "
                    f"{list(shape)}"
                )
            g.input(layout.contiguous(shape), port.dtype)
        given = list(zip(self.inputs, g.inputs, strict=True))
        for port, x in given:
            if fixed and port.name in fixed and not must_equal(x.shape, fixed[port.name].shape):
                raise ShapeError(f"{self._file.path}: input {port.name!r} is built in, so it cannot be {list(x.shape)}")
        seen = [g.constant(fixed[port.name]) if fixed and port.name in fixed else x for port, x in given]
        for y in Walk(self._file, g).outputs(seen):
            g.output(y, layout.contiguous(y.shape))

        graph = with_safe_softmaxes(g)
        graph.nodes, needed = live(graph)
        graph.inputs = {x: source for x, source in graph.inputs.items() if x in needed or not x.constant}
        graph.literals = {x: number for x, number in graph.literals.items() if x in needed}
        return Traced(
            graph, {x: g.arrays[x] for x in graph.inputs if x.constant}, main.inputs, main.outputs, (), self.metadata
        )
