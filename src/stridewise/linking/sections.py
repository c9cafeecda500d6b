"""A program with sizes from data, branches or loops is several images, each of which says which comes next.

A *section* is the steps of one image. It ends where a later step needs a size that it has written, or at a jump. A
buffer that more than one section uses is *held*: it has memory of its own, which grows to what its writers need.
"""

from __future__ import annotations

from collections.abc import Container, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from stridewise.layout.symbolic import Size, maximum, select
from stridewise.linking.steps import Role, Storage, Task

END = -1  # in place of the next section's number


@dataclass(eq=False)
class Section:
    """`taken` follows it if `condition` holds, and else `otherwise`; by default that is the next in the list."""

    start: int  # among the steps
    scope: Any  # of the sizes' checks
    defined: frozenset[int]  # the sizes from data that are known when it starts
    condition: Any = False
    taken: Section | None = None
    otherwise: Section | None = None
    tasks: list[Task] = field(default_factory=list)

    def following(self, sections: Sequence[Section]) -> Size:
        number = sections.index(self.otherwise) if self.otherwise else sections.index(self) + 1
        number = END if number == len(sections) else number
        return select(self.condition, sections.index(self.taken), number) if self.taken else number


def _name(storage: Storage) -> Hashable:
    return storage.index if storage.role is Role.HELD else storage


def held_buffers(
    sections: Sequence[Section], kept: Sequence[Storage], placed: Container[Hashable]
) -> dict[Storage, int]:
    """A number for each storage that must be held, among them the `kept`. Those in `placed` have memory already."""
    users: dict[Storage, set[Section]] = {storage: set() for storage in kept}
    for section in sections:
        for step, _ in section.tasks:
            for storage in (x.storage for x in step.inputs + step.outputs if x.storage not in placed):
                users.setdefault(storage, set()).add(section)
    numbers: dict[Hashable, int] = {}
    held = [
        storage for storage, found in users.items() if len(found) > 1 or storage in kept or storage.role is Role.HELD
    ]
    return {storage: numbers.setdefault(_name(storage), len(numbers)) for storage in held}


def needs(section: Section, held: dict[Storage, int]) -> dict[int, Size]:
    """The bytes of each held buffer that a section writes."""
    sizes: dict[int, Size] = {}
    for storage in (y.storage for step, _ in section.tasks for y in step.outputs if y.storage in held):
        sizes[held[storage]] = maximum(sizes.get(held[storage], 0), storage.size)
    return sizes
