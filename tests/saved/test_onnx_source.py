"""Exporting ONNX files, which needs no torch."""

import copy
import pickle
import shutil
import subprocess
import sys

import numpy as np
import onnx
import onnx.parser
import pytest

import stridewise as sw
from stridewise.codegen import host_target
from stridewise.saved.export import packing, sharing
from stridewise.saved.format import Status

HERE = host_target() and host_target().name
pytestmark = pytest.mark.skipif(HERE is None, reason="no kernels on this platform")


def written(folder, text, **constants):
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 19]> g {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in constants.items())
    onnx.save(model, folder / "model.onnx")
    return folder / "model.onnx"


def saved(source, example=None, **options):
    sw.export(source, example, source.with_name("net.stridewise"), targets=HERE, **options)
    return sw.load(source.with_name("net.stridewise"))


def test_torch_is_never_imported(tmp_path):
    path = written(tmp_path, "(float[2] x) => (float[2] y) { y = Add(x, w) }", w=np.float32([1, 2]))
    script = f"""if True:
        import sys, numpy as np, stridewise as sw
        sw.export({str(path)!r}, None, "net", targets={HERE!r}, c_name="net")
        assert sw.load("net")(np.float32([3, 5])).tolist() == [4, 7]
        assert "torch" not in sys.modules
        sys.modules["torch"] = None
        try:
            sw.export("net.pt2", None, "net")
        except sw.Error as error:
            print(error)
    """
    assert "stridewise[torch]" in subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)


def test_a_huge_example_is_refused_with_the_limit(tmp_path):
    path = written(tmp_path, "(float[n, m] x) => (float[n, m] y) { y = Relu(x) }")
    one = np.ones((1, 1), np.float32)
    for example, options in ((np.broadcast_to(one, (1 << 20, 1 << 20)), {}), (one, {"batch_sizes": [1 << 50]})):
        with pytest.raises(sw.Error, match="the limit is 16 GiB"):
            saved(path, example, **options)


def test_the_name_of_a_size_is_escaped(tmp_path):
    path = written(tmp_path, "(float[n] x) => (float[n] y) { y = Relu(x) }")
    model = onnx.load(path)
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "n\x1b[31m"
    onnx.save(model, path)
    for example in (None, (), np.zeros(2), np.zeros((2, 2), np.float32)):
        with pytest.raises(sw.Error, match=r"n\\x1b") as caught:
            saved(path, example)(np.zeros((2, 2), np.float32))
        assert str(caught.value).isprintable()


def test_a_plain_number_is_built_in(tmp_path):
    text = (
        "(float[2, 3] x, int64[1] axes, float k) => (float[2] y) { s = ReduceSum<keepdims=0>(x, axes) y = Mul(s, k) }"
    )
    path, x = written(tmp_path, text), np.arange(6, dtype=np.float32).reshape(2, 3)
    for example in ((x, [1], 2), {"k": np.float32(2), "axes": 1, "x": x}):
        np.testing.assert_array_equal(saved(path, example)(x), [6, 24])
    with pytest.raises(sw.Error, match="int64 cannot hold"):
        saved(path, (x, [0.5], 2))


def test_an_array_that_is_a_setting_is_built_in_and_checked(tmp_path):
    text = "(float[2] x, int64[1] axes, float k) => (float[a, b] y) { s = Unsqueeze(x, axes) y = Mul(s, k) }"
    x, axes = np.arange(2, dtype=np.float32), np.array([1])
    model = saved(written(tmp_path, text), (x, axes, np.ones((), np.float32)))
    np.testing.assert_array_equal(model(x + 1, axes, np.float32(3)), [[3], [6]])
    with pytest.raises(sw.Error, match=r"axes must be \[1\]"):
        model(x, np.array([0]), np.float32(3))


def test_an_array_of_sizes_is_read_in_each_call(tmp_path):
    text = "(float[4] x, int64[2] shape) => (float[a, b] y) { y = Reshape(x, shape) }"
    x = np.arange(4, dtype=np.float32)
    model = saved(written(tmp_path, text), (x, np.array([2, 2])))
    for shape, result in ([2, 2], (2, 2)), ([-1, 1], (4, 1)), ([0, -1], (4, 1)), ([1, 4], (1, 4)):
        np.testing.assert_array_equal(model(x, np.array(shape)), x.reshape(result), strict=True)
    for shape in [3, 1], [-1, -1], [-2, -2], [4, 0], [3, -1], [2**62, 4]:
        with pytest.raises(sw.Error, match=r"Reshape node|2\*\*62"):
            model(x, np.array(shape))


