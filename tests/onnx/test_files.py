"""Files as they come: their many forms, their shapes, and what is wrong with them."""

import contextlib
import subprocess
import sys
import traceback
import tracemalloc
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import AttributeProto, TensorProto, helper

import stridewise as sw
from stridewise.codegen import host_target
from stridewise.errors import DTypeError, FormatError, ShapeError, UnsupportedError
from stridewise.onnx import OnnxModel
from stridewise.onnx.file import File
from stridewise.onnx.table import manual
from stridewise.onnx.tensors import Stored
from tests.onnx.support import (
    agrees,
    assert_close,
    model_of,
    node,
    on_onnxruntime,
    random,
    run,
    saved,
    steps,
)

INPUTS = {"x": random(2, 4, 6, 6)}


def _net(dtype=np.float32):
    """It flattens as a tracer writes `x.view(x.size(0), -1)`."""
    nodes = [
        node("Conv", "x,w,b", "a", pads=[1, 1, 1, 1], name="conv"),
        node("Relu", "a", "c"),
        node("MaxPool", "c", "d", kernel_shape=[2, 2], strides=[2, 2]),
        node("Shape", "d", "shape"),
        node("Gather", "shape,first", "batch"),
        node("Concat", "batch,rest", "flat", axis=0),
        node("Reshape", "d,flat", "e"),
        node("Softmax", "e", axis=1),
    ]
    weights = {"w": random(8, 4, 3, 3, dtype=dtype) / 4, "b": random(8, dtype=dtype)}
    return model_of(nodes, {"x": INPUTS["x"].astype(dtype)}, first=[0], rest=[-1], **weights)


def _trace(path):
    return OnnxModel(path).trace([x.shape for x in INPUTS.values()])


def _refusal(nodes, folder, opset=17, **constants):
    with pytest.raises(UnsupportedError) as caught:
        _trace(saved(model_of(nodes, INPUTS, opset, **constants), folder))
    return str(caught.value)


def test_export_serves_any_batch_of_a_named_dimension(tmp_path):
    model, result = _net(), tmp_path / "net.stridewise"
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "samples"
    path = saved(model, tmp_path)
    sw.export(path, None, result, batch_sizes=(1, 2), targets=host_target().name)
    x = random(5, 4, 6, 6)
    assert_close([sw.load(result)(x=x)], on_onnxruntime(path, {"x": x}))
    with pytest.raises(ShapeError, match=r"'x' has the shape \['samples', 4, 6, 6\], so it cannot be \[2, 4, 6, 7\]"):
        sw.export(path, (random(2, 4, 6, 7),), result)


def test_shape_arithmetic_leaves_no_step(tmp_path):
    assert not any("int64" in str(step) for step in steps(saved(_net(), tmp_path), INPUTS))


def test_the_reader_imports_no_torch(tmp_path):
    code = "import sys; sys.modules['torch'] = None; from stridewise.onnx import OnnxModel as M; "
    code += "print(M(sys.argv[1]).trace([(2, 4, 6, 6)]).graph.outputs[0][0])"
    assert (
        subprocess.check_output([sys.executable, "-c", code, saved(_net(), tmp_path)], text=True) == "float32[2, 72]\n"
    )


def test_initializers_listed_as_inputs_and_nodes_out_of_order(tmp_path):
    model = _net()
    model.graph.input.insert(0, helper.make_tensor_value_info("w", TensorProto.FLOAT, [8, 4, 3, 3]))
    model.graph.node.reverse()
    assert [port.name for port in OnnxModel(agrees(model, INPUTS, tmp_path)).inputs] == ["x"]


def test_float16_throughout_and_for_weights_alone(tmp_path):
    agrees(_net(np.float16), {"x": INPUTS["x"].astype(np.float16)}, tmp_path, tolerance=5e-3)
    nodes = [node("Cast", "half", "w", to=TensorProto.FLOAT), node("Conv", "x,w")]
    path = agrees(model_of(nodes, INPUTS, half=random(8, 4, 3, 3, dtype=np.float16)), INPUTS, tmp_path)
    assert len(steps(path, INPUTS)) == 1
    assert [array.dtype for array in _trace(path).weights.values()] == [np.float16]


def _function(name, nodes, **settings):
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("local", 1)]
    return helper.make_function("local", name, ["a"], ["b"], nodes, opsets, **settings)


