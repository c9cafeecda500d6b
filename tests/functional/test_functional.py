"""`sw.functional` against `torch.nn.functional`: values, strides, gradients, errors, and the modes it runs under."""

import collections
import inspect

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

import stridewise as sw
from stridewise.errors import AllocationError
from stridewise.functional import execute
from tests.engines.harness import needs_kernels

pytestmark = [needs_kernels, pytest.mark.filterwarnings("ignore:Using padding='same'")]
S, OURS = sw.functional, sw.Policy(fallback=False)


class T(tuple):
    """The shape of a tensor argument."""

    def __new__(cls, *shape):
        return super().__new__(cls, shape)


CALLS = [
    ("conv1d", T(2, 4, 9), T(6, 2, 4), T(6), 1, "same", 1, 2),
    ("conv2d", T(2, 3, 6, 7), T(4, 3, 3, 2), None, (2, 1), 1),
    ("conv3d", T(2, 3, 4, 4), T(4, 1, 2, 2, 2), T(4), 1, "valid", 1, 2),
    ("conv_transpose1d", T(4, 5), T(4, 2, 3), T(2), 2, 1, 1),
    ("conv_transpose2d", T(2, 4, 3, 3), T(4, 1, 2, 3), T(2), 2, 0, 0, 2, (1, 2)),
    ("conv_transpose3d", T(1, 2, 2, 3, 2), T(2, 3, 2, 2, 2), None, 2),
    ("avg_pool1d", T(2, 3, 9), 3, 2, 1, True, False),
    ("avg_pool2d", T(2, 3, 6, 7), (2, 3), None, 1, False, True, 5),
    ("avg_pool3d", T(2, 4, 4, 5), 2),
    ("max_pool1d", T(2, 3, 9), 2, 1, 1, 2),
    ("max_pool2d", T(2, 3, 6, 7), 3, 2, 1, 1, True, True),
    ("max_pool3d", T(1, 2, 4, 4, 5), 2),
    ("adaptive_avg_pool1d", T(3, 4), 7),
    ("adaptive_avg_pool2d", T(2, 3, 5, 7), (None, 3)),
    ("adaptive_avg_pool3d", T(2, 3, 2, 3, 4), 1),
    ("adaptive_max_pool1d", T(2, 3, 7), 3, True),
    ("adaptive_max_pool2d", T(2, 3, 5, 7), (2, None)),
    ("adaptive_max_pool3d", T(1, 2, 3, 4, 5), 2),
    ("group_norm", T(2, 6, 3, 4), 2, T(6), T(6)),
    ("instance_norm", T(2, 3, 4, 5), None, None, T(3), T(3)),
    ("weight_norm", T(4, 3, 5), T(1, 3, 1), 1),
    ("pad", T(2, 3, 4, 5), (1, -2, 0, 3), "constant", 1.5),
    ("pad", T(2, 3, 4, 5), (1, 2, 3, 0), "reflect"),
    ("pad", T(3, 4, 5), (2, 1), "replicate"),
    ("pad", T(2, 3, 4, 5), (2, 1, -1, 2), "circular"),
    ("interpolate", T(2, 3, 5), None, 1.7, "nearest"),
    ("interpolate", T(2, 3, 4, 5), (7, 3), None, "bilinear", True),
    ("interpolate", T(1, 2, 2, 3, 3), None, 2, "trilinear"),
    ("interpolate", T(2, 3, 5, 5), 3, None, "area"),
    ("prelu", T(2, 3, 4, 5), T(3)),
    ("glu", T(2, 4, 3, 5), 1),
    ("channel_shuffle", T(2, 6, 3, 4), 2),
    ("pixel_shuffle", T(2, 8, 3, 2), 2),
    ("pixel_unshuffle", T(2, 3, 4, 6), 2),
    ("scaled_dot_product_attention", T(2, 2, 3, 4), T(2, 2, 5, 4), T(2, 2, 5, 4), T(3, 5)),
]
calls = pytest.mark.parametrize("call", CALLS, ids=[call[0] for call in CALLS])


def eager(name):
    return torch._weight_norm if name == "weight_norm" else getattr(F, name)


def tensors(args, dtype=torch.float64, last=False, **options):
    torch.manual_seed(0)

    def make(shape):
        x = torch.randn(shape).to(dtype=dtype, **options)
        return x.movedim(1, -1).contiguous().movedim(-1, 1) if last and x.ndim > 2 else x

    return [make(arg) if isinstance(arg, T) else arg for arg in args]


def test_every_function_is_covered():
    assert {call[0] for call in CALLS} == set(S.__all__) - {"fused_conv"}


@pytest.mark.parametrize("name", ["group_norm", "instance_norm", "pad", "interpolate", "glu", "adaptive_avg_pool2d"])
def test_signature(name):
    ours, theirs = (inspect.signature(getattr(module, name)).parameters.values() for module in (S, F))
    assert [(p.name, p.default) for p in ours] == [(p.name, p.default) for p in theirs]


