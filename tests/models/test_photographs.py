"""Trained models on the photographs inside scikit-image (see `skimage.data` for their credits)."""

from importlib.resources import files

import pytest
import torch

import stridewise as sw
from stridewise.bench.models.images import read_image
from stridewise.bench.models.int8 import quantize
from stridewise.bench.models.loading import ModelSpec, load_model
from tests.engines.harness import needs_kernels
from tests.models.hub import cached

pytestmark = [pytest.mark.slow, needs_kernels]
PHOTOGRAPHS = ("astronaut.png", "camera.png", "chelsea.png", "coffee.png", "motorcycle_left.png", "rocket.jpg")
CALIBRATION = ("coins.png", "hubble_deep_field.jpg", "ihc.png", "retina.jpg", "motorcycle_right.png", "gravel.png")


@pytest.fixture(params=["resnet18.a1_in1k", "resnet50.a1_in1k"])
def model(request):
    cached(f"timm/{request.param}", "model.safetensors")
    torch.compiler.reset()
    with torch.no_grad():
        yield load_model(ModelSpec(request.param, pretrained=True))[0]


def images(model, names):
    config = model.pretrained_cfg
    return [read_image(files("skimage") / "data" / name, config["input_size"], config)[None] for name in names]


def test_the_top_five_are_eagers_in_order(model):
    fast = sw.compile(model, sw.Policy(fallback=False))
    for x in images(model, PHOTOGRAPHS):
        assert torch.equal(fast(x).topk(5).indices, model(x).topk(5).indices)


def test_int8_is_as_near_the_float_model_as_in_eager(model):
    pytest.importorskip("torchao")
    converted = quantize(model, [(x,) for x in images(model, CALIBRATION)])
    fast = sw.compile(converted, sw.Policy(fallback=False))
    inputs = [x.contiguous() for image in images(model, PHOTOGRAPHS) for x in (image, image.flip(-1))]
    exact, ours, eager = (torch.cat([run(x) for x in inputs]) for run in (model, fast, converted))
    assert ours.dist(exact) <= 1.1 * eager.dist(exact)
