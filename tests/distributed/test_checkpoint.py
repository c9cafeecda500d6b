import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

import stridewise as sw
from tests.distributed.ranks import on_ranks
from tests.distributed.training import (
    buffers,
    distributed,
    from_all_ranks,
    network,
    through_a_file,
    train,
    weights,
    with_hook,
    with_optimizer,
)

OPTIONS = dict(momentum=0.9, nesterov=True, weight_decay=0.01, sparsity=[0.2, 0.95], rampup_begin_step=3, rampup_step=6)


def start(make, dtype):
    model, owner = make(network(dtype, torch.channels_last), **OPTIONS)
    return model, owner, owner if make is with_optimizer else torch.optim.SGD(model.parameters(), 0.1)


@on_ranks(2, 3)
def test_a_resumed_run_equals_an_unbroken_one():
    """From the dense phase, the first compressed step, the all-reduced stage of the ramp and the gathered one."""
    for make, dtype in ((with_optimizer, torch.float32), (with_optimizer, torch.bfloat16), (with_hook, torch.float32)):
        model, owner, optimizer = start(make, dtype)
        checkpoints = {}
        for step in range(9):
            if step in (1, 3, 4, 7):
                state = owner.full_state_dict() if step == 4 else owner.state_dict()
                checkpoints[step] = through_a_file((model.state_dict(), state))
            train(model, optimizer, [step])
        for step, (model_state, state) in checkpoints.items():
            resumed, resumed_owner, resumed_optimizer = start(make, dtype)
            resumed.load_state_dict(model_state)
            resumed_owner.load_state_dict(state)
            train(resumed, resumed_optimizer, range(step, 9))
            assert torch.equal(weights(resumed), weights(model)) and torch.equal(buffers(resumed_owner), buffers(owner))
            assert resumed_owner.traffic == owner.traffic


@on_ranks(3)
def test_another_world_size_keeps_the_means():
    pair = dist.new_group([1, 2])
    model, optimizer = with_optimizer(lr=0.03)
    train(model, optimizer, range(4))
    everyone = from_all_ranks(buffers(optimizer))
    assert not torch.equal(everyone[0], everyone[1])
    own = optimizer.state_dict()
    for full in [through_a_file(optimizer.full_state_dict(per_rank)) for per_rank in (True, False)]:
        if dist.get_rank() == 0:
            continue
        smaller, resumed = with_optimizer(ddp_options={"process_group": pair})
        with pytest.raises(sw.errors.FormatError, match="full_state_dict"):
            resumed.load_state_dict(own)
        resumed.load_state_dict(full)
        torch.testing.assert_close(buffers(resumed), everyone.mean(0))
        assert resumed.steps == 4 and resumed.param_groups[0]["lr"] == 0.03
        train(smaller, resumed, [4])


@on_ranks(2)
def test_a_checkpoint_that_does_not_fit_changes_nothing():
    model, optimizer = with_optimizer()
    train(model, optimizer, range(2))
    good, before = through_a_file(optimizer.state_dict()), buffers(optimizer)
    narrow = {name: tensor[:1] for name, tensor in good["state"][4].items()}
    (group,) = good["param_groups"]
    theirs = {
        name.replace(f"rank_{dist.get_rank()}", f"rank_{1 - dist.get_rank()}"): x
        for name, x in good["state"][4].items()
    }
    cases = [
        (torch.optim.SGD(model.parameters()).state_dict(), "DGC state_dict"),
        (None, "DGC state_dict"),
        (good | {"param_groups": [group | {"dgc": group["dgc"] | {"version": 3}}]}, "version 3"),
        (good | {"dgc": {"version": 1}}, "damaged"),
        (good | {"state": good["state"] | {4: theirs}}, "holds only momentum_buffer.rank_"),
        (good | {"state": good["state"] | {4: narrow}}, "parameter 4"),
        (good | {"state": good["state"] | {8: {}}}, "8 parameters"),
        (good | {"param_groups": [group, group | {"params": []}]}, "groups"),
    ]
    for state, message in cases:
        with pytest.raises(sw.errors.FormatError, match=message):
            optimizer.load_state_dict(state)
    assert torch.equal(buffers(optimizer), before) and optimizer.steps == 2
    with pytest.raises(sw.errors.FormatError, match="would be lost"):
        sw.distributed.DGCMomentum(distributed(), dense_below=10**6).load_state_dict(good)


