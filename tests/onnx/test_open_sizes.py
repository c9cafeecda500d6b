"""Open sizes, sizes from data, branches and loops: one file serves many calls, each as ONNX Runtime does."""

import collections

import numpy as np
import onnx
import pytest

import stridewise as sw
from stridewise.codegen import host_target
from stridewise.errors import ShapeError, UnsupportedError
from stridewise.ir.ops.base import anchor_of
from stridewise.layout.space import Given, Kind, Space
from stridewise.onnx import OnnxModel
from tests.onnx.support import assert_close, planned, random, session_of

pytestmark = pytest.mark.skipif(host_target() is None, reason="no kernels for this platform")
END = 2**63 - 1


@pytest.fixture
def written(tmp_path):
    def write(text, **constants):
        model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 18]> net {text}')
        for name, x in constants.items():
            array = np.asarray(x, np.float32 if isinstance(x, float) else None)
            model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
        onnx.save(model, tmp_path / "net.onnx")
        return tmp_path / "net.onnx"

    return write


def served(path, *calls):
    """The model, once it has answered each call. A tuple stands for random numbers of that shape."""
    sw.export(path, None, result := path.with_suffix(".stridewise"), targets=host_target().name)
    model, session = sw.load(result), session_of(path)
    for call in calls:
        arrays = (random(*x) if isinstance(x, tuple) else np.asarray(x) for x in call)
        feed = dict(zip((port.name for port in session.get_inputs()), arrays, strict=True))
        y = model(**feed)
        assert_close(y if isinstance(y, tuple) else [y], session.run(None, feed))
    return model


def assert_planned_as_if_fixed(path, shape, open_dims):
    """With one program for all sizes, and the same steps."""
    given = [Given(f"size{dim}", n, *(() if dim in open_dims else (n, n))) for dim, n in enumerate(shape)]
    model, space = OnnxModel(path), Space(given, shape)
    opened, fixed = (
        collections.Counter(anchor_of(problem.op).kind for problem in planned(traced.graph))
        for traced in (space.traced(lambda sizes: model.trace([sizes])), model.trace([shape]))
    )
    assert [str(guard) for guard in space.guards if guard.kind is not Kind.RULE] == []
    assert opened == fixed
    return opened


def test_a_transformer_block_fuses_as_with_fixed_sizes(written):
    text = """(float[n, t, 16] x) => (float[n, t, 16] y) {
        rows = Shape<end=2>(x) split = Concat<axis=0>(rows, heads) joined = Concat<axis=0>(rows, rest)
        p = MatMul(x, w) h = Reshape(p, split) q = Transpose<perm=[0, 2, 1, 3]>(h) k = Transpose<perm=[0, 2, 3, 1]>(h)
        depth = Shape<start=3>(q) real = Cast<to=1>(depth) root = Sqrt(real)
        s = MatMul(q, k) scaled = Div(s, root) weights = Softmax(scaled) a = MatMul(weights, q)
        back = Transpose<perm=[0, 2, 1, 3]>(a) flat = Reshape(back, joined) o = MatMul(flat, w) b = Add(o, bias)
        u = Div(b, root2) e = Erf(u) gate = Add(e, one) g = Mul(b, gate) gelu = Mul(g, half) r = Add(gelu, x)
        mean = ReduceMean(r, rest) c = Sub(r, mean) c2 = Mul(c, c) v = ReduceMean(c2, rest) ve = Add(v, half)
        d = Sqrt(ve) y = Div(c, d)
    }"""
    constants = {"heads": [2, 8], "rest": [-1], "w": random(16, 16) / 4, "bias": random(16), "one": 1.0, "half": 0.5}
    path = written(text, root2=2**0.5, **constants)
    assert assert_planned_as_if_fixed(path, (2, 9, 16), (0, 1)) == {"linear": 2, "attention": 1, "layer_norm": 1}
    served(path, [(1, 1, 16)], [(3, 70, 16)], [(2, 5, 16)])