@calls
@pytest.mark.parametrize("last", [False, True])
def test_values_and_strides(call, last):
    name, *args = tensors(call, last=last)
    with sw.use(OURS):
        torch.testing.assert_close(getattr(S, name)(*args), eager(name)(*args), check_stride=True)


@calls
def test_first_and_second_derivatives(call):
    name, *args = tensors(call)
    args = [arg.requires_grad_() if isinstance(arg, torch.Tensor) else arg for arg in args]
    assert torch.autograd.gradcheck(getattr(S, name), args, fast_mode=True)
    assert torch.autograd.gradgradcheck(getattr(S, name), args, fast_mode=True)


@calls
def test_autocast_gives_eagers_dtype(call):
    dtype = torch.float32 if call[0].startswith(("conv", "prelu")) else torch.bfloat16
    name, *args = tensors(call, dtype)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(getattr(S, name)(*args), eager(name)(*args), rtol=0.03, atol=0.06)


def test_meta_tensors():
    for name, *args in (tensors(call, device="meta") for call in CALLS):
        with sw.use(OURS):
            torch.testing.assert_close(getattr(S, name)(*args), eager(name)(*args))


def test_tracing_sees_torchs_operators():
    prepared = [tensors(call) for call in CALLS]

    def everything(module):
        return [getattr(module, name)(*args) for name, *args in prepared]

    torch.testing.assert_close(torch.compile(everything, backend="eager", fullgraph=True)(S), everything(S))
    x, w = tensors([T(1, 2, 4, 4), T(3, 2, 1, 1)])
    for mode in ("real", "fake"):
        traced = make_fx(lambda x, w: S.conv2d(x, w), tracing_mode=mode)(x, w)
        torch.testing.assert_close(traced(x + 1, w), F.conv2d(x + 1, w))


def test_transforms_and_other_dtypes_fall_back_unless_forbidden():
    x, w = tensors([T(3, 1, 2, 4, 4), T(3, 2, 1, 1)])
    for function in (
        lambda m: torch.vmap(lambda one: m.conv2d(one, w))(x),
        lambda m: m.conv2d(x[0].cfloat(), w.cfloat()),
        lambda m: m.interpolate(x[0], 2, mode="bilinear", antialias=True),
    ):
        torch.testing.assert_close(function(S), function(F))
        with sw.use(OURS), pytest.raises(sw.NoPlanError, match="fallback=False"):
            function(S)


@pytest.mark.parametrize(
    "call",
    [
        ("conv2d", T(1, 4, 5, 5), T(2, 3, 3, 3)),
        ("conv2d", T(5, 5), T(2, 3, 3, 3)),
        ("conv2d", T(1, 3, 5, 5), None),
        ("conv2d", T(1, 3, 5, 5), T(2, 3, 3, 3), None, 1.5),
        ("conv2d", T(1, 3, 5, 5), T(2, 3, 3, 3), None, 2, "same"),
        ("conv2d", T(1, 3, 5, 5), T(2, 3, 3, 3), None, (1, 1, 1)),
        ("conv_transpose1d", T(1, 3, 5), T(3, 2, 3), None, 2, 0, 2),
        ("avg_pool2d", T(2, 0, 5, 5), 2),
        ("avg_pool2d", T(5, 5), 2),
        ("avg_pool3d", T(1, 1, 2, 5, 5), 3, 1, 1),
        ("max_pool1d", T(1, 2, 5), 2, 1, 2),
        ("adaptive_avg_pool2d", T(1, 2, 5, 5), (2, -1)),
        ("group_norm", T(2, 6, 3), 4),
        ("instance_norm", T(2, 3, 1)),
        ("pad", T(1, 2, 3), (3, 0), "reflect"),
        ("pad", T(1, 2, 3), (1, 1), "mirror"),
        ("interpolate", T(1, 2, 3), 4, 2.0),
        ("interpolate", T(1, 2, 3), 4, None, "bilinear"),
        ("prelu", T(2, 3), T(2)),
        ("glu", T(2, 3), 1),
        ("glu", T(2, 4), 2),
    ],
    ids=lambda call: call[0],
)
def test_errors_have_eagers_type(call):
    name, *args = tensors(call)
    with pytest.raises((RuntimeError, TypeError, ValueError, IndexError)) as expected:
        eager(name)(*args)
    with pytest.raises(expected.type) as raised:
        getattr(S, name)(*args)
    assert isinstance(raised.value, sw.Error)


def test_weights_are_read_at_every_call():
    x, w = tensors([T(1, 16, 8, 8), T(16, 16, 3, 3)], torch.float32)
    S.conv2d(x, w)
    w.numpy()[3, 5, 1, 1] += 7
    torch.testing.assert_close(S.conv2d(x, w), F.conv2d(x, w), rtol=1e-4, atol=1e-4)


