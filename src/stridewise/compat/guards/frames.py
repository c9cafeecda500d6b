"""The frame that Dynamo runs in place of a function: it fetches a graph's inputs, calls it, and builds the result."""

import dis
import functools
import inspect
import operator
from collections.abc import Callable, Hashable, Sequence
from types import CodeType, FrameType, FunctionType, MethodType
from typing import Any

import torch
from torch._C._dynamo.eval_frame import _debug_get_cache_entry_list, get_eval_frame_callback
from torch._dynamo import eval_frame
from torch._dynamo.bytecode_transformation import transform_code_object
from torch._dynamo.source import FloatTensorSource, TensorPropertySource
from torch._dynamo.utils import orig_code_map
from torch._guards import TracingContext
from torch.export import _unlift
from torch.fx import _symbolic_trace, graph_module
from torch.nn.modules import module as nn_module

from stridewise.compat.capture import our_wrapper
from stridewise.compat.guards.objects import Unwatchable, Watchlist
from stridewise.compat.guards.tree import GIVEN_CONSTANT, GIVEN_TENSOR, Walk
from stridewise.compat.tensors import is_profiling
from stridewise.compat.wrappers import standing_for

_C = torch._C
_OUTPUTS = "graph_out_0"
_HOOKS = ("backward_hooks", "backward_pre_hooks", "forward_hooks", "forward_pre_hooks")
_MODULE_CALLS = (torch.nn.Module._call_impl.__code__, torch.nn.Module._wrapped_call_impl.__code__)
_AROUND_FORWARD = {eval_frame.__file__, nn_module.__file__, graph_module.__file__}  # `_function_of` judges their frames
_FX_CALLS = graph_module.GraphModule.recompile.__code__.co_consts
# These hooks act only on arguments that are modules, and no route takes those.
_EXPORT_HOOKS = _unlift._create_stateful_graph_module.__code__.co_consts
_ORDINARY = eval_frame.DynamoStance()

never_traced = eval_frame.skip_code


