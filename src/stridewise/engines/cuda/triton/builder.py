"""What the GPU engines share: a step under construction, and the host procedure that it becomes."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from stridewise.compat.cuda import on_device
from stridewise.engines.arrays import Array
from stridewise.engines.cuda.device import Device, device_of, served
from stridewise.engines.cuda.triton.language import Action, Kernel, Launch, Var
from stridewise.engines.cuda.triton.tiles import Tile
from stridewise.engines.procedure import Host, Operand, Ref, Table, Temp
from stridewise.engines.protocol import API_VERSION, Candidate, Declined, Problem
from stridewise.engines.staged import Staged
from stridewise.errors import UnsupportedError
from stridewise.ir.ops import Op
from stridewise.ir.types import DType, Shape
from stridewise.layout import Layout, contiguous, span
from stridewise.native.arena import aligned

# Round figures for a data-centre GPU. They only rank candidates, so their ratios matter and their sizes do not.
BYTES_PER_SECOND, SCALAR_FLOPS, TENSOR_FLOPS, LAUNCH_SECONDS = 2.5e12, 4e13, 5e14, 2e-6
# A rank equal to ATen's. The planner gives a tie to ATen.
AFTER_ATEN: dict[str, Any] = {"general": True, "cost": math.inf}
_KEPT = "kept"  # among a call's tensors, the one that holds the constant temps
_NARROW = 1 << 30  # positions in arrays below this size fit 32 bits, with room for a tile that sticks out


def load(launch: Launch, device: Device) -> Action:
    from stridewise.engines.cuda.triton import _launch

    return _launch.interpret(launch) if device.interpreted else _launch.load(launch, device)


class Builder:
    """Collects a step's launches."""

    def __init__(self, problem: Problem) -> None:
        self.problem, self.device = problem, device_of(problem.device)
        specs = problem.inputs + problem.outputs
        arrays = [Array(Ref(Operand(i)), *spec) for i, spec in enumerate(specs)]
        self.inputs = arrays[: len(problem.inputs)]
        self.outputs = [array._replace(constant=False) for array in arrays[len(problem.inputs) :]]
        self._largest = max(max(span(spec.layout), spec.layout.numel) for spec in specs)
        self._temps: dict[Any, int] = {}
        self._tables: dict[Any, torch.Tensor] = {}
        self._workspace_size = 0
        self._actions: list[tuple[Action, Sequence[Ref]]] = []
        self._kept: dict[Any, int] = {}
        self._kept_size = 0
        self._ahead: list[Launch] = []

    def temp(self, layout: Layout, dtype: DType, constant: bool = False) -> Array:
        """Workspace, or with `constant` memory that a launch fills from constant arrays alone."""
        temp = Temp(span(layout) * dtype.size)
        if constant:
            self._kept[temp] = self._kept_size
            self._kept_size += aligned(temp.size)
        else:
            self._temps[temp] = self._workspace_size
            self._workspace_size += aligned(temp.size)
        return Array(Ref(temp), layout, dtype, constant)

    def table(self, rows: np.ndarray, dtype: DType, shape: Shape) -> Array:
        """A matrix that is copied to the card now. The array is its first row, reshaped."""
        table = Table(np.ascontiguousarray(rows, dtype.value))
        where = "cpu" if self.device.index is None else torch.device("cuda", self.device.index)
        self._tables[table] = torch.from_numpy(table.array).to(where)
        return Array(Ref(table), contiguous(rows[0].reshape(shape).shape), dtype)

    def kernel(self, name: str, largest: int = 0) -> Kernel:
        """`largest` is the highest position that the kernel computes, if that may lie beyond all of its arrays."""
        return Kernel(name, wide=max(self._largest, largest) >= _NARROW)

    def launch(self, launch: Launch, ahead: bool = False) -> None:
        """With `ahead` the launch fills constant temps, and need run only when the weights change."""
        if ahead:
            self._ahead.append(launch)
        else:
            self.add(load(launch, self.device), launch.refs)

    def add(self, action: Action, refs: Sequence[Ref]) -> None:
        self._actions.append((action, refs))

    def store_result(self, tile: Tile, value: Var) -> None:
        """Pass the anchor's first result through the epilogue, to the outputs."""
        epilogue = self.problem.epilogue
        tile.apply(epilogue, [value, *self.inputs[self.problem.arity :]], self.outputs[: len(epilogue.dtypes)])

    def finish(self) -> Host:
        inputs, outputs = ([array.ref.buffer for array in arrays] for arrays in (self.inputs, self.outputs))
        ahead = [(load(launch, self.device), launch.refs) for launch in self._ahead]
        whole = self._host([*ahead, *self._actions], [*inputs, *outputs], self._workspace_size + self._kept_size)
        if not ahead:
            return whole
        used = {ref.buffer for launch in self._ahead for ref in launch.refs}
        reads = [buffer for buffer in inputs if buffer in used]
        slots = [*reads, _KEPT]
        return Staged(
            whole.run,
            whole.workspace_size,
            whole.direct,
            reads=tuple(map(inputs.index, reads)),
            size=self._kept_size,
            prepare=self._host(ahead, slots, 0),
            rest=self._host(self._actions, [*inputs, _KEPT, *outputs], self._workspace_size),
            identity=tuple(
                launch._replace(refs=tuple(self._locate(ref, slots) for ref in launch.refs))  # type: ignore[misc]
                for launch in self._ahead
            ),
        )

    def _locate(self, ref: Ref, slots: list[Any]) -> tuple[int, int]:
        """An index into a call's addresses, which are those of `slots`, the workspace and the tables; and an offset."""
        workspace = len(slots)
        if isinstance(ref.buffer, Operand):
            return slots.index(ref.buffer), ref.offset
        if isinstance(ref.buffer, Table):
            return workspace + 1 + list(self._tables).index(ref.buffer), ref.offset
        if ref.buffer not in self._kept:
            return workspace, self._temps[ref.buffer] + ref.offset
        offset = self._kept[ref.buffer] + ref.offset
        return (slots.index(_KEPT), offset) if _KEPT in slots else (workspace, self._workspace_size + offset)

    def _host(self, listed: Sequence[tuple[Action, Sequence[Ref]]], slots: list[Any], workspace_size: int) -> Host:
        actions = [(action, [self._locate(ref, slots) for ref in refs]) for action, refs in listed]
        device, tables = self.device, list(self._tables.values())

        def queue(addresses: list[int]) -> None:
            if tables:
                addresses = addresses + [table.data_ptr() for table in tables]
            for action, places in actions:
                action([addresses[position] + offset for position, offset in places])

        def absent(_: list[int]) -> None:
            raise UnsupportedError(f"this plan was built from a description of {device.name}, and cannot run")

        direct = queue if device.interpreted else absent if device.index is None else on_device(device.index, queue)

        def run(inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor], workspace: torch.Tensor) -> None:
            direct([tensor.data_ptr() for tensor in (*inputs, *outputs, workspace)])

        return Host(run, workspace_size, direct)


