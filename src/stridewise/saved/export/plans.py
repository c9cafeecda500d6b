"""Plans graphs for one target, and links them into what that target runs."""

import functools
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from stridewise import optional
from stridewise.codegen import Target
from stridewise.engines import ATEN, Candidate, Native, Problem
from stridewise.engines.procedure import Launch, Ref
from stridewise.errors import NoPlanError
from stridewise.ir.graph import Graph, Value
from stridewise.ir.passes.parts import has_parts
from stridewise.layout.space import Space
from stridewise.linking.constants import is_constant
from stridewise.linking.link import Located, Location, Sizes, link
from stridewise.linking.placement import Placement, arrange
from stridewise.linking.steps import Step
from stridewise.native import driver
from stridewise.native.arena import aligned
from stridewise.native.image import Image
from stridewise.planning.choice import Choice, Planner
from stridewise.planning.filters import Settings
from stridewise.planning.offers import Offer
from stridewise.planning.policy import Policy
from stridewise.planning.schedule import Planned, Schedule
from stridewise.saved.embedded import assertions
from stridewise.saved.embedded.library import Build, Library, Piece, Program
from stridewise.saved.embedded.runtime import Base
from stridewise.saved.export.packing import Constants, Linker
from stridewise.saved.export.sharing import share
from stridewise.saved.export.weights import Weight

_MISSING = Candidate(lambda: Native((), 1), general=True)  # stands in for a kernel, so that planning finds all it lacks


class Plans(NamedTuple):
    """A graph, planned for each target."""

    graph: Graph
    space: Space | None  # of the sizes of its inputs, even if none is open; None for a piece of a batch
    schedules: Mapping[str, Schedule]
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


def schedule_of(graph: Graph, policy: Policy, threads: int, target: Target) -> Schedule:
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


def _linked(schedule: Schedule, plans: Plans, constants: Constants, linker: Linker) -> Image:
    steps = [planned.step for planned in schedule.planned]
    tasks, kept, slots = arrange(steps, schedule.inputs, schedule.results)
    placement, outputs = Placement(tasks, slots), len(schedule.results) - len(plans.assertions)
    places = [(Base.ARENA, 0), *((Base.PORTS + port, 0) for port in range(len(schedule.inputs) + outputs))]
    arena, checks = placement.arena_size, []
    for number, result in zip(plans.assertions, schedule.results[outputs:], strict=True):
        places.append((Base.ARENA, aligned(arena)))
        checks.append(assertions.checked(places[-1], result.storage.size, number))
        arena = aligned(arena) + result.storage.size
    places += constants.place(steps, plans.weights, kept)

    def locate(step: Step, ref: Ref) -> Location:
        slot, offset = placement.locate(step, ref)
        return places[slot][0], places[slot][1] + offset

    launches = [Located(launch, functools.partial(locate, step)) for step, part in tasks for launch in part]
    ports = _ports(plans)
    results = [x.numel * x.dtype.size // plans.batch for x in ports]
    results += (size for y in ports[len(schedule.inputs) :] for size in (y.ndim, *y.shape))
    return linker(launches + checks, Sizes(plans.space, aligned(arena), results))


def _described(planned: Planned) -> dict[str, Any]:
    fields = planned.described()
    fields["declined"].pop(ATEN, None)
    return {**fields, "launches": len(_run_of(planned.step))}


def _ports(plans: Plans) -> list[Value]:
    graph = plans.graph
    ports = [*(value for value in graph.inputs if not value.constant), *(value for value, _ in graph.outputs)]
    return ports[: len(ports) - len(plans.assertions)]


def build(
    programs: Sequence[Sequence[Plans]], target: Target, library: Library, policy: Policy, threads: int
) -> tuple[Build, list[list[dict[str, Any]]]]:
    """What a target runs, and for `explain` the steps of each piece of each program."""

    def linker(launches: Sequence[Located], sizes: Sizes) -> Image:
        return link(launches, functools.partial(library.kernel, target), sizes)[0]

    constants = Constants()
    schedules = {plans.schedules[target.name]: plans for program in programs for plans in program}
    if len(schedules) > 1:
        ranked = functools.partial(_planner(replace(policy, fallback=False), threads).ranked, wanted=_is_native)
        rare = [schedule for schedule, plans in schedules.items() if plans.space and not plans.space.takes_typical]
        share({schedule: plans.weights for schedule, plans in schedules.items()}, ranked, rare)
    images = {plans.graph: _linked(schedule, plans, constants, linker) for schedule, plans in schedules.items()}
    stored = [
        Program([Piece(p.batch, images[p.graph]) for p in pieces], pieces[0].space.guards if pieces[0].space else ())
        for pieces in programs
    ]

    def explained(plans: Plans) -> dict[str, Any]:
        steps = [_described(p) for p in plans.schedules[target.name].planned if not is_constant(p.step)]
        if plans.assertions:  # they run last
            steps[-1:] = [{**step, "launches": step["launches"] + len(plans.assertions)} for step in steps[-1:]]
        return {"arena": array("q", images[plans.graph].words)[driver.ARENA_SIZE], "steps": steps}

    return Build(target, stored, constants.finish(linker)), [list(map(explained, pieces)) for pieces in programs]
