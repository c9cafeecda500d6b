"""Dynamo and AOTAutograd."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.eval_frame import OptimizedModule
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._guards import TracingContext
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

__all__ = ["OptimizedModule", "aot_autograd"]  # beside what is defined here

# Graphs for one function, past which Dynamo runs it in eager. FakeTensor guards on what would change eager's choice of
# kernel: a batch of 1 or of 16 and more, a layer that is one pixel wide or smaller than 20,480 elements. A conv net
# with dynamic shapes meets more than Dynamo's 8 combinations.
RECOMPILE_LIMIT = 64


def weight_positions() -> frozenset[int]:
    """Which inputs of the forward graph now being compiled are parameters or buffers that it does not write to."""
    context = TracingContext.try_get()
    metadata = context and context.fw_metadata
    if not metadata:
        return frozenset()
    written = {place for place, info in enumerate(metadata.input_info) if info.mutates_data or info.mutates_metadata}
    return frozenset(metadata.static_input_indices) - written


def traced_modules() -> list[torch.nn.Module]:
    """The modules among the local variables of the frame that Dynamo is compiling."""
    try:
        variables = InstructionTranslator.current_tx().f_locals
    except AttributeError:  # the backend was called directly
        return []
    return [value for value in variables.values() if isinstance(value, torch.nn.Module)]


def guard_on_absent_hooks() -> None:
    """Have the graph now being compiled notice a module's first hook, which by default Dynamo would never run."""
    if (context := TracingContext.try_get()) is not None:
        skipped = GuardBuilder.EMPTY_NN_MODULE_HOOKS_DICT
        for guard in [guard for guard in context.guards_context.dynamo_guards if guard.create_fn is skipped]:
            install_guard(guard.originating_source.make_guard(GuardBuilder.SEQUENCE_LENGTH))


def boxed(function: Callable[[list[Any]], Sequence[Any]]) -> Callable[[list[Any]], Sequence[Any]]:
    """Tell AOTAutograd to pass the arguments as one list, which the function may empty."""
    function._boxed_call = True  # type: ignore[attr-defined]
    return function


class CallWatcher(TorchDispatchMode):
    """Shows `report` every operator that runs, and leaves compiling as it is."""

    supports_higher_order_operators = True

    def __init__(self, report: Callable[[Any, Callable[[], Any]], Any]) -> None:
        super().__init__()
        self._report = report

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @torch.compiler.disable
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._report(func, lambda: func(*args, **(kwargs or {})))


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    with _disable_current_modes():
        yield


def uncompiled(model: Any) -> Any:
    """The module inside a compiled module; anything else as it is."""
    return model._orig_mod if isinstance(model, OptimizedModule) else model


def our_wrapper(compiler: Any) -> Any:
    """Among Dynamo's layers around a backend, the one that holds its settings; None if the backend is not ours."""
    while compiler is not None and not hasattr(compiler, "kwargs"):
        by_buckets = getattr(getattr(compiler, "__self__", None), "backend_compile_fn", None)  # under DDP
        compiler = by_buckets or getattr(compiler, "_torchdynamo_orig_backend", None)
    ours = getattr(getattr(compiler, "compiler_fn", None), "__module__", "").startswith("stridewise.")
    return compiler if ours else None


def compile_options(model: Any) -> dict[str, Any]:
    """The `options`, `mode` and `dynamic` of a module that is compiled for our backend; nothing for any other model."""
    wrapper = our_wrapper(model.dynamo_ctx.callback) if isinstance(model, OptimizedModule) else None
    return {**wrapper.kwargs, "dynamic": wrapper.dynamic} if wrapper else {}


def raise_recompile_limit() -> None:
    """Raise the default, which holds in every thread. A limit that the user has set still wins."""
    entry = torch._dynamo.config._config["recompile_limit"]  # type: ignore[attr-defined]
    entry.default = max(entry.default, RECOMPILE_LIMIT)
