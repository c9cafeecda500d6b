"""A random net as Python source, so that a failure can be read, and cut down line by line."""

import random
import warnings
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from stridewise.testing import LAYOUTS, Sample
from stridewise.testing.variants import variant
from tests.nets.int8 import Int8
from tests.nets.layers import LAYERS

SCOPE = {"torch": torch, "F": F, "nn": nn, "checkpoint": checkpoint, "Int8": Int8}


class Line(NamedTuple):
    """`name = expression`, which reads `source` first, and may call one module that `module` makes."""

    name: str
    expression: str
    source: str
    module: str | None


@dataclass(frozen=True)
class Net:
    seed: int
    shapes: tuple  # of the input, for each call
    layout: str
    dtype: torch.dtype
    train: bool
    autocast: bool
    dynamic: bool | None
    checkpointed: bool
    channels_last_weights: bool
    target: str  # as in STRIDEWISE_TARGET
    threads: int
    lines: tuple = ()
    outputs: tuple = ()

    def source(self, watch="{}"):
        body = [f"        {line.name} = {watch.format(line.expression)}" for line in self.lines]
        modules = [f"        self.{line.name} = {line.module}" for line in self.lines if line.module]
        call = "checkpoint(self.body, x, use_reentrant=False)" if self.checkpointed else "self.body(x)"
        return "\n".join(
            [
                *("class Net(nn.Module):", "    def __init__(self):", "        super().__init__()", *modules),
                *("    def body(self, x):", *body, f"        return {', '.join(self.outputs)},"),
                *("    def forward(self, x):", f"        return {call}"),
            ]
        )

    def __str__(self):
        settings = {name: value for name, value in vars(self).items() if name not in ("lines", "outputs")}
        return f"{self.source()}\n# " + ", ".join(f"{name}={value}" for name, value in settings.items())

    def module(self, watch=None):
        """With the same weights every time. `watch` sees each line's result."""
        scope = SCOPE | {"watch": watch, "__name__": __name__}
        exec(self.source("watch({})" if watch else "{}"), scope)
        torch.manual_seed(self.seed)
        return self.prepared(scope["Net"]())

    def prepared(self, module):
        with torch.no_grad():  # a norm starts as the identity, which would hide its weights
            for name, tensor in module.state_dict().items():
                if tensor.is_floating_point() and tensor.ndim == 1:
                    tensor.uniform_(0.5, 1.5).sub_(1 if name.endswith(("bias", "mean")) else 0)
        for weight in module.parameters() if self.channels_last_weights else ():
            if weight.ndim == 4:
                weight.data = weight.data.contiguous(memory_format=torch.channels_last)
        return module.to(self.dtype).train(self.train)

    def inputs(self, dtype=None):
        generator = torch.Generator().manual_seed(self.seed)
        drawn = [
            torch.randn(shape, generator=generator).to(self.dtype).to(dtype or self.dtype) for shape in self.shapes
        ]
        return [variant(Sample(x), self.layout).tensors[0] for x in drawn]

    def without(self, line):
        """The net in which those who read a line's result read its source."""
        passed_on = line._replace(expression=line.source, module=None)
        return replace(self, lines=tuple(passed_on if other is line else other for other in self.lines))


class Tensor(NamedTuple):
    """What a layer knows of a value. It prints as its name."""

    name: str
    shape: tuple  # at the first call
    dtype: torch.dtype

    @property
    def ndim(self):
        return len(self.shape)

    def __str__(self):
        return self.name


