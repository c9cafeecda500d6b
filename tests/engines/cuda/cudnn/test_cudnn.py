"""Real cuDNN, planning for a described H100."""

import json
from dataclasses import replace
from types import SimpleNamespace

import pytest
import timm
import torch

from stridewise import Policy, layout
from stridewise.compat.tracing import fake_mode, trace
from stridewise.engines import Host
from stridewise.engines.cuda.cudnn.recipes import recipes
from stridewise.engines.cuda.triton import builder
from stridewise.errors import UnsupportedError
from stridewise.ir.ops import Conv, ConvDgrad, ConvWgrad, Linear
from stridewise.ir.passes.fusion import fuse
from stridewise.ir.types import DType
from stridewise.planning.schedule import Schedule
from stridewise.pytorch.capture.open_inputs import flattened
from stridewise.pytorch.capture.partition import REASON, partition
from stridewise.pytorch.lowering import Lowering
from stridewise.pytorch.lowering.table import fake
from stridewise.runtime import WeightSet
from stridewise.tuning.planner import candidates, choose, planner_for
from tests.engines.cuda.support import conv, fused, gpu_problem

pytestmark = pytest.mark.usefixtures("h100")
ONLY_CUDNN = Policy(exclude_engines=("aten", "triton.general", "triton.depthwise"), allow_tf32=True)
X, W = (8, 64, 28, 28), (128, 64, 3, 3)


def plan_model(name):
    """The steps of float16, channels-last inference at batch 64, through the backend's own lowering and planner."""
    with torch.device("meta"):
        model = timm.create_model(name).eval().to(dtype=torch.float16, memory_format=torch.channels_last)
        image = torch.empty(64, 3, 224, 224, dtype=torch.float16, memory_format=torch.channels_last)
    state = model.state_dict()
    with fake_mode():
        tensors = [
            torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="cuda:0") for x in (image, *state.values())
        ]
    module = trace(lambda x, *w: [torch.func.functional_call(model, dict(zip(state, w, strict=True)), (x,))], tensors)
    weights = [node for node in module.graph.nodes if node.op == "placeholder"][1:]
    parts = partition(module, weights, Policy())
    assert not [node for node in parts.graph.nodes if node.meta.get(REASON)]
    (region,) = parts.children()
    live = [fake(node) for node in region.inputs]
    graph = fuse(region._lower(Lowering(region._device), WeightSet(()), live, (), flattened(live, ())))
    return Schedule(graph, planner_for(Policy()), 1).planned


@pytest.mark.parametrize(
    ("name", "convolutions", "engines"),
    [
        ("resnet50", 53, {"cudnn", "triton.pointwise", "triton.pool", "triton.reduce"}),
        ("convnext_tiny", 22, {"cudnn", "triton.depthwise", "triton.pointwise", "triton.layer_norm", "triton.reduce"}),
    ],
)
def test_every_convolution_of_a_model_and_its_gradients_are_planned_and_built(name, convolutions, engines):
    planned = plan_model(name)
    assert {p.choice.candidate.engine for p in planned if not isinstance(p.problem.op, Linear)} == engines
    assert {p.choice.candidate.engine for p in planned if isinstance(p.problem.op, Linear)} == {"aten"}
    assert all(isinstance(p.step.procedure, Host) for p in planned), "a step's result would be copied into place"
    assert not any(spec.constant for p in planned for spec in p.problem.inputs), "a weight could go stale"
    assert "copy" not in {label for p in planned for label in p.labels}
    problems = [p.problem for p in planned if isinstance(p.problem.anchor, Conv)]
    assert len(problems) == convolutions

    for problem in dict.fromkeys(problems):
        op, (x, w), y = problem.anchor, problem.inputs[:2], problem.outputs[0]
        assert [recipe.fusion for recipe in recipes(problem)] == ["folded", "separate"]
        settings = (op.stride, op.padding, op.dilation, op.groups)
        data = replace(problem, op=ConvDgrad(*settings, x.shape[2:]), inputs=(y, w), outputs=(x,))
        filters = replace(problem, op=ConvWgrad(*settings, w.shape[2:]), inputs=(x, y), outputs=(w,))
        for each in (problem, data, filters):
            assert choose(each, ONLY_CUDNN).candidate.engine == "cudnn"
        strict = replace(ONLY_CUDNN, exclude_notes=("tensor_core",))
        assert "tensor_core" not in choose(data, strict).candidate.notes


