"""Are models that torchao quantised as accurate as in eager, and do they run on our integer kernels?

    python benchmarks/precision/quantized.py accuracy [MODEL ...]
    python benchmarks/precision/quantized.py coverage [MODEL ...]

`stridewise bench MODEL --dtype int8` times them. Each command exits with 1 if a model misses its mark.
"""

from importlib.resources import files
from pathlib import Path
from typing import Annotated

import torch
import typer
from photos import PHOTOGRAPHS

import stridewise as sw
from stridewise.cli.images import read_image
from stridewise.cli.int8 import quantize
from stridewise.cli.models import ModelSpec, load_model
from stridewise.cli.terminal import console, figures_table

TRAINED = ("resnet18.a1_in1k", "resnet50.a1_in1k")
CALIBRATION = ("coins.png", "hubble_deep_field.jpg", "ihc.png", "retina.jpg", "motorcycle_right.png", "gravel.png")
NETS = (
    *("resnet18", "resnet50", "mobilenetv2_100", "efficientnet_b0", "vit_small_patch16_224"),
    *("resnext50_32x4d", "densenet121", "regnety_016", "mobilenetv3_large_100", "mobilenetv4_conv_small"),
    *("tf_efficientnetv2_b0", "ghostnet_100", "inception_v3", "ese_vovnet19b_dw", "convnext_tiny"),
)
MOST_DISTANCE = 1.1  # from the float model, as a multiple of eager's
Names = Annotated[list[str] | None, typer.Argument(metavar="MODEL")]
app = typer.Typer(help=__doc__)


@app.command()
@torch.no_grad()
def accuracy(names: Names = None) -> None:
    """Trained weights, on scikit-image's photographs and their mirror images. Other pictures calibrate."""
    table = figures_table("model", "our distance", "eager's", "ratio", "our top-1 agrees", "eager's")
    met = True
    for name in names or TRAINED:
        model, (example,) = load_model(ModelSpec(name, pretrained=True))
        calibration, images = (
            [
                read_image(Path(str(files("skimage") / "data" / file)), example.shape[1:], model.pretrained_cfg)[None]
                for file in group
            ]
            for group in (CALIBRATION, PHOTOGRAPHS)
        )
        images = [x.contiguous() for image in images for x in (image, image.flip(-1))]
        converted = quantize(model, [(x,) for x in calibration])
        fast = sw.compile(converted, sw.Policy(fallback=False))
        exact, *results = (torch.cat([run(x) for x in images]) for run in (model, fast, converted))
        ours, eager = (float(y.dist(exact) / exact.norm()) for y in results)
        agree = [f"{int((y.argmax(1) == exact.argmax(1)).sum())} of {len(images)}" for y in results]
        table.add_row(name, f"{ours:.4f}", f"{eager:.4f}", f"{ours / eager:.3f}", *agree)
        met &= ours <= MOST_DISTANCE * eager
    console().print(table, "A distance is the relative L2 distance of the logits from the float model's.", sep="\n")
    raise typer.Exit(not met)


@app.command()
@torch.no_grad()
def coverage(names: Names = None) -> None:
    """Random weights. No step may run on ATen; a product is in float where the quantiser left it so."""
    met = True
    for name in names or NETS:
        model, inputs = load_model(ModelSpec(name))
        converted = quantize(model, [inputs])
        fast = torch.compile(converted, backend="stridewise")
        steps = sw.explain(fast, *inputs).steps
        exact = model(*inputs)
        ours, eager = (float(run(*inputs).dist(exact) / exact.norm()) for run in (fast, converted))
        on_aten = sorted({step.ops[0] for step in steps if step.engine == "aten"})
        products = [step for step in steps if step.flops]
        integer = sum("int8" in step.problem.partition("->")[0] for step in products)
        console().print(
            f"{name}: {len(steps)} steps, {integer} of {len(products)} products in int8, "
            f"distance {ours:.4f} (eager {eager:.4f}), on ATen: {', '.join(on_aten) or 'nothing'}"
        )
        met &= not on_aten
        torch.compiler.reset()
    raise typer.Exit(not met)


if __name__ == "__main__":
    app()
