"""The counts of the other JITs, for people."""

import logging
from collections.abc import Mapping
from typing import Any

from dgprecompile.cli import output

log = logging.getLogger(__name__)

Counts = Mapping[str, Mapping[str, Any]]


def show_counts(jits: Counts) -> None:
    for name, counts in jits.items():
        if name != "deep_gemm" and counts["kernels"]:
            states = ", ".join(f"{counts[s]} {s}" for s in ("compiled", "cached", "missing", "corrupt") if s in counts)
            output.say(f"{name}, {output.counted(counts['kernels'], 'kernel')}: {states}. Cache: {counts['folder']}")


def warn_of_gaps(jits: Counts) -> None:
    for name, counts in jits.items():
        if counts.get("skipped"):
            absent = counts["skipped"] == "it is not installed"
            log.log(logging.INFO if absent else logging.WARNING, "skipped %s: %s", name, counts["skipped"])
        if counts.get("not_covered"):
            log.warning("not covered, of %s: %s", name, "; ".join(counts["not_covered"]))
