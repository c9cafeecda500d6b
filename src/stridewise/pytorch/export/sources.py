"""torch's sources for `export`: a module or a function, an `ExportedProgram`, and a .pt2 file."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram

import stridewise.compat.quantized  # noqa: F401 (a .pt2 file may name its operators)
from stridewise.compat import symbols, tracing
from stridewise.compat.capture import uncompiled
from stridewise.compat.shadow import hints
from stridewise.engines.dtypes import TO_TORCH
from stridewise.errors import ArgumentError, Error, FileError, FormatError, ShapeError, UnsupportedError
from stridewise.ir.traced import Traced
from stridewise.ir.types import Shape
from stridewise.layout.space import LARGEST, Space
from stridewise.layout.symbolic import is_open, must, substituted
from stridewise.native.arena import check_allocatable
from stridewise.pytorch.export import capture
from stridewise.pytorch.export.capture import Captured, declared_inputs, reported
from stridewise.pytorch.export.lowering import dtype_of, lowered
from stridewise.pytorch.export.sizes import Symbols
from stridewise.saved.export.examples import Example, Given, is_tensor, type_of
from stridewise.saved.export.open_sizes import Inputs, Range, with_shapes
from stridewise.saved.export.sources import Declared, Source, Stored

Dims = Sequence[Sequence[int]]  # for each input, some of its dimensions
_MISFIT = "dynamic_shapes does not fit the example"


def _stand_ins(example: Example) -> list[torch.Tensor]:
    """torch traces with fakes of these, so their pages are never touched."""
    for x in example.types:
        check_allocatable(*x)
    return [torch.empty(x.shape, dtype=TO_TORCH[x.dtype], device="cpu") for x in example.types]


def _conditions(captured: Captured, shapes: Sequence[Shape]) -> Iterator[Any]:
    sizes = Symbols()
    return itertools.chain(sizes.equalities(captured.shapes, shapes), map(sizes, captured.assumptions))


def _range(dim: Any) -> Range:
    """Of a `Dim`, or of a hint such as `Dim.AUTO`."""
    with reported("a Dim has no range", ArgumentError):
        low, high = dim.min or 0, LARGEST if dim.max is None else int(min(dim.max, LARGEST))
    return Range(getattr(dim, "__name__", None), low, high)


class _Traced:
    """A model is captured once with symbolic sizes. Shapes that break what torch assumed then get another capture."""

    def __init__(self) -> None:
        self._captures: list[Captured] = []
        self._stated: list[Sequence[Sequence[Any]]] = []  # shapes of expressions, which the inputs must have

    def _capture(self, example: Example, open_dims: Dims) -> Captured:
        raise NotImplementedError

    @torch.inference_mode(False)
    def _captured(self, example: Example, open_dims: Dims) -> Captured:
        if not (any(open_dims) or self._captures):
            return self._capture(example, open_dims)
        with symbols.any_size(), tracing.quiet_fakes():
            self._captures.append(self._capture(example, open_dims))
        return self._captures[-1]

    def trace(self, example: Example) -> Traced:
        shapes = [x.shape for x in example.types]
        with _in_place("the shapes that are stated for the inputs"):
            for stated in self._stated:
                ranks_agree = list(map(len, stated)) == list(map(len, shapes))
                if not (ranks_agree and all(map(must, Symbols().equalities(stated, shapes)))):
                    got = substituted(list(map(list, shapes)), lambda size: size.example)
                    raise ShapeError(f"export: the model does not take these inputs: it takes {stated}, not {got}")
        with _in_place("the graph that torch has captured"):
            captured = self._suiting(example, shapes)
            for condition in _conditions(captured, shapes):
                bool(condition)  # a choice
        return lowered(captured, shapes)

    def _suiting(self, example: Example, shapes: Sequence[Shape]) -> Captured:
        sizes = substituted(shapes, lambda size: size.example)
        if found := next((each for each in self._captures if all(_conditions(each, sizes))), None):
            return found
        open_dims = [
            [dim for dim, n in enumerate(shape) if is_open(n) and at[dim] > 1]
            for shape, at in zip(shapes, sizes, strict=True)
        ]
        try:
            return self._captured(with_shapes(example, sizes), open_dims)
        except Error:
            for each in self._captures:  # as choices, these tell which other shapes need not be tried
                all(_conditions(each, shapes))
            raise

    def _opened_by(self, example: Example, dims: Sequence[Mapping[int, Any]]) -> Inputs:
        """`dims` has what torch.export takes for some dimensions of each input."""
        shapes = [x.shape for x in example.types]
        given = [[each.get(dim, size) for dim, size in enumerate(x)] for each, x in zip(dims, shapes, strict=True)]
        stated = [[dim if isinstance(dim, int) else symbols.expression_of_dim(dim) for dim in x] for x in given]
        if not all(Symbols().equalities(stated, shapes)):
            raise ShapeError(f"export: {_MISFIT}: it states {stated}, but the shapes are {list(map(list, shapes))}")
        self._stated.append(stated)
        captured = self._first_capture(example, given)
        names, firsts = list(captured.inputs.values()), dict[Any, str]()

        def opened(place: int, dim: int) -> int | Range:
            spec, size = given[place][dim], symbols.expression_of(captured.shapes[place][dim])
            if isinstance(spec, int) or (size.is_number and symbols.is_auto(spec)):
                return shapes[place][dim]
            if size.is_number and (found := _range(spec)).low < found.high:
                raise UnsupportedError(
                    f"export: dimension {dim} of {names[place]!r} cannot stay open, for the model needs it to be "
                    f"{size}. Leave it out of dynamic_shapes, or mark it Dim.AUTO"
                )
            found = _range(spec)
            first = firsts.setdefault(size, found.name or f"{names[place]}:{dim}")
            return found._replace(name=found.name or first)

        return Inputs(names, [[opened(place, dim) for dim in range(len(x))] for place, x in enumerate(shapes)])

    def _first_capture(self, example: Example, given: Sequence[Sequence[Any]]) -> Captured:
        """An open size of 0 or 1 would be captured as fixed, so it is raised, unless it turns out to broadcast."""

        def attempt(keep_auto: bool) -> Captured:
            def size(spec: Any, n: int) -> int:
                if isinstance(spec, int) or (keep_auto and symbols.is_auto(spec)):
                    return n
                if root := getattr(spec, "root", None):  # `spec` is a multiple of it, plus a constant
                    return int(spec.fn(size(root, (n - spec.fn(0)) // (spec.fn(1) - spec.fn(0)))))
                return max(n, min(2, _range(spec).high))

            shapes = [tuple(map(size, specs, x.shape)) for specs, x in zip(given, example.types, strict=True)]
            open_dims = [
                [dim for dim, n in enumerate(shape) if not isinstance(specs[dim], int) and n > keep_auto]
                for specs, shape in zip(given, shapes, strict=True)
            ]
            return self._captured(with_shapes(example, shapes), open_dims)

        pairs = (
            pair for specs, x in zip(given, example.types, strict=True) for pair in zip(specs, x.shape, strict=True)
        )
        if any(symbols.is_auto(spec) and n < 2 for spec, n in pairs):
            with contextlib.suppress(Error):
                return attempt(keep_auto=False)
        return attempt(keep_auto=True)


@contextlib.contextmanager
def _in_place(place: str) -> Iterator[None]:
    """Name it for the guards that the block leaves."""
    space = Space.current() or Space((), ())
    outer, space.place = space.place, place
    try:
        yield
    finally:
        space.place = outer


class _Callable(_Traced):
    def __init__(self, model: Callable[..., Any]) -> None:
        super().__init__()
        self._module = capture.as_module(uncompiled(model))

    def read(self, given: Given) -> Example:
        leaves, structure = tracing.flattened(given)
        others = {n: x.item() if isinstance(x, np.generic) else x for n, x in enumerate(leaves) if not is_tensor(x)}
        tensors = {str(n): x for n, x in enumerate(leaves) if is_tensor(x)}
        return Example(tuple(map(type_of, tensors.values())), (structure, others), tensors)

    @staticmethod
    def _call(example: Example, tensors: Sequence[Any]) -> tuple[Any, Any]:
        """The arguments by position, and those by name."""
        (structure, others), rest = example.settings, iter(tensors)
        given = structure.unflatten([others[n] if n in others else next(rest) for n in range(structure.num_leaves)])
        return ((), given) if isinstance(given, dict) else (given, {})

    def opened(self, example: Example, dynamic_shapes: Any) -> Inputs:
        tensors = _stand_ins(example)
        with reported(_MISFIT, ArgumentError):
            shapes = symbols.resolved(dynamic_shapes, self._module, *self._call(example, [*example.tensors.values()]))
            dims = symbols.dims_by_tensor(symbols.named_arguments(self._module, *self._call(example, tensors)), shapes)
        return self._opened_by(example, [dims.get(id(x), {}) for x in tensors])

    def _capture(self, example: Example, open_dims: Dims) -> Captured:
        tensors = _stand_ins(example)
        symbolic = {x: dims for x, dims in zip(tensors, open_dims, strict=True) if dims}
        program = capture.program_of(self._module, *self._call(example, tensors), symbolic)
        return capture.captured(program, [*declared_inputs(program).values()] if symbolic else tensors)


class _Program(_Traced, Stored):
    def __init__(self, program: ExportedProgram) -> None:
        _Traced.__init__(self)
        self._program, self._ranges, inputs = program, dict[str, Range](), []
        for name, x in declared_inputs(program).items():
            shape = tuple(size if isinstance(size, int) else self._named(size) for size in x.shape)
            inputs.append(Declared(name, dtype_of(f"input {name!r}", x.dtype), shape))
        Stored.__init__(self, inputs)
        self._stated.append([list(map(symbols.expression_of, x.shape)) for x in declared_inputs(program).values()])

    def _named(self, size: torch.SymInt) -> int | str:
        if (expression := symbols.expression_of(size)).is_number:
            return int(expression)
        low, high = symbols.stated_bounds(self._program, size)
        low = 1 if (low, high) == (2, None) else low  # what torch writes for `Dim.AUTO`, and it runs these at 1 too
        self._ranges[str(size)] = Range(str(size), low or 0, min(high or LARGEST, LARGEST), *hints([size]))
        return str(size)

    def stated_range(self, name: str | None) -> Range:
        return self._ranges[name or ""]

    @functools.cached_property
    def _guards(self) -> Callable[..., Any]:
        tensors = [*declared_inputs(self._program).values()]
        return symbols.guards_of(self._program, [*capture.arguments_of(self._program, tensors).values()])

    def opened(self, example: Example, dynamic_shapes: Any) -> Inputs:
        """It takes ranges by name, and also what torch.export does for a list of its inputs."""
        names = [port.name for port in self.inputs]
        if dynamic_shapes is None or (isinstance(dynamic_shapes, Mapping) and dynamic_shapes.keys().isdisjoint(names)):
            return super().opened(example, dynamic_shapes)
        tensors = _stand_ins(example)
        with reported(_MISFIT, ArgumentError):
            dims = symbols.dims_by_tensor(dict(zip(names, tensors, strict=True)), dynamic_shapes)
        return self._opened_by(example, [dims.get(id(x), {}) for x in tensors])

    def _capture(self, example: Example, open_dims: Dims) -> Captured:
        tensors = _stand_ins(example)
        tensors = symbols.fakes(tensors, open_dims) if any(open_dims) else tensors
        with reported("the exported program does not take these inputs", ShapeError):
            self._guards(*capture.arguments_of(self._program, tensors).values())
        return capture.captured(self._program, tensors)


@torch.inference_mode(False)
def from_file(path: str) -> Stored:
    try:
        file = open(path, "rb")  # noqa: SIM115
    except OSError as error:
        raise FileError.of(error, "read", path) from None
    with file, reported(f"torch cannot load {path}", FormatError):
        program = torch.export.load(file)
    return _Program(program)


def source_of(source: Any) -> Source:
    return _Program(source) if isinstance(source, ExportedProgram) else _Callable(source)
