"""Operators that must run on our kernels: those of `functional`, and torch's own under the compile backend."""

import types
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode

from stridewise.compat.tracing import trace
from stridewise.planning.policy import Policy, current, use
from stridewise.pytorch import api
from stridewise.pytorch.backend import compile_aten_graph
from stridewise.pytorch.capture import whole_ops
from stridewise.pytorch.capture.recurrent import whole_recurrences
from stridewise.testing.samples import Sample, tensors_in


def compile_call(function: Callable[..., Any], policy: Policy | None, dynamic: bool = False) -> Callable[..., Any]:
    """`function` under `torch.compile`, in a frame of its own: no recompile limit is reached, and no cache is reset.

    With no policy, it is only captured, and ATen runs the graph.
    """

    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    fresh = types.FunctionType(call.__code__.replace(), call.__globals__, closure=call.__closure__)
    return api.compile(fresh, policy, dynamic=dynamic) if policy else torch.compile(fresh, backend="aot_eager")


class _KeepWhole(TorchFunctionMode):
    """What `whole_ops.keep_whole` does to Dynamo's graph, done to calls as they are traced."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.interpolate:
            func = whole_ops.interpolate
        elif func is F.pad and "circular" in (kwargs.get("mode"), *args[2:3]):
            func = whole_ops.pad
        return func(*args, **kwargs)


class Native:
    """`function`, run with `fallback=False`.

    With `captured` it is made of torch's operators, and goes through the compile backend. Dynamo and AOTAutograd cost
    a tenth of a second, so a call without gradients is traced straight to ATen's operators. With `weights`, each
    tensor but the first then counts as a parameter, which may be packed or folded. With `aten_backward`, a call that
    records gradients may fall back.
    """

    def __init__(
        self, function: Callable[..., Any], captured: bool = False, weights: bool = False, aten_backward: bool = False
    ) -> None:
        self.function, self.captured, self._weights, self._aten_backward = function, captured, weights, aten_backward
        self._last: tuple[Hashable, Callable[..., Any]] | None = None

    def policy(self, training: bool = False) -> Policy:
        return replace(current(), fallback=training and self._aten_backward)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        sample = Sample(*args, **kwargs)
        tensors = sample.tensors
        training = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
        policy = self.policy(training)
        if not self.captured:
            with use(policy):
                return sample(self.function)
        key = (policy, repr(sample), *[(x.storage_offset(), x.device, x.requires_grad) for x in tensors], training)
        if self._last is None or self._last[0] != key:
            whole = training or "out" in kwargs  # only Dynamo checks an `out`
            self._last = key, compile_call(self.function, policy) if whole else self._traced(sample, policy)
        return sample(self._last[1])

    def graph(self, sample: Sample) -> fx.GraphModule:
        """From the sample's tensors to the results, and then to what each of those tensors has become."""

        def flat(*tensors: Tensor) -> list[Tensor]:
            with _KeepWhole(), whole_recurrences():
                return [*tensors_in(sample.with_tensors(tensors)(self.function)), *tensors]

        return trace(flat, sample.tensors)

    def _traced(self, sample: Sample, policy: Policy) -> Callable[..., Any]:
        try:
            module = self.graph(sample)
        except Exception:  # bad arguments: what a user then sees is up to Dynamo
            return compile_call(self.function, policy)
        count = len(sample.tensors)
        compiled = compile_aten_graph(module, policy, frozenset(range(1, count) if self._weights else ()))

        def run(*args: Any, **kwargs: Any) -> Any:
            tensors = Sample(*args, **kwargs).tensors
            results = compiled(list(tensors))
            for before, after in zip(tensors, results[len(results) - count :], strict=True):
                if after is not before:
                    before.copy_(after)
            return results[: len(results) - count]

        return run
