"""Losses and their gradients. A reduction is ATen's: 0 for none, 1 for the mean, 2 for the sum."""

from collections.abc import Callable
from typing import Any

from torch.fx import Node

from stridewise.ir.builders.reductions import reduce
from stridewise.ir.formula import Expr
from stridewise.ir.graph import Value
from stridewise.ir.ops import Count
from stridewise.layout import Layout, elementwise, preserve
from stridewise.layout.symbolic import maximum
from stridewise.pytorch.eager_layout.table import Call, rule
from stridewise.pytorch.lowering.pointwise import formula
from stridewise.pytorch.lowering.table import Lowering, fake, lowers, not_floating

_NONE, _MEAN = 0, 1
CHECKED = "stridewise_checked"  # in the meta of a loss whose operands' values are checked before it runs


def _reduced(g: Lowering, reduction: int, function: Callable[..., Any], *operands: Value | None) -> Value:
    loss = g.map(function, *operands, dtype=g.dtype if reduction == _NONE else g.dtype.accumulator)
    if reduction == _NONE:
        return loss
    (total,) = reduce(g, "mean" if reduction == _MEAN else "sum", range(loss.ndim), lambda a: a, loss, dtype=g.dtype)
    return g.reshape(total, ())


def _spread(
    g: Lowering, reduction: int, slope: Callable[..., Any], dy: Value, x: Value, *operands: Value | None
) -> Value:
    share = g.literal(1 / maximum(x.numel, 1) if reduction == _MEAN else 1, g.dtype.accumulator)
    return g.map(lambda d, n, *terms: slope(*terms) * (d * n), dy, share, x, *operands, dtype=g.dtype)


def _huber(error: Expr, delta: float) -> Expr:
    return (error.abs() < delta).where(error * error * 0.5, (error.abs() - 0.5 * delta) * delta)


def _smooth_l1_slope(error: Expr, beta: float) -> Expr:
    return (error * (1 / beta)).clamp(-1, 1) if beta else (error > 0) - (error < 0)


def _mixed(node: Node) -> str | None:
    """Capture promotes the result's dtype, and eager does not."""
    return not_floating(node) if fake(node).dtype is fake(node.args[0]).dtype else "its operands differ in dtype"


def _by_error(name: str, loss: Callable[..., Expr], slope: Callable[..., Expr]) -> None:
    """A loss that is a function of input - target and of the operator's last arguments."""

    @lowers(name, unless=_mixed if name == "huber_loss" else not_floating)
    def forward(g: Lowering, x: Value, target: Value, reduction: int = _MEAN, *rest: float) -> Value:
        return _reduced(g, reduction, lambda a, t: loss(a - t, *rest), x, target)

    @lowers(f"{name}_backward", unless=not_floating)
    def backward(g: Lowering, dy: Value, x: Value, target: Value, reduction: int, *rest: float) -> Value:
        return _spread(g, reduction, lambda a, t: slope(a - t, *rest), dy, x, target)


_by_error("mse_loss", lambda e: e * e, lambda e: e * 2)
_by_error("huber_loss", lambda e, delta=1.0: _huber(e, delta), lambda e, delta: e.clamp(-delta, delta))
_by_error("smooth_l1_loss", lambda e, beta=1.0: _huber(e, beta) / beta if beta else e.abs(), _smooth_l1_slope)
formula("xlogy.Tensor")(lambda x, y: (x.eq(0) & y.eq(y)).where(0, x * y.log()))


def _times(x: Expr, weight: Expr | None) -> Expr:
    return x if weight is None else x * weight


@lowers("binary_cross_entropy_with_logits", unless=not_floating)
def _cross_entropy_of_logits(
    g: Lowering, x: Value, target: Value, weight: Any = None, pos_weight: Any = None, reduction: int = _MEAN
) -> Value:
    def loss(a: Expr, t: Expr, w: Expr | None, p: Expr | None) -> Expr:
        log_sigmoid = a.minimum(0) - (-a.abs()).exp().log1p()
        return _times((1 - t) * a - _times(log_sigmoid, None if p is None else (p - 1) * t + 1), w)

    return _reduced(g, reduction, loss, x, target, weight, pos_weight)


