"""What the node tests leave out: old opsets, and settings in combination. ONNX Runtime gives the answers."""

import itertools
import random as choices

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

from tests.onnx.support import agrees, assert_close, model_of, node, random, run, saved, steps


def test_softmax_spans_the_trailing_dimensions_before_opset_13(tmp_path):
    inputs = {"x": random(2, 3, 4, 5)}
    nodes = [node(op, "x", f"{op}{axis}", axis=axis) for op in ("Softmax", "LogSoftmax", "Hardmax") for axis in (1, -2)]
    for opset in (11, 13):
        agrees(model_of([*nodes, node("Softmax", "x")], inputs, opset), inputs, tmp_path)


def test_settings_that_were_attributes_in_opset_9(tmp_path):
    inputs = {"x": random(2, 3, 4, 6)}
    nodes = [
        node("Slice", "x", "a", starts=[1, -3], ends=[9, -1], axes=[1, 3]),
        node("Pad", "x", "b", pads=[0, 0, 1, 0, 0, 1, 2, 1], value=1.5),
        node("Clip", "x", "c", min=-0.5),
        node("Unsqueeze", "x", "wide", axes=[0, 3]),
        node("Squeeze", "wide", "d", axes=[3]),
        node("Split", "x", "e,f", axis=3, split=[2, 4]),
        node("ReduceSum", "x", "g", axes=[1, 3], keepdims=0),
        node("Upsample", "x,scales", "h"),
        node("Upsample", "x,scales", "i", mode="linear"),
        node("Dropout", "x", "j", ratio=0.5),
        node("LRN", "x", "k", size=3, alpha=0.5),
    ]
    agrees(model_of(nodes, inputs, 9, scales=np.float32([1, 1, 1.5, 2])), inputs, tmp_path)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_resize_in_opset_10(tmp_path, mode):
    inputs = {"x": random(1, 2, 10, 7)}
    model = model_of([node("Resize", "x,scales", mode=mode)], inputs, 10, scales=np.float32([1, 1, 0.7, 2.5]))
    agrees(model, inputs, tmp_path)


def test_resize_picks_the_same_neighbours_at_any_size(tmp_path):
    placings = ("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric", "tf_half_pixel_for_nn")
    roundings = ("floor", "ceil", "round_prefer_floor", "round_prefer_ceil")
    draw = choices.Random(0)
    for _ in range(12):
        inputs = {"x": random(1, 2, draw.randint(1, 30), draw.randint(1, 30))}
        nodes = [
            node("Resize", "x,none,none,sizes", f"{a}_{b}", coordinate_transformation_mode=a, nearest_mode=b)
            for a, b in itertools.product(placings, roundings)
        ]
        sizes = [1, 2, draw.randint(1, 60), draw.randint(1, 60)]
        agrees(model_of(nodes, inputs, 11, none=np.float32([]), sizes=sizes), inputs, tmp_path)


def test_resize_and_pad_on_other_dimensions_and_types(tmp_path):
    inputs = {"x": random(2, 5, 6, 3), "n": np.arange(30, dtype=np.int32).reshape(5, 6), "v": random(7)}
    nodes = [
        node("Resize", "x,,last", "a", mode="linear"),
        node("Resize", "n,,both", "b"),
        node("Resize", "v,,one", "c"),
        node("Pad", "x,around", "d", mode="reflect"),
        node("Pad", "x,around", "e", mode="edge"),
    ]
    scales = {"last": np.float32([1, 2, 1.5, 1]), "both": np.float32([2, 3]), "one": np.float32([2])}
    agrees(model_of(nodes, inputs, around=[1, 2, 0, 1, 0, 1, 3, 2], **scales), inputs, tmp_path)