@pytest.mark.parametrize("dtype", [DType.float64, DType.float32, DType.float16, DType.bfloat16])
@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("last", [False, True])
def test_each_rank_dtype_and_format_has_plans_in_all_three_directions(rank, dtype, last):
    x, w, y = (4, 16, *[12] * rank), (32, 8, *[3] * rank), (4, 32, *[6] * rank)
    settings = {"rank": rank, "stride": 2, "groups": 2}
    for op, shapes in (
        (conv(**settings), (x, w)),
        (conv(**settings, kind=ConvDgrad, size=x[2:]), (y, w)),
        (conv(**settings, kind=ConvWgrad, taps=w[2:]), (x, y)),
    ):
        assert choose(gpu_problem(op, *shapes, dtype=dtype, last=last), ONLY_CUDNN).candidate.engine == "cudnn"


def test_int8_forward_with_scale_side_input_bias_and_activation():
    op = fused(conv(), lambda y, s, z, b: (y * s + z + b).relu().round().clamp(-128, 127), 3, (DType.int8,))
    problem = gpu_problem(op, X, W, (128, 1, 1), (8, 128, 28, 28), (128, 1, 1), dtype=DType.int8)
    assert choose(problem, ONLY_CUDNN).candidate.knobs["fusion"] == "separate"


def test_uneven_padding():
    assert choose(gpu_problem(conv(stride=2, padding=(0, 1)), X, W), ONLY_CUDNN).candidate.engine == "cudnn"


def test_the_heuristic_list_comes_in_order_and_then_the_fallback_list(h100):
    import cudnn

    from stridewise.engines.cuda.cudnn import _library

    problem = gpu_problem(conv(), X, W)
    graph = _library.graph_of(recipes(problem)[0].pattern, h100)
    graph.create_execution_plans([cudnn.heur_mode.A])
    listed = [graph.get_engine_and_knobs_at_index(i) for i in range(graph.get_execution_plan_count())]
    theirs = [{"fusion": "separate", "id": i, **{k.name.lower(): v for k, v in knobs.items()}} for i, knobs in listed]
    ours = candidates(problem, ONLY_CUDNN)
    assert [c.knobs for c in ours[: len(theirs)]] == theirs and len(theirs) > 5
    assert ours[len(theirs) :] and all(c.general for c in ours[len(theirs) :])
    assert json.loads(json.dumps(ours[0].knobs)) == ours[0].knobs


def test_notes_are_those_that_cudnn_filters_by(h100):
    import cudnn

    from stridewise.engines.cuda.cudnn import _library

    seen = set()
    for problem in (
        gpu_problem(conv(), X, W, dtype=DType.float32, last=False),
        gpu_problem(conv(kind=ConvWgrad, taps=(3, 3)), X, (8, 128, 28, 28), dtype=DType.float32, last=False),
    ):
        pattern = recipes(problem)[0].pattern
        for config in {config.engine: config for config in _library.configs(pattern, h100)}.values():
            for note in _library._NOTES:
                graph = _library._configured(pattern, config, h100)
                graph.deselect_numeric_notes([getattr(cudnn.numerical_note, note.upper())])
                try:
                    graph.build_plan_at_index(0)
                except cudnn.cudnnGraphNotSupportedError:
                    assert note in config.notes
                    seen.add(note)
                else:
                    assert note not in config.notes
    assert seen >= {"tensor_core", "nondeterministic"}


def test_tf32_follows_the_policy():
    problem = gpu_problem(conv(), X, W, dtype=DType.float32)
    assert {"tf32", "tensor_core"} <= choose(problem, ONLY_CUDNN).candidate.notes
    exact = candidates(problem, replace(ONLY_CUDNN, allow_tf32=False))
    assert exact and not any(c.notes & {"tensor_core", "down_convert_inputs"} for c in exact)
    assert "tf32" not in choose(gpu_problem(conv(), X, W), replace(ONLY_CUDNN, allow_tf32=False)).candidate.notes


@pytest.mark.parametrize("precision", [None, "high", "highest"])
@pytest.mark.parametrize("switch", ["tf32", "ieee"])
def test_high_precision_is_tf32_and_cublas_runs_only_at_the_precision_of_its_switch(
    precision, switch, cudnn_switches, monkeypatch
):
    monkeypatch.setattr(torch.backends.cuda, "matmul", SimpleNamespace(fp32_precision=switch))
    policy, is_high = Policy(float32_precision=precision), precision == "high"
    convolution = choose(gpu_problem(conv(), X, W, dtype=DType.float32), policy).candidate
    assert ("tf32" in convolution.notes) == (precision != "highest")
    linear = choose(gpu_problem(Linear(), (512, 256), (128, 256), dtype=DType.float32, last=False), policy).candidate
    if precision is None or is_high == (switch == "tf32"):
        assert linear.engine == "aten"
    else:
        assert (linear.engine, "tf32" in linear.notes) == ("cudnn", is_high)


