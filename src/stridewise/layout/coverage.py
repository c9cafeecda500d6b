"""Finds the programs that it takes to serve every shape of a model with open sizes.

One program serves the shapes that pass its guards. Where a guard is only a choice, such as that a size is not 1 and so
does not broadcast, the other side needs another. Such shapes are looked for near the examples and the guards' bounds.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Generic, TypeVar

from stridewise.errors import Error, ShapeError
from stridewise.layout.sizes import TESTS, Open
from stridewise.layout.space import Given, Kind, Space

MOST_PROGRAMS = 32
_MOST_DEAD_ENDS = 48
_NEAR = 66  # sizes up to this are all tried: a net that halves its maps five times has its last case there
Sizes = tuple[int, ...]
T = TypeVar("T")


class Coverage(Generic[T]):
    """`build(space)` makes a program, with all its guards, or raises if the model cannot take the space's example."""

    def __init__(self, given: Sequence[Given], build: Callable[[Space], T]) -> None:
        self._given, self._build = given, build
        self.programs: list[tuple[Space, T]] = []
        self._dead: list[Space] = []  # no shape that passes the guards of one of these can run

    def add(self, example: Sizes) -> None:
        """Serve this shape, or raise the model's objection to it."""
        if any(space.first_broken(example) is None for space, _ in self.programs):
            return
        space = Space(self._given, example)
        try:
            if space.broken:
                raise ShapeError(f"{space.described()} lies outside the range of its sizes: {space.broken.condition}")
            self.programs.append((space, self._build(space)))
        except Error:
            self._dead.append(space)
            raise

    def add_any(self, guesses: Sequence[Sizes]) -> None:
        """Serve the first of these that the model takes, once the sizes that it wants equal are made so."""
        errors: list[ShapeError] = []
        pending, seen = list(guesses), set[Sizes]()
        while pending and len(seen) < _MOST_DEAD_ENDS:
            if (guess := pending.pop(0)) not in seen and self._is_missing(guess):
                seen.add(guess)
                try:
                    return self.add(guess)
                except ShapeError as error:
                    errors.append(error)
                    pending[:0] = _mended(self._dead[-1])
        raise errors[0]

    def complete(self) -> None:
        """Add programs until no shape is found that the model could take and that none serves."""
        done = 0
        while done < len(self.programs):
            space, done = self.programs[done][0], done + 1
            for shape in _neighbours(space):
                if len(self.programs) >= MOST_PROGRAMS or len(self._dead) >= _MOST_DEAD_ENDS:
                    return
                if self._is_missing(shape):
                    try:
                        self.add(shape)
                    except Error:
                        continue

    def _is_missing(self, shape: Sizes) -> bool:
        for space in (*(space for space, _ in self.programs), *self._dead):
            guard = space.first_broken(shape)
            if guard.kind is Kind.RULE if guard else not (space.broken and space.values(shape)(space.broken.condition)):
                return False
        return True


def _with(shape: Sequence[int], place: int, size: int) -> Sizes:
    return (*shape[:place], size, *shape[place + 1 :])


def _roots(space: Space, condition: Open) -> Iterator[tuple[int, int]]:
    """A given size's place, and a value at which the two sides of a comparison meet if the others stay."""
    atoms = [
        space.atoms[number] for number in space.needed([atom for monomial in condition.terms for atom in monomial])
    ]
    for difference in (atom.arguments[0] for atom in atoms if atom.function in TESTS):
        for place in reversed(range(len(space.given))):
            size = space.example[place]
            if slope := space.values(_with(space.example, place, size + 1024))(difference) - difference.example:
                yield place, size - difference.example * 1024 // slope


def _mended(dead: Space) -> list[Sizes]:
    """Shapes that get past what stopped a trace: the rule that it broke, or one of its last choices."""
    last = [guard for guard in dead.guards[-3:] if guard.kind is Kind.CHOICE] + [dead.broken] * bool(dead.broken)
    roots = [root for guard in last if guard for root in _roots(dead, guard.condition)]
    return [dead.tied(_with(dead.example, place, size), place) for place, size in roots if size > 1]


def _edge(space: Space, place: int, far: int) -> int:
    """A size between the example's and `far` that breaks a guard, next to one that does not; or else `far`."""
    near = space.example[place]
    while abs(far - near) > 1:
        middle = (near + far) // 2
        is_broken = space.first_broken(space.tied(_with(space.example, place, middle), place))
        near, far = (near, middle) if is_broken else (middle, far)
    return far


def _neighbours(space: Space) -> Iterator[Sizes]:
    """Shapes that differ from the example in one size, and in those that are tied to it."""
    choices = [guard for guard in space.guards if guard.kind is Kind.CHOICE]
    bounds = [root for guard in choices for root in _roots(space, guard.condition)]
    for place, (_, _, low, high) in enumerate(space.given if choices else ()):
        centres = [space.example[place], *(size for at, size in bounds if at == place)]
        centres += (_edge(space, place, far) for far in (low, min(16 * centres[0], high)))
        sizes = [*(centre + step for centre in centres for step in (-1, 1, 0, -2, 2, 3)), *range(_NEAR, -1, -1)]
        for size in dict.fromkeys([*sizes, 16 * space.example[place]]):
            if low <= size <= high:
                shape = _with(space.example, place, size)
                yield from dict.fromkeys([space.tied(shape, place), shape])
