"""What exporters take apart gets the steps of the whole."""

import math

import numpy as np
import pytest

from stridewise.ir.ops import Attention, Conv, Linear, Normalize, Pointwise
from stridewise.ir.types import DType
from tests.onnx.support import agrees, model_of, node, random, steps

NUMBERS = {"half": 0.5, "one": 1.0, "two": 2.0, "three": 3.0, "six": 6.0, "zero": 0.0, "eps": 1e-5, "cubic": 0.044715}
NUMBERS |= {"root": math.sqrt(2), "inverse": math.sqrt(0.5), "tanh_scale": math.sqrt(2 / math.pi), "near": 1.41}


def _written(text):
    """`name = Op inputs`, separated by semicolons. Reductions are over the last dimension."""
    nodes = []
    for name, _, op, operands in map(str.split, text.split(";")):
        settings = {"axes": [-1]} if op.startswith("Reduce") else {"alpha": 1 / 6} if op == "HardSigmoid" else {}
        nodes.append(node(op, operands, name, **settings))
    return nodes


def _steps(nodes, inputs, folder, opset=12, **constants):
    return steps(agrees(model_of(nodes, inputs, opset, **NUMBERS, **constants), inputs, folder), inputs)


@pytest.mark.parametrize(
    ("expected", "text"),
    [
        ("gelu", "a = Div x,root; b = Erf a; c = Add b,one; d = Mul x,c; y = Mul d,half"),
        ("gelu", "h = Mul half,x; a = Mul inverse,x; b = Erf a; c = Add one,b; y = Mul c,h"),
        (
            "gelu_tanh",
            "a = Pow x,three; b = Mul a,cubic; c = Add x,b; d = Mul tanh_scale,c; e = Tanh d; f = Add one,e; "
            "h = Mul half,f; y = Mul x,h",
        ),
        ("silu", "a = Sigmoid x; y = Mul x,a"),
        ("hardswish", "a = HardSigmoid x; y = Mul a,x"),
        ("hardswish", "a = Add x,three; b = Clip a,zero,six; c = Mul x,b; y = Div c,six"),
        ("hardswish", "a = Add x,three; b = Clip a,zero,six; c = Div b,six; y = Mul x,c"),
        ("hardsigmoid", "a = Add x,three; b = Clip a,zero,six; y = Div b,six"),
        ("div erf add mul mul", "a = Div x,near; b = Erf a; c = Add b,one; d = Mul x,c; y = Mul d,half"),
        ("neg sigmoid mul", "n = Neg x; a = Sigmoid n; y = Mul x,a"),
    ],
)
def test_activations_join_the_layer_before(tmp_path, expected, text):
    nodes = _written(f"p = MatMul input,w; x = Add bias,p; {text}")
    (step,) = _steps(nodes, {"input": random(2, 5, 8)}, tmp_path, w=random(8, 6), bias=random(6))
    assert (step.anchor, step.arity) == (Linear(), 3)
    assert [term.name for term in step.epilogue.formula.terms] == expected.split()


CENTRED = "m = ReduceMean x; d = Sub x,m"


@pytest.mark.parametrize(
    "text",
    [
        "s = Pow d,two; v = ReduceMean s; t = Add v,eps; r = Sqrt t; n = Div d,r; a = Mul n,w; y = Add a,b",
        "s = Mul d,d; v = ReduceMean s; t = Add eps,v; r = Sqrt t; i = Reciprocal r; e = Sub x,m; y = Mul i,e",
        "s = Mul d,d; v = ReduceMean s; t = Add v,eps; r = Sqrt t; i = Reciprocal r; f = Mul i,w; a = Mul x,f; "
        "c = Mul m,f; e = Sub b,c; y = Add a,e",
    ],
    ids=["torch", "reciprocal", "keras"],
)
def test_layer_norm(tmp_path, text):
    nodes = _written(f"{CENTRED}; {text}")
    (step,) = _steps(nodes, {"x": random(2, 5, 8)}, tmp_path, w=random(8), b=random(8, seed=1))
    assert isinstance(step.anchor, Normalize)


def test_a_deviation_over_another_dimension_is_no_layer_norm(tmp_path):
    nodes = _written(f"{CENTRED}; s = Mul d,d; v = ReduceMean s; t = Add v,eps; r = Sqrt t; y = Div d,r")
    nodes[3] = node("ReduceMean", "s", "v", axes=[1])
    assert not any(isinstance(step.anchor, Normalize) for step in _steps(nodes, {"x": random(2, 8, 8)}, tmp_path))


