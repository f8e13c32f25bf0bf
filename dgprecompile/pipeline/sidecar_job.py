"""What a server hands its sidecar. It is apart from the sidecar, so that the server does not import a whole bake."""

from typing import NamedTuple

JOB = "DGPRECOMPILE_SIDECAR_JOB"


class Job(NamedTuple):
    server: int  # its first process
    engine: str
    command: list[str]
    turns: str  # the file of the servers and bakes that share these caches on this node
    why_not_bake: str | None
