"""Sizes from data, branches and loops, from graphs that are built by hand."""

import signal

import numpy as np
import pytest

import stridewise as sw
from stridewise import layout
from stridewise.codegen import host_target
from stridewise.ir.builders import control
from stridewise.ir.graph import Graph
from stridewise.ir.ops import Cat, Count
from stridewise.ir.ops.control import Draw
from stridewise.ir.traced import Traced
from stridewise.ir.types import DType
from stridewise.layout.symbolic import must
from stridewise.saved.export.sources import Declared, Stored

pytestmark = pytest.mark.skipif(host_target() is None, reason="no kernels for this platform")
F32, I64 = DType.float32, DType.int64


class Built(Stored):
    def __init__(self, build, inputs):
        super().__init__([Declared(name, *port) for name, port in inputs.items()])
        self._build = build

    def trace(self, example):
        g = Graph()
        results = self._build(g, *(g.input(layout.contiguous(x.shape), x.dtype) for x in example.types))
        for y in results:
            g.output(y, layout.contiguous(y.shape))
        return Traced(g, {}, [port.name for port in self.inputs], [f"y{n}" for n in range(len(results))])


@pytest.fixture
def saved(tmp_path):
    def save(build, **inputs):
        sw.export(Built(build, inputs), None, tmp_path / "m.stridewise", targets=host_target().name)
        return sw.load(tmp_path / "m.stridewise")

    return save


def floats(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)


def test_a_size_from_data_shapes_what_follows_and_is_checked(saved):
    def build(g, x, n):
        head = g.slice(g.map(lambda a: a * 2, x), 0, 0, control.size_from(g, n, "n", 3, 0, x.shape[0]))
        return g.apply(Cat(0), head, g.map(lambda a: a + 1, x)), g.map(lambda a: -a, x)

    model = saved(build, x=(F32, ("t", 4)), n=(I64, ()))
    for t, n in (9, 4), (9, 9), (2, 0), (0, 0), (40000, 30000), (9, 1):
        x = floats(t, 4)
        joined, negated = model(x, np.array(n))
        np.testing.assert_array_equal(joined, np.concatenate([2 * x[:n], x + 1]))
        np.testing.assert_array_equal(negated, -x)
    for n in 10, -1, 2**62, -(2**63):
        with pytest.raises(sw.errors.ShapeError, match=r"<n>|2\*\*62"):
            model(floats(9, 4), np.array(n))


def test_a_size_from_data_broadcasts_if_it_turns_out_to_be_one(saved):
    def build(g, x, n):
        counted = g.apply(Count(control.size_from(g, n, "n", 3)), g.literal(5, F32))
        return [g.map(lambda a, b: a - b, x, counted)]

    model = saved(build, x=(F32, (2, "t")), n=(I64, ()))
    for t, n in (9, 9), (9, 1), (1, 40), (0, 1), (1, 0):
        np.testing.assert_array_equal(model(x := floats(2, t), np.array(n)), x - np.arange(5, 5 + n, dtype="f"))
    with pytest.raises(sw.errors.ShapeError):
        model(floats(2, 3), np.array(2))


def test_only_the_branch_that_is_taken_runs_and_has_its_rules(saved):
    def build(g, x, flag, n):
        def head():
            return [g.slice(x, 0, 0, control.size_from(g, n, "n", 2, 0, x.shape[0]))]

        def doubled():
            if not must(x.shape[0] >= 3):
                raise sw.errors.ShapeError("too short to double")
            return [g.apply(Cat(0), x, x)]

        (y,) = control.branch(g, flag, "if", head, doubled)
        return [g.map(lambda a: a + 1, y)]

    model = saved(build, x=(F32, ("t",)), flag=(DType.bool, ()), n=(I64, ()))
    for t, flag, n in (5, True, 2), (5, False, 99), (2, True, 2), (70, False, 0), (5, True, 0):
        x = floats(t)
        np.testing.assert_array_equal(model(x, np.array(flag), np.array(n)), (x[:n] if flag else np.tile(x, 2)) + 1)
    with pytest.raises(sw.errors.ShapeError, match="too short to double"):
        model(floats(2), np.array(False), np.array(0))


def test_a_loop_grows_its_state_and_stacks_its_rows(saved):
    def build(g, x, limit):
        def turn(count, state):
            row = g.map(lambda a, c: a + c, x, count)
            return None, [g.apply(Cat(0), state[0], row), g.map(lambda a, b: a + b, state[1], row)], [row]

        return control.loop(g, "loop", turn, [x, x], control.size_from(g, limit, "limit", 4))

    model = saved(build, x=(F32, ("t",)), limit=(I64, ()))
    for t, limit in (3, 4), (3, 0), (1, 1), (700, 60), (0, 2):
        x = floats(t)
        rows = x + np.arange(limit, dtype="f")[:, None]
        grown, total, stacked = model(x, np.array(limit))
        np.testing.assert_array_equal(grown, np.concatenate([x, *rows]))
        np.testing.assert_array_equal(stacked, rows)
        np.testing.assert_allclose(total, x + rows.sum(0), rtol=1e-5, atol=1e-5)


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs a timer's signal")
def test_a_loop_that_never_ends_can_be_interrupted(saved):
    def build(g, x):
        def turn(_, state):
            y = g.map(lambda a: a - 1, state[0])
            return g.map(lambda a: a.ne(0), y, dtype=DType.bool), [y], [y]

        return control.loop(g, "loop", turn, [x], go=g.literal(True, DType.bool))

    model, before = saved(build, x=(F32, ())), signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.05, 2)  # again, if a finaliser swallows the first
            model(np.float32(0.5))
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
    assert model(np.float32(3))[1].tolist() == [2, 1, 0]


def test_draws_differ_until_they_are_seeded(saved):
    model = saved(lambda g, x: [g.map(lambda a, b: a + b, x, g.apply(Draw(0)))], x=(I64, (1,)))

    def draws(seed):
        model.seed(seed)
        return [model(np.zeros(1, np.int64)).item() for _ in range(3)]

    assert draws(1) == draws(1) and len({*draws(1), *draws(2)}) == 6
