"""The image that runs at load: it reads the weights, and folds and packs them for all the programs of one target."""

import functools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

from stridewise.engines.arrays import ceil_div
from stridewise.engines.procedure import Launch, Operand, Ref, Table, temps_of
from stridewise.ir.arrays import as_bytes
from stridewise.linking import constants
from stridewise.linking.link import Located, Location, Sizes
from stridewise.linking.steps import Placed, Role, Step
from stridewise.native.arena import Lifetime, aligned, pack
from stridewise.native.image import WORD, Image
from stridewise.planning.packings import Name, names_of
from stridewise.saved.embedded import reading
from stridewise.saved.embedded.library import Pack
from stridewise.saved.embedded.records import Base
from stridewise.saved.export.weights import Weight

Linker = Callable[[Sequence[Located], Sizes], Image]
_SOURCE = "source"


class _Maker(NamedTuple):
    launches: Sequence[Launch]
    buffers: Mapping[Hashable, tuple[Name, int]]  # for each operand and temp: whose memory it is, and from which byte
    makes: Mapping[Name, int]  # with sizes, its own temps among them
    reads: Sequence[Name]
    rank: int  # where the last weight that it depends on lies in the file


def _reader(weight: Weight) -> _Maker:
    size, source, destination = len(weight.data), Operand(0), Operand(1)
    arguments = reading.ReadArguments(Ref(source), Ref(destination), Ref(Table(weight.sums)), weight.offset, size)
    launch = Launch(reading.Read(), arguments, ceil_div(size, reading.BLOCK))
    return _Maker([launch], {source: (_SOURCE, 0), destination: (weight, 0)}, {weight: size}, (), weight.offset)


def _literal(name: Name, placed: Placed) -> _Maker:
    data = as_bytes(placed.storage.number, placed.dtype)
    arguments = reading.LiteralArguments(Ref(Operand(0)), int.from_bytes(data, "little", signed=True))
    return _Maker([Launch(reading.Literal(), arguments, 1)], {Operand(0): (name, 0)}, {name: WORD}, (), 0)


def _touch(base: int, size: int) -> Located:
    launch = Launch(reading.Touch(), reading.TouchArguments(Ref(Operand(0)), size), ceil_div(size, reading.HUGE_PAGE))
    return Located(launch, lambda _: (base, 0))


def _locate(places: Mapping[Name, Location], maker: _Maker, ref: Ref) -> Location:
    name, start = maker.buffers[ref.buffer]
    base, offset = places[name]
    return base, offset + start + ref.offset


class Constants:
    """What programs read from one base address."""

    def __init__(self) -> None:
        self._makers: dict[Name, _Maker] = {}
        self._kept: dict[Name, Location] = {}
        self._size = 0

    def place(
        self, steps: Sequence[Step], weights: Sequence[Weight | None], keys: Sequence[Hashable]
    ) -> list[Location]:
        """Where one program will find each key, a constant storage or a kept `(step, temp)`."""
        names = self._learn(steps, weights)
        for name in (names[key] for key in keys):
            if name not in self._kept:
                self._kept[name] = Base.KEPT, self._size
                self._size += aligned(self._makers[name].makes[name])
        return [self._kept[names[key]] for key in keys]

    def _learn(self, steps: Sequence[Step], weights: Sequence[Weight | None]) -> dict[Hashable, Name]:
        jobs = list(constants.jobs_of(steps))
        names = names_of(steps, weights)
        for placed in (placed for step in steps for placed in step.inputs):
            name = names.get(placed.storage)
            if isinstance(name, Weight):
                self._makers.setdefault(name, _reader(name))
            elif placed.storage.role is Role.LITERAL:
                self._makers.setdefault(name, _literal(name, placed))
        for job in jobs:
            maker = self._maker(job, names)
            for key in job.makes:
                self._makers.setdefault(names[key], maker)
        return names

    def _maker(self, job: constants.Job, names: Mapping[Hashable, Name]) -> _Maker:
        step, launches = job.task
        makes = {names[key]: size for key, size in job.makes.items()}
        buffers: dict[Hashable, tuple[Name, int]] = {
            Operand(position): (names[placed.storage], placed.offset * placed.dtype.size)
            for position, placed in enumerate(step.inputs + step.outputs)
            if placed.storage in names
        }
        for temp in temps_of(launches):
            name = names.get((step, temp), (step, temp))
            buffers[temp], makes[name] = (name, 0), temp.size
        reads = [names[placed.storage] for placed in job.reads]
        return _Maker(launches, buffers, makes, reads, max((self._makers[name].rank for name in reads), default=0))

    def _in_order(self) -> Iterator[_Maker]:
        """Depth first, and weight by weight, so that each is packed while it is in the cache and is then let go."""
        done = set[Name]()
        pending = sorted(self._kept, key=lambda name: self._makers[name].rank)[::-1]
        while pending:
            maker = self._makers[pending[-1]]
            if pending[-1] in done:
                pending.pop()
            elif missing := [name for name in maker.reads if name not in done]:
                pending += missing
            else:
                done.update(maker.makes)
                yield maker

    def finish(self, link: Linker) -> Pack:
        makers = list(self._in_order())
        lives: dict[Hashable, Lifetime] = {}
        for now, maker in enumerate(makers):
            lives |= {name: lives[name]._replace(last=now) for name in maker.reads if name in lives}
            lives |= {name: Lifetime(size, now, now) for name, size in maker.makes.items() if name not in self._kept}
        offsets, arena = pack(lives)
        places = {**self._kept, _SOURCE: (Base.SOURCE, 0)}
        places |= {name: (Base.ARENA, offset) for name, offset in offsets.items()}
        launches = [
            Located(launch, functools.partial(_locate, places, maker)) for maker in makers for launch in maker.launches
        ]
        touches = [_touch(Base.KEPT, self._size), _touch(Base.ARENA, arena)]
        return Pack(link(touches + launches, Sizes(arena=arena)), self._size)