def test_deterministic_drops_engines_that_add_atomically():
    problem = gpu_problem(conv(kind=ConvWgrad, taps=(3, 3)), X, (8, 128, 28, 28), dtype=DType.float32)
    assert any("nondeterministic" in c.notes for c in candidates(problem, ONLY_CUDNN))
    steady = candidates(problem, replace(ONLY_CUDNN, deterministic=True))
    assert steady and not any("nondeterministic" in c.notes for c in steady)


@pytest.mark.parametrize(("dtype", "fusion"), [(DType.float16, "separate"), (DType.bfloat16, "folded")])
def test_float16_filters_are_not_scaled_by_default(dtype, fusion):
    problem = gpu_problem(fused(conv(), lambda y, s: (y * s).relu(), 1, (dtype,)), X, W, (128, 1, 1), dtype=dtype)
    assert choose(problem, ONLY_CUDNN).candidate.knobs["fusion"] == fusion


def test_there_is_a_plan_without_workspace():
    problem = gpu_problem(fused(conv(), lambda y, s: (y * s).relu(), 1, (DType.float16,)), X, W, (128, 1, 1))
    policy = replace(ONLY_CUDNN, allow_notes=("down_convert_inputs",))
    best = choose(problem, policy).candidate
    assert best.knobs["fusion"] == "folded" and best.workspace_size > 0
    assert choose(problem, replace(policy, workspace_limit=0)).candidate.workspace_size == 0
    unfolded = choose(problem, replace(policy, exclude_notes=("folded_scale",))).candidate
    assert unfolded.knobs["fusion"] == "separate"


def test_errata_block_an_engine_by_its_id_within_a_range_of_versions(tmp_path):
    problem = gpu_problem(conv(), X, W)
    first = choose(problem, ONLY_CUDNN).candidate.knobs["id"]
    for end, blocked in (("99", True), ("9", False)):
        rule = {"rule_id": "r", "operation": "conv_fprop", "engine": "cudnn", "knob": {"id": first}, "version_end": end}
        (path := tmp_path / f"{end}.json").write_text(json.dumps({"version": 1, "rules": [rule]}))
        assert (choose(problem, replace(ONLY_CUDNN, errata=path)).candidate.knobs["id"] != first) == blocked


def test_strides_of_size_one_dimensions_are_canonical(h100):
    from stridewise.engines.cuda.cudnn import _library

    problem = gpu_problem(conv(padding=3, groups=96), (8, 96, 56, 56), (96, 1, 7, 7))
    assert problem.inputs[1].layout == layout.contiguous((96, 1, 7, 7))
    graph = _library.graph_of(recipes(problem)[0].pattern, h100)
    assert list(graph.find_tensor(2).get_stride()) == [49, 1, 7, 1]


def test_a_linear_layer_is_atens_unless_there_is_no_fallback():
    problem = gpu_problem(Linear(), (8, 49, 96), (384, 96), (384,), last=False)
    assert choose(problem, Policy()).candidate.engine == "aten"
    assert choose(problem, Policy(fallback=False)).candidate.engine == "cudnn"


def test_a_refusal_is_a_reason_and_another_engine_steps_in():
    cropped = gpu_problem(conv(kind=ConvDgrad, size=(20, 20)), (8, 128, 28, 28), W)
    choice = choose(cropped, Policy(fallback=False))
    assert choice.candidate.engine == "triton.general" and "exactly these sizes" in choice.declined["cudnn"]
    choice = choose(gpu_problem(conv(), (2**31, 3, 8, 8), (5, 3, 3, 3)), Policy())
    assert choice.candidate.engine == "aten" and choice.declined["cudnn"].startswith("cuDNN refuses it")


def test_the_frontends_private_entry_takes_our_arguments(h100):
    import cudnn

    from stridewise.engines.cuda.cudnn import _library

    pattern = recipes(gpu_problem(conv(), X, W))[0].pattern
    plan = _library.Plan(pattern, _library.configs(pattern, h100)[0], h100)
    with pytest.raises(ValueError, match="Uid 3 not found"):  # the result is left out, so it stops short of the card
        plan.executor({1: 256, 2: 512}, 1024, cudnn.Handle(None))


def test_a_described_card_runs_nothing():
    with pytest.raises(UnsupportedError, match="description of NVIDIA H100"):
        choose(gpu_problem(conv(), X, W), ONLY_CUDNN).candidate.procedure.direct([0] * 4)


def test_depthwise_goes_to_triton_which_needs_a_recent_card(h100, monkeypatch):
    problem = gpu_problem(conv(groups=64), X, (64, 1, 3, 3))
    assert choose(problem, Policy()).candidate.engine == "triton.depthwise"
    monkeypatch.setattr(builder, "device_of", lambda _: replace(h100, capability=70))
    choice = choose(replace(problem, threads=3), Policy())
    assert choice.candidate.engine == "cudnn" and "compute capability" in choice.declined["triton.depthwise"]
