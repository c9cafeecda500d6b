import gc
import weakref

import pytest
import torch
import torch.distributed as dist

import stridewise as sw
from stridewise.distributed import DGCMomentum
from tests.distributed.ranks import on_ranks
from tests.distributed.reference import Reference
from tests.distributed.training import (
    SETTINGS,
    assert_replicas_equal,
    distributed,
    loss,
    network,
    train,
    weights,
    with_hook,
    with_optimizer,
)

RAMP = dict(sparsity=(0.2, 0.75, 0.95), rampup_begin_step=2, rampup_step=5)  # 0.2 is too dense to gather
RULES = [
    dict(momentum=0.9, weight_decay=0.01),
    dict(momentum=0.8, nesterov=True, weight_decay=0.001, regularization="l1", clip_norm=0.2),
]


def simulate(steps, lr, **options):
    """The weights after training all ranks in this process, by the reference."""
    model, ranks = network(torch.float64), range(dist.get_world_size())
    states = {
        p: [Reference(**options, world_size=len(ranks), dense_below=400) for _ in ranks] for p in model.parameters()
    }
    for step in range(steps):
        grads = [torch.autograd.grad(loss(model, step, rank), list(states)) for rank in ranks]
        for index, (param, references) in enumerate(states.items()):
            total = sum(references[rank].send(grads[rank][index], param, step) for rank in ranks)
            param.data -= lr * torch.from_numpy(total).view(param.shape) / len(ranks)
            if step < options["rampup_begin_step"]:  # momentum SGD has one velocity, that of the mean gradient
                velocity = sum(reference.u for reference in references) / len(ranks)
                for reference in references:
                    reference.u = velocity
    return weights(model)


@on_ranks(1, 2, 3)
def test_training_follows_the_formulas_in_any_memory_format():
    for rule in RULES:
        expected = simulate(10, 0.05, **rule, **RAMP)
        for memory_format, as_view in ((torch.contiguous_format, False), (torch.channels_last, True)):
            options = dict(ddp_options={"gradient_as_bucket_view": as_view}, **rule, **RAMP)
            model, optimizer = with_optimizer(network(torch.float64, memory_format), lr=0.05, **options)
            train(model, optimizer, range(10), set_to_none=not as_view)
            torch.testing.assert_close(weights(model), expected, rtol=0, atol=1e-12)
            assert_replicas_equal(model)

            model, _ = with_hook(network(torch.float64, memory_format), **options)
            train(model, torch.optim.SGD(model.parameters(), 0.05), range(10), set_to_none=not as_view)
            torch.testing.assert_close(weights(model), expected, rtol=0, atol=1e-12)


@on_ranks(2, 3)
def test_replicas_stay_bit_identical():
    for dtype in (torch.float32, torch.bfloat16):
        model, optimizer = with_optimizer(network(dtype), **RULES[1], **RAMP)
        for step in range(12):
            before = weights(model)
            train(model, optimizer, [step])
            assert_replicas_equal(model)
            assert not torch.equal(weights(model), before)


@on_ranks(2, 3)
def test_before_the_ramp_it_is_momentum_sgd():
    """With groups and a scheduler that changes the momentum too. Only three ranks can differ in the order of a sum."""

    def groups(model):
        params = list(model.parameters())
        return [{"params": params[::2], "weight_decay": 0.01}, {"params": params[1::2], "nesterov": True}]

    net, plain = network(), distributed()
    model, ours = with_optimizer(net, params=groups(net), rampup_begin_step=8, clip_norm=1e-3)
    for ddp, optimizer in ((model, ours), (plain, torch.optim.SGD(groups(plain), 0.1, momentum=0.9))):
        train(ddp, optimizer, range(8), torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.1, 0.03], total_steps=10))
    tolerance = 0 if dist.get_world_size() == 2 else 1e-6
    torch.testing.assert_close(weights(model), weights(plain), rtol=0, atol=tolerance)
    assert ours.compression_ratio == 1


