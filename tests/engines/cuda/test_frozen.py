"""With constant weights, filters are folded and packed once. ATen stands in for cuDNN."""

import pytest
import torch

from stridewise.engines import Candidate, aten
from stridewise.engines.cuda.cudnn.recipes import recipes
from stridewise.engines.cuda.triton.builder import Builder
from stridewise.engines.staged import Staged
from stridewise.linking.stages import in_stages
from stridewise.linking.steps import Placed, Role, Step, Storage
from stridewise.runtime import Program, WeightSet
from tests.engines import harness
from tests.engines.cuda.cudnn.test_recipes import meaning
from tests.engines.cuda.support import conv, fused
from tests.engines.harness import make

BLOCK = fused(conv(), lambda y, s, t: y.fma(s, t).relu(), 2)


@pytest.fixture
def launches(interpreter, monkeypatch):
    from stridewise.engines.cuda.triton import _launch

    names, interpret = [], _launch.interpret

    def counted(launch):
        action = interpret(launch)
        return lambda addresses: (names.append(launch.source.name), action(addresses))

    monkeypatch.setattr(_launch, "interpret", counted)
    return names


def on_cudnn(problem, fusion):
    (recipe,), builder = (r for r in recipes(problem) if r.fusion == fusion), Builder(problem)
    recipe.add(builder, lambda b, arrays: b.add(meaning(recipe.pattern), [array.ref for array in arrays]))
    return builder.finish()


def linked(problem, procedure):
    """The first input is live, and the others are weights."""
    storages = [Storage(Role.INPUT), *(Storage(Role.WEIGHT, index=i) for i in range(len(problem.inputs) - 1))]
    inputs = tuple(Placed(s, 0, spec.layout, spec.dtype) for s, spec in zip(storages, problem.inputs, strict=True))
    result = Placed(Storage(Role.RESULT), 0, *problem.outputs[0][:2])
    return Program(in_stages(Step(procedure, inputs, (result,), object())), storages[:1], [result], 1, "cpu")


def block_weights(seed=0):
    return [make(6, 4, 3, 3, seed=seed), make(6, 1, 1, seed=seed + 1), make(6, 1, 1, seed=seed + 2)]


@pytest.mark.parametrize(("fusion", "each_call"), [("folded", 0), ("separate", 1)])
def test_filters_are_prepared_once_for_all_batch_sizes_and_again_for_new_weights(launches, fusion, each_call):
    programs = {}
    for batch in (2, 3):
        x = make(batch, 4, 5, 7, last=True)
        problem = harness.problem_of(BLOCK, [x, *block_weights()], constant=(1, 2, 3))
        programs[linked(problem, on_cudnn(problem, fusion))] = x
    for seed in (0, 5):
        weights = block_weights(seed)
        frozen = WeightSet(weights)
        launches.clear()
        for program, x in [*programs.items()] * 2:
            torch.testing.assert_close(program.run([x], frozen), list(aten.reference(BLOCK, x, *weights)))
        assert len(launches) == 1 + 4 * each_call


@pytest.mark.parametrize("constant", [(), (1,), (2, 3), (1, 2, 3)])
def test_only_constants_are_folded_ahead_and_the_step_still_runs_whole(launches, constant):
    inputs = [make(2, 4, 5, 7, last=True), *block_weights()]
    problem = harness.problem_of(BLOCK, inputs, constant=constant)
    procedure = on_cudnn(problem, "folded")
    assert isinstance(procedure, Staged) == (len(constant) == 3)
    results = harness.run(problem, Candidate(lambda: procedure), inputs)
    torch.testing.assert_close(results, list(aten.reference(BLOCK, *inputs)))


def test_depthwise_filters_are_packed_once(launches):
    op, x, w = conv(groups=8), make(1, 8, 4, 4, last=True), make(8, 1, 3, 3)
    problem = harness.problem_of(op, [x, w], constant=(1,))
    packing = next(c for c in harness.offers(problem, "triton.depthwise") if c.knobs["pack"])
    program, frozen = linked(problem, packing.procedure), WeightSet([w])
    for _ in range(2):
        torch.testing.assert_close(program.run([x], frozen), list(aten.reference(op, x, w)))
    assert launches == ["pointwise", "depthwise", "depthwise"]
