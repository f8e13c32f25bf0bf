"""What one bake found. A manifest saves discovery; it never counts as proof that the files are there."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from dgprecompile.core.errors import SetupError
from dgprecompile.core.fingerprint import KNOWN_VARIABLES, Fingerprint, digest
from dgprecompile.core.kernels import KernelMap
from dgprecompile.core.warmup import MSet, Shape
from dgprecompile.engines import find_library

FORMAT = 1
FILE_NAME = re.compile(r"[0-9a-f]{16}-[0-9a-f]{16}\.json")


class NewerFormatError(ValueError):
    """A later release wrote it."""


def key_for(fingerprint: Fingerprint, requests: Mapping[Shape, MSet]) -> str:
    """Changes whenever the kernels can."""
    shapes = [(shape.to_json(), f"{requests[shape].bits:x}") for shape in sorted(requests)]
    return f"{fingerprint.key}-{digest(shapes)[:16]}"


@dataclass(frozen=True)
class Manifest:
    fingerprint: Fingerprint
    deployment: str  # for people: the engine, model and flags that first asked for it
    maps: tuple[KernelMap, ...]
    # Other programs' variables in its file. They may be secrets, so their values are dropped as it is read.
    withheld: tuple[str, ...] = field(default=(), compare=False)

    @property
    def file_name(self) -> str:
        return key_for(self.fingerprint, {each.shape: each.ms for each in self.maps}) + ".json"

    @property
    def sources(self) -> dict[str, str]:
        return sources_of(self.maps)

    def to_bytes(self) -> bytes:
        """No time and no host, so that the same bake gives the same bytes."""
        body: dict[str, Any] = {
            "format": FORMAT,
            "environment": asdict(self.fingerprint),
            "deployment": self.deployment,
            "shapes": [each.to_json() for each in sorted(self.maps, key=lambda each: each.shape)],
        }
        if unlisted := sorted(self.fingerprint.variables.keys() - KNOWN_VARIABLES):
            body["also_read"] = unlisted  # for a reader that has no DeepGEMM to ask
        return json.dumps({**body, "sha256": digest(body)}, sort_keys=True, indent=1).encode() + b"\n"

    @classmethod
    def from_bytes(cls, data: bytes) -> Manifest:
        """Raises ValueError, with a phrase that says what is wrong."""
        try:
            body = json.loads(data)
            # If the checksum fits our format, then only the number is damaged.
            checksum = body.pop("sha256", None)
            if body["format"] > FORMAT and checksum != digest({**body, "format": FORMAT}):
                raise NewerFormatError(f"has format {body['format']}, and this release reads {FORMAT}: upgrade")
            if checksum != digest(body):
                raise ValueError
            maps = tuple(KernelMap.from_json(each) for each in body["shapes"])
            made = Fingerprint(**body["environment"])
            _check_types(made, body["deployment"], maps)
            listed = {*KNOWN_VARIABLES, *body.get("also_read", ())}
            kept = {name: value for name, value in made.variables.items() if name in listed or _read_here(name)}
            withheld = tuple(name for name in made.variables if name not in kept)
            return cls(replace(made, variables=kept), body["deployment"], maps, withheld)
        except NewerFormatError:
            raise
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            raise ValueError("is damaged") from None


def _check_types(made: Fingerprint, deployment: object, maps: tuple[KernelMap, ...]) -> None:
    """A checksum shows that nothing changed, not that the writer made sense."""
    texts = [made.deep_gemm, made.deep_gemm_digest, made.jit, made.install_path, made.nvcc, made.architecture]
    if not all(isinstance(text, str) for text in (*texts, deployment, *sources_of(maps).values())):
        raise TypeError
    for shape in sorted({each.shape for each in maps}):
        str(shape)  # it must be possible to key, order and show them


def _read_here(variable: str) -> bool:
    try:
        return find_library(None).reads(variable)
    except SetupError:
        return False


def sources_of(finds: Iterable[KernelMap | Manifest]) -> dict[str, str]:
    """Every entry that they name, with the digest of its source."""
    return {entry: source for find in finds for entry, source in find.sources.items()}
