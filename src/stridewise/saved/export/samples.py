"""Whether a graph treats the samples of a batch apart and alike, which cutting the batch into pieces relies on.

Each element has an *owner*: the sample that it follows from. Owners go through views as the numbers do, so a batch may
be folded into other dimensions; samples mix where one result would have two. Each sample also has a *history* in each
tensor: a hash of what has been done to it, and with which constants. It must not tell its place or the batch's size.
"""

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from stridewise.errors import ShapeError, UnsupportedError
from stridewise.ir import ops
from stridewise.ir.arrays import NUMPY
from stridewise.ir.folding import evaluated
from stridewise.ir.graph import Node, Value
from stridewise.ir.reaches import Reach, reaches_of
from stridewise.ir.traced import Traced

_NOBODY = -1
_LARGE = 1 << 16  # elements of a constant that is taken for a weight, and not read, if all samples meet all of it


class _Mixed(Exception):
    """At a node, or why the node cannot be followed."""


class _Owned(NamedTuple):
    owners: np.ndarray  # broadcasts to the tensor
    histories: Mapping[int, int]


def _squeezed(array: np.ndarray) -> np.ndarray:
    """With size 1 in each dimension along which nothing changes."""
    for dim in range(array.ndim):
        first = array[(slice(None),) * dim + (slice(1),)]
        if array.shape[dim] > 1 and (array.strides[dim] == 0 or (array == first).all()):
            array = first
    return array


def _joined(owners: np.ndarray, dims: tuple[int, ...]) -> np.ndarray:
    one = owners.max(dims, keepdims=True)
    if ((owners != one) & (owners != _NOBODY)).any():
        raise _Mixed
    return one


