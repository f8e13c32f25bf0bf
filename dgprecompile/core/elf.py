"""Reads the section table of a 64-bit little-endian ELF file: a cubin, or a library of this machine."""

import mmap
import struct

_HEADER = struct.Struct("<4sBB12xH12xQQ6xHHHHH")
_SECTION = struct.Struct("<II16xQQ")
_NO_BITS = 8
_CUDA = 190


def sections(data: bytes | mmap.mmap) -> dict[str, slice]:
    """Where each section's contents lie. Raises ValueError if the file is not whole."""
    if len(data) < _HEADER.size or data[:6] != b"\x7fELF\x02\x01":
        raise ValueError("is not an ELF file")
    *_, programs, table, program_size, program_count, entry_size, count, names_at = _HEADER.unpack_from(data)
    if max(table + entry_size * count, programs + program_size * program_count) > len(data):
        raise ValueError("is cut off")
    if entry_size < _SECTION.size or names_at >= count:
        raise ValueError("has a damaged header")
    entries = [_SECTION.unpack_from(data, table + entry_size * index) for index in range(count)]
    names = data[entries[names_at][2] : entries[names_at][2] + entries[names_at][3]]
    found = {}
    for name_at, kind, offset, size in entries:
        name = names[name_at : names.find(b"\0", name_at)].decode(errors="replace")
        # Shared memory has a size but no contents.
        if kind != _NO_BITS and not name.startswith((".nv.shared", ".nv.merc.nv.shared")):
            if offset + size > len(data):
                raise ValueError("has a section past its end")
            found[name] = slice(offset, offset + size)
    return found


def machine_code(cubin: bytes) -> dict[str, bytes]:
    """Each function's instructions. Raises ValueError if this is not a whole cubin with a kernel in it."""
    code = {name: cubin[where] for name, where in sections(cubin).items() if name.startswith(".text.")}
    if _HEADER.unpack_from(cubin)[3] != _CUDA or not any(any(text) for text in code.values()):
        raise ValueError("holds no GPU code")
    return code