@pytest.mark.parametrize("sizes", [(1,), (2, 4)])
def test_a_range_over_the_whole_batch_mixes_samples(tmp_path, sizes):
    text = "(float[n, 4] x) => (uint8[n, 4] y) { y, scale, zero = DynamicQuantizeLinear(x) }"
    with pytest.raises(sw.Error, match="samples mix in DynamicQuantizeLinear"):
        saved(written(tmp_path, text), batch_sizes=sizes)


def test_a_file_for_one_sample_serves_many(tmp_path):
    path = written(tmp_path, "(float[1, 2] x) => (float[1, 2] y) { y = Relu(x) }")
    np.testing.assert_array_equal(saved(path, batch_sizes=[1])(np.float32([[1, -1], [-2, 2]])), [[1, 0], [0, 2]])


def test_the_sources_own_weights_are_never_replaced(tmp_path):
    path = written(tmp_path, "(float[4] x) => (float[4] y) { y = Add(x, w) }", w=np.ones(4, np.float32))
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="net.o", size_threshold=0)
    (tmp_path / "link").symlink_to("net.o")
    (tmp_path / "model").symlink_to("model.onnx")
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    for name in ("link", "model", "net.stridewise"):
        with pytest.raises(sw.Error, match="export did not write it"):
            sw.export(path, None, tmp_path / name, targets=HERE, c_name="net")
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


def scaled(folder, factor, **options):
    return saved(written(folder, "(float[2] x) => (float[2] y) { y = Mul(x, k) }", k=np.float32(factor)), **options)


def test_a_copy_stays_the_same_model_and_a_pickle_notices_another(tmp_path):
    first, x = scaled(tmp_path, 2), np.ones(2, np.float32)
    pickled = pickle.dumps(first)
    scaled(tmp_path, 5)
    assert [duplicate(first)(x)[0] for duplicate in (copy.copy, copy.deepcopy)] == [2, 2]
    with pytest.raises(sw.Error, match="has been replaced"):
        pickle.loads(pickled)
    scaled(tmp_path, 2)
    assert pickle.loads(pickled)(x)[0] == 2


@pytest.mark.skipif(not shutil.which("cc"), reason="no C compiler")
def test_a_c_object_takes_only_its_own_file_and_replaces_only_its_own_kind(tmp_path):
    main = '#include "net.h"\nint main(void) { net_model *m; return net_create("net.stridewise", 0, &m); }\n'
    (tmp_path / "main.c").write_text(main)
    scaled(tmp_path, 3, c_name="net"), scaled(tmp_path, 2, c_name="net")
    subprocess.run(["cc", "main.c", "net.o", "-lm", "-pthread"], cwd=tmp_path, check=True)
    assert subprocess.run("./a.out", cwd=tmp_path).returncode == Status.OK
    scaled(tmp_path, 5)
    assert subprocess.run("./a.out", cwd=tmp_path).returncode == Status.DAMAGED
    subprocess.run(["cc", "-c", "main.c", "-o", "net.o"], cwd=tmp_path, check=True)
    with pytest.raises(sw.Error, match=r"net\.o exists, and export did not write it"):
        scaled(tmp_path, 2, c_name="net")


def test_shapes_share_one_packing_of_a_layer(tmp_path, monkeypatch):
    text = "(float[1, 64, h, w] x) => (float[1, 64, h, w] y) { y = Conv<pads=[1, 1, 1, 1]>(x, k) }"
    random = np.random.default_rng(0)
    weight = random.standard_normal((64, 64, 3, 3), np.float32)
    path, images = written(tmp_path, text, k=weight), [random.standard_normal((1, 64, n, n), "f") for n in (2, 6, 48)]
    sizes, finish = [], packing.Constants.finish
    monkeypatch.setattr(packing.Constants, "finish", lambda *given: sizes.append(pack := finish(*given)) or pack)

    def packed(examples, budget):
        sizes.clear()
        monkeypatch.setattr(sharing, "SECOND_BYTES", budget)
        return saved(path, [(x,) for x in examples], threads=2), sizes[0].size

    alone = [packed([x], 0)[1] for x in images]
    model, together = packed(images, 0)
    assert len(set(alone)) > 1
    assert together <= max(alone) < sum(set(alone))
    assert together < packed(images, 1 << 20)[1] <= together + (1 << 20)
    for x in images:
        windows = np.lib.stride_tricks.sliding_window_view(np.pad(x[0], [(0, 0), (1, 1), (1, 1)]), (3, 3), (1, 2))
        np.testing.assert_allclose(model(x)[0], np.einsum("chwij,ocij->ohw", windows, weight), atol=2e-3)
