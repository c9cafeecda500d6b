"""Calls a graph without going through Dynamo, whose guards can take a quarter of a small net's time.

A call that Dynamo served with one graph leaves a *route*. A later call takes it if its arguments and the thread's modes
are of the same kind, and nothing that the graph's guards look at has changed. Every other call goes through Dynamo.
The route to a graph with symbolic sizes serves all the shapes that its guards take.
"""

import functools
import gc
import sys
import weakref
from collections.abc import Callable, Hashable, Sequence
from types import FrameType
from typing import Any, NamedTuple

import torch

from stridewise import debug
from stridewise.codegen import host_target
from stridewise.compat.guards import frames
from stridewise.compat.guards.objects import CONSTANTS, IS_KNOWN, TENSORS, Unwatchable
from stridewise.runtime.checksums import Words

_MOST_ROUTES = 1024
_MOST_ITEMS = 256  # of a container among the arguments
_PATIENCE = 1024  # the most calls between two attempts at a watch, each of which takes as long as some ten calls
_PAID_OFF = 32  # direct calls, after which a change is no sign that more will follow


class _Indescribable(Exception):
    pass


def _describe(item: Any, tensors: dict[int, torch.Tensor]) -> Any:
    """All that guards may test of an argument, but for layouts. `tensors` gains those in it, by their ids."""
    kind = type(item)
    if kind in TENSORS:
        if id(item) in tensors:
            return list(tensors).index(id(item))
        if item.layout is not torch.strided or item.is_nested or item.__dict__:  # marks on sizes are attributes
            raise _Indescribable
        tensors[id(item)] = item
        return kind, item.dtype, item.device, item.requires_grad, frames.dispatch_keys(item)
    if kind in CONSTANTS:
        return kind, repr(item) if kind in (float, complex) else item  # 0.0 equals -0.0, and NaN equals nothing
    if kind in (tuple, list, dict) and len(item) <= _MOST_ITEMS:
        return kind, *[_describe(each, tensors) for each in (item.items() if kind is dict else item)]
    raise _Indescribable


class _Watch:
    """A frame of Dynamo's, and the means to tell that it would run again."""

    def __init__(self, frame: frames.Frame) -> None:
        self.frame, self.calls = frame, 0
        self._words = Words({}, frame.watched.words)

    def holds(self) -> bool:
        return self._words.agree() and self.frame.watched.holds()

    def is_lost(self) -> bool:
        """Whether an object has changed, and not just a mode."""
        return not (self._words.agree() and self.frame.watched.entries_hold())


class _Route(NamedTuple):
    watch: _Watch
    graph: Callable[..., Any]
    inputs: list[Any]  # the graph's, with gaps for the call's tensors
    gaps: list[tuple[int, int]]  # which input is which of those tensors
    size_gaps: list[int]  # the inputs that are their sizes
    size_names: tuple[str, ...]


class _Call(NamedTuple):
    routes: "_Routes"
    key: Hashable
    layouts: Hashable
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    tensors: dict[int, torch.Tensor]


