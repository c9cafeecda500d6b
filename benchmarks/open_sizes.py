"""What open sizes cost a saved model: its time beside a plan for each shape alone, and the price of a new shape.

    python benchmarks/open_sizes.py resnet50 1x3x224x224 1x3x112x112 1x3x448x448
    python benchmarks/open_sizes.py minilm.onnx 1x128 1x32 1x512

The model is an ONNX file whose inputs all have one shape, or the name of one of torchvision's classifiers. The first
shape is the typical one. Exits with 1 if open sizes cost over 5% there or over 15% at another, or a new shape 0.2 ms.
"""

import argparse
import functools
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx

from stridewise.bench import timing
from stridewise.explaining import exported_here
from stridewise.saved.model import Model

TYPICAL_BOUND, OTHER_BOUND, NEW_SHAPE_SECONDS = 1.05, 1.15, 0.2e-3
Shape = tuple[int, ...]


def classifier(name: str, folder: str) -> str:
    import torch
    import torchvision

    path, axes = f"{folder}/{name}.onnx", {"image": {0: "batch", 2: "height", 3: "width"}}
    model, example = torchvision.models.get_model(name).eval(), (torch.randn(1, 3, 224, 224),)
    torch.onnx.export(model, example, path, input_names=["image"], dynamic_axes=axes, dynamo=False)
    return path


def inputs_of(dtypes: list[np.dtype], shape: Shape) -> tuple[np.ndarray, ...]:
    """Integers are 1, which is a token, a token's type, and a mask that hides nothing."""
    noise = np.random.default_rng(0).standard_normal(shape)
    return tuple(noise.astype(dtype) if dtype.kind == "f" else np.ones(shape, dtype) for dtype in dtypes)


def new_shape_seconds(model: Model, dtypes: list[np.dtype], shape: Shape) -> float:
    """The median of what a first call takes beyond the second, over the narrower shapes."""
    differences = []
    for width in range(shape[-1] - 1, 0, -1):
        inputs, stamps = inputs_of(dtypes, (*shape[:-1], width)), [time.perf_counter()]
        for _ in range(2):
            model(*inputs)
            stamps.append(time.perf_counter())
        differences.append((stamps[1] - stamps[0]) - (stamps[2] - stamps[1]))
    return statistics.median(differences)


def measure(path: str, shapes: list[Shape]) -> bool:
    types = [port.type.tensor_type.elem_type for port in onnx.load(path, load_external_data=False).graph.input]
    dtypes, passed = list(map(onnx.helper.tensor_dtype_to_np_dtype, types)), True
    with exported_here(path, inputs_of(dtypes, shapes[0]), dynamic_shapes={}) as opened:
        for shape in shapes:
            with exported_here(path, inputs := inputs_of(dtypes, shape)) as fixed:
                calls = [functools.partial(model, *inputs) for model in (fixed, opened)]
                turns = [functools.partial(timing.quiet_turn, call, 0.1) for call in calls]
                alone, open_ = timing.alternate(turns, rounds=9)
            ratio = statistics.median(b / a for a, b in zip(alone, open_, strict=True))
            passed &= ratio <= (TYPICAL_BOUND if shape == shapes[0] else OTHER_BOUND)
            milliseconds = [1e3 * statistics.median(times) for times in (alone, open_)]
            print(f"{list(shape)}: fixed {milliseconds[0]:.2f} ms, open {milliseconds[1]:.2f} ms, {ratio - 1:+.1%}")
        extra = new_shape_seconds(opened, dtypes, min(shapes, key=np.prod))
    print(f"a new shape: {1e3 * extra:+.3f} ms")
    return passed and extra < NEW_SHAPE_SECONDS


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("shapes", nargs="+", type=lambda text: tuple(map(int, text.split("x"))))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        path = options.model if Path(options.model).is_file() else classifier(options.model, folder)
        return 0 if measure(path, options.shapes) else 1


if __name__ == "__main__":
    sys.exit(main())
