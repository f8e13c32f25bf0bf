"""Cache keys made only of what decides a kernel's machine code.

DeepGEMM's own keys also hold paths, dates and unused headers.
"""

import hashlib
import os
import re
import threading
from collections.abc import Mapping, Sequence
from functools import cache

from dgprecompile.compiler.batch import batch_key, body_of
from dgprecompile.core.fingerprint import digest
from dgprecompile.core.kernels import Kernel
from dgprecompile.host.build import describe_compiler
from dgprecompile.host.toolchain import Toolchain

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


class Identity:
    def __init__(self, toolchain: Toolchain, variables: Mapping[str, str]) -> None:
        self._compiler = describe_compiler(toolchain, variables)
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
