"""What one bake found. A manifest saves discovery; it never counts as proof that the files are there."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from typing import Any

from dgprecompile.core.fingerprint import Fingerprint, digest
from dgprecompile.core.kernels import KernelMap
from dgprecompile.core.warmup import MSet, Shape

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
        return json.dumps({**body, "sha256": digest(body)}, sort_keys=True, indent=1).encode() + b"\n"

    @classmethod
    def from_bytes(cls, data: bytes) -> Manifest:
        """Raises ValueError, with a phrase that says what is wrong."""
        try:
            body = json.loads(data)
            if body["format"] > FORMAT:
                raise NewerFormatError(f"has format {body['format']}, and this release reads {FORMAT}: upgrade")
            if body.pop("sha256") != digest(body):
                raise ValueError
            maps = tuple(KernelMap.from_json(each) for each in body["shapes"])
            return cls(Fingerprint(**body["environment"]), body["deployment"], maps)
        except NewerFormatError:
            raise
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            raise ValueError("is damaged") from None


def sources_of(finds: Iterable[KernelMap | Manifest]) -> dict[str, str]:
    """Every entry that they name, with the digest of its source."""
    return {entry: source for find in finds for entry, source in find.sources.items()}
