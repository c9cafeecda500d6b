"""An LSTM and its kin are saved as one operator."""

import pytest
import torch
from torch import nn
from torch.export import Dim

import stridewise as sw
from tests.engines.harness import needs_kernels
from tests.pytorch.capture.test_recurrent import Speech, Stack
from tests.saved.harness import assert_close, eager, noise, saved, seeded

pytestmark = needs_kernels


@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_one_file_takes_any_batch_and_length(tmp_path):
    net = seeded(lambda: Speech(nn.LSTM(8, 9, 2, batch_first=True, bidirectional=True, proj_size=4)))
    shapes = {"x": {0: Dim("batch"), 2: Dim("length", min=3)}}
    model = saved(tmp_path, net, (noise(2, 4, 20),), dynamic_shapes=shapes)
    for x in (noise(2, 4, 20), noise(1, 4, 3), noise(9, 4, 50)):
        assert_close(model(x), eager(net, x))


@pytest.mark.filterwarnings("ignore:The tensor attributes")
def test_an_exported_program_is_not_unrolled(tmp_path):
    net, x = seeded(Stack), noise(2, 4, 9)
    model = saved(tmp_path, torch.export.export(net, (torch.tensor(x),)), (x,))
    assert_close(model(x), eager(net, x))
    assert [step.engine for step in sw.explain(model).steps].count("cpu.recurrent") == 4


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(4, 6, batch_first=True, bidirectional=True)

    def forward(self, x):
        y, last = self.gru(x)
        return y, last.transpose(0, 1)


def test_batch_sizes_needs_the_batch_first(tmp_path):
    net, x = seeded(Tagger), noise(7, 5, 4)
    assert_close(saved(tmp_path, net, (x,), batch_sizes=(1, 4))(x), eager(net, x))
    layer = nn.GRU(4, 6).eval().requires_grad_(False)
    with pytest.raises(sw.Error, match="the samples mix in gru"):
        saved(tmp_path, lambda x: layer(x)[0], (x,), batch_sizes=(1, 4))
