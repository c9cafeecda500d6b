import dataclasses
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import stridewise as sw
from stridewise import engines
from stridewise.planning import filters, policy
from stridewise.tuning.planner import settings
from tests.planning.planted import Case, Planted, only, right


@pytest.mark.parametrize(
    ("field", "value", "error"),
    [
        ("tune", 1, TypeError),
        ("fallback", None, TypeError),
        ("deterministic", "yes", TypeError),
        ("allow_tf32", 0, TypeError),
        ("float32_precision", "medium", ValueError),
        ("float32_precision", True, TypeError),
        ("benchmark_limit", -1, ValueError),
        ("benchmark_limit", None, TypeError),
        ("workspace_limit", -1, ValueError),
        ("workspace_limit", 1e6, TypeError),
        ("workspace_limit", True, TypeError),
        ("exclude_notes", 3, TypeError),
        ("exclude_engines", ["aten", None], TypeError),
        ("errata", 3, TypeError),
    ],
)
def test_a_wrong_field_is_named(field, value, error):
    with pytest.raises(error, match=field) as raised:
        sw.Policy(**{field: value})
    assert isinstance(raised.value, sw.Error)


def test_a_policy_is_a_value():
    spelt = [sw.Policy(exclude_notes=notes, workspace_limit=np.int64(8)) for notes in ("fft", ["fft"], {"fft"})]
    assert set(spelt) == {sw.Policy(exclude_notes=("fft",), workspace_limit=8)}
    with pytest.raises(dataclasses.FrozenInstanceError):
        spelt[0].tune = True


def test_a_misspelt_name_is_pointed_out(case):
    with pytest.warns(sw.StridewiseWarning, match="did you mean 'winograd'"):
        sw.Policy(exclude_notes=["Winograd"])
    with pytest.warns(sw.StridewiseWarning, match="did you mean 'aten'"):
        case.graph.build(sw.Policy(exclude_engines=["ATen"]))


def test_use_is_per_thread_and_reaches_a_graph(case):
    seen = []
    with sw.use(only("aten")) as inner:
        thread = threading.Thread(target=lambda: seen.append(policy.current()))
        thread.start()
        thread.join()
        assert policy.current() is inner
        assert case.graph.build().engine == "aten"
    assert seen == [policy.current()] == [sw.Policy()]


@pytest.mark.parametrize(
    ("note", "fields", "taken"),
    [
        ("fft", {}, True),
        ("fft", {"exclude_notes": ["fft"]}, False),
        ("down_convert_inputs", {}, False),
        ("down_convert_inputs", {"allow_notes": ["down_convert_inputs"]}, True),
        ("down_convert_inputs", {"allow_notes": "down_convert_inputs", "exclude_notes": "down_convert_inputs"}, False),
        ("nondeterministic", {}, True),
        ("nondeterministic", {"deterministic": True}, False),
        ("tf32", {}, False),
        ("tf32", {"allow_tf32": True}, True),
        ("fft", {"exclude_engines": ["planted"]}, False),
        ("fft", {"workspace_limit": 128}, True),
        ("fft", {"workspace_limit": 127}, False),
    ],
)
def test_filters(plant, case, note, fields, taken):
    plant(notes=[note], workspace=128)
    plan = case.graph.build(sw.Policy(**fields))
    assert (plan.engine == "planted") == taken
    case.assert_right(plan)


def test_tf32_follows_torch_on_a_gpu(plant, case, monkeypatch):
    plant(notes=["tf32"])
    (step,) = case.graph.build(sw.Policy(allow_tf32=True))._built.planned
    problem = dataclasses.replace(step.problem, device="cuda:0")
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    for switch, allowed, passes in [("tf32", None, True), ("ieee", None, False), ("tf32", False, False)]:
        monkeypatch.setattr(torch.backends.cudnn, "conv", SimpleNamespace(fp32_precision=switch))
        reason = filters.Filters(sw.Policy(allow_tf32=allowed), settings()).of_offer(
            problem, step.choice.candidate, "1"
        )
        assert (reason is None) == passes


def test_torchs_deterministic_switch_is_read_at_each_call(plant, case):
    engine = plant(notes=["nondeterministic"])
    chosen, forced = case.graph.build(), case.graph.build(sw.Policy(deterministic=False))
    replayed = case.graph.build(config=chosen.config)
    torch.use_deterministic_algorithms(True)
    try:
        case.assert_right(chosen)
        with pytest.raises(sw.NoPlanError, match="nondeterministic"):
            replayed.execute(case.arrays)
        assert not engine.ran
        case.assert_right(forced)
    finally:
        torch.use_deterministic_algorithms(False)
    case.assert_right(chosen)
    assert len(engine.ran) == 2


def test_no_plan_lists_every_engine_and_its_reason(plant, case):
    plant("hungry", workspace=1 << 20)
    plant("spectral", notes=["fft"])
    with pytest.raises(sw.NoPlanError) as raised:
        case.graph.build(only("hungry", "spectral", "aten", fallback=False, workspace_limit=0, exclude_notes="fft"))
    reasons = dict(line.strip().split(": ", 1) for line in str(raised.value).splitlines()[1:])
    assert "1048576 bytes" in reasons["hungry"]
    assert "fft" in reasons["spectral"]
    assert "fallback=False" in reasons["aten"]
    assert "excludes this engine" in reasons["cpu.direct"]


def test_general_engines_follow_the_others(every_target, case):
    names = [plan.engine for plan in case.graph.plans()]
    assert names[-2:] == ["cpu.general", "aten"]
    assert [plan.engine for plan in case.graph.plans(sw.Policy(fallback=False))] == names[:-1]


@pytest.mark.parametrize("fallback", [True, False])
def test_a_plan_without_workspace(case, fallback):
    plan = case.graph.build(sw.Policy(fallback=fallback))
    assert plan.workspace_size > 0
    assert plan.no_workspace.workspace_size == 0
    assert plan.no_workspace.no_workspace is plan.no_workspace
    case.assert_right(plan.no_workspace)
    assert {p.workspace_size for p in case.graph.plans(sw.Policy(workspace_limit=0, fallback=fallback))} == {0}


@pytest.mark.parametrize("tune", [False, True])
def test_a_workspace_that_cannot_be_allocated(plant, case, tune):
    engine = plant(workspace=1 << 60)
    plan = case.graph.build(sw.Policy(tune=tune, benchmark_limit=2))
    assert (plan.engine == "planted") != tune
    case.assert_right(plan)
    assert not engine.ran


class Unbuildable(Planted):
    def offer(self, problem):
        def build():
            raise self.run

        return [engines.Candidate(build)]


def test_the_first_that_builds_is_taken(plant, case):
    plant("declines", Unbuildable, run=engines.Declined("not today"))
    plant("breaks", Unbuildable, run=KeyError("bug"))
    plant(cost=1e-12)
    with pytest.warns(sw.StridewiseWarning, match="breaks.*KeyError"):
        assert case.graph.build().engine == "planted"


def test_on_a_gpu_an_untuned_choice_is_checked_once(plant, monkeypatch):
    monkeypatch.setattr("stridewise.tuning.planner.always_checked", lambda device: True)
    plant("wrong", run=lambda problem, inputs, outputs, workspace: outputs[0].zero_())
    good, case = plant(run=right, cost=1e-12), Case()
    with pytest.warns(sw.StridewiseWarning, match="wrong.*values are wrong"):
        plans = [case.graph.build(), case.graph.build()]
    assert [(plan.engine, plan.source) for plan in plans] == [("planted", "heuristic")] * 2
    assert len(good.ran) == 1
