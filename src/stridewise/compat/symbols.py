"""torch's symbolic sizes as SymPy expressions, what a trace has assumed of them, and `dynamic_shapes`."""

import copy
import operator
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import sympy
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.export import AdditionalInputs, ExportedProgram, ShapesCollection
from torch.export import dynamic_shapes as specs
from torch.fx.experimental import _config
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from stridewise.layout.symbolic import maximum, minimum, select

SYMBOLIC = torch.SymInt | torch.SymFloat | torch.SymBool


class _Arithmetic(PythonReferenceAnalysis):
    """Where torch's would refuse an open size, or ask for its value."""

    eq, ne, int_truediv = map(staticmethod, (operator.eq, operator.ne, operator.truediv))  # type: ignore[assignment]
    and_, or_, where = staticmethod(operator.mul), staticmethod(maximum), staticmethod(select)  # type: ignore[assignment]
    add, mul = staticmethod(operator.add), staticmethod(operator.mul)  # type: ignore[assignment]
    maximum, minimum = staticmethod(maximum), staticmethod(minimum)  # type: ignore[assignment]
    not_ = staticmethod(lambda a: a == 0)
    sqrt = staticmethod(lambda a: a**0.5)
    to_dtype = staticmethod(lambda a, _: a * 1.0)
    trunc_to_int = staticmethod(lambda a, _: a.__trunc__())


def expression_of(size: Any) -> sympy.Expr:
    return size.node.expr if isinstance(size, SYMBOLIC) else sympy.sympify(size)


def evaluated(expression: sympy.Basic, values: Mapping[sympy.Symbol, Any]) -> Any:
    """The values are ints or open sizes."""
    return sympy_interp(_Arithmetic, values, expression)  # type: ignore[arg-type]


def bounds_of(size: Any) -> tuple[int | None, int | None]:
    return _finite(size.node.shape_env.bound_sympy(size.node.expr))


def stated_bounds(program: ExportedProgram, size: torch.SymInt) -> tuple[int | None, int | None]:
    stated = program.range_constraints.get(size.node.expr)
    return bounds_of(size) if stated is None else _finite(stated)


def _finite(bounds: Any) -> tuple[int | None, int | None]:
    low, high = (int(end) if isinstance(end, sympy.Integer) else None for end in (bounds.lower, bounds.upper))
    return low, high


def any_size() -> AbstractContextManager[Any]:
    """In the block a size may be 0 or 1. Otherwise torch takes it for more, and leaves no guard where code asks."""
    return _config.patch(backed_size_oblivious=True)  # type: ignore[attr-defined]


def fakes(tensors: Sequence[torch.Tensor], open_dims: Sequence[Sequence[int]]) -> list[torch.Tensor]:
    """With a new symbol for each of these dimensions."""
    mode = FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv(), static_shapes=True)
    found: list[torch.Tensor] = []
    for x, dims in zip(tensors, open_dims, strict=True):
        kinds = [DimDynamic.DYNAMIC if dim in dims else DimDynamic.STATIC for dim in range(x.ndim)]
        found.append(mode.from_tensor(x, static_shapes=False, symbolic_context=StatelessSymbolicContext(kinds)))
    return found


def assumptions(fake: Any) -> list[sympy.Basic]:
    """All that has been taken for granted about the inputs' sizes, by whatever was traced beside this tensor."""
    sizes = fake.fake_mode.shape_env
    found = [sizes.replace(guard.expr) for guard in sizes.guards]
    for symbol in sizes.backed_var_to_val:
        low, high = _finite(sizes.var_to_range[symbol])
        size = sizes.replace(symbol)
        found += [sympy.Ge(size, low, evaluate=False)] if low else []
        found += [sympy.Le(size, high, evaluate=False)] if high is not None else []
    return found


def guards_of(program: ExportedProgram, arguments: Sequence[Any]) -> Callable[..., Any]:
    """A function of flat arguments like these, which raises unless the program holds for their shapes."""
    program = copy.copy(program)  # torch leaves the guards out if the program has lost its example
    program._example_inputs = program.call_spec.in_spec.unflatten(arguments)
    return getattr(program.module(), "_guards_fn", None) or (lambda *_: None)


def resolved(dynamic_shapes: Any, module: torch.nn.Module, args: Any, kwargs: Any) -> Any:
    """In the form that follows the arguments' structure, and does not name tensors."""
    if isinstance(dynamic_shapes, ShapesCollection | AdditionalInputs):
        return dynamic_shapes.dynamic_shapes(module, args, kwargs)
    return specs._normalize_dynamic_shapes(dynamic_shapes, module, args, kwargs)


def named_arguments(module: torch.nn.Module, args: Any, kwargs: Any) -> dict[str, Any]:
    return specs._combine_args(module, args, kwargs)


def dims_by_tensor(arguments: dict[str, Any], dynamic_shapes: Any) -> dict[int, dict[int, Any]]:
    """By a tensor's `id` and a dimension, the `Dim`, the hint or the int that is given for it."""
    found: dict[int, dict[int, Any]] = {}

    def note(_: Any, x: Any, dims: Any) -> None:
        if dims is not None and not isinstance(x, torch.Tensor):
            raise TypeError("only a tensor's sizes can be open")
        for dim, given in dims.items() if isinstance(dims, dict) else enumerate(dims or ()):
            if given is not None and getattr(given, "type", None) is not specs.Dim.STATIC.type:
                found.setdefault(id(x), {})[range(x.ndim)[dim]] = given

    specs._check_dynamic_shapes(arguments, dynamic_shapes)
    if dynamic_shapes:
        tree = type(dynamic_shapes)(arguments.values()) if isinstance(dynamic_shapes, tuple | list) else arguments
        specs._tree_map_with_path(note, tree, dynamic_shapes, tree_name="inputs")
    return found


def is_auto(dim: Any) -> bool:
    return getattr(dim, "type", None) is specs.Dim.AUTO.type


def expression_of_dim(dim: Any) -> sympy.Expr | None:
    """None for a hint, which has no name."""
    if isinstance(dim, specs._DerivedDim):
        return dim.fn(sympy.Symbol(dim.root.__name__, integer=True))
    return sympy.Symbol(dim.__name__, integer=True) if isinstance(dim, specs.Dim) else None
