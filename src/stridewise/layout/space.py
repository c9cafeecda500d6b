"""The open sizes of one program: their ranges, and what the program has assumed about them."""

import contextvars
import enum
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from stridewise.errors import UnsupportedError
from stridewise.layout import polynomials
from stridewise.layout.polynomials import Interval, Monomial, Terms
from stridewise.layout.reals import Real
from stridewise.layout.sizes import FUNCTIONS, HUGE, TESTS, Atom, Open
from stridewise.layout.spelling import spelled

LARGEST = 2**31 - 1  # of a size that a call gives: some kernels count positions in 32 bits
MOST_CASES = 64
_Key = tuple[tuple[Monomial, int], ...]
Scope = tuple[str, ...]  # the keys of the branches and loops around a place in a model
T = TypeVar("T")
_tracing = contextvars.ContextVar["Space | None"]("stridewise_space", default=None)


class Given(NamedTuple):
    """A size that each call gives."""

    name: str
    typical: int
    low: int = 0
    high: int = LARGEST


class Kind(enum.Enum):
    RULE = enum.auto()  # the model can take no shape that breaks it
    CHOICE = enum.auto()  # another program may take such a shape
    PIN = enum.auto()  # code that does not follow open sizes has asked for a value


class Guard(NamedTuple):
    condition: Open
    kind: Kind
    place: str

    def __str__(self) -> str:
        return f"{self.condition!r}{self.place and f', for {self.place}'}"


@dataclass
class _Facts:
    """Ranges of polynomials that have no constant and no common factor, and values that they do not take."""

    ranges: dict[_Key, Interval] = field(default_factory=dict)
    holes: set[tuple[_Key, int]] = field(default_factory=set)
    found: dict[int, Interval] = field(default_factory=dict)  # by an `Open`'s number, and by ~ an atom's

    def copy(self) -> "_Facts":
        return _Facts(dict(self.ranges), set(self.holes))


@dataclass
class _Case:
    """One run of `Space.cases`: the answers that it is to give, and then True."""

    facts: _Facts
    answers: list[bool]
    condition: Any
    asked: int = 0


