"""Everything that is asked of cuDNN: the graph of a pattern, its engine configurations and their notes, and plans."""

import atexit
import collections
import contextlib
import functools
import gc
import math
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import cudnn
import torch

from stridewise.compat.cuda import cudnn_executor, current_stream
from stridewise.engines.cuda.cudnn.recipes import Pattern
from stridewise.engines.cuda.device import Device
from stridewise.engines.dtypes import TO_TORCH
from stridewise.engines.protocol import Declined
from stridewise.ir.ops import Conv, ConvDgrad
from stridewise.ir.types import DType, Shape

_TYPES = {
    DType.float64: cudnn.data_type.DOUBLE,
    DType.float32: cudnn.data_type.FLOAT,
    DType.float16: cudnn.data_type.HALF,
    DType.bfloat16: cudnn.data_type.BFLOAT16,
    DType.int8: cudnn.data_type.INT8,
}
_NOTES = ("tensor_core", "down_convert_inputs", "reduced_precision_reduction", "fft", "nondeterministic", "winograd")
_REORDERS = {cudnn.behavior_note.REQUIRES_FILTER_INT8x32_REORDER, cudnn.behavior_note.REQUIRES_BIAS_INT8x32_REORDER}
_thread = threading.local()
_handles: list[Any] = []  # all that exist
_idle: dict[int, list[Any]] = collections.defaultdict(list)  # by card: those whose thread has ended
_plans: "weakref.WeakSet[Plan]" = weakref.WeakSet()


class Config(NamedTuple):
    """One of cuDNN's engines with its knobs set."""

    engine: int
    knobs: tuple[tuple[str, int], ...]
    notes: frozenset[str] = frozenset()
    fallback: bool = False


class _Lease:
    """A thread's hold on a handle. Graphs that were built with it may outlive the thread, so it is passed on."""

    def __init__(self, index: int) -> None:
        try:
            self.handle = _idle[index].pop()
        except IndexError:
            self.handle = cudnn.create_handle()
            _handles.append(self.handle)
        weakref.finalize(self, _idle[index].append, self.handle).atexit = False


def _handle(index: int) -> Any:
    """This thread's handle for the current card, set to torch's current stream. cuDNN's handles can't be shared."""
    leases = vars(_thread)
    lease = leases.get(f"cuda:{index}") or leases.setdefault(f"cuda:{index}", _Lease(index))
    cudnn.set_stream(lease.handle, current_stream(index))
    return lease.handle


@atexit.register
def release() -> None:
    """Free every graph and handle. Compiled models last as long as the process, and the frontend reports what is left.

    A plan that is called afterwards, as by another exit handler, is built again.
    """
    global _thread
    for plan in list(_plans):
        plan.executor = None
    _properties.cache_clear()
    gc.collect()  # a graph and its tensors refer to each other
    _thread = threading.local()
    _idle.clear()
    while _handles:
        with contextlib.suppress(RuntimeError):  # after a fault on the card, nothing can be freed
            cudnn.destroy_handle(_handles.pop())


@contextlib.contextmanager
def _asking(device: Device) -> Iterator[None]:
    """Plan on a device. The frontend reports some refusals as a `RuntimeError` with the back end's status."""
    try:
        with contextlib.nullcontext() if device.index is None else torch.cuda.device(device.index):
            yield
    except (cudnn.cudnnGraphNotSupportedError, RuntimeError) as error:
        if not isinstance(error, cudnn.cudnnGraphNotSupportedError) and "CUDNN_" not in str(error):
            raise
        reason = "it has no engine for it" if "No valid engine configs" in str(error) else str(error).splitlines()[0]
        raise Declined(f"cuDNN refuses it: {reason[:200]}") from error


@functools.cache
def _properties(profile: str) -> Any:
    return cudnn.create_device_properties(profile)


def graph_of(pattern: Pattern, device: Device) -> Any:
    """The validated operation graph. The pattern's tensors have the uids 1, 2, ..."""
    op, wide = pattern.op, _TYPES[pattern.a.dtype.accumulator]
    where = (
        {"device_property": _properties(device.profile)} if device.index is None else {"handle": _handle(device.index)}
    )
    graph = cudnn.pygraph(intermediate_data_type=wide, compute_data_type=wide, **where)
    height = max(2 - op.rank, 0)  # cuDNN has no 1-D convolution

    def geometry(shape: Shape) -> tuple[list[int], list[int]]:
        sizes = (*shape[:2], *[1] * height, *shape[2:])
        return list(sizes), list(pattern.layout(sizes).strides)

    a, b, *addends = (
        graph.tensor(*geometry(shape), data_type=_TYPES[dtype], uid=uid)
        for uid, (shape, dtype) in enumerate(pattern.tensors[:-1], 1)
    )
    convolve = (
        graph.conv_fprop
        if isinstance(op, Conv)
        else graph.conv_dgrad
        if isinstance(op, ConvDgrad)
        else graph.conv_wgrad
    )
    y = convolve(
        a,
        b,
        pre_padding=[0] * height + [before for before, _ in op.padding],
        post_padding=[0] * height + [after for _, after in op.padding],
        stride=[1] * height + list(op.stride),
        dilation=[1] * height + list(op.dilation),
        compute_data_type=cudnn.data_type.INT32 if pattern.a.dtype is DType.int8 else wide,
    )
    sizes, strides = geometry(pattern.result.shape)
    for addend in addends:  # the precompiled kernels are matched only with the side input before the bias
        y = graph.add(y.set_dim(sizes).set_stride(strides), addend)
    if pattern.relu:
        y = graph.relu(y.set_dim(sizes).set_stride(strides))
    y.set_output(True).set_dim(sizes).set_stride(strides).set_data_type(_TYPES[pattern.result.dtype])
    y.set_uid(len(pattern.tensors))
    graph.validate()
    graph.build_operation_graph()
    return graph


