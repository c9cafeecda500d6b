"""The memory of a model with open sizes, counted in a process of its own."""

import pytest
import torch
from torch import nn
from torch.export import Dim

import stridewise as sw
from stridewise.cli import info
from tests.engines.harness import needs_kernels
from tests.saved.harness import HERE, noise, seeded
from tests.saved.test_process import run

pytestmark = needs_kernels
WEIGHTS = 2 * 2048 * 2048 * 4
COUNTING = """
    def resident():
        return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    def call(*shape):
        return model(np.ones(shape, np.float32))
"""


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    """Its input and output are small beside the 256 bytes that each pixel takes in between."""
    path = tmp_path_factory.mktemp("memory") / "net.stridewise"
    model = seeded(lambda: nn.Sequential(nn.Conv2d(1, 64, 1), nn.MaxPool2d(1, 2), nn.Conv2d(64, 1, 1)))
    sizes = [{dim: Dim(name, min=1) for dim, name in [(0, "batch"), (2, "height"), (3, "width")]}]
    sw.export(model, (noise(1, 1, 32, 32),), path, dynamic_shapes=sizes, targets=HERE)
    return path


def test_after_the_largest_shape_a_thousand_others_add_nothing(images):
    script = """
    model = sw.load(path, threads=2)
    call(2, 1, 100, 100)
    before = resident()
    for n in range(1000):
        call(1 + n % 2, 1, 100 - n // 20, 100 - n % 20 * 4)
    assert resident() - before < 1 << 20, resident() - before
    """
    run(COUNTING + script, images)


def test_the_arena_of_a_huge_call_is_given_back(images):
    script = """
    model = sw.load(path, threads=2)
    call(1, 1, 8, 8)
    before = resident()
    call(1, 1, 512, 1024)
    assert resident() - before > 128 << 20
    for _ in range(100):
        call(1, 1, 8, 8)
    assert resident() - before < 8 << 20, resident() - before
    """
    run(COUNTING + script, images)


def test_all_programs_share_one_copy_of_the_weights(tmp_path):
    layers, path = seeded(lambda: nn.Sequential(nn.Linear(2048, 2048), nn.Linear(2048, 2048))), tmp_path / "net"

    def model(x):
        return layers(x) if x.shape[0] == 1 else layers(-x) if x.shape[0] < 20 else torch.relu(layers(x))

    sw.export(model, (noise(8, 2048),), path, dynamic_shapes=[{0: Dim("rows", min=1)}], targets=HERE)
    facts = info.gather_saved(str(path))
    assert len(facts["programs"]) == 3 and WEIGHTS < facts["bytes"] < WEIGHTS + (1 << 20)
    script = f"""
    sw.load(path)  # what a first load imports does not count
    before, model = resident(), sw.load(path, threads=2)
    for rows in range(1, 40):
        call(rows, 2048)
    assert {WEIGHTS} < resident() - before < 1.25 * {WEIGHTS}, resident() - before
    """
    run(COUNTING + script, path)
