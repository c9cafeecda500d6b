"""Changing shapes run on our kernels, without a capture, a compilation or a packing of weights for each."""

import concurrent.futures
import gc
import itertools
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.utils import counters
from torch.fx.experimental.proxy_tensor import make_fx

import stridewise as sw
from stridewise.planning.offers import roster
from stridewise.planning.packings import SECOND_BYTES, SECOND_SHARE
from stridewise.pytorch.backend import compile_aten_graph
from stridewise.pytorch.capture import plans, region
from stridewise.pytorch.capture.open_inputs import flattened
from stridewise.runtime import constants
from stridewise.runtime.memory import ArenaPool
from tests.engines.harness import needs_kernels
from tests.pytorch.capture.support import assert_trains_like_eager
from tests.pytorch.programs import assert_like_eager

STRICT = sw.Policy(fallback=False)
SHAPES = [(2, 3, 12, 10), (3, 3, 14, 17), (5, 3, 9, 21), (4, 3, 23, 11), (2, 3, 12, 10)]


@pytest.fixture(autouse=True)
def _fresh():
    torch.compiler.reset()
    torch.manual_seed(0)
    counters.clear()
    with torch.no_grad():
        yield


def captures():
    return counters["stats"]["unique_graphs"]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2))
        self.head = nn.Linear(8, 5)

    def forward(self, x):
        features = self.stem(x)
        return features, self.head(F.adaptive_avg_pool2d(features, 1).flatten(1))


def run(compiled, function, shapes):
    for shape in shapes:
        x = torch.randn(shape)
        assert_like_eager(compiled(x), function(x), [x])


@pytest.mark.parametrize(("dynamic", "graphs"), [(True, 1), (None, 2)], ids=["dynamic", "automatic"])
def test_batch_and_resolution(dynamic, graphs):
    model = Net().eval()
    run(sw.compile(model, STRICT, dynamic=dynamic), model, SHAPES)
    assert captures() == graphs


def test_marked_sequence_length():
    model = nn.Sequential(nn.Conv1d(4, 8, 5, padding=2), nn.GELU(), nn.Conv1d(8, 8, 3, stride=2)).eval()
    compiled = sw.compile(model, STRICT, fullgraph=True)
    for length in (20, 33, 7, 150):
        x = torch.randn(2, 4, length)
        torch._dynamo.mark_dynamic(x, 2)
        assert_like_eager(compiled(x), model(x))
    assert captures() == 1


