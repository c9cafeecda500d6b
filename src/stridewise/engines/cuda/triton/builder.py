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
from stridewise.errors import UnsupportedError
from stridewise.ir.ops import Op
from stridewise.ir.types import DType, Shape
from stridewise.layout import Layout, contiguous, span
from stridewise.native.arena import aligned

# Round figures for a data-centre GPU. They only rank candidates, so their ratios matter and their sizes do not.
BYTES_PER_SECOND, SCALAR_FLOPS, TENSOR_FLOPS, LAUNCH_SECONDS = 2.5e12, 4e13, 5e14, 2e-6
# A rank equal to ATen's. The planner gives a tie to ATen.
AFTER_ATEN: dict[str, Any] = {"general": True, "cost": math.inf}
_NARROW = 1 << 30  # positions in arrays below this size fit 32 bits, with room for a tile that sticks out


def load(launch: Launch, device: Device) -> Action:
    from stridewise.engines.cuda.triton import _launch

    return _launch.interpret(launch) if device.interpreted else _launch.load(launch, device)


class Builder:
    """Collects a step's launches."""

    def __init__(self, problem: Problem) -> None:
        self.problem, self.device = problem, device_of(problem.device)
        specs = problem.inputs + problem.outputs
        arrays = [Array(Ref(Operand(i)), spec.layout, spec.dtype) for i, spec in enumerate(specs)]
        self.inputs, self.outputs = arrays[: len(problem.inputs)], arrays[len(problem.inputs) :]
        self._largest = max(max(span(spec.layout), spec.layout.numel) for spec in specs)
        self._temps: dict[Any, int] = {}
        self._tables: dict[Any, torch.Tensor] = {}
        self._workspace_size = 0
        self._actions: list[tuple[Action, Sequence[Ref]]] = []

    def temp(self, layout: Layout, dtype: DType) -> Array:
        temp = Temp(span(layout) * dtype.size)
        self._temps[temp] = self._workspace_size
        self._workspace_size += aligned(temp.size)
        return Array(Ref(temp), layout, dtype)

    def table(self, rows: np.ndarray, dtype: DType, shape: Shape) -> Array:
        """A matrix that is copied to the card now. The array is its first row, reshaped."""
        table = Table(np.ascontiguousarray(rows, dtype.value))
        where = "cpu" if self.device.index is None else torch.device("cuda", self.device.index)
        self._tables[table] = torch.from_numpy(table.array).to(where)
        return Array(Ref(table), contiguous(rows[0].reshape(shape).shape), dtype)

    def kernel(self, name: str, largest: int = 0) -> Kernel:
        """`largest` is the highest position that the kernel computes, if that may lie beyond all of its arrays."""
        return Kernel(name, wide=max(self._largest, largest) >= _NARROW)

    def launch(self, launch: Launch) -> None:
        self.add(load(launch, self.device), launch.refs)

    def add(self, action: Action, refs: Sequence[Ref]) -> None:
        self._actions.append((action, refs))

    def store_result(self, tile: Tile, value: Var) -> None:
        """Pass the anchor's first result through the epilogue, to the outputs."""
        epilogue = self.problem.epilogue
        tile.apply(epilogue, [value, *self.inputs[self.problem.arity :]], self.outputs[: len(epilogue.dtypes)])

    def _locate(self, ref: Ref) -> tuple[int, int]:
        """An index into a call's addresses, which are the operands', the workspace's and the tables'; and an offset."""
        if isinstance(ref.buffer, Operand):
            return ref.buffer.position, ref.offset
        workspace = len(self.inputs) + len(self.outputs)
        if isinstance(ref.buffer, Table):
            return workspace + 1 + list(self._tables).index(ref.buffer), ref.offset
        return workspace, self._temps[ref.buffer] + ref.offset

    def finish(self) -> Host:
        actions = [(action, list(map(self._locate, refs))) for action, refs in self._actions]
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

        return Host(run, self._workspace_size, direct)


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
