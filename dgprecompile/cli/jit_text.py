"""Prints the counts of the other JITs' kernels."""

from collections.abc import Mapping, Sequence
from typing import Any

from dgprecompile.cli import output


def show_counts(jits: Mapping[str, Mapping[str, Any]], left_to_server: Sequence[str], folders: bool = True) -> None:
    for name, counts in jits.items():
        if name != "deep_gemm" and counts["kernels"]:
            states = ", ".join(f"{counts[s]} {s}" for s in ("compiled", "cached", "missing", "corrupt") if s in counts)
            output.say(
                f"{name}, {output.counted(counts['kernels'], 'kernel')}: {states}."
                + f" Cache: {counts['folder']}" * folders
            )
    output.bullets("Left to the server", left_to_server)