def on_compiled_function(wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """`wrap` goes around each function that `torch.compile` makes for our backend, such as a module's `forward`."""
    make = eval_frame.OptimizeContext.__call__

    @functools.wraps(make)
    def made(self: Any, function: Any) -> Any:
        compiled = make(self, function)
        if type(compiled) is not FunctionType or not our_wrapper(self.callback) or eval_frame.config.compiled_autograd:
            return compiled
        return standing_for(compiled, wrap(compiled))

    eval_frame.OptimizeContext.__call__ = made  # type: ignore[method-assign, assignment]


def modes() -> Hashable:
    """The thread's modes, or None if one is on under which Dynamo does more than check guards and run a graph."""
    if (
        get_eval_frame_callback() is not None
        or _C._len_torch_function_stack()
        or _C._len_torch_dispatch_stack()
        or _C._is_tracing()
        or _C._functorch.get_dynamic_layer_stack_depth()
        or is_profiling()
        or eval_frame._stance != _ORDINARY
        or eval_frame._is_eager_on_nested_compile()
        or _symbolic_trace._get_is_fx_tracing()
        or torch.compiler.is_exporting()
        or TracingContext.try_get() is not None
    ):
        return None
    included, excluded = _C._dispatch_tls_local_include_set(), _C._dispatch_tls_local_exclude_set()  # type: ignore[attr-defined]
    return torch.is_grad_enabled(), included.raw_repr(), excluded.raw_repr()


def dispatch_keys(tensor: torch.Tensor) -> int:
    return _C._dispatch_keys(tensor).raw_repr()


def input_sources(module: torch.fx.GraphModule) -> list[Any] | None:
    """Where each input of one of Dynamo's graphs comes from. None if the graph stops short of its function's end."""
    reason = getattr(module, "compile_subgraph_reason", None)
    sources = [getattr(node, "_dynamo_source", None) for node in module.graph.find_nodes(op="placeholder")]
    return None if reason is None or reason.graph_break or None in sources else sources


def frames_up_to(graph: FrameType, outer: CodeType) -> tuple[FrameType, FrameType] | None:
    """Dynamo's frame that called `graph`, and the frame of `outer` above it. None if other code lies between."""
    frame, found = graph.f_back, None
    while frame is not None and frame.f_code is not outer:
        if found is None and frame.f_code in orig_code_map:
            found = frame
        elif frame.f_code.co_filename not in _AROUND_FORWARD:
            return None
        frame = frame.f_back
    return (found, frame) if found and frame else None


def _skip_to_ending(instructions: list[Any], options: dict[str, Any]) -> None:
    """Leave what the frame does after the graph. The graph's outputs become a first parameter."""
    names = [(step.opname, step.argval) for step in instructions]
    if names.count(("STORE_FAST", _OUTPUTS)) != 1 or options["co_exceptiontable"]:
        raise Unwatchable("a frame of another form")
    first, stop = [step.opname for step in instructions].index("RESUME") + 1, names.index(("STORE_FAST", _OUTPUTS)) + 1
    skipped = instructions[first:stop]
    # The part that is skipped may fetch inputs and do nothing else, such as drawing Python's random numbers.
    lost = {name for opname, name in names[first : stop - 1] if opname.startswith(("STORE_", "DELETE_"))}
    depth = sum(dis.stack_effect(step.opcode, step.arg) for step in skipped)
    if depth or any(step.target for step in skipped) or not all(str(name).startswith("tmp_") for name in lost):
        raise Unwatchable("work before the graph")
    if any(step.opcode in dis.haslocal and step.argval in lost for step in instructions[stop:]):
        raise Unwatchable("a result or side effect that uses what was fetched for the graph")
    del instructions[first:stop]
    options["co_varnames"] = _OUTPUTS, *(name for name in options["co_varnames"] if name != _OUTPUTS)
    options["co_argcount"] += 1
    options["co_posonlyargcount"] += 1


def _like(function: FunctionType, code: CodeType, watched: Watchlist) -> FunctionType:
    """The function with other code, and without the attributes that decorators leave."""
    made = FunctionType(
        code, function.__globals__, None, watched.attribute(function, "__defaults__"), function.__closure__
    )
    made.__kwdefaults__ = watched.attribute(function, "__kwdefaults__")
    watched.dictionary(made.__kwdefaults__ or {})
    return made


def _is_among(function: Any, constants: Sequence[Any]) -> bool:
    return type(function) is FunctionType and any(function.__code__ is code for code in constants)


def _without_fx(called: Any, watched: Watchlist) -> Any:
    """A GraphModule, such as a quantised model, wraps a module's call only to print the source of an error."""
    if type(called) is not MethodType or not _is_among(called.__func__, _FX_CALLS):
        return called
    wrapper = watched.attribute(called.__self__, "_wrapped_call")
    if watched.attribute(wrapper, "cls_call") is not None:
        raise Unwatchable("a module that is called in another way")
    return super(wrapper.cls, called.__self__).__call__


def _is_idle(hook: Any, model: Any, watched: Watchlist) -> bool:
    """Whether it is one of `ExportedProgram.module`'s, and does nothing on more arguments of a kind that has passed."""
    if hook is _unlift._check_input_constraints_pre_hook:
        for name in ("validate_inputs", "_in_spec", "_guards_fn"):  # with the last, the graph checks the sizes itself
            watched.attribute(model, name)
        return True
    return _is_among(hook, _EXPORT_HOOKS)


def _function_of(compiled: Any, watched: Watchlist) -> tuple[FunctionType, tuple[Any, ...]]:
    """The function whose frame Dynamo replaces, and its `self` if it has one."""
    called = _without_fx(compiled._torchdynamo_orig_callable, watched)
    if type(called) is MethodType and getattr(called.__func__, "__code__", None) in _MODULE_CALLS:
        model = called.__self__
        hooks = [watched.attribute(model, f"_{name}") for name in _HOOKS]
        for each in (*hooks, *(watched.attribute(nn_module, f"_global_{name}") for name in _HOOKS)):
            watched.dictionary(each)
            if not all(_is_idle(hook, model, watched) for hook in each.values()):
                raise Unwatchable("a hook that runs outside the graph")
        if called.__func__.__code__ is not _MODULE_CALLS[0]:
            inner = watched.attribute(model, "_compiled_call_impl") or watched.attribute(model, "_call_impl")
            if getattr(inner, "__code__", None) is not _MODULE_CALLS[0] or inner.__self__ is not model:
                raise Unwatchable("a module that is called in another way")
        called = watched.attribute(model, "forward")
    function, bound = (called.__func__, (called.__self__,)) if type(called) is MethodType else (called, ())
    if type(function) is not FunctionType:
        raise Unwatchable("a callable of another kind")
    return function, bound


@functools.lru_cache(maxsize=1024)
def _reader(sources: tuple[str, ...]) -> Callable[[dict[str, Any]], list[Any]]:
    """Dynamo names a source by the code that fetches it from the frame's variables."""
    return eval(f"lambda L: [{', '.join(sources)}]", {})


class Frame:
    """What Dynamo's `frame` would do in a call of `compiled` with such arguments, while `watched` is unchanged."""

    def __init__(self, frame: FrameType, compiled: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.watched = watched = Watchlist()
        function, self._bound = _function_of(compiled, watched)
        code = watched.attribute(function, "__code__")
        entries = [entry for entry in _debug_get_cache_entry_list(code) if entry.code is frame.f_code]
        # `torch.compiler.reset` empties that map.
        if not entries or watched.entry(orig_code_map.values, id(frame.f_code)) is not code:
            raise Unwatchable("the frame of another function")
        self._ending = _like(function, transform_code_object(frame.f_code, _skip_to_ending)[0], watched)

        self._signature = inspect.signature(_like(function, code, watched))
        call = self._signature.bind(*self._bound, *args, **kwargs)
        given = set(call.arguments)
        call.apply_defaults()
        self._fixed = {name: value for name, value in call.arguments.items() if name not in given}
        self._fixed |= zip(code.co_freevars, map(watched.cell, function.__closure__ or ()), strict=True)

        self._root = entries[0].guard_manager.root
        self._sizes: list[Any] = self._root.get_epilogue_lambda_guards()
        try:
            walk = Walk(self._root, watched, self._locals(args, kwargs), given, function.__globals__)
        except LookupError:
            raise Unwatchable("an item that has gone since the guards ran") from None
        self._sources, self._layout_guards = walk.sources, list(walk.layout_guards.values())
        self._guarded_tensors = _reader(tuple(walk.layout_guards))

    def finish(self, outputs: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Make the call's side effects, and build its result from the graph's outputs."""
        return self._ending(outputs, *self._bound, *args, **kwargs)

    def _locals(self, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        return self._fixed | self._signature.bind(*self._bound, *args, **kwargs).arguments

    def guards_pass(self, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        return self._root.check(self._locals(args, kwargs))

    def sizes(self, args: Sequence[Any], kwargs: dict[str, Any], wanted: tuple[str, ...]) -> list[int] | None:
        """The values of these `size_name`s, or None if the graph does not take the call's sizes.

        With none wanted, the tensors' layouts are known to fit. The guards on symbolic numbers are Python code, which
        may read anything, so they are always run.
        """
        if not (self._sizes or wanted):
            return []
        local = self._locals(args, kwargs)
        if wanted and not all(map(operator.call, self._layout_guards, self._guarded_tensors(local))):
            return None
        return _reader(wanted)(local) if all(guard(local) for guard in self._sizes) else None

    def size_name(self, source: Any) -> str | None:
        """For an input of the graph that is a size, a stride or the offset of one of the call's tensors."""
        is_size = isinstance(source, TensorPropertySource) and self._sources.get(source.base.name) is GIVEN_TENSOR
        return source.name if is_size else None

    def is_argument(self, source: Any, value: Any) -> bool:
        """Whether an input of the graph is one of the call's tensors. If not, calls of one shape give one value."""
        derived = isinstance(source, TensorPropertySource | FloatTensorSource)
        known = self._sources.get((source.base if derived else source).name, Unwatchable)
        if known is GIVEN_TENSOR or known is GIVEN_CONSTANT:
            return known is GIVEN_TENSOR and not derived
        if known is value or (isinstance(source, TensorPropertySource) and id(known) in self.watched.tensors):
            return False
        if type(known) is float and isinstance(value, torch.Tensor) and repr(value.item()) == repr(known):
            return False
        raise Unwatchable("an input that no guard leads to")
