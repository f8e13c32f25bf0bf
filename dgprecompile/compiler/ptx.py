"""Puts several kernels into one translation unit, and cuts its PTX back into one module each.

The end of cicc's front end walks everything in the headers, whatever the kernel, and costs as much as a
small kernel does. Kernels that share a unit share that cost.
"""

import re
from collections.abc import Sequence

from dgprecompile.core.deep_gemm_layouts import NEW_JIT, OLD_JIT, Layout

# Templates for which the tests show the same machine code either way, by JIT. Any other kernel keeps a
# unit to itself; the old JIT's SM100 GEMM is one whose code does change.
_MERGED = {
    OLD_JIT: {b"sm90_fp8_gemm_1d2d_impl"},
    NEW_JIT: {b"sm90_fp8_gemm_1d2d_impl", b"sm100_fp8_fp4_gemm_1d1d_impl"},
}

_INSTANTIATION = re.compile(
    rb"\s*using namespace deep_gemm;\s*static void __instantiate_kernel\(\) \{\s*"
    rb"auto ptr = (?P<address>reinterpret_cast<void\*>\(&(?P<template>\w+)<[^;{}]*>\));\s*\};?\s*"
)
_POINTER = re.compile(r"\.global \.align 8 \.u64 dgprecompile_entry_(\d+) = (?:generic\()?([\w$]+)\)?;")
_ENTRY = re.compile(r"^(?:\.visible |\.weak )?\.entry ([\w$]+)", re.MULTILINE)
_PROTOTYPE = re.compile(r"^(?:\.visible |\.weak )?\.entry [^;{}]*;\n", re.MULTILINE)
_COMMON = re.compile(r"\.(version|target|address_size) .*|\.global \.align 1 \.b8 _ZN\d+_INTERNAL_\w+\[1\];")
_SHARED_MEMORY = re.compile(r"\.extern \.shared \.align \d+ \.b8 ([\w$]+)\[\];")
_DECLARATION = re.compile(r"^\.(func|global|const|shared|extern|weak|visible|file|section)\b", re.MULTILINE)


def merged_template(body: bytes, jit: Layout) -> bytes | None:
    """The kernel's template, if kernels of that template may share a translation unit."""
    found = _INSTANTIATION.fullmatch(body)
    return found["template"] if found and found["template"] in _MERGED[jit] else None


def merge(bodies: Sequence[bytes]) -> bytes:
    """Join kernels into one translation unit.

    Each pointer shows its kernel's mangled name in the PTX, so nothing depends on the entries' order.
    """
    lines = [b"using namespace deep_gemm;"]
    for index, body in enumerate(bodies):
        found = _INSTANTIATION.fullmatch(body)
        assert found is not None
        lines.append(b"static void instantiate_%d() { auto ptr = %s; }" % (index, found["address"]))
        # This text is past the preprocessor, so `__device__` is spelled out.
        lines.append(b"__attribute__((device)) void* dgprecompile_entry_%d = %s;" % (index, found["address"]))
    return b"\n".join(lines) + b"\n"


def split(ptx: str, count: int) -> list[str] | None:
    """One module for each merged kernel, in `merge`'s order; None if the PTX holds anything unforeseen."""
    ptx = _PROTOTYPE.sub("", ptx)
    starts = list(_ENTRY.finditer(ptx))
    if not starts:
        return None
    entries = {}
    for start, end in zip(starts, [*(start.start() for start in starts[1:]), len(ptx)], strict=True):
        text = ptx[start.start() : end]
        if _DECLARATION.search(text, 1):
            return None
        text = text[: text.rfind("}") + 1] + "\n"
        if "{" not in text or text.count("{") != text.count("}"):
            return None
        entries[start[1]] = text

    names: dict[int, str] = {}
    head: list[tuple[str, str]] = []  # a line, and the symbol that an entry must use to need it
    for line in (line.strip() for line in ptx[: starts[0].start()].splitlines()):
        if pointer := _POINTER.search(line):
            names[int(pointer[1])] = pointer[2]
        elif shared := _SHARED_MEMORY.fullmatch(line):
            head.append((line, shared[1]))
        elif _COMMON.fullmatch(line):
            head.append((line, ""))
        elif line and not line.startswith("//"):
            # Such as a string or a function: their order decides offsets in the machine code.
            return None
    if any(names.get(index) not in entries for index in range(count)):
        return None
    bodies = [entries[names[index]] for index in range(count)]
    return ["".join(f"{line}\n" for line, symbol in head if symbol in body) + body for body in bodies]


def with_fixed_names(ptx: str, module_id: str) -> str:
    """Take cicc's time and process id out of internal symbols' names, so that cubins are reproducible."""
    for prefix in ("_INTERNAL", "_GLOBAL__N_"):
        old, new = prefix + module_id, prefix + "_kernel_cu"
        ptx = ptx.replace(f"{len(old)}{old}", f"{len(new)}{new}")
    return ptx
