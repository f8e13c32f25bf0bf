"""What the planner asks of a rehearsal, which is another stage's work, and what it makes of the answer."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from dgprecompile.core.gpus import Gpu
from dgprecompile.core.plan import Plan
from dgprecompile.core.rehearsal import Rehearsal
from dgprecompile.core.variables import Variables
from dgprecompile.engines.engine import Engine
from dgprecompile.engines.flags import Flags
from dgprecompile.models.config import Config
from dgprecompile.planning.coverage import Coverage, with_rehearsals

# Nothing shows that a recorded run reached every call, so the gap stays.
RECORD_IT = "Record a run that uses it, and add --replay and --allow-partial."


class Question(NamedTuple):
    """Which calls does the engine make for this deployment?"""

    engine: Engine[Any]
    model: str
    config: Config  # as the checkpoint has it
    flags: Flags
    variables: Variables
    gpu: Gpu
    folder: Path | None  # where the files that the flags name are looked for first
    by_rules: Plan  # empty where they do not know the model
    coverage: Coverage
    settles: tuple[str, ...]  # those of that plan's `not_covered` and `unchecked` that the engine can answer
    known: bool  # whether the rules know the model
    unasked: bool  # the user did not ask for a rehearsal, and none is run if the engine is not installed
    all_jits: bool = False

    def answered(self, plan: Plan, rehearsals: Sequence[Rehearsal]) -> Plan:
        """The plan with the engine's calls, and without the gaps that they close."""
        if not any(found.failure for found in rehearsals):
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
        return with_rehearsals(replace(plan, question=None), rehearsals, self.coverage, self.known)


AskEngine = Callable[[Question], Sequence[Rehearsal]]
