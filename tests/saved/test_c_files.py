"""The object and the header, built into programs: for this processor, and for others under qemu."""

import platform
import shutil
import subprocess

import numpy as np
import pytest
import torch
from torch import nn

import stridewise as sw
from stridewise.saved import c_files
from tests.engines.harness import needs_kernels
from tests.saved.harness import HERE, STRICT, assert_close, build_c, eager, inputs_of_net, noise, run_c, seeded, tools

MISUSE = r"""
#include <assert.h>
#include "net.h"

static float image[32 * 24 * 24], features[32 * 24 * 24], logits[3];

int main(int argc, char **argv) {
    int64_t label = 5;
    const void *inputs[] = {image, &label}, *missing[] = {image, 0};
    void *outputs[] = {features, logits};
    net_model *model;
    assert(argc == 3 && net_BATCHED && net_PROGRAMS == 1 && !net_ports(1));
    assert(net_ports(0)[0].bytes == sizeof image && net_ports(0)[3].rank == 1 && net_ports(0)[3].shape[0] == 3);
    assert(net_create("missing", 0, &model) == STRIDEWISE_UNREADABLE && !model);
    assert(net_create(".", 0, &model) == STRIDEWISE_UNREADABLE);
    assert(net_create(argv[0], 0, &model) == STRIDEWISE_DAMAGED);
    assert(net_create(argv[2], 0, &model) == STRIDEWISE_DAMAGED);
    assert(net_create(0, 0, &model) == STRIDEWISE_ARGUMENT);
    assert(net_create(argv[1], -1, &model) == STRIDEWISE_ARGUMENT);
    assert(net_create(argv[1], 0, 0) == STRIDEWISE_ARGUMENT);
    assert(net_create(argv[1], 3, &model) == STRIDEWISE_OK);
    assert(net_run(0, 0, 1, inputs, outputs) == STRIDEWISE_ARGUMENT);
    assert(net_run(model, 1, 1, inputs, outputs) == STRIDEWISE_ARGUMENT);
    assert(net_run(model, -1, 1, inputs, outputs) == STRIDEWISE_ARGUMENT);
    assert(net_run(model, 0, -1, inputs, outputs) == STRIDEWISE_ARGUMENT);
    assert(net_run(model, 0, 1, missing, outputs) == STRIDEWISE_ARGUMENT);
    assert(net_run(model, 0, 1, inputs, 0) == STRIDEWISE_ARGUMENT);
    assert(net_run(model, 0, 1, inputs, outputs) == STRIDEWISE_BAD_INDEX);
    label = 4;
    assert(net_run(model, 0, 1, inputs, outputs) == STRIDEWISE_OK);
    net_destroy(model);
    net_destroy(0);
    return 0;
}
"""


def test_the_example_gives_what_python_gives(path, model):
    inputs = inputs_of_net(7)
    inputs[0][6, 0, 3, 3] = np.nan
    expected = model(*inputs)
    assert_close(run_c(build_c(path.parent), path, inputs, expected), expected, tolerance=0)


def test_every_mistake_has_its_code(path, tmp_path):
    (tmp_path / "misuse.c").write_text(MISUSE)
    (tmp_path / "cut").write_bytes(path.read_bytes()[:20_000])
    subprocess.run([*build_c(path.parent, source=tmp_path / "misuse.c"), path, tmp_path / "cut"], check=True)


@needs_kernels
def test_names_stay_text_and_two_models_link_into_one_library(path, tmp_path):
    name = '*/ "); exit(3); /*\n#error ??/\\ 名前 %s $name'
    sw.export(lambda x: {name: x.exp()}, (noise(3),), tmp_path / "other.stridewise", targets=HERE, c_name="other")
    source = '#include <stdio.h>\n#include "net.h"\n#include "other.h"\n'
    (tmp_path / "main.c").write_text(source + "int main(void) { return fputs(other_ports(0)[1].name, stdout) < 0; }\n")
    compiler, objects = tools(platform.machine())[0], [path.with_suffix(".o"), "other.o"]
    library = ["-shared", "-Wl,-z,text,--no-undefined,--fatal-warnings", *objects, "-lm", "-pthread", "-o", "both.so"]
    for arguments in (library, [*STRICT, f"-I{path.parent}", "main.c", *objects, "-lm", "-pthread", "-o", "main"]):
        subprocess.run([*compiler, *arguments], cwd=tmp_path, check=True)
    assert subprocess.check_output(tmp_path / "main").decode() == name
    if shutil.which("c++"):
        subprocess.run(
            ["c++", "-fsyntax-only", "-Werror", "-xc++", f"-I{path.parent}", "main.c"], cwd=tmp_path, check=True
        )


@pytest.mark.parametrize(
    ("path", "name"),
    [("a/net.stridewise", "net"), ("my net-v1.2.bin", "my_net_v1_2"), ("3d", "model_3d"), ("é", "model")],
)
def test_a_c_name_is_made_from_the_file_name(path, name):
    assert c_files.name_for(path) == name


def test_a_header_that_somebody_wrote_is_kept(tmp_path):
    (tmp_path / "net.h").write_text("int mine;")
    with pytest.raises(sw.Error, match="export did not write it"):
        sw.export(torch.relu, (noise(3),), tmp_path / "net.stridewise", c_name="net")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("net.h", "int mine;")]


@needs_kernels
def test_aarch64_gives_eagers_answer(net, tmp_path):
    tools("aarch64")
    path, inputs = tmp_path / "net.stridewise", inputs_of_net(3)
    inputs[0][2, 0, 3, 3] = np.nan
    sw.export(net, inputs, path, batch_sizes=[2], targets="neon", c_name="net")
    expected = eager(net, *inputs)
    assert_close(run_c(build_c(tmp_path, "aarch64"), path, inputs, expected), expected)


@pytest.fixture(scope="module")
def for_every_processor(tmp_path_factory):
    """One file in int8 and bfloat16, for which each target has other instructions."""
    pytest.importorskip("torchao")
    from stridewise.bench.models.int8 import quantize

    path, x = tmp_path_factory.mktemp("every") / "net.stridewise", noise(1, 16, 6, 6)
    conv, linear = (
        quantize(seeded(lambda: nn.Conv2d(16, 16, 3)), [(torch.tensor(x),)]),
        seeded(lambda: nn.Linear(6, 16)),
    )
    linear.bfloat16()

    def model(x):
        return conv(x), linear(x.bfloat16())

    sw.export(model, (x,), path, targets=["avx2", "avx512-bf16", "aarch64"], c_name="net")
    return path, x, eager(model, x)


@needs_kernels
@pytest.mark.parametrize(
    ("architecture", "cpu"),
    [("aarch64", "cortex-a53"), ("aarch64", "cortex-a76"), ("aarch64", "max"), ("x86_64", "Haswell")],
)
def test_each_processor_finds_a_target_that_it_can_run(for_every_processor, architecture, cpu):
    path, x, expected = for_every_processor
    got = run_c(build_c(path.parent, architecture, cpu), path, [x], expected)
    assert_close(got[0], expected[:1])
    assert_close(got[1], expected[1:], tolerance=4e-3)


@needs_kernels
def test_a_processor_with_no_target_gets_an_error_and_no_illegal_instruction(for_every_processor):
    path = for_every_processor[0]
    done = subprocess.run([*build_c(path.parent, "x86_64", "Nehalem"), path, "1"], capture_output=True, text=True)
    assert done.returncode == 1
    assert "no target for this processor" in done.stderr
