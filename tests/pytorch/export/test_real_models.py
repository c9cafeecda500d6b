"""Whole nets from a file. They are seeded and random, so nothing is downloaded."""

import os

import numpy as np
import pytest
import torch

import stridewise as sw
from stridewise.bench.models.encoders import Encoder
from stridewise.bench.models.loading import ModelSpec, load_model
from tests.engines.harness import needs_kernels
from tests.saved.harness import HERE, assert_close, build_c, eager, noise, run_c, run_c_on_shapes, saved, seeded, tools

pytestmark = [needs_kernels, pytest.mark.slow]
# Sized as they were trained, unless a size is given.
NETS = {
    **dict.fromkeys(
        [
            *("resnet18", "resnet50", "convnext_tiny", "mobilenetv2_100", "efficientnet_b0", "resnext26ts"),
            *("resnest14d", "seresnet18", "densenet121", "regnety_002", "mobilenetv3_small_100", "ghostnet_050"),
            *("mobilenetv4_conv_small", "tf_efficientnet_lite0", "mixnet_s", "repvgg_a0", "dla34", "nf_regnet_b0"),
            *("ese_vovnet19b_dw", "convnextv2_atto", "poolformer_s12", "pvt_v2_b0", "edgenext_xx_small"),
            *("mobilevit_xxs", "xcit_nano_12_p16_224"),
        ],
        (3, 96, 96),
    ),
    **dict.fromkeys(
        ["vit_tiny_patch16_224", "swin_tiny_patch4_window7_224", "levit_128s", "mixer_s32_224", "pit_ti_224"]
    ),
}


@pytest.mark.parametrize("name", NETS)
def test_a_timm_net(tmp_path, name):
    pytest.importorskip("timm")
    net, (x,) = load_model(ModelSpec(name, shape=NETS[name]))
    assert_close(saved(tmp_path, net, (x,))(x), eager(net, x.numpy()))
    os.remove(tmp_path / "net.stridewise")


def test_distilbert_serves_a_batch_of_7_from_1_and_4(tmp_path):
    transformers = pytest.importorskip("transformers")
    net = seeded(lambda: transformers.DistilBertModel(transformers.DistilBertConfig()))
    ids = np.random.default_rng(0).integers(30_000, size=(7, 32))
    mask = (np.arange(32) < np.arange(32, 11, -3)[:, None]).astype(np.int64)
    model = saved(tmp_path, net, {"input_ids": ids, "attention_mask": np.ones_like(mask)}, batch_sizes=(1, 4))
    assert model.outputs[0].name == "last_hidden_state"
    assert_close(model(ids, attention_mask=mask), eager(Encoder(net, ("input_ids", "attention_mask")), ids, mask))


def test_resnet18_serves_a_batch_of_7_from_1_and_4(tmp_path):
    pytest.importorskip("timm")
    net, x = load_model(ModelSpec("resnet18", shape=(3, 96, 96)))[0], noise(7, 3, 96, 96)
    assert_close(saved(tmp_path, net, (x,), batch_sizes=(1, 4))(x), eager(net, x))


# Eager runs int8 in floats, and one result that it rounds the other way moves steps in all later layers.
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("int8", 1e-2)])
def test_resnet18_from_c_on_both_architectures(tmp_path, dtype, tolerance):
    pytest.importorskip("timm")
    pytest.importorskip("torchao")
    architectures = [name for name in ("x86_64", "aarch64") if tools(name)]
    (net, (x,)), path = load_model(ModelSpec("resnet18", dtype=dtype)), tmp_path / "net.stridewise"
    sw.export(net, (x,), path, targets=architectures, c_name="net")
    expected = eager(net, x.numpy())
    for architecture, cpu in (("x86_64", "max"), ("aarch64", "max"), ("aarch64", "cortex-a53")):
        got = run_c(build_c(tmp_path, architecture, cpu), path, [x.numpy()], expected)
        print(architecture, cpu, np.linalg.norm(got[0] - expected[0]) / np.linalg.norm(expected[0]))
        assert_close(got, expected, tolerance)


@pytest.mark.filterwarnings("ignore")  # the tracer has many
def test_a_detector_from_pixels_to_boxes_in_c(tmp_path):
    pytest.importorskip("onnx")
    detection = pytest.importorskip("torchvision.models.detection")

    class Detector(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.net = detection.ssdlite320_mobilenet_v3_large(weights=None, weights_backbone=None, num_classes=5)

        def forward(self, image):
            (found,) = self.net([image])
            return found["scores"], found["boxes"], found["labels"]

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = Detector()
        for layer in model.modules():
            layer.momentum = 1.0
        model.net.backbone(torch.randn(4, 3, 320, 320))  # statistics that fit, so that the scores differ
        settings = {"input_names": ["image"], "dynamic_axes": {"image": {1: "height", 2: "width"}}, "opset_version": 17}
        torch.onnx.export(model.eval(), (torch.rand(3, 320, 320),), tmp_path / "net.onnx", dynamo=False, **settings)
    sw.export(tmp_path / "net.onnx", None, tmp_path / "net.stridewise", targets=HERE, c_name="net")
    command = build_c(tmp_path)
    for shape in (3, 320, 320), (3, 241, 377):
        image = np.random.default_rng(0).random(shape, np.float32)
        got = run_c_on_shapes(command, tmp_path / "net.stridewise", [image], [np.float32, np.float32, np.int64])
        scores, boxes, labels = eager(model, image)
        assert_close(got[:1], [scores])
        # Detections whose scores are equal but for rounding may swap places.
        distances = abs(got[1][:, None] - boxes[:20]).max(2) + (got[2][:, None] != labels[:20])
        assert distances.min(0).max() < 0.05