def traffic(problem: Problem) -> float:
    """Seconds for one launch that touches each of the problem's tensors once."""
    size = sum(min(span(spec.layout), spec.layout.numel) * spec.dtype.size for spec in problem.inputs + problem.outputs)
    return LAUNCH_SECONDS + size / BYTES_PER_SECOND


def candidate(
    problem: Problem, add_launches: Callable[..., None], knobs: Mapping[str, Any] | None = None, **fields: Any
) -> Candidate:
    """A candidate that `add_launches(builder, **knobs)` builds."""

    def build() -> Host:
        builder = Builder(problem)
        add_launches(builder, **(knobs or {}))
        return builder.finish()

    return Candidate(build, knobs or {}, **{"cost": traffic(problem), **fields})


def require_elements(problem: Problem) -> None:
    if any(spec.layout.numel == 0 for spec in problem.inputs):
        raise Declined("an input is empty")


class TritonEngine:
    """An engine with one way to do things defines `add_launches`; one with knobs or limits overrides `offer`."""

    name: str
    ops: tuple[type[Op], ...]
    api_version = API_VERSION

    @property
    def devices(self) -> tuple[str, ...]:
        return served()

    def add_launches(self, b: Builder) -> None:
        raise NotImplementedError

    def offer(self, problem: Problem) -> Sequence[Candidate]:
        require_elements(problem)
        return [candidate(problem, self.add_launches)]
