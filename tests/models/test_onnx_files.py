"""Whole ONNX files against ONNX Runtime."""

import functools
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import numpy_helper

from stridewise.bench.models.loading import ModelSpec, load_model
from stridewise.bench.session import relative_error
from stridewise.explaining import exported_here
from tests.engines.harness import needs_kernels
from tests.models.hub import cached

pytestmark = [pytest.mark.slow, needs_kernels]
LIGHT = Path(onnx.__file__).parent / "backend/test/data/light"
TIMM = {  # with the size of the input
    **dict.fromkeys(("resnet10t", "seresnet18", "resnest14d", "res2net50_48w_2s", "regnety_002", "densenet121"), 64),
    **dict.fromkeys(("mobilenetv2_035", "mobilenetv3_small_050", "mobilenetv4_conv_small_035", "lcnet_035"), 64),
    **dict.fromkeys(("tf_efficientnet_lite0", "tinynet_e", "ghostnet_050", "mixnet_s", "repvgg_a0", "dla46_c"), 64),
    **dict.fromkeys(("ese_vovnet19b_slim_dw", "convnext_atto", "convnextv2_atto", "poolformer_s12"), 64),
    **dict.fromkeys(("edgenext_xx_small", "mobilevit_xxs", "efficientvit_b0", "pvt_v2_b0", "starnet_s050"), 64),
    **dict.fromkeys(("test_nfnet", "test_vit", "test_byobnet"), 160),
    **dict.fromkeys(("swin_tiny_patch4_window7_224", "levit_128s"), 224),
}
OTHERS = {
    "torchvision.models.segmentation:lraspp_mobilenet_v3_large": 128,
    "tests.models.test_onnx_files:Detector": 128,
}


class Detector(torch.nn.Module):
    """A feature pyramid and a head that decodes its boxes by assigning to slices, as YOLOv5 does."""

    def __init__(self):
        import timm
        import torchvision

        super().__init__()
        self.backbone = timm.create_model("lcnet_035", features_only=True, out_indices=(2, 3, 4))
        self.pyramid = torchvision.ops.FeaturePyramidNetwork(self.backbone.feature_info.channels(), 32)
        self.head = torch.nn.Conv2d(32, 3 * 7, 1)

    def forward(self, images):
        boxes = []
        for level, x in self.pyramid(dict(enumerate(self.backbone(images)))).items():
            n, _, h, w = x.shape
            y = self.head(x).view(n, 3, 7, h, w).permute(0, 1, 3, 4, 2).sigmoid()
            grid = torch.stack(torch.meshgrid(torch.arange(w), torch.arange(h), indexing="xy"), -1).float()
            y[..., :2] = (y[..., :2] * 2 - 0.5 + grid) * (8 << level)
            y[..., 2:4] = (y[..., 2:4] * 2) ** 2 * (16 << level)
            boxes.append(y.reshape(n, -1, 7))
        return torch.cat(boxes, 1)


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


@functools.lru_cache(maxsize=1)
def module(name, size, batch=2):
    return load_model(ModelSpec(name, batch, (3, size, size)))


def export(path, name, size, dynamo=False, batch=2):
    """The tracer is asked for an open batch and opset 14, so that it writes out shapes, GELU and layer norm."""
    traced = {} if dynamo else {"opset_version": 14, "dynamic_axes": {"x": {0: "batch"}}}
    torch.onnx.export(*module(name, size, batch), path, input_names=["x"], dynamo=dynamo, **traced)
    return {"x": noise(batch, 3, size, size)}


def assert_agrees(path, inputs, int8=False):
    """In int8, one step that is rounded the other way spreads through the layers after it."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    if int8:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    with exported_here(path, inputs) as model:
        got, wanted = model(**inputs), onnxruntime.InferenceSession(path, options).run(None, inputs)
    assert relative_error(got if isinstance(got, tuple) else [got], wanted) <= (5e-2 if int8 else 1e-4)


@pytest.mark.parametrize("dynamo", [False, True], ids=["tracer", "dynamo"])
@pytest.mark.parametrize(("name", "size"), (TIMM | OTHERS).items())
def test_both_of_torchs_exporters(tmp_path, name, size, dynamo):
    assert_agrees(tmp_path / "net.onnx", export(tmp_path / "net.onnx", name, size, dynamo))


@pytest.mark.parametrize("source", sorted(LIGHT.glob("*.onnx")), ids=lambda path: path.stem)
def test_onnxs_light_graphs(tmp_path, source):
    """These files fill each weight with one number. Here they get noise that keeps the signal's size."""
    model = onnx.load(source)
    graph = model.graph
    stored = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    positive = {name for n in graph.node if n.op_type == "BatchNormalization" for name in (n.input[1], n.input[4])}
    for seed, node in enumerate([node for node in graph.node if node.op_type == "ConstantOfShape"]):
        weight = noise(*stored[node.input[0]], seed=seed)
        weight *= (weight[0].size ** -0.5) if weight[0].size > 1 else 0.1
        graph.initializer.append(numpy_helper.from_array(weight + (node.output[0] in positive), node.output[0]))
        graph.node.remove(node)
    if graph.node[-1].op_type == "Softmax":  # which would hide a wrong logit among a thousand
        graph.output.append(onnx.helper.make_empty_tensor_value_info(graph.node[-1].input[0]))
    model.ir_version = max(model.ir_version, 4)
    onnx.save(model, tmp_path / "net.onnx")
    (port,) = [port for port in graph.input if port.name not in {tensor.name for tensor in graph.initializer}]
    assert_agrees(tmp_path / "net.onnx", {port.name: noise(*(d.dim_value for d in port.type.tensor_type.shape.dim))})


@pytest.mark.parametrize("file", ["model", "model_quantized"])
def test_minilm_on_a_padded_batch(file):
    mask = (np.arange(32) < np.array([[32], [19], [5]])).astype(np.int64)
    tokens = np.random.default_rng(0).integers(1000, 20000, mask.shape) * mask
    inputs = {"input_ids": tokens, "attention_mask": mask, "token_type_ids": 0 * mask}
    assert_agrees(cached("Xenova/all-MiniLM-L6-v2", f"onnx/{file}.onnx"), inputs, int8=file != "model")


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
def test_what_onnxruntime_quantised(tmp_path, form):
    """Seven bits for the weights, since ONNX Runtime's own sums may saturate with eight."""
    from onnxruntime import quantization as q

    source, prepared, path = (tmp_path / f"{name}.onnx" for name in ("float", "prepared", "int8"))
    inputs = export(source, "resnet50", 224, batch=1)
    batches = iter([{"x": noise(1, 3, 224, 224, seed=seed)} for seed in (1, 2)])
    reader = type("Reader", (q.CalibrationDataReader,), {"get_next": lambda _: next(batches, None)})()
    q.quant_pre_process(source, prepared, skip_symbolic_shape=True)
    settings = {"per_channel": True, "reduce_range": True, "activation_type": q.QuantType.QUInt8}
    q.quantize_static(prepared, path, reader, q.QuantFormat[form], **settings)
    assert_agrees(path, inputs, int8=True)
