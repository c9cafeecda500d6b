"""What a DDP communication hook has to survive."""

import copy
import threading
from contextlib import contextmanager, nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import stridewise as sw
from stridewise.distributed.agreement import agree
from tests.distributed.ranks import on_ranks
from tests.distributed.training import (
    assert_replicas_equal,
    buffers,
    distributed,
    flat,
    from_all_ranks,
    loss,
    network,
    train,
    weights,
    with_hook,
    with_optimizer,
)


def assert_conserved(state, param, applied, produced):
    """Without momentum, what was applied and what the ranks still hold add up to the gradients they produced."""
    held = from_all_ranks(state.state[param]["residual"]).mean(0)
    torch.testing.assert_close(applied + held, from_all_ranks(produced).mean(0), rtol=0, atol=1e-12)


@on_ranks(2, 3)
def test_nothing_is_lost_when_buckets_are_rebuilt():
    local = network(torch.float64, torch.channels_last)
    model = distributed(copy.deepcopy(local))
    state, layouts = sw.distributed.DGCState(model, sparsity=[0.95], dense_below=0), []

    def recording(state, bucket):
        layouts[-1].append([param.numel() for param in bucket.parameters()])
        return sw.distributed.dgc_hook(state, bucket)

    model.register_comm_hook(state, recording)
    applied = {param: 0 for param in model.parameters()}
    for step in range(5):
        layouts.append([])
        model.zero_grad()
        loss(model, step).backward()
        loss(local, step).backward()
        applied = {param: total + param.grad for param, total in applied.items()}
    assert layouts[0] != layouts[-1] and len(layouts[-1]) > 1
    for param, twin in zip(model.parameters(), local.parameters(), strict=True):
        assert_conserved(state, param, applied[param], twin.grad)


@on_ranks(2)
def test_works_under_adam():
    model, state = with_hook()
    optimizer, first = torch.optim.Adam(model.parameters(), 0.01), loss(network(), 0)
    train(model, optimizer, [0] * 30)
    assert loss(model, 0) < first / 4 and state.steps == 30
    assert_replicas_equal(model)


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.trunk, self.branch = nn.Linear(30, 30).double(), nn.Linear(30, 30).double()

    def forward(self, x, branch):
        return (self.trunk(x) + (self.branch(x) if branch else 0)).square().mean()


@on_ranks(2, 3)
def test_unused_parameters_keep_their_residual():
    for set_to_none in (True, False):
        local, applied = Branches(), 0
        model, state = with_hook(
            Branches(), {"find_unused_parameters": True, "gradient_as_bucket_view": not set_to_none}
        )
        param = model.module.branch.weight
        torch.manual_seed(dist.get_rank())
        for users in ([], [0, 1, 2], [], [], [0], [], [1]):
            arguments = torch.randn(4, 30).double(), dist.get_rank() in users
            model.zero_grad(set_to_none)
            model(*arguments).backward()
            local(*arguments).backward()
            applied = applied + (0 if param.grad is None else param.grad)
            assert users or param.grad is None or not param.grad.any()
        assert_conserved(state, param, applied, local.branch.weight.grad)


@on_ranks(2)
def test_static_graph_and_an_unused_parameter():
    results = []
    for options in ({"static_graph": True}, {"find_unused_parameters": True}):
        model, optimizer = with_optimizer(Branches(), options, weight_decay=0.1)
        torch.manual_seed(dist.get_rank())
        for _ in range(4):
            optimizer.zero_grad()
            model(torch.randn(4, 30).double(), False).backward()
            optimizer.step()
        assert torch.equal(model.module.branch.weight, Branches().branch.weight)
        results.append(weights(model))
    assert torch.equal(*results)


@pytest.mark.parametrize("given", [True, False])
@on_ranks(2, 3)
def test_an_overflow_on_one_rank_skips_the_step_on_all(given):
    """Scales are powers of two, so the run must equal an unscaled one that never saw the bad batches."""
    options = dict(momentum=0.9, nesterov=True, weight_decay=0.01, clip_norm=0.5, rampup_begin_step=2)
    for make in (with_optimizer, with_hook):
        scaler = torch.amp.GradScaler("cpu", growth_interval=2)
        (model, state), (plain, plain_state) = make(grad_scaler=scaler if given else None, **options), make(**options)
        optimizer, plain_optimizer = (
            owner if make is with_optimizer else torch.optim.SGD(ddp.parameters(), 0.1)
            for ddp, owner in ((model, state), (plain, plain_state))
        )
        overflows = {1: model.module[3].weight, 3: model.module[0].weight, 5: model.module[0].bias}
        overflows[8] = model.module[5].weight
        for step in range(11):
            optimizer.zero_grad()
            value = loss(model, step)
            if step in overflows and dist.get_rank() == 1:
                value = value + overflows[step].flatten()[3] * torch.inf
            scaler.scale(value).backward()
            scaler.step(optimizer)
            scaler.update()
        train(plain, plain_optimizer, [step for step in range(11) if step not in overflows])
        assert torch.equal(weights(model), weights(plain)) and torch.equal(buffers(state), buffers(plain_state))
        assert state.steps == 7 and scaler.get_scale() != 65536