class Draft:
    """A net under construction. Each new line is tried in eager on every call's input, and kept if eager takes it."""

    def __init__(self, net, rng):
        self.net, self.rng, self.lines = net, rng, []
        self.scopes = [SCOPE | {"x": x, "self": nn.Module()} for x in net.inputs()]
        self.tensors = [Tensor("x", net.shapes[0], net.dtype)]
        self._module = None

    def pick(self, *choices):
        return self.rng.choice(choices)

    def module(self, source):
        """The name by which the new line calls this module."""
        self._module = source
        return f"self.v{len(self.lines)}"

    def other(self, like):
        """Another value of this shape, or else the same."""
        return self.rng.choice([x for x in self.tensors if x.shape == like.shape and x is not like] or [like])

    def add(self, layer):
        x, name = self.tensors[-1] if self.rng.random() < 0.8 else self.rng.choice(self.tensors), f"v{len(self.lines)}"
        self._module = None
        expression = layer(self, x)
        if expression is None:
            return
        try:
            with (
                torch.no_grad(),
                torch.autocast("cpu", enabled=self.net.autocast),
                warnings.catch_warnings(action="ignore"),
            ):
                module = self._module and self.net.prepared(eval(self._module, dict(SCOPE)))
                for scope in self.scopes:
                    setattr(scope["self"], name, module)
                    scope[name] = eval(expression, scope)
        except (RuntimeError, ValueError, IndexError, TypeError, AssertionError):
            return
        results = [scope[name] for scope in self.scopes]
        if all(
            y.ndim >= 2 and 0 < y.numel() <= 200_000 and y.isfinite().all() and y.abs().max() < 1e3 for y in results
        ):
            self.lines.append(Line(name, expression, x.name, self._module))
            self.tensors.append(Tensor(name, tuple(results[0].shape), results[0].dtype))


def _shapes(rng):
    space = rng.choice([(12,), (33,), (8, 8), (8, 8), (7, 10), (14, 14), (1, 9), (4, 5, 6)])
    batch, channels = rng.choice([1, 2, 2, 3, 4]), rng.choice([1, 3, 4, 8, 16, 24])
    first = (batch, channels, *space)
    if rng.random() < 0.7:
        return (first,)
    larger = tuple(size + rng.choice([0, 0, 2, 5]) for size in space)
    return first, (rng.choice([n for n in (1, 2, 3, 5) if n != batch]), channels, *larger)


def _varied(first, rng):
    """Shapes that one program should serve; then small ones, where maps shrink to a pixel and guards fail."""
    _, channels, *space = first
    wide = [(rng.randint(2, 5), channels, *(size + rng.randint(1, 9) for size in space)) for _ in range(3)]
    small = (rng.randint(2, 3), channels, *(rng.randint(2, 5) for _ in space))
    return *wide, small, rng.choice([first, (1, *wide[0][1:])])


def generate(seed, open_sizes=False):
    rng = random.Random(seed)
    shapes, train = _shapes(rng), rng.random() < 0.45
    shapes = _varied(shapes[0], rng) if open_sizes else shapes
    dtype = rng.choices([torch.float32, torch.float64, torch.bfloat16, torch.float16], [12, 2, 3, 2])[0]
    net = Net(
        seed=seed,
        shapes=shapes,
        layout=rng.choice(["given", "given", *LAYOUTS]),
        dtype=dtype,
        train=train,
        autocast=dtype is torch.float32 and rng.random() < 0.2,
        dynamic=open_sizes or rng.choice([None, True]) if len(shapes) > 1 else None,
        checkpointed=train and rng.random() < 0.2,
        channels_last_weights=rng.random() < 0.2,
        target=rng.choices(["", "none", "avx2", "avx512-vnni", "neon-dot"], [12, 2, 2, 1, 1])[0],
        threads=rng.choice([1, 2, 2, 3]),
    )
    draft, wanted = Draft(net, rng), rng.randint(2, 8)
    torch.manual_seed(seed)
    for _ in range(100):
        if len(draft.lines) < wanted:
            draft.add(rng.choices(list(LAYERS), LAYERS.values())[0])
    read = {line.source for line in draft.lines}
    outputs = [line.name for line in draft.lines if line.name not in read or rng.random() < 0.15]
    return replace(net, lines=tuple(draft.lines), outputs=tuple(outputs))
