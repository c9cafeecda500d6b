"""Reductions, and the softmax that is made of them."""

import functools
import operator
from typing import Any

import torch
from torch.fx import Node

from stridewise.ir.builders.reductions import log_softmax, reduction, softmax, var_mean, vector_norm
from stridewise.ir.graph import Value
from stridewise.pytorch.lowering.table import Lowering, fake, lowers, not_floating


def _reduction(how: str, g: Lowering, x: Value, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Value:
    return reduction(g, how, g.cast(x, g.dtype), dim, keepdim)


def _not_summable(node: Node) -> str | None:
    """Truth values and integers are counted in int64."""
    is_count = fake(node).dtype is torch.int64 and fake(node).is_cpu and not fake(node.args[0]).is_floating_point()
    return None if is_count else not_floating(node)


lowers("sum", "sum.dim_IntList", unless=_not_summable)(functools.partial(_reduction, "sum"))
lowers("mean", "mean.dim", unless=not_floating)(functools.partial(_reduction, "mean"))
lowers("amax", "max", unless=not_floating)(functools.partial(_reduction, "max"))
lowers("amin", "min", unless=not_floating)(functools.partial(_reduction, "min"))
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


def _reads_indices(node: Node) -> str | None:
    if any(user.target is not operator.getitem or (user.args[1] == 1 and user.users) for user in node.users):
        return "stridewise has no kernel for the positions of extrema"
    return not_floating(node)


def _extremum(how: str, g: Lowering, x: Value, dim: int, keepdim: bool = False) -> list[Value | None]:
    return [_reduction(how, g, x, dim, keepdim), None]


lowers("max.dim", unless=_reads_indices)(functools.partial(_extremum, "max"))
lowers("min.dim", unless=_reads_indices)(functools.partial(_extremum, "min"))
lowers("_softmax", unless=not_floating)(lambda g, x, dim, half_to_float: softmax(g, x, dim, g.dtype))
lowers("_log_softmax", unless=not_floating)(lambda g, x, dim, half_to_float: log_softmax(g, x, dim, g.dtype))
