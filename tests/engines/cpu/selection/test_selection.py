"""Each kernel, built once for open sizes, against its operator's `evaluate`."""

import numpy as np
import pytest

import stridewise as sw
from stridewise import layout
from stridewise.codegen import host_target
from stridewise.ir.arrays import FROM_NUMPY
from stridewise.ir.builders import scatter
from stridewise.ir.folding import array_of
from stridewise.ir.graph import Graph
from stridewise.ir.ops.selection import boxes, masks, sorting
from stridewise.ir.types import DType
from tests.saved.test_control import Built

pytestmark = pytest.mark.skipif(host_target() is None, reason="no kernels for this platform")
rng = np.random.default_rng(0)


def numbers(dtype, *shape):
    """With ties, both zeros, and both ends of the range."""
    if np.dtype(dtype).kind == "f":
        special = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1, 1]
        usual = rng.standard_normal(shape)
    else:
        low, high = (0, 1) if dtype is bool else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        special, usual = [low, high, 0, 1], rng.integers(low, high, shape, endpoint=True)
    return np.where(rng.random(shape) < 0.2, rng.choice(special, shape), usual).astype(dtype)


def evaluated(build, arrays):
    g = Graph()
    known = {g.input(layout.contiguous(x.shape), FROM_NUMPY[x.dtype]): x for x in arrays}
    return [array_of(g, y, known) for y in build(g, *known)]


@pytest.fixture
def check(tmp_path):
    def compare(build, shapes, calls, expect=None, tolerance=0):
        ports = {f"x{n}": (FROM_NUMPY[x.dtype], s) for n, (x, s) in enumerate(zip(calls[0], shapes, strict=True))}
        sw.export(Built(build, ports), None, tmp_path / "m.stridewise", targets=host_target().name)
        model = sw.load(tmp_path / "m.stridewise", threads=2)
        for arrays in calls:
            results = y if isinstance(y := model(*arrays), tuple) else [y]
            with np.errstate(all="ignore"):
                expected = expect(*arrays) if expect else evaluated(build, arrays)
            for got, want in zip(results, expected, strict=True):
                if tolerance:
                    np.testing.assert_allclose(got, want, tolerance, tolerance, strict=True)
                else:
                    np.testing.assert_array_equal(got, want, strict=True)
        return model

    return compare


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.float16, np.int64, np.int8, np.uint8, bool])
def test_sorting_is_stable_and_takes_nan_for_the_greatest(check, dtype):
    def build(g, x, k):
        return *sorting.sort(g, x, 1, True, k.shape[0]), *sorting.sort(g, x, 0, False), *sorting.sort(g, x, 1, False, 1)

    sizes = (1, 1, 1), (3, 18, 1), (0, 5, 2), (97, 96, 96), (2, 41, 0), (300, 19, 1), (2, 3000, 7), (3, 999, 100)
    calls = [(numbers(dtype, n, t), np.zeros(k, bool)) for n, t, k in sizes]
    calls += [(np.sort(numbers(dtype, 2, 500)), np.zeros(3, bool))]
    model = check(build, [("n", "t"), ("k",)], calls)
    with pytest.raises(sw.errors.ShapeError):
        model(numbers(dtype, 2, 3), np.zeros(4, bool))


@pytest.mark.parametrize("dtype", [np.float32, np.int64, bool])
def test_masks(check, dtype):
    def build(g, x):
        return masks.nonzero(g, x, "all"), masks.masked(g, x, g.reshape(g.slice(x, 2, 1, 1), x.shape[:2]), "some")

    shapes = (1, 1), (0, 4), (4, 0), (1, 21), (8, 8), (5, 13), (70, 33)
    calls = [(np.where(rng.random((*s, 3)) < p, numbers(dtype, *s, 3), dtype(0)),) for s in shapes for p in (0, 0.4, 1)]
    check(build, [("n", "t", 3)], calls, lambda x: (np.argwhere(x), x[x[..., 1] != 0]))


def test_distinct_rows_and_elements(check):
    def build(g, x):
        return *sorting.unique(g, x, None, "elements"), *sorting.unique(g, x, 0, "rows", "appearance")

    def expect(x):
        flat, (_, firsts, inverse, counts) = np.unique(x.ravel(), True, True, True), np.unique(x, True, True, True, 0)
        order = firsts.argsort()
        return *flat, x[firsts[order]], firsts[order], order.argsort()[inverse.ravel()], counts[order]

    calls = [
        (rng.integers(-high, high, shape),) for shape in ((1, 1), (0, 3), (9, 2), (200, 3)) for high in (1, 2, 999)
    ]
    check(build, [("n", "t")], calls, expect)


