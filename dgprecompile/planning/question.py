"""How the planner asks for a rehearsal, which is another stage's work."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from dgprecompile.core.gpus import Gpu
from dgprecompile.core.plan import Plan
from dgprecompile.core.rehearsal import Rehearsal
from dgprecompile.core.variables import Variables
from dgprecompile.engines.engine import Engine
from dgprecompile.engines.flags import Flags
from dgprecompile.models.config import Config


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
    unasked: bool  # the user did not ask for a rehearsal, and none is run if the engine is not installed
    all_jits: bool = False


AskEngine = Callable[[Question], Sequence[Rehearsal]]
