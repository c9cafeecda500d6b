"""The words of an image under construction, with the instructions that work out those that are open."""

from array import array
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

from stridewise.layout.polynomials import Monomial
from stridewise.layout.reals import Real
from stridewise.layout.sizes import HUGE, Open, bits_of
from stridewise.layout.space import Guard, Space
from stridewise.native.sizing import instruction


class Words:
    """Each word starts with its value at the example, so that a call of that shape needs no instruction."""

    def __init__(self) -> None:
        self.values = array("q")
        self._open: list[tuple[int, Open]] = []
        self._code: list[int] = []
        self._homes: dict[Hashable, int] = {}

    def __setitem__(self, word: int, value: Any) -> None:
        value = value.bits if isinstance(value, Real) else bits_of(value) if isinstance(value, float) else value
        if isinstance(value, Open):
            self._open.append((word, value))
            value = value.example if abs(value.example) < 2 * HUGE else 0
        self.values[word] = value

    def add(self, values: Iterable[Any]) -> int:
        """Ints, floats and open sizes. Returns the first one's word."""
        first = len(self.values)
        for value in values:
            self.values.append(value if type(value) is int else 0)
            if type(value) is not int:
                self[len(self.values) - 1] = value
        return first

    def finish(self, space: Space | None, guards: Sequence[Guard], given: int) -> int:
        """Add the instructions, and return their first word. A call's sizes lie from word `given` on."""
        if space is not None:
            self._homes = {
                (n,): given + x.arguments[0] for n, x in enumerate(space.atoms) if x.function in ("given", "read")
            }
            for number, guard in enumerate(guards, 1):
                self._code += instruction("check", 0, self._size(guard.condition), self._size(number))
            for word, size in self._open:
                source = self._size(size)
                self._code += instruction("copy", word, source)
        return self.add([*self._code, *instruction("stop")])

    def _apply(self, operation: str, a: int, b: int = 0) -> int:
        if (word := self._homes.get(key := (operation, a, b))) is None:
            word = self._homes[key] = self.add([0])
            self._code += instruction(operation, word, a, b)
        return word

    def _size(self, size: Any) -> int:
        """The word that holds it, once the instructions so far have run."""
        if not isinstance(size, Open):
            return self._homes.get(size) or self._homes.setdefault(int(size), self.add([int(size)]))
        if (word := self._homes.get(key := ("size", size.number))) is None:
            for monomial, factor in sorted(size.terms.items(), key=lambda term: (not term[0], term[0])):
                term = self._product(size.space, monomial) if monomial else self._size(factor)
                if monomial and factor != 1:
                    term = self._apply("mul", term, self._size(factor))
                word = term if word is None else self._apply("add", word, term)
            assert word is not None
            self._homes[key] = word
        return word

    def _product(self, space: Space, monomial: Monomial) -> int:
        if len(monomial) > 1:
            return self._apply("mul", self._product(space, monomial[:-1]), self._product(space, monomial[-1:]))
        for number in space.needed(monomial, lambda atom: (atom,) in self._homes):
            atom = space.atoms[number]
            self._homes[number,] = self._apply(atom.function, *map(self._size, atom.arguments))
        return self._homes[monomial]