@on_ranks(2)
def test_a_loop_that_skips_a_bad_step_itself_goes_on():
    for make in (with_optimizer, with_hook):
        model, state = make(momentum=0.9)
        optimizer = state if make is with_optimizer else torch.optim.SGD(model.parameters(), 0.1)
        (loss(model, 0) * (torch.inf if dist.get_rank() else 1)).backward()
        assert not any(param.grad.isfinite().all() for param in model.parameters())
        train(model, optimizer, range(1, 3))
        assert weights(model).isfinite().all() and buffers(state).isfinite().all()
        assert_replicas_equal(model)


@on_ranks(2)
def test_accumulation_under_no_sync_is_one_step():
    (model, optimizer), (whole, whole_optimizer) = (with_optimizer(network(torch.float64)) for _ in range(2))
    for step in range(0, 8, 2):
        optimizer.zero_grad()
        for part, context in enumerate((model.no_sync(), nullcontext())):
            with context:
                loss(model, step + part).backward()
        optimizer.step()
        whole_optimizer.zero_grad()
        (loss(whole, step) + loss(whole.module, step + 1)).backward()
        whole_optimizer.step()
    torch.testing.assert_close(weights(model), weights(whole), rtol=0, atol=1e-12)
    assert optimizer.steps == 4 and optimizer.bytes_sent == whole_optimizer.bytes_sent


@on_ranks(2)
def test_accumulation_without_no_sync_warns_and_loses_nothing():
    for as_view in (False, True):
        local = network(torch.float64)
        model, state = with_hook(network(torch.float64), {"gradient_as_bucket_view": as_view})
        with pytest.warns(sw.StridewiseWarning, match="no_sync"):
            for step in range(4):
                loss(model, step).backward()
                loss(local, step).backward()
        assert_conserved(state, model.module[3].weight, model.module[3].weight.grad, local[3].weight.grad)
        assert state.steps == 1


@on_ranks(2)
def test_uneven_inputs_under_join():
    model, optimizer = with_optimizer(sparsity=[0.5, 0.95], rampup_step=6)
    with model.join():
        train(model, optimizer, range(2 + 3 * dist.get_rank()))
    assert optimizer.steps == 5
    assert_replicas_equal(model)


@pytest.mark.parametrize("divide", [True, False])
@on_ranks(3)
def test_join_divides_as_plain_ddp_does(divide):
    """With nothing held back and no momentum, DGC is SGD."""
    plain, (hooked, _) = distributed(), with_hook(sparsity=[0.0])
    compressed, optimizer = with_optimizer(lr=0.1, momentum=0.0, sparsity=[0.0])
    for model in (plain, hooked, compressed):
        stepping = optimizer if model is compressed else torch.optim.SGD(model.parameters(), lr=0.1)
        with model.join(divide_by_initial_world_size=divide):
            train(model, stepping, range(1 + 2 * dist.get_rank()))
        torch.testing.assert_close(weights(model), weights(plain))


def test_settings_are_gathered_on_the_models_device():
    events = []

    @contextmanager
    def device_index(index):
        events.append(index)
        yield
        events.append("restored")

    def gather(outcomes, outcome, group):
        events.append("gathered")
        outcomes[:] = [outcome]

    with mock.patch.object(torch.accelerator, "device_index", device_index):
        with mock.patch.object(dist, "all_gather_object", gather):
            agree(mock.Mock(size=lambda: 1), torch.device("cuda:1"), dict)
    assert events == [1, "gathered", "restored"]


@on_ranks(2)
def test_collectives_start_per_bucket_during_the_backward_pass():
    """They start on autograd's thread, from the hook's body: started from callbacks, they would race on gloo."""
    model, optimizer = with_optimizer(dense_below=0)
    train(model, optimizer, range(2))
    events, gather = [], dist.all_gather

    def recording(*args, **kwargs):
        assert kwargs["async_op"] and threading.current_thread() is threading.main_thread()
        events.append("gather")
        return gather(*args, **kwargs)

    model.module[0].weight.register_hook(lambda _: events.append("first layer"))
    with mock.patch.object(dist, "all_gather", recording):
        train(model, optimizer, [2])
    assert 1 < events.count("gather") < len(list(model.parameters())) / 2
    assert events[0] == "gather" and events[-2:] == ["first layer", "gather"]
    assert flat(param.grad for param in model.parameters()).any()


@on_ranks(1)
def test_a_state_of_another_model_is_refused():
    model = distributed()
    model.register_comm_hook(sw.distributed.DGCState(distributed()), sw.distributed.dgc_hook)
    with pytest.raises(sw.Error, match="another model"):
        loss(model, 0).backward()


@on_ranks(2)
def test_the_model_can_be_copied_but_the_state_stays_with_the_original():
    for make in (with_optimizer, with_hook):
        model, state = make()
        loss(model, 0).backward()
        assert torch.equal(weights(copy.deepcopy(model)), weights(model))
        with pytest.raises(sw.Error, match="belongs to no model"):
            copy.deepcopy(state).state_dict()
