"""The results of rehearsals, kept so that the engine runs once. Like a manifest, one proves nothing."""

import json
import logging
import re
from typing import Any

from dgprecompile.cache.store import Cache, list_folder
from dgprecompile.core.calls import GemmCall
from dgprecompile.core.fingerprint import digest
from dgprecompile.core.kernels import KernelMap
from dgprecompile.core.rehearsal import Rehearsal
from dgprecompile.core.warmup import MSet, Shape

log = logging.getLogger(__name__)

FORMAT = 1
FOLDER = "rehearsals"

_NAME = re.compile(r"[0-9a-f]{16}-[0-9a-f]{32}\.json")


def file_name(rehearsal: Rehearsal) -> str:
    return f"{rehearsal.server}-{rehearsal.key}.json"


def to_json(rehearsal: Rehearsal) -> dict[str, Any]:
    calls = [
        {
            "function": call.layer,
            "shape": call.shape.to_json(),
            "max_m": call.max_m,
            "swept": call.swept,
            "seen": str(call.seen),
        }
        for call in rehearsal.calls
    ]
    body = {"format": FORMAT, "key": rehearsal.key, "server": rehearsal.server, "calls": calls}
    body["fixed"] = [kernels.to_json() for kernels in rehearsal.fixed]
    return {**body, "sha256": digest(body)}


def from_json(data: Any) -> Rehearsal:
    """Raises ValueError, with a phrase that says what is wrong."""
    try:
        body = {name: value for name, value in data.items() if name != "sha256"}
        newer = body["format"] > FORMAT
        if not newer and data["sha256"] == digest(body):
            calls = [
                GemmCall(
                    call["function"],
                    Shape(**call["shape"]),
                    call["max_m"],
                    call["swept"],
                    seen=MSet.parse(call["seen"]),
                )
                for call in body["calls"]
            ]
            found = Rehearsal(body["key"], body["server"], tuple(calls), tuple(map(KernelMap.from_json, body["fixed"])))
            if _NAME.fullmatch(file_name(found)):
                return found
    except (ValueError, KeyError, TypeError, AttributeError):
        newer = False
    raise ValueError(f"has format {data['format']}, and this release reads {FORMAT}" if newer else "is damaged")


def kept(cache: Cache, part_of_name: str = "") -> list[Rehearsal]:
    """`part_of_name` is a key, or a server's. One that cannot be read is as good as none."""
    found = []
    for folder in (root.ours / FOLDER for root in (cache, *cache.others)):
        for name in list_folder(folder):
            if part_of_name in name and _NAME.fullmatch(name):
                try:
                    found.append(from_json(json.loads((folder / name).read_bytes())))
                except (OSError, ValueError, RecursionError) as problem:
                    log.warning("the kept rehearsal %s is not used: %s", folder / name, problem)
    return found
