"""An LSTM and its kin run on our kernel. Where they cannot, the layers around them still do."""

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import stridewise as sw
from tests.engines.harness import needs_kernels
from tests.pytorch.capture.support import assert_trains_like_eager, aten_calls, noise

pytestmark = needs_kernels


class Speech(nn.Module):
    def __init__(self, recurrence, width=8):
        super().__init__()
        self.conv, self.recurrence, self.head = nn.Conv1d(4, 8, 3), recurrence, nn.Conv1d(width, 3, 1)

    def forward(self, x):
        self.recurrence.flatten_parameters()
        y, state = self.recurrence(self.conv(x).relu().transpose(1, 2))
        return self.head(y.transpose(1, 2)), y, state


class Stack(nn.Module):
    """A graph break inside a loop would cost the whole function."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(4, 8, 3)
        self.layers = nn.ModuleList([nn.GRU(8, 8), nn.RNN(8, 4, bidirectional=True), nn.LSTM(8, 6, 2, bias=False)])

    def forward(self, x):
        x = self.conv(x).permute(2, 0, 1)
        for layer in self.layers:
            x = layer(x)[0]
        return x


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(
    "make",
    [
        lambda: Speech(nn.LSTM(8, 8, batch_first=True)),
        lambda: Speech(nn.LSTM(8, 9, 2, batch_first=True, bidirectional=True, proj_size=4)),
        Stack,
    ],
)
def test_inference_is_one_graph_for_any_length(make):
    model = make().eval()
    fast = torch.compile(model, backend="stridewise", fullgraph=True, dynamic=True, options={"fallback": False})
    with torch.no_grad():
        torch.testing.assert_close(fast(noise(2, 4, 20)), model(noise(2, 4, 20)), check_stride=True)
        x = noise(3, 4, 31)
        with torch.compiler.set_stance("fail_on_recompile"):
            torch.testing.assert_close(fast(x), model(x), check_stride=True)
        assert not {"convolution", "lstm", "gru", "rnn_tanh"} & aten_calls(fast, x)


@torch.no_grad()
def test_states_are_carried_and_weights_are_live():
    model, x, state = nn.LSTM(4, 8, 2, bidirectional=True).eval(), noise(3, 4), (noise(4, 8), -noise(4, 8))
    fast = sw.compile(model, sw.Policy(fallback=False))
    for weight in (model.weight_hh_l1_reverse, model.weight_ih_l0, model.bias_hh_l0, model.bias_ih_l1_reverse, x):
        y, following = fast(x, state)
        torch.testing.assert_close((y, following), model(x, state), check_stride=True)
        weight.data[-1] += 1
        state = following


@torch.no_grad()
def test_cells():
    cells = nn.ModuleList([nn.LSTMCell(4, 6), nn.GRUCell(6, 5), nn.RNNCell(5, 3, nonlinearity="relu")])

    def step(x, h):
        first, memory = cells[0](x, (h, -h))
        return memory, cells[2](cells[1](first))

    inputs = noise(2, 4), noise(2, 6)
    torch.testing.assert_close(sw.compile(step, sw.Policy(fallback=False))(*inputs), step(*inputs), check_stride=True)


@torch.no_grad()
def test_no_steps_are_refused_as_in_eager():
    with pytest.raises(RuntimeError, match="at least one step"):
        sw.compile(nn.GRU(4, 8))(noise(0, 2, 4))


def test_explain_says_that_training_stays_on_aten():
    report = sw.explain(Speech(nn.LSTM(8, 8, batch_first=True)), noise(2, 4, 5), train=True)
    assert any("runs on ATen with gradients" in warning for warning in report.warnings)


@pytest.mark.parametrize("kind", [nn.LSTM, pytest.param(nn.GRU, marks=pytest.mark.slow)])
def test_training(kind):
    model, x = Speech(kind(8, 8, 2, batch_first=True, dropout=0.5)), noise(2, 4, 12)
    assert_trains_like_eager(model, (x,))
    fast = sw.compile(model)
    fast(x)[0].sum().backward()
    assert not {"convolution", "convolution_backward"} & aten_calls(lambda: fast(x)[0].sum().backward())


@pytest.mark.slow
def test_training_where_no_graph_break_is_allowed():
    assert_trains_like_eager(Speech(nn.GRU(8, 8, batch_first=True)), (noise(2, 4, 5),), fullgraph=True)


def test_training_with_the_loop_in_a_method_of_its_own():
    class Apart(Stack):
        def recur(self, x):
            for layer in self.layers:
                x = layer(x)[0]
            return x

        def forward(self, x):
            return self.recur(self.conv(x).permute(2, 0, 1))

    model, x = Apart(), noise(2, 4, 12)
    fast = sw.compile(model)
    torch.testing.assert_close(fast(x), model(x))
    assert "convolution" not in aten_calls(fast, x)


@torch.no_grad()
def test_packed_sequences_and_autocast():
    conv, lstm, x = nn.Conv1d(4, 8, 3), nn.LSTM(8, 8), noise(2, 4, 12)

    def packed(x):
        return pad_packed_sequence(lstm(pack_padded_sequence(conv(x).permute(2, 0, 1), [10, 7]))[0])[0]

    torch.testing.assert_close(sw.compile(packed)(x), packed(x))
    model = Speech(nn.GRU(8, 8, batch_first=True)).eval()
    with torch.autocast("cpu", dtype=torch.bfloat16):
        torch.testing.assert_close(sw.compile(model)(x), model(x), rtol=0.03, atol=0.03)


@torch.no_grad()
def test_other_backends_are_left_as_they_were():
    sw.compile(nn.ReLU())
    with pytest.raises(RuntimeError, match="RNN, GRU, or LSTM"):
        torch.compile(Stack(), backend="eager", fullgraph=True)(noise(2, 4, 12))
