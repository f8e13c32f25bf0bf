"""The file of recorded DeepGEMM calls: one JSON object a line, each with its own format number.

Every rank appends to the one file, a whole line at a time, so a killed server leaves at most its last
line cut off.
"""

import json
import logging
import os
from pathlib import Path
from typing import Any, NamedTuple

from dgprecompile.core.calls import GemmCall
from dgprecompile.core.errors import InputError
from dgprecompile.core.text_files import read_text
from dgprecompile.core.warmup import MAX_M, MSet, Shape, recorded

log = logging.getLogger(__name__)

FORMAT = 1
MAX_BYTES = 512 << 20

_HEADER = {"format": FORMAT, "about": "DeepGEMM calls, recorded by dgprecompile"}


class Recording(NamedTuple):
    path: Path
    gpu: str | None
    calls: list[GemmCall]


def prepare(path: Path) -> None:
    """Make the file, or ready an earlier recording for more calls. Any other file is left alone."""
    try:
        with path.open("ab+") as stream:
            stream.seek(0)
            first = stream.readline(1 << 16)
            if not first:
                stream.write(line_for(_HEADER))
                return
            if not first.startswith(b'{"format":'):
                raise InputError(f"{path} exists and is not a recording. Choose another file, or delete it.")
            start = stream.seek(max(0, stream.seek(0, os.SEEK_END) - (1 << 16)))
            tail = stream.read()
            if not tail.endswith(b"\n"):
                stream.truncate(start + tail.rfind(b"\n") + 1)
    except OSError as error:
        raise InputError(f"cannot record to {path}: {error.strerror}. Choose a file that can be written.") from None


def line_for(record: dict[str, Any]) -> bytes:
    return json.dumps({"format": FORMAT, **record}, separators=(",", ":")).encode() + b"\n"


def read_recording(path: Path) -> Recording:
    lines = read_text(path, "a recording from `dgprecompile run --record`", MAX_BYTES).split("\n")
    gpu, seen, whole = None, set(), 0
    ms: dict[Shape, list[int]] = {}
    for number, line in enumerate(lines, 1):
        if not line.strip() or line in seen:  # the ranks make the same calls
            continue
        seen.add(line)
        try:
            try:
                record = json.loads(line)
            except (ValueError, RecursionError):
                if number == len(lines) and whole:
                    log.warning("%s: the last line is cut off, and is left out", path)
                    break
                raise ValueError("found no JSON; expected one object a line") from None
            if not isinstance(record, dict) or type(record.get("format")) is not int:
                raise ValueError("found no format number; expected a line of a recording")
            if record["format"] > FORMAT:
                raise ValueError(
                    f"found format {record['format']}, and this release reads {FORMAT}; upgrade dgprecompile"
                )
            whole += 1
            if "about" not in record:
                shape, m = recorded.to_shape(record)
                if m is not None and not 0 <= m <= MAX_M:
                    raise ValueError(f"found M = {m}; expected at most {MAX_M}")
                ms.setdefault(shape, []).extend([] if m is None else [max(1, m)])
                gpu = gpu or (record["gpu"] if isinstance(record.get("gpu"), str) else None)
        except ValueError as problem:
            raise InputError(f"{path}, line {number}: {problem}. Delete the line, or record again.") from None
    sets = {shape: MSet.of(found) for shape, found in ms.items()}
    return Recording(path, gpu, [GemmCall(recorded.function_of(s), s, m.last, seen=m) for s, m in sets.items()])
