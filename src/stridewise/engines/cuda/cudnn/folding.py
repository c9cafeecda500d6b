"""Rewrites an epilogue as the one that cuDNN's precompiled kernels have: relu(y · scale + side + shift).

The scale and the shift have one value for each channel, so the scale can move into the filters. Batch norm in eval
mode, a bias, a residual add and ReLU, in any order of the additions, all come to this.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from stridewise.engines.protocol import Declined
from stridewise.ir.formula import Expr, Formula


class _Sum(NamedTuple):
    """y · scale + the operands numbered `sides` + shift. A scale or a shift of None is absent."""

    scale: Any = None
    sides: tuple[int, ...] = ()
    shift: Any = None
    rectified: bool = False


def _is_one(factor: Any) -> bool:
    return not isinstance(factor, Expr) and factor == 1


def _plus(a: Any, b: Any) -> _Sum:
    a, b = (term if isinstance(term, _Sum) else _Sum(shift=term) for term in (a, b))
    if a.scale is not None and b.scale is not None:  # y - y is NaN for an infinite y, and y · 0 would hide where
        raise Declined("the epilogue uses the convolution's result twice")
    shift = a.shift if b.shift is None else b.shift if a.shift is None else a.shift + b.shift
    return _Sum(b.scale if a.scale is None else a.scale, a.sides + b.sides, shift)


def _times(a: Any, b: Any) -> Any:
    term, factor = (a, b) if isinstance(a, _Sum) else (b, a)
    if not isinstance(term, _Sum):
        return a * b
    if _is_one(factor):
        return term
    if isinstance(factor, _Sum) or term.sides:
        raise Declined("the epilogue multiplies by a whole tensor, or scales one")
    return _Sum(term.scale * factor, (), None if term.shift is None else term.shift * factor)


def _apply(name: str, *operands: Any) -> Any:
    sums = [operand for operand in operands if isinstance(operand, _Sum)]
    if not sums:
        return Expr(name, *operands)
    if not any(term.rectified for term in sums):
        if name == "add":
            return _plus(*operands)
        if name == "sub":
            return _plus(operands[0], _times(operands[1], -1))
        if name == "mul":
            return _times(*operands)
        if name == "fma":
            return _plus(_times(*operands[:2]), operands[2])
        if name == "relu":
            return sums[0]._replace(rectified=True)
    raise Declined(f"cuDNN's fused kernels have no {name} there")


@dataclass(frozen=True)
class Folded:
    """`constants` gives the scale and the shift from the epilogue's operands that `per_channel` marks."""

    constants: Formula
    scaled: bool
    side: int | None  # which operand is added whole
    relu: bool


def fold(epilogue: Formula, per_channel: Sequence[bool]) -> Folded:
    """The epilogue takes y, then one operand for each of `per_channel`. Raises `Declined` if it has another form."""
    found: list[Any] = []

    def constants(*vectors: Expr) -> list[Any]:
        remaining = iter(vectors)
        operands = [next(remaining) if small else _Sum(sides=(i,)) for i, small in enumerate(per_channel)]
        result, *others = epilogue.evaluate(_apply, [_Sum(scale=1), *operands])
        if others or not isinstance(result, _Sum) or result.scale is None or len(result.sides) > 1:
            raise Declined("cuDNN's fused kernels have one result and at most one side input")
        found.append(result)
        return [result.scale, 0 if result.shift is None else result.shift]

    formula = Formula.trace(constants, sum(per_channel))
    (result,) = found
    return Folded(formula, not _is_one(result.scale), next(iter(result.sides), None), result.rectified)