class _Routes:
    """Those of one compiled function."""

    def __init__(self, compiled: Callable[..., Any]) -> None:
        self.compiled = compiled
        self.by_key: dict[Hashable, tuple[_Route, ...]] = {}  # with the layouts, or with None for any
        self._watches: dict[Hashable, _Watch] = {}  # by graph, and by which parameters the call gives
        self._misses: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()  # by graph
        _all_routes[id(self)] = self

    def learn(self, call: _Call, frame: FrameType, graph: Any, sources: Sequence[Any], inputs: Sequence[Any]) -> None:
        """Dynamo's `frame` is about to run `graph` for this call."""
        name = graph, len(call.args), *call.kwargs
        watch = self._watches.get(name)
        if watch is None or not watch.holds():
            if watch is not None:
                self._drop(name)
                if watch.calls >= _PAID_OFF:
                    self._misses[graph] = 0
            misses = self._misses[graph] = self._misses.get(graph, 0) + 1
            if misses.bit_count() != 1 and misses % _PATIENCE:
                return
            watch = _Watch(frames.Frame(frame, self.compiled, call.args, call.kwargs))
            # Another thread may have changed something since Dynamo looked.
            if not (watch.frame.guards_pass(call.args, call.kwargs) and watch.holds()):
                return
        fixed, gaps, sizes, places = list(inputs), [], {}, list(call.tensors)
        for position, (source, value) in enumerate(zip(sources, inputs, strict=True)):
            if size := watch.frame.size_name(source):
                sizes[position] = size
            elif watch.frame.is_argument(source, value):
                if id(value) not in places:
                    raise Unwatchable("an argument that reaches the graph in another form")
                fixed[position] = None
                gaps.append((position, places.index(id(value))))
        if watch.frame.watched.tensors.keys().isdisjoint(places):
            if len(self.by_key) >= _MOST_ROUTES:
                self.by_key.clear()
            key, route = (
                (call.key, None if sizes else call.layouts),
                _Route(watch, graph, fixed, gaps, [*sizes], (*sizes.values(),)),
            )
            others = [other for other in self.by_key.get(key, ()) if sizes and other.graph is not graph]
            self._watches[name], self.by_key[key] = watch, (route, *others)

    def _drop(self, name: Hashable) -> None:
        watch = self._watches.pop(name, None)
        for key, routes in self.by_key.copy().items():
            if kept := tuple(route for route in routes if route.watch is not watch):
                self.by_key[key] = kept
            else:
                self.by_key.pop(key, None)

    def drop_lost(self) -> None:
        for name, watch in self._watches.copy().items():
            if watch.is_lost():
                self._drop(name)


_all_routes: weakref.WeakValueDictionary[int, _Routes] = weakref.WeakValueDictionary()


def _free_replaced(phase: str, details: dict[str, int]) -> None:
    """A watch keeps its objects alive. Those that the program has let go of must not wait for a next call."""
    if phase == "start" and details["generation"] == 2:
        for reference in _all_routes.valuerefs():
            if (routes := reference()) is not None:
                routes.drop_lost()


def _through_dynamo(call: _Call) -> Any:
    """A graph finds `call` in this frame."""
    return call.routes.compiled(*call.args, **call.kwargs)


def _with_routes(compiled: Callable[..., Any]) -> Callable[..., Any]:
    routes = _Routes(compiled)

    def call(*args: Any, **kwargs: Any) -> Any:
        tensors: dict[int, torch.Tensor] = {}
        modes = frames.modes()
        try:
            key = modes and (modes, _describe(args, tensors), _describe(kwargs, tensors) if kwargs else None)
        except (_Indescribable, RecursionError):
            key = None
        if key is None:
            return compiled(*args, **kwargs)
        given = list(tensors.values())
        layouts = tuple([(x.shape, x.stride(), x.storage_offset()) for x in given])
        for route in routes.by_key.get((key, layouts)) or routes.by_key.get((key, None), ()):
            watch, frame = route.watch, route.watch.frame
            sizes = frame.sizes(args, kwargs, route.size_names)
            if sizes is not None and watch.holds() and frame.watched.tensors.keys().isdisjoint(tensors):
                watch.calls += 1
                inputs = route.inputs.copy()
                for position, size in zip(route.size_gaps, sizes, strict=True):
                    inputs[position] = size
                for position, index in route.gaps:
                    inputs[position] = given[index]
                return frame.finish(route.graph(*inputs), args, kwargs)
        return _through_dynamo(_Call(routes, key, layouts, args, kwargs, tensors))

    frames.never_traced(call.__code__)
    return call


def leaving_routes(graph: Callable[..., Any], sources: Sequence[Any] | None) -> Callable[..., Any]:
    """`graph`, for Dynamo to call. `sources` are its `input_sources`."""
    if sources is None or not IS_KNOWN or host_target() is None:
        return graph

    def run(*inputs: Any) -> Any:
        if (found := frames.frames_up_to(sys._getframe(), _through_dynamo.__code__)) is not None:
            call = found[1].f_locals["call"]
            try:
                call.routes.learn(call, found[0], graph, sources, inputs)
            except Unwatchable as obstacle:
                debug.show(debug.PLANS, functools.partial("no direct call, because of {}".format, obstacle))
        return graph(*inputs)

    return run


def install() -> None:
    frames.never_traced(frames.modes.__code__)
    frames.on_compiled_function(_with_routes)
    gc.callbacks.append(_free_replaced)
