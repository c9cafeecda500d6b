"""`batch_sizes` is accepted exactly where the samples are independent."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import stridewise as sw
from stridewise.saved.export.samples import check_independent
from stridewise.saved.export.sources import source_of
from tests.saved.harness import HERE, noise, seeded

X, TABLE = noise(4, 4, 6), torch.tensor(noise(8, 4, 6))
LINEAR = seeded(lambda: nn.Linear(6, 6))


def check(model, x=X, sizes=(2, 4)):
    source = source_of(model)
    example = source.read((x,))
    check_independent({size: source.trace(example.resized(size)) for size in sizes})


def first_cleared(x):
    y = x.clone()
    y[0] = 0
    return y + x


def in_windows(x):
    windows = x.reshape(-1, 2, 6)
    return (windows + TABLE[:2, :2].repeat(len(x), 1, 1)).softmax(1).reshape(x.shape)


def own_filters(x):
    return F.conv1d(x.reshape(1, -1, 6), x.reshape(-1, 4, 3)[::2], groups=len(x)).reshape(len(x), -1)


APART = {
    "folded into rows": lambda x: LINEAR(x.reshape(-1, 6)).reshape(x.shape),
    "folded behind the sequence": lambda x: LINEAR(x.transpose(0, 1).reshape(-1, 6)).view(4, -1, 6).transpose(0, 1),
    "folded into channels": lambda x: F.instance_norm(x, weight=TABLE[0, :, 0]),
    "folded into groups": own_filters,
    "folded with windows": in_windows,
    "two passes in one": lambda x: torch.sub(*LINEAR(torch.cat([x, x * 2])).chunk(2)),
    "one by one": lambda x: torch.stack([sample - sample.mean() for sample in x]),
    "a token for each": lambda x: torch.cat([LINEAR(TABLE[:1].expand(len(x), -1, -1)), x], 1).softmax(1),
    "each picks its own row": lambda x: x[torch.arange(len(x)), (x[:, 0, 0] > 0).long()],
    "attention": lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True).cumsum(1),
    "a constant output": lambda x: (x, torch.ones(len(x), 2)),
    "an assertion on all": lambda x: F.one_hot((x > 0).long(), 2),
}
MIXED = {
    "mix in mean": lambda x: x - x.mean(0),
    "mix in (a?max|max_)": lambda x: x.maximum(x.amax() - 8),  # as a mel spectrogram's floor
    "mix in softmax": lambda x: x.softmax(0),
    "mix in (sum|view)": lambda x: x.reshape(3, -1).sum(0).reshape(len(x), -1),
    "mix in cumsum": lambda x: x.cumsum(0),
    "mix in mm": lambda x: (x[:, 0] @ x[:, 0].T) @ x[:, 1],
    "mix in add": lambda x: x + x.roll(1, 0),
    "changed places": lambda x: x.flip(0),
    "changed places in output": lambda x: x.transpose(0, 1).reshape(x.shape),
    "values choose among the samples": lambda x: x[(x[:, 0, 0] > 0).long()],
    "place in the batch matters in add": lambda x: x + TABLE[: len(x)],
    "place in the batch matters": first_cleared,
    "place in the batch matters in (add|stack|cat)": lambda x: torch.stack([y + n for n, y in enumerate(x)]),
    "depends on a sample's place": lambda x: (x, torch.arange(len(x))),
    "size of the batch matters in div": lambda x: x / len(x),
    "size of the batch matters in mul": lambda x: x * torch.ones(len(x)).sum(),
}


@pytest.mark.parametrize("name", APART)
def test_samples_that_stay_apart_are_accepted(name):
    model, x = APART[name], torch.tensor(X)
    check(model)
    first = lambda y: y[0] if isinstance(y, tuple) else y  # noqa: E731
    torch.testing.assert_close(torch.cat([first(model(half)) for half in x.chunk(2)]), first(model(x)))


@pytest.mark.parametrize("message", MIXED)
def test_samples_that_do_not_are_refused_with_the_place(message):
    with pytest.raises(sw.Error, match=f"independent samples, but .*{message}"):
        check(MIXED[message])


@pytest.mark.parametrize("sizes", [(1,), (4,), (1, 4)])
def test_an_encoder_that_takes_the_sequence_first_is_refused_at_any_sizes(tmp_path, sizes):
    layer = seeded(lambda: nn.TransformerEncoderLayer(8, 2, 8))
    with pytest.raises(sw.Error, match="samples mix in"):
        sw.export(layer, (np.zeros((4, 3, 8), np.float32),), tmp_path / "net", batch_sizes=sizes, targets=HERE)