def _reshaped(owners: np.ndarray, old: Sequence[int], new: Sequence[int]) -> np.ndarray:
    """Trailing dimensions that lie within one owner are never written out."""
    varying = max((dim + 1 for dim in range(owners.ndim) if owners.shape[dim] > 1), default=0)
    run = math.prod(old[varying:])
    kept = next(dim for dim in range(len(new) + 1) if run % math.prod(new[dim:]) == 0)
    leading = np.broadcast_to(owners.reshape(owners.shape[:varying]), old[:varying])
    return leading.repeat(run // math.prod(new[kept:])).reshape((*new[:kept], *[1] * (len(new) - kept)))


def _reaches(node: Node) -> list[Reach]:
    if (found := reaches_of(node)) is None:
        raise _Mixed("stridewise cannot follow the samples through")
    return found


def _aligned(array: np.ndarray, reach: Reach, rank: int) -> np.ndarray:
    """An operand's array, of size 1 in what is used up, with the dimensions of the result."""
    sizes = dict(zip(reach, array.shape, strict=True))
    return array.reshape([sizes.get(dim, 1) for dim in range(rank)])


def _used_up(reach: Reach) -> tuple[int, ...]:
    return tuple(dim for dim, to in enumerate(reach) if to is None)


def _place(node: Node) -> str:
    name = repr(node.labels[0])[1:-1] if node.labels else node.op.kind
    return f"{name} ({', '.join(map(repr, node.inputs[:3]))} -> {node.outputs[0]!r})"


class _Flow:
    """The samples' way through one graph."""

    def __init__(self, traced: Traced, batch: int) -> None:
        self._graph, self._batch = traced.graph, batch
        self._arrays = {x: array.view(NUMPY[x.dtype]) for x, array in traced.weights.items()}
        self._arrays |= {x: np.array(number).astype(NUMPY[x.dtype]) for x, number in self._graph.literals.items()}
        self._owned: dict[Value, _Owned] = {}
        self._mixed: dict[Value, str] = {}
        self.makers: dict[int, Node] = {}  # of each history, in order
        for number, x in enumerate(x for x in self._graph.inputs if not x.constant):
            if x.numel:
                owners = np.arange(batch, dtype=np.min_scalar_type(-batch - 1)).reshape(-1, *[1] * (x.ndim - 1))
                self._owned[x] = _Owned(owners, dict.fromkeys(range(batch), number))
        for node in self._graph.nodes:
            self._visit(node)

    def _visit(self, node: Node) -> None:
        place = next((self._mixed[x] for x in node.inputs if x in self._mixed), None)
        if not place and node.outputs[0].numel and any(x in self._owned for x in node.inputs):
            try:
                owners = _squeezed(self._owners(node))
                if histories := self._histories(node, owners):
                    self._owned |= dict.fromkeys(node.outputs, _Owned(owners, histories))
            except _Mixed as mixed:
                place = f"{str(mixed) or 'the samples mix in'} {_place(node)}"
        if place:  # it matters only if it reaches an output
            self._mixed |= dict.fromkeys(node.outputs, place)

    def _owners_of(self, x: Value) -> np.ndarray:
        return self._owned[x].owners if x in self._owned else np.full([1] * x.ndim, _NOBODY, np.int8)

    def _owners(self, node: Node) -> np.ndarray:
        op, x, y = node.op, node.inputs[0], node.outputs[0]
        owners = self._owners_of(x)
        match op:
            case ops.Reshape():
                return _reshaped(owners, x.shape, y.shape)
            case ops.Regroup():
                split = _reshaped(owners, x.shape, op.sizes).transpose(op.order)
                return _reshaped(split, [op.sizes[dim] for dim in op.order], y.shape)
            case ops.View():
                return op.evaluate(np.broadcast_to(owners, x.shape))[0]
            case ops.Pad():
                widths = [pad if size > 1 else (0, 0) for size, pad in zip(owners.shape, op.padding, strict=True)]
                return np.pad(owners, widths, constant_values=_NOBODY)
            case ops.Cat():
                pieces = [(self._owners_of(part), part.shape[op.dim]) for part in node.inputs]
                shape = np.max([part.shape for part, _ in pieces], 0)
                spread = [np.broadcast_to(part, (*shape[: op.dim], n, *shape[op.dim + 1 :])) for part, n in pieces]
                return np.concatenate(spread, op.dim)
        parts = []
        for position, (x, reach) in enumerate(zip(node.inputs, _reaches(node), strict=True)):
            owners = self._owners_of(x)
            if position == 0 and isinstance(op, ops.Gather) and (picks := self._picks(node)):
                places = [self._numbers(index) if index in picks else 0 for index in node.inputs[1:]]
                grid = np.indices(owners.shape[len(places) :], sparse=True)
                parts.append(np.take(owners, np.ravel_multi_index((*places, *grid), owners.shape, "wrap")))
            elif position == 0 and isinstance(op, ops.Conv | ops.ConvDgrad) and owners.shape[1] > 1:
                groups = owners.reshape(len(owners), op.groups, -1)  # a sample may be a group of channels
                parts.append(_aligned(_joined(groups, (2,)).repeat(y.shape[1] // op.groups, 1), (0, 1, None), y.ndim))
            else:
                parts.append(_aligned(_joined(owners, _used_up(reach)), reach, y.ndim))
        return _joined(np.stack(np.broadcast_arrays(*parts)), (0,))[0, ...]

    def _picks(self, node: Node) -> list[Value]:
        """The indices of a gather that choose among samples, as in `x[arange(len(x)), i]`. They must be known."""
        table, *indices = node.inputs
        picks = [index for index, size in zip(indices, self._owners_of(table).shape, strict=False) if size > 1]
        if any(index in self._owned for index in picks):
            raise _Mixed("an input's values choose among the samples in")
        return picks

    def _numbers(self, wanted: Value) -> np.ndarray:
        """Of a tensor that follows from no sample."""
        pending = [wanted]
        while pending:
            x = pending[-1]
            if x in self._arrays:
                pending.pop()
            elif x.node is None or not x.numel:  # none of an input's numbers will be left
                self._arrays[x] = np.broadcast_to(np.zeros((), NUMPY[x.dtype]), x.shape)
            elif missing := [y for y in x.node.inputs if y not in self._arrays]:
                pending += missing
            else:
                arrays = [self._arrays[y] for y in x.node.inputs]
                self._arrays.update(zip(x.node.outputs, _computed(x.node, arrays), strict=True))
        return self._arrays[wanted]

    def _met(self, x: Value, reach: Reach, owners: np.ndarray, samples: Sequence[int]) -> Iterator[Hashable]:
        """For each sample, the part of a constant that it meets."""
        dims = {to: dim for dim, to in enumerate(reach) if to is not None and x.shape[dim] > 1 < owners.shape[to]}
        numbers = _squeezed(_bits(self._numbers(x))) if dims or x.numel <= _LARGE else np.zeros([1] * x.ndim)
        dims = {to: dim for to, dim in dims.items() if numbers.shape[dim] > 1}
        whole = None if dims else hash(numbers.tobytes())
        numbers = np.moveaxis(numbers, list(dims.values()), range(len(dims)))
        others = tuple(to for to in range(owners.ndim) if to not in dims)
        for sample in samples:
            yield hash(_squeezed(numbers[(owners == sample).any(others)]).tobytes()) if dims else whole

    def _histories(self, node: Node, owners: np.ndarray) -> dict[int, int]:
        op, samples = node.op, [sample for sample in np.unique(owners).tolist() if sample != _NOBODY]
        first = self._owned.get(node.inputs[0])
        reaches: Sequence[Reach]
        step: Hashable = op.kind, getattr(op, "scale", None), repr(op) if isinstance(op, ops.Pointwise) else None
        if isinstance(op, ops.View | ops.Pad | ops.Regroup):
            assert first is not None
            if not (isinstance(op, ops.Slice) and first.owners.shape[op.dim] == 1):
                return {sample: first.histories[sample] for sample in samples}
            step, reaches = (op.start, op.count, op.step), [()]
        else:
            reaches = _reaches(node)
        picks = self._picks(node) if isinstance(op, ops.Gather) else []
        columns = [
            map(self._owned[x].histories.get, samples) if x in self._owned else self._met(x, reach, owners, samples)
            for x, reach in zip(node.inputs, reaches, strict=True)
            if x.numel and x not in picks
        ]
        histories = {}
        for sample, met in zip(samples, zip(*columns, strict=True), strict=True):
            histories[sample] = hash((step, *(part for part in met if part is not None)))
            self.makers.setdefault(histories[sample], node)
        return histories

    def history(self, y: Value, name: str) -> Hashable:
        """That of every sample in an output."""
        if y in self._mixed:
            raise _refusal(self._mixed[y])
        if not y.numel:
            return None
        if y not in self._owned:
            numbers = _squeezed(_bits(self._numbers(y)))
            if len(numbers) > 1:
                raise _refusal(f"output {name!r} depends on a sample's place in the batch")
            return numbers.tobytes()
        owners, histories = self._owned[y]
        rows = np.arange(self._batch).reshape(-1, *[1] * (y.ndim - 1))
        if ((owners != rows) & (owners != _NOBODY)).any() or len(histories) < self._batch:
            raise _refusal(f"the samples have changed places in output {name!r}")
        if len(set(histories.values())) > 1:
            raise _refusal(f"a sample's place in the batch matters in {_place(self._first_unlike(y))}")
        return histories[0]

    def _first_unlike(self, y: Value) -> Node:
        def is_unlike(x: Value) -> bool:
            return x in self._owned and len(set(self._owned[x].histories.values())) > 1

        while y.node and (earlier := next(filter(is_unlike, y.node.inputs), None)):
            y = earlier
        assert y.node is not None
        return y.node


def _bits(numbers: np.ndarray) -> np.ndarray:
    """So that NaN equals itself."""
    return numbers.view(f"u{numbers.itemsize}")


def _computed(node: Node, arrays: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
    """What only a kernel computes gets made-up numbers, which are equal wherever the true ones must be."""
    try:
        return evaluated(node.op, *arrays)
    except UnsupportedError:
        total, rank = np.zeros((), np.uint64), node.outputs[0].ndim
    for array, reach in zip(arrays, _reaches(node), strict=True):
        bits, dims = _squeezed(_bits(array)).astype(np.uint64), _used_up(reach)
        places = [size if dim in dims else 1 for dim, size in enumerate(bits.shape)]
        factors = np.random.default_rng(0).integers(1 << 63, size=places, dtype=np.uint64)
        total = total + _aligned((bits * factors).sum(dims, keepdims=True), reach, rank)
    return [np.broadcast_to((total % 127 + 1).astype(NUMPY[y.dtype]), y.shape) for y in node.outputs]


def _refusal(reason: str) -> ShapeError:
    return ShapeError(
        f"export: batch_sizes says that dimension 0 counts independent samples, but {reason}. "
        "Leave batch_sizes out, and give an example for each batch that you need"
    )


def check_independent(pieces: Mapping[int, Traced]) -> None:
    """Of graphs by the size of their batch, whose ports all have it as dimension 0. A batch of one shows nothing."""
    first: tuple[_Flow, list[Hashable]] | None = None
    for batch, traced in pieces.items():
        if batch > 1:
            flow = _Flow(traced, batch)
            results = [
                flow.history(y, name) for (y, _), name in zip(traced.graph.outputs, traced.outputs, strict=False)
            ]
            first = first or (flow, results)
            if results != first[1]:
                nodes = (_place(node) for history, node in flow.makers.items() if history not in first[0].makers)
                raise _refusal(f"the size of the batch matters in {next(nodes, 'an output')}")