def _configured(pattern: Pattern, config: Config, device: Device) -> Any:
    """A graph whose only plan, not yet built, is that configuration."""
    graph = graph_of(pattern, device)
    graph.create_execution_plan(config.engine, {getattr(cudnn.knob_type, k.upper()): v for k, v in config.knobs})
    return graph


def _has_any(graph: Any, notes: Sequence[str]) -> bool:
    """The frontend can filter by numerical notes but not list them. Its filters are tried before its workspace limit,
    which no plan meets here, so its complaint tells without anything being built. It spoils the graph.
    """
    graph.deselect_numeric_notes([getattr(cudnn.numerical_note, note.upper()) for note in notes])
    try:
        graph.deselect_workspace_greater_than(-1).build_plan_at_index(0)
    except cudnn.cudnnGraphNotSupportedError as error:
        if "Deselecting" in str(error) or "workspace violation" in str(error):
            return "Deselecting" in str(error)
    raise Declined("cuDNN does not tell this engine's numerical notes")


def _notes(pattern: Pattern, config: Config, device: Device) -> frozenset[str] | None:
    """An engine's notes, or None if it is not to be used."""
    fresh, (common, *rare) = functools.partial(_configured, pattern, config, device), _NOTES
    try:
        with _asking(device):
            graph = fresh()
            if _REORDERS.intersection(graph.get_behavior_notes_for_plan_at_index(0)):
                return None
            possible = [common, *rare] if _has_any(graph, rare) else [common]
            notes = {note for note in possible if _has_any(fresh(), [note])}
    except Declined:
        return None
    if pattern.a.dtype is DType.float32 and "tensor_core" in notes:
        notes.add("tf32")
    return frozenset(notes)


def _listed(pattern: Pattern, device: Device, mode: Any) -> list[Config]:
    with _asking(device):
        graph = graph_of(pattern, device)
        graph.create_execution_plans([mode])
        # The frontend's own engines, written in Python, have no index in the back end's list.
        pairs = [
            graph.get_engine_and_knobs_at_index(i) for i, plan in enumerate(graph.plans) if plan.cpp_index is not None
        ]
    return [Config(engine, tuple(sorted((k.name.lower(), v) for k, v in knobs.items()))) for engine, knobs in pairs]


@functools.lru_cache(maxsize=4096)
def configs(pattern: Pattern, device: Device) -> list[Config]:
    """cuDNN's heuristic list, then what its fallback list adds. Raises `Declined` rather than return none."""
    listed: dict[Config, bool] = {}
    reason = Declined("cuDNN has no usable engine for it")
    for mode in (cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK):
        try:
            for config in _listed(pattern, device, mode):
                listed.setdefault(config, mode == cudnn.heur_mode.FALLBACK)
        except Declined as declined:
            reason = declined
    first = {config.engine: config for config in reversed(listed)}
    notes = {engine: _notes(pattern, config, device) for engine, config in first.items()}
    found = [
        c._replace(notes=known, fallback=late) for c, late in listed.items() if (known := notes[c.engine]) is not None
    ]
    if not found:
        raise reason
    return found


_keeps_nan: dict[tuple[Device, DType, bool, int, int], bool] = {}


class Plan:
    """A built execution plan. It runs on the current card and stream, and may be shared by threads."""

    def __init__(self, pattern: Pattern, config: Config, device: Device) -> None:
        self._index, self._settings = device.index, (pattern, config, device)
        self.executor: Callable[..., None] | None = None  # it holds the graph
        _plans.add(self)
        with _asking(device):
            self._build()
            if pattern.relu and device.index is not None:
                key = (device, pattern.a.dtype, pattern.channels_last, pattern.op.rank, config.engine)
                if key not in _keeps_nan:
                    _keeps_nan[key] = self._passes_nan(pattern)
                if not _keeps_nan[key]:
                    raise Declined("its fused ReLU turns NaN into a number")

    def _build(self) -> Callable[..., None]:
        graph = _configured(*self._settings)
        graph.build_plan_at_index(0)
        self.workspace_size: int = graph.get_workspace_size_plan_at_index(0)
        self.executor = executor = cudnn_executor(graph)
        return executor

    def execute(self, addresses: Sequence[int], workspace: int) -> None:
        assert self._index is not None
        (self.executor or self._build())(dict(enumerate(addresses, 1)), workspace, _handle(self._index))

    def _passes_nan(self, pattern: Pattern) -> bool:
        """cuDNN promises this only for its slowest engine, and max(NaN, 0) is 0 on a GPU unless care is taken."""
        try:
            with torch.device(f"cuda:{self._index}"):
                tensors = [torch.zeros(x.numel, dtype=TO_TORCH[x.dtype]) for x in pattern.tensors]
                workspace = torch.empty(self.workspace_size, dtype=torch.uint8)
        except torch.OutOfMemoryError:
            raise Declined("there is no memory to try it in") from None
        tensors[-2].fill_(math.nan)  # the bias
        self.execute([tensor.data_ptr() for tensor in tensors], workspace.data_ptr())
        return bool(tensors[-1].isnan().all())
