"""Places in Dynamo that decide, before any backend is called, what a backend gets to see.

Dynamo offers a backend no say there, so these hook into it. Each acts only while Dynamo works for our backend.
"""

import functools
import logging
import sys
import traceback
from collections.abc import Callable, Iterable
from types import CodeType, MethodType
from typing import Any

import torch
from torch._dynamo import exc
from torch._dynamo.eval_frame import OptimizedModule, skip_code
from torch._dynamo.variables import ConstantVariable, TorchInGraphFunctionVariable
from torch._dynamo.variables.builder import VariableBuilder
from torch.fx.node import map_arg

from stridewise.compat.capture import our_wrapper


def on_compiled_module(prepare: Callable[[torch.nn.Module, torch.nn.Module], None]) -> None:
    """`prepare(compiled, original)` is called for each module that `torch.compile` makes, and for its copies."""
    initialize = OptimizedModule._initialize

    @functools.wraps(initialize)
    def initialized(self: Any) -> None:
        initialize(self)
        if our_wrapper(self.dynamo_ctx.callback):
            prepare(self, self._orig_mod)

    OptimizedModule._initialize = initialized  # type: ignore[method-assign]


def on_method(rebind: Callable[[torch.nn.Module, str, Callable[..., Any]], Callable[..., Any] | None]) -> None:
    """`rebind(compiled, name, function)` may replace a method that a compiled module takes from the original."""
    look_up = OptimizedModule.__getattr__

    @torch.compiler.disable
    def replaced(self: Any, name: str, method: MethodType) -> Any:
        ours = method.__self__ is self._orig_mod and our_wrapper(self.dynamo_ctx.callback)
        return (ours and rebind(self, name, method.__func__)) or method

    def looked_up(self: Any, name: str) -> Any:
        found = look_up(self, name)
        return replaced(self, name, found) if type(found) is MethodType and "dynamo_ctx" in vars(self) else found

    skip_code(looked_up.__code__)
    OptimizedModule.__getattr__ = looked_up  # type: ignore[method-assign]


def compiled_like(module: Any, function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, compiled with the backend and the settings of a compiled module."""
    return module.dynamo_ctx(function)


def on_traced_module(notice: Callable[[torch.nn.Module], None]) -> None:
    """`notice(module)` is called for each module that Dynamo meets. It enters LSTMs and their kin, too."""
    wrap = VariableBuilder.wrap_module

    @functools.wraps(wrap)
    def wrapped(self: Any, value: torch.nn.Module) -> Any:
        if not our_wrapper(self.tx.output.compiler_fn):
            return wrap(self, value)
        notice(value)
        if not isinstance(value, torch.nn.RNNBase):
            return wrap(self, value)
        with torch._dynamo.config.patch(allow_rnn=True):
            return wrap(self, value)

    VariableBuilder.wrap_module = wrapped  # type: ignore[method-assign]


def trace_as(functions: Iterable[Any], op: Any, objection: Callable[..., str | None]) -> None:
    """Dynamo records `function(*args)` as `op(function's name, *args)`.

    Where `objection(*args)`, on fake tensors, gives a reason, it breaks the graph and leaves the call to eager.
    Under `fullgraph=True`, which forbids that, it traces the function itself.
    """

    def handle(self: Any, tx: Any, *args: Any, **kwargs: Any) -> Any:
        if not our_wrapper(tx.output.compiler_fn):
            return None
        name = self.value.__name__
        nodes = torch.fx.node.map_aggregate([arg.as_proxy() for arg in args], lambda x: getattr(x, "node", x))
        reason = "it has keywords" if kwargs else objection(*map_arg(nodes, lambda node: node.meta["example_value"]))
        if reason and tx.output.root_tx.one_graph:
            return None
        if reason:
            graph_break = getattr(exc, "unimplemented_v2", exc.unimplemented)
            graph_break(gb_type="stridewise leaves a call to eager", context=name, explanation=reason, hints=[])
        return TorchInGraphFunctionVariable(op).call_function(tx, [ConstantVariable.create(name), *args], {})

    TorchInGraphFunctionVariable._get_handlers().update(dict.fromkeys(functions, handle))


def on_recompile_limit(notice: Callable[[CodeType, str, int], None]) -> None:
    """`notice(code, setting, limit)` is called when Dynamo gives up on a function. Only its log tells of that."""

    def watch(record: logging.LogRecord) -> bool:
        if str(record.msg).startswith("torch._dynamo hit config."):
            for frame, _ in traceback.walk_stack(sys._getframe()):
                if frame.f_code.co_name == "_compile" and our_wrapper(frame.f_locals.get("compiler_fn")):
                    logged: Any = record.args
                    notice(frame.f_locals["code"], *logged[:2])
                    break
        return True

    logging.getLogger("torch._dynamo.convert_frame").addFilter(watch)
