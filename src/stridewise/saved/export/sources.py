"""The things that can be exported. Each gives a graph for an example. torch's are in `pytorch.export.sources`."""

import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from stridewise import optional
from stridewise.errors import ArgumentError, ArgumentTypeError, DTypeError
from stridewise.ir.traced import Traced
from stridewise.ir.types import DType, TensorType
from stridewise.saved.export.examples import Example, Given, is_tensor, type_of
from stridewise.saved.export.open_sizes import Inputs, Range


class Source(Protocol):
    def read(self, given: Given) -> Example: ...

    def opened(self, example: Example, dynamic_shapes: Any) -> Inputs:
        """Which sizes of the example's tensors are open, and within what ranges."""

    def trace(self, example: Example) -> Traced:
        """The example's shapes may have open sizes."""


class Declared(NamedTuple):
    """An input of a stored model. A size that is left open is a name, or None."""

    name: str
    dtype: DType
    shape: tuple[int | str | None, ...] | None


def _escaped(size: int | str) -> str:
    return repr(str(size))[1:-1]


def _tensors_in(given: Any) -> Iterator[Any]:
    if is_tensor(given):
        yield given
    elif isinstance(given, Mapping | tuple | list):
        for part in given.values() if isinstance(given, Mapping) else given:
            yield from _tensors_in(part)


class Stored:
    """A model that declares its inputs."""

    def __init__(self, inputs: Sequence[Declared]) -> None:
        self.inputs = inputs

    def _takes(self) -> str:
        def spelled(name: str, dtype: DType, shape: Any) -> str:
            sizes = "..." if shape is None else ", ".join("?" if size is None else _escaped(size) for size in shape)
            return f"{name!r} {dtype}[{sizes}]"

        return ", ".join(spelled(*declared) for declared in self.inputs)

    def is_fixed_by(self, names: Collection[str], batch: bool) -> bool:
        """Whether no size stays open once these are given, and with `batch` every dimension 0."""
        return all(
            isinstance(size, int) or size in names or f"{name}:{dim}" in names or (batch and dim == 0)
            for name, _, shape in self.inputs
            for dim, size in enumerate(shape or ())
        )

    def example(self, sizes: Mapping[str, int], batch: int | None) -> Given:
        """From the declared shapes. An open size is looked up by its name, or as `INPUT:DIMENSION`."""
        unused, types = set(sizes), []
        for name, dtype, declared in self.inputs:
            if declared is None:
                raise ArgumentError(f"export: the model does not state the rank of {name!r}, so give example inputs")
            shape: list[Any] = []
            for dim, size in enumerate(declared):
                keys = [] if isinstance(size, int) else [key for key in (f"{name}:{dim}", size) if key in sizes]
                unused.difference_update(keys)
                shape.append(sizes[str(keys[0])] if keys else batch if batch and dim == 0 else size)
                if not isinstance(shape[-1], int):
                    raise ArgumentError(
                        f"export: the model takes {self._takes()}, and leaves dimension {dim} of {name!r} open; "
                        f"give example inputs, or on the command line --dim {_escaped(size or f'{name}:{dim}')}=SIZE"
                    )
            types.append(TensorType(tuple(shape), dtype))
        if unused:
            raise ArgumentError(f"export: the model has no open dimension {min(unused)!r}; it takes {self._takes()}")
        return tuple(types)

    def stated_range(self, name: str | None) -> Range:
        """What the model itself says of an open size."""
        return Range()

    def opened(self, example: Example, dynamic_shapes: Any) -> Inputs:
        """What the model leaves open stays so. `dynamic_shapes` has ranges by name, or as `INPUT:DIMENSION`."""
        if not isinstance(dynamic_shapes, Mapping | None):
            raise ArgumentTypeError("export: dynamic_shapes must be ranges by name, such as {'length': (1, 512)}")
        ranges = {key: Range.of(key, given) for key, given in (dynamic_shapes or {}).items()}
        ports = [port for port in self.inputs if port.name not in (example.settings or ())]
        unused, shapes = set(ranges), []

        def opened(port: str, dim: int, size: int | str | None) -> int | Range:
            if isinstance(size, int):
                return size
            keys = [key for key in (f"{port}:{dim}", size) if key in ranges]
            unused.difference_update(keys)
            stated, asked = self.stated_range(size), ranges[keys[0]] if keys else Range()
            low, high = max(stated.low, asked.low), min(stated.high, asked.high)
            if low > high:
                raise ArgumentError(f"export: the model takes {keys[0]!r} only from {stated.low} to {stated.high}")
            return Range(size, low, high, asked.typical or stated.typical)

        for (name, _, declared), x in zip(ports, example.types, strict=True):
            shapes.append([opened(name, *size) for size in enumerate(declared or [None] * len(x.shape))])
        if unused:
            raise ArgumentError(f"export: the model has no open dimension {min(unused)!r}; it takes {self._takes()}")
        return Inputs([port.name for port in ports], shapes)

    def unsized(self) -> Given:
        """An example in which only the ranks and the dtypes count."""
        for name, _, shape in self.inputs:
            if shape is None:
                raise ArgumentError(f"export: the model does not state the rank of {name!r}, so give example inputs")
        return tuple(
            TensorType(tuple(n if isinstance(n, int) else 1 for n in x.shape or ()), x.dtype) for x in self.inputs
        )

    def by_position(self, given: Given) -> tuple[Any, ...]:
        names = [declared.name for declared in self.inputs]
        if isinstance(given, dict) and set(given) != set(names):
            raise ArgumentTypeError(f"export: the example names {list(given)}, but the model takes {self._takes()}")
        return tuple(map(given.get, names)) if isinstance(given, dict) else given

    def types_of(self, given: Mapping[Declared, Any]) -> tuple[TensorType, ...]:
        for (name, dtype, _), x in given.items():
            if not is_tensor(x):
                raise ArgumentTypeError(
                    f"export: the example of {name!r} is a {type(x).__name__}; the model takes {self._takes()}"
                )
            if (found := type_of(x).dtype) is not dtype:
                raise DTypeError(f"export: the example of {name!r} is {found}; the model takes {self._takes()}")
        return tuple(map(type_of, given.values()))

    def read(self, given: Given) -> Example:
        tensors = list(_tensors_in(self.by_position(given)))
        if len(tensors) != len(self.inputs):
            raise ArgumentTypeError(f"export: the example has {len(tensors)} inputs; the model takes {self._takes()}")
        return Example(self.types_of(dict(zip(self.inputs, tensors, strict=True))))

    def trace(self, example: Example) -> Traced:
        raise NotImplementedError


def _of_torch(purpose: str) -> Any:
    return optional.require("stridewise.pytorch.export.sources", f"export: {purpose}", "torch")


def from_file(path: str) -> Stored:
    if path.lower().endswith(".onnx"):
        return optional.require("stridewise.saved.export.onnx_source", "export: an ONNX file", "onnx").OnnxFile(path)
    if not path.lower().endswith(".pt2"):
        raise ArgumentError(f"export: expected the path of a .pt2 or an .onnx file, but got {path!r}")
    return _of_torch("a .pt2 file").from_file(path)


def source_of(source: Any) -> Source:
    if isinstance(source, Stored):
        return source
    if isinstance(source, str | os.PathLike):
        return from_file(os.fsdecode(source))
    if not callable(source):  # an ExportedProgram has `__call__` too
        raise ArgumentTypeError(
            "export: expected a module, a function, an ExportedProgram or the path of a .pt2 or an .onnx file, "
            f"but got {type(source).__name__}"
        )
    return _of_torch("a module or a function").source_of(source)