@pytest.mark.parametrize(
    "softmax",
    [
        "p = Softmax masked",
        "u = Softmax masked; bad = IsNaN u; p = Where bad,zero,u",
        "m = ReduceMax masked; d = Sub masked,m; e = Exp d; t = ReduceSum e; p = Div e,t",
    ],
    ids=["plain", "guarded", "written out"],
)
def test_attention_is_one_step_that_reads_its_heads_in_place(tmp_path, softmax):
    inputs = {name: random(2, 7, 3, 8, seed=seed) for seed, name in enumerate("qkv")}
    inputs["mask"] = np.where(random(2, 1, 7, 7) > 1, -np.inf, 0).astype(np.float32)
    inputs["mask"][0, 0, 2] = -np.inf if "IsNaN" in softmax else 0
    nodes = [
        *(node("Transpose", name, f"{name}h", perm=[0, 2, 1, 3]) for name in "qkv"),
        node("Reshape", "kh,flat", "kf"),
        node("Transpose", "kf", "kt", perm=[0, 2, 1]),
        *_written("kr = Reshape kt,heads; qs = Mul qh,half; ks = Mul half,kr; s = MatMul qs,ks; masked = Add s,mask"),
        *_written(f"{softmax}; y = MatMul p,vh"),
    ]
    for each in nodes:
        if each.op_type == "Softmax":
            each.attribute.extend(node("Softmax", "", axis=3).attribute)
    if "IsNaN" in softmax:  # the guard also hides a NaN among the queries, but none among the values
        inputs["q"][0, 3, 1, 0] = inputs["q"][1, 3, 1, 0] = inputs["v"][1, 2, 1, 5] = np.nan
    found = _steps(nodes, inputs, tmp_path, flat=[-1, 7, 8], heads=[2, 3, 8, 7])
    assert sum(isinstance(step.anchor, Attention) for step in found) == 1
    assert len(found) == (3 if "IsNaN" in softmax else 1)


def test_a_channels_last_graph_runs_as_its_convolutions_alone(tmp_path):
    def conv(source, weight, name):
        return [
            node("Transpose", source, f"{name}_in", perm=[0, 3, 1, 2]),
            node("Conv", f"{name}_in,{weight}", f"{name}_out"),
            node("Transpose", f"{name}_out", f"{name}_last", perm=[0, 2, 3, 1]),
            *_written(f"{name}_sum = Add {name}_last,bias; {name} = Relu {name}_sum"),
        ]

    nodes = [
        node("Pad", "x,border", "x_padded"),
        *conv("x_padded", "first", "a"),
        node("Pad", "a,border", "a_padded"),
        *conv("a_padded", "second", "b"),
        node("Add", "a,b", "sum"),
        node("Concat", "a,sum", "both", axis=3),
        *conv("both", "third", "y"),
    ]
    weights = {"first": random(8, 3, 2, 2), "second": random(8, 8, 2, 2), "third": random(8, 16, 1, 1)}
    found = _steps(
        nodes, {"x": random(2, 6, 5, 3)}, tmp_path, border=[0, 0, 0, 0, 0, 1, 1, 0], bias=random(8), **weights
    )
    assert [type(step.anchor) for step in found] == [Conv] * 3


def test_group_norm_leaves_channels_last_data_where_it_is(tmp_path):
    nodes = _written("c = Conv x,w; g = Reshape c,groups; n = InstanceNormalization g,scale,shift; s = Shape c")
    nodes += _written("back = Reshape n,s; y = Conv back,w")
    constants = {"w": random(8, 8, 1, 1), "groups": [0, 2, -1], "scale": random(2), "shift": random(2, seed=1)}
    found = _steps(nodes, {"x": random(2, 8, 5, 6)}, tmp_path, **constants)
    assert found[0].outputs[0].layout.strides[1] == 1
    assert not any(step.op == Pointwise.copy(DType.float32) and step.outputs[0].layout.numel == 480 for step in found)


def test_a_roll_along_two_dimensions_is_one_lookup(tmp_path):
    nodes = _written("a = Slice x,cut,end,rows; b = Slice x,start,cut,rows")
    nodes += [
        node("Concat", "a,b", "c", axis=1),
        *_written("d = Slice c,cut,end,columns; e = Slice c,start,cut,columns"),
    ]
    nodes += [node("Concat", "d,e", axis=2)]
    bounds = {"start": [0], "cut": [-2], "end": [99], "rows": [1], "columns": [2]}
    (step,) = _steps(nodes, {"x": random(2, 5, 7, 3)}, tmp_path, **bounds)
    assert step.anchor.kind == "gather"
