"""What each operator of `Graph` computes."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.grad import conv2d_input, conv2d_weight

import stridewise as sw
from stridewise.ir.formula import ACTIVATIONS

OURS = sw.Policy(fallback=False)


def rand(*shape, last=False):
    x = torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))
    return x.movedim(1, -1).contiguous().movedim(-1, 1) if last else x


def run(describe, *tensors, policy=OURS):
    g = sw.Graph()
    declared = list(map(g.tensor_like, tensors))
    results = describe(g, *declared)
    for result in results if isinstance(results, tuple) else [results]:
        g.output(result)
    plan = g.build(policy)
    return plan.execute(dict(zip(declared, tensors, strict=True))), plan


def check(describe, eager, *tensors, policy=OURS, tolerance=1e-5):
    found, plan = run(describe, *tensors, policy=policy)
    expected, exact = (eager(*operands) for operands in (tensors, [x.double() for x in tensors]))
    expected, exact = ([item] if torch.is_tensor(item) else item for item in (expected, exact))
    for y, like, value in zip(found, expected, exact, strict=True):
        assert (y.shape, y.dtype, y.stride()) == (like.shape, like.dtype, like.stride())
        assert (y - value).norm() <= tolerance * value.norm()
    return plan


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_conv_bias_relu_is_one_step(rank, last):
    x, w, b = rand(2, 6, *[7] * rank, last=last), rand(8, 3, *[3] * rank), rand(8)
    settings, conv = {"stride": 2, "padding": 1, "groups": 2}, getattr(F, f"conv{rank}d")
    plan = check(
        lambda g, x, w, b: g.relu(g.bias(g.conv_fprop(x, w, **settings), b)),
        lambda x, w, b: conv(x, w, b, **settings).relu(),
        *(x, w, b),
    )
    assert len(plan.config["steps"]) == 1


@pytest.mark.parametrize(("padding", "pad"), [("same", (1, 2, 0, 1)), ("valid", (0,) * 4), ([(2, 0), 1], (1, 1, 2, 0))])
def test_padding(padding, pad):
    tensors = rand(1, 4, 6, 7), rand(5, 4, 2, 4)
    check(lambda g, x, w: g.conv_fprop(x, w, padding), lambda x, w: F.conv2d(F.pad(x, pad), w), *tensors)


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("settings", [{"padding": 1}, {"stride": 2, "groups": 2}, {"dilation": 2, "padding": (2, 1)}])
def test_gradients(settings, last):
    x, w = rand(2, 8, 10, 9, last=last), rand(6, 8 // settings.get("groups", 1), 3, 3, last=last)
    dy = rand(*F.conv2d(x, w, **settings).shape, last=last)

    def describe(g, X, W, DY):
        return g.conv_dgrad(DY, W, input_shape=x.shape, **settings), g.conv_wgrad(
            X, DY, filter_shape=(3, 3), **settings
        )

    def eager(x, w, dy):
        return conv2d_input(x.shape, w, dy, **settings), conv2d_weight(x, w.shape, dy, **settings)

    check(describe, eager, x, w, dy, policy=None)


def test_gradients_infer_their_shapes():
    x, w, dy = rand(1, 4, 7, 7), rand(6, 4, 3, 3), rand(1, 6, 7, 7)
    check(
        lambda g, x, w, dy: (g.conv_dgrad(dy, w, 1, stride=2), g.conv_wgrad(x, dy, 1)),
        lambda x, w, dy: (F.conv_transpose2d(dy, w, None, 2, 1), conv2d_weight(x, w.shape, dy, padding=1)),
        *(x, w, dy),
        policy=None,
    )


def test_activations():
    check(
        lambda g, x: (*(getattr(g, name)(x) for name in ACTIVATIONS), g.gelu(x, "tanh"), g.leaky_relu(x, 0.3)),
        lambda x: [*(getattr(F, name)(x) for name in ACTIVATIONS), F.gelu(x, approximate="tanh"), F.leaky_relu(x, 0.3)],
        rand(2, 3, 4, 5, last=True) * 4,
    )


def test_arithmetic():
    def describe(g, x, y, c):
        return g.add(x, y), g.div(g.sub(1, x), 4), g.mul(y, x), g.bias(g.scale(x, c), 0.5), g.bias(g.scale(x, 2), y)

    def eager(x, y, c):
        return x + y, (1 - x) / 4, y * x, x * c.view(3, 1, 1) + 0.5, x * 2 + y

    check(describe, eager, rand(2, 3, 3, 3, last=True), rand(3, 1, 3), rand(3))


@pytest.mark.parametrize(("rank", "last"), [(1, False), (2, False), (2, True), (3, True)])
def test_pools(rank, last):
    calls = [("max", 3, 2, 1), ("avg", 3, 2, 1, True, False), ("adaptive_max", 2), ("adaptive_avg", 3)]
    check(
        lambda g, x: tuple(g.pooling(x, *call) for call in calls),
        lambda x: [getattr(F, f"{mode}_pool{rank}d")(x, *arguments) for mode, *arguments in calls],
        rand(2, 5, *[8] * rank, last=last),
    )


@pytest.mark.parametrize("shape", [(6,), (4, 6), (2, 5, 6)])
def test_matmul_takes_its_bias_along_the_last_dimension(shape):
    check(
        lambda g, a, b, c: g.bias(g.gelu(g.bias(g.matmul(a, b), c)), c),
        lambda a, b, c: F.gelu(a @ b + c) + c,
        *(rand(*shape), rand(6, 5), rand(5)),
    )


def test_several_steps_and_outputs():
    def describe(g, x, w, b):
        first = g.conv_fprop(x, w, padding=1)
        second = g.bias(g.conv_fprop(g.relu(g.bias(first, b)), w, padding=1), b)
        return first, g.max_pool(g.add(second, x), 2), first, x

    def eager(x, w, b):
        first = F.conv2d(x, w, padding=1)
        return first, F.max_pool2d(F.conv2d((first + b).relu(), w, b.flatten(), padding=1) + x, 2), first, x

    check(describe, eager, rand(1, 8, 6, 6), rand(8, 8, 3, 3), rand(1, 8, 1, 1))


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16], ids=str)
def test_dtypes(dtype):
    x, w, b = (
        rand(1, 8, 6, 6).to(dtype),
        rand(8, 8, 3, 3).to(dtype),
        rand(8).to(torch.promote_types(dtype, torch.float)),
    )
    (y,), _ = run(lambda g, x, w, b: g.bias(g.conv_fprop(x, w), b), x, w, b)
    exact = F.conv2d(x.double(), w.double(), b.double())
    assert y.dtype is dtype
    assert (y - exact).norm() <= 2 * max(torch.finfo(dtype).eps, 1e-14) * exact.norm()


@pytest.mark.parametrize("taps", [1, 3])
def test_int8_is_exact_on_every_plan(taps):
    generator = torch.Generator().manual_seed(0)
    x, w = (torch.randint(-128, 128, s, generator=generator).char() for s in [(2, 37, 6, 7), (19, 37, taps, taps)])
    x[0, :, :3], x[0, :, 3:], w[0], w[1] = -128, 127, -128, 127
    exact = F.conv2d(x.long(), w.long(), padding=taps // 2)
    g = sw.Graph()
    X, W = g.tensor_like(x), g.tensor_like(w)
    y = g.conv_fprop(X, W, padding=taps // 2)
    g.output(y)
    g.output(g.scale(y, 2**-9), dtype=torch.int8)
    for plan in g.plans():
        wide, narrow = plan.execute({X: x, W: w})
        assert torch.equal(wide, exact.float()), plan
        assert torch.equal(narrow, (exact.double() / 2**9).round().clamp(-128, 127).char()), plan


def test_an_empty_batch():
    check(lambda g, x, w: g.conv_fprop(x, w), F.conv2d, rand(0, 3, 5, 5), rand(4, 3, 3, 3))


def test_an_output_takes_any_dense_strides():
    g, x = sw.Graph(), rand(2, 3, 4)
    X = g.tensor_like(x)
    g.output(g.relu(X), strides=(1, 8, 2))
    (y,) = g.build().execute({X: x})
    assert y.stride() == (1, 8, 2)
    assert torch.equal(y, x.relu())


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda g, x, w: g.conv_fprop(x, g.tensor((8, 3, 3, 3))), RuntimeError, "expects 3 input channels"),
        (lambda g, x, w: g.conv_fprop(x, g.tensor((8, 4, 3))), RuntimeError, "same rank"),
        (lambda g, x, w: g.conv_fprop(x, g.tensor((8, 4, 9, 9))), RuntimeError, "larger than input"),
        (lambda g, x, w: g.conv_fprop(x, w, stride=0), RuntimeError, "must be positive"),
        (lambda g, x, w: g.conv_fprop(x, w, padding=-1), RuntimeError, "negative"),
        (lambda g, x, w: g.conv_fprop(x, w, padding=1.5), TypeError, "padding"),
        (lambda g, x, w: g.conv_fprop(x, w, padding=(1, 1, 1)), RuntimeError, "padding"),
        (lambda g, x, w: g.conv_fprop(x, w, "same", 2), RuntimeError, "stride 1"),
        (lambda g, x, w: g.conv_fprop(x, g.cast(w, torch.float64)), RuntimeError, "must be the same"),
        (lambda g, x, w: g.conv_fprop(x, torch.ones(8, 4, 3, 3)), TypeError, "tensor_like"),
        (lambda g, x, w: g.conv_fprop(x, sw.Graph().tensor(w.shape)), ValueError, "another graph"),
        (lambda g, x, w: g.conv_dgrad(x, w, input_shape=(9, 9)), RuntimeError, "but loss is"),
        (lambda g, x, w: g.conv_dgrad(x, w, input_shape=(2, 4, 8, 8)), RuntimeError, "input_shape"),
        (lambda g, x, w: g.conv_wgrad(x, x, filter_shape=(3, 3)), RuntimeError, "but loss is"),
        (lambda g, x, w: g.conv_wgrad(x, g.tensor((1, 4, 2, 2)), stride=2), RuntimeError, "give filter_shape"),
        (lambda g, x, w: g.bias(x, g.tensor((6,))), RuntimeError, "each channel"),
        (lambda g, x, w: g.add(x, w), RuntimeError, "6"),
        (lambda g, x, w: g.add(x, "1"), TypeError, "str"),
        (lambda g, x, w: g.relu(g.cast(x, torch.int8)), RuntimeError, "floating-point"),
        (lambda g, x, w: g.matmul(x, w), RuntimeError, "cannot be multiplied"),
        (lambda g, x, w: g.max_pool(x, 7), RuntimeError, "larger than"),
        (lambda g, x, w: g.pooling(x, "min", 2), ValueError, "mode"),
        (lambda g, x, w: g.tensor((2,), dtype=torch.complex64), RuntimeError, "complex64"),
        (lambda g, x, w: g.tensor((-2,)), RuntimeError, "negative"),
        (lambda g, x, w: g.tensor_like(torch.ones(2, device="meta")), RuntimeError, "meta"),
        (lambda g, x, w: g.tensor_like([1.0]), TypeError, "__dlpack__"),
        (lambda g, x, w: g.output(x, strides=(0, 0, 0, 1)), RuntimeError, "gaps or overlaps"),
        (lambda g, x, w: g.build(), ValueError, "no output"),
        (lambda g, x, w: g.output(x) and g.build({"tune": True}), TypeError, "Policy"),
    ],
)
def test_mistakes(mistake, error, message):
    g = sw.Graph()
    with pytest.raises(error, match=message) as raised:
        mistake(g, g.tensor((1, 4, 6, 6)), g.tensor((4, 4, 3, 3)))
    assert isinstance(raised.value, sw.Error)
