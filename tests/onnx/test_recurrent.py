"""LSTM, GRU and RNN against ONNX Runtime. The node tests have few of their settings, and only fixed sizes."""

import numpy as np
import pytest

import stridewise as sw
from stridewise.codegen import host_target
from stridewise.ir.folding import array_of
from stridewise.ir.types import DType
from stridewise.onnx import OnnxModel
from tests.onnx.support import assert_close, model_of, node, random, run, saved, session_of, steps

_GATES = {"LSTM": 4, "GRU": 3, "RNN": 1, "DynamicQuantizeLSTM": 4}
_INPUTS = 5


class Layer:
    """`given` names the optional inputs that it has."""

    def __init__(self, kind, hidden, given="b", **attributes):
        self.kind, self.hidden, self.given, self.attributes = kind, hidden, given.split(), attributes
        self.count = 1 + (attributes.get("direction") == "bidirectional")
        rows = _GATES[kind] * hidden
        shapes = {"w": (rows, _INPUTS), "r": (rows, hidden), "b": (2 * rows,), "p": (3 * hidden,)}
        self.weights = {
            name: random(self.count, *shape) / np.float32(hidden**0.5 if name == "r" else 2)
            for name, shape in shapes.items()
            if name in ("w", "r", *self.given)
        }

    def feed(self, length, batch):
        states = {name: random(self.count, batch, self.hidden, seed=seed) for seed, name in enumerate("hc")}
        lengths = np.random.default_rng(batch).integers(0, length + 1, batch, np.int32)
        lengths[:1] = length
        optional = {"lengths": lengths, **states}
        return {"x": random(length, batch, _INPUTS)} | {k: v for k, v in optional.items() if k in self.given}

    def model(self, feed, is_open=False):
        has_memory = "LSTM" in self.kind
        names = ["x", "w", "r", "b", "lengths", "h", *["c", "p"] * has_memory]
        names = [name if name in (*feed, *self.weights) else "" for name in names]
        settings = {"hidden_size": self.hidden, **self.attributes}
        if self.kind == "DynamicQuantizeLSTM":
            names, settings["domain"] = [*names, "ws", "wz", "rs", "rz"], "com.microsoft"
        layer = node(self.kind, ",".join(names), "y,last" + ",memory" * has_memory, **settings)
        model = model_of([layer], feed, **self.weights)
        for port in model.graph.input if is_open else ():
            named = {"x": "tn", "lengths": "n"}.get(port.name, " n")
            for dim, name in zip(port.type.tensor_type.shape.dim, named, strict=False):
                if name != " ":
                    dim.dim_param = name
        return model

    def opened(self, folder):
        model = self.model(self.feed(2, 2), is_open=True)
        sw.export(saved(model, folder), None, folder / "open.stridewise", targets=host_target().name, threads=2)
        return sw.load(folder / "open.stridewise", threads=2), session_of(model)


def _in_numpy(path, feed):
    traced = OnnxModel(path).trace([x.shape for x in feed.values()])
    live = [x for x in traced.graph.inputs if not x.constant]
    known = dict(traced.weights) | dict(zip(live, feed.values(), strict=True))
    for product in (each for each in traced.graph.nodes if each.op.kind == "linear"):
        x, w, *bias = (array_of(traced.graph, value, known) for value in product.inputs)
        known[product.outputs[0]] = x @ w.T + sum(bias)
    return [array_of(traced.graph, y, known) for y, _ in traced.graph.outputs]


_BOTH = {"direction": "bidirectional"}


@pytest.mark.parametrize(
    "layer",
    [
        Layer("LSTM", 19, "b lengths h c p", **_BOTH),
        Layer("GRU", 35, "b lengths h", **_BOTH),
        Layer("GRU", 16, "b", direction="reverse", linear_before_reset=1),
    ],
    ids=["lstm", "gru", "gru that resets its product"],
)
def test_one_file_takes_every_batch_and_length(layer, tmp_path):
    ours, peer = layer.opened(tmp_path)
    for length, batch in [(1, 1), (40, 1), (3, 101), *((4, batch) for batch in range(2, 15))]:
        feed = layer.feed(length, batch)
        assert_close(ours(**feed), peer.run(None, feed))
    for length, batch in ((0, 3), (3, 0), (0, 0)):
        y, *states = ours(**layer.feed(length, batch))
        assert y.shape == (length, layer.count, batch, layer.hidden)
        assert all(state.shape == y.shape[1:] and not state.any() for state in states)
    for wrong in (-1, 5) if "lengths" in layer.given else ():
        with pytest.raises(sw.Error, match="out of range"):
            ours(**layer.feed(4, 2) | {"lengths": np.int32([2, wrong])})


