"""Does a pretrained model give eager's top five on real photographs?

    python benchmarks/precision/photos.py [MODEL]

The photographs are those that ship inside scikit-image (see `skimage.data` for their credits). The weights download
from the Hugging Face hub.
"""

from importlib.resources import files
from pathlib import Path
from typing import Annotated

import torch
import typer

import stridewise as sw
from stridewise.cli.images import read_image, top_five
from stridewise.cli.models import ModelSpec, load_model
from stridewise.cli.terminal import console, figures_table

PHOTOGRAPHS = ("astronaut.png", "camera.png", "chelsea.png", "coffee.png", "motorcycle_left.png", "rocket.jpg")


@torch.no_grad()
def main(name: Annotated[str, typer.Argument(metavar="MODEL")] = "resnet50.a1_in1k") -> None:
    model, (example,) = load_model(ModelSpec(name, pretrained=True))
    fast = sw.compile(model, sw.Policy(fallback=False))
    table = figures_table("photograph", "our top five", "eager's", "error")
    agreed = 0
    for photograph in PHOTOGRAPHS:
        path = Path(str(files("skimage") / "data" / photograph))
        x = read_image(path, tuple(example.shape[1:]), getattr(model, "pretrained_cfg", {}))[None]
        actual, expected = fast(x)[0], model(x)[0]
        same = torch.equal(actual.topk(5).indices, expected.topk(5).indices)
        agreed += same
        ours, eager = (", ".join(label for label, _ in top_five(logits)) for logits in (actual, expected))
        table.add_row(photograph, ours, "the same" if same else eager, f"{actual.dist(expected) / expected.norm():.1e}")
    console().print(table, f"{agreed} of {len(PHOTOGRAPHS)} photographs have eager's top five, in order.", sep="\n")
    raise typer.Exit(agreed < len(PHOTOGRAPHS))


if __name__ == "__main__":
    typer.run(main)
