"""The Python that Inductor generates for a graph. An artifact has a copy, so that a server's own can be compared."""

import re
from collections.abc import Iterable
from functools import partial
from pathlib import Path

from dgprecompile.core.fingerprint import digest
from dgprecompile.jits.sources import write

# These hold paths, and the count of graphs that the process had compiled.
_COMMENT = re.compile(r"^ *#.*\n", re.MULTILINE)
# Inductor's folder also has a module for each kernel, and for each timing.
_OF_A_GRAPH = "\nasync_compile.wait(globals())\n"


def write_sources(folder: Path, sources: Iterable[str]) -> None:
    for source in (_COMMENT.sub("", source) for source in sources):
        write(folder / f"source-{digest(source)[:16]}.py", partial(Path.write_text, data=source))


def sources_in(*folders: Path) -> dict[str, Path]:
    """The graphs' sources in some artifacts or in Inductor's own folders, without comments, and a file of each."""
    texts = ((file.read_text(), file) for folder in folders for file in sorted(folder.rglob("*.py")))
    return {_COMMENT.sub("", text): file for text, file in texts if _OF_A_GRAPH in text}
