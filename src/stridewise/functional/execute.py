"""Runs one operator on real tensors, with one plan for each signature and no autograd."""

import collections
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from stridewise.codegen.loader import llvm_lock
from stridewise.compat.schemas import Operator, operator_name
from stridewise.engines.dtypes import FROM_TORCH
from stridewise.errors import DTypeError
from stridewise.ir.passes.pipeline import optimized
from stridewise.layout import Layout
from stridewise.planning.policy import current
from stridewise.pytorch.lowering import Lowered, Lowering
from stridewise.runtime import WeightSet
from stridewise.tuning.executable import Executable
from stridewise.tuning.planner import settings

# An ATen operator that has a lowering, or `function(graph, *arguments)` that gives one `Lowered` or several.
Target = Operator | Callable[..., Any]
MAX_PLANS = 1024  # the least recently used goes, and costs milliseconds to plan again

_plans: collections.OrderedDict[Hashable, Executable] = collections.OrderedDict()


@functools.cache
def _no_weights() -> WeightSet:
    return WeightSet(())


def execute(target: Target, *args: Any) -> list[torch.Tensor]:
    """The results, with eager's strides; absent ones are left out. Arguments that are not tensors must be hashable."""
    tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]
    described = [(x.shape, x.stride(), x.dtype, x.device) if isinstance(x, torch.Tensor) else _exact(x) for x in args]
    key = (target, current(), settings(), *described)
    try:
        executable = _plans[key]
        _plans.move_to_end(key)
    except KeyError:
        executable = _plan(key, target, args)
    return executable.run(tensors, _no_weights())


def _exact(argument: Any) -> Any:
    """As numbers, -0.0 would equal 0.0, and NaN not itself."""
    return argument.hex() if isinstance(argument, float) else argument


def lower_call(g: Lowering, op: Operator, *args: Any) -> Any:
    """Add an ATen call whose floating-point results have the dtype of its first argument."""
    return g.call(op, args, {}, [args[0].value.dtype, None, None])


def first_result(g: Lowering, op: Operator, *args: Any) -> Lowered:
    """A target that spares the work for an operator's other results."""
    return lower_call(g, op, *args)[0]


def _plan(key: Hashable, target: Target, args: Sequence[Any]) -> Executable:
    with llvm_lock:  # threads that arrive together plan once
        executable = _plans.get(key)
        if executable is None:
            executable = _plans[key] = Executable(optimized(_lower(target, args)), current())
            if len(_plans) > MAX_PLANS:
                _plans.popitem(last=False)
        return executable


def _lower(target: Target, args: Sequence[Any]) -> Lowering:
    name = operator_name(target).partition(".")[0] if isinstance(target, Operator) else target.__name__
    device = next(arg.device for arg in args if isinstance(arg, torch.Tensor))
    g = Lowering(str(device))

    def lifted(arg: Any) -> Any:
        if not isinstance(arg, torch.Tensor):
            return arg
        if arg.device != device:
            raise DTypeError(f"{name}: expected all tensors on one device, but got {device} and {arg.device}")
        if arg.dtype not in FROM_TORCH:
            raise DTypeError(f"{name}: cannot take a {arg.dtype} tensor")
        eager = Layout(arg.shape, arg.stride())
        return Lowered(g.input(eager, FROM_TORCH[arg.dtype]), eager)

    operands = list(map(lifted, args))
    results = lower_call(g, target, *operands) if isinstance(target, Operator) else target(g, *operands)
    for result in [results] if isinstance(results, Lowered) else results:
        if result is not None:
            g.output(*result)
    return g
