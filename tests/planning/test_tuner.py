import warnings
from dataclasses import dataclass, replace
from typing import NamedTuple

import pytest
import torch

import stridewise as sw
from stridewise import engines
from stridewise.codegen import F32, Address, Int
from stridewise.engines.cpu.builder import candidate
from stridewise.errors import CodegenError
from stridewise.layout import Layout
from stridewise.planning import cache, offers
from stridewise.tuning import progress, tuner
from stridewise.tuning.planner import candidates
from tests.planning.planted import Case, Planted, only, right, slow


def beside(tensor, offset):
    return tensor.as_strided((1,), (1,), tensor.storage_offset() + offset)


def after(spoil):
    def run(problem, inputs, outputs, workspace):
        right(problem, inputs, outputs, workspace)
        spoil(inputs[0], outputs[0], workspace)

    return run


FAULTS = {
    "one_value": (after(lambda x, y, scratch: y[0, 3, 2, 1].add_(0.01)), "1 of 1600 values are wrong"),
    "slightly_off": (after(lambda x, y, scratch: y.mul_(1.002)), "values are wrong"),
    "nan": (after(lambda x, y, scratch: y[0, 0, 0, 0].fill_(torch.nan)), "gives nan"),
    "idle": (lambda *_: None, "1600 of 1600 values are wrong"),
    "past_the_end": (after(lambda x, y, scratch: beside(y, y.numel()).zero_()), "outside its outputs"),
    "before_the_start": (after(lambda x, y, scratch: beside(y, -1).zero_()), "outside its outputs"),
    "past_the_workspace": (after(lambda x, y, scratch: beside(scratch, 100).zero_()), "outside its workspace"),
    "spoils_its_input": (after(lambda x, y, scratch: x.zero_()), "writes to its inputs"),
    "reads_past_its_input": (after(lambda x, y, scratch: y.add_(0 * beside(x, x.numel()))), "gives nan"),
    "raises": (lambda *_: 1 / 0, "ZeroDivisionError"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_faulty_engine_is_rejected_and_named(plant, case, name):
    run, complaint = FAULTS[name]
    engine = plant(name, run=run, workspace=100)
    with pytest.warns(sw.StridewiseWarning, match=f"engine {name}.*{complaint}") as caught:
        plan = case.graph.build(sw.Policy(tune=True, benchmark_limit=1))
    assert len(caught) == 1
    assert (plan.source, len(engine.ran)) == ("tuned", 1)
    assert plan.engine != name
    case.assert_right(plan)
    assert name not in [plan.engine for plan in case.graph.plans()]


def test_an_interrupt_stores_no_verdict_and_tuning_can_start_again(plant, case):
    pending = [KeyboardInterrupt()]

    def interrupted(*arguments):
        if pending:
            raise pending.pop()
        right(*arguments)

    plant("interrupted", run=interrupted)
    with pytest.raises(KeyboardInterrupt):
        case.graph.build(sw.Policy(tune=True, benchmark_limit=1))
    assert case.graph.build().source == "heuristic"
    plan = case.graph.build(sw.Policy(tune=True, benchmark_limit=1))
    assert plan.source == "tuned"
    assert "interrupted" in [plan.engine for plan in case.graph.plans()]
    case.assert_right(plan)


def test_a_write_between_the_elements_of_a_strided_output(plant, case):
    problem = case.graph.build()._built.planned[0].problem
    (y,) = problem.outputs
    problem = replace(problem, outputs=(y._replace(layout=Layout(y.shape, (2400, 1, 240, 24))),))
    plant("tidy")
    plant("spills", run=after(lambda x, y, scratch: beside(y, 16).zero_()))
    with pytest.warns(sw.StridewiseWarning, match=r"spills.*outside its outputs") as caught:
        passed = candidates(problem, only("tidy", "spills", "cpu.direct", tune=True))
    assert len(caught) == 1
    assert {found.engine for found in passed} == {"tidy", "cpu.direct"}


class Beyond(NamedTuple):
    y: Address
    offset: Int


@dataclass(frozen=True)
class Overrun:
    def emit(self, k):
        a = k.read(Beyond)
        (a.y.cast(F32) + a.offset).store(0.0)


class NativeOverrun(Planted):
    def offer(self, problem):
        def add_launches(b):
            b.launch(Overrun(), Beyond(b.outputs[0].ref, b.outputs[0].layout.numel + 7), 1)

        return [candidate(problem, add_launches)]


class BrokenOffer(Planted):
    def offer(self, problem):
        raise KeyError("no such tile")


@pytest.mark.parametrize(("kind", "complaint"), [(NativeOverrun, "outside its outputs"), (BrokenOffer, "no such tile")])
def test_other_faults(plant, case, kind, complaint):
    plant("faulty", kind)
    with pytest.warns(sw.StridewiseWarning, match=f"faulty.*{complaint}"):
        case.assert_right(case.graph.build(sw.Policy(tune=True, benchmark_limit=1)))


def test_an_engine_that_fails_while_it_is_timed(plant, case):
    engine = plant(run=lambda *arguments: right(*arguments) if len(engine.ran) < 2 else 1 / 0)
    with pytest.warns(sw.StridewiseWarning, match=r"planted.*ZeroDivisionError"):
        assert case.graph.build(only("planted", "aten", tune=True)).engine == "aten"


@pytest.mark.parametrize("runs", [0, 1], ids=["checked", "timed"])
def test_a_bug_in_one_of_our_engines_is_raised_and_not_stored(plant, case, monkeypatch, runs):
    monkeypatch.setattr(offers, "_is_ours", lambda _: True)
    engine = plant(run=lambda *arguments: right(*arguments) if len(engine.ran) <= runs else 1 / 0)
    with pytest.raises(ZeroDivisionError):
        case.graph.build(only("planted", "aten", tune=True))
    assert not cache.records()


def test_a_kernel_of_ours_that_does_not_compile_is_raised(case, monkeypatch):
    def fail(*_):
        raise CodegenError("bad IR")

    monkeypatch.setattr(tuner.Trial, "link", fail)
    with pytest.raises(CodegenError):
        case.graph.build(only("cpu.direct", tune=True))
    assert not cache.records()


def test_a_library_that_refuses_is_only_ruled_out(plant, case, monkeypatch):
    monkeypatch.setattr(offers, "_is_ours", lambda _: True)
    plant(run=lambda *_: torch.ones(2) + torch.ones(3))
    with pytest.warns(sw.StridewiseWarning, match=r"planted.*RuntimeError"):
        assert case.graph.build(only("planted", "aten", tune=True)).engine == "aten"


def test_when_all_are_rejected_the_error_says_why(plant, case):
    plant(run=FAULTS["idle"][0])
    with pytest.warns(sw.StridewiseWarning), pytest.raises(sw.NoPlanError, match=r"planted: .*values are wrong"):
        case.graph.build(only("planted", tune=True))


def test_a_rejection_lasts_until_the_engines_next_version(plant, case):
    plant(run=FAULTS["idle"][0])
    with pytest.warns(sw.StridewiseWarning):
        case.graph.build(sw.Policy(tune=True, benchmark_limit=1))
    for version, listed in [("1.0", False), ("1.1", True)]:
        engines.unregister("planted")
        cache.forget()
        plant(version=version)
        assert ("planted" in [plan.engine for plan in case.graph.plans()]) == listed


def test_the_fastest_wins_and_a_clear_loser_is_dropped_early(plant, case):
    loser, winner = plant("loser", run=slow(0.1)), plant("winner", cost=1)
    assert case.graph.build(only("loser", "winner")).engine == "loser"
    assert [plan.engine for plan in case.graph.plans(only("loser", "winner", tune=True))] == ["winner", "loser"]
    assert len(loser.ran) <= 3
    assert winner.ran


def test_aten_is_a_candidate_unless_fallback_is_off(plant, case):
    plant(run=slow(0.1))
    assert case.graph.build(only("planted", "aten", tune=True, fallback=False)).engine == "planted"
    plan = case.graph.build(only("planted", "aten", tune=True, benchmark_limit=1))
    assert (plan.engine, plan.source, len(plan.config["steps"])) == ("aten", "tuned", 1)
    assert case.graph.build(only("planted", "aten", fallback=False)).engine == "planted"


@pytest.mark.parametrize(("limit", "measured"), [(1, 1), (3, 3), (0, 12)])
def test_benchmark_limit(plant, case, limit, measured):
    engine, before = plant(variants=12), tuner.measured_count()
    case.graph.build(only("planted", "aten", tune=True, benchmark_limit=limit))
    assert len(set(engine.ran)) == measured
    assert tuner.measured_count() - before == measured + 1


@pytest.mark.parametrize(("seconds", "winner"), [(1.01, "lean"), (1.1, "hungry")])
def test_a_near_tie_goes_to_the_least_workspace(plant, case, monkeypatch, seconds, winner):
    plant("hungry", workspace=4096)
    plant("lean", cost=1)
    monkeypatch.setattr(tuner.Trial, "seconds", lambda _, program: 1e-3 * (1 if program.workspace_size else seconds))
    plan = case.graph.build(only("hungry", "lean", tune=True))
    assert (plan.engine, plan.no_workspace.engine) == (winner, "lean")
    assert plan.no_workspace.source != "heuristic"


def test_tuning_leaves_the_callers_state_alone(case):
    state, arrays = torch.get_rng_state(), [x.clone() for x in case.arrays.values()]
    with torch.inference_mode(), torch.autocast("cpu"), warnings.catch_warnings(action="error"):
        plan = case.graph.build(sw.Policy(tune=True, benchmark_limit=2))
    assert plan.source == "tuned"
    assert torch.equal(state, torch.get_rng_state())
    assert all(map(torch.equal, arrays, case.arrays.values()))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.int8], ids=str)
