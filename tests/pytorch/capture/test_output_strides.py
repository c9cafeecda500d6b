"""Strides and aliasing of compiled outputs."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import stridewise as sw
from stridewise.pytorch.capture import output_strides
from tests.pytorch.programs import assert_like_eager, random_program

LAST = torch.channels_last


@pytest.fixture(autouse=True)
def _fresh():
    torch.compiler.reset()
    torch.manual_seed(0)


@pytest.fixture
def shadow_runs(monkeypatch):
    runs, real = [], output_strides.eager_outcome
    monkeypatch.setattr(output_strides, "eager_outcome", lambda *args: runs.append(1) or real(*args))
    return runs


def images(*shape):
    return torch.randn(shape).to(memory_format=LAST)


def check(function, *args, **options):
    assert_like_eager(sw.compile(function, fullgraph=True, **options)(*args), function(*args), args)


def misjudged(x):
    """Channels last in eager, like `x`, and contiguous to FakeTensor."""
    return torch.copysign(x, torch.ones(x.shape))


PROGRAMS = {
    "input itself": lambda x: (x, x + 1),
    "idle conversions": lambda x: (x.float(), x.contiguous(memory_format=LAST), x * 2),
    "idle dropout": lambda x: (F.dropout(x, 0.5, training=False), F.dropout(x, 0.0), x + 1),
    "views of the input": lambda x: (x[1:, 1], x.transpose(0, 2), x.expand(2, *x.shape), x.flatten(2), x.relu()),
    "copies of the input": lambda x: (x.clone(), x * 1, x + 0, x.reshape(-1), torch.cat([x]), F.pad(x, (0, 0))),
    "one result twice": lambda x: ((y := x.relu()), y, y.clone(), x.relu()),
    "views of a result": lambda x: ((y := x.relu())[1], y[:, 1:], y.permute(3, 2, 1, 0)),
    "broadcast result": lambda x: misjudged(x).contiguous()[:, :1].expand(-1, 4, -1, -1),
    "contiguous": lambda x: ((y := misjudged(x)), y.contiguous(), y.contiguous(memory_format=LAST)),
    "contiguous, then more": lambda x: misjudged(x).contiguous().relu() + 1,
    "reshape": lambda x: ((y := misjudged(x)), y.reshape(2, -1), y.permute(0, 2, 3, 1).reshape(2, -1)),
    "views of a dropped copy": lambda x: ((y := misjudged(x).contiguous())[0], y[:, 1], y.view(-1)),
    "write to a dropped copy": lambda x: ((y := misjudged(x)), y.contiguous().neg_(), y.flatten(1).mul_(2)),
    "needless copy": lambda x: ((y := F.logsigmoid(x)), y.contiguous(), y.reshape(2, -1)[1]),
    "in place on 1x1 images": lambda x: F.adaptive_avg_pool2d(x, 1).relu_(),
    "in place on a slice": lambda x: (x + 1)[..., ::2].mul_(2),
    "operators without a rule": lambda x: (x.sort(1).values.flatten(2), x.tril().reshape(2, -1), x[:, [0, 2]].relu()),
    "time-major max pool": lambda x: F.max_pool1d(x[:, :, 0], 2),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_strides_and_aliasing_are_eagers(name):
    check(PROGRAMS[name], images(2, 3, 4, 5))


@pytest.mark.parametrize("seed", range(10))
def test_random_programs(seed):
    program, _, x = random_program(seed)
    check(program, x)


def unaligned(*shape):
    data = torch.randn(shape)
    return torch.frombuffer(bytearray(1) + data.numpy().tobytes(), dtype=data.dtype, offset=1).view(shape)


ODD_INPUTS = {
    "permuted": lambda: torch.randn(6, 2, 7, 3).permute(1, 3, 0, 2),
    "sliced": lambda: torch.randn(2, 6, 7, 15)[:, ::2, 1:, 1::2],
    "expanded": lambda: torch.randn(1, 3, 1, 7).expand(2, 3, 6, 7),
    "overlapping": lambda: torch.randn(2, 3, 12).unfold(2, 7, 1),
    "offset": lambda: torch.randn(253)[1:].view(2, 3, 6, 7),
    "unaligned": lambda: unaligned(2, 3, 6, 7),
    "empty": lambda: images(0, 3, 6, 7),
}


@pytest.mark.parametrize("kind", ODD_INPUTS)
def test_odd_inputs_run_on_our_kernels(kind):
    def layers(x, w):
        return F.conv2d(x, w, padding=1), F.max_pool2d(x, 2), x.sigmoid(), x[:, 1:]

    check(layers, ODD_INPUTS[kind](), torch.randn(4, 3, 3, 3), policy=sw.Policy(fallback=False))


def test_one_graph_serves_inputs_at_other_offsets():
    def function(x):
        return x[1:], x * 2

    compiled, storage = sw.compile(function, fullgraph=True), torch.randn(40)
    for offset in (0, 5, 3):
        x = storage[offset : offset + 12].view(3, 4)
        assert_like_eager(compiled(x), function(x), [x])


def test_a_write_to_an_input_is_seen_and_returned():
    def function(x):
        return x.relu_(), x + 1

    x = images(2, 3, 1, 1)
    copy = x.clone()
    actual = sw.compile(function, fullgraph=True)(x)
    assert actual[0] is x
    assert_like_eager(actual, function(copy))


@pytest.mark.parametrize("name", ["reshape", "broadcast result", "views of a dropped copy", "needless copy"])
@pytest.mark.parametrize("dynamic", [False, True])
def test_gradients_pass_through_restrided_outputs(name, dynamic):
    def gradient(function, x):
        outputs = function(x)
        outputs = [outputs] if isinstance(outputs, torch.Tensor) else outputs
        return torch.autograd.grad(sum((i + 1) * y.sin().sum() for i, y in enumerate(outputs)), x)

    x = images(2, 3, 4, 5).requires_grad_()
    torch.testing.assert_close(
        gradient(sw.compile(PROGRAMS[name], fullgraph=True, dynamic=dynamic), x), gradient(PROGRAMS[name], x)
    )


def test_checkpointing_does_not_see_the_shadow_run(shadow_runs):
    function, x = PROGRAMS["contiguous, then more"], images(2, 3, 4, 5).requires_grad_()
    actual = checkpoint(sw.compile(function, fullgraph=True), x, use_reentrant=False)
    torch.testing.assert_close(torch.autograd.grad(actual.sum(), x), torch.autograd.grad(function(x).sum(), x))
    assert shadow_runs == [1]


def test_a_float_that_changes_between_calls():
    def function(x, scale):
        return (misjudged(x) * scale).contiguous()

    compiled, x = sw.compile(function, fullgraph=True), images(2, 3, 4, 5)
    for scale in (0.5, 1.5, 2.5):
        assert_like_eager(compiled(x, scale), function(x, scale))


@pytest.mark.parametrize(
    "context", [torch.inference_mode, lambda: torch.autocast("cpu")], ids=["inference", "autocast"]
)
def test_corrections_under_a_context(context):
    with context():
        check(PROGRAMS["contiguous"], images(2, 3, 4, 5))


def test_the_shadow_run_has_no_side_effects(shadow_runs):
    def function(x, total):
        total += 1
        return misjudged(x).contiguous(), torch.rand(3)

    x, total = images(2, 3, 4, 5), torch.zeros(2)
    compiled = sw.compile(function, fullgraph=True)
    torch.manual_seed(1)
    actual = compiled(x, total)
    torch.manual_seed(1)
    assert_like_eager(actual, function(x, torch.zeros(2)))
    assert total.tolist() == [1, 1] and shadow_runs == [1]


def test_a_correction_is_worked_out_once_for_all_sizes(shadow_runs):
    function = PROGRAMS["contiguous"]
    compiled = sw.compile(function, fullgraph=True, dynamic=True)
    for shape in [(2, 3, 4, 5), (4, 3, 6, 7), (2, 3, 4, 5)]:
        x = images(*shape)
        assert_like_eager(compiled(x), function(x), [x])
    assert len(shadow_runs) == 1


def test_a_graph_found_harmless_is_checked_again_only_for_new_sizes_of_one(shadow_runs):
    def function(x):
        return F.avg_pool2d(x, 2).contiguous()

    compiled = sw.compile(function, fullgraph=True, dynamic=True)
    for shape in [(2, 3, 8, 10), (4, 3, 6, 7), (5, 6, 9, 4)]:
        x = images(*shape)
        assert_like_eager(compiled(x), function(x))
    assert len(shadow_runs) == 1
    x = images(4, 5, 2, 3)
    assert_like_eager(compiled(x), function(x))
    assert len(shadow_runs) == 2


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, LAST])
@pytest.mark.parametrize("head", [[], [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(), nn.Linear(4, 2)]])
def test_ordinary_models_need_no_shadow_run(head, memory_format, shadow_runs):
    body = [nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.MaxPool2d(2)]
    model = nn.Sequential(*body, *head).eval().to(memory_format=memory_format)
    with torch.no_grad():
        check(model, torch.randn(1, 3, 8, 8).to(memory_format=memory_format))
    assert not shadow_runs
