"""A warm inference call does no work in Python for each weight, and skips AOTAutograd only where that is idle."""

import sys

import pytest
import torch
from torch import nn

import stridewise as sw
from tests.engines.harness import needs_kernels

pytestmark = needs_kernels


@pytest.fixture(autouse=True)
def _no_grad_and_no_earlier_graphs():
    torch.compiler.reset()
    with torch.no_grad():
        yield
    torch.compiler.reset()  # a graph without guards would serve other tests' models


def functions_called(fast, *inputs):
    """The file of each Python function that a warm call enters."""
    files = []
    fast(*inputs), fast(*inputs)
    sys.setprofile(lambda frame, event, _: files.append(frame.f_code.co_filename) if event == "call" else None)
    try:
        fast(*inputs)
    finally:
        sys.setprofile(None)
    return files


def is_wrapped(files):
    return any("runtime_wrappers" in file for file in files)


@pytest.mark.parametrize("autocast", [False, True])
def test_the_python_of_a_call_does_not_grow_with_the_model(autocast):
    calls, x = [], torch.randn(2, 8)
    for depth in (1, 12):
        model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(depth))).eval()
        with torch.autocast("cpu", enabled=autocast):
            calls.append(functions_called(sw.compile(model), x))
    assert len(calls[0]) == len(calls[1])
    assert not is_wrapped(calls[1])


def writes_its_input(x):
    return x.add_(1) * 2


def returns_a_view_of_its_input(x):
    return x.t(), x * 2


def returns_its_result_twice(x):
    y = x * 2
    return y, y.t()


def turns_gradients_on(x):
    y = x * 2
    torch.set_grad_enabled(True)
    return y


def has_a_call_of_atens(x):
    return (x * 2).cumprod(1).exp(), x.shape[0]


@pytest.mark.parametrize(
    "function",
    [writes_its_input, returns_a_view_of_its_input, returns_its_result_twice, turns_gradients_on, has_a_call_of_atens],
)
def test_what_the_wrappers_do_is_still_done(function):
    def observe(run):
        x = torch.arange(6.0).view(2, 3) / 9
        with torch.no_grad():
            results = run(x)
            mode = torch.is_grad_enabled()
        tensors = [x, *(y for y in (results if isinstance(results, tuple) else [results]) if torch.is_tensor(y))]
        storages = [y.untyped_storage().data_ptr() for y in tensors]
        return tensors, [storages.index(storage) for storage in storages], int(mode)

    fast = sw.compile(function)
    for _ in range(2):
        torch.testing.assert_close(observe(fast), observe(function))


def test_autocast_does_not_reach_into_a_graph_that_turned_it_off():
    def function(a):
        with torch.autocast("cpu", enabled=False):
            return torch.linalg.matrix_power(a, 2) + torch.addbmm(a, a[None], a[None])

    with torch.autocast("cpu"):
        torch.testing.assert_close(sw.compile(function)(a := torch.randn(5, 5)), function(a))


def test_a_graph_that_turns_gradients_off_records_none():
    model = nn.Linear(4, 4)
    fast = sw.compile(torch.no_grad()(lambda x: model(x) + model.bias.cumprod(0)))
    with torch.enable_grad():
        assert not fast(torch.ones(2, 4)).requires_grad


def test_without_dynamos_guards_on_modules_weights_are_still_followed():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.ReLU()).eval(), torch.randn(2, 4)
    options = {"guard_filter_fn": torch.compiler.skip_guard_on_all_nn_modules_unsafe}
    fast = torch.compile(model, backend="stridewise", options=options)
    for change in (
        lambda: None,
        lambda: model[0].weight.mul_(2),
        lambda: setattr(model[0], "weight", nn.Parameter(torch.randn(4, 4).t())),
    ):
        change()
        torch.testing.assert_close(fast(x), model(x))


def test_a_swapped_module_or_parameter_is_followed():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4)).eval(), torch.randn(2, 4)
    fast = sw.compile(model)
    for change in (
        lambda: None,
        lambda: model.__setitem__(0, nn.Linear(4, 4).eval()),
        lambda: model.__setitem__(1, nn.Tanh().eval()),
        lambda: setattr(model[2], "bias", nn.Parameter(torch.ones(4))),
        lambda: setattr(model[2], "weight", model[0].weight),
    ):
        change()
        torch.testing.assert_close(fast(x), model(x))