@on_ranks(2)
def test_frozen_foreign_and_added_parameters():
    net, plain = network(), distributed()
    net[0].requires_grad_(False)
    model, optimizer = with_optimizer(net, params=[*net[0].parameters(), *net[5].parameters()])
    loss(plain, 0).backward()
    optimizer.step(lambda: loss(model, 0).backward())
    assert torch.equal(net[0].weight, plain.module[0].weight) and torch.equal(net[3].weight, plain.module[3].weight)
    assert torch.equal(net[3].weight.grad, plain.module[3].weight.grad)  # for another optimizer to use

    optimizer.add_param_group({"params": net[3].parameters(), "lr": 0.01})
    train(model, optimizer, [1])
    assert 205 <= net[3].weight.grad.count_nonzero() <= 410
    with pytest.raises(sw.Error, match="not in the DDP model"):
        optimizer.add_param_group({"params": [torch.zeros(3, requires_grad=True)]})
    assert len(optimizer.param_groups) == 2


@on_ranks(2, 3)
def test_bad_set_up_raises_on_every_rank():
    model, last = distributed(), dist.get_rank() == dist.get_world_size() - 1
    everywhere = [{"lr": -1}, {"dense_below": -1}, {"grad_scaler": 2.0}, {"params": []}, {"rampup_begin_step": 0.5}]
    for options in everywhere:
        with pytest.raises(sw.Error, match=next(iter(options))[:5]):
            DGCMomentum(model, **options)
    on_one_rank = [
        ({"momentum": 2.0}, "momentum must be"),
        ({"momentum": 0.5}, "configured differently: momentum"),
        ({"lr": 0.2}, "configured differently: lr"),
        ({"sparsity": [0.99]}, "configured differently: sparsity"),
        ({"dense_below": 0}, "configured differently: dense_below"),
        ({"params": model.module[0].parameters()}, "configured differently: the group of 3.weight"),
        ({"grad_scaler": torch.amp.GradScaler("cpu")}, "configured differently: the loss scale"),
    ]
    for options, message in on_one_rank:
        with pytest.raises(ValueError, match=message):
            DGCMomentum(model, **options if last else {})
    with pytest.raises(TypeError, match="DistributedDataParallel"):
        DGCMomentum(model.parameters())
    with pytest.raises(NotImplementedError, match="sparse"):
        DGCMomentum(distributed(torch.nn.Embedding(5, 5, sparse=True)))

    train(model, DGCMomentum(model, **SETTINGS), range(2))  # the failures left nothing behind
    assert_replicas_equal(model)
    with pytest.raises(sw.Error, match="already has a communication hook"):
        DGCMomentum(model)


@on_ranks(1)
def test_state_is_freed_with_the_model():
    model, optimizer = with_optimizer()
    train(model, optimizer, range(2))
    reference = weakref.ref(optimizer)
    del model, optimizer
    gc.collect()
    assert reference() is None


@on_ranks(2)
def test_parameters_frozen_after_ddp_wait_until_they_are_thawed():
    """With nothing held back and no momentum, DGC is SGD."""
    model, plain = (distributed(find_unused_parameters=True) for _ in range(2))
    for ddp in (model, plain):
        ddp.module[0].requires_grad_(False)
        optimizer = (
            torch.optim.SGD(ddp.parameters(), 0.1)
            if ddp is plain
            else DGCMomentum(ddp, momentum=0.0, sparsity=[0.0], dense_below=400)
        )
        train(ddp, optimizer, range(2))
        assert torch.equal(ddp.module[0].weight, network()[0].weight)
        ddp.module[0].requires_grad_()
        ddp.module[3].requires_grad_(False)
        train(ddp, optimizer, range(2, 4))
    torch.testing.assert_close(weights(model), weights(plain))


@on_ranks(2)
def test_freezing_and_thawing_that_ddp_cannot_follow_are_named():
    model = distributed()
    model.module[3].requires_grad_(False)
    with pytest.raises(sw.Error, match=r"3\.weight was frozen after.*find_unused_parameters"):
        DGCMomentum(model)
    model, optimizer = with_optimizer(model.module)
    model.requires_grad_()
    with pytest.raises(sw.Error, match=r"3\.weight was frozen when.*drift"):
        train(model, optimizer, [0])
