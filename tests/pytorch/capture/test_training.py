"""Training loops behave as in eager."""

import copy
import weakref

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import stridewise as sw
from stridewise.pytorch.capture.region import Region
from tests.engines.harness import needs_kernels
from tests.pytorch.capture.support import assert_trains_like_eager, noise

pytestmark = needs_kernels
STRICT = sw.Policy(fallback=False)


class Net(nn.Module):
    def __init__(self, dropout=0.0, checkpointed=False):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 16, 3, bias=False), nn.BatchNorm2d(16), nn.ReLU(True), nn.MaxPool2d(2))
        self.block = nn.Sequential(nn.Conv2d(16, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16), nn.ReLU6(True))
        self.head = nn.Sequential(nn.Dropout(dropout), nn.Linear(16, 5))
        self.checkpointed = checkpointed

    def forward(self, x):
        x = self.stem(x)
        x = x + (checkpoint(self.block, x, use_reentrant=False) if self.checkpointed else self.block(x))
        return self.head(x.mean((2, 3)))


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()
    torch.manual_seed(0)


def batch(size=4, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(size, 3, 18, 18, generator=generator), torch.randint(5, (size,), generator=generator)


def loss_of(forward, size=4, seed=0):
    x, labels = batch(size, seed)
    return F.cross_entropy(forward(x), labels)


def assert_as_in_eager(routine, model=None, policy=STRICT, tolerance=1e-4):
    """`routine(forward, model)` leaves the same gradients, weights and buffers."""
    model = model or Net()
    reference = copy.deepcopy(model)
    for forward, module in ((sw.compile(model, policy), model), (reference, reference)):
        torch.manual_seed(1)
        routine(forward, module)
    pairs = list(zip(model.state_dict().values(), reference.state_dict().values(), strict=True))
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        assert (ours.grad is None) == (theirs.grad is None)
        pairs += [(ours.grad, theirs.grad)] * (theirs.grad is not None)
    for ours, theirs in pairs:
        assert (ours.dtype, ours.stride()) == (theirs.dtype, theirs.stride())
        assert (ours - theirs).double().norm() <= tolerance * theirs.double().norm()


def one_step(forward, model):
    loss_of(forward).backward()


def test_accumulation_two_forwards_and_a_retained_graph():
    def routine(forward, model):
        loss_of(forward).backward()
        first, second = loss_of(forward, seed=1), loss_of(forward, seed=2)
        first.backward(retain_graph=True)
        (first + second).backward()

    assert_as_in_eager(routine)


def test_epochs_with_a_smaller_last_batch_loader_workers_and_evaluation():
    def routine(forward, model):
        optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
        for _ in range(2):
            model.train()
            for x, labels in DataLoader(TensorDataset(*batch(7)), batch_size=4, num_workers=1):
                optimizer.zero_grad()
                F.cross_entropy(forward(x), labels).backward()
                optimizer.step()
            model.eval()
            with torch.no_grad():
                scores.append(forward(batch()[0]))

    scores = []
    assert_as_in_eager(routine)
    torch.testing.assert_close(scores[:2], scores[2:], rtol=1e-4, atol=1e-4)


def test_frozen_layers_and_frozen_statistics():
    model = Net()
    model.stem[0].requires_grad_(False)
    model.block[1].requires_grad_(False).eval()
    model.stem[1].eval()
    assert_as_in_eager(one_step, model)


def test_dropout_draws_eagers_mask():
    assert_as_in_eager(one_step, Net(dropout=0.4))


def test_activation_checkpointing():
    model = Net(checkpointed=True)
    model.block[1].eval()  # eager would update the running statistics twice
    assert_as_in_eager(one_step, model)


def test_saved_tensors_may_be_moved_by_hooks():
    def routine(forward, model):
        with torch.autograd.graph.saved_tensors_hooks(lambda x: x.contiguous().clone(), lambda x: x):
            loss = loss_of(forward)
        loss.backward()

    assert_as_in_eager(routine, policy=sw.Policy())


def test_bfloat16_autocast_is_as_close_to_float64_as_eager():
    def gradient(model, forward, dtype=torch.float32):
        x, labels = batch(16)
        with torch.autocast("cpu", torch.bfloat16, enabled=dtype is torch.float32):
            y = forward(x.to(dtype))
        grads = torch.autograd.grad(F.cross_entropy(y.to(dtype), labels), list(model.parameters()))
        assert y.dtype is not torch.float32 and all(grad.dtype is dtype for grad in grads)
        return torch.cat([grad.flatten() for grad in grads])

    model = Net()
    wide = copy.deepcopy(model).double()
    exact = gradient(wide, wide, torch.float64)
    ours, eager = ((gradient(model, f) - exact).norm() for f in (sw.compile(model, STRICT), model))
    assert ours <= 2 * eager


def test_distributed_data_parallel(tmp_path):
    dist.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        model = Net()
        reference = copy.deepcopy(model)
        fast = sw.compile(nn.parallel.DistributedDataParallel(model))
        for seed in range(2):
            loss_of(fast, seed=seed).backward()
            loss_of(reference, seed=seed).backward()
    finally:
        dist.destroy_process_group()
    grads = [[p.grad for p in module.parameters()] for module in (model, reference)]
    torch.testing.assert_close(*grads, rtol=1e-4, atol=1e-5)


def test_two_deterministic_runs_give_identical_weights():
    def train(model):
        forward = sw.compile(model, sw.Policy(deterministic=True, fallback=False))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for seed in range(4):
            optimizer.zero_grad()
            loss_of(forward, 32, seed).backward()
            optimizer.step()
        return model.state_dict()

    model = Net()
    torch.testing.assert_close(train(copy.deepcopy(model)), train(model), rtol=0, atol=0)


def saved_by(forward):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        loss_of(forward)
    return list({x.data_ptr(): x for x in saved}.values())


def test_norms_and_activations_are_recomputed_and_the_rest_is_saved_channels_last():
    model = Net()
    ours, eager = ([x for x in saved_by(f) if x.shape == (4, 16, 16, 16)] for f in (sw.compile(model), model))
    assert (len(ours), len(eager)) == (1, 2)
    assert ours[0].stride(1) == 1
    torch.testing.assert_close(ours[0], eager[0])  # what the norm was given


@pytest.mark.parametrize("excluded", [(), ("cpu.direct", "cpu.depthwise")])
def test_convolutions_take_the_sums_of_batch_norms(excluded, monkeypatch):
    monkeypatch.setattr("stridewise.ir.passes.training._SMALLEST", 1)
    layers = nn.Conv2d(3, 20, 1), nn.Conv2d(20, 20, 3, 2, 1, groups=20), nn.Conv2d(20, 8, 1)
    model = nn.Sequential(*(part for x in layers for part in (x, nn.BatchNorm2d(x.out_channels), nn.SiLU())))
    x, options = noise(2, 3, 6, 30) + 3, sw.Policy(exclude_engines=excluded, fallback=False).as_options()
    plain = copy.deepcopy(model)
    assert_trains_like_eager(model, (x,), tolerance=3e-4, options=options)
    plain(x)
    torch.testing.assert_close(list(model.buffers()), list(plain.buffers()))
    steps = sw.explain(torch.compile(model, backend="stridewise", options=options), x, train=True).steps
    apart = [step for step in steps if step.engine == "cpu.reduce" and "batch_norm" in step.ops[-1]]
    assert len(apart) == (6 if excluded else 1)


def test_a_backward_pass_frees_saved_tensors_as_it_goes(monkeypatch):
    monkeypatch.setattr("stridewise.pytorch.capture.training.backward_cuts._SMALLEST", 1)
    made, alive, call = [], [], Region.__call__

    def watched(region, *args):
        alive.append(sum(storage() is not None for storage in made))
        results = call(region, *args)
        if not made:
            made.extend(weakref.ref(y.untyped_storage()) for y in results if y.ndim == 4)
        return results

    monkeypatch.setattr(Region, "__call__", watched)
    assert_as_in_eager(one_step)
    assert alive[1] == len(made) and alive[-1] <= 1


def test_functional_gradients_run_on_our_kernels_and_differentiate_again():
    shapes = (2, 2, 5, 4), (3, 2, 3, 3), (3,)
    leaves = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]

    def function(x, w, bias):
        return sw.functional.avg_pool2d(sw.functional.fused_conv(x, w, bias, activation="silu", padding=1), 2)

    y = function(*leaves)
    with torch.profiler.profile() as profile:
        y.backward(torch.ones_like(y))
    assert not [event.name for event in profile.events() if event.name.endswith("_backward")]
    assert torch.autograd.gradcheck(function, leaves, fast_mode=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(function, leaves, fast_mode=True)
