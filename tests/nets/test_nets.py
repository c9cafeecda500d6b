"""CI's share of the random nets. `make nets` runs thousands, on fresh seeds."""

import contextlib
from dataclasses import replace

import pytest
import torch

from tests.nets.compare import Invalid, Shared, difference, kind
from tests.nets.net import Line, generate


@pytest.mark.parametrize(
    ("first", "count", "open_sizes"),
    [*((n, 10, False) for n in range(0, 30, 10)), pytest.param(30, 10, False, marks=pytest.mark.slow), (40, 6, True)],
)
def test_random_nets_agree_with_eager(first, count, open_sizes):
    found = {}
    for net in (generate(seed, open_sizes) for seed in range(first, first + count)):
        with contextlib.suppress(Invalid, Shared):
            found[str(net)] = difference(net)
    assert len(found) >= 0.7 * count, "too few were compared"
    assert not any(found.values()), "\n\n".join(f"{net}\n# {what}" for net, what in found.items() if what)


def test_a_seed_gives_one_net():
    assert generate(7) == generate(7) != generate(8)


@pytest.mark.parametrize(
    ("expected", "spoil"),
    [
        ("values", lambda y: y * 1.001),
        ("values", lambda y: y + (y - y.detach()) * 0.001),  # only the gradient
        ("values", lambda y: y.where(y < y.max(), torch.nan)),
        ("strides", lambda y: y.mT.contiguous().mT),
        ("form", lambda y: y.double()),
        ("aliasing", lambda y: y.clone()),
    ],
)
def test_a_planted_fault_is_found(expected, spoil):
    lines = (Line("v0", "self.v0(x).relu()", "x", "nn.Conv2d(3, 4, 3)"), Line("v1", "v0[:, 1:]", "v0", None))
    plain = {"dtype": torch.float32, "layout": "given", "autocast": False, "checkpointed": False, "train": True}
    net = replace(
        generate(0), shapes=((2, 3, 8, 8),), lines=lines, outputs=("v0", "v1")[: 1 + (expected == "aliasing")], **plain
    )

    def faulty(graph, _):
        return lambda *inputs: [spoil(y) if i == 0 else y for i, y in enumerate(graph(*inputs))]

    assert kind(difference(net, faulty)) == expected
