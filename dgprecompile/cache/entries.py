"""One cache entry: the files that make it up, and whether they can be trusted."""

import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Literal, NamedTuple

from dgprecompile.core import elf
from dgprecompile.core.jits import jit_of
from dgprecompile.core.kernels import Kernel

# It travels inside the entry, in the same rename, since racing writers may produce different bytes.
CHECKSUM_FILE = "dgprecompile.json"
CHECKSUM_FORMAT = 1

FILES = ("kernel.cu", "kernel.cubin", "meta.json", ".committed", CHECKSUM_FILE)


class Health(NamedTuple):
    """`native` is an entry that DeepGEMM wrote itself: it looks whole, but has no checksum yet."""

    state: Literal["sound", "native", "missing", "corrupt"]
    reason: str = ""

    @property
    def usable(self) -> bool:
        return self.state in ("sound", "native")


def files_of(kernel: Kernel, cubin: bytes) -> dict[str, bytes]:
    files = {"kernel.cu": kernel.source, "kernel.cubin": cubin}
    if kernel.meta is not None:
        files["meta.json"] = kernel.meta
    return with_checksum(kernel.entry, files | dict.fromkeys(jit_of(kernel.entry).markers, b""))


def with_checksum(entry: str, files: Mapping[str, bytes]) -> dict[str, bytes]:
    sums = {name: hashlib.sha256(data).hexdigest() for name, data in files.items() if name != CHECKSUM_FILE}
    record = {"format": CHECKSUM_FORMAT, "entry": entry, "sha256": sums}
    return {**files, CHECKSUM_FILE: json.dumps(record, sort_keys=True, indent=1).encode() + b"\n"}


def examine(folder: Path, source_digest: str | None = None) -> tuple[Health, dict[str, bytes]]:
    """The entry's health, and the very bytes that were judged."""
    try:
        files = {name: (folder / name).read_bytes() for name in os.listdir(folder) if name in FILES}
    except OSError as error:
        there = os.path.lexists(folder)
        return Health("corrupt", f"cannot be read: {error.strerror}") if there else Health("missing"), {}
    return judge(folder.name, files, source_digest), files


def inspect(folder: Path, source_digest: str | None = None) -> Health:
    return examine(folder, source_digest)[0]


def judge(entry: str, files: Mapping[str, bytes], source_digest: str | None = None) -> Health:
    for name in ("kernel.cu", "kernel.cubin", *jit_of(entry).markers):
        if name not in files:
            return Health("corrupt", f"{name} is missing")
        if not files[name] and name not in jit_of(entry).markers:
            return Health("corrupt", f"{name} is empty")
    try:
        elf.machine_code(files["kernel.cubin"])
    except ValueError as problem:
        return Health("corrupt", f"kernel.cubin {problem}")
    if source_digest and hashlib.sha256(files["kernel.cu"]).hexdigest() != source_digest:
        return Health("corrupt", "kernel.cu is not the source that DeepGEMM generates")
    if CHECKSUM_FILE not in files:
        return Health("native")
    try:
        record = json.loads(files[CHECKSUM_FILE])
        # A later format is checked like ours: the number itself may be what is damaged.
        if record["format"] > CHECKSUM_FORMAT and not {"entry", "sha256"} <= record.keys():
            return Health("corrupt", f"{CHECKSUM_FILE} has format {record['format']}, which this release cannot check")
        if record["entry"] != entry:
            return Health("corrupt", f"holds the files of {record['entry']}")
        for name in sorted({"kernel.cu", "kernel.cubin", *record["sha256"].keys()}):
            if name not in files or hashlib.sha256(files[name]).hexdigest() != record["sha256"][name]:
                return Health("corrupt", f"{name} does not match its checksum")
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return Health("corrupt", f"{CHECKSUM_FILE} is damaged")
    return Health("sound")
