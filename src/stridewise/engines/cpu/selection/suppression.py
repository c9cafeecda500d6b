"""Non-maximum suppression. Each candidate, from the best down, meets the boxes taken so far, a vector at a time."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from stridewise.codegen import I64, Address, Int, Kernel, Pointer, Type, Value
from stridewise.engines.cpu.builder import Builder, CpuEngine
from stridewise.engines.cpu.selection.entries import ENTRY_BYTES, key_of, position_at, sort_entries, store_entry
from stridewise.engines.registry import register
from stridewise.ir.ops.selection.boxes import Suppress
from stridewise.ir.types import DType
from stridewise.layout import contiguous

_FIELDS = 5  # of a box that is taken: two corners, and its area


class Lists(NamedTuple):
    """For each image and class: how many boxes are taken, then room for `limit` of their numbers."""

    start: Address
    limit: Int
    classes: Int


class TakeArguments(NamedTuple):
    lists: Lists
    boxes: Address
    box_strides: tuple[Int, ...]
    scores: Address
    score_strides: tuple[Int, ...]
    count: Int
    most: Address
    overlap: Address
    least: Address | None = None


@dataclass(frozen=True)
class TakeBoxes:
    """An item is an image and a class. Boxes that are taken lie in blocks of `lanes`, field by field."""

    real: Type
    score: Type
    least: Type
    lanes: int

    def emit(self, k: Kernel) -> None:
        a, entries, lanes = k.read(TakeArguments), k.scratch(I64), self.lanes
        image, kind = k.unravel(k.item, [a.lists.classes])
        scores = a.scores.cast(self.score) + image * a.score_strides[0] + kind * a.score_strides[1]
        candidates = k.var(0)
        with k.loop(a.count) as number:
            score = (scores + number * a.score_strides[2]).load()
            with k.when(a.least is None or score > a.least.cast(self.least).load().to(score.type)):
                store_entry(entries, candidates.value, key_of(score, descending=True), number)
                candidates.value += 1
        sort_entries(k, entries, candidates.value)

        blocks, found = (entries + 2 * a.count).cast(self.real), a.lists.start.cast(I64) + k.item * (a.lists.limit + 1)
        most, overlap, taken = k.min(a.most.cast(I64).load(), a.lists.limit), a.overlap.cast(self.real).load(), k.var(0)
        with k.loop(candidates.value) as place, k.when(taken.value < most):
            number = position_at(entries, place)
            box = a.boxes.cast(self.real) + image * a.box_strides[0] + number * a.box_strides[1]
            own = [(box + field * a.box_strides[2]).load() for field in range(4)]
            own.append((own[2] - own[0]) * (own[3] - own[1]))
            met = k.var(0)
            with k.forever() as leave_if:
                leave_if(met.value >= taken.value)
                leave_if((self._overlaps(k, own, blocks + met.value * _FIELDS) > overlap).any())
                met.value += lanes
            with k.when(met.value >= taken.value):
                lane = taken.value % lanes
                block = blocks + (taken.value - lane) * _FIELDS
                with k.when(lane.eq(0)):  # the lanes still to come overlap nothing
                    block.store(k.constant(math.nan, self.real, lanes * _FIELDS))
                for field, value in enumerate(own):
                    (block + field * lanes + lane).store(value)
                taken.value += 1
                (found + taken.value).store(number)
        found.store(taken.value)

    def _overlaps(self, k: Kernel, own: list[Value], block: Pointer) -> Value:
        others = [(block + field * self.lanes).load(self.lanes) for field in range(_FIELDS)]
        sides = [k.max(k.min(others[d + 2], own[d + 2]) - k.max(others[d], own[d]), 0) for d in (0, 1)]
        shared = sides[0] * sides[1]
        return shared / (others[4] + own[4] - shared)


class JoinArguments(NamedTuple):
    lists: Lists
    length: Int
    rows: Address
    strides: tuple[Int, ...]
    count: Address


@dataclass(frozen=True)
class JoinLists:
    """There is one item."""

    def emit(self, k: Kernel) -> None:
        a, count = k.read(JoinArguments), k.var(0)
        with k.loop(a.length) as number:
            found = a.lists.start.cast(I64) + number * (a.lists.limit + 1)
            image, kind = k.unravel(number, [a.lists.classes])
            with k.loop(found.load()) as place:
                row = k.vector([image, kind, (found + (place + 1)).load()])
                (a.rows.cast(I64) + count.value * a.strides[0]).store(row, a.strides[1])
                count.value += 1
        a.count.cast(I64).store(count.value)


@register
class SuppressEngine(CpuEngine):
    name = "cpu.suppress"
    ops = (Suppress,)

    def add_launches(self, b: Builder) -> None:
        op, (boxes, scores, *settings), (rows, count) = b.problem.op, b.inputs, b.outputs
        assert isinstance(op, Suppress)
        (images, classes, size), lanes = scores.shape, 2 * b.target.lanes(boxes.type)
        lists = Lists(b.temp(contiguous((images * classes * (op.limit + 1) + 1,)), DType.int64).ref, op.limit, classes)
        places = boxes.ref, boxes.strides, scores.ref, scores.strides
        arguments = TakeArguments(lists, *places, size, *(x.ref for x in settings))
        scratch = 2 * size * ENTRY_BYTES + (op.limit + lanes) * _FIELDS * boxes.dtype.size
        b.launch(TakeBoxes(boxes.type, scores.type, settings[-1].type, lanes), arguments, images * classes, scratch)
        b.launch(JoinLists(), JoinArguments(lists, images * classes, rows.ref, rows.strides, count.ref), 1)
