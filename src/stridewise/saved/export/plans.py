"""Plans graphs for one target, and links them into what that target runs."""

import functools
import itertools
from array import array
from collections.abc import Hashable, Mapping, Sequence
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
from stridewise.layout.symbolic import Size, reads_of
from stridewise.linking.constants import is_constant
from stridewise.linking.link import Located, Location, Sizes, link
from stridewise.linking.placement import Placement, arrange
from stridewise.linking.sections import Section, held_buffers, needs
from stridewise.linking.steps import Step, Task
from stridewise.native import driver
from stridewise.native.image import Image
from stridewise.planning.choice import Choice, Planner
from stridewise.planning.filters import Settings
from stridewise.planning.packings import is_native
from stridewise.planning.policy import Policy
from stridewise.planning.schedule import Planned, Schedule
from stridewise.saved.embedded import assertions
from stridewise.saved.embedded.library import Build, Library, Piece, Program, Stage
from stridewise.saved.embedded.records import Base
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


def _planner(policy: Policy, settings: Settings) -> Planner:
    """Only measuring needs torch, whose results are the reference."""
    if policy.tune:
        tuning = optional.require("stridewise.tuning.planner", "export: tuning", "torch")
        return tuning.planner_for(policy, fixed=tuning.settings()._replace(cpu_switches=settings.cpu_switches))
    return Planner(policy, settings)


def schedule_of(graph: Graph, policy: Policy, settings: Settings, target: Target) -> Schedule:
    planner = _planner(replace(policy, fallback=False), settings)

    def choose(problem: Problem) -> Choice:
        try:
            return next(planner.ranked(problem, is_native))
        except NoPlanError as error:
            if has_parts(problem.op):
                raise
            reasons = [line.strip() for line in str(error).splitlines()[1:]]
            return Choice(_MISSING, "heuristic", {"": "; ".join(reasons)})

    schedule = Schedule(graph, choose, settings.threads, target)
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


def _sections(schedule: Schedule, plans: Plans, tasks: Sequence[Task]) -> list[Section]:
    """With their tasks. The model's assertions are checked last."""
    sections, of_step = schedule.flow.sections, {task.step: task for task in tasks}
    for section, following in itertools.zip_longest(sections, sections[1:]):
        steps = (planned.step for planned in schedule.planned[section.start : following.start if following else None])
        section.tasks = [of_step[step] for step in steps if step in of_step]
    truths = schedule.results[len(schedule.results) - len(plans.assertions) :]
    sections[-1].tasks += map(assertions.checked, truths, plans.assertions)
    return sections


def _piece(schedule: Schedule, plans: Plans, constants: Constants, linker: Linker) -> Piece:
    steps, ports, space = [planned.step for planned in schedule.planned], _ports(plans), plans.space
    outputs = schedule.results[: len(ports) - len(schedule.inputs)]
    late = [y.storage for y in outputs if reads_of(y.layout.shape)]  # the caller cannot allocate these beforehand
    tasks, kept, _ = arrange(steps, schedule.inputs, schedule.results)
    sections = _sections(schedule, plans, tasks)
    places: dict[Hashable, Location] = {None: (Base.ARENA, 0), schedule.flow.sizes: (Base.SIZES, 0)}
    for port, storage in enumerate([*schedule.inputs, *(y.storage for y in outputs)]):
        places |= {} if storage in late else {storage: (Base.PORTS + port, 0)}
    places |= zip(kept, constants.place(steps, plans.weights, kept), strict=True)
    held = held_buffers(sections, late, places)
    places |= {storage: (Base.PORTS + len(ports) + number, 0) for storage, number in held.items()}
    slots, bases = {key: slot for slot, key in enumerate(places)}, list(places.values())
    unchecked = {scope: list(checks.values()) for scope, checks in space.checks.items()} if space else {}

    def locate(placement: Placement, step: Step, ref: Ref) -> Location:
        slot, offset = placement.locate(step, ref)
        return bases[slot][0], bases[slot][1] + offset

    def stage(section: Section) -> Stage:
        def if_known(size: Size) -> Size:
            return size if reads_of(size) <= section.defined else -1

        guards = [x for x in unchecked.get(section.scope, ()) if reads_of(x.condition) <= section.defined]
        unchecked[section.scope] = [x for x in unchecked.get(section.scope, ()) if not any(x is y for y in guards)]
        wanted = needs(section, held)
        results = [section.following(sections), len(wanted), *itertools.chain(*wanted.items())]
        if section is sections[0] or section is sections[-1]:
            results += (if_known(x.numel * x.dtype.size // plans.batch) for x in ports)
            for y in outputs:
                results += held.get(y.storage, -1), y.layout.ndim, *map(if_known, y.layout.shape)
        guards[:0] = space.guards if space and section is sections[0] else ()
        placement = Placement(section.tasks, slots)
        launches = [
            Located(x, functools.partial(locate, placement, step)) for step, part in section.tasks for x in part
        ]
        return Stage(linker(launches, Sizes(space, placement.arena_size, results, guards)), guards)

    return Piece(plans.batch, list(map(stage, sections)), len(set(held.values())))


def _described(planned: Planned) -> dict[str, Any]:
    fields = planned.described()
    fields["declined"].pop(ATEN, None)
    return {**fields, "launches": len(_run_of(planned.step))}


def _ports(plans: Plans) -> list[Value]:
    graph = plans.graph
    ports = [*(value for value in graph.inputs if not value.constant), *(value for value, _ in graph.outputs)]
    return ports[: len(ports) - len(plans.assertions)]


def build(
    programs: Sequence[Sequence[Plans]], target: Target, library: Library, policy: Policy, settings: Settings
) -> tuple[Build, list[list[dict[str, Any]]]]:
    """What a target runs, and for `explain` the steps of each piece of each program."""

    def linker(launches: Sequence[Located], sizes: Sizes) -> Image:
        return link(launches, functools.partial(library.kernel, target), sizes)[0]

    constants = Constants()
    schedules = {plans.schedules[target.name]: plans for program in programs for plans in program}
    if len(schedules) > 1:
        ranked = functools.partial(_planner(replace(policy, fallback=False), settings).ranked, wanted=is_native)
        rare = [schedule for schedule, plans in schedules.items() if plans.space and not plans.space.takes_typical]
        share({schedule: plans.weights for schedule, plans in schedules.items()}, ranked, rare)
    pieces = {plans.graph: _piece(schedule, plans, constants, linker) for schedule, plans in schedules.items()}
    stored = [
        Program([pieces[plans.graph] for plans in program], space.example if (space := program[0].space) else ())
        for program in programs
    ]

    def explained(plans: Plans) -> dict[str, Any]:
        steps = [_described(p) for p in plans.schedules[target.name].planned if not is_constant(p.step)]
        if plans.assertions:  # they run last
            steps[-1:] = [{**step, "launches": step["launches"] + len(plans.assertions)} for step in steps[-1:]]
        return {
            "arena": max(array("q", stage.image.words)[driver.ARENA_SIZE] for stage in pieces[plans.graph].stages),
            "steps": steps,
        }

    return Build(target, stored, constants.finish(linker)), [list(map(explained, program)) for program in programs]
