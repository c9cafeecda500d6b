"""Checks whole ONNX files against ONNX Runtime, through `sw.export` and `sw.load`.

    python benchmarks/onnx_answers.py FOLDER [--only PATTERN] [--steps]

Files are made in FOLDER once, and kept. `--steps` also compares each exported net's plan with its PyTorch model's.
The MiniLM cases download their files.
"""

import argparse
import collections
import contextlib
import functools
import io
import re
import sys
import warnings
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import timm
import torch
import torchvision
from onnx import numpy_helper

import stridewise as sw
from stridewise.cli.bench.session import relative_error
from stridewise.cli.models import ModelSpec, load_model
from stridewise.cli.saved.explain import plans_of
from stridewise.codegen import host_target

TOLERANCE, INT8_TOLERANCE = 1e-4, 5e-2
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
OTHERS = {"torchvision.models.segmentation:lraspp_mobilenet_v3_large": 128, "onnx_answers:Detector": 128}


class Detector(torch.nn.Module):
    """A feature pyramid and a head that decodes its boxes by assigning to slices, as YOLOv5 does."""

    def __init__(self):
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


def exported(name, size, dynamo, path, batch=2):
    """The tracer is asked for an open batch and opset 14, so that it writes out shapes, GELU and layer norm."""
    if not path.exists():
        traced = {"opset_version": 14, "dynamic_axes": {"x": {0: "batch"}}}
        with contextlib.redirect_stdout(io.StringIO()):
            torch.onnx.export(
                *module(name, size, batch), path, input_names=["x"], dynamo=dynamo, **({} if dynamo else traced)
            )
    return {"x": noise(batch, 3, size, size)}


def light(source, path):
    """These files fill each weight with one number. Here they get noise that keeps the signal's size."""
    model = onnx.load(source)
    graph = model.graph
    if not path.exists():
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
        onnx.save(model, path)
    (port,) = [port for port in graph.input if port.name not in {tensor.name for tensor in graph.initializer}]
    return {port.name: noise(*(dim.dim_value for dim in port.type.tensor_type.shape.dim))}


def minilm(file, path):
    from huggingface_hub import hf_hub_download

    if not path.exists():
        path.symlink_to(hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{file}.onnx"))
    mask = (np.arange(32) < np.array([[32], [19], [5]])).astype(np.int64)
    tokens = np.random.default_rng(0).integers(1000, 20000, mask.shape) * mask
    return {"input_ids": tokens, "attention_mask": mask, "token_type_ids": 0 * mask}


def quantized(form, path):
    """Seven bits for the weights, since ONNX Runtime's own sums may saturate with eight."""
    from onnxruntime import quantization as q

    source, prepared = path.with_name("resnet50-float.onnx"), path.with_name("resnet50-prepared.onnx")
    inputs = exported("resnet50", 224, False, source, batch=1)
    if not path.exists():
        batches = iter([{"x": noise(1, 3, 224, 224, seed=seed)} for seed in (1, 2)])
        reader = type("Reader", (q.CalibrationDataReader,), {"get_next": lambda _: next(batches, None)})()
        q.quant_pre_process(source, prepared, skip_symbolic_shape=True)
        settings = {"per_channel": True, "reduce_range": True, "activation_type": q.QuantType.QUInt8}
        q.quantize_static(prepared, path, reader, q.QuantFormat[form], **settings)
    return inputs


def cases():
    """By name: a function that writes the file to a path and gives its inputs, and the PyTorch model's arguments."""
    found = {source.stem: (functools.partial(light, source), None) for source in sorted(LIGHT.glob("*.onnx"))}
    found["minilm"] = functools.partial(minilm, "model"), None
    found["minilm-int8"] = functools.partial(minilm, "model_quantized"), None
    found |= {f"resnet50-int8-{form}": (functools.partial(quantized, form), None) for form in ("QDQ", "QOperator")}
    for name, size in (TIMM | OTHERS).items():
        for exporter in ("tracer", "dynamo"):
            make = functools.partial(exported, name, size, exporter == "dynamo")
            found[f"{name.rpartition(':')[2]}-{exporter}"] = make, (name, size)
    return found


def on_onnxruntime(path, inputs, optimized=True):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    if not optimized:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(path, options).run(None, inputs)


def steps_of(path):
    return plans_of(path)[host_target().name][0][0]["steps"]


def engines(steps):
    return collections.Counter(step["engine"] for step in steps)


@functools.lru_cache(maxsize=1)
def torch_steps(name, size, folder):
    sw.export(*module(name, size, 2), folder / "torch.stridewise", targets=host_target().name)
    return steps_of(folder / "torch.stridewise")


def check(name, make, origin, folder, compare_steps):
    path, result = folder / f"{name}.onnx", folder / "model.stridewise"
    inputs = make(path)
    sw.export(path, inputs, result, targets=host_target().name)
    got, steps, is_int8 = sw.load(result)(**inputs), steps_of(result), "int8" in name
    want = on_onnxruntime(path, inputs, optimized=not is_int8)
    error, tolerance = relative_error(got if isinstance(got, tuple) else [got], want), TOLERANCE
    line = f"{name:<40} error {error:.1e}, {len(steps)} steps"
    if is_int8:  # one step that is rounded the other way spreads through the layers after it
        own = relative_error(on_onnxruntime(path, inputs), want)
        floats = sum(bool(step["flops"]) and "int8" not in step["problem"] for step in steps)
        line += f", {floats} products in float; ONNX Runtime's optimisations change its own result by {own:.1e}"
        tolerance = INT8_TOLERANCE
    if compare_steps and origin:
        difference = engines(steps)
        difference.subtract(engines(torch_steps(*origin, folder)))
        line += "; beside PyTorch: " + (", ".join(f"{n:+} {engine}" for engine, n in difference.items() if n) or "same")
    print(line, "" if error <= tolerance else "WRONG", flush=True)
    return error <= tolerance


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", default="")
    parser.add_argument("--steps", action="store_true")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    warnings.simplefilter("ignore")
    right = []
    for name, (make, origin) in cases().items():
        if re.search(arguments.only, name):
            try:
                right.append(check(name, make, origin, arguments.folder, arguments.steps))
            except sw.Error as error:
                right.append(False)
                print(f"{name:<40} {error}", flush=True)
    print(f"{sum(right)} of {len(right)} agree")
    sys.exit(not all(right))


if __name__ == "__main__":
    main()