def stateful(model, owner):
    """What `dcp` saves and loads by the objects' own methods."""
    return {"model": model, "dgc": owner}, lambda: None


def by_name(model, optimizer, **options):
    """The same through torch's `get_state_dict`, with what to call after loading."""
    options = StateDictOptions(**options)
    state = dict(zip(("model", "optim"), get_state_dict(model, optimizer, options=options), strict=True))
    return state, lambda: set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optim"], options=options
    )


def flattened(model, optimizer):
    return by_name(model, optimizer, flatten_optimizer_state_dict=True, cpu_offload=True)


ROUTES = [(with_optimizer, by_name), (with_optimizer, flattened), (with_optimizer, stateful), (with_hook, stateful)]


@on_ranks(2)
def test_torchs_distributed_checkpoint_resumes_exactly(tmp_path):
    for number, (make, route) in enumerate(ROUTES):
        unsaved, _, optimizer = start(make, torch.bfloat16)
        train(unsaved, optimizer, range(7))
        model, owner, optimizer = start(make, torch.bfloat16)
        for step in range(7):
            if step in (0, 2, 5):
                dcp.save(route(model, owner)[0], checkpoint_id=tmp_path / f"{number}-{step}")
            train(model, optimizer, [step])
        assert torch.equal(weights(model), weights(unsaved))
        for step in (0, 2, 5):
            resumed, resumed_owner, resumed_optimizer = start(make, torch.bfloat16)
            state, finish = route(resumed, resumed_owner)
            dcp.load(state, checkpoint_id=tmp_path / f"{number}-{step}")
            finish()
            train(resumed, resumed_optimizer, range(step, 7))
            assert torch.equal(weights(resumed), weights(model)) and torch.equal(buffers(resumed_owner), buffers(owner))
            assert (resumed_owner.steps, resumed_owner.traffic) == (7, owner.traffic)


@on_ranks(3)
def test_torchs_distributed_checkpoint_in_another_world_size(tmp_path):
    pair, everyone = dist.new_group([0, 1]), dist.group.WORLD
    for number, (make, route) in enumerate(ROUTES):
        for before, after in ((everyone, pair), (pair, everyone), (everyone, everyone)):
            path, mean = tmp_path / f"{number}-{before is pair}-{after is pair}", [None]
            if before is everyone or dist.get_rank() < 2:
                model, owner = make(ddp_options={"process_group": before}, momentum=0.9)
                train(model, owner if make is with_optimizer else torch.optim.SGD(model.parameters()), range(3))
                dcp.save(route(model, owner)[0], checkpoint_id=path, process_group=before)
                dist.all_reduce(total := buffers(owner), group=before)
                mean = [total / before.size()]
            dist.broadcast_object_list(mean)
            if after is everyone or dist.get_rank() < 2:
                resumed, resumed_owner = make(ddp_options={"process_group": after})
                state, finish = route(resumed, resumed_owner)
                if before is not after:
                    with pytest.raises(dcp.CheckpointException, match=f"Missing key.*_of_{after.size()}"):
                        dcp.load(state, checkpoint_id=path, process_group=after)
                dcp.load(state, checkpoint_id=path, process_group=after, planner=sw.distributed.DGCLoadPlanner())
                finish()
                torch.testing.assert_close(buffers(resumed_owner), buffers(owner) if before is after else mean[0])
                assert resumed_owner.steps == 3