def test_windows_with_any_padding(tmp_path):
    draw = choices.Random(0)
    for turn in range(40):
        rank = draw.randint(1, 3)
        taps, strides = ([draw.randint(1, most) for _ in range(rank)] for most in (4, 3))
        inputs = {"x": random(2, 3, *(draw.randint(4, 9) for _ in taps))}
        window = {"kernel_shape": taps, "strides": strides, "pads": [draw.randrange(n) for n in taps * 2]}
        if turn % 4 == 0:
            strides = list(map(min, strides, taps))
            window = {"kernel_shape": taps, "strides": strides, "auto_pad": draw.choice(["SAME_UPPER", "SAME_LOWER"])}
        rounding = {"ceil_mode": turn % 2}
        nodes = [
            node("MaxPool", "x", "a", **window, **rounding),
            node("AveragePool", "x", "b", **window, **rounding),
            node("AveragePool", "x", "c", count_include_pad=1, **window, **rounding),
            node("Conv", "x,w", "d", **window),
            node("ConvTranspose", "x,w", "e", **window),
        ]
        model = model_of(nodes, inputs, 19, w=random(3, 3, *taps))
        agrees(model, inputs, tmp_path)


def test_slices_and_gathers(tmp_path):
    inputs = {"x": random(5, 2, 11), "i": np.array([[-1, 0], [3, -5]])}
    nodes = [
        node("Slice", "x,starts,ends,axes,steps", "a"),
        node("Gather", "x,i", "b"),
        node("Gather", "x,last", "c", axis=-1),
        node("Gather", "x,even", "d", axis=2),
        node("Gather", "x,steps", "e"),
    ]
    bounds = {"starts": [99, -99], "ends": [-(2**63), -99], "axes": [-1, 0], "steps": [-3, -1]}
    agrees(model_of(nodes, inputs, last=-1, even=[[1, 3], [5, 7]], **bounds), inputs, tmp_path)


