"""How far trained models are from float32 with `float32_precision="high"`, and with operands rounded to TF32.

    python benchmarks/precision/accuracy.py [MODEL ...] [--gradients]

TF32 is simulated in eager, and only in linear layers and convolutions: attention's products stay exact, which
favours it. The weights are downloaded, and the photographs are scikit-image's. Exits with 1 if "high" is the further.
"""

import argparse
import sys
from pathlib import Path

import skimage.data
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

import stridewise as sw
from stridewise.bench.models.images import read_image
from stridewise.bench.models.loading import load_model, tensors_in
from stridewise.bench.models.spec import ModelSpec

MODELS = [
    "sentence-transformers/all-MiniLM-L6-v2",
    "distilbert/distilbert-base-uncased",
    "facebook/dinov2-small",
    "resnet50.a1_in1k",
]
PHOTOGRAPHS = ("astronaut.png", "chelsea.png")
TEXT = (
    "The ferry left the harbour an hour late, because the fog had not lifted and the pilot would not be hurried. "
    "On deck, two engineers argued about whether a sum of products should be rounded once or many times. "
    "By noon the coast was gone, the coffee was cold, and neither of them had changed her mind."
)
aten = torch.ops.aten
FACTORS = {  # where an operator's are among its arguments
    aten.mm.default: (0, 1),
    aten.addmm.default: (1, 2),
    aten.convolution.default: (0, 1),
    aten.convolution_backward.default: (0, 1, 2),
}


class Tf32(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        rounded = list(args)
        for place in FACTORS.get(op, ()):
            rounded[place] = ((args[place].view(torch.int32) + 0x1000) & -0x2000).view(torch.float32)
        return op(*rounded, **(kwargs or {}))


def real_inputs(name: str, examples: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    if examples[0].is_floating_point():
        folder = Path(skimage.data.__file__).parent
        return (torch.stack([read_image(folder / each, (3, 224, 224), {}) for each in PHOTOGRAPHS]),)
    tokens = transformers.AutoTokenizer.from_pretrained(name)([TEXT, TEXT[:200]], padding=True, return_tensors="pt")
    return tokens["input_ids"], tokens["attention_mask"]


def outcome(model: torch.nn.Module, inputs: tuple[Tensor, ...], gradients: bool) -> Tensor:
    """The first result; or the gradients of all weights, under a loss with fixed random targets."""
    with torch.set_grad_enabled(gradients):
        y = next(tensors_in(model(*inputs)))
    if not gradients:
        return y
    loss = F.mse_loss(y, torch.randn(y.shape, generator=torch.Generator().manual_seed(0)))
    found = torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)
    return torch.cat([x.flatten() for x in found])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--gradients", action="store_true")
    options, met = parser.parse_args(), True
    print('| Model | TF32 | "high" |\n|---|--:|--:|')
    for name in options.models:
        torch.compiler.reset()
        model, examples = load_model(ModelSpec(name, pretrained=True))
        inputs = real_inputs(name, examples)
        exact = outcome(model, inputs, options.gradients)
        with Tf32():
            simulated = outcome(model, inputs, options.gradients)
        ours = outcome(sw.compile(model, sw.Policy(float32_precision="high")), inputs, options.gradients)
        tf32, high = ((y.double() - exact).norm() / exact.double().norm() for y in (simulated, ours))
        met &= bool(high <= tf32)
        print(f"| {name} | {tf32:.1e} | {high:.1e} |", flush=True)
    return not met


if __name__ == "__main__":
    sys.exit(main())
