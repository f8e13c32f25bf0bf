"""Turns calls into a plan's shapes, each with the Ms and SM counts that are to be covered."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from dgprecompile.core.calls import CallSet, GemmCall
from dgprecompile.core.errors import InputError
from dgprecompile.core.gpus import Gpu
from dgprecompile.core.plan import Plan, PlannedShape
from dgprecompile.core.rehearsal import Rehearsal
from dgprecompile.core.warmup import KINDS, MSet, Shape, shape_problem
from dgprecompile.planning import mlists
from dgprecompile.tracing.recording import with_sms


def by_request(shape: Shape) -> bool:
    return shape.kind in KINDS and KINDS[shape.kind].counts_requests(shape)


class Coverage(NamedTuple):
    mode: str
    max_m: int | None
    num_sms: tuple[int, ...]
    swept: MSet  # the Ms of the engine's start-up sweep

    def shapes(self, gpu: Gpu, calls: Sequence[GemmCall], replayed: Sequence[GemmCall]) -> tuple[PlannedShape, ...]:
        found, replayed = CallSet(gpu, list(calls)), list(replayed)
        for count in self.num_sms:
            found.again_with_sms(count, "--num-sms", lambda call: True)
            if count < gpu.num_sms:
                replayed += [with_sms(call, count, gpu.num_sms) for call in replayed if not call.shape.num_sms]
        planned: dict[Shape, PlannedShape] = {}
        for call in (*found.calls, *replayed):
            if problem := shape_problem(call.shape, gpu.target):
                raise InputError(f"DeepGEMM cannot run {call.shape} ({call.layer}) on {gpu.name}: {problem}.")
            before = planned.get(call.shape, PlannedShape(call.shape, MSet()))
            layers = tuple(dict.fromkeys((*before.layers, call.layer)))
            planned[call.shape] = PlannedShape(call.shape, before.ms | self._ms(call) | call.seen, layers)
        return tuple(planned.values())

    def _ms(self, call: GemmCall) -> MSet:
        if self.max_m is None or not call.max_m:
            return mlists.up_to(self.mode, max(1, call.max_m)) | (self.swept if call.swept else MSet())
        return mlists.up_to(self.mode, min(self.max_m, call.max_m) if by_request(call.shape) else self.max_m)


def with_rehearsals(plan: Plan, rehearsals: Sequence[Rehearsal], coverage: Coverage, by_rules: bool) -> Plan:
    """The union of the rules' plan and what the engine called."""
    calls = [call for rehearsal in rehearsals for call in rehearsal.calls]
    if coverage.max_m:
        calls = [call._replace(seen=call.seen & MSet.span(1, coverage.max_m)) for call in calls]
    replayed = [call for call in calls if call.shape.template]
    shapes = {planned.shape: planned for planned in plan.shapes}
    for seen in coverage.shapes(plan.gpu, [call for call in calls if not call.shape.template], []):
        # A shape whose alignment is fitted to each call has the usual alignment too.
        ruled = shapes.get(seen.shape) or shapes.get(replace(seen.shape, fitted=True))
        both = ruled and replace(ruled, ms=ruled.ms | seen.ms, source="rules+engine")
        shapes[(ruled or seen).shape] = both or replace(seen, source="engine")
    made = replace(
        plan,
        shapes=tuple(shapes.values()),
        replays=coverage.shapes(plan.gpu, [], replayed),
        rehearsals=tuple(rehearsals),
        source="rules+engine" if by_rules else "engine",
    )
    gaps = [
        *made.not_covered,
        *(f"whatever the engine would have called next, since {failure}" for failure in made.failures),
    ]
    if made.fixed:
        names = ", ".join(replace(made, replays=()).only_engine)
        gaps.append(
            f"{names} at the batch sizes that were not rehearsed, since only the engine can make such a call. "
            "Choose a backend that does without it."
        )
    return replace(made, not_covered=tuple(gaps))
