"""`sw.load` of an ONNX model, and its cache."""

import io
import os
import pickle
import shutil
import subprocess
import sys
import threading
import time

import numpy as np
import onnx
import pytest
from onnx import helper

import stridewise as sw
from stridewise import store
from stridewise.codegen import host_target
from stridewise.saved import compiled
from stridewise.saved.export import on_demand
from tests.onnx.support import assert_close, model_of, node, random, saved

pytestmark = pytest.mark.skipif(host_target() is None, reason="no kernels on this platform")
W, X = random(16, 8), random(3, 16)


def declaring(model, **shapes):
    for info in model.graph.input:
        info.CopyFrom(helper.make_tensor_value_info(info.name, info.type.tensor_type.elem_type, shapes[info.name]))
    return model


def product(w=W):
    return declaring(model_of([node("MatMul", "x,w")], {"x": X}, w=w), x=["batch", 16])


def shifted(w=W):
    """x @ w + b, where the two sizes of one name may differ."""
    nodes = [node("MatMul", "x,w", "p"), node("Add", "p,b")]
    return declaring(model_of(nodes, {"x": X, "b": X}, w=w), x=["n", 16], b=["n", 8])


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """The models' own, beside the kernels that all tests share."""
    monkeypatch.setattr(compiled.model_store, "subfolder", str(tmp_path / "models"))
    monkeypatch.setattr(store, "_warned", set())
    return tmp_path / "models"


@pytest.fixture
def compiles(monkeypatch):
    found, pieces = [], on_demand.Compiler._pieces
    monkeypatch.setattr(on_demand.Compiler, "_pieces", lambda self, x: found.append(len(x)) or pieces(self, x))
    return found


def test_a_path_bytes_and_a_proto_share_one_entry(tmp_path, compiles):
    helper.set_model_props(proto := product(), {"labels": "a\nb"})
    path = saved(proto, tmp_path)
    for source in (path, shutil.copy(path, tmp_path / "no_suffix"), path.read_bytes(), proto):
        model = sw.load(source)
        assert_close([model(X), model(x=X[:2])], [X @ W, X[:2] @ W])
        assert (model.metadata, model.inputs[0].shape) == ({"labels": "a\nb"}, ("batch", 16))
    assert compiles == list(range(1, len(compiles) + 1))


def test_threads_and_policy_have_entries_of_their_own(folder):
    for threads, policy in ((1, None), (2, None), (2, sw.Policy()), (2, sw.Policy(exclude_notes="winograd"))):
        sw.load(product(), threads, policy)
    assert len(list(folder.iterdir())) == 3


@pytest.mark.parametrize("is_outside", [False, True])
def test_a_changed_file_is_compiled_again_whatever_its_time(tmp_path, compiles, is_outside):
    for w in (W, -W, W):
        (tmp_path / "data").unlink(missing_ok=True)
        outside = {"save_as_external_data": is_outside, "location": "data", "size_threshold": 0}
        onnx.save(product(w), tmp_path / "m.onnx", **outside)
        for path in tmp_path.iterdir():
            os.utime(path, (0, 0))
        count = len(compiles)
        assert_close([sw.load(tmp_path / "m.onnx")(X)], [X @ w])
    assert len(compiles) == count


def test_bytes_cannot_lead_to_other_files(tmp_path, monkeypatch):
    onnx.save(product(), tmp_path / "m.onnx", save_as_external_data=True, location="data", size_threshold=0)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(sw.Error, match="only its path"):
        sw.load((tmp_path / "m.onnx").read_bytes())


def test_a_program_is_added_after_the_source_and_the_cache_have_gone(tmp_path, folder, compiles):
    model = sw.load(saved(shifted(), tmp_path))
    saved(shifted(-W), tmp_path)
    shutil.rmtree(folder)
    b = random(1, 8)
    assert_close([model(X, b)], [X @ W + b])
    assert_close([sw.load(shifted())(X, b)], [X @ W + b])
    assert compiles == [1, 2]
    (entry,) = folder.iterdir()
    assert entry.read_bytes().count(W.tobytes()) == 1


def test_a_shape_that_the_model_cannot_take_adds_nothing(compiles):
    model = sw.load(shifted())
    for x, b in [(X, random(2, 8)), (X, random(2, 8)), (X[:, :4], random(3, 8)), (X[0], random(3, 8))]:
        with pytest.raises(sw.Error) as caught:
            model(x, b)
        assert isinstance(caught.value, RuntimeError)
    assert compiles == [1]


def test_an_unstated_rank_may_change():
    model = sw.load(declaring(model_of([node("Neg", "x")], {"x": X}), x=None))
    assert model.inputs[0].shape is None
    for x in (X, X[0], X[0, 0], X[None], X[:2]):
        assert_close([model(x)], [np.asarray(-x)])


def summing():
    inputs = {"x": random(2, 3, 4), "axes": np.array([0])}
    return declaring(model_of([node("ReduceSum", "x,axes", keepdims=0)], inputs), x=[2, 3, 4], axes=["count"])


def test_settings_choose_a_program_of_which_there_are_only_so_many(compiles, monkeypatch):
    monkeypatch.setattr(on_demand, "MOST_CALLS", 3)
    model, x = sw.load(summing()), random(2, 3, 4)
    for axes in ([0], [1], [0], [0, 2], [1], [2], [0]):
        assert_close([model(x, np.array(axes))], [x.sum(tuple(axes))])
    assert compiles == [1, 2, 3, 3, 3]


