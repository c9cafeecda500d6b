"""`dynamic_shapes`, and exported programs whose sizes stay open."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import stridewise as sw
from tests.engines.harness import needs_kernels
from tests.saved.harness import assert_close, eager, noise, saved, seeded

pytestmark = needs_kernels
BATCH, LENGTH, HEIGHT, WIDTH = map(Dim, ("batch", "length", "height", "width"))
IMAGES = ({0: BATCH, 2: HEIGHT, 3: WIDTH},)


def check(net, model, *calls, tolerance=1e-4):
    """Each call has a shape or an array for each input."""
    for call in calls:
        inputs = [noise(*x, seed=n) if isinstance(x, tuple) else x for n, x in enumerate(call)]
        assert_close(net(*inputs), eager(model, *inputs), tolerance)


def refuses(net, message, *shapes):
    with pytest.raises(sw.errors.ShapeError, match=message):
        net(*(noise(*shape) for shape in shapes))


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.up = nn.Conv2d(3, 8, 3, padding=1), nn.Conv2d(16, 2, 1)

    def forward(self, x):
        skip = self.down(x).relu()
        wide = F.interpolate(F.max_pool2d(skip, 2), scale_factor=2, mode="bilinear")
        return self.up(torch.cat([skip, wide], 1))


def test_batch_height_and_width(tmp_path):
    model = seeded(UNet)
    net = saved(tmp_path, model, (noise(1, 3, 16, 16),), dynamic_shapes=IMAGES)
    assert net.inputs[0].shape == ("batch", 3, "height", "width")
    check(net, model, *([shape] for shape in [(1, 3, 16, 16), (3, 3, 2, 40), (0, 3, 4, 4), (2, 3, 30, 2)]))
    refuses(net, "height", (1, 3, 7, 8))
    refuses(net, "width", (1, 3, 8, 0))


def test_attention_with_a_mask_and_a_table_of_positions(tmp_path):
    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.places = nn.Parameter(torch.randn(40, 16))
            self.layer = nn.TransformerEncoderLayer(16, 2, 16, batch_first=True)

        def forward(self, x, padding):
            return self.layer(x + self.places[: x.shape[1]], src_key_padding_mask=padding)

    def call(batch, length):
        return noise(batch, length, 16), np.arange(length) > length // 2 + np.arange(batch)[:, None]

    model, sizes = seeded(Encoder), {0: BATCH, 1: Dim("length", min=1)}
    net = saved(tmp_path, model, call(2, 9), dynamic_shapes={"x": sizes, "padding": sizes})
    check(net, model, call(2, 9), call(1, 1), call(3, 40), call(1, 17))
    with pytest.raises(sw.errors.ShapeError, match="40"):
        net(*call(1, 41))


def test_python_that_asks_about_a_size_is_followed_on_each_side(tmp_path):
    def model(x):
        y = x * 2 if len(x.squeeze(0).shape) == 1 else x / x.shape[0]
        return y.exp() if x.shape[1] > 20 else y + 1 if x.shape[1] == 1 else -y

    net = saved(tmp_path, model, (noise(4, 8),), dynamic_shapes=[{0: Dim("batch", min=1), 1: LENGTH}])
    check(net, model, *([(batch, length)] for batch in (1, 2, 5) for length in (0, 1, 2, 20, 21)))


def test_ranges_and_shared_and_derived_dims(tmp_path):
    def model(x, y, z):
        return x + y[1:], z.sum() * x

    n, k = Dim("n", min=1, max=9), Dim("k", max=5)
    net = saved(tmp_path, model, (noise(1), noise(2), noise(3)), dynamic_shapes=([n], [n + 1], [3 * k]))
    assert [port.shape for port in net.inputs] == [("n",), ("n + 1",), ("3*k",)]
    check(net, model, [(1,), (2,), (3,)], [(9,), (10,), (15,)], [(4,), (5,), (0,)])
    refuses(net, "n <= 9", (10,), (11,), (3,))
    refuses(net, "stated", (3,), (2,), (3,))
    refuses(net, "stated", (3,), (4,), (4,))


def test_auto_opens_what_the_model_allows(tmp_path):
    linear, x, y, shapes = (
        seeded(lambda: nn.Linear(4, 3)),
        torch.randn(1, 4),
        torch.randn(1, 3),
        torch.export.ShapesCollection(),
    )

    def model(x, y):
        return linear(x) * y

    shapes[x] = shapes[y] = [Dim.AUTO, Dim.AUTO]
    net = saved(tmp_path, model, (x, y), dynamic_shapes=shapes)
    assert [port.shape for port in net.inputs] == [("x:0", 4), ("x:0", 3)]
    check(net, model, [(1, 4), (1, 3)], [(7, 4), (7, 3)])


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([{1: Dim.DYNAMIC}], "dimension 1 of 'input' cannot stay open"),
        ({"image": {0: BATCH}}, "does not fit"),
        ([{0: 3}], "does not fit"),
        ([{0: "batch"}], "does not fit"),
        ([{0: Dim("batch", min=3)}], "outside the range"),
        ("batch", "does not fit"),
    ],
)
def test_mistakes(tmp_path, shapes, message):
    with pytest.raises(sw.Error, match=message):
        saved(tmp_path, nn.Linear(4, 3), (noise(2, 4),), dynamic_shapes=shapes)


def test_a_program_keeps_its_ranges_and_its_guards(tmp_path):
    class Model(nn.Module):
        def forward(self, x):
            return x.cumsum(1) if x.shape[1] % 2 else x - 1

    sizes = {0: Dim.AUTO, 1: Dim.DYNAMIC(min=3, max=31)}
    program = torch.export.export(Model(), (torch.randn(2, 5),), dynamic_shapes=[sizes])
    program.example_inputs = None
    torch.export.save(program, tmp_path / "net.pt2")
    for source in (program, tmp_path / "net.pt2"):
        net = saved(tmp_path, source, None)
        check(net, Model(), [(1, 3)], [(6, 31)])
        refuses(net, "<= 31", (2, 33))
        refuses(net, "cannot take", (2, 6))
    with pytest.raises(sw.errors.ShapeError, match="does not take these inputs"):
        saved(tmp_path, program, (noise(2, 6),))
    net = saved(tmp_path, program, (noise(2, 7),), dynamic_shapes={"x": {0: Dim("batch", max=4)}})
    assert net.inputs[0].shape == ("batch", 7)
    refuses(saved(tmp_path, program, None, dynamic_shapes={"x:0": (2, 4)}), "<= 4", (5, 5))


def test_views_and_empty_tensors_follow_the_sizes(tmp_path):
    def model(x):
        y = torch.empty(x.shape[0], 2 * x.shape[1])
        y[:, : x.shape[1]], y[:, x.shape[1] :] = x, torch.arange(x.shape[1]) * x.shape[0] ** -0.5
        return y, x.unfold(1, 3, 2).sum(2), x.diagonal()

    net = saved(tmp_path, model, (noise(4, 8),), dynamic_shapes=[{0: Dim("batch", min=1), 1: Dim("length", min=3)}])
    check(net, model, [(4, 8)], [(1, 3)], [(9, 6)])


@pytest.mark.parametrize("precision", ["bfloat16", "int8"])
def test_other_precisions(tmp_path, precision):
    model, x = (
        seeded(lambda: nn.Sequential(nn.Conv2d(8, 16, 3, 2, 1), nn.ReLU(), nn.Conv2d(16, 8, 1))),
        noise(2, 8, 9, 9),
    )
    if precision == "int8":
        pytest.importorskip("torchao")
        from stridewise.bench.models.int8 import quantize

        model = quantize(model, [(torch.tensor(x),)], any_size=True)
    sizes = {dim: Dim(name, min=1) for dim, name in [(0, "batch"), (2, "height"), (3, "width")]}
    with torch.autocast("cpu", enabled=precision == "bfloat16"):
        net = saved(tmp_path, model, (x,), dynamic_shapes=[sizes])
        check(net, model, [(1, 8, 9, 9)], [(3, 8, 20, 5)], tolerance=1e-2)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["resnet18", "mobilenet_v3_small"])
def test_torchvisions_classifiers(tmp_path, name):
    model = seeded(getattr(pytest.importorskip("torchvision.models"), name))
    net = saved(tmp_path, model, (noise(1, 3, 224, 224),), dynamic_shapes=IMAGES)
    check(net, model, *([shape] for shape in [(1, 3, 224, 224), (3, 3, 65, 130), (1, 3, 17, 32), (2, 3, 1, 1)]))


@pytest.mark.slow
def test_bert(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.BertConfig(
        vocab_size=9, hidden_size=32, num_hidden_layers=2, num_attention_heads=2, intermediate_size=32
    )

    def call(batch, length):
        places = np.arange(length) + np.arange(batch)[:, None]
        return places % 9, (places < length).astype(np.int64)

    model = seeded(lambda: transformers.BertModel(config))
    net = saved(tmp_path, model, call(1, 16), dynamic_shapes=[{0: BATCH, 1: LENGTH}] * 2)
    check(net, model, call(1, 16), call(3, 100), call(1, 1), call(2, 512))
