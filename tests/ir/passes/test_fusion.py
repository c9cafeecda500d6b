import subprocess
import sys

import pytest

from stridewise import layout
from stridewise.errors import DTypeError, ShapeError
from stridewise.ir.graph import Graph
from stridewise.ir.ops import Conv, Fused, Linear, Pad, Pointwise, Reduce, View
from stridewise.ir.passes.fusion import fuse
from stridewise.ir.passes.parts import parts_of
from stridewise.ir.types import DType

CONV = Conv((1, 1), ((0, 0), (0, 0)), (1, 1), 1)


def graph_with(*shapes, weights=()):
    g = Graph()
    return g, *(g.input(layout.contiguous(shape), DType.float32, i in weights) for i, shape in enumerate(shapes))


def fused_nodes(g, *outputs):
    for value in outputs:
        g.output(value, layout.contiguous(value.shape))
    return [node for node in fuse(g).nodes if not isinstance(node.op, View)]


def test_a_residual_add_joins_the_later_convolution():
    g, x, w = graph_with((1, 4, 5, 5), (4, 4, 1, 1))
    a = g.map(lambda y: y.relu(), g.apply(CONV, x, w))
    first, second = fused_nodes(g, g.map(lambda y, z: (y + z).relu(), g.apply(CONV, a, w), a))
    assert repr(second.op.epilogue.formula) == "{t0 = add(x0, x1); t1 = relu(t0); t1}"
    assert second.inputs[2] is first.outputs[0]
    assert [type(part.op) for part in parts_of(second)] == [Conv, Pointwise]


def test_a_value_that_is_also_an_output_is_stored_too():
    g, x, w = graph_with((1, 4, 5, 5), (4, 4, 1, 1))
    y = g.apply(CONV, x, w)
    (node,) = fused_nodes(g, y, g.map(lambda y: y.relu(), y))
    assert len(node.outputs) == 2


def test_nothing_fuses_past_an_earlier_reader():
    g, x, w = graph_with((1, 4, 5, 5), (4, 4, 1, 1))
    y = g.apply(CONV, x, w)
    mean = g.apply(Reduce("mean", (2, 3), Pointwise.copy(y.dtype)), y)
    assert [type(node.op) for node in fused_nodes(g, g.map(lambda a, b: a - b, y, mean))] == [Conv, Reduce, Pointwise]


def test_an_epilogue_reaches_through_reshapes_and_permutes():
    g, x, w, scale = graph_with((2, 5, 5, 4), (4, 4), (4, 1, 1), weights=(1, 2))
    y = g.permute(g.reshape(g.apply(Linear(), g.reshape(x, (50, 4)), w), (2, 5, 5, 4)), (0, 3, 1, 2))
    live, constant = fused_nodes(g, g.map(lambda a, b: a * b, y, g.map(lambda s: s.exp(), scale)))[::-1]
    assert isinstance(live.op, Fused)
    assert constant.outputs[0].constant


def test_zero_padding_folds_into_a_convolution_and_other_padding_does_not():
    for value, count in ((0.0, 1), (1.0, 2)):
        g, x, w = graph_with((1, 4, 5, 5), (4, 4, 3, 3))
        nodes = fused_nodes(g, g.apply(CONV, g.apply(Pad(((0, 0), (0, 0), (0, 1), (2, 3)), value), x), w))
        assert len(nodes) == count
        assert nodes[-1].op.padding == (CONV.padding if value else ((0, 1), (2, 3)))


def test_errors_name_what_arrived_and_what_was_expected():
    g, x, w = graph_with((1, 4, 224, 224), (64, 3, 7, 7))
    with pytest.raises(
        ShapeError, match=r"conv2d: weight \[64, 3, 7, 7\] expects 3 input channels, but input .* has 4"
    ):
        g.apply(CONV, x, w)
    with pytest.raises(DTypeError, match="input is float64 but weight is float32"):
        g.apply(CONV, g.cast(g.slice(x, 1, 0, 3), DType.float64), w)


def test_the_lower_layers_import_without_torch():
    script = "import sys, stridewise.ir.passes.fusion, stridewise.codegen; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