def test_our_own_engines_pass_in_every_dtype(dtype):
    g, wide = sw.Graph(), torch.float32 if dtype is torch.int8 else dtype
    y = g.conv_fprop(g.tensor((1, 16, 9, 9), dtype=dtype), g.tensor((16, 16, 3, 3), dtype=dtype, constant=True))
    g.output(g.hardswish(g.scale(y, g.tensor((16,), dtype=wide))), dtype=dtype)
    with warnings.catch_warnings(action="error"):
        g.build(sw.Policy(tune=True, benchmark_limit=3))
    (record,) = cache.records()
    assert (len(record.ranking), record.rejected) == (4, {})


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16], ids=str)
def test_the_check_is_as_strict_as_the_dtype_allows(plant, dtype):
    plant(run=after(lambda x, y, scratch: y.mul_({torch.float64: 1 + 1e-7}.get(dtype, 1.05))))
    with pytest.warns(sw.StridewiseWarning, match="planted"):
        Case(dtype=dtype, activation=None).graph.build(only("planted", "aten", tune=True))


def test_a_terminal_gets_a_progress_bar(case, monkeypatch, capsys):
    monkeypatch.setattr(progress, "is_watched", lambda: True)
    for name, value in {"FORCE_COLOR": "1", "TERM": "xterm", "COLUMNS": "200"}.items():
        monkeypatch.setenv(name, value)
    policy = sw.Policy(tune=True, benchmark_limit=1)
    assert case.graph.build(policy).source == "tuned"
    shown = capsys.readouterr().err
    assert all(part in shown for part in ("Tuning", "0/1", "conv_fprop"))
    assert case.graph.build(policy).source == "cache"
    assert not capsys.readouterr().err