def test_padding_that_is_worked_out_in_floats_goes_into_the_convolution(written):
    text = """(float[n, 2, h, w] x) => (float[n, 4, a, b] y) {
        sides = Shape<start=2>(x) f = Cast<to=1>(sides) halved = Div(f, two) outputs = Ceil(halved)
        covered = Mul(outputs, two) reach = Add(covered, one) lack = Sub(reach, f) total = Cast<to=7>(lack)
        before = Div(total, pair) after = Sub(total, before) pads = Concat<axis=0>(none, before, none, after)
        padded = Pad(x, pads) c = Conv<strides=[2, 2]>(padded, k) r = Relu(c)
        y = MaxPool<kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1], ceil_mode=1>(r)
    }"""
    path = written(text, two=2.0, one=1.0, pair=2, none=[0, 0], k=random(4, 2, 3, 3))
    assert assert_planned_as_if_fixed(path, (2, 2, 9, 12), (0, 2, 3)).keys() <= {"conv_fprop", "max_pool", "pointwise"}
    served(path, [(1, 2, 1, 1)], [(2, 2, 8, 13)], [(1, 2, 7, 2)])


def test_arithmetic_on_sizes(written):
    text = """(float[n, t] x) => (int64[2] a, int64[2] b, int64[2] c, float[2] d, int32[2] e, bool[2] f, int64[1] g,
            float[2] h, int64[2] i, int64[2] j, float[2] k) {
        s = Shape(x) less = Sub(s, five) a = Mod(less, three) b = Mod<fmod=1>(less, three) c = Div(less, three)
        real = Cast<to=1>(less) part = Div(real, seven) d = Floor(part) scaled = Mul(real, odd) e = Cast<to=6>(scaled)
        f = Greater(part, odd) g = ReduceProd(less) h = Where(f, part, scaled) i = Min(s, end) j = Where(f, end, s)
        k = Ceil(part)
    }"""
    path = written(text, five=5, three=3, seven=7.0, odd=0.7, end=END)
    served(path, *([(n, 15 - n)] for n in range(16)), [(1, 100_003)])


def test_a_refused_shape_names_the_size_and_the_node(written):
    text = "(float[n, length] x) => (float[n, a, 4] y) { [fold] y = Reshape(x, shape) }"
    model = served(written(text, shape=[0, -1, 4]), [(2, 8)], [(1, 4)])
    with pytest.raises(ShapeError, match=r"length.*Reshape node 'fold'"):
        model(random(1, 6))


def test_slices_by_data(written):
    text = """(float[t, 2] x, int64[1] start, int64[1] end, int64[1] step) => (float[a, 2] y, float[b, 2] z) {
        s = Slice(x, start, end, first, step) y = Relu(s) late = Slice(x, far, end) z = Neg(late)
    }"""
    bounds = [(0, END, 1), (-3, -1, 1), (5, 2, 1), (1, 40, 3), (END, -END - 1, -2), (7, 1, -1), (-99, 99, END)]
    calls = ([(t, 2), [a], [b], [c]] for t in (50, 6, 1) for a, b, c in bounds)
    model = served(written(text, first=[0], far=[30]), *calls)
    with pytest.raises(ShapeError, match="Slice node"):
        model(random(3, 2), *np.int64([[0], [2], [0]]))


def test_the_known_elements_of_a_shape_stay_known(written):
    text = """(float[n, t] x, int64[1] length) => (float[n, 4, a] y) {
        batch = Shape<end=1>(x) shape = Concat<axis=0>(batch, channels, length) r = Reshape(x, shape) y = Conv(r, k)
    }"""
    served(written(text, channels=[2], k=random(4, 2, 3)), [(2, 8), [4]], [(1, 60), [-1]], [(3, 6), [3]])