def corners(*shape, extent=20):
    low = rng.uniform(-4, extent, (*shape, 2))
    return np.concatenate([low, low + rng.uniform(-1, extent / 2, low.shape)], -1).astype(np.float32)


def test_suppression(check):
    def build(g, places, scores, most):
        overlap, least = (g.literal(number, DType.float32) for number in (0.3, -0.5))
        return [boxes.suppress(g, places, scores, most, overlap, x, str(x)) for x in (least, None)]

    def expect(*arrays):
        op, settings = boxes.Suppress(arrays[1].shape[2]), np.float32([0.3, -0.5])
        return [rows[:count] for rows, count in (op.evaluate(*arrays, *settings[:n]) for n in (2, 1))]

    sizes = (1, 1, 1, 5), (2, 3, 40, 4), (0, 2, 9, 9), (2, 2, 0, 9), (1, 2, 9, -1), (1, 2, 400, 2**63 - 1)
    calls = [(corners(n, t), numbers(np.float32, n, c, t), np.array(most)) for n, c, t, most in sizes]
    check(build, [("n", "t", 4), ("n", "c", "t"), ()], calls, expect)


@pytest.mark.parametrize(
    "op",
    [
        boxes.RoiAlign((2, 3), 0.5),
        boxes.RoiAlign((3, 2), 1.0, 2, True),
        boxes.RoiAlign((2, 2), 0.75, 0, True, "max"),
        boxes.RoiPool((3, 2), 0.5),
    ],
    ids=repr,
)
def test_pooling_in_boxes(check, op):
    def call(h, w, count, extent):
        x = rng.standard_normal((2, 19, h, w)).astype(np.float32)
        return x, corners(count, extent=extent), rng.integers(0, 2, count)

    calls = [call(*sizes) for sizes in ((9, 12, 30, 20), (1, 1, 9, 2), (5, 4, 0, 9), (3, 4, 9, 100))]
    calls[-1][1][:4, :2] -= 90
    model = check(lambda g, *xs: g.add(op, *xs), [(2, 19, "h", "w"), ("k", 4), ("k",)], calls, tolerance=2e-5)
    x, places, images = calls[0]
    wild = rng.choice(np.float32([np.nan, np.inf, -np.inf, 1e30, -1e30, 1e9, -1e9, 3]), places.shape)
    assert np.isfinite(model(x, wild, images)).all()
    for image in (2, -1):
        with pytest.raises(sw.errors.IndexRangeError):
            model(x, places, np.full_like(images, image))


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
@pytest.mark.parametrize("how", ["replace", "sum", "prod", "max", "mean"])
@pytest.mark.parametrize("rows", [9, 90], ids=["many updates", "few"])
def test_assignment_at_indices(check, how, dtype, rows):
    def build(g, x, places, updates):
        firsts = g.reshape(g.slice(places, 1, 0, 1), places.shape[:1])
        turned = (g.permute(y, [1, 0]) for y in (x, places, updates))
        whole_rows = scatter.put(g, x, [firsts], updates, how, include_self=False)
        return whole_rows, scatter.scatter(g, next(turned), 1, *turned, how, wraps=True)

    def call(n, e, c):
        x, updates = (rng.choice([-1, 1, 1, 2 if e < 30 else 1], shape).astype(dtype) for shape in ((n, c), (e, c)))
        return x, rng.integers(-n, n, (e, c)), updates

    calls = [call(rows, *sizes) for sizes in ((1, 1), (0, 3), (4, 8), (29, 19), (40, 700))]
    model = check(build, [(rows, "c"), ("e", "c"), ("e", "c")], calls)
    x, places, updates = calls[2]
    for place in (rows, -rows - 1, 2**62):
        with pytest.raises(sw.errors.IndexRangeError):
            model(x, np.full_like(places, place), updates)


def test_one_element_takes_a_million_terms_without_losing_digits(check):
    call = np.ones(2, np.float32), np.zeros(10**6, np.int64), np.full(10**6, 0.1, np.float32)
    build, total = (lambda g, x, at, y: [scatter.put(g, x, [at], y, "sum")]), np.float32([100001, 1])
    check(build, [(2,), ("e",), ("e",)], [call], lambda *_: [total], 1e-6)