def _split(size: Open) -> tuple[_Key, int, int]:
    """As (key, factor, constant), where the size is factor · key + constant."""
    terms = sorted(term for term in size.terms.items() if term[0])
    factor = math.gcd(*(f for _, f in terms)) * (1 if terms[-1][1] > 0 else -1)
    return tuple((monomial, f // factor) for monomial, f in terms), factor, size.terms.get((), 0)


class Space:
    """`example` has a value for each given size. The program is planned for it, and its guards hold there."""

    def __init__(self, given: Sequence[Given], example: Sequence[int]) -> None:
        self.given, self.example = given, example
        self.atoms = [Atom("given", (index,), example[index], each.typical) for index, each in enumerate(given)]
        self.guards: list[Guard] = []
        self.names = [each.name for each in given]  # and then those of the read sizes
        # Guards on read sizes. No other program can help once a call is under way, so one that fails is an error.
        self.checks: dict[Scope, dict[int, Guard]] = {}
        self._scope: Scope = ()
        self._reads: dict[str, tuple[Open, Scope]] = {}
        self.broken: Guard | None = None  # the rule that the example itself has broken
        self.takes_typical = True  # do the guards hold at the typical sizes too?
        self.place = ""  # in the model, for the guards that come next
        self.memo: dict[Any, Any] = {}
        self._numbers: dict[Any, int] = {}  # of atoms
        self._sizes: dict[frozenset[Any], Open] = {}
        self._facts, self._cases = _Facts(), list[_Case]()
        self._equal: dict[int, Any] = {}  # atoms that guards have tied to other sizes
        self._replaced: dict[int, Any] = {}  # those that are in use
        self.raw: list[Open] = [self.size({(index,): 1}) for index in range(len(given))]
        for index, (size, (name, _, low, high)) in enumerate(zip(self.raw, given, strict=True)):
            self.place = f"the range of {name}"
            self.require(size >= low)
            self.require(size <= high)
            if low == high:
                self._replaced[index] = self._equal[index] = low
        self.place = ""

    def traced(self, trace: Callable[[list[Any]], T]) -> T:
        """`trace(sizes)`. It is run again if it shows that some are equal, so that each has one spelling throughout."""
        for _ in range(3):
            self._replaced, self.memo = dict(self._equal), {}
            token = _tracing.set(self)
            try:
                result = trace(list(map(self.spelling_of, self.raw)))
            finally:
                _tracing.reset(token)
            if len(self._equal) == len(self._replaced):
                break
        self.place = ""
        return result

    @staticmethod
    def current() -> "Space | None":
        """The one that a model is being traced in."""
        return _tracing.get()

    def spelling_of(self, size: Open) -> Any:
        return self._resolved(size, self._replaced)

    # Sizes from data

    def read(self, key: str, usual: int, low: int = 0, high: Any = LARGEST) -> Open:
        """A size that a step will write during the call. The same key gives the same size."""
        if key not in self._reads:
            self.atoms.append(Atom("read", (len(self.names),), usual, usual, frozenset({len(self.names)})))
            self.names.append(f"<{key}>")
            self._reads[key] = self.size({(len(self.atoms) - 1,): 1}), self._scope
        size, _ = self._reads[key]
        self._reads[key] = size, self._scope
        most = min(self.range_of(high)[1], HUGE >> 2)  # so that no check of it overflows
        for bound in dict.fromkeys((size - low, most - size, high - size)):
            self.refuse(self.apply("ge", bound), "its range")
        self.note(size, (low, most))
        return size

    def place_of(self, size: Open) -> int:
        (place,) = size.reads
        return place

    def is_inner(self, size: Any) -> bool:
        """Whether it follows from a size that is read within a branch or a loop that has ended."""
        inner = (read for read, scope in self._reads.values() if scope != self._scope[: len(scope)])
        return isinstance(size, Open) and any(read.reads <= size.reads for read in inner)

    def refuse(self, unless: Any, place: str, scope: Scope | None = None) -> None:
        """Fail a call that comes here unless a condition on read sizes holds."""
        if isinstance(unless, Open):
            checks = self.checks.setdefault(self._scope if scope is None else scope, {})
            checks.setdefault(unless.number, Guard(unless, Kind.RULE, place))

    @contextmanager
    def resumed(self, scope: Scope) -> Iterator[Scope]:
        outer, self._scope = self._scope, scope
        try:
            yield scope
        finally:
            self._scope = outer

    @contextmanager
    def scoped(self, key: str) -> Iterator[Scope]:
        """For tracing a body that may not run. What it asks of given sizes is then no rule, but only a choice."""
        scope = (*self._scope, key)
        self.checks = {other: checks for other, checks in self.checks.items() if other[: len(scope)] != scope}
        with self.resumed(scope):
            yield scope

    # Expressions

    def size(self, terms: Terms) -> Any:
        if not any(terms):
            return terms.get((), 0)
        key = frozenset(terms.items())
        if (found := self._sizes.get(key)) is None:
            found = self._sizes[key] = Open(self, terms, len(self._sizes))
        return found

    def apply(self, function: str, *arguments: Any) -> Any:
        """One of `FUNCTIONS`."""
        if not any(isinstance(a, Open) for a in arguments):
            return FUNCTIONS[function](*arguments)
        key = function, *((a.number,) if isinstance(a, Open) else a for a in arguments)
        if (number := self._numbers.get(key)) is None:
            number = self._numbers[key] = len(self.atoms)
            values = ([getattr(a, name, a) for a in arguments] for name in ("example", "typical"))
            example, usual = (FUNCTIONS[function](*each) for each in values)
            reads = frozenset[int]().union(*(a.reads for a in arguments if isinstance(a, Open)))
            self.atoms.append(Atom(function, arguments, example, usual, reads))
        size = self.size({(number,): 1})
        if function in TESTS:
            return size
        low, high = self.range_of(size)
        return low if low == high else self._resolved(size, self._replaced)

    def real(self, size: Open) -> Real:
        return Real(self.apply("real", size), self.range_of(size)[0] >= 0, (size, 1))

    def _resolved(self, size: Any, equal: dict[int, Any]) -> Any:
        if not isinstance(size, Open) or equal.keys().isdisjoint(a for monomial in size.terms for a in monomial):
            return size

        def factor(atom: int) -> Any:
            return self._resolved(equal[atom], equal) if atom in equal else self.size({(atom,): 1})

        return polynomials.evaluated(size.terms, factor)

    def needed(self, atoms: Sequence[int], is_had: Callable[[int], bool] = lambda _: False) -> list[int]:
        """Atoms and those that they are made of, in an order in which they can be worked out. Chains may be long."""
        found, pending = set[int](), list(atoms)
        while pending:
            if (number := pending.pop()) not in found and not is_had(number):
                found.add(number)
                sizes = (size for size in self.atoms[number].arguments if isinstance(size, Open))
                pending += (part for size in sizes for monomial in size.terms for part in monomial)
        return sorted(found)

    def values(self, given: Sequence[int]) -> Callable[[Any], int]:
        """A function that evaluates sizes for a call."""
        found = dict(enumerate(given))

        def atom_value(number: int) -> int:
            for each in () if number in found else self.needed([number], found.__contains__):
                atom = self.atoms[each]
                found[each] = FUNCTIONS[atom.function](*map(value, atom.arguments))
            return found[number]

        def value(size: Any) -> int:
            return polynomials.evaluated(size.terms, atom_value) if isinstance(size, Open) else int(size)

        return value

    def first_broken(self, given: Sequence[int]) -> Guard | None:
        value = self.values(given)
        return next((guard for guard in self.guards if not value(guard.condition)), None)

    def tied(self, given: Sequence[int], place: int) -> tuple[int, ...]:
        """The same sizes, with those that guards have tied to the one at `place` following it."""
        sizes, resolved = list(given), [self._resolved(size, self._equal) for size in self.raw]
        for other, size in enumerate(self.raw):
            sizes[other] = given[place] if resolved[place] is size else sizes[other]
        return tuple(map(self.values(sizes), resolved))

    spelled = staticmethod(spelled)

    def described(self) -> str:
        """The example's open sizes."""
        pairs = zip(self.given, self.example, strict=True)
        return ", ".join(f"{name}={size}" for (name, _, low, high), size in pairs if not low == size == high)

    # Ranges

    def range_of(self, size: Any, facts: _Facts | None = None) -> Interval:
        """Wherever the guards hold."""
        if not isinstance(size, Open):
            return size, size
        facts = facts or self._facts
        if (found := facts.found.get(size.number)) is None:
            low, high = polynomials.extremes(size.terms, lambda atom: self._atom_range(atom, facts))
            least, most = self._without_divisions(size, facts) or (low, high)
            low, high = max(low, least), min(high, most)
            key, factor, constant = _split(size)
            if key in facts.ranges:
                least, most = polynomials.times(facts.ranges[key], (factor, factor))
                low, high = max(low, least + constant), min(high, most + constant)
            found = facts.found[size.number] = low, high
        return found

    def _without_divisions(self, size: Open, facts: _Facts) -> Interval | None:
        """a // b is (a − r) / b for an r below b, which shows that 2 (h // 2) − h is 0 or −1."""
        atoms = {m: self.atoms[m[0]] for m in size.terms if len(m) == 1}
        divisions = {m: a.arguments for m, a in atoms.items() if a.function == "div" and type(a.arguments[1]) is int}
        if not divisions or not 2 <= sum(map(bool, size.terms)) <= 4:
            return None
        scale = math.lcm(*(b for _, b in divisions.values()))
        whole, low, high = self.size({m: f * scale for m, f in size.terms.items() if m not in divisions}), 0, 0
        for monomial, (a, b) in divisions.items():
            factor = size.terms[monomial] * scale // b
            whole, low, high = whole + a * factor, low + min(factor * (1 - b), 0), high + max(factor * (1 - b), 0)
        least, most = self.range_of(whole, facts)
        return -(-(least + low) // scale), (most + high) // scale

    def _atom_range(self, number: int, facts: _Facts) -> Interval:
        if (found := facts.found.get(~number)) is None:
            function, arguments, *_ = self.atoms[number]
            for part in self.needed([number], lambda atom: ~atom in facts.found)[:-1]:
                self._atom_range(part, facts)
            low, high = (0, 1) if function in (*TESTS, "less") else (-2 * HUGE, 2 * HUGE)
            if function in ("min", "max", "isqrt"):
                low, high = map(FUNCTIONS[function], *(self.range_of(a, facts) for a in arguments))
            elif function == "div":
                a, (least, most) = (self.range_of(a, facts) for a in arguments)
                corners = [x // max(y, 1) for x in a for y in (least, most)] + [0] * (least <= 0)
                low, high = min(corners), max(corners)
            least, most = facts.ranges.get((((number,), 1),), (low, high))
            found = facts.found[~number] = max(low, least), min(high, most)
        return found

    def note(self, size: Open, interval: Interval, facts: _Facts | None = None) -> None:
        """Learn a range, which must be true."""
        key, factor, constant = _split(size)
        low, high = sorted((end - constant) * (1 if factor > 0 else -1) for end in interval)
        low, high = -(-low // abs(factor)), high // abs(factor)
        for each in [facts] if facts else [self._facts, *(case.facts for case in self._cases)]:
            least, most = each.ranges.get(key, (low, high))
            if each.ranges.get(key) != (narrowed := (max(low, least), min(high, most))):
                each.ranges[key], each.found = narrowed, {}

    def are_conditions(self, *sizes: Any) -> bool:
        return all(0 <= low <= high <= 1 for low, high in map(self.range_of, sizes))

    # Conditions

    def test(self, test: str, size: Any) -> Any:
        """One of `TESTS`: a bool if the ranges decide it."""
        if not isinstance(size, Open):
            return bool(FUNCTIONS[test](size))
        if (answer := self._answer(test, size, self._facts)) is not None:
            return answer
        key, factor, constant = _split(size)
        if test == "ge":
            size = self.size(dict(key)) * (1 if factor > 0 else -1) + constant // abs(factor)
        else:
            size = self.size(dict(key)) + constant // factor
        sign, atom, constant = size.linear()
        if test == "ge" and atom and atom.function in ("div", "min", "max") and type(b := atom.arguments[1]) is int:
            # The bound moves to what is inside, where it tells more. The range has decided the other cases.
            a = atom.arguments[0]
            if atom.function != "div":
                return self.test(test, a * sign + constant)
            return a >= -constant * b if sign > 0 else a < (constant + 1) * b
        return self.apply(test, size)

    def _answer(self, test: str, size: Open, facts: _Facts) -> bool | None:
        low, high = self.range_of(size, facts)
        if test == "ge":
            return True if low >= 0 else False if high < 0 else None
        key, factor, constant = _split(size)
        if low > 0 or high < 0 or constant % factor or (key, -constant // factor) in facts.holes:
            return test == "ne"
        return test == "eq" if low == high else None

    def _as_tests(self, condition: Open) -> list[tuple[str, Open]]:
        """Tests that all hold just when the condition is not zero."""
        (monomial, factor), *others = condition.terms.items()
        atoms = [self.atoms[number] for number in monomial]
        if others or factor != 1 or any(atom.function not in TESTS for atom in atoms):
            return [("ne", condition)]
        return [(atom.function, atom.arguments[0]) for atom in atoms]

    def _learn(self, test: str, size: Open, facts: _Facts | None) -> None:
        low, high = self.range_of(size, facts)
        if test != "ne":
            self.note(size, (0, max(high, 0) if test == "ge" else 0), facts)
        elif low == 0 or high == 0:
            self.note(size, (low + (low == 0), high - (high == 0)), facts)
        elif (split := _split(size))[2] % split[1] == 0:
            (facts or self._facts).holes.add((split[0], -split[2] // split[1]))

    def _guard(self, test: str, size: Open, kind: Kind) -> None:
        if self._answer(test, size, self._facts):
            return
        condition = self.apply(test, size)
        if size.reads:
            self.refuse(condition, self.place)
            if self._scope:  # it holds only there
                return
        else:
            self.guards.append(Guard(condition, kind, self.place))
            self.takes_typical &= bool(condition.typical)
        self._learn(test, size, None)
        if test == "eq" and isinstance(zero := self._resolved(size, self._equal), Open):
            # The size that is known last goes; then a given one; then the latest atom: h // 8 = 2 (h // 16).
            key, factor, constant = _split(zero)
            every = [atom for monomial, _ in key for atom in monomial]
            alone = [(m[0], f) for m, f in key if len(m) == abs(f) == every.count(m[0]) == 1]
            if alone and constant % factor == 0:
                atom, sign = max(alone, key=lambda pair: self._rank(pair[0]))
                other = self.size({(atom,): 1}) - zero // factor * sign
                if not isinstance(other, Open) or max(other.reads, default=-1) <= self._rank(atom)[0]:
                    self._equal[atom] = other

    def _rank(self, atom: int) -> tuple[int, bool, int]:
        return max(self.atoms[atom].reads, default=-1), atom < len(self.raw), atom

    def decide(self, condition: Open) -> bool:
        return all(self._decide(test, size) for test, size in self._as_tests(condition))

    def _decide(self, test: str, size: Open) -> bool:
        case = self._cases[-1] if self._cases else None
        if (answer := self._answer(test, size, case.facts if case else self._facts)) is not None:
            return answer
        if case:
            case.answers += [True] * (case.asked == len(case.answers))
            answer, case.asked = case.answers[case.asked], case.asked + 1
        else:
            answer = bool(FUNCTIONS[test](size.example))
        if not answer:
            test, size = {"ge": ("ge", -size - 1), "eq": ("ne", size), "ne": ("eq", size)}[test]
        if case:
            case.condition *= self.apply(test, size)
            self._learn(test, size, case.facts)
        else:
            self._guard(test, size, Kind.CHOICE)
        return answer

    def require(self, condition: Any) -> bool:
        """Whether the example keeps a rule, which every call must. An engine's own checks are taken to hold."""
        if not isinstance(condition, Open):
            return bool(condition)
        if self._cases:
            return True
        if self._scope and not condition.reads:
            return self.decide(condition)
        if not condition.example and not condition.reads:
            self.broken = Guard(condition, Kind.RULE, self.place)
            return False
        for test, size in self._as_tests(condition):
            self._guard(test, size, Kind.RULE)
        return True

    def pin(self, size: Open) -> int:
        low, high = self.range_of(size, self._cases[-1].facts if self._cases else None)
        if low == high:
            return low
        if size.reads:
            raise UnsupportedError(f"it needs the value of {size!r}, which is known only during a call")
        self._guard("eq", size - size.example, Kind.PIN)
        return size.example

    # Cases

    @property
    def case(self) -> Any:
        """The condition of the innermost case that is running, as far as it has come."""
        return self._cases[-1].condition

    @contextmanager
    def _within(self, answers: list[bool], assumed: Any) -> Iterator[None]:
        facts = (self._cases[-1].facts if self._cases else self._facts).copy()
        for test, size in self._as_tests(assumed) if isinstance(assumed, Open) else ():
            self._learn(test, size, facts)
        self._cases.append(_Case(facts, answers, assumed))
        try:
            yield
        finally:
            self._cases.pop()

    def cases(self, run: Callable[[], T], assumed: Any = 1) -> list[T]:
        """Call `run` once for each way in which its branches can go where `assumed` holds. It leaves no guard."""
        results: list[T] = []
        answers: list[bool] = []
        while len(results) < MOST_CASES:
            with self._within(answers, assumed):
                results.append(run())
            while answers and not answers[-1]:
                answers.pop()
            if not answers:
                return results
            answers[-1] = False
        raise UnsupportedError(f"a step has more than {MOST_CASES} cases for its open sizes")
