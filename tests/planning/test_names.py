"""What a tuned plan outlives. tests/released holds the spelling of the released operators."""

import dataclasses
import json
from dataclasses import dataclass, replace

import pytest

import stridewise as sw
from stridewise import engines
from stridewise.codegen import TARGETS
from stridewise.ir import ops
from stridewise.planning import hardware, names, offers
from tests.planning.planted import Planted, only


@dataclass(frozen=True)
class Renamed(ops.Cat):
    zero_point: int = 0


@dataclass(frozen=True)
class Novel(ops.Op):
    kind = "novel"
    heads: int
    window: ops.Window | None = None
    causal: bool = False


def test_a_new_class_name_and_a_new_field_leave_a_spelling_alone(monkeypatch):
    monkeypatch.setitem(names._RELEASED, Renamed, names._RELEASED[ops.Cat])
    assert names.spelled(Renamed(1)) == names.spelled(ops.Cat(1)) == "Cat(dim=1)"
    assert names.spelled(Renamed(1, 128)) == "Cat(dim=1, zero_point=128)"


def test_a_new_operator_needs_no_entry():
    assert names.spelled(Novel(4)) == "novel(heads=4)"
    assert names.spelled(Novel(4, ops.Window(3, 2), True)) == (
        "novel(causal=True, heads=4, window=Window(taps=3, stride=2, padding=0, dilation=1, ceil_mode=False))"
    )


def test_no_two_operators_share_a_kind():
    classes = [getattr(ops, name) for name in ops.__all__]
    kinds = [cls.kind for cls in classes if issubclass(cls, ops.Op) and hasattr(cls, "kind")]
    kinds = [kind for kind in kinds if kind != getattr(ops.View, "kind", None)]
    assert len(set(kinds)) == len(kinds) > 15


def test_a_target_that_only_adds_instructions_keeps_the_tuned_plans(monkeypatch):
    monkeypatch.setitem(TARGETS, "later", later := replace(TARGETS["avx512-vnni"], name="later"))
    assert hardware.describe("cpu", later) == hardware.describe("cpu", TARGETS["avx512-vnni"])
    for name in ("avx2", "avx2-vnni", "avx512", "avx512-vnni", "neon", "neon-dot"):
        assert f", {name}, " in hardware.describe("cpu", TARGETS[name])


class Unversioned:
    api_version, devices, ops = Planted.api_version, Planted.devices, Planted.ops

    def __init__(self, name, **attributes):
        self.name, self.offer = name, Planted(variants=2).offer
        vars(self).update(attributes)


@pytest.mark.parametrize(
    ("attributes", "source"), [({}, "cache"), ({"revision": 2}, "heuristic"), ({"version": "3"}, "heuristic")]
)
def test_times_hold_until_the_engine_itself_changes(plant, case, monkeypatch, attributes, source):
    plant(kind=Unversioned)
    case.graph.build(only("planted", tune=True))
    engines.unregister("planted")
    monkeypatch.setattr(offers, "__version__", "7.0.0")
    plant(kind=Unversioned, **attributes)
    assert case.graph.build(only("planted")).source == source


@pytest.mark.parametrize(("version", "blocked"), [("0.1.0", True), ("0.2.0", False)])
def test_errata_still_follow_the_packages_version(plant, case, monkeypatch, tmp_path, version, blocked):
    rule = {"rule_id": 1, "operation": "*", "engine": "planted", "version_end": "0.2"}
    (tmp_path / "errata.json").write_text(json.dumps({"version": 1, "rules": [rule]}))
    monkeypatch.setattr(offers, "__version__", version)
    plant(kind=Unversioned, revision=5)
    assert (case.graph.build(sw.Policy(errata=tmp_path / "errata.json")).engine != "planted") == blocked


class WithNewKnob(Planted):
    @property
    def knob_defaults(self):
        return {"unroll": 1}

    def offer(self, problem):
        old = Planted.offer(self, problem)
        return [dataclasses.replace(c, knobs={**c.knobs, "unroll": unroll}) for unroll in (4, 1) for c in old]


def test_a_choice_and_a_config_from_before_a_knob_get_its_default(plant, case):
    plant(variants=3)
    old = case.graph.build(only("planted", tune=True))
    engines.unregister("planted")
    plant(kind=WithNewKnob, variants=3)
    for plan in (case.graph.build(only("planted")), case.graph.build(config=old.config)):
        assert (plan.source, plan.knobs) == ("cache", old.knobs | {"unroll": 1})
    for plan in case.graph.plans(only("planted")):
        assert case.graph.build(config=plan.config).knobs == plan.knobs
