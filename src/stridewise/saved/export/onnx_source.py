"""An ONNX file as a source. It may take settings, such as axes or a target shape, as inputs; those are built in."""

import contextlib
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from stridewise import layout
from stridewise.errors import DTypeError, UnsupportedError
from stridewise.ir.arrays import NUMPY
from stridewise.ir.traced import Traced
from stridewise.ir.types import FLOATS, DType
from stridewise.onnx import OnnxModel
from stridewise.onnx.model import LONGEST_SETTING
from stridewise.saved.export.examples import Example, Given, is_tensor
from stridewise.saved.export.sources import Declared, Stored


def _is_plain(x: Any) -> bool:
    """A number, or a list of them."""
    return isinstance(x, int | float | np.generic) or (type(x) in (list, tuple) and all(map(_is_plain, x)))


def _array(numbers: Any, port: Declared) -> np.ndarray:
    with contextlib.suppress(ValueError, OverflowError), np.errstate(all="ignore"):
        array = np.array(numbers, NUMPY[port.dtype])
        if port.dtype in FLOATS or np.array_equal(array, numbers):
            return array.reshape(1) if array.ndim == 0 and port.shape == (1,) else array
    raise DTypeError(f"export: the example of {port.name!r} is {numbers!r}, which {port.dtype} cannot hold")


class OnnxFile(Stored):
    def __init__(self, path: str) -> None:
        self._model = OnnxModel(path)
        super().__init__([Declared(*port) for port in self._model.inputs])

    def read(self, given: Given) -> Example:
        """The settings are the plain numbers, by name."""
        given = self.by_position(given)
        if len(given) != len(self.inputs):
            return super().read(given)
        pairs = list(zip(self.inputs, given, strict=True))
        plain = {port.name: _array(x, port).tolist() for port, x in pairs if _is_plain(x)}
        types = self.types_of({port: x for port, x in pairs if port.name not in plain})
        return Example(types, plain, {port.name: x for port, x in pairs if is_tensor(x) and port.name not in plain})

    def trace(self, example: Example) -> Traced:
        plain = {p.name: _array(example.settings[p.name], p) for p in self.inputs if p.name in (example.settings or ())}
        types = iter(example.types)
        shapes = [(plain[port.name] if port.name in plain else next(types)).shape for port in self.inputs]
        needed: dict[str, np.ndarray] = {}
        try:
            traced = self._model.trace(shapes, plain)
        except UnsupportedError:
            if not (values := self._values(example.tensors)):
                raise
            needed = self._model.settings(shapes, values, plain)
            traced = self._model.trace(shapes, plain | needed)
        g, assertions = traced.graph, []
        for name, x in zip(traced.inputs, [x for x in g.inputs if not x.constant], strict=True):
            if name in plain:
                del g.inputs[x]
            elif name in needed:  # it stays an input, so that a call is as on any other runtime
                g.label, built_in = "assert", g.input(layout.contiguous(x.shape), x.dtype, constant=True)
                traced = traced._replace(weights={**traced.weights, built_in: needed[name]})
                same = g.map(lambda a, b: a.eq(b), x, built_in, dtype=DType.bool, compute=x.dtype.accumulator)
                g.output(same, layout.contiguous(x.shape))
                assertions.append(f"input {name} must be {needed[name].tolist()}, as it was in the example")
        return traced._replace(inputs=[name for name in traced.inputs if name not in plain], assertions=assertions)

    def _values(self, tensors: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """Of the example's short vectors."""
        found = {}
        for port in self.inputs:
            x: Any = tensors.get(port.name)
            if hasattr(x, "tolist") and not getattr(x, "is_meta", False) and math.prod(x.shape) <= LONGEST_SETTING:
                found[port.name] = np.array(x.tolist(), NUMPY[port.dtype]).reshape(tuple(x.shape))
        return found
