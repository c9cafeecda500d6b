"""Small models to save, and ways to run a saved one: from Python, from C, and under emulation."""

import os
import platform
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import stridewise as sw
from stridewise.bench.models.loading import randomize_norms, tensors_in
from stridewise.codegen import host_target

EXAMPLE = Path(__file__).parents[2] / "examples/run_saved.c"
HERE = host_target() and host_target().name
STRICT = ("-std=c99", "-Wall", "-Wextra", "-pedantic", "-Werror")


class Net(nn.Module):
    """Two inputs and two outputs; a convolution that suits Winograd's method, and a table that indices can miss."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(32, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU())
        self.table, self.head = nn.Embedding(5, 32), nn.Linear(32, 3)

    def forward(self, image, label):
        features = self.body(image)
        return {"features": features, "logits": self.head(features.mean((2, 3)) + self.table(label))}


def seeded(build):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = build().eval()
        randomize_norms(model)
    return model


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def inputs_of_net(batch, seed=0):
    return noise(batch, 32, 24, 24, seed=seed), np.arange(seed, seed + batch) % 5


def eager(model, *arrays):
    with torch.no_grad():
        outputs = tensors_in(model(*map(torch.tensor, arrays)))
        return [(y.float() if y.dtype is torch.bfloat16 else y).numpy() for y in outputs]


def assert_close(got, expected, tolerance=1e-4):
    """By relative L2 error. Infinities and NaNs must lie in the same places."""
    got = [got] if isinstance(got, np.ndarray) else got
    assert [(y.shape, y.dtype) for y in got] == [(y.shape, y.dtype) for y in expected]
    for actual, wanted in zip(got, expected, strict=True):
        finite = np.isfinite(wanted)
        np.testing.assert_array_equal(actual[~finite], wanted[~finite])
        actual, wanted = actual[finite].astype(float), wanted[finite].astype(float)
        assert np.linalg.norm(actual - wanted) <= tolerance * np.linalg.norm(wanted)


def saved(folder, model, example, **options):
    """Exported for this processor alone, and loaded."""
    sw.export(model, example, folder / "net.stridewise", **{"targets": HERE, **options})
    return sw.load(folder / "net.stridewise")


def tools(architecture, cpu="max"):
    """The command that compiles for an architecture, and the one that runs the result. Skips the test without them."""
    if architecture == platform.machine() and cpu == "max":
        compiler, runner = ["cc"], []
    else:
        compiler, runner = [f"{architecture}-linux-gnu-gcc", "-static"], [f"qemu-{architecture}", "-cpu", cpu]
    for command in filter(None, (compiler, runner)):
        if not shutil.which(command[0]):
            pytest.skip(f"{command[0]} is not installed")
    if runner and not subprocess.check_output([compiler[0], "-print-file-name=libc.a"]).startswith(b"/"):
        pytest.skip(f"{compiler[0]} has no C library to link")
    return compiler, runner


def build_c(folder, architecture=None, cpu="max", source=EXAMPLE):
    """The command that runs a C program, built on the files that export wrote to `folder`."""
    architecture = architecture or platform.machine()
    compiler, runner = tools(architecture, cpu)
    code = next(path for path in (folder / f"net.{architecture}.o", folder / "net.o") if path.exists())
    program = folder / f"{source.stem}-{architecture}"
    subprocess.run([*compiler, *STRICT, f"-I{folder}", source, code, "-lm", "-pthread", "-o", program], check=True)
    return [*runner, os.fspath(program)]


def run_c(command, path, arrays, like):
    """The example program's outputs, which have the shapes and dtypes of `like`."""
    given = b"".join(x.tobytes() for x in arrays)
    data = subprocess.run([*command, path, str(len(arrays[0]))], input=given, stdout=subprocess.PIPE, check=True).stdout
    parts = np.split(np.frombuffer(data, np.uint8), np.cumsum([y.nbytes for y in like[:-1]], dtype=int))
    return [part.view(y.dtype).reshape(y.shape) for part, y in zip(parts, like, strict=True)]


def run_c_on_shapes(command, path, arrays, dtypes):
    """The example program's outputs, for a model with open sizes."""
    shapes, given = ["x".join(map(str, x.shape)) for x in arrays], b"".join(x.tobytes() for x in arrays)
    done, outputs = subprocess.run([*command, path, *shapes], input=given, capture_output=True, check=True), []
    for line, dtype in zip(done.stderr.decode().splitlines(), dtypes, strict=True):
        shape = [int(size) for size in line.split("x") if size]
        outputs.append(np.ndarray(shape, dtype, done.stdout, sum(y.nbytes for y in outputs)))
    assert sum(y.nbytes for y in outputs) == len(done.stdout)
    return outputs
