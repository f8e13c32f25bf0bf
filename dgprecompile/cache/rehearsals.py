"""The record of a rehearsal, kept so that the engine runs once. It does not prove that the kernels are there."""

from typing import Any

from dgprecompile.cache.records import Kind, require_text
from dgprecompile.core.calls import GemmCall
from dgprecompile.core.kernels import KernelMap
from dgprecompile.core.rehearsal import Rehearsal
from dgprecompile.core.warmup import MSet, Shape


def _dump(rehearsal: Rehearsal) -> dict[str, Any]:
    calls = [
        {"function": c.layer, "shape": c.shape.to_json(), "max_m": c.max_m, "swept": c.swept, "seen": str(c.seen)}
        for c in rehearsal.calls
    ]
    fixed = [kernels.to_json() for kernels in rehearsal.fixed]
    inputs = dict(rehearsal.inputs)
    return {"key": rehearsal.key, "server": rehearsal.server, "calls": calls, "fixed": fixed, "inputs": inputs}


def _load(body: dict[str, Any]) -> Rehearsal:
    calls = [
        GemmCall(c["function"], Shape(**c["shape"]), c["max_m"], c["swept"], seen=MSet.parse(c["seen"]))
        for c in body["calls"]
    ]
    fixed, inputs = tuple(map(KernelMap.from_json, body["fixed"])), {**body.get("inputs", {})}
    require_text(*inputs.values())
    return Rehearsal(body["key"], body["server"], tuple(calls), fixed, inputs=inputs)


REHEARSALS = Kind[Rehearsal](
    "rehearsal", "rehearsals", 2, r"[0-9a-f]{16}-[0-9a-f]{32}", lambda r: f"{r.server}-{r.key}", _load, _dump
)
