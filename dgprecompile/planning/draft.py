"""Plans a draft model that has a checkpoint of its own, by the same rules as any other model."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from dgprecompile.core.calls import CallSet
from dgprecompile.core.errors import DgprecompileError
from dgprecompile.core.variables import Variables
from dgprecompile.engines.engine import Deployment, Draft, Engine
from dgprecompile.models.config import Config
from dgprecompile.models.families import UnknownArchitectureError, describe
from dgprecompile.models.model import Model
from dgprecompile.models.quantization import read_quantization
from dgprecompile.planning.server import config_of, located

# A model with none of these calls DeepGEMM only if its weights are block FP8.
_OTHER_CALLERS = ("n_routed_experts", "num_experts", "num_local_experts", "index_topk")


def config_of_draft(draft: Draft, folder: Path | None, variables: Variables) -> Config:
    return config_of(located(draft.model, folder), draft.revision, variables)


def add_draft(found: CallSet, engine: Engine[Any], draft: Draft, target: Deployment[Any], folder: Path | None) -> None:
    """Add the draft's calls to those of its target, and say which of them the rules cannot give."""
    try:
        config = config_of_draft(draft, folder, target.variables)
        quantization = read_quantization(config)
        try:
            model = Model(config, describe(config), quantization)
        except UnknownArchitectureError:
            if quantization.block or any(map(config.get, _OTHER_CALLERS)):
                found.not_covered.append(f"the draft model {draft.model}, whose architecture the rules lack")
            return
        own = engine.part("rules").calls_of(replace(target, model=model, flags=draft.flags))
    except DgprecompileError as error:
        found.not_covered.append(f"the draft model, since {error}")
        return
    found.calls += [call._replace(layer=f"draft.{call.layer.removeprefix('self_attn.')}") for call in own.calls]
    found.not_covered += [f"in the draft model, {line}" for line in own.not_covered]
    if own.calls and not draft.standalone:
        found.not_covered.append(f"the layers with which the draft model {draft.model} reads its target's states")
