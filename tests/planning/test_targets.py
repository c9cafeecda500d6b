import pytest

import stridewise as sw
from stridewise.codegen import TARGETS, host_target
from stridewise.errors import UnsupportedError
from stridewise.planning import cache
from stridewise.tuning import tuner
from stridewise.tuning.executable import Executable
from stridewise.tuning.replay import config_of

pytestmark = pytest.mark.skipif(host_target() is None, reason="no kernels on this platform")


def planned_for(case, name, **policy):
    return Executable(case.graph.build()._built.graph, sw.Policy(**policy), target=TARGETS[name])


def test_one_process_plans_for_every_target_and_measures_nothing(case, monkeypatch):
    measured = tuner.measured_count()
    plans = {name: planned_for(case, name, tune=True, fallback=False) for name in TARGETS}
    assert (tuner.measured_count(), cache.records()) == (measured, [])
    assert len({str(config_of(plan.planned)) for plan in plans.values()}) > 1
    for name, plan in plans.items():
        assert {step.problem.target for step in plan.planned + plan.no_workspace.planned} == {TARGETS[name]}
        with pytest.raises(UnsupportedError, match=f"{name} cannot run"):
            _ = plan.program
        with monkeypatch.context() as patch:
            patch.setenv("STRIDEWISE_TARGET", name)
            assert config_of(plan.planned) == case.graph.build().config


def test_a_named_target_gets_the_choices_tuned_for_it(case, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("STRIDEWISE_TARGET", "neon")
        tuned = case.graph.build(sw.Policy(tune=True, benchmark_limit=2))
        graph = tuned._built.graph
    own, other = (Executable(graph, sw.Policy(), target=TARGETS[name]).planned for name in ("neon", "avx2"))
    assert (own[0].choice.source, config_of(own)) == ("cache", tuned.config)
    assert other[0].choice.source == "heuristic"