@pytest.mark.parametrize(
    "layer",
    [
        Layer("LSTM", 3, "b c p", clip=0.5, input_forget=1),
        Layer(
            "LSTM",
            8,
            "lengths h",
            activations=["HardSigmoid", "ScaledTanh", "Softsign", "Sigmoid", "Elu", "Affine"],
            activation_alpha=[0.3, 0.9, 0.7, 0.5],
            activation_beta=[0.4, 1.2, 0.1],
            **_BOTH,
        ),
        Layer("GRU", 1, "b h", clip=0.4, activations=["HardSigmoid", "LeakyRelu"]),
        Layer("GRU", 7, "lengths", linear_before_reset=1, activations=["Sigmoid", "Softplus"], clip=2.0),
        Layer("RNN", 70, "b lengths h", **_BOTH),
        Layer("RNN", 4, "b", activations=["ThresholdedRelu"], activation_alpha=[0.2], activation_beta=[0.0]),
    ],
    ids=lambda layer: "-".join([layer.kind, *layer.attributes]),
)
def test_settings_mean_the_same_in_the_kernel_and_in_numpy(layer, tmp_path):
    feed = layer.feed(6, 4)
    path = saved(layer.model(feed), tmp_path)
    expected = session_of(path).run(None, feed)
    assert_close(run(path, feed), expected)
    assert_close(_in_numpy(path, feed), expected)


@pytest.mark.parametrize("layer", [Layer("LSTM", 190, "b lengths h c"), Layer("GRU", 300, "b h", **_BOTH)])
def test_threads_that_share_a_wide_layer_give_the_same_bits_however_many_come(layer, tmp_path):
    model, path = layer.model(layer.feed(2, 2), is_open=True), tmp_path / "open.stridewise"
    sw.export(saved(model, tmp_path), None, path, targets=host_target().name, threads=6)
    alone, *teams = (sw.load(path, threads=threads) for threads in (1, 2, 6))
    for feed in (layer.feed(*shape) for shape in ((30, 1), (1, 1), (9, 5), (4, 13), (3, 40))):
        assert_close(expected := alone(**feed), session_of(model).run(None, feed))
        for team in teams * 3:
            assert_close(team(**feed), expected, tolerance=0)


def test_the_batch_may_come_first(tmp_path):
    layer = Layer("LSTM", 6, "b h c", **_BOTH)
    feed = layer.feed(5, 3)
    y, *states = session_of(layer.model(feed)).run(None, feed)
    layer.attributes["layout"], feed = 1, {name: x.swapaxes(0, 1).copy() for name, x in feed.items()}
    expected = [y.transpose(2, 0, 1, 3), *(state.swapaxes(0, 1) for state in states)]
    assert_close(run(saved(layer.model(feed), tmp_path), feed), expected)


def test_what_lies_beyond_a_length_is_not_felt(tmp_path):
    layer = Layer("GRU", 35, "b lengths h", **_BOTH)
    feed = layer.feed(6, 4) | {"lengths": np.int32([6, 2, 0, 5])}
    path = saved(layer.model(feed), tmp_path)
    expected = session_of(path).run(None, feed)
    feed["x"][np.arange(6)[:, None] >= feed["lengths"]] = np.nan
    assert_close(run(path, feed), expected)


@pytest.mark.parametrize(("dtype", "by_column", "hidden"), [(np.int8, True, 21), (np.uint8, False, 16)])
def test_a_quantised_lstm_rounds_as_onnx_runtime_does(dtype, by_column, hidden, tmp_path):
    """The weights have 7 bits, since ONNX Runtime's sums of pairs saturate on some processors."""
    layer = Layer("DynamicQuantizeLSTM", hidden, "b h c", **_BOTH)
    for name in "wr":
        w, zero = layer.weights[name].swapaxes(1, 2), 60 * (dtype is np.uint8)
        scale = np.abs(w).max(1 if by_column else (1, 2), keepdims=True) / np.float32(60)
        layer.weights |= {name: (np.rint(w / scale) + zero).astype(dtype), f"{name}s": scale.squeeze()}
        layer.weights[f"{name}z"] = np.full(scale.squeeze().shape, zero, dtype)
    ours, peer = layer.opened(tmp_path)
    for length, batch, tolerance in ((1, 1, 1e-5), (3, 1, 1e-5), (9, 7, 3e-2)):  # a batch shares one range there
        feed = layer.feed(length, batch)
        assert_close(ours(**feed), peer.run(None, feed), tolerance)
    feed = layer.feed(2, 3)
    assert_close(_in_numpy(tmp_path / "model.onnx", feed), ours(**feed))
    products = [problem for problem in steps(tmp_path / "model.onnx", feed) if problem.anchor.kind == "linear"]
    assert {product.inputs[0].dtype for product in products} == {DType.uint8}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"w": random(1, 24, 4)}, r"expects input weight \[1, 24, 5\], but got \[1, 24, 4\]"),
        ({"r": random(2, 24, 6)}, r"expects recurrent weight \[1, 24, 6\]"),
        ({"r": random(1, 20, 5)}, "hidden_size is 6"),
        ({"b": random(1, 49)}, r"expects bias \[1, 24\]"),
        ({"p": random(1, 6)}, r"expects peepholes \[1, 18\]"),
        ({"h": random(1, 3, 6)}, r"expects initial state \[1, 2, 6\]"),
        ({"lengths": np.int32([1])}, r"expects lengths \[2\]"),
    ],
)
def test_operands_that_do_not_fit_are_refused(change, message, tmp_path):
    layer = Layer("LSTM", 6)
    layer.weights |= change
    with pytest.raises(sw.Error, match=message):
        run(saved(layer.model(feed := layer.feed(3, 2)), tmp_path), feed)