def _unchecked(node: Node) -> str | None:
    """Eager raises on a value out of range. A kernel cannot, so `host_rewrites` puts a check before it."""
    return not_floating(node) if node.meta.get(CHECKED) else "its operands' values must be checked"


def _off_cpu(node: Node) -> str | None:
    return not_floating(node) if fake(node).is_cpu else "stridewise runs this loss on the CPU only"


@lowers("binary_cross_entropy", unless=_unchecked)
def _cross_entropy(g: Lowering, x: Value, target: Value, weight: Any = None, reduction: int = _MEAN) -> Value:
    def loss(a: Expr, t: Expr, w: Expr | None) -> Expr:
        return _times((t - 1) * (-a).log1p().maximum(-100) - t * a.log().maximum(-100), w)

    return _reduced(g, reduction, loss, x, target, weight)


@lowers("binary_cross_entropy_backward", unless=not_floating)
def _cross_entropy_backward(
    g: Lowering, dy: Value, x: Value, target: Value, weight: Any = None, reduction: int = _MEAN
) -> Value:
    return _spread(
        g, reduction, lambda a, t, w: _times((a - t) / ((1 - a) * a).maximum(1e-12), w), dy, x, target, weight
    )


class _Classes:
    """The operands of a negative log likelihood, shaped to broadcast against its input."""

    def __init__(self, g: Lowering, x: Value, target: Value, weight: Value | None, ignored: int) -> None:
        self.dim = min(x.ndim - 1, 1)
        self.kept = (*x.shape[: self.dim], 1, *x.shape[self.dim + 1 :])
        along = (x.shape[self.dim], *[1] * (x.ndim - self.dim - 1))
        wide = x.dtype.accumulator
        numbers = g.reshape(g.apply(Count(along[0]), g.literal(0, wide)), along)
        weight = g.literal(1, wide) if weight is None else g.reshape(weight, along)
        # An ignored target becomes a number that no class has.
        picked = g.map(lambda t: t.eq(ignored).where(-1, t), g.reshape(target, self.kept), dtype=wide)
        self.operands = (numbers, picked, weight)


@lowers("nll_loss_forward", "nll_loss2d_forward", unless=_unchecked)
def _nll(g: Lowering, x: Value, target: Value, weight: Value | None, reduction: int, ignored: int) -> list[Value]:
    classes, wide = _Classes(g, x, target, weight, ignored), x.dtype.accumulator
    each = reduction == _NONE and x.ndim > 1

    def terms(a: Expr, number: Expr, picked: Expr, w: Expr) -> list[Expr]:
        return [number.eq(picked).where(-a * w, 0), number.eq(picked).where(w, 0)]

    loss, total = reduce(g, "sum", [classes.dim] if each else range(x.ndim), terms, x, *classes.operands, dtype=wide)
    if each:
        return [g.reshape(g.cast(loss, x.dtype), target.shape), g.literal(0, x.dtype)]
    if reduction == _MEAN:
        loss = g.map(lambda a, b: a / b, loss, total)
    return [g.reshape(g.cast(value, x.dtype), ()) for value in (loss, total)]


@lowers("nll_loss_backward", "nll_loss2d_backward", unless=_off_cpu)
def _nll_backward(
    g: Lowering, dy: Value, x: Value, target: Value, weight: Value | None, reduction: int, ignored: int, total: Value
) -> Value:
    classes = _Classes(g, x, target, weight, ignored)
    if reduction == _MEAN:
        dy = g.map(lambda d, n: d / n, dy, total, dtype=x.dtype.accumulator)
    dy = g.reshape(dy, classes.kept) if dy.ndim else dy
    return g.map(lambda d, number, picked, w: number.eq(picked).where(-d * w, 0), dy, *classes.operands, dtype=x.dtype)


@rule("mse_loss smooth_l1_loss")
def _elementwise_layout(call: Call) -> Layout:
    return elementwise(call[0].layout, call[1].layout) if call.shape else Layout((), ())


@rule("huber_loss binary_cross_entropy")
def _preserved_layout(call: Call) -> Layout:
    return preserve(call[0].layout) if call.shape else Layout((), ())


rule("binary_cross_entropy_backward")(lambda call: preserve(call[1].layout))


@rule("binary_cross_entropy_with_logits")
def _target_layout(call: Call) -> Layout:
    return elementwise(call[1].layout) if call.shape else Layout((), ())
