"""Cache keys made only of what decides a kernel's machine code.

DeepGEMM's own keys also hold paths, dates and unused headers.
"""

import hashlib
import os
import re
import threading
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path

from dgprecompile.compiler.batch import batch_key, body_of
from dgprecompile.core.fingerprint import NVCC_FLAGS, digest
from dgprecompile.core.kernels import Kernel
from dgprecompile.core.variables import server_variables
from dgprecompile.host.library import checksums_under, is_as_installed
from dgprecompile.host.stack import Stack
from dgprecompile.host.toolchain import Toolchain

# Raise it if a key would no longer mean what it did.
_REVISION = 1

# nvcc and its preprocessor take flags and folders from these.
_VARIABLES = (*NVCC_FLAGS, "CPATH", "CPLUS_INCLUDE_PATH")

# Conditions are not evaluated, so this finds every header that could be used, and some that are not.
_INCLUDE = re.compile(rb'(?:^[ \t]*#[ \t]*include(?:_next)?|__has_include\()[ \t]*([<"][^>"\n]+|\w+(?:\(\w+)?)', re.M)
_CUTLASS_MACRO = b"CUDA_STD_HEADER("

# A label is local to its function, and starts with that function's place in the translation unit.
_NUMBERED = re.compile(r"\$L__BB\d+_")
_COMMENT = re.compile(r'//[^"\n]*$', re.M)


def _split(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """Split nvcc's arguments into the include folders and all the other flags."""
    folders, flags, words = [], [], iter(arguments)
    for word in words:
        if word in ("-I", "--include-path"):
            folders.append(next(words, ""))
        elif found := re.fullmatch(r"(?:-I|--include-path=)(.+)", word):
            folders.append(found[1])
        else:
            flags.append(word)
    return folders, flags


def _compiler(toolchain: Toolchain, variables: Mapping[str, str]) -> list[object]:
    # The date differs between the x86-64 and aarch64 builds of one compiler. Its build number does not.
    version = re.sub(r"(?m)^Built on .*\n", "", toolchain.version_text)
    return [_REVISION, version, [variables.get(name, "") for name in _VARIABLES]]


def build_of(stack: Stack) -> str:
    """A digest of what decides an entry's code besides its key: the compiler, its variables, and all the headers."""
    headers = sorted((name, sha.hex()) for name, sha in checksums_under(Path(stack.library.folder, "include")).items())
    return digest([_compiler(stack.toolchain, server_variables(stack.variables)), headers])[:16]


def is_plain_build(stack: Stack) -> bool:
    """Whether the stack has no extra nvcc flags or edited headers, as is assumed of an entry that names no build."""
    flags = map(server_variables(stack.variables).get, NVCC_FLAGS)
    return not any(flags) and is_as_installed(Path(stack.library.folder, "include"))


class Identity:
    def __init__(self, toolchain: Toolchain, variables: Mapping[str, str]) -> None:
        self._compiler = _compiler(toolchain, variables)
        self._toolchain, self._lock = toolchain, threading.Lock()
        self._headers, self._file = cache(self._scan), cache(_read)

    def of_source(self, kernel: Kernel) -> str | None:
        """A key from the kernel's compiler, flags, headers and source.

        None for a kernel that must not be reused, such as one whose line tables name its files.
        """
        if (key := batch_key(kernel)) is None:
            return None
        folders, flags = _split(kernel.arguments)
        with self._lock:
            headers = self._headers(tuple(folders), key.includes)
        text = [key.includes.hex(), body_of(kernel).hex()]
        return headers and digest(["source", self._compiler, flags, headers, text])[:40]

    def of_ptx(self, kernel: Kernel, module: str) -> str:
        plain = _NUMBERED.sub("$L__BB_", _COMMENT.sub("", module))
        text = "\n".join(filter(None, map(str.strip, plain.splitlines()))).encode()
        return digest(["ptx", self._compiler, _split(kernel.arguments)[1], hashlib.sha256(text).hexdigest()])[:40]

    def _scan(self, folders: tuple[str, ...], includes: bytes) -> str | None:
        """A digest of every header that can be reached in `folders` and the toolkit. The system's are left out."""
        toolkit = str(self._toolchain.headers())
        roots = [*folders, toolkit, f"{toolkit}/cccl"]
        found: dict[tuple[int, str], str] = {}
        waiting = [(0, "", name) for name in (b"<cuda_runtime.h", *_INCLUDE.findall(includes))]
        while waiting:
            root, parent, name = waiting.pop()
            if name.startswith(_CUTLASS_MACRO):
                name = b"<cuda/std/" + name.removeprefix(_CUTLASS_MACRO)
            if name[:1] not in b'<"':
                if root < len(folders):  # a macro names the file, so it could be any
                    return None
                continue
            path = os.fsdecode(name[1:])
            beside = [(root, os.path.join(os.path.dirname(parent), path))] if name[:1] == b'"' else []
            # Every copy counts, so that neither the order of the folders nor include_next matters.
            for number, inner in (*beside, *((number, path) for number in range(len(roots)))):
                inner = os.path.normpath(inner)
                if (number, inner) not in found and (header := self._file(os.path.join(roots[number], inner))):
                    found[number, inner] = header[0]
                    waiting += [(number, inner, other) for other in header[1]]
        return digest(sorted(found.items()))


def _read(path: str) -> tuple[str, list[bytes]] | None:
    if not os.path.isfile(path):
        return None
    with open(path, "rb") as stream:
        text = stream.read()
    return hashlib.sha256(text).hexdigest(), _INCLUDE.findall(text)