def test_tensors_shaped_by_data(written):
    text = """(float[n, 3] x, int64[2] s, float v, float[2] scales, int64 k) =>
            (float[?, ?] a, float[?, ?] b, float[?, ?] c, float[?] d, float[?, ?] e, float[?, ?] f, float[?, ?] g) {
        a = ConstantOfShape(s) b = Tile(x, s) pads = Concat<axis=0>(s, s) c = Pad(x, pads, v) d = Range(one, v, half)
        e = Resize<mode="linear">(x, , scales) f = Trilu(x, k) g = Expand(v, s)
    }"""
    calls = [((2, 3), [2, 3], 4.2, [2, 0.7], 1), ((5, 3), [0, 1], -1, [0.5, 1], -2), ((1, 3), [1, 40], 9, [1, 3.5], 0)]
    served(written(text, one=1.0, half=0.5), *([x, s, np.float32(v), np.float32(f), k] for x, s, v, f, k in calls))


_RANKS = """(float[n, 4] x, bool flat) => (float[?, ?] y) {
    v = If(flat) <then_branch = a () => (float[?] p) { p = ReduceSum<keepdims=0>(x, one) },
                  else_branch = b () => (float[?, 4] q) { q = Relu(x) }>
    y = %s(v)
}"""


def test_branches_of_different_ranks_take_in_what_follows(written):
    served(written(_RANKS % "Flatten", one=[1]), [(3, 4), True], [(3, 4), False], [(1, 4), True])


def test_a_condition_that_decides_the_rank_of_an_output_is_a_setting(written):
    model, shapes = OnnxModel(written(_RANKS % "Neg", one=[1])), [(3, 4), ()]
    with pytest.raises(UnsupportedError, match="If node that makes 'v': the rank"):
        Space([], []).traced(lambda _: model.trace(shapes))
    assert list(Space([], []).traced(lambda _: model.settings(shapes, {"flat": np.array(True)}))) == ["flat"]


def test_a_branch_that_is_not_taken_checks_nothing(written):
    text = """(float[t] x, int64[2] shape, bool folds) => (float[?, ?] y) {
        filled = ConstantOfShape(shape)
        y = If(folds) <then_branch = a () => (float[?, ?] p) { r = Reshape(x, shape) p = Add(r, filled) },
                       else_branch = b () => (float[?, ?] q) { q = Neg(filled) }>
    }"""
    model = served(written(text), [(6,), [2, 3], True], [(6,), [5, 5], False], [(4,), [4, 1], True])
    with pytest.raises(ShapeError, match="Reshape node"):
        model(random(6), np.array([5, 5]), np.array(True))


def test_nested_loops_that_slice_by_their_counts(written):
    text = """(float[t] x, int64 most) => (float[?] y, float[?] sums) {
        y, sums = Loop(most, , x) <body = outer (int64 i, bool c, float[?] s) => (bool d, float[?] next, float sum) {
            d = Identity(c) end = Unsqueeze(i, first) head = Slice(x, first, end)
            next = Loop(i, , s) <body = inner (int64 j, bool e, float[?] u) => (bool f, float[?] v) {
                f = Less(j, one) v = Concat<axis=0>(u, head)
            }>
            sum = ReduceSum<keepdims=0>(next)
        }>
    }"""
    served(written(text, first=[0], one=1), [(3,), 5], [(1,), 0], [(9,), 2], [(4,), -1])


def test_equal_nodes_are_built_once(written):
    text = """(float[2, 4] x) => (float[2, 4] y) {
        a = Constant<value=float[1] {2}>() b = Constant<value=float[1] {2}>() c = Constant<value=float[1] {3}>()
        p = Mul(x, a) q = Mul(x, b) r = Mul(x, c) s = MatMul(p, w) t = MatMul(q, w) u = MatMul(r, w) y = Sum(s, t, u)
    }"""
    path = written(text, w=random(4, 4))
    assert assert_planned_as_if_fixed(path, (2, 4), ())["linear"] == 2
    served(path, [(2, 4)])