def test_sizes_as_operands_and_results():
    def function(x):
        rows = x.relu().transpose(1, 3).reshape(x.shape[0] * x.shape[3], -1)
        return rows / x.shape[2], x[:, :, x.shape[2] // 2 :], (x + 1)[..., 1 : x.shape[3] - 2 : 2]

    run(sw.compile(function, STRICT, dynamic=True, fullgraph=True), function, SHAPES)


def test_data_dependent_sizes():
    def function(x):
        return (x[x[:, 0] > 0] * 2).t().sigmoid()

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        compiled = sw.compile(function, fullgraph=True)
        for positive in (3, 5, 0, 1):
            x = torch.rand(6, 4) + 0.1
            x[positive:, 0] = -1
            assert_like_eager(compiled(x), function(x))
    assert captures() == 1


def test_more_than_eight_kinds_of_shape_stay_compiled_in_every_thread():
    def function(x):
        return x.relu()

    compiled = sw.compile(function, STRICT, dynamic=False)
    compiled(torch.randn(1))
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(run, compiled, function, range(2, 12)).result()
    assert captures() == 11


def test_a_limit_that_the_user_set_is_kept():
    def function(x):
        return x.relu()

    with torch._dynamo.config.patch(recompile_limit=2), pytest.raises(sw.NoPlanError, match="recompile limit"):
        run(sw.compile(function, STRICT, dynamic=False), function, [2, 3, 4])


@pytest.fixture
def made(monkeypatch):
    """The plans that regions make."""
    found, add = [], plans.Plans.add
    monkeypatch.setattr(plans.Plans, "add", lambda self, plan: (found.append(plan), add(self, plan)))
    return found


@needs_kernels
def test_one_plan_serves_every_shape_in_any_thread(made):
    model = Net().eval()
    compiled = sw.compile(model, dynamic=True)
    shapes = [(2 + n % 5, 3, 9 + n, 50 - n // 2) for n in range(40)]
    run(compiled, model, shapes[:1])
    with concurrent.futures.ThreadPoolExecutor(4, initializer=torch.set_grad_enabled, initargs=[False]) as pool:
        list(pool.map(lambda shape: run(compiled, model, [shape]), shapes))
    assert [plan.is_narrow for plan in made] == [False]


@needs_kernels
def test_training_is_planned_once_for_each_pass(made):
    calls = [(torch.randn(shape).contiguous(memory_format=torch.channels_last),) for shape in SHAPES]
    with torch.enable_grad():
        assert_trains_like_eager(Net(), *calls[:1], dynamic=True)
        count = len(made)
        assert_trains_like_eager(Net(), *calls, dynamic=True)
    assert captures() == 1
    assert len(made) == count and not any(plan.is_narrow for plan in made)


def with_symbols(function, *example):
    """One graph for all sizes. Dynamo would capture another wherever eager's strides could turn."""
    graph = make_fx(torch.func.functionalize(lambda *a: list(function(*a))), tracing_mode="symbolic")(*example)
    compiled = compile_aten_graph(graph, STRICT)
    return lambda *args: compiled(list(args))


def test_strides_are_eagers_on_both_sides_of_every_guard():
    def function(x):
        halved = F.max_pool2d(x, 2)
        return halved, halved.transpose(1, 3) * 2, x[..., 1:].clone(), torch.cat([halved, halved], 2).sin()

    compiled = with_symbols(function, torch.randn(5, 3, 11, 8))
    for n, h, w in itertools.product((3, 1, 0), (7, 2), (6, 3, 2)):
        whole = torch.randn(n, h, w + 2, 3).permute(0, 3, 1, 2)
        for x in (whole[..., :w], whole[..., :w].clone()):
            assert_like_eager(compiled(x), list(function(x)))


@needs_kernels
def test_integers_and_what_follows_from_them_are_open(made):
    def function(x, n):
        length = x.shape[1]
        steps = torch.arange(n, n + length)
        scaled = x[:, n - 2 :] / length**0.5 + torch.sym_max(n, length)
        return scaled, steps % length, steps < length, x[:, -1] * n, x.new_full((n,), length), x.roll(2, 1)

    compiled = sw.compile(function, STRICT, dynamic=True, fullgraph=True)
    for length, n in ((9, 4), (12, 5), (30, 17), (8, 3)):
        x = torch.randn(2, length)
        assert_like_eager(compiled(x, n), function(x, n))
    assert len(made) == captures() == 1


@needs_kernels
def test_a_region_with_a_step_on_aten_plans_only_the_shapes_that_repeat(made, monkeypatch):
    for name, value in (("AT_ONCE", 2), ("REPEATS", 3), ("MOST_NARROW", 3)):
        monkeypatch.setattr(plans, name, value)
    model = nn.Sequential(nn.Conv1d(4, 8, 3), nn.ReLU()).eval()
    ours = [engine.name for engine in roster().engines if engine.name != "aten"]
    compiled = sw.compile(model, sw.Policy(exclude_engines=ours), dynamic=True)
    run(compiled, model, [(2, 4, length) for length in range(20, 40)])
    assert len(made) == 2
    run(compiled, model, [(2, 4, length) for length in (50, 51, 52) for _ in range(3)])
    assert len(made) == 5
    alive = [weakref.ref(plan.executable) for plan in made]
    made.clear()
    gc.collect()
    assert [plan() is not None for plan in alive] == [False, False, True, True, True]


@pytest.mark.parametrize("turns", [(True,), (False, True, True)], ids=["never", "in turns"])
def test_regions_that_are_not_planned_train_like_eager(monkeypatch, turns):
    waits = itertools.cycle(turns)
    monkeypatch.setattr(plans.Plans, "is_due", lambda *_: not next(waits))
    monkeypatch.setattr(region.Region, "_open", lambda *_: None)
    with torch.enable_grad():
        assert_trains_like_eager(Net(), *[(torch.randn(shape),) for shape in SHAPES[:3]], dynamic=True)


@needs_kernels
def test_the_limit_on_workspace_holds_at_every_size(made):
    model = nn.Conv2d(16, 16, 3, padding=1).eval()
    compiled = sw.compile(model, sw.Policy(workspace_limit=200_000), dynamic=True)
    for side in (8, 20, 150):
        run(compiled, model, [(2, 16, side, side + 1)])
        plan = next(plan for plan in made if plan.fit(flattened([torch.empty(2, 16, side, side + 1)], ())))
        value = plan.executable.space.values([2, side, side + 1][-len(plan.places) :])
        assert max(value(p.step.procedure.workspace_size) for p in plan.executable.planned) <= 200_000


@needs_kernels
def test_explain_shows_open_sizes_and_the_work_of_its_call():
    compiled = sw.compile(nn.Linear(8, 4).eval(), dynamic=True)
    compiled(torch.randn(5, 8))
    report = sw.explain(compiled, torch.randn(37, 8))
    ((name, size),), (step,) = report.open_sizes.items(), report.steps
    assert size == 37 and f"[{name}, 8]" in step.problem and f"{name}=37" in str(report)
    assert step.flops == 2 * 37 * 8 * 4


def test_an_arena_that_one_huge_call_grew_is_given_back():
    pool = ArenaPool()
    pool.give(pool.take(1 << 28))
    sizes = []
    for _ in range(100):
        pool.give(arena := pool.take(1 << 10))
        sizes.append(arena.nbytes)
    assert (sizes[0], sizes[-1]) == (1 << 28, 1 << 10)


def packed():
    gc.collect()
    return sum(constant.nbytes for constant in constants._made.values())


@needs_kernels
@pytest.mark.parametrize("dynamic", [False, None])
def test_further_graphs_reuse_the_packed_weights(dynamic):
    model = nn.Sequential(*(nn.Conv2d(128, 128, 3, padding=1) for _ in range(6))).eval()
    compiled, before = sw.compile(model, dynamic=dynamic), packed()
    run(compiled, model, [(1, 128, 2, 2)])
    first = packed()
    run(compiled, model, [(1, 128, 8, 8), (2, 128, 24, 24)])
    assert first > before
    assert packed() - first <= SECOND_BYTES + SECOND_SHARE * sum(weight.nbytes for weight in model.parameters())


@needs_kernels
def test_a_first_call_on_one_row_leaves_no_second_copy_of_the_weights():
    model = nn.Sequential(*(nn.Linear(512, 512, bias=False) for _ in range(8))).eval()
    compiled, before, size = sw.compile(model), packed(), 8 * model[0].weight.nbytes
    run(compiled, model, [(1, 512), (40, 512), (64, 512)])
    assert size <= packed() - before <= 1.01 * (size + SECOND_BYTES + SECOND_SHARE * size)


@needs_kernels
def test_a_dynamic_graph_shares_the_transformed_filters_of_the_static_one():
    model = nn.Conv2d(256, 256, 3, padding=1).eval()
    compiled = sw.compile(model)
    run(compiled, model, [(1, 256, 14, 14)])
    first = packed()
    run(compiled, model, [(1, 256, 4, 5)])
    assert captures() == 2
    assert packed() - first <= model.weight.nbytes + SECOND_BYTES  # its plain filters
