"""Listing, replaying and executing plans."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import stridewise as sw
from stridewise.runtime import constants
from tests.planning.planted import Case, only


@pytest.fixture
def case():
    return Case()


def replacing(case, position, array):
    return {**case.arrays, list(case.arrays)[position]: array}


def test_every_plan_is_right_and_can_be_replayed(case):
    plans = case.graph.plans()
    assert plans[0].config == case.graph.build().config
    assert len({json.dumps(plan.config) for plan in plans}) == len(plans) >= 5
    for plan in plans:
        y = case.assert_right(plan)
        again = case.graph.build(config=json.loads(json.dumps(plan.config)))
        assert (again.engine, again.knobs, again.notes) == (plan.engine, plan.knobs, plan.notes)
        assert torch.equal(again.execute(case.arrays)[0], y)


def test_a_step_that_was_split_is_replayed_split(case):
    plan = case.graph.build(only("aten", "cpu.pointwise"))
    assert [step["engine"] for step in plan.config["steps"]] == ["aten", "cpu.pointwise"]
    again = case.graph.build(config=plan.config)
    assert again.config == plan.config
    case.assert_right(again)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda config: [config], "must be an object"),
        (lambda config: {**config, "version": 2}, "version is 2"),
        (lambda config: {**config, "steps": []}, "another graph"),
        (lambda config: {**config, "steps": config["steps"] * 2}, "another graph"),
        (lambda config: {**config, "steps": [{}]}, r"steps\[0\].operation is missing"),
        (lambda config: {**config, "steps": [config["steps"][0] | {"knobs": {"rows": 10**9}}]}, "no engine offers"),
        (lambda config: {**config, "steps": [config["steps"][0] | {"engine": "gone"}]}, "gone"),
        (lambda config: object(), "plain JSON"),
    ],
)
def test_a_wrong_config(case, spoil, message):
    with pytest.raises(sw.Error, match=message):
        case.graph.build(config=spoil(case.graph.build().config))


@pytest.mark.parametrize("engine", ["cpu.direct", "aten"])
def test_the_callers_output_and_workspace_are_used(case, engine):
    plan = case.graph.build(only(engine, "cpu.pointwise"))
    out, workspace = torch.full((1, 16, 10, 10), torch.nan), torch.full((plan.workspace_size + 64,), 255).byte()
    assert case.assert_right(plan, out=[out], workspace=workspace[: plan.workspace_size]) is out
    assert out._version > 0
    assert (workspace[: plan.workspace_size] != 255).any()
    assert (workspace[plan.workspace_size :] == 255).all()
    for offset in (1, 16):  # not aligned
        case.assert_right(plan, workspace=workspace.numpy()[offset : offset + plan.workspace_size])


class Foreign:
    """An array of another library, from before DLPack 1.0."""

    def __init__(self, array):
        self.__dlpack_device__ = array.__dlpack_device__
        self.__dlpack__ = lambda stream=None: array.__dlpack__()


@pytest.mark.parametrize("wrap", [np.asarray, Foreign])
def test_dlpack_arrays_are_not_copied(wrap):
    x, out = np.arange(-12, 12, dtype=np.float32).reshape(4, 6)[:, ::2], np.zeros((4, 3), np.float32)
    g = sw.Graph()
    X = g.tensor_like(wrap(x))
    Y = g.output(g.relu(X))
    (y,) = g.build().execute({X: wrap(x)}, out={Y: wrap(out)})
    assert X.strides == (6, 2)
    assert y.data_ptr() == out.ctypes.data
    assert np.array_equal(out, x.clip(0))


def read_only(array):
    array.flags.writeable = False
    return array


def shrunk(x, size):
    x = x.clone()
    x.untyped_storage().resize_(size)
    return x


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda x: x[:, :, :9], "has shape"),
        (lambda x: x.double(), "float64"),
        (lambda x: x.transpose(2, 3), "has strides"),
        (lambda x: x.to("meta"), "on meta"),
        (lambda x: x.to_sparse(), "sparse"),
        (lambda x: torch.complex(x, x).conj().imag, "negated"),
        (lambda x: shrunk(x, 0), "not the memory"),
        (lambda x: shrunk(x, x.nbytes - 4), "not the memory"),
        (lambda x: x.numpy()[:, ::-1], "negative strides"),
        (lambda x: x.numpy().astype(">f4"), "DLPack"),
        (lambda x: np.zeros(x.nbytes + 1, np.uint8)[1:].view(np.float32).reshape(x.shape), "aligned"),
        (lambda x: x.tolist(), "list"),
        (lambda x: None, "no array is given"),
    ],
)
def test_a_wrong_input(case, make, message):
    with pytest.raises(sw.Error, match=f"input 0.*{message}|{message}.*input 0"):
        case.graph.build().execute(replacing(case, 0, make(case.x)))


def test_wrong_keys(case):
    plan = case.graph.build()
    for arrays, message in [
        (list(case.arrays.values()), "expected a dict"),
        ({"x": case.x}, "keys must come from"),
        (Case().arrays, "another graph"),
        ({**case.arrays, case.graph._outputs[0]: case.x}, "not an input"),
    ]:
        with pytest.raises(sw.Error, match=message):
            plan.execute(arrays)


def test_a_wrong_out_or_workspace():
    case = Case(channels=16)
    plan, y = case.graph.build(), torch.empty(1, 16, 10, 10)
    big = torch.empty(plan.workspace_size + y.numel())
    for arguments, message in [
        ({"out": [y, y]}, "has 2 arrays"),
        ({"out": [y[:, :8]]}, "has shape"),
        ({"out": [y.half()]}, "float16"),
        ({"out": [y[:, :1].expand(y.shape)]}, "has strides"),
        ({"out": [case.x]}, "overlaps input 0"),
        ({"out": [y.clone().requires_grad_()]}, "requires grad"),
        ({"out": [read_only(y.clone().numpy())]}, "read-only"),
        ({"workspace": torch.empty(plan.workspace_size - 1, dtype=torch.uint8)}, "the plan needs"),
        ({"workspace": big[::2]}, "contiguous"),
        ({"workspace": big.to("meta")}, "on meta"),
        ({"workspace": big, "out": big[-y.numel() :].view(y.shape)}, r"overlaps out\[0\]"),
    ]:
        with pytest.raises(sw.Error, match=message):
            plan.execute(case.arrays, **arguments)


def test_arrays_that_are_fine(case):
    plan = case.graph.build()
    y = case.assert_right(plan)
    for x in (case.x.as_strided(case.x.shape, (1, 100, 10, 1)), torch.nn.Parameter(case.x), read_only(case.x.numpy())):
        (again,) = plan.execute(replacing(case, 0, x))
        assert torch.equal(again, y)
        assert again.data_ptr() != y.data_ptr()
        assert not again.requires_grad


def test_weights_are_read_at_every_call_unless_constant(case):
    plan = case.graph.build()
    case.assert_right(plan)
    case.w.numpy()[7, 3, 1, 1] += 5
    case.assert_right(plan)


@pytest.mark.parametrize("convert", [torch.as_tensor, np.asarray])
def test_constant_weights_are_packed_once_and_follow_writes(convert, monkeypatch):
    case, packed, run = Case(constant=True), [], constants._run
    monkeypatch.setattr(constants, "_run", lambda *arguments: packed.append(1) or run(*arguments))
    plan, case.arrays = case.graph.build(), {declared: convert(x) for declared, x in case.arrays.items()}
    case.assert_right(plan)
    case.assert_right(plan)
    assert len(packed) == 1
    case.w.mul_(2)
    case.assert_right(plan)
    case.w.numpy()[7, 3, 1, 1] += 5
    case.assert_right(plan)


@pytest.mark.parametrize("replayed", [False, True])
def test_winograd_puts_an_infinity_where_eager_does(replayed):
    case = Case(channels=16, size=16, activation=None)
    plan = next(plan for plan in case.graph.plans() if "winograd" in plan.notes)
    plan = case.graph.build(config=plan.config) if replayed else plan
    case.x[0, 2, 5, 5] = torch.inf
    out, workspace = torch.empty(1, 16, 16, 16), torch.empty(plan.workspace_size, dtype=torch.uint8)
    plan.execute(case.arrays, out=[out], workspace=workspace)
    torch.testing.assert_close(out, case.expected().float(), rtol=1e-4, atol=1e-4, equal_nan=True)


def test_a_plan_outlives_changes_to_its_graph_and_to_the_thread_count(case):
    plans, threads = case.graph.plans()[:2], torch.get_num_threads()
    case.graph.output(case.graph.relu(case.graph.tensor((3,))))
    torch.set_num_threads(threads + 1)
    try:
        for plan in plans:
            case.assert_right(plan)
    finally:
        torch.set_num_threads(threads)


def test_concurrent_calls():
    case = Case(constant=True)
    plan, inputs = case.graph.build(), [case.x * index for index in range(16)]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda x: plan.execute(replacing(case, 0, x))[0], inputs))
    assert all(torch.equal(y, plan.execute(replacing(case, 0, x))[0]) for x, y in zip(inputs, found, strict=True))


def test_profile(case):
    plan = case.graph.build()
    profile = plan.profile(case.arrays)
    assert (profile.engine, profile.workspace) == (plan.engine, plan.workspace_size)
    assert profile.milliseconds > 0


@pytest.mark.parametrize("weights", ["live", "frozen"])
def test_on_a_gpu_only_frozen_constants_are_kept(weights):
    graph = Case(constant=True).graph
    graph._ir.device = "cuda:0"
    fused = graph._freeze("build", sw.Policy(weights=weights)).fused
    assert any(value.constant for value in fused.inputs) == (weights == "frozen")
    assert set(fused.inputs) <= set(fused.readers())
