"""The C functions that take shapes."""

import platform
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.export import Dim

import stridewise as sw
from stridewise.ir.builders import control
from stridewise.ir.ops.control import Draw
from tests.engines.harness import needs_kernels
from tests.saved.harness import HERE, STRICT, assert_close, build_c, eager, noise, run_c_on_shapes, tools
from tests.saved.test_control import F32, I64, Built

pytestmark = needs_kernels
SOURCE = Path(__file__).with_name("shapes.c")
RELEASED = Path(__file__).parents[1] / "released/data/45234f4/net.h"
ONES = torch.ones(4, 1)


def net(x, y):
    return x @ ONES * y, y[1:] + y[:-1]


def cut(g, x, count):
    head = g.slice(g.map(lambda a: a * 2, x), 0, 0, control.size_from(g, count, "count", 3, 0, x.shape[0]))
    return head, g.map(lambda a: -a, x), g.map(lambda a, b: a + b, count, g.apply(Draw(0)))


def export_both(folder, target):
    shapes = [{0: Dim("rows")}, {0: Dim("columns", min=2)}]
    example = noise(3, 4), noise(5)
    sw.export(net, example, folder / "net.stridewise", dynamic_shapes=shapes, targets=target, c_name="net")
    source = Built(cut, {"x": (F32, ("length",)), "count": (I64, ())})
    sw.export(source, None, folder / "cut.stridewise", targets=target, c_name="cut")
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return export_both(tmp_path_factory.mktemp("shapes"), HERE)


def build_and_run(folder, compiler, runner, *flags):
    rest = ["-xnone", "net.o", "cut.o", "-lm", "-pthread", "-o", "shapes"]
    subprocess.run([*compiler, *flags, "-O2", "-I.", SOURCE, *rest], cwd=folder, check=True)
    subprocess.run([*runner, "./shapes", "net.stridewise", "cut.stridewise"], cwd=folder, check=True, timeout=120)


@pytest.mark.parametrize("beside_released", [False, True])
@pytest.mark.parametrize("language", ["c", "c++"])
def test_shapes_rules_null_pointers_and_concurrent_calls(folder, language, beside_released):
    compiler, flags = tools(platform.machine())[0], STRICT
    if language == "c++":
        compiler, flags = [shutil.which("c++") or pytest.skip("c++ is not installed")], ["-xc++", *STRICT[1:]]
    if beside_released:  # and before the others, so that the shared types are its own
        (folder / "old.h").write_text(RELEASED.read_text().replace("net_", "old_"))
        flags = [*flags, "-include", "old.h"]
    build_and_run(folder, compiler, [], *flags)


def test_the_same_on_aarch64(tmp_path):
    compiler, runner = tools("aarch64")
    build_and_run(export_both(tmp_path, "neon"), compiler, runner, *STRICT)


def test_the_example_takes_shapes(folder):
    command, path = build_c(folder), folder / "net.stridewise"
    for inputs in (noise(7, 4), noise(30)), (noise(0, 4), noise(2)):
        assert_close(run_c_on_shapes(command, path, inputs, [np.float32] * 2), eager(net, *inputs))
    for shapes, message in (["2x4", "1"], "columns >= 2"), (["2x4", "2"], "ends too early"), (["2x4", "y"], "usage"):
        done = subprocess.run([*command, path, *shapes], input="", capture_output=True, text=True)
        assert done.returncode == 1 and message in done.stderr


def test_fixed_programs_are_found_by_their_shapes_unless_their_ranks_differ(tmp_path):
    (tmp_path / "main.c").write_text("""
        #include "net.h"
        int main(int argc, char **argv) {
            net_model *model;
            stridewise_shape in = {2, {3, 1}}, out;
            if (argc != 2 || net_OPEN || net_create(argv[1], 1, &model)) return 99;
            return net_output_shapes(model, &in, &out, 0);
        }
    """)
    for other, status in ((3, 1), 0), ((3, 2), 9), ((3,), 1):
        examples = [(noise(2, 2),), (noise(*other),)]
        sw.export(torch.neg, examples, tmp_path / "net.stridewise", targets=HERE, c_name="net")
        command = build_c(tmp_path, source=tmp_path / "main.c")
        assert subprocess.run([*command, tmp_path / "net.stridewise"]).returncode == status
