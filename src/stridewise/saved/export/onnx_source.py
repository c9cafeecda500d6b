"""An ONNX file as a source. It may take settings, such as axes or a target shape, as inputs; those are built in."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from stridewise import layout
from stridewise.errors import DTypeError, UnsupportedError
from stridewise.ir.arrays import NUMPY
from stridewise.ir.traced import Traced
from stridewise.ir.types import FLOATS, DType, Shape
from stridewise.onnx import OnnxModel
from stridewise.saved.export.examples import Example, Given, is_tensor
from stridewise.saved.export.sources import Declared, Stored

_LONGEST_SETTING = 64  # elements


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
            if not (possible := self._possible_settings(example.tensors, shapes)):
                raise
            traced, needed = self._with_fewest(possible, shapes, plain)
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

    def _possible_settings(self, tensors: Mapping[str, Any], shapes: Sequence[Shape]) -> dict[str, np.ndarray]:
        found = {}
        for port, shape in zip(self.inputs, shapes, strict=True):
            x: Any = tensors.get(port.name)
            is_short = len(shape) <= 1 and math.prod(shape) <= _LONGEST_SETTING
            if is_short and hasattr(x, "tolist") and not getattr(x, "is_meta", False) and tuple(x.shape) == shape:
                found[port.name] = np.array(x.tolist(), NUMPY[port.dtype])
        return found

    def _with_fewest(
        self, settings: dict[str, np.ndarray], shapes: Sequence[Shape], plain: dict[str, np.ndarray]
    ) -> tuple[Traced, dict[str, np.ndarray]]:
        """With only those of `settings` built in that the reader cannot do without."""
        traced = self._model.trace(shapes, plain | settings)
        for name in list(settings):
            fewer = {other: x for other, x in settings.items() if other != name}
            with contextlib.suppress(UnsupportedError):
                traced, settings = self._model.trace(shapes, plain | fewer), fewer
        return traced, settings
