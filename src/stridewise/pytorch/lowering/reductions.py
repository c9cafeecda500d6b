"""Reductions, and the softmax that is made of them."""

import functools
import operator
from typing import Any

import torch
from torch.fx import Node

from stridewise.errors import DTypeError
from stridewise.ir.builders.extrema import extremum
from stridewise.ir.builders.reductions import log_softmax, log_sum_exp, reduction, softmax, var_mean, vector_norm
from stridewise.ir.graph import Value
from stridewise.ir.types import DType
from stridewise.pytorch.lowering.checks.speed import slower
from stridewise.pytorch.lowering.table import Lowering, fake, lowers, not_floating

_FEW = 1 << 15


def _reduction(how: str, g: Lowering, x: Value, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Value:
    return reduction(g, how, g.cast(x, g.dtype), dim, keepdim)


def _not_summable(node: Node) -> str | None:
    """Truth values and integers are counted in int64."""
    is_count = fake(node).dtype is torch.int64 and fake(node).is_cpu and not fake(node.args[0]).is_floating_point()
    return None if is_count else not_floating(node)


def _off_cpu(node: Node) -> str | None:
    return None if fake(node.args[0]).is_cpu else "stridewise has no GPU kernel for this operator"


def _not_ordered(node: Node) -> str | None:
    return _off_cpu(node) and not_floating(node)


lowers("sum", "sum.dim_IntList", unless=_not_summable)(functools.partial(_reduction, "sum"))
lowers("mean", "mean.dim", unless=not_floating)(functools.partial(_reduction, "mean"))
lowers("amax", "max", unless=_not_ordered)(functools.partial(_reduction, "max"))
lowers("amin", "min", unless=_not_ordered)(functools.partial(_reduction, "min"))
lowers("prod", "prod.dim_int", unless=_off_cpu)(functools.partial(_reduction, "prod"))
lowers("logsumexp", unless=lambda node: _off_cpu(node) or not_floating(node))(log_sum_exp)


def _is_large(node: Node) -> bool:
    """For a few elements, to end a region costs more than any kernel."""
    return not isinstance(count := fake(node.args[0]).numel(), int) or count > _FEW


# We widen integers, and the factors of a float32 product.
slower("amax", "amin", "max", "min", when=lambda node: not fake(node).is_floating_point() and _is_large(node))
slower("prod", "prod.dim_int", when=lambda node: fake(node).is_floating_point() and _is_large(node))
_std_mean = functools.partial(var_mean, root=True)
lowers("var_mean.correction", unless=not_floating)(var_mean)
lowers("var.correction", unless=not_floating)(lambda *args, **kwargs: var_mean(*args, **kwargs)[0])
lowers("std.correction", unless=not_floating)(lambda *args, **kwargs: _std_mean(*args, **kwargs)[0])


@lowers("linalg_vector_norm", unless=not_floating)
def _vector_norm(
    g: Lowering, x: Value, ord: float = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Value:
    return vector_norm(g, x, ord, dim, keepdim, g.dtype)


@lowers("norm.Scalar", "norm.ScalarOpt_dim", "norm.ScalarOpt_dtype", "norm.ScalarOpt_dim_dtype", unless=not_floating)
def _norm(g: Lowering, x: Value, p: float | None = 2, *args: Any, **kwargs: Any) -> Value:
    return _vector_norm(g, x, 2 if p is None else p, *args, **kwargs)


def _needs_aten(node: Node) -> str | None:
    """Off the CPU we find only the values."""
    if any(user.target is not operator.getitem or (user.args[1] == 1 and user.users) for user in node.users):
        return _off_cpu(node)
    return _not_ordered(node)


def _position(how: str, g: Lowering, x: Value, dim: int | None = None, keepdim: bool = False) -> Value:
    if x.dtype is DType.bool:
        raise DTypeError(f"arg{how}: the input may not be bool")
    return extremum(g, how, x, dim, keepdim)[1]


for _how in ("max", "min"):
    lowers(f"{_how}.dim", unless=_needs_aten)(lambda g, *args, how=_how, **kwargs: extremum(g, how, *args, **kwargs))
    lowers(f"arg{_how}", unless=_off_cpu)(functools.partial(_position, _how))
lowers("_softmax", unless=not_floating)(lambda g, x, dim, half_to_float: softmax(g, x, dim, g.dtype))
lowers("_log_softmax", unless=not_floating)(lambda g, x, dim, half_to_float: log_softmax(g, x, dim, g.dtype))
