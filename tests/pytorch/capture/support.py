"""A comparison of training steps with eager's."""

import copy

import torch
from torch import nn
from torch.utils._pytree import tree_leaves


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def _step(forward, owner, args):
    args = [x.detach().requires_grad_(x.is_floating_point()) for x in args]
    torch.manual_seed(1)
    outputs = tree_leaves(forward(*args))
    sum((y * noise(*y.shape)).sum() for y in outputs if y.requires_grad).backward()
    return outputs, [x.grad for x in (*args, *getattr(owner, "parameters", list)())]


def assert_trains_like_eager(model, *calls, backend="stridewise", tolerance=1e-4, **settings):
    """Each call is a tuple of arguments. Its outputs, their strides and all gradients are eager's."""
    plain = copy.deepcopy(model) if isinstance(model, nn.Module) else model
    fast = torch.compile(model, backend=backend, **settings)
    for args in calls:
        actual, expected = _step(fast, model, args), _step(plain, plain, args)
        torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True)
        assert [y.stride() for y in actual[0]] == [y.stride() for y in expected[0]]


def aten_calls(function, *args):
    """The names of the ATen operators that one call runs."""
    with torch.profiler.profile() as profile:
        function(*args)
    return {event.name.removeprefix("aten::") for event in profile.events()}
