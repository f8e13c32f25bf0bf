"""Holds what a rehearsal of a plan needs, and merges the rehearsal's result into the plan."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from dgprecompile.core.errors import InputError
from dgprecompile.core.plan import Plan
from dgprecompile.core.rehearsal import Rehearsal
from dgprecompile.core.variables import Changes
from dgprecompile.engines.engine import Engine
from dgprecompile.engines.flags import Flags
from dgprecompile.models.config import Config
from dgprecompile.models.families import UnknownArchitectureError
from dgprecompile.planning.coverage import Coverage, with_rehearsals

# Nothing shows that a recorded run reached every call, so the gap stays.
RECORD_IT = "Record a run that uses it, and add --replay and --allow-partial."


@dataclass(frozen=True)
class RehearsalInputs:
    """All that a rehearsal needs to find which calls the engine makes for a deployment."""

    engine: Engine[Any]
    model: str
    config: Config  # as the checkpoint has it
    flags: Flags
    changes: Changes = field(repr=False)  # that the server's command makes to the environment
    folder: Path | None  # where the files that the flags name are looked for first
    coverage: Coverage
    settles: tuple[str, ...]  # those of the plan's `not_covered` and `unchecked` that the engine can answer
    refusal: InputError | None  # of the rules, which then gave an empty plan. The engine has the last word
    from_engine: bool | None  # None leaves it to whether the rules left anything open
    all_jits: bool
    allow_empty: bool
    adapters: tuple[dict[str, Any], ...] = ()  # the `r` and `target_modules` of each kind of LoRA adapter
    multi_gpu_graphs: bool = False

    @property
    def required(self) -> bool:
        """Whether the plan cannot do without a rehearsal."""
        return bool(self.from_engine or self.refusal)

    @property
    def wanted(self) -> bool:
        return self.required or (self.from_engine is None and bool(self.settles))

    def answered(self, plan: Plan, rehearsals: Sequence[Rehearsal]) -> Plan:
        """The plan with the engine's calls, and without the gaps that they close.

        With no rehearsals, the plan stops asking for one.
        """
        failed = [found for found in rehearsals if found.failure]
        if self.refusal and (not rehearsals or (failed and not isinstance(self.refusal, UnknownArchitectureError))):
            raise self.refusal
        if not rehearsals:
            return replace(plan, inputs=replace(self, from_engine=False))
        if not failed:
            withheld = [
                f"{flag} may change kernels, and a rehearsal has to leave it out. {RECORD_IT}"
                for found in rehearsals
                for flag in found.withheld
            ]
            plan = replace(
                plan,
                not_covered=tuple(line for line in plan.not_covered if line not in self.settles),
                unchecked=(*(line for line in plan.unchecked if line not in self.settles), *withheld),
            )
        plan = with_rehearsals(plan, rehearsals, self.coverage, self.refusal is None)
        if not (self.allow_empty or plan.requests or plan.fixed or failed):
            raise no_calls(plan, "; ".join(["the engine made none in a rehearsal", *plan.not_deep_gemm]))
        return plan


def no_calls(plan: Plan, why: str) -> InputError:
    name = plan.model or "this"
    return InputError(f"{name} makes no DeepGEMM calls: {why}. There is nothing to bake; --allow-empty accepts that.")
