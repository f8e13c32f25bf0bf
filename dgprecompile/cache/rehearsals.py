"""The results of rehearsals, kept so that the engine runs once. Like a manifest, one proves nothing."""

import json
import logging
import re
from pathlib import Path
from typing import Any

from dgprecompile.cache.manifests import NewerFormatError
from dgprecompile.cache.store import Cache, list_folder
from dgprecompile.core.calls import GemmCall
from dgprecompile.core.fingerprint import digest
from dgprecompile.core.kernels import KernelMap
from dgprecompile.core.rehearsal import Rehearsal
from dgprecompile.core.warmup import MSet, Shape

log = logging.getLogger(__name__)

FORMAT = 1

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
    if newer:
        raise NewerFormatError(f"has format {data['format']}, and this release reads {FORMAT}")
    raise ValueError("is damaged")


def files(cache: Cache, part_of_name: str = "") -> dict[Path, Rehearsal | Exception]:
    """`part_of_name` is a key, or a server's. Gives each file's contents, or why it cannot be used."""
    found: dict[Path, Rehearsal | Exception] = {}
    for folder in (root.rehearsals_folder for root in (cache, *cache.others)):
        for name in list_folder(folder):
            if part_of_name in name and _NAME.fullmatch(name):
                try:
                    found[folder / name] = from_json(json.loads((folder / name).read_bytes()))
                except NewerFormatError as problem:
                    found[folder / name] = problem
                except (OSError, ValueError, RecursionError):
                    found[folder / name] = ValueError("is damaged")
    return found


def kept(cache: Cache, part_of_name: str = "") -> list[Rehearsal]:
    """One that cannot be read is as good as none."""
    found = files(cache, part_of_name)
    for path, problem in found.items():
        if isinstance(problem, Exception):
            log.warning("the kept rehearsal %s %s, so it is not used", path, problem)
    return [rehearsal for rehearsal in found.values() if isinstance(rehearsal, Rehearsal)]