def test_calls_go_on_while_programs_are_added():
    model, x, results = sw.load(summing()), random(2, 3, 4), {}

    def work(axis):
        results[axis] = [model(x, np.array([axis])) for _ in range(200)]

    threads = [threading.Thread(target=work, args=(axis,)) for axis in range(3)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    for axis in range(3):
        assert_close(results[axis][::20], [x.sum(axis)] * 10)


@pytest.mark.parametrize("shape", [None, ["n"], ["n", 16]])
def test_an_unknown_operator_is_refused_at_load(shape):
    with pytest.raises(NotImplementedError, match="Mystery"):
        sw.load(declaring(model_of([node("Mystery", "x", domain="own")], {"x": X}), x=shape))


@pytest.mark.parametrize("source", [b"", b"not a model", bytearray(b"\x08\x07\xff")])
def test_what_is_no_model_is_refused(source):
    with pytest.raises(sw.Error, match="not an ONNX model"):
        sw.load(source)


@pytest.mark.parametrize("how", ["cut", "header", "weights", "skeleton", "foreign"])
def test_a_damaged_entry_costs_one_warning(folder, how):
    sw.load(product(-W))
    (other,) = folder.iterdir()
    sw.load(product())
    (entry,) = set(folder.iterdir()) - {other}
    data = bytearray(entry.read_bytes())
    data[{"weights": data.index(W.tobytes()), "skeleton": -10}.get(how, 200)] ^= 1
    entry.write_bytes({"cut": data[:-100], "foreign": other.read_bytes()}.get(how, data))
    with pytest.warns(sw.StridewiseWarning, match="damaged") as caught:
        assert_close([sw.load(product())(X)], [X @ W])
    assert len(caught) == 1
    store._warned.clear()
    sw.load(product())


def test_a_cache_that_cannot_be_written_costs_one_warning(folder):
    folder.write_text("a file in the folder's place")
    with pytest.warns(sw.StridewiseWarning, match="cannot be written") as caught:
        assert_close([sw.load(shifted())(X, X[:1, :8])], [X @ W + X[:1, :8]])
    assert len(caught) == 1


def test_a_read_only_cache_hits_and_what_it_lacks_is_compiled_once(compiles, monkeypatch):
    x = random(2, 3, 4)
    sw.load(summing())(x, np.array([0]))
    monkeypatch.setattr(compiled.model_store, "place", lambda *_: None)
    model = sw.load(summing())
    for axis in (0, 1, 2, 1, 0, 2):
        assert_close([model(x, np.array([axis]))], [x.sum(axis)])
    assert compiles == [1, 2, 3]


def test_programs_that_another_load_has_added_are_used_and_kept(compiles):
    x, first, second = random(2, 3, 4), sw.load(summing()), sw.load(summing())
    for model, axis in ((first, 0), (second, 0), (second, 1), (first, 2), (first, 1), (second, 2)):
        assert_close([model(x, np.array([axis]))], [x.sum(axis)])
    assert compiles == [1, 2, 3]


def test_a_slow_compile_shows_on_a_terminal(monkeypatch):
    terminal, deadline = io.StringIO(), time.monotonic() + 60
    terminal.isatty = lambda: True
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setattr(on_demand, "_QUIET_SECONDS", 0)
    with on_demand._progress("[red]\x07.onnx"):
        while "Compiling" not in terminal.getvalue() and time.monotonic() < deadline:
            time.sleep(0.01)
    assert r"Compiling '[red]\x07.onnx'" in terminal.getvalue()


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_models_share_their_threads_and_callers_may_overlap():
    x, weights, before = random(256, 256), [random(256, 256, seed=n) for n in (1, 2, 3)], os.listdir("/proc/self/task")
    models = [sw.load(model_of([node("MatMul", "x,w")], {"x": x}, w=w), threads=3) for w in weights]
    expected, right = [model(x) for model in models], []
    assert len(set(os.listdir("/proc/self/task")) - set(before)) <= 2
    assert_close(expected, [x @ w for w in weights])

    def work(n):
        right.extend(np.array_equal(models[n % 3](x), expected[n % 3]) for _ in range(30))

    models[0] = sw.load(model_of([node("MatMul", "x,w")], {"x": x}, w=weights[0]), threads=8)  # the pool outlives it
    expected[0] = models[0](x)
    threads = [threading.Thread(target=work, args=(n,)) for n in range(4)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert right == [True] * 120


def test_the_entry_used_least_recently_goes(folder, monkeypatch):
    first = sw.load(product())
    (entry,) = folder.iterdir()
    os.utime(entry, (0, 0))
    monkeypatch.setattr(compiled.model_store, "max_bytes", entry.stat().st_size * 3 // 2)
    sw.load(product(-W))
    assert len(list(folder.iterdir())) == 1
    assert not entry.exists()
    assert_close([first(X)], [X @ W])


def test_a_pickle_holds_the_model(folder):
    data = pickle.dumps(sw.load(product()))
    shutil.rmtree(folder)
    assert_close([pickle.loads(data)(X)], [X @ W])


def test_processes_start_together_and_a_hit_imports_no_compiler(tmp_path, folder):
    script = """
import sys, numpy as np, stridewise as sw
from stridewise.saved import compiled
compiled.model_store.subfolder = sys.argv[2]
print(sw.load(sys.argv[1])(np.ones((3, 16), np.float32)).sum(), *{"onnx", "llvmlite", "torch"} & set(sys.modules))
"""
    command = [sys.executable, "-W", "error", "-c", script, saved(product(), tmp_path), folder]
    started = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(2)]
    answers = [process.communicate()[0].split() for process in started]
    answers.append(subprocess.check_output(command, text=True).split())
    assert [float(answer[0]) for answer in answers] == pytest.approx([3 * W.sum()] * 3, 1e-4)
    assert answers[-1][1:] == []
    assert len(list(folder.iterdir())) == 1
