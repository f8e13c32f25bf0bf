"""Records how each deployment's last bake ended, so that a cache whose bake failed is not shipped as whole."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from dgprecompile.cache.records import Kind, require_text
from dgprecompile.core.fingerprint import digest

State = Literal["whole", "shard", "partial", "failed"]


@dataclass(frozen=True)
class Outcome:
    """How a bake ended. `partial` is one with gaps that `--allow-partial` accepted."""

    deployment: str
    engine: str
    gpu: str
    shard: list[int]
    state: State
    causes: list[str] = field(default_factory=list)
    manifest: str | None = None  # its key
    variables: list[str] = field(default_factory=list)  # those of DeepGEMM's that the server's command sets itself
    rehearsals: list[str] = field(default_factory=list)  # the keys of those that its bakes of this manifest used

    @property
    def key(self) -> str:
        """A key that stays the same for a later bake of the deployment, whatever its stack and its Ms."""
        return digest([self.deployment, self.engine, self.gpu, self.variables])[:16]

    def __str__(self) -> str:
        verb = {"failed": "failed", "partial": "is partial"}.get(self.state, "is whole")
        return f"the bake of {self.deployment} for {self.gpu} {verb}" + "".join(f": {c}" for c in self.causes[:1])


def set_by_command(outcomes: Iterable[Outcome], deployment: str) -> set[str]:
    """The variables in which this machine need not match a deployment's bake, since its server brings them along."""
    return {name for outcome in outcomes if outcome.deployment == deployment for name in outcome.variables}


def _load(body: dict[str, Any]) -> Outcome:
    found = Outcome(**body)
    require_text(found.deployment, found.engine, found.gpu, found.manifest or "", *found.causes, *found.variables)
    require_text(*found.rehearsals)
    if found.state not in get_args(State):
        raise ValueError
    return found


OUTCOMES = Kind[Outcome](
    "record of a bake",
    "bakes",
    1,
    r"[0-9a-f]{16}-[0-9]{1,6}of[0-9]{1,6}",
    lambda outcome: "{}-{}of{}".format(outcome.key, *outcome.shard),
    _load,
    replaces=lambda new, old: new.shard[1] == 1,  # a bake of all the kernels takes the place of the shards
)
