"""What decides the machine code of a DeepGEMM entry besides its key: the compiler, its variables, and the headers."""

import re
import threading
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

from dgprecompile.core.fingerprint import NVCC_FLAGS, digest
from dgprecompile.core.variables import server_variables
from dgprecompile.host.library import checksums_under, installed_checksums
from dgprecompile.host.stack import Stack
from dgprecompile.host.toolchain import Toolchain

# Raise it if a key would no longer mean what it did.
_REVISION = 1

# nvcc and its preprocessor take flags and folders from these.
_VARIABLES = (*NVCC_FLAGS, "CPATH", "CPLUS_INCLUDE_PATH")


def describe_compiler(toolchain: Toolchain, variables: Mapping[str, str]) -> list[object]:
    # The date differs between the x86-64 and aarch64 builds of one compiler. Its build number does not.
    version = re.sub(r"(?m)^Built on .*\n", "", toolchain.version_text)
    return [_REVISION, version, [variables.get(name, "") for name in _VARIABLES]]


class Build:
    """How a stack compiles. Its headers are read at the first question, and once for all threads."""

    def __init__(self, stack: Stack) -> None:
        self._toolchain, self._variables = stack.toolchain, server_variables(stack.variables)
        self._folder, self._lock = Path(stack.library.folder, "include"), threading.Lock()

    @property
    def digest(self) -> str:
        with self._lock:  # `cached_property` has none since Python 3.12
            return self._digest

    @property
    def is_plain(self) -> bool:
        """Whether it has no extra nvcc flags or edited headers, as is assumed of an entry that names no build."""
        with self._lock:
            return self._is_plain

    @cached_property
    def _headers(self) -> dict[str, bytes]:
        return checksums_under(self._folder)

    @cached_property
    def _digest(self) -> str:
        headers = sorted((name, sha.hex()) for name, sha in self._headers.items())
        return digest([describe_compiler(self._toolchain, self._variables), headers])[:16]

    @cached_property
    def _is_plain(self) -> bool:
        return not any(map(self._variables.get, NVCC_FLAGS)) and installed_checksums(self._folder) == self._headers
