"""The manual's recipe for torchvision's detectors, run as it is written."""

import re
from pathlib import Path

import pytest
import torch
from torch import nn

from tests.engines.harness import needs_kernels

detection = pytest.importorskip("torchvision.models.detection")
pytestmark = needs_kernels
MANUAL = (Path(__file__).parents[2] / "docs/guide/models.md").read_text()
RECIPE = re.search(r"## torchvision's detectors.*?```python\n(.*?)```", MANUAL, re.DOTALL)[1]


def small(kind, sizes=(16, 32), ratios=(0.5, 1.0), **options):
    backbone = nn.Sequential(nn.Conv2d(3, 32, 4, 4), nn.ReLU(), nn.Conv2d(32, 32, 3, 2, 1))
    backbone.out_channels = 32
    anchors = detection.anchor_utils.AnchorGenerator((sizes,), (ratios,))
    name = "rpn_anchor_generator" if issubclass(kind, detection.FasterRCNN) else "anchor_generator"
    return kind(backbone, num_classes=3, min_size=64, max_size=64, **{name: anchors}, **options)


MODELS = {
    "rcnn": lambda: small(detection.FasterRCNN, rpn_post_nms_top_n_test=20),
    "retinanet": lambda: small(detection.RetinaNet, score_thresh=0.0),
    "fcos": lambda: small(detection.FCOS, (8,), (1.0,), score_thresh=0.0),
    "ssdlite": lambda: detection.ssdlite320_mobilenet_v3_large(weights_backbone=None, num_classes=3),
    "mask rcnn": lambda: detection.maskrcnn_resnet50_fpn(
        weights_backbone=None, num_classes=3, min_size=64, max_size=64, rpn_post_nms_top_n_test=4
    ),
}
QUICK = ("rcnn", "retinanet")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK)) for name in MODELS]
)
@torch.no_grad()
def test_the_recipe(name):
    torch.compiler.reset()
    torch.manual_seed(0)
    model, images = MODELS[name]().eval(), [torch.rand(3, 64, 64)]
    (expected,), keys = model(images), list(model.state_dict())
    exec(RECIPE, scope := {"torch": torch, "model": model, "images": images})
    (found,) = scope["detections"]
    torch.testing.assert_close(found["scores"][0], expected["scores"][0], rtol=1e-3, atol=1e-5)  # the others may tie
    assert list(model.state_dict()) == keys
    if hasattr(model, "rpn"):
        model.roi_heads.forward = lambda *_: ([], {})
    with torch.profiler.profile() as profile:
        model(images)
    names = {event.key for event in profile.key_averages()}
    assert "aten::convolution" not in names and any(name.startswith("stridewise::convolution") for name in names)