@pytest.mark.parametrize(
    ("line", "kind", "good", "bad"),
    [
        ("y = ConstantOfShape(v)", "int64", [2, 0], [[-1, 2], [END, 1], [2**31 - 1] * 2, [2**40, 2**40]]),
        ("y = Expand(x, v)", "int64", [1, 3], [[3, 3], [-1, 3], [2, END]]),
        ("y = Tile(x, v)", "int64", [3, 1], [[-1, 1], [END, END], [2**31, 1]]),
        ("y = Pad(x, v, , second)", "int64", [-1, 4], [[-9, 0], [END, 0], [-END, END]]),
        ('y = Pad<mode="reflect">(x, v, , second)', "int64", [2, 1], [[-9, 0], [END, 0]]),
        ("a, y = Split<axis=1>(x, v)", "int64", [1, 2], [[2, 2], [-1, 4], [END, -END]]),
        ("y = Resize(x, , , v)", "int64", [5, 2], [[-1, 2], [END, 1]]),
        ("y = Resize(x, , v)", "float", [1.5, 3], [[np.nan, 1], [np.inf, 1], [-1, 1], [0, 1], [1e15, 1]]),
        ("a, b = Split<num_outputs=2>(v) y = OneHot(second, b, pair)", "int64", [0, 3], [[0, 0], [0, END]]),
        (
            "a = Gather(v, i) b = Gather(v, j) y = Range(one, a, b)",
            "float",
            [-3, -0.75],
            [[5, 0], [np.nan, 1], [1e30, 1]],
        ),
        (
            "a = Gather(v, i) b = Gather(v, j) r = Range(j, a, b) y = Cast<to=1>(r)",
            "int64",
            [-7, -3],
            [[5, 0], [END, 1]],
        ),
    ],
)
def test_sizes_from_data_that_do_not_fit_are_errors(written, line, kind, good, bad):
    text = f"(float[2, 3] x, {kind}[2] v) => (float[?, ?] z) {{ {line} z = Flatten(y) }}"
    dtype = np.float32 if kind == "float" else np.int64
    path = written(text, second=[1], pair=np.float32([0, 1]), one=1.0, i=0, j=1)
    model = served(path, [(2, 3), np.array(good, dtype)])
    for values in bad:
        with pytest.raises(sw.Error):
            model(random(2, 3), np.array(values, dtype))


def test_a_loop_swaps_its_states_and_runs_layers_of_outer_weights(written):
    text = """(float[n, t, 8] x, int64 most) =>
            (float[n, t, 8] y, float[n, t, 8] z, float[?, 8] rows, int64[?, 3] sizes) {
        y, z, rows, sizes = Loop(most, , x, x) <body = step (int64[1] i, bool[1] c, float[n, t, 8] a, float[n, t, 8] b)
                => (bool[1] d, float[n, t, 8] p, float[n, t, 8] q, float[8] row, int64[3] size) {
            d = Identity(c) p = Identity(b) h = MatMul(a, w) k = Transpose<perm=[0, 2, 1]>(h) s = MatMul(h, k)
            weights = Softmax(s) mixed = MatMul(weights, b) q = Add(mixed, bias) row = Neg(bias) size = Shape(q)
        }>
    }"""
    served(written(text, w=random(8, 8) / 4, bias=random(8)), [(2, 5, 8), 3], [(1, 1, 8), 1], [(3, 20, 8), 2])


def test_with_batch_sizes_an_input_of_sizes_is_built_in(written):
    path = written(
        "(float[n, 4] x, int64[1] k) => (float[n, ?] y) { y = Slice(x, first, k, second) }", first=[0], second=[1]
    )
    with pytest.raises(UnsupportedError, match="batch_sizes"):
        OnnxModel(path).trace([(1, 4), (1,)])
    assert list(OnnxModel(path).settings([(1, 4), (1,)], {"k": np.array([2])})) == ["k"]
