"""Plans graphs for one target, and links them into what that target runs."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from stridewise import optional
from stridewise.codegen import Target
from stridewise.engines import ATEN, Candidate, Native, Problem
from stridewise.engines.procedure import STATUS, Launch, Ref
from stridewise.errors import NoPlanError
from stridewise.ir.graph import Graph
from stridewise.ir.passes.parts import has_parts
from stridewise.linking.constants import is_constant
from stridewise.linking.link import Located, Location, link
from stridewise.linking.placement import Placement, arrange
from stridewise.linking.steps import Step
from stridewise.native.arena import aligned
from stridewise.native.image import Image
from stridewise.planning.choice import Choice, Planner
from stridewise.planning.filters import Settings
from stridewise.planning.offers import Offer
from stridewise.planning.policy import Policy
from stridewise.planning.schedule import Planned, Schedule
from stridewise.saved.embedded import assertions
from stridewise.saved.embedded.library import Build, Library, Linked, Piece, Program
from stridewise.saved.embedded.runtime import Base
from stridewise.saved.export.packing import Constants, Linker
from stridewise.saved.export.sharing import share
from stridewise.saved.export.weights import Weight

_MISSING = Candidate(lambda: Native((), 1), general=True)  # stands in for a kernel, so that planning finds all it lacks


class Fused(NamedTuple):
    """A graph that is ready to plan."""

    graph: Graph
    weights: Sequence[Weight | None]  # for each constant input; None where nothing reads it
    batch: int
    assertions: Sequence[int]  # for each of the last outputs, the number of its message


def _is_native(offer: Offer) -> bool:
    return offer.builds() and isinstance(offer.candidate.procedure, Native)


def _planner(policy: Policy, threads: int) -> Planner:
    """Only measuring needs torch, whose results are the reference."""
    if policy.tune:
        return optional.require("stridewise.tuning.planner", "export: tuning", "torch").planner_for(policy)
    return Planner(policy, Settings(threads))


def _schedule(graph: Graph, policy: Policy, threads: int, target: Target) -> Schedule:
    planner = _planner(replace(policy, fallback=False), threads)

    def choose(problem: Problem) -> Choice:
        try:
            return next(planner.ranked(problem, _is_native))
        except NoPlanError as error:
            if has_parts(problem.op):
                raise
            reasons = [line.strip() for line in str(error).splitlines()[1:]]
            return Choice(_MISSING, "heuristic", {"": "; ".join(reasons)})

    schedule = Schedule(graph, choose, threads, target)
    if lines := [
        f"\n  {' + '.join(p.labels)}, step {number}: {p.problem}: {p.choice.declined['']}"
        for number, p in enumerate(schedule.planned, 1)
        if p.choice.candidate is _MISSING
    ]:
        raise NoPlanError(f"export: no kernel for {target.name} takes these steps:{''.join(lines)}")
    return schedule


def _run_of(step: Step) -> Sequence[Launch]:
    assert isinstance(step.procedure, Native)
    return () if is_constant(step) else step.procedure.run


def _needs_spare(schedule: Schedule) -> bool:
    return any(STATUS.buffer in launch.buffers for p in schedule.planned for launch in _run_of(p.step))


def _linked(schedule: Schedule, fused: Fused, constants: Constants, linker: Linker) -> Linked:
    steps = [planned.step for planned in schedule.planned]
    tasks, kept, slots = arrange(steps, schedule.inputs, schedule.results)
    placement, outputs = Placement(tasks, slots), len(schedule.results) - len(fused.assertions)
    places = [(Base.ARENA, 0), *((Base.PORTS + port, 0) for port in range(len(schedule.inputs) + outputs))]
    arena, checks = placement.arena_size, []
    for number, result in zip(fused.assertions, schedule.results[outputs:], strict=True):
        places.append((Base.ARENA, aligned(arena)))
        checks.append(assertions.checked(places[-1], result.storage.size, number))
        arena = aligned(arena) + result.storage.size
    places += constants.place(steps, fused.weights, kept)

    def locate(step: Step, ref: Ref) -> Location:
        slot, offset = placement.locate(step, ref)
        return places[slot][0], places[slot][1] + offset

    launches = [Located(launch, functools.partial(locate, step)) for step, part in tasks for launch in part]
    return Linked(linker(launches + checks), aligned(arena))


def _described(planned: Planned) -> dict[str, Any]:
    fields = planned.described()
    fields["declined"].pop(ATEN, None)
    return {**fields, "launches": len(_run_of(planned.step))}


def _sample_sizes(fused: Fused) -> list[int]:
    graph = fused.graph
    ports = [*(value for value in graph.inputs if not value.constant), *(value for value, _ in graph.outputs)]
    del ports[len(ports) - len(fused.assertions) :]
    return [value.numel * value.dtype.size // fused.batch for value in ports]


def build(
    programs: Sequence[Sequence[Fused]], target: Target, library: Library, policy: Policy, threads: int
) -> tuple[Build, list[list[dict[str, Any]]]]:
    """What a target runs, and for `explain` the steps of each piece of each program."""

    def linker(launches: Sequence[Located]) -> Image:
        return link(launches, functools.partial(library.kernel, target))[0]

    constants = Constants()
    spare_constants = Constants(constants)
    spare_policy = replace(policy, tune=False, exclude_notes=(*policy.exclude_notes, "winograd"))
    pieces = [fused for program in programs for fused in program]
    schedules = {fused.graph: _schedule(fused.graph, policy, threads, target) for fused in pieces}
    if len(pieces) > 1:
        ranked = functools.partial(_planner(replace(policy, fallback=False), threads).ranked, wanted=_is_native)
        share({schedules[fused.graph]: fused.weights for fused in pieces}, ranked)
    mains = {fused.graph: _linked(schedules[fused.graph], fused, constants, linker) for fused in pieces}
    spares = {
        fused.graph: _linked(_schedule(fused.graph, spare_policy, threads, target), fused, spare_constants, linker)
        for fused in pieces
        if _needs_spare(schedules[fused.graph])
    }
    stored = [
        Program([Piece(f.batch, mains[f.graph], spares.get(f.graph)) for f in program], _sample_sizes(program[0]))
        for program in programs
    ]

    def explained(fused: Fused) -> dict[str, Any]:
        graph = fused.graph
        steps = [_described(planned) for planned in schedules[graph].planned if not is_constant(planned.step)]
        if fused.assertions:  # they run last
            steps[-1:] = [{**step, "launches": step["launches"] + len(fused.assertions)} for step in steps[-1:]]
        return {"arena": mains[graph].arena, "steps": steps}

    result = Build(target, stored, constants.finish(linker), spare_constants.finish(linker) if spares else None)
    return result, [[explained(fused) for fused in program] for program in programs]
