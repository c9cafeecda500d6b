"""Open sizes compute as ints do, in Python and in the driver, and their guards cover every branch that was taken."""

import itertools
import math
import operator
import random
from array import array

import pytest

from stridewise import layout
from stridewise.codegen import compile_kernel, host_target
from stridewise.errors import ShapeError
from stridewise.layout.coverage import Coverage
from stridewise.layout.space import Given, Kind, Space
from stridewise.layout.symbolic import is_open, known, maximum, minimum, must, select, typical
from stridewise.linking.link import Sizes, link
from stridewise.native.arena import Lifetime, pack
from stridewise.native.image import Bound

GIVEN = Given("n", 1, 0, 50), Given("h", 32, 1, 99), Given("w", 40, 3)
EXAMPLE = 2, 33, 41
STEPS = [
    *(lambda a, b, c, f=f: f(a, b) for f in (operator.add, operator.sub, operator.mul, minimum, maximum)),
    *(lambda a, b, c, f=f: f(a, c) for f in (operator.add, operator.mul, operator.floordiv, operator.mod, maximum)),
    *(lambda a, b, c, f=f: select(f(a, b + c), a, b) for f in (operator.lt, operator.ge, operator.eq, operator.ne)),
    lambda a, b, c: (a // c >= 3) + (minimum(a, c) < 2) + (maximum(b, c) > 9),
    lambda a, b, c: a // maximum(b, 1) + a % maximum(b, 1),
    lambda a, b, c: a - a // c * c + a // -c,
    lambda a, b, c: math.floor(a * 0.37 + c) + math.ceil(b / c) + round(a / 2) + math.trunc(b * -1.3),
    lambda a, b, c: math.floor(abs(a) ** 0.5),
]


def expressions(seed, sizes):
    draw, values = random.Random(seed), list(sizes)
    for _ in range(7):
        values.append(draw.choice(STEPS)(draw.choice(values), draw.choice(values), draw.randint(1, 8)))
    return values


def calls(seed, count=12):
    draw = random.Random(seed)
    return [[draw.choice([low, draw.randint(low, min(high, 70))]) for _, _, low, high in GIVEN] for _ in range(count)]


def bound(space, results):
    image, code = link([], lambda *kernel: compile_kernel(*kernel, host_target()), Sizes(space, 0, results))
    return Bound(image, [function.address for function in code], None, 1, code)


@pytest.mark.parametrize("seed", range(0, 400, 100))
def test_expressions_have_the_values_of_ints_and_lie_within_their_ranges(seed):
    for each in range(seed, seed + 100):
        space = Space(GIVEN, EXAMPLE)
        sizes = expressions(each, space.raw)
        assert all(guard.kind is Kind.RULE for guard in space.guards)
        native = host_target() and bound(space, sizes)
        for call in calls(each):
            wanted = expressions(each, call)
            assert list(map(space.values(call), sizes)) == wanted
            assert all(low <= n <= high for n, (low, high) in zip(wanted, map(space.range_of, sizes), strict=True))
            assert not native or native.sized(array("q", call)).results == wanted


def test_sizes_that_are_always_equal_are_one_object():
    n, h, w = Space(GIVEN, EXAMPLE).raw
    assert ((h + 1) // 2 + 1) // 2 is (h + 3) // 4
    assert (n * (h + w) * 384) // ((h + w) * 32) is n * 12
    assert math.ceil(h / 32.0) * 32 is (h + 31) // 32 * 32
    assert h - h == 0 and not is_open(h % 1)
    assert known(h * w >= w) and known((h - 1) // 2 * 2 < h) and not known(n * w >= w)


def branches(n, h, w):
    return ("empty" if n == 0 else "tall" if h > w else "even" if w % 2 == 0 and h // 4 >= 2 else "other"), min(n, 3)


def test_a_branch_leaves_a_guard_that_refuses_its_other_side():
    for example in calls(0):
        space = Space(GIVEN, example)
        name, size = branches(*space.raw)
        for call in calls(1, 60):
            assert space.first_broken(call) or (name, space.values(call)(size)) == branches(*call)
        assert space.first_broken(example) is None


def test_just_one_case_applies_to_each_call():
    space = Space(GIVEN, EXAMPLE)
    guards = len(space.guards)
    cases = space.cases(lambda: (branches(*space.raw), space.case))
    assert len(space.guards) == guards
    for call in calls(2, 200):
        value = space.values(call)
        assert [(name, value(size)) for (name, size), condition in cases if value(condition)] == [branches(*call)]


def test_asking_for_an_int_pins_the_size():
    space = Space(GIVEN, EXAMPLE)
    assert len(range(space.raw[1] // 2)) == 16
    assert [space.first_broken([2, h, 5]) is None for h in (31, 32, 33, 34)] == [False, True, True, False]
    assert (space.guards[-1].kind, str(space.guards[-1])) == (Kind.PIN, "h // 2 == 16")


def test_sizes_that_a_model_ties_get_one_spelling():
    def trace(sizes):
        n, h, w = sizes
        assert must(w == h + 8) and must(h // 8 == h // 16 * 2)
        return w - h, h // 8 - h // 16 * 2, typical(n)

    assert Space(GIVEN, EXAMPLE).traced(trace) == (8, 0, 1)


def test_arithmetic_that_would_wrap_round_refuses_the_call():
    if host_target():
        space = Space(GIVEN, EXAMPLE)
        native = bound(space, [space.raw[2] ** 3])
        assert native.sized(array("q", [1, 1, 2**20])).results == [2**60]
        assert [native.sized(array("q", [1, 1, w])) for w in (2**22, 2**31, -1, -(2**63))] == [None] * 4


def test_buffers_that_are_alive_together_never_overlap():
    for seed in range(20):
        draw, space = random.Random(seed), Space(GIVEN, EXAMPLE)
        sizes = [abs(size) for size in expressions(seed, space.raw)] * 2
        lives = {i: Lifetime(size, *sorted(draw.choices(range(9), k=2))) for i, size in enumerate(sizes)}
        offsets, total = pack(lives)
        for value in map(space.values, calls(seed, 4)):
            spans = {i: (value(offsets[i]), value(offsets[i] + life.size)) for i, life in lives.items()}
            assert max(end for _, end in spans.values()) <= value(total)
            for a, b in itertools.combinations(lives, 2):
                together = lives[a].first <= lives[b].last and lives[b].first <= lives[a].last
                assert not together or spans[a][1] <= spans[b][0] or spans[b][1] <= spans[a][0]


def test_programs_are_found_for_every_way_in_which_sizes_broadcast():
    given = [Given(name, 5) for name in "pqst"]

    def shape(sizes):
        return layout.broadcast_shapes(sizes[:2], sizes[2:])

    coverage = Coverage(given, lambda space: space.traced(shape))
    coverage.add_any([(3, 5, 4, 6)])
    coverage.complete()
    assert len(coverage.programs) == 9
    for call in itertools.product((0, 1, 2, 7), repeat=4):
        found = [tuple(map(s.values(call), y)) for s, y in coverage.programs if not s.first_broken(call)]
        if found:
            assert found[0] == shape(call)
        else:
            with pytest.raises(ShapeError):
                shape(call)