def test_one_plan_for_each_signature_and_policy_up_to_a_limit(monkeypatch):
    plans = collections.OrderedDict()
    monkeypatch.setattr(execute, "_plans", plans)
    monkeypatch.setattr(execute, "MAX_PLANS", 3)
    for kernel_size in (2, (2,), [2]):
        S.max_pool1d(torch.randn(1, 2, 8), kernel_size)
    assert len(plans) == 1
    with sw.use(sw.Policy(exclude_engines=("cpu.pool",), fallback=False)), pytest.raises(sw.NoPlanError):
        S.max_pool1d(torch.randn(1, 2, 8), 2)
    for length in range(9, 14):
        S.max_pool1d(torch.randn(1, 2, length), 2)
    assert len(plans) == 3


def test_a_result_may_be_overwritten_before_backward():
    x, w = (t.requires_grad_() for t in tensors([T(1, 2, 6, 6), T(3, 2, 3, 3)]))
    ours, theirs = (torch.autograd.grad(m.max_pool2d(m.conv2d(x, w).relu_(), 2).exp_().sum(), (x, w)) for m in (S, F))
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("use_input_stats", [False, True])
def test_instance_norm_updates_its_running_statistics(use_input_stats):
    results = []
    for module in (S, F):
        x, mean, variance, w = tensors([T(2, 3, 4, 5), T(3), T(3), T(3)], last=True)
        y = module.instance_norm(x.requires_grad_(), mean, variance.abs_(), w, None, use_input_stats, 0.3)
        results.append((y, mean, variance, *torch.autograd.grad(y.sin().sum(), x)))
    torch.testing.assert_close(*results)


def test_group_norm_keeps_the_variance_under_a_large_mean():
    x = tensors([T(2, 8, 20, 20)], torch.float32, last=True)[0] + 1000
    torch.testing.assert_close(S.group_norm(x, 2), F.group_norm(x.double(), 2).float(), rtol=0, atol=5e-4)


@pytest.mark.parametrize(
    "call",
    [
        ("adaptive_avg_pool1d", T(1, 2, 5), 10**15),
        ("adaptive_max_pool3d", T(1, 2, 5, 5, 5), 10**5),
        ("adaptive_avg_pool2d", T(1, 2, 5, 5), 2**40),
        ("interpolate", T(1, 2, 5), 10**15),
        ("interpolate", T(1, 2, 5, 5), 10**8),
        ("pad", T(1, 2, 5), (0, 10**15), "replicate"),
        ("conv2d", T(1, 2, 5, 5), T(2, 2, 3, 3), None, 1, 10**7),
        ("conv_transpose2d", T(1, 2, 5, 5), T(2, 2, 3, 3), None, 10**7),
    ],
    ids=lambda call: call[0],
)
def test_an_output_too_large_to_allocate(call):
    name, *args = tensors(call)
    with pytest.raises(AllocationError):
        getattr(S, name)(*args)


@pytest.mark.slow
def test_more_than_two_to_the_31_elements():
    """Needs 10 GB. The input repeats along its length, except for a peak whose position overflows 32 bits."""
    period, length = 4096, 2**31 + 2**20
    (tile,) = tensors([T(1, 1, period)], torch.bfloat16)
    x = tile.repeat(1, 1, length // period)
    x[..., -3] = 9
    tail, w = x[..., -period:], torch.tensor([[[0.5, -2.0]]], dtype=x.dtype)
    with sw.use(OURS):
        for function in (
            lambda m, x: m.avg_pool1d(x, 4),
            lambda m, x: m.max_pool2d(x.view(1, 1, -1, 64), 2).flatten(2),
            lambda m, x: m.conv1d(x, w.to(x.dtype), stride=8),
            lambda m, x: m.prelu(x, w[0, 0, :1].to(x.dtype)),
        ):
            y, first, last = function(S, x), *(function(F, part.float()).bfloat16() for part in (tile, tail))
            torch.testing.assert_close(y[..., -last.numel() :], last)
            assert all(
                torch.equal(part, part[:1].expand_as(part)) for part in y.view(-1, first.numel())[:-1].split(4096)
            )
            torch.testing.assert_close(y[..., -2 * first.numel() : -first.numel()], first)
            del y
        peak, position = S.adaptive_max_pool1d(x, 1, return_indices=True)
    assert (peak.item(), position.item()) == (9, length - 3)


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() == "DEFAULT", reason="this ATen build rounds otherwise")
@pytest.mark.parametrize(("extent", "size"), [(2, 41), (2, 47), (4, 82)])
def test_nearest_exact_on_the_boundary_of_two_inputs(extent, size):
    x = torch.arange(float(extent)).reshape(1, 1, extent)
    expected = F.interpolate(x, size, mode="nearest-exact")
    assert torch.equal(S.interpolate(x, size, mode="nearest-exact"), expected)
