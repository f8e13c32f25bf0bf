"""Holds discovery's results: the kernels' sources, and which Ms of a shape each one serves."""

from __future__ import annotations

import hashlib
import re
from dataclasses import dataclass, field
from typing import Any

from dgprecompile.core.warmup import MSet, Shape

# `kernel.NAME.HASH` under the old JIT, `NAME.HASH` under the new.
ENTRY_NAME = re.compile(r"(?:kernel\.)?([A-Za-z0-9_]+)\.[0-9a-f]{16,64}")


@dataclass(frozen=True)
class Kernel:
    """A cache entry, and all that DeepGEMM would have compiled it from."""

    entry: str
    source: bytes
    arguments: tuple[str, ...]  # nvcc's, with the files named `kernel.cu` and `kernel.cubin`
    meta: bytes | None  # the new JIT's meta.json

    @property
    def source_digest(self) -> str:
        return hashlib.sha256(self.source).hexdigest()


@dataclass(frozen=True)
class KernelMap:
    """Which kernels a shape launches for the Ms `ms`."""

    shape: Shape
    ms: MSet = field(default_factory=MSet)
    forms: dict[str, dict[str, MSet]] = field(default_factory=dict)  # form of the call -> entry -> its Ms
    sources: dict[str, str] = field(default_factory=dict)  # entry -> SHA-256 of its source
    exact: bool = True  # False when found on a real GPU, which shows only each kernel's first M

    def __or__(self, other: KernelMap) -> KernelMap:
        forms = {form: dict(entries) for form, entries in self.forms.items()}
        for form, entries in other.forms.items():
            ours = forms.setdefault(form, {})
            ours.update({entry: ours.get(entry, MSet()) | ms for entry, ms in entries.items()})
        return KernelMap(self.shape, self.ms | other.ms, forms, self.sources | other.sources, self.exact & other.exact)

    def within(self, ms: MSet) -> KernelMap:
        """The part of this map that these Ms need."""
        part = KernelMap(self.shape, self.ms & ms, exact=self.exact)
        for form, entries in self.forms.items():
            for entry, served in entries.items():
                if needed := served & ms if self.exact else served:
                    part.forms.setdefault(form, {})[entry] = needed
                    part.sources[entry] = self.sources[entry]
        return part

    def first_calls(self) -> dict[str, tuple[int, str]]:
        """For each entry, the smallest M that reaches it, and the form of that call."""
        calls: dict[str, tuple[int, str]] = {}
        for form, entries in self.forms.items():
            for entry, ms in entries.items():
                calls[entry] = min(calls.get(entry, (ms.first, form)), (ms.first, form))
        return calls

    def reached_by(self, m: int, form: str) -> list[str]:
        """The entries that one call launches."""
        return [entry for entry, ms in self.forms[form].items() if m in ms]

    def to_json(self) -> dict[str, Any]:
        kernels = {
            entry: {
                "source_sha256": source,
                "ms": {form: str(entries[entry]) for form, entries in self.forms.items() if entry in entries},
            }
            for entry, source in self.sources.items()
        }
        return {"shape": self.shape.to_json(), "ms": str(self.ms), "exact": self.exact, "kernels": kernels}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> KernelMap:
        found = cls(Shape(**data["shape"]), MSet.parse(data["ms"]), exact=data["exact"])
        for entry, kernel in data["kernels"].items():
            if not ENTRY_NAME.fullmatch(entry):
                raise ValueError(f"{entry!r} is not the name of a cache entry")
            found.sources[entry] = kernel["source_sha256"]
            for form, ms in kernel["ms"].items():
                found.forms.setdefault(form, {})[entry] = MSet.parse(ms)
        return found