def test_integer_division_truncates_and_never_traps(tmp_path):
    least = np.iinfo(np.int64).min
    inputs = {"a": np.array([13, -13, 13, 2**60 + 1, 7, least]), "b": np.array([5, 5, -5, 3, 0, -1])}
    nodes = [node("Div", "a,b"), node("Mod", "a,b", "floored"), node("Mod", "a,b", "truncated", fmod=1)]
    path = saved(model_of(nodes, inputs), tmp_path)
    expected = [[2, -2, -2, (2**60 + 1) // 3, 0, least], [3, 2, -2, 2, 0, 0], [3, -3, 3, 2, 0, 0]]
    assert [y.tolist() for y in run(path, inputs)] == expected


@pytest.mark.parametrize("equation", ["bhqd,bhkd->bhqk", "abcd,abcd->ca", "...ij,...kj", "iijk,abjk->bi"])
def test_einsum(tmp_path, equation):
    inputs = {"a": random(2, 2, 3, 4), "b": random(2, 2, 3, 4, seed=1)}
    agrees(model_of([node("Einsum", "a,b", equation=equation)], inputs), inputs, tmp_path)


def test_outputs_that_are_inputs_constants_or_repeated(tmp_path):
    inputs = {"x": random(2, 3), "unused": random(4)}
    nodes = [node("Shape", "x", "shape"), node("Identity", "x", "same"), node("Relu", "x"), node("Identity", "y", "z")]
    model = model_of([*nodes, node("Neg", "w", "v")], inputs, outputs=["shape", "same", "y", "z", "v"], w=random(3))
    agrees(model, inputs, tmp_path)


@pytest.mark.parametrize(("opset", "outputs"), [(9, "s,a,b,c,d"), (14, "s,a,b")])
def test_weights_standardised_by_batch_norm_in_training_mode(tmp_path, opset, outputs):
    inputs, w, gain = {"x": random(2, 9)}, random(1, 4, 9), random(4)
    mode = {"training_mode": 1} if opset >= 14 else {}
    nodes = [
        node("BatchNormalization", "w,gain,zeros,zeros,gain", outputs, **mode),
        node("Transpose", "s", "t", perm=[0, 2, 1]),
    ]
    model = model_of([*nodes, node("MatMul", "x,t")], inputs, opset, ["y"], w=w, gain=gain, zeros=0 * gain)
    standard = (w - w.mean(2, keepdims=True)) / np.sqrt(w.var(2, keepdims=True) + 1e-5) * gain[:, None]
    assert_close(run(saved(model, tmp_path), inputs), [inputs["x"] @ standard.transpose(0, 2, 1)])


@pytest.mark.parametrize(("opset", "outputs"), [(9, "y,,,,"), (9, "y,"), (15, "y,,")])
@pytest.mark.parametrize("shape", [(5,), (5, 3, 2)])
def test_batch_norm_with_unnamed_outputs_is_inference(tmp_path, opset, outputs, shape):
    x, channels = random(*shape), shape[1:2] or (1,)
    w, b, m, v = (abs(random(*channels, seed=seed)) for seed in range(4))
    model = model_of([node("BatchNormalization", "x,w,b,m,v", outputs)], {"x": x}, opset, ["y"], w=w, b=b, m=m, v=v)
    expected = (x.T - m[:, None]) / np.sqrt(v + 1e-5)[:, None] * w[:, None] + b[:, None]
    assert_close(run(saved(model, tmp_path), {"x": x}), [expected.T.reshape(shape)])


def test_unnamed_outputs_of_other_operators(tmp_path):
    inputs = {"x": random(1, 2, 6)}
    nodes = [
        node("MaxPool", "x", "a,", kernel_shape=[2]),
        node("Dropout", "x", "b,"),
        node("LayerNormalization", "x,w", "c,,d"),
    ]
    agrees(model_of(nodes, inputs, outputs="abcd", w=random(6)), inputs, tmp_path)
    model = model_of([node("Split", "x", ",y,", axis=2)], inputs, outputs="y")
    assert_close(run(saved(model, tmp_path), inputs), [inputs["x"][..., 2:4]])


def test_group_norm_of_opset_18_has_parameters_for_each_group(tmp_path):
    inputs, nodes = {"x": random(2, 6, 4)}, [node("GroupNormalization", "x,w,b", num_groups=3)]
    agrees(model_of(nodes, inputs, 18, w=random(3), b=random(3, seed=1)), inputs, tmp_path)


def test_prelu_of_a_constant(tmp_path):
    inputs = {"slope": random(1)}
    agrees(model_of([node("PRelu", "x,slope")], inputs, x=np.float32([-2])), inputs, tmp_path)


def test_valid_pools_round_up_with_ceil_mode(tmp_path):
    inputs, window = {"x": random(1, 2, 7, 8)}, {"kernel_shape": [2, 3], "strides": [2, 2], "ceil_mode": 1}
    nodes = [node(op, "x", op, auto_pad="VALID", **window) for op in ("MaxPool", "AveragePool", "LpPool")]
    agrees(model_of(nodes, inputs, 19), inputs, tmp_path)


@pytest.mark.parametrize(
    ("operands", "settings"),
    [
        ("q,k,k,,,,n", {}),
        ("q,k,k,,,,n", {"is_causal": 1, "softcap": 2.0}),
        ("q,k,k", {"softcap": 2.0}),
        ("q,k,k,,k,k", {"is_causal": 1}),
        ("q,k,k", {"left_window_size": 5, "right_window_size": 2}),
    ],
)
def test_attention_holds_nothing_as_large_as_its_scores(tmp_path, operands, settings):
    inputs = {"q": random(2, 4, 100, 4), "k": random(2, 2, 100, 4), "n": np.array([100, 61])}
    model = model_of([node("Attention", operands, **settings)], inputs, 25)
    path = saved(model, tmp_path)
    assert max(y.layout.numel for step in steps(path, inputs) for y in step.outputs) <= inputs["q"].size
    assert_close(run(path, inputs), ReferenceEvaluator(model).run(None, inputs))
