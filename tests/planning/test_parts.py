"""An operator of this test's own, whose parts are a sum, a ReLU and a view."""

import time
from dataclasses import dataclass

import pytest
import torch

import stridewise as sw
from stridewise import layout
from stridewise.engines.aten import reference
from stridewise.ir.graph import Graph, Node
from stridewise.ir.ops import Op, Pointwise
from stridewise.ir.passes.parts import parts
from stridewise.ir.types import DType, TensorType
from stridewise.runtime import WeightSet
from stridewise.tuning.executable import Executable
from stridewise.tuning.replay import config_of, replay
from tests.planning.planted import Planted, only, right


@dataclass(frozen=True)
class Compound(Op):
    kind = "compound"

    def infer(self, *inputs):
        return (TensorType(inputs[0].shape[::-1], inputs[0].dtype),)


def written_out(g, x):
    return g.permute(g.map(lambda a: a.relu(), g.map(lambda a: a + 1, x)), (1, 0))


@parts.register
def _(op: Compound, node):
    written_out(g := Graph(), *node.inputs)
    *first, last = g.nodes
    return [*first, Node(last.op, last.inputs, node.outputs, last.labels)]


@reference.register
def _(op: Compound, x):
    return [(x + 1).relu().t()]


class Whole(Planted):
    ops = (Compound,)


class Part(Planted):
    ops = (Pointwise,)


def graph_of(build=lambda g, x: g.apply(Compound(), x)):
    g = Graph()
    g.output(build(g, g.input(layout.contiguous((3, 5)), DType.float32)), layout.contiguous((5, 3)))
    return g


def engines_of(executable):
    """The engine of each step, once the result is seen to be right."""
    x = torch.randn(3, 5, generator=torch.Generator().manual_seed(0))
    assert torch.equal(executable.run([x], WeightSet(()))[0], (x + 1).relu().t())
    return [planned.choice.candidate.engine for planned in executable.planned]


SPLIT = ["part"] * 3  # the last copies the view to its place


@pytest.mark.parametrize("fallback", [True, False])
def test_it_is_split_when_no_engine_takes_it(plant, fallback):
    plant("part", Part)
    graph = graph_of()
    for _ in range(2):  # planning leaves the graph as it was
        assert engines_of(Executable(graph, only("part", "aten", fallback=fallback))) == SPLIT


@pytest.mark.parametrize(("cost", "expected"), [(2.9, ["whole"]), (3.1, SPLIT)])
def test_it_is_kept_only_if_it_is_cheaper_than_its_parts(plant, cost, expected):
    plant("whole", Whole, cost=cost)
    plant("part", Part, cost=1)
    chosen = Executable(graph_of(), only("whole", "part"))
    assert engines_of(chosen) == engines_of(replay(graph_of(), sw.Policy(), config_of(chosen.planned))) == expected


def test_it_is_kept_if_its_parts_cannot_run_or_lack_room(plant):
    plant("whole", Whole, cost=100)
    plant("part", Part, cost=1)
    for policy in (only("whole"), only("whole", "aten"), only("whole", "part", workspace_limit=64)):
        assert engines_of(Executable(graph_of(), policy)) == ["whole"]


@pytest.mark.parametrize(("slow", "expected"), [("whole", SPLIT), ("part", ["whole"])])
def test_measured_times_overrule_the_estimates(plant, slow, expected):
    def dawdle(*arguments):
        time.sleep(0.1)
        right(*arguments)

    for name, kind in {"whole": Whole, "part": Part}.items():
        plant(name, kind, **({"run": dawdle, "cost": 0} if name == slow else {"cost": 1}))
    assert engines_of(Executable(graph_of(), only("whole", "part"))) != expected
    for tune in (True, False):
        assert engines_of(Executable(graph_of(), only("whole", "part", tune=tune))) == expected


def test_a_config_from_before_the_fusion_replays(plant):
    plant("part", Part)
    plant("whole", Whole)

    def with_a_copy(g, x):
        return g.map(lambda a: a, written_out(g, x))

    config = config_of(Executable(graph_of(with_a_copy), only("part")).planned)
    assert engines_of(replay(graph_of(), sw.Policy(), config)) == SPLIT