def test_local_functions_with_attributes(tmp_path):
    leaky, inner = node("LeakyRelu", "a", "b"), node("Leaky", "a", "c", domain="local")
    leaky.attribute.append(AttributeProto(name="alpha", type=AttributeProto.FLOAT, ref_attr_name="slope"))
    inner.attribute.append(AttributeProto(name="slope", type=AttributeProto.FLOAT, ref_attr_name="first"))
    functions = [
        _function("Leaky", [leaky], attribute_protos=[helper.make_attribute("slope", 0.5)]),
        _function("Twice", [inner, node("Leaky", "c", "b", domain="local")], attributes=["first"]),
    ]
    model = model_of([node("Twice", "x", domain="local", first=0.25)], INPUTS, functions=functions)
    x = INPUTS["x"]
    assert_close(run(saved(model, tmp_path), INPUTS), [np.where(x > 0, x, x / 8)])


def test_functions_that_never_end_are_refused(tmp_path):
    def calls(name, callee):
        return _function(name, [node(callee, "a", "c", domain="local"), node(callee, "c", "b", domain="local")])

    doubling = [*(calls(f"F{i}", f"F{i + 1}") for i in range(40)), _function("F40", [node("Relu", "a", "b")])]
    for functions, cause in (([calls("F0", "F0")], "call themselves"), (doubling, "more than 200000 nodes")):
        with pytest.raises(UnsupportedError, match=cause):
            OnnxModel(saved(model_of([node("F0", "x", domain="local")], INPUTS, functions=functions), tmp_path))


def test_only_the_branch_that_shapes_choose_is_read(tmp_path):
    def branch(op):
        return helper.make_graph([node(op, "c", op)], op, [], [helper.make_empty_tensor_value_info(op)])

    nodes = [node("Relu", "x", "c"), node("Size", "x", "size"), node("Greater", "size,zero", "filled")]
    nodes.append(node("If", "filled", then_branch=branch("Neg"), else_branch=branch("Det")))
    model = model_of(nodes, INPUTS, outputs=["y"], zero=0)
    assert_close(run(saved(model, tmp_path), INPUTS), [-INPUTS["x"].clip(0)])


def test_one_error_lists_every_refusal_with_its_node(tmp_path):
    nodes = [
        node("Det", "x", "a", name="first"),
        node("Det", "a", "b", name="second"),
        node("LRN", "a", "c", size=99, name="wide"),
        node("Mystery", "b,c", "d", domain="vendor", name="\x1b[31m"),
        node("Resize", "d,,scales", "e", mode="area", name="resize"),
        node("Cast", "e", "f", to=TensorProto.INT64),
        node("Unsqueeze", "x,f", "g", name="by values"),
        node("Relu", "x", "i", tilt=1, name="odd"),
        node("Cast", "x", "j", to=TensorProto.STRING, name="text"),
    ]
    assert _refusal(nodes, tmp_path, scales=np.float32([1, 1, 2, 2])).splitlines()[1:] == [
        "  Det node 'first', 'second': the operator is not supported.",
        "  LRN node 'wide': size=99 is not from 1 to 31.",
        "  vendor.Mystery node '\\x1b[31m': the operator is not supported.",
        "  Resize node 'resize': mode='area' is not supported, only 'nearest', 'linear', 'cubic'.",
        "  Unsqueeze node 'by values': its axes ('f') depends on the values of the model's inputs.",
        "  Relu node 'odd': the attribute 'tilt' is not supported.",
        "  Cast node 'text': stridewise has no kernels for the type string.",
    ]


def test_a_refusal_lists_what_is_inside_branches_and_loops(tmp_path):
    def body(*nodes, inputs=()):
        ports = [[helper.make_empty_tensor_value_info(name) for name in side] for side in (inputs, nodes[-1].output)]
        return helper.make_graph(nodes, "body", *ports)

    loop = node("Loop", ",,x", "b", body=body(node("Mystery", "carried", "c"), inputs=["i", "more", "carried"]))
    branches = {"then_branch": body(node("LRN", "x", "a", size=99)), "else_branch": body(loop)}
    message = _refusal([node("Strange", "x", "choice"), node("If", "choice", **branches)], tmp_path)
    assert sorted(line.split()[0] for line in message.splitlines()[1:]) == ["LRN", "Mystery", "Strange"]


