"""The file of recorded DeepGEMM calls: one JSON object a line, each with its own format number.

Every rank appends to the one file, a whole line at a time, so a killed server leaves at most its last
line cut off.
"""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from dgprecompile.core.calls import GemmCall
from dgprecompile.core.errors import InputError
from dgprecompile.core.text_files import as_text, check_start, check_text, reading, too_long
from dgprecompile.core.warmup import MAX_M, MSet, Shape, recorded

FORMAT = 1
MAX_BYTES = 512 << 20

_HEADER = {"format": FORMAT, "about": "DeepGEMM calls, recorded by dgprecompile"}
_GAP = "a call that cannot be replayed"
_CALL_START = b'{"format":%d,"function":' % FORMAT
_LONGEST_LINE = 1 << 16  # that a recorder writes
_MAX_LINE = 4 << 20
_MAX_LINES = MAX_BYTES >> 6  # no line of a recording is shorter than that allows
_EXPECTED = "a recording from `dgprecompile run --record`"


class Recording(NamedTuple):
    path: Path
    gpu: str | None
    calls: list[GemmCall]
    by_gpu: dict[str | None, list[GemmCall]]  # None for calls that name no GPU
    gaps: list[str]  # what the program called, and the file does not hold


def prepare(path: Path) -> None:
    """Make the file, or ready an earlier recording for more calls. Any other file is left alone."""
    try:
        if os.path.exists(path) and not os.path.isfile(path):
            raise InputError(f"cannot record to {path}: it is not a plain file. Choose one.")
        with path.open("ab+") as stream:
            stream.seek(0)
            first = stream.readline(_LONGEST_LINE)
            if not first:
                stream.write(line_for(_HEADER))
                return
            start = stream.seek(max(0, stream.seek(0, os.SEEK_END) - _LONGEST_LINE))
            before, newline, last = stream.read().rpartition(b"\n")
            cut_off = bool(newline) and _CALL_START.startswith(last[: len(_CALL_START)])
            if not _is_ours(first) or not (cut_off or _is_ours(last)):
                raise InputError(f"{path} exists and is not a recording. Choose another file, or delete it.")
            if _is_ours(last):
                stream.write(b"\n")
            elif last:
                stream.truncate(start + len(before) + 1)
    except OSError as error:
        raise InputError(f"cannot record to {path}: {error.strerror}. Choose a file that can be written.") from None


def _is_ours(line: bytes) -> bool:
    """Whether it is a whole line that a recorder wrote."""
    try:
        record = json.loads(line)
        if line.startswith(_CALL_START) and "about" not in record:
            recorded.to_shape(record)
            return True
    except (ValueError, RecursionError):
        return False
    return line.startswith(b"{") and (record == _HEADER or record.get("about") == _GAP)


def gap_for(function: str, reason: object) -> dict[str, str]:
    """The record of a call that was made, and that a bake cannot make again."""
    return {"function": function, "about": _GAP, "reason": str(reason)}


def line_for(record: dict[str, Any]) -> bytes:
    return json.dumps({"format": FORMAT, **record}, separators=(",", ":")).encode() + b"\n"


def _distinct_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Each line once, with its number: the ranks make the same calls. The file is never in memory as a whole."""
    seen: set[str] = set()
    number = size = 0
    with reading(path, _EXPECTED), as_text(path.open("rb")) as stream:
        if os.fstat(stream.fileno()).st_size > MAX_BYTES:
            raise too_long(path, _EXPECTED, MAX_BYTES)
        while line := stream.readline(_MAX_LINE):
            number, size = number + 1, size + len(line)
            if size > MAX_BYTES:  # a pipe has no size to ask for
                raise too_long(path, _EXPECTED, MAX_BYTES)
            if number > _MAX_LINES:
                raise InputError(f"{path} is over the limit of {_MAX_LINES:,} lines; expected {_EXPECTED}.")
            if len(line) == _MAX_LINE:
                raise InputError(f"{path}, line {number}: it is {_MAX_LINE >> 20} MiB or longer; expected {_EXPECTED}.")
            if line not in seen and not line.isspace():
                if not seen:
                    check_start(check_text(line, str(path)).encode(), path, _EXPECTED)
                seen.add(line)
                yield number, line
    if not seen:
        check_start(b"", path, _EXPECTED)


def read_recording(path: Path) -> Recording:
    whole, gaps = 0, []
    ms: dict[Shape, list[int]] = {}
    by_gpu: dict[str | None, dict[Shape, list[int]]] = {}
    for number, line in _distinct_lines(path):
        try:
            try:
                record = json.loads(line)
            except (ValueError, RecursionError):
                if whole and not line.endswith("\n"):
                    gaps.append(f"the last call in {path.name}, whose line is cut off. Copy or record it again.")
                    break
                found = "a byte-order mark" if line.startswith("\ufeff") else "no JSON"
                raise ValueError(f"found {found}; expected one object a line") from None
            if not isinstance(record, dict) or type(record.get("format")) is not int:
                raise ValueError("found no format number; expected a line of a recording")
            if record["format"] > FORMAT:
                raise ValueError(
                    f"found format {record['format']}, and this release reads {FORMAT}; upgrade dgprecompile"
                )
            whole += 1
            if record.get("about") == _GAP:
                function, reason = (str(record.get(key))[:200] for key in ("function", "reason"))
                gaps.append(
                    f"{function}, which {path.name} met and cannot replay ({reason}). Bake with --from-engine, or "
                    "keep the cache of the run that was recorded."
                )
            elif "about" not in record:
                shape, m = recorded.to_shape(record)
                if m is not None and not 0 <= m <= MAX_M:
                    raise ValueError(f"found M = {m}; expected at most {MAX_M}")
                gpu = record["gpu"] if isinstance(record.get("gpu"), str) else None
                for table in (ms, by_gpu.setdefault(gpu or None, {})):
                    table.setdefault(shape, []).extend([] if m is None else [max(1, m)])
        except ValueError as problem:
            raise InputError(f"{path}, line {number}: {problem}. Delete the line, or record again.") from None
    first_gpu = next(filter(None, by_gpu), None)
    return Recording(path, first_gpu, _calls(ms), {gpu: _calls(found) for gpu, found in by_gpu.items()}, gaps)


def _calls(ms: dict[Shape, list[int]]) -> list[GemmCall]:
    sets = {shape: MSet.of(found) for shape, found in ms.items()}
    return [GemmCall(recorded.function_of(shape), shape, seen.last, seen=seen) for shape, seen in sets.items()]


def with_sms(call: GemmCall, num_sms: int, whole: int) -> GemmCall:
    """The same call on fewer SMs than the `whole` GPU's. The indexer's schedule has a slot for each SM, or pair."""
    record = json.loads(call.shape.template)
    record["settings"]["num_sms"] = num_sms
    function, args = record["function"], record["args"]

    def fewer(slots: int) -> int:
        return num_sms // 2 if slots == whole // 2 else num_sms

    names = recorded.FUNCTIONS[function].names[: len(args)]
    if "num_sms" in names:
        args[names.index("num_sms")] = fewer(args[names.index("num_sms")])
    elif "paged" in function:
        schedule = record["kwargs"].get("schedule_meta", args[5] if len(args) > 5 else None)
        if isinstance(schedule, dict) and schedule.get("shape"):
            schedule["shape"][0] = fewer(schedule["shape"][0] - 1) + 1
    return call._replace(shape=recorded.to_shape(record)[0])
