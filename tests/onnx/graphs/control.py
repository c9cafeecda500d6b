"""Recipes for branches and loops."""

import numpy as np
from onnx import TensorProto, helper

from tests.onnx.graphs.draft import FLOAT32, INT64, Unfit
from tests.onnx.graphs.table import recipe


def _body(d, inputs, outputs, *lines):
    """A line is an operator, its inputs, its output and perhaps attributes. Plain words are names of the body's own."""

    def name(x):
        return f"{x}_{len(d.nodes)}" if isinstance(x, str) else x.name

    def port(word):
        kind = {"i": TensorProto.INT64, "go": TensorProto.BOOL, "again": TensorProto.BOOL}.get(word)
        return helper.make_tensor_value_info(name(word), kind or TensorProto.FLOAT, () if kind else None)

    nodes = [helper.make_node(op, list(map(name, given)), [name(y)], **dict(*rest)) for op, given, y, *rest in lines]
    return helper.make_graph(nodes, "body", list(map(port, inputs)), list(map(port, outputs)))


@recipe("If")
def _if(d):
    if d.opset < 11:  # before which the branches have one shape
        raise Unfit
    x = d.tensor(range(1, 5), dtype=FLOAT32)
    on_sizes = d.chance()
    number = d.node(x, op="Size") if on_sizes else d.new((), INT64, 0, 40, stored=0)
    condition = d.node(number, d.constant(np.int64(d.choice([1, 20, 100]) if on_sizes else 20)), op="Greater")
    other = d.choice([("Abs", [x], "b"), ("Concat", [x, x], "b", {"axis": d.axis(x.ndim)})])
    branches = {"then_branch": _body(d, [], ["a"], ("Neg", [x], "a")), "else_branch": _body(d, [], ["b"], other)}
    d.node(condition, **branches, captured=[x], exact=True)


@recipe("Loop")
def _loop(d):
    if d.opset < 11:
        raise Unfit
    x, stop = d.tensor(range(1, 4), dtype=FLOAT32), d.new((), INT64, 0, 3)
    step = d.choice([("Add", ["state", x], "next"), ("Concat", ["state", x], "next", {"axis": d.axis(x.ndim)})])
    lines = [("Less", ["i", stop], "again") if d.chance() else ("Identity", ["go"], "again"), step]
    lines += [("Cast", ["i"], "count", {"to": TensorProto.FLOAT}), ("Sub", [x, "count"], "row")]
    body = _body(d, ["i", "go", "state"], ["again", "next", "row"], *lines)
    limit, go = d.new((), INT64, 1, 4), d.constant(np.True_)
    d.node(limit, go, x, body=body, outputs=(True, True), captured=[x, stop], exact=True)


@recipe("Scan")
def _scan(d):
    x = d.tensor(range(1, 4), dtype=FLOAT32)
    axis = d.axis(x.ndim)
    if d.opset < 9 or not all(array.size for array in x.arrays):  # on which ONNX Runtime ends the process
        raise Unfit
    first = d.new([size for dim, size in enumerate(x.shape) if dim != axis % x.ndim], FLOAT32)
    body = _body(d, ["state", "x"], ["next", "row"], ("Max", ["state", "x"], "next"), ("Sub", ["next", "x"], "row"))
    settings = {"scan_input_axes": [axis], "scan_output_axes": [d.axis(x.ndim)]}
    settings |= {f"scan_{side}_directions": [d.randint(0, 1)] for side in ("input", "output")}
    d.node(first, x, body=body, num_scan_inputs=1, outputs=(True, True), exact=True, **settings)