def test_no_text_of_a_file_reaches_the_terminal_raw(tmp_path):
    evil = "\x1b[31m\u202e"
    external = TensorProto(name=evil, dims=[2], data_type=TensorProto.FLOAT, data_location=TensorProto.EXTERNAL)
    external.external_data.add(key="location", value=evil)
    for faulty in (
        node(evil, "x", evil, domain=evil, name=evil),
        node("Relu", evil),
        node("Relu", "x,x", evil, name=evil),
        node("Relu", "x", **{evil: 1}),
        node("LeakyRelu", "x", alpha=evil, name=evil),
        node("Pad", "x,pads", mode=evil),
        node("Einsum", "x", equation=evil),
        node("Einsum", "x", equation=f"abcd->{evil}"),
        node("Constant", "", value=external),
    ):
        with pytest.raises(sw.Error) as caught:
            _trace(saved(model_of([faulty], INPUTS, pads=[0] * 8), tmp_path))
        assert not set("".join(traceback.format_exception(caught.value))) & {"\x1b", "\u202e"}


def test_a_node_that_no_output_needs_is_ignored(tmp_path):
    model = model_of([node("Det", "x", "a"), node("Relu", "x")], INPUTS, outputs=["y"])
    assert len(steps(saved(model, tmp_path), INPUTS)) == 1


@pytest.mark.parametrize(("opset", "cause"), [(6, "older than 7"), (999, "newer than")])
def test_opsets_out_of_range(tmp_path, opset, cause):
    assert cause in _refusal([node("Add", "x,x")], tmp_path, opset)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ([("ConstantOfShape", "huge", "y")], "limit of 2 GiB"),
        ([("Expand", "one,huge", "y")], "limit of 2 GiB"),
        ([("Range", "zero,many,one", "y")], "limit of 2 GiB"),
        ([("Range", "zero,some,one", "a"), ("ReduceSum", "a", "b"), ("Reshape", "x,b", "y")], "limit of 512 MiB"),
        ([("Resize", "x,,,wide", "y")], "limit of 512 MiB"),
        ([("Tile", "x,vast", "y")], "limit of 2**56 elements"),
        ([("Range", "zero,fewer,one", "a"), ("ReduceSum", "a", "b"), ("Reshape", "x,b", "y")], "limit of 512 MiB"),
        ([("Range", "zero,fewer,one", "a"), ("Neg", "a", "b"), ("NonZero", "b", "y")], "limit of 512 MiB"),
        ([("Range", "zero,fewer,one", "a"), ("Reshape", "x,a", "y")], "limit of 65536"),
        ([("Range", "zero,many,one", "a"), ("Gather", "x,a", "y")], "limit of 2 GiB"),
        ([("Expand", "true,billion", "a"), ("CastLike", "a,one", "y")], "limit of 2 GiB"),
        ([("Expand", "x,ones", "y")], "33 dimensions, above the limit of 32"),
        ([("ConstantOfShape", "ones", "y")], "33 dimensions, above the limit of 32"),
        ([("Neg", "deep", "y")], "33 dimensions, above the limit of 32"),
    ],
)
def test_huge_shapes_are_refused_before_they_are_allocated(tmp_path, text, cause):
    sizes = {"huge": [10**6] * 2, "wide": [2, 4, 6, 10**10], "vast": [10**6] * 4, "many": 10**12, "some": 10**8}
    sizes |= {"fewer": 6 * 10**7, "billion": [10**9], "ones": [1] * 33, "deep": np.ones((2, *[1] * 32), np.float32)}
    tracemalloc.start()
    try:
        assert cause in _refusal([node(*line) for line in text], tmp_path, zero=0, one=1, true=True, **sizes)
        assert tracemalloc.get_traced_memory()[1] < 20 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("op", ["Identity", "Relu"])
def test_an_input_with_too_many_dimensions(tmp_path, op):
    path = saved(model_of([node(op, "x")], {"x": np.ones([1] * 33, np.float32)}), tmp_path)
    with pytest.raises(UnsupportedError, match="input 'x': a tensor has 33 dimensions, above the limit of 32"):
        OnnxModel(path).trace([[1] * 33])


@pytest.mark.parametrize(
    ("nodes", "error", "cause"),
    [
        ([node("ConvTranspose", "x,w", strides=[10**6, 2])], UnsupportedError, "limit of 4096"),
        ([node("Conv", "x,w", name="stem")], ShapeError, r"Conv node 'stem' on .* expects 3 input channels"),
        ([node("Add", "x,n")], DTypeError, "one type, but are float32 and int64"),
        ([node("Conv", "x")], FormatError, "input size 1"),
        ([node("Relu", "nowhere")], FormatError, "nothing defines the tensor 'nowhere'"),
        ([node("Relu", "x"), node("Neg", "x")], FormatError, "'y' is defined twice"),
        ([node("Relu", "b", "a"), node("Neg", "a", "b"), node("Abs", "a")], FormatError, "cycle"),
    ],
)
def test_invalid_graphs(tmp_path, nodes, error, cause):
    with pytest.raises(error, match=cause):
        _trace(saved(model_of(nodes, INPUTS, w=random(2, 3, 1, 1), n=1), tmp_path))


POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (POINTER, "Git LFS pointer"),
        (b"", "cut short"),
        (b"<!DOCTYPE html>", "not an ONNX model"),
        (None, "No such file"),
    ],
)
def test_files_that_are_no_model(tmp_path, content, cause):
    if content is not None:
        (tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(sw.Error, match=cause):
        OnnxModel(tmp_path / "model.onnx")


def test_damage_gives_only_our_own_errors(tmp_path):
    whole, path, draw = _net().SerializeToString(), tmp_path / "model.onnx", np.random.default_rng(0)
    for length in range(0, len(whole), 37):
        path.write_bytes(whole[:length])
        with pytest.raises(FormatError, match="damaged"):
            OnnxModel(path)
    weights = whole.index(_net().graph.initializer[2].raw_data)
    places = [*range(weights), *range(weights + 8 * 4 * 9 * 4, len(whole))]
    for place in draw.choice(places, 600):
        path.write_bytes(whole[:place] + draw.bytes(1) + whole[place + 1 :])
        with contextlib.suppress(sw.Error):
            model = OnnxModel(path)
            model.trace([INPUTS["x"].shape] * len(model.inputs))


@pytest.fixture
def external(tmp_path):
    (folder := tmp_path / "model").mkdir()
    onnx.save(_net(), folder / "net.onnx", save_as_external_data=True, location="net.data", size_threshold=64)
    return folder / "net.onnx"


def test_external_data_also_as_a_model_hub_links_it(external, tmp_path):
    expected = on_onnxruntime(external, INPUTS)
    assert_close(run(external, INPUTS), expected)
    (tmp_path / "blobs").mkdir()
    for number, path in enumerate(sorted(external.parent.iterdir())):
        path.symlink_to(path.rename(tmp_path / "blobs" / str(number)))
    assert_close(run(external, INPUTS), expected)


def test_a_link_to_the_model_alone_finds_its_data(external, tmp_path):
    (link := tmp_path / "link.onnx").symlink_to(external)
    assert File(link).data_files == {external.with_suffix(".data").resolve()}
    assert_close(run(link, INPUTS), on_onnxruntime(external, INPUTS))


@pytest.mark.parametrize("length", [None, 0])
@pytest.mark.parametrize(("code", "content"), [(TensorProto.INT16, b"\1\0\2\0\3\0"), (TensorProto.INT4, b"\x21\x03")])
def test_external_data_without_a_length(tmp_path, code, content, length):
    (tmp_path / "data").write_bytes(b"head" + content + b"the next tensor")
    weight = TensorProto(name="w", dims=[3], data_type=code, data_location=TensorProto.EXTERNAL)
    for key, value in {"location": "data", "offset": 4, "length": length}.items():
        if value is not None:
            weight.external_data.add(key=key, value=str(value))
    assert Stored(weight, tmp_path / "model.onnx").array.tolist() == [1, 2, 3]


@pytest.mark.parametrize(("content", "cause"), [(None, "missing"), (b"\0" * 100, "cut short"), (POINTER, "Git LFS")])
def test_external_data_that_is_not_there(external, content, cause):
    external.with_suffix(".data").unlink()
    if content:
        external.with_suffix(".data").write_bytes(content)
    with pytest.raises(FormatError, match=cause) as caught:
        _trace(external)
    assert "net.data" in str(caught.value)


@pytest.mark.parametrize("location", ["../net.data", "{}/net.data", "link"])
def test_external_data_outside_the_folder(external, tmp_path, location):
    (external.parent / "link").symlink_to(external.with_suffix(".data").rename(tmp_path / "net.data"))
    model = onnx.load(external, load_external_data=False)
    for entry in (entry for tensor in model.graph.initializer for entry in tensor.external_data):
        entry.value = location.format(tmp_path) if entry.key == "location" else entry.value
    external.write_bytes(model.SerializeToString())
    with pytest.raises(FormatError, match="outside the model's folder"):
        _trace(external)


def test_the_manual_lists_the_table():
    """After a change, put the text of `manual()` at the end of the page."""
    assert (Path(__file__).parents[2] / "docs/reference/onnx-operators.md").read_text().endswith(manual())
